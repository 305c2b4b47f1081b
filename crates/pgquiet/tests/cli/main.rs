//! The real binary against real servers, judged by PostgreSQL's own tools.
//!
//! Some tests mount disk images or restore as root, so they need root or passwordless sudo.

mod audit;
mod basebackup_formats;
mod basebackup_incrementals;
mod basebackup_refusals;
mod basebackup_replicas;
mod check_choices;
mod check_losses;
mod check_pages;
mod check_servers;
mod clones;
mod combine_chains;
mod combine_damage;
mod combine_refusals;
mod connections;
mod corrupt_pages;
mod damaged_repository;
mod delta;
mod disks;
mod expiry;
mod extension;
mod fallbacks;
mod harness;
mod incrementals;
mod interruptions;
mod layouts;
mod live_servers;
mod model;
mod pacing;
mod page_cache;
mod probe_results;
mod probe_safety;
mod refusals;
mod remote_sources;
mod restored_servers;
mod round_trip;
mod settings;
mod standbys;
mod upgrades;
mod wal_archive;
mod wal_expiry;
mod wal_folder;
mod wal_stream;
mod wal_targets;
mod wal_timelines;
