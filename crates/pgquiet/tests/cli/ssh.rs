//! A repository on another host, through OpenSSH on loopback.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use testkit::{Scratch, as_server_user};

use crate::harness::{Repo, add_table, assert_matches, pgquiet, small_cluster, start_sshd};
use crate::object_storage::runs_every_command;

#[test]
fn every_command_works_over_ssh_with_one_login_and_the_path_stays_text() {
    let (sshd, scratch) = (start_sshd(), Scratch::new());
    let folder = scratch.join("it's $(touch x) 100%f; `a`");
    runs_every_command(&Repo::over_ssh(&sshd, sshd.add_key("all", ""), &folder).encrypted());
    assert!(folder.join("repository").exists());
    assert_eq!(sshd.logins(), 1);
}

#[test]
fn a_backup_and_a_restore_outlast_cut_links() {
    let (sshd, scratch, source) = (start_sshd(), Scratch::new(), small_cluster());
    let repo = Repo::over_ssh(&sshd, sshd.add_key("all", ""), &scratch.join("repo"));
    add_table(&source, "large", 8);
    let directory = repo.unused_path();
    let backup = repo.backup(&source).args(&["--pack-size=1MB", "--compress=none"]);
    for (command, phase) in [(backup, "copying"), (repo.restore(&directory), "restoring")] {
        let (mut running, before) = (command.option("--max-rate", "16MB").spawn(), sshd.logins());
        running.wait_for_message(phase);
        for _ in 0..3 {
            let logins = sshd.logins();
            sshd.cut_connections();
            testkit::wait_until("ssh logs in again", || {
                sshd.logins() > logins || running.has_ended()
            });
        }
        running.exits(0);
        assert!(sshd.logins() > before + usize::from(before == 0));
    }
    assert_matches(&directory, &source);
    Repo::at(scratch.join("repo")).command("verify").succeeds();
}

#[test]
fn a_forced_command_confines_its_key_and_a_wrong_far_end_is_named() {
    let (sshd, scratch) = (start_sshd(), Scratch::new());
    let [own, other] = ["own", "own-other"].map(|name| scratch.join(name));
    let confined =
        sshd.add_key("confined", &format!("pgquiet serve {} --append-only", own.display()));
    let init =
        |ssh: &std::path::Path, folder| Repo::over_ssh(&sshd, ssh.into(), folder).command("init");
    init(&confined, &own).succeeds();
    std::os::unix::fs::symlink(&*scratch, own.join("link")).unwrap();
    let through_link = own.join("link/own-other");
    for folder in [&other, &through_link] {
        init(&confined, folder).fails_with(&["confined to the folder"]);
    }
    assert!(!other.exists());
    for (name, command, words) in [
        ("newer", "echo pgquiet serve protocol 2; cat >/dev/null", "install the same release"),
        ("chatty", "echo Welcome; pgquiet serve /", "startup file must print nothing"),
        ("older", "pgquiet no-such-command", "missing or too old"),
    ] {
        init(&sshd.add_key(name, command), &other).fails_with(&[words]);
    }
    let stranger = start_sshd();
    init(&stranger.add_key("unknown", ""), &other).fails_with(&["Permission denied"]);
    pgquiet("list").option("--repo", "ssh://-oProxyCommand=x/a").fails_with(&["not valid"]);
}

/// The client is the attacker here, so the test speaks the protocol itself.
#[test]
fn no_request_reaches_outside_the_folder_or_changes_an_object() {
    let scratch = Scratch::new();
    let (folder, secret) = (scratch.join("served"), scratch.join("secret"));
    Repo::at(folder.clone()).command("init").succeeds();
    fs::write(&secret, "the secret").unwrap();
    let before = crate::harness::fingerprint(&scratch);
    let message = |kind: u8, name: &str, rest: &[u8]| {
        let head = [&[1, kind][..], &postcard_text(name), rest].concat();
        [&(head.len() as u32).to_le_bytes(), &head[..]].concat()
    };
    let mut input =
        [b"pgquiet serve protocol 1\n".into(), message(0, &folder.to_str().unwrap()[1..], &[0])]
            .concat();
    for name in ["../secret", secret.to_str().unwrap(), "ids/../../secret", "repository", ".ssh/rc"]
    {
        let (read, upload, delete) =
            (message(2, name, &[0, 99, 0]), message(4, name, &[1]), message(7, name, &[0]));
        input.extend([read, upload, b"x".into(), vec![5, 0, 0, 0, 2, 5, 1, 1, 0], delete].concat());
    }
    let mut serve = std::process::Command::new(crate::harness::binary());
    as_server_user(&mut serve).arg("serve").arg(&folder).arg("--append-only");
    let mut child = serve.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&input).unwrap();
    let output = child.wait_with_output().unwrap();
    let replies = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success()
            && replies.contains("\"format\"")
            && !replies.contains("the secret")
    );
    assert_eq!(replies.matches("may only add").count(), 2);
    assert_eq!(crate::harness::fingerprint(&scratch), before);
}

fn postcard_text(text: &str) -> Vec<u8> {
    assert!(text.len() < 128);
    [&[text.len() as u8], text.as_bytes()].concat()
}
