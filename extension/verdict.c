/*
 * Pages are first read with no lock. One that looks bad is only a suspect, since the read may have
 * overlapped a write. Two rules of the buffer manager then settle it:
 *
 * - Whoever writes a buffer out holds its content lock in shared mode. A read under the exclusive
 *   lock therefore overlaps no write, and is final.
 * - The writer also holds a pin, and a pinned buffer stays valid and stays in the mapping table,
 *   even if its relation is being truncated or dropped. If there is no valid buffer, no write-out
 *   is under way at that instant, so bad bytes that are the same before and after it are final.
 *
 * Nothing is loaded into shared buffers, and no mapping lock is held during I/O.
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
#include "verdict.h"

typedef struct Batch
{
	const RelationFile *file;
	QuietFile source;
	bool checksums;
	uint64 read_microseconds;
} Batch;

/* Room for a batch and one more page, kept so that later calls cause no page faults. */
static char *
batch_memory(void)
{
	static char *memory;

	if (memory == NULL)
		memory =
			MemoryContextAlloc(TopMemoryContext, (BATCH_PAGES + 1) * BLCKSZ + DIRECT_ALIGNMENT);
	return (char *) TYPEALIGN(DIRECT_ALIGNMENT, memory);
}

/* Returns the number of whole pages, or -1. */
static int
read_pages(Batch *batch, char *bytes, uint32 first, int count)
{
	uint64 started = now_microseconds();
	ssize_t length =
		quiet_read(&batch->source, bytes, (size_t) count * BLCKSZ, (off_t) first * BLCKSZ);

	batch->read_microseconds += now_microseconds() - started;
	return length < 0 ? -1 : (int) (length / BLCKSZ);
}

/* Returns the page's buffer, pinned, or InvalidBuffer if it had no valid one at some instant. */
static Buffer
pin_if_resident(const RelationFile *file, BlockNumber block)
{
	RelFileLocator locator = {file->tablespace, file->database, file->number};
	BufferTag tag;

	/* Only this session writes its temporary relations, and not through shared buffers. */
	if (file->temporary_owner != NOT_TEMPORARY)
		return InvalidBuffer;

	InitBufferTag(&tag, &locator, file->fork, block);

	uint32 hash = BufTableHashCode(&tag);
	LWLock *partition = BufMappingPartitionLock(hash);

	for (;;)
	{
		LWLockAcquire(partition, LW_SHARED);

		int id = BufTableLookup(&tag, hash);

		/* A query that trips over a bad page leaves a buffer that is mapped but never valid. */
		bool valid = id >= 0 && (pg_atomic_read_u32(&GetBufferDescriptor(id)->state) & BM_VALID);

		LWLockRelease(partition);
		if (!valid)
			return InvalidBuffer;
		if (ReadRecentBuffer(locator, file->fork, block, id + 1))
			return id + 1;
		CHECK_FOR_INTERRUPTS();
	}
}

/*
 * Index builds write past shared buffers, where no lock of the server's covers them. A write holds
 * the inode's lock, though. Seeking data waits for that on ext4, btrfs and tmpfs, as any read does
 * on XFS.
 */
static void
wait_for_unbuffered_writes(const Batch *batch, uint32 page)
{
	(void) lseek(batch->source.descriptor, (off_t) page * BLCKSZ, SEEK_DATA);
}

/* Reads one page, under its buffer's lock if it has one. Returns as read_pages does. */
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
	uint32 state = pg_atomic_read_u32(&GetBufferDescriptor(buffer - 1)->state);

	UnlockReleaseBuffer(buffer);
	*copy = (state & BM_DIRTY) ? COPY_DIRTY : COPY_CLEAN;
	return outcome;
}

/* Dropping a database unlinks its files without emptying them. */
static bool
is_unlinked(const Batch *batch)
{
	struct stat status;

	return fstat(batch->source.descriptor, &status) == 0 && status.st_nlink == 0;
}

