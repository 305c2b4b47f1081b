//! The supported major versions, and the table of how their formats, features and bugs differ.
//!
//! Each version's row lists what changed since the version before. To support another version, compare
//! every field with that version's headers and release notes, and add its row to `FORMATS`. No other module
//! compares version numbers.

use std::fmt;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::wal::record_kinds::*;
use crate::{Error, Result};

/// A PostgreSQL major version, such as 17. Repositories store it as that number.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(transparent)]
pub struct Major(pub u32);

/// The constants and offsets that differ between major versions. Each field has the name of the macro or
/// the struct member in the server's headers.
#[derive(Debug)]
pub(crate) struct Formats {
    pub major: Major,
    /// `CATALOG_VERSION_NO` in `catalog/catversion.h`.
    pub catalog_version_no: u32,
    pub control: ControlLayout,
    /// The offset of `reltoastrelid` in `FormData_pg_class`.
    pub reltoastrelid_offset: usize,
    /// The offset of `indisready` in `FormData_pg_index`.
    pub indisready_offset: usize,
    /// The offset of `datconnlimit` in `FormData_pg_database`.
    pub datconnlimit_offset: usize,
    /// The value of `PostgreSQL-Backup-Manifest-Version` in a `backup_manifest`.
    pub manifest_version: u32,
    /// The magic number in every WAL page header, from `access/xlog_internal.h`.
    pub xlog_page_magic: u16,
    /// From `access/xlog_internal.h`: the WAL page flag which says that a crash lost the rest of a record.
    pub xlp_first_is_overwrite_contrecord: u16,
    /// From `access/xlog_internal.h`: every flag that a WAL page may have.
    pub xlp_all_flags: u16,
    /// The built-in WAL resource managers (`access/rmgrlist.h`), and the kinds of record that each writes.
    pub record_kinds: RecordKinds,
    /// The lowest ID of an extension's WAL resource manager, from `access/rmgr.h`. `None` if extensions
    /// cannot register resource managers.
    pub rm_min_custom_id: Option<u8>,
    /// From `access/xlogrecord.h`: the flag that tells replay to restore a full-page image.
    pub bkpimage_apply: u8,
    /// From `access/xlogrecord.h`: the flags of which any one means that a full-page image is compressed.
    pub bkpimage_compressed: u8,
    /// The type code of the WAL record that drops a database, from `commands/dbcommands_xlog.h`.
    pub xlog_dbase_drop: u8,
    /// The size of an `xl_xact_stats_item` (`access/xact.h`) in a commit or abort record. The records of
    /// PostgreSQL 14 have no such items.
    pub sizeof_xl_xact_stats_item: usize,
    features: Features,
    bug_fixes: BugFixes,
}

/// What a major version's server can do, and what it calls its settings.
#[derive(Debug)]
struct Features {
    pg_backup_start: bool,
    replication_options: bool,
    archive_library: bool,
    smgr_release_barrier: bool,
    wal_summaries: bool,
    slot_sync: bool,
    login_event_triggers: bool,
    transaction_timeout: bool,
    queries_set_visibility_map: bool,
    promotion_waits_for_backends: bool,
    replication_origins_setting: &'static str,
}

/// For each change that was made in minor releases, the first minor release of a major version that has it.
#[derive(Debug)]
struct BugFixes {
    in_place_tablespaces_setting: u32,
    incremental_truncation_length: u32,
    summarizer_timeline_switch: u32,
}

/// The offsets in `ControlFileData` (`catalog/pg_control.h`) that move whenever that struct or the
/// `CheckPoint` inside it gains a member.
#[derive(Debug, PartialEq)]
pub(crate) struct ControlLayout {
    pub pg_control_version: u32,
    /// The offset of `nextXid` from the start of a `CheckPoint`, in pg_control or in a checkpoint record.
    pub next_xid_offset: usize,
    pub min_recovery_point_offset: usize,
    pub min_recovery_point_tli_offset: usize,
    pub max_connections_offset: usize,
    pub blcksz_offset: usize,
    pub relseg_size_offset: usize,
    pub xlog_blcksz_offset: usize,
    pub xlog_seg_size_offset: usize,
    pub data_checksum_version_offset: usize,
    pub crc_offset: usize,
}

const ALL_FIXED: BugFixes = BugFixes {
    in_place_tablespaces_setting: 0,
    incremental_truncation_length: 0,
    summarizer_timeline_switch: 0,
};

