/*
 * Checks the pages of a relation file that the server may be writing, without reporting a torn read
 * as a bad page.
 *
 * Pages are first read with no lock. A page that fails verification is not yet known to be bad,
 * since the read may have overlapped a write. The recheck relies on two rules of the buffer
 * manager:
 *
 * - A process that writes a buffer out holds the buffer's content lock, in shared mode or, from
 *   PostgreSQL 19 on, in share-exclusive mode. A read under the exclusive lock therefore overlaps
 *   no write, and its result is final.
 * - The writer also holds a pin, and a pinned buffer stays valid and stays in the mapping table,
 *   even if its relation is being truncated or dropped. If a page has no valid buffer at some
 *   instant, no write of it is in progress then. So a bad page that reads the same before and after
 *   that instant is really bad.
 *
 * No page is loaded into shared buffers, and no buffer mapping lock is held during I/O.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/memutils.h"

#include "compat.h"
#include "counters.h"
#include "quiet_read.h"
#include "settings.h"
#include "page_check.h"

typedef struct Batch
{
	const RelationFile *file;
	QuietFile source;
	bool checksums;
	uint64 read_microseconds;
} Batch;

/*
 * Returns aligned memory into which to read BATCH_PAGES pages, and one more for rereading a page
 * that looks bad. The memory is kept, so that later batches cause no page faults.
 */
static char *
batch_memory(void)
{
	static char *memory;

	if (memory == NULL)
		memory =
			MemoryContextAlloc(TopMemoryContext, (BATCH_PAGES + 1) * BLCKSZ + DIRECT_ALIGNMENT);
	return (char *) TYPEALIGN(DIRECT_ALIGNMENT, memory);
}

/* Reads up to "count" pages. Returns the number of whole pages read, or -1 on a read error. */
static int
read_pages(Batch *batch, char *bytes, uint32 first, int count)
{
	uint64 started = now_microseconds();
	ssize_t length =
		quiet_read(&batch->source, bytes, (size_t) count * BLCKSZ, (off_t) first * BLCKSZ);

	batch->read_microseconds += now_microseconds() - started;
	return length < 0 ? -1 : (int) (length / BLCKSZ);
}

Buffer
pin_if_resident(const RelationFile *file, BlockNumber block)
{
	RelFileLocator locator = {file->tablespace, file->database, file->number};
	BufferTag tag;

	/* A temporary relation is written only by this session, and never through shared buffers. */
	if (file->temporary_owner != NOT_TEMPORARY)
		return InvalidBuffer;

	InitBufferTag(&tag, &locator, file->fork, block);

	uint32 hash = BufTableHashCode(&tag);
	LWLock *partition = BufMappingPartitionLock(hash);

	for (;;)
	{
		LWLockAcquire(partition, LW_SHARED);

		int id = BufTableLookup(&tag, hash);

		/* A query that failed on a bad page leaves a buffer that is mapped but not BM_VALID. */
		bool valid = id >= 0 && (BUFFER_STATE(id) & BM_VALID);

		LWLockRelease(partition);
		if (!valid)
			return InvalidBuffer;
		if (ReadRecentBuffer(locator, file->fork, block, id + 1))
			return id + 1;
		CHECK_FOR_INTERRUPTS();
	}
}

/*
 * Waits for any write to the file that is in progress. Index builds bypass shared buffers, so no
 * PostgreSQL lock covers their writes, but a write holds the kernel's inode lock. lseek(SEEK_DATA)
 * waits for that lock on ext4, btrfs and tmpfs, and on XFS every read does.
 */
static void
wait_for_unbuffered_writes(const Batch *batch, uint32 page)
{
	(void) lseek(batch->source.descriptor, (off_t) page * BLCKSZ, SEEK_DATA);
}

/*
 * Reads one page from disk, holding the exclusive content lock if the page is in shared buffers.
 * Returns 1, 0 if the page is past the end of the file, or -1 on a read error.
 */
static int
read_excluding_writers(Batch *batch, char *bytes, uint32 page, CachedCopy *copy)
{
	Buffer buffer = pin_if_resident(batch->file, relation_file_block(batch->file, page));

	if (!BufferIsValid(buffer))
	{
		*copy = COPY_NONE;
		return read_pages(batch, bytes, page, 1);
	}

	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);

	int outcome = read_pages(batch, bytes, page, 1);
	uint64 state = BUFFER_STATE(buffer - 1);

	UnlockReleaseBuffer(buffer);
	*copy = (state & BM_DIRTY) ? COPY_DIRTY : COPY_CLEAN;
	return outcome;
}

