//! `extract` brings a table back as it was, and reads only a small part of the backup.

use std::path::Path;

use serde_json::Value;
use testkit::{Cluster, MAJORS, Run};

use crate::harness::{
    Invocation, PAGE_BYTES, Repo, add_table, add_tablespace, archive_segment, number, overwrite,
    start_with_marks,
};

/// An SQL expression for a long text that does not compress, so that it is stored in the TOAST table.
const LONG_TEXT: &str =
    "(SELECT string_agg(md5(id || ' ' || part), '') FROM generate_series(1, 300) AS part)";

fn digest(server: &Cluster, database: &str, table: &str) -> String {
    server.sql_in(
        database,
        &format!(
            "SELECT count(*), md5(string_agg(t::text, '' ORDER BY t::text)) FROM {table} AS t"
        ),
    )
}

fn extract(repo: &Repo, source: &Cluster, database: &str, table: &str) -> Invocation {
    repo.with_private_server("extract", source)
        .option("--database", database)
        .option("--table", table)
}

/// Returns the report, and the digest of `table` once the dump is loaded into a new database.
fn extract_and_load(
    command: Invocation,
    repo: &Repo,
    source: &Cluster,
    table: &str,
) -> (Value, String) {
    let file = repo.unused_path();
    let report = command.option("-o", &file).json();
    (report, load(&file, source, table))
}

fn load(file: &Path, server: &Cluster, table: &str) -> String {
    let strategy = if server.major() >= 15 { "STRATEGY file_copy" } else { "" };
    server.sql(&format!(
        "DROP DATABASE IF EXISTS loaded; CREATE DATABASE loaded TEMPLATE template0 {strategy}"
    ));
    match file.extension() {
        Some(_) => {
            let psql = || server.tool("psql").args(["-X", "-d", "loaded", "-f"]).arg(file).output();
            assert!(psql().unwrap().status.success());
            // A second load must stop before it adds the rows again.
            assert!(!psql().unwrap().status.success());
        }
        None => {
            server.tool("pg_restore").args(["--exit-on-error", "-d", "loaded"]).arg(file).run();
        }
    }
    digest(server, "loaded", table)
}

#[test]
fn a_dropped_table_comes_back_with_its_toast_and_partitions_by_the_target_of_its_event() {
    for major in [MAJORS[0], testkit::NEWEST_MAJOR] {
        let repo = Repo::new();
        let source = start_with_marks(repo.archiving().major(major));
        let table = r#""Order ""Items"".*""#;
        add_tablespace(&source, "cold");
        add_table(&source, "large", 10);
        source.sql(&format!(
            "CREATE TABLE {table} (id serial PRIMARY KEY, note text) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF {table} FOR VALUES FROM (0) TO (50) TABLESPACE cold;
             CREATE TABLE middle PARTITION OF {table} FOR VALUES FROM (50) TO (200) PARTITION BY HASH (id);
             CREATE TABLE \"größe\" PARTITION OF middle FOR VALUES WITH (MODULUS 1, REMAINDER 0);
             INSERT INTO {table} (note) SELECT {LONG_TEXT} FROM generate_series(1, 100) AS id;
             VACUUM FULL pg_class"
        ));
        repo.backup(&source).succeeds();
        source.sql(&format!(
            "CREATE TABLE high PARTITION OF {table} DEFAULT; INSERT INTO {table} VALUES (500, 'late');
             UPDATE {table} SET note = note || '!' WHERE id % 7 = 0; DELETE FROM {table} WHERE id % 9 = 0;
             DELETE FROM large WHERE random() < 0.01; VACUUM"
        ));
        let expected = digest(&source, "postgres", table);
        source.sql(&format!("DROP TABLE {table}"));
        archive_segment(&source);

        let events = repo.wal("events").json();
        let drop = events["events"]
            .as_array()
            .unwrap()
            .iter()
            .rfind(|event| event["kind"] == "drop")
            .unwrap();
        let command = extract(&repo, &source, "postgres", table)
            .option("--target-lsn", drop["target_lsn"].as_str().unwrap());
        let (report, loaded) = extract_and_load(command, &repo, &source, table);
        assert_eq!(loaded, expected);
        assert_eq!(report["tables"].as_array().unwrap().len(), 5);
        assert!(
            number(&report, "read_bytes") < number(&report["backup"], "cluster_bytes") / 3,
            "{report}"
        );
        assert_eq!(
            source.sql_in("loaded", &format!("INSERT INTO {table} DEFAULT VALUES RETURNING id")),
            "101"
        );
        repo.assert_scratch_is_empty();
    }
}