const PG14: Formats = Formats {
    major: Major(14),
    catalog_version_no: 202107181,
    control: ControlLayout {
        pg_control_version: 1300,
        next_xid_offset: 24,
        min_recovery_point_offset: 136,
        min_recovery_point_tli_offset: 144,
        max_connections_offset: 180,
        blcksz_offset: 216,
        relseg_size_offset: 220,
        xlog_blcksz_offset: 224,
        xlog_seg_size_offset: 228,
        data_checksum_version_offset: 252,
        crc_offset: 288,
    },
    reltoastrelid_offset: 108,
    indisready_offset: 19,
    datconnlimit_offset: 208,
    manifest_version: 1,
    xlog_page_magic: 0xD10D,
    xlp_first_is_overwrite_contrecord: 0x8,
    xlp_all_flags: 0xF,
    record_kinds: RecordKinds::NONE
        .with(RM_XLOG_ID, 0x00..=0xB0)
        .with(RM_XLOG_ID, 0xD0..=0xD0)
        .with_flagged(RM_XACT_ID, 0x00..=0x60)
        .with(RM_SMGR_ID, 0x10..=0x20)
        .with(RM_CLOG_ID, 0x00..=0x10)
        .with(RM_DBASE_ID, 0x00..=0x10)
        .with(RM_TBLSPC_ID, 0x00..=0x10)
        .with(RM_MULTIXACT_ID, 0x00..=0x30)
        .with(RM_RELMAP_ID, 0x00..=0x00)
        .with(RM_STANDBY_ID, 0x00..=0x20)
        .with_flagged(RM_HEAP2_ID, 0x00..=0x70)
        .with_flagged(RM_HEAP_ID, 0x00..=0x70)
        .with(RM_BTREE_ID, 0x00..=0xE0)
        .with(RM_HASH_ID, 0x00..=0xC0)
        .with(RM_GIN_ID, 0x10..=0x90)
        .with(RM_GIST_ID, 0x00..=0x30)
        .with(RM_GIST_ID, 0x60..=0x70)
        .with(RM_SEQ_ID, 0x00..=0x00)
        .with(RM_SPGIST_ID, 0x10..=0x80)
        .with_flagged(RM_BRIN_ID, 0x00..=0x50)
        .with(RM_COMMIT_TS_ID, 0x00..=0x10)
        .with(RM_REPLORIGIN_ID, 0x00..=0x10)
        .with(RM_GENERIC_ID, 0x00..=0x00)
        .with(RM_LOGICALMSG_ID, 0x00..=0x00),
    rm_min_custom_id: None,
    bkpimage_apply: 0x04,
    bkpimage_compressed: 0x02,
    xlog_dbase_drop: 0x10,
    sizeof_xl_xact_stats_item: 12,
    features: Features {
        pg_backup_start: false,
        replication_options: false,
        archive_library: false,
        smgr_release_barrier: false,
        wal_summaries: false,
        slot_sync: false,
        login_event_triggers: false,
        transaction_timeout: false,
        queries_set_visibility_map: false,
        promotion_waits_for_backends: false,
        replication_origins_setting: "max_replication_slots",
    },
    bug_fixes: BugFixes { in_place_tablespaces_setting: 5, ..ALL_FIXED },
};

const PG15: Formats = Formats {
    major: Major(15),
    catalog_version_no: 202209061,
    indisready_offset: 20,
    datconnlimit_offset: 80,
    xlog_page_magic: 0xD110,
    rm_min_custom_id: Some(128),
    bkpimage_apply: 0x02,
    bkpimage_compressed: 0x1C,
    xlog_dbase_drop: 0x20,
    // XLOG_DBASE_CREATE_WAL_LOG takes the code of XLOG_DBASE_DROP, which moves up.
    record_kinds: PG14.record_kinds.with(RM_DBASE_ID, 0x20..=0x20),
    features: Features {
        pg_backup_start: true,
        replication_options: true,
        archive_library: true,
        smgr_release_barrier: true,
        ..PG14.features
    },
    bug_fixes: ALL_FIXED,
    ..PG14
};

const PG16: Formats =
    Formats { major: Major(16), catalog_version_no: 202307071, xlog_page_magic: 0xD113, ..PG15 };

const PG17: Formats = Formats {
    major: Major(17),
    catalog_version_no: 202406281,
    control: ControlLayout { pg_control_version: 1700, ..PG16.control },
    manifest_version: 2,
    xlog_page_magic: 0xD116,
    // XLOG_CHECKPOINT_REDO is new.
    record_kinds: PG16.record_kinds.with(RM_XLOG_ID, 0xE0..=0xE0),
    features: Features {
        wal_summaries: true,
        slot_sync: true,
        login_event_triggers: true,
        transaction_timeout: true,
        ..PG16.features
    },
    bug_fixes: BugFixes {
        incremental_truncation_length: 8,
        summarizer_timeline_switch: 11,
        ..ALL_FIXED
    },
    ..PG16
};

