//! The trait for reading a data directory by path, and its implementation for the database host.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pgformat::Major;
use pgformat::control::{self, ControlFile};

use crate::{Error, RemoteDirectory, Result, Session};

/// The metadata of a file or directory, after following any symbolic link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileStatus {
    pub is_directory: bool,
    pub size: u64,
    pub modified_unix_seconds: i64,
}

/// Reads the server's small files. A path is absolute, or relative to the data directory.
pub trait Directory: Sync {
    /// Reads one version of a whole file, even if the server replaces the file meanwhile. Fails with
    /// `Unsupported` if the path is out of reach, as a file outside the data directory is for BASE_BACKUP.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// Returns the name and metadata of each entry in a directory. The metadata is `None` for a dangling
    /// link, or for a file that has just vanished.
    fn list(&self, path: &Path) -> io::Result<Vec<(OsString, Option<FileStatus>)>>;

    /// Whether `path` is known to pass through a symbolic link, unless that is known to stay in the data directory.
    fn leads_outside(&self, _path: &Path) -> bool {
        false
    }

    /// Returns pg_control's bytes and their parsed form. A read that overlaps the server's write is repeated.
    fn control_file(&self, major: Major) -> Result<(Vec<u8>, ControlFile)> {
        let path = Path::new(control::XLOG_CONTROL_FILE);
        let mut tries_left = 50;
        loop {
            let bytes = self.read(path).map_err(Error::file("read", path))?;
            match ControlFile::parse(&bytes, major) {
                Ok(parsed) => return Ok((bytes, parsed)),
                Err(error) if tries_left == 0 => return Err(error.into()),
                Err(_) => tries_left -= 1,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

pub struct DataDirectory {
    pub path: PathBuf,
    pub metadata: Metadata,
    /// Reads the files that the server keeps from the other members of its group, such as its SSL private key.
    pub through_server: Option<RemoteDirectory>,
}

impl DataDirectory {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(Error::file("read the data directory", path))?;
        if path.join("base").join(pgformat::relation::FILL_STAGING_DIRECTORY).exists() {
            return Err(Error::Unfit {
                problem: format!(
                    "{path:?} is still being restored by `restore --instant`, and its filler's mounts are not here"
                ),
                hint: "run `pgquiet fill`; if a filler is running, run this command where its mounts are visible",
            });
        }
        Ok(DataDirectory { path: path.to_owned(), metadata, through_server: None })
    }

    /// Opens `path` after proving that it is the data directory of the session's server.
    pub fn of_session(session: &mut Session, path: &Path) -> Result<Self> {
        let directory = DataDirectory::open(path)?;
        match session.is_in_directory(path)? {
            true => Ok(directory),
            false => Err(Error::OtherDirectory(path.to_owned())),
        }
    }

    /// Whether this process may read less than the server, because it runs neither as the directory's owner
    /// nor as root.
    pub(crate) fn belongs_to_another_user(&self) -> bool {
        let user = rustix::process::geteuid();
        !user.is_root() && user.as_raw() != self.metadata.uid()
    }

    /// Returns the server's file access functions, if `outcome` is a lack of permission that they may overcome.
    pub(crate) fn server_after<T>(&self, outcome: &io::Result<T>) -> Option<&RemoteDirectory> {
        let is_denied = outcome.as_ref().is_err_and(|error| error.kind() == PermissionDenied);
        self.through_server.as_ref().filter(|_| is_denied)
    }

    pub fn join(&self, relative: &[u8]) -> PathBuf {
        self.path.join(OsStr::from_bytes(relative))
    }

    /// Whether `path`, which need not exist yet, is inside the data directory.
    pub fn contains(&self, path: &Path) -> bool {
        let Ok(path) = std::path::absolute(path) else { return false };
        let real = path.ancestors().find_map(|existing| existing.canonicalize().ok());
        real.zip(self.path.canonicalize().ok())
            .is_some_and(|(path, directory)| path.starts_with(directory))
    }
}

impl Directory for DataDirectory {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = fs::read(self.path.join(path));
        self.server_after(&bytes).map_or(bytes, |server| server.read(path))
    }

    fn leads_outside(&self, path: &Path) -> bool {
        !self.contains(&self.path.join(path))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<(OsString, Option<FileStatus>)>> {
        let describe = |entry: fs::DirEntry| {
            let status = fs::metadata(entry.path()).ok().map(|metadata| FileStatus {
                is_directory: metadata.is_dir(),
                size: metadata.len(),
                modified_unix_seconds: metadata.mtime(),
            });
            (entry.file_name(), status)
        };
        let entries = fs::read_dir(self.path.join(path));
        match self.server_after(&entries) {
            Some(server) => server.list(path),
            None => entries?.map(|entry| entry.map(describe)).collect(),
        }
    }
}
