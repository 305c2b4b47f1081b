//! Writes files while keeping the amount of dirty data below a limit, which is called the write window.
//!
//! Each write starts its own write-back at once. When the window is full, the next writer waits for the
//! oldest range to reach the device and drops that range from the page cache. So a job never has more dirty
//! pages than fit in the window, however many workers and files it has.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, RwLock};

use rustix::fs::{FallocateFlags, copy_file_range};

use crate::OpenFileBudget;
use crate::residency::evict;

/// The limit on byte ranges that are being written back to disk at once, since each range keeps a file
/// descriptor open.
const MAX_WAITING_RANGES: usize = 128;
const MAX_WRITE_BYTES: u64 = 1 << 20;
const MAX_PREALLOCATION_BYTES: u64 = 32 << 20;
/// An [`Appender`] writes to its file in multiples of this size, so that no page is written back to disk
/// twice.
const APPEND_UNIT_BYTES: usize = 64 << 10;

/// Limits the dirty data in the page cache, for all the writers of a job together.
pub struct WriteWindow {
    limit_bytes: AtomicU64,
    flush_device: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
    /// Locked for reading from the start of a wait for write-back until its failure is known to all.
    waits: RwLock<()>,
}

#[derive(Default)]
struct State {
    /// The bytes that have been written, or are about to be, and that are not yet known to be on the disk.
    dirty_bytes: u64,
    /// The byte ranges of files whose write-back to disk has been started, oldest first.
    waiting: VecDeque<WrittenRange>,
    /// The errno of a failed write-back, which is returned to every writer of the job. The kernel reports
    /// such an error only once, to the thread that waits for the write-back, so the file's later fsync would
    /// miss it. That thread may be writing a different file.
    failure: Option<i32>,
}

struct WrittenRange {
    file: Arc<File>,
    offset: u64,
    length: u64,
}

impl WriteWindow {
    pub fn new(limit_bytes: u64) -> Self {
        WriteWindow {
            limit_bytes: AtomicU64::new(limit_bytes),
            flush_device: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
            waits: RwLock::default(),
        }
    }

    /// Changes the limit on dirty bytes. With `flush_device`, each written range is also flushed from the
    /// drive's write cache, so that the database's next fsync does not have to wait for that data.
    pub(crate) fn set_limits(&self, limit_bytes: u64, flush_device: bool) {
        self.limit_bytes.store(limit_bytes, Ordering::Relaxed);
        self.flush_device.store(flush_device, Ordering::Relaxed);
    }

    pub fn write_at(&self, file: &Arc<File>, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.fill(file, offset, bytes.len() as u64, |part| {
            file.write_all_at(&bytes[part.start as usize..part.end as usize], offset + part.start)
        })
    }

