/* The digests by which a backup recognises unchanged parts of a file. */
#pragma once

#define SLOT_BYTES 8192
#define DIGEST_BYTES 16

/* Writes the first DIGEST_BYTES of the BLAKE3 hash of SLOT_BYTES. */
extern void digest_slot(const char *slot, char *digest);
