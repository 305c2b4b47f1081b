//! Opens pack files, which hold backed-up blocks, and caches their tables of contents (indexes).
//!
//! `pgquiet expire` frees space by replacing a pack file with a rewritten version, called a revision, that
//! lacks the blocks which no backup uses. An unused block stays unused, so whichever revision a reader finds
//! has all that it needs.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use lru::LruCache;
use quietio::OpenFileBudget;
use store::PrefetchGuard;

use crate::crypto::seal::Sealed;
use crate::format::v1::{Encoding, FrameInfo, PackIndex, PackObject};
use crate::storage::groups::StoredGroup;
use crate::storage::healing::HealingObject;
use crate::storage::objects::Objects;
use crate::storage::parity::parity_name;
use crate::storage::revisions::FirstRevisions;
use crate::{BackupId, Error, FrameId, PackId, Result, split_damage};

const CACHED_INDEX_BYTES: usize = 48 << 20;
const CACHED_PACKS: usize = 256;

pub(crate) struct Pack {
    pub name: PackObject,
    pub object: HealingObject,
    pub index: PackIndex,
    pub sealed: Option<Sealed>,
    memory_bytes: usize,
}

/// Lists all stored pack file revisions with their sizes, or only those that one backup wrote.
pub(crate) fn list_packs(
    store: &Objects,
    writer: Option<BackupId>,
) -> Result<BTreeMap<PackObject, u64>> {
    list_by_pack(store, writer, |prefix| prefix.into())
}

/// As [`list_packs`], but lists the packs' parity, with its sizes.
pub(crate) fn list_parity(
    store: &Objects,
    writer: Option<BackupId>,
) -> Result<BTreeMap<PackObject, u64>> {
    list_by_pack(store, writer, parity_name)
}

/// The highest revision of each pack that has parity or is in one of the `groups`, whether or not it exists. A new
/// revision must be higher, or the parity would take it for a damaged form of that one.
pub(crate) fn known_to_parity(
    store: &Objects,
    groups: &[StoredGroup],
    writer: Option<BackupId>,
) -> Result<BTreeMap<PackId, PackObject>> {
    let mut known = Vec::from_iter(list_parity(store, writer)?.into_keys());
    known.extend(groups.iter().flat_map(|group| group.members().map(|(pack, _)| pack)));
    known.sort();
    Ok(known.into_iter().map(|pack| (pack.id, pack)).collect())
}

fn list_by_pack(
    store: &Objects,
    writer: Option<BackupId>,
    folder_of: fn(&str) -> String,
) -> Result<BTreeMap<PackObject, u64>> {
    let prefix = writer.map_or("packs".into(), |writer| format!("packs/{writer}"));
    let parse = |listed: store::ListedObject| {
        Some((PackObject::parse(&format!("{prefix}/{}", listed.name))?, listed.size))
    };
    Ok(store.list(&folder_of(&prefix))?.into_iter().filter_map(parse).collect())
}

impl Pack {
    /// Opens exactly the named version of a pack file (a file of backed-up blocks, which `pgquiet expire` may
    /// rewrite), and reads its table of contents. Returns `None` if that version does not exist.
    pub fn open(store: &Arc<Objects>, name: PackObject) -> Result<Option<Arc<Self>>> {
        let object = HealingObject::open(store, &name.to_string())?;
        object.map(|object| Pack::read(store, name, object)).transpose()
    }

    fn read(store: &Objects, name: PackObject, object: HealingObject) -> Result<Arc<Self>> {
        let (index, sealed) = object.healing(|| PackIndex::read(&object, name.id, store))?;
        let memory_bytes =
            index.frames.iter().map(FrameInfo::memory_bytes).sum::<usize>() + object.memory_bytes();
        Ok(Arc::new(Pack { name, object, index, sealed, memory_bytes }))
    }

    /// Whether a frame of this pack is neither compressed nor encrypted.
    pub fn is_plain(&self, frame: &FrameInfo) -> bool {
        frame.encoding == Encoding::Raw && self.sealed.is_none()
    }

    pub fn can_open(&self, frame: FrameId) -> bool {
        let sealed = self.sealed.as_ref().zip(self.index.position(frame).ok());
        sealed.is_none_or(|(sealed, position)| sealed.can_open(position))
    }

    /// Starts downloading this whole file of backed-up blocks in the background, if it is in object storage.
    pub fn prefetch(&self) -> PrefetchGuard {
        self.object.prefetch(0..self.object.size())
    }

