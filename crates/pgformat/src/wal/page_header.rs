//! The header at the start of every WAL page: `XLogPageHeaderData` and `XLogLongPageHeaderData` in
//! `access/xlog_internal.h`.

use crate::control::ControlFile;
use crate::fields::{u16_at, u32_at, u64_at};
use crate::version::{Formats, NEWEST, OLDEST};
use crate::{Error, Lsn, Major, Result, Timeline};

pub(super) const SizeOfXLogShortPHD: usize = 24;
pub(super) const SizeOfXLogLongPHD: usize = 40;

const XLP_MAGIC_OFFSET: usize = 0;
const XLP_INFO_OFFSET: usize = 2;
const XLP_TLI_OFFSET: usize = 4;
const XLP_PAGEADDR_OFFSET: usize = 8;
const XLP_REM_LEN_OFFSET: usize = 16;
const XLP_SYSID_OFFSET: usize = 24;
const XLP_SEG_SIZE_OFFSET: usize = 32;
const XLP_XLOG_BLCKSZ_OFFSET: usize = 36;

const XLP_FIRST_IS_CONTRECORD: u16 = 0x1;
const XLP_LONG_HEADER: u16 = 0x2;

/// What the long page header at the start of a segment says about the segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SegmentHeader {
    pub major: Major,
    pub system_identifier: u64,
    pub start: Lsn,
    /// The timeline of the segment's first page, which may be an ancestor of the timeline in the file name.
    pub timeline: Timeline,
    pub segment_size: u32,
    pub page_size: u32,
}

impl SegmentHeader {
    pub const BYTES: usize = SizeOfXLogLongPHD;

    pub fn parse(segment: &[u8]) -> Result<Self> {
        let invalid = |found| {
            let expected =
                format!("a segment header of PostgreSQL {} to {}", OLDEST.major, NEWEST.major);
            Error::invalid("WAL segment", expected, found)
        };
        let bytes = segment
            .first_chunk::<SizeOfXLogLongPHD>()
            .ok_or_else(|| invalid("too few bytes for a WAL page header"))?;
        let major = Major::of_xlog_page_magic(u16_at(bytes, XLP_MAGIC_OFFSET))
            .filter(|_| u16_at(bytes, XLP_INFO_OFFSET) & XLP_LONG_HEADER != 0);
        Ok(SegmentHeader {
            major: major
                .ok_or_else(|| invalid("an unknown magic number or a short page header"))?,
            system_identifier: u64_at(bytes, XLP_SYSID_OFFSET),
            start: Lsn(u64_at(bytes, XLP_PAGEADDR_OFFSET)),
            timeline: Timeline(u32_at(bytes, XLP_TLI_OFFSET)),
            segment_size: u32_at(bytes, XLP_SEG_SIZE_OFFSET),
            page_size: u32_at(bytes, XLP_XLOG_BLCKSZ_OFFSET),
        })
    }
}

/// Returns the header of the WAL page at `address`, which begins with the last `xlp_rem_len` bytes of a record.
pub(super) fn encode(
    address: Lsn,
    xlp_rem_len: u32,
    formats: &Formats,
    control: &ControlFile,
) -> Vec<u8> {
    let is_long = address.0.is_multiple_of(control.wal_segment_size.into());
    let xlp_info = if is_long { XLP_LONG_HEADER } else { 0 }
        | if xlp_rem_len > 0 { XLP_FIRST_IS_CONTRECORD } else { 0 };
    let fields: [(usize, &[u8]); 8] = [
        (XLP_MAGIC_OFFSET, &formats.xlog_page_magic.to_ne_bytes()),
        (XLP_INFO_OFFSET, &xlp_info.to_ne_bytes()),
        (XLP_TLI_OFFSET, &control.timeline.0.to_ne_bytes()),
        (XLP_PAGEADDR_OFFSET, &address.0.to_ne_bytes()),
        (XLP_REM_LEN_OFFSET, &xlp_rem_len.to_ne_bytes()),
        (XLP_SYSID_OFFSET, &control.system_identifier.to_ne_bytes()),
        (XLP_SEG_SIZE_OFFSET, &control.wal_segment_size.to_ne_bytes()),
        (XLP_XLOG_BLCKSZ_OFFSET, &control.wal_block_size.to_ne_bytes()),
    ];
    let mut header = vec![0; SizeOfXLogLongPHD];
    for (offset, field) in fields {
        header[offset..][..field.len()].copy_from_slice(field);
    }
    header.truncate(if is_long { SizeOfXLogLongPHD } else { SizeOfXLogShortPHD });
    header
}

