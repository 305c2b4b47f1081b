//! `repair`: rebuilds a cluster's damaged pages from a backup and the WAL, and puts them back.
//!
//! A check finds the damage. The WAL since a backup is then read once or twice (`wal_source`): `survey` learns what
//! happened to each relation, and `rebuild` hands the records of the suspect pages to a scratch server (`replay`).
//! `plan` decides which pages may go back, and `offline` or `online` writes them. docs/repair.md gives the reasons
//! why a rebuilt page is right.

mod alarms;
mod apply;
mod damage;
mod files;
mod job;
mod maps;
mod offline;
mod online;
mod plan;
mod progress;
mod rebuild;
pub(crate) mod reindex;
mod replay;
mod report;
mod run;
mod survey;
mod wal_source;

use std::path::PathBuf;
use std::time::Duration;

pub use damage::Owner;
pub use report::{ForkReport, IndexReport, Outcome, Refusal, Report};
pub use run::run;

pub struct Options {
    /// The cluster, and the part of it in which to look for damage.
    pub check: integrity::Options,
    /// Whether to rebuild the pages, but change nothing.
    pub dry_run: bool,
    /// How long to keep trying to lock one relation.
    pub lock_timeout: Duration,
    /// The folder of PostgreSQL's programs. `None` takes those that last ran the cluster, or else searches.
    pub programs: Option<PathBuf>,
    /// The folder in which the scratch server's directory is made. `None` means /var/tmp.
    pub scratch: Option<PathBuf>,
}
