//! `repair` puts back each page as it should be now, wherever that must come from.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;
use testkit::{Cluster, MAJORS, NEWEST_MAJOR, Run};

use crate::harness::{
    Damage, Method, PAGE_BYTES, Repo, add_tablespace, archive_all, assert_equals_twin,
    assert_has_finding, assert_no_corruption, check, fingerprint, flip_bit, follow, id_of,
    outcomes, pgquiet_as_root, recover, run_printed,
};

fn repaired(repo: &Repo, server: &Cluster) -> Value {
    repo.repair(server).json()
}

#[test]
fn the_command_that_check_prints_repairs_a_running_server_and_clears_the_alarm() {
    let repo = Repo::new().encrypted();
    let mut primary = repo.primary_with_twins(|it| it);
    primary.sql("CALL change('update in place', 1, 20)");
    primary.restart();
    let path = primary.relation_path("items");
    [0, 5].into_iter().for_each(|block| Damage::FlippedBit.inflict(&path, block));
    // A standby that is copied now has the same damage, and gets the repair through the WAL.
    let standby = {
        let directory = repo.unused_path();
        let flags = ["--checkpoint=fast", "-R", "--no-sync", "--no-verify-checksums", "-D"];
        primary.tool("pg_basebackup").args(flags).arg(&directory).run();
        let mut copy = Cluster::adopt(directory);
        copy.start();
        copy
    };
    let damaged = fs::read(&path).unwrap();
    let checked = repo.with_identity(repo.with_repo(check(&primary))).arg("--json").exits(3).json();
    assert_has_finding(
        repo.status_without_server(),
        2,
        &["corruption check", "pgquiet repair --repo"],
    );

    let dry_run = repo.repair(&primary).args(&["--dry-run", "--json"]).exits(3).json();
    assert_eq!(outcomes(&dry_run), ["from_backup [[5,5]]", "from_wal [[0,0]]"]);
    assert_eq!(fs::read(&path).unwrap(), damaged);
    assert!(!primary.data_dir().join("pgquiet_repair").exists());

    let command = checked["repair_command"].as_str().unwrap();
    assert!(command.ends_with("--database postgres --relation public.items"), "{command}");
    assert!(
        run_printed(&repo, &primary, command)
            .starts_with("Repaired 2 pages, and no damage is left")
    );
    assert!(!repo.status_without_server().spawn().ends().1.stdout.contains("corruption check"));
    let saved = fingerprint(&primary.data_dir().join("pgquiet_repair"));
    let saved = saved.keys().find(|it| it.to_string_lossy().ends_with("-block-5")).unwrap();
    let saved = fs::read(primary.data_dir().join("pgquiet_repair").join(saved)).unwrap();
    assert_eq!(saved, damaged[5 * PAGE_BYTES as usize..][..PAGE_BYTES as usize]);
    standby.catch_up_with(&primary);
    [&primary, &standby].into_iter().for_each(assert_equals_twin);
    assert_eq!(repaired(&repo, &primary)["repaired_pages"], 0);
    repo.assert_scratch_is_empty();
    assert_no_corruption(primary);
}

#[test]
#[ignore = "needs root or sudo"]
fn root_repairs_a_crashed_cluster_whose_catalogs_keep_it_from_opening() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    primary.sql("CREATE TABLE newer AS SELECT generate_series(1, 1000) AS id; CHECKPOINT; CALL change('update', 1, 5)");
    let [pg_class, pg_database, newer, items] =
        ["pg_class", "pg_database", "newer", "items"].map(|it| primary.relation_path(it));
    primary.kill();
    [&pg_class, &pg_database, &newer].into_iter().for_each(|path| Damage::Removed.inflict(path, 0));
    // A crash can tear this page, which the update has logged in full.
    Damage::FlippedBit.inflict(&items, 0);
    let repair =
        pgquiet_as_root("repair").option("--repo", repo.path()).option("-D", primary.data_dir());
    let report = repair.option("--scratch", repo.scratch_folder()).json();
    assert!(outcomes(&report).contains(&"left_to_recovery [[0,0]]".into()), "{report:#}");
    let owner_and_mode =
        |path| fs::metadata(path).map(|it| (it.uid(), it.gid(), it.mode())).unwrap();
    assert_eq!(owner_and_mode(&pg_class), owner_and_mode(&items));
    primary.start();
    assert_eq!(primary.sql("SELECT sum(id) FROM newer"), "500500");
    assert_equals_twin(&primary);
    assert_no_corruption(primary);
}

