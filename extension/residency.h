/* Which parts of a file are in the kernel's page cache. Nothing here throws. */
#pragma once

#include "quiet_read.h"

/* The longest range that can be noted. */
#define MAX_RANGE_BYTES (64 * 1024 * 1024)

/* Whether no page of the range is cached. False if the kernel will not say. */
extern bool residency_is_cold(const QuietFile *file, off_t offset, size_t length);

/* Remembers what is cold, before a read that will warm it. */
extern void residency_note(const QuietFile *file, off_t offset, size_t length);

/* Evicts those pages of the range that were noted as cold, if any were noted. */
extern void residency_drop_noted_cold(const QuietFile *file, off_t offset, size_t length);
