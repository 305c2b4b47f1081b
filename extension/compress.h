/* Compression with whichever library the server was built with. */
#pragma once

/* Replaces *data with a smaller value if it can. Returns "lz4", "zstd" or "none". */
extern const char *compress_if_smaller(bytea **data);
