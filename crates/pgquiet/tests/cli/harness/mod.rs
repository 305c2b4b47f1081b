//! What all tests share: running pgquiet, repositories, sample data, and checking a restore.

mod archiving;
mod base_backups;
mod checking;
mod clocks;
mod data;
mod filling;
mod health;
mod increments;
mod invocation;
mod nvwal;
mod private_server;
mod repairing;
mod repo;
mod sources;
mod topology;
mod verification;

pub use archiving::{
    Committers, SEGMENT_BYTES, archive_segment, assert_has_commits, assert_recovery_fails,
    await_synchronous, mark, marks, start_with_marks, switch_segment, wal, with_small_segments,
};
pub use base_backups::{BaseBackups, remove_output};
pub use checking::{
    CheckMode, bad_blocks, check, quiescent_cluster, stall_writes, start_quiescent,
};
pub use clocks::restart_with_clock;
pub use data::{
    PAGE_BYTES, SEARCHABLE_TEXT, add_searchable_table, add_table, add_tablespace, copy_tree,
    find_stored, fingerprint, flip_bit, flip_bit_for_good, overwrite, relation_in, small_cluster,
    tablespace_mapping,
};
pub use filling::{Filling, STANDSTILL, mounts_under};
pub use health::assert_has_finding;
pub use increments::{Chains, Method, change_items, number, summarizing, summarizing_cluster};
pub use invocation::{
    Invocation, Running, binary, last_release, pgquiet, pgquiet_as_group_member, pgquiet_as_root,
    pgquiet_in_terminal, pgquiet_linked_as, start_sshd,
};
pub use nvwal::{NvwalServer, nvwal};
pub use repairing::{Damage, assert_equals_twin, outcomes, run_printed};
pub use repo::{Repo, id_of};
pub use sources::{REMOTE_SOURCES, SOURCES, basebackup};
pub use testkit::parity::{parity_of, remove_parity};
pub use topology::{
    StoppedProcess, archive_all, await_archiver, disconnect, follow, set_and_reload,
};
pub use verification::{assert_cannot_start, assert_matches, assert_no_corruption, recover};
