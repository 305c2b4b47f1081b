//! Reads and writes single objects: records, pack files, their indexes and their parity.

mod cache;
pub(crate) mod checked_store;
pub(crate) mod encoded_frame;
pub(crate) mod findings;
pub(crate) mod groups;
pub(crate) mod healing;
pub(crate) mod id_records;
pub(crate) mod known;
pub(crate) mod objects;
pub(crate) mod pack;
pub(crate) mod pack_cache;
pub(crate) mod parity;
pub(crate) mod record;
pub(crate) mod revisions;
pub(crate) mod second;
mod snapshot;
mod tidying;
pub(crate) mod trailer;
