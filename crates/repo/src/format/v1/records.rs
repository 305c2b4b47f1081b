//! The small JSON records by which commands and hosts tell each other what they have done.

use std::collections::BTreeSet;

use jiff::Timestamp;
use pgformat::{Lsn, RawPath, Timeline};
use quietio::Digest;
use serde::{Deserialize, Serialize};

use crate::BackupId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adoption {
    pub at: Timestamp,
    /// The timeline of the server that the user declared to be the production server, as with `pgquiet
    /// adopt`, and the digest of that timeline's history file.
    pub timeline: Timeline,
    pub history_digest: Option<Digest>,
    /// The time at which the new production server was restored, if it began as a restored copy. A copy's
    /// backups and timelines are labelled with its restore time, so those with this time now count as
    /// production's.
    pub copied_at: Option<Timestamp>,
    /// The backup that was taken when the user declared this server to be production with `pgquiet adopt`. If
    /// two servers have the same timeline number and history file, the server that this backup came from is
    /// production.
    pub backup: Option<BackupId>,
    /// The LSN at which that backup ends. `None` if the server became production as its timeline began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lsn: Option<Lsn>,
}

/// Says where a WAL receiver's ring buffer file is. That file holds WAL that the receiver has acknowledged to
/// the server and not yet stored in the repository.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingRecord {
    pub id: String,
    pub host: String,
    /// The path of the receiver's WAL ring buffer file. The path is relative to the repository's folder if
    /// the file lies inside that folder.
    pub path: RawPath,
    /// The number of the WAL archive into which the receiver stores WAL. It is 0 unless the cluster has
    /// further archives because two servers chose the same timeline number.
    #[serde(default)]
    pub archive: u32,
    /// The newest repository format that the receiver knows. The first release's receiver does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub knows_format: Option<u32>,
}

/// Records when a timeline first reached the archive, and whether its server was a restored copy.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TimelineRecord {
    pub at: Timestamp,
    /// The time at which this timeline's server was restored from a backup, if that server was a restored
    /// copy and not production.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copied_at: Option<Timestamp>,
    /// The time at which this timeline's server was restored, if `pgquiet restore --archive` made it as a
    /// copy that archives its own WAL. For a server restored without --archive, the time is in `copied_at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_to_archive_at: Option<Timestamp>,
}

/// The contents of the record whose name is the repository's id.
#[derive(Serialize, Deserialize)]
pub(crate) struct IdRecord {
    #[serde(default)]
    pub created_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize, PartialEq)]
pub(crate) struct ReusedTimelineRecord {
    /// Identifies the older WAL archive from which this one reads the timelines before `timeline`. A server
    /// that reuses another's timeline number needs a separate archive, since their WAL file names collide.
    pub parent: u32,
    pub timeline: Timeline,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    /// The lease keeps `pgquiet expire` from deleting the data of a backup that is still being written. That
    /// backup has the same id as the lease.
    Backup,
    Expire,
    #[serde(other)]
    Read,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LeaseRecord {
    pub at: Timestamp,
    pub purpose: Purpose,
    pub backups: BTreeSet<BackupId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal: Option<HeldWal>,
    pub process: Option<Process>,
}

/// Archived WAL that a restored server, or a backup without a replication slot, may yet fetch.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct HeldWal {
    pub generation: u32,
    pub from: Lsn,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Process {
    /// The kernel's boot id and the PID namespace, within which `pid` is unique.
    pub realm: String,
    pub pid: i32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    Drill,
    Verify,
    Check,
    Audit,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub examination: RunKind,
    /// What was examined: a backup's id for `pgquiet drill`, the server for `pgquiet check`, and otherwise
    /// `all`.
    pub subject: String,
    /// When the drill, verification, check or audit ended.
    pub at: Timestamp,
    pub seconds: f64,
    /// What the drill, verification, check or audit found wrong, or `None` if it passed.
    pub problem: Option<String>,
    pub corrupt_pages: u64,
    /// The drill, verification, check or audit did only part of the work, so its success does not clear the
    /// failure of a complete run.
    #[serde(default)]
    pub is_partial: bool,
    /// The paths of the files in which a check found bad pages. Empty if there were too many to list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damaged_files: Vec<String>,
    /// The record only takes back the failed check before it, for a writer that may not delete that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withdrawn: bool,
    /// The path in the repository of the file from which this check's result was read.
    #[serde(skip)]
    pub object: String,
}

/// A backup that was made in one period of the backup schedule.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ScheduledBackup {
    pub id: BackupId,
    /// The host and the server that made the scheduled backup, as messages name them.
    pub node: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ScheduleRecord {
    pub running: Option<RunningNode>,
    /// The backups made in this period of the backup schedule, oldest first. Servers whose timeline histories
    /// have diverged each add their own.
    pub backups: Vec<ScheduledBackup>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunningNode {
    pub node: String,
    /// The id of the lease (a record in the repository that shows a command is running) of the process that
    /// is making the scheduled backup. The lease has its PID, so other processes on that host can tell
    /// whether it still runs.
    pub lease: BackupId,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KnownRepositoryRecord {
    /// The repository's path or URL. A host keeps one small state file for each repository that it has used,
    /// and this field only tells a person which repository the file is about.
    pub location: String,
    pub id: String,
    pub since: Timestamp,
}
