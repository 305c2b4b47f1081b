/* Exact verdicts on the pages of a file that the server may be writing. */
#pragma once

#include "page.h"
#include "relation_file.h"
#include "results.h"

#define BATCH_PAGES (1024 * 1024 / BLCKSZ)

/* What shared buffers hold of a bad page. */
typedef enum CachedCopy
{
	COPY_NONE,
	COPY_CLEAN,
	COPY_DIRTY
} CachedCopy;

typedef struct Verdict
{
	Examination page;
	CachedCopy copy;
} Verdict;

/*
 * Judges up to BATCH_PAGES pages, from the file's page with index "first". Returns how many of
 * them exist, or -1 with errno set if the file cannot be opened.
 */
extern int judge_pages(const RelationFile *file, uint32 first, int count, Verdict *verdicts);

/* Adds the columns file, fork, block, problem, expected_checksum, found_checksum and cached. */
extern void row_add_bad_page(Row *row, const RelationFile *file, uint32 page,
							 const Verdict *verdict);
