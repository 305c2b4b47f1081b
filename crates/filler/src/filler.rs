//! The fill of one data directory: what its caller does in the background, and what the server does with a file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use quietio::{Error, ErrorKind, FileRange, Observer, Result, WriteWindow};

use crate::descriptor::{Ownership, open_folder, set_mode};
use crate::directory::{Directory, Names, key_of, move_into_place};
use crate::fetch::{Fetcher, MAX_WAIT, OpenFile, POLL_INTERVAL, Priority, Source};
use crate::journal::Journal;
use crate::layout::{BASE, PARTIAL, STAGING, WHOLE, split_path};
use crate::mount::{SEARCH_ONLY, detach, release};
use crate::partial_file::{PartialFile, PartialFolder};
use crate::resume::History;

/// How many files are synced before they are moved. The server cannot open a file while that many are moved.
const FILES_PER_SYNC: usize = 512;
/// Syncs that overlap share the filesystem's journal commits and the disk's cache flushes.
const SYNC_THREADS: usize = 16;
/// Each filled file takes memory until it is synced, and small files are filled faster than that.
const MAX_FILES_TO_SYNC: usize = 16_384;

pub struct Options<'a> {
    pub data_directory: &'a Path,
    /// The filling directories, as [`Staging`](crate::Staging) has collected them.
    pub directories: &'a [PathBuf],
    /// The journal, open for reading and writing. It is empty before the first fill.
    pub journal: File,
    pub window: Arc<WriteWindow>,
    /// Whether a large file takes all its space when it is first opened.
    pub reserves_space: bool,
}

/// Paths are relative to the data directory.
pub struct Filler {
    /// The filling directories that were not finished when this filler began.
    pub(crate) directories: BTreeMap<PathBuf, Arc<Directory>>,
    pub(crate) fetcher: Fetcher,
    pub(crate) journal: Arc<Journal>,
    data_directory: PathBuf,
    /// The directories whose mounts have been detached. It is locked while one is being finished.
    detached: Mutex<Vec<u32>>,
    /// How many files the running [`Filler::sync`] has left in its current directory.
    files_to_sync: AtomicUsize,
}

impl Filler {
    /// Begins or resumes a fill. `files` are the path and the size of each of the backup's files in the filling
    /// directories, always in the same order. A file's number is its position there.
    pub fn open(
        options: Options<'_>,
        files: impl Iterator<Item = (impl AsRef<Path>, u64)>,
    ) -> Result<Arc<Self>> {
        let (Options { data_directory, directories: paths, .. }, mut history) =
            (&options, History::default());
        let failed = cannot_resume(data_directory);
        let journal = options.journal.try_clone();
        let journal = journal.and_then(|file| Journal::open(file, |record| history.add(record)));
        let (journal, mut directories) = (Arc::new(journal.map_err(&failed)?), BTreeMap::new());
        for (number, path) in (0..).zip(*paths) {
            let location = data_directory.join(path);
            if history.done_directories.contains(&number) {
                finish_moving(&location).map_err(cannot_resume(&location))?;
            } else {
                let directory = open_directory(number, &location, &options, &journal);
                directories.insert(path.clone(), directory.map_err(cannot_resume(&location))?);
            }
        }
        let mut unfilled = BTreeMap::<&Path, Vec<_>>::new();
        for (number, (path, size)) in (0..).zip(files) {
            if let Some((directory, rest)) = split_path(path.as_ref())
                && let Some((directory, _)) = directories.get_key_value(directory)
                && !history.done_files.contains(&number)
            {
                unfilled.entry(directory).or_default().push((key_of(rest).into(), (size, number)));
            }
        }
        for (path, directory) in &directories {
            let files = unfilled.remove(path.as_path()).unwrap_or_default();
            directory.names.lock().unfilled = BTreeMap::from_iter(files);
            directory.resume(&mut history).map_err(cannot_resume(&directory.location))?;
        }
        let (data_directory, detached) = (data_directory.to_path_buf(), Mutex::default());
        let (fetcher, files_to_sync) = (Fetcher::new(), 0.into());
        Ok(Arc::new(Filler {
            directories,
            fetcher,
            journal,
            data_directory,
            detached,
            files_to_sync,
        }))
    }

    /// Fetches blocks from `source` on this thread, until [`Filler::stop`].
    pub fn serve_fetches(&self, priority: Priority, source: &mut dyn Source, log: &dyn Observer) {
        self.fetcher.serve(priority, source, log)
    }

    /// Ends the fetching. A read of an unfilled block fails from now on.
    pub fn stop(&self) {
        self.fetcher.stop.raise();
    }

    pub fn has_waiting_reads(&self) -> bool {
        self.fetcher.waiting_reads.load(Relaxed) > 0
    }

    /// Whether the background fill should wait for the running [`Filler::sync`].
    pub fn is_sync_behind(&self) -> bool {
        self.files_to_sync.load(Relaxed) > MAX_FILES_TO_SYNC
    }

