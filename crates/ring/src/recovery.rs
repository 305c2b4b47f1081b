//! Finding the unreleased entries.
//!
//! A dead writer leaves a hole of unknown length, so every line of the file is examined. Nothing
//! limits the search to one lap after the released position: if that position is the earlier of
//! the two, or a writer is running, later entries may lie in space that has been reused since.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;

use crate::device::{Blocks, Source};
use crate::format::{
    BLOCK_BYTES, DATA_OFFSET, EntryHeader, Epoch, Identity, LARGEST_ENTRY_BYTES, LINE_BYTES,
    RECORD_BYTES, Record, STATE_BLOCKS, State, salted_crc, span_of,
};
use crate::{Entry, Error, Position, Result};

const WINDOW_BYTES: u64 = 4 * LARGEST_ENTRY_BYTES;
/// A slow reader beside a writer may catch each state block in the middle of an update.
const STATE_ATTEMPTS: usize = 3;

pub struct Recovered {
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// The parts of the file that the result rests on.
    pub evidence: Vec<Range<u64>>,
    /// What a new opening must store before it appends.
    pub next_state: State,
}

pub fn recover(source: &impl Source, identity: &Identity, path: &Path) -> Result<Recovered> {
    let failed = Error::io("read", path);
    let state = newest_state(source, identity).map_err(&failed)?.ok_or_else(|| Error::Damaged {
        path: path.to_owned(),
        cause: "both copies of its state fail their checksums".to_owned(),
    })?;
    let mut found = scan(source, identity, state.released).map_err(&failed)?;
    found.sort_by_key(|(header, _)| header.position);

    // An opening writes over the torn entries at the end of the one before, and a torn write of its
    // own may supply just the words that one of those lacked.
    let epochs = found.iter().map(|(header, _)| header.epoch).chain([state.epoch]);
    let starts: BTreeMap<_, _> = epochs.map(|epoch| (epoch.number, epoch.start)).collect();
    found.retain(|(header, _)| {
        let next_epoch = starts.range(header.epoch.number + 1..).next();
        next_epoch.is_none_or(|(_, &start)| header.position < start)
    });

    let ends = found.iter().map(|(header, _)| header.end());
    let end = ends.fold(state.released.max(state.epoch.start), u64::max);
    // What lies more than a lap back has been released, whatever the state says.
    let released = state.released.max(end.saturating_sub(identity.capacity()));
    found.retain(|(header, _)| header.position >= released);

    let number = starts.into_keys().fold(0, u64::max) + 1;
    let epoch = Epoch { number, start: end };
    let place = |header: &EntryHeader| {
        let offset = identity.offset_of(header.position);
        offset..offset + u64::from(header.span_bytes)
    };
    let entry = |(header, bytes): (EntryHeader, _)| Entry {
        tag: header.tag,
        bytes,
        end: Position(header.end()),
    };
    Ok(Recovered {
        evidence: found.iter().map(|(header, _)| place(header)).chain([STATE_BLOCKS]).collect(),
        entries: found.into_iter().map(entry).collect(),
        next_state: State { sequence: state.sequence + 1, epoch, released },
    })
}

fn newest_state(source: &impl Source, identity: &Identity) -> io::Result<Option<State>> {
    for _ in 0..STATE_ATTEMPTS {
        let mut window = Window::new(source, STATE_BLOCKS);
        let mut states = Vec::new();
        for offset in STATE_BLOCKS.step_by(BLOCK_BYTES as usize) {
            states.extend(State::decode(window.record(offset)?, offset, identity.salt));
        }
        if let Some(newest) = states.into_iter().max_by_key(|state| state.sequence) {
            return Ok(Some(newest));
        }
    }
    Ok(None)
}

/// The whole entries from `released` on, in the order of the file.
fn scan(
    source: &impl Source,
    identity: &Identity,
    released: u64,
) -> io::Result<Vec<(EntryHeader, Vec<u8>)>> {
    let (mut offset, end) = (DATA_OFFSET, DATA_OFFSET + identity.capacity());
    let mut window = Window::new(source, offset..end);
    let mut found = Vec::new();
    while offset < end {
        let mut step = LINE_BYTES;
        if let Some(header) =
            EntryHeader::decode(window.record(offset)?, offset, released, identity)
        {
            let payload =
                window.bytes(offset + RECORD_BYTES as u64, header.payload_bytes.into())?;
            if salted_crc(identity.salt, payload) == header.payload_crc {
                step = span_of(payload.len(), LINE_BYTES);
                found.push((header, payload.to_vec()));
            }
        }
        offset += step;
    }
    Ok(found)
}

/// Reads a part of the file in large pieces.
struct Window<'a, S> {
    source: &'a S,
    buffer: Blocks,
    loaded: Range<u64>,
    limit: u64,
}

impl<'a, S: Source> Window<'a, S> {
    fn new(source: &'a S, part: Range<u64>) -> Self {
        let buffer = Blocks::zeroed(WINDOW_BYTES.min(part.end - part.start));
        Self { source, buffer, loaded: 0..0, limit: part.end }
    }

    fn bytes(&mut self, offset: u64, length: u64) -> io::Result<&[u8]> {
        if offset < self.loaded.start || offset + length > self.loaded.end {
            let start = offset / BLOCK_BYTES * BLOCK_BYTES;
            let end = self.limit.min(start + self.buffer.len() as u64);
            self.source.read(start, &mut self.buffer[..(end - start) as usize])?;
            self.loaded = start..end;
        }
        Ok(&self.buffer[(offset - self.loaded.start) as usize..][..length as usize])
    }

    fn record(&mut self, offset: u64) -> io::Result<&Record> {
        Ok(&self.bytes(offset, RECORD_BYTES as u64)?.as_chunks().0[0])
    }
}
