//! Stores objects as files in a folder.
//!
//! An object is written under `tmp/`, synced, and then renamed. The writer holds a lock on the temporary
//! file, so a temporary file that another process can lock has been abandoned.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use nix::unistd::{Uid, setfsgid, setfsuid};
use quietio::{Appender, Buffer, DIRECT_ALIGNMENT, Reader, SourceFile, WriteWindow};
use tempfile::TempPath;

use crate::{Error, ListedObject, Object, Result, Store, Upload};

pub(crate) const UPLOAD_FOLDER: &str = "tmp";
const UPLOAD_PREFIX: &str = "upload-";
/// Folders are private by default, because a backup holds every row and password hash of its cluster.
const DIRECTORY_MODE: u32 = 0o700;
const MAX_STALE_RETRIES: u32 = 4;
/// Where uploads are not locked, one that has not grown for this long has been abandoned.
const MAX_UNLOCKED_AGE: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct FolderStore {
    root: PathBuf,
    reader: Reader,
    root_known_to_exist: Arc<AtomicBool>,
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { action, location: format!("{path:?}"), cause, hint: None }
}

/// Returns a function for `map_err` that turns "not found" into a different error if `path` goes through a
/// dangling symbolic link. The link may point to an unmounted disk, so the object may still exist.
fn detect_dangling_symlink(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        let is_absent = error.kind() == io::ErrorKind::NotFound;
        let mut steps = path.ancestors().filter(|_| is_absent);
        match steps.find(|step| step.symlink_metadata().is_ok()) {
            Some(link) if link.is_symlink() && !link.exists() => io::Error::other(format!(
                "the symbolic link {link:?} leads nowhere: its target is missing or inaccessible"
            )),
            _ => error,
        }
    }
}

/// Repeats an operation on a path while NFS answers ESTALE. It does so when another host has deleted or replaced a file
/// or folder that this one knew, and the next try looks the path up again.
fn unless_stale<T>(mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..MAX_STALE_RETRIES {
        match operation() {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {}
            outcome => return outcome,
        }
    }
    operation()
}

fn modified_at(metadata: &fs::Metadata) -> Timestamp {
    Timestamp::new(metadata.mtime(), metadata.mtime_nsec() as i32).unwrap_or(Timestamp::MAX)
}

/// Returns the entries of a folder, or an empty list if the folder does not exist.
fn entries(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    match unless_stale(|| fs::read_dir(folder)?.collect()).map_err(detect_dangling_symlink(folder))
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.map_err(failed("list", folder)),
    }
}