#[test]
fn what_the_backup_knew_by_another_name_is_found() {
    let repo = Repo::new();
    let source = start_with_marks(repo.archiving());
    source.sql("CREATE DATABASE old STRATEGY file_copy; CREATE DATABASE model STRATEGY file_copy");
    for database in ["old", "model"] {
        source.sql_in(
            database,
            &format!(
                "CREATE TABLE items (id int, note text) PARTITION BY LIST (id);
                 CREATE TABLE loose AS SELECT id, {LONG_TEXT} || '{database}' AS note FROM generate_series(1, 200) AS id"
            ),
        );
    }
    repo.backup(&source).succeeds();
    source.sql("ALTER DATABASE old RENAME TO new; CREATE DATABASE copied TEMPLATE model STRATEGY file_copy");
    for database in ["new", "copied"] {
        source.sql_in(database, "ALTER TABLE items ATTACH PARTITION loose DEFAULT");
    }
    archive_segment(&source);

    for database in ["new", "copied"] {
        let file = repo.unused_path().with_extension("sql");
        extract(&repo, &source, database, "ITEMS")
            .option("-o", &file)
            .succeeds()
            .assert_stderr_has(&["begins again"]);
        assert_eq!(load(&file, &source, "items"), digest(&source, database, "items"));
    }
}

#[test]
fn no_dump_is_written_of_what_is_not_there_and_damage_is_never_passed_off_as_good() {
    let repo = Repo::new();
    let mut source = start_with_marks(repo.archiving());
    source.sql(
        "CREATE UNLOGGED TABLE fleeting AS SELECT 1; CREATE SCHEMA other; CREATE TABLE other.marks ();
         CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE UNLOGGED TABLE part PARTITION OF parts DEFAULT;
         CREATE TABLE member AS SELECT 1; ALTER EXTENSION plpgsql ADD TABLE member;
         CREATE TABLE wiped AS SELECT generate_series(1, 2000) AS id",
    );
    repo.backup(&source).succeeds();
    let file = repo.unused_path();
    let command = |source: &Cluster, database, table| {
        extract(&repo, source, database, table).option("-o", &file)
    };
    for (database, table, words) in [
        ("absent", "marks", ["no database \"absent\"", "wal events"]),
        ("postgres", "absent", ["no table \"absent\"", "wal events"]),
        ("postgres", "marks", ["public.marks", "other.marks"]),
        ("postgres", "member", ["belongs to an extension", "member"]),
        ("postgres", "fleeting", ["unlogged", "fleeting"]),
        ("postgres", "parts", ["public.part is unlogged", "other partitions"]),
    ] {
        command(&source, database, table).fails_with(&words);
        assert!(!file.exists());
    }

    let path = source.relation_path("wiped");
    source.stop();
    overwrite(&path, 2 * PAGE_BYTES, &[0; PAGE_BYTES as usize]);
    source.start();
    repo.backup(&source).exits(3);
    command(&source, "postgres", "wiped").exits(3).assert_stdout_has(&["MISSING", "block 2"]);
    let dump = std::fs::read(&file).unwrap();
    command(&source, "postgres", "public.marks").fails_with(&["exists already"]);
    assert_eq!(std::fs::read(&file).unwrap(), dump);
    repo.assert_scratch_is_empty();
}

#[test]
fn a_page_that_the_wal_cannot_mend_fails_its_own_table_only() {
    let repo = Repo::new();
    let mut source = start_with_marks(repo.archiving().setting("full_page_writes", "off"));
    source.sql(
        "CREATE TABLE wiped AS SELECT generate_series(1, 2000) AS id; INSERT INTO marks VALUES (1)",
    );
    let path = source.relation_path("wiped");
    source.stop();
    let whole = std::fs::read(&path).unwrap();
    overwrite(&path, 0, &[0; PAGE_BYTES as usize]);
    source.start();
    repo.backup(&source).succeeds();
    source.stop();
    overwrite(&path, 0, &whole);
    source.start();
    source.sql("DELETE FROM wiped WHERE id = 1");
    archive_segment(&source);

    let failed =
        extract(&repo, &source, "postgres", "wiped").option("-o", repo.unused_path()).exits(3);
    failed.assert_stderr_has(&["a page that the table lacks", "page 0"]);
    let (_, loaded) =
        extract_and_load(extract(&repo, &source, "postgres", "marks"), &repo, &source, "marks");
    assert_eq!(loaded, digest(&source, "postgres", "marks"));
}