    pub fn unfilled_bytes(&self) -> u64 {
        self.directories.values().map(|it| it.unfilled_bytes()).sum()
    }

    /// Whether [`Filler::fill`] has anything to do for this range of a file. An empty file must be created too.
    pub fn lacks(&self, path: &Path, range: FileRange) -> bool {
        self.locate(path).is_some_and(|(directory, path)| {
            let names = directory.names.lock();
            let (partial, is_unfilled) = (
                names.partial.get(key_of(path)).cloned(),
                names.unfilled.contains_key(key_of(path)),
            );
            drop(names);
            let bytes = range.offset..range.offset + range.length as u64;
            partial.map_or(is_unfilled, |it| it.unfilled_ranges(bytes).next().is_some())
        })
    }

    /// Writes the backup's `bytes` of a file, wherever the file is still unfilled. They must lie within one frame.
    pub fn fill(&self, path: &Path, range: FileRange, bytes: &[u8]) -> Result<()> {
        let fill = |(directory, rest): (&Directory, &Path)| {
            let open = directory.open_if_unfilled(&mut directory.names.lock(), rest)?;
            let Some(OpenFile { file, partial: Some(partial), .. }) = open.as_deref() else {
                return Ok(());
            };
            let window = &directory.partial_folder.window;
            partial.fill(range, bytes, |bytes, offset| window.write_at(file, bytes, offset))
        };
        self.locate(path).map_or(Ok(()), fill).map_err(self.file_error("write", path))
    }

    /// Has some bytes of a file fetched ahead of the server's reading them.
    pub fn prefetch(&self, path: &Path, bytes: Range<u64>) {
        if let Some((directory, rest)) = self.locate(path) {
            let open = directory.open_if_unfilled(&mut directory.names.lock(), rest);
            open.into_iter().flatten().for_each(|file| self.fetcher.prefetch(&file, bytes.clone()));
        }
    }

    /// Makes what has been filled durable, and finishes each directory that is then whole. Returns whether all are.
    pub fn sync(&self) -> Result<bool> {
        let mut is_finished = true;
        // `base` is finished last, since only its staging folder keeps a server from starting without the mounts.
        for (path, directory) in self.directories.iter().rev() {
            let failed = self.file_error("fill", path);
            let is_due = |it: &PartialFile| it.needs_sync() || it.unfilled_bytes() == 0;
            let due = Vec::from_iter(
                (directory.names.lock().partial.iter())
                    .filter(|(_, file)| is_due(file))
                    .map(|(path, _)| PathBuf::from(OsStr::from_bytes(path))),
            );
            let synced = due.chunks(FILES_PER_SYNC).enumerate().try_for_each(|(index, files)| {
                self.files_to_sync.store(due.len() - index * FILES_PER_SYNC, Relaxed);
                sync_files(directory, files)
            });
            self.files_to_sync.store(0, Relaxed);
            synced.map_err(&failed)?;
            if is_finished || !directory.is_base {
                is_finished &= self.finish(directory).map_err(&failed)?;
            }
        }
        self.journal.sync().map_err(self.file_error("fill", "".as_ref()))?;
        Ok(is_finished)
    }

    /// Whether a sync has failed or a mount has been lost. The fill must then be resumed by a new filler.
    pub fn has_failed(&self) -> bool {
        self.journal.check().is_err()
    }

    /// Moves a directory's files into place and detaches its mount, unless some are unfilled.
    pub(crate) fn finish(&self, directory: &Directory) -> io::Result<bool> {
        let mut detached = self.detached.lock();
        if !detached.contains(&directory.number) && directory.finish()? {
            detach(&directory.location)?;
            detached.push(directory.number);
        }
        Ok(detached.contains(&directory.number))
    }

    pub(crate) fn read(
        &self,
        open: &Arc<OpenFile>,
        offset: u64,
        size: usize,
    ) -> io::Result<Vec<u8>> {
        let range = offset..offset + size as u64;
        self.fetcher.read_ahead(open, range.clone());
        self.fetcher.fill(open, range)?;
        let (mut bytes, mut length) = (vec![0; size], 0);
        while length < size
            && let read @ 1.. = open.file.read_at(&mut bytes[length..], offset + length as u64)?
        {
            length += read;
        }
        bytes.truncate(length);
        // After a failed write-back, a block that counts as filled may be a hole again.
        self.journal.check().map(|()| bytes)
    }

