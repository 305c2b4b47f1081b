\echo Run CREATE EXTENSION pgquiet instead of this script. \quit

CREATE FUNCTION pg_read_range(
    path text, start bigint, length integer,
    compress boolean DEFAULT false, known_digests bytea DEFAULT NULL,
    OUT bytes_read integer, OUT digests bytea, OUT compression text, OUT data bytea)
AS 'MODULE_PATHNAME', 'pgquiet_read_range' LANGUAGE C;

CREATE FUNCTION pg_check_range(
    path text, start bigint, length integer,
    OUT states bytea, OUT newest_lsn pg_lsn)
AS 'MODULE_PATHNAME', 'pgquiet_check_range' LANGUAGE C STRICT;

CREATE FUNCTION pgquiet_stats(
    OUT cluster_wide boolean, OUT pages_read bigint, OUT pages_rechecked bigint,
    OUT bad_pages bigint, OUT read_ms double precision, OUT sleep_ms double precision)
AS 'MODULE_PATHNAME' LANGUAGE C;

CREATE VIEW pgquiet_stats AS SELECT * FROM pgquiet_stats();

REVOKE ALL ON FUNCTION
    pg_read_range(text, bigint, integer, boolean, bytea),
    pg_check_range(text, bigint, integer),
    pgquiet_stats()
FROM PUBLIC;
REVOKE ALL ON pgquiet_stats FROM PUBLIC;
