//! `restore --instant` and `fill`: a server that runs while its files are restored.

use std::fs;

use testkit::{
    Cluster, Disk, Filesystem, MAJORS, NEWEST_MAJOR, ObjectServer, Run, as_server_user, wait_until,
};

use crate::harness::{
    Committers, Filling, Repo, SEARCHABLE_TEXT, STANDSTILL, add_searchable_table, add_table,
    add_tablespace, archive_segment, assert_no_corruption, check, find_stored, flip_bit,
    flip_bit_for_good, id_of, mark, marks, pgquiet_as_root, small_cluster, start_with_marks,
    tablespace_mapping,
};

#[test]
#[ignore = "needs FUSE"]
fn a_server_runs_while_its_directory_is_filled_and_goes_on_when_that_becomes_a_plain_one() {
    for major in [MAJORS[0], NEWEST_MAJOR] {
        let repo = Repo::new();
        let source = start_with_marks(repo.archiving().major(major));
        add_table(&source, "items", 2);
        let locations = ["kept", "dropped"].map(|name| add_tablespace(&source, name));
        source.sql("INSERT INTO in_kept SELECT generate_series(1, 1e5); INSERT INTO in_dropped TABLE in_kept");
        repo.backup(&source).succeeds();
        source.sql("ALTER SYSTEM SET full_page_writes = off; SELECT pg_reload_conf(); CHECKPOINT");
        source.sql("UPDATE items SET body = 'replayed' WHERE id % 1000 = 0");
        let (target, expected) = (mark(&source, 1), source.table_digests());
        mark(&source, 2);
        archive_segment(&source);

        let [kept, dropped] = locations.map(|it| tablespace_mapping(&it, &repo.unused_path()));
        let arguments = ["-T", &kept, "-T", &dropped, "--target-time", &target];
        let filling = repo.filling(&repo.unused_path(), &[&arguments[..], &STANDSTILL].concat());
        let pages = filling.directory.join("pgsql_tmp_pgquiet_fill/replayed_pages.json");
        let items = source.sql("SELECT pg_relation_filepath('items')");
        assert!(fs::read_to_string(pages).unwrap().contains(&items));
        let server = filling.start();
        server.wait_for_promotion();
        let progress = &filling.fill().json()["progress"];
        assert!(progress["unfilled_bytes"].as_u64().unwrap() > 10 << 20, "{progress}");
        assert_eq!(filling.mounts().len(), 3);
        server.sql("DROP TABLE in_dropped; DROP TABLESPACE dropped");
        assert_eq!(filling.mounts().len(), 2);
        let is_kept = |(table, _): &(String, String)| !table.contains("in_dropped");
        assert!(server.table_digests().into_iter().eq(expected.into_iter().filter(is_kept)));

        // This session's descriptors are opened through the mount, and outlive it.
        let target = cluster::client::Target::default().with(c"dbname", server.conninfo());
        let mut old = cluster::client::Connection::open(&target, Default::default()).unwrap();
        old.query("INSERT INTO marks VALUES (3)", &[]).unwrap();
        filling.finish();
        server.sql("INSERT INTO marks SELECT 4 FROM generate_series(1, 2000); CHECKPOINT");
        let has_all = "DO $$ BEGIN ASSERT (SELECT count(*) FROM marks) = 2002; END $$";
        old.query(has_all, &[]).unwrap();
        assert!(filling.filler().is_some());
        server.reload();
        assert_eq!(server.sql("SHOW recovery_init_sync_method"), "fsync");
        assert_no_corruption(server);
        wait_until("the filler has ended", || filling.filler().is_none());
    }
}

#[test]
#[ignore = "needs FUSE"]
fn without_its_filler_a_server_gets_errors_or_does_not_start_and_the_backup_stays() {
    let (repo, source) = (Repo::new(), start_with_marks(Cluster::builder()));
    add_table(&source, "items", 1);
    let first = id_of(&repo.backup(&source).json());
    let filling = repo.filling(&repo.unused_path(), &STANDSTILL);
    let mut server = filling.start();
    server.wait_for_promotion();
    mark(&server, 1);

    filling.kill_filler();
    let count = || server.try_sql("SELECT count(*) FROM items");
    assert!(count().unwrap_err().contains("not connected"));
    filling.unmount();
    assert!(count().is_err());
    server.kill();
    let control = fs::read(filling.directory.join("global/pg_control")).unwrap();
    assert!(server.try_start().unwrap_err().contains("recovery.conf"));
    assert!(fs::read(filling.directory.join("global/pg_control")).unwrap() == control);

    let check = pgquiet_as_root("check").option("-D", &filling.directory);
    check.fails_with(&["still being restored", "pgquiet fill"]);

    repo.backup(&source).succeeds();
    let expire = || repo.command("expire").option("--keep-last", "1").succeeds();
    expire();
    assert!(repo.backup_ids().contains(&first));
    repo.restore(&filling.directory).arg("--delta").fails_with(&["is being filled"]);
    filling.restore().arg("--standby").fails_with(&["another recovery target or role"]);
    filling.restore().succeeds().assert_stdout_has(&["Resumed"]);
    server.start();
    assert_eq!(marks(&server), "1");
    assert_eq!(server.sql("SELECT count(*) FROM items"), "8000");
    // The filler does not go on answering for a mount that somebody has taken away.
    Committers::start(&server, 1).wait_for(1);
    filling.unmount();
    wait_until("the filler has ended", || filling.filler().is_none());
    server.kill_if_running();
    filling.finish();
    server.start();
    wait_until("the backup can expire", || {
        expire();
        !repo.backup_ids().contains(&first)
    });
    assert_no_corruption(server);
}

