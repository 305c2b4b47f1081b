//! Where the files of a filling directory are kept, beneath its mount.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pgformat::relation::is_version_directory;

/// The folder, in a filling directory, that holds all its contents. The mount hides it.
pub const STAGING: &str = pgformat::relation::FILL_STAGING_DIRECTORY;
/// The folder, in [`STAGING`], of the whole files and of all that the server has created, under their real names.
pub(crate) const WHOLE: &str = "whole";
/// The folder, in [`STAGING`], of the files that have holes, each named after its number.
pub(crate) const PARTIAL: &str = "partial";
pub(crate) const BASE: &str = "base";

/// Splits a path, which is relative to the data directory, into its filling directory and the rest. Returns `None`
/// for a path that is in none.
pub fn split_path(path: &Path) -> Option<(&Path, &Path)> {
    let mut names = path.iter().map(OsStrExt::as_bytes);
    let depth = match names.next()? {
        b"base" => 1,
        b"pg_tblspc" if is_version_directory(names.nth(1)?) => 3,
        _ => return None,
    };
    let directory = path.ancestors().nth(path.iter().count() - depth)?;
    Some((directory, path.strip_prefix(directory).ok()?))
}

/// Collects the filling directories of a backup, and says which folders a restore must create for them.
#[derive(Default)]
pub struct Staging {
    /// The filling directories, relative to the data directory.
    pub directories: Vec<PathBuf>,
}

impl Staging {
    /// Returns the folders to create, in order, for the backup's folder `path`.
    pub fn folders_for(&mut self, path: &Path) -> Vec<PathBuf> {
        let Some((directory, rest)) = split_path(path) else { return vec![path.into()] };
        let staging = directory.join(STAGING);
        if !rest.as_os_str().is_empty() {
            return vec![staging.join(WHOLE).join(rest)];
        }
        self.directories.push(directory.into());
        vec![directory.into(), staging.clone(), staging.join(WHOLE), staging.join(PARTIAL)]
    }
}
