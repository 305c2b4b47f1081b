//! Opens and lists what is below an open folder.
//!
//! No symbolic link is followed, since root may be the filler of folders that the server's user can change.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

pub(crate) fn open_at(folder: &File, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub(crate) fn open_folder(root: &File, path: &Path) -> io::Result<File> {
    let mut names = path.iter();
    let first = open_at(root, names.next().unwrap_or(".".as_ref()), OFlags::DIRECTORY)?;
    names.try_fold(first, |folder, name| open_at(&folder, name, OFlags::DIRECTORY))
}

/// Returns the open folder that contains `path`, and the last component. The empty path is `root` itself.
pub(crate) fn open_parent<'p>(root: &File, path: &'p Path) -> io::Result<(File, &'p OsStr)> {
    let folder = open_folder(root, path.parent().unwrap_or(path))?;
    Ok((folder, path.file_name().unwrap_or(".".as_ref())))
}

pub(crate) fn list(folder: &File) -> io::Result<Vec<(OsString, FileType)>> {
    // The descriptor is duplicated, since the folder's mode may no longer let it be opened.
    let (mut entries, mut stream) = (Vec::new(), Dir::new(folder.try_clone()?)?);
    stream.rewind();
    for entry in stream {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = match entry.file_type() {
            FileType::Unknown => FileType::from_raw_mode(
                rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
            ),
            kind => kind,
        };
        entries.extend((name != "." && name != "..").then(|| (name.to_owned(), kind)));
    }
    Ok(entries)
}

/// The owner and the mode of a filling directory, from which those of new files and folders follow.
#[derive(Clone, Copy)]
pub(crate) struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub folder_mode: u32,
}

impl Ownership {
    pub fn of(folder: &File) -> io::Result<Self> {
        let found = folder.metadata()?;
        Ok(Ownership { uid: found.uid(), gid: found.gid(), folder_mode: found.mode() & 0o750 })
    }

    pub fn file_mode(self) -> u32 {
        self.folder_mode & 0o640
    }

    pub fn apply(self, file: &File, mode: u32) -> io::Result<()> {
        if rustix::process::geteuid().is_root() {
            fchown(file, Some(self.uid), Some(self.gid))?;
        }
        set_mode(file, mode)
    }
}

pub(crate) fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fchmod(file, Mode::from_raw_mode(mode & 0o777))?)
}
