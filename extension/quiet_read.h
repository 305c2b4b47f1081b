/* Reads that leave the kernel's page cache as they found it. */
#pragma once

#include <sys/stat.h>

/* Offsets, lengths and addresses that are multiples of this can be read directly. */
#define DIRECT_ALIGNMENT 4096

typedef struct QuietFile
{
	int descriptor;
	struct stat status; /* as of opening */
	int flags;
	bool lacks_dontcache;
} QuietFile;

/* False, with errno set, unless the path leads to a regular file that can be opened. */
extern bool quiet_open(QuietFile *file, const char *path);
extern void quiet_close(const QuietFile *file);

/*
 * Returns less than the length only at the end of the file, and -1 with errno set on failure.
 * It never throws, so a caller may hold a buffer's lock.
 */
extern ssize_t quiet_read(QuietFile *file, char *buffer, size_t length, off_t offset);
