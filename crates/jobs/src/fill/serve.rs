//! The filler's process, from mounting to the closing of the last descriptor.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use pgformat::config::setting_line;
use quietio::{Error, Result};
use repo::BackupReader;
use rustix::fs::{Mode, OFlags};

use super::mounting::{Mounted, lock_journal, mount};
use super::state::{Progress, State, is_filling};
use super::{SYNC_METHOD, background};
use crate::restore::SETTINGS_FILE;
use crate::{JobContext, OpenRepository};

/// How often what has been filled is made durable, and the progress is reported.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// How many of the last reports the time left is estimated from.
const RATE_REPORTS: usize = 30;
const LEASE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Fills a data directory, if `restore --instant` has left it unfilled. Calls `mounted` when a server can start
/// there. Returns when the directory is a plain one, and no file is open through the mounts any more.
pub fn serve(
    context: &JobContext,
    repository: &OpenRepository,
    directory: &Path,
    mounted: impl FnOnce(),
) -> Result<()> {
    let Some(state) = &State::open(directory)? else { return Ok(()) };
    let (journal, id) = (lock_journal(context, state)?, state.description.backup);
    let make_plain = || {
        // A failure costs only speed, and the server may have been given another file meanwhile.
        let _ = comment_out_sync_method(&state.data_directory);
        state.remove()
    };
    // The lease is left alone, since the directory that was copied may still need it.
    if state.has_nothing_to_fill() {
        return make_plain();
    }
    state.keep_out_pg_rewind()?;
    repository.require_identity()?;
    let lease = repository.lease(&[id], &*context.observer);
    let record = repository.backup_list()?.choose(Some(id))?.record()?.clone();
    // The filler's own lease protects the backup for as long as it runs, or else it has just warned.
    let extend_lease =
        || state.description.lease.map(|lease| repository.extend_lease_for_fill(lease, id));
    extend_lease();
    let backup = BackupReader::new(repository, &record);
    mount(context, backup, (state, journal), true, |mounts| {
        let problem = &Mutex::default();
        let mut reporter = Reporter::new(state, &mounts, problem);
        reporter.report();
        mounted();
        std::thread::scope(|scope| {
            let (filling, filled) = mpsc::channel();
            let mounts = &mounts;
            scope
                .spawn(move || filling.send(background::fill_all(context, state, mounts, problem)));
            scope.spawn(|| {
                while context.interrupt().sleep(LEASE_INTERVAL).is_ok()
                    && is_filling(&state.data_directory)
                {
                    extend_lease();
                }
            });
            let finish = || {
                sync_until_finished(context, &mut reporter, &filled)?;
                make_plain()?;
                drop(lease);
                state.description.lease.into_iter().for_each(|it| drop(repository.end_lease(it)));
                while !mounts.mounts.have_ended()
                    && context.interrupt().sleep(POLL_INTERVAL).is_ok()
                {}
                Ok(())
            };
            let outcome = finish();
            // This ends the other threads. Even after success, one may be waiting to retry a file that was dropped.
            context.interrupt().raise();
            outcome
        })
    })
    .inspect_err(|_| {
        // The mounts and the lease would otherwise outlast a data directory that the user is deleting.
        if state.is_deleted() {
            state.release_directories();
            state.description.lease.into_iter().for_each(|it| drop(repository.end_lease(it)));
        }
    })
    .map_err(|error: Error| {
        error.explain_interruption("the fill was stopped", "run `pgquiet fill` to resume it")
    })
}

fn sync_until_finished(
    context: &JobContext,
    reporter: &mut Reporter<'_>,
    filled: &Receiver<Result<()>>,
) -> Result<()> {
    let Reporter { state, mounted: &Mounted { filler, .. }, problem, .. } = *reporter;
    loop {
        match filled.recv_timeout(SYNC_INTERVAL) {
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                context.interrupt().sleep(POLL_INTERVAL)?
            }
            _ => context.interrupt().check()?,
        }
        if !is_filling(&state.data_directory) {
            let problem = format!("{:?} has been moved or removed", state.data_directory);
            return Err(Error::refused(
                problem,
                "if it was moved, run `pgquiet fill` on its new path",
            ));
        }
        match filler.sync() {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) if filler.has_failed() => return Err(error),
            Err(error) => *problem.lock().expect("poisoned mutex") = Some(error.to_string()),
        }
        reporter.report();
    }
}

struct Reporter<'a> {
    state: &'a State,
    mounted: &'a Mounted<'a>,
    problem: &'a Mutex<Option<String>>,
    total_bytes: u64,
    /// The times and the unfilled bytes of the last reports.
    recent: VecDeque<(Instant, u64)>,
}

impl<'a> Reporter<'a> {
    fn new(state: &'a State, mounted: &'a Mounted<'a>, problem: &'a Mutex<Option<String>>) -> Self {
        let total_bytes = mounted.files.paths_and_sizes().map(|(_, size)| size).sum();
        Reporter { state, mounted, problem, total_bytes, recent: VecDeque::new() }
    }

    fn report(&mut self) {
        let (total_bytes, unfilled) = (self.total_bytes, self.mounted.filler.unfilled_bytes());
        self.recent.truncate(RATE_REPORTS);
        let estimate = |&(then, before): &(Instant, u64)| {
            let rate = before.saturating_sub(unfilled) as f64 / then.elapsed().as_secs_f64();
            (rate > 0.0).then(|| (unfilled as f64 / rate).ceil() as u64)
        };
        let seconds_left = self.recent.back().and_then(estimate);
        self.recent.push_front((Instant::now(), unfilled));
        let problem = self.problem.lock().expect("poisoned mutex").clone();
        let unfilled_bytes = unfilled.min(total_bytes);
        self.state.write_progress(&Progress { total_bytes, unfilled_bytes, seconds_left, problem });
    }
}

/// The line is overwritten in place, since replacing the file could undo a concurrent ALTER SYSTEM.
fn comment_out_sync_method(data_directory: &Path) -> std::io::Result<()> {
    let (path, flags) = (data_directory.join(SETTINGS_FILE), OFlags::RDWR | OFlags::NOFOLLOW);
    let (mut file, mut text) =
        (File::from(rustix::fs::open(path, flags, Mode::empty())?), Vec::new());
    file.read_to_end(&mut text)?;
    let line = setting_line(SYNC_METHOD.0, SYNC_METHOD.1);
    let Some(start) = text.windows(line.len()).rposition(|it| it == line.as_bytes()) else {
        return Ok(());
    };
    file.write_all_at(b"#", start as u64)?;
    file.write_all_at(&vec![b' '; line.len() - 2], start as u64 + 1)?;
    file.sync_all()
}
