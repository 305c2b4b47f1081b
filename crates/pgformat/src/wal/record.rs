//! One WAL record, with the page headers taken out.
//!
//! A record is a fixed header, then tagged descriptors, then the payloads that those describe:
//! each block's image and data, and last the main data.

use crc_fast::{CrcAlgorithm, Digest};

use crate::fields::{Cursor, split_at_first, u32_at, u64_at};
use crate::relation::{Fork, RelationId};
use crate::version::Formats;
use crate::{Error, Lsn, Result};

const HEADER_BYTES: usize = 24;
const LENGTH_BYTES: usize = 4;
const PREVIOUS_OFFSET: usize = 8;
const INFO_OFFSET: usize = 16;
const MANAGER_OFFSET: usize = 17;
const CRC_OFFSET: usize = 20;

/// Holds the longest run of descriptors (under 1 KiB) and any record whose main data is read
/// here (a path of up to 1 KiB). The rest of a record, up to 1 GiB, only passes through the CRC.
const KEPT_BYTES: usize = 2048;

const LAST_BUILT_IN_MANAGER: u8 = 21;
const FIRST_CUSTOM_MANAGER: u8 = 128;

/// A resource manager, and an operation in the upper half of the info byte.
type Kind = (u8, u8);
const OPERATION_MASK: u8 = 0xF0;
const SWITCH: Kind = (0, 0x40);
const OVERWRITE_CONTINUATION: Kind = (0, 0xD0);
const TRUNCATE_RELATION: Kind = (2, 0x20);
const COPY_DATABASE: Kind = (4, 0x00);
const CREATE_TABLESPACE: Kind = (5, 0x00);

const LAST_BLOCK_TAG: u8 = 32;
const TOP_TRANSACTION_TAG: u8 = 252;
const ORIGIN_TAG: u8 = 253;
const LONG_MAIN_DATA_TAG: u8 = 254;
const SHORT_MAIN_DATA_TAG: u8 = 255;

const FORK_MASK: u8 = 0x0F;
const HAS_IMAGE: u8 = 0x10;
const HAS_DATA: u8 = 0x20;
const WILL_INIT: u8 = 0x40;
const SAME_RELATION: u8 = 0x80;
const IMAGE_HAS_HOLE: u8 = 0x01;

/// A relation page that a record changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockReference {
    pub relation: RelationId,
    pub fork: Fork,
    /// Counted from the start of the fork.
    pub block: u32,
    /// Replay overwrites the page without reading it: from an image, or by initialising it.
    pub replaces_page: bool,
}

/// A record that has passed every check.
#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    /// Where the record begins.
    pub lsn: Lsn,
    kind: Kind,
    drop_database: Kind,
    blocks: &'a [BlockReference],
    /// Empty for a record longer than `KEPT_BYTES`.
    main_data: &'a [u8],
}

impl Record<'_> {
    pub fn blocks(&self) -> &[BlockReference] {
        self.blocks
    }

    /// The OID and location from a `CREATE TABLESPACE`; the location is empty for an in-place one.
    pub fn created_tablespace(&self) -> Option<(u32, &[u8])> {
        let mut data = self.main_data_of(CREATE_TABLESPACE)?;
        Some((data.u32()?, split_at_first(data.0, 0).0))
    }

    /// The new and the old database, where replay copies a folder instead of finding its pages in
    /// the WAL. They are the same for a move to another tablespace.
    pub fn copied_database(&self) -> Option<(u32, u32)> {
        let mut data = self.main_data_of(COPY_DATABASE)?;
        let (new, _tablespace) = (data.u32()?, data.u32()?);
        Some((new, data.u32()?))
    }

    pub fn dropped_database(&self) -> Option<u32> {
        self.main_data_of(self.drop_database)?.u32()
    }

    /// The relation that this record truncates, and its new length in blocks.
    pub fn truncation(&self) -> Option<(RelationId, u32)> {
        let mut data = self.main_data_of(TRUNCATE_RELATION)?;
        let blocks = data.u32()?;
        Some((
            RelationId { tablespace: data.u32()?, database: data.u32()?, number: data.u32()? },
            blocks,
        ))
    }

    pub(super) fn ends_segment(&self) -> bool {
        self.kind == SWITCH
    }

    /// The start of the unfinished record that this one says it replaces.
    pub(super) fn overwritten(&self) -> Option<Lsn> {
        self.main_data_of(OVERWRITE_CONTINUATION)?.u64().map(Lsn)
    }

    fn main_data_of(&self, kind: Kind) -> Option<Cursor<'_>> {
        (self.kind == kind).then_some(Cursor(self.main_data))
    }
}

