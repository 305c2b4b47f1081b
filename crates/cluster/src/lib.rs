//! Access to a live PostgreSQL server: SQL and replication connections, base backups, and the files of its
//! data directory. This crate changes nothing in the cluster except the replication slots and settings that a
//! caller asks for, and knows nothing about repositories.

mod activity_sensor;
mod alter_system;
pub mod backup;
mod catalog;
// The libpq wrapper is public only for the test harness and the fuzz targets.
#[doc(hidden)]
pub mod client;
mod configuration;
mod connection;
mod directory;
mod error;
mod extension;
mod inventory;
mod postmaster;
mod privileges;
mod query_queue;
mod reindex;
mod remote;
mod repair;
mod replication;
mod server;
mod server_status;
mod session;
mod settings_files;
mod slot_lease;
mod summaries;
mod wal_stream;
mod writers;

pub use catalog::{CHILD_RELATIONS_QUERY, Catalog, Database, Relation, Relations, StorageState};
pub use client::{QueryResult, Target, Warnings};
pub use configuration::{
    Configuration, NamedFile, RUNNING_SETTINGS, RunningSettings, SOURCE_CONFIGURATION,
    SOURCE_SECRETS,
};
pub use connection::quote_literal;
pub use directory::{DataDirectory, Directory, FileStatus};
pub use error::{Error, Result, unless_denied};
pub use extension::{Extension, PageState, RangeStates};
pub use inventory::{Inventory, Item, Scope};
pub use postmaster::Postmaster;
pub use privileges::{Privileges, RequiredPrivilege};
pub use remote::{PendingRanges, RemoteDirectory};
pub use repair::{PageRepair, RepairLock, RepairSession};
pub use replication::{Replication, needs_password};
pub use server::{Locations, Server, Summarizer};
pub use server_status::{Archiver, Queue, ServerStatus, Slot};
pub use session::Session;
pub use settings_files::{included_files, read_server_settings, read_settings_text};
pub use slot_lease::SlotLease;
pub use summaries::Truncations;
pub use wal_stream::{WalChunk, WalData, WalEvent, WalStream};
