//! A decoded WAL record, and the records of `RM_XLOG_ID` (`catalog/pg_control.h` and
//! `access/xlog_internal.h`).

use jiff::Timestamp;

use super::assembler::SizeOfXLogRecord;
use super::record_kinds::RM_XLOG_ID;
use crate::Lsn;
use crate::control::ControlFile;
use crate::fields::{Cursor, split_at_first};
use crate::relation::{Fork, RelFileLocator};
use crate::version::Formats;

pub(super) const XLOG_CHECKPOINT_SHUTDOWN: u8 = 0x00;
const XLOG_CHECKPOINT_ONLINE: u8 = 0x10;
const XLOG_SWITCH: u8 = 0x40;
const XLOG_PARAMETER_CHANGE: u8 = 0x60;
const XLOG_RESTORE_POINT: u8 = 0x70;
const XLOG_FPI_FOR_HINT: u8 = 0xA0;
const XLOG_OVERWRITE_CONTRECORD: u8 = 0xD0;

const WAL_LEVEL_MINIMAL: u32 = 0;
/// The microseconds from the Unix epoch (`UNIX_EPOCH_JDATE`, 1970) to PostgreSQL's (`POSTGRES_EPOCH_JDATE`,
/// 2000).
pub const POSTGRES_EPOCH_MICROSECONDS: i64 = 946_684_800_000_000;

/// A relation page that a WAL record modifies (`DecodedBkpBlock`).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockReference {
    pub relation: RelFileLocator,
    pub fork: Fork,
    /// The block number, counted from the start of the fork.
    pub block: u32,
    /// Whether replay overwrites the page without reading it, from a full-page image or by initializing it.
    pub replaces_page: bool,
}

/// A decoded WAL record whose CRC and headers have been verified.
#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    /// The LSN at which the WAL record begins.
    pub lsn: Lsn,
    /// The LSN at which the WAL record ends, counted as the server's `EndRecPtr` is: see
    /// [`WalReader::verified_up_to`](super::WalReader::verified_up_to).
    pub end: Lsn,
    /// The LSN at which the preceding WAL record begins.
    pub xl_prev: Lsn,
    /// The transaction or subtransaction that wrote the WAL record, or zero.
    pub xl_xid: u32,
    pub(super) xl_rmid: u8,
    /// The WAL record's type within its resource manager: the bits of `xl_info` in `XLR_RMGR_INFO_MASK`.
    pub(super) xl_info: u8,
    pub(super) header: &'a [u8; SizeOfXLogRecord],
    pub(super) formats: &'static Formats,
    pub(super) control: &'a ControlFile,
    pub(super) blocks: &'a [BlockReference],
    pub(super) payloads: &'a [Payload],
    /// The full-page images and data of the blocks that the WAL record refers to. This field and `main_data`
    /// are cut short if the reader did not keep the whole record.
    pub(super) payload_bytes: &'a [u8],
    pub(super) main_data: &'a [u8],
    /// How many of the record's bytes the reader kept, including its header.
    pub(super) kept_bytes: usize,
}

/// Where one block's full-page image and data are in `Record::payload_bytes`. The image comes first.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Payload {
    pub block_id: u8,
    pub will_init: bool,
    pub offset: usize,
    pub image_bytes: usize,
    pub data_bytes: usize,
    pub bimg_info: u8,
    pub hole_offset: usize,
    pub hole_length: usize,
}

