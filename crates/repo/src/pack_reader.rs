//! Reading frames. No slot leaves this file before it has been checked against its digest.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use quietio::{Buffer, BufferPool, at_low_priority};
use store::{Object, Store};

use crate::frame::Encoding;
use crate::pack::{FrameInfo, PackIndex};
use crate::{Digest, Error, FrameId, PackId, Repository, Result, SLOT_BYTES, slot_digests};

const CACHED_INDEX_BYTES: u64 = 32 << 20;
/// Each holds up to two descriptors.
const CACHED_PACKS: usize = 256;

pub(crate) struct Pack {
    pub object: Box<dyn Object>,
    pub index: PackIndex,
    index_bytes: u64,
}

/// Open packs with their indexes, the most recently used last.
#[derive(Default)]
pub(crate) struct PackCache(Mutex<VecDeque<Arc<Pack>>>);

impl PackCache {
    pub fn get(&self, store: &dyn Store, id: PackId) -> Result<Arc<Pack>> {
        let mut packs = self.0.lock().expect("no holder panics");
        let cached = packs
            .iter()
            .rposition(|pack| pack.index.id == id)
            .and_then(|position| packs.remove(position));
        let pack = match cached {
            Some(pack) => pack,
            None => {
                while packs.len() >= CACHED_PACKS
                    || packs.iter().map(|pack| pack.index_bytes).sum::<u64>() > CACHED_INDEX_BYTES
                {
                    packs.pop_front();
                }
                let object =
                    store.open(&id.to_string()).map_err(|error| Error::reading(id, error))?;
                let (index, index_bytes) = PackIndex::read(&*object, id)?;
                Arc::new(Pack { object, index, index_bytes })
            }
        };
        packs.push_back(Arc::clone(&pack));
        Ok(pack)
    }
}

/// One worker's means of reading frames. It keeps the last one that it decoded.
pub struct FrameReader<'repository> {
    repository: &'repository Repository,
    stored: Buffer,
    decoded: Buffer,
    zstd: zstd::bulk::Decompressor<'static>,
    loaded: Option<Loaded>,
}

struct Loaded {
    id: FrameId,
    pack: Arc<Pack>,
    stored: Range<usize>,
}

fn damaged_frame(id: FrameId, problem: &str) -> Error {
    Error::damaged(id.pack, format!("has a frame, number {}, that {problem}", id.ordinal))
}

impl<'repository> FrameReader<'repository> {
    pub fn new(repository: &'repository Repository, pool: &BufferPool) -> Self {
        let zstd = zstd::bulk::Decompressor::new()
            .expect("a context with no dictionary needs only memory");
        FrameReader { repository, stored: pool.take(), decoded: pool.take(), zstd, loaded: None }
    }

    pub fn slots(&mut self, id: FrameId, slots: Range<usize>) -> Result<&[u8]> {
        if self.loaded.as_ref().is_none_or(|loaded| loaded.id != id) {
            self.load(id)?;
        }
        let loaded = self.loaded.as_ref().expect("it was just loaded");
        let info = loaded.pack.index.frame(id)?;
        let digests = info
            .digests
            .get(slots.clone())
            .ok_or_else(|| damaged_frame(id, "is shorter than a listing says"))?;
        let content = if info.encoding == Encoding::Raw {
            &self.stored[loaded.stored.clone()]
        } else {
            &self.decoded[..]
        };
        let bytes = &content[slots.start * SLOT_BYTES..slots.end * SLOT_BYTES];
        if slot_digests(bytes) != digests {
            return Err(damaged_frame(id, "does not match its digests"));
        }
        Ok(bytes)
    }

    pub(crate) fn whole(&mut self, id: FrameId) -> Result<&[u8]> {
        let slots = self.repository.pack_holding(id)?.index.frame(id)?.digests.len();
        self.slots(id, 0..slots)
    }

    /// Checks every stored byte of a frame as well as what they decode to: a compressed frame has
    /// bits that decoding ignores, and a change in those is still a sign of a failing disk.
    pub fn check(&mut self, id: FrameId) -> Result<()> {
        self.whole(id)?;
        let loaded = self.loaded.as_ref().expect("it was just loaded");
        match loaded.pack.index.frame(id)?.encoding {
            Encoding::Lz4(digest) | Encoding::Zstd(digest)
                if digest != Digest::of(&self.stored[loaded.stored.clone()]) =>
            {
                Err(damaged_frame(id, "does not match its digest"))
            }
            _ => Ok(()),
        }
    }

    fn load(&mut self, id: FrameId) -> Result<()> {
        self.loaded = None;
        let pack = self.repository.pack_holding(id)?;
        let info: &FrameInfo = pack.index.frame(id)?;
        let stored =
            (pack.object.read_into(&mut self.stored, info.offset, info.stored_bytes as usize))
                .map_err(|error| Error::reading(id.pack, error))?;
        let (input, output) =
            (&self.stored[stored.clone()], &mut self.decoded[..info.digests.len() * SLOT_BYTES]);
        let length = match info.encoding {
            Encoding::Raw => Some(input.len()),
            Encoding::Lz4(_) => {
                at_low_priority(|| lz4_flex::block::decompress_into(input, output).ok())
            }
            Encoding::Zstd(_) => {
                at_low_priority(|| self.zstd.decompress_to_buffer(input, output).ok())
            }
        };
        if length != Some(output.len()) {
            return Err(damaged_frame(id, "cannot be decoded"));
        }
        self.loaded = Some(Loaded { id, pack, stored });
        Ok(())
    }
}
