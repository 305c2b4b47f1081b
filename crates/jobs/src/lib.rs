//! pgquiet as a library. Each command is a module, with a function from options to a report. The functions
//! that move data also take a [`JobContext`]. examples/backup_and_restore.rs takes a backup, lists the
//! backups and restores one.
//!
//! This library prints nothing, and does not read pgquiet's settings. It reports progress and warnings to a
//! [`quietio::Observer`] that the caller supplies.

pub mod adopt;
pub mod backup;
pub mod check;
mod context;
pub mod copy;
pub mod drill;
pub mod expire;
pub mod fill;
pub mod health;
pub mod keys;
pub mod list;
pub mod nvwal;
mod open;
pub mod pin;
mod programs;
pub mod repair;
pub mod restore;
pub mod sizes;
pub mod text;
pub mod upgrade;
pub mod verify;
pub mod wal;

pub use context::{DEFAULT_PACING, JobContext, Measured};
pub use drill::extract;
pub use open::{Host, Location, OpenRepository, open};