/// A WAL page header, which may arrive in several fragments.
#[derive(Debug, Clone)]
pub(super) struct PageHeader {
    bytes: [u8; SizeOfXLogLongPHD],
    received: usize,
}

impl PageHeader {
    pub const EMPTY: PageHeader = PageHeader { bytes: [0; SizeOfXLogLongPHD], received: 0 };

    /// Adds bytes from the front of `input` to the partly read WAL page header. Returns how many it consumed.
    pub fn receive(&mut self, input: &[u8]) -> usize {
        let count = input.len().min(self.length() - self.received);
        self.bytes[self.received..][..count].copy_from_slice(&input[..count]);
        self.received += count;
        count
    }

    pub fn is_complete(&self) -> bool {
        self.received == self.length()
    }

    /// The size of the WAL page header, which counts as a short header until its `XLP_LONG_HEADER` flag has
    /// been read.
    pub fn length(&self) -> usize {
        if self.has(XLP_LONG_HEADER) { SizeOfXLogLongPHD } else { SizeOfXLogShortPHD }
    }

    pub fn timeline(&self) -> Timeline {
        Timeline(u32_at(&self.bytes, XLP_TLI_OFFSET))
    }

    /// `xlp_rem_len`, if the page begins with the rest of a record: the number of bytes that remain of that
    /// record.
    pub fn contrecord_length(&self) -> Option<u32> {
        self.has(XLP_FIRST_IS_CONTRECORD).then(|| u32_at(&self.bytes, XLP_REM_LEN_OFFSET))
    }

    /// Whether a crash lost the rest of the preceding WAL record, and this WAL page was written in its place.
    pub fn overwrites_contrecord(&self, formats: &Formats) -> bool {
        self.has(formats.xlp_first_is_overwrite_contrecord)
    }

    /// Checks that this header belongs to the page at `address` in the WAL of the cluster that `control`
    /// describes.
    pub fn check(&self, address: Lsn, formats: &Formats, control: &ControlFile) -> Result<()> {
        let magic = u16_at(&self.bytes, XLP_MAGIC_OFFSET);
        if magic != formats.xlog_page_magic {
            let expected = format!("page magic {:04X}", formats.xlog_page_magic);
            return Err(Error::wal(address, expected, format!("{magic:04X}")));
        }
        if self.has(!formats.xlp_all_flags) {
            let flags = u16_at(&self.bytes, XLP_INFO_OFFSET);
            return Err(Error::wal(
                address,
                "only known page flags in xlp_info",
                format!("{flags:04X}"),
            ));
        }
        if self.has(XLP_LONG_HEADER) {
            let size_at = |offset| u64::from(u32_at(&self.bytes, offset));
            let system_identifier = u64_at(&self.bytes, XLP_SYSID_OFFSET);
            for (name, expected, found) in [
                ("system identifier", control.system_identifier, system_identifier),
                ("segment size", control.wal_segment_size.into(), size_at(XLP_SEG_SIZE_OFFSET)),
                ("page size", control.wal_block_size.into(), size_at(XLP_XLOG_BLCKSZ_OFFSET)),
            ] {
                if found != expected {
                    return Err(Error::wal(address, format!("{name} {expected}"), found));
                }
            }
        } else if address.0.is_multiple_of(control.wal_segment_size.into()) {
            return Err(Error::wal(address, "a segment header", "a short page header"));
        }
        let stored = Lsn(u64_at(&self.bytes, XLP_PAGEADDR_OFFSET));
        if stored != address {
            return Err(Error::wal(address, format!("page address {address}"), stored));
        }
        Ok(())
    }

    fn has(&self, flags: u16) -> bool {
        u16_at(&self.bytes, XLP_INFO_OFFSET) & flags != 0
    }
}
