//! Serves the databases' files through FUSE while they are still being restored. This crate does not know where
//! the files come from.
//!
//! `base` and each tablespace's `PG_<version>` folder are *filling directories*, each with a mount over it. A
//! block is fetched when it is first read, and the caller fills the others. When a directory has no unfilled file
//! left, its files are moved to their real places and its mount is detached. Descriptors that are still open go on
//! through the mount to the same inodes, and nothing is cached in between, so both views agree.
//!
//! PostgreSQL reads a hole as an empty page, and a missing segment as the end of a table. So until then no file is
//! at its real place, where a server could find it without the mount. `docs/instant-restore.md` has the layout.

mod descriptor;
mod directory;
mod fetch;
mod filesystem;
mod filler;
mod journal;
mod layout;
mod mount;
mod nodes;
mod partial_file;
mod resume;
#[cfg(test)]
mod tests;

pub use fetch::{Priority, Source};
pub use filler::{Filler, Options};
pub use layout::{STAGING, Staging, split_path};
pub use mount::{Mounts, NoFuse, check_availability, release};
