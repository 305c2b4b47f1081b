//! Throwaway PostgreSQL clusters and disks for black-box tests and benchmarks.
//!
//! This crate does not depend on pgquiet: PostgreSQL's own tools check every result. Any failure panics with
//! the command and its output. Clusters and disks share no state, so tests can run in parallel, and each is
//! cleaned up when it is dropped or its process is killed.
//!
//! ```no_run
//! use testkit::{Cluster, Run, Scratch};
//!
//! let source = Cluster::builder().major(17).start();
//! source.pgbench_init(1);
//! let scratch = Scratch::new();
//! let copy = scratch.join("copy");
//!
//! let load = source.load();
//! source.tool("pg_basebackup").args(["-c", "fast", "-D"]).arg(&copy).run();
//! load.stop();
//!
//! testkit::assert_backup_verifies(&copy);
//! let mut restored = Cluster::recover(&copy);
//! restored.assert_balances_agree();
//! restored.assert_amcheck_passes();
//! restored.stop();
//! restored.assert_checksums_pass();
//! ```

mod authority;
mod builder;
mod cleanup;
mod cluster;
mod disk;
pub mod frames;
mod gcs;
mod http_mock;
mod http_proxy;
mod installation;
mod intercept;
mod load;
mod object_server;
pub mod page_cache;
pub mod parity;
mod pooler;
mod process;
mod proxy;
mod scratch;
mod sql;
mod sshd;
mod template;
mod user;
mod verification;

pub use authority::Authority;
pub use builder::ClusterBuilder;
pub use cleanup::Cleanup;
pub use cluster::Cluster;
pub use disk::{Disk, Filesystem, can_mount};
pub use http_mock::{HttpMessage, HttpMock};
pub use http_proxy::{HttpProxy, ProxyAction};
pub use installation::{
    MAJORS, NEWEST_MAJOR, bin_dir, default_major, libfaketime, nvwal_library, search_path, tool,
};
pub use intercept::{Call, CallAction, Operation, intercept};
pub use load::Load;
pub use object_server::{BUCKET, KMS_KEY, ObjectServer};
pub use pooler::Pooler;
pub use process::{Run, command, disable_run_timeout, state_home, wait_until};
pub use proxy::{Link, Proxy};
pub use scratch::{Scratch, files_under};
pub use sshd::Sshd;
pub use user::{as_server_user, give_to_server_user, is_root, privileged, server_user};
pub use verification::assert_backup_verifies;
