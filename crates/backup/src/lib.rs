//! The backup job: a live cluster into a repository. It prints nothing.
//!
//! The order is what makes a backup consistent: reserve WAL, start, list, copy the files, copy
//! pg_control, stop, finish the WAL, and only then publish the root.

mod added;
mod copy;
mod error;
mod job;
mod pages;
mod verdict;
mod wal;

use std::path::PathBuf;

pub use error::{Error, Result};
pub use job::run;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checkpoint {
    /// Fast on an idle server, and spread on a busy one.
    Auto,
    Fast,
    Spread,
}

pub struct Options {
    pub target: cluster::Target,
    /// Where the server's data directory is, if not where the server says.
    pub data_directory: Option<PathBuf>,
    /// The repository's folder, which must not become part of the backup.
    pub repository_folder: Option<PathBuf>,
    pub label: Option<String>,
    pub checkpoint: Checkpoint,
    pub compression: repo::Compression,
    pub pack_bytes: u64,
    /// Store everything afresh.
    pub full: bool,
}

pub struct Outcome {
    pub root: repo::Root,
    pub pages_checked: u64,
    /// Pages that were stored bad, and that replay overwrites before anything reads them.
    pub pages_replaced_by_wal: u64,
}
