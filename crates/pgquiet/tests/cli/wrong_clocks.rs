//! A wrong clock changes neither which backup is the newest, nor what is kept.

use crate::harness::{
    Repo, assert_has_finding, id_of, mark, marks, restart_with_clock, start_with_marks,
    with_small_segments,
};

#[test]
fn the_newest_backup_is_restored_and_kept_whatever_the_clocks_said() {
    let (repo, mut source) = (Repo::new(), start_with_marks(with_small_segments()));
    let mut taken = Vec::new();
    for (row, offset) in (1..).zip(["+400d", "+3m", "+0", "-400d"]) {
        restart_with_clock(&mut source, offset);
        mark(&source, row);
        taken.push(id_of(&repo.backup(&source).with_clock(offset).json()));
        assert_eq!(repo.backup_ids(), taken);
        let status = repo.status_without_server();
        match offset {
            "+400d" => drop(assert_has_finding(status, 1, &["dated", "in the future"])),
            "-400d" => drop(assert_has_finding(status, 2, &["the last backup is"])),
            _ => assert_eq!(status.json()["recovery_backup"], taken[taken.len() - 1]),
        }
    }
    // The first backup's date has not come yet, so a rule that counts days cannot place it. The last one's date is
    // far from the time at which the store took it, as a forged one is, so it does not displace today's.
    repo.command("expire").option("--keep-daily", "1").succeeds();
    assert_eq!(repo.backup_ids(), [&*taken[0], &*taken[2], &*taken[3]]);
    repo.command("expire").option("--keep-last", "1").succeeds();
    assert_eq!(repo.backup_ids(), [&*taken[3]]);
    assert_eq!(marks(&repo.recovered(&[])), "1 2 3 4");
}

#[test]
fn backups_that_nothing_reads_back_are_reported_after_two_weeks() {
    let source = start_with_marks(with_small_segments());
    let repo = Repo::of(&source);
    let status =
        |offset| repo.status_without_server().option("--max-age", "99d").with_clock(offset);
    status("+13d").succeeds();
    assert_has_finding(status("+15d"), 1, &["no verify or drill has passed"]);

    // Neither expiry nor a verification that is dated in the future makes the repository seem tested.
    repo.backup(&source).with_clock("+15d").succeeds();
    repo.command("expire").option("--keep-last", "1").succeeds();
    repo.command("verify").with_clock("+400d").succeeds();
    assert_has_finding(status("+15d"), 1, &["no verify or drill has passed"]);

    let second = Repo::new();
    repo.command("copy").option("--to", second.path()).with_clock("+15d").succeeds();
    second.status_without_server().option("--max-age", "99d").with_clock("+16d").succeeds();

    repo.command("verify").with_clock("+15d").succeeds();
    status("+28d").succeeds();
    status("+30d").exits(1);
    status("+30d").option("--max-verify-age", "60d").succeeds();
}