const PG18: Formats = Formats {
    major: Major(18),
    catalog_version_no: 202506291,
    control: ControlLayout { pg_control_version: 1800, crc_offset: 292, ..PG17.control },
    reltoastrelid_offset: 112,
    xlog_page_magic: 0xD118,
    sizeof_xl_xact_stats_item: 16,
    features: Features {
        replication_origins_setting: "max_active_replication_origins",
        ..PG17.features
    },
    bug_fixes: BugFixes {
        incremental_truncation_length: 2,
        summarizer_timeline_switch: 6,
        ..ALL_FIXED
    },
    ..PG17
};

const PG19: Formats = Formats {
    major: Major(19),
    catalog_version_no: 202610061,
    control: ControlLayout {
        pg_control_version: 1905,
        next_xid_offset: 32,
        min_recovery_point_offset: 144,
        min_recovery_point_tli_offset: 152,
        max_connections_offset: 188,
        blcksz_offset: 224,
        relseg_size_offset: 228,
        xlog_blcksz_offset: 236,
        xlog_seg_size_offset: 240,
        data_checksum_version_offset: 268,
        crc_offset: 308,
    },
    xlog_page_magic: 0xD122,
    xlp_first_is_overwrite_contrecord: 0x4,
    xlp_all_flags: 0x7,
    // XLOG_ASSIGN_LSN replaces XLOG_GIST_ASSIGN_LSN, XLOG_LOGICAL_DECODING_STATUS_CHANGE is new, and
    // XLOG_HEAP2_VISIBLE is gone.
    record_kinds: (PG18.record_kinds.with(RM_XLOG_ID, 0xC0..=0xF0))
        .without(RM_GIST_ID, &[0x70])
        .without(RM_HEAP2_ID, &[0x40, 0xC0]),
    features: Features {
        queries_set_visibility_map: true,
        promotion_waits_for_backends: true,
        ..PG18.features
    },
    bug_fixes: ALL_FIXED,
    ..PG18
};

/// The row of every supported PostgreSQL major version, oldest first.
const FORMATS: &[Formats] = &[PG14, PG15, PG16, PG17, PG18, PG19];
pub(crate) const OLDEST: &Formats = &FORMATS[0];
pub(crate) const NEWEST: &Formats = &FORMATS[FORMATS.len() - 1];

impl ControlLayout {
    /// The layout of pg_control that has this `pg_control_version`, or the newest layout if none has.
    pub fn of_version(pg_control_version: u32) -> &'static ControlLayout {
        let mut layouts = FORMATS.iter().map(|row| &row.control);
        layouts.find(|it| it.pg_control_version == pg_control_version).unwrap_or(&NEWEST.control)
    }
}

/// A release of PostgreSQL, by its `server_version_num`, such as 170004.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Release(pub u32);

impl Release {
    /// The release's major version, which may be unsupported.
    pub fn major(self) -> Major {
        Major(self.0 / 10_000)
    }

    /// Whether recovery refuses a directory in pg_tblspc unless `allow_in_place_tablespaces` is on.
    pub fn has_in_place_tablespaces_setting(self) -> bool {
        self.0 >= self.first_with(|fixes| fixes.in_place_tablespaces_setting).0
    }

    /// Whether the server's incremental files for the segments before a truncation have a length that readers
    /// accept.
    pub fn has_incremental_truncation_fix(self) -> bool {
        self.0 >= self.first_with(|fixes| fixes.incremental_truncation_length).0
    }

    /// If this release's WAL summarizer can stop for good after a timeline switch, the release that fixes that.
    pub fn missing_summarizer_fix(self) -> Option<Release> {
        Some(self.first_with(|fixes| fixes.summarizer_timeline_switch)).filter(|it| it.0 > self.0)
    }

    fn first_with(self, fix: impl Fn(&BugFixes) -> u32) -> Release {
        Release(self.major().0 * 10_000 + fix(&self.major().nearest_row().bug_fixes))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major(), self.0 % 10_000)
    }
}

impl Major {
    /// The major version in a `server_version_num` such as 170004. Fails for an unsupported version.
    pub fn from_server_version_num(number: u32) -> Result<Major> {
        Release(number).major().formats().map(|formats| formats.major)
    }

