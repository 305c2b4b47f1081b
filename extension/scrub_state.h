/* The scrubber's progress and findings: shared with all sessions, and kept across restarts. */
#pragma once

#include "datatype/timestamp.h"

#include "verdict.h"

#define MAX_FINDINGS 1000

typedef struct ScrubProgress
{
	bool under_way;
	TimestampTz started_at; /* zero before the first scrub */
	RelationFile file;		/* all before this file's next_page is done */
	uint32 next_page;
	int64 pages_checked;
	int64 pages_total;
	int64 bad_pages;
	int unreadable_directories;
	int64 scrubs_finished;
	TimestampTz last_finished_at;
} ScrubProgress;

typedef struct Finding
{
	RelationFile file;
	uint32 page;
	Verdict verdict;
	int64 scrub; /* how many scrubs had finished when it was last seen */
	TimestampTz first_seen_at;
	TimestampTz last_seen_at;
} Finding;

typedef struct ScrubState
{
	ScrubProgress progress;
	int finding_count;
	Finding findings[MAX_FINDINGS];
} ScrubState;

extern void scrub_state_request_memory(void);
/* Loads what was saved, if the shared memory is new. */
extern void scrub_state_attach(void);

/* A copy in the current memory context. Throws unless the library was preloaded. */
extern ScrubState *scrub_state_copy(void);

/* When the next scrub is due, if the scrubber is on. */
extern TimestampTz scrub_next_start(const ScrubProgress *progress);

/* Only the scrubber calls the rest. */

/* When one more scrub has finished, this also forgets the findings that it did not see again. */
extern void scrub_state_publish(const ScrubProgress *progress);
extern void scrub_state_add_finding(const RelationFile *file, uint32 page, const Verdict *verdict);
/* Logs a failure instead of throwing. */
extern void scrub_state_save(void);
