//! The request for a recovery, and the plan that says which backup and which WAL fulfil it.
//!
//! Every kind of recovery target is converted to the LSN of the last record to replay. The server therefore
//! stops exactly where the check of the WAL stopped.

mod search;
mod seek;

use jiff::Timestamp;
use pgformat::{Lsn, Tablespace, Timeline};
use repo::BackupId;

use crate::time::show_time;

#[derive(Debug, Clone, PartialEq, derive_more::Display)]
pub enum Target {
    #[display("the end of the WAL")]
    Latest,
    #[display("the backup's end")]
    Immediate,
    #[display("{}", show_time(*_0))]
    Time(Timestamp),
    #[display("position {_0}")]
    Lsn(Lsn),
    #[display("transaction {_0}")]
    Xid(u32),
    #[display("the restore point {_0:?}")]
    Name(String),
}

pub struct RecoveryRequest {
    pub target: Target,
    /// Stop just before the target, as `recovery_target_inclusive = off` does.
    pub exclusive: bool,
    pub timeline: Option<Timeline>,
    pub backup: Option<BackupId>,
    /// Recover even if the ring buffer file of a WAL receiver cannot be read, and lose the commits that only
    /// that file has.
    pub accept_loss: bool,
    /// The restored server will be a standby, which can stream from its primary any WAL that the archive
    /// lacks.
    pub standby: bool,
    /// Set `recovery_target_lsn` on the restored server even when recovering to the end of the WAL. Without a
    /// target, the server would ignore a `recovery_target_action` such as `pause`, and would also replay WAL
    /// that is archived later.
    pub must_stop: bool,
    /// Take damaged WAL for a gap, so that the refusal says where the readable WAL ends.
    pub damage_is_gap: bool,
    /// Fill in [`Replay::read_pages`].
    pub lists_read_pages: bool,
}

#[derive(Debug, Clone)]
pub struct RecoveryPlan {
    pub backup: BackupId,
    /// The backup was taken of a restored copy of the cluster, which `pgquiet adopt` has not declared to be
    /// the production server.
    pub is_of_copy: bool,
    /// The WAL to replay after the backup. `None` if the repository has no archived WAL, so that the backup
    /// is replayed only to its own end.
    pub replay: Option<Replay>,
    /// A newer backup that the recovery would start from if that backup were not damaged.
    pub passed_over: Option<BackupId>,
}

/// The cause of a refused recovery: a WAL record that sets `wal_level = minimal` comes before the target.
#[derive(Debug, derive_more::Display)]
#[display(
    "the server ran with wal_level = minimal from {lsn}, and recovery cannot continue past that point"
)]
pub struct MinimalWalLevel {
    /// The name in the repository of the WAL segment that holds the record.
    pub object: String,
    pub lsn: Lsn,
}

impl std::error::Error for MinimalWalLevel {}

/// The cause of a refused recovery: WAL before the target is missing or damaged.
#[derive(Debug, Clone, serde::Serialize, derive_more::Display)]
#[display("the archive has a gap in WAL segment {segment}")]
pub struct MissingWal {
    pub segment: String,
    /// The end of the last record before the gap.
    pub lsn: Lsn,
    /// The timeline that was being followed to the target.
    pub timeline: Timeline,
}

impl std::error::Error for MissingWal {}

/// The WAL that the restored server is to replay.
#[derive(Debug, Clone)]
pub struct Replay {
    pub timeline: Timeline,
    /// Which of the repository's numbered WAL archives holds the target timeline. The timeline number alone
    /// is not enough, because another server may later use the same number, and its WAL then goes to a new
    /// archive. `None` for timeline 1.
    pub archive: Option<u32>,
    /// The timeline that `recovery_target_timeline = latest` would choose, which need not descend from the
    /// timeline being recovered.
    pub highest_timeline: Timeline,
    /// Whether the restored server may fetch WAL from the archive. False if the archive could hand out the
    /// WAL of a different server that used the same timeline number.
    pub may_fetch: bool,
    /// The WAL that was checked: from the backup's end to the end of the last record to replay.
    pub proven: std::ops::Range<Lsn>,
    /// The LSN of the last record to replay. `None` if the server is to replay all WAL that it can get.
    pub stop: Option<Lsn>,
    pub last_commit: Option<Timestamp>,
    /// The highest value that an XLOG_PARAMETER_CHANGE record in the WAL gives each of
    /// [`pgformat::control::REQUIRED_PARAMETERS`].
    pub limits: [u32; 5],
    pub created_tablespaces: Vec<Tablespace>,
    /// The changes to the WAL that keep its replay away from the locations of `created_tablespaces`.
    pub in_place_edits: Vec<pgformat::wal::ByteEdit>,
    /// The OIDs of the databases whose directories are copied during WAL replay, as the source of a CREATE
    /// DATABASE or ALTER DATABASE SET TABLESPACE.
    pub copied_databases: Vec<u32>,
    /// The first of the pages that replay reads from the backup's files, in order. Those are the pages whose first
    /// record does not replace them.
    pub read_pages: Vec<pgformat::wal::BlockReference>,
}

impl Replay {
    /// Whether recovery stops where the backup ends, so that the restored server finds all the WAL that it
    /// needs in pg_wal.
    pub fn needs_only_own_wal(&self) -> bool {
        self.stop.is_some() && self.proven.is_empty()
    }
}