    /// The `CATALOG_VERSION_NO` that all releases of this major version share. A beta or a fork of
    /// PostgreSQL may have another.
    pub fn catalog_version(self) -> Result<u32> {
        self.formats().map(|formats| formats.catalog_version_no)
    }

    /// Whether the server has `pg_backup_start()` in place of `pg_start_backup()`.
    pub fn has_pg_backup_start(self) -> bool {
        self.features().pg_backup_start
    }

    /// Whether the replication protocol has READ_REPLICATION_SLOT, and BASE_BACKUP's parenthesized options with
    /// server-side targets and compression.
    pub fn has_replication_options(self) -> bool {
        self.features().replication_options
    }

    /// Whether the server can write WAL summaries, on which its incremental backups rest.
    pub fn has_wal_summaries(self) -> bool {
        self.features().wal_summaries
    }

    /// Whether a standby can synchronize logical replication slots from its primary.
    pub fn has_slot_sync(self) -> bool {
        self.features().slot_sync
    }

    pub fn has_login_event_triggers(self) -> bool {
        self.features().login_event_triggers
    }

    /// The name of the setting that limits how many replication origins the server tracks.
    pub fn replication_origins_setting(self) -> &'static str {
        self.features().replication_origins_setting
    }

    pub fn has_archive_library(self) -> bool {
        self.features().archive_library
    }

    /// Whether all of a server's processes can be made to close their relation files, and to forget their sizes
    /// (`PROCSIGNAL_BARRIER_SMGRRELEASE`).
    pub fn has_smgr_release_barrier(self) -> bool {
        self.features().smgr_release_barrier
    }

    pub fn has_transaction_timeout(self) -> bool {
        self.features().transaction_timeout
    }

    /// Whether a query that only reads a table may mark its pages in the visibility map, as VACUUM does.
    pub fn queries_set_visibility_map(self) -> bool {
        self.features().queries_set_visibility_map
    }

    /// Whether a promotion waits for every process to accept a `ProcSignalBarrier`, which one cannot do while it is
    /// blocked in sending to its client.
    pub fn promotion_waits_for_backends(self) -> bool {
        self.features().promotion_waits_for_backends
    }

    /// The features of the nearest supported version. A connection is set up before its server's version is
    /// checked, so that the check can give the error.
    fn features(self) -> &'static Features {
        &self.nearest_row().features
    }

    fn nearest_row(self) -> &'static Formats {
        FORMATS.iter().rfind(|row| row.major <= self).unwrap_or(OLDEST)
    }

    pub(crate) fn of_xlog_page_magic(magic: u16) -> Option<Major> {
        FORMATS.iter().find(|row| row.xlog_page_magic == magic).map(|row| row.major)
    }

    pub(crate) fn formats(self) -> Result<&'static Formats> {
        let (oldest, newest) = (OLDEST.major.0, NEWEST.major.0);
        let row = FORMATS.iter().find(|row| row.major == self);
        row.ok_or(Error::UnsupportedVersion { found: self.0, oldest, newest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_versions_in_the_table_are_accepted() {
        for major in OLDEST.major.0..=NEWEST.major.0 {
            assert_eq!(Major::from_server_version_num(major * 10_000 + 6), Ok(Major(major)));
        }
        for major in [OLDEST.major.0 - 1, NEWEST.major.0 + 1] {
            let message = Major::from_server_version_num(major * 10_000).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("PostgreSQL {major} is not supported")),
                "{message}"
            );
        }
    }

    #[test]
    fn a_fix_counts_from_its_minor_release_on_in_each_major_version() {
        for (number, has_setting, has_truncation_fix, summarizer_fix) in [
            (14_00_04, false, true, None),
            (14_00_05, true, true, None),
            (17_00_07, true, false, Some("17.11")),
            (17_00_11, true, true, None),
            (18_00_01, true, false, Some("18.6")),
            (18_00_02, true, true, Some("18.6")),
            (19_00_00, true, true, None),
        ] {
            let release = Release(number);
            assert_eq!(release.has_in_place_tablespaces_setting(), has_setting, "{release}");
            assert_eq!(release.has_incremental_truncation_fix(), has_truncation_fix, "{release}");
            assert_eq!(
                release.missing_summarizer_fix().map(|it| it.to_string()).as_deref(),
                summarizer_fix
            );
        }
    }

    #[test]
    fn a_pg_control_version_has_only_one_layout() {
        for row in FORMATS {
            assert_eq!(ControlLayout::of_version(row.control.pg_control_version), &row.control);
        }
    }
}
