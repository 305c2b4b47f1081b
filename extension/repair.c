/*
 * The functions with which "pgquiet repair" puts rebuilt pages into a running server.
 *
 * pgquiet_begin_repair stops all changes to one relation until the transaction ends, and returns
 * the LSN before which they all lie. The client reads the WAL up to there, and passes each page as
 * it must be at that LSN to pgquiet_repair_page. After the transaction, pgquiet_flush_page writes
 * the pages out.
 *
 * Relations are named by their files and never opened, because they may be in another database,
 * and because the catalogs may be what is damaged.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xact.h"
#include "access/xloginsert.h"
#include "access/xlogutils.h"
#include "catalog/pg_database_d.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/fd.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/procsignal.h"
#include "storage/smgr.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "page_check.h"
#include "quiet_read.h"
#include "scrub_state.h"

/* The name under which the client builds a missing file, in the directory that the file belongs in.
 */
#define NEW_FILE_NAME "pgsql_tmp_pgquiet_repair"
#define PAUSE_POLL_MICROSECONDS 200

/* The repair that the current transaction has begun. */
static struct
{
	Relation relation; /* a fake relcache entry, or NULL if no repair has begun */
	RelationFile file;
	bool is_standby;
	bool must_resume_replay;
	bool is_logged;
	XLogRecPtr lsn;
} repair;

static void
end_repair(XactEvent event, void *argument)
{
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT && event != XACT_EVENT_PREPARE)
		return;
	if (repair.must_resume_replay)
		SetRecoveryPause(false);
	if (repair.relation != NULL)
		FreeFakeRelcacheEntry(repair.relation);
	memset(&repair, 0, sizeof(repair));
}

static RelationFile
parse_path(const text *argument)
{
	char *path = text_to_cstring(argument);
	RelationFile file;

	if (!relation_file_parse(path, &file))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("\"%s\" is not the path of a relation file", path));
	return file;
}

/* Returns the segment file of "fork" that has this block. */
static RelationFile
segment_with(RelationFile fork, int64 block)
{
	if (block < 0 || block > MaxBlockNumber)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid block number"));
	fork.segment = block / RELSEG_SIZE;
	return fork;
}

static RelFileLocator
repaired_locator(void)
{
	return (RelFileLocator){repair.file.tablespace, repair.file.database, repair.file.number};
}

static SMgrRelation
repaired_files(void)
{
	return smgropen(repaired_locator(), INVALID_PROC_NUMBER);
}

static void
pause_replay(void)
{
	TimestampTz began = GetCurrentTimestamp();

	repair.must_resume_replay = GetRecoveryPauseState() == RECOVERY_NOT_PAUSED;
	SetRecoveryPause(true);
	WakeupRecovery();
	while (GetRecoveryPauseState() != RECOVERY_PAUSED)
	{
		if (LockTimeout > 0 &&
			TimestampDifferenceExceeds(began, GetCurrentTimestamp(), LockTimeout))
			ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
					errmsg("WAL replay did not pause within lock_timeout"));
		CHECK_FOR_INTERRUPTS();
		pg_usleep(PAUSE_POLL_MICROSECONDS);
	}
}

static void
lock_relation(Oid relation)
{
	LOCKTAG tag;

	/* This keeps the database from being dropped, moved or copied. */
	if (OidIsValid(repair.file.database))
		LockSharedObject(DatabaseRelationId, repair.file.database, 0, RowExclusiveLock);
	SET_LOCKTAG_RELATION(tag, repair.file.database, relation);
	(void) LockAcquire(&tag, AccessExclusiveLock, false, false);
	/* The lock is logged once it is held, so its record follows every change to the relation. */
	XLogFlush(XactLastRecEnd);
}

PG_FUNCTION_INFO_V1(pgquiet_begin_repair);

