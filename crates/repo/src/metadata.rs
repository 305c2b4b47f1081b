//! The small records that say which backups and clusters a repository has, and who is using them.

pub(crate) mod adoption;
pub(crate) mod backup_list;
mod backup_order;
pub(crate) mod encryption;
pub(crate) mod followers;
pub(crate) mod generations;
mod header;
pub(crate) mod lease;
pub(crate) mod marks;
pub(crate) mod repository_id;
pub(crate) mod run_records;
