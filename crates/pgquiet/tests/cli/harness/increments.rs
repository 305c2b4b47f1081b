//! Backups that build on earlier ones, by a method that the test names.

use serde_json::Value;
use testkit::{Cluster, ClusterBuilder};

use super::{Invocation, Repo, add_table};

/// How a backup finds the changed pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Summaries,
    Digests,
}

impl Method {
    pub const BOTH: [Method; 2] = [Method::Summaries, Method::Digests];

    /// The backup's JSON says that this method was used.
    #[track_caller]
    pub fn assert_made(self, backup: &Value) {
        assert_eq!(backup["method"], format!("{self:?}").to_lowercase(), "{backup}");
    }
}

/// Summarizes its WAL if its version can, and vacuums only when told to.
pub fn summarizing(major: u32) -> ClusterBuilder {
    let builder = Cluster::builder().major(major).initdb_arg("--wal-segsize=1");
    let builder = builder.setting("autovacuum", "off").setting("fsync", "off");
    if major >= 17 { builder.setting("summarize_wal", "on") } else { builder }
}

/// A running server with summaries and a 1 MB table named `items`.
pub fn summarizing_cluster() -> Cluster {
    let cluster = summarizing(testkit::NEWEST_MAJOR).start();
    add_table(&cluster, "items", 1);
    cluster
}

/// Changes a hundred neighbouring rows of `items`. Each `batch`, up to 79, has rows of its own.
pub fn change_items(cluster: &Cluster, batch: u32) {
    cluster.sql(&format!("UPDATE items SET body = reverse(body) WHERE id / 100 = {batch}"));
}

/// A count in a command's JSON.
#[track_caller]
pub fn number(result: &Value, field: &str) -> u64 {
    result[field].as_u64().unwrap_or_else(|| panic!("no {field} in {result}"))
}

impl Repo {
    pub fn backup_by(&self, method: Method, source: &Cluster) -> Invocation {
        let changes = if method == Method::Digests { "digests" } else { "auto" };
        self.backup(source).option("--changes", changes)
    }

    /// A backup that must succeed by this very method.
    #[track_caller]
    pub fn increment(&self, method: Method, source: &Cluster) -> Value {
        let backup = self.backup_by(method, source).json();
        method.assert_made(&backup);
        backup
    }
}

/// One repository for each method that a server allows, so that a scenario is played only once.
pub struct Chains(Vec<(Method, Repo)>);

impl Chains {
    #[track_caller]
    pub fn of(source: &Cluster) -> Self {
        let is_possible = |&method: &Method| method == Method::Digests || source.major() >= 17;
        let methods = Method::BOTH.into_iter().filter(is_possible);
        Chains(methods.map(|method| (method, Repo::of(source))).collect())
    }

    #[track_caller]
    pub fn extend(&self, source: &Cluster) {
        for (method, repo) in &self.0 {
            repo.increment(*method, source);
        }
    }

    pub fn repos(&self) -> impl Iterator<Item = &Repo> {
        self.0.iter().map(|(_, repo)| repo)
    }

    #[track_caller]
    pub fn assert_restore(&self, source: &Cluster) {
        self.repos().for_each(|repo| repo.assert_restores(source));
    }
}
