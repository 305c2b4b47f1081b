//! How many bytes and requests go over a network, and in which order. A mock in front of MinIO counts them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use testkit::{CallAction, HttpMock, HttpProxy, ObjectServer, ProxyAction, intercept, wait_until};

use crate::harness::{
    Repo, add_table, assert_matches, marks, number, recover, small_cluster, start_with_marks,
    switch_segment, with_small_segments,
};

#[test]
fn a_trickle_of_commits_uploads_at_most_twice_its_bytes() {
    let (server, uploaded) = (ObjectServer::minio(), Arc::new(AtomicUsize::new(0)));
    let (port, counted) = (server.port(), Arc::clone(&uploaded));
    let mock = HttpMock::start(move |request| {
        let response = request.forward(port);
        counted.fetch_add(
            if request.line.contains("/wal/") { request.body.len() } else { 0 },
            Ordering::SeqCst,
        );
        response
    });
    let (repo, source) =
        (Repo::in_bucket(&server, "main", mock.port()), start_with_marks(with_small_segments()));
    source.sql(
        "CREATE TABLE noise (bytes bytea); ALTER TABLE noise ALTER bytes SET STORAGE EXTERNAL",
    );
    let receiver = repo.synchronous_receiver(&source, &["--store-interval=1ms"]);
    repo.backup(&source).succeeds();
    switch_segment(&source);
    let has_all = || {
        let end =
            source.sql("SELECT upper(to_hex((pg_current_wal_lsn() - '0/0')::bigint % 1048576))");
        let names = server.mc("find store/backups/main/wal");
        let ends =
            names.lines().filter_map(|it| repo::PartialSegmentName::range(it.rsplit('/').next()?));
        ends.map(|it| format!("{:X}", it.end)).any(|it| it == end)
    };
    source.sql("INSERT INTO marks VALUES (1)");
    wait_until("the commit is stored", has_all);
    let (began, before) =
        (source.sql("SELECT pg_current_wal_lsn()"), uploaded.load(Ordering::SeqCst));
    // A whole segment of bytes that do not compress, and then small commits that are merged.
    source.sql(
        "DO $$ BEGIN FOR round IN 1..140 LOOP
            INSERT INTO noise SELECT string_agg(sha512((round || ' ' || n)::bytea), '') FROM generate_series(1, CASE WHEN round <= 40 THEN 400 ELSE 4 END) n;
            COMMIT; PERFORM pg_sleep(0.03);
         END LOOP; END $$",
    );
    source.sql("INSERT INTO marks VALUES (2)");
    wait_until("the commits are stored", has_all);
    receiver.kill();
    let wal: usize =
        source.sql(&format!("SELECT pg_current_wal_lsn() - '{began}'")).parse().unwrap();
    let sent = uploaded.load(Ordering::SeqCst) - before;
    assert!(wal > 1 << 20 && sent <= 2 * wal, "{sent} bytes for {wal}");
    let pieces = server.mc("find store/backups/main/wal").matches(".rest-").count();
    assert!((1..64).contains(&pieces), "{pieces}");
    std::fs::remove_dir_all(repo.home().join("pgquiet/rings")).unwrap();
    let restored = repo.recovered(&["--accept-loss"]);
    assert_eq!(
        (marks(&restored), restored.sql("SELECT count(*) FROM noise")),
        ("1 2".into(), "140".into())
    );
}

#[test]
fn queued_segments_are_sent_at_once_and_none_appears_before_an_earlier_one() {
    let server = ObjectServer::minio();
    let proxy = HttpProxy::to(server.port());
    let repo = Repo::in_bucket(&server, "main", proxy.port());
    let source = start_with_marks(repo.archiving().setting("archive_command", ""));
    (1..=5).for_each(|id| drop((crate::harness::mark(&source, id), switch_segment(&source))));
    let names =
        source.sql("SELECT left(name, 24) FROM pg_ls_archive_statusdir() ORDER BY 1 DESC LIMIT 5");
    let names = Vec::from_iter(names.lines().rev().map(String::from));
    let (begun, released) = (Arc::new(Mutex::new(Vec::new())), quietio::Interrupt::default());
    let (seen, held, is_released) = (Arc::clone(&begun), names[1].clone(), released.clone());
    proxy.decide(move |_, line| {
        if line.starts_with("PUT") && line.contains("/wal/") {
            seen.lock().unwrap().push(line.to_owned());
            wait_until("the test lets the upload go on", || {
                !line.contains(&held) || is_released.check().is_err()
            });
        }
        ProxyAction::Served
    });
    repo.wal("push").current_dir(source.data_dir()).arg(format!("pg_wal/{}", names[0])).succeeds();
    wait_until("all uploads have begun", || begun.lock().unwrap().len() == 5);
    let stored = || server.mc("find store/backups/main/wal").lines().count();
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(stored(), 1);
    released.raise();
    wait_until("all segments are stored", || stored() == 5);
}

#[test]
fn a_delta_restore_that_needs_much_merges_its_requests() {
    let (server, source) = (ObjectServer::minio(), small_cluster());
    let repo = Repo::in_bucket(&server, "main", server.port());
    add_table(&source, "large", 48);
    repo.backup(&source).option("--compress", "lz4").succeeds();
    let directory = repo.unused_path();
    let reads = |restore: crate::harness::Invocation| number(&restore.json()["requests"], "reads");
    reads(repo.restore(&directory));
    let mut server = recover(&directory);
    server.stop();
    let unchanged = reads(repo.restore(&directory).arg("--delta"));
    std::fs::write(crate::harness::relation_in(&directory, &source, "large"), "").unwrap();
    let more = reads(repo.restore(&directory).arg("--delta")).saturating_sub(unchanged);
    assert!(more < 24, "{more}");
    assert_matches(&directory, &source);
}

/// NFS is emulated here, by failing calls as its client does.
#[test]
fn a_stale_file_handle_fails_no_backup_and_no_restore() {
    let (repo, source) = (Repo::new(), small_cluster());
    let directory = repo.unused_path();
    let (mut calls, mut failed) = (0, 0);
    let run = || {
        repo.backup(&source).succeeds();
        repo.restore(&directory).option("--jobs", "1").succeeds()
    };
    let mut seen = std::collections::BTreeSet::new();
    intercept(run, |call| {
        use testkit::Operation::*;
        let is_object =
            call.path.starts_with(repo.path()) && !call.path.starts_with(repo.path().join("tmp"));
        calls += 1;
        if is_object
            && [Open, Read, Rename, Remove].contains(&call.operation)
            && seen.insert((call.operation, call.path.clone()))
        {
            failed += 1;
            return CallAction::Fail(Errno::STALE);
        }
        CallAction::Proceed
    });
    assert!(failed > 20 && calls > failed);
    assert_matches(&directory, &source);
}
