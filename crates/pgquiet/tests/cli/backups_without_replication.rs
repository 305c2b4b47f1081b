//! Backups by a role without the REPLICATION attribute, which read their WAL from pg_wal.

use std::fs;

use testkit::{Cluster, ClusterBuilder};

use crate::harness::{
    Committers, Invocation, Repo, Running, archive_all, archive_segment, assert_has_commits,
    assert_no_corruption, await_archiver, copy_tree, flip_bit, follow, mark, marks, recover,
    set_and_reload, start_with_marks, switch_segment, with_small_segments,
};

const GRANT: &str = "ALTER ROLE copier REPLICATION;";

fn start(builder: ClusterBuilder) -> Cluster {
    let server = start_with_marks(builder.setting("min_wal_size", "32MB"));
    server.shrink();
    server.sql(
        "CREATE ROLE copier LOGIN IN ROLE pg_read_all_settings;
         GRANT EXECUTE ON FUNCTION pg_backup_start, pg_backup_stop, pg_ls_dir(text, boolean, boolean),
             pg_stat_file(text, boolean), pg_read_binary_file(text, bigint, bigint, boolean) TO copier",
    );
    server
}

fn backup(repo: &Repo, server: &Cluster, source: &str) -> Invocation {
    repo.backup(server).args(&["-U", "copier", "--source", source])
}

/// Starts a backup that takes a minute unless it is unthrottled, and returns once it copies files.
fn slow(backup: Invocation) -> Running {
    let mut running = backup.args(&["--max-rate", "64kB"]).spawn();
    running.wait_for_message("copying");
    running
}

/// Recovers the newest backup from a repository that has no archived WAL.
fn recover_alone(repo: &Repo) -> Cluster {
    let (alone, directory) = (repo.unused_path(), repo.unused_path());
    fs::create_dir(&alone).unwrap();
    testkit::give_to_server_user(&alone);
    for entry in fs::read_dir(repo.path()).unwrap().map(Result::unwrap) {
        if !["wal", "receivers", "rings", "leases"].iter().any(|name| entry.file_name() == *name) {
            copy_tree(&entry.path(), &alone);
        }
    }
    let restore = repo.with_host_environment(Repo::at(alone).restore(&directory));
    repo.with_identity(restore).option("--backup", repo.backup_ids().pop().unwrap()).succeeds();
    recover(&directory)
}

/// Commits the marks `ids`, each in a segment of its own, and has a checkpoint remove those segments from pg_wal.
fn outrun_backup(server: &Cluster, ids: [u32; 2]) {
    let names = ids.map(|id| {
        mark(server, id);
        switch_segment(server)
    });
    archive_all(server);
    server.sql("CHECKPOINT");
    assert!(!server.data_dir().join("pg_wal").join(&names[1]).exists());
}

#[test]
fn a_backup_under_load_restores_by_itself_with_only_the_host_key() {
    let repo = Repo::new().encrypted();
    let server = start(repo.archiving());
    for (round, source) in [(1, "local"), (2, "sql")] {
        let committers = Committers::start(&server, round);
        let mut running = slow(backup(&repo, &server, source));
        committers.wait_for(300);
        assert_eq!(server.sql("SELECT count(*) FROM pg_replication_slots"), "0");
        let acknowledged = running.while_paused(|| committers.stop());
        running.unthrottled().exits(0).assert_stderr_has(&["from pg_wal"]);
        let restored = recover_alone(&repo);
        assert_has_commits(&restored, &acknowledged);
        assert_no_corruption(restored);
    }
    server.sql("TRUNCATE marks");

    // A recycled segment is still in pg_wal, under another name.
    let mut running = slow(backup(&repo, &server, "sql").arg("--scheduled"));
    running.while_paused(|| outrun_backup(&server, [1, 2]));
    running.unthrottled().exits(0);
    assert_eq!(marks(&recover_alone(&repo)), "1 2");
    assert_eq!(backup(&repo, &server, "sql").arg("--scheduled").json()["skipped"], true);

    let mut running = slow(backup(&repo, &server, "local"));
    running.while_paused(|| {
        switch_segment(&server);
        mark(&server, 0);
        flip_bit(&server.data_dir().join("pg_wal").join(archive_segment(&server)), 70);
    });
    running.unthrottled().exits(3).assert_stderr_has(&["the server's WAL is damaged"]);
    switch_segment(&server);

    set_and_reload(&server, "wal_recycle", "off");
    let mut running = slow(backup(&repo, &server, "local"));
    running.while_paused(|| outrun_backup(&server, [3, 4]));
    running.unthrottled().fails_with(&["no longer in pg_wal", "--identity", "wal_keep_size"]);
    assert_eq!(repo.backup_ids().len(), 3);
}

