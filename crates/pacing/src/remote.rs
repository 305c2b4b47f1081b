//! Changing the settings of a command that is running.
//!
//! Each bulk command listens on an abstract Unix socket named after its process id, which needs no
//! folder and leaves nothing behind. Anyone can reach such a socket, so both ends check the other.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::sockopt::socket_peercred;
use serde::{Deserialize, Serialize};

use crate::Settings;

const NAME_PREFIX: &str = "pgquiet-pace-";
const LARGEST_MESSAGE_BYTES: u64 = 4096;

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Change {
    pub latency_budget: Option<Duration>,
    pub max_rate: Option<Ceiling>,
    pub min_rate: Option<u64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ceiling {
    pub bytes_per_second: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no pgquiet command is running as process {0}\nhint: leave out --pid to see which ones are"
    )]
    NotRunning(u32),
    #[error(
        "process {pid} did not take the change: {cause}\nhint: run this as the user who started it, or as root"
    )]
    Refused { pid: u32, cause: io::Error },
}

fn address(pid: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{NAME_PREFIX}{pid}"))
}

/// The process ids of the commands that are listening.
pub fn running() -> Vec<u32> {
    let pid = |socket: procfs::net::UnixNetEntry| {
        socket.path?.to_str()?.strip_prefix('@')?.strip_prefix(NAME_PREFIX)?.parse().ok()
    };
    let mut pids: Vec<_> = procfs::net::unix().into_iter().flatten().filter_map(pid).collect();
    pids.sort_unstable();
    pids.dedup();
    pids
}

/// Returns the settings now in force.
pub fn send(pid: u32, change: Change) -> Result<Settings, Error> {
    let mut stream = address(pid)
        .and_then(|address| UnixStream::connect_addr(&address))
        .ok()
        .filter(|stream| {
            socket_peercred(stream).is_ok_and(|peer| peer.pid.as_raw_pid() as u32 == pid)
        })
        .ok_or(Error::NotRunning(pid))?;
    let mut exchange = || {
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        stream.write_all(&serde_json::to_vec(&change)?)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader((&stream).take(LARGEST_MESSAGE_BYTES))?)
    };
    exchange().map_err(|cause| Error::Refused { pid, cause })
}

pub(crate) struct Listener(UnixListener);

impl Listener {
    pub fn open() -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&address(std::process::id())?)?;
        listener.set_nonblocking(true)?;
        Ok(Listener(listener))
    }

    /// Serves one caller, if one is waiting. A caller that fails hears nothing back.
    pub fn serve(&self, settings: &mut Settings) -> io::Result<()> {
        let (mut stream, _) = self.0.accept()?;
        let caller = socket_peercred(&stream)?.uid;
        if !caller.is_root() && caller != rustix::process::geteuid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        stream.set_read_timeout(Some(Duration::from_millis(500)))?;
        let change: Change = serde_json::from_reader((&stream).take(LARGEST_MESSAGE_BYTES))?;
        *settings = Settings {
            latency_budget: change.latency_budget.unwrap_or(settings.latency_budget),
            max_rate: change.max_rate.map_or(settings.max_rate, |ceiling| ceiling.bytes_per_second),
            min_rate: change.min_rate.unwrap_or(settings.min_rate),
            ..*settings
        };
        stream.write_all(&serde_json::to_vec(settings)?)
    }
}
