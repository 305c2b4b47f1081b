//! Reads an object over a network, from prefetched ranges where possible and otherwise with a new request.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use bytes::Bytes;
use jiff::Timestamp;
use quietio::Buffer;

use crate::{Error, Object, PrefetchGuard, Result};

/// Opening an object fetches this many bytes from its end. That covers the whole of a small metadata object,
/// and the index at the end of most larger objects.
pub(crate) const TAIL_BYTES: u64 = 256 << 10;
/// The largest prefetch request. The size is large enough to justify the price of a request, and small enough
/// to spread a range over several connections.
pub(crate) const REQUEST_BYTES: u64 = 8 << 20;
const KEPT_MISSES: usize = 4;

/// A byte range of an object, in the chunks in which it was received.
pub(crate) struct FetchedRange {
    pub object_size: u64,
    pub stored_at: Timestamp,
    pub range: Range<u64>,
    pub chunks: Vec<Bytes>,
}

/// Takes the result of a request in the background, or `None` if it failed.
pub(crate) type OnFetched = Box<dyn FnOnce(Option<FetchedRange>) + Send>;

/// Fetches ranges of objects. A range may come back shorter than it was asked for.
pub(crate) trait RangeSource: Send + Sync {
    fn location(&self) -> String;
    fn get(&self, name: &str, range: Range<u64>) -> Result<FetchedRange>;
    fn get_in_background(&self, name: &str, range: Range<u64>, on_fetched: OnFetched);
}

struct PrefetchedRange {
    name: String,
    /// The handle that alone may use these bytes, or `None` for any. Nobody has asked for bytes that were read ahead, so
    /// they may be older than an object that is opened later.
    handle: Option<u64>,
    range: Range<u64>,
    /// Set when the prefetch request finishes, to `None` if it failed. A reader that needs the bytes then
    /// makes its own request, and reports any error from that request.
    fetched: OnceLock<Option<FetchedRange>>,
}

/// The prefetched ranges of all objects in a store. Each range stays in memory until its [`PrefetchGuard`]
/// is dropped.
#[derive(Default)]
pub(crate) struct PrefetchedRanges {
    all: Mutex<Vec<Weak<PrefetchedRange>>>,
    /// The latest ranges that were read without having been prefetched. They have no guard.
    latest_misses: Mutex<VecDeque<Arc<PrefetchedRange>>>,
}

impl PrefetchedRanges {
    fn lock(&self) -> MutexGuard<'_, Vec<Weak<PrefetchedRange>>> {
        self.all
            .lock()
            .expect("another thread panicked while using the list of prefetched downloads")
    }

    fn containing(&self, (name, handle): (&str, u64), offset: u64) -> Option<Arc<PrefetchedRange>> {
        let all = self.lock();
        let mut live = all.iter().filter_map(Weak::upgrade);
        live.find(|it| {
            it.range.contains(&offset) && it.name == name && it.handle.is_none_or(|it| it == handle)
        })
    }

    fn add(&self, prefetch: &Arc<PrefetchedRange>) {
        let mut all = self.lock();
        all.retain(|prefetch| prefetch.strong_count() > 0);
        all.push(Arc::downgrade(prefetch));
    }
}

impl<S: RangeSource> RemoteObject<S> {
    fn start_fetching(&self, handle: Option<u64>, range: Range<u64>) -> Arc<PrefetchedRange> {
        let prefetch = Arc::new(PrefetchedRange {
            name: self.name.clone(),
            handle,
            range,
            fetched: OnceLock::new(),
        });
        self.prefetched.add(&prefetch);
        prefetch
    }

    /// Returns the request that has the start of `wanted`, and whether it is new and so left to the caller to make. As in the kernel's read-ahead,
    /// a request that follows soon after the previous one is twice as long, so that a reader who cannot say what it will
    /// need, such as a delta restore, still makes few requests where it needs much.
    fn request_for(&self, wanted: Range<u64>) -> (Arc<PrefetchedRange>, bool) {
        let mut misses = self
            .prefetched
            .latest_misses
            .lock()
            .expect("another thread panicked while reading ahead");
        if let Some(running) = self.prefetched.containing((&self.name, self.handle), wanted.start) {
            return (running, false);
        }
        let length_of = |range: &Range<u64>| range.end - range.start;
        let is_continued = |it: &Arc<PrefetchedRange>| {
            it.handle == Some(self.handle)
                && (it.range.end..=it.range.end + length_of(&it.range)).contains(&wanted.start)
        };
        let ahead =
            misses.iter().rfind(|it| is_continued(it)).map_or(0, |it| 2 * length_of(&it.range));
        let length = length_of(&wanted).max(ahead).min(REQUEST_BYTES);
        let request = self.start_fetching(
            Some(self.handle),
            wanted.start..self.tail.range.start.min(wanted.start + length),
        );
        misses.push_back(Arc::clone(&request));
        if misses.len() > KEPT_MISSES {
            misses.pop_front();
        }
        (request, true)
    }
}

