//! Assembles a WAL record from its fragments between page headers, and checks it. The layouts are in
//! `access/xlogrecord.h`.
//!
//! A record is an `XLogRecord`, then headers that each begin with a block ID (`XLogRecordBlockHeader`,
//! `XLogRecordDataHeaderShort` and others), then the payloads that those headers describe: each block's
//! image and data, and last the main data.

use crc_fast::{CrcAlgorithm, Digest};

use super::record::{BlockReference, Payload, Record};
use super::record_kinds::RM_XACT_ID;
use crate::control::ControlFile;
use crate::fields::{Cursor, u32_at, u64_at};
use crate::relation::{Fork, RelFileLocator};
use crate::version::Formats;
use crate::{Error, Lsn, Result};

pub(super) const SizeOfXLogRecord: usize = 24;
const XL_TOT_LEN_BYTES: usize = 4;
const XL_XID_OFFSET: usize = 4;
const XL_PREV_OFFSET: usize = 8;
const XL_INFO_OFFSET: usize = 16;
const XL_RMID_OFFSET: usize = 17;
pub(super) const XL_CRC_OFFSET: usize = 20;

/// How many bytes of a WAL record's body are normally kept in memory for decoding. That covers all of a
/// record's block headers (under 1 KiB), and the main data that this crate decodes (at most a path of 1 KiB).
/// The rest of a record, up to 1 GiB, is CRC-checked and discarded.
const KEPT_BYTES: usize = 2048;
/// How much of a WAL record's body is kept in memory if it is a transaction record, which lists
/// subtransactions, or if the caller wants tuple data and full-page images.
const MAX_KEPT_BYTES: usize = 64 << 20;
const XLR_RMGR_INFO_MASK: u8 = 0xF0;

const XLR_MAX_BLOCK_ID: u8 = 32;
const XLR_BLOCK_ID_TOPLEVEL_XID: u8 = 252;
const XLR_BLOCK_ID_ORIGIN: u8 = 253;
pub(super) const XLR_BLOCK_ID_DATA_LONG: u8 = 254;
pub(super) const XLR_BLOCK_ID_DATA_SHORT: u8 = 255;

const BKPBLOCK_FORK_MASK: u8 = 0x0F;
pub(super) const BKPBLOCK_HAS_IMAGE: u8 = 0x10;
pub(super) const BKPBLOCK_HAS_DATA: u8 = 0x20;
pub(super) const BKPBLOCK_WILL_INIT: u8 = 0x40;
const BKPBLOCK_SAME_REL: u8 = 0x80;
pub(super) const BKPIMAGE_HAS_HOLE: u8 = 0x01;

/// Assembles one WAL record after another from the fragments between page headers, in bounded memory.
#[derive(Debug, Clone)]
pub(super) struct Assembler {
    lsn: Lsn,
    received: usize,
    header: [u8; SizeOfXLogRecord],
    body_start: Vec<u8>,
    crc: Digest,
    blocks: Vec<BlockReference>,
    payloads: Vec<Payload>,
    pub keeps_payloads: bool,
}

impl Assembler {
    pub fn new() -> Self {
        Assembler {
            lsn: Lsn(0),
            received: 0,
            header: [0; SizeOfXLogRecord],
            body_start: Vec::new(),
            crc: Digest::new(CrcAlgorithm::Crc32Iscsi),
            blocks: Vec::new(),
            payloads: Vec::new(),
            keeps_payloads: false,
        }
    }

    pub fn clear(&mut self) {
        self.received = 0;
        self.body_start.clear();
        self.crc.reset();
    }

    /// The LSN at which the partly read WAL record begins, if there is one.
    pub fn start(&self) -> Option<Lsn> {
        (self.received > 0).then_some(self.lsn)
    }

    /// The number of bytes still to be read of a partly read WAL record. The number is always known at a page
    /// boundary, because alignment keeps the length field, `xl_tot_len`, on the record's first page.
    pub fn missing(&self) -> usize {
        self.xl_tot_len().saturating_sub(self.received)
    }

    pub fn is_complete(&self) -> bool {
        self.received >= SizeOfXLogRecord && self.missing() == 0
    }

