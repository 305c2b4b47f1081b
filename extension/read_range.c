/* pg_read_range: part of any file in the data directory, less what the client has already. */
#include "postgres.h"

#include <malloc.h>

#include "miscadmin.h"
#include "utils/builtins.h"

#include "compat.h"
#include "compress.h"
#include "digest.h"
#include "quiet_read.h"
#include "residency.h"
#include "results.h"

static void
require_path_in_data_directory(const char *path)
{
	/* With a slash at each end, one search finds ".." wherever it stands. */
	if (path[0] == '\0' || is_absolute_path(path) || strstr(psprintf("/%s/", path), "/../"))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("path \"%s\" must be relative to the data directory, without \"..\"", path));
}

/*
 * The server copies a result several times on its way out. Left alone, glibc hands that memory
 * back after each call and faults it in again in the next. It would choose limits like these
 * by itself once the session had freed one larger block.
 */
static void
keep_freed_memory(void)
{
#ifdef __GLIBC__
	static bool done;

	if (!done)
	{
		mallopt(M_MMAP_THRESHOLD, 16 * 1024 * 1024);
		mallopt(M_TRIM_THRESHOLD, 32 * 1024 * 1024);
		done = true;
	}
#endif
}

/* Returns NULL for a missing file. Zeros follow the value up to the end of its last slot. */
static bytea *
read_file(const char *path, int64 start, int32 length)
{
	QuietFile file;

	if (!quiet_open(&file, path))
	{
		if (errno == ENOENT)
			return NULL;
		ereport(ERROR, errcode_for_file_access(), errmsg("could not open file \"%s\": %m", path));
	}

	/* The header goes just before aligned memory, so that the kernel fills the value in place. */
	size_t wanted = Max(Min(length, file.status.st_size - start), 0);
	const char *memory = palloc(VARHDRSZ + DIRECT_ALIGNMENT + TYPEALIGN(SLOT_BYTES, wanted));
	char *bytes = (char *) TYPEALIGN(DIRECT_ALIGNMENT, memory + VARHDRSZ);
	bytea *data = (bytea *) (bytes - VARHDRSZ);
	ssize_t count = quiet_read(&file, bytes, wanted, start);

	if (count < 0)
		ereport(ERROR, errcode_for_file_access(), errmsg("could not read file \"%s\": %m", path));
	quiet_close(&file);
	memset(bytes + count, 0, TYPEALIGN(SLOT_BYTES, count) - count);
	SET_VARSIZE(data, VARHDRSZ + count);
	return data;
}

/* Returns the digest of every slot, and closes the data up over the whole slots that are known. */
static bytea *
leave_out_known_slots(bytea *data, const bytea *known)
{
	size_t length = VARSIZE(data) - VARHDRSZ;
	size_t slots = (length + SLOT_BYTES - 1) / SLOT_BYTES;
	size_t comparable = Min(VARSIZE_ANY_EXHDR(known) / DIGEST_BYTES, length / SLOT_BYTES);
	bytea *digests = palloc(VARHDRSZ + slots * DIGEST_BYTES);
	size_t kept = 0;

	for (size_t slot = 0; slot < slots; slot++)
	{
		size_t offset = slot * SLOT_BYTES;
		size_t slot_length = Min(length - offset, SLOT_BYTES);
		char *digest = VARDATA(digests) + slot * DIGEST_BYTES;

		CHECK_FOR_INTERRUPTS();
		digest_slot(VARDATA(data) + offset, digest);
		if (slot < comparable &&
			memcmp(digest, VARDATA_ANY(known) + slot * DIGEST_BYTES, DIGEST_BYTES) == 0)
			continue;
		if (kept != offset)
			memcpy(VARDATA(data) + kept, VARDATA(data) + offset, slot_length);
		kept += slot_length;
	}
	SET_VARSIZE(data, VARHDRSZ + kept);
	SET_VARSIZE(digests, VARHDRSZ + slots * DIGEST_BYTES);
	return digests;
}

PG_FUNCTION_INFO_V1(pgquiet_read_range);
Datum
pgquiet_read_range(PG_FUNCTION_ARGS)
{
	if (PG_ARGISNULL(0) || PG_ARGISNULL(1) || PG_ARGISNULL(2))
		PG_RETURN_NULL();

	const char *path = text_to_cstring(PG_GETARG_TEXT_PP(0));
	int64 start = PG_GETARG_INT64(1);
	int32 length = PG_GETARG_INT32(2);
	bool compress = !PG_ARGISNULL(3) && PG_GETARG_BOOL(3);
	const bytea *known = PG_ARGISNULL(4) ? NULL : PG_GETARG_BYTEA_PP(4);

	require_path_in_data_directory(path);
	if (start < 0 || length < 0 || length > MAX_RANGE_BYTES)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("start must not be negative, and length must be from 0 to %d", MAX_RANGE_BYTES));
	if (known && VARSIZE_ANY_EXHDR(known) % DIGEST_BYTES != 0)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("the length of known_digests must be a multiple of %d", DIGEST_BYTES));
	keep_freed_memory();

	bytea *data = read_file(path, start, length);
	Row row = {0};

	if (data == NULL)
		PG_RETURN_NULL();
	row_add(&row, Int32GetDatum(VARSIZE(data) - VARHDRSZ));
	row_add_if(&row, known != NULL,
			   PointerGetDatum(known ? leave_out_known_slots(data, known) : NULL));
	row_add_text(&row, compress ? compress_if_smaller(&data) : "none");
	row_add(&row, PointerGetDatum(data));
	return row_as_result(&row, fcinfo);
}
