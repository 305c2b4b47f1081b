//! Bulk I/O that does not slow down a busy database. This crate must not know about PostgreSQL.
//!
//! A job runs its tasks on a [`WorkerPool`], and the [`Pacer`] decides when each task may start. Tasks read
//! with a [`Reader`], which leaves the page cache as it found it. They write through one shared
//! [`WriteWindow`], so that dirty pages never pile up and delay the fsync of a database commit.

mod allocator;
mod batch;
mod block;
mod block_set;
mod buffer;
mod clone;
mod digest;
mod durable;
mod error;
mod interrupt;
mod observer;
mod open_files;
mod pacer;
mod priority;
mod read;
pub mod residency;
mod topology;
mod waits;
mod workers;
mod write;

pub use allocator::keep_freed_memory;
pub use batch::{Batches, FileRange, file_ranges, ranges_of_file};
pub use block::{BLOCK_BYTES, FRAME_BLOCKS, FRAME_BYTES};
pub use block_set::BlockSet;
pub use buffer::{BUFFER_BYTES, Buffer, BufferPool};
pub use clone::Cloner;
pub use digest::{Digest, block_digests};
pub use durable::{create_directories, is_on_smb, rename, rename_unless_present, sync_directory};
pub use error::{Error, ErrorKind, Result};
pub use interrupt::{Interrupt, Interrupted};
pub use observer::{NoObserver, Observer};
pub use open_files::{OpenFileBudget, raise_open_file_limit, restore_open_file_limit};
pub use pacer::{Limits, Pacer, PacerStats};
pub use priority::{at_low_priority, yield_if_due, yielding_chunks};
pub use read::{
    DESCRIPTORS_PER_SOURCE_FILE, DIRECT_ALIGNMENT, ReadPath, Reader, SourceFile, descriptor_path,
    is_media_error,
};
pub use topology::NumaTopology;
pub use waits::{Wait, WaitMonitor};
pub use workers::{MAX_JOBS, TaskCost, WorkerPool, default_jobs, join};
pub use write::{
    Appender, WriteWindow, finish_write_back, is_out_of_space, preallocate, start_write_back,
};
