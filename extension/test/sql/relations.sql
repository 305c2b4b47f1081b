\set VERBOSITY terse

CREATE TABLE plain (id serial PRIMARY KEY, words text[], span int4range);
INSERT INTO plain (words, span)
SELECT ARRAY[md5(n::text)], int4range(n, n + 9) FROM generate_series(1, 2000) n;
CREATE INDEX ON plain USING hash (id);
CREATE INDEX ON plain USING brin (id);
CREATE INDEX ON plain USING gin (words);
CREATE INDEX ON plain USING gist (span);
CREATE INDEX ON plain USING spgist (span);
CREATE UNLOGGED TABLE unlogged (id integer PRIMARY KEY);
CREATE MATERIALIZED VIEW stored AS TABLE plain;
CREATE TEMPORARY TABLE own AS TABLE plain;
CREATE VIEW computed AS TABLE plain;
CREATE TABLE parted (id integer) PARTITION BY RANGE (id);
VACUUM plain;
CHECKPOINT;

-- Every page of every fork is read, and passes.
SELECT pages_read AS before FROM pgquiet_stats \gset
SELECT bad.* FROM pg_class, pg_check_relation(oid) bad WHERE relkind IN ('r', 'i', 'm', 'S', 't');
SELECT (SELECT pages_read FROM pgquiet_stats) - :before = sum(pg_relation_size(oid, fork)) / 8192
    AS all_read
FROM pg_class, unnest('{main,fsm,vm,init}'::text[]) fork;

SELECT pages_read AS before FROM pgquiet_stats \gset
SELECT count(*) FROM pg_check_relation('plain', 'vm');
SELECT count(*) FROM pg_check_relation('plain', 'init');
SELECT pages_read - :before AS pages_read, bad_pages, cluster_wide FROM pgquiet_stats;

SELECT count(*) FROM pg_check_relation(NULL);
SELECT count(*) FROM pg_check_relation(1);
SELECT * FROM pg_check_relation('plain', 'heap');
SELECT * FROM pg_check_relation('computed');
SELECT * FROM pg_check_relation('parted');

-- Only the scrubber needs shared_preload_libraries.
TABLE pgquiet_scrub_progress;
TABLE pgquiet_scrub_findings;