#[test]
#[ignore = "needs FUSE"]
fn a_damaged_frame_is_an_error_and_the_fill_finishes_once_it_is_mended() {
    let (repo, source) = (Repo::new(), small_cluster());
    add_searchable_table(&source);
    repo.backup(&source).args(&["--compress", "none"]).succeeds();
    let (pack, offset) = find_stored(&repo.packs(), SEARCHABLE_TEXT);
    flip_bit_for_good(&pack, offset);
    let filling = repo.filling(&repo.unused_path(), &[]);
    let server = filling.start();
    assert!(server.try_sql("TABLE searchable").unwrap_err().contains("Input/output error"));
    wait_until("the damage is reported", || {
        filling.fill().succeeds().stdout.contains("stuck: cannot fill")
    });

    filling.kill_filler();
    flip_bit(&pack, offset);
    repo.while_unreachable(|| filling.restore().fails_with(&["Permission denied"]));
    drop(server);
    filling.finish();
}

#[test]
#[ignore = "needs FUSE"]
fn a_directory_is_filled_from_an_encrypted_bucket_whose_requests_sometimes_fail() {
    let (source, store) = (small_cluster(), ObjectServer::minio());
    let proxy = testkit::HttpProxy::to(store.port());
    let repo = Repo::in_bucket(&store, "instant", proxy.port()).encrypted();
    repo.backup(&source).succeeds();
    proxy.fail_every(5);
    let filling = repo.filling(&repo.unused_path(), &STANDSTILL);
    assert_eq!(filling.start().table_digests(), source.table_digests());
    filling.finish();
}

