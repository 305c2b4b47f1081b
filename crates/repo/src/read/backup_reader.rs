//! Reads the files of one backup.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use pgformat::RawPath;
use pgformat::summary::BlockRefTable;
use quietio::{
    BLOCK_BYTES, BlockSet, Buffer, BufferPool, Digest, FRAME_BYTES, FileRange, Interrupted,
    WorkerPool, file_ranges,
};

use super::file_map::FileMap;
use super::frame_reader::FrameReader;
use crate::{BackupRecord, Entry, Error, Extent, Repository, Result, split_damage};

/// Selects one part of a backup's files: the data files, added files such as backup_label, or the WAL. Each
/// part has its own stored list, and no path is in two of them.
#[derive(Debug, Clone, Copy)]
pub enum Listing {
    /// The data directory and the tablespaces, as they were copied.
    Files,
    /// The files that a backup adds after it has copied the data directory: pg_control, backup_label, and
    /// configuration from outside the data directory.
    Added,
    /// The WAL files that the backup holds for pg_wal.
    Wal,
}

/// A file of a backup, prepared for reading ranges of it in any order.
pub struct StoredFile {
    pub entry: Entry,
    map: FileMap,
}

impl StoredFile {
    pub fn new(entry: Entry) -> Self {
        StoredFile { map: FileMap::new(entry.extents()), entry }
    }

    /// Widens a range, which is not empty, by the blocks that are decompressed with its first and last ones anyway.
    /// The result stays within the range's 1 MiB of the file.
    pub fn widen_to_extents(&self, range: FileRange) -> FileRange {
        let (first, size) = (range.first_block(), self.entry.size());
        let frame_start = range.offset - range.offset % FRAME_BYTES as u64;
        let offset = frame_start.max(self.map.extent_around(first).start * BLOCK_BYTES as u64);
        let end =
            self.map.extent_around(first + range.blocks() as u64 - 1).end * BLOCK_BYTES as u64;
        let end = end.min(frame_start + FRAME_BYTES as u64).min(size);
        FileRange { offset, length: (end - offset) as usize, is_last: end == size }
    }
}

/// Reads the files of one backup, and checks every byte that it returns against its digest. A caller that
/// must not lose a race with expiry holds a [`Lease`](crate::Lease) on the backup.
#[derive(Clone, Copy)]
pub struct BackupReader<'a> {
    repository: &'a Repository,
    pub record: &'a BackupRecord,
}

impl<'a> BackupReader<'a> {
    pub fn new(repository: &'a Repository, record: &'a BackupRecord) -> Self {
        BackupReader { repository, record }
    }

