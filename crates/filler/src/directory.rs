//! The names in one filling directory. Paths are relative to that directory.
//!
//! A name is that of an unfilled file of the backup, or else of whatever the folder of whole files has there. An
//! unfilled file is created only when it is opened. If a crash leaves a file in the folder of whole files, that
//! file counts, whatever the journal says.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use quietio::FRAME_BYTES;
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::descriptor::{Ownership, list, open_at, open_folder, open_parent, set_mode};
use crate::fetch::OpenFile;
use crate::journal::Record;
use crate::layout::{PARTIAL, STAGING, WHOLE};
use crate::partial_file::{PartialFile, PartialFolder};

pub(crate) struct Directory {
    /// The directory's position among the filling directories.
    pub number: u32,
    /// Whether this is `base`, and not a tablespace.
    pub is_base: bool,
    /// The absolute path of the mount point.
    pub location: PathBuf,
    /// The real directory, which the mount hides.
    pub beneath: File,
    pub ownership: Ownership,
    pub partial_folder: Arc<PartialFolder>,
    pub reserves_space: bool,
    pub names: Mutex<Names>,
}

pub(crate) struct Names {
    /// The folder of whole files. Once those have been moved into place, that is the real directory.
    pub whole: File,
    pub is_finished: bool,
    /// The size and the number of each unfilled file, by its path.
    pub unfilled: BTreeMap<Box<[u8]>, (u64, u32)>,
    /// Those of the unfilled files that have been created, by their paths.
    pub partial: BTreeMap<Box<[u8]>, Arc<PartialFile>>,
    /// The sizes of the unfilled files that have not been created.
    pub uncreated_bytes: u64,
}

pub(crate) enum Found {
    Real(std::fs::Metadata),
    /// An unfilled file of this size that has not been created.
    Uncreated(u64),
}

