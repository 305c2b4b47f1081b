//! Starts the filler in the background, and reports on it.

use std::ffi::OsString;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use cluster::Postmaster;
use pgformat::control::XLOG_CONTROL_FILE;
use quietio::{Error, ErrorKind, Result, Wait};
use rustix::fs::OFlags;

use super::state::{LOG, State, is_filling};
use super::{Options, Report, describe_request};
use crate::JobContext;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `pgquiet fill`: starts a filler for the directory, unless one runs or none is needed.
pub fn run(context: &JobContext, options: &Options) -> Result<Report> {
    let directory = &options.directory;
    if !directory.join(XLOG_CONTROL_FILE).exists() {
        return Err(Error::refused(
            format!("{directory:?} is not a data directory, or its restore did not finish"),
            "check -D, or run the restore again",
        ));
    }
    let Some(state) = State::open(directory)? else { return Ok(Report::default()) };
    let backup = state.description.backup;
    if options.repeated_restore.iter().any(|it| describe_request(it) != state.description.request) {
        return Err(Error::refused(
            format!(
                "{directory:?} is being filled from backup {backup}, by a restore with another recovery target or role"
            ),
            "`pgquiet fill` resumes that restore; for this one, name another directory",
        ));
    }
    let resumed = !state.has_filler();
    let server_needs_restart =
        resumed && Postmaster::of(directory)?.is_some_and(|it| it.is_alive());
    if resumed {
        start_filler(context, directory, &options.filler_arguments)?;
    }
    let (mut progress, mut shown_bytes, mut shown_problem) = (None, None, None);
    // A filler that another command has started reports its progress once it has mounted.
    while is_filling(directory) && (options.wait || progress.is_none()) {
        if !state.has_filler() && is_filling(directory) {
            return Err(ended_early(&state, 0));
        }
        progress = state.progress().or(progress);
        if let Some(now) = progress.as_ref().filter(|_| options.wait) {
            match shown_bytes.replace(now.unfilled_bytes) {
                None => context.observer.phase("filling", Some(now.unfilled_bytes)),
                Some(before) => context.observer.advance(before.saturating_sub(now.unfilled_bytes)),
            }
            if std::mem::replace(&mut shown_problem, now.problem.clone()) != now.problem {
                now.problem.iter().for_each(|problem| context.observer.warn(problem));
            }
        }
        if options.wait || progress.is_none() {
            context.interrupt().sleep(POLL_INTERVAL)?;
        }
    }
    Ok(Report {
        resumed,
        server_needs_restart,
        progress: progress.filter(|_| is_filling(directory)),
    })
}

/// Starts a filler that outlives this process and its terminal, and returns when a server can start.
pub(crate) fn start_filler(
    context: &JobContext,
    directory: &Path,
    arguments: &[OsString],
) -> Result<()> {
    let Some(state) = State::open(directory)? else { return Ok(()) };
    let log = state.open_file(LOG, OFlags::WRONLY | OFlags::APPEND)?;
    let log_start = log.metadata().map_or(0, |it| it.len());
    let mut command = Command::new(&context.program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    // SAFETY: the closure only makes a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut filler = command.spawn().map_err(Error::file("run", &context.program))?;
    let _wait = Wait::begin("the filler to mount the databases' folders");
    // The filler prints a line once it has mounted.
    if filler.stdout.take().expect("it is piped").read_exact(&mut [0]).is_ok() {
        return Ok(());
    }
    let _ = filler.wait();
    if is_filling(directory) { Err(ended_early(&state, log_start)) } else { Ok(()) }
}

fn ended_early(state: &State, log_start: u64) -> Error {
    let read = |mut log: std::fs::File| {
        log.seek(SeekFrom::Start(log_start)).and_then(|_| io::read_to_string(log)).ok()
    };
    let logged = state.open_file(LOG, OFlags::RDONLY).ok().and_then(read).unwrap_or_default();
    let lines = Vec::from_iter(logged.lines().map(|line| format!("\n  {line}")));
    Error::new(
        ErrorKind::Failed,
        format!(
            "the filler of {:?} has ended, and the server cannot run until the fill is resumed{}",
            state.data_directory,
            lines[lines.len().saturating_sub(10)..].concat()
        ),
        "run the same command again, or `pgquiet fill`",
    )
}
