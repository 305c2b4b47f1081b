//! Commands and flags. Their doc comments are the help text.

mod backup;
pub mod basebackup;
pub mod check;
mod combine;
mod connection;
pub mod drill;
pub mod health;
pub mod nvwal;
pub mod probe;
pub mod repair;
pub mod repository;
mod restore;
mod shared;
pub mod wal;

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand};
pub use combine::Combine;
pub use connection::Connection;
use pacing::remote::MaxRate;
use repo::BackupId;
pub use shared::{AsOf, Common, KeyFiles, Pace, Pacing, Reading, RepositoryArgs, Yielding};
use shared::{CONNECTION, max_rate};

pub use self::backup::{Adopt, Backup};
pub use self::restore::{Fill, Restore};
use crate::units;

const AFTER_HELP: &str = "\
A setting comes from its flag, else from a variable (--max-rate is PGQUIET_MAX_RATE), else from pgquiet.toml.

Exit status: 0 done and durable, 1 failed or refused, 2 wrong usage, 3 damage found.";

/// PostgreSQL backup and recovery that a busy database does not feel.
#[derive(Parser)]
#[command(name = "pgquiet", version, after_help = AFTER_HELP, disable_help_flag = true, arg_required_else_help = true)]
#[command(max_term_width = 95)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Settings file [default: pgquiet.toml here, in ~/.config/pgquiet or in /etc/pgquiet]
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    pub config: Option<PathBuf>,
    /// Use the settings under [clusters.NAME] in the settings file
    #[arg(long, global = true, value_name = "NAME", help_heading = "General")]
    pub cluster: Option<String>,
    /// Print help (-h is the host, as in psql)
    #[arg(long, short = '?', global = true, action = ArgAction::Help, help_heading = "General")]
    help: Option<bool>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Back up a running cluster, creating the repository if there is none
    Backup(Backup),
    /// Restore a backup into a data directory, which recovers when you start it with pg_ctl
    Restore(Box<Restore>),
    /// Show the progress of `restore --instant`, and resume it if it has been stopped
    Fill(Box<Fill>),
    /// Declare the connected server, such as one restored after a disaster, to be the production server, so
    /// that `pgquiet restore` uses its backups and WAL by default
    Adopt(Adopt),
    /// List the backups, oldest first, the timelines, and the times that can be recovered to
    List(List),
    /// Read back and check every stored byte, and look for gaps in the WAL
    Verify(Verify),
    /// Find corrupt pages in a running or stopped cluster
    Check(check::Check),
    /// Rebuild corrupt or lost pages from a backup and the WAL, and put them back into a running or stopped cluster
    #[command(after_help = "Exit status: 0 no damage is left, 3 some is.")]
    Repair(Box<repair::Repair>),
    /// Test a backup: recover it in a temporary server, and run amcheck and your queries
    Drill(Box<drill::Drill>),
    /// Run psql, or another command, on the databases as they were at a recovery target
    #[command(after_help = "Exit status: that of the command, once it has started.")]
    Open(Box<drill::Open>),
    /// Dump tables, schemas or a database as they were at a recovery target, without restoring the whole cluster
    Extract(Box<drill::Extract>),
    /// Report known problems with the backups and the server, as a monitoring check
    #[command(after_help = "Exit status: 0 ok, 1 warning, 2 critical, 3 unknown.")]
    Status(health::Status),
    #[command(skip)]
    StatusOfAll(health::StatusOfAll),
    /// Examine the server's settings, grants and replication slot, the WAL archive and the repository, and
    /// print fixes
    Doctor(health::Doctor),
    /// Remove the backups and the WAL that no --keep rule keeps, and free their space
    Expire(Expire),
    /// Keep a backup from expiring
    Pin(Pin),
    /// Let a pinned backup expire again
    Unpin(Pin),
    /// After pg_upgrade, let the repository take backups of the new cluster
    Upgrade(Upgrade),
    /// Give a repository the newest format, which earlier releases of pgquiet cannot use
    UpgradeFormat(Common),
    /// Copy backups and their WAL to a second repository
    Copy(repository::Copy),
    /// Be the far end of an ssh:// repository, on standard input and output
    Serve(repository::Serve),
    /// Create an encrypted repository, or confirm that the repository at a location was replaced on purpose,
    /// so that this host uses the new one
    Init(repository::Init),
    /// Make encryption keys, and change who can read an encrypted repository
    #[command(subcommand)]
    Keys(repository::Keys),
    /// Archive, stream and examine the WAL
    #[command(subcommand)]
    Wal(wal::Wal),
    /// Copy a running cluster into a directory or tar files, as pg_basebackup does
    Basebackup(Box<basebackup::BaseBackup>),
    /// Combine a full backup and incremental backups from pg_basebackup into one full backup, as
    /// pg_combinebackup does
    Combine(Combine),
    /// Measure storage the way PostgreSQL uses it, and recommend settings
    #[command(subcommand)]
    Probe(Box<probe::Probe>),
    /// Inspect or replay the ring buffer file in which the pgquiet_nvwal server library keeps WAL
    #[command(subcommand)]
    Nvwal(nvwal::Nvwal),
    /// Show or change the speed limits of a pgquiet command that is running
    Pace(ChangePacing),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub time: AsOf,
    /// Show this backup in detail: its databases, and the tables that are largest, grew most and cost most to
    /// store
    #[arg(long, value_name = "ID")]
    pub backup: Option<BackupId>,
    /// With --backup, how many tables each ranking has
    #[arg(long, value_name = "N", default_value = "10")]
    pub top: usize,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub time: AsOf,
    /// Verify only this backup [default: all backups, and the archived WAL]
    #[arg(long, value_name = "ID")]
    pub backup: Option<BackupId>,
    /// A second repository, which `pgquiet copy` fills, from which to mend the damage that parity cannot
    #[arg(long, value_name = "REPO", value_parser = shared::location())]
    pub mend_from: Option<jobs::Location>,
    #[command(flatten)]
    pub yielding: Yielding,
}

