//! The `wal` commands. `stream` also has pg_receivewal's flags.

use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand, ValueEnum};
use history::Target as Point;
use jiff::Timestamp;
use jobs::Location;
use jobs::restore::RecoveryTarget;
use pgformat::{Lsn, Timeline};
use repo::{BackupId, Compression};

use super::Connection;
use super::shared::object_name;
use super::shared::{
    AsOf, CONNECTION, Common, KeyFiles, Reading, RepositoryArgs, Yielding, location,
};
use crate::{moment, units};

#[derive(Subcommand)]
pub enum Wal {
    /// Archive a file: archive_command = 'pgquiet wal push --repo REPO %p'
    Push(Push),
    /// Get an archived file: restore_command = 'pgquiet wal fetch --repo REPO %f %p'
    #[command(
        after_help = "Exit status: 0 fetched, 1 proven absent, 126 anything else. A standby that has an upstream gets 1 for any failure."
    )]
    Fetch(Fetch),
    /// Receive WAL as it is written, into a repository or, as pg_receivewal does, a folder
    Stream(Box<Stream>),
    /// List drops, truncations, restore points and large transactions, with the recovery target just before
    /// each
    Events(Box<Events>),
    /// Declare the WAL ring buffer file of a `wal stream` receiver lost for good, so that recovery proceeds
    /// without the commits that only that file held. If the file can still be read, its WAL is archived first
    Forget {
        #[command(flatten)]
        common: Common,
        /// The id of the receiver's WAL ring buffer file, as `pgquiet list` shows it
        ring: ring::RingId,
    },
    /// The recovery_end_command that `restore` sets
    #[command(hide = true)]
    Finish {
        #[arg(long, value_parser = location())]
        repo: Option<Location>,
        #[command(flatten)]
        keys: KeyFiles,
        #[arg(long, hide = true)]
        production: bool,
        #[arg(long, hide = true)]
        copied_at: Option<Timestamp>,
        #[arg(long, hide = true)]
        lease: Option<BackupId>,
    },
}

#[derive(Args)]
pub struct Jobs {
    /// Worker threads [default: twice the CPUs, from 4 to 16]
    #[arg(long, short, value_parser = clap::value_parser!(u16).range(1..=quietio::MAX_JOBS as i64))]
    pub jobs: Option<u16>,
}

#[derive(Args)]
pub struct Push {
    #[command(flatten)]
    pub repository: RepositoryArgs,
    /// The file to archive: %p in archive_command
    pub path: PathBuf,
    /// Compression method: columnar, zstd[:LEVEL], lz4 or none [default: columnar, or zstd:1 in a repository of
    /// format 1]
    #[arg(long, value_name = "METHOD")]
    pub compress: Option<Compression>,
    #[command(flatten)]
    pub jobs: Jobs,
    #[arg(long, hide = true)]
    pub ahead: bool,
}

#[derive(Args)]
pub struct Fetch {
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub reading: Reading,
    /// The file to fetch: %f in restore_command
    pub name: String,
    /// Where to write the file: %p in restore_command
    #[arg(value_name = "DEST")]
    pub destination: PathBuf,
    /// Continue even if the WAL ring buffer file of a `wal stream` receiver cannot be read, and lose the
    /// commits in that file
    #[arg(long)]
    pub accept_loss: bool,
    #[command(flatten)]
    pub jobs: Jobs,
    #[arg(long, hide = true, value_parser = lsn_range)]
    pub proven: Option<Range<Lsn>>,
    #[arg(long, hide = true, requires = "proven")]
    pub has_target: bool,
    #[arg(long, hide = true)]
    pub lease: Option<BackupId>,
    #[arg(long, hide = true)]
    pub archive: Option<u32>,
    #[arg(long, hide = true, value_parser = timeline_range)]
    pub other_timelines: Option<RangeInclusive<Timeline>>,
    #[arg(long, hide = true)]
    pub proven_timeline: Option<u32>,
    #[arg(long, hide = true)]
    pub generation: Option<u32>,
    #[arg(long, hide = true)]
    pub optional: bool,
    #[arg(long, hide = true, requires = "has_target")]
    pub edits: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub ahead: bool,
}