#[test]
fn removed_segments_come_from_the_archive_only_if_that_is_the_servers_own() {
    let repo = Repo::new();
    let mut server = start(repo.archiving().setting("wal_recycle", "off"));
    let mut running = slow(backup(&repo, &server, "local"));
    running.while_paused(|| {
        outrun_backup(&server, [1, 2]);
        repo.backup(&server).succeeds();
        repo.command("expire").option("--keep-last", "1").succeeds();
    });
    running.unthrottled().exits(0);
    assert_eq!(marks(&recover_alone(&repo)), "1 2");

    // A clone writes other WAL under the same names.
    server.stop();
    let clone_directory = repo.unused_path();
    copy_tree(server.data_dir(), &clone_directory);
    let mut clone = Cluster::adopt(&clone_directory);
    clone.start_with(&[("archive_mode", "off"), ("wal_keep_size", "64MB")]);
    server.start();
    let mut running = slow(backup(&repo, &server, "sql"));
    running.while_paused(|| {
        let first = server.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        outrun_backup(&server, [3, 4]);
        backup(&repo, &clone, "local").fails_with(&["another server's WAL", GRANT]);
        let next = server.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        let names = std::iter::repeat_with(|| switch_segment(&clone));
        for name in names.take_while(|name| *name < next).filter(|name| *name >= first) {
            fs::remove_file(repo.archived(&name)).unwrap();
            repo.wal("push").arg(clone.data_dir().join("pg_wal").join(name)).succeeds();
        }
    });
    running.unthrottled().fails_with(&["no longer in pg_wal", "another server's"]);
    assert_eq!(repo.backup_ids().len(), 2);
}

#[test]
fn a_server_whose_wal_does_not_arrive_is_refused_before_any_file_is_copied() {
    let repo = Repo::new();
    let server = start(repo.archiving().setting("archive_command", "true"));
    let assert_refused = |backup: Invocation, cause| {
        assert!(!backup.fails_with(&[cause, GRANT]).stderr.contains("copying"));
    };
    assert_refused(backup(&repo, &server, "local"), "archive_command has not stored");

    set_and_reload(&server, "archive_command", "");
    assert_refused(backup(&repo, &server, "sql").option("--archive-timeout", "1s"), "not arrived");
    let mut waiting = backup(&repo, &server, "sql").spawn();
    waiting.wait_for_message("to reach the repository");
    set_and_reload(&server, "archive_command", &repo.server_command("push", "%p"));
    waiting.exits(0);
    await_archiver(&server);

    assert_refused(backup(&repo, &repo.recovered(&[]), "local"), "nothing archives");

    // A snapshot of the data directory even has the server's postmaster.pid.
    let snapshot = repo.unused_path();
    fs::create_dir_all(snapshot.join("pg_snapshots")).unwrap();
    for name in ["PG_VERSION", "postmaster.pid", "global", "pg_wal", "pg_tblspc"] {
        copy_tree(&server.data_dir().join(name), &snapshot);
    }
    let elsewhere = backup(&repo, &server, "local").option("-D", &snapshot);
    elsewhere.fails_with(&["is not the data directory"]);
    assert_eq!(repo.backup_ids().len(), 1);
}

#[test]
fn a_standbys_backup_follows_a_failover_but_not_its_own_promotion() {
    let repo = Repo::new();
    let mut primary = start(with_small_segments().setting("wal_keep_size", "64MB"));
    let receiver = repo.wal("stream").connected_to(&primary).spawn();
    primary.wait_for("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'");
    backup(&repo, &primary, "local").succeeds();
    let (successor, standby) = (primary.standby(), primary.standby());

    backup(&repo, &standby, "local").succeeds();
    repo.command("expire").option("--keep-last", "1").succeeds();

    let mut running = slow(backup(&repo, &standby, "sql"));
    running.while_paused(|| {
        mark(&primary, 1);
        primary.stop();
        successor.promote();
        follow(&standby, &successor);
        switch_segment(&successor);
        mark(&successor, 2);
        successor.sql("CHECKPOINT");
        standby.catch_up_with(&successor);
        standby.sql("CHECKPOINT");
    });
    running.unthrottled().exits(0).assert_stdout_has(&["on timeline 2"]);
    let restored = recover_alone(&repo);
    assert_eq!(marks(&restored), "1 2");
    assert_no_corruption(restored);

    // Nothing stores the new timeline yet.
    backup(&repo, &standby, "local").fails_with(&["nothing archives", GRANT]);
    receiver.signal(rustix::process::Signal::TERM);
    receiver.exits(0);
    let _receiver = repo.wal("stream").connected_to(&successor).spawn();
    successor.wait_for("SELECT count(*) = 2 FROM pg_stat_replication WHERE state = 'streaming'");
    let mut running = slow(backup(&repo, &standby, "local"));
    running.while_paused(|| standby.promote());
    running.unthrottled().fails_with(&["was promoted"]);
    assert_eq!(repo.backup_ids().len(), 2);
}

#[test]
fn wal_from_before_a_failover_does_not_prove_an_archive_of_the_next_timeline() {
    let repo = Repo::new();
    let mut primary = start(repo.archiving().setting("wal_recycle", "off"));
    let [successor, rival, standby] = [(); 3].map(|()| primary.standby());
    archive_all(&primary);
    let mut running = slow(backup(&repo, &standby, "local"));
    running.while_paused(|| {
        primary.stop();
        [&successor, &rival].iter().for_each(|server| server.promote());
        follow(&standby, &successor);
        // Both write records of the same lengths, so that either's WAL continues the other's.
        for (server, id) in [(&successor, 1), (&rival, 2)] {
            server.sql("CHECKPOINT");
            archive_all(server);
            mark(server, id);
            archive_all(server);
            archive_all(server);
            standby.catch_up_with(&successor);
            server.sql("CHECKPOINT");
        }
        standby.catch_up_with(&successor);
        standby.sql("CHECKPOINT");
    });
    running.unthrottled().fails_with(&["no longer in pg_wal", "nothing shows"]);
}