/// Syncs a folder. A missing folder is not an error: another process removed it once it was empty, so it has
/// no entries to make durable.
fn sync_if_exists(folder: &Path) -> io::Result<()> {
    match unless_stale(|| quietio::sync_directory(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Calls `create` with the filesystem user and group of the owner of `folder`, if this process is root. Files
/// owned by root would lock the owner out of the repository, and even a restore writes a lease file there. If
/// the owner is denied permission, `create` is called again as root.
pub fn as_owner_of<T>(folder: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let folder = fs::metadata(folder).ok();
    let Some(folder) = folder.filter(|folder| Uid::effective().is_root() && folder.uid() != 0)
    else {
        return create();
    };
    // setfsuid and setfsgid affect only the calling thread.
    let (group, user) = (setfsgid(folder.gid().into()), setfsuid(folder.uid().into()));
    let outcome = create();
    setfsuid(user);
    setfsgid(group);
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => create(),
        outcome => outcome,
    }
}

impl FolderStore {
    /// Returns a store at `root` without accessing the filesystem. The first write creates the folder.
    pub fn new(root: PathBuf, reader: Reader) -> Self {
        FolderStore { root, reader, root_known_to_exist: Arc::default() }
    }

    /// Returns the modes for new folders and for new files. The group gets read access only if it can read
    /// the store's root folder.
    fn folder_and_file_modes(&self) -> io::Result<(u32, u32)> {
        let group = fs::metadata(&self.root)?.mode() & 0o050;
        Ok((DIRECTORY_MODE | group, 0o600 | (group & 0o040)))
    }

    /// Durably creates `folder` and its missing parents, but never the store's root: a missing root may mean
    /// that its filesystem has been unmounted.
    fn make_folder(&self, folder: &Path, mode: u32) -> io::Result<()> {
        if folder == self.root || folder.is_dir() {
            return Ok(());
        }
        let parent = folder.parent().unwrap_or(&self.root);
        self.make_folder(parent, mode)?;
        match fs::DirBuilder::new().mode(mode).create(folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => sync_if_exists(folder).and_then(|()| sync_if_exists(parent)),
        }
    }

    /// Whether a path failed because an object has the name of one of its folders. As in object storage, that hides nothing
    /// and is no error, or whoever may add objects could stop every reader.
    fn is_below_file(&self, error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::NotADirectory && self.root.is_dir()
    }

    fn make_folder_of(&self, target: &Path) -> io::Result<()> {
        self.make_folder(target.parent().unwrap_or(&self.root), self.folder_and_file_modes()?.0)
    }

    fn start_upload(&self, target: &Path) -> io::Result<(File, TempPath)> {
        if !self.root_known_to_exist.load(Ordering::Relaxed) {
            quietio::create_directories(&self.root, DIRECTORY_MODE)?;
            self.root_known_to_exist.store(true, Ordering::Relaxed);
        }
        let (_, file_mode) = self.folder_and_file_modes()?;
        let uploads = self.root.join(UPLOAD_FOLDER);
        self.make_folder(&uploads, DIRECTORY_MODE)?;
        self.make_folder_of(target)?;
        loop {
            let mut builder = tempfile::Builder::new();
            builder.prefix(UPLOAD_PREFIX).permissions(fs::Permissions::from_mode(file_mode));
            let (file, path) = builder.tempfile_in(&uploads)?.into_parts();
            // A failure to lock the temporary file is harmless: on a filesystem without locks,
            // `discard_abandoned_uploads` cannot lock the file either, and so leaves it alone.
            // On SMB, the lock would fail every read of the object until the writer has closed it.
            if !quietio::is_on_smb(&file) {
                let _ = file.lock();
            }
            // Until the new temporary file was locked, another process could take it for abandoned and delete
            // it. If that happened, create another.
            if file.metadata()?.nlink() > 0 {
                return Ok((file, path));
            }
        }
    }

    /// Adds the objects under `folder` to `found`, recursively. A writer may store an object and then delete
    /// the object that it supersedes, and a single pass over the folder can miss both. The folder is
    /// therefore read again until a pass shows no new name.
    fn list_into(folder: &Path, prefix: &str, found: &mut Vec<ListedObject>) -> Result<()> {
        let mut seen = HashSet::new();
        loop {
            let mut new = entries(folder)?;
            new.retain(|entry| seen.insert(entry.file_name()));
            if new.is_empty() {
                return Ok(());
            }
            for entry in new {
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                let path = entry.path();
                match unless_stale(|| fs::metadata(&path)).map_err(detect_dangling_symlink(&path)) {
                    Ok(metadata) if metadata.is_dir() => {
                        Self::list_into(&path, &format!("{name}/"), found)?
                    }
                    Ok(metadata) => found.push(ListedObject {
                        name,
                        size: metadata.len(),
                        etag: None,
                        stored_at: modified_at(&metadata),
                    }),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(failed("examine", &path)(error)),
                }
            }
        }
    }
}

impl Store for FolderStore {
    fn location(&self) -> String {
        format!("{:?}", self.root)
    }

    fn is_empty(&self) -> Result<bool> {
        let is_upload =
            |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(UPLOAD_PREFIX);
        let all = entries(&self.root)?;
        // An interrupted first write to the repository leaves `tmp/` and the empty folder that was made for
        // the file. A location with only those still counts as empty.
        let was_written_to = all.iter().any(|entry| entry.file_name() == UPLOAD_FOLDER);
        for entry in all.iter().filter(|entry| entry.file_name() != "lost+found") {
            let may_be_ours = was_written_to && entry.path().is_dir();
            let is_leftover = |inner: &_| entry.file_name() == UPLOAD_FOLDER && is_upload(inner);
            if !may_be_ours || !entries(&entry.path())?.iter().all(is_leftover) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn clone_alignment(&self) -> u32 {
        // The largest filesystem block size to which data is aligned for reflinks. Network filesystems report
        // their much larger transfer size as the block size, and aligning to that would only waste space.
        const MAX_BLOCK_BYTES: u64 = 128 << 10;
        let block = fs::metadata(&self.root).map_or(1, |metadata| metadata.blksize());
        if block.is_power_of_two() && block <= MAX_BLOCK_BYTES { block as u32 } else { 1 }
    }

    fn create(&self, name: &str, window: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        let target = self.root.join(name);
        let (file, temporary) =
            as_owner_of(&self.root, || unless_stale(|| self.start_upload(&target)))
                .map_err(failed("create", &target))?;
        let (store, appender) = (self.clone(), Appender::new(file, window));
        Ok(Box::new(FileUpload { store, appender, temporary, target, write_failed: false }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        let path = self.root.join(name);
        let opened = match unless_stale(|| self.reader.open(&path)) {
            Ok(file) if file.metadata().is_dir() => Err(io::ErrorKind::NotFound.into()),
            Err(error) if self.is_below_file(&error) => Err(io::ErrorKind::NotFound.into()),
            opened => opened.map_err(detect_dangling_symlink(&path)),
        };
        let file = opened.map_err(failed("open", &path))?;
        Ok(Box::new(FileObject { file, path, reader: self.reader.clone() }))
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let mut found = Vec::new();
        match Self::list_into(&self.root.join(prefix), "", &mut found) {
            Err(error)
                if self.is_below_file(&error.cause)
                    && self.root.join(prefix).ancestors().any(Path::is_file) => {}
            listed => listed?,
        }
        self.root_known_to_exist.fetch_or(!found.is_empty(), Ordering::Relaxed);
        found.sort();
        Ok(found)
    }

    fn delete(&self, name: &str) -> Result<()> {
        let path = self.root.join(name);
        match unless_stale(|| fs::remove_file(&path)).map_err(detect_dangling_symlink(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome
                .and_then(|()| sync_if_exists(path.parent().unwrap_or(&self.root)))
                .map_err(failed("delete", &path)),
        }
    }

    fn make_durable(&self, prefix: &str) -> Result<()> {
        // The parent folders are synced too, since the process that created them may have been killed before
        // it synced them.
        for folder in Path::new(prefix).ancestors().map(|folder| self.root.join(folder)) {
            sync_if_exists(&folder).map_err(failed("sync", &folder))?;
        }
        Ok(())
    }

    fn remove_empty_prefix(&self, prefix: &str) {
        let _ = fs::remove_dir(self.root.join(prefix));
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        for entry in entries(&self.root.join(UPLOAD_FOLDER))? {
            // NFS grants an exclusive lock only on a file open for writing.
            if entry.file_name().to_string_lossy().starts_with(UPLOAD_PREFIX)
                && let Ok(file) = File::options().write(true).open(entry.path())
                && is_abandoned(&file)
            {
                // Another process may have removed the abandoned file first.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}

fn is_abandoned(upload: &File) -> bool {
    let is_old = |it: fs::Metadata| {
        it.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > MAX_UNLOCKED_AGE))
    };
    if quietio::is_on_smb(upload) {
        upload.metadata().is_ok_and(is_old)
    } else {
        upload.try_lock().is_ok()
    }
}

struct FileUpload {
    store: FolderStore,
    appender: Appender,
    temporary: TempPath,
    target: PathBuf,
    write_failed: bool,
}

impl FileUpload {
    fn publish(&mut self, rename: fn(&Path, &Path) -> io::Result<bool>) -> io::Result<bool> {
        if self.write_failed {
            return Err(io::Error::other("an earlier write to this file failed"));
        }
        self.appender.finish()?;
        let rename = || unless_stale(|| rename(&self.temporary, &self.target));
        let created = match rename() {
            // The destination folder was empty during the upload, so another process may have removed it with
            // `remove_empty_prefix`. Create it again.
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.temporary.exists() => {
                as_owner_of(&self.store.root, || self.store.make_folder_of(&self.target))?;
                rename()?
            }
            outcome => outcome?,
        };
        // A caller would try again for ever if the object could neither be opened nor stored.
        if !created && self.target.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // The folder is synced even if another writer created the object first. The caller will rely on that
        // object, and the other writer may not have synced the folder yet.
        self.target.parent().map_or(Ok(()), sync_if_exists)?;
        Ok(created)
    }
}

impl Upload for FileUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let outcome = self.appender.write_all(bytes);
        self.write_failed |= outcome.is_err();
        outcome.map_err(failed("write", &self.target))
    }

    fn finish(mut self: Box<Self>) -> Result<bool> {
        self.publish(quietio::rename_unless_present).map_err(failed("write", &self.target))
    }

    fn finish_replacing(mut self: Box<Self>) -> Result<()> {
        let renamed = self.publish(|from, to| quietio::rename(from, to).map(|()| true));
        renamed.map(drop).map_err(failed("replace", &self.target))
    }
}

struct FileObject {
    file: SourceFile,
    path: PathBuf,
    reader: Reader,
}

impl FileObject {
    /// On NFS, an open file is lost once another host deletes or replaces it. Its path then tells which has happened.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let read = match self.file.read_at(buffer, offset) {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                unless_stale(|| self.reader.open(&self.path)?.read_at(buffer, offset))
            }
            read => read,
        };
        read.map_err(failed("read", &self.path))
    }
}

impl Object for FileObject {
    fn stored_at(&self) -> Option<Timestamp> {
        Some(modified_at(self.file.metadata()))
    }

    fn size(&self) -> u64 {
        self.file.metadata().len()
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(self.size().saturating_sub(offset) as usize)];
        let length = self.read_at(&mut bytes, offset)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>> {
        let lead = offset as usize % DIRECT_ALIGNMENT;
        let aligned = &mut buffer[..(lead + length).next_multiple_of(DIRECT_ALIGNMENT)];
        let filled = self.read_at(aligned, offset - lead as u64)?;
        Ok(lead.min(filled)..(lead + length).min(filled))
    }

    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
