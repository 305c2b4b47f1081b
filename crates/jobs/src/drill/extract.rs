//! `extract`: dumps tables, schemas or a database as they were at a recovery target, without restoring the whole cluster.
//!
//! The backup's catalogs tell which files the tables need, and only those files are restored; all other
//! relations are unusable after WAL replay. The catalogs at the recovery target may show that the tables need
//! more files, as when a table was renamed or got another partition. The extract then starts again with those
//! files too.

mod backup_files;
mod dump;
mod extensions;
mod large_objects;
mod run;
mod schemas;
mod selection;
mod tables;

use std::path::PathBuf;

use pgformat::{CorruptFile, RawPath};
pub use run::run;
use serde::Serialize;

use crate::drill::ServerOptions;
use crate::restore::PlannedRecovery;

#[derive(Default)]
pub struct Options {
    pub server: ServerOptions,
    /// The name that the database has at the recovery target.
    pub database: String,
    /// The names that the tables have at the recovery target, each with or without its schema.
    pub tables: Vec<String>,
    /// The names that whole schemas have at the recovery target. With neither these nor tables, the whole database
    /// is dumped.
    pub schemas: Vec<String>,
    /// The new dump file. It has pg_dump's plain format if its name ends in .sql, and else the custom format.
    pub output: PathBuf,
}

impl Options {
    fn is_whole_database(&self) -> bool {
        self.tables.is_empty() && self.schemas.is_empty()
    }
}

pub struct Report {
    pub recovery: PlannedRecovery,
    pub extracted: Extracted,
}

/// What `pgquiet extract` dumped. The field names, except `is_sql`, are keys of the JSON output.
#[derive(Serialize)]
pub struct Extracted {
    /// The dumped tables, including the partitions of those that were named.
    pub tables: Vec<String>,
    /// The unlogged and foreign tables of a dumped schema or database, whose rows no backup has.
    pub tables_without_rows: Vec<String>,
    #[serde(skip)]
    pub is_sql: bool,
    pub dump_bytes: u64,
    pub large_objects: LargeObjects,
    /// The bytes restored from the backup, without its WAL. If the extract had to start again with more
    /// files, all its attempts are added up.
    pub read_bytes: u64,
    /// The extracted tables' files, and the catalog files that pg_dump read, in which the backup recorded
    /// corrupt pages.
    pub corrupt_files: Vec<CorruptFile>,
}

#[derive(Default, Serialize)]
pub struct LargeObjects {
    /// The path of a second dump file, with the large objects that the extracted tables refer to. `None` if
    /// they refer to none, and for a whole database, whose own dump has them all.
    pub output: Option<RawPath>,
    pub dumped: usize,
    /// The number of the database's large objects that the extracted tables do not refer to.
    pub left_out: usize,
}
