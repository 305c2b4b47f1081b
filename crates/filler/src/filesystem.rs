//! Answers the kernel's FUSE requests for one filling directory.
//!
//! The kernel falls back on plain reads and writes for the requests that are not answered here, such as
//! `copy_file_range`, and reports no holes to `SEEK_HOLE`.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use fuser::{
    FallocateFlags, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, LockOwner,
    Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext, SetAttr,
    TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::Filler;
use crate::descriptor::set_mode;
use crate::directory::{Directory, Found};
use crate::fetch::OpenFile;
use crate::nodes::Nodes;

/// How long the kernel may remember names and folders, which change only through the mount while it is attached. A
/// file's size and data are never cached, since they also change without it afterwards.
const CACHE_TIME: Duration = Duration::from_secs(60);
const UNCACHED: FopenFlags = FopenFlags::FOPEN_DIRECT_IO.union(FopenFlags::FOPEN_NOFLUSH);
/// `FUSE_UNKNOWN_INO`
const UNKNOWN_INODE: INodeNo = INodeNo(0xFFFF_FFFF);

struct OpenFolder {
    folder: File,
    /// The names as of the last read from the start.
    entries: Mutex<Vec<(OsString, rustix::fs::FileType)>>,
}

pub(crate) struct Filesystem {
    filler: Arc<Filler>,
    directory: Arc<Directory>,
    nodes: Mutex<Nodes>,
    files: Mutex<HashMap<FileHandle, Arc<OpenFile>>>,
    folders: Mutex<HashMap<FileHandle, Arc<OpenFolder>>>,
    handles: AtomicU64,
    mounted_at: SystemTime,
}

/// Replies with the error of a result, or else as the last argument says.
macro_rules! answer {
    ($reply:ident, $result:expr, |$value:pat_param| $success:expr) => {
        match $result {
            Ok($value) => $success,
            Err::<_, io::Error>(error) => $reply.error(error.into()),
        }
    };
}

fn cache_time(attributes: &FileAttr) -> Duration {
    if attributes.kind == FileType::Directory { CACHE_TIME } else { Duration::ZERO }
}

impl Filesystem {
    pub fn new(filler: Arc<Filler>, directory: Arc<Directory>) -> Self {
        let ((nodes, files, folders, handles), mounted_at) =
            (Default::default(), SystemTime::now());
        Filesystem { filler, directory, nodes, files, folders, handles, mounted_at }
    }

    fn path(&self, number: INodeNo) -> io::Result<PathBuf> {
        self.nodes.lock().path(number)
    }

    fn path_in(&self, folder: INodeNo, name: &OsStr) -> io::Result<PathBuf> {
        Ok(self.path(folder)?.join(name))
    }

    fn file(&self, handle: FileHandle) -> io::Result<Arc<OpenFile>> {
        self.files.lock().get(&handle).cloned().ok_or(Errno::BADF.into())
    }

    fn folder(&self, handle: FileHandle) -> io::Result<Arc<OpenFolder>> {
        self.folders.lock().get(&handle).cloned().ok_or(Errno::BADF.into())
    }

    fn new_handle(&self) -> FileHandle {
        FileHandle(self.handles.fetch_add(1, Ordering::Relaxed))
    }

    fn add_file(&self, number: INodeNo, file: Arc<OpenFile>) -> FileHandle {
        let handle = self.new_handle();
        self.nodes.lock().set_open_file(number, &file);
        self.files.lock().insert(handle, file);
        handle
    }

    /// All who open a file share one descriptor, since every backend may have a thousand files open.
    fn open_file(&self, number: INodeNo) -> io::Result<Arc<OpenFile>> {
        let shared = self.nodes.lock().open_file(number);
        let open = || self.directory.open(&self.path(number)?);
        shared.map_or_else(|| self.filler.insist_on(open), Ok)
    }

    fn attributes(&self, ino: INodeNo, found: Found) -> io::Result<FileAttr> {
        let (owner, time) = (self.directory.ownership, self.mounted_at);
        Ok(match found {
            Found::Real(metadata) => FileAttr { ino, ..FileAttr::try_from(&metadata)? },
            Found::Uncreated(size) => FileAttr {
                ino,
                size,
                blocks: size.div_ceil(512),
                atime: time,
                mtime: time,
                ctime: time,
                crtime: time,
                kind: FileType::RegularFile,
                perm: owner.file_mode() as u16,
                nlink: 1,
                uid: owner.uid,
                gid: owner.gid,
                rdev: 0,
                blksize: 4096,
                flags: 0,
            },
        })
    }

    /// An open file is examined through its descriptor, since its name may be gone.
    fn current_attributes(&self, number: INodeNo) -> io::Result<FileAttr> {
        let open = self.nodes.lock().open_file(number);
        let found = self.filler.insist_on(|| match &open {
            Some(open) => open.file.metadata().map(Found::Real),
            None => self.directory.find(&self.path(number)?),
        })?;
        self.attributes(number, found)
    }

    fn look_up(&self, folder: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let found = self.filler.insist_on(|| self.directory.find(&self.path_in(folder, name)?))?;
        let number = self.nodes.lock().look_up(folder, name);
        self.attributes(number, found)
    }

    fn change(&self, number: INodeNo, changes: SetAttr) -> io::Result<FileAttr> {
        let open = match self.current_attributes(number)?.kind {
            FileType::Directory => {
                OpenFile::new(self.directory.open_folder(&self.path(number)?)?, None)
            }
            _ => self.open_file(number)?,
        };
        let file = &*open.file;
        changes.size.into_iter().try_for_each(|size| open.set_len(size))?;
        changes.mode.iter().try_for_each(|mode| set_mode(file, mode.bits().into()))?;
        if changes.uid.or(changes.gid).is_some() {
            std::os::unix::fs::fchown(file, changes.uid, changes.gid)?;
        }
        match changes.mtime {
            Some(TimeOrNow::SpecificTime(time)) => file.set_modified(time)?,
            Some(TimeOrNow::Now) => file.set_modified(SystemTime::now())?,
            None => {}
        }
        self.attributes(number, Found::Real(file.metadata()?))
    }

