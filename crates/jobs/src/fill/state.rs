//! The state folder, which a data directory has for as long as it is being filled.
//!
//! The restore creates every file in it, and later commands only open them, without following a link. Root can
//! therefore be the filler for a folder that the server's user owns.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use pgformat::control::XLOG_CONTROL_FILE;
use quietio::{Error, Result};
use repo::BackupId;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// pg_basebackup and `pgquiet backup` leave out whatever begins with `pgsql_tmp`.
pub(crate) const STATE_FOLDER: &str = "pgsql_tmp_pgquiet_fill";
pub(super) const DESCRIPTION: &str = "fill.json";
/// The filler's journal, which the running filler keeps locked.
pub(super) const JOURNAL: &str = "journal";
pub(super) const PROGRESS: &str = "progress.json";
pub(super) const LOG: &str = "log";
/// The offset and the path of each page that WAL replay will read, in that order, as JSON.
pub(super) const REPLAYED_PAGES: &str = "replayed_pages.json";

/// A folder that nobody may list. It makes pg_rewind fail, with this name in its message, before it changes anything.
/// pg_rewind would otherwise delete its target's state folder, or copy its source's.
const REWIND_GUARD: &str = "wait until pgquiet fill has ended";

/// A symbolic link that leads somewhere only while `base` is not mounted. PostgreSQL refuses to start if it finds
/// a file of this name, before it changes anything.
pub(super) const GUARD: &str = "recovery.conf";

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub backup: BackupId,
    /// The lease that keeps the backup from expiring even while no filler runs.
    pub lease: Option<BackupId>,
    /// The restore's recovery target and role, as text.
    pub request: String,
    /// The filling directories, relative to the data directory.
    pub directories: Vec<PathBuf>,
}

/// The field names are keys of the JSON output.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub total_bytes: u64,
    pub unfilled_bytes: u64,
    /// At the recent rate. `None` while nothing is being filled.
    pub seconds_left: Option<u64>,
    /// Why the fill is stuck, such as an unreachable repository or a full disk.
    pub problem: Option<String>,
}

pub(super) struct State {
    pub data_directory: PathBuf,
    folder: File,
    pub description: Description,
}

/// Whether `restore --instant` has finished its own part in the directory, and the filler has not.
pub fn is_filling(data_directory: &Path) -> bool {
    [&Path::new(STATE_FOLDER).join(DESCRIPTION), Path::new(XLOG_CONTROL_FILE)]
        .iter()
        .all(|path| data_directory.join(path).exists())
}

impl State {
    /// Returns `None` if the directory is not being filled.
    pub fn open(data_directory: &Path) -> Result<Option<Self>> {
        let data_directory = datadir::absolute(data_directory)?;
        let path = data_directory.join(STATE_FOLDER);
        let open = || {
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let folder = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
            let text = io::read_to_string(open_in(&folder, DESCRIPTION, OFlags::RDONLY)?)?;
            io::Result::Ok((folder, serde_json::from_str(&text)?))
        };
        match open() {
            Ok((folder, description)) => Ok(Some(State { data_directory, folder, description })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::file("read the state of the fill in", &path)(error)),
        }
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.data_directory.join(STATE_FOLDER).join(name)
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> Result<File> {
        open_in(&self.folder, name, flags).map_err(Error::file("open", &self.path_of(name)))
    }

    pub fn has_filler(&self) -> bool {
        self.open_file(JOURNAL, OFlags::RDONLY).is_ok_and(|it| it.try_lock_shared().is_err())
    }

    /// Whether somebody has deleted the description since it was read. Moving the data directory does not count.
    pub fn is_deleted(&self) -> bool {
        open_in(&self.folder, DESCRIPTION, OFlags::PATH)
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub fn keep_out_pg_rewind(&self) -> Result<()> {
        match rustix::fs::mkdirat(&self.folder, REWIND_GUARD, Mode::empty()) {
            // A full disk must not keep the fill from being resumed, since only then can tables be dropped.
            Ok(()) | Err(Errno::EXIST | Errno::NOSPC | Errno::DQUOT) => Ok(()),
            Err(cause) => Err(Error::file("create", &self.path_of(REWIND_GUARD))(cause)),
        }
    }

    /// Whether the files are all in place, as in a copy that was made through the mounts. The caller must hold the
    /// journal's lock, since a running filler's mount hides the staging folder.
    pub fn has_nothing_to_fill(&self) -> bool {
        let staging = self.data_directory.join("base").join(filler::STAGING);
        staging.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
            && self.data_directory.join("base").exists()
    }

    /// Lets the filling directories be deleted. No filler may be serving them.
    pub fn release_directories(&self) {
        for directory in &self.description.directories {
            let _ = filler::release(&self.data_directory.join(directory));
        }
    }

    /// Returns `None` if the filler has not reported any yet, or is just rewriting it.
    pub fn progress(&self) -> Option<Progress> {
        let mut bytes = Vec::new();
        self.open_file(PROGRESS, OFlags::RDONLY).ok()?.read_to_end(&mut bytes).ok()?;
        serde_json::Deserializer::from_slice(&bytes).into_iter().next()?.ok()
    }

    /// Overwrites the file in place, which works even on a full disk.
    pub fn write_progress(&self, progress: &Progress) {
        let bytes = serde_json::to_vec(progress).expect("progress is plain data");
        let _ = open_in(&self.folder, PROGRESS, OFlags::WRONLY).and_then(|file| {
            file.write_all_at(&bytes, 0).and_then(|()| file.set_len(bytes.len() as u64))
        });
    }

    /// Removes the guard and the state folder. The fill has ended once the description is gone.
    pub fn remove(&self) -> Result<()> {
        let remove = || {
            let guard = self.data_directory.join(GUARD);
            if guard.is_symlink() {
                fs::remove_file(guard)?;
                quietio::sync_directory(&self.data_directory)?;
            }
            let _ = rustix::fs::unlinkat(&self.folder, REWIND_GUARD, AtFlags::REMOVEDIR);
            rustix::fs::unlinkat(&self.folder, DESCRIPTION, AtFlags::empty())?;
            self.folder.sync_all()?;
            fs::remove_dir_all(self.data_directory.join(STATE_FOLDER))
        };
        remove().map_err(Error::file("remove", &self.data_directory.join(STATE_FOLDER)))
    }
}

fn open_in(folder: &File, name: &str, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::empty())?.into())
}
