//! Mounts a data directory's filling directories, and fetches what is read through the mounts.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use filler::{Filler, Mounts, Priority};
use quietio::{BufferPool, Error, Result};
use repo::{BackupReader, BackupRecord, Repository};
use rustix::fs::OFlags;

use super::backup_files::BackupFiles;
use super::state::{JOURNAL, REPLAYED_PAGES, State};
use crate::JobContext;

/// How many threads fetch with each priority. They mostly wait if the repository is remote.
const THREADS: [(Priority, usize); 2] = [(Priority::Demand, 12), (Priority::ReadAhead, 6)];
/// `pgquiet fill` holds the journal's lock for a moment, to see whether a filler runs.
const LOCK_ATTEMPTS: u32 = 20;

pub(super) struct Mounted<'a> {
    pub filler: &'a Filler,
    pub mounts: &'a Mounts,
    pub files: &'a BackupFiles<'a>,
}

/// Runs `body` while a directory that a restore has left unfilled can be used. Only what is read is filled.
pub(crate) fn while_mounted<T>(
    context: &JobContext,
    (repository, record): (&Repository, &BackupRecord),
    data_directory: &Path,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let state = State::open(data_directory)?.expect("the restore has just written the state");
    let journal = lock_journal(context, &state)?;
    mount(context, BackupReader::new(repository, record), (&state, journal), false, |_| body())
}

/// Undoes what a killed filler has done to keep a server out, so that the data directory can be deleted.
pub(crate) fn release_directories(data_directory: &Path) {
    State::open(data_directory).into_iter().flatten().for_each(|it| it.release_directories());
}

pub(super) fn lock_journal(context: &JobContext, state: &State) -> Result<File> {
    let journal = state.open_file(JOURNAL, OFlags::RDWR)?;
    for _ in 0..LOCK_ATTEMPTS {
        match journal.try_lock() {
            Ok(()) => return Ok(journal),
            Err(TryLockError::Error(cause)) => {
                return Err(Error::file("lock", &state.path_of(JOURNAL))(cause));
            }
            Err(TryLockError::WouldBlock) => {
                context.interrupt().sleep(Duration::from_millis(50))?
            }
        }
    }
    Err(Error::refused(
        format!("another process is filling {:?}", state.data_directory),
        "`pgquiet fill` shows its progress",
    ))
}

pub(super) fn mount<T>(
    context: &JobContext,
    backup: BackupReader<'_>,
    (state, journal): (&State, File),
    reserves_space: bool,
    body: impl FnOnce(Mounted<'_>) -> Result<T>,
) -> Result<T> {
    let files = &BackupFiles::read(backup)?;
    let options = filler::Options {
        data_directory: &state.data_directory,
        directories: &state.description.directories,
        journal,
        window: Arc::clone(context.workers.pacer.window()),
        reserves_space,
    };
    let (filler, pool) = (&Filler::open(options, files.paths_and_sizes())?, &BufferPool::new(1));
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(filler);
        for priority in THREADS.into_iter().flat_map(|(it, count)| std::iter::repeat_n(it, count)) {
            let observer = &*context.observer;
            scope.spawn(move || filler.serve_fetches(priority, &mut files.source(pool), observer));
        }
        let mounts = &Mounts::new(filler)?;
        scope.spawn(|| prefetch_replayed_pages(filler, state, backup.record.cluster.block_size));
        body(Mounted { filler, mounts, files })
    })
}

struct StopOnDrop<'a>(&'a Filler);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Replay would otherwise wait for these pages one at a time.
fn prefetch_replayed_pages(filler: &Filler, state: &State, page_bytes: u32) -> Option<()> {
    let text =
        std::io::read_to_string(state.open_file(REPLAYED_PAGES, OFlags::RDONLY).ok()?).ok()?;
    for (offset, path) in serde_json::from_str::<Vec<(u64, &Path)>>(&text).ok()? {
        filler.prefetch(path, offset..offset.saturating_add(page_bytes.into()));
    }
    Some(())
}
