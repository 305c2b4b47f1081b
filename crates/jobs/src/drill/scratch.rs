//! The temporary folder that `drill` or `extract` restores a backup into. The folder is removed when the
//! command ends or, if the command is killed, by the next drill or extract.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use quietio::{Error, Observer, Result};
use repo::{BackupRecord, Compression, Repository};
use rustix::process::geteuid;

use crate::drill::job::Job;

const PREFIX: &str = "pgquiet-scratch-";
/// The name of the file that marks a scratch folder as safe to clean up when it is unlocked. `drill` and
/// `extract` create the file after locking the folder, and hold the lock while they run, so an unlocked
/// folder with this file was left by a killed command.
const MARKER: &str = "in-use";
pub(super) const DATA_DIRECTORY: &str = "data";
pub(crate) const DEFAULT_PARENT: &str = "/var/tmp";
const LARGEST_RESERVE_BYTES: u64 = 1 << 30;

pub(crate) struct ScratchFolder<'a> {
    path: PathBuf,
    _lock: File,
    observer: &'a dyn Observer,
}

impl<'a> ScratchFolder<'a> {
    pub fn new(job: &Job<'a>, needed_bytes: u64) -> Result<Self> {
        let place = job.options.scratch.as_deref();
        let default =
            job.repository.folder().filter(|it| will_clone(job.repository, job.record, it));
        let place = place.or(default).unwrap_or(DEFAULT_PARENT.as_ref());
        let place = place.canonicalize().map_err(Error::file("use the scratch folder", place))?;
        remove_abandoned(&place);
        if !will_clone(job.repository, job.record, &place) {
            require_free_space(&place, needed_bytes)?;
        }
        ScratchFolder::create(&place, &*job.context.observer)
    }

    /// Makes a scratch folder that will hold little, in the folder `place`.
    pub fn small(place: &Path, observer: &'a dyn Observer) -> Result<Self> {
        let place = place.canonicalize().map_err(Error::file("use the scratch folder", place))?;
        remove_abandoned(&place);
        ScratchFolder::create(&place, observer)
    }

    fn create(place: &Path, observer: &'a dyn Observer) -> Result<Self> {
        let create = || {
            // When root runs pgquiet, the user of the temporary PostgreSQL server must be able to traverse
            // the scratch folder.
            let mode = Permissions::from_mode(if geteuid().is_root() { 0o711 } else { 0o700 });
            let folder = tempfile::Builder::new()
                .prefix(PREFIX)
                .permissions(mode.clone())
                .tempdir_in(place)?;
            let lock = File::open(folder.path())?;
            lock.set_permissions(mode)?;
            // The lock keeps other pgquiet processes from removing this scratch folder as abandoned. A
            // failure is harmless: on a filesystem without locks they cannot lock the folder either, and so
            // leave it alone.
            let _ = lock.lock();
            File::create_new(folder.path().join(MARKER))?;
            io::Result::Ok(ScratchFolder { path: folder.keep(), _lock: lock, observer })
        };
        create()
            .map_err(Error::file("make a folder for the temporary copy of the cluster in", place))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Writes a file that the temporary server's user can read.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.join(name);
        fs::write(&path, text)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
            .map_err(Error::file("write", &path))
    }
}

impl Drop for ScratchFolder<'_> {
    fn drop(&mut self) {
        let folder = &self.path;
        if let Err(error) = remove(folder) {
            self.observer.warn(&format!(
                "cannot remove {folder:?}, which holds a copy of the cluster: {error}"
            ));
        }
    }
}

/// Removes a scratch folder. The file that marks it as a scratch folder is removed after the subfolders, so
/// that if this process is killed, a later drill or extract still removes the rest.
fn remove(folder: &Path) -> io::Result<()> {
    crate::fill::release_directories(&folder.join(DATA_DIRECTORY));
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        }
    }
    fs::remove_dir_all(folder)
}

fn remove_abandoned(place: &Path) {
    for entry in fs::read_dir(place).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
            && entry.path().join(MARKER).exists()
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = remove(&entry.path());
        }
    }
}

/// Returns whether files restored into the folder `place` can be cloned (reflinked) from the repository's
/// files, and so take almost no space.
fn will_clone(repository: &Repository, record: &BackupRecord, place: &Path) -> bool {
    let try_cloning = |folder| {
        let (mut original, copy) = (tempfile::tempfile_in(folder)?, tempfile::tempfile_in(place)?);
        original.write_all(&[0; quietio::BLOCK_BYTES])?;
        io::Result::Ok(rustix::fs::ioctl_ficlone(copy, original)?)
    };
    record.compression.parse() == Ok(Compression::None)
        && repository.is_encrypted().is_ok_and(|is_encrypted| !is_encrypted)
        && repository.folder().is_some_and(|folder| try_cloning(folder).is_ok())
}

/// Fails unless the disk has room for the restored backup and a tenth more. A full disk could stop a live
/// server that shares it.
fn require_free_space(place: &Path, restored_bytes: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(place).map_err(Error::file("examine", place))?;
    let (free, needed) = (disk.f_bavail * disk.f_frsize, restored_bytes + restored_bytes / 10);
    if free < needed {
        let (free, needed) = (free >> 20, needed.div_ceil(1 << 20));
        let problem = format!(
            "{place:?} has {free} MiB free, and the temporary copy of the cluster needs {needed} MiB"
        );
        return Err(Error::refused(problem, "name a larger disk with --scratch"));
    }
    Ok(())
}

/// Fails if the disk of `folder` is nearly full. This check is repeated while the temporary server runs,
/// since the space that WAL replay will use cannot be known in advance.
pub(crate) fn require_reserve(folder: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).map_err(Error::file("examine", folder))?;
    let free = disk.f_bavail * disk.f_frsize;
    if free < LARGEST_RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 20) {
        let problem = format!(
            "the disk of {folder:?} is down to {} MiB free, too little to go on with the temporary copy of the cluster",
            free >> 20
        );
        return Err(Error::refused(problem, "name a larger disk with --scratch"));
    }
    Ok(())
}
