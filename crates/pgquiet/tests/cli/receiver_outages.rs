//! The receiver recovers by itself from outages, restarts and failovers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::process::Signal;
use testkit::{CallAction, Cluster, ClusterBuilder, Operation, Scratch, intercept, wait_until};

use crate::harness::{
    Invocation, Repo, Running, StoppedProcess, archive_all, await_synchronous, copy_tree, flip_bit,
    mark, marks, pgquiet, remove_parity, start_with_marks, switch_segment, wal,
    with_small_segments,
};

fn keeping_wal() -> ClusterBuilder {
    // By default, a standby waits five seconds before it reconnects to a restarted primary.
    with_small_segments()
        .setting("wal_keep_size", "64MB")
        .setting("wal_retrieve_retry_interval", "500ms")
}

fn new_repo(is_encrypted: bool) -> Repo {
    if is_encrypted { Repo::new().encrypted() } else { Repo::new() }
}

/// Returns a receiver command that follows whichever of the servers is the primary, and that keeps WAL in its
/// ring for as long as it can.
fn receiver_for(repo: &Repo, servers: &[&Cluster]) -> Invocation {
    let hosts: Vec<_> = servers.iter().map(|it| it.socket_dir().to_str().unwrap()).collect();
    let conninfo = format!("host={} target_session_attrs=primary", hosts.join(","));
    repo.receiver(servers[0]).option("-d", conninfo).arg("--store-interval=1h")
}

/// Commits a row into `marks`, and returns once the receiver has acknowledged the commit.
fn commit(server: &Cluster, id: u32) {
    await_synchronous(server, "pgquiet");
    mark(server, id);
}

fn stop(receiver: Running) {
    receiver.signal(Signal::TERM);
    receiver.exits(0);
}