    /// Adds bytes from the front of `input`, which begins at the LSN `position`, to the WAL record being
    /// assembled. Returns how many it consumed.
    pub fn receive(&mut self, position: Lsn, input: &[u8]) -> Result<usize> {
        if self.received == 0 {
            self.lsn = position;
        }
        let count;
        if self.received < SizeOfXLogRecord {
            count = input.len().min(SizeOfXLogRecord - self.received);
            self.header[self.received..][..count].copy_from_slice(&input[..count]);
        } else {
            count = input.len().min(self.missing());
            let keeps_more = self.keeps_payloads || self.header[XL_RMID_OFFSET] == RM_XACT_ID;
            let limit = if keeps_more { MAX_KEPT_BYTES } else { KEPT_BYTES };
            let kept = count.min(limit - self.body_start.len());
            self.body_start.extend_from_slice(&input[..kept]);
            self.crc.update(&input[..count]);
        }
        self.received += count;
        if self.received >= XL_TOT_LEN_BYTES && self.xl_tot_len() < SizeOfXLogRecord {
            let expected = format!("a record of at least {SizeOfXLogRecord} bytes");
            return Err(Error::wal(self.lsn, expected, format!("length {}", self.xl_tot_len())));
        }
        Ok(count)
    }

    /// Checks and decodes a complete WAL record. `previous` is the start of the preceding record, if that was
    /// read.
    pub fn finish<'a>(
        &'a mut self,
        previous: Option<Lsn>,
        formats: &'static Formats,
        control: &'a ControlFile,
    ) -> Result<Record<'a>> {
        let (lsn, block_size) = (self.lsn, control.block_size);
        // A WAL record's CRC covers the body before the header, because the server fills in the header last.
        self.crc.update(&self.header[..XL_CRC_OFFSET]);
        let (stored, computed) = (u32_at(&self.header, XL_CRC_OFFSET), self.crc.finalize() as u32);
        if stored != computed {
            let expected = format!("record CRC {stored:08X}");
            return Err(Error::wal(lsn, expected, format!("contents with CRC {computed:08X}")));
        }
        let xl_prev = Lsn(u64_at(&self.header, XL_PREV_OFFSET));
        match previous {
            Some(previous) if xl_prev != previous => {
                let expected = format!("a prev-link to the record at {previous}");
                return Err(Error::wal(lsn, expected, xl_prev));
            }
            None if xl_prev >= lsn => {
                return Err(Error::wal(lsn, "a prev-link to an earlier record", xl_prev));
            }
            _ => {}
        }
        let xl_rmid = self.header[XL_RMID_OFFSET];
        let is_custom = formats.rm_min_custom_id.is_some_and(|min| xl_rmid >= min);
        if !formats.record_kinds.has_resource_manager(xl_rmid) && !is_custom {
            return Err(Error::wal(lsn, "a known resource manager ID", xl_rmid));
        }

        let body_bytes = self.xl_tot_len() - SizeOfXLogRecord;
        self.payloads.clear();
        let decoder = HeaderDecoder {
            input: Cursor(&self.body_start),
            payload_bytes: 0,
            payloads: &mut self.payloads,
            formats,
            block_size,
        };
        let main_bytes = decoder.decode(body_bytes, &mut self.blocks).ok_or_else(|| {
            let expected = format!("block headers that account for {body_bytes} bytes");
            Error::wal(lsn, expected, "malformed headers in a record with a valid CRC")
        })?;
        let main_start = body_bytes - main_bytes;
        let payload_bytes =
            self.payloads.last().map_or(0, |last| last.offset + last.image_bytes + last.data_bytes);
        let kept_from = |offset: usize| self.body_start.get(offset..).unwrap_or_default();
        Ok(Record {
            lsn,
            end: lsn,
            xl_prev,
            xl_xid: u32_at(&self.header, XL_XID_OFFSET),
            xl_rmid,
            xl_info: self.header[XL_INFO_OFFSET] & XLR_RMGR_INFO_MASK,
            header: &self.header,
            formats,
            control,
            blocks: &self.blocks,
            payloads: &self.payloads,
            payload_bytes: kept_from(main_start - payload_bytes),
            main_data: kept_from(main_start),
            kept_bytes: SizeOfXLogRecord + self.body_start.len(),
        })
    }

    fn xl_tot_len(&self) -> usize {
        u32_at(&self.header, 0) as usize
    }
}

