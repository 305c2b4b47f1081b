//! Whether a restored directory is right.

use std::path::Path;

use testkit::{Cluster, assert_backup_verifies};

/// Runs pg_verifybackup, starts the directory and waits until it accepts writes.
#[track_caller]
pub fn recover(directory: &Path) -> Cluster {
    assert_backup_verifies(directory);
    Cluster::recover(directory)
}

/// Runs pg_amcheck, stops the server, and runs pg_checksums if it has any.
#[track_caller]
pub fn assert_sound(mut restored: Cluster) {
    restored.assert_amcheck_passes();
    let has_checksums = restored.sql("SHOW data_checksums") == "on";
    restored.stop();
    if has_checksums {
        restored.assert_checksums_pass();
    }
}

/// The directory verifies, starts, is sound, and has the tables that `source` has now.
#[track_caller]
pub fn assert_matches(directory: &Path, source: &Cluster) {
    let expected = source.table_digests();
    assert!(!expected.is_empty(), "the source has no table to compare");
    let restored = recover(directory);
    assert_eq!(restored.table_digests(), expected);
    assert_sound(restored);
}

/// The server takes no directory without pg_control, whatever else is there.
#[track_caller]
pub fn assert_cannot_start(directory: &Path) {
    assert!(!directory.join("global/pg_control").exists(), "{directory:?} has a pg_control");
}
