//! A repository, and the commands that work on it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use testkit::{Cluster, ObjectServer, Scratch, files_under};

use super::{Invocation, Running, assert_matches, pgquiet};

/// Keeps even a new cluster's backup or restore going for seconds.
const SLOW_RATE: &str = "6MB";

pub struct Repo {
    path: PathBuf,
    scratch: Scratch,
    paths_given: AtomicU32,
    /// What the host that writes it has: credentials, and a home for its key and its ring.
    pub(super) environment: Vec<(&'static str, PathBuf)>,
    identity: Option<PathBuf>,
}

impl Repo {
    /// One that does not exist until the first backup.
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

    /// Its path is then a URL.
    pub fn in_bucket(server: &ObjectServer, folder: &str, port: u16) -> Self {
        let mut repo = Repo::at(server.url(folder, port).into());
        repo.environment.extend(server.credentials().map(|(name, value)| (name, value.into())));
        repo
    }

    /// Only restores get its identity without asking.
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

    pub fn with_its_environment(&self, command: Invocation) -> Invocation {
        self.environment.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    pub fn at_it(&self, command: Invocation) -> Invocation {
        self.with_its_environment(command).option("--repo", &self.path)
    }

    /// A new one with one backup.
    #[track_caller]
    pub fn of(source: &Cluster) -> Self {
        let repo = Repo::new();
        repo.backup(source).succeeds();
        repo
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path outside the repository where nothing is yet, removed with this value.
    pub fn unused_path(&self) -> PathBuf {
        self.scratch.join(format!("restored{}", self.paths_given.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn command(&self, subcommand: &str) -> Invocation {
        self.at_it(pgquiet(subcommand))
    }

    pub fn backup(&self, source: &Cluster) -> Invocation {
        self.command("backup").connected_to(source)
    }

    pub fn restore(&self, directory: &Path) -> Invocation {
        self.with_identity(self.command("restore")).option("-D", directory)
    }

    /// Returns once the files are listed and the copying has begun. The result will be JSON.
    #[track_caller]
    pub fn slow_backup(&self, source: &Cluster) -> Running {
        let mut backup = self.backup(source).option("--max-rate", SLOW_RATE).arg("--json").spawn();
        backup.wait_for_message("copying");
        backup
    }

    /// Returns once some of the cluster's files are written.
    #[track_caller]
    pub fn slow_restore(&self, directory: &Path) -> Running {
        let mut restore = self.restore(directory).option("--max-rate", SLOW_RATE).spawn();
        let base = directory.join("base");
        restore
            .wait_until("it has written files", || base.exists() && !files_under(&base).is_empty());
        restore
    }

    /// Restores the newest backup into a new directory.
    #[track_caller]
    pub fn restored(&self) -> PathBuf {
        let directory = self.unused_path();
        self.restore(&directory).succeeds();
        directory
    }

    /// The newest backup restores to what `source` holds now.
    #[track_caller]
    pub fn assert_restores(&self, source: &Cluster) {
        assert_matches(&self.restored(), source);
    }

    /// As `list` gives them.
    #[track_caller]
    pub fn backup_ids(&self) -> Vec<String> {
        self.command("list").json()["backups"].as_array().unwrap().iter().map(id_of).collect()
    }

    /// The finished packs.
    pub fn packs(&self) -> Vec<PathBuf> {
        let folder = self.path.join("packs");
        if folder.exists() { files_under(&folder) } else { Vec::new() }
    }
}

/// The id in a backup's JSON.
#[track_caller]
pub fn id_of(backup: &Value) -> String {
    backup["id"].as_str().expect("a backup has an id").to_owned()
}