/// Collects one record after another from pieces, in constant memory.
#[derive(Debug, Clone)]
pub(super) struct Assembler {
    lsn: Lsn,
    received: usize,
    header: [u8; HEADER_BYTES],
    body_start: Vec<u8>,
    crc: Digest,
    blocks: Vec<BlockReference>,
}

impl Assembler {
    pub fn new() -> Self {
        Assembler {
            lsn: Lsn(0),
            received: 0,
            header: [0; HEADER_BYTES],
            body_start: Vec::new(),
            crc: Digest::new(CrcAlgorithm::Crc32Iscsi),
            blocks: Vec::new(),
        }
    }

    pub fn clear(&mut self) {
        self.received = 0;
        self.body_start.clear();
        self.crc.reset();
    }

    /// Where the record in progress begins, if there is one.
    pub fn start(&self) -> Option<Lsn> {
        (self.received > 0).then_some(self.lsn)
    }

    /// Bytes still to come. Alignment keeps the length on a record's first page, so this is known
    /// whenever a page header is met.
    pub fn missing(&self) -> usize {
        self.length().saturating_sub(self.received)
    }

    pub fn is_complete(&self) -> bool {
        self.received >= HEADER_BYTES && self.missing() == 0
    }

    /// Takes bytes from the front of `input`, which lies at `position`, and says how many.
    pub fn receive(&mut self, position: Lsn, input: &[u8]) -> Result<usize> {
        if self.received == 0 {
            self.lsn = position;
        }
        let count;
        if self.received < HEADER_BYTES {
            count = input.len().min(HEADER_BYTES - self.received);
            self.header[self.received..][..count].copy_from_slice(&input[..count]);
        } else {
            count = input.len().min(self.missing());
            let kept = count.min(KEPT_BYTES - self.body_start.len());
            self.body_start.extend_from_slice(&input[..kept]);
            self.crc.update(&input[..count]);
        }
        self.received += count;
        if self.received >= LENGTH_BYTES && self.length() < HEADER_BYTES {
            let expected = format!("a record of at least {HEADER_BYTES} bytes");
            return Err(Error::wal(self.lsn, expected, format!("length {}", self.length())));
        }
        Ok(count)
    }

    /// Checks and decodes a complete record. `previous` is the start of the one before, if read.
    pub fn finish(
        &mut self,
        previous: Option<Lsn>,
        formats: &Formats,
        block_size: u32,
    ) -> Result<Record<'_>> {
        let lsn = self.lsn;
        // The CRC covers the body first, because the header is filled in last.
        self.crc.update(&self.header[..CRC_OFFSET]);
        let (stored, computed) = (u32_at(&self.header, CRC_OFFSET), self.crc.finalize() as u32);
        if stored != computed {
            return Err(Error::wal(
                lsn,
                format!("record CRC {stored:08X}"),
                format!("{computed:08X}"),
            ));
        }
        let link = Lsn(u64_at(&self.header, PREVIOUS_OFFSET));
        match previous {
            Some(previous) if link != previous => {
                return Err(Error::wal(lsn, format!("a link to the record at {previous}"), link));
            }
            None if link >= lsn => {
                return Err(Error::wal(lsn, "a link to an earlier record", link));
            }
            _ => {}
        }
        let manager = self.header[MANAGER_OFFSET];
        let is_custom = formats.custom_resource_managers && manager >= FIRST_CUSTOM_MANAGER;
        if manager > LAST_BUILT_IN_MANAGER && !is_custom {
            return Err(Error::wal(lsn, "a known resource manager", manager));
        }

