//! Repositories in real object stores, and copies between repositories.

use std::collections::HashSet;
use std::sync::Mutex;

use quietio::Interrupt;
use testkit::{HttpProxy, ObjectServer, ProxyAction, files_under, wait_until};

use crate::harness::{
    Committers, Repo, add_table, archive_segment, assert_has_commits, assert_matches, change_items,
    id_of, mark, marks, number, pgquiet, small_cluster, start_with_marks, with_small_segments,
};

fn serves_every_command(server: &ObjectServer, is_encrypted: bool) {
    let proxy = HttpProxy::to(server.port());
    proxy.fail_every(20);
    let repo = Repo::in_bucket(server, "it's 100%f", proxy.port());
    runs_every_command(&if is_encrypted { repo.encrypted() } else { repo });
}

pub fn runs_every_command(repo: &Repo) {
    let source = start_with_marks(repo.archiving());
    add_table(&source, "items", 2);
    let first = id_of(&repo.backup(&source).option("--pack-size", "1MB").json());
    change_items(&source, 1);
    repo.backup(&source).succeeds();
    let time = mark(&source, 1);
    source.sql("DROP TABLE items");
    mark(&source, 2);
    archive_segment(&source);

    repo.command("pin").arg(&first).succeeds();
    repo.command("unpin").arg(&first).succeeds();
    repo.command("expire").option("--keep-last", "1").succeeds();
    assert!(!repo.backup_ids().contains(&first));
    repo.command("verify").succeeds().assert_stdout_has(&["no damage and no gap"]);
    repo.command("check").connected_to(&source).succeeds();
    repo.with_identity(repo.wal("events")).succeeds().assert_stdout_has(&["items"]);
    let restored = repo.recovered(&["--target-time", &time]);
    assert_eq!(marks(&restored), "1");
    restored.assert_amcheck_passes();
}

#[test]
fn every_command_works_on_minio_encrypted_though_one_request_in_twenty_fails() {
    serves_every_command(&ObjectServer::minio(), true);
}

#[test]
fn every_command_works_on_azurite_though_one_request_in_twenty_fails() {
    serves_every_command(&ObjectServer::azurite(), false);
}

#[test]
fn requests_are_counted_and_follow_bytes_and_no_secret_is_written_down() {
    let server = ObjectServer::minio();
    let proxy = HttpProxy::to(server.port());
    let repo = Repo::in_bucket(&server, "main", proxy.port());
    let source = start_with_marks(repo.archiving().setting("archive_command", ""));
    let of_init = number(&repo.command("init").json()["requests"], "total");
    let backup = repo.backup(&source).option("--compress", "none").json();
    let of_backup = number(&backup["requests"], "total");
    assert_eq!(of_init + of_backup, proxy.requests());
    assert!(number(&backup, "files") > 900 && of_backup < 145, "{backup}");
    let name = crate::harness::switch_segment(&source);
    let stop_lsn = backup["stop_lsn"].as_str().unwrap();
    for name in [&source.sql(&format!("SELECT pg_walfile_name('{stop_lsn}')")), &name] {
        repo.wal("push").current_dir(source.data_dir()).arg(format!("pg_wal/{name}")).succeeds();
    }

    let directory = repo.unused_path();
    let restore = repo.restore(&directory).arg("--json").succeeds();
    assert!(number(&restore.json()["requests"], "total") < 100, "{restore}");
    let [_, (variable, secret)] = server.credentials();
    let settings = std::fs::read_to_string(directory.join("postgresql.auto.conf")).unwrap();
    assert!(
        settings.contains("s3://backups/main") && !format!("{settings}{restore}").contains(secret)
    );

    repo.command("list")
        .env(variable, "wrong")
        .fails_with(&["SignatureDoesNotMatch", "credentials"]);
    let refusal =
        pgquiet("list").option("--repo", "s3://name:hush@backups/main").fails_with(&["not valid"]);
    assert!(!refusal.stderr.contains("hush"));
    let lost = server.url("main", server.port()).replace("backups", "absent");
    let fetch =
        pgquiet("wal").arg("fetch").option("--repo", lost).arg(&name).arg(repo.unused_path());
    server
        .credentials()
        .into_iter()
        .fold(fetch, |it, (name, value)| it.env(name, value))
        .exits(126);
}

#[test]
fn a_backup_whose_pack_never_arrives_is_not_listed() {
    let (server, source) = (ObjectServer::minio(), small_cluster());
    let proxy = HttpProxy::to(server.port());
    let repo = Repo::in_bucket(&server, "main", proxy.port());
    let in_disguise = ProxyAction::Answered("200 OK", "<Error><Code>InternalError</Code></Error>");
    proxy.decide(move |_, line| {
        if line.starts_with("PUT") && line.contains("/000002") {
            in_disguise
        } else {
            ProxyAction::Served
        }
    });
    repo.backup(&source).option("--pack-size", "1MB").fails_with(&["cannot write", "000002"]);
    assert!(repo.backup_ids().is_empty());
    proxy.decide(|_, _| ProxyAction::Served);
    repo.backup(&source).succeeds();
    repo.assert_restores(&source);
}

