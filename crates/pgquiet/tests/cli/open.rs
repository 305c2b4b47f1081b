//! `open`: a command against the databases as they were.

use std::fs;

use rustix::process::Signal;

use crate::harness::{
    Repo, add_table, add_tablespace, archive_segment, mark, mounts_under, start_with_marks,
};

#[test]
#[ignore = "needs FUSE"]
fn a_command_sees_the_past_in_little_space_and_nothing_is_left_even_after_a_kill() {
    let repo = Repo::new();
    let source = start_with_marks(repo.archiving());
    add_table(&source, "items", 30);
    add_tablespace(&source, "space");
    repo.backup(&source).succeeds();
    let target = mark(&source, 1);
    source.sql("DROP TABLE in_space; INSERT INTO marks VALUES (2)");
    archive_segment(&source);
    let open = |script: &str| {
        let open = repo.with_private_server("open", &source).option("--target-time", &target);
        open.env("SCRATCH", repo.scratch_folder()).args(&["--", "sh", "-c", script])
    };

    let mut killed = open("echo begun >&2; exec sleep 600").spawn();
    killed.wait_for_message("begun");
    killed.signal(Signal::INT);
    let used = |folder: &std::path::Path| fs::read_dir(folder).unwrap().count();
    assert_eq!((used(&repo.scratch_folder()), mounts_under(&repo.scratch_folder()).len()), (1, 2));
    killed.kill();

    // The filler's descriptors lead beneath the mounts, where the space is really taken.
    let script = r#"psql -XAt -c 'TABLE marks' -c 'SELECT count(*) FROM in_space' -c 'DROP TABLE marks'
        find /proc/$PPID/fd -lname '*/data/base' | head -1 | xargs -I{} du -sm {}/pgquiet_fill; exit 7"#;
    let printed = open(script).exits(7).stdout;
    let words = Vec::from_iter(printed.split_whitespace());
    assert_eq!(words[..4], ["1", "5000", "DROP", "TABLE"]);
    assert!(words[4].parse::<u32>().unwrap() < 20, "{printed}");
    repo.assert_scratch_is_empty();
    assert_eq!(source.sql("SELECT count(*) FROM marks"), "2");

    let in_full = open("pg_dump -t marks").env("FUSERMOUNT_PATH", "/nonexistent").succeeds();
    in_full.assert_stderr_has(&["restoring in full", "FUSE"]);
    in_full.assert_stdout_has(&["COPY public.marks (id) FROM stdin;\n1\n\\."]);
    repo.assert_scratch_is_empty();
}