#[derive(Args)]
#[command(version, args_override_self = true, infer_long_args = true)]
pub struct Stream {
    /// The repository: a folder, or an s3://, gs:// or az:// URL
    #[arg(long, value_parser = location())]
    pub repo: Option<Location>,
    #[command(flatten)]
    pub keys: KeyFiles,
    /// Write plain WAL files into this folder, instead of a repository
    #[arg(long, short = 'D', value_name = "DIR")]
    pub directory: Option<PathBuf>,
    /// The replication slot that retains WAL while this command is not connected; with --repo it is created
    /// if absent
    #[arg(long, short = 'S', value_name = "NAME")]
    pub slot: Option<String>,
    /// Make WAL durable and acknowledge it as it arrives, as a synchronous standby must
    #[arg(long)]
    pub synchronous: bool,
    /// The ring buffer file to which received WAL is flushed before the server is told that the WAL is
    /// durable; put the file on the fastest durable storage [default: in an unencrypted repository's folder,
    /// else in ~/.local/state/pgquiet]
    #[arg(long, value_name = "FILE")]
    pub ring: Option<PathBuf>,
    /// The size of a new WAL ring buffer file
    #[arg(long, value_name = "SIZE", value_parser = units::size, default_value = "128MB")]
    pub ring_size: u64,
    /// How often the unfinished WAL segment is stored in the repository
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "10s")]
    pub store_interval: Duration,
    /// Compression method: with --repo columnar, zstd[:LEVEL], lz4 or none [default: columnar, or zstd:1 in a
    /// repository of format 1]; with -D gzip[:LEVEL], lz4[:LEVEL] or none [default: none]
    #[arg(long, short = 'Z', value_name = "METHOD")]
    pub compress: Option<String>,
    /// If the server has already removed the next WAL segment, leave a gap and continue with later WAL
    /// instead of failing
    #[arg(long)]
    pub skip_gap: bool,
    /// Exit after receiving the WAL up to this LSN
    #[arg(long, short = 'E', value_name = "LSN", value_parser = lsn)]
    pub endpos: Option<Lsn>,
    /// Exit when the connection is lost
    #[arg(long, short = 'n')]
    pub no_loop: bool,
    /// With -D, do not wait for the WAL to be flushed to disk
    #[arg(long, conflicts_with = "synchronous", requires = "directory")]
    pub no_sync: bool,
    /// Seconds between status messages to the server; 0 sends them only when asked
    #[arg(long, short = 's', value_name = "SECS", default_value_t = 10)]
    pub status_interval: u32,
    /// Say when each WAL segment is finished
    #[arg(long, short, action = ArgAction::Count)]
    pub verbose: u8,
    /// Create the replication slot, and exit
    #[arg(long, requires = "slot", conflicts_with = "drop_slot")]
    pub create_slot: bool,
    /// Drop the replication slot, and exit
    #[arg(long, requires = "slot")]
    pub drop_slot: bool,
    /// With --create-slot, a slot that is there already is no error
    #[arg(long)]
    pub if_not_exists: bool,
    /// On exit, print the last durable LSN and the WAL ring buffer's statistics as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = CONNECTION)]
    pub connection: Connection,
}

#[derive(Args)]
pub struct Events {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub time: AsOf,
    /// List drops, truncations and other WAL events from this time, such as `2026-03-01 14:00` or `2 hours
    /// ago`
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    pub since: Option<Timestamp>,
    /// List drops, truncations and other WAL events up to this time
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    pub until: Option<Timestamp>,
    /// Follow this timeline's history [default: the timeline that `restore` would follow]
    #[arg(long, value_name = "N")]
    pub timeline: Option<u32>,
    /// List transactions that changed at least this many rows
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub large_rows: u64,
    #[command(flatten)]
    pub yielding: Yielding,
}

/// Where a recovery is to stop.
#[derive(Args)]
#[command(next_help_heading = "Recovery target")]
pub struct Targets {
    /// Recover through all the WAL there is, or only until the cluster is consistent [default: latest]
    #[arg(long, value_enum, group = "point")]
    pub target: Option<Target>,
    /// Recover to this time, such as `2026-03-01 14:03` or `10 minutes ago`
    #[arg(long, value_name = "TIME", value_parser = moment::parse, group = "point")]
    pub target_time: Option<Timestamp>,
    /// Recover to this position in the WAL
    #[arg(long, value_name = "LSN", value_parser = lsn, group = "point")]
    pub target_lsn: Option<Lsn>,
    /// Recover to the end of this transaction
    #[arg(long, value_name = "XID", value_parser = xid, group = "point")]
    pub target_xid: Option<u32>,
    /// Recover to this restore point
    #[arg(long, value_name = "NAME", group = "point", value_parser = object_name())]
    pub target_name: Option<String>,
    /// Stop recovery just before the target time, LSN or transaction, not just after it
    #[arg(long)]
    pub target_exclusive: bool,
    /// Recover along this timeline [default: the timeline that was current at the recovery target]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub target_timeline: Option<u32>,
    /// Recover to the latest readable commit, even if the WAL ring buffer file of a `wal stream` receiver,
    /// which may hold later commits, cannot be read
    #[arg(long)]
    pub accept_loss: bool,
}

impl Targets {
    pub fn options(&self, backup: Option<BackupId>) -> RecoveryTarget {
        let point = (self.target_time.map(Point::Time))
            .or(self.target_lsn.map(Point::Lsn))
            .or(self.target_xid.map(Point::Xid))
            .or(self.target_name.clone().map(Point::Name))
            .or((self.target == Some(Target::Immediate)).then_some(Point::Immediate));
        let (exclusive, timeline) = (self.target_exclusive, self.target_timeline.map(Timeline));
        RecoveryTarget { backup, point, exclusive, timeline, accept_loss: self.accept_loss }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    Latest,
    Immediate,
}

fn lsn(text: &str) -> Result<Lsn, String> {
    text.trim().parse().map_err(|error: pgformat::Error| error.to_string())
}

/// Parses a transaction id. WAL records have only the lower 32 bits of what `pg_current_xact_id()` returns.
fn xid(text: &str) -> Result<u32, &'static str> {
    let number = text.trim().parse::<u64>().ok().map(|number| number as u32);
    let normal_xid = number.filter(|&xid| xid > 2);
    normal_xid.ok_or("expected a transaction's number, as pg_current_xact_id() gives it")
}

fn timeline_range(text: &str) -> Result<RangeInclusive<Timeline>, &'static str> {
    const EXPECTED: &str = "expected a range of timelines, such as 2-5";
    let (first, last) = text.split_once('-').ok_or(EXPECTED)?;
    let timeline = |number: &str| number.parse().map(Timeline).map_err(|_| EXPECTED);
    Ok(timeline(first)?..=timeline(last)?)
}

fn lsn_range(text: &str) -> Result<Range<Lsn>, String> {
    let (start, end) =
        text.split_once('-').ok_or("expected a range of WAL positions, as LSN-LSN")?;
    Ok(lsn(start)?..lsn(end)?)
}