#[test]
fn pages_are_followed_through_copied_databases_and_moves_between_tablespaces() {
    for major in [MAJORS[0], NEWEST_MAJOR] {
        let repo = Repo::new();
        let mut primary = repo.primary_with_twins(|it| it.major(major));
        add_tablespace(&primary, "space");
        let strategy = if major >= 15 { "STRATEGY FILE_COPY" } else { "" };
        primary.sql("CALL change('delete', 1, 10)");
        primary
            .sql_in("template1", &format!("CREATE DATABASE copied TEMPLATE postgres {strategy}"));
        primary
            .sql("CALL change('delete', 100, 10); ALTER DATABASE copied SET TABLESPACE pg_default");
        primary.sql_in("copied", "DROP TABLE in_space; CALL change('delete', 200, 10)");
        primary.sql("ALTER DATABASE copied SET TABLESPACE space; CALL change('delete', 300, 10)");
        let path = primary
            .data_dir()
            .join(primary.sql_in("copied", "SELECT pg_relation_filepath('items')"));
        archive_all(&primary);
        primary.restart();
        Damage::Removed.inflict(&path, 0);
        repo.repair(&primary).args(&["--database", "copied", "--relation", "items"]).succeeds();
        let differences = "SELECT count(*) FROM ((TABLE items EXCEPT TABLE twin) UNION ALL (TABLE twin EXCEPT TABLE items)) AS it";
        let differences = differences
            .replace("TABLE items", "SELECT it::text FROM items AS it")
            .replace("TABLE twin", "SELECT it::text FROM twin AS it");
        assert_eq!(
            primary.sql_in("copied", &format!("{differences}; SELECT count(*) FROM items")),
            "0\n1978"
        );
        assert_no_corruption(primary);
    }
}

#[test]
fn a_backup_of_the_damage_is_passed_over_and_the_next_one_has_the_repair() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| {
        it.setting("summarize_wal", "on").setting("wal_keep_size", "64MB")
    });
    let (first, [items, index]) =
        (repo.backup_ids().remove(0), ["items", "items_pkey"].map(|it| primary.relation_path(it)));
    primary.stop();
    Damage::FlippedBit.inflict(&items, 3);
    Damage::Zeroed.inflict(&index, 2);
    primary.start();
    let corrupt = repo.backup(&primary).arg("--full").exits(3);
    corrupt.assert_stdout_has(&["pgquiet repair --repo"]);
    assert_has_finding(
        repo.status_without_server(),
        2,
        &["were corrupt", &format!("pgquiet repair --repo {}", repo.path().display())],
    );
    primary.stop();
    let report = repaired(&repo, &primary);
    assert_eq!(outcomes(&report), ["from_backup [[3,3]]", "from_backup [[2,2]]"]);
    assert!(report["forks"].as_array().unwrap().iter().all(|fork| fork["backup"] == first));
    // The repair of a stopped cluster is in no WAL summary.
    primary.start();
    assert_ne!(id_of(&repo.backup_by(Method::Summaries, &primary).json()), first);
    let restored = recover(&repo.restored());
    assert_equals_twin(&restored);
    assert_no_corruption(restored);
}

#[test]
fn index_entries_that_a_zeroed_page_cost_are_rebuilt_once_the_server_runs() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let path = primary.relation_path("items");
    primary.stop();
    Damage::Zeroed.inflict(&path, 0);
    primary.start();
    // An index scan marks the entries of the rows that it does not find as dead.
    let by_index = "SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(word) FROM items WHERE id <= 10";
    assert_eq!(primary.sql(by_index), "0");
    primary.stop();
    repo.repair(&primary).exits(3).assert_stdout_has(&[
        "repaired 1 page",
        "STILL TO DO",
        "REINDEX INDEX public.items_pkey",
    ]);
    primary.start();
    assert_eq!(primary.sql(by_index), "0");
    primary.sql("REINDEX INDEX items_hash");
    let report = check(&primary).option("--repo", repo.path()).exits(3);
    report.assert_stdout_has(&["REINDEX  public.items_pkey", "pgquiet repair"]);
    assert!(!report.stdout.contains("items_hash"));
    check(&primary).option("--relation", "pg_class").succeeds();
    assert_eq!(repaired(&repo, &primary)["indexes"].as_array().unwrap().len(), 5);
    assert_eq!(primary.sql(by_index), "10");
    check(&primary).succeeds();
    assert_equals_twin(&primary);
    assert_no_corruption(primary);
}

