//! The flags of `drill` (a restore test), `open` and `extract`, which recover a backup in a temporary server.

use std::path::PathBuf;

use clap::Args;
use repo::BackupId;

use super::shared::object_name;
use super::shared::{Common, Reading, RepositoryArgs, Yielding, file};
use super::wal::Targets;

#[derive(Args)]
pub struct Drill {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub reading: Reading,
    /// SQL to test the recovered server with: it must succeed, and return no row that is just false or null;
    /// may be repeated
    #[arg(long, value_name = "SQL")]
    pub query: Vec<String>,
    /// The database in which the --query statements run
    #[arg(long, value_name = "NAME", default_value = jobs::drill::DEFAULT_DATABASE, value_parser = object_name())]
    pub database: String,
    /// Do not run amcheck on the tables and indexes that match this psql-style pattern; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = object_name())]
    pub no_amcheck: Vec<String>,
    #[command(flatten)]
    pub private: TemporaryServer,
}

#[derive(Args)]
pub struct Open {
    #[command(flatten)]
    pub repository: RepositoryArgs,
    #[command(flatten)]
    pub reading: Reading,
    /// The database to connect to, by the name that it had at the recovery target [default: postgres]
    #[arg(long, value_name = "NAME", value_parser = object_name())]
    pub database: Option<String>,
    /// The command to run, with PGHOST, PGUSER and PGDATABASE set for the temporary server [default: psql]
    #[arg(last = true)]
    pub command: Vec<std::ffi::OsString>,
    #[command(flatten)]
    pub private: TemporaryServer,
}

#[derive(Args)]
pub struct Extract {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub reading: Reading,
    /// The database to dump from, by the name that it had at the recovery target
    #[arg(long, value_name = "NAME", value_parser = object_name())]
    pub database: String,
    /// The table to dump, with its schema if that is needed; may be repeated [default: the whole database, unless
    /// --schema is given]
    #[arg(long, short, value_name = "NAME", value_parser = object_name())]
    pub table: Vec<String>,
    /// A schema to dump whole; may be repeated
    #[arg(long, short = 'n', value_name = "NAME", value_parser = object_name())]
    pub schema: Vec<String>,
    /// The new dump file: plain SQL if its name ends in .sql, else pg_dump's custom format
    #[arg(long, short, value_name = "FILE", value_parser = file())]
    pub output: PathBuf,
    #[command(flatten)]
    pub private: TemporaryServer,
}

#[derive(Args)]
pub struct TemporaryServer {
    /// The backup to recover from [default: the newest that can reach the recovery target]
    #[arg(long, value_name = "ID")]
    pub backup: Option<BackupId>,
    /// The folder of PostgreSQL's programs, of the backup's version [default: where packages install them, or
    /// on PATH]
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub pg_bin: Option<PathBuf>,
    /// The folder for the temporary copy of the cluster [default: the repository's folder if the backup can
    /// be cloned (reflinked) there, else /var/tmp]
    #[arg(long, value_name = "DIR", value_parser = file())]
    pub scratch: Option<PathBuf>,
    /// A setting for the temporary server, which takes only a few settings from the backup's configuration
    /// files; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// The user who runs the temporary server, when root runs this command [default: the owner of the data
    /// directory that was backed up]
    #[arg(long, value_name = "USER")]
    pub owner: Option<String>,
    #[command(flatten)]
    pub targets: Targets,
    #[command(flatten)]
    pub yielding: Yielding,
}

impl TemporaryServer {
    pub fn options(&self) -> jobs::drill::ServerOptions {
        jobs::drill::ServerOptions {
            target: self.targets.options(self.backup),
            scratch: self.scratch.clone(),
            programs: self.pg_bin.clone(),
            owner: self.owner.clone(),
            settings: self.set.clone(),
        }
    }
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = super::restore::assignment(text)?;
    jobs::drill::check_setting(&name).map(|()| (name, value))
}
