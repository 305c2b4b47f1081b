//! The server's data directory, as this process can read it.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pgformat::Major;
use pgformat::control::{self, ControlFile};

use crate::{Error, Result, Session};

pub struct DataDirectory {
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl DataDirectory {
    /// Proves that `path` is the directory of the session's server, and not of a standby or a
    /// restored copy with the same system identifier: only there has the session's slot, with its
    /// random name, just appeared.
    pub fn of_session(session: &Session, path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(Error::file("read the data directory", path))?;
        let slot = path.join("pg_replslot").join(session.slot());
        match fs::metadata(&slot) {
            Ok(_) => Ok(DataDirectory { path: path.to_owned(), metadata }),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                Err(Error::OtherDirectory(path.to_owned()))
            }
            Err(error) => Err(Error::file("read the data directory", path)(error)),
        }
    }

    pub fn join(&self, relative: &[u8]) -> PathBuf {
        self.path.join(OsStr::from_bytes(relative))
    }

    /// The file's bytes and their meaning. A read that overlaps the server's write is repeated.
    pub fn control_file(&self, major: Major) -> Result<(Vec<u8>, ControlFile)> {
        let path = self.path.join(control::PATH);
        let mut tries_left = 50;
        loop {
            let bytes = fs::read(&path).map_err(Error::file("read", &path))?;
            match ControlFile::parse(&bytes, major) {
                Ok(parsed) => return Ok((bytes, parsed)),
                Err(error) if tries_left == 0 => return Err(error.into()),
                Err(_) => tries_left -= 1,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
