//! A fuzz target for every parser: a function of arbitrary bytes that must not panic, hang or allocate
//! without bound. `scripts/fuzz` drives the targets with libFuzzer, and `tests/smoke.rs` with a few
//! mutations.
//!
//! Where a checksum guards a format, the target corrects the checksum first. Otherwise the parser would
//! reject every mutation at that check.

mod archives;
mod cloud;
mod configuration;
mod data_directory;
mod encryption;
mod findings;
mod frames;
mod input;
mod memory_limit;
mod memory_store;
mod messages;
mod native_backup;
mod repository;
mod rings;
mod scratch;
mod typed;
mod wal;

pub use findings::{FINDINGS, Finding};
pub use scratch::remove_scratch;

pub struct Target {
    pub name: &'static str,
    /// Runs the parser, and returns `Some` if it accepted the input.
    parse: fn(&[u8]) -> Option<()>,
    /// Returns inputs that the parser accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    pub fn named(name: &str) -> Option<&'static Target> {
        TARGETS.iter().find(|target| target.name == name)
    }

    /// Returns whether the parser accepted the input. Aborts the process if the parser allocates too much
    /// memory.
    pub fn run(&self, input: &[u8]) -> bool {
        memory_limit::with_bounded_memory(|| (self.parse)(input).is_some())
    }
}

macro_rules! targets {
    ($($module:ident::$name:ident, $seeds:ident;)*) => {
        &[$(Target { name: stringify!($name), parse: $module::$name, seeds: $module::$seeds }),*]
    };
}

pub const TARGETS: &[Target] = targets! {
    data_directory::page, page_seeds;
    data_directory::control_file, control_file_seeds;
    data_directory::catalogs, catalog_seeds;
    data_directory::file_name, file_name_seeds;
    data_directory::postmaster_pid, postmaster_pid_seeds;
    configuration::settings_files, settings_seeds;
    configuration::authentication_files, authentication_seeds;
    native_backup::backup_label, label_seeds;
    native_backup::tablespace_map, tablespace_map_seeds;
    native_backup::manifest, manifest_seeds;
    native_backup::incremental_file, incremental_seeds;
    wal::wal_stream, stream_seeds;
    wal::wal_records, record_seeds;
    wal::wal_summary, summary_seeds;
    wal::stored_changes, stored_changes_seeds;
    wal::timeline_history, history_seeds;
    archives::streamed_tar, streamed_seeds;
    archives::combined_tar, combined_seeds;
    frames::frame_encoder, frame_seeds;
    frames::frame_decoder, encoded_seeds;
    repository::records, record_seeds;
    repository::object_name, object_name_seeds;
    repository::pack, pack_seeds;
    repository::listing, listing_seeds;
    repository::archived_file, archived_file_seeds;
    repository::parity, parity_seeds;
    encryption::key_files, key_file_seeds;
    encryption::sealed_file, sealed_file_seeds;
    rings::ring_file, ring_seeds;
    rings::nvwal_entries, entry_seeds;
    rings::nvwal_marker, marker_seeds;
    messages::replication_message, replication_seeds;
    messages::sparse_range, sparse_range_seeds;
    messages::pace_change, pace_change_seeds;
    cloud::store_url, url_seeds;
    cloud::store_credentials, credential_seeds;
    cloud::ssh_requests, request_seeds;
    typed::typed_value, value_seeds;
    typed::typed_time, time_seeds;
};
