//! Counts and times since the ring was opened, summed over all its writers.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stats {
    pub entries: u64,
    /// Of payloads.
    pub bytes: u64,
    /// Appends that found no room.
    pub times_full: u64,
    /// Checksumming an entry, and copying it to persistent memory or to the write buffer.
    pub copy: Timing,
    /// An entry's fence, or its synchronous write.
    pub persist: Timing,
    /// Mapping the file and faulting it in. A block device is never mapped.
    pub map: Timing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Timing {
    pub count: u64,
    /// In all.
    pub nanoseconds: u64,
}

/// On cache lines of its own, so that counting does not slow reserving.
#[derive(Default)]
#[repr(align(64))]
pub struct Counters {
    entries: AtomicU64,
    bytes: AtomicU64,
    times_full: AtomicU64,
    copy_nanoseconds: AtomicU64,
    persist_nanoseconds: AtomicU64,
}

impl Counters {
    pub fn count_entry(&self, bytes: usize, copy: Duration, persist: Duration) {
        self.entries.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.copy_nanoseconds.fetch_add(copy.as_nanos() as u64, Relaxed);
        self.persist_nanoseconds.fetch_add(persist.as_nanos() as u64, Relaxed);
    }

    pub fn count_full(&self) {
        self.times_full.fetch_add(1, Relaxed);
    }

    pub fn stats(&self, map: Timing) -> Stats {
        let count = self.entries.load(Relaxed);
        Stats {
            entries: count,
            bytes: self.bytes.load(Relaxed),
            times_full: self.times_full.load(Relaxed),
            copy: Timing { count, nanoseconds: self.copy_nanoseconds.load(Relaxed) },
            persist: Timing { count, nanoseconds: self.persist_nanoseconds.load(Relaxed) },
            map,
        }
    }
}
