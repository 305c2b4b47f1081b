//! The backup's files in the filling directories, which the filler reads by number.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use pgformat::RawPath;
use quietio::{BufferPool, FileRange, Result};
use repo::{BackupReader, Content, Entry, EntryTable, Listing, RangeReader, StoredFile};

const CACHED_FILES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(super) struct BackupFiles<'a> {
    pub backup: BackupReader<'a>,
    pub entries: EntryTable,
    /// The files that were last fetched from. Preparing all would double the memory for a million.
    prepared: Mutex<LruCache<u32, Arc<StoredFile>>>,
}

impl<'a> BackupFiles<'a> {
    pub fn read(backup: BackupReader<'a>) -> Result<Self> {
        let is_filled = |entry: &Entry| {
            entry.content != Content::Directory
                && filler::split_path(entry.path.as_path()).is_some()
        };
        let entries =
            backup.entries(Listing::Files)?.filter(|it| it.as_ref().map_or(true, is_filled));
        let (entries, prepared) =
            (entries.collect::<repo::Result<_>>()?, LruCache::new(CACHED_FILES));
        Ok(BackupFiles { backup, entries, prepared: prepared.into() })
    }

    pub fn paths_and_sizes(&self) -> impl Iterator<Item = (RawPath, u64)> {
        self.entries.iter().map(|entry| (entry.size(), entry.path)).map(|(size, path)| (path, size))
    }

    pub fn source(&self, pool: &BufferPool) -> impl filler::Source {
        Source { files: self, reader: self.backup.range_reader(pool) }
    }
}

struct Source<'f, 'a> {
    files: &'f BackupFiles<'a>,
    reader: RangeReader<'a>,
}

impl filler::Source for Source<'_, '_> {
    fn read(&mut self, number: u32, wanted: FileRange) -> Result<(FileRange, &[u8])> {
        let prepare = || Arc::new(StoredFile::new(self.files.entries.get(number as usize)));
        let mut prepared = self.files.prepared.lock().expect("poisoned mutex");
        let file = Arc::clone(prepared.get_or_insert(number, prepare));
        drop(prepared);
        let range = file.widen_to_extents(wanted);
        Ok((range, self.reader.read_at(&file, range)?))
    }
}
