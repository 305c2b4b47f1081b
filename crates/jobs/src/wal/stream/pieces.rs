//! Stores an unfinished segment over a network as pieces, so that at most twice its bytes are uploaded.
//!
//! Each piece has only the new bytes, and the whole segment replaces them all in the end. In between, runs of small pieces
//! are merged as far as the limit allows, since a restore needs a request for each piece.

use std::ops::Range;

use pgformat::wal::Segment;
use quietio::Result;
use repo::{PartialSegmentName, WalFrame};

use crate::wal::publish::ArchiveWriter;

/// How many pieces of one level are merged if the limit allows it, and how many are merged even if not.
const MERGED_PIECES: [usize; 2] = [32, 512];
/// A piece of this size is never merged, so its bytes need not be kept.
const FINAL_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Pieces {
    /// The stored pieces that may yet be merged, each with how often it has been.
    mergeable: Vec<(Range<usize>, u32)>,
    /// The segment's bytes from `start` on: those of `mergeable`, and those that are not stored yet.
    bytes: Vec<u8>,
    start: usize,
    /// The compressed size of all bytes, which is what the whole segment will take at most, and that of all merges.
    first_uploads: usize,
    merges: usize,
}

fn size_of(frames: &[WalFrame]) -> usize {
    frames.iter().map(WalFrame::stored_bytes).sum()
}

impl Pieces {
    pub fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Stores the bytes that have been appended since the last call. Returns false instead if they may change `wal_level`,
    /// which only a file with the segment's start can show.
    pub fn store(&mut self, writer: &ArchiveWriter<'_>, segment: Segment) -> Result<bool> {
        let end = self.start + self.bytes.len();
        let new = self.mergeable.last().map_or(self.start, |(it, _)| it.end)..end;
        if new.is_empty() {
            return Ok(true);
        }
        let frames = writer.encode(&self.bytes[new.start - self.start..]);
        if new.start > 0 && WalFrame::wal_that_may_change_parameters(&frames).is_some() {
            return Ok(false);
        }
        let name = PartialSegmentName::name_in(segment, new.clone());
        writer.store(&name, &frames, None)?;
        // The segment's start has what earlier receivers have stored.
        if new.start == 0 {
            writer.delete_superseded(segment, name)?;
        }
        self.first_uploads += size_of(&frames);
        self.mergeable.push((new, 0));
        while self.merge(writer, segment)? {}
        if self.mergeable.last().is_some_and(|(it, _)| it.len() >= FINAL_BYTES) {
            self.forget_stored();
        }
        Ok(true)
    }

    /// Notes that all the bytes so far are stored, and are not to be merged.
    pub fn forget_stored(&mut self) {
        self.start += std::mem::take(&mut self.bytes).len();
        self.mergeable.clear();
    }

    /// Merges the last pieces if enough are of one level, and returns whether it did.
    fn merge(&mut self, writer: &ArchiveWriter<'_>, segment: Segment) -> Result<bool> {
        let Some((last, level)) = self.mergeable.last().cloned() else { return Ok(false) };
        let first = self.mergeable.iter().rposition(|it| it.1 != level).map_or(0, |it| it + 1);
        let count = self.mergeable.len() - first;
        if !count.is_multiple_of(MERGED_PIECES[0]) {
            return Ok(false);
        }
        let range = self.mergeable[first].0.start..last.end;
        let frames = writer.encode(&self.bytes[range.start - self.start..]);
        // A tenth is left for indexes and parity.
        let planned = (2 * self.first_uploads + self.merges + size_of(&frames)) * 11 / 10;
        if planned > 2 * range.end && count < MERGED_PIECES[1] {
            return Ok(false);
        }
        let name = PartialSegmentName::name_in(segment, range.clone());
        writer.store(&name, &frames, None)?;
        self.merges += size_of(&frames);
        self.mergeable.splice(first.., [(range, level + 1)]);
        writer.delete_superseded(segment, name).map(|()| true)
    }
}
