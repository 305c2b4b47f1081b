//! The directories that a restore writes into.
//!
//! While it runs, the data directory and each tablespace hold a marker file with the same random
//! name. A rerun clears only places that hold it. The last step turns the data directory's marker
//! into pg_control with one rename, so no directory is ever both startable and ours to clear.
//!
//! Below the top directories, nothing is reached through a link.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use pgformat::control;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::{Error, Plan, Result};

const MARKER_PREFIX: &str = "pgquiet_unfinished_restore_";
const MARKER_TEXT: &str = "pgquiet has not finished restoring here. Running the restore again replaces everything in this folder.\n";
/// A mount point's own folder, which belongs to no cluster.
const LOST_AND_FOUND: &str = "lost+found";
const PARENT_MODE: u32 = 0o755;

pub(crate) enum Occupancy {
    Free,
    Unfinished { marker: String },
    InUse,
}

fn names_in(directory: &Path) -> Result<Vec<OsString>> {
    let names = fs::read_dir(directory).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()
    });
    match names {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => Ok(names
            .map_err(Error::file("list", directory))?
            .into_iter()
            .filter(|name| name != LOST_AND_FOUND)
            .collect()),
    }
}

impl Occupancy {
    pub fn of(directory: &Path) -> Result<Self> {
        let names = names_in(directory)?;
        let marker = names
            .iter()
            .filter_map(|name| name.to_str())
            .find(|name| name.starts_with(MARKER_PREFIX));
        // Somebody may have put a cluster here since, without removing the marker.
        let holds_cluster = [control::PATH, "postmaster.pid"]
            .iter()
            .any(|name| directory.join(name).symlink_metadata().is_ok());
        Ok(match marker {
            _ if names.is_empty() => Occupancy::Free,
            Some(marker) if !holds_cluster => Occupancy::Unfinished { marker: marker.to_owned() },
            _ => Occupancy::InUse,
        })
    }
}

pub(crate) struct Destination<'a> {
    plan: &'a Plan<'a>,
    marker: String,
    /// The data directory, under the empty path, and each tablespace, under the path of its link.
    tops: HashMap<PathBuf, Arc<File>>,
    /// Every directory made, to be synced at the end.
    made: Mutex<Vec<PathBuf>>,
}

fn link_path(oid: u32) -> PathBuf {
    PathBuf::from(format!("pg_tblspc/{oid}"))
}

fn open_top(path: &Path) -> Result<Arc<File>> {
    quietio::create_directories(path, PARENT_MODE)
        .and_then(|()| File::open(path))
        .map(Arc::new)
        .map_err(Error::file("create", path))
}