impl Record<'_> {
    /// The pages that the record refers to. If the record is not [of a known kind](Self::is_known), it may
    /// change other pages too.
    pub fn blocks(&self) -> &[BlockReference] {
        self.blocks
    }

    /// Whether this major version of PostgreSQL itself writes records of this kind. What replay does with any
    /// other record, such as one of an extension's resource manager, is unknown: it may read or change any
    /// page, and need not restore the record's full-page images.
    pub fn is_known(&self) -> bool {
        self.formats.record_kinds.contains(self.xl_rmid, self.xl_info)
    }

    /// A checkpoint record's redo pointer, and its `nextXid` without the epoch.
    pub fn checkpoint(&self) -> Option<(Lsn, u32)> {
        let mut data = (self.main_data_of(RM_XLOG_ID, XLOG_CHECKPOINT_ONLINE))
            .or_else(|| self.main_data_of(RM_XLOG_ID, XLOG_CHECKPOINT_SHUTDOWN))?;
        let redo = Cursor(data.take(self.formats.control.next_xid_offset)?).u64()?;
        Some((Lsn(redo), data.u64()? as u32))
    }

    /// Whether the record is an `XLOG_FPI_FOR_HINT`, which only protects a page against a torn write of its
    /// hint bits.
    pub fn is_fpi_for_hint(&self) -> bool {
        self.main_data_of(RM_XLOG_ID, XLOG_FPI_FOR_HINT).is_some()
    }

    /// The time and the name in an `xl_restore_point`.
    pub fn restore_point(&self) -> Option<(Timestamp, &[u8])> {
        let mut data = self.main_data_of(RM_XLOG_ID, XLOG_RESTORE_POINT)?;
        Some((from_timestamptz(data.u64()?)?, split_at_first(data.0, 0).0))
    }

    /// From an `xl_parameter_change`: the new values of the settings in [`REQUIRED_PARAMETERS`](crate::control::REQUIRED_PARAMETERS),
    /// and whether `wal_level` became `minimal`, which archive recovery cannot pass.
    pub fn parameter_change(&self) -> Option<([u32; 5], bool)> {
        let mut data = self.main_data_of(RM_XLOG_ID, XLOG_PARAMETER_CHANGE)?;
        let limits = [data.u32()?, data.u32()?, data.u32()?, data.u32()?, data.u32()?];
        Some((limits, data.u32()? == WAL_LEVEL_MINIMAL))
    }

    pub fn sets_minimal_wal_level(&self) -> bool {
        self.parameter_change().is_some_and(|(_, is_minimal)| is_minimal)
    }

    /// For the WAL record's block reference at `index` in [`Self::blocks`]: its offsets and sizes, its
    /// full-page image and its data, if the reader kept them.
    pub(super) fn payload(&self, index: usize) -> Option<(Payload, &[u8], &[u8])> {
        let payload = *self.payloads.get(index)?;
        let mut bytes = Cursor(self.payload_bytes.get(payload.offset..)?);
        Some((payload, bytes.take(payload.image_bytes)?, bytes.take(payload.data_bytes)?))
    }

    /// Whether the record is an `XLOG_SWITCH`, after which the rest of the segment is padding.
    pub fn is_xlog_switch(&self) -> bool {
        self.main_data_of(RM_XLOG_ID, XLOG_SWITCH).is_some()
    }

    /// From an `xl_overwrite_contrecord`: the start of the unfinished record that this record replaces.
    pub(super) fn overwritten_lsn(&self) -> Option<Lsn> {
        self.main_data_of(RM_XLOG_ID, XLOG_OVERWRITE_CONTRECORD)?.u64().map(Lsn)
    }

    /// The WAL record's main data, if the record has the resource manager `rmid` and the type `info`.
    pub(super) fn main_data_of(&self, rmid: u8, info: u8) -> Option<Cursor<'_>> {
        ((self.xl_rmid, self.xl_info) == (rmid, info)).then_some(Cursor(self.main_data))
    }
}

/// Whether `wal`, which must begin on an 8-byte boundary, may hold the start of an `XLOG_PARAMETER_CHANGE` record.
/// This looks for the record's header among the bytes, which is much faster than decoding every record.
pub fn may_hold_parameter_change(wal: &[u8]) -> bool {
    /// The record's `xl_tot_len`: an `XLogRecord`, an `XLogRecordDataHeaderShort` and an `xl_parameter_change`.
    const RECORD_BYTES: u32 = 24 + 2 + 28;
    /// Where `xl_info` and `xl_rmid` follow `xl_tot_len`, in 8-byte words: directly, or after a page header.
    const TYPE_DISTANCES: [usize; 2] = [2, 5];
    const WORDS_AT_ONCE: usize = 128;
    let mut length_and_xid = [0; 8];
    length_and_xid[..4].copy_from_slice(&RECORD_BYTES.to_ne_bytes());
    let words = wal.as_chunks::<8>().0;
    let is_header = |index: usize| {
        let has_type = |distance| {
            let word = words.get(index + distance);
            word.is_none_or(|it: &[u8; 8]| it.starts_with(&[XLOG_PARAMETER_CHANGE, RM_XLOG_ID]))
        };
        words[index] == length_and_xid && TYPE_DISTANCES.into_iter().any(has_type)
    };
    (0..).step_by(WORDS_AT_ONCE).zip(words.chunks(WORDS_AT_ONCE)).any(|(first, chunk)| {
        // The first test has no branch for each word, so that the compiler vectorizes it.
        chunk.iter().fold(false, |is_found, word| is_found | (*word == length_and_xid))
            && (first..first + chunk.len()).any(is_header)
    })
}

/// Converts a `TimestampTz`, which counts microseconds from 2000.
pub(super) fn from_timestamptz(microseconds: u64) -> Option<Timestamp> {
    let since_1970 = microseconds.cast_signed().checked_add(POSTGRES_EPOCH_MICROSECONDS)?;
    Timestamp::from_microsecond(since_1970).ok()
}
