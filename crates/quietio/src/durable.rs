//! Makes files and directory entries survive a power failure. A failed fsync is never retried, because a
//! second call can succeed although the data was lost.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Creates a directory and its missing parents, durably.
pub fn create_directories(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let path = std::path::absolute(path)?;
    let parent = path.parent().unwrap_or(&path);
    create_directories(parent, mode)?;
    match fs::DirBuilder::new().mode(mode).create(&path) {
        Err(error) if !(error.kind() == io::ErrorKind::AlreadyExists && path.is_dir()) => {
            Err(error)
        }
        _ => sync_directory(&path).and_then(|()| sync_directory(parent)),
    }
}

/// Renames a file atomically, without replacing another. Returns false, and changes nothing, if `to`
/// exists.
pub fn rename_unless_present(from: &Path, to: &Path) -> io::Result<bool> {
    let result = match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks `RENAME_NOREPLACE`, but `link` also refuses to replace a file.
        Err(Errno::INVAL | Errno::NOSYS) => by_its_effect(from, to, || fs::hard_link(from, to))
            .and_then(|()| match fs::remove_file(from) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            }),
        result => result.map_err(io::Error::from),
    };
    match result {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

/// Renames a file atomically, in place of any other.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    by_its_effect(from, to, || fs::rename(from, to))
}

/// Gives the file `from` the name `to`, and succeeds if it then has that name. NFS sends a request again if the reply is
/// lost, and the second then fails because the first has succeeded.
fn by_its_effect(
    from: &Path,
    to: &Path,
    operation: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let identity = |path| fs::symlink_metadata(path).map(|it| (it.dev(), it.ino()));
    let file = identity(from)?;
    operation()
        .or_else(|error| if identity(to).is_ok_and(|it| it == file) { Ok(()) } else { Err(error) })
}

/// Whether a file is on an SMB share, where a lock keeps others from reading the file too.
pub fn is_on_smb(file: impl AsFd) -> bool {
    const SMB_MAGICS: [u32; 3] = [0x517b, 0xff53_4d42, 0xfe53_4d42];
    rustix::fs::fstatfs(file).is_ok_and(|it| SMB_MAGICS.contains(&(it.f_type as u32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_or_rename_that_nfs_has_repeated_succeeds_and_a_real_conflict_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let [from, linked, renamed, taken] =
            ["from", "linked", "renamed", "taken"].map(|it| folder.path().join(it));
        [&from, &taken].into_iter().for_each(|it| fs::write(it, "").unwrap());
        let link_twice = |to| {
            by_its_effect(&from, to, || {
                fs::hard_link(&from, to).and_then(|()| fs::hard_link(&from, to))
            })
        };
        link_twice(&linked).unwrap();
        assert_eq!(link_twice(&taken).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        by_its_effect(&from, &renamed, || {
            fs::rename(&from, &renamed).and_then(|()| fs::rename(&from, &renamed))
        })
        .unwrap();
    }
}