    /// Lists one part of the backup: its data files, its added files such as backup_label, or its WAL. A
    /// directory comes before what it holds.
    pub fn entries(
        self,
        listing: Listing,
    ) -> Result<impl Iterator<Item = Result<Entry>> + Send + use<'a>> {
        let listings = &self.record.listings;
        self.repository.entries(match listing {
            Listing::Files => &listings.files,
            Listing::Added => &listings.added,
            Listing::Wal => &listings.wal,
        })
    }

    /// Lists all directories and files of the backup, including its WAL. A directory comes before what it
    /// holds.
    pub fn all_entries(self) -> Result<impl Iterator<Item = Result<Entry>> + Send + use<'a>> {
        let listings = [Listing::Files, Listing::Added, Listing::Wal].map(|it| self.entries(it));
        Ok(listings.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten())
    }

    /// Finds one path in the backup by reading its file listings up to that path.
    pub fn lookup(self, path: &RawPath) -> Result<Option<Entry>> {
        let is_other = |entry: &Result<Entry>| entry.as_ref().is_ok_and(|it| it.path != *path);
        self.all_entries()?.find(|entry| !is_other(entry)).transpose()
    }

    /// Reads all of a file into memory.
    pub fn read(self, entry: &Entry) -> Result<Vec<u8>> {
        let (mut reader, file) =
            (self.range_reader(&BufferPool::new(1)), StoredFile::new(entry.clone()));
        let mut bytes = Vec::new();
        for range in file_ranges(entry.size()) {
            bytes.extend_from_slice(reader.read_at(&file, range)?);
        }
        Ok(bytes)
    }

    /// Makes a reader with which one thread reads byte ranges of the backup's files, with buffers from
    /// `pool`.
    pub fn range_reader(self, pool: &BufferPool) -> RangeReader<'a> {
        RangeReader { frames: FrameReader::new(self.repository, pool), scratch: pool.take() }
    }

    /// As [`WorkerPool::run`], for tasks that read the ranges which `ranges_of` names. In object storage
    /// those ranges are fetched ahead of the workers.
    pub fn read_many<Task: Send, State, Output: Send, E: Send + From<Interrupted>>(
        self,
        workers: &WorkerPool,
        tasks: impl Iterator<Item = Result<(Task, impl Into<quietio::TaskCost> + Send), E>> + Send,
        ranges_of: impl Fn(&Task) -> Vec<(&StoredFile, FileRange)> + Send,
        init: impl Fn(BufferPool) -> State + Sync,
        work: impl Fn(&mut State, Task) -> Result<Output, E> + Sync,
        consume: impl FnMut(Output) -> Result<(), E>,
    ) -> Result<(), E> {
        let frames_of = move |task: &Task| {
            let extents =
                ranges_of(task).into_iter().flat_map(|(file, range)| file.map.extents_of(range));
            extents.filter_map(|extent| Some(extent.stored()?.0)).collect()
        };
        self.repository.run_reading(workers, tasks, frames_of, init, work, consume)
    }

    /// The digest of each block in a range of a backed-up file. Only the pack files' indexes are read, not
    /// the data.
    pub fn digests(self, file: &StoredFile, range: FileRange) -> Result<Vec<Digest>> {
        self.repository.digests(&Vec::from_iter(file.map.extents_of(range)))
    }

    /// Calls `visit` for each run of blocks, within a range of a backed-up file, that lies uncompressed and
    /// unencrypted in a local pack file, so that a filesystem can clone it. `visit` gets the run's block
    /// numbers within the range, the pack file, and the run's offset there. These bytes are not checked here.
    pub fn visit_raw_blocks<E: From<Error>>(
        self,
        file: &StoredFile,
        range: FileRange,
        mut visit: impl FnMut(Range<usize>, BorrowedFd<'_>, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        // The bytes that were checked may have come from the second repository.
        if self.repository.second.is_some() {
            return Ok(());
        }
        let mut end = 0;
        for extent in file.map.extents_of(range) {
            let run = end..end + extent.blocks() as usize;
            end = run.end;
            let Some((frame, blocks)) = extent.stored() else { continue };
            let pack = self.repository.pack(frame.pack)?;
            let (info, positions) = pack.locate(frame, blocks)?;
            if let Some(descriptor) = pack.object.file_to_clone().filter(|_| pack.is_plain(info)) {
                visit(run, descriptor, info.offset + (positions.start * BLOCK_BYTES) as u64)?;
            }
        }
        Ok(())
    }

    /// The blocks that the backup's own WAL changes, if the backup recorded them.
    pub fn blocks_changed_by_wal(self) -> Result<Option<BlockRefTable>> {
        let touched = self.record.listings.touched.as_ref();
        touched.map(|blob| self.repository.read_blob(blob)).transpose()
    }

    /// Passes the first `length` bytes of the backup's own WAL segments to `take`, in order.
    pub fn read_wal<E: From<Error>>(
        self,
        mut length: u64,
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let entries = self.entries(Listing::Wal)?.collect::<Result<Vec<_>>>()?;
        // Where a WAL segment exists on two timelines, only the later timeline's file is read, since it holds
        // all of the earlier one's valid WAL. The map's key is therefore the segment's name without its
        // timeline.
        let segments: BTreeMap<_, _> = (entries.iter())
            .filter(|entry| entry.size() == u64::from(self.record.cluster.wal_segment_size))
            .filter_map(|entry| Some((entry.path.0.last_chunk::<16>()?, entry)))
            .collect();
        let mut frames = FrameReader::unpooled(self.repository);
        for segment in segments.into_values() {
            let stored = segment.extents().iter().filter_map(|extent| extent.stored());
            let _fetched = self.repository.prefetch(stored.map(|(frame, _)| frame));
            let mut give = |bytes: &[u8]| {
                let wanted = &bytes[..length.min(bytes.len() as u64) as usize];
                length -= wanted.len() as u64;
                if wanted.is_empty() { Ok(()) } else { take(wanted) }
            };
            for extent in segment.extents() {
                match extent.stored() {
                    Some((frame, blocks)) => give(frames.blocks(frame, blocks)?)?,
                    // This part of the WAL segment is not stored, and reads as zeros. A standby's backup can
                    // end with a WAL switch, and the padding after that record need not have reached the
                    // standby.
                    None => (0..extent.blocks()).try_for_each(|_| give(&[0; BLOCK_BYTES]))?,
                }
            }
        }
        Ok(())
    }
}

/// One thread's buffers for reading ranges of a backup's files.
pub struct RangeReader<'a> {
    frames: FrameReader<'a>,
    scratch: Buffer,
}

impl RangeReader<'_> {
    /// A buffer of at least 1 MiB, which the caller may use between reads.
    pub fn scratch(&mut self) -> &mut [u8] {
        &mut self.scratch
    }

    /// Returns the bytes in a range of a backed-up file. The range must start at a block boundary and be at
    /// most 1 MiB long.
    pub fn read_at(&mut self, file: &StoredFile, range: FileRange) -> Result<&[u8]> {
        Ok(&self.read_ranges([(file, range)])?[..range.length])
    }

    /// As [`RangeReader::read_at`], but goes on past damage. Returns whole blocks, and which of them are lost. Those
    /// hold zeros, which the caller must not pass off as data.
    pub fn salvage(
        &mut self,
        file: &StoredFile,
        range: FileRange,
    ) -> Result<(&mut [u8], BlockSet)> {
        let (mut lost, mut end) = (BlockSet::default(), 0);
        let bytes = &mut self.scratch[..range.blocks() * BLOCK_BYTES];
        bytes.fill(0);
        for extent in file.map.extents_of(range) {
            let start = end;
            end += extent.blocks() as usize;
            let Some((frame, blocks)) = extent.stored() else { continue };
            // Damage spoils all of a compressed or encrypted frame, but only its own blocks of a plain one.
            let step = if self.frames.is_plain(frame)? { 1 } else { blocks.len() };
            for (at, block) in (start..end).zip(blocks).step_by(step) {
                match split_damage(self.frames.blocks(frame, block..block + step))? {
                    Ok(read) => bytes[at * BLOCK_BYTES..][..read.len()].copy_from_slice(read),
                    Err(_) => lost |= BlockSet::of(at..at + step),
                }
            }
        }
        Ok((bytes, lost))
    }

    /// Returns ranges of backed-up files one after another, each padded to whole blocks. Together they must
    /// fit in 1 MiB.
    pub fn read_ranges<'f>(
        &mut self,
        ranges: impl IntoIterator<Item = (&'f StoredFile, FileRange)>,
    ) -> Result<&[u8]> {
        let extents: Vec<Extent> =
            ranges.into_iter().flat_map(|(file, range)| file.map.extents_of(range)).collect();
        self.frames.gather(&extents, &mut self.scratch)
    }
}