/// Decodes the block and data headers at the start of a record's body, as `DecodeXLogRecord` does. Its
/// methods return `None` if the headers are malformed.
struct HeaderDecoder<'a> {
    input: Cursor<'a>,
    /// The total length of the full-page images and block data that the WAL record's headers have announced
    /// so far.
    payload_bytes: u64,
    payloads: &'a mut Vec<Payload>,
    formats: &'a Formats,
    block_size: u32,
}

impl HeaderDecoder<'_> {
    /// Fills `blocks` with the WAL record's block references, and returns the length of its main data.
    fn decode(mut self, body_bytes: usize, blocks: &mut Vec<BlockReference>) -> Option<usize> {
        blocks.clear();
        let available = self.input.0.len();
        let accounted = |this: &Self| (available - this.input.0.len()) as u64 + this.payload_bytes;
        let mut last_block_id = None;
        let mut main_bytes = None;
        // A WAL record does not mark its last header: the headers end when they and the data that they
        // describe account for every byte of the record's body.
        while main_bytes.is_none() && accounted(&self) < body_bytes as u64 {
            match self.input.u8()? {
                XLR_BLOCK_ID_DATA_SHORT => main_bytes = Some(self.input.u8()?.into()),
                XLR_BLOCK_ID_DATA_LONG => main_bytes = Some(self.input.u32()?),
                XLR_BLOCK_ID_ORIGIN => _ = self.input.u16()?,
                XLR_BLOCK_ID_TOPLEVEL_XID => _ = self.input.u32()?,
                block_id @ ..=XLR_MAX_BLOCK_ID if Some(block_id) > last_block_id => {
                    last_block_id = Some(block_id);
                    let last_relation = blocks.last().map(|block| block.relation);
                    blocks.push(self.block_header(block_id, last_relation)?);
                }
                _ => return None,
            }
        }
        let main_bytes = main_bytes.unwrap_or(0);
        (accounted(&self) + u64::from(main_bytes) == body_bytes as u64)
            .then_some(main_bytes as usize)
    }

    fn block_header(
        &mut self,
        block_id: u8,
        last_relation: Option<RelFileLocator>,
    ) -> Option<BlockReference> {
        let fork_flags = self.input.u8()?;
        let data_bytes = self.input.u16()?;
        if (fork_flags & BKPBLOCK_HAS_DATA != 0) != (data_bytes != 0) {
            return None;
        }
        let image = if fork_flags & BKPBLOCK_HAS_IMAGE != 0 {
            self.image_header()?
        } else {
            Payload::default()
        };
        let (offset, data_bytes) = (self.payload_bytes as usize, data_bytes.into());
        let will_init = fork_flags & BKPBLOCK_WILL_INIT != 0;
        self.payloads.push(Payload { block_id, will_init, offset, data_bytes, ..image });
        self.payload_bytes += (image.image_bytes + data_bytes) as u64;
        // A full-page image without `BKPIMAGE_APPLY` is there only for `wal_consistency_checking`.
        let applies_image = image.bimg_info & self.formats.bkpimage_apply != 0;
        let relation = if fork_flags & BKPBLOCK_SAME_REL != 0 {
            last_relation?
        } else {
            RelFileLocator::read(&mut self.input)?
        };
        Some(BlockReference {
            relation,
            fork: *Fork::ALL.get(usize::from(fork_flags & BKPBLOCK_FORK_MASK))?,
            block: self.input.u32()?,
            replaces_page: applies_image || will_init,
        })
    }

    fn image_header(&mut self) -> Option<Payload> {
        let stored_bytes = u32::from(self.input.u16()?);
        let hole_offset = self.input.u16()?;
        let bimg_info = self.input.u8()?;
        let has_hole = bimg_info & BKPIMAGE_HAS_HOLE != 0;
        let compressed = bimg_info & self.formats.bkpimage_compressed != 0;
        let hole_length = match (has_hole, compressed) {
            (true, true) => self.input.u16().filter(|&bytes| bytes != 0)?.into(),
            (true, false) => self.block_size.saturating_sub(stored_bytes),
            (false, _) => 0,
        };
        let plausible_length = if has_hole || compressed {
            stored_bytes < self.block_size
        } else {
            stored_bytes == self.block_size
        };
        (plausible_length && has_hole == (hole_offset != 0)).then_some(Payload {
            image_bytes: stored_bytes as usize,
            bimg_info,
            hole_offset: hole_offset.into(),
            hole_length: hole_length as usize,
            ..Payload::default()
        })
    }
}
