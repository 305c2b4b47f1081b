/* Preloaded into a server, this stops some writes of a page halfway, as a busy kernel can. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE_BYTES = 8192, HALF = PAGE_BYTES / 2, SIZE_AND_VERSION = 0x2004, STALL_MICROSECONDS = 60000 };

ssize_t pwrite(int file, const void *bytes, size_t count, off_t offset)
{
    static unsigned pages;
    const unsigned short *header = bytes;

    if (count != PAGE_BYTES || header[9] != SIZE_AND_VERSION || ++pages % 100 != 0)
        return syscall(SYS_pwrite64, file, bytes, count, offset);
    syscall(SYS_pwrite64, file, bytes, HALF, offset);
    usleep(STALL_MICROSECONDS);
    return HALF + syscall(SYS_pwrite64, file, (const char *) bytes + HALF, HALF, offset + HALF);
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off_t offset) __attribute__((alias("pwrite")));
