//! A file of the backup that has been created with holes, and which of its blocks are filled.
//!
//! A resumed fill overwrites every block that the journal does not vouch for. That must never undo a write that
//! the server still relies on:
//!
//! - The server's fsync returns only when the journal durably lists the file's filled blocks as synced.
//! - Until then a write may be lost only as in a power cut, after which the server replays its WAL. If just the
//!   filler dies, the server may carry on. So each such write is first recorded with its digest, and a resumed fill
//!   keeps the blocks that match.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use quietio::{BLOCK_BYTES, BlockSet, Digest, FRAME_BLOCKS, FRAME_BYTES, FileRange, WriteWindow};

use crate::journal::{Journal, Record};

const BLOCK: u64 = BLOCK_BYTES as u64;
const FRAME: u64 = FRAME_BYTES as u64;

/// What the partial files of one filling directory share.
pub(crate) struct PartialFolder {
    pub folder: File,
    /// When the last successful sync of the folder began.
    pub synced_at: Mutex<Option<Instant>>,
    pub journal: Arc<Journal>,
    pub window: Arc<WriteWindow>,
}

impl PartialFolder {
    fn sync_unless_synced_since(&self, change: Instant) -> io::Result<()> {
        let mut synced_at = self.synced_at.lock();
        if synced_at.is_none_or(|it| it <= change) {
            let began = Instant::now();
            self.folder.sync_all()?;
            *synced_at = Some(began);
        }
        Ok(())
    }
}

pub(crate) struct PartialFile {
    pub number: u32,
    pub backup_size: u64,
    folder: Arc<PartialFolder>,
    created_at: Instant,
    /// Where the bytes that are to come from the backup end. A truncation lowers it. It is locked for reading during
    /// each write. The blocks after it count as filled and synced.
    limit: RwLock<u64>,
    frames: Box<[Frame]>,
    unfilled_blocks: AtomicU64,
    has_unsynced_blocks: AtomicBool,
    syncing: Mutex<()>,
    /// The file is durably among the whole ones, or has been deleted, so the journal has nothing more to say of it.
    pub is_done: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Frame {
    /// Locked while a block that is not synced is written.
    blocks: Mutex<Blocks>,
    /// Locked while a part of the frame is fetched for the server, so that it is not fetched twice.
    pub fetching: Mutex<()>,
    pub is_read_ahead: AtomicBool,
}

#[derive(Default, Clone, Copy)]
struct Blocks {
    filled: BlockSet,
    /// The filled blocks that the journal lists.
    synced: BlockSet,
}

/// The numbers, within their frame, of the blocks that `bytes` touch. `bytes` lie within one frame.
fn blocks_of(bytes: &Range<u64>) -> BlockSet {
    let start = bytes.start % FRAME;
    BlockSet::of(
        (start / BLOCK) as usize..(start + bytes.end - bytes.start).div_ceil(BLOCK) as usize,
    )
}

/// Splits `bytes` where frames end.
fn by_frame(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = (bytes.start / FRAME..bytes.end.div_ceil(FRAME)).map(|frame| frame * FRAME);
    starts.map(move |it| it.max(bytes.start)..bytes.end.min(it + FRAME)).filter(|it| !it.is_empty())
}

impl PartialFile {
    pub fn new(number: u32, backup_size: u64, folder: Arc<PartialFolder>) -> Self {
        let frames = Box::from_iter((0..backup_size.div_ceil(FRAME)).map(|_| Frame::default()));
        let file = PartialFile {
            number,
            backup_size,
            folder,
            created_at: Instant::now(),
            limit: RwLock::new(backup_size),
            unfilled_blocks: ((frames.len() * FRAME_BLOCKS) as u64).into(),
            frames,
            has_unsynced_blocks: false.into(),
            syncing: Mutex::default(),
            is_done: false.into(),
        };
        file.give_up_blocks_after(backup_size);
        file
    }

    pub fn frame_at(&self, offset: u64) -> Option<&Frame> {
        self.frames.get(usize::try_from(offset / FRAME).ok()?)
    }

    pub fn unfilled_bytes(&self) -> u64 {
        self.unfilled_blocks.load(SeqCst) * BLOCK
    }

    pub fn needs_sync(&self) -> bool {
        self.has_unsynced_blocks.load(SeqCst)
    }

    /// For each frame that `bytes` touch, the range from its first to its last unfilled block among them.
    pub fn unfilled_ranges(&self, bytes: Range<u64>) -> impl Iterator<Item = FileRange> {
        by_frame(bytes).filter_map(|part| {
            let unfilled = blocks_of(&part) - self.frame_at(part.start)?.blocks.lock().filled;
            let offset_of = |block: usize| part.start / FRAME * FRAME + block as u64 * BLOCK;
            let offset = offset_of(unfilled.runs().next()?.start);
            let end = offset_of(unfilled.runs().last()?.end).min(self.backup_size);
            let is_last = end == self.backup_size;
            Some(FileRange { offset, length: (end - offset) as usize, is_last })
        })
    }

    fn mark_filled(&self, blocks: &mut Blocks, filled: BlockSet) {
        let new = (filled - blocks.filled).len() as u64;
        blocks.filled |= filled;
        self.has_unsynced_blocks.fetch_or(new > 0, SeqCst);
        self.unfilled_blocks.fetch_sub(new, SeqCst);
    }