    /// Copies a range with `copy_file_range`. Returns false if that call does not work between these two
    /// files.
    pub fn copy_range(
        &self,
        (source, source_offset): (BorrowedFd<'_>, u64),
        (target, target_offset): (&Arc<File>, u64),
        length: u64,
    ) -> io::Result<bool> {
        let result = self.fill(target, target_offset, length, |part| {
            let (mut from, mut to) = (source_offset + part.start, target_offset + part.start);
            while let left @ 1.. = (target_offset + part.end - to) as usize {
                if copy_file_range(source, Some(&mut from), target, Some(&mut to), left)? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        });
        match result.as_ref().err().and_then(io::Error::raw_os_error) {
            Some(libc::EXDEV | libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL) => Ok(false),
            _ => result.map(|()| true),
        }
    }

    /// Writes a byte range of a file in parts that fit within the limit on dirty bytes. `write` is called
    /// with each part's offsets, counted from `start`.
    fn fill(
        &self,
        file: &Arc<File>,
        start: u64,
        total: u64,
        write: impl Fn(Range<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let unit = APPEND_UNIT_BYTES as u64;
        let step =
            self.limit_bytes.load(Ordering::Relaxed).clamp(unit, MAX_WRITE_BYTES) / unit * unit;
        for done in (0..total).step_by(step as usize) {
            let (offset, length) = (start + done, step.min(total - done));
            self.reserve(length)?;
            let result =
                write(done..done + length).and_then(|()| start_write_back(file, offset, length));
            let mut state = self.lock();
            match result {
                Ok(()) => {
                    state.waiting.push_back(WrittenRange { file: Arc::clone(file), offset, length })
                }
                Err(_) => state.dirty_bytes -= length,
            }
            drop(state);
            self.changed.notify_all();
            result?;
        }
        Ok(())
    }

    /// Waits until everything that the job has written so far has reached the device and left the page cache.
    ///
    /// A job must see this call succeed before it trusts the fsync of any file that it wrote. The kernel
    /// reports a write-back error only once, so if an earlier wait for write-back received the error, fsync
    /// succeeds and only this call fails.
    pub fn drain(&self) -> io::Result<()> {
        self.wait_until(|state| state.dirty_bytes == 0).map(drop)
    }

    /// Fails if a write-back is known to have failed. After an fsync, this does for that file what
    /// [`WriteWindow::drain`] does before one, and need not wait for the other writers to stop.
    pub fn check(&self) -> io::Result<()> {
        drop(self.waits.write());
        self.wait_until(|_| true).map(drop)
    }

    fn reserve(&self, length: u64) -> io::Result<()> {
        let max_ranges = MAX_WAITING_RANGES.min(OpenFileBudget::of_this_process().written_files);
        let mut state = self.wait_until(|state| {
            let fits = state.dirty_bytes + length <= self.limit_bytes.load(Ordering::Relaxed);
            state.dirty_bytes == 0 || (fits && state.waiting.len() < max_ranges)
        })?;
        state.dirty_bytes += length;
        Ok(())
    }

    /// Waits for the oldest writes to reach the disk, one after another, until `ready` is true. Fails if any
    /// write-back has failed.
    fn wait_until(&self, ready: impl Fn(&State) -> bool) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.lock();
        loop {
            if let Some(code) = state.failure {
                return Err(io::Error::from_raw_os_error(code));
            }
            if ready(&state) {
                return Ok(state);
            }
            let Some(oldest) = state.waiting.pop_front() else {
                state =
                    self.changed.wait(state).expect("a thread panicked while counting dirty bytes");
                continue;
            };
            drop(state);
            let _waiting = self.waits.read();
            let result = self.flush_and_evict(&oldest);
            state = self.lock();
            state.dirty_bytes -= oldest.length;
            if let Err(error) = result {
                state.failure = Some(error.raw_os_error().unwrap_or(libc::EIO));
            }
            self.changed.notify_all();
        }
    }

    /// Waits until a written byte range of a file has reached the disk, and drops the range from the page
    /// cache.
    fn flush_and_evict(&self, range: &WrittenRange) -> io::Result<()> {
        finish_write_back(&range.file, range.offset, range.length)?;
        if self.flush_device.load(Ordering::Relaxed) && range.length >= APPEND_UNIT_BYTES as u64 {
            range.file.sync_data()?;
        }
        evict(&range.file, range.offset, range.length);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a thread panicked while counting dirty bytes")
    }
}

/// Sends the dirty pages in a file's byte range to the device, without waiting for them.
pub fn start_write_back(file: &File, offset: u64, length: u64) -> io::Result<()> {
    sync_range(file, offset, length, libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits until a file's byte range has been written to the device. That does not make the data durable, as
/// fsync would.
pub fn finish_write_back(file: &File, offset: u64, length: u64) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_range(file, offset, length, wait)
}

fn sync_range(file: &File, offset: u64, length: u64, flags: u32) -> io::Result<()> {
    // SAFETY: `sync_file_range` takes no pointers, and the file descriptor is open.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, flags) } == 0
    {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    // Where `sync_file_range` does not exist, the final fsync still makes the data durable.
    if error.raw_os_error() == Some(libc::ENOSYS) { Ok(()) } else { Err(error) }
}

/// Allocates disk space ahead of writing, which extends the file. This is only an optimization, so errors
/// are ignored: if the disk is full, the writes will fail.
pub fn preallocate(file: &File, offset: u64, length: u64) {
    // On Btrfs, preallocation turns the filesystem's compression off.
    if rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type != libc::BTRFS_SUPER_MAGIC) {
        let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), offset, length);
    }
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Writes a new file of unknown length from start to end, within a [`WriteWindow`]'s limit on dirty bytes.
pub struct Appender {
    file: Arc<File>,
    window: Arc<WriteWindow>,
    pending: Vec<u8>,
    written: u64,
    preallocated: u64,
}

impl Appender {
    pub fn new(file: File, window: Arc<WriteWindow>) -> Self {
        Appender { file: Arc::new(file), window, pending: Vec::new(), written: 0, preallocated: 0 }
    }

    /// Writes the remaining bytes and makes the file's contents durable. The caller must sync the directory
    /// entry.
    pub fn finish(&mut self) -> io::Result<()> {
        self.finish_without_sync()?;
        self.file.sync_all()?;
        // Drop the whole file from the page cache. The earlier attempts, after each write-back, skipped any
        // pages that the kernel was still using.
        evict(&self.file, 0, 0);
        Ok(())
    }

    /// Writes the remaining bytes, waits until they have reached the disk, and truncates the file's unused
    /// preallocated space.
    pub fn finish_without_sync(&mut self) -> io::Result<()> {
        self.write_pending(self.pending.len())?;
        self.window.drain()?;
        self.file.set_len(self.written)
    }

    fn write_pending(&mut self, length: usize) -> io::Result<()> {
        let mut pending = std::mem::take(&mut self.pending);
        self.write_through(&pending[..length])?;
        pending.drain(..length);
        self.pending = pending;
        Ok(())
    }

    fn write_through(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.written + bytes.len() as u64;
        if end > self.preallocated && end >= MAX_WRITE_BYTES {
            // Preallocate no more extra disk space than the file's current size, so that a small file does
            // not take the last free space on a disk.
            self.preallocated = end + end.min(MAX_PREALLOCATION_BYTES);
            preallocate(&self.file, self.written, self.preallocated - self.written);
        }
        self.window.write_at(&self.file, bytes, self.written)?;
        self.written = end;
        Ok(())
    }
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let gap = self.pending.len().next_multiple_of(APPEND_UNIT_BYTES) - self.pending.len();
        if bytes.len() >= MAX_WRITE_BYTES as usize {
            // Write large inputs straight to the file, to avoid copying them. Only the bytes at either end
            // that do not fill a whole `APPEND_UNIT_BYTES` go through the `pending` buffer.
            let (head, rest) = bytes.split_at(gap);
            let (body, tail) = rest.split_at(rest.len() / APPEND_UNIT_BYTES * APPEND_UNIT_BYTES);
            self.pending.extend_from_slice(head);
            self.write_pending(self.pending.len())?;
            self.write_through(body)?;
            self.pending.extend_from_slice(tail);
        } else {
            self.pending.extend_from_slice(bytes);
            if self.pending.len() >= MAX_WRITE_BYTES as usize / 4 {
                self.write_pending(self.pending.len() / APPEND_UNIT_BYTES * APPEND_UNIT_BYTES)?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
