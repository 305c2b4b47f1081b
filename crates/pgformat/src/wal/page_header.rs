//! The header at the start of every WAL page.

use crate::control::ControlFile;
use crate::fields::{u16_at, u32_at, u64_at};
use crate::version::Formats;
use crate::{Error, Lsn, Major, Result, Timeline};

const SHORT_BYTES: usize = 24;
const LONG_BYTES: usize = 40;

const MAGIC_OFFSET: usize = 0;
const FLAGS_OFFSET: usize = 2;
const TIMELINE_OFFSET: usize = 4;
const ADDRESS_OFFSET: usize = 8;
const REMAINING_OFFSET: usize = 16;
const SYSTEM_IDENTIFIER_OFFSET: usize = 24;
const SEGMENT_SIZE_OFFSET: usize = 32;
const BLOCK_SIZE_OFFSET: usize = 36;

const CONTINUES_RECORD: u16 = 0x1;
const LONG: u16 = 0x2;
const ABANDONS_RECORD: u16 = 0x8;
const KNOWN_FLAGS: u16 = 0xF;

/// What a segment's first page says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SegmentHeader {
    pub major: Major,
    pub system_identifier: u64,
    pub start: Lsn,
    /// That of the segment's first page, which may be an ancestor of the one in its name.
    pub timeline: Timeline,
    pub segment_size: u32,
    pub page_size: u32,
}

impl SegmentHeader {
    pub const BYTES: usize = LONG_BYTES;

    pub fn parse(segment: &[u8]) -> Result<Self> {
        let invalid = |found| Error::invalid("WAL segment", "a header of versions 14 to 18", found);
        let bytes = segment.first_chunk::<LONG_BYTES>().ok_or_else(|| invalid("too few bytes"))?;
        let major = Major::of_wal_magic(u16_at(bytes, MAGIC_OFFSET))
            .filter(|_| u16_at(bytes, FLAGS_OFFSET) & LONG != 0);
        Ok(SegmentHeader {
            major: major.ok_or_else(|| invalid("other bytes"))?,
            system_identifier: u64_at(bytes, SYSTEM_IDENTIFIER_OFFSET),
            start: Lsn(u64_at(bytes, ADDRESS_OFFSET)),
            timeline: Timeline(u32_at(bytes, TIMELINE_OFFSET)),
            segment_size: u32_at(bytes, SEGMENT_SIZE_OFFSET),
            page_size: u32_at(bytes, BLOCK_SIZE_OFFSET),
        })
    }
}

/// A page header, collected from however many pieces it arrives in.
#[derive(Debug, Clone)]
pub(super) struct PageHeader {
    bytes: [u8; LONG_BYTES],
    received: usize,
}

impl PageHeader {
    pub const EMPTY: PageHeader = PageHeader { bytes: [0; LONG_BYTES], received: 0 };

    /// Takes bytes from the front of `input` and says how many.
    pub fn receive(&mut self, input: &[u8]) -> usize {
        let count = input.len().min(self.length() - self.received);
        self.bytes[self.received..][..count].copy_from_slice(&input[..count]);
        self.received += count;
        count
    }

    pub fn is_complete(&self) -> bool {
        self.received == self.length()
    }

    /// Short until the flags have arrived and say otherwise.
    pub fn length(&self) -> usize {
        if self.has(LONG) { LONG_BYTES } else { SHORT_BYTES }
    }

    pub fn timeline(&self) -> Timeline {
        Timeline(u32_at(&self.bytes, TIMELINE_OFFSET))
    }

    /// If the page opens with the rest of a record, how many bytes of that record are left.
    pub fn continuation(&self) -> Option<u32> {
        self.has(CONTINUES_RECORD).then(|| u32_at(&self.bytes, REMAINING_OFFSET))
    }

    /// Whether a crash lost the rest of the record before, and new WAL was written in its place.
    pub fn abandons_record(&self) -> bool {
        self.has(ABANDONS_RECORD)
    }

    /// Checks that this is the page at `address` in this cluster's WAL.
    pub fn check(&self, address: Lsn, formats: &Formats, control: &ControlFile) -> Result<()> {
        let magic = u16_at(&self.bytes, MAGIC_OFFSET);
        if magic != formats.wal_magic {
            let expected = format!("page magic {:04X}", formats.wal_magic);
            return Err(Error::wal(address, expected, format!("{magic:04X}")));
        }
        if self.has(!KNOWN_FLAGS) {
            let flags = u16_at(&self.bytes, FLAGS_OFFSET);
            return Err(Error::wal(address, "known page flags", format!("{flags:04X}")));
        }
        if self.has(LONG) {
            let size_at = |offset| u64::from(u32_at(&self.bytes, offset));
            let system_identifier = u64_at(&self.bytes, SYSTEM_IDENTIFIER_OFFSET);
            for (name, expected, found) in [
                ("system identifier", control.system_identifier, system_identifier),
                ("segment size", control.wal_segment_size.into(), size_at(SEGMENT_SIZE_OFFSET)),
                ("page size", control.wal_block_size.into(), size_at(BLOCK_SIZE_OFFSET)),
            ] {
                if found != expected {
                    return Err(Error::wal(address, format!("{name} {expected}"), found));
                }
            }
        } else if address.0.is_multiple_of(control.wal_segment_size.into()) {
            return Err(Error::wal(address, "a segment header", "a plain page header"));
        }
        let stored = Lsn(u64_at(&self.bytes, ADDRESS_OFFSET));
        if stored != address {
            return Err(Error::wal(address, format!("page address {address}"), stored));
        }
        Ok(())
    }

    fn has(&self, flags: u16) -> bool {
        u16_at(&self.bytes, FLAGS_OFFSET) & flags != 0
    }
}
