//! The repository: what is stored, and in which order. docs/format.md specifies it. This crate never talks to
//! a server, and never chooses among backups.
//!
//! Files are cut into blocks of 8 KiB, each with a digest. Blocks are compressed together as frames, and
//! frames are appended to write-once pack files. A backup's listings map each file to blocks, and its
//! [`BackupRecord`], which is stored last, names the listings.
//!
//! Each module imports only those before it in this list: `clock`, `format`, `error`, `envelope`, `crypto`, `storage`,
//! `repository`, `metadata`, `archive` and `schedule`, `read`, `write`, `maintenance`.

mod archive;
mod clock;
mod crypto;
mod envelope;
mod error;
mod format;
mod maintenance;
mod metadata;
mod read;
mod repository;
pub mod schedule;
mod storage;
mod write;

pub use archive::{
    ExpiryMark, PartialSegmentName, WalFile, WalFrame, WalMark, WalObjects, expired_before,
};
pub use clock::is_in_future;
pub use crypto::key_files::{Recipient, generate_identity};
pub use crypto::keys::Keyring;
pub use error::{Damage, Error, Result, split_damage};
pub use format::Format;
pub use format::compression::{Compression, Decoder, Encoder};
pub use format::v1::{
    Adoption, BackupId, BackupRecord, Blob, ClusterIdentity, Content, Entry, Extent, FrameId,
    HeldWal, Lineage, Listings, Method, Origin, PackId, PackKind, ParentInfo, RingRecord, RunKind,
    RunRecord, ScheduledBackup, Sizes, SourceInfo, TimelineRecord, WalSample, push_extent,
};
pub use maintenance::{copy, expire, mend, protection, reread, verify};
pub use metadata::adoption::Adoptions;
pub use metadata::backup_list::{BackupList, ListedBackup};
pub use metadata::followers::FollowerRecord;
pub use metadata::generations::generation_of;
pub use metadata::lease::{Lease, Leased};
pub use metadata::repository_id::{Initialized, Provenance};
pub use metadata::run_records::check_subject;
pub use read::backup_reader::{BackupReader, Listing, RangeReader, StoredFile};
pub use read::coverage::Coverage;
pub use read::entry_table::EntryTable;
pub use read::file_map::FileMap;
pub use read::frame_reader::FrameReader;
pub use repository::Repository;
pub use storage::encoded_frame::EncodedFrame;
pub use storage::known::{KnownRepositories, StateFolder};
pub use write::block_collector::{BlockCollector, LOOSE_BLOCKS};
pub use write::listing_writer::ListingWriter;
pub use write::pack_writer::PackWriter;
pub use write::parent::{InheritedBlocks, Parent, ParentFiles};
pub use write::resumable_blocks::ResumableBlocks;
pub use write::unfinished_backup::UnfinishedBackup;