    /// Takes blocks for filled, and with `is_synced` for synced, on the journal's word.
    pub fn restore_blocks(&self, frame: u64, restored: BlockSet, is_synced: bool) {
        if let Some(frame) = self.frame_at(frame.saturating_mul(FRAME)) {
            let mut blocks = frame.blocks.lock();
            self.mark_filled(&mut blocks, restored);
            blocks.synced |= if is_synced { restored } else { BlockSet::default() };
        }
    }

    fn give_up_blocks_after(&self, size: u64) {
        for part in by_frame(size.next_multiple_of(BLOCK)..self.frames.len() as u64 * FRAME) {
            self.restore_blocks(part.start / FRAME, blocks_of(&part), true);
        }
    }

    /// Lowers the size up to which the file is filled, on the journal's word.
    pub fn restore_limit(&self, size: u64) {
        *self.limit.write() = size;
        self.give_up_blocks_after(size);
    }

    /// Writes those of the backup's `bytes`, which lie within one frame, that are still unfilled. `write` gets each
    /// run with its offset.
    pub fn fill(
        &self,
        range: FileRange,
        bytes: &[u8],
        write: impl Fn(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (limit, Some(frame)) = (self.limit.read(), self.frame_at(range.offset)) else {
            return Ok(());
        };
        let mut blocks = frame.blocks.lock();
        let end = range.offset + range.length as u64;
        for run in (blocks_of(&(range.offset..end)) - blocks.filled).runs() {
            let offset_of = |block: usize| range.offset / FRAME * FRAME + block as u64 * BLOCK;
            let (start, end) = (offset_of(run.start), offset_of(run.end).min(*limit));
            write(&bytes[(start - range.offset) as usize..(end - range.offset) as usize], start)?;
            self.mark_filled(&mut blocks, BlockSet::of(run));
        }
        Ok(())
    }

    /// Whether the blocks that `bytes` touch must be filled and synced before [`PartialFile::write`], which can
    /// vouch only for whole blocks.
    pub fn splits_unsynced_block(&self, bytes: Range<u64>) -> bool {
        let is_unsynced = |edge: u64| {
            let is_synced =
                |it: &Frame| it.blocks.lock().synced.includes(blocks_of(&(edge..edge + 1)));
            !self.frame_at(edge).is_none_or(is_synced)
        };
        [bytes.start, bytes.end].into_iter().any(|it| !it.is_multiple_of(BLOCK) && is_unsynced(it))
    }

    /// Carries out a write of the server's.
    pub fn write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        let _limit = self.limit.read();
        for part in by_frame(offset..offset + bytes.len() as u64) {
            let bytes = &bytes[(part.start - offset) as usize..(part.end - offset) as usize];
            let Some(mut blocks) = self.frame_at(part.start).map(|it| it.blocks.lock()) else {
                file.write_all_at(bytes, part.start)?;
                continue;
            };
            let record = |block: usize| {
                let block = part.start / FRAME * FRAME_BLOCKS as u64 + block as u64;
                let written = &bytes[(block * BLOCK - part.start) as usize..][..BLOCK_BYTES];
                Record::Written { file: self.number, block, digest: Digest::of(written) }
            };
            let unsynced = blocks_of(&part) - blocks.synced;
            if !unsynced.is_empty() && !self.is_done.load(Relaxed) {
                self.folder.journal.append(&Vec::from_iter(unsynced.iter().map(record)))?;
            }
            file.write_all_at(bytes, part.start)?;
            self.mark_filled(&mut blocks, blocks_of(&part));
        }
        Ok(())
    }

    pub fn set_len(&self, file: &File, size: u64) -> io::Result<()> {
        let (mut limit, journal) = (self.limit.write(), &self.folder.journal);
        file.set_len(size)?;
        if size >= *limit {
            return Ok(());
        }
        *limit = size;
        self.give_up_blocks_after(size);
        if self.is_done.load(SeqCst) {
            return Ok(());
        }
        // Were the record durable first, a crash could leave the file long, with holes that nothing fills. And it
        // must be durable before the file grows again, or the backup's bytes would come back.
        journal.must_succeed(self.sync(file))?;
        journal.must_succeed(journal.append(&[Record::Truncated { file: self.number, size }]))?;
        journal.sync()
    }

    /// Syncs the file, and lists its filled blocks in the journal, which is not synced.
    pub fn sync(&self, file: &File) -> io::Result<()> {
        let (_syncing, PartialFolder { journal, window, .. }) =
            (self.syncing.lock(), &*self.folder);
        self.has_unsynced_blocks.store(false, SeqCst);
        let blocks = self.frames.iter().map(|it| *it.blocks.lock());
        let unsynced = (0..).zip(blocks.map(|it| it.filled - it.synced));
        let unsynced = Vec::from_iter(unsynced.filter(|(_, blocks)| !blocks.is_empty()));
        journal.must_succeed(
            (file.sync_all().and_then(|()| window.check()))
                .and_then(|()| self.folder.sync_unless_synced_since(self.created_at)),
        )?;
        let record = |&(frame, blocks): &_| Record::Synced { file: self.number, frame, blocks };
        let appended = journal.append(&Vec::from_iter(unsynced.iter().map(record)));
        appended.inspect_err(|_| self.has_unsynced_blocks.store(true, SeqCst))?;
        unsynced.into_iter().for_each(|(frame, blocks)| self.restore_blocks(frame, blocks, true));
        Ok(())
    }
}
