//! Works out, from the journal and the staging folders, what an earlier filler has left to do. A new fill is one
//! whose journal is empty.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use quietio::{BLOCK_BYTES, BlockSet, Digest, FRAME_BLOCKS};
use rustix::fs::{AtFlags, OFlags};

use crate::descriptor::{list, open_at, open_folder};
use crate::directory::{Directory, Names, key_of, partial_name};
use crate::journal::{Record, forget_cached};
use crate::partial_file::PartialFile;

/// What the journal says.
#[derive(Default)]
pub(crate) struct History {
    pub done_files: HashSet<u32>,
    pub done_directories: HashSet<u32>,
    partial: HashMap<u32, FileHistory>,
}

#[derive(Default)]
struct FileHistory {
    /// The synced blocks of each frame.
    synced: BTreeMap<u64, BlockSet>,
    truncated_to: Option<u64>,
    /// For each block that is not synced, the digests of what the server has written there.
    written: BTreeMap<u64, Vec<Digest>>,
}

impl FileHistory {
    /// Whether the file's name and size are known to have been made durable.
    fn is_durable(&self) -> bool {
        !self.synced.is_empty() || self.truncated_to.is_some()
    }
}

impl History {
    pub fn add(&mut self, record: Record) {
        match record {
            Record::Synced { file, frame, blocks } => {
                let file = self.partial.entry(file).or_default();
                *file.synced.entry(frame).or_default() |= blocks;
                let first = frame.saturating_mul(FRAME_BLOCKS as u64);
                blocks.iter().for_each(|it| drop(file.written.remove(&(first | it as u64))));
            }
            Record::Written { file, block, digest } => {
                self.partial.entry(file).or_default().written.entry(block).or_default().push(digest)
            }
            Record::Truncated { file, size } => {
                self.partial.entry(file).or_default().truncated_to = Some(size)
            }
            Record::Done { file } => {
                self.partial.remove(&file);
                self.done_files.insert(file);
            }
            Record::DirectoryDone { directory } => drop(self.done_directories.insert(directory)),
        }
    }
}

impl Directory {
    /// `self.names` must list as unfilled each of the backup's files that the journal does not say is done.
    pub(crate) fn resume(&self, history: &mut History) -> io::Result<()> {
        let (names, folder) = (&mut *self.names.lock(), &self.partial_folder.folder);
        self.forget_whole_files(names)?;
        let mut created = HashSet::<_>::from_iter(list(folder)?.into_iter().map(|(name, _)| name));
        for (path, &(size, number)) in &names.unfilled {
            let file = history.partial.remove(&number).unwrap_or_default();
            if !created.is_empty() && created.remove(&partial_name(number)) {
                names.partial.insert(path.clone(), self.resume_file(number, size, file)?);
            } else if file.is_durable() {
                let path = OsStr::from_bytes(path);
                let problem = format!("{path:?}, which the server may have changed, has vanished");
                return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
            } else {
                names.uncreated_bytes += size;
            }
        }
        created.iter().try_for_each(|name| rustix::fs::unlinkat(folder, name, AtFlags::empty()))?;
        self.partial_folder.journal.sync()
    }

    /// Takes for done the files that are among the whole ones, although the journal does not say so.
    fn forget_whole_files(&self, names: &mut Names) -> io::Result<()> {
        let parent = |path: &[u8]| path.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        let mut folders = BTreeSet::<Box<[u8]>>::new();
        for path in names.unfilled.keys() {
            if !folders.contains(&path[..parent(path)]) {
                folders.insert(path[..parent(path)].into());
            }
        }
        for path in folders.iter().map(|it| Path::new(OsStr::from_bytes(it))) {
            let folder = open_folder(&names.whole, path)?;
            let found = list(&folder)?.into_iter().map(|(name, _)| path.join(name));
            let done = found.filter_map(|path| names.unfilled.remove(key_of(&path)));
            let records = Vec::from_iter(done.map(|(_, file)| Record::Done { file }));
            if !records.is_empty() {
                folder.sync_all()?;
                self.partial_folder.journal.append(&records)?;
            }
        }
        Ok(())
    }

    fn resume_file(
        &self,
        number: u32,
        backup_size: u64,
        history: FileHistory,
    ) -> io::Result<Arc<PartialFile>> {
        let file = open_at(&self.partial_folder.folder, &partial_name(number), OFlags::RDWR)?;
        forget_cached(&file)?;
        let partial = PartialFile::new(number, backup_size, Arc::clone(&self.partial_folder));
        let (size, limit) = (file.metadata()?.len(), history.truncated_to.unwrap_or(backup_size));
        partial.restore_limit(limit.min(backup_size));
        for (&frame, &blocks) in &history.synced {
            partial.restore_blocks(frame, blocks, true);
        }
        for (&block, _) in history.written.iter().filter(|it| has_any_of(&file, *it.0, it.1)) {
            let (frame, block) = (block / FRAME_BLOCKS as u64, block as usize % FRAME_BLOCKS);
            partial.restore_blocks(frame, BlockSet::of(block..block + 1), false);
        }
        // A file that is too short was being truncated if its size had been durable, and else was being created.
        if size < limit && history.is_durable() {
            partial.set_len(&file, size)?;
        } else if !history.is_durable() {
            self.ownership.apply(&file, self.ownership.file_mode())?;
            file.set_len(size.max(limit))?;
        }
        Ok(Arc::new(partial))
    }
}

/// Whether a block of `file` has one of the `digests`.
fn has_any_of(file: &File, block: u64, digests: &[Digest]) -> bool {
    let mut bytes = [0; BLOCK_BYTES];
    file.read_exact_at(&mut bytes, block.saturating_mul(BLOCK_BYTES as u64)).is_ok()
        && digests.contains(&Digest::of(&bytes))
}