#[derive(Args)]
pub struct Expire {
    #[command(flatten)]
    pub common: Common,
    /// Keep the N newest backups
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub keep_last: Option<u32>,
    /// Keep the newest backup of each of the last N days that have one, in local time
    #[arg(long, value_name = "N")]
    pub keep_daily: Option<u32>,
    /// Keep the newest backup of each of the last N weeks that have one; weeks begin on Monday
    #[arg(long, value_name = "N")]
    pub keep_weekly: Option<u32>,
    /// Keep the newest backup of each of the last N months that have one
    #[arg(long, value_name = "N")]
    pub keep_monthly: Option<u32>,
    /// Keep the WAL needed to recover to any time this far back, such as 7d, and no older WAL [default: back
    /// to the oldest backup that a --keep rule keeps]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub keep_wal: Option<Duration>,
    /// Remove this backup, and apply no --keep rule but those on the command line; may be repeated
    #[arg(long, value_name = "ID")]
    pub remove: Vec<BackupId>,
    /// Remove those backups even if `restore --instant` has not finished filling a directory from them
    #[arg(long, requires = "remove", conflicts_with = "dry_run")]
    pub abandon_fills: bool,
    /// Whether --keep rules from the settings were dropped, because the settings name another repository.
    #[arg(skip)]
    pub has_rules_of_other_repo: bool,
    /// For a timer that runs on several nodes: do nothing if another `pgquiet expire` is running
    #[arg(long, conflicts_with = "remove")]
    pub scheduled: bool,
    /// The most that expire reads of packs that are in no parity group yet, to put them into one; 0 turns that
    /// off [default: 256GB]
    #[arg(long, value_name = "SIZE", value_parser = crate::units::limit)]
    pub max_reread: Option<u64>,
    /// Show which backups would be removed and the space freed, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub yielding: Yielding,
}

#[derive(Args)]
pub struct Pin {
    #[command(flatten)]
    pub common: Common,
    /// The backup's id, as `pgquiet list` shows it
    pub id: BackupId,
}

#[derive(Args)]
pub struct Upgrade {
    #[command(flatten)]
    pub common: Common,
    /// The upgraded cluster's data directory, if pgquiet sees it at another path than the server reports
    #[arg(long, short = 'D')]
    pub pgdata: Option<PathBuf>,
    #[command(flatten, next_help_heading = CONNECTION)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct ChangePacing {
    /// The process id of the running pgquiet command [default: the only one that is running]
    #[arg(long)]
    pub pid: Option<u32>,
    /// The new limit on the latency that the running pgquiet command may add to the database's statements
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub latency_budget: Option<Duration>,
    /// The running command's new maximum I/O rate, or none
    #[arg(long, value_name = "RATE", value_parser = max_rate)]
    pub max_rate: Option<MaxRate>,
    /// The running command's new minimum I/O rate
    #[arg(long, value_name = "RATE", value_parser = units::rate)]
    pub min_rate: Option<u64>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}
