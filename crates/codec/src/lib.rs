//! Lossless compression that knows PostgreSQL's heap pages, index pages and WAL records.
//!
//! A general compressor sees fields of many kinds interleaved. This one takes a frame apart into a column for
//! each field, leaves out what can be computed, and gives each column the encoding that suits it. Any bytes
//! come back exactly, and bytes that it does not recognize are left to zstd.
//!
//! This crate does no I/O, and needs no catalog. `docs/codec.md` specifies the encoding. PostgreSQL's constants are
//! repeated here rather than taken from `pgformat`, because stored frames depend on them.

mod choices;
mod column;
mod heap;
mod index;
mod page;
mod parts;
mod rows;
mod simd;
mod span;
mod stream;
mod wal;

use std::panic::{AssertUnwindSafe, catch_unwind};

use column::bytes;
pub use simd::InstructionSet;
use stream::{Reader, Writer};

pub const MAX_FRAME_BYTES: usize = 1 << 20;

// What a frame holds.
const BYTES: u8 = 0;
const PAGES: u8 = 1;
const WAL: u8 = 2;

/// The bytes that zstd is tried on, to tell whether it might do better on the whole frame.
const TRIAL_BYTES: usize = 2 * page::BLCKSZ;
/// A frame that has shrunk this many times has too little left to gain for the trial to be worth its time.
const AMPLE_RATIO: usize = 64;

/// How many times a frame's size its columns may take in memory.
const MEMORY_FACTOR: usize = 40;
/// The encoder keeps well within that, so that a later decoder may need a little more for the same frame.
const ENCODER_MEMORY_FACTOR: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the compressed frame is damaged")]
pub struct Damaged;

type Result<T> = std::result::Result<T, Damaged>;

fn ensure(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Damaged) }
}

pub struct Encoder {
    writer: Writer,
    decoder: Decoder,
    encoded: Vec<u8>,
    decoded: Vec<u8>,
    rejected_frames: u64,
}

impl Default for Encoder {
    fn default() -> Self {
        let (decoder, encoded, decoded) = Default::default();
        Encoder { writer: Writer::new(), decoder, encoded, decoded, rejected_frames: 0 }
    }
}

impl Encoder {
    /// Encodes a frame of at most [`MAX_FRAME_BYTES`]. The result may be a few bytes longer than the frame.
    ///
    /// A frame that was taken apart is decoded again and compared, and is left to zstd if it does not come back.
    /// A fault in this crate therefore cannot damage what is stored.
    pub fn encode(&mut self, frame: &[u8]) -> &[u8] {
        assert!(frame.len() <= MAX_FRAME_BYTES, "a frame has at most 1 MiB");
        self.encoded.clear();
        // A panic would otherwise recur on the same WAL segment, and stop its archiving for good.
        let is_sound =
            catch_unwind(AssertUnwindSafe(|| !self.take_apart(frame) || self.comes_back(frame)));
        if !is_sound.unwrap_or(false) {
            *self = Encoder { rejected_frames: self.rejected_frames + 1, ..Encoder::default() };
        }
        if self.encoded.is_empty() || self.might_lose_to_zstd(frame) {
            let mut plain = Vec::new();
            self.writer.byte(BYTES);
            bytes::write(&mut self.writer, frame, 1);
            self.writer.finish(&mut plain);
            if self.encoded.is_empty() || plain.len() < self.encoded.len() {
                self.encoded = plain;
            }
        }
        &self.encoded
    }

    /// How many frames were left to zstd because they did not come back.
    pub fn rejected_frames(&self) -> u64 {
        self.rejected_frames
    }

    fn take_apart(&mut self, frame: &[u8]) -> bool {
        let writer = &mut self.writer;
        if wal::is_wal(frame) {
            writer.byte(WAL);
            wal::write(writer, frame);
        } else {
            writer.byte(PAGES);
            if !frame.len().is_multiple_of(page::BLCKSZ) || !page::write(writer, frame, false) {
                writer.control.clear();
                return false;
            }
        }
        writer.finish(&mut self.encoded);
        true
    }

    fn comes_back(&mut self, frame: &[u8]) -> bool {
        self.decoded.resize(frame.len(), 0);
        self.decoder.decode_within(ENCODER_MEMORY_FACTOR, &self.encoded, &mut self.decoded).is_ok()
            && self.decoded == frame
    }

    fn might_lose_to_zstd(&mut self, frame: &[u8]) -> bool {
        if frame.len() <= 2 * TRIAL_BYTES {
            return true;
        }
        if self.encoded.len() < frame.len() / AMPLE_RATIO {
            return false;
        }
        let trial = &frame[(frame.len() / 2) & !(page::BLCKSZ - 1)..][..TRIAL_BYTES];
        let trial_size = self.writer.measure(|writer| bytes::write(writer, trial, 1));
        // zstd does better on a whole frame than on a small part of it.
        self.encoded.len() * TRIAL_BYTES * 4 > trial_size * frame.len() * 3
    }
}

#[derive(Default)]
pub struct Decoder {
    zstd: zstd::bulk::Decompressor<'static>,
    control: Vec<u8>,
}

impl Decoder {
    /// Decodes into `frame`, which must have the length of the frame that was encoded.
    ///
    /// The encoding has no checksum, so damage may give other bytes rather than an error. Whatever the input,
    /// time and memory stay in proportion to the frame's length.
    pub fn decode(&mut self, encoded: &[u8], frame: &mut [u8]) -> Result<()> {
        self.decode_within(MEMORY_FACTOR, encoded, frame)
    }

    fn decode_within(
        &mut self,
        memory_factor: usize,
        encoded: &[u8],
        frame: &mut [u8],
    ) -> Result<()> {
        ensure(frame.len() <= MAX_FRAME_BYTES)?;
        let allowance = memory_factor * (frame.len() + page::BLCKSZ);
        let mut reader =
            Reader::new(encoded, &mut self.zstd, &mut self.control, frame.len(), allowance)?;
        match reader.byte()? {
            BYTES => bytes::read_into(&mut reader, frame)?,
            PAGES if frame.len().is_multiple_of(page::BLCKSZ) => {
                frame.fill(0);
                page::read(&mut reader, frame)?
            }
            WAL => {
                frame.fill(0);
                wal::read(&mut reader, frame)?
            }
            _ => return Err(Damaged),
        }
        ensure(reader.is_at_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_does_not_come_back_is_left_to_zstd() {
        let frame = testkit::frames::heap_pages(&mut fastrand::Rng::with_seed(1), 8);
        // A stray byte in the bulk stream stands in for a fault: it shifts every column that follows.
        let mut encoder = Encoder::default();
        encoder.writer.bulk.push(7);
        let mut decoded = vec![0; frame.len()];
        assert_eq!(Decoder::default().decode(encoder.encode(&frame), &mut decoded), Ok(()));
        assert!(decoded == frame);
        assert_eq!(encoder.rejected_frames(), 1);
    }
}
