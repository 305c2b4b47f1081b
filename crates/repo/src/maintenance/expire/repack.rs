//! Frees space for `pgquiet expire` by rewriting a pack file (a file of backed-up blocks) without the blocks
//! that no backup uses.
//!
//! The remaining blocks keep the ids by which backups refer to them, so no backup's metadata changes. The
//! rewrite is stored as a new revision of the file, under a higher number. The old revision is deleted only
//! after the new one has been read back whole, so a rewrite may safely be killed or overlap with another.

use std::sync::Arc;

use quietio::{BLOCK_BYTES, BlockSet, BufferPool, WorkerPool};

use crate::crypto::keys::Keys;
use crate::format::v1::{Encoding, FrameInfo, PackObject};
use crate::read::needed_blocks::PackBlocks;
use crate::storage::pack::PackUpload;
use crate::storage::pack_cache::Pack;
use crate::storage::revisions::{FirstRevisions, delete_replaced};
use crate::{Compression, EncodedFrame, Encoder, Error, FrameReader, PackId, Repository, Result};

/// A pack file is rewritten once this share of it is unused. Packs then take at most 1.43 times what their
/// backups need, and freeing a byte rewrites at most 2.3 bytes.
const DEAD_SHARE_WORTH_REWRITING: f64 = 0.3;

pub(super) struct Rewrite<'a> {
    /// The stored versions of this file of backed-up blocks, with their sizes, oldest first. There are
    /// several if `pgquiet expire` was killed after it rewrote the file and before it deleted the old
    /// version.
    revisions: Vec<(PackObject, u64)>,
    live: &'a PackBlocks,
    pub expected_saving: u64,
}

struct Worker<'repository> {
    pool: BufferPool,
    reader: FrameReader<'repository>,
    /// The encoders for uncompressed, lz4, zstd and columnar frames, in that order.
    encoders: [Encoder; 4],
    keys: Option<Arc<Keys>>,
}

fn live_in(live: &PackBlocks, frame: &FrameInfo) -> BlockSet {
    live.get(&frame.id.ordinal).copied().unwrap_or_default()
}

/// The blocks of a compressed frame that are kept when its pack file is rewritten. A frame that this process
/// cannot decrypt is kept whole if any block of it is needed.
fn kept_in(live: &PackBlocks, pack: &Pack, frame: &FrameInfo) -> BlockSet {
    let live = live_in(live, frame);
    if live.is_empty() || pack.can_open(frame.id) { live } else { frame.blocks() }
}

impl<'a> Rewrite<'a> {
    /// Plans the rewrite of a pack file without its unused blocks. Returns `None` if that would free too
    /// little space.
    pub fn plan(
        repository: &Repository,
        mut revisions: Vec<(PackObject, u64)>,
        live: &'a PackBlocks,
    ) -> Result<Option<Self>> {
        if let [(PackObject { id, .. }, _), _, ..] = revisions[..] {
            let first = FirstRevisions::list(repository.store(), id.writer)?.of(id);
            revisions.sort_by_key(|&(object, _)| object != first);
        }
        let (first, size) = revisions[0];
        let Some(pack) = Pack::open(repository.store(), first)? else { return Ok(None) };
        let (mut live_bytes, mut all_bytes, mut found_blocks) = (0.0, 0.0, 0);
        for frame in &pack.index.frames {
            let blocks = (kept_in(live, &pack, frame) & frame.blocks()).len();
            let bytes = f64::from(frame.stored_bytes) + size_of_val(&*frame.digests) as f64;
            live_bytes += bytes * blocks as f64 / frame.digests.len() as f64;
            all_bytes += bytes;
            found_blocks += (live_in(live, frame) & frame.blocks()).len();
        }
        // Leave the pack file alone if it lacks blocks that seem needed. A concurrent expiry may have dropped
        // them after it removed a backup that this process still counts as present.
        if found_blocks < live.values().map(|blocks| blocks.len()).sum() {
            return Ok(None);
        }
        let mut rewrite = Rewrite { revisions, live, expected_saving: 0 };
        let new_bytes = (size as f64 * live_bytes / all_bytes) as u64;
        rewrite.expected_saving = rewrite.old_bytes().saturating_sub(new_bytes);
        let is_worth_it = 1.0 - live_bytes / all_bytes >= DEAD_SHARE_WORTH_REWRITING;
        Ok((is_worth_it || rewrite.revisions.len() > 1).then_some(rewrite))
    }

    pub fn id(&self) -> PackId {
        self.revisions[0].0.id
    }

    pub fn old_revisions(&self) -> impl Iterator<Item = PackObject> {
        self.revisions.iter().map(|&(object, _)| object)
    }