#[test]
fn a_restore_goes_on_when_an_expiry_rewrites_the_packs_that_it_has_opened() {
    let (server, source) = (ObjectServer::minio(), start_with_marks(with_small_segments()));
    let proxy = HttpProxy::to(server.port());
    let [slow, repo] =
        [proxy.port(), server.port()].map(|port| Repo::in_bucket(&server, "main", port));
    source.sql("CREATE TABLE gone AS SELECT md5(id::text) FROM generate_series(1, 300000) id");
    let first = id_of(&repo.backup(&source).json());
    source.sql("DROP TABLE gone");
    let second = id_of(&repo.backup(&source).json());

    // The first request for a pack opens it. The proxy holds back later requests until the expiry is done.
    let (waiting, expired) = (Interrupt::default(), Interrupt::default());
    let (opened, signals) = (Mutex::new(HashSet::new()), (waiting.clone(), expired.clone()));
    proxy.decide(move |_, line| {
        if line.contains(&format!("packs/{first}/"))
            && !opened.lock().unwrap().insert(line.to_owned())
        {
            signals.0.raise();
            wait_until("the expiry is done", || signals.1.check().is_err());
        }
        ProxyAction::Served
    });
    let directory = repo.unused_path();
    let mut restore = slow.restore(&directory).option("--backup", second).spawn();
    restore.wait_until("the restore reads a pack", || waiting.check().is_err());
    assert!(
        number(&repo.command("expire").option("--keep-last", "1").json(), "rewritten_packs") > 0
    );
    expired.raise();
    restore.exits(0);
    assert_matches(&directory, &source);
}

#[test]
fn commits_are_acknowledged_from_the_ring_while_the_store_is_down() {
    let (server, source) = (ObjectServer::minio(), start_with_marks(with_small_segments()));
    let proxy = HttpProxy::to(server.port());
    let repo = Repo::in_bucket(&server, "main", proxy.port()).encrypted();
    let receiver = repo.synchronous_receiver(&source, &["--store-interval=100ms"]);
    repo.backup(&source).succeeds();
    proxy.decide(|_, _| ProxyAction::TRANSIENT_FAILURES[0]);
    let committers = Committers::start(&source, 1);
    committers.wait_for(100);
    receiver.kill();
    let mut acknowledged = committers.stop();
    proxy.decide(|_, _| ProxyAction::Served);
    assert_has_commits(&repo.recovered(&[]), &acknowledged);

    // Once the store interval has passed, the commit must survive the loss of the receiver's machine and its
    // ring.
    let receiver = repo.synchronous_receiver(&source, &["--store-interval=100ms"]);
    mark(&source, 7);
    acknowledged.push(7);
    let end = source.sql("SELECT pg_current_wal_flush_lsn()");
    files_under(&repo.home().join("pgquiet/rings"))
        .iter()
        .for_each(|ring| std::fs::remove_file(ring).unwrap());
    wait_until("the commit is uploaded", || {
        let stored = &repo.command("list").json()["wal"]["ranges"][0]["end_lsn"];
        source.sql(&format!("SELECT '{}' >= '{end}'::pg_lsn", stored.as_str().unwrap())) == "t"
    });
    receiver.kill();
    repo.refuses(&[], &["--accept-loss"]);
    assert_has_commits(&repo.recovered(&["--accept-loss"]), &acknowledged);
}

#[test]
fn a_copy_to_an_encrypted_bucket_recovers_to_any_point_and_sends_only_what_is_new() {
    let (server, near) = (ObjectServer::minio(), Repo::new());
    let far = Repo::in_bucket(&server, "far", server.port()).encrypted();
    let source = near.archived_cluster();
    let copy = || far.with_host_environment(near.command("copy")).option("--to", far.path()).json();
    mark(&source, 1);
    archive_segment(&source);
    let whole = copy();
    assert_eq!(number(&copy(), "sent_bytes"), 0);

    near.backup(&source).succeeds();
    let time = mark(&source, 2);
    mark(&source, 3);
    archive_segment(&source);
    let rest = copy();
    assert!(number(&rest, "sent_bytes") < number(&whole, "sent_bytes") / 4, "{rest}");
    assert_eq!(far.backup_ids(), near.backup_ids());
    far.with_identity(far.command("verify"))
        .succeeds()
        .assert_stdout_has(&["no damage and no gap"]);
    assert_eq!(marks(&far.recovered(&["--target-time", &time])), "1 2");

    let other = Repo::of(&small_cluster());
    near.command("copy").option("--to", other.path()).fails_with(&["repository of its own"]);
}
