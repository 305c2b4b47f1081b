//! `restore --instant` and `fill`: the databases' files are restored while the server runs.
//!
//! The restore writes all other files, and a state folder in the data directory. It then starts the *filler*, a
//! process that mounts the databases' folders, fetches what the server reads, and fills the rest. `fill` starts it
//! again after it has been killed.

mod background;
mod backup_files;
mod launch;
mod mounting;
mod prepare;
mod serve;
mod state;

use std::ffi::OsString;
use std::path::PathBuf;

pub use filler::NoFuse;
pub use launch::run;
pub(crate) use launch::start_filler;
pub(crate) use mounting::{release_directories, while_mounted};
pub(crate) use prepare::{FillPlan, SYNC_METHOD, UnfilledFiles, describe_request};
pub use serve::serve;
pub(crate) use state::STATE_FOLDER;
pub use state::{Progress, is_filling};

pub struct Options {
    pub directory: PathBuf,
    /// The arguments that make [`JobContext::program`](crate::JobContext::program) call [`serve`] for this
    /// directory.
    pub filler_arguments: Vec<OsString>,
    /// Return only when the fill has ended.
    pub wait: bool,
    /// The options of a `restore --instant` that is being run again. They must ask for what the first one did.
    pub repeated_restore: Option<crate::restore::Options>,
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Report {
    /// Whether no filler was running, and one has been started.
    pub resumed: bool,
    /// Whether a server has outlived the last filler. The files that it had open stay unusable until it restarts.
    pub server_needs_restart: bool,
    /// `None` if the directory is not being filled, or no longer.
    pub progress: Option<Progress>,
}
