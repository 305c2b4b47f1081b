//! The control file, which identifies a cluster and records its block and segment sizes: `ControlFileData`
//! in `catalog/pg_control.h`.

use crate::crc::crc32c;
use crate::fields::{u32_at, u64_at};
use crate::page::is_block_size;
use crate::version::ControlLayout;
use crate::{Error, Lsn, Major, Result, Timeline};

/// The path of the control file, relative to the data directory.
pub const XLOG_CONTROL_FILE: &str = "global/pg_control";

/// pg_control is padded far beyond this size, but its fields fit in one disk sector.
const PG_CONTROL_MAX_SAFE_SIZE: usize = 512;

// These members of pg_control's `ControlFileData` have the same offset in every supported version. The
// offsets of the later members are in `ControlLayout`.
const SYSTEM_IDENTIFIER_OFFSET: usize = 0;
const PG_CONTROL_VERSION_OFFSET: usize = 8;
const CATALOG_VERSION_NO_OFFSET: usize = 12;
const STATE_OFFSET: usize = 16;
const CHECKPOINT_OFFSET: usize = 32;
const CHECKPOINT_COPY_OFFSET: usize = 40;
const REDO_OFFSET: usize = CHECKPOINT_COPY_OFFSET;
const THIS_TIMELINE_ID_OFFSET: usize = CHECKPOINT_COPY_OFFSET + 8;

const DB_SHUTDOWNED: u32 = 1;
const DB_SHUTDOWNED_IN_RECOVERY: u32 = 2;
const DB_SHUTDOWNING: u32 = 3;
const DB_IN_PRODUCTION: u32 = 6;
const PG_DATA_CHECKSUM_VERSION: u32 = 1;
const IS_VALID: &str = "the control file should have been parsed";

/// The settings that must be at least as high on a server in recovery as on the server that wrote the WAL
/// (`CheckRequiredParameterValues`), in the order of both `ControlFileData` and `xl_parameter_change`.
pub const REQUIRED_PARAMETERS: [&str; 5] = [
    "max_connections",
    "max_worker_processes",
    "max_wal_senders",
    "max_prepared_transactions",
    "max_locks_per_transaction",
];

/// The `ControlFileData` at the start of a control file, and its layout. Neither is validated.
fn data_and_layout(
    bytes: &[u8],
) -> Option<(&[u8; PG_CONTROL_MAX_SAFE_SIZE], &'static ControlLayout)> {
    let data = bytes.first_chunk()?;
    Some((data, ControlLayout::of_version(u32_at(data, PG_CONTROL_VERSION_OFFSET))))
}

fn state(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk::<PG_CONTROL_MAX_SAFE_SIZE>().map(|data| u32_at(data, STATE_OFFSET))
}

/// The values that a control file has for the settings in [`REQUIRED_PARAMETERS`].
pub fn required_parameters(bytes: &[u8]) -> Option<[u32; 5]> {
    let (data, layout) = data_and_layout(bytes)?;
    Some(std::array::from_fn(|index| u32_at(data, layout.max_connections_offset + 4 * index)))
}

/// `nextXid` of the last checkpoint, without its epoch.
pub fn next_xid(bytes: &[u8]) -> Option<u32> {
    let (data, layout) = data_and_layout(bytes)?;
    Some(u64_at(data, CHECKPOINT_COPY_OFFSET + layout.next_xid_offset) as u32)
}

/// The LSN that any recovery of the cluster must reach: the later of the last checkpoint's redo pointer and
/// `minRecoveryPoint`.
pub fn consistent_lsn(bytes: &[u8]) -> Option<Lsn> {
    let (data, layout) = data_and_layout(bytes)?;
    Some(Lsn(u64_at(data, REDO_OFFSET).max(u64_at(data, layout.min_recovery_point_offset))))
}

/// The LSN that the data files had reached at a clean shutdown. `None` if the server was not shut down cleanly.
pub fn clean_shutdown_lsn(bytes: &[u8]) -> Option<Lsn> {
    consistent_lsn(bytes)
        .filter(|_| matches!(state(bytes), Some(DB_SHUTDOWNED | DB_SHUTDOWNED_IN_RECOVERY)))
}

