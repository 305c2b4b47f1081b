//! `open`: runs a command against a temporary server that has recovered a backup.
//!
//! With FUSE, only the pages that the server reads are restored.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use quietio::Result;

use crate::drill::job::{self, Job};
use crate::drill::restored::{RestoredCopy, find_database};
use crate::drill::server::TemporaryServer;
use crate::drill::{DEFAULT_DATABASE, ServerOptions};
use crate::restore::PlannedRecovery;
use crate::{JobContext, OpenRepository, fill, programs};

#[derive(Default)]
pub struct Options {
    pub server: ServerOptions,
    /// The database to connect to. `None` means [`DEFAULT_DATABASE`], or any other if there is no such database.
    pub database: Option<String>,
    /// A program and its arguments. Empty means psql.
    pub command: Vec<OsString>,
}

/// Calls `opened` just before the command starts. Returns the command's exit code, as a shell gives it.
pub fn run(
    context: &JobContext,
    repository: &OpenRepository,
    options: &Options,
    opened: impl Fn(&PlannedRecovery),
) -> Result<u8> {
    repository.require_identity()?;
    let is_lazy = filler::check_availability()
        .inspect_err(|it| {
            context.observer.note(&format!("restoring in full, since {}", it.message))
        })
        .is_ok();
    let open = |job: &Job<'_>| {
        let major = job.record.cluster.major;
        let programs = programs::find(job.options.programs.as_deref(), major, "psql")?;
        let restored = match is_lazy {
            true => RestoredCopy::restore_unfilled(job)?,
            false => RestoredCopy::restore(job, None)?,
        };
        let run = || run_command(job, &restored, &programs, options, || opened(job.planned));
        match is_lazy {
            true => {
                fill::while_mounted(context, (repository, job.record), &restored.directory, run)
            }
            false => run(),
        }
    };
    Ok(job::run(context, repository, &options.server, open)?.1.report)
}

fn run_command(
    job: &Job<'_>,
    restored: &RestoredCopy<'_>,
    programs: &Path,
    options: &Options,
    opened: impl FnOnce(),
) -> Result<u8> {
    let mut server = TemporaryServer::recover(job, restored, programs, &[])?;
    let databases = restored.databases(job.record.cluster.major)?;
    let database = match &options.database {
        Some(name) => find_database(&databases, name)?,
        None => find_database(&databases, DEFAULT_DATABASE)
            .or_else(|error| databases.iter().rfind(|it| it.may_connect).ok_or(error))?,
    };
    server.open(database)?;

    let mut command = Command::new(options.command.first().map_or("psql".as_ref(), |it| &**it));
    command.args(options.command.iter().skip(1));
    server.connect_from_anywhere(&mut command, database);
    opened();
    let status = restored.launcher.run_in_foreground(&mut command)?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
