//! Writes WAL for a scratch server to replay: records of another server, moved to other relations.

use super::assembler::{
    BKPBLOCK_HAS_DATA, BKPBLOCK_HAS_IMAGE, BKPBLOCK_WILL_INIT, BKPIMAGE_HAS_HOLE, SizeOfXLogRecord,
    XL_CRC_OFFSET, XLR_BLOCK_ID_DATA_LONG, XLR_BLOCK_ID_DATA_SHORT,
};
use super::page_header;
use super::record::{BlockReference, Record, XLOG_CHECKPOINT_SHUTDOWN};
use super::record_kinds::RM_XLOG_ID;
use super::segment::Segment;
use crate::control::{self, ControlFile};
use crate::crc::crc32c;
use crate::fields::u32_at;
use crate::relation::{Fork, RelFileLocator};
use crate::version::Formats;
use crate::{Error, Lsn, Major, Result};

/// Collects WAL records into the segment files of one cluster.
pub struct WalWriter {
    formats: &'static Formats,
    control: ControlFile,
    /// The segment at which `bytes` begins.
    segment: Segment,
    bytes: Vec<u8>,
    previous_record: Lsn,
}

impl WalWriter {
    /// A writer whose WAL begins at `start`, which must be the start of a segment.
    pub fn new(major: Major, control: ControlFile, start: Lsn) -> Result<Self> {
        Ok(WalWriter {
            formats: major.formats()?,
            control,
            segment: Segment::containing(control.timeline, start, control.wal_segment_size),
            bytes: Vec::new(),
            previous_record: Lsn(0),
        })
    }

    /// Appends a shutdown checkpoint with the transaction counters of the control file `control_bytes`. Returns
    /// that control file, changed so that a server begins crash recovery at the new checkpoint.
    pub fn append_checkpoint(&mut self, control_bytes: &[u8]) -> Vec<u8> {
        let changed = control::crashed_after(control_bytes, self.next_record());
        let checkpoint = control::checkpoint_copy(&changed);
        let body = [&[XLR_BLOCK_ID_DATA_SHORT, checkpoint.len() as u8], checkpoint].concat();
        self.append(0, [XLOG_CHECKPOINT_SHUTDOWN, RM_XLOG_ID], &body);
        changed
    }

    /// Appends a copy of a record that was read with its payloads, and returns where the copy ends. `relocate`
    /// gives the relation and fork that each block reference is to have. Block numbers stay, because replay
    /// writes them into pages.
    pub fn append_relocated(
        &mut self,
        record: &Record<'_>,
        mut relocate: impl FnMut(&BlockReference) -> (RelFileLocator, Fork),
    ) -> Result<Lsn> {
        if record.kept_bytes != u32_at(record.header, 0) as usize {
            return Err(Error::wal(record.lsn, "a record that fits in memory", "a longer one"));
        }
        let mut body = Vec::with_capacity(record.kept_bytes + 12 * record.blocks.len());
        for (block, payload) in record.blocks.iter().zip(record.payloads) {
            let (RelFileLocator { tablespace, database, number }, fork) = relocate(block);
            let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
            let flags = flag(payload.image_bytes > 0, BKPBLOCK_HAS_IMAGE)
                | flag(payload.data_bytes > 0, BKPBLOCK_HAS_DATA)
                | flag(payload.will_init, BKPBLOCK_WILL_INIT);
            body.extend([payload.block_id, fork as u8 | flags]);
            body.extend((payload.data_bytes as u16).to_ne_bytes());
            if payload.image_bytes > 0 {
                body.extend((payload.image_bytes as u16).to_ne_bytes());
                body.extend((payload.hole_offset as u16).to_ne_bytes());
                body.push(payload.bimg_info);
                if payload.bimg_info & BKPIMAGE_HAS_HOLE != 0
                    && payload.bimg_info & self.formats.bkpimage_compressed != 0
                {
                    body.extend((payload.hole_length as u16).to_ne_bytes());
                }
            }
            body.extend([tablespace, database, number, block.block].map(u32::to_ne_bytes).concat());
        }
        if !record.main_data.is_empty() {
            body.push(XLR_BLOCK_ID_DATA_LONG);
            body.extend((record.main_data.len() as u32).to_ne_bytes());
        }
        // `payload_bytes` runs to the record's end, so it includes the main data.
        body.extend_from_slice(record.payload_bytes);
        Ok(self.append(record.xl_xid, [record.xl_info, record.xl_rmid], &body))
    }

    /// Removes and returns the oldest segment, if it is full.
    pub fn take_full_segment(&mut self) -> Option<(Segment, Vec<u8>)> {
        let rest = self.bytes.get(self.segment.size as usize..)?.to_vec();
        let (segment, mut bytes) = (self.segment, std::mem::replace(&mut self.bytes, rest));
        bytes.truncate(segment.size as usize);
        self.segment = segment.next();
        Some((segment, bytes))
    }

    /// Ends the WAL by filling the current segment with zeros.
    pub fn pad_segment(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(self.segment.size as usize), 0);
    }

    pub fn position(&self) -> Lsn {
        Lsn(self.segment.start.0 + self.bytes.len() as u64)
    }

    fn next_record(&mut self) -> Lsn {
        self.begin_page_if_due(0);
        self.position()
    }

    fn begin_page_if_due(&mut self, rest_of_record: usize) {
        if self.bytes.len().is_multiple_of(self.control.wal_block_size as usize) {
            let (address, rest) = (self.position(), rest_of_record as u32);
            self.bytes.extend(page_header::encode(address, rest, self.formats, &self.control));
        }
    }

    fn append(&mut self, xl_xid: u32, info_and_rmid: [u8; 2], body: &[u8]) -> Lsn {
        let lsn = self.next_record();
        let mut header = Vec::from(((SizeOfXLogRecord + body.len()) as u32).to_ne_bytes());
        header.extend(xl_xid.to_ne_bytes());
        header.extend(std::mem::replace(&mut self.previous_record, lsn).0.to_ne_bytes());
        header.extend(info_and_rmid);
        header.resize(XL_CRC_OFFSET, 0);
        header.extend(crc32c(&[body, &header].concat()).to_ne_bytes());
        let (record, page_bytes) = ([&header, body].concat(), self.control.wal_block_size as usize);
        let mut rest = &record[..];
        while !rest.is_empty() {
            self.begin_page_if_due(rest.len());
            let (here, later) =
                rest.split_at(rest.len().min(page_bytes - self.bytes.len() % page_bytes));
            self.bytes.extend_from_slice(here);
            rest = later;
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        self.position()
    }
}