/// The WAL that a cluster's data files already reflect, according to pg_control: a timeline and an end LSN
/// for the last checkpoint, and another pair for `minRecoveryPoint` if that is set. Recovery can follow only
/// a timeline history that includes both.
pub fn replayed_wal(bytes: &[u8]) -> Vec<(Timeline, Lsn)> {
    let Some((data, layout)) = data_and_layout(bytes) else { return Vec::new() };
    let checkpoint = (THIS_TIMELINE_ID_OFFSET, u64_at(data, CHECKPOINT_OFFSET).saturating_add(1));
    let min_recovery_point =
        (layout.min_recovery_point_tli_offset, u64_at(data, layout.min_recovery_point_offset));
    let points = [checkpoint, min_recovery_point].into_iter().filter(|&(_, end)| end > 0);
    points.map(|(tli_offset, end)| (Timeline(u32_at(data, tli_offset)), Lsn(end))).collect()
}

/// Whether the server was shut down cleanly while it was in recovery.
pub fn is_shut_down_in_recovery(bytes: &[u8]) -> bool {
    state(bytes) == Some(DB_SHUTDOWNED_IN_RECOVERY)
}

/// Whether the server is a primary that has finished starting and has not finished stopping, or crashed
/// in that state.
pub fn is_in_production(bytes: &[u8]) -> bool {
    matches!(state(bytes), Some(DB_SHUTDOWNING | DB_IN_PRODUCTION))
}

/// Turns data checksums off in a control file, as `pg_checksums --disable` does.
pub fn disable_data_checksums(bytes: &mut [u8]) {
    let Some((_, layout)) = data_and_layout(bytes) else { return };
    bytes[layout.data_checksum_version_offset..][..4].fill(0);
    update_crc(bytes, layout);
}

/// Returns a copy of a valid control file which says that the server crashed, and that its last checkpoint is the
/// shutdown checkpoint at `checkpoint`.
pub(crate) fn crashed_after(bytes: &[u8], checkpoint: Lsn) -> Vec<u8> {
    let (mut changed, (_, layout)) = (bytes.to_vec(), data_and_layout(bytes).expect(IS_VALID));
    changed[STATE_OFFSET..][..4].copy_from_slice(&DB_IN_PRODUCTION.to_ne_bytes());
    for offset in [CHECKPOINT_OFFSET, REDO_OFFSET] {
        changed[offset..][..8].copy_from_slice(&checkpoint.0.to_ne_bytes());
    }
    update_crc(&mut changed, layout);
    changed
}

/// The `checkPointCopy` of a valid control file. Only `unloggedLSN` lies between it and `minRecoveryPoint`.
pub(crate) fn checkpoint_copy(bytes: &[u8]) -> &[u8] {
    let (_, layout) = data_and_layout(bytes).expect(IS_VALID);
    &bytes[CHECKPOINT_COPY_OFFSET..layout.min_recovery_point_offset - size_of::<u64>()]
}

fn update_crc(bytes: &mut [u8], layout: &ControlLayout) {
    let crc = crc32c(&bytes[..layout.crc_offset]);
    bytes[layout.crc_offset..][..4].copy_from_slice(&crc.to_ne_bytes());
}

/// The parts of `pg_control` that a backup needs. Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ControlFile {
    pub system_identifier: u64,
    /// The version of the system catalogs (`catalog_version_no`).
    pub catalog_version: u32,
    /// `checkPointCopy.redo`: where replay from the latest checkpoint or restartpoint begins.
    pub checkpoint_redo: Lsn,
    /// `checkPointCopy.ThisTimeLineID`: the timeline of the latest checkpoint or restartpoint.
    pub timeline: Timeline,
    /// The size of a relation page (`blcksz`).
    pub block_size: u32,
    /// `relseg_size`: the number of blocks in a full segment file of a relation.
    pub segment_blocks: u32,
    /// The size of a WAL page (`xlog_blcksz`).
    pub wal_block_size: u32,
    /// The size of a WAL segment file (`xlog_seg_size`).
    pub wal_segment_size: u32,
    /// Whether `data_checksum_version` says that every page has a checksum.
    pub data_checksums: bool,
}