    pub fn old_bytes(&self) -> u64 {
        self.revisions.iter().map(|(_, size)| size).sum()
    }

    /// Writes the pack file's new revision and deletes the old ones. Returns the new size, or `None` if
    /// another expiry rewrote the file first.
    pub fn execute(
        &self,
        repository: &Repository,
        zstd_level: i32,
        workers: &WorkerPool,
    ) -> Result<Option<u64>> {
        let store = repository.store();
        let highest = self.old_revisions().max().expect("a pack has a revision");
        let name = highest.next_revision()?;
        let Some(old) = Pack::open(store, self.revisions[0].0)? else { return Ok(None) };
        let (_fetched, keys) = (old.prefetch(), store.keys()?);

        let mut upload =
            PackUpload::start(store, name, old.index.kind, Arc::clone(workers.pacer.window()))?;
        let compressions = [
            Compression::None,
            Compression::Lz4,
            Compression::Zstd { level: zstd_level },
            Compression::Columnar,
        ];
        workers.run(
            tasks(old.index.frames.iter().filter(|frame| !live_in(self.live, frame).is_empty())),
            |pool| Worker {
                reader: FrameReader::new(repository, &pool),
                encoders: compressions.map(Encoder::new),
                keys: keys.clone(),
                pool,
            },
            |worker, frame| Ok((frame.id, worker.carry_over(&old, frame, self.live)?)),
            |(id, encoded)| upload.append(id, encoded),
        )?;
        let Some(size) = upload.finish()? else { return Ok(None) };

        if let Err(error) = read_back(repository, name, workers) {
            // A rewritten pack file that reads back damaged can be deleted, since its old revisions are
            // deleted only after a successful read.
            if error.is_damage() {
                store.delete_with_parity(&name.to_string())?;
            }
            return Err(error);
        }
        delete_replaced(store, name, &Vec::from_iter(self.old_revisions()))?;
        if repository.can_read_data()? {
            repository.unmark_damaged(self.id())?;
        }
        Ok(Some(size))
    }
}

fn tasks<'a>(
    frames: impl Iterator<Item = &'a FrameInfo> + Send,
) -> impl Iterator<Item = Result<(&'a FrameInfo, u64)>> + Send {
    frames.map(|frame| Ok((frame, (frame.digests.len() * BLOCK_BYTES) as u64)))
}

pub(crate) fn read_back(
    repository: &Repository,
    name: PackObject,
    workers: &WorkerPool,
) -> Result<()> {
    // If the file that was just written is gone, a concurrent `pgquiet expire` has already rewritten it
    // again, so there is nothing left to check.
    let repository = &repository.for_examination();
    let Some(pack) = Pack::open(repository.store(), name)? else { return Ok(()) };
    let _fetched = pack.prefetch();
    workers.run(
        tasks(pack.index.frames.iter()),
        |pool| FrameReader::new(repository, &pool),
        |reader, frame| reader.check(&pack, frame.id),
        Ok::<(), Error>,
    )?;
    let is_intact = !repository.store.findings.has(&name.to_string());
    is_intact.then_some(()).ok_or_else(|| Error::damaged(name.id, "was damaged as it was written"))
}

impl Worker<'_> {
    /// Reads a compressed frame for the rewritten pack file, leaving out the blocks that no backup needs.
    fn carry_over(
        &mut self,
        pack: &Arc<Pack>,
        frame: &FrameInfo,
        live: &PackBlocks,
    ) -> Result<EncodedFrame> {
        let (kept, mut buffer) = (kept_in(live, pack, frame), self.pool.take());
        if kept == frame.blocks() {
            return self.reader.carry(pack, frame.id, self.keys.as_deref(), buffer);
        }
        let mut digests = Vec::new();
        for run in kept.runs() {
            let (_, positions) = pack.locate(frame.id, run)?;
            let bytes = self.reader.stored_blocks(pack, frame, positions.clone())?;
            buffer[digests.len() * BLOCK_BYTES..][..bytes.len()].copy_from_slice(bytes);
            digests.extend_from_slice(&frame.digests[positions]);
        }
        let [raw, lz4, zstd, columnar] = &mut self.encoders;
        let encoder = match frame.encoding {
            Encoding::Raw => raw,
            Encoding::Lz4(_) => lz4,
            Encoding::Zstd(_) => zstd,
            Encoding::Columnar(_) => columnar,
        };
        let mut encoded = encoder.encode(buffer, digests, frame.origins.clone());
        encoded.dropped = (frame.dropped | frame.blocks()) - kept;
        Ok(encoded)
    }
}
