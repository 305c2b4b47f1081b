//! Where a cluster is to be written, and whose it is.

use std::path::{Path, PathBuf};

use pgformat::Major;
use repo::RawPath;

use crate::owner::Ownership;
use crate::{Error, Result};

pub struct Layout {
    pub directory: PathBuf,
    pub tablespaces: Vec<Placement>,
    pub(crate) delta: bool,
    pub(crate) ownership: Ownership,
    /// This cluster's folder in each tablespace.
    pub(crate) version_directory: String,
    pub(crate) major: Major,
    pub(crate) system_identifier: String,
    /// The directory that was backed up, whose tablespaces and WAL are not ours to overwrite.
    pub(crate) source_directory: PathBuf,
    /// Folders that are being read, and so must not be cleared away.
    pub(crate) inputs: Vec<PathBuf>,
    /// The tablespaces that replay creates, which cannot be moved.
    pub(crate) fixed_tablespaces: Vec<u32>,
}

#[derive(Debug, Clone, serde::Serialize)]
pub struct Placement {
    pub oid: u32,
    pub from: RawPath,
    pub to: RawPath,
}

pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(path).map_err(Error::file("locate", path))?.components().collect())
}