/// Removes everything but the marker.
fn clear(directory: &Path, marker: &str) -> Result<()> {
    for name in names_in(directory)?.into_iter().filter(|name| name != marker) {
        let path = directory.join(name);
        let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        if is_directory { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
            .map_err(Error::file("remove", &path))?;
    }
    Ok(())
}

impl<'a> Destination<'a> {
    pub fn prepare(plan: &'a Plan<'a>) -> Result<Self> {
        let top = open_top(&plan.directory)?;
        if matches!(top.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(Error::refused(
                format!("another restore is writing into {:?}", plan.directory),
                "wait for it to end, or stop it",
            ));
        }
        // Checked again, now that no other restore can change the answer.
        let unfinished = plan.check_destination()?;
        let marker = unfinished.unwrap_or_else(|| {
            format!(
                "{MARKER_PREFIX}{:016x}",
                getrandom::u64().expect("the kernel supplies random numbers")
            )
        });
        plan.ownership
            .apply_to_directory(&top)
            .map_err(Error::file("set the owner and mode of", &plan.directory))?;
        let mut destination = Destination {
            plan,
            marker,
            tops: HashMap::from([(PathBuf::new(), top)]),
            made: Mutex::default(),
        };
        destination.mark(Path::new(""))?;
        clear(&plan.directory, &destination.marker)?;

        for tablespace in &plan.tablespaces {
            let location = tablespace.to.as_path();
            let top = open_top(location)?;
            // A location that other clusters use keeps its owner and mode.
            if names_in(location)?.iter().all(|name| *name == *plan.version_directory) {
                plan.ownership
                    .apply_to_directory(&top)
                    .map_err(Error::file("set the owner and mode of", location))?;
            }
            destination.tops.insert(link_path(tablespace.oid), top);
            let ours = link_path(tablespace.oid).join(&plan.version_directory);
            destination.make_directory(&ours)?;
            destination.mark(&ours)?;
            clear(&destination.location(&ours), &destination.marker)?;
        }
        destination.make_directory(Path::new("pg_tblspc"))?;
        for tablespace in &plan.tablespaces {
            destination.link(tablespace.oid, tablespace.to.as_path())?;
        }
        Ok(destination)
    }

    /// The marker is durable before anything that it excuses is written.
    fn mark(&self, directory: &Path) -> Result<()> {
        let (path, parent) = (directory.join(&self.marker), self.directory(directory)?);
        match self.create_file(&parent, &path, 0o640) {
            Err(Error::File { cause, .. }) if cause.kind() == io::ErrorKind::AlreadyExists => {
                Ok(())
            }
            created => {
                let mut file = created?;
                let written = file
                    .write_all(MARKER_TEXT.as_bytes())
                    .and_then(|()| file.sync_all())
                    .and_then(|()| parent.sync_all());
                written.map_err(self.failed("write", &path))
            }
        }
    }

    /// The links are made here and no tablespace_map is written, so nothing can lead the server back
    /// to a location that was remapped.
    fn link(&self, oid: u32, location: &Path) -> Result<()> {
        let (links, name) = (self.directory(Path::new("pg_tblspc"))?, oid.to_string());
        rustix::fs::symlinkat(location, &*links, &name)
            .and_then(|()| self.plan.ownership.apply_to_link(&links, &name))
            .map_err(Error::file("create", &self.plan.directory.join(link_path(oid))))
    }

    /// Where a path of the backup really lies.
    pub fn location(&self, path: &Path) -> PathBuf {
        let in_tablespace = |tablespace: &crate::Placement| {
            Some(tablespace.to.as_path().join(path.strip_prefix(link_path(tablespace.oid)).ok()?))
        };
        self.plan
            .tablespaces
            .iter()
            .find_map(in_tablespace)
            .unwrap_or_else(|| self.plan.directory.join(path))
    }

    pub fn failed<C: Into<io::Error>>(
        &self,
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(C) -> Error {
        move |cause| Error::file(action, &self.location(path))(cause)
    }

    pub fn directory(&self, path: &Path) -> Result<Arc<File>> {
        if let Some(top) = self.tops.get(path) {
            return Ok(Arc::clone(top));
        }
        let (parent, name) = split(path);
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = rustix::fs::openat(&*self.directory(parent)?, name, flags, Mode::empty());
        Ok(Arc::new(opened.map_err(self.failed("open", path))?.into()))
    }

    pub fn make_directory(&self, path: &Path) -> Result<()> {
        if self.tops.contains_key(path) {
            return Ok(());
        }
        let (parent, name) = split(path);
        match rustix::fs::mkdirat(&*self.directory(parent)?, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(self.failed("create", path)(error)),
        }
        self.made.lock().expect("no holder panics").push(path.to_owned());
        self.plan
            .ownership
            .apply_to_directory(&*self.directory(path)?)
            .map_err(self.failed("set the owner and mode of", path))
    }

    /// `parent` is the open directory of `path`.
    pub fn create_file(&self, parent: &File, path: &Path, source_mode: u32) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(
            rustix::fs::openat(parent, split(path).1, flags, Mode::RUSR | Mode::WUSR)
                .map_err(self.failed("create", path))?,
        );
        self.plan
            .ownership
            .apply_to_file(&file, source_mode)
            .map_err(self.failed("set the owner and mode of", path))?;
        Ok(file)
    }

    /// Hands over every directory that gained an entry.
    pub fn sync_directories(&self, sync: &dyn Fn(PathBuf, Arc<File>)) -> Result<()> {
        for path in self.made.lock().expect("no holder panics").iter().chain(self.tops.keys()) {
            sync(path.clone(), self.directory(path)?);
        }
        Ok(())
    }

    /// Makes the directory startable. Everything else must be durable already.
    pub fn finish(&self, control_bytes: &[u8]) -> Result<()> {
        let path = Path::new(control::PATH);
        let ((global, name), top) = (split(path), self.directory(Path::new(""))?);
        let global = self.directory(global)?;
        let publish = || {
            let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut file =
                File::from(rustix::fs::openat(&*top, &self.marker, flags, Mode::empty())?);
            self.plan.ownership.apply_to_file(&file, 0o640)?;
            file.write_all(control_bytes)?;
            file.sync_all()?;
            rustix::fs::renameat(&*top, &self.marker, &*global, name)?;
            global.sync_all()?;
            top.sync_all()
        };
        publish().map_err(self.failed::<io::Error>("write", path))?;
        self.plan.tablespaces.iter().try_for_each(|tablespace| {
            self.unmark(&link_path(tablespace.oid).join(&self.plan.version_directory))
        })
    }

    /// Removes all that this restore wrote, unless it got as far as pg_control.
    pub fn abandon(&self) -> Result<()> {
        if !matches!(Occupancy::of(&self.plan.directory)?, Occupancy::Unfinished { .. }) {
            return Ok(());
        }
        let tablespaces = self
            .plan
            .tablespaces
            .iter()
            .map(|tablespace| link_path(tablespace.oid).join(&self.plan.version_directory));
        for path in tablespaces.chain([PathBuf::new()]) {
            clear(&self.location(&path), &self.marker)?;
            self.unmark(&path)?;
        }
        Ok(())
    }

    fn unmark(&self, path: &Path) -> Result<()> {
        let directory = self.directory(path)?;
        let removed = rustix::fs::unlinkat(&*directory, &self.marker, rustix::fs::AtFlags::empty());
        removed
            .map_err(io::Error::from)
            .and_then(|()| directory.sync_all())
            .map_err(self.failed("remove the marker in", path))
    }
}

pub(crate) fn split(path: &Path) -> (&Path, &std::ffi::OsStr) {
    path.parent().zip(path.file_name()).expect("a listing's paths are contained and not empty")
}
