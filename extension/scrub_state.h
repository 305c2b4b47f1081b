/*
 * The progress of the scrubber (the background worker that checks every page) and the bad pages
 * that it has found. Both are in shared memory, and are saved across restarts.
 */
#pragma once

#include "datatype/timestamp.h"

#include "page_check.h"

#define MAX_FINDINGS 1000

typedef struct ScrubProgress
{
	bool in_progress;
	TimestampTz started_at; /* when the latest page scrub began; zero before the first */
	RelationFile file;		/* the page scrub resumes at next_page of this file */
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
	PageCheckResult result;
	int64 scrub; /* how many page scrubs had finished when this bad page was last seen */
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
/*
 * Attaches to the page scrubber's state in shared memory, and loads its state file if the shared
 * memory is new.
 */
extern void scrub_state_attach(void);

/*
 * Returns a copy of the page scrubber's shared state in the current memory context. Throws an error
 * unless the library is in shared_preload_libraries.
 */
extern ScrubState *scrub_state_copy(void);

/*
 * Returns when the next scrub (background check of every page) is due. The result is meaningful
 * only if pgquiet.scrub_interval is not zero.
 */
extern TimestampTz scrub_next_start(const ScrubProgress *progress);

/* Removes a repaired page from the scrubber's findings. Does nothing without the scrubber. */
extern void scrub_state_forget(const RelationFile *file, uint32 page);

/* Only the page scrubber's background worker may call the functions below. */

/*
 * Copies the page scrubber's progress to shared memory. If a pass over all pages has just finished,
 * this also forgets the bad pages from earlier passes that it did not see again.
 */
extern void scrub_state_publish(const ScrubProgress *progress);
extern void scrub_state_add_finding(const RelationFile *file, uint32 page,
									const PageCheckResult *result);
/*
 * Writes the page scrubber's shared state to its state file. A failure is logged, and throws no
 * error.
 */
extern void scrub_state_save(void);