    /// Opens the revision that counts. That was `name` in a listing of which the newest object was stored at `newest`.
    fn open_any_revision(
        store: &Arc<Objects>,
        (mut name, mut newest): (PackObject, Option<Timestamp>),
    ) -> Result<Arc<Self>> {
        let id = name.id;
        // Try several times, since `pgquiet expire` may be replacing the file with a rewritten one under a
        // new name. A listing can pass the new name before it is created and reach the old name after it is
        // deleted.
        for _ in 0..4 {
            let object = HealingObject::open(store, &name.to_string())?;
            // An object that is newer than the listing may have taken a name that expiry has freed since.
            if object.as_ref().is_none_or(|it| it.stored_at() > newest) {
                let (opened, listed) = (name, FirstRevisions::list(store, id.writer)?);
                (name, newest) = (listed.of(id), listed.newest);
                if name != opened {
                    continue;
                }
            }
            if let Some(object) = object {
                return Pack::read(store, name, object);
            }
        }
        let missing = || Error::damaged(id, "is missing");
        let known = known_to_parity(store, &StoredGroup::all(store)?, Some(id.writer))?;
        let name = *known.get(&id).ok_or_else(missing)?;
        let rebuilt = Pack::read(store, name, HealingObject::lost(store, &name.to_string()));
        split_damage(rebuilt)?.map_err(|_| missing())
    }

    /// Finds a frame (a group of backed-up blocks that are compressed together) in this file, and converts
    /// the block numbers `blocks` to positions in the frame. The two differ once `pgquiet expire` has removed
    /// unused blocks from the frame.
    pub fn locate(&self, id: FrameId, blocks: Range<usize>) -> Result<(&FrameInfo, Range<usize>)> {
        let info = self.index.frame(id)?;
        let lacking = || Error::damaged(id.pack, "lacks blocks that a backup's file list names");
        Ok((info, info.positions(blocks).ok_or_else(lacking)?))
    }
}

pub(crate) struct PackCache {
    packs: Mutex<LruCache<PackId, Arc<Pack>>>,
    /// The revisions of each backup's packs, once they have been listed.
    revisions: Mutex<BTreeMap<BackupId, Arc<Mutex<Option<FirstRevisions>>>>>,
}

impl Default for PackCache {
    fn default() -> Self {
        PackCache { packs: Mutex::new(LruCache::unbounded()), revisions: Mutex::default() }
    }
}

impl PackCache {
    pub fn get(&self, store: &Arc<Objects>, id: PackId) -> Result<Arc<Pack>> {
        if let Some(pack) = self.packs.lock().expect("poisoned mutex").get(&id) {
            return Ok(Arc::clone(pack));
        }
        // The pack file is opened outside the cache's lock, since opening may wait for a network.
        let pack = Pack::open_any_revision(store, self.first_revision(store, id)?)?;
        let capacity = match store.is_remote() {
            false => CACHED_PACKS.min(OpenFileBudget::of_this_process().cached_files),
            true => CACHED_PACKS,
        };
        let mut packs = self.packs.lock().expect("poisoned mutex");
        while packs.len() >= capacity
            || packs.iter().map(|(_, pack)| pack.memory_bytes).sum::<usize>() > CACHED_INDEX_BYTES
        {
            packs.pop_lru();
        }
        Ok(Arc::clone(packs.get_or_insert(id, || pack)))
    }

    fn first_revision(
        &self,
        store: &Objects,
        id: PackId,
    ) -> Result<(PackObject, Option<Timestamp>)> {
        let of_writer = Arc::clone(
            self.revisions.lock().expect("poisoned mutex").entry(id.writer).or_default(),
        );
        let mut known = of_writer.lock().expect("poisoned mutex");
        let listed = known.take().map_or_else(|| FirstRevisions::list(store, id.writer), Ok)?;
        let listed = known.insert(listed);
        Ok((listed.of(id), listed.newest))
    }

    pub fn forget(&self, pack: &Pack) {
        let mut packs = self.packs.lock().expect("poisoned mutex");
        if packs.peek(&pack.name.id).is_some_and(|cached| cached.name == pack.name) {
            packs.pop(&pack.name.id);
        }
    }

    /// Closes all cached pack files, since a deleted file keeps its disk space while it is open.
    pub fn close_all(&self) {
        self.packs.lock().expect("poisoned mutex").clear();
        self.revisions.lock().expect("poisoned mutex").clear();
    }
}

const CACHED_SMALL_FRAMES: NonZeroUsize = NonZeroUsize::new(128).expect("it is not zero");

/// A cache of decompressed data that the threads which read a backup share. An incremental backup compresses
/// changed pages from far-apart places together, while files are read 1 MiB at a time. Without the cache,
/// each such group of pages would be decompressed again for every 1 MiB that has one of its pages.
pub(crate) struct SmallFrames(pub Mutex<LruCache<SmallFrameKey, Arc<Mutex<Vec<u8>>>>>);

/// The cache key of a decompressed frame of blocks: its id, and its block count, which changes when expiry
/// rewrites the frame.
type SmallFrameKey = (FrameId, usize);

impl Default for SmallFrames {
    fn default() -> Self {
        SmallFrames(Mutex::new(LruCache::new(CACHED_SMALL_FRAMES)))
    }
}
