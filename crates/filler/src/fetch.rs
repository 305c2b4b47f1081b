//! Fetches the blocks that the server waits for, or will soon read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use quietio::{FRAME_BYTES, FileRange, Interrupt, Observer, Result};
use rustix::io::Errno;

use crate::partial_file::PartialFile;

/// How long a read waits for a repository that does not answer. Not even SIGKILL ends a process that waits for a
/// FUSE request, so there must be a limit.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A file that has been read in order for this long is taken to be scanned.
const SCAN_BYTES: u64 = 64 << 10;
const READ_AHEAD_FRAMES: u64 = 8;
const MAX_QUEUED_READ_AHEAD: usize = 64;

/// Reads the backup's files for one thread.
pub trait Source {
    /// Returns checked bytes of the file with this number, and their range. That is `wanted`, together with
    /// whatever else of the same frame costs nothing more to read.
    fn read(&mut self, file: u32, wanted: FileRange) -> Result<(FileRange, &[u8])>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// Blocks for which a read waits.
    Demand,
    ReadAhead,
}

/// An open file of a filling directory. All who have the file open through the mount share one.
pub(crate) struct OpenFile {
    pub file: Arc<File>,
    /// `None` if the file had no holes when it was opened.
    pub partial: Option<Arc<PartialFile>>,
    last_read_end: AtomicU64,
    scanned_bytes: AtomicU64,
}

impl OpenFile {
    pub fn new(file: File, partial: Option<Arc<PartialFile>>) -> Arc<Self> {
        let (last_read_end, scanned_bytes) = Default::default();
        Arc::new(OpenFile { file: Arc::new(file), partial, last_read_end, scanned_bytes })
    }

    pub fn set_len(&self, size: u64) -> io::Result<()> {
        let OpenFile { file, partial, .. } = self;
        partial.as_ref().map_or_else(|| file.set_len(size), |it| it.set_len(file, size))
    }
}

struct Request {
    file: Arc<OpenFile>,
    range: FileRange,
    /// Who waits for the outcome, and since when.
    reader: Option<(Sender<io::Result<()>>, Instant)>,
}

pub(crate) struct Fetcher {
    demand: (Sender<Request>, Receiver<Request>),
    read_ahead: (Sender<Request>, Receiver<Request>),
    pub waiting_reads: AtomicUsize,
    /// Raised when the fetching threads are to end.
    pub stop: Interrupt,
}

impl Fetcher {
    pub fn new() -> Self {
        let (waiting_reads, stop) = Default::default();
        let read_ahead = bounded(MAX_QUEUED_READ_AHEAD);
        Fetcher { demand: crossbeam_channel::unbounded(), read_ahead, waiting_reads, stop }
    }

    /// Returns when every block that `bytes` touch is filled.
    pub fn fill(&self, file: &Arc<OpenFile>, bytes: Range<u64>) -> io::Result<()> {
        for range in file.partial.iter().flat_map(|it| it.unfilled_ranges(bytes.clone())) {
            let (reply, outcome) = bounded(1);
            let reader = Some((reply, Instant::now()));
            self.waiting_reads.fetch_add(1, Relaxed);
            let _ = self.demand.0.send(Request { file: Arc::clone(file), range, reader });
            let outcome = loop {
                match outcome.recv_timeout(POLL_INTERVAL) {
                    Err(error) if error.is_timeout() && self.stop.check().is_ok() => {}
                    outcome => break outcome.unwrap_or(Err(Errno::IO.into())),
                }
            };
            self.waiting_reads.fetch_sub(1, Relaxed);
            outcome?;
        }
        Ok(())
    }

    /// Notes a read, and has the next frames fetched if it is part of a scan.
    pub fn read_ahead(&self, file: &Arc<OpenFile>, read: Range<u64>) {
        const FRAME: u64 = FRAME_BYTES as u64;
        let Some(partial) = file.partial.as_ref().filter(|it| it.unfilled_bytes() > 0) else {
            return;
        };
        // Parallel workers and asynchronous reads take a scan's blocks a little out of order.
        if file.last_read_end.swap(read.end, Relaxed).abs_diff(read.start) > FRAME / 2 {
            return file.scanned_bytes.store(0, Relaxed);
        }
        if file.scanned_bytes.fetch_add(read.end - read.start, Relaxed) < SCAN_BYTES {
            return;
        }
        let first = read.start / FRAME;
        for start in (first..=first + READ_AHEAD_FRAMES).map(|frame| frame * FRAME) {
            if partial.frame_at(start).is_some_and(|it| !it.is_read_ahead.swap(true, Relaxed)) {
                for range in partial.unfilled_ranges(start..start + FRAME) {
                    let file = Arc::clone(file);
                    let _ = self.read_ahead.0.try_send(Request { file, range, reader: None });
                }
            }
        }
    }

    /// Has the blocks that `bytes` touch fetched soon. Waits while too many other blocks are to be.
    pub fn prefetch(&self, file: &Arc<OpenFile>, bytes: Range<u64>) {
        for range in file.partial.iter().flat_map(|it| it.unfilled_ranges(bytes.clone())) {
            let mut request = Request { file: Arc::clone(file), range, reader: None };
            while self.stop.check().is_ok()
                && let Err(unsent) = self.read_ahead.0.send_timeout(request, POLL_INTERVAL)
            {
                request = unsent.into_inner();
            }
        }
    }

    pub fn serve(&self, priority: Priority, source: &mut dyn Source, observer: &dyn Observer) {
        let queue = if priority == Priority::Demand { &self.demand.1 } else { &self.read_ahead.1 };
        while self.stop.check().is_ok() {
            let Ok(request) = queue.recv_timeout(POLL_INTERVAL) else { continue };
            let mut outcome = request.fetch(source);
            let Some((reply, since)) = &request.reader else { continue };
            while outcome.as_ref().is_err_and(|it| !it.is_damage())
                && since.elapsed() < MAX_WAIT
                && self.stop.sleep(RETRY_INTERVAL).is_ok()
            {
                outcome = request.fetch(source);
            }
            let _ = reply.send(outcome.unwrap_or_else(|error| {
                observer.warn(&format!("a read of the server's has failed: {error}"));
                Err(Errno::IO.into())
            }));
        }
    }
}

impl Request {
    /// The outer error is the source's, and the inner one the disk's.
    fn fetch(&self, source: &mut dyn Source) -> Result<io::Result<()>> {
        let (OpenFile { file, partial, .. }, FileRange { offset, length, .. }) =
            (&*self.file, self.range);
        let partial = partial.as_ref().expect("only a partial file has unfilled blocks");
        let _fetching = partial.frame_at(offset).map(|frame| frame.fetching.lock());
        let Some(wanted) = partial.unfilled_ranges(offset..offset + length as u64).next() else {
            return Ok(Ok(()));
        };
        let (range, bytes) = source.read(partial.number, wanted)?;
        // These blocks stay in the page cache for the server, so they do not go through the write window.
        Ok(partial.fill(range, bytes, |bytes, offset| {
            file.write_all_at(bytes, offset)?;
            quietio::start_write_back(file, offset, bytes.len() as u64)
        }))
    }
}