/*
 * Returns whether the open file has been deleted. DROP DATABASE unlinks files without truncating
 * them.
 */
static bool
is_unlinked(const Batch *batch)
{
	struct stat status;

	return fstat(batch->source.descriptor, &status) == 0 && status.st_nlink == 0;
}

/*
 * Rereads a page that looked bad until it is certain whether the page is bad, and stores the
 * result. Returns false if the page no longer exists. "earlier" is a page-sized buffer, which holds
 * the bytes of the first read if "was_read" is true.
 */
static bool
recheck_page(Batch *batch, uint32 page, char *earlier, bool was_read, PageCheckResult *result)
{
	char *latest = batch_memory() + BATCH_PAGES * BLCKSZ;
	bool failed_before = false;

	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (was_read)
			wait_for_unbuffered_writes(batch, page);

		int outcome = read_excluding_writers(batch, latest, page, &result->copy);
		bool final;

		if (outcome == 0)
			return false;
		if (outcome < 0)
		{
			result->verification = (PageVerification){.condition = PAGE_UNREADABLE};
			final = failed_before;
			failed_before = true;
		}
		else
		{
			result->verification =
				page_verify(latest, relation_file_block(batch->file, page), batch->checksums);
			if (!page_is_bad(result->verification.condition))
				return true;
			final = result->copy != COPY_NONE || (was_read && memcmp(earlier, latest, BLCKSZ) == 0);
			memcpy(earlier, latest, BLCKSZ);
			was_read = true;
		}
		if (final)
			return !is_unlinked(batch);
	}
}

static int
check_open_file(Batch *batch, uint32 first, int count, PageCheckResult *results)
{
	char *pages = batch_memory();
	int present = settings.always_lock ? -1 : read_pages(batch, pages, first, count);
	/*
	 * If reading the whole batch of pages failed or was skipped, the loop below reads each page
	 * alone, which shows exactly which pages are unreadable.
	 */
	bool was_read = present >= 0;
	int checked;
	int rechecked = 0;
	int bad = 0;

	for (checked = 0; checked < (was_read ? present : count); checked++)
	{
		char *bytes = pages + checked * BLCKSZ;
		uint32 page = first + checked;
		PageCheckResult *result = &results[checked];

		if (was_read)
		{
			result->verification =
				page_verify(bytes, relation_file_block(batch->file, page), batch->checksums);
			result->copy = COPY_NONE;
			if (!page_is_bad(result->verification.condition))
				continue;
		}
		rechecked++;
		if (!recheck_page(batch, page, bytes, was_read, result))
			break;
		bad += page_is_bad(result->verification.condition);
	}

	counter_add(PAGES_READ, checked);
	counter_add(PAGES_RECHECKED, rechecked);
	counter_add(BAD_PAGES, bad);
	counter_add(READ_MICROSECONDS, batch->read_microseconds);
	return checked;
}

int
check_pages(const RelationFile *file, uint32 first, int count, PageCheckResult *results)
{
	RelationPath path = relation_file_path(file);
	Batch batch = {.file = file, .checksums = DataChecksumsEnabled()};

	Assert(count <= BATCH_PAGES);
	CHECK_FOR_INTERRUPTS();
	if (!quiet_open(&batch.source, path.text))
		return -1;

	/*
	 * Do not read past the end of the file, because a short O_DIRECT read would be repeated through
	 * the kernel's page cache.
	 */
	off_t remaining = Max(batch.source.status.st_size / BLCKSZ - first, 0);
	int checked = check_open_file(&batch, first, Min(count, remaining), results);

	quiet_close(&batch.source);
	return checked;
}

void
row_add_bad_page(Row *row, const RelationFile *file, uint32 page, const PageCheckResult *result)
{
	static const char *const copy_names[] = {
		[COPY_NONE] = "no", [COPY_CLEAN] = "clean", [COPY_DIRTY] = "dirty"};
	RelationPath path = relation_file_path(file);
	bool has_checksums = result->verification.condition == PAGE_BAD_CHECKSUM;

	row_add_text(row, path.text);
	row_add_text(row, forkNames[file->fork]);
	row_add(row, Int64GetDatum(relation_file_block(file, page)));
	row_add_text(row, page_condition_name(result->verification.condition));
	row_add_if(row, has_checksums, Int32GetDatum(result->verification.computed_checksum));
	row_add_if(row, has_checksums, Int32GetDatum(result->verification.stored_checksum));
	row_add_text(row, copy_names[result->copy]);
}
