//! A pack's layout, and writing one: frames, then their index, then a trailer.
//!
//! The trailer is the index's length (32 bits, little-endian), its digest, and [`MAGIC`].

use std::sync::Arc;

use quietio::WriteWindow;
use serde::{Deserialize, Serialize};
use store::{Object, Upload};

use crate::frame::Encoding;
use crate::{
    Digest, Draft, EncodedFrame, Error, FRAME_SLOTS, FrameId, Origin, PackId, Result, SLOT_BYTES,
};

pub const DEFAULT_PACK_BYTES: u64 = 128 << 20;
/// Readers hold whole indexes, so a pack of very compressible pages ends here instead.
const FULL_INDEX_BYTES: usize = 2 << 20;
const LARGEST_INDEX_BYTES: u64 = 64 << 20;
const MAGIC: &[u8; 8] = b"pgqpack1";
const TRAILER_BYTES: u64 = 4 + 16 + 8;

/// Kinds are kept apart because they are read, kept and (once sealed) keyed differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PackKind {
    Files,
    Wal,
    Listings,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PackIndex {
    pub id: PackId,
    pub kind: PackKind,
    /// Raw frames start at multiples of this, so that a filesystem can clone them.
    pub alignment: u32,
    /// In order of id, which is also the order of offset.
    pub frames: Vec<FrameInfo>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FrameInfo {
    pub id: FrameId,
    pub offset: u64,
    pub stored_bytes: u32,
    pub encoding: Encoding,
    pub digests: Vec<Digest>,
    pub origins: Vec<Origin>,
}

impl FrameInfo {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.stored_bytes.into())
    }

    fn is_sound(&self) -> bool {
        let (slots, stored) = (self.digests.len(), self.stored_bytes as usize);
        let origin_slots: usize = self.origins.iter().map(|origin| usize::from(origin.slots)).sum();
        let size_fits = if self.encoding == Encoding::Raw {
            stored == slots * SLOT_BYTES
        } else {
            stored < slots * SLOT_BYTES
        };
        (1..=FRAME_SLOTS).contains(&slots) && size_fits && origin_slots <= slots
    }
}

impl PackIndex {
    /// Returns the index with its stored length.
    pub fn read(object: &dyn Object, id: PackId) -> Result<(Self, u64)> {
        let read = |offset, length: u64| {
            object.read(offset, length as usize).map_err(|error| Error::reading(id, error))
        };
        let trailer_start = object.size().saturating_sub(TRAILER_BYTES);
        let trailer = read(trailer_start, TRAILER_BYTES)?;
        let (length, digest) =
            (trailer.strip_suffix(MAGIC).and_then(|rest| rest.split_first_chunk::<4>()))
                .ok_or_else(|| Error::damaged(id, "is cut short or has lost its trailer"))?;
        let length =
            u64::from(u32::from_le_bytes(*length)).min(trailer_start).min(LARGEST_INDEX_BYTES);
        let bytes = read(trailer_start - length, length)?;
        if Digest::of(&bytes).0 != digest {
            return Err(Error::damaged(id, "has an index that does not match its digest"));
        }
        match postcard::from_bytes::<PackIndex>(&bytes) {
            Ok(index) if index.id != id => {
                Err(Error::damaged(id, format!("holds the contents of {}", index.id)))
            }
            Ok(index) if index.is_sound(trailer_start - length) => Ok((index, length)),
            _ => Err(Error::damaged(id, "has a malformed index")),
        }
    }

    fn is_sound(&self, frames_end: u64) -> bool {
        self.frames.iter().all(FrameInfo::is_sound)
            && self
                .frames
                .windows(2)
                .all(|pair| pair[0].id < pair[1].id && pair[0].end() <= pair[1].offset)
            && self.frames.last().is_some_and(|last| last.end() == frames_end)
    }

    pub fn frame(&self, id: FrameId) -> Result<&FrameInfo> {
        let position = self.frames.binary_search_by_key(&id, |frame| frame.id);
        position
            .map(|position| &self.frames[position])
            .map_err(|_| Error::damaged(self.id, format!("lacks frame {}", id.ordinal)))
    }
}

/// Appends frames to a backup's packs, starting a new pack whenever one is full.
pub struct PackWriter<'draft> {
    draft: &'draft Draft<'draft>,
    kind: PackKind,
    window: Arc<WriteWindow>,
    open: Option<OpenPack>,
}

struct OpenPack {
    upload: Box<dyn Upload>,
    index: PackIndex,
    length: u64,
    index_bytes: usize,
}

impl<'draft> PackWriter<'draft> {
    pub fn new(draft: &'draft Draft<'draft>, kind: PackKind, window: Arc<WriteWindow>) -> Self {
        PackWriter { draft, kind, window, open: None }
    }

    /// The frame is durable only once its pack is sealed. After an error the open pack is gone,
    /// with all the frames in it.
    pub fn append(&mut self, frame: EncodedFrame) -> Result<FrameId> {
        let mut pack = self.open.take().map_or_else(|| self.start(), Ok)?;
        let alignment =
            if frame.encoding == Encoding::Raw { pack.index.alignment.into() } else { 1 };
        let offset = pack.length.next_multiple_of(alignment);
        pack.upload.append(&vec![0; (offset - pack.length) as usize])?;
        pack.upload.append(frame.stored())?;

        let id = FrameId { pack: pack.index.id, ordinal: pack.index.frames.len() as u32 };
        let stored_bytes = frame.stored().len() as u32;
        let EncodedFrame { encoding, digests, origins, .. } = frame;
        let origin_bytes: usize =
            origins.iter().map(|origin| size_of::<Origin>() + origin.path.0.len()).sum();
        pack.index_bytes += size_of::<FrameInfo>() + size_of_val(&*digests) + origin_bytes;
        pack.index.frames.push(FrameInfo { id, offset, stored_bytes, encoding, digests, origins });
        pack.length = offset + u64::from(stored_bytes);

        let is_full = pack.length >= self.draft.pack_bytes || pack.index_bytes >= FULL_INDEX_BYTES;
        self.open = Some(pack);
        if is_full {
            self.seal()?;
        }
        Ok(id)
    }

    /// Makes every frame appended so far durable.
    pub fn seal(&mut self) -> Result<()> {
        let Some(OpenPack { mut upload, index, length, .. }) = self.open.take() else {
            return Ok(());
        };
        let mut tail =
            postcard::to_stdvec(&index).expect("an index has nothing that cannot be encoded");
        let (index_length, digest) = (tail.len() as u32, Digest::of(&tail));
        tail.extend([&index_length.to_le_bytes()[..], &digest.0, MAGIC].concat());
        upload.append(&tail)?;
        if !upload.finish()? {
            return Err(Error::Interfered(index.id.to_string()));
        }
        self.draft.note_sealed(index.id, length + tail.len() as u64);
        Ok(())
    }

    fn start(&self) -> Result<OpenPack> {
        let id = self.draft.next_pack();
        let store = self.draft.repository.store();
        let upload = store.create(&id.to_string(), Arc::clone(&self.window))?;
        let alignment = store.clone_alignment().max(SLOT_BYTES as u32);
        Ok(OpenPack {
            upload,
            index: PackIndex { id, kind: self.kind, alignment, frames: Vec::new() },
            length: 0,
            index_bytes: 0,
        })
    }
}