#[test]
fn an_index_page_that_vacuum_passed_over_is_not_put_back() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let path = primary.relation_path("items_pkey");
    primary.sql("CALL change('delete', 1, 300)");
    primary.stop();
    Damage::Zeroed.inflict(&path, 1);
    primary.start();
    primary.sql("VACUUM items");
    assert_eq!(outcomes(&repaired(&repo, &primary)), ["left_to_reindex [[1,1]]"]);
    assert_equals_twin(&primary);
    assert_no_corruption(primary);
}

#[test]
fn a_removed_file_that_the_server_has_open_loses_none_of_the_later_writes() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let path = primary.relation_path("items");
    let script = primary.scratch().join("load.sql");
    fs::write(&script, "CALL change('insert', 0, 5); CALL change('update', 1, 5)").unwrap();
    let load = primary.load_with(&["--rate=100", "--file", script.to_str().unwrap()]);
    let await_writes = |primary: &Cluster| {
        let next = primary.sql("SELECT count(*) + 200 FROM twin");
        primary.wait_for(&format!("SELECT count(*) > {next} FROM twin"));
    };
    await_writes(&primary);
    Damage::Removed.inflict(&path, 0);
    await_writes(&primary);
    assert_eq!(repaired(&repo, &primary)["forks"][0]["length_restored"], true);
    await_writes(&primary);
    load.stop();
    primary.restart();
    assert_equals_twin(&primary);
    assert_no_corruption(primary);
}

#[test]
fn a_standby_without_checksums_is_repaired_at_its_own_position() {
    let repo = Repo::new();
    let primary = repo.primary_with_twins(|it| it.checksums(false));
    let mut standby = primary.standby();
    primary.sql("CALL change('update in place', 1, 20); CHECKPOINT");
    standby.catch_up_with(&primary);
    standby.restart();
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT; SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    primary.sql("CALL change('delete', 1, 100)");
    repo.backup(&primary).succeeds();
    let path = standby.relation_path("items");
    Damage::BadHeader.inflict(&path, 0);
    Damage::CutWithinPage.inflict(&path, 1);
    repo.repair(&standby).succeeds().assert_stdout_has(&["paused   replay"]);
    assert_eq!(standby.sql("SELECT count(*), pg_is_wal_replay_paused() FROM items"), "2000|t");
    assert_equals_twin(&standby);
    standby.sql("SELECT pg_wal_replay_resume()");
    standby.catch_up_with(&primary);
    assert_equals_twin(&standby);
}

#[test]
fn a_former_primary_has_the_indexes_of_its_lost_page_rebuilt_on_the_new_one() {
    let repo = Repo::new();
    let mut old = repo.primary_with_twins(|it| it.setting("wal_keep_size", "64MB"));
    let (new, path) = (old.standby(), old.relation_path("items"));
    old.stop();
    Damage::Zeroed.inflict(&path, 0);
    new.promote();
    fs::write(old.data_dir().join("standby.signal"), "").unwrap();
    old.start();
    follow(&old, &new);
    old.restart();
    repo.repair(&old)
        .exits(3)
        .assert_stdout_has(&["REINDEX INDEX public.items_pkey", "on the primary"]);
    new.sql("REINDEX TABLE items");
    old.catch_up_with(&new);
    repo.repair(&old).succeeds();
    assert_equals_twin(&old);
}

#[test]
fn a_standby_whose_file_a_killed_repair_lengthened_goes_on_replaying() {
    let repo = Repo::new();
    let primary = repo.primary_with_twins(|it| it);
    let mut standby = primary.standby();
    let path = standby.relation_path("items");
    let length = fs::metadata(&path).unwrap().len();
    standby.restart();
    Damage::Shortened.inflict(&path, 10);
    // Replay now remembers the short length.
    primary.sql("CALL change('delete', 1, 1)");
    standby.catch_up_with(&primary);
    fs::File::options().write(true).open(&path).unwrap().set_len(length).unwrap();
    repo.repair(&standby).succeeds();
    primary.sql("CALL change('delete', 1900, 50)");
    standby.catch_up_with(&primary);
    assert_equals_twin(&standby);
}

