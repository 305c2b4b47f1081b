//! The supported server versions, and the one table of how their formats differ.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A PostgreSQL major version, such as 17.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Major(pub u32);

#[derive(Debug)]
pub(crate) struct Formats {
    major: Major,
    pub catalog_version: u32,
    pub control_version: u32,
    pub control_crc_offset: usize,
    pub wal_magic: u16,
    pub manifest_version: u32,
    /// The page image flag that tells replay to restore the image.
    pub image_apply: u8,
    /// The page image flags of which any one means that it is compressed.
    pub image_compressed: u8,
    /// Whether extensions can write WAL records of their own kinds.
    pub custom_resource_managers: bool,
    /// The operation of the WAL record that drops a database.
    pub drop_database: u8,
    /// The size of each statistics entry that a transaction's last record drops.
    pub statistics_entry_bytes: usize,
    /// Where `reltoastrelid` is in a row of pg_class.
    pub class_toast_offset: usize,
    /// Where `datconnlimit` is in a row of pg_database.
    pub connection_limit_offset: usize,
}

#[rustfmt::skip]
static FORMATS: [Formats; 5] = [
    Formats { major: Major(14), catalog_version: 202107181, control_version: 1300, control_crc_offset: 288, wal_magic: 0xD10D, manifest_version: 1, image_apply: 0x04, image_compressed: 0x02, custom_resource_managers: false, drop_database: 0x10, statistics_entry_bytes: 12, class_toast_offset: 108, connection_limit_offset: 208 },
    Formats { major: Major(15), catalog_version: 202209061, control_version: 1300, control_crc_offset: 288, wal_magic: 0xD110, manifest_version: 1, image_apply: 0x02, image_compressed: 0x1C, custom_resource_managers: true, drop_database: 0x20, statistics_entry_bytes: 12, class_toast_offset: 108, connection_limit_offset: 80 },
    Formats { major: Major(16), catalog_version: 202307071, control_version: 1300, control_crc_offset: 288, wal_magic: 0xD113, manifest_version: 1, image_apply: 0x02, image_compressed: 0x1C, custom_resource_managers: true, drop_database: 0x20, statistics_entry_bytes: 12, class_toast_offset: 108, connection_limit_offset: 80 },
    Formats { major: Major(17), catalog_version: 202406281, control_version: 1700, control_crc_offset: 288, wal_magic: 0xD116, manifest_version: 2, image_apply: 0x02, image_compressed: 0x1C, custom_resource_managers: true, drop_database: 0x20, statistics_entry_bytes: 12, class_toast_offset: 108, connection_limit_offset: 80 },
    Formats { major: Major(18), catalog_version: 202506291, control_version: 1800, control_crc_offset: 292, wal_magic: 0xD118, manifest_version: 2, image_apply: 0x02, image_compressed: 0x1C, custom_resource_managers: true, drop_database: 0x20, statistics_entry_bytes: 16, class_toast_offset: 112, connection_limit_offset: 80 },
];

impl Major {
    /// The major version in a `server_version_num` such as 170004, if it is a supported one.
    pub fn from_server_version_num(number: u32) -> Result<Major> {
        Major(number / 10_000).formats().map(|formats| formats.major)
    }

    /// That of every release of this version. A beta or a fork may have another.
    pub fn catalog_version(self) -> Result<u32> {
        self.formats().map(|formats| formats.catalog_version)
    }

    pub(crate) fn of_wal_magic(magic: u16) -> Option<Major> {
        FORMATS.iter().find(|row| row.wal_magic == magic).map(|row| row.major)
    }

    pub(crate) fn formats(self) -> Result<&'static Formats> {
        FORMATS.iter().find(|row| row.major == self).ok_or(Error::UnsupportedVersion(self.0))
    }
}

impl fmt::Display for Major {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_14_to_18_are_accepted() {
        assert_eq!(Major::from_server_version_num(140_000), Ok(Major(14)));
        assert_eq!(Major::from_server_version_num(180_006), Ok(Major(18)));
        assert_eq!(Major::from_server_version_num(130_023), Err(Error::UnsupportedVersion(13)));
        assert_eq!(Major::from_server_version_num(190_000), Err(Error::UnsupportedVersion(19)));
    }
}
