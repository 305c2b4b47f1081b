//! What a repair did with each damaged page, and why it left others alone.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use integrity::ClusterState;
use pgformat::Lsn;
use pgformat::relation::Fork;
use pgformat::wal::Segment;
use repo::BackupId;
use roaring::RoaringBitmap;

use super::Owner;

/// Why a damaged page is not repaired. Each text completes "not repaired, because ...".
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Refusal {
    #[display("the repository has no backup from before this server's position")]
    NoBackup,
    #[display("the repository's backups are of another history than this server's")]
    OtherHistory,
    #[display(
        "there is a gap in the WAL: neither pg_wal nor the repository has all of segment {_0}"
    )]
    WalGap(Segment),
    #[display("the WAL after {_0} is damaged, or is of another history")]
    InvalidWal(Lsn),
    #[display("wal_level was minimal from {_0} on, so some changes were not logged")]
    MinimalWalLevel(Lsn),
    #[display("the relation is unlogged, so neither backups nor the WAL have its pages")]
    Unlogged,
    #[display("no committed relation has this file")]
    Orphan,
    #[display("the catalogs do not say which relation has this file, so it cannot be locked")]
    UnknownRelation,
    #[display("the file's directory is missing, as it is when a tablespace is not mounted")]
    MissingDirectory,
    #[display("the WAL has records of an extension's own kind, which may have changed the page")]
    UnknownRecord,
    #[display(
        "the page is intact in no backup that the WAL leads on from, and the WAL has no image of it"
    )]
    NoIntactCopy,
    #[display(
        "the page's LSN is beyond the end of the WAL, so the page may have changes that nothing else has"
    )]
    FutureLsn,
    #[display("the server took the lost page for an empty one, and has reused it")]
    Reused,
    #[display("VACUUM took the lost page for an empty one, and has cut it off")]
    CutOff,
    #[display("VACUUM has passed the lost page, and moved relfrozenxid beyond its rows")]
    VacuumedPast,
    #[display("there are more pages to rebuild than one repair can hold")]
    TooManyPages,
    #[display(
        "the relation, or a transaction that the page names, stayed busy until --lock-timeout"
    )]
    LockTimeout,
    #[display("a running PostgreSQL 14 cannot be made to notice the file's return")]
    MustStop,
    #[display("the page was damaged again when it was read back")]
    NotKept,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// Rebuilt from the backup's page and the WAL since.
    FromBackup,
    /// Rebuilt from a full-page image, or from the record that initialized the page, and the WAL since.
    FromWal,
    FromBuffers,
    /// Made anew: a page of a free space map or visibility map, or one that was never used.
    Reset,
    /// The page is torn or damaged, and crash recovery will overwrite it.
    LeftToRecovery,
    /// The index page is lost, and only REINDEX is safe.
    LeftToReindex,
    Refused(Refusal),
}

impl Outcome {
    pub fn is_repair(self) -> bool {
        matches!(
            self,
            Outcome::FromBackup | Outcome::FromWal | Outcome::FromBuffers | Outcome::Reset
        )
    }
}

/// The damage in one fork of a relation.
pub struct ForkReport {
    pub owner: Owner,
    pub fork: Fork,
    /// The path of the fork's first segment, relative to the data directory.
    pub path: String,
    /// The backup from which the WAL was read.
    pub backup: Option<BackupId>,
    pub blocks: BTreeMap<Outcome, RoaringBitmap>,
    /// Whether a file was missing or too short, and now has its length again.
    pub is_length_restored: bool,
    /// Whether the relation is an index that must be rebuilt, or a table whose indexes must be.
    pub needs_reindex: bool,
    /// The last LSN at which a recovered copy still has the rows of the pages that the server has given up.
    pub rows_until: Option<Lsn>,
}

impl ForkReport {
    pub fn refusals(&self) -> impl Iterator<Item = Refusal> {
        self.blocks.keys().filter_map(|outcome| match outcome {
            Outcome::Refused(refusal) => Some(*refusal),
            _ => None,
        })
    }

    pub fn has_repairs(&self) -> bool {
        self.is_length_restored || self.blocks.keys().any(|outcome| outcome.is_repair())
    }
}

/// An index that may have lost entries, or a table whose indexes may have.
pub struct IndexReport {
    pub database: Option<String>,
    /// The statement that rebuilds it, or `None` if the catalogs cannot be read.
    pub statement: Option<String>,
    /// The path of its first file, relative to the data directory.
    pub path: String,
    pub is_rebuilt: bool,
    /// Why the server could not rebuild it.
    pub error: Option<String>,
}

pub struct Report {
    pub state: ClusterState,
    pub is_standby: bool,
    pub data_directory: PathBuf,
    pub forks: Vec<ForkReport>,
    pub indexes: Vec<IndexReport>,
    /// The folder that has the damaged bytes.
    pub saved_in: Option<PathBuf>,
    /// The longest time from asking for a relation's lock to releasing it.
    pub longest_lock: Option<Duration>,
    /// Why the WAL could not be searched for pages that were lost and then reused.
    pub unsearched: Option<Refusal>,
    /// Whether the newest backup holds corrupt pages.
    pub has_corrupt_backup: bool,
}

impl Report {
    pub fn pages_where(&self, counts: impl Fn(Outcome) -> bool) -> u64 {
        let all = self.forks.iter().flat_map(|fork| &fork.blocks);
        all.filter(|(outcome, _)| counts(**outcome)).map(|(_, blocks)| blocks.len()).sum()
    }

    pub fn refused_pages(&self) -> u64 {
        self.pages_where(|outcome| matches!(outcome, Outcome::Refused(_)))
    }

    pub fn is_damage_left(&self) -> bool {
        self.refused_pages() > 0 || self.indexes.iter().any(|index| !index.is_rebuilt)
    }
}
