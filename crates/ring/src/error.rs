//! The errors of operations on a ring buffer file.

use std::io;
use std::path::{Path, PathBuf};

use crate::SMALLEST_RING_BYTES;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} the ring buffer file {path:?}: {cause}\nhint: {}", hint_for(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(
        "cannot open the ring buffer file {path:?}: the file is in use by another process\n\
         hint: stop that process and its children, or give each process its own ring file"
    )]
    InUse { path: PathBuf },

    #[error(
        "cannot use the ring buffer file {path:?}: it is on an SMB share, where nobody else can read a locked file\n\
         hint: keep the ring buffer file on a local disk; for `wal stream`, name it with --ring"
    )]
    OnSmb { path: PathBuf },

    #[error(
        "cannot read the ring buffer file {path:?}: the file is not a ring buffer\n\
         hint: check the path; to create a ring buffer, give a path where no file exists"
    )]
    NotARing { path: PathBuf },

    #[error(
        "cannot read the ring buffer file {path:?}: the file format has the unknown version {version}\n\
         hint: use the pgquiet release that created the file"
    )]
    UnknownVersion { path: PathBuf, version: u64 },

    #[error(
        "cannot read the ring buffer file {path:?}: {cause}\n\
         hint: the file is damaged; keep a copy of it, since it may hold data that is stored nowhere else"
    )]
    Damaged { path: PathBuf, cause: String },

    #[error(
        "cannot create the ring buffer file {path:?}: a size of {size} bytes is too small\n\
         hint: choose a size of at least {SMALLEST_RING_BYTES} bytes"
    )]
    TooSmall { path: PathBuf, size: u64 },

    #[error(
        "cannot append to the ring buffer file {path:?}: an entry of {length} bytes is too long\n\
         hint: split the data into entries of at most {largest} bytes"
    )]
    EntryTooLong { path: PathBuf, length: usize, largest: usize },

    #[error(
        "cannot release space in the ring buffer file {path:?}: position {position} is past the end of the last entry, {end}\n\
         hint: release only positions that this ring buffer has returned"
    )]
    PastTheEnd { path: PathBuf, position: u64, end: u64 },

    #[error(
        "cannot {action} the ring buffer file {path:?}: an earlier write to the file failed\n\
         hint: check the device, then restart every process that uses the file"
    )]
    Poisoned { action: &'static str, path: PathBuf },
}

impl Error {
    /// Whether the error means that the ring buffer file or its directory does not exist.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    /// Returns a function for `map_err` that adds the action and the path to an I/O error.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

fn hint_for(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        NotFound | NotADirectory => "check the path, and that its filesystem is mounted",
        IsADirectory => "give the path of a file, not of a directory",
        PermissionDenied => "run as the user who owns the ring buffer file and its directory",
        ReadOnlyFilesystem => "remount the ring buffer file's filesystem read-write",
        StorageFull | QuotaExceeded | FileTooLarge => {
            "free some space, or choose a smaller ring size"
        }
        _ => "check the device and the kernel's log",
    }
}

impl From<Error> for quietio::Error {
    fn from(error: Error) -> Self {
        quietio::Error::wrap(quietio::ErrorKind::Failed, error)
    }
}
