//! Reads backups. Every block is checked against its digest before it leaves this module.

pub(crate) mod backup_reader;
pub(crate) mod coverage;
pub(crate) mod entry_table;
pub(crate) mod file_map;
pub(crate) mod frame_reader;
pub(crate) mod listing;
mod lost_packs;
pub(crate) mod needed_blocks;
pub(crate) mod read_ahead;
pub(crate) mod stored_size;
