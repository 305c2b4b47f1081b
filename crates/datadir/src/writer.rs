//! The steps of writing a data directory: prepare, write the files, and then commit or abandon.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use quietio::{Appender, Cloner, Error, Observer, Result, WriteWindow};

use crate::directories::{Directories, PG_FILE_MODE_GROUP};
use crate::layout::{Layout, XLOGDIR};
use crate::marker::Marker;
use crate::occupancy::DirectoryState;
use crate::output_file::{FileOptions, OutputFile, Shared};
use crate::prepare::prepare;
use crate::prune::{KeptPaths, prune};
use crate::syncer::{SyncMethod, Syncer};

/// Writes a data directory and its tablespaces. Every path is relative to the data directory, as in a backup.
pub struct DataDirWriter<'a> {
    shared: Shared<'a>,
    marker: Marker,
    /// The [`WriteWindow`]s through which the output files are written. Each starts write-back early, and
    /// tracks the ranges that have not reached the disk. `commit` waits for those ranges before installing
    /// pg_control, because the kernel may report a disk error only to that wait and not to a later fsync.
    windows: Mutex<Vec<Arc<WriteWindow>>>,
}

impl<'a> DataDirWriter<'a> {
    /// Creates and locks the destination data directory and tablespaces, marks them as unfinished, and
    /// removes any files that an unfinished run left in them.
    pub fn prepare_empty(layout: &'a Layout, observer: &dyn Observer) -> Result<Self> {
        DataDirWriter::prepare(layout, &KeptPaths::default(), observer)
    }

    /// Creates and locks the destination data directory and tablespaces, marks them as unfinished, and
    /// removes from them whatever is not in `keep`. Refuses the directories that
    /// [`Layout::check_destination`] refuses.
    pub fn prepare(layout: &'a Layout, keep: &KeptPaths, observer: &dyn Observer) -> Result<Self> {
        let (directories, marker) = prepare(layout, keep, observer)?;
        // The directories of every tablespace stay open.
        quietio::OpenFileBudget::recount();
        let shared = Shared { directories, cloner: Cloner::default(), syncer: Syncer::start() };
        Ok(DataDirWriter { shared, marker, windows: Mutex::default() })
    }

    /// Sets how the written files are made durable: by fsync (the default), by syncfs, or not at all.
    pub fn with_sync_method(mut self, method: SyncMethod) -> Self {
        self.shared.syncer.method = method;
        self
    }

    /// Creates a directory unless it exists. Its parent must exist.
    pub fn make_directory(&self, path: &Path) -> Result<()> {
        self.directories().create(path)
    }

    /// Creates a symbolic link at the top of the data directory.
    pub fn make_link(&self, name: &str, target: &Path) -> Result<()> {
        let (directory, layout) = (self.directories().data_directory(), self.directories().layout);
        rustix::fs::symlinkat(target, directory, name)
            .and_then(|()| layout.ownership.apply_to_link(directory, name))
            .map_err(self.file_error("create", Path::new(name)))
    }

