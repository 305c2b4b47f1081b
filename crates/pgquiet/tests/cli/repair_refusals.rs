//! `repair` refuses rather than guess, changes nothing then, and says what else can be done.

use std::fs;

use testkit::Cluster;

use crate::harness::{
    Damage, Repo, archive_all, assert_equals_twin, assert_no_corruption, copy_tree, outcomes,
    run_printed, switch_segment,
};

/// Asserts that a repair has these outcomes, leaves `relation` as it was, and prints `advice`.
#[track_caller]
fn assert_refuses(
    repo: &Repo,
    server: &Cluster,
    path: &std::path::Path,
    expected: &[&str],
    advice: &str,
) {
    let before = fs::read(path).unwrap();
    assert_eq!(outcomes(&repo.repair(server).arg("--json").exits(3).json()), expected);
    repo.repair(server).exits(3).assert_stdout_has(&["DAMAGE IS LEFT", advice]);
    assert!(fs::read(path).unwrap() == before);
}

#[test]
fn a_lost_page_that_the_server_has_acted_on_is_refused_and_its_rows_are_offered() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let tables = ["reused", "cut_off", "vacuumed_past"];
    // Each table has three pages of 226 rows, and a change since the backup on each.
    for table in tables {
        primary.sql(&format!(
            "CREATE TABLE {table} (id int); INSERT INTO {table} SELECT generate_series(1, 678)"
        ));
    }
    repo.backup(&primary).succeeds();
    let paths = tables.map(|table| {
        primary.sql(&format!("DELETE FROM {table} WHERE id % 226 = 0"));
        primary.relation_path(table)
    });
    primary.stop();
    paths.iter().zip([2, 2, 1]).for_each(|(path, block)| Damage::Zeroed.inflict(path, block));
    primary.start();
    primary.sql(
        "INSERT INTO reused VALUES (0); VACUUM cut_off; VACUUM FREEZE vacuumed_past; CHECKPOINT",
    );
    archive_all(&primary);

    let report = repo.repair(&primary).arg("--json").exits(3).json();
    assert_eq!(outcomes(&report), ["reused [[2,2]]", "cut_off [[2,2]]", "vacuumed_past [[1,1]]"]);
    for (fork, first) in report["forks"].as_array().unwrap().iter().zip([453, 453, 227]) {
        let rows = run_printed(&repo, &primary, fork["dump_command"].as_str().unwrap());
        assert!(
            rows.lines().skip(1).map(|it| it.parse::<u32>().unwrap()).eq(first..first + 225),
            "{rows}"
        );
    }
    repo.repair(&primary)
        .exits(3)
        .assert_stdout_has(&["pgquiet open", "VACUUM FULL public.cut_off"]);
    primary.sql("VACUUM FULL reused, cut_off, vacuumed_past");
    repo.repair(&primary).succeeds().assert_stdout_has(&["No damage found"]);
}

#[test]
fn after_a_gap_in_the_wal_only_a_copy_in_shared_buffers_is_put_back() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    switch_segment(&primary);
    primary.sql("CALL change('update in place', 1, 10)");
    let lost = switch_segment(&primary);
    archive_all(&primary);
    primary.restart();
    fs::remove_file(repo.archived(&lost)).unwrap();
    let [items, index] = ["items", "items_gist"].map(|it| primary.relation_path(it));
    primary.sql("SELECT count(body) FROM items; CHECKPOINT");
    [&items, &index].into_iter().for_each(|path| Damage::FlippedBit.inflict(path, 1));
    let report = repo.repair(&primary).arg("--json").exits(3).json();
    assert_eq!(outcomes(&report), ["from_buffers [[1,1]]", "wal_gap [[1,1]]"]);
    assert_refuses(
        &repo,
        &primary,
        &index,
        &["wal_gap [[1,1]]"],
        "REINDEX INDEX public.items_gist",
    );
    primary.sql("REINDEX INDEX items_gist; CHECKPOINT");
    repo.repair(&primary).exits(1).assert_stdout_has(&["NOT PROVEN GOOD", "gap in the WAL"]);
    assert!(!repo.path().join("outcomes/check").exists());
    assert_equals_twin(&primary);
    assert_no_corruption(primary);
}

#[test]
fn an_unlogged_table_and_a_spell_of_minimal_wal_are_refused() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it.setting("wal_keep_size", "64MB"));
    primary.sql("CREATE UNLOGGED TABLE scratch AS SELECT 1 AS id");
    let [scratch, items] = ["scratch", "items"].map(|it| primary.relation_path(it));
    primary.stop();
    Damage::FlippedBit.inflict(&scratch, 0);
    assert_refuses(&repo, &primary, &scratch, &["unlogged [[0,0]]"], "TRUNCATE public.scratch");

    primary.start_with(&[
        ("wal_level", "minimal"),
        ("max_wal_senders", "0"),
        ("archive_mode", "off"),
    ]);
    primary.sql("DROP TABLE scratch");
    primary.stop();
    Damage::FlippedBit.inflict(&items, 0);
    assert_refuses(&repo, &primary, &items, &["minimal_wal_level [[0,0]]"], "pgquiet extract");
}