        let body_bytes = self.length() - HEADER_BYTES;
        let descriptors =
            Descriptors { input: Cursor(&self.body_start), payload_bytes: 0, formats, block_size };
        let main_bytes = descriptors.decode(body_bytes, &mut self.blocks).ok_or_else(|| {
            let expected = format!("block descriptors that account for {body_bytes} bytes");
            Error::wal(lsn, expected, "malformed ones under a valid CRC")
        })?;
        Ok(Record {
            lsn,
            kind: (manager, self.header[INFO_OFFSET] & OPERATION_MASK),
            drop_database: (COPY_DATABASE.0, formats.drop_database),
            blocks: &self.blocks,
            main_data: self.body_start.get(body_bytes - main_bytes..body_bytes).unwrap_or_default(),
        })
    }

    fn length(&self) -> usize {
        u32_at(&self.header, 0) as usize
    }
}

/// Decodes the descriptors that open a record's body. `None` means that they are malformed.
struct Descriptors<'a> {
    input: Cursor<'a>,
    /// The total length of the payloads described so far.
    payload_bytes: u64,
    formats: &'a Formats,
    block_size: u32,
}

impl Descriptors<'_> {
    /// Fills `blocks` and returns the length of the main data.
    fn decode(mut self, body_bytes: usize, blocks: &mut Vec<BlockReference>) -> Option<usize> {
        blocks.clear();
        let available = self.input.0.len();
        let accounted = |this: &Self| (available - this.input.0.len()) as u64 + this.payload_bytes;
        let mut last_block_tag = None;
        let mut main_bytes = None;
        // Nothing marks the last descriptor: they end when every byte is accounted for.
        while main_bytes.is_none() && accounted(&self) < body_bytes as u64 {
            match self.input.u8()? {
                SHORT_MAIN_DATA_TAG => main_bytes = Some(self.input.u8()?.into()),
                LONG_MAIN_DATA_TAG => main_bytes = Some(self.input.u32()?),
                ORIGIN_TAG => _ = self.input.u16()?,
                TOP_TRANSACTION_TAG => _ = self.input.u32()?,
                tag @ ..=LAST_BLOCK_TAG if Some(tag) > last_block_tag => {
                    last_block_tag = Some(tag);
                    blocks.push(self.block(blocks.last().map(|block| block.relation))?);
                }
                _ => return None,
            }
        }
        let main_bytes = main_bytes.unwrap_or(0);
        (accounted(&self) + u64::from(main_bytes) == body_bytes as u64)
            .then_some(main_bytes as usize)
    }

    fn block(&mut self, last_relation: Option<RelationId>) -> Option<BlockReference> {
        let flags = self.input.u8()?;
        let data_bytes = self.input.u16()?;
        if (flags & HAS_DATA != 0) != (data_bytes != 0) {
            return None;
        }
        self.payload_bytes += u64::from(data_bytes);
        let applies_image = flags & HAS_IMAGE != 0 && self.image()?;
        let relation = if flags & SAME_RELATION != 0 {
            last_relation?
        } else {
            RelationId {
                tablespace: self.input.u32()?,
                database: self.input.u32()?,
                number: self.input.u32()?,
            }
        };
        Some(BlockReference {
            relation,
            fork: *Fork::ALL.get(usize::from(flags & FORK_MASK))?,
            block: self.input.u32()?,
            replaces_page: applies_image || flags & WILL_INIT != 0,
        })
    }

    /// Returns whether replay applies the image; some are only there for consistency checking.
    fn image(&mut self) -> Option<bool> {
        let stored_bytes = u32::from(self.input.u16()?);
        let hole_offset = self.input.u16()?;
        let flags = self.input.u8()?;
        let has_hole = flags & IMAGE_HAS_HOLE != 0;
        let compressed = flags & self.formats.image_compressed != 0;
        if has_hole && compressed && self.input.u16()? == 0 {
            return None;
        }
        let plausible_length = if has_hole || compressed {
            stored_bytes < self.block_size
        } else {
            stored_bytes == self.block_size
        };
        self.payload_bytes += u64::from(stored_bytes);
        (plausible_length && has_hole == (hole_offset != 0))
            .then_some(flags & self.formats.image_apply != 0)
    }
}