Datum
pgquiet_begin_repair(PG_FUNCTION_ARGS)
{
	static bool has_callback;
	TimeLineID timeline;
	Row row = {0};

	/* A subtransaction's rollback would release the lock without ending the repair. */
	if (repair.relation != NULL || IsSubTransaction())
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("a repair needs a transaction of its own"));
	if (!has_callback)
		RegisterXactCallback(end_repair, NULL);
	has_callback = true;

	repair.file = parse_path(PG_GETARG_TEXT_PP(0));
	repair.is_standby = RecoveryInProgress();
	if (repair.is_standby)
		pause_replay();
	else
		lock_relation(PG_GETARG_OID(1));
	repair.lsn = repair.is_standby ? GetXLogReplayRecPtr(&timeline) : GetFlushRecPtr(&timeline);
	repair.is_logged = !repair.is_standby && (repair.file.fork == INIT_FORKNUM ||
											  !smgrexists(repaired_files(), INIT_FORKNUM));

	/* The entry must outlast an error, since the storage manager keeps a pointer into it. */
	MemoryContext previous = MemoryContextSwitchTo(TopMemoryContext);

	repair.relation = CreateFakeRelcacheEntry(repaired_locator());
	MemoryContextSwitchTo(previous);

	row_add(&row, Int64GetDatum(timeline));
	row_add(&row, LSNGetDatum(repair.lsn));
	return row_as_result(&row, fcinfo);
}

static void
require_repair(void)
{
	if (repair.relation == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("pgquiet_begin_repair() has not been called in this transaction"));
	if (repair.is_standby && (!RecoveryInProgress() || GetRecoveryPauseState() != RECOVERY_PAUSED ||
							  GetXLogReplayRecPtr(NULL) != repair.lsn))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("WAL replay was resumed during the repair"));
}

static void
put_missing_file_in_place(int32 segment)
{
	RelationFile file = segment_with(repair.file, (int64) segment * RELSEG_SIZE);
	RelationPath path = relation_file_path(&file);
	RelationPath directory = path;

	get_parent_directory(directory.text);
	if (access(path.text, F_OK) == 0)
		ereport(ERROR, errcode(ERRCODE_DUPLICATE_FILE),
				errmsg("file \"%s\" is not missing", path.text));
	(void) durable_rename(psprintf("%s/" NEW_FILE_NAME, directory.text), path.text, ERROR);
}

PG_FUNCTION_INFO_V1(pgquiet_reopen_files);

/*
 * Makes every process close its relation files, after renaming a missing segment into place if one
 * is given. A process would otherwise go on writing to the deleted file, and a standby's startup
 * process would keep a wrong size. Both steps are in one call, so that a client's death cannot
 * separate them. PostgreSQL 14 cannot close the files, and there the client rules out both cases.
 */
Datum
pgquiet_reopen_files(PG_FUNCTION_ARGS)
{
	require_repair();
	if (!PG_ARGISNULL(0))
		put_missing_file_in_place(PG_GETARG_INT32(0));
#if PG_VERSION_NUM >= 150000
	WaitForProcSignalBarrier(EmitProcSignalBarrier(PROCSIGNAL_BARRIER_SMGRRELEASE));
#endif
	PG_RETURN_VOID();
}

static char *
aligned_copy(const char *page)
{
	char *copy = (char *) TYPEALIGN(DIRECT_ALIGNMENT, palloc(BLCKSZ + DIRECT_ALIGNMENT));

	return memcpy(copy, page, BLCKSZ);
}

/*
 * Whether a locked buffer holds the true page. It does not if the server has read zeros and at most
 * initialized them, or has read the bad page with ignore_checksum_failure.
 */
static bool
is_true_copy(Buffer buffer, char *scratch, const PageVerification *on_disk)
{
	memcpy(scratch, BufferGetPage(buffer), BLCKSZ);

	PageVerification copy = page_verify(scratch, BufferGetBlockNumber(buffer), true);

	if (copy.condition == PAGE_BAD_CHECKSUM && on_disk->condition == PAGE_BAD_CHECKSUM &&
		copy.stored_checksum == on_disk->stored_checksum &&
		copy.computed_checksum == on_disk->computed_checksum)
		return false;
	return (copy.condition == PAGE_GOOD || copy.condition == PAGE_BAD_CHECKSUM) &&
		   !(PageGetLSN(scratch) == InvalidXLogRecPtr && PageIsEmpty(scratch));
}

/*
 * A standby has no full-page image with which to mend a torn write, and without checksums nothing
 * would show one. So the page is first stored with an invalid header. The later write then changes
 * only the first sector, which a power cut cannot tear.
 */
static void
store_with_invalid_header(BlockNumber block, const char *page)
{
	char *copy = aligned_copy(page);

	((PageHeader) copy)->pd_flags = PG_UINT16_MAX;
	smgrwrite(repaired_files(), repair.file.fork, block, copy, true);
	smgrimmedsync(repaired_files(), repair.file.fork);
}

