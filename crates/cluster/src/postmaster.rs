//! What postmaster.pid says of the server that runs in a data directory.

use std::fs;
use std::path::Path;

use crate::client::Target;
use crate::error::{attempt, unless_vanished};
use crate::{Error, Result, Server};

/// How much later `pg_postmaster_start_time()` may be than the time in postmaster.pid. Shared memory is set
/// up between the two.
const MAX_START_SECONDS: i64 = 600;

/// The lines of postmaster.pid. The later lines are missing while the server starts.
pub struct Postmaster(Vec<String>);

impl Postmaster {
    /// Reads postmaster.pid in `directory`, or returns `None` if there is none. A crashed server leaves the
    /// file.
    pub fn of(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join("postmaster.pid");
        let bytes = unless_vanished(fs::read(&path)).map_err(Error::file("read", &path))?;
        let Some(bytes) = bytes else { return Ok(None) };
        Ok(Some(Postmaster(String::from_utf8_lossy(&bytes).lines().map(Into::into).collect())))
    }

    fn line(&self, number: usize) -> &str {
        self.0.get(number - 1).map_or("", String::as_str)
    }

    fn pid(&self) -> Option<u32> {
        // The process ID is negative in single-user mode.
        self.line(1).trim_start_matches('-').parse().ok()
    }

    pub fn is_alive(&self) -> bool {
        self.pid().is_some_and(|pid| parent_of(pid).is_some())
    }

    /// Whether the server has yet to reach a consistent state or, with `hot_standby` off, to begin recovery.
    pub fn is_starting(&self) -> bool {
        matches!(self.line(8).trim(), "" | "starting")
    }

    pub fn takes_connections(&self) -> bool {
        self.line(8).trim() == "ready"
    }

    /// Returns the connection parameters `target`, with the host and port from postmaster.pid as defaults.
    pub fn address(&self, target: &Target) -> Target {
        let host = match (self.line(5), self.line(6)) {
            ("", "*" | "0.0.0.0" | "::") => "localhost",
            ("", address) => address,
            (socket_directory, _) => socket_directory,
        };
        target.clone().or(c"host", host).or(c"port", self.line(4))
    }

    /// Whether this postmaster.pid belongs to the connected `server`, judging by port and start time. A
    /// standby on another host could match both, so `by_process` also requires the session's backend to be a
    /// child of the process in postmaster.pid.
    pub fn is_of(&self, server: &mut Server, by_process: bool) -> Result<bool> {
        let (backend, port) = attempt("query the server", || {
            let sql = "SELECT pg_backend_pid(), current_setting('port')";
            let row = server.connection.row(sql, &[])?;
            Ok((row.parse(0)?, row.text(1)?))
        })?;
        let starting =
            server.started_at()?.as_second().saturating_sub(self.line(3).parse().unwrap_or(0));
        Ok(port == self.line(4)
            && (0..MAX_START_SECONDS).contains(&starting)
            && (!by_process || parent_of(backend).is_some_and(|parent| Some(parent) == self.pid())))
    }
}

/// Returns the ID of the parent of process `pid`, or `None` if `pid` has exited.
fn parent_of(pid: u32) -> Option<u32> {
    let status = procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()?;
    (status.state != 'Z').then_some(status.ppid.cast_unsigned())
}