impl FetchedRange {
    /// Copies the fetched bytes from the object's `offset` onwards into `output`, and returns how many were
    /// copied.
    fn copy_to(&self, offset: u64, output: &mut [u8]) -> usize {
        let Some(mut skipped) = offset.checked_sub(self.range.start).map(|it| it as usize) else {
            return 0;
        };
        let mut filled = 0;
        for chunk in &self.chunks {
            let rest = chunk.get(skipped..).unwrap_or_default();
            let length = rest.len().min(output.len() - filled);
            output[filled..][..length].copy_from_slice(&rest[..length]);
            (skipped, filled) = (skipped.saturating_sub(chunk.len()), filled + length);
        }
        filled
    }
}

pub(crate) struct RemoteObject<S> {
    source: S,
    prefetched: Arc<PrefetchedRanges>,
    name: String,
    handle: u64,
    tail: FetchedRange,
}

impl<S: RangeSource> RemoteObject<S> {
    /// `tail` is the end of the object, or all of it.
    pub fn new(
        source: S,
        prefetched: &Arc<PrefetchedRanges>,
        name: &str,
        tail: FetchedRange,
    ) -> Self {
        RemoteObject {
            source,
            prefetched: Arc::clone(prefetched),
            name: name.into(),
            handle: fastrand::u64(..),
            tail,
        }
    }

    /// Fills `output` with the bytes at `offset`. The range must not extend past the end of the object.
    fn fill(&self, mut offset: u64, mut output: &mut [u8]) -> Result<()> {
        while !output.is_empty() {
            let mut copied = self.tail.copy_to(offset, output);
            if copied == 0 {
                let (request, is_new) = self.request_for(offset..offset + output.len() as u64);
                if is_new {
                    let fetched = self.source.get(&self.name, request.range.clone());
                    let (fetched, error) =
                        fetched.map_or_else(|it| (None, Some(it)), |it| (Some(it), None));
                    request.fetched.get_or_init(|| fetched);
                    error.map_or(Ok(()), Err)?;
                }
                copied = request.fetched.wait().as_ref().map_or(0, |it| it.copy_to(offset, output));
            }
            if copied == 0 {
                let range = offset..self.tail.range.start.min(offset + output.len() as u64);
                copied = self.source.get(&self.name, range)?.copy_to(offset, output);
            }
            if copied == 0 {
                let cause = io::Error::other("the stored file changed while it was being read");
                let location = format!("{}/{}", self.source.location(), self.name);
                return Err(Error {
                    action: "read",
                    location,
                    cause,
                    hint: Some("run the command again"),
                });
            }
            (offset, output) = (offset + copied as u64, &mut output[copied..]);
        }
        Ok(())
    }

    fn length_from(&self, offset: u64, max: usize) -> usize {
        self.size().saturating_sub(offset).min(max as u64) as usize
    }
}

impl<S: RangeSource> Object for RemoteObject<S> {
    fn stored_at(&self) -> Option<Timestamp> {
        Some(self.tail.stored_at)
    }

    fn size(&self) -> u64 {
        self.tail.object_size
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length_from(offset, length)];
        self.fill(offset, &mut bytes).map(|()| bytes)
    }

    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>> {
        let length = self.length_from(offset, length);
        self.fill(offset, &mut buffer[..length]).map(|()| 0..length)
    }

    fn memory_bytes(&self) -> usize {
        (self.tail.range.end - self.tail.range.start) as usize
    }

    fn prefetch(&self, range: Range<u64>) -> PrefetchGuard {
        let end = range.end.min(self.tail.range.start);
        let length = end.saturating_sub(range.start);
        let step = length.div_ceil(length.div_ceil(REQUEST_BYTES).max(1)).max(1);
        let fetch = |start: u64| {
            let prefetch = self.start_fetching(None, start..end.min(start + step));
            let filled = Arc::clone(&prefetch);
            let on_fetched = Box::new(move |fetched| _ = filled.fetched.get_or_init(|| fetched));
            self.source.get_in_background(&self.name, prefetch.range.clone(), on_fetched);
            prefetch as _
        };
        PrefetchGuard { _ranges: (range.start..end).step_by(step as usize).map(fetch).collect() }
    }
}
