//! The repository's promises, on real folders and synthetic backups.

mod damage;
mod drafts;
mod faulty_store;
mod format;
mod round_trip;
mod synthetic;
