\echo Run ALTER EXTENSION pgquiet UPDATE instead of this script. \quit

CREATE FUNCTION pgquiet_begin_repair(path text, relation oid, OUT timeline bigint, OUT lsn pg_lsn)
AS 'MODULE_PATHNAME' LANGUAGE C STRICT;

CREATE FUNCTION pgquiet_reopen_files(missing_segment integer)
RETURNS void
AS 'MODULE_PATHNAME' LANGUAGE C;

CREATE FUNCTION pgquiet_repair_page(block bigint, page bytea)
RETURNS text
AS 'MODULE_PATHNAME' LANGUAGE C;

CREATE FUNCTION pgquiet_flush_page(path text, block bigint)
RETURNS void
AS 'MODULE_PATHNAME' LANGUAGE C STRICT;

REVOKE ALL ON FUNCTION
    pgquiet_begin_repair(text, oid),
    pgquiet_reopen_files(integer),
    pgquiet_repair_page(bigint, bytea),
    pgquiet_flush_page(text, bigint)
FROM PUBLIC;
