//! Copies the compressed frames of blocks that the chosen backups need to another repository. If the
//! destination has part of a pack file, a new revision of the file replaces that part, with both the frames
//! that it had and those that it lacked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use quietio::{
    BLOCK_BYTES, BlockSet, BufferPool, DESCRIPTORS_PER_SOURCE_FILE, FRAME_BYTES, OpenFileBudget,
    TaskCost,
};
use store::PrefetchGuard;

use super::{Copier, Report};
use crate::error::split_damage;
use crate::format::v1::{FrameInfo, PackObject};
use crate::maintenance::expire::read_back;
use crate::read::needed_blocks::{NeededBlocks, PackBlocks};
use crate::storage::groups::StoredGroup;
use crate::storage::pack::PackUpload;
use crate::storage::pack_cache::{Pack, known_to_parity, list_packs};
use crate::storage::revisions::{delete_replaced, revisions_of};
use crate::write::background_uploads::BackgroundUploads;
use crate::{EncodedFrame, Encoder, Error, FrameId, FrameReader, PackId, Result};

struct Transfer {
    name: PackObject,
    ours: Arc<Pack>,
    theirs: Option<Arc<Pack>>,
    /// Holds the prefetched bytes of the destination repository's pack file. They are fetched only on first
    /// use, since many pack files' transfers are planned ahead and would otherwise all be in memory.
    fetched: OnceLock<Option<PrefetchGuard>>,
    /// The destination repository's old revisions of the pack file, which are deleted once the new revision
    /// has been read back.
    replaced: Vec<PackObject>,
    frames: BTreeMap<FrameId, Side>,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Ours,
    Theirs,
    /// `pgquiet copy` must combine the source's and the destination's versions of this group of backed-up
    /// blocks, because `pgquiet expire` has removed different blocks from each.
    Both,
}

struct Worker<'a> {
    copier: &'a Copier<'a>,
    readers: [FrameReader<'a>; 2],
    pool: BufferPool,
}

impl Copier<'_> {
    pub(super) fn copy_packs(&self, needs: &NeededBlocks, report: &mut Report) -> Result<()> {
        let (store, marked) = (self.to.store(), self.to.damage_marks()?);
        let mut revisions = BTreeMap::<PackId, Vec<PackObject>>::new();
        list_packs(store, None)?
            .into_keys()
            .for_each(|it| revisions.entry(it.id).or_default().push(it));
        let mut groups = StoredGroup::all(self.to.snapshot().store())?;
        let known = known_to_parity(store, &groups, None)?;
        self.observer.phase("copying", None);
        // Reads from object storage are planned far ahead, and each planned transfer may keep a file of the
        // destination open.
        let at_once = match self.from.store().is_remote() && !store.is_remote() {
            true => OpenFileBudget::of_this_process().cached_files,
            false => usize::MAX,
        };
        Vec::from_iter(&needs.packs).chunks(at_once).try_for_each(|packs| {
            let plans = packs.iter().map(|&(&id, needed)| {
                let replaced = revisions.get(&id).cloned().unwrap_or_default();
                self.plan(id, needed, replaced, known.get(&id).copied(), &marked)
            });
            self.transfer(plans, &mut groups, report)
        })
    }

    fn transfer(
        &self,
        plans: impl Iterator<Item = Result<Option<Transfer>>> + Send,
        groups: &mut [StoredGroup],
        report: &mut Report,
    ) -> Result<()> {
        let store = self.to.store();
        // A transfer keeps the pack file open in both repositories.
        let cost =
            TaskCost { bytes: FRAME_BYTES as u64, descriptors: 2 * DESCRIPTORS_PER_SOURCE_FILE };
        let tasks = plans.flat_map(|plan| match plan {
            Ok(None) => Vec::new(),
            Ok(Some(transfer)) => {
                let transfer = Arc::new(transfer);
                let task = |&id| Ok(((Arc::clone(&transfer), id), cost));
                transfer.frames.keys().map(task).collect()
            }
            Err(error) => vec![Err(error)],
        });
        let mut uploads = BackgroundUploads::new(self.to.bytes_in_flight());
        let mut stored = |(_, size)| {
            report.packs += 1;
            report.sent_bytes += size;
        };
        let mut open = None;
        self.from.run_reading(
            self.workers,
            tasks,
            |(transfer, id)| Vec::from_iter((transfer.frames[id] != Side::Theirs).then_some(*id)),
            |pool| Worker {
                copier: self,
                readers: [self.from, self.to].map(|it| FrameReader::new(it, &pool)),
                pool,
            },
            |worker, (transfer, id)| Ok((worker.take(&transfer, id)?, transfer, id)),
            |(frame, transfer, id)| {
                let window = Arc::clone(self.workers.pacer.window());
                let start =
                    || PackUpload::start(store, transfer.name, transfer.ours.index.kind, window);
                let mut upload = open.take().map_or_else(start, Ok)?;
                upload.append(id, frame)?;
                if transfer.frames.keys().next_back() != Some(&id) {
                    open = Some(upload);
                    return Ok(());
                }
                uploads.add(upload, &mut stored)?;
                if !transfer.replaced.is_empty() {
                    uploads.drain(&mut stored)?;
                    read_back(self.to, transfer.name, self.workers)?;
                    for old in transfer.replaced.iter().map(ToString::to_string) {
                        groups
                            .iter_mut()
                            .try_for_each(|it| it.remove(store, &old, &self.workers.pacer))?;
                    }
                    delete_replaced(store, transfer.name, &transfer.replaced)?;
                }
                Ok::<(), Error>(())
            },
        )?;
        uploads.drain(stored)
    }

    /// Decides which parts of one pack file (a file of backed-up blocks) to send to the destination
    /// repository. Returns `None` if the destination has exactly one version of the file, which has all the
    /// needed blocks and is not marked damaged.
    ///
    /// Copying leaves the destination's damage marker for `pgquiet verify` to remove, since other backups
    /// there may need blocks that the source lacks.
    fn plan(
        &self,
        id: PackId,
        needed: &PackBlocks,
        replaced: Vec<PackObject>,
        known_to_parity: Option<PackObject>,
        marked: &BTreeSet<PackId>,
    ) -> Result<Option<Transfer>> {
        let open =
            |&name| split_damage(Pack::open(self.to.store(), name)).map(|it| it.ok().flatten());
        let replaced =
            if replaced.len() > 1 { revisions_of(self.to.store(), id)? } else { replaced };
        let is_lost = replaced.is_empty() && known_to_parity.is_some();
        let theirs = match is_lost {
            true => split_damage(self.to.pack(id))?.ok(),
            false => replaced.iter().find_map(|name| open(name).transpose()).transpose()?,
        };
        let blocks_in = |pack: &Pack, frame| {
            pack.index.frame(frame).map_or(BlockSet::default(), FrameInfo::blocks)
        };
        let their_blocks =
            |frame| theirs.as_ref().map_or(BlockSet::default(), |pack| blocks_in(pack, frame));
        let needed =
            needed.iter().map(|(&ordinal, &blocks)| (FrameId { pack: id, ordinal }, blocks));
        let lacking: Vec<_> =
            needed.filter(|&(frame, blocks)| !their_blocks(frame).includes(blocks)).collect();
        if lacking.is_empty() && !marked.contains(&id) && replaced.len() <= 1 && !is_lost {
            return Ok(None);
        }
        let ours = self.from.pack(id)?;
        let covers = |frame| blocks_in(&ours, frame).includes(their_blocks(frame));
        let mut frames = BTreeMap::new();
        for frame in theirs.iter().flat_map(|pack| &pack.index.frames).map(|frame| frame.id) {
            let is_replaced = (marked.contains(&id) || is_lost) && covers(frame);
            frames.insert(frame, if is_replaced { Side::Ours } else { Side::Theirs });
        }
        // The destination repository's version of this file of backed-up blocks is unreadable. Replace it
        // with the source's whole file, since backups that only the destination has may need any of its
        // blocks.
        if theirs.is_none() && (!replaced.is_empty() || is_lost) {
            frames.extend(ours.index.frames.iter().map(|frame| (frame.id, Side::Ours)));
        }
        for (frame, blocks) in lacking {
            if !blocks_in(&ours, frame).includes(blocks) {
                return Err(Error::damaged(id, "lacks blocks that a backup's file list names"));
            }
            frames.insert(frame, if covers(frame) { Side::Ours } else { Side::Both });
        }
        let highest = replaced.iter().max().copied().max(known_to_parity);
        let name = highest.map_or(Ok(PackObject::first(id)), PackObject::next_revision)?;
        Ok(Some(Transfer { name, ours, theirs, fetched: OnceLock::new(), replaced, frames }))
    }
}