/// Runs the command that `extract` printed, and returns whether it succeeded.
fn follow_advice(printed: &str, server: &Cluster, database: &str, file: &Path) -> bool {
    let line = printed.lines().find(|line| line.contains("-d DATABASE")).unwrap();
    let mut words = line.split_whitespace();
    let mut command = server.tool(words.next().unwrap());
    command.args(words.map(|word| match word {
        "DATABASE" => database,
        "FILE" => file.to_str().unwrap(),
        other => other,
    }));
    command.try_run().is_ok()
}

#[test]
fn loading_as_advised_harms_no_live_table_and_brings_back_its_large_objects() {
    let repo = Repo::new();
    let source = start_with_marks(repo.archiving());
    source.sql(
        "CREATE DOMAIN lo AS oid; CREATE TYPE scan AS (pages lo[]);
         CREATE DATABASE spare STRATEGY file_copy; CREATE DATABASE spare_sql STRATEGY file_copy;
         CREATE TABLE orders (id serial PRIMARY KEY, contract oid, annex scan);
         INSERT INTO orders (contract, annex) VALUES (lo_from_bytea(0, 'old'), ROW(ARRAY[lo_from_bytea(0, 'annex')]));
         SELECT lo_from_bytea(0, 'unrelated')",
    );
    repo.backup(&source).succeeds();
    source.sql(
        "INSERT INTO orders (contract) VALUES (lo_from_bytea(0, 'replayed')); SELECT pg_create_restore_point('before');
         SELECT lo_put(contract, 0, 'new') FROM orders; DELETE FROM orders WHERE id = 2; INSERT INTO orders DEFAULT VALUES",
    );
    archive_segment(&source);
    let contents = "SELECT id, encode(lo_get(contract), 'escape'), encode(lo_get((annex).pages[1]), 'escape') FROM orders ORDER BY id;
        SELECT count(*) FROM pg_largeobject_metadata";
    let state = || source.sql(&format!("{contents}; SELECT last_value FROM orders_id_seq"));
    let live = state();

    for (extension, spare) in [("dump", "spare"), ("sql", "spare_sql")] {
        let file = repo.unused_path().with_extension(extension);
        let files = [file.with_extension(format!("large-objects.{extension}")), file];
        let command =
            extract(&repo, &source, "postgres", "orders").option("--target-name", "before");
        let outcome = command.option("-o", &files[1]).succeeds();
        outcome.assert_stdout_has(&["refer to (3)", "left out (1)"]);
        source.sql_in(spare, "CREATE DOMAIN lo AS oid; CREATE TYPE scan AS (pages lo[])");
        for file in &files {
            assert!(!follow_advice(&outcome.stdout, &source, "postgres", file));
            assert!(follow_advice(&outcome.stdout, &source, spare, file));
        }
        assert_eq!(state(), live);
        assert_eq!(source.sql_in(spare, contents), "1|old|annex\n2|replayed|\n3");
    }
}

