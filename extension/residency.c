#include "postgres.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "counters.h"
#include "residency.h"

/* Linux 6.5. Older C libraries have no name for it. */
#define CACHESTAT_SYSCALL 451
#define SMALLEST_PAGE_BYTES 4096

/*
 * A read-ahead mark left by another process makes the kernel fetch pages past our range, and
 * those must not pass for warm ones in the next call. So notes run ahead and outlive a call.
 */
#define NOTED_AHEAD_BYTES (32 * 1024 * 1024)
/* Old notes would evict what the server has read since. */
#define NOTES_IDLE_MICROSECONDS (1000 * 1000)

typedef struct PageSpan
{
	off_t first;
	off_t end;
} PageSpan;

static struct
{
	dev_t device;
	ino_t inode;
	uint64 last_used;
	PageSpan span;
	unsigned char warm[(MAX_RANGE_BYTES + NOTED_AHEAD_BYTES) / SMALLEST_PAGE_BYTES + 2];
} notes;

static off_t
page_bytes(void)
{
	return sysconf(_SC_PAGESIZE);
}

static PageSpan
pages_of(off_t offset, size_t length)
{
	return (PageSpan){offset / page_bytes(), (offset + length + page_bytes() - 1) / page_bytes()};
}

/* Calls every page warm on failure, so that nothing looks like ours to drop. */
static void
ask_kernel(const QuietFile *file, PageSpan span, unsigned char *warm)
{
	size_t count = span.end - span.first;
	size_t length = count * page_bytes();
	void *mapping =
		mmap(NULL, length, PROT_READ, MAP_SHARED, file->descriptor, span.first * page_bytes());

	if (mapping == MAP_FAILED || mincore(mapping, length, warm) != 0)
		memset(warm, 1, count);
	if (mapping != MAP_FAILED)
		munmap(mapping, length);
	for (size_t i = 0; i < count; i++)
		warm[i] &= 1;
}

bool
residency_is_cold(const QuietFile *file, off_t offset, size_t length)
{
	/* Laid out as struct cachestat_range and struct cachestat, which starts with the count. */
	uint64 range[2] = {offset, length};
	uint64 counts[5] = {0};

	if (syscall(CACHESTAT_SYSCALL, file->descriptor, range, counts, 0) == 0)
		return counts[0] == 0;

	unsigned char warm[MAX_RANGE_BYTES / SMALLEST_PAGE_BYTES + 1];
	PageSpan span = pages_of(offset, length);

	ask_kernel(file, span, warm);
	return memchr(warm, 1, span.end - span.first) == NULL;
}

static bool
notes_cover(const QuietFile *file, off_t page)
{
	return notes.span.first <= page && page < notes.span.end &&
		   notes.device == file->status.st_dev && notes.inode == file->status.st_ino;
}

void
residency_note(const QuietFile *file, off_t offset, size_t length)
{
	PageSpan wanted = pages_of(offset, length + NOTED_AHEAD_BYTES);
	off_t kept = 0;

	if (notes_cover(file, wanted.first) &&
		now_microseconds() - notes.last_used < NOTES_IDLE_MICROSECONDS)
	{
		kept = notes.span.end - wanted.first;
		memmove(notes.warm, notes.warm + (wanted.first - notes.span.first), kept);
	}

	/* Pages past the end are not cold: the server may be about to write them. */
	off_t file_end = pages_of(0, file->status.st_size).end;
	PageSpan missing = {wanted.first + kept, Min(wanted.end, file_end)};

	if (missing.first < missing.end)
		ask_kernel(file, missing, notes.warm + kept);
	notes.device = file->status.st_dev;
	notes.inode = file->status.st_ino;
	notes.last_used = now_microseconds();
	notes.span = (PageSpan){wanted.first, Max(missing.first, missing.end)};
}

void
residency_drop_noted_cold(const QuietFile *file, off_t offset, size_t length)
{
	PageSpan span = pages_of(offset, length);
	off_t end = Min(span.end, notes.span.end);

	if (!notes_cover(file, span.first))
		return;
	for (off_t page = span.first; page < end; page++)
	{
		off_t run_start = page;

		while (page < end && !notes.warm[page - notes.span.first])
			page++;
		if (page > run_start)
			(void) posix_fadvise(file->descriptor, run_start * page_bytes(),
								 (page - run_start) * page_bytes(), POSIX_FADV_DONTNEED);
	}
}
