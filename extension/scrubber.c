/*
 * The scrubber walks files, not catalogs. It so reaches databases that refuse connections, and
 * holds no snapshot, relation lock or connection that could get in the way of VACUUM or DROP.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"

#include "counters.h"
#include "scrub_files.h"
#include "scrub_state.h"
#include "scrubber.h"
#include "settings.h"
#include "throttle.h"

#define WORKER_NAME "pgquiet scrubber"
#define RESTART_SECONDS 60
/* Bounds the work that a crash can lose. */
#define SAVE_EVERY_MICROSECONDS (30 * USECS_PER_SEC)
/* The wall clock may be set while we wait. */
#define LONGEST_WAIT_MS 60000

static ScrubProgress progress;
static uint64 last_saved;

static void
save(void)
{
	scrub_state_publish(&progress);
	scrub_state_save();
	last_saved = now_microseconds();
}

static void
save_on_exit(int code, Datum unused)
{
	scrub_state_save();
}

static bool
is_on(void)
{
	return settings.scrub_interval_s > 0;
}

static void
log_bad_page(const RelationFile *file, uint32 page, const Examination *found)
{
	RelationPath path = relation_file_path(file);

	ereport(WARNING, errcode(ERRCODE_DATA_CORRUPTED),
			errmsg("pgquiet scrub found a bad page in block %u of file \"%s\": %s",
				   relation_file_block(file, page), path.text, condition_name(found->condition)),
			found->condition == PAGE_BAD_CHECKSUM
				? errdetail("Expected checksum %u, found %u.", found->computed_checksum,
							found->stored_checksum)
				: 0,
			errhint("In that file's database, pg_filenode_relation(%u, %u) names the relation.",
					file->tablespace, file->number));
}

/* A ruined disk must not also fill the log. */
static void
report(const RelationFile *file, uint32 page, const Verdict *verdict)
{
	progress.bad_pages++;
	if (progress.bad_pages <= MAX_FINDINGS)
	{
		scrub_state_add_finding(file, page, verdict);
		log_bad_page(file, page, &verdict->page);
	}
	else if (progress.bad_pages == MAX_FINDINGS + 1)
		ereport(WARNING, errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("pgquiet scrub found over %d bad pages, and only counts the rest",
					   MAX_FINDINGS));
}

/* A new standby has torn pages on disk until it writes out what it has replayed. */
static bool
is_being_mended(const Verdict *verdict)
{
	return verdict->copy == COPY_DIRTY && RecoveryInProgress();
}

/* Returns how many pages exist. A file that cannot be opened counts as one unreadable page. */
static int
scrub_batch(int count)
{
	Verdict verdicts[BATCH_PAGES];
	int judged = judge_pages(&progress.file, progress.next_page, count, verdicts);

	if (judged < 0 && errno != ENOENT)
		report(&progress.file, progress.next_page, &(Verdict){.page.condition = PAGE_UNREADABLE});
	for (int i = 0; i < judged; i++)
		if (is_bad(verdicts[i].page.condition) && !is_being_mended(&verdicts[i]))
			report(&progress.file, progress.next_page + i, &verdicts[i]);
	return Max(judged, 0);
}

static uint32
pages_left_in(const ListedFile *listed)
{
	int order = relation_file_compare(&listed->file, &progress.file);

	if (order == 0)
		return listed->pages - Min(progress.next_page, listed->pages);
	return order > 0 ? listed->pages : 0;
}

/* Returns early if the scrubber is turned off. */
static void
scrub_file(const ListedFile *listed)
{
	for (uint32 left; (left = pages_left_in(listed)) > 0;)
	{
		int asked = throttle_admit(left);

		if (!is_on())
			return;
		progress.file = listed->file;
		progress.next_page = listed->pages - left;

		int judged = scrub_batch(asked);
		uint32 gone = judged < asked ? left - judged : 0;

		throttle_charge(judged);
		progress.next_page += judged + gone;
		progress.pages_checked += judged;
		progress.pages_total -= gone;
		scrub_state_publish(&progress);
		if (now_microseconds() - last_saved >= SAVE_EVERY_MICROSECONDS)
			save();
	}
}

static void
begin_or_resume(void)
{
	bool resumed = progress.under_way;

	if (!resumed)
		progress = (ScrubProgress){
			.under_way = true,
			.started_at = GetCurrentTimestamp(),
			.scrubs_finished = progress.scrubs_finished,
			.last_finished_at = progress.last_finished_at,
		};
	ereport(LOG,
			resumed ? errmsg("pgquiet scrub resumed after %lld pages",
							 (long long) progress.pages_checked)
					: errmsg("pgquiet scrub started"),
			DataChecksumsEnabled()
				? 0
				: errdetail("Data checksums are off, so only page headers are checked."));
}

static void
finish(void)
{
	progress.under_way = false;
	progress.scrubs_finished++;
	progress.last_finished_at = GetCurrentTimestamp();
	ereport(LOG, errmsg("pgquiet scrub finished: %lld pages checked, %lld bad",
						(long long) progress.pages_checked, (long long) progress.bad_pages));
}

static void
scrub(void)
{
	begin_or_resume();

	FileList list = scrub_files_list();

	progress.unreadable_directories =
		Max(progress.unreadable_directories, list.unreadable_directories);
	progress.pages_total = progress.pages_checked;
	for (size_t i = 0; i < list.count; i++)
		progress.pages_total += pages_left_in(&list.files[i]);
	save();

	for (size_t i = 0; i < list.count && is_on(); i++)
		scrub_file(&list.files[i]);
	pfree(list.files);
	if (is_on())
		finish();
	save();
}

static long
milliseconds_until_due(void)
{
	if (!is_on())
		return LONGEST_WAIT_MS;
	if (progress.under_way)
		return 0;

	TimestampTz due = scrub_next_start(&progress);
	int64 microseconds = Max(due - GetCurrentTimestamp(), 0);

	return Min((microseconds + 999) / 1000, LONGEST_WAIT_MS);
}

void
pgquiet_scrubber_main(Datum unused)
{
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	/* To no database, but it shows the worker in pg_stat_activity. */
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	/* A pin needs an owner, and there is no transaction to provide one. */
	CreateAuxProcessResourceOwner();
	MemoryContextSwitchTo(TopMemoryContext);
	throttle_as_scrubber();

	ScrubState *state = scrub_state_copy();

	progress = state->progress;
	pfree(state);
	before_shmem_exit(save_on_exit, 0);

	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		settings_reload_if_asked();

		long wait_ms = milliseconds_until_due();

		if (wait_ms == 0)
			scrub();
		else
		{
			(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, wait_ms,
							 PG_WAIT_EXTENSION);
			ResetLatch(MyLatch);
		}
	}
}

void
scrubber_register(void)
{
	BackgroundWorker worker = {
		.bgw_name = WORKER_NAME,
		.bgw_type = WORKER_NAME,
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_library_name = "pgquiet",
		.bgw_function_name = "pgquiet_scrubber_main",
	};

	RegisterBackgroundWorker(&worker);
}
