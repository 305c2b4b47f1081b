//! The paths of relation files (`common/relpath.h`).

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::fields::{Cursor, is_digits, positive_decimal, split_at_first};
use crate::{Major, RawPath};

pub const DEFAULTTABLESPACE_OID: u32 = 1663;
pub const GLOBALTABLESPACE_OID: u32 = 1664;
pub(crate) const MAIN_FORKNUM: u32 = 0;

/// A relation fork (`ForkNumber`).
///
/// Repositories store this type: do not change its serialized names or the order of its variants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Fork {
    #[serde(rename = "main")]
    Main,
    #[serde(rename = "fsm")]
    FreeSpace,
    #[serde(rename = "vm")]
    Visibility,
    #[serde(rename = "init")]
    Init,
}

impl Fork {
    /// Whether this is the free space map or the visibility map, whose bad pages the server reads as empty
    /// and rebuilds.
    pub fn is_map(self) -> bool {
        matches!(self, Fork::FreeSpace | Fork::Visibility)
    }

    /// Every fork, indexed by its `ForkNumber`.
    pub(crate) const ALL: [Fork; 4] = [Fork::Main, Fork::FreeSpace, Fork::Visibility, Fork::Init];

    fn name(self) -> &'static str {
        match self {
            Fork::Main => "main",
            Fork::FreeSpace => "fsm",
            Fork::Visibility => "vm",
            Fork::Init => "init",
        }
    }

    /// The fork that a file name's suffix stands for. The main fork's files have no suffix.
    fn from_suffix(suffix: Option<&[u8]>) -> Option<Fork> {
        let Some(suffix) = suffix else { return Some(Fork::Main) };
        Fork::ALL.into_iter().find(|&fork| fork != Fork::Main && fork.name().as_bytes() == suffix)
    }
}

impl fmt::Display for Fork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Fork {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_meant = |fork: &Fork| fork.name().eq_ignore_ascii_case(text.trim());
        Fork::ALL
            .into_iter()
            .find(is_meant)
            .ok_or("expected a relation fork: main, fsm, vm or init")
    }
}

/// Identifies a relation's files (`storage/relfilelocator.h`; `RelFileNode` before PostgreSQL 16).
///
/// Repositories store this type within a `BlockRefTable`: do not change its serialized names or the order
/// of its fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RelFileLocator {
    /// The tablespace's OID (`spcOid`).
    pub tablespace: u32,
    /// The database's OID (`dbOid`), which is zero for a shared catalog.
    pub database: u32,
    /// `relNumber`: the relfilenode, which need not be the relation's OID.
    pub number: u32,
}

impl RelFileLocator {
    /// Reads a `RelFileLocator` as WAL records and WAL summaries store it.
    pub(crate) fn read(data: &mut Cursor<'_>) -> Option<Self> {
        Some(RelFileLocator { tablespace: data.u32()?, database: data.u32()?, number: data.u32()? })
    }
}

/// One segment file of one fork of a relation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RelationFile {
    pub relation: RelFileLocator,
    pub fork: Fork,
    pub segment: u32,
}

impl RelationFile {
    /// Parses the path of a relation file, relative to the data directory. Only a name that the server itself
    /// could have chosen is accepted, so that a stray copy such as `16384.bak` is never checked as if it held
    /// pages.
    pub fn parse(path: &[u8]) -> Option<RelationFile> {
        let (tablespace, database, name) = split_path(path)?;
        let (number, fork, segment) = parse_name(name)?;
        let relation = RelFileLocator { tablespace, database, number };
        Some(RelationFile { relation, fork, segment })
    }

    /// The file's path, relative to the data directory.
    pub fn path(self, version_directory: &str) -> String {
        let RelFileLocator { tablespace, database, number } = self.relation;
        let fork = if self.fork == Fork::Main { String::new() } else { format!("_{}", self.fork) };
        let segment = if self.segment == 0 { String::new() } else { format!(".{}", self.segment) };
        format!(
            "{}/{number}{fork}{segment}",
            database_path(tablespace, database, version_directory)
        )
    }
}

/// The folder, in `base` and in a tablespace, that holds the databases' folders while `pgquiet restore --instant`
/// fills them. The filler's mount hides it, so whoever sees it is looking at unfilled files.
pub const FILL_STAGING_DIRECTORY: &str = "pgquiet_fill";

/// The directory of a database's files in one tablespace, relative to the data directory
/// (`GetDatabasePath`).
pub fn database_path(tablespace: u32, database: u32, version_directory: &str) -> String {
    match tablespace {
        GLOBALTABLESPACE_OID => "global".into(),
        DEFAULTTABLESPACE_OID => format!("base/{database}"),
        _ => format!("pg_tblspc/{tablespace}/{version_directory}/{database}"),
    }
}