impl Worker<'_> {
    /// Reads one compressed frame of blocks for the pack file that is being written to the destination
    /// repository.
    fn take(&mut self, transfer: &Transfer, id: FrameId) -> Result<EncodedFrame> {
        let taken = self.read(transfer, id);
        if taken.as_ref().is_err_and(Error::is_damage)
            && self.copier.from.successor(&transfer.ours)?.is_some()
        {
            let problem = format!(
                "`pgquiet expire` rewrote the pack file {} while it was being copied",
                id.pack
            );
            return Err(Error::refused(problem, "run `pgquiet copy` again"));
        }
        taken.and_then(|frame| self.copier.check_encoding(frame.encoding).map(|()| frame))
    }

    fn read(&mut self, transfer: &Transfer, id: FrameId) -> Result<EncodedFrame> {
        let Transfer { ours, theirs, frames, fetched, .. } = transfer;
        fetched.get_or_init(|| theirs.as_ref().map(|pack| pack.prefetch()));
        let (keys, [from, to]) = (self.copier.to.store.keys()?, &mut self.readers);
        let mut buffer = self.pool.take();
        match (frames[&id], theirs) {
            (Side::Theirs, Some(theirs)) => to.carry(theirs, id, keys.as_deref(), buffer),
            (Side::Both, Some(theirs)) => {
                let (our_frame, their_frame) = (ours.index.frame(id)?, theirs.index.frame(id)?);
                let mut digests = Vec::new();
                for block in (our_frame.blocks() | their_frame.blocks()).iter() {
                    let is_ours = our_frame.blocks().contains(block);
                    let (reader, pack) =
                        if is_ours { (&mut *from, ours) } else { (&mut *to, theirs) };
                    let (frame, position) = pack.locate(id, block..block + 1)?;
                    let place = &mut buffer[digests.len() * BLOCK_BYTES..][..BLOCK_BYTES];
                    place.copy_from_slice(reader.stored_blocks(pack, frame, position.clone())?);
                    digests.extend_from_slice(&frame.digests[position]);
                }
                let mut encoder = Encoder::new(self.copier.to.compression(None)?);
                let mut merged = encoder.encode(buffer, digests, our_frame.origins.clone());
                merged.dropped = our_frame.dropped & their_frame.dropped;
                Ok(merged)
            }
            _ => from.carry(ours, id, keys.as_deref(), buffer),
        }
    }
}
