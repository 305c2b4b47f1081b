/* The background worker that checks every page of the cluster on a schedule. */
#pragma once

extern void scrubber_register(void);

extern PGDLLEXPORT void pgquiet_scrubber_main(Datum unused);