impl ControlFile {
    /// Parses a control file, and checks its version, CRC and sizes. A read from a running server can be
    /// torn, so a caller should read the file again after a failure.
    pub fn parse(bytes: &[u8], major: Major) -> Result<ControlFile> {
        let layout = &major.formats()?.control;
        let data = bytes.first_chunk::<PG_CONTROL_MAX_SAFE_SIZE>().ok_or_else(|| {
            invalid(format!("at least {PG_CONTROL_MAX_SAFE_SIZE} bytes"), bytes.len())
        })?;
        let version = u32_at(data, PG_CONTROL_VERSION_OFFSET);
        if version != layout.pg_control_version {
            let expected =
                format!("pg_control version {} for PostgreSQL {major}", layout.pg_control_version);
            return Err(invalid(expected, version));
        }
        let stored = u32_at(data, layout.crc_offset);
        let computed = crc32c(&data[..layout.crc_offset]);
        if stored != computed {
            let expected = format!("CRC {stored:08X}");
            return Err(invalid(expected, format!("contents with CRC {computed:08X}")));
        }
        let control = ControlFile {
            system_identifier: u64_at(data, SYSTEM_IDENTIFIER_OFFSET),
            catalog_version: u32_at(data, CATALOG_VERSION_NO_OFFSET),
            checkpoint_redo: Lsn(u64_at(data, REDO_OFFSET)),
            timeline: Timeline(u32_at(data, THIS_TIMELINE_ID_OFFSET)),
            block_size: u32_at(data, layout.blcksz_offset),
            segment_blocks: u32_at(data, layout.relseg_size_offset),
            wal_block_size: u32_at(data, layout.xlog_blcksz_offset),
            wal_segment_size: u32_at(data, layout.xlog_seg_size_offset),
            // Other non-zero values of `data_checksum_version` are reserved for states in which some pages
            // have no checksum.
            data_checksums: u32_at(data, layout.data_checksum_version_offset)
                == PG_DATA_CHECKSUM_VERSION,
        };
        control.check_sizes()?;
        Ok(control)
    }

    /// Fails unless PostgreSQL can be built or initialized with these block and segment sizes.
    pub fn check_sizes(&self) -> Result<()> {
        let within = |size: u32, min, max| size.is_power_of_two() && (min..=max).contains(&size);
        if !is_block_size(self.block_size as usize) {
            Err(invalid("a block size that is a power of two from 1 to 32 KiB", self.block_size))
        } else if self.segment_blocks == 0 {
            Err(invalid("at least one block per relation segment", 0))
        } else if !within(self.wal_block_size, 1 << 10, 1 << 16) {
            let expected = "a WAL block size that is a power of two from 1 to 64 KiB";
            Err(invalid(expected, self.wal_block_size))
        } else if !within(self.wal_segment_size, 1 << 20, 1 << 30) {
            let expected = "a WAL segment size that is a power of two from 1 MiB to 1 GiB";
            Err(invalid(expected, self.wal_segment_size))
        } else {
            Ok(())
        }
    }
}

fn invalid(expected: impl ToString, found: impl ToString) -> Error {
    Error::invalid("control file", expected, found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout() -> &'static ControlLayout {
        ControlLayout::of_version(1700)
    }

    fn parse_with(offset: usize, value: u32) -> Result<ControlFile> {
        let mut bytes = [0; PG_CONTROL_MAX_SAFE_SIZE];
        for (offset, value) in [
            (PG_CONTROL_VERSION_OFFSET, 1700),
            (layout().blcksz_offset, 8192),
            (layout().relseg_size_offset, 131_072),
            (layout().xlog_blcksz_offset, 8192),
            (layout().xlog_seg_size_offset, 16 << 20),
            (offset, value),
        ] {
            bytes[offset..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        let crc = crc32c(&bytes[..288]);
        bytes[288..292].copy_from_slice(&crc.to_ne_bytes());
        ControlFile::parse(&bytes, Major(17))
    }

    #[test]
    fn impossible_values_are_refused_despite_a_good_crc() {
        for (offset, value) in [
            (PG_CONTROL_VERSION_OFFSET, 1800),
            (layout().blcksz_offset, 65_536),
            (layout().relseg_size_offset, 0),
            (layout().xlog_blcksz_offset, 8000),
            (layout().xlog_seg_size_offset, 1 << 31),
        ] {
            let message = parse_with(offset, value).unwrap_err().to_string();
            assert!(message.ends_with(&format!("found {value}")), "{message}");
        }
    }

    #[test]
    fn only_checksum_version_one_means_enabled() {
        for version in 0..4 {
            let control = parse_with(layout().data_checksum_version_offset, version).unwrap();
            assert_eq!(control.data_checksums, version == 1);
        }
    }
}
