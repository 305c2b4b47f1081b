//! Removes something that the probe made, however the probe ends.
//!
//! Files without names would need none of this, but Btrfs and ZFS skip the work of syncing those.

use std::io::{self, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::child::Process;
use crate::{Error, Result};

/// A killed checkpointer stays in its cgroup until its fsync returns.
const PATIENCE: (u32, Duration) = (600, Duration::from_millis(100));

type Removal = Box<dyn Fn(&Path) -> io::Result<()> + Send + Sync>;

pub struct Sweeper {
    path: PathBuf,
    remove: Removal,
    /// Does the removing if the lifeline closes while it lives. So it is dropped first.
    _standby: Process,
    _lifeline: PipeWriter,
}

impl Sweeper {
    /// Takes charge of a path that was just made.
    pub fn new(path: PathBuf, remove: Removal) -> Result<Self> {
        let stand_by = || {
            let (mut watched, lifeline) = io::pipe().map_err(Error::Process)?;
            let standby = Process::fork(|| {
                // Out of reach of a hang-up, and of signals to the whole group.
                let _ = rustix::process::setsid();
                // SAFETY: this process never uses or drops its copy of the descriptor again.
                unsafe { libc::close(lifeline.as_raw_fd()) };
                let _ = watched.read_to_end(&mut Vec::new());
                for _ in 0..PATIENCE.0 {
                    match remove(&path) {
                        Err(error) if error.kind() != io::ErrorKind::NotFound => {
                            std::thread::sleep(PATIENCE.1)
                        }
                        _ => break,
                    }
                }
            })?;
            Ok((standby, lifeline))
        };
        let (_standby, _lifeline) = stand_by().inspect_err(|_: &Error| drop(remove(&path)))?;
        Ok(Sweeper { path, remove, _standby, _lifeline })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let _ = (self.remove)(&self.path);
    }
}