#[test]
fn the_backups_and_the_wal_of_another_history_are_not_used() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it.setting("wal_keep_size", "64MB"));
    let relative = primary.sql("SELECT pg_relation_filepath('items')");
    primary.stop();
    let directory = repo.unused_path();
    copy_tree(primary.data_dir(), &directory);
    let mut snapshot = Cluster::adopt(directory);
    primary.start();
    primary.sql("CALL change('delete', 1, 10)");
    repo.backup(&primary).succeeds();
    archive_all(&primary);

    // The snapshot writes other WAL under the same timeline and names, and goes beyond the second backup.
    snapshot.start_with(&[("archive_mode", "off")]);
    snapshot.sql("CALL change('insert', 0, 100)");
    (0..6).for_each(|_| drop(switch_segment(&snapshot)));
    snapshot.stop();
    let (path, first) = (snapshot.data_dir().join(relative), repo.backup_ids().remove(0));
    Damage::FlippedBit.inflict(&path, 0);
    assert_eq!(repo.repair(&snapshot).json()["forks"][0]["backup"], first);
    snapshot.start_with(&[("archive_mode", "off")]);
    assert_equals_twin(&snapshot);
    snapshot.stop();

    repo.command("expire").option("--remove", first).succeeds();
    Damage::FlippedBit.inflict(&path, 0);
    assert_refuses(&repo, &snapshot, &path, &["other_history [[0,0]]"], "of another history");
}

#[test]
fn a_running_server_needs_the_extension_a_superuser_and_the_lock() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it.setting("max_prepared_transactions", "2"));
    primary.sql(
        "DROP EXTENSION pgquiet; CREATE ROLE operator LOGIN IN ROLE pg_monitor;
         BEGIN; CALL change('delete', 1, 1); PREPARE TRANSACTION 'holds the lock'",
    );
    let items = primary.relation_path("items");
    primary.restart();
    Damage::FlippedBit.inflict(&items, 7);
    repo.repair(&primary).fails_with(&["CREATE EXTENSION pgquiet"]);
    primary.sql_in("template1", "CREATE EXTENSION pgquiet VERSION '1.0'");
    repo.repair(&primary).fails_with(&["ALTER EXTENSION pgquiet UPDATE"]);
    primary.sql_in("template1", "ALTER EXTENSION pgquiet UPDATE");
    repo.repair(&primary).option("-U", "operator").fails_with(&["permission denied for function"]);
    let impatient = || repo.repair(&primary).args(&["--lock-timeout=1s", "--json"]);
    assert_eq!(outcomes(&impatient().exits(3).json()), ["lock_timeout [[7,7]]"]);
    primary.sql("COMMIT PREPARED 'holds the lock'");
    assert_eq!(outcomes(&impatient().exits(0).json()), ["from_backup [[7,7]]"]);

    // This transaction keeps no lock on the catalog that it has changed.
    primary.sql(
        "BEGIN; CREATE TEXT SEARCH CONFIGURATION pending (PARSER = default); PREPARE TRANSACTION 'is on the page'",
    );
    let pg_ts_config = primary.relation_path("pg_ts_config");
    primary.restart();
    Damage::FlippedBit.inflict(&pg_ts_config, 0);
    let impatient = || repo.repair(&primary).args(&["--lock-timeout=1s", "--json"]);
    assert_eq!(outcomes(&impatient().exits(3).json()), ["lock_timeout [[0,0]]"]);
    primary.sql("COMMIT PREPARED 'is on the page'");
    impatient().succeeds();
    assert_eq!(primary.sql("SELECT count(*) FROM pg_ts_config WHERE cfgname = 'pending'"), "1");
    assert_equals_twin(&primary);
}

#[test]
fn a_gap_before_the_newest_backup_hides_no_reuse_and_costs_no_other_page() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    primary
        .sql("CREATE TABLE numbers (id int); INSERT INTO numbers SELECT generate_series(1, 678)");
    repo.backup(&primary).succeeds();
    let (path, lost) = (primary.relation_path("numbers"), switch_segment(&primary));
    primary.stop();
    Damage::Zeroed.inflict(&path, 2);
    primary.start();
    repo.backup(&primary).exits(3);
    primary.sql("INSERT INTO numbers VALUES (0)");
    archive_all(&primary);
    primary.stop();
    fs::remove_file(repo.archived(&lost)).unwrap();
    Damage::FlippedBit.inflict(&path, 0);
    assert_eq!(
        outcomes(&repo.repair(&primary).arg("--json").exits(3).json()),
        ["from_backup [[0,0]]", "no_intact_copy [[2,2]]"]
    );
}

#[test]
fn no_index_is_rebuilt_while_its_table_still_lacks_rows() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it.setting("max_prepared_transactions", "1"));
    primary.sql("BEGIN; LOCK items IN ACCESS SHARE MODE; PREPARE TRANSACTION 'holds the lock'");
    let path = primary.relation_path("items");
    primary.restart();
    Damage::Shortened.inflict(&path, 10);
    repo.repair(&primary)
        .arg("--lock-timeout=1s")
        .exits(3)
        .assert_stdout_has(&["--lock-timeout", "STILL TO DO"]);
    assert!(primary.try_sql("INSERT INTO items VALUES (1999)").is_err());
    primary.sql("COMMIT PREPARED 'holds the lock'");
    repo.repair(&primary).succeeds();
    assert_equals_twin(&primary);
}
