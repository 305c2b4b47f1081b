//! Compares the stream with what is stored of its first segment, by digests, for a receiver that
//! cannot decrypt that. The stream is stored again, and replaces those pieces once it has passed them.

use std::ops::Range;

use pgformat::wal::Segment;
use repo::{Digest, WalFile};

use super::disagreement;
use crate::Result;

#[derive(Clone)]
pub(super) struct Overlap {
    segment: Segment,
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

    /// A segment is always streamed from its start.
    pub fn check(&mut self, segment: Segment, offset: usize, bytes: &[u8]) -> Result<()> {
        if segment != self.segment || self.frames.is_empty() {
            return Ok(());
        }
        self.received.truncate(offset);
        self.received.extend_from_slice(bytes);
        let received = &self.received;
        let mut complete = self.frames.extract_if(.., |(bytes, _)| bytes.end <= received.len());
        let agrees = complete.all(|(bytes, digest)| Digest::of(&received[bytes]) == digest);
        agrees.then_some(()).ok_or_else(|| disagreement(segment))
    }
}