/// The test imitates extensions such as TimescaleDB and Citus by making the same catalog entries.
#[test]
fn a_table_whose_rows_an_extension_keeps_is_refused() {
    let repo = Repo::new();
    let source = start_with_marks(repo.archiving());
    source.sql(
        "CREATE SCHEMA _timescaledb_catalog;
         CREATE TABLE _timescaledb_catalog.hypertable (id serial PRIMARY KEY, schema_name name, table_name name);
         CREATE TABLE metrics (id int); CREATE TABLE chunk () INHERITS (metrics); INSERT INTO chunk VALUES (1);
         INSERT INTO _timescaledb_catalog.hypertable VALUES (1, 'public', 'metrics');

         CREATE TABLE pg_dist_partition (logicalrelid regclass PRIMARY KEY); CREATE TABLE sharded AS SELECT 1 AS stale;
         INSERT INTO pg_dist_partition VALUES ('sharded'); ALTER TABLE pg_dist_partition SET SCHEMA pg_catalog;

         CREATE FUNCTION columnar(internal) RETURNS table_am_handler LANGUAGE internal AS 'heap_tableam_handler';
         CREATE ACCESS METHOD columnar TYPE TABLE HANDLER columnar;
         CREATE TABLE tiered (id int) PARTITION BY LIST (id); CREATE TABLE cold PARTITION OF tiered DEFAULT USING columnar;

         CREATE TABLE queue (id int); CREATE TABLE events () INHERITS (queue); ALTER EXTENSION plpgsql ADD TABLE events;

         CREATE FUNCTION divert() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         ALTER EXTENSION plpgsql ADD FUNCTION divert; CREATE TABLE diverted (id int);
         CREATE TRIGGER divert BEFORE INSERT ON diverted FOR EACH ROW EXECUTE FUNCTION divert();

         CREATE TABLE managed (relation regclass PRIMARY KEY); ALTER EXTENSION plpgsql ADD TABLE managed;
         CREATE TABLE shell (id int); CREATE TABLE replicated AS SELECT 1 AS id; INSERT INTO managed VALUES ('shell'), ('replicated')",
    );
    repo.backup(&source).succeeds();
    let file = repo.unused_path();
    for (table, words) in [
        ("metrics", "TimescaleDB"),
        ("chunk", "TimescaleDB"),
        ("sharded", "Citus"),
        ("tiered", "public.cold has the access method columnar"),
        ("queue", "public.events belongs to an extension"),
        ("diverted", "may keep them elsewhere"),
        ("shell", "may keep them elsewhere"),
    ] {
        extract(&repo, &source, "postgres", table)
            .option("-o", &file)
            .fails_with(&[words, "pgquiet restore"]);
        assert!(!file.exists());
    }
    let command = extract(&repo, &source, "postgres", "replicated").option("--table", "marks");
    let (_, loaded) = extract_and_load(command, &repo, &source, "replicated");
    assert_eq!(loaded, digest(&source, "postgres", "replicated"));
}

#[test]
fn a_schema_or_a_whole_database_comes_back_and_little_else_is_read() {
    let source = Cluster::builder().start();
    add_table(&source, "large", 8);
    let schema = r#""Sales ""EU"".*""#;
    source.sql(&format!(
        "CREATE SCHEMA {schema}; CREATE SCHEMA parts; CREATE TABLE small AS SELECT lo_from_bytea(0, 'x') AS id;
         CREATE FUNCTION {schema}.one() RETURNS int RETURN 1;
         CREATE TABLE {schema}.orders (id serial PRIMARY KEY, count int DEFAULT {schema}.one(), note text);
         INSERT INTO {schema}.orders (id, note) SELECT id, {LONG_TEXT} FROM generate_series(1, 20) AS id;
         CREATE UNLOGGED TABLE {schema}.cache AS SELECT 1;
         CREATE TABLE parts.whole (id int) PARTITION BY LIST (id);
         CREATE TABLE part PARTITION OF parts.whole DEFAULT;
         CREATE DATABASE other"
    ));
    source.sql_in("other", "CREATE TABLE notes AS SELECT lo_from_bytea(7777, 'text')");
    let (repo, orders) = (Repo::of(&source), format!("{schema}.orders"));
    let extract =
        |database| repo.with_private_server("extract", &source).option("--database", database);
    let is_little = |report: &Value| {
        number(report, "read_bytes") * 2 < number(&report["backup"], "cluster_bytes")
    };

    let (report, loaded) =
        extract_and_load(extract("postgres").option("-n", schema), &repo, &source, &orders);
    assert_eq!(loaded, digest(&source, "postgres", &orders));
    assert_eq!(report["tables_without_rows"][0], format!("{schema}.cache"));
    assert!(is_little(&report), "{report}");

    let (report, loaded) = extract_and_load(extract("other"), &repo, &source, "notes");
    assert_eq!(loaded, digest(&source, "other", "notes"));
    assert_eq!(source.sql_in("loaded", "SELECT encode(lo_get(7777), 'escape')"), "text");
    assert!(is_little(&report), "{report}");

    let parts = || extract("postgres").option("-n", "Parts").option("-o", repo.unused_path());
    parts().fails_with(&["public.part is a partition", "--schema"]);
    let both = parts().option("-t", "small").json();
    assert_eq!(both["tables"], serde_json::json!(["public.small", "public.part", "parts.whole"]));
}
