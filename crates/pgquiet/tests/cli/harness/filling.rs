//! A data directory that `restore --instant` has made, and its filler.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use testkit::{Cluster, Run, privileged, wait_until};

use super::{Invocation, Repo, pgquiet};

/// A rate at which the background fill never finishes.
pub const STANDSTILL: [&str; 2] = ["--max-rate", "1kB"];

pub struct Filling<'a> {
    repo: &'a Repo,
    pub directory: PathBuf,
    arguments: Vec<String>,
}

impl Repo {
    /// Runs `restore --instant` with these further arguments.
    #[track_caller]
    pub fn filling(&self, directory: &Path, arguments: &[&str]) -> Filling<'_> {
        let filling = Filling::new(self, directory, arguments);
        filling.restore().succeeds();
        filling
    }
}

/// Returns the FUSE mounts at or below `root`.
pub fn mounts_under(root: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let ours = table.lines().filter(|line| line.contains(" fuse.pgquiet "));
    let paths =
        ours.map(|line| PathBuf::from(line.split(' ').nth(1).unwrap().replace(r"\040", " ")));
    paths.filter(|path| path.starts_with(root)).collect()
}

impl<'a> Filling<'a> {
    pub fn new(repo: &'a Repo, directory: &Path, arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|it| it.to_string()).collect();
        Filling { repo, directory: directory.into(), arguments }
    }

    /// Returns the command that made the directory.
    pub fn restore(&self) -> Invocation {
        let restore = self.repo.restore(&self.directory).arg("--instant");
        self.arguments.iter().fold(restore, Invocation::arg)
    }

    pub fn fill(&self) -> Invocation {
        self.repo.with_identity(self.repo.command("fill")).option("-D", &self.directory)
    }

    /// Starts the directory's server, with the variables that its `restore_command` needs.
    #[track_caller]
    pub fn start(&self) -> Cluster {
        let mut server = Cluster::adopt(&self.directory);
        let variables = self.repo.environment.iter().map(|(name, value)| (*name, &**value));
        server.start_with_environment(&Vec::from_iter(variables));
        server
    }

    pub fn filler(&self) -> Option<Pid> {
        let is_filler = |words: Vec<u8>| {
            let has = |word: &[u8]| words.split(|&byte| byte == 0).any(|it| it == word);
            has(b"--serve") && has(self.directory.as_os_str().as_encoded_bytes())
        };
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        let found =
            processes.find(|it| fs::read(it.path().join("cmdline")).is_ok_and(is_filler))?;
        Pid::from_raw(found.file_name().to_str()?.parse().ok()?)
    }

    pub fn kill_filler(&self) {
        let Some(filler) = self.filler() else { return };
        if kill_process(filler, Signal::KILL).is_err() {
            let _ = privileged("kill").args(["-KILL", &filler.to_string()]).try_run();
        }
        // The command line goes before the descriptors do, and with them the journal's lock.
        let threads = || fs::read_dir(format!("/proc/{filler}/task")).map_or(0, Iterator::count);
        wait_until("the filler is dead", || self.filler().is_none() && threads() <= 1);
    }

    /// The mounts on this directory, and on the tablespaces beside it.
    pub fn mounts(&self) -> Vec<PathBuf> {
        mounts_under(self.directory.parent().unwrap())
    }

    /// Removes the mounts, as a reboot does.
    pub fn unmount(&self) {
        for mount in self.mounts() {
            let _ = privileged("umount").args(["--lazy", "--no-canonicalize"]).arg(mount).try_run();
        }
    }

    pub fn unthrottle(&self) {
        if let Some(filler) = self.filler() {
            let pace = pgquiet("pace").option("--pid", filler.to_string());
            pace.option("--max-rate", "none").spawn().ends();
        }
    }

    /// Lets the fill run at full speed, and asserts that it leaves a plain directory.
    #[track_caller]
    pub fn finish(&self) {
        self.unthrottle();
        self.fill().arg("--wait").succeeds().assert_stdout_has(&["nothing left to fill"]);
        assert_eq!(self.mounts(), [] as [PathBuf; 0]);
        for name in ["recovery.conf", "base/pgquiet_fill"] {
            assert!(self.directory.join(name).symlink_metadata().is_err(), "{name} is left");
        }
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.join("pgsql_tmp_pgquiet_fill/log"));
            eprintln!("--- the filler's log\n{}", log.unwrap_or_default());
        }
        self.kill_filler();
        self.unmount();
    }
}
