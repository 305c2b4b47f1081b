//! Reads chosen pages of a relation file from a backup.

use pgformat::page;
use quietio::{
    BLOCK_BYTES, BufferPool, Digest, FRAME_BYTES, FileRange, Result, WorkerPool, file_ranges,
};
use repo::{BackupReader, Entry, RangeReader, StoredFile};
use roaring::RoaringBitmap;

/// A reader of relation pages from one backup. Pages are numbered from the start of their segment file.
pub struct BackupPages<'a> {
    backup: BackupReader<'a>,
    page_bytes: usize,
    workers: &'a WorkerPool,
    reader: RangeReader<'a>,
}

impl<'a> BackupPages<'a> {
    pub fn new(backup: BackupReader<'a>, page_bytes: u32, workers: &'a WorkerPool) -> Self {
        let reader = backup.range_reader(&BufferPool::new(1));
        BackupPages { backup, page_bytes: page_bytes as usize, workers, reader }
    }

    /// Returns the byte ranges of a backed-up file that hold any of `pages`, each with the number of its
    /// first page.
    fn ranges_with(&self, entry: &Entry, pages: &RoaringBitmap) -> Vec<(u32, FileRange)> {
        let step = (FRAME_BYTES / self.page_bytes) as u32;
        let all = file_ranges(entry.size())
            .map(|range| ((range.offset / self.page_bytes as u64) as u32, range));
        all.filter(|&(first, _)| pages.range(first..first.saturating_add(step)).next().is_some())
            .collect()
    }

    /// Removes from `pages` the pages that are all zeros in the backup, judging by the hashes that the backup
    /// stores for its blocks.
    pub fn drop_zeros(&self, entry: &Entry, pages: &mut RoaringBitmap) -> Result<()> {
        let zeros = Digest::of(&[0; BLOCK_BYTES]);
        self.drop_matching(entry, pages, |_| zeros)
    }

    /// Filters a set of page numbers without reading the pages: removes each page whose hash, as stored in
    /// the backup, equals `unwanted(page number)`.
    pub fn drop_matching(
        &self,
        entry: &Entry,
        pages: &mut RoaringBitmap,
        unwanted: impl Fn(u32) -> Digest,
    ) -> Result<()> {
        if self.page_bytes != BLOCK_BYTES || pages.is_empty() {
            return Ok(());
        }
        let file = StoredFile::new(entry.clone());
        for (first, range) in self.ranges_with(entry, pages) {
            for (index, digest) in (first..).zip(self.backup.digests(&file, range)?) {
                if pages.contains(index) && digest == unwanted(index) {
                    pages.remove(index);
                }
            }
        }
        Ok(())
    }

    /// Reads `pages` of a file from the backup, and calls `visit` with each page's number and bytes. Pages
    /// that are all zeros or incomplete are skipped.
    pub fn visit(
        &mut self,
        entry: &Entry,
        pages: &RoaringBitmap,
        mut visit: impl FnMut(u32, &[u8]),
    ) -> Result<()> {
        let file = StoredFile::new(entry.clone());
        for (first, range) in self.ranges_with(entry, pages) {
            self.workers.pacer.throttle(range.length as u64)?;
            let bytes = self.reader.read_at(&file, range)?;
            for (index, page) in (first..).zip(bytes.chunks_exact(self.page_bytes)) {
                if pages.contains(index) && !page::is_zeros(page) {
                    visit(index, page);
                }
            }
        }
        Ok(())
    }
}