fn set_reachable(repo: &Repo, is_reachable: bool) {
    let mode = if is_reachable { 0o700 } else { 0 };
    fs::set_permissions(repo.path(), fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn commits_go_on_through_a_restart_and_a_failover_while_the_repository_is_away() {
    for is_killed in [false, true] {
        let (repo, mut primary) = (new_repo(!is_killed), start_with_marks(keeping_wal()));
        let mut standby = primary.standby();
        repo.backup(&primary).succeeds();
        set_reachable(&repo, false);
        let mut receiver = receiver_for(&repo, &[&primary, &standby]).spawn();
        receiver.wait_for_message("trying again");
        set_reachable(&repo, true);
        commit(&primary, 1);

        set_reachable(&repo, false);
        primary.restart();
        commit(&primary, 2);
        standby.catch_up_with(&primary);
        primary.kill();
        standby.promote();
        commit(&standby, 3);
        switch_segment(&standby);
        commit(&standby, 4);
        standby.kill();

        if is_killed {
            receiver.kill();
            set_reachable(&repo, true);
            // A real restore first moves timeline 2 from the ring into the repository, which a dry run must
            // not do.
            repo.refuses(&["--dry-run"], &["timeline 2 began"]);
        } else {
            set_reachable(&repo, true);
            stop(receiver);
        }
        assert_eq!(marks(&repo.recovered(&[])), "1 2 3 4");
    }
}

#[test]
fn the_receiver_stores_wal_again_after_a_failed_sync() {
    let (repo, primary) = (Repo::new(), start_with_marks(keeping_wal()));
    repo.backup(&primary).succeeds();
    let uploads = repo.path().join("tmp");
    // A small file is synced three times: its write-back is started, then waited for, and then it is fsynced.
    for failing_sync in 1..=3 {
        let (command, is_streaming) = (receiver_for(&repo, &[&primary]), AtomicBool::new(false));
        let receive = || {
            let mut receiver = command.spawn();
            commit(&primary, failing_sync);
            // Earlier segments may get a note that they have no commit, and a failure to store that is harmless.
            let earlier = switch_segment(&primary);
            wait_until("the earlier segments are stored", || repo.archived(&earlier).exists());
            primary.sql("SELECT pg_current_xact_id()");
            is_streaming.store(true, Ordering::SeqCst);
            let name = switch_segment(&primary);
            receiver.wait_for_message("cannot store WAL in the repository");
            wait_until("the segment is stored", || repo.archived(&name).exists());
            stop(receiver);
        };
        let mut syncs = 0;
        intercept(receive, |call| {
            let counts = call.operation == Operation::Sync
                && call.path.starts_with(&uploads)
                && is_streaming.load(Ordering::SeqCst);
            syncs += u32::from(counts);
            if counts && syncs == failing_sync {
                CallAction::Fail(Errno::IO)
            } else {
                CallAction::Proceed
            }
        });
    }
    assert_eq!(marks(&repo.recovered(&[])), "1 2 3");
}

#[test]
fn commits_go_on_after_two_promotions_at_one_position_while_the_repository_is_away() {
    let (repo, mut primary) = (new_repo(true), start_with_marks(keeping_wal()));
    let (mut first, mut second) = (primary.standby(), primary.standby());
    repo.backup(&primary).succeeds();
    let _receiver = receiver_for(&repo, &[&primary, &first, &second]).spawn();
    commit(&primary, 1);
    primary.stop();

    set_reachable(&repo, false);
    first.promote();
    // The first standby writes more WAL than the second will, so no digest can tell their timelines apart.
    (90..95).for_each(|id| commit(&first, id));
    first.kill();
    second.promote();
    commit(&second, 2);
    second.kill();
    // The restore comes before the receiver's next attempt to store its ring.
    set_reachable(&repo, true);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn a_timeline_that_is_stored_late_from_the_ring_does_not_rival_its_successor() {
    let repo = Repo::new();
    let mut primary = start_with_marks(repo.archiving().setting("wal_keep_size", "64MB"));
    let (mut first, second) = (primary.standby(), primary.standby());
    repo.backup(&primary).succeeds();
    let receiver = receiver_for(&repo, &[&primary, &first]).spawn();
    commit(&primary, 1);
    primary.stop();

    set_reachable(&repo, false);
    first.promote();
    commit(&first, 90);
    first.kill();
    receiver.kill();
    set_reachable(&repo, true);
    second.promote();
    mark(&second, 2);
    archive_all(&second);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn a_damaged_partial_segment_is_taken_from_the_server_again() {
    for is_encrypted in [false, true] {
        let (repo, source) = (new_repo(is_encrypted), start_with_marks(keeping_wal()));
        repo.backup(&source).succeeds();
        let start = || receiver_for(&repo, &[&source]).spawn();
        let segment = source.sql("SELECT pg_walfile_name(pg_current_wal_lsn() + 1)");
        for (id, is_in_index) in [(1, false), (4, true)] {
            let receiver = start();
            commit(&source, id);
            stop(receiver);
            // The next commit is only in the ring, and continues the partial segment that will be damaged.
            let receiver = start();
            commit(&source, id + 1);
            receiver.kill();
            source.wait_for("SELECT NOT active FROM pg_replication_slots");
            let mut files = repo.archived_files();
            files.retain(|path| path.to_str().unwrap().contains(&format!("{segment}.part-")));
            let [partial] = &files[..] else { panic!("{files:?}") };
            let length = remove_parity(partial);
            flip_bit(partial, if is_in_index { length - 20 } else { 20 });

            let mut receiver = start();
            commit(&source, id + 2);
            receiver.wait_until("the partial segment is replaced", || !partial.exists());
            receiver.kill();
            source.wait_for("SELECT NOT active FROM pg_replication_slots");
        }
        assert_eq!(marks(&repo.recovered(&[])), "1 2 3 4 5 6");
        repo.with_identity(repo.command("verify")).succeeds();
    }
}

#[test]
fn a_change_of_recipients_stops_no_commit_though_the_archiver_uses_the_new_keys_first() {
    let repo = Repo::new().encrypted();
    let source = repo.archived_cluster();
    let mut receiver = repo.with_identity(repo.receiver(&source)).spawn();
    commit(&source, 1);
    let identity = repo.unused_path();
    let recipient = pgquiet("keys").arg("generate").arg(&identity).succeeds().stdout;
    receiver.while_paused(|| {
        let set = repo.with_identity(repo.with_repo(pgquiet("keys").arg("set")));
        set.option("--recipient", recipient).succeeds();
        crate::harness::archive_segment(&source);
    });
    commit(&source, 2);
    source.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication");
    commit(&source, 3);
    stop(receiver);

    let directory = repo.unused_path();
    repo.command("restore").option("--identity", &identity).option("-D", &directory).succeeds();
    assert_eq!(marks(&Cluster::recover(&directory)), "1 2 3");
}

#[test]
fn the_receiver_keeps_an_idle_primary_and_leaves_a_frozen_one() {
    let repo = Repo::new();
    let mut primary = start_with_marks(keeping_wal().setting("wal_sender_timeout", "6s"));
    let standby = primary.standby();
    repo.backup(&primary).succeeds();
    let receiver = receiver_for(&repo, &[&primary, &standby]).arg("--status-interval=1").spawn();
    commit(&primary, 1);
    primary.wait_for(
        "SELECT now() - backend_start > '7 s' FROM pg_stat_replication WHERE sync_state = 'sync'",
    );
    standby.catch_up_with(&primary);

    let sender = primary.sql("SELECT pid FROM pg_stat_replication WHERE sync_state = 'sync'");
    let pids = [primary.postmaster_pid().unwrap().cast_signed(), sender.parse().unwrap()];
    let frozen = pids.map(StoppedProcess::new);
    standby.promote();
    commit(&standby, 2);
    drop(frozen);
    primary.kill();
    stop(receiver);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn the_receiver_follows_two_promotions_within_a_segment() {
    // With archiving on, a promotion renames the old timeline's last segment to `.partial`.
    let builder = keeping_wal().setting("archive_mode", "on").setting("archive_command", "");
    let (repo, folder, mut primary) = (Repo::new(), Scratch::new(), start_with_marks(builder));
    let mut standby = primary.standby();
    repo.backup(&primary).succeeds();
    let receiver = repo.receiver(&primary).spawn();
    commit(&primary, 1);
    let into_folder = |server: &Cluster| {
        let end = server.sql("SELECT pg_current_wal_flush_lsn() - 1");
        let stream = wal("stream").connected_to(server).option("-D", &*folder);
        stream.arg("--no-loop").option("--endpos", end).succeeds();
    };
    into_folder(&primary);
    standby.catch_up_with(&primary);
    stop(receiver);
    primary.kill();

    standby.promote();
    mark(&standby, 2);
    standby.kill();
    fs::write(standby.data_dir().join("standby.signal"), "").unwrap();
    standby.start();
    standby.promote();
    let receiver = repo.receiver(&standby).spawn();
    commit(&standby, 3);
    stop(receiver);
    assert_eq!(marks(&repo.recovered(&[])), "1 2 3");
    into_folder(&standby);
    let segment = standby.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    assert!(segment.starts_with("00000003") && folder.join(format!("{segment}.partial")).exists());
}

#[test]
fn a_timeline_number_that_two_servers_took_gets_two_archives() {
    for (has_same_history, is_encrypted) in [(true, true), (true, false), (false, false)] {
        let (repo, mut primary) = (new_repo(is_encrypted), start_with_marks(keeping_wal()));
        let (mut first, mut second) = (primary.standby(), primary.standby());
        repo.backup(&primary).succeeds();
        let start = || receiver_for(&repo, &[&primary, &first, &second]);
        let (receiver, restarted) = (start().spawn(), start());
        commit(&primary, 1);
        second.catch_up_with(&primary);
        if !has_same_history {
            second.stop();
        }
        primary.stop();
        first.promote();
        commit(&first, 90);
        if is_encrypted {
            switch_segment(&first);
            commit(&first, 91);
        }
        let history =
            |server: &Cluster| fs::read(server.data_dir().join("pg_wal/00000002.history"));
        first.kill();

        if !has_same_history {
            second.start();
        }
        second.promote();
        assert_eq!(history(&first).unwrap() == history(&second).unwrap(), has_same_history);
        commit(&second, 2);
        stop(receiver);
        let receiver = restarted.spawn();
        commit(&second, 3);
        receiver.kill();
        assert_eq!(marks(&repo.recovered(&[])), "1 2 3");
        assert!(
            repo.path().join("wal/0001.1").exists() && !repo.path().join("wal/0001.2").exists()
        );
    }
}

#[test]
fn wal_that_is_streamed_from_a_restored_copy_never_stands_in_for_productions() {
    let (repo, source) = (Repo::new(), start_with_marks(keeping_wal()));
    repo.backup(&source).succeeds();
    let receiver = repo.receiver(&source).spawn();
    commit(&source, 1);
    let copy = repo.recovered(&[]);
    commit(&source, 2);
    stop(receiver);

    let receiver = repo.receiver(&copy).spawn();
    commit(&copy, 99);
    stop(receiver);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn the_receiver_does_not_go_back_to_an_old_primary_that_has_been_started_again() {
    let (repo, mut old) = (Repo::new(), start_with_marks(keeping_wal()));
    let new = old.standby();
    repo.backup(&old).succeeds();
    let receiver = receiver_for(&repo, &[&old, &new]).spawn();
    commit(&old, 1);
    new.catch_up_with(&old);
    old.kill();
    new.promote();
    commit(&new, 2);
    old.start();

    new.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_replication");
    commit(&new, 3);
    stop(receiver);
    let _receiver = receiver_for(&repo, &[&old, &new]).spawn();
    commit(&new, 4);
    assert_eq!(old.sql("SELECT count(*) FROM pg_stat_replication"), "0");
}

#[test]
fn the_receiver_crosses_an_empty_timeline_at_a_segment_boundary() {
    let (repo, mut primary) = (Repo::new(), start_with_marks(keeping_wal()));
    repo.backup(&primary).succeeds();
    let [mut first, mut second] = [primary.standby(), primary.standby()];
    let receiver = repo.receiver(&primary).spawn();
    commit(&primary, 1);
    stop(receiver);
    switch_segment(&primary);
    [&first, &second].iter().for_each(|standby| standby.catch_up_with(&primary));
    primary.kill();

    // The second standby learns of timeline 2, but is promoted before it has any WAL of that timeline.
    first.promote();
    first.kill();
    second.stop();
    let history = |server: &Cluster| server.data_dir().join("pg_wal/00000002.history");
    copy_tree(&history(&first), &history(&second));
    second.start();
    second.promote();
    assert_eq!(second.timeline(), 3);

    let receiver = repo.receiver(&second).spawn();
    commit(&second, 2);
    stop(receiver);
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn the_receiver_crosses_a_timeline_whose_history_file_the_server_lacks() {
    let (repo, mut first) = (Repo::new(), start_with_marks(keeping_wal()));
    repo.backup(&first).succeeds();
    let mut second = first.standby();
    stop(repo.synchronous_receiver(&first, &[]));
    first.kill();
    second.promote();
    second.sql("ALTER SYSTEM RESET synchronous_standby_names");
    let third = second.standby();
    second.kill();
    third.promote();
    fs::remove_file(third.data_dir().join("pg_wal/00000002.history")).unwrap();
    for entry in fs::read_dir(second.data_dir().join("pg_wal")).unwrap().flatten() {
        let kept = third.data_dir().join("pg_wal").join(entry.file_name());
        if entry.file_name().len() == 24 && !kept.exists() {
            copy_tree(&entry.path(), &kept);
        }
    }

    let receiver = repo.receiver(&third).spawn();
    commit(&third, 1);
    stop(receiver);
    assert_eq!(marks(&repo.recovered(&[])), "1");
}

#[test]
fn no_commit_is_acknowledged_into_a_ring_that_has_been_replaced() {
    let (repo, mut primary) = (Repo::new(), start_with_marks(keeping_wal()));
    repo.backup(&primary).succeeds();
    let mut receiver = receiver_for(&repo, &[&primary]).spawn();
    commit(&primary, 1);
    let moved = repo.unused_path();
    receiver.while_paused(|| {
        copy_tree(repo.path(), &moved);
        fs::remove_dir_all(repo.path()).unwrap();
        fs::rename(&moved, repo.path()).unwrap();
    });
    receiver.wait_for_message("is opened again");
    commit(&primary, 2);
    receiver.kill();
    primary.kill();
    assert_eq!(marks(&repo.recovered(&[])), "1 2");
}

#[test]
fn a_receiver_with_a_ring_of_its_own_turns_to_a_new_repository() {
    let (repo, primary) = (Repo::new(), start_with_marks(keeping_wal()));
    let ring = primary.scratch().join("ring");
    let mut receiver =
        repo.receiver(&primary).option("--ring", ring).arg("--store-interval=1s").spawn();
    commit(&primary, 1);
    fs::rename(repo.path(), repo.unused_path()).unwrap();
    commit(&primary, 2);
    repo.command("init").succeeds();
    receiver.wait_for_message("does not know the ring");
    commit(&primary, 3);
}

#[test]
fn a_ring_that_serves_two_generations_gives_each_its_own_wal() {
    let (repo, scratch) = (Repo::new(), Scratch::new());
    let [old, new] = [17, 18].map(|major| start_with_marks(keeping_wal().major(major)));
    let (mut backups, ring) = (Vec::new(), scratch.join("ring"));
    for (server, id) in [(&old, 1), (&new, 2)] {
        if id == 2 {
            repo.command("upgrade").connected_to(server).succeeds();
        }
        backups.push(crate::harness::id_of(&repo.backup(server).json()));
        let receiver = receiver_for(&repo, &[server]).option("--ring", &ring).spawn();
        commit(server, id);
        receiver.kill();
    }
    assert_eq!(marks(&repo.recovered(&["--backup", &backups[0]])), "1");
    assert_eq!(marks(&repo.recovered(&[])), "2");
    repo.command("verify").succeeds();
}
