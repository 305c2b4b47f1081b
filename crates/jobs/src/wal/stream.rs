//! `wal stream`: a long-running WAL receiver, which a server can use as a synchronous standby.
//!
//! The receiver acknowledges an LSN only after its destination, called the sink, has made the WAL up to that
//! LSN durable. The sink is either a directory in pg_receivewal's format (`folder`), or a ring buffer file
//! (`ring_sink`) from which another thread moves the WAL into the repository (`archiver`).
//!
//! A sink is always opened from what is on disk, at the start and whenever its state is in doubt, so recovery
//! from a crash needs no separate code path. Every connection starts at the beginning of a segment, and the
//! WAL that arrives twice is compared, so that WAL from a different server is never appended.

mod archiver;
mod digest_check;
mod divergence;
mod folder;
mod old_primary;
mod options;
mod pieces;
mod receiver;
mod reconnect;
mod repository;
mod ring_file;
mod ring_recovery;
mod ring_sink;
mod server;
mod session;
mod sink;
mod slot;
mod timelines;

pub(crate) use self::divergence::contradicts_archive;
pub use self::options::{
    Destination, DirectoryDestination, Options, Report, RepositoryDestination, SegmentCompression,
};
pub use self::reconnect::run;
pub use self::ring_file::{forget_ring, store_timelines_left_in_rings};
pub use self::slot::{create_slot, drop_slot};