    /// Returns a file of `size` bytes that is not created until it is first used. Its directory must exist.
    pub fn file<'file>(
        &'file self,
        path: &Path,
        size: u64,
        mode: u32,
        options: FileOptions<'file>,
    ) -> Result<OutputFile<'file>> {
        let mut windows = self.windows.lock().expect("poisoned mutex");
        if !windows.iter().any(|window| Arc::ptr_eq(window, options.window)) {
            windows.push(Arc::clone(options.window));
        }
        drop(windows);
        OutputFile::new(&self.shared, path, size, mode, options)
    }

    /// Creates a file whose size is not known yet. [`Appender::finish`] syncs the file.
    pub fn appender(&self, path: &Path, window: &Arc<WriteWindow>) -> Result<Appender> {
        let parent = self.directories().open_parent(path)?;
        let file = self.directories().create_file(&parent, path, PG_FILE_MODE_GROUP, false)?;
        Ok(Appender::new(file, Arc::clone(window)))
    }

    /// Creates, writes and syncs a small file.
    pub fn write_file(&self, path: &Path, bytes: &[u8], window: &Arc<WriteWindow>) -> Result<()> {
        let mut file = self.appender(path, window)?;
        file.write_all(bytes).and_then(|()| file.finish()).map_err(self.file_error("write", path))
    }

    /// Replaces the contents of a small file that was written earlier, and syncs it.
    pub fn rewrite_file(&self, path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
        let parent = self.directories().open_parent(path)?;
        let mut file = self.directories().create_file(&parent, path, mode, true)?;
        file.set_len(0)
            .and_then(|()| file.write_all(bytes))
            .and_then(|()| file.sync_all())
            .map_err(self.file_error("write", path))
    }

    /// Whether cloning (reflinking) file ranges may work. False once a filesystem has reported that it cannot
    /// clone at all.
    pub fn may_clone(&self) -> bool {
        self.shared.cloner.may_work()
    }

    /// Returns how many bytes [`OutputFile::clone_range`] has cloned, in all files.
    pub fn cloned_bytes(&self) -> u64 {
        self.shared.cloner.shared_bytes()
    }

    /// Returns a function for `map_err` whose error names the absolute path and keeps the `io::Error`.
    pub fn file_error<C: Into<io::Error>>(
        &self,
        action: &'static str,
        path: &Path,
    ) -> impl FnOnce(C) -> Error {
        self.directories().file_error(action, path)
    }

    /// Makes the finished files and all directories durable, and then installs pg_control, which lets a
    /// server start. A failed sync cannot be retried, so call this only once.
    pub fn commit(&self, pg_control: &[u8]) -> Result<()> {
        let Shared { directories, syncer, .. } = &self.shared;
        let layout = directories.layout;
        for window in self.windows.lock().expect("poisoned mutex").iter() {
            window.drain().map_err(Error::file("write into", &layout.directory))?;
        }
        directories.for_each(&|path, directory| syncer.submit(path, directory))?;
        syncer.wait().map_err(|(path, cause)| self.file_error("sync", &path)(cause))?;
        if syncer.method == SyncMethod::Syncfs {
            for (path, directory) in &directories.top_level {
                rustix::fs::syncfs(directory).map_err(self.file_error("sync", path))?;
            }
        }
        self.marker.rename_to_pg_control(directories, pg_control)?;
        let mut tablespaces = layout.tablespaces.iter().map(|it| layout.version_path(it));
        tablespaces.try_for_each(|path| self.marker.remove(directories, &path))
    }

    /// Removes everything that was written, unless pg_control has been installed.
    pub fn abandon(&self) -> Result<()> {
        // The background fsync threads are ended before files are removed, because they hold files open,
        // which would keep the disk space in use.
        let _ = self.shared.syncer.wait();
        let (directories, layout) = (self.directories(), self.directories().layout);
        if !matches!(DirectoryState::of(&layout.directory)?, DirectoryState::Unfinished { .. }) {
            return Ok(());
        }
        let remove_files = |path: &Path, except: Option<&Path>| {
            prune(&*directories.open(path)?, path, &|found, _| Some(found) == except)
                .map_err(self.file_error("remove the files in", path))
        };
        if layout.wal_directory.is_some() {
            remove_files(Path::new(XLOGDIR), None)?;
        }
        let tablespaces = layout.tablespaces.iter().map(|it| layout.version_path(it));
        for path in tablespaces.chain([PathBuf::new()]) {
            // The data directory and each tablespace hold a marker file, which allows a repeated command to
            // clear them. The marker is deleted last, in case this cleanup is interrupted.
            remove_files(&path, Some(&path.join(&self.marker.file_name)))?;
            self.marker.remove(directories, &path)?;
            if path != Path::new("") {
                fs::remove_dir(directories.location(&path))
                    .map_err(self.file_error("remove", &path))?;
            }
        }
        Ok(())
    }

    fn directories(&self) -> &Directories<'a> {
        &self.shared.directories
    }
}
