/*
 * The scrubber, the background worker that checks every page, saves its progress in a file that
 * holds the bytes of a SavedState. The file is never fsynced, since that would delay the server's
 * commits, and losing the file only restarts the scrub from the beginning.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "pgstat.h"
#include "port/pg_crc32c.h"
#include "storage/fd.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#include "scrub_state.h"
#include "settings.h"

/*
 * The page scrubber's state file. Base backups exclude the contents of pg_stat_tmp, so a restored
 * server does not inherit a list of bad pages on another machine's disk.
 */
#define SAVED_PATH PG_STAT_TMP_DIR "/pgquiet_scrub"
#define TEMP_PATH SAVED_PATH ".new"
/*
 * The format version of the page scrubber's state file. Increment it whenever the layout of
 * ScrubState changes.
 */
#define SAVED_FORMAT 1
#define LOCK_NAME "pgquiet"

typedef struct SavedState
{
	uint32 format;
	pg_crc32c crc;
	ScrubState state;
} SavedState;

static ScrubState *shared;
static LWLock *lock;

static pg_crc32c
crc_of(const ScrubState *state)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, state, sizeof(*state));
	FIN_CRC32C(crc);
	return crc;
}

static void
load(void)
{
	int descriptor = OpenTransientFile(SAVED_PATH, O_RDONLY);

	memset(shared, 0, sizeof(*shared));
	if (descriptor < 0)
	{
		if (errno != ENOENT)
			ereport(LOG, errcode_for_file_access(),
					errmsg("could not open file \"%s\": %m", SAVED_PATH));
		return;
	}

	SavedState *saved = palloc(sizeof(*saved));

	if (read(descriptor, saved, sizeof(*saved)) == sizeof(*saved) &&
		saved->format == SAVED_FORMAT && EQ_CRC32C(saved->crc, crc_of(&saved->state)))
		*shared = saved->state;
	else
		ereport(LOG, errmsg("pgquiet scrub starts afresh because its state file \"%s\" is invalid",
							SAVED_PATH));
	pfree(saved);
	(void) CloseTransientFile(descriptor);
}

static bool
write_file(const char *path, const SavedState *saved)
{
	int descriptor = OpenTransientFile(path, O_WRONLY | O_CREAT | O_TRUNC);

	if (descriptor < 0)
		return false;

	/* A short write does not set errno, so assume that the disk is full. */
	errno = ENOSPC;

	bool written = write(descriptor, saved, sizeof(*saved)) == sizeof(*saved);
	int write_errno = errno;

	if (CloseTransientFile(descriptor) != 0)
		return false;
	errno = write_errno;
	return written;
}

void
scrub_state_save(void)
{
	static SavedState saved = {.format = SAVED_FORMAT};

	LWLockAcquire(lock, LW_SHARED);
	saved.state = *shared;
	LWLockRelease(lock);
	saved.crc = crc_of(&saved.state);
	if (!write_file(TEMP_PATH, &saved) || rename(TEMP_PATH, SAVED_PATH) != 0)
		ereport(LOG, errcode_for_file_access(),
				errmsg("could not write file \"%s\": %m", SAVED_PATH));
}

void
scrub_state_request_memory(void)
{
	RequestAddinShmemSpace(sizeof(ScrubState));
	RequestNamedLWLockTranche(LOCK_NAME, 1);
}

void
scrub_state_attach(void)
{
	bool found;

	shared = ShmemInitStruct("pgquiet scrub", sizeof(ScrubState), &found);
	lock = &GetNamedLWLockTranche(LOCK_NAME)->lock;
	if (!found)
		load();
}

ScrubState *
scrub_state_copy(void)
{
	if (shared == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("pgquiet scrubber is not loaded"),
				errhint("Add pgquiet to shared_preload_libraries, and restart the server."));

	ScrubState *copy = palloc(sizeof(*copy));

	LWLockAcquire(lock, LW_SHARED);
	*copy = *shared;
	LWLockRelease(lock);
	return copy;
}

TimestampTz
scrub_next_start(const ScrubProgress *progress)
{
	if (progress->started_at == 0)
		return GetCurrentTimestamp();
	return progress->started_at + settings.scrub_interval_s * USECS_PER_SEC;
}

static bool
is_from_earlier_scrub(const Finding *finding)
{
	return finding->scrub < shared->progress.scrubs_finished;
}

static void
forget_earlier_findings(void)
{
	int kept = 0;

	for (int i = 0; i < shared->finding_count; i++)
		if (!is_from_earlier_scrub(&shared->findings[i]))
			shared->findings[kept++] = shared->findings[i];
	shared->finding_count = kept;
}

void
scrub_state_forget(const RelationFile *file, uint32 page)
{
	int kept = 0;

	if (shared == NULL)
		return;
	LWLockAcquire(lock, LW_EXCLUSIVE);
	for (int i = 0; i < shared->finding_count; i++)
		if (shared->findings[i].page != page ||
			relation_file_compare(&shared->findings[i].file, file) != 0)
			shared->findings[kept++] = shared->findings[i];
	shared->finding_count = kept;
	LWLockRelease(lock);
}

void
scrub_state_publish(const ScrubProgress *progress)
{
	LWLockAcquire(lock, LW_EXCLUSIVE);
	if (progress->scrubs_finished > shared->progress.scrubs_finished)
		forget_earlier_findings();
	shared->progress = *progress;
	LWLockRelease(lock);
}

/*
 * Chooses where in the shared list of bad pages to record a bad page. Returns the page's existing
 * entry, else an unused entry, else an entry whose page was bad in an earlier pass over the cluster
 * and has not been found bad in this pass. Returns NULL if there is no such entry.
 */
static Finding *
entry_for(const RelationFile *file, uint32 page, TimestampTz now)
{
	Finding *vacant = NULL;

	for (int i = 0; i < shared->finding_count; i++)
	{
		Finding *finding = &shared->findings[i];

		if (finding->page == page && relation_file_compare(&finding->file, file) == 0)
			return finding;
		if (is_from_earlier_scrub(finding))
			vacant = finding;
	}
	if (shared->finding_count < MAX_FINDINGS)
		vacant = &shared->findings[shared->finding_count++];
	if (vacant != NULL)
		*vacant = (Finding){.file = *file, .page = page, .first_seen_at = now};
	return vacant;
}

void
scrub_state_add_finding(const RelationFile *file, uint32 page, const PageCheckResult *result)
{
	TimestampTz now = GetCurrentTimestamp();

	LWLockAcquire(lock, LW_EXCLUSIVE);

	Finding *finding = entry_for(file, page, now);

	if (finding != NULL)
	{
		finding->result = *result;
		finding->scrub = shared->progress.scrubs_finished;
		finding->last_seen_at = now;
	}
	LWLockRelease(lock);
}
