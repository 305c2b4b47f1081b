//! A second repository that follows the first, and restores from both.

use std::fs;

use rustix::process::Signal;
use testkit::{ObjectServer, wait_until};

use crate::harness::{
    Repo, add_searchable_table, archive_segment, find_stored, flip_bit_for_good, id_of, mark,
    marks, start_with_marks, with_small_segments,
};

#[test]
fn a_follower_has_the_last_commit_of_the_ring_and_status_shows_when_it_stops() {
    let (server, first) = (ObjectServer::minio(), Repo::new());
    let second = Repo::in_bucket(&server, "main", server.port());
    let source = start_with_marks(with_small_segments());
    let _receiver = first.synchronous_receiver(&source, &["--store-interval=1h"]);
    let oldest = id_of(&first.backup(&source).json());
    let follow = || {
        let copy =
            second.with_host_environment(first.command("copy")).option("--to", second.path());
        copy.args(&["--follow", "--follow-interval=200ms"]).spawn()
    };
    let mut follower = follow();
    let has_commit = |time: &str| {
        second
            .restore(&second.unused_path())
            .args(&["--dry-run", "--target-time", time])
            .spawn()
            .ends()
            .0
            .success()
    };
    let time = mark(&source, 1);
    mark(&source, 2);
    follower.wait_until("the second repository has the commit", || has_commit(&time));

    // The first repository is away for a while.
    let away = first.unused_path();
    fs::rename(first.path().join("ids"), &away).unwrap();
    follower.wait_for_message("will be tried again");
    fs::rename(&away, first.path().join("ids")).unwrap();
    let newest = id_of(&first.backup(&source).json());
    follower.wait_until("the backup has been copied", || second.backup_ids().contains(&newest));
    follower.signal(Signal::TERM);
    follower.exits(0);
    for repo in [&first, &second] {
        assert!(
            repo.status_without_server().arg("--json").spawn().ends().1.json()["copy_lag_seconds"]
                .is_u64()
        );
        let late = repo.status_without_server().option("--max-copy-lag", "1ms").spawn().ends().1;
        late.assert_stdout_has(&["lacks all that was stored after", "copy --follow"]);
    }

    // What has expired in the second repository is not sent again.
    second.command("expire").option("--remove", &oldest).succeeds();
    let mut follower = follow();
    let time = mark(&source, 3);
    mark(&source, 4);
    follower.wait_until("the second repository has the commit", || has_commit(&time));
    wait_until("the last commit is there", || marks(&second.recovered(&[])) == "1 2 3 4");
    assert_eq!(second.backup_ids(), [newest]);
}

#[test]
fn a_restore_takes_from_the_second_repository_what_the_first_lacks_or_has_damaged() {
    let (first, second) = (Repo::new(), Repo::new());
    let mut source = start_with_marks(first.archiving());
    add_searchable_table(&source);
    first.backup(&source).args(&["--compress=none", "--pack-size=1MB"]).succeeds();
    let segments = [1, 2, 3].map(|id| (mark(&source, id), archive_segment(&source)).1);
    source.kill();
    let other = Repo::new();
    other.command("init").succeeds();
    first.refuses(&["--second-repo", other.path().to_str().unwrap()], &["has filled neither"]);
    first.command("copy").option("--to", second.path()).succeeds();
    let both = ["--second-repo", second.path().to_str().unwrap()];
    let intact = first.unused_path();
    first.restore(&intact).args(&both).succeeds();
    assert!(
        !fs::read_to_string(intact.join("postgresql.auto.conf")).unwrap().contains("second-repo")
    );

    // Each has damage of its own, and neither has its parity.
    let packs = first.packs();
    [&first, &second].iter().for_each(|it| fs::remove_dir_all(it.path().join("parity")).unwrap());
    let (pack, offset) = find_stored(&packs, crate::harness::SEARCHABLE_TEXT);
    crate::harness::flip_bit(&pack, offset);
    packs.iter().filter(|it| **it != pack).step_by(2).for_each(|it| fs::remove_file(it).unwrap());
    flip_bit_for_good(&first.archived(&segments[0]), 100);
    fs::remove_file(second.archived(&segments[1])).unwrap();
    fs::remove_file(first.archived(&segments[2])).unwrap();
    ["backups", "spares"].iter().for_each(|it| fs::remove_dir_all(first.path().join(it)).unwrap());
    assert!(!second.restore(&second.unused_path()).spawn().ends().0.success());
    let restored = first.recovered(&both);
    assert_eq!(marks(&restored), "1 2 3");
    crate::harness::assert_no_corruption(restored);
}

#[test]
fn a_restore_refuses_a_second_repository_whose_wal_is_damaged_or_another_servers() {
    let (first, second) = (Repo::new(), Repo::new());
    let mut source = first.archived_cluster();
    mark(&source, 1);
    let last = archive_segment(&source);
    source.kill();
    // A repository of the first release has no id.
    fs::remove_dir_all(first.path().join("ids")).unwrap();
    let first = Repo::at(first.path().into());
    first.command("copy").option("--to", second.path()).succeeds();
    let both = ["--second-repo", second.path().to_str().unwrap()];
    first.restore(&first.unused_path()).args(&both).succeeds();
    first.refuses(&["--second-repo", first.unused_path().to_str().unwrap()], &["no repository"]);

    let intact = fs::read(second.archived(&last)).unwrap();
    fs::remove_file(first.archived(&last)).unwrap();
    fs::write(second.archived(&last), "junk").unwrap();
    let (status, outcome) = first.restore(&first.unused_path()).args(&both).spawn().ends();
    assert!(!status.success(), "{outcome}");

    fs::write(second.archived(&last), intact).unwrap();
    for (repo, lsn) in [(&first, "0/F00000"), (&second, "0/F10000")] {
        let history = repo.unused_path().join("00000002.history");
        fs::create_dir(history.parent().unwrap()).unwrap();
        fs::write(&history, format!("1\t{lsn}\tno recovery target specified\n")).unwrap();
        repo.with_repo(crate::harness::pgquiet("wal").arg("push")).arg(&history).succeeds();
    }
    first.refuses(&both, &["different contents in the two repositories"]);
}
