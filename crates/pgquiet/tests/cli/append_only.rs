//! A database host that can only add to its repository, while another host expires.

use testkit::{ObjectServer, Scratch, files_under, wait_until};

use crate::harness::{
    Repo, add_table, archive_segment, change_items, id_of, mark, marks, pgquiet, start_sshd,
    start_with_marks, switch_segment,
};

/// Runs everything that a database host does as `host`, calls `before_expiry`, and expires as `admin`.
fn works_without_deleting(host: &Repo, admin: &Repo, before_expiry: impl FnOnce()) {
    let source = start_with_marks(host.archiving());
    add_table(&source, "items", 1);
    let first = id_of(&host.backup(&source).json());
    host.slow_backup(&source).kill();
    change_items(&source, 1);
    host.backup(&source).succeeds();
    // A receiver that has stopped must leave no doubt about its ring, twice over.
    source.sql("SELECT pg_create_physical_replication_slot('pgquiet', true)");
    for id in [1, 2] {
        let receiver = host.synchronous_receiver(&source, &["--store-interval=10ms"]);
        mark(&source, id);
        source.sql("ALTER SYSTEM RESET synchronous_standby_names");
        source.sql("SELECT pg_reload_conf()");
        receiver.signal(rustix::process::Signal::TERM);
        receiver.exits(0);
        assert_eq!(admin.command("list").json()["wal"]["rings"], serde_json::json!([]));
    }
    archive_segment(&source);
    switch_segment(&source);
    for _ in 0..2 {
        host.with_identity(host.command("verify")).succeeds();
    }
    assert_eq!(marks(&host.recovered(&[])), "1 2");
    let doctor = host.command("doctor").arg("--no-server").succeeds();
    doctor.assert_stdout_has(&["Protection against this host"]);
    host.command("expire").option("--keep-last", "1").fails_with(&["may only add"]);
    before_expiry();

    let expire = || admin.with_identity(admin.command("expire"));
    expire()
        .option("--keep-daily", "1")
        .succeeds()
        .assert_stdout_has(&["cannot displace", "Expired 0"]);
    expire().option("--keep-last", "1").succeeds();
    assert!(!admin.backup_ids().contains(&first));
    admin.with_identity(admin.command("verify")).succeeds();
    mark(&source, 3);
    archive_segment(&source);
    assert_eq!(marks(&host.recovered(&[])), "1 2 3");
}

#[test]
fn a_key_that_can_only_add_is_enough_and_expiry_tidies_up() {
    let (sshd, scratch) = (start_sshd(), Scratch::new());
    let folder = scratch.join("repo");
    let ssh = sshd.add_key("host", &format!("pgquiet serve {} --append-only", folder.display()));
    let host = Repo::over_ssh(&sshd, ssh, &folder).encrypted();
    let admin = host.seen_from(Repo::at(folder.clone()));
    let count = |name| files_under(&folder.join(name)).len();
    let pieces = || {
        admin.archived_files().iter().filter(|it| it.to_str().unwrap().contains(".rest-")).count()
    };
    works_without_deleting(&host, &admin, || {
        assert!(
            count("leases") > 10
                && count("receivers") >= 4
                && count("outcomes") == 2
                && pieces() > 0
        );
        host.command("doctor").arg("--no-server").succeeds().assert_stdout_has(&["can only add"]);
        let keys = |action| host.with_identity(host.with_repo(pgquiet("keys").arg(action)));
        let recipient = keys("list").succeeds().stdout;
        keys("set").option("--recipient", recipient).fails_with(&["may only add"]);
    });
    wait_until("the restored server has ended its lease", || {
        admin.with_identity(admin.command("expire")).option("--keep-last", "1").succeeds();
        count("leases") == 0
    });
    assert_eq!(["receivers", "unfinished", "outcomes", "cache"].map(count), [0, 0, 1, 1]);
    // The pieces go only once no time within the rules needs them.
    for (window, has_pieces) in [("1d", true), ("1ms", false)] {
        admin
            .with_identity(admin.command("expire"))
            .args(&["--keep-last=9", "--keep-wal", window])
            .succeeds();
        assert_eq!(pieces() > 0, has_pieces);
    }
}

#[test]
fn credentials_that_cannot_delete_are_enough() {
    let server = ObjectServer::minio();
    server.add_user("host", &["s3:GetObject", "s3:PutObject", "s3:ListBucket"]);
    let [host, admin] = [(); 2].map(|()| Repo::in_bucket(&server, "main", server.port()));
    let host = host.with_variable("AWS_ACCESS_KEY_ID", "host");
    works_without_deleting(&host, &admin, || {
        // MinIO cannot forbid overwriting, and doctor must not overlook that.
        host.command("doctor")
            .arg("--no-server")
            .succeeds()
            .assert_stdout_has(&["can delete or overwrite"]);
    });
}
