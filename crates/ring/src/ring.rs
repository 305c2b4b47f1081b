//! The public interface: opening, appending to and reading a ring buffer file.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::block_device::BlockDevice;
use crate::create::create;
use crate::device::Device;
use crate::file::{self, RingFile};
use crate::log::Log;
use crate::persistent_memory::{map_emulated, map_persistent};
use crate::recovery::recover;
use crate::{
    Entry, Error, Medium, Position, Result, RingId, SMALLEST_RING_BYTES, Stats, Tag, Timing,
};

/// An open ring buffer. Threads may share it, and so may processes forked after it was opened.
#[derive(derive_more::Debug)]
#[debug("Ring({} on {})", self.id(), self.medium())]
pub struct Ring {
    log: Log,
    map: Timing,
    /// The ring buffer's open file, whose lock keeps other writers out.
    file: Arc<RingFile>,
}

/// The id and entries of a ring buffer, as returned by [`read`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RingContents {
    pub id: RingId,
    /// The ring buffer's entries that have not been freed, oldest first.
    pub entries: Vec<Entry>,
    /// Whether a process has the ring buffer open for writing. In that case, entries that were appended or
    /// freed during the read may be missing.
    pub is_in_use: bool,
}

impl Ring {
    /// Opens and locks a ring buffer file, and returns it with the entries that have not been freed, oldest
    /// first. Those entries are durable on return.
    ///
    /// A missing file is created with `size` bytes, and an existing ring keeps its size. A file that is not a
    /// ring is refused and left unchanged.
    pub fn open(path: &Path, size: u64) -> Result<(Self, Vec<Entry>)> {
        let folder =
            std::path::absolute(path).ok().and_then(|it| std::fs::File::open(it.parent()?).ok());
        // The writer's lock would keep a restore from reading the last commits.
        if file::open_for_reading(path).ok().or(folder).is_some_and(quietio::is_on_smb) {
            return Err(Error::OnSmb { path: path.to_owned() });
        }
        let opened = match file::open_for_writing(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                if size < SMALLEST_RING_BYTES {
                    return Err(Error::TooSmall { path: path.to_owned(), size });
                }
                create(path, size).map_err(Error::io("create", path))?;
                file::open_for_writing(path)
            }
            opened => opened,
        };
        let file = Arc::new(RingFile::from_file(opened.map_err(Error::io("open", path))?, path)?);
        file.lock(path)?;
        file.make_durable(path).map_err(Error::io("sync", path))?;
        let (device, map) = device_for(&file).map_err(Error::io("map", path))?;
        let (log, entries) = Log::open(&*file, device, file.file_header, path)?;
        Ok((Self { log, map, file }, entries))
    }

    /// The path by which the ring buffer file was opened.
    pub fn path(&self) -> &Path {
        &self.log.path
    }

    pub fn id(&self) -> RingId {
        self.log.file_header.id
    }

    /// Whether the open ring buffer file has been deleted, or `path` now names a different file. A missing
    /// `path` alone does not count, since the ring's filesystem may only have been unmounted.
    pub fn is_deleted_or_replaced(&self, path: &Path) -> bool {
        let Ok(open) = self.file.file.metadata() else { return false };
        let is_other = |named: Metadata| (named.dev(), named.ino()) != (open.dev(), open.ino());
        open.nlink() == 0 || path.metadata().is_ok_and(is_other)
    }

    pub fn medium(&self) -> Medium {
        self.log.device.medium()
    }

    /// Makes a ring buffer on tmpfs write as if it were on persistent memory. Returns false, and changes
    /// nothing, if the file is on another filesystem.
    pub fn emulate_persistent_memory(&mut self) -> io::Result<bool> {
        let memory = map_emulated(&self.file.file, self.file_bytes())?;
        Ok(memory.map(|memory| self.log.device = memory).is_some())
    }

    /// Releases the ring buffer's file lock even though forked children still have the file open, so that
    /// another process can open the ring. The children must not write to the ring afterwards.
    pub fn unlock(self) -> io::Result<()> {
        self.file.unlock()
    }

    pub fn file_bytes(&self) -> u64 {
        self.log.file_header.file_bytes
    }

    pub fn stats(&self) -> Stats {
        self.log.counters().stats(self.map)
    }

    /// The number of bytes that the ring buffer has for entries, including their headers and padding.
    pub fn capacity(&self) -> u64 {
        self.log.file_header.capacity()
    }

    /// The number of bytes of the ring buffer that have been used and not yet freed.
    pub fn used_bytes(&self) -> u64 {
        // Read the ring buffer's freed position before its end position. Both only grow, so in this order a
        // concurrent update cannot make the difference negative.
        let released = self.log.space().released();
        (self.log.space().end() - released).min(self.capacity())
    }

    /// The position after the ring buffer's last entry, counting appends that are still in progress.
    pub fn end(&self) -> Position {
        Position(self.log.space().end())
    }

    /// The most bytes that one entry may hold: 1 MiB, or a quarter of the ring buffer's capacity if that is
    /// less.
    pub fn largest_entry(&self) -> usize {
        self.log.file_header.largest_entry()
    }

    /// Appends an entry durably to the ring buffer, and returns the position after it. Returns `None`,
    /// without writing, if the ring is full. After an error, the entry may or may not be found when the ring
    /// is next opened.
    pub fn append(&self, tag: Tag, bytes: &[u8]) -> Result<Option<Position>> {
        self.log.append(tag, bytes)
    }

    /// Durably frees every ring buffer entry that starts before `position`, even one whose append has not yet
    /// returned, and only then lets that space be reused. Freeing never delays an append.
    pub fn release(&self, position: Position) -> Result<()> {
        self.log.release(position)
    }
}

/// Reads the entries of a ring buffer that have not been freed, without changing or locking the file, even
/// while a writer has it open.
pub fn read(path: &Path) -> Result<RingContents> {
    let file = open_unlocked(path)?;
    let is_locked = || file.is_locked().map_err(Error::io("read", path));
    let was_in_use = is_locked()?;
    let entries = recover(&file, &file.file_header, path)?.entries;
    Ok(RingContents { id: file.file_header.id, entries, is_in_use: was_in_use || is_locked()? })
}

/// Reads a ring buffer's id without changing or locking the file.
pub fn read_id(path: &Path) -> Result<RingId> {
    Ok(open_unlocked(path)?.file_header.id)
}

fn open_unlocked(path: &Path) -> Result<RingFile> {
    RingFile::from_file(file::open_for_reading(path).map_err(Error::io("open", path))?, path)
}

fn device_for(file: &Arc<RingFile>) -> io::Result<(Box<dyn Device>, Timing)> {
    let started_at = std::time::Instant::now();
    if let Some(memory) = map_persistent(&file.file, file.file_header.file_bytes)? {
        let nanoseconds = started_at.elapsed().as_nanos() as u64;
        return Ok((memory, Timing { count: 1, nanoseconds }));
    }
    Ok((Box::new(BlockDevice(Arc::clone(file))), Timing::default()))
}
