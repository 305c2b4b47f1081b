//! Reading frames. No slot leaves this file before it has been checked against its digest.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use quietio::{Buffer, BufferPool};

use crate::frame::Encoding;
use crate::gatherer::GATHERED_SLOTS;
use crate::pack::FrameInfo;
use crate::pack_cache::Pack;
use crate::{Decoder, Error, FrameId, Repository, Result, SLOT_BYTES, slot_digests};

const CACHED_SMALL_FRAMES: NonZeroUsize = NonZeroUsize::new(128).expect("it is not zero");

/// Decoded frames of gathered pages, shared by all workers. One such frame serves many
/// neighbouring ranges of a file, and each range needs a frame of every backup that changed it.
pub(crate) struct SmallFrames(Mutex<LruCache<SmallFrameKey, Arc<Mutex<Vec<u8>>>>>);

/// With the number of stored slots, which tells a pack's revisions apart.
type SmallFrameKey = (FrameId, usize);

impl Default for SmallFrames {
    fn default() -> Self {
        SmallFrames(Mutex::new(LruCache::new(CACHED_SMALL_FRAMES)))
    }
}

/// One worker's means of reading frames. It keeps the last one that it decoded.
pub struct FrameReader<'repository> {
    repository: &'repository Repository,
    stored: Buffer,
    decoded: Buffer,
    decoder: Decoder,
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

fn in_bytes(slots: &Range<usize>) -> Range<usize> {
    slots.start * SLOT_BYTES..slots.end * SLOT_BYTES
}

fn checked<'a>(bytes: &'a [u8], info: &FrameInfo, positions: Range<usize>) -> Result<&'a [u8]> {
    let matches = slot_digests(bytes) == info.digests[positions];
    matches.then_some(bytes).ok_or_else(|| damaged_frame(info.id, "does not match its digests"))
}

impl<'repository> FrameReader<'repository> {
    pub fn new(repository: &'repository Repository, pool: &BufferPool) -> Self {
        let decoder = Decoder::default();
        FrameReader { repository, stored: pool.take(), decoded: pool.take(), decoder, loaded: None }
    }

    pub fn slots(&mut self, id: FrameId, slots: Range<usize>) -> Result<&[u8]> {
        let pack = self.repository.pack(id.pack)?;
        let (info, positions) = pack.locate(id, slots)?;
        if info.digests.len() > GATHERED_SLOTS || positions.len() == info.digests.len() {
            return self.stored_slots(&pack, info, positions);
        }
        let shared = {
            let mut frames = self.repository.small_frames.0.lock().expect("no holder panics");
            Arc::clone(frames.get_or_insert((id, info.digests.len()), Arc::default))
        };
        let mut content = shared.lock().expect("no holder panics");
        if content.is_empty() {
            content.extend_from_slice(self.content(&pack, info)?);
        }
        self.loaded = None;
        let bytes = &mut self.decoded[..positions.len() * SLOT_BYTES];
        bytes.copy_from_slice(&content[in_bytes(&positions)]);
        drop(content);
        checked(bytes, info, positions)
    }

    /// `positions` counts among the slots that this revision of the pack stores.
    pub(crate) fn stored_slots(
        &mut self,
        pack: &Arc<Pack>,
        info: &FrameInfo,
        positions: Range<usize>,
    ) -> Result<&[u8]> {
        checked(&self.content(pack, info)?[in_bytes(&positions)], info, positions)
    }

    pub(crate) fn whole(&mut self, id: FrameId) -> Result<&[u8]> {
        let pack = self.repository.pack(id.pack)?;
        let info = pack.index.frame(id)?;
        self.stored_slots(&pack, info, 0..info.digests.len())
    }

    /// Checks every stored byte of a frame as well as what they decode to, and returns them. A
    /// compressed frame has bits that decoding ignores, and a change in those is still a sign of a
    /// failing disk.
    pub(crate) fn check(&mut self, pack: &Arc<Pack>, id: FrameId) -> Result<&[u8]> {
        let info = pack.index.frame(id)?;
        self.stored_slots(pack, info, 0..info.digests.len())?;
        let stored = &self.stored[self.loaded.as_ref().expect("it was just loaded").stored.clone()];
        let matches = info.encoding.matches(stored);
        matches.then_some(stored).ok_or_else(|| damaged_frame(id, "does not match its digest"))
    }

    /// Decoded, but not checked.
    fn content(&mut self, pack: &Arc<Pack>, info: &FrameInfo) -> Result<&[u8]> {
        let is_loaded = |loaded: &Loaded| loaded.id == info.id && Arc::ptr_eq(&loaded.pack, pack);
        let loaded = match self.loaded.take().filter(is_loaded) {
            Some(loaded) => loaded,
            None => Loaded { id: info.id, pack: Arc::clone(pack), stored: self.load(pack, info)? },
        };
        let stored = self.loaded.insert(loaded).stored.clone();
        Ok(match info.encoding {
            Encoding::Raw => &self.stored[stored],
            _ => &self.decoded[..info.digests.len() * SLOT_BYTES],
        })
    }

    /// Returns where in its buffer the stored bytes are.
    fn load(&mut self, pack: &Pack, info: &FrameInfo) -> Result<Range<usize>> {
        let stored =
            (pack.object.read_into(&mut self.stored, info.offset, info.stored_bytes as usize))
                .map_err(|error| Error::reading(info.id.pack, error))?;
        let (input, output) =
            (&self.stored[stored.clone()], &mut self.decoded[..info.digests.len() * SLOT_BYTES]);
        (self.decoder.decode(info.encoding, input, output))
            .then_some(stored)
            .ok_or_else(|| damaged_frame(info.id, "cannot be decoded"))
    }
}