/*
 * Gives the final verdict, or returns false if the page no longer exists. "earlier" is room for a
 * page, and holds the suspect's bytes if "was_read".
 */
static bool
settle(Batch *batch, uint32 page, char *earlier, bool was_read, Verdict *verdict)
{
	char *latest = batch_memory() + BATCH_PAGES * BLCKSZ;
	bool failed_before = false;

	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (was_read)
			wait_for_unbuffered_writes(batch, page);

		int outcome = read_excluding_writers(batch, latest, page, &verdict->copy);
		bool final;

		if (outcome == 0)
			return false;
		if (outcome < 0)
		{
			verdict->page = (Examination){.condition = PAGE_UNREADABLE};
			final = failed_before;
			failed_before = true;
		}
		else
		{
			verdict->page =
				page_examine(latest, relation_file_block(batch->file, page), batch->checksums);
			if (!is_bad(verdict->page.condition))
				return true;
			final =
				verdict->copy != COPY_NONE || (was_read && memcmp(earlier, latest, BLCKSZ) == 0);
			memcpy(earlier, latest, BLCKSZ);
			was_read = true;
		}
		if (final)
			return !is_unlinked(batch);
	}
}

static int
judge_open_file(Batch *batch, uint32 first, int count, Verdict *verdicts)
{
	char *pages = batch_memory();
	int present = settings.always_lock ? -1 : read_pages(batch, pages, first, count);
	/* Going page by page also narrows a read error down. */
	bool was_read = present >= 0;
	int judged;
	int rechecked = 0;
	int bad = 0;

	for (judged = 0; judged < (was_read ? present : count); judged++)
	{
		char *bytes = pages + judged * BLCKSZ;
		uint32 page = first + judged;
		Verdict *verdict = &verdicts[judged];

		if (was_read)
		{
			verdict->page =
				page_examine(bytes, relation_file_block(batch->file, page), batch->checksums);
			verdict->copy = COPY_NONE;
			if (!is_bad(verdict->page.condition))
				continue;
		}
		rechecked++;
		if (!settle(batch, page, bytes, was_read, verdict))
			break;
		bad += is_bad(verdict->page.condition);
	}

	counter_add(PAGES_READ, judged);
	counter_add(PAGES_RECHECKED, rechecked);
	counter_add(BAD_PAGES, bad);
	counter_add(READ_MICROSECONDS, batch->read_microseconds);
	return judged;
}

int
judge_pages(const RelationFile *file, uint32 first, int count, Verdict *verdicts)
{
	RelationPath path = relation_file_path(file);
	Batch batch = {.file = file, .checksums = DataChecksumsEnabled()};

	Assert(count <= BATCH_PAGES);
	CHECK_FOR_INTERRUPTS();
	if (!quiet_open(&batch.source, path.text))
		return -1;

	/* A read that runs past the end could not be a direct one. */
	off_t remaining = Max(batch.source.status.st_size / BLCKSZ - first, 0);
	int judged = judge_open_file(&batch, first, Min(count, remaining), verdicts);

	quiet_close(&batch.source);
	return judged;
}

void
row_add_bad_page(Row *row, const RelationFile *file, uint32 page, const Verdict *verdict)
{
	static const char *const copy_names[] = {
		[COPY_NONE] = "no", [COPY_CLEAN] = "clean", [COPY_DIRTY] = "dirty"};
	RelationPath path = relation_file_path(file);
	bool has_checksums = verdict->page.condition == PAGE_BAD_CHECKSUM;

	row_add_text(row, path.text);
	row_add_text(row, forkNames[file->fork]);
	row_add(row, Int64GetDatum(relation_file_block(file, page)));
	row_add_text(row, condition_name(verdict->page.condition));
	row_add_if(row, has_checksums, Int32GetDatum(verdict->page.computed_checksum));
	row_add_if(row, has_checksums, Int32GetDatum(verdict->page.stored_checksum));
	row_add_text(row, copy_names[verdict->copy]);
}
