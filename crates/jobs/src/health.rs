//! `status` and `doctor`: what is known to be wrong with a repository and its server, and how to fix it.
//!
//! [`status`] reads only object names and small records, so that it can run every minute. [`doctor`] also
//! tries the first steps of a backup, and checks the server's settings. A repository or a server that cannot
//! be read is a finding, not an error.

mod doctor;
mod figures;
mod finding;
mod live;
mod protection;
mod recovery;
mod status;
mod stored;

use std::time::Duration;

use cluster::Target;
pub use doctor::doctor;
pub use figures::Figures;
pub use finding::{Finding, Findings, Level, Topic};
pub use status::status;

use crate::text::{show_age, show_size};

#[derive(Default)]
pub struct Options {
    pub limits: Limits,
    /// The running server to examine. With `None`, only the repository is examined.
    pub server: Option<ServerOptions>,
}

/// The thresholds above which `pgquiet status` reports a problem: the greatest ages, such as that of the
/// newest backup, and the greatest WAL lag. An age of `None` is not checked, except that
/// if neither a drill's nor a verification's age is given, one of the two must pass every two weeks.
pub struct Limits {
    pub backup_age: Duration,
    pub drill_age: Option<Duration>,
    pub verify_age: Option<Duration>,
    /// The greatest acceptable age of the latest point in time that can be recovered to.
    pub recovery_age: Option<Duration>,
    /// The most bytes of WAL that the repository may lack, or that a replication slot or the archiver may
    /// retain, before `status` reports it.
    pub wal_lag_bytes: u64,
    /// How far a second repository that `copy --follow` fills may be behind.
    pub copy_lag: Duration,
    /// Judge a restore that is given `--accept-loss`, and so needs no WAL receiver's ring file.
    pub accept_loss: bool,
}

impl Default for Limits {
    fn default() -> Self {
        let (backup_age, wal_lag_bytes) = (Duration::from_hours(36), 1 << 30);
        Limits {
            backup_age,
            drill_age: None,
            verify_age: None,
            recovery_age: None,
            wal_lag_bytes,
            copy_lag: Duration::from_mins(5),
            accept_loss: false,
        }
    }
}

/// The running server to examine.
pub struct ServerOptions {
    pub target: Target,
    /// Whether the user named the server to examine. If not, `target` is libpq's default, which may reach no
    /// server, or the server of another cluster.
    pub is_named: bool,
    /// The replication slot of `wal stream`. `None` means every slot whose name begins with `pgquiet`.
    pub slot: Option<String>,
}

#[derive(Default)]
pub struct Report {
    pub findings: Findings,
    pub figures: Figures,
    /// From `doctor`: how far the backups would survive if this host were taken over.
    pub protection: Option<String>,
}
