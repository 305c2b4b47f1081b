/*
 * Checks the pages of a file that the server may be writing, without false alarms from torn reads.
 */
#pragma once

#include "storage/buf.h"

#include "page.h"
#include "relation_file.h"
#include "results.h"

#define BATCH_PAGES (1024 * 1024 / BLCKSZ)

/* Whether shared buffers hold a copy of a page that is bad on disk. */
typedef enum CachedCopy
{
	COPY_NONE,
	COPY_CLEAN,
	COPY_DIRTY
} CachedCopy;

typedef struct PageCheckResult
{
	PageVerification verification;
	CachedCopy copy;
} PageCheckResult;

/*
 * Checks "count" pages, at most BATCH_PAGES, starting at page index "first" of the segment file.
 * Returns how many of those pages exist, or -1 with errno set if the file cannot be opened.
 */
extern int check_pages(const RelationFile *file, uint32 first, int count, PageCheckResult *results);

/*
 * Pins and returns the shared buffer that holds a page, without reading the page from disk. Returns
 * InvalidBuffer if the page had no valid buffer at some instant during the call, which proves that
 * no buffer write of the page was in progress at that instant.
 */
extern Buffer pin_if_resident(const RelationFile *file, BlockNumber block);

/*
 * Appends the columns that describe a bad page: file, fork_name, block, problem, expected_checksum,
 * found_checksum and cached.
 */
extern void row_add_bad_page(Row *row, const RelationFile *file, uint32 page,
							 const PageCheckResult *result);