pub(crate) fn key_of(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(crate) fn partial_name(number: u32) -> OsString {
    number.to_string().into()
}

impl Names {
    /// The paths, relative to `folder`, of the unfilled files in it or further down.
    fn unfilled_below(&self, folder: &Path) -> impl Iterator<Item = &[u8]> {
        let prefix = Box::<[u8]>::from(key_of(&folder.join("")));
        let paths = self.unfilled.range(prefix.clone()..).map(|(path, _)| path);
        paths.map_while(move |path| path.strip_prefix(&*prefix))
    }

    fn forget(&mut self, path: &[u8]) {
        let size = self.unfilled.remove(path).map_or(0, |(size, _)| size);
        match self.partial.remove(path) {
            Some(partial) => partial.is_done.store(true, SeqCst),
            None => self.uncreated_bytes -= size,
        }
    }
}

impl Directory {
    pub fn unfilled_bytes(&self) -> u64 {
        let names = self.names.lock();
        names.uncreated_bytes + names.partial.values().map(|it| it.unfilled_bytes()).sum::<u64>()
    }

    pub fn find(&self, path: &Path) -> io::Result<Found> {
        let names = self.names.lock();
        let found = match names.unfilled.get(key_of(path)) {
            None => open_parent(&names.whole, path)
                .and_then(|(folder, name)| open_at(&folder, name, OFlags::PATH)),
            Some(&(_, number)) if names.partial.contains_key(key_of(path)) => {
                open_at(&self.partial_folder.folder, &partial_name(number), OFlags::PATH)
            }
            Some(&(size, _)) => return Ok(Found::Uncreated(size)),
        };
        found?.metadata().map(Found::Real)
    }

    pub fn open_folder(&self, path: &Path) -> io::Result<File> {
        open_folder(&self.names.lock().whole, path)
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<(OsString, FileType)>> {
        let names = self.names.lock();
        let mut entries = list(&open_folder(&names.whole, path)?)?;
        let own = names.unfilled_below(path).filter(|name| !name.contains(&b'/'));
        entries.extend(own.map(|name| (OsStr::from_bytes(name).into(), FileType::RegularFile)));
        Ok(entries)
    }

    pub fn open(&self, path: &Path) -> io::Result<Arc<OpenFile>> {
        let mut names = self.names.lock();
        if let Some(file) = self.open_if_unfilled(&mut names, path)? {
            return Ok(file);
        }
        let (folder, name) = open_parent(&names.whole, path)?;
        Ok(OpenFile::new(open_at(&folder, name, OFlags::RDWR)?, None))
    }

    pub fn open_if_unfilled(
        &self,
        names: &mut Names,
        path: &Path,
    ) -> io::Result<Option<Arc<OpenFile>>> {
        let Some(&(size, number)) = names.unfilled.get(key_of(path)) else { return Ok(None) };
        let open = |flags| open_at(&self.partial_folder.folder, &partial_name(number), flags);
        if let Some(partial) = names.partial.get(key_of(path)) {
            return Ok(Some(OpenFile::new(open(OFlags::RDWR)?, Some(Arc::clone(partial)))));
        }
        let file = open(OFlags::RDWR | OFlags::CREATE)?;
        self.ownership.apply(&file, self.ownership.file_mode())?;
        file.set_len(size)?;
        // A file that is filled in random order would otherwise be left in fragments.
        if self.reserves_space && size > FRAME_BYTES as u64 {
            quietio::preallocate(&file, 0, size);
        }
        let partial = Arc::new(PartialFile::new(number, size, Arc::clone(&self.partial_folder)));
        names.partial.insert(key_of(path).into(), Arc::clone(&partial));
        names.uncreated_bytes -= size;
        Ok(Some(OpenFile::new(file, Some(partial))))
    }

    pub fn create(&self, path: &Path, mode: u32) -> io::Result<Arc<OpenFile>> {
        let names = self.names.lock();
        if names.unfilled.contains_key(key_of(path)) {
            return Err(Errno::EXIST.into());
        }
        let (folder, name) = open_parent(&names.whole, path)?;
        let file = open_at(&folder, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        self.ownership.apply(&file, mode).map(|()| OpenFile::new(file, None))
    }

    pub fn make_folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        let names = self.names.lock();
        let (parent, name) = open_parent(&names.whole, path)?;
        rustix::fs::mkdirat(&parent, name, Mode::RWXU)?;
        self.ownership.apply(&open_at(&parent, name, OFlags::DIRECTORY)?, mode)
    }

    pub fn unlink(&self, path: &Path) -> io::Result<()> {
        let (mut names, PartialFolder { folder, journal, .. }) =
            (self.names.lock(), &*self.partial_folder);
        let Some(&(_, file)) = names.unfilled.get(key_of(path)) else {
            return self.remove_whole(&names, path, AtFlags::empty());
        };
        let is_created = names.partial.contains_key(key_of(path));
        journal.append(&[Record::Done { file }])?;
        names.forget(key_of(path));
        if is_created {
            journal.sync()?;
            rustix::fs::unlinkat(folder, partial_name(file), AtFlags::empty())?;
        }
        Ok(())
    }

    pub fn remove_folder(&self, path: &Path) -> io::Result<()> {
        let names = self.names.lock();
        if names.unfilled_below(path).next().is_some() {
            return Err(Errno::NOTEMPTY.into());
        }
        self.remove_whole(&names, path, AtFlags::REMOVEDIR)
    }

    /// The journal is synced first, since a resumed fill would bring back a file that it does not know to be done.
    fn remove_whole(&self, names: &Names, path: &Path, flags: AtFlags) -> io::Result<()> {
        self.partial_folder.journal.sync()?;
        let (parent, name) = open_parent(&names.whole, path)?;
        Ok(rustix::fs::unlinkat(parent, name, flags)?)
    }

    /// Neither path may be that of an unfilled file, or of a folder that has one.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let names = self.names.lock();
        let is_busy = |path| {
            names.unfilled.contains_key(key_of(path)) || names.unfilled_below(path).count() > 0
        };
        if is_busy(from) || is_busy(to) {
            return Err(Errno::BUSY.into());
        }
        self.partial_folder.journal.sync()?;
        let (from, to) = (open_parent(&names.whole, from)?, open_parent(&names.whole, to)?);
        Ok(rustix::fs::renameat(from.0, from.1, to.0, to.1)?)
    }

    /// Moves partial files into the folder of whole files. Each must have been synced since its last hole was filled.
    pub fn move_to_whole(&self, files: &[(&Path, Arc<PartialFile>)]) -> io::Result<()> {
        let (mut names, PartialFolder { folder, journal, .. }) =
            (self.names.lock(), &*self.partial_folder);
        let (mut folders, mut records, mut outcome) = (BTreeSet::new(), Vec::new(), Ok(()));
        let mut moved = Vec::new();
        for &(path, ref file) in files.iter().filter(|(_, file)| !file.is_done.load(SeqCst)) {
            outcome = open_parent(&names.whole, path).and_then(|(parent, name)| {
                Ok(rustix::fs::renameat(folder, partial_name(file.number), parent, name)?)
            });
            if outcome.is_err() {
                break;
            }
            folders.extend(path.parent());
            records.push(Record::Done { file: file.number });
            moved.push(path);
        }
        // Until the new names are durable, the server's fsync must still list the blocks in the journal.
        let synced = folders.iter().try_for_each(|it| open_folder(&names.whole, it)?.sync_all());
        journal.must_succeed(synced.and_then(|()| journal.append(&records)))?;
        moved.into_iter().for_each(|path| names.forget(key_of(path)));
        outcome
    }

    /// Moves the files into place, unless some are unfilled. Returns whether they are in place.
    pub fn finish(&self) -> io::Result<bool> {
        let (mut names, journal) = (self.names.lock(), &self.partial_folder.journal);
        if !names.is_finished && names.unfilled.is_empty() {
            let real = self.beneath.try_clone()?;
            journal.append(&[Record::DirectoryDone { directory: self.number }])?;
            journal.sync()?;
            journal.must_succeed(move_into_place(&self.beneath))?;
            (names.whole, names.is_finished) = (real, true);
        }
        Ok(names.is_finished)
    }
}

/// Moves the whole files up into the real directory, and removes the staging folder. Goes on where an earlier call
/// was cut short.
pub(crate) fn move_into_place(beneath: &File) -> io::Result<()> {
    let unless_absent = |result: io::Result<File>| match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    };
    let Some(staging) = unless_absent(open_folder(beneath, STAGING.as_ref()))? else {
        return Ok(());
    };
    set_mode(beneath, Ownership::of(&staging)?.folder_mode)?;
    for name in [WHOLE, PARTIAL] {
        let Some(folder) = unless_absent(open_folder(&staging, name.as_ref()))? else { continue };
        for (entry, _) in list(&folder)? {
            match name {
                WHOLE => rustix::fs::renameat(&folder, &entry, beneath, &entry)?,
                _ => rustix::fs::unlinkat(&folder, &entry, AtFlags::empty())?,
            }
        }
        beneath.sync_all()?;
        rustix::fs::unlinkat(&staging, name, AtFlags::REMOVEDIR)?;
    }
    rustix::fs::unlinkat(beneath, STAGING, AtFlags::REMOVEDIR)?;
    beneath.sync_all()
}
