//! The backup job: a live cluster into a repository. It prints nothing.
//!
//! The order is what makes a backup consistent: reserve WAL, start, list, copy the files, copy
//! pg_control, stop, finish the WAL, and only then publish the root.

mod added;
mod audit;
mod basis;
mod copy;
mod error;
mod job;
mod pages;
mod summaries;
mod verdict;
mod wal;
mod worker;

use std::path::PathBuf;

pub use audit::{Audit, MissedPage};
pub use error::{Error, Result};
pub use job::{identify, run};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checkpoint {
    /// Fast on an idle server, and spread on a busy one.
    Auto,
    Fast,
    Spread,
}

/// How to find what is already stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// By WAL summaries where they can be trusted, and otherwise by digests.
    Auto,
    Digests,
    /// By digests, while judging what the summaries say.
    Audit,
    /// Store everything afresh.
    Nothing,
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
    pub finding: Finding,
}

pub struct Outcome {
    pub root: repo::Root,
    pub read_bytes: u64,
    /// Why WAL summaries were not used to compare with the parent.
    pub fallback_reason: Option<String>,
    pub audit: Option<Audit>,
    pub pages_checked: u64,
    /// Pages that were stored bad, and that replay overwrites before anything reads them.
    pub pages_replaced_by_wal: u64,
}
