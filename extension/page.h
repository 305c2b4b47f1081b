/* Judging the bytes of one page. */
#pragma once

#include "access/xlogdefs.h"
#include "storage/block.h"

typedef enum Condition
{
	PAGE_GOOD,
	PAGE_ZEROS,
	/* The rest are bad. */
	PAGE_BAD_HEADER,
	PAGE_NEW_BUT_NOT_ZEROS,
	PAGE_BAD_CHECKSUM,
	PAGE_UNREADABLE
} Condition;

typedef struct Examination
{
	Condition condition;
	uint16 stored_checksum; /* these two for PAGE_BAD_CHECKSUM */
	uint16 computed_checksum;
	XLogRecPtr lsn; /* zero unless PAGE_GOOD */
} Examination;

/* The block number counts from the start of the fork. The page must be private memory. */
extern Examination page_examine(char *page, BlockNumber block, bool checksums);

extern const char *condition_name(Condition condition);

static inline bool
is_bad(Condition condition)
{
	return condition > PAGE_ZEROS;
}