#[test]
fn a_page_that_was_read_despite_its_checksum_is_rebuilt_without_that_copy() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    primary.sql("CREATE TABLE words AS SELECT text 'xxxxxxx' AS word");
    let path = primary.relation_path("words");
    primary.stop();
    flip_bit(&path, PAGE_BYTES - 2);
    primary.start();
    assert_ne!(
        primary.sql("SET ignore_checksum_failure = on; SELECT word::bytea FROM words"),
        "\\x78787878787878"
    );
    repo.repair(&primary).succeeds();
    assert_eq!(primary.sql("TABLE words"), "xxxxxxx");
}

#[test]
fn a_visibility_map_that_was_replaced_in_a_stopped_primary_stays_right_on_its_standby() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    primary
        .sql("CREATE EXTENSION pg_visibility; VACUUM FREEZE items; CALL change('delete', 1000, 1)");
    let (standby, map) =
        (primary.standby(), primary.relation_path("items").display().to_string() + "_vm");
    let bits = "SELECT string_agg(it::text, '') FROM pg_visibility_map('items') AS it";
    let before = primary.sql(bits);
    primary.stop();
    Damage::BadHeader.inflict(map.as_ref(), 0);
    assert_eq!(outcomes(&repaired(&repo, &primary)), ["reset [[0,0]]"]);
    primary.start();
    assert_eq!(primary.sql(bits), before);
    primary.sql("SELECT FROM items WHERE id = 5 FOR UPDATE; CHECKPOINT");
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql("SELECT count(*) FROM pg_check_frozen('items')"), "0");
}

#[test]
fn a_page_that_came_and_went_between_two_backups_is_found_in_a_named_relation() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let path = primary.relation_path("items");
    let block = fs::metadata(&path).unwrap().len() / PAGE_BYTES + 1;
    primary.sql("CALL change('insert', 0, 500)");
    primary.stop();
    Damage::Zeroed.inflict(&path, block);
    primary.start();
    repo.backup(&primary).succeeds();
    assert_eq!(repo.repair(&primary).option("--relation", "items").json()["repaired_pages"], 1);
    assert_equals_twin(&primary);
}

#[test]
fn a_table_that_its_own_transaction_empties_after_a_backup_has_lost_nothing() {
    let repo = Repo::new();
    let primary = repo.primary_with_twins(|it| it);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            primary.sql(
                "BEGIN; CREATE TABLE staged AS SELECT generate_series(1, 1000) AS id;
                 DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM twin WHERE id = 0) LOOP PERFORM pg_sleep(0.01); END LOOP; END $$;
                 TRUNCATE staged; INSERT INTO staged VALUES (1); COMMIT",
            )
        });
        primary.wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
        repo.backup(&primary).succeeds();
        primary.sql("INSERT INTO twin VALUES (0)");
    });
    repo.repair(&primary).succeeds().assert_stdout_has(&["No damage found"]);
}

/// Every other page is rebuilt, so most records also name a page that is not. A standby's pages come from the same
/// redo code, and without checksums no hint bit reaches it.
#[test]
fn rebuilt_pages_equal_those_that_a_standby_has_replayed() {
    for major in [MAJORS[0], NEWEST_MAJOR] {
        let repo = Repo::new();
        let primary = repo.primary_with_twins(|it| it.major(major).checksums(false));
        let mut standby = primary.standby();
        primary.sql(
            "CALL change('insert', 0, 3000); CALL change('update', 500, 1000); CALL change('delete', 1000, 2500); VACUUM items;
             CALL change('insert', 0, 1500); CALL change('update in place', 4000, 300); VACUUM items; CHECKPOINT",
        );
        let files = primary
            .sql("SELECT pg_relation_filepath(oid) FROM pg_class WHERE relname LIKE 'items%'");
        standby.catch_up_with(&primary);
        standby.stop();
        let paths = Vec::from_iter(files.lines().map(|it| standby.data_dir().join(it)));
        let without_lsns = |path| {
            Vec::from_iter(
                fs::read(path).unwrap().chunks(PAGE_BYTES as usize).map(|it| it[8..].to_vec()),
            )
        };
        let replayed = Vec::from_iter(paths.iter().map(without_lsns));
        for first in [0, 1] {
            for (path, pages) in paths.iter().zip(&replayed) {
                (first..pages.len() as u64)
                    .step_by(2)
                    .for_each(|block| Damage::BadHeader.inflict(path, block));
            }
            repo.repair(&standby).succeeds();
            for (path, pages) in paths.iter().zip(&replayed) {
                let different =
                    without_lsns(path).iter().zip(pages).position(|(new, old)| new != old);
                assert_eq!(different, None, "{path:?} of PostgreSQL {major}");
            }
        }
    }
}
