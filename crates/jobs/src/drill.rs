//! `drill`, `extract` and `open`: recover a backup in a scratch directory, in a temporary server. That server
//! accepts no connection from other users or hosts, and cannot connect anywhere once it has recovered.
//!
//! The temporary server is queried only through PostgreSQL's client programs, which get none of the user's
//! `PG*` variables. PGHOSTADDR or a service file could send a connection from this process to the live server.

mod amcheck;
mod cause;
mod checks;
mod error;
pub mod extract;
mod job;
pub mod open;
pub(crate) mod process;
mod restored;
mod run;
pub(crate) mod scratch;
mod server;
mod settings;

use std::path::PathBuf;

pub use checks::{CheckResults, QueryResult, StepSeconds};
pub use run::run;
pub use settings::check_setting;

use crate::restore::{PlannedRecovery, RecoveryTarget};

pub const DEFAULT_DATABASE: &str = "postgres";

#[derive(Default)]
pub struct Options {
    pub server: ServerOptions,
    /// SQL queries that test the recovered backup. Each must succeed, and return no row that is just false or
    /// null.
    pub queries: Vec<String>,
    /// The database of the recovered backup in which the user's test queries run. `None` means
    /// [`DEFAULT_DATABASE`].
    pub database: Option<String>,
    /// psql-style patterns of the tables and indexes that amcheck skips.
    pub skip_amcheck: Vec<String>,
}

/// The options of the temporary server in which `drill` and `extract` recover a backup: the recovery
/// target, and where and how the server runs.
#[derive(Clone, Default)]
pub struct ServerOptions {
    pub target: RecoveryTarget,
    /// The folder in which the temporary directory for the restored backup is created. `None` chooses the
    /// repository's folder if its filesystem can restore the backup by cloning (reflinking) blocks, and
    /// otherwise /var/tmp.
    pub scratch: Option<PathBuf>,
    /// The folder of PostgreSQL's programs. `None` searches where packages install them, and then PATH.
    pub programs: Option<PathBuf>,
    /// The operating system user who runs the temporary PostgreSQL server, when root runs `drill` or
    /// `extract`.
    pub owner: Option<String>,
    /// Settings for the temporary server that recovers the backup. That server takes only a few settings
    /// from the backup's configuration files.
    pub settings: Vec<(String, String)>,
}

pub struct Report {
    pub recovery: PlannedRecovery,
    pub checks: CheckResults,
    /// Whether the result of the recovery drill could be stored in the repository, for `pgquiet status`.
    pub is_recorded: bool,
}
