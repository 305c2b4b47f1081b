//! A server whose WAL no longer continues the archive, because its disk was rolled back to a snapshot or its WAL
//! segment size was changed.

use std::fs;

use quietio::Reader;
use repo::{Keyring, Repository};
use testkit::{Cluster, Run, files_under, wait_until};

use crate::harness::{
    Repo, archive_all, archive_segment, assert_has_finding, copy_tree, id_of, mark, marks,
    start_with_marks, switch_segment, with_small_segments,
};

/// Takes a snapshot of the server's disk, runs `action`, and puts the snapshot back.
fn roll_back<T>(server: &mut Cluster, action: impl FnOnce(&Cluster) -> T) -> T {
    let snapshot = server.scratch().join("snapshot");
    server.stop();
    copy_tree(server.data_dir(), &snapshot);
    server.start();
    let outcome = action(server);
    server.stop();
    fs::remove_dir_all(server.data_dir()).unwrap();
    fs::rename(snapshot, server.data_dir()).unwrap();
    server.start();
    outcome
}

#[test]
fn a_rolled_back_server_is_an_alarm_until_it_is_adopted_and_both_histories_stay_recoverable() {
    let repo = Repo::new();
    let mut source = repo.archived_cluster();
    mark(&source, 1);
    let undone = roll_back(&mut source, |server| {
        let backup = id_of(&repo.backup(server).json());
        mark(server, 2);
        (0..6).for_each(|_| drop(archive_segment(server)));
        backup
    });
    mark(&source, 3);
    let status = || repo.command("status").connected_to(&source);
    assert_has_finding(status(), 2, &["history that this server has left", "pgquiet adopt"]);

    // The backup may as well be a clone's, so neither history is chosen, and neither expires.
    let backed_up = repo.backup(&source).arg("--json").succeeds();
    backed_up.assert_stderr_has(&["rolled back"]);
    assert_has_finding(repo.status_without_server(), 2, &["in doubt", "pgquiet adopt"]);
    repo.refuses(&[], &["in doubt"]);
    source.wait_for("SELECT failed_count > 0 FROM pg_stat_archiver");
    let refused = source.sql("SELECT last_failed_wal FROM pg_stat_archiver");
    repo.command("expire").option("--keep-last", "1").succeeds();
    assert!(repo.backup_ids().ends_with(&[undone.clone(), id_of(&backed_up.json())]));

    // The archiver now stores its own WAL in the place of what has expired, which must not count as damage.
    // Once the server has passed the archive's end, only the contents of its WAL show the rollback.
    (0..10).for_each(|_| drop(switch_segment(&source)));
    wait_until("the archiver has met the conflict", || {
        switch_segment(&source);
        let marks = files_under(&repo.path().join("gaps"));
        marks.iter().any(|mark| mark.to_str().unwrap().contains("/conflict."))
            && source.sql("SELECT last_archived_wal FROM pg_stat_archiver") == refused
    });
    assert_has_finding(status(), 2, &["other WAL in segment", "pgquiet adopt"]);
    assert_eq!(repo.command("adopt").connected_to(&source).json()["new_generation"], 2);
    mark(&source, 4);
    archive_all(&source);
    source.wait_for("SELECT last_archived_time > last_failed_time FROM pg_stat_archiver");
    status().succeeds();
    repo.command("verify").succeeds();
    let (current, abandoned) = (repo.recovered(&[]), repo.recovered(&["--backup", &undone]));
    assert_eq!([marks(&current), marks(&abandoned)], ["1 3 4", "1 2"]);
    repo.refuses(&["--backup", &undone, "--production"], &["only as a copy"]);
    let adopt =
        |server| repo.command("adopt").connected_to(server).json()["new_generation"].as_u64();
    assert_eq!([adopt(&source), adopt(&current), adopt(&abandoned)], [None, None, Some(3)]);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn a_receiver_that_meets_a_rolled_back_server_tells_status_and_works_again_after_adoption() {
    let (repo, mut source) = (Repo::new(), start_with_marks(with_small_segments()));
    source.sql("SELECT pg_create_physical_replication_slot('pgquiet', true)");
    repo.backup(&source).succeeds();
    let stream_up_to_now = |server: &Cluster| {
        let position = server.sql("SELECT pg_current_wal_flush_lsn() - 1");
        repo.receiver(server).option("--endpos", position)
    };
    roll_back(&mut source, |server| {
        mark(server, 1);
        stream_up_to_now(server).succeeds();
    });
    (2..9).for_each(|row| drop(mark(&source, row)));
    assert_has_finding(
        repo.command("status").connected_to(&source),
        2,
        &["WAL differs", "pgquiet adopt"],
    );
    stream_up_to_now(&source).fails_with(&["differs", "pgquiet adopt"]);
    assert_has_finding(repo.status_without_server(), 2, &["other WAL in segment", "pgquiet adopt"]);
    repo.command("adopt").connected_to(&source).succeeds();
    mark(&source, 9);
    stream_up_to_now(&source).succeeds();
    repo.status_without_server().succeeds();
    assert_eq!(marks(&repo.recovered(&[])), "2 3 4 5 6 7 8 9");
}

#[test]
fn a_backup_of_a_history_that_was_rolled_back_before_it_was_archived_is_an_alarm() {
    let repo = Repo::new();
    let mut source = repo.archived_cluster();
    roll_back(&mut source, |server| {
        server.sql("ALTER SYSTEM SET archive_command = 'false'; SELECT pg_reload_conf()");
        mark(server, 1);
        repo.backup(server).succeeds();
    });
    (2..5).for_each(|row| drop((mark(&source, row), archive_segment(&source))));
    assert_has_finding(
        repo.status_without_server(),
        2,
        &["has other WAL in segment", "pgquiet adopt"],
    );
    repo.restore(&repo.unused_path())
        .exits(3)
        .assert_stderr_has(&["differs from the WAL in backup"]);
    repo.command("adopt").connected_to(&source).succeeds();
    repo.command("status").connected_to(&source).succeeds();
    assert_eq!(marks(&repo.recovered(&[])), "2 3 4");
}

#[test]
fn a_delta_restore_saves_the_commits_that_a_rolled_back_server_could_not_archive() {
    let repo = Repo::new();
    let mut source = repo.archived_cluster();
    roll_back(&mut source, |server| {
        (0..4).for_each(|_| drop(archive_segment(server)));
        repo.backup(server).succeeds();
        archive_all(server);
    });
    mark(&source, 1);
    source.stop();
    repo.restore(source.data_dir())
        .arg("--delta")
        .succeeds()
        .assert_stderr_has(&["pgquiet_saved_"]);
}

#[test]
fn a_running_receiver_follows_the_cluster_into_a_new_generation() {
    let (repo, source) = (Repo::new(), start_with_marks(with_small_segments()));
    let mut receiver = repo.synchronous_receiver(&source, &["--store-interval=50ms"]);
    repo.backup(&source).succeeds();
    let repository =
        Repository::in_folder(repo.path().into(), Reader::default(), Keyring::default());
    repository.begin_generation(&repository.clusters().unwrap()[&1]).unwrap();
    mark(&source, 1);
    receiver.wait_for_message("new generation");
    repo.backup(&source).succeeds();
    mark(&source, 2);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
    receiver.kill();
}

#[test]
fn without_archived_wal_the_backup_after_a_rollback_is_the_newest() {
    let (repo, mut source) = (Repo::new(), start_with_marks(with_small_segments()));
    roll_back(&mut source, |server| {
        mark(server, 1);
        (0..4).for_each(|_| drop(switch_segment(server)));
        repo.backup(server).succeeds();
    });
    mark(&source, 2);
    let status = || repo.command("status").connected_to(&source);
    assert_has_finding(status(), 2, &["history that this server has left", "new backup"]);
    repo.backup(&source).succeeds();
    status().succeeds();
    repo.command("expire").option("--keep-last", "1").succeeds();
    assert_eq!(marks(&repo.recovered(&[])), "2");
}

#[test]
fn a_new_wal_segment_size_begins_a_generation_that_needs_its_own_backup() {
    let repo = Repo::new();
    let mut source = repo.archived_cluster();
    mark(&source, 1);
    let old = repo.backup_ids().remove(0);
    source.stop();
    source.tool("pg_resetwal").arg("--wal-segsize=2").arg(source.data_dir()).run();
    source.start();
    mark(&source, 2);
    archive_all(&source);
    assert_has_finding(repo.status_without_server(), 2, &["no backup to recover them from"]);
    repo.backup(&source).succeeds();
    mark(&source, 3);
    archive_all(&source);
    repo.command("verify").succeeds();
    repo.command("status").connected_to(&source).succeeds();
    assert_eq!(marks(&repo.recovered(&[])), "1 2 3");
    assert_eq!(marks(&repo.recovered(&["--backup", &old])), "1");

    // Going back to an earlier generation takes an adoption.
    source.stop();
    source.tool("pg_resetwal").arg("--wal-segsize=1").arg(source.data_dir()).run();
    source.start();
    mark(&source, 4);
    assert_has_finding(
        repo.command("status").connected_to(&source),
        2,
        &["another generation", "adopt"],
    );
    assert_eq!(repo.command("adopt").connected_to(&source).json()["new_generation"], 3);
    repo.command("status").connected_to(&source).succeeds();
    assert_eq!(marks(&repo.recovered(&[])), "1 2 3 4");
}
