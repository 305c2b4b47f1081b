//! Making a ring's file, which gets its name only when it is whole and durable.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;

use crate::device::Blocks;
use crate::format::{BLOCK_BYTES, DATA_OFFSET, Identity, RECORD_BYTES, State};
use crate::{RingId, file};

const MODE: u32 = 0o600;
const ZEROS_BYTES: u64 = 1 << 20;

/// Leaves alone a file that took the name meanwhile. The caller syncs the name.
pub fn create(path: &Path, file_bytes: u64) -> io::Result<()> {
    let mut id = RingId([0; 16]);
    getrandom::fill(&mut id.0).map_err(io::Error::other)?;
    let identity = Identity { id, file_bytes, salt: getrandom::u64().map_err(io::Error::other)? };
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    // A file with no name leaves nothing behind after a crash. Naming it needs /proc.
    match options().custom_flags(libc::O_TMPFILE).open(folder) {
        Ok(file) if file::path_of(&file).exists() => {
            fill(&file, &identity)?;
            let follow = AtFlags::SYMLINK_FOLLOW;
            match rustix::fs::linkat(CWD, file::path_of(&file), CWD, &path, follow) {
                Ok(()) | Err(Errno::EXIST) => Ok(()),
                Err(error) => Err(error.into()),
            }
        }
        _ => create_by_renaming(&path, &identity),
    }
}

fn create_by_renaming(path: &Path, identity: &Identity) -> io::Result<()> {
    let draft = path.with_file_name(format!(".ring-{}.tmp", identity.id));
    let file = options().create_new(true).open(&draft)?;
    let renamed = fill(&file, identity).and_then(|()| quietio::rename_unless_present(&draft, path));
    if !matches!(renamed, Ok(true)) {
        let _ = fs::remove_file(&draft);
    }
    renamed.map(drop)
}

fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(MODE);
    options
}

/// All that is not zero in a new ring.
pub fn first_blocks(identity: &Identity) -> Blocks {
    let mut blocks = Blocks::zeroed(DATA_OFFSET);
    let state = State::default();
    blocks[..RECORD_BYTES].copy_from_slice(&identity.encode());
    blocks[state.offset() as usize..][..RECORD_BYTES].copy_from_slice(&state.encode(identity.salt));
    blocks
}

fn fill(file: &File, identity: &Identity) -> io::Result<()> {
    // The umask may have taken the owner's rights.
    file.set_permissions(Permissions::from_mode(MODE))?;
    // Otherwise a mistaken size would fill the filesystem before it failed.
    let room = rustix::fs::fstatvfs(file)?;
    if room.f_blocks > 0 && identity.file_bytes > room.f_bfree.saturating_mul(room.f_frsize) {
        return Err(Errno::NOSPC.into());
    }
    file.set_len(identity.file_bytes)?;
    quietio::preallocate(file, 0, identity.file_bytes);
    file::try_direct(file)?;
    file.write_all_at(&first_blocks(identity), 0)?;
    // The first write to an extent that is only allocated would also have to commit the journal.
    let zeros = Blocks::zeroed(ZEROS_BYTES);
    let end = identity.file_bytes / BLOCK_BYTES * BLOCK_BYTES;
    for offset in (DATA_OFFSET..end).step_by(zeros.len()) {
        file.write_all_at(&zeros[..ZEROS_BYTES.min(end - offset) as usize], offset)?;
    }
    file.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SMALLEST_RING_BYTES;

    #[test]
    fn creation_by_renaming_replaces_nothing_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ring");
        for id in [1, 2].map(|byte| RingId([byte; 16])) {
            let identity = Identity { id, file_bytes: SMALLEST_RING_BYTES, salt: 7 };
            create_by_renaming(&path, &identity).unwrap();
            assert_eq!(crate::read(&path).unwrap().id, RingId([1; 16]));
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }
}
