//! Reads and writes the files of the data directory, always as its owner.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use integrity::CheckedCluster;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use pgformat::control::ControlFile;
use pgformat::page;
use pgformat::relation::RelationFile;
use quietio::{Error, Result};

use super::damage::RelationFork;

/// The folder of the data directory that has the damaged bytes, and the list of indexes to rebuild.
pub(super) const REPAIR_FOLDER: &str = "pgquiet_repair";
/// The name under which a segment is built. PostgreSQL's tools skip files with this prefix, and the extension
/// expects this name.
const NEW_FILE_NAME: &str = "pgsql_tmp_pgquiet_repair";

pub(super) struct DataFiles {
    pub directory: PathBuf,
    /// The directory's user and group, if pgquiet runs as root.
    pub owner: Option<(u32, u32)>,
    /// The directory's permissions, which say whether the group may read.
    mode: u32,
    control: ControlFile,
    version_directory: String,
}

pub(super) enum DiskPage {
    Intact(Vec<u8>),
    /// The page fails its checks. There are no bytes if the disk cannot read them.
    Bad(Vec<u8>),
    /// The file ends within the page, so the server does not see it.
    Partial(Vec<u8>),
    Zeros,
    Missing,
}

/// A segment file that is missing or too short.
pub(super) struct ShortFile {
    pub file: RelationFile,
    pub exists: bool,
    pub wanted_bytes: u64,
}

impl DataFiles {
    pub fn of(cluster: &CheckedCluster) -> Result<Self> {
        let directory = cluster.local_directory().expect("a repair should check local files");
        let directory = datadir::absolute(directory)?;
        let metadata = fs::metadata(&directory).map_err(Error::file("examine", &directory))?;
        let user = Uid::effective();
        if !user.is_root() && user.as_raw() != metadata.uid() {
            let problem = format!("{directory:?} belongs to another user");
            return Err(Error::refused(problem, "run the repair as the server's user, or as root"));
        }
        Ok(DataFiles {
            directory,
            owner: user.is_root().then_some((metadata.uid(), metadata.gid())),
            mode: metadata.mode() & 0o750,
            control: cluster.control,
            version_directory: cluster.version_directory(),
        })
    }

