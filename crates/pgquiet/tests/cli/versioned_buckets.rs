//! Buckets with versions and Object Lock, on MinIO.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use testkit::ObjectServer;

use crate::harness::{
    Repo, add_table, archive_segment, change_items, mark, marks, number, start_with_marks,
};

#[test]
fn a_host_that_deletes_everything_destroys_nothing_and_expiry_alone_extends_the_locks() {
    let server = ObjectServer::minio();
    server.mc("rb --force store/backups");
    server.mc("mb --with-lock store/backups");
    server.mc("retention set --default compliance 4d store/backups");
    let reads = [
        "s3:GetObject",
        "s3:ListBucket",
        "s3:GetBucketLocation",
        "s3:GetBucketVersioning",
        "s3:GetBucketObjectLockConfiguration",
        "s3:GetObjectRetention",
    ];
    server.add_user("host", &[&reads[..], &["s3:PutObject", "s3:DeleteObject"]].concat());
    let in_bucket = || Repo::in_bucket(&server, "it's", server.port());
    let host = in_bucket().with_variable("AWS_ACCESS_KEY_ID", "host").encrypted();
    let admin = host.seen_from(in_bucket());
    let mut source = start_with_marks(host.archiving());
    add_table(&source, "items", 1);
    host.backup(&source).succeeds();
    change_items(&source, 1);
    host.backup(&source).succeeds();
    mark(&source, 1);
    archive_segment(&source);
    source.kill();

    let days_locked = |folder: &str| {
        let described =
            server.mc(&format!("retention info --json --recursive store/backups/it's/{folder}/"));
        let until = |line| {
            serde_json::from_str::<Value>(line).unwrap()["until"].as_str().unwrap().parse().unwrap()
        };
        let earliest: Timestamp = described.lines().map(until).min().unwrap();
        (Timestamp::now().duration_until(earliest) + SignedDuration::from_hours(1)).as_hours() / 24
    };
    assert_eq!(days_locked("packs"), 4);
    let expire = || admin.command("expire").option("--keep-last", "1").json();
    assert!(number(&expire()["locks"], "objects") > 10);
    assert_eq!(["packs", "parity", "wal", "backups", "keys"].map(days_locked), [5; 5]);
    assert_eq!(expire()["locks"], Value::Null);
    let doctor = host.command("doctor").arg("--no-server").succeeds();
    doctor.assert_stdout_has(&["can delete or overwrite", "nobody can destroy the backups until"]);
    server.mc("retention set --default compliance 30d store/backups");
    host.command("doctor")
        .arg("--no-server")
        .exits(1)
        .assert_stdout_has(&["are not being extended"]);

    let before = Timestamp::now().to_string();
    std::thread::sleep(std::time::Duration::from_millis(20));
    server.mc_as("host", "rm --recursive --force store/backups/it's");
    server.mc_as("host", "cp host store/backups/it's/repository");
    server.mc_as("host", "cp host store/backups/it's/keys/0001");
    assert!(!admin.command("list").spawn().ends().0.success());
    assert_eq!(
        admin.command("list").option("--as-of", &before).json()["backups"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    admin.with_identity(admin.command("verify")).option("--as-of", &before).succeeds();
    let restored = admin.recovered(&["--as-of", &before]);
    assert_eq!(marks(&restored), "1");
    restored.assert_amcheck_passes();
}
