//! The flags of `restore` and `fill`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use jobs::restore::TargetAction::{self, Pause, Promote, Shutdown};
use repo::BackupId;

use super::shared::{Common, Reading, Yielding, file, one_of};
use super::wal;

const TARGET_ACTIONS: [(&str, TargetAction); 3] =
    [("promote", Promote), ("pause", Pause), ("shutdown", Shutdown)];

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub reading: Reading,
    /// The new data directory: absent, empty, or left by an unfinished restore
    #[arg(long, short = 'D', alias = "pgdata", value_name = "DIR")]
    pub directory: PathBuf,
    /// The backup to restore [default: the newest that can reach the recovery target]
    #[arg(long, value_name = "ID")]
    pub backup: Option<BackupId>,
    /// Relocate the tablespace that was in directory OLD to NEW; write \= for an = in a path
    #[arg(long, short = 'T', value_name = "OLD=NEW", value_parser = OsStringValueParser::new().try_map(tablespace_mapping))]
    pub tablespace_mapping: Vec<(PathBuf, PathBuf)>,
    /// Overwrite a stopped data directory of the same cluster, writing only the pages that differ. Deletes
    /// whatever the backup lacks, but saves commits that were never archived in a directory under pg_wal
    #[arg(long)]
    pub delta: bool,
    /// If the repository is too damaged for a whole restore, restore all that is readable, name what is lost, and
    /// exit 3; the server raises an error when it reads a lost page
    #[arg(long, conflicts_with_all = ["delta", "dry_run"])]
    pub salvage: bool,
    /// Return as soon as the server can start, and restore the databases' files while it runs; needs FUSE. The
    /// same command resumes that after a crash
    #[arg(long, conflicts_with_all = ["delta", "salvage"])]
    pub instant: bool,
    /// Be the process that fills the directory
    #[arg(long, hide = true, requires = "instant")]
    pub serve: bool,
    /// Restore a replacement for the production server, which archives WAL and runs logical replication
    /// subscriptions [default: restore an isolated copy, which does neither]
    #[arg(long)]
    pub production: bool,
    /// Make a replica, which starts as a standby instead of promoting
    #[arg(long)]
    pub standby: bool,
    /// Let a restored copy (one made without --production) archive WAL as the server that was backed up did
    #[arg(long)]
    pub archive: bool,
    /// A setting for the restored server; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// The user who will run the server, when root restores [default: the directory's owner, else the owner
    /// of the data directory that was backed up]
    #[arg(long, value_name = "USER")]
    pub owner: Option<String>,
    /// The folder of the PostgreSQL programs that will run the server, against which its settings and libraries
    /// are checked [default: on PATH, or where packages install them]
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub pg_bin: Option<PathBuf>,
    /// Only warn about files, libraries and locales that this host lacks, and change no setting for its sake; for
    /// a server that will run on another host or in another container
    #[arg(long)]
    pub no_host_check: bool,
    /// Make every check and show what would be restored, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub targets: wal::Targets,
    /// What the server does at the recovery target [default: promote, or pause with --standby]
    #[arg(long, value_parser = one_of(TARGET_ACTIONS), help_heading = "Recovery target")]
    pub target_action: Option<TargetAction>,
    #[command(flatten)]
    pub yielding: Yielding,
}

#[derive(Args)]
pub struct Fill {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub reading: Reading,
    /// The data directory that `restore --instant` made
    #[arg(long, short = 'D', alias = "directory", value_name = "DIR")]
    pub pgdata: PathBuf,
    /// Return only when the directory has been filled
    #[arg(long)]
    pub wait: bool,
    /// Be the process that fills the directory
    #[arg(long, hide = true)]
    pub serve: bool,
    #[command(flatten)]
    pub yielding: Yielding,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = assignment(text)?;
    jobs::restore::check_setting(&name).map(|()| (name, value))
}

/// Parses the NAME=VALUE of --set.
pub(super) fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected a server setting as NAME=VALUE")?;
    let (name, value) = (name.trim(), value.trim());
    let is_identifier = |part: &str| {
        part.starts_with(|first: char| !first.is_ascii_digit())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    if !name.splitn(2, '.').all(is_identifier) {
        return Err("expected a setting's name before the =");
    }
    // The value in --set NAME=VALUE may be in single quotes, as in postgresql.conf.
    let unquoted = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    Ok((name.into(), unquoted.map_or(value.into(), |inner| inner.replace("''", "'"))))
}

pub(super) fn tablespace_mapping(text: OsString) -> Result<(PathBuf, PathBuf), &'static str> {
    let mut sides = vec![Vec::new()];
    let mut bytes = text.as_bytes().iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte == b'=' {
            sides.push(Vec::new());
        } else if let Some(side) = sides.last_mut() {
            side.push(bytes.next_if(|&next| (byte, next) == (b'\\', b'=')).unwrap_or(byte));
        }
    }
    match <[_; 2]>::try_from(sides) {
        Ok(sides) if sides.iter().all(|side| !side.is_empty()) => {
            Ok(sides.map(|side| PathBuf::from(OsString::from_vec(side))).into())
        }
        _ => Err(
            r"invalid tablespace mapping format: expected OLD=NEW, with \= for an = inside a path",
        ),
    }
}
