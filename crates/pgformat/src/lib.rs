//! Parses and writes PostgreSQL's on-disk formats. `version.rs` lists the supported major versions.
//!
//! This crate does no I/O, and must not know where its input comes from or how backups are stored. Invalid
//! input gives an error, never a panic. Binary formats are read in this host's byte order and with 8-byte
//! alignment, so the control file of a cluster from another architecture is refused.
//!
//! Constants have the names that PostgreSQL gives them, so that one search finds both sources. `X_OFFSET`
//! is the offset of the struct member `x`. Each module names the headers, under `src/include`, that define
//! its layouts.

// Some of PostgreSQL's constants have mixed-case names, such as `SizeOfXLogRecord`.
#![allow(non_upper_case_globals)]

pub mod catalog;
pub mod config;
pub mod control;
mod corrupt_file;
pub mod crc;
pub mod encoding;
pub mod exclusion;
pub mod incremental;
pub mod index_page;
pub mod label;
pub mod manifest;
pub mod maps;
pub mod page;
mod raw_path;
pub mod relation;
pub mod stray;
pub mod summary;
pub mod wal;

mod error;
mod fields;
mod position;
mod version;

pub use corrupt_file::CorruptFile;
pub use error::{Error, Result};
pub use position::{Lsn, Timeline};
pub use raw_path::RawPath;
pub use relation::Tablespace;
pub use version::{Major, Release};
