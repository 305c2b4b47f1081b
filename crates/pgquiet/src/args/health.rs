//! The flags of `status` and `doctor`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use jobs::Location;
use jobs::health::{Limits, Options, ServerOptions};
use quietio::{Interrupt, Result};

use super::Connection;
use super::shared::{CONNECTION, Common, KeyFiles, Source, file, location};
use crate::units;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub common: Common,
    /// Report on every cluster in pgquiet.toml, one line each, worst first
    #[arg(long)]
    pub all: bool,
    /// With --all, report a cluster as unknown if examining it takes longer than this
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "30s")]
    pub timeout: Duration,
    /// The one cluster that a child process of `status --all` examines
    #[arg(long, hide = true, requires = "all")]
    pub only_cluster: Option<String>,
    /// Also write the metrics to this file, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", value_parser = file())]
    pub prometheus: Option<PathBuf>,
    #[command(flatten)]
    pub checks: HealthChecks,
}

/// What `status --all` takes from the command line and pgquiet.toml.
pub struct StatusOfAll {
    /// The command line without the program's name.
    pub arguments: Vec<OsString>,
    pub json: bool,
    pub prometheus: Option<PathBuf>,
    /// Each cluster's name, with its settings or what is wrong with them.
    pub clusters: Vec<(String, std::result::Result<Status, String>)>,
}

#[derive(Args)]
pub struct Doctor {
    /// The repository: a folder, or an s3://, gs:// or az:// URL
    #[arg(long, value_parser = location())]
    pub repo: Option<Location>,
    #[command(flatten)]
    pub keys: KeyFiles,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// The data directory, if pgquiet sees it at another path than the server reports
    #[arg(long, short = 'D')]
    pub pgdata: Option<PathBuf>,
    /// How backups read the cluster's files
    #[arg(long, value_enum, default_value = "auto")]
    pub source: Source,
    #[command(flatten)]
    pub checks: HealthChecks,
}

#[derive(Args)]
pub struct HealthChecks {
    /// Report a problem if the newest backup is older than this
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = format!("{}h", Limits::default().backup_age.as_secs() / 3600))]
    pub max_age: Duration,
    /// Report a problem if no restore test (`pgquiet drill`) has passed within this time [default: a drill or a verify must
    /// pass every 14 days]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub max_drill_age: Option<Duration>,
    /// Report a problem if no `pgquiet verify` has passed within this time [default: a drill or a verify must pass every 14
    /// days]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub max_verify_age: Option<Duration>,
    /// Report a problem if the latest time to which the repository can recover is older than this; on an idle
    /// server that time does not advance
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub max_wal_age: Option<Duration>,
    /// Report a problem if more WAL than this is not yet in the repository, is retained by a replication
    /// slot, or waits for the archiver
    #[arg(long, value_name = "SIZE", value_parser = units::size, default_value = format!("{}GB", Limits::default().wal_lag_bytes >> 30))]
    pub max_wal_lag: u64,
    /// Report a problem if a second repository that `pgquiet copy --follow` fills is further behind than this
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = format!("{}min", Limits::default().copy_lag.as_secs() / 60))]
    pub max_copy_lag: Duration,
    /// The replication slot that `pgquiet wal stream` uses; report a problem if the slot is missing [default:
    /// any slot whose name begins with pgquiet]
    #[arg(long, short = 'S', value_name = "NAME")]
    pub slot: Option<String>,
    /// Do not report a `wal stream` receiver whose WAL ring buffer file cannot be read from this host, where a
    /// restore therefore needs --accept-loss too
    #[arg(long)]
    pub accept_loss: bool,
    /// Examine only the repository, without connecting to a server
    #[arg(long)]
    pub no_server: bool,
    #[command(flatten, next_help_heading = CONNECTION)]
    pub connection: Connection,
}

impl HealthChecks {
    /// Returns the options of `pgquiet status` or `pgquiet doctor`. `is_named` is true if the user chose the
    /// server to examine, and false if libpq's default is used.
    pub fn options(&self, is_named: bool, interrupt: &Interrupt) -> Result<Options> {
        let target = (!self.no_server).then(|| self.connection.target(interrupt)).transpose()?;
        let limits = Limits {
            backup_age: self.max_age,
            drill_age: self.max_drill_age,
            verify_age: self.max_verify_age,
            recovery_age: self.max_wal_age,
            wal_lag_bytes: self.max_wal_lag,
            copy_lag: self.max_copy_lag,
            accept_loss: self.accept_loss,
        };
        let slot = self.slot.clone();
        let server = target.map(|target| ServerOptions { target, is_named, slot });
        Ok(Options { limits, server })
    }
}