/// Whether a path relative to the data directory is a file of a temporary relation.
pub fn is_temporary(path: &[u8]) -> bool {
    let Some((_, 1.., [b't', name @ ..])) = split_path(path) else { return false };
    let (backend, name) = split_at_first(name, b'_');
    is_digits(backend) && name.and_then(parse_name).is_some()
}

/// `TABLESPACE_VERSION_DIRECTORY`: the subdirectory of a tablespace's location that clusters of this
/// version use.
pub fn tablespace_version_directory(major: Major, catalog_version: u32) -> String {
    format!("PG_{major}_{catalog_version}")
}

/// Whether `name` has the form of a `TABLESPACE_VERSION_DIRECTORY`, of any version.
pub fn is_version_directory(name: &[u8]) -> bool {
    let (major, catalog_version) = split_at_first(name.strip_prefix(b"PG_").unwrap_or(b""), b'_');
    positive_decimal(major).and(catalog_version.and_then(positive_decimal)).is_some()
}

/// Splits a path into the tablespace OID, the database OID and the file name. `None` unless the path is in
/// a directory that holds relations.
fn split_path(path: &[u8]) -> Option<(u32, u32, &[u8])> {
    let components: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
    match components[..] {
        [b"global", name] => Some((GLOBALTABLESPACE_OID, 0, name)),
        [b"base", database, name] => {
            Some((DEFAULTTABLESPACE_OID, positive_decimal(database)?, name))
        }
        [b"pg_tblspc", tablespace, version, database, name] if is_version_directory(version) => {
            Some((positive_decimal(tablespace)?, positive_decimal(database)?, name))
        }
        _ => None,
    }
}

/// Parses a file name of the form `<relfilenode>[_<fork>][.<segment>]`.
fn parse_name(name: &[u8]) -> Option<(u32, Fork, u32)> {
    let (stem, segment) = split_at_first(name, b'.');
    let (number, fork) = split_at_first(stem, b'_');
    let segment = segment.map_or(Some(0), positive_decimal)?;
    Some((positive_decimal(number)?, Fork::from_suffix(fork)?, segment))
}

/// A tablespace, and the directory that its link in pg_tblspc points to.
///
/// Repositories store this type: do not change its serialized names or the order of its fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tablespace {
    pub oid: u32,
    pub location: RawPath,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_from_the_server_are_understood() {
        for (path, tablespace, database, number, fork, segment) in [
            ("global/1262", 1664, 0, 1262, Fork::Main, 0),
            ("base/5/16384_vm.2", 1663, 5, 16384, Fork::Visibility, 2),
            ("base/5/4294967295_fsm", 1663, 5, u32::MAX, Fork::FreeSpace, 0),
            ("pg_tblspc/9/PG_17_202406281/5/7_init", 9, 5, 7, Fork::Init, 0),
        ] {
            let relation = RelFileLocator { tablespace, database, number };
            let expected = RelationFile { relation, fork, segment };
            assert_eq!(RelationFile::parse(path.as_bytes()), Some(expected));
        }
    }

    #[test]
    fn lookalikes_are_not_relation_files() {
        let names = "1.bak 01 0 1.0 1.01 1. 1_ 1_main 1_vm_vm 1.1_vm +1 4294967296 t3_1 PG_VERSION";
        let paths = "base/1 base/05/1 /base/5/1 base/5/1/ pg_xact/1 pg_tblspc/9/old/5/1 global/5/1";
        let names = names.split(' ').map(|name| format!("base/5/{name}"));
        for path in names.chain(paths.split(' ').map(String::from)) {
            assert_eq!(RelationFile::parse(path.as_bytes()), None, "{path}");
        }
    }

    #[test]
    fn temporary_relations_are_found_only_in_database_directories() {
        for path in ["base/5/t0_16384", "base/5/t3_1_fsm.1", "pg_tblspc/9/PG_14_1/5/t3_1"] {
            assert!(is_temporary(path.as_bytes()), "{path}");
        }
        for path in
            ["t3_1", "global/t3_1", "base/5/t3", "base/5/t_1", "base/5/t3_1.bak", "base/5/1"]
        {
            assert!(!is_temporary(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn forks_are_stored_under_their_display_names() {
        for fork in Fork::ALL {
            assert_eq!(serde_json::to_value(fork).unwrap(), fork.to_string());
        }
    }
}
