//! `restore`: writes a backup into a data directory, which recovers when `pg_ctl start` is run on it.
//!
//! Every decision, and every check that can refuse the restore, comes before the first write to the
//! directory. pg_control is written last, so a server can start in the directory only once all its files are
//! complete and durable.

mod commands;
mod copy_settings;
mod damage;
mod execute;
mod files;
mod foreign_servers;
mod main_settings;
mod manifest;
mod plan;
mod recovery;
mod run;
mod running_copy;
mod salvage;
mod startup;
mod target;
mod unarchived_wal;
mod worker;

use std::path::PathBuf;

pub(crate) use commands::recovery_config;
pub(crate) use damage::{avoiding_damage, record_damage};
use history::{RecoveryRequest, Replay, Target};
pub(crate) use plan::{Omission, Plan};
pub use recovery::ConfigSummary;
pub(crate) use recovery::{SETTINGS_FILE, clear_recovery_settings};
use repo::{BackupId, BackupRecord, Damage};
pub use run::{check_setting, run};
pub(crate) use running_copy::RunningCopy;
pub use salvage::{Losses, LostBytes};
pub(crate) use target::plan_recovery;

#[derive(Clone, Default)]
pub struct Options {
    pub directory: PathBuf,
    pub target: RecoveryTarget,
    /// What the restored server does at the recovery target. With `None` the server promotes, or pauses if
    /// `standby` is set.
    pub action: Option<TargetAction>,
    /// Start the server as a standby.
    pub standby: bool,
    /// The restored server replaces the server that was backed up. Otherwise it is a restored copy, which is
    /// configured not to affect production.
    pub production: bool,
    /// Let a restored copy keep the archive_mode of the server that was backed up, instead of turning
    /// archiving off.
    pub archive: bool,
    /// Names and values of settings for the restored server.
    pub settings: Vec<(String, String)>,
    /// Pairs of a tablespace's location in the backup and its new location.
    pub tablespace_mappings: Vec<(PathBuf, PathBuf)>,
    /// The user who will run the server, when root restores.
    pub owner: Option<String>,
    /// Overwrite a data directory of the same cluster, writing only the pages that differ.
    pub delta: bool,
    /// If no backup can be restored whole, restore what is readable, and report the rest as lost.
    pub salvage: bool,
    /// Leave the databases' files to a filler, and start that. These are the arguments that make
    /// [`JobContext::program`](crate::JobContext::program) call [`fill::serve`](crate::fill::serve).
    pub instant: Option<Vec<std::ffi::OsString>>,
    /// Check that the restore is possible, but write neither to the data directory nor to the repository.
    pub dry_run: bool,
    /// The folder of the PostgreSQL programs that will run the server. `None` looks on PATH, and then where
    /// packages install them.
    pub programs: Option<PathBuf>,
    /// The server will run on another host or in another container, so what this host lacks neither changes a
    /// setting nor refuses the restore.
    pub no_host_check: bool,
}

/// Where a recovery starts and stops. The default follows the production server's timeline history to the end
/// of its WAL.
#[derive(Clone, Default)]
pub struct RecoveryTarget {
    /// The backup to recover from. `None` chooses the newest backup from which the recovery target can be
    /// reached.
    pub backup: Option<BackupId>,
    /// The point at which recovery stops. `None` means the end of the WAL.
    pub point: Option<Target>,
    /// Stop recovery just before the target time, LSN or transaction, instead of just after it.
    pub exclusive: bool,
    /// The timeline to recover along. `None` follows the timeline that was current at the recovery target.
    pub timeline: Option<pgformat::Timeline>,
    /// Recover even if the latest commits may be lost, because the ring file in which `pgquiet wal stream`
    /// buffers the newest WAL cannot be read.
    pub accept_loss: bool,
}

/// The values of `recovery_target_action`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TargetAction {
    Promote,
    Pause,
    Shutdown,
}

