//! An archived file: frames of 1 MiB, then their index, then a trailer.

use serde::{Deserialize, Serialize};
use store::{Object, Upload};

use crate::frame::Encoding;
use crate::{Decoder, Digest, Encoder, Error, FRAME_BYTES, Result, trailer};

const MAGIC: &[u8; 8] = b"pgqwal_1";

#[derive(Serialize, Deserialize)]
struct Index {
    name: String,
    /// Identifies the file on the server's disk, if it was stored before the server asked.
    origin: Option<Digest>,
    frames: Vec<FrameInfo>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct FrameInfo {
    /// [`FRAME_BYTES`] in all but the last.
    bytes: u32,
    stored_bytes: u32,
    encoding: Encoding,
    digest: Digest,
}

pub struct WalFrame {
    info: FrameInfo,
    stored: Vec<u8>,
}

impl Encoder {
    /// `scratch` is at least as long as `bytes`.
    pub fn encode_wal(&mut self, bytes: &[u8], scratch: &mut [u8]) -> WalFrame {
        assert!((1..=FRAME_BYTES).contains(&bytes.len()), "a frame has at most 1 MiB");
        let compressed = self.compress(bytes, &mut scratch[..bytes.len() - 1]);
        let (stored, encoding) = compressed.map_or_else(
            || (bytes.to_vec(), Encoding::Raw),
            |(length, encoding)| (scratch[..length].to_vec(), encoding),
        );
        let (digest, stored_bytes) = (Digest::of(bytes), stored.len() as u32);
        WalFrame {
            info: FrameInfo { bytes: bytes.len() as u32, stored_bytes, encoding, digest },
            stored,
        }
    }
}

pub(super) fn write(
    mut upload: Box<dyn Upload>,
    name: &str,
    frames: &[WalFrame],
    origin: Option<Digest>,
) -> Result<bool> {
    frames.iter().try_for_each(|frame| upload.append(&frame.stored))?;
    let frames = frames.iter().map(|frame| frame.info).collect();
    upload.append(&trailer::seal(&Index { name: name.into(), origin, frames }, MAGIC))?;
    Ok(upload.finish()?)
}

/// No byte leaves it unchecked.
pub struct WalFile {
    object: Box<dyn Object>,
    location: String,
    index: Index,
}

impl WalFile {
    pub(super) fn open(object: Box<dyn Object>, location: String, name: &str) -> Result<Self> {
        let (index, frames_end): (Index, _) = trailer::read(&*object, &location, MAGIC)?;
        if index.name != name {
            return Err(Error::damaged(
                location,
                format!("holds the contents of {:?}", index.name),
            ));
        }
        let is_sound = |(number, frame): (usize, &FrameInfo)| {
            let least = if number + 1 == index.frames.len() { 1 } else { FRAME_BYTES };
            (least..=FRAME_BYTES).contains(&(frame.bytes as usize))
                && frame.stored_bytes <= frame.bytes
        };
        if !index.frames.iter().enumerate().all(is_sound)
            || stored_bytes(&index.frames) != frames_end
        {
            return Err(Error::damaged(location, "has a malformed index"));
        }
        Ok(WalFile { object, location, index })
    }

    pub fn length(&self) -> usize {
        self.index.frames.iter().map(|frame| frame.bytes as usize).sum()
    }

    pub fn frame_count(&self) -> usize {
        self.index.frames.len()
    }

    pub fn origin(&self) -> Option<Digest> {
        self.index.origin
    }

    /// Whether it was made from the same bytes, however they were compressed.
    pub fn was_made_of(&self, frames: &[WalFrame]) -> bool {
        let ours = self.index.frames.iter().map(|frame| frame.digest);
        ours.eq(frames.iter().map(|frame| frame.info.digest))
    }

    /// `output` has room for [`FRAME_BYTES`].
    pub fn read_frame<'a>(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let (info, offset) =
            (self.index.frames[number], stored_bytes(&self.index.frames[..number]));
        let stored = (self.object.read(offset, info.stored_bytes as usize))
            .map_err(|error| Error::reading(&self.location, error))?;
        let output = &mut output[..info.bytes as usize];
        if info.encoding == Encoding::Raw && stored.len() == output.len() {
            output.copy_from_slice(&stored);
        }
        let is_whole = info.encoding.matches(&stored)
            && decoder.decode(info.encoding, &stored, output)
            && Digest::of(output) == info.digest;
        let problem = || format!("has a frame, number {number}, that does not match its digest");
        is_whole.then_some(&*output).ok_or_else(|| Error::damaged(&self.location, problem()))
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        let (mut bytes, mut decoder) = (vec![0; self.length()], Decoder::default());
        for (number, output) in bytes.chunks_mut(FRAME_BYTES).enumerate() {
            self.read_frame(number, &mut decoder, output)?;
        }
        Ok(bytes)
    }
}

fn stored_bytes(frames: &[FrameInfo]) -> u64 {
    frames.iter().map(|frame| u64::from(frame.stored_bytes)).sum()
}
