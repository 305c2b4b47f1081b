//! A WAL record of an unknown kind may touch any page, so it never shows a page to be unchanged or repaired.

use std::fs;
use std::process::Command;

use serde_json::json;
use testkit::{Cluster, NEWEST_MAJOR, Run, Scratch};

use crate::harness::{Method, Repo, basebackup, flip_bit, outcomes, recover, summarizing};

/// Starts a server with the resource manager of `unknown_wal.c`. Each table has one row, whose last letter
/// ends the page.
fn server_with_resource_manager(tables: &[&str]) -> Cluster {
    let mut server = summarizing(NEWEST_MAJOR).setting("bgwriter_lru_maxpages", "0").init();
    let [source, library] = ["rmgr.c", "rmgr.so"].map(|name| server.scratch().join(name));
    fs::write(&source, include_str!("unknown_wal.c")).unwrap();
    let headers = server.tool("pg_config").arg("--includedir-server").run();
    let flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-I", &headers, "-o"];
    Command::new("cc").args(flags).args([&library, &source]).run();
    let library = library.to_str().unwrap();
    server.configure("shared_preload_libraries", library);
    server.start();
    server.sql(&format!(
        "CREATE FUNCTION change_page(regclass, boolean) RETURNS void LANGUAGE c AS '{library}'"
    ));
    for table in tables {
        server.sql(&format!(
            "CREATE TABLE {table} AS SELECT text 'xxxxxxx' AS word; VACUUM FREEZE {table}"
        ));
    }
    server.sql("CHECKPOINT");
    server
}

#[test]
fn a_page_that_only_a_custom_record_changed_is_in_the_next_backup() {
    let (server, scratch) = (server_with_resource_manager(&["words"]), Scratch::new());
    let repo = Repo::of(&server);
    basebackup(&server, "local", &scratch.join("full")).arg("-N").succeeds();
    server.sql("SELECT change_page('words', false)");

    let backup = repo.backup(&server).arg("--json").succeeds();
    assert_eq!(recover(&repo.restored()).sql("TABLE words"), "xxxxxxy");
    Method::Digests.assert_used_by(&backup.json());

    let file = server.sql("SELECT pg_relation_filepath('words')");
    for source in ["sql", "replication"] {
        let command = basebackup(&server, source, &scratch.join(source)).arg("-N");
        let outcome = command.option("-i", scratch.join("full/backup_manifest")).succeeds();
        assert_eq!(fs::read(scratch.join(source).join(&file)).unwrap().last(), Some(&b'y'));
        outcome.assert_stderr_has(&["custom resource manager \"unknown\""]);
    }
}

#[test]
fn no_image_in_or_after_a_custom_record_excuses_a_bad_page() {
    let tables = ["before", "within", "later"];
    let (server, repo) = (server_with_resource_manager(&tables), Repo::new());
    // The server keeps good copies in its buffers, and logs each whole at its next change.
    tables.iter().for_each(|table| flip_bit(&server.relation_path(table), 5000));
    let mut backup = repo.slow_backup(&server);
    backup.while_paused(|| {
        server.sql("DELETE FROM before; SELECT change_page('within', true); DELETE FROM later")
    });
    let outcome = backup.unthrottled().exits(3);
    outcome.assert_stderr_has(&["is of an unknown kind"]);
    let report = outcome.json();
    let corrupt: Vec<_> =
        report["corrupt_files"].as_array().unwrap().iter().map(|it| &it["relation"]).collect();
    assert_eq!(json!(corrupt), json!(["public.within", "public.later"]));
    assert_eq!(report["pages_replaced_by_wal"], 1);

    let mut backup = repo.slow_backup(&server);
    backup.while_paused(|| {
        server.sql("CREATE DATABASE copy STRATEGY file_copy; SELECT change_page('within', false)")
    });
    backup.unthrottled().fails_with(&["perhaps changed by a WAL record of an unknown kind"]);
}

#[test]
fn a_page_that_a_custom_record_may_have_changed_is_not_repaired() {
    let mut server = server_with_resource_manager(&["words"]);
    server.sql("SELECT pg_create_physical_replication_slot('keeps_wal', true)");
    let (repo, path) = (Repo::of(&server), server.relation_path("words"));
    server.sql("SELECT change_page('words', false)");
    server.stop();
    flip_bit(&path, 8000);
    assert_eq!(
        outcomes(&repo.repair(&server).arg("--json").exits(3).json()),
        ["unknown_record [[0,0]]"]
    );
}

#[test]
fn a_reused_page_that_a_custom_record_may_have_changed_is_not_proven_good() {
    let mut server = server_with_resource_manager(&["words", "emptied"]);
    server.sql("SELECT pg_create_physical_replication_slot('keeps_wal', true)");
    let repo = Repo::of(&server);
    server.sql("DELETE FROM emptied; SELECT change_page('words', false); VACUUM emptied");
    server.stop();
    repo.repair(&server)
        .exits(1)
        .assert_stdout_has(&["NOT PROVEN GOOD", "an extension's own kind"]);
}