/* Marks a locked buffer dirty and logs it, after filling it with "page" if that is not NULL. */
static void
log_and_release(Buffer buffer, const char *page)
{
	START_CRIT_SECTION();
	if (page != NULL)
		memcpy(BufferGetPage(buffer), page, BLCKSZ);
	MarkBufferDirty(buffer);
	if (repair.is_logged)
		(void) log_newpage_buffer(buffer, false);
	END_CRIT_SECTION();
	UnlockReleaseBuffer(buffer);
}

static char *
rebuilt_page(const bytea *argument, BlockNumber block)
{
	if (VARSIZE_ANY_EXHDR(argument) != BLCKSZ)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("a page must have %d bytes", BLCKSZ));

	char *page = aligned_copy(VARDATA_ANY(argument));
	PageVerification verification = page_verify(page, block, DataChecksumsEnabled());

	if (page_is_bad(verification.condition) || verification.lsn > repair.lsn)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("the page is not valid for block %u", block));
	if (block >= smgrnblocks(repaired_files(), repair.file.fork))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("block %u is beyond the end of the relation", block));
	return page;
}

PG_FUNCTION_INFO_V1(pgquiet_repair_page);

/*
 * Makes sure that a block has a good page, which is dirty in shared buffers and logged. Returns
 * where that page came from: "buffers", "disk" if the block is not damaged, or "argument". Returns
 * NULL, and changes nothing, if the block is damaged and the page is NULL.
 */
Datum
pgquiet_repair_page(PG_FUNCTION_ARGS)
{
	require_repair();

	int64 block = PG_ARGISNULL(0) ? -1 : PG_GETARG_INT64(0);
	RelationFile file = segment_with(repair.file, block);
	char *page = PG_ARGISNULL(1) ? NULL : rebuilt_page(PG_GETARG_BYTEA_PP(1), block);
	char *scratch = palloc(BLCKSZ);
	PageCheckResult disk;

	if (check_pages(&file, block % RELSEG_SIZE, 1, &disk) < 1)
		disk.verification = (PageVerification){.condition = PAGE_UNREADABLE};

	bool is_intact = disk.verification.condition == PAGE_GOOD;
	Buffer buffer = is_intact
						? ReadBufferExtended(repair.relation, file.fork, block, RBM_NORMAL, NULL)
						: pin_if_resident(&file, block);

	if (BufferIsValid(buffer))
	{
		/* With ignore_checksum_failure, the buffer may be the bad page with more hint bits. */
		bool prefers_argument = page != NULL && disk.verification.condition == PAGE_BAD_CHECKSUM;

		LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
		if (!prefers_argument && is_true_copy(buffer, scratch, &disk.verification))
		{
			log_and_release(buffer, NULL);
			PG_RETURN_TEXT_P(cstring_to_text(is_intact ? "disk" : "buffers"));
		}
		UnlockReleaseBuffer(buffer);
	}
	if (page == NULL)
		PG_RETURN_NULL();

	if (repair.is_standby && !DataChecksumsEnabled())
		store_with_invalid_header(block, page);
	buffer = ReadBufferExtended(repair.relation, file.fork, block, RBM_ZERO_AND_LOCK, NULL);
	/* Someone may just have resumed a standby's replay, which may have restored a newer image. */
	log_and_release(
		buffer, PageGetLSN(BufferGetPage(buffer)) > repair.lsn && repair.is_standby ? NULL : page);
	PG_RETURN_TEXT_P(cstring_to_text("argument"));
}

PG_FUNCTION_INFO_V1(pgquiet_flush_page);

/* Writes out a repaired page, if it is still dirty in shared buffers. */
Datum
pgquiet_flush_page(PG_FUNCTION_ARGS)
{
	int64 block = PG_GETARG_INT64(1);
	RelationFile file = segment_with(parse_path(PG_GETARG_TEXT_PP(0)), block);
	Buffer buffer = pin_if_resident(&file, block);

	if (BufferIsValid(buffer))
	{
		LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
		FlushOneBuffer(buffer);
		UnlockReleaseBuffer(buffer);
	}
	scrub_state_forget(&file, block % RELSEG_SIZE);
	PG_RETURN_VOID();
}