    fn remove_folder(&self, parent: INodeNo, name: &OsStr) -> io::Result<()> {
        self.directory.remove_folder(&self.path_in(parent, name)?)?;
        self.nodes.lock().remove(parent, name);
        // DROP TABLESPACE removes the databases' folders and then the mount point, which must be free by then.
        if !self.directory.is_base {
            self.filler.finish(&self.directory)?;
        }
        Ok(())
    }
}

impl fuser::Filesystem for Filesystem {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer!(reply, self.look_up(parent, name), |found| {
            reply.entry_with_ttls(&cache_time(&found), &CACHE_TIME, &found, Generation(0))
        })
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.nodes.lock().forget(ino, lookups)
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.current_attributes(ino), |found| reply
            .attr(&cache_time(&found), &found))
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        changes: SetAttr,
        _: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        answer!(reply, self.change(ino, changes), |found| reply.attr(&cache_time(&found), &found))
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let made = (self.path_in(parent, name))
            .and_then(|path| self.directory.make_folder(&path, mode.bits().into()));
        answer!(reply, made.and_then(|()| self.look_up(parent, name)), |found| {
            reply.entry(&CACHE_TIME, &found, Generation(0))
        })
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.path_in(parent, name).and_then(|it| self.directory.unlink(&it)), |()| {
            self.nodes.lock().remove(parent, name);
            reply.ok()
        })
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.remove_folder(parent, name), |()| reply.ok())
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let rename = || {
            flags.is_empty().then_some(()).ok_or(Errno::INVAL)?;
            let (from, to) = (self.path_in(parent, name)?, self.path_in(new_parent, new_name)?);
            self.filler.rename(&self.directory, &from, &to)
        };
        answer!(reply, rename(), |()| {
            self.nodes.lock().rename((parent, name), (new_parent, new_name));
            reply.ok()
        })
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        answer!(reply, self.open_file(ino), |file| reply.opened(self.add_file(ino, file), UNCACHED))
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let create = || {
            let file = self.directory.create(&self.path_in(parent, name)?, mode.bits().into())?;
            Ok((file, self.look_up(parent, name)?))
        };
        answer!(reply, create(), |(file, found)| {
            let handle = self.add_file(found.ino, file);
            reply.created(&Duration::ZERO, &found, Generation(0), handle, UNCACHED)
        })
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let read = self.file(handle).and_then(|it| self.filler.read(&it, offset, size as usize));
        answer!(reply, read, |bytes| reply.data(&bytes))
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_synchronous = flags.0.cast_unsigned() & rustix::fs::OFlags::DSYNC.bits() != 0;
        let write = self.file(handle).and_then(|file| {
            self.filler.write(&file, bytes, offset)?;
            if is_synchronous { self.filler.fsync(&file) } else { Ok(()) }
        });
        answer!(reply, write, |()| reply.written(bytes.len() as u32))
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let allocate = || {
            mode.is_empty().then_some(()).ok_or(Errno::OPNOTSUPP)?;
            let plain = rustix::fs::FallocateFlags::empty();
            Ok(rustix::fs::fallocate(&*self.file(handle)?.file, plain, offset, length)?)
        };
        answer!(reply, allocate(), |()| reply.ok())
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(reply, self.file(handle).and_then(|file| self.filler.fsync(&file)), |()| reply.ok())
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _closed = self.files.lock().remove(&handle);
        reply.ok()
    }

    fn opendir(&self, _: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        answer!(reply, self.path(ino).and_then(|it| self.directory.open_folder(&it)), |folder| {
            let (handle, entries) = (self.new_handle(), Mutex::default());
            self.folders.lock().insert(handle, Arc::new(OpenFolder { folder, entries }));
            reply.opened(handle, FopenFlags::empty())
        })
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.folder(handle).and_then(|folder| {
            if offset == 0 {
                let dots = [".", ".."].map(|it| (it.into(), rustix::fs::FileType::Directory));
                let entries = dots.into_iter().chain(self.directory.list(&self.path(ino)?)?);
                *folder.entries.lock() = entries.collect();
            }
            Ok(folder)
        });
        answer!(reply, listed, |folder| {
            let entries = folder.entries.lock();
            let rest = entries.get(offset as usize..).unwrap_or_default();
            for (next, (name, kind)) in (offset + 1..).zip(rest) {
                let kind = match kind {
                    rustix::fs::FileType::Directory => FileType::Directory,
                    rustix::fs::FileType::Symlink => FileType::Symlink,
                    _ => FileType::RegularFile,
                };
                if reply.add(UNKNOWN_INODE, next, kind, name) {
                    break;
                }
            }
            reply.ok()
        })
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let synced = self.folder(handle).and_then(|open| open.folder.sync_all());
        answer!(reply, synced.and_then(|()| self.filler.journal.sync()), |()| reply.ok())
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        let _closed = self.folders.lock().remove(&handle);
        reply.ok()
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let disk = rustix::fs::fstatvfs(&self.directory.beneath).map_err(io::Error::from);
        answer!(reply, disk, |it| reply.statfs(
            it.f_blocks,
            it.f_bfree,
            it.f_bavail,
            it.f_files,
            it.f_ffree,
            it.f_bsize as u32,
            it.f_namemax as u32,
            it.f_frsize as u32,
        ))
    }
}
