//! A repository, and the commands that work on it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use testkit::{Cluster, ObjectServer, Scratch, Sshd, files_under};

use super::{Invocation, Running, assert_matches, pgquiet};

/// A rate at which the backup or restore of even an empty cluster takes seconds.
const SLOW_RATE: &str = "6MB";

pub struct Repo {
    path: PathBuf,
    scratch: Scratch,
    paths_given: AtomicU32,
    /// The variables of the host that writes the repository: credentials, and the home folder for the host
    /// key and the ring.
    pub(super) environment: Vec<(&'static str, PathBuf)>,
    identity: Option<PathBuf>,
}

impl Repo {
    /// Returns a repository in a temporary folder. The repository does not exist until a command creates it.
    pub fn new() -> Self {
        let scratch = Scratch::new();
        let environment =
            ["XDG_CONFIG_HOME", "XDG_STATE_HOME"].map(|name| (name, scratch.join("home"))).into();
        Repo {
            path: scratch.join("repo"),
            scratch,
            paths_given: AtomicU32::new(0),
            environment,
            identity: None,
        }
    }

    pub fn at(path: PathBuf) -> Self {
        Repo { path, ..Repo::new() }
    }

    /// Returns a repository in an object store, whose path is a URL.
    pub fn in_bucket(server: &ObjectServer, folder: &str, port: u16) -> Self {
        let mut repo = Repo::at(server.url(folder, port).into());
        repo.environment.extend(server.credentials().map(|(name, value)| (name, value.into())));
        repo
    }

    /// Returns the repository in `folder` as a host sees it that logs in with the program `ssh`.
    pub fn over_ssh(sshd: &Sshd, ssh: PathBuf, folder: &Path) -> Self {
        let repo = Repo::at(format!("ssh://127.0.0.1:{}{}", sshd.port(), folder.display()).into());
        repo.with_variable("PGQUIET_SSH", ssh)
    }

    /// Sets a variable for every command of this host.
    pub fn with_variable(mut self, name: &'static str, value: impl Into<PathBuf>) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    /// Returns the same repository as another host with the same keys reaches it.
    pub fn seen_from(&self, other: Repo) -> Self {
        Repo { identity: self.identity.clone(), ..other }
            .with_variable("XDG_CONFIG_HOME", self.home())
    }

    /// Initializes the repository as an encrypted one. [`Repo::restore`] passes the identity file by itself,
    /// and other commands need [`Repo::with_identity`].
    pub fn encrypted(self) -> Self {
        let identity = self.scratch.join("identity");
        let recipient = pgquiet("keys").arg("generate").arg(&identity).succeeds().stdout;
        self.command("init").option("--recipient", recipient).succeeds();
        Repo { identity: Some(identity), ..self }
    }

    pub fn home(&self) -> PathBuf {
        self.scratch.join("home")
    }

    pub fn with_identity(&self, command: Invocation) -> Invocation {
        self.identity.iter().fold(command, |command, path| command.option("--identity", path))
    }

    pub fn with_host_environment(&self, command: Invocation) -> Invocation {
        self.environment.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    pub fn with_repo(&self, command: Invocation) -> Invocation {
        self.with_host_environment(command).option("--repo", &self.path)
    }

    /// Creates a repository with one backup of `source`.
    #[track_caller]
    pub fn of(source: &Cluster) -> Self {
        let repo = Repo::new();
        repo.backup(source).succeeds();
        repo
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns a new path outside the repository. Whatever is put there is removed when this value is
    /// dropped.
    pub fn unused_path(&self) -> PathBuf {
        self.scratch.join(format!("restored{}", self.paths_given.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn command(&self, subcommand: &str) -> Invocation {
        self.with_repo(pgquiet(subcommand))
    }

    pub fn backup(&self, source: &Cluster) -> Invocation {
        self.command("backup").connected_to(source)
    }

    pub fn restore(&self, directory: &Path) -> Invocation {
        self.with_identity(self.command("restore")).option("-D", directory)
    }

    /// Starts a throttled backup with `--json`, and returns once it has listed the files and begun to copy
    /// them.
    #[track_caller]
    pub fn slow_backup(&self, source: &Cluster) -> Running {
        let mut backup = self.backup(source).option("--max-rate", SLOW_RATE).arg("--json").spawn();
        backup.wait_for_message("copying");
        backup
    }

    /// Starts a throttled restore, and returns once it has written some of the cluster's files.
    #[track_caller]
    pub fn slow_restore(&self, directory: &Path) -> Running {
        let mut restore = self.restore(directory).option("--max-rate", SLOW_RATE).spawn();
        let base = directory.join("base");
        restore.wait_until("the command has written files", || {
            base.exists() && !files_under(&base).is_empty()
        });
        restore
    }

    /// Restores the newest backup into a new directory.
    #[track_caller]
    pub fn restored(&self) -> PathBuf {
        let directory = self.unused_path();
        self.restore(&directory).succeeds();
        directory
    }

    /// Asserts that the newest backup restores to the tables and rows that `source` has now.
    #[track_caller]
    pub fn assert_restores(&self, source: &Cluster) {
        assert_matches(&self.restored(), source);
    }

    /// Returns the ids of the backups, oldest first.
    #[track_caller]
    pub fn backup_ids(&self) -> Vec<String> {
        self.command("list").json()["backups"].as_array().unwrap().iter().map(id_of).collect()
    }

    /// Returns the paths of the finished pack files.
    pub fn packs(&self) -> Vec<PathBuf> {
        let folder = self.path.join("packs");
        if folder.exists() { files_under(&folder) } else { Vec::new() }
    }
}

/// Returns the id in a backup's JSON.
#[track_caller]
pub fn id_of(backup: &Value) -> String {
    backup["id"].as_str().expect("a backup has an id").to_owned()
}