#[test]
#[ignore = "needs FUSE"]
fn on_a_full_disk_a_file_is_never_missing_and_the_fill_goes_on_once_there_is_room() {
    let (source, disk) = (small_cluster(), Disk::new(Filesystem::Xfs, 320));
    let (repo, items) = (Repo::of(&source), source.sql("SELECT pg_relation_filepath('items')"));
    let filling = repo.filling(&disk.path().join("data"), &STANDSTILL);
    disk.fill();
    // An unfilled file is created when it is opened. Were that to fail, a server would take a table to end before it.
    let mut open = testkit::command("sh");
    as_server_user(&mut open).args(["-c", r#"for file in "$0"/*; do : <"$file"; done"#]);
    let mut opening = open.arg(filling.directory.join(items).parent().unwrap()).spawn().unwrap();
    let is_stuck = || filling.fill().succeeds().stdout.contains("No space left");
    filling.unthrottle();
    wait_until("the full disk is reported", is_stuck);
    assert!(opening.try_wait().unwrap().is_none());

    disk.make_room();
    assert!(opening.wait().unwrap().success());
    filling.finish();
    assert_eq!(filling.start().table_digests(), source.table_digests());
}

#[test]
#[ignore = "needs FUSE"]
fn a_filling_server_can_be_checked_and_backed_up() {
    let source = small_cluster();
    let (repo, expected) = (Repo::of(&source), source.table_digests());
    let copy_with = |copy: &dyn Fn(&Cluster) -> std::path::PathBuf| {
        let filling = repo.filling(&repo.unused_path(), &STANDSTILL);
        let server = filling.start();
        server.wait_for_promotion();
        let directory = copy(&server);
        testkit::assert_backup_verifies(&directory);
        assert!(!directory.join("pgsql_tmp_pgquiet_fill").exists());
        assert_eq!(Cluster::recover(&directory).table_digests(), expected);
    };
    copy_with(&|server| {
        let directory = repo.unused_path();
        server.tool("pg_basebackup").args(["-c", "fast", "--no-sync", "-D"]).arg(&directory).run();
        directory
    });
    let second = Repo::new();
    for source in ["local", "sql"] {
        copy_with(&|server| {
            second.backup(server).args(&["--full", "--source", source]).succeeds();
            second.restored()
        });
    }
    let filling = repo.filling(&repo.unused_path(), &STANDSTILL);
    let checked = |server: &Cluster| check(server).json()["pages_checked"].as_u64().unwrap();
    assert!(checked(&filling.start()).abs_diff(checked(&source)) < 20);
}

#[test]
#[ignore = "needs FUSE"]
fn a_filling_directory_can_be_copied_or_abandoned_and_pg_rewind_waits_for_it() {
    let (repo, source) = (Repo::new(), start_with_marks(Cluster::builder()));
    source.sql("ALTER SYSTEM SET wal_keep_size = '1GB'; SELECT pg_reload_conf()");
    add_table(&source, "items", 1);
    add_table(&source, "unread", 1);
    let backup = id_of(&repo.backup(&source).json());
    let filling = repo.filling(&repo.unused_path(), &STANDSTILL);
    let mut server = filling.start();
    server.wait_for_promotion();
    mark(&server, 1);
    mark(&source, 2);
    server.stop();
    let rewind = || {
        let mut rewind = source.tool("pg_rewind");
        rewind.arg("-D").arg(&filling.directory).args(["--source-server", &source.conninfo()]);
        rewind.try_run()
    };
    assert!(rewind().unwrap_err().contains("wait until pgquiet fill has ended"));

    let copy = Filling::new(&repo, &repo.unused_path(), &[]);
    // One file is left out, since reading them all would complete the fill.
    let unread = source.sql("SELECT '--exclude=./' || pg_relation_filepath('unread')");
    let (archive, mut pack, mut unpack) =
        (repo.unused_path(), testkit::command("tar"), testkit::command("tar"));
    pack.arg("-C").arg(&filling.directory).arg("-cf").arg(&archive).args([&unread, "."]);
    assert!(
        as_server_user(&mut pack)
            .try_run()
            .unwrap_err()
            .contains("wait until pgquiet fill has ended")
    );
    as_server_user(testkit::command("mkdir").arg(&copy.directory)).run();
    as_server_user(unpack.arg("-C").arg(&copy.directory).arg("-xpf").arg(&archive)).run();
    copy.fill().succeeds().assert_stdout_has(&["nothing left to fill"]);
    let copy = copy.start();
    copy.sql("DROP TABLE unread");
    assert_eq!(marks(&copy), "1");
    assert_no_corruption(copy);
    filling.kill_filler();
    repo.backup(&source).succeeds();
    repo.command("expire").option("--keep-last", "1").succeeds();
    assert!(repo.backup_ids().contains(&backup));

    filling.fill().succeeds();
    filling.finish();
    rewind().unwrap();

    let newest = id_of(&repo.backup(&source).json());
    let abandoned = repo.filling(&repo.unused_path(), &STANDSTILL);
    repo.backup(&source).succeeds();
    let remove = || repo.command("expire").option("--remove", &newest);
    remove().arg("--abandon-fills").exits(1).assert_stderr_has(&["is using this backup"]);
    drop(abandoned);
    remove().exits(1).assert_stderr_has(&["--abandon-fills"]);
    // The killed filler's own lease counts until its process has been reaped.
    wait_until("the backup is removed", || {
        remove().arg("--abandon-fills").spawn().ends().0.success()
    });
}

#[test]
#[ignore = "needs FUSE"]
fn root_fills_a_standby_for_the_servers_user() {
    let repo = Repo::new();
    let source = repo.archived_cluster();
    let filling = Filling::new(&repo, &repo.unused_path(), &[]);
    let as_root = |command| {
        pgquiet_as_root(command).option("--repo", repo.path()).option("-D", &filling.directory)
    };
    as_root("restore").args(&["--instant", "--standby"]).args(&STANDSTILL).succeeds();
    let mut standby = filling.start();
    mark(&source, 1);
    source.sql("CREATE DATABASE later");
    archive_segment(&source);
    standby.wait_for("SELECT count(*) = 1 FROM pg_database WHERE datname = 'later'");
    standby.stop();

    filling.kill_filler();
    as_root("fill").arg("--wait").succeeds();
    let mut strangers = testkit::privileged("find");
    strangers.arg(&filling.directory).args(["-not", "-user", &testkit::server_user().name]);
    assert_eq!(strangers.run(), "");
    let standby = filling.start();
    standby.promote();
    assert_eq!(marks(&standby), "1");
    assert_no_corruption(standby);
}

#[test]
#[ignore = "needs FUSE"]
fn without_fuse_or_a_lease_an_instant_restore_is_refused_before_it_writes() {
    let (source, repo) = (small_cluster(), Repo::new());
    let id = id_of(&repo.backup(&source).json());
    let filling = Filling::new(&repo, &repo.unused_path(), &[]);
    let plain = format!("restore --repo {} -D", repo.path().display());
    let refusal =
        filling.restore().env("FUSERMOUNT_PATH", "/nonexistent").fails_with(&["FUSE", &plain]);
    assert!(!refusal.stderr.contains("--instant") && !filling.directory.exists());

    // A fill that is given up leaves neither a mount nor a lease.
    filling.restore().args(&STANDSTILL).succeeds();
    let remove =
        || as_server_user(&mut testkit::command("rm")).arg("-rf").arg(&filling.directory).try_run();
    wait_until("the directory is gone", || remove().is_ok() && filling.filler().is_none());
    assert_eq!(testkit::files_under(&repo.path().join("leases")).len(), 0);

    let chmod = |mode| testkit::command("chmod").args(["-R", mode]).arg(repo.path()).run();
    chmod("u-w");
    filling.restore().fails_with(&["could expire", "pgquiet pin"]);
    assert!(!filling.directory.exists());
    chmod("u+w");
    repo.command("pin").arg(&id).succeeds();
    chmod("u-w");
    filling.restore().succeeds();
    filling.finish();
    chmod("u+w");
}
