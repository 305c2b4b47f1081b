//! Compares the stream with what is stored of its first segment, by digests, for a receiver that
//! cannot decrypt that. A digest vouches for nothing before the end of its frame, so the stream is held
//! back until it has passed them all. It is then stored again, and replaces those pieces.

use std::ops::Range;

use pgformat::wal::Segment;
use repo::{Digest, WalFile};

use super::disagreement;
use crate::Result;

#[derive(Clone)]
pub(super) struct Overlap {
    pub segment: Segment,
    /// Those not yet compared.
    frames: Vec<(Range<usize>, Digest)>,
    received: Vec<u8>,
}

impl Overlap {
    pub fn new(segment: Segment, pieces: &[(usize, WalFile)]) -> Self {
        let frames = pieces.iter().flat_map(|(offset, file)| {
            file.frame_digests()
                .map(move |(bytes, digest)| (offset + bytes.start..offset + bytes.end, digest))
        });
        Overlap { segment, frames: frames.collect(), received: Vec::new() }
    }

    /// Takes the next bytes. Once every frame has agreed, it returns all of them from the segment's start.
    pub fn check(&mut self, offset: usize, bytes: &[u8]) -> Result<Option<Vec<u8>>> {
        self.received.truncate(offset);
        self.received.extend_from_slice(bytes);
        let received = &self.received;
        let mut complete = self.frames.extract_if(.., |(bytes, _)| bytes.end <= received.len());
        if complete.any(|(bytes, digest)| Digest::of(&received[bytes]) != digest) {
            return Err(disagreement(self.segment));
        }
        drop(complete);
        Ok(self.frames.is_empty().then(|| std::mem::take(&mut self.received)))
    }
}
