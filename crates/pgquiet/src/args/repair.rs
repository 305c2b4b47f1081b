//! The flags of `repair`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::Connection;
use super::shared::{CONNECTION, Common, Pacing, file, object_name};
use crate::units;

#[derive(Args)]
pub struct Repair {
    #[command(flatten)]
    pub common: Common,
    /// The data directory; needed for a stopped cluster, or if pgquiet sees the directory at another path
    /// than the server reports
    #[arg(long, short = 'D')]
    pub pgdata: Option<PathBuf>,
    /// Repair only this database; may be repeated [default: all]
    #[arg(long, value_name = "NAME", value_parser = object_name())]
    pub database: Vec<String>,
    /// Repair only this relation, with its partitions, indexes and TOAST table; may be repeated
    #[arg(long, value_name = "NAME", value_parser = object_name())]
    pub relation: Vec<String>,
    /// Rebuild the pages and show the plan, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to keep trying to lock each damaged relation of a running server
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "1min")]
    pub lock_timeout: Duration,
    /// The folder of PostgreSQL's programs [default: those that last ran the cluster]
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub pg_bin: Option<PathBuf>,
    /// The folder for the temporary server that rebuilds the pages [default: /var/tmp]
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub scratch: Option<PathBuf>,
    #[command(flatten, next_help_heading = CONNECTION)]
    pub connection: Connection,
    #[command(flatten)]
    pub pacing: Pacing,
}