    /// Runs `work` with the file access of the directory's owner. New files then belong to that user, and a link
    /// that the user has made cannot lead root elsewhere.
    pub fn as_owner<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some((user, group)) = self.owner else { return work() };
        let (group, user) = (setfsgid(Gid::from_raw(group)), setfsuid(Uid::from_raw(user)));
        let outcome = work();
        setfsuid(user);
        setfsgid(group);
        outcome
    }

    /// The file's path, relative to the data directory.
    pub fn path_of(&self, file: RelationFile) -> String {
        file.path(&self.version_directory)
    }

    pub fn full_path(&self, file: RelationFile) -> PathBuf {
        self.directory.join(self.path_of(file))
    }

    /// The segment file that has a block, and the block's offset there.
    pub fn locate(&self, fork: RelationFork, block: u32) -> (RelationFile, u64) {
        let ControlFile { segment_blocks, block_size, .. } = self.control;
        (
            fork.segment(block / segment_blocks),
            u64::from(block % segment_blocks) * u64::from(block_size),
        )
    }

    pub fn read_intact(&self, fork: RelationFork, block: u32) -> Result<Option<Vec<u8>>> {
        let DiskPage::Intact(bytes) = self.read(fork, block)? else { return Ok(None) };
        Ok(Some(bytes))
    }

    pub fn read(&self, fork: RelationFork, block: u32) -> Result<DiskPage> {
        let (file, offset) = self.locate(fork, block);
        let (path, page_bytes) = (self.full_path(file), self.control.block_size as usize);
        let mut bytes = Vec::with_capacity(page_bytes);
        let read = self.as_owner(|| {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(offset))?;
            file.take(page_bytes as u64).read_to_end(&mut bytes)
        });
        Ok(match read {
            Err(error) if error.kind() == io::ErrorKind::NotFound => DiskPage::Missing,
            Err(error) if quietio::is_media_error(&error) => DiskPage::Bad(Vec::new()),
            Err(error) => return Err(Error::file("read", &path)(error)),
            Ok(0) => DiskPage::Missing,
            Ok(length) if length < page_bytes => DiskPage::Partial(bytes),
            Ok(_) if page::is_zeros(&bytes) => DiskPage::Zeros,
            Ok(_) if page::check(&bytes, block, self.control.data_checksums).is_ok() => {
                DiskPage::Intact(bytes)
            }
            Ok(_) => DiskPage::Bad(bytes),
        })
    }

    /// The files that keep a fork from having `length` blocks, last first. Mending them in that order never lets
    /// the server see a relation that seems whole and ends early.
    pub fn short_files(&self, fork: RelationFork, length: u32) -> Vec<ShortFile> {
        let ControlFile { segment_blocks, block_size, .. } = self.control;
        let if_short = |segment: u32| {
            let file = fork.segment(segment);
            let blocks = segment_blocks.min(length - segment * segment_blocks);
            let wanted_bytes = u64::from(blocks) * u64::from(block_size);
            let bytes = fs::metadata(self.full_path(file)).ok().map(|it| it.len());
            (bytes < Some(wanted_bytes)).then_some(ShortFile {
                file,
                exists: bytes.is_some(),
                wanted_bytes,
            })
        };
        (0..length.div_ceil(segment_blocks).max(1)).rev().filter_map(if_short).collect()
    }

    /// Lengthens a file of a running server with zeros. It never shortens the file by a whole page, since the
    /// server may be writing a page beyond its end.
    pub fn extend(&self, ShortFile { file, wanted_bytes, .. }: &ShortFile) -> Result<()> {
        let path = self.full_path(*file);
        let extend = || {
            let file = OpenOptions::new().read(true).write(true).open(&path)?;
            let bytes = file.metadata()?.len();
            // Without checksums, a partial page that is filled up with zeros would pass for intact.
            let partial_bytes = bytes % u64::from(self.control.block_size);
            if partial_bytes > 0 {
                file.set_len(bytes - partial_bytes)?;
                file.sync_all()?;
            }
            // SAFETY: `posix_fallocate` takes no pointers, and the file descriptor is open.
            match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, wanted_bytes.cast_signed()) }
            {
                0 => file.sync_all(),
                code => Err(io::Error::from_raw_os_error(code)),
            }
        };
        self.as_owner(extend).map_err(Error::file("extend", &path))
    }

    /// Writes a durable copy of a segment beside it, and returns the copy's path. The copy has at least
    /// `min_bytes`, and has `pages`, which come in order with their offsets, in place of the old ones.
    pub fn build_copy(
        &self,
        file: RelationFile,
        min_bytes: u64,
        mut pages: impl Iterator<Item = Result<(u64, Vec<u8>)>>,
    ) -> Result<PathBuf> {
        let path = self.full_path(file);
        let new_path = path.with_file_name(NEW_FILE_NAME);
        let failed = &Error::file("write a repaired copy of", &path);
        let old = match self.as_owner(|| File::open(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            old => Some(old.map_err(failed)?),
        };
        let mut new = &self.create(&new_path).map_err(failed)?;
        // The old bytes of a replaced page are not read, since the disk may be unable to.
        let copy_until = |mut new: &File, end: u64| {
            let (Some(mut old), start) = (old.as_ref(), new.stream_position()?) else {
                return Ok(());
            };
            old.seek(SeekFrom::Start(start))?;
            io::copy(&mut old.take(end - start), &mut new).map(drop)
        };
        let written = pages.try_for_each(|page| {
            let (offset, bytes) = page?;
            copy_until(new, offset)
                .and_then(|()| new.seek(SeekFrom::Start(offset)))
                .map_err(failed)?;
            new.write_all(&bytes).map_err(failed)
        });
        let finish = || {
            copy_until(new, u64::MAX)?;
            new.set_len(new.metadata()?.len().max(min_bytes))?;
            new.sync_all()
        };
        written.and_then(|()| finish().map_err(failed)).inspect_err(|_| self.discard(&new_path))?;
        Ok(new_path)
    }

    pub fn discard(&self, path: &Path) {
        let _ = self.as_owner(|| fs::remove_file(path));
    }

    pub fn sync(&self, file: RelationFile) -> Result<()> {
        let path = self.full_path(file);
        match self.as_owner(|| File::open(&path)?.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            synced => synced.map_err(Error::file("sync", &path)),
        }
    }

    /// Stores a file durably at `name` within the repair folder.
    pub fn keep(&self, name: &Path, bytes: &[u8]) -> Result<()> {
        let path = self.directory.join(REPAIR_FOLDER).join(name);
        let folder = path.parent().expect("a kept file should be in the repair folder");
        let keep = || {
            self.as_owner(|| quietio::create_directories(folder, self.mode))?;
            let file = self.create(&path)?;
            file.write_all_at(bytes, 0)?;
            file.sync_all()?;
            quietio::sync_directory(folder)
        };
        keep().map_err(Error::file("write", &path))
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(self.mode & 0o640);
        self.as_owner(|| options.open(path))
    }
}