pub struct Report {
    pub recovery: PlannedRecovery,
    /// Whether the restored server is an isolated copy, a replica or the production server. The same as
    /// `recovery.role`, except that a replica of an isolated copy also counts as a copy.
    pub role: Role,
    /// For a restored copy: whether it has kept the archive_mode of the server that was backed up.
    pub copy_archives: bool,
    pub directory: PathBuf,
    pub tablespaces: Vec<datadir::TablespaceMapping>,
    /// The user who was made the owner of the restored files, when root restores.
    pub owner: Option<String>,
    pub spared: UnwrittenBytes,
    pub losses: Losses,
    pub configured: ConfigSummary,
    /// The settings that the restored server gets in place of those in the backup's configuration files, because
    /// the backed-up server had them from elsewhere, or so that the server starts on this host.
    pub adjusted_settings: Vec<(String, String)>,
    pub seconds: f64,
    /// How the restore's I/O was throttled. `None` in a dry run and in an instant restore.
    pub pacing: Option<pacing::Report>,
}

/// The backup that a recovery starts from, and the WAL that it replays.
pub struct PlannedRecovery {
    pub record: BackupRecord,
    /// Whether the backed-up server was itself a restored copy, isolated from production, that has not been
    /// declared production with `pgquiet adopt`.
    pub is_of_copy: bool,
    pub request: RecoveryRequest,
    /// The archived WAL to replay. `None` if the repository has no archived WAL, so that only the backup's
    /// own WAL is replayed.
    pub replay: Option<Replay>,
    pub role: Role,
    /// What the restored server does at the recovery target. A replica has no recovery target.
    pub action: TargetAction,
    /// Damaged objects in the repository that this recovery does not need, including a newer backup that it
    /// would otherwise start from.
    pub harmless_damage: Vec<Damage>,
}

impl PlannedRecovery {
    /// Whether the restored server needs WAL from the repository.
    fn fetches_wal(&self) -> bool {
        self.replay.as_ref().is_some_and(|it| it.may_fetch && !it.needs_only_own_wal())
    }
}

/// The bytes of a restored cluster that did not have to be written, because they were cloned or were already
/// in place.
#[derive(Debug, Clone, Copy, Default)]
pub struct UnwrittenBytes {
    /// Bytes that were cloned from the repository's files, and so take no new space.
    pub shared_bytes: u64,
    /// Bytes of the existing data directory that `restore --delta` found to match the backup already.
    pub unchanged_bytes: u64,
}

/// How the restored server relates to its source, the server that was backed up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A restored copy, which uses none of the backed-up server's WAL archive, subscriptions and standbys
    /// until it is declared production with `pgquiet adopt`.
    #[default]
    Copy,
    /// A standby that follows the server that was backed up, and may be promoted in its place.
    Replica,
    /// A server that replaces the server that was backed up.
    Production,
}

/// What a restore writes into the server's configuration files.
#[derive(Debug, Clone, Default)]
pub(crate) struct RecoveryConfig {
    pub role: Role,
    /// Whether the backed-up server was itself a restored copy, isolated from production, that has not been
    /// declared production with `pgquiet adopt`.
    pub source_is_copy: bool,
    /// Write standby.signal instead of recovery.signal.
    pub standby: bool,
    /// Stop recovery as soon as the cluster is consistent.
    pub immediate: bool,
    /// Let a restored copy keep the archive_mode of the server that was backed up.
    pub archive: bool,
    /// The settings that drive the recovery: `recovery_end_command` and, if archived WAL is to be replayed,
    /// `restore_command` and the recovery target.
    pub replay: Vec<(&'static str, String)>,
    /// Keep the `restore_command` of the server that was backed up, if it had one, because the repository has
    /// no WAL to fetch.
    pub prefers_sources_restore_command: bool,
    /// The PostgreSQL settings that the user gave for the restored server.
    pub settings: Vec<(String, String)>,
    /// The highest value that the replayed WAL records for each of
    /// [`pgformat::control::REQUIRED_PARAMETERS`], such as max_connections.
    pub limits: [u32; 5],
}
