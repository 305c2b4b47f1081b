//! Compares a cluster with a backup to find damage that no checksum shows: pages that became zeros, and
//! files that shrank or vanished.
//!
//! PostgreSQL never writes zeros over a page, and WAL-logs every truncation and drop. So a page is lost if
//! a backup has it, it is now zeros or missing, and the WAL since that backup has no record that explains
//! why. The rule holds only for the main forks of WAL-logged relations. A page for which the
//! evidence allows neither verdict is reported as inconclusive, and never passed over.

mod ancestors;
mod backup_pages;
mod limit_blocks;
mod lost_pages;
mod observed_files;
mod without_wal;

pub use ancestors::AncestorBackups;
pub use backup_pages::BackupPages;
use cluster::backup::Files;
pub use observed_files::ObservedFiles;
use pgformat::Lsn;
use pgformat::control::ControlFile;
use quietio::{Observer, WorkerPool};
use repo::{BackupId, BackupRecord};

use crate::{BadRange, InconclusiveReason};

/// Whether `pgquiet check` or `pgquiet backup` was able to compare the cluster with an earlier backup, which
/// is how they find pages that have become zeros or gone missing.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Comparison {
    Compared {
        backup: BackupId,
    },
    /// The cluster was not compared with a backup, or the comparison left some pages undecided. `reason`
    /// completes the sentence "not compared, because ...".
    NotCompared {
        reason: String,
    },
}

/// The result of comparing a cluster with a backup.
pub struct Losses {
    pub comparison: Comparison,
    /// The pages that are lost, and those that may be.
    pub bad_ranges: Vec<BadRange>,
    /// A backup that should have been compared, but is too damaged to tell which pages it has.
    pub unreadable_backup: Option<BackupId>,
}

/// The inputs of a comparison between a cluster and a backup.
#[derive(Clone, Copy)]
pub struct Comparer<'a> {
    pub ancestors: &'a AncestorBackups<'a>,
    /// The backup that the cluster is compared with, to find pages that the cluster has lost.
    pub base: &'a BackupRecord,
    pub files: &'a Files,
    pub control: &'a ControlFile,
    /// An LSN such that all earlier changes were already in the data files when pgquiet began to read those
    /// files.
    pub flushed_lsn: Lsn,
    /// The LSN up to which the WAL is searched for truncations and drops.
    pub wal_end: Lsn,
    /// Why the WAL up to `wal_end` may lack some truncations and drops, even if all of it can be read.
    pub wal_doubt: Option<InconclusiveReason>,
    /// Whether the cluster is a standby, or may be one.
    pub is_standby: bool,
    pub workers: &'a WorkerPool,
    pub observer: &'a dyn Observer,
}
