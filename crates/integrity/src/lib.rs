//! Finds corruption in a running or stopped cluster. This crate never writes to the cluster, and never
//! prints.
//!
//! Workers read every page once (`scan`). The pages that look bad are then read again until a concurrent
//! write is ruled out (`recheck`). Damage that no page shows by itself is found by [comparing](compare) the
//! cluster with a backup, and by looking for the files that the catalogs name (`missing_files`).

mod advice;
mod bad_range;
mod checked_cluster;
pub mod compare;
mod job;
mod missing_files;
mod progress;
mod recheck;
mod report;
mod scan;
mod selection;

pub use advice::Advice;
pub use bad_range::{BadRange, Checksums, InconclusiveReason, Problem};
pub use checked_cluster::{CheckedCluster, ClusterState, ServerConnection};
pub use compare::Comparison;
pub use job::{Checked, run};
pub use progress::{PageCounts, StateLocation};
pub use report::{Finding, PendingIndex, Report};
pub use selection::{SelectedFiles, Selection};

pub struct Options {
    pub source: cluster::backup::SourceOptions,
    pub selection: Selection,
    /// Where the check saves its progress.
    pub state: StateLocation,
    /// Whether to continue an interrupted check from its saved progress.
    pub resume: bool,
}