    /// Runs a step of looking up or opening a file, which may fail only if the file is absent.
    ///
    /// PostgreSQL takes any failure to open a table's next segment for the end of the table. So a full disk, or a
    /// lack of descriptors, is waited out. If that does not help, the fill ends, and every read fails with it.
    pub(crate) fn insist_on<T>(&self, step: impl Fn() -> io::Result<T>) -> io::Result<T> {
        use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
        let began = Instant::now();
        loop {
            self.journal.check()?;
            match step() {
                Err(error)
                    if ![NotFound, NotADirectory, InvalidFilename].contains(&error.kind()) =>
                {
                    if began.elapsed() > MAX_WAIT || self.fetcher.stop.sleep(POLL_INTERVAL).is_err()
                    {
                        self.journal.fail(format!("a file cannot be opened: {error}"));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn write(&self, open: &Arc<OpenFile>, bytes: &[u8], offset: u64) -> io::Result<()> {
        let Some(partial) = &open.partial else { return open.file.write_all_at(bytes, offset) };
        let range = offset..offset + bytes.len() as u64;
        if partial.splits_unsynced_block(range.clone()) {
            self.fetcher.fill(open, range)?;
            partial.sync(&open.file)?;
        }
        partial.write(&open.file, bytes, offset)
    }

    pub(crate) fn fsync(&self, open: &OpenFile) -> io::Result<()> {
        match open.partial.as_ref().filter(|it| !it.is_done.load(SeqCst)) {
            Some(partial) => partial.sync(&open.file)?,
            None => self.journal.must_succeed(open.file.sync_all())?,
        }
        self.journal.sync()
    }

    /// Renames a file, after making it and any file that it replaces whole.
    pub(crate) fn rename(&self, directory: &Directory, from: &Path, to: &Path) -> io::Result<()> {
        for path in [from, to] {
            let open = directory.open_if_unfilled(&mut directory.names.lock(), path)?;
            if let Some(open) = open {
                self.fetcher.fill(&open, 0..open.file.metadata()?.len())?;
                sync_files(directory, &[path.into()])?;
            }
        }
        directory.rename(from, to)
    }

    fn locate<'p>(&self, path: &'p Path) -> Option<(&Directory, &'p Path)> {
        let (directory, rest) = split_path(path)?;
        Some((self.directories.get(directory)?, rest))
    }

    fn file_error(&self, action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.data_directory.join(path);
        move |cause| Error::file(action, &path)(cause)
    }
}

/// Syncs partial files, and moves those that have no hole left among the whole ones.
fn sync_files(directory: &Directory, paths: &[PathBuf]) -> io::Result<()> {
    let sync_some = |paths| {
        let mut whole = Vec::new();
        for path in paths as &[PathBuf] {
            let open = directory.open_if_unfilled(&mut directory.names.lock(), path)?;
            if let Some(OpenFile { file, partial: Some(partial), .. }) = open.as_deref() {
                let is_whole = partial.unfilled_bytes() == 0;
                partial.sync(file)?;
                whole.extend(is_whole.then(|| (path.as_path(), Arc::clone(partial))));
            }
        }
        io::Result::Ok(whole)
    };
    let whole = std::thread::scope(|scope| {
        let shares = paths.chunks(paths.len().div_ceil(SYNC_THREADS));
        let threads = Vec::from_iter(shares.map(|share| scope.spawn(move || sync_some(share))));
        threads.into_iter().map(quietio::join).collect::<io::Result<Vec<_>>>()
    })?;
    directory.move_to_whole(&whole.concat())
}

fn cannot_resume(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::InvalidData => Error::new(
            ErrorKind::Failed,
            format!("cannot resume the fill of {path:?}: {cause}"),
            "check the health of the disk, and restore into another directory; keep this one's pg_wal, which has the commits made since the restore",
        ),
        _ => Error::file("resume the fill of", path)(cause),
    }
}

fn finish_moving(location: &Path) -> io::Result<()> {
    match release(location).and_then(|()| File::open(location)) {
        // The tablespace has been dropped since.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        beneath => move_into_place(&beneath?),
    }
}

fn open_directory(
    number: u32,
    location: &Path,
    options: &Options<'_>,
    journal: &Arc<Journal>,
) -> io::Result<Arc<Directory>> {
    release(location)?;
    let (location, beneath) = (location.canonicalize()?, File::open(location)?);
    // The server's user can point a tablespace's link anywhere, and root must not mount over what it points to.
    if beneath.metadata()?.uid() != options.data_directory.metadata()?.uid() {
        return Err(io::Error::other("it does not belong to the owner of the data directory"));
    }
    set_mode(&beneath, SEARCH_ONLY)?;
    let [whole, partial] = [WHOLE, PARTIAL].map(|it| Path::new(STAGING).join(it));
    let (whole, folder) = (open_folder(&beneath, &whole)?, open_folder(&beneath, &partial)?);
    let (journal, window) = (Arc::clone(journal), Arc::clone(&options.window));
    let (unfilled, partial, synced_at) = Default::default();
    Ok(Arc::new(Directory {
        number,
        is_base: options.directories[number as usize] == Path::new(BASE),
        location,
        beneath,
        ownership: Ownership::of(&whole)?,
        partial_folder: Arc::new(PartialFolder { folder, synced_at, journal, window }),
        reserves_space: options.reserves_space,
        names: Names { whole, is_finished: false, unfilled, partial, uncreated_bytes: 0 }.into(),
    }))
}
