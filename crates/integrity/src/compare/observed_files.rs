//! The length of each relation file as a check or a backup saw it, and which of its pages were zeros.

use std::collections::BTreeMap;
use std::ops::Range;

use pgformat::relation::{Fork, RelFileLocator, RelationFile};
use pgformat::stray::stray_segments;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

/// The length and the all-zero pages of each relation file as it was read, except for the free space and
/// visibility maps. Page numbers count from the start of their file.
#[derive(Default, Serialize, Deserialize)]
pub struct ObservedFiles(BTreeMap<RelationFile, ObservedFile>);

#[derive(Serialize, Deserialize)]
struct ObservedFile {
    pages: u32,
    zeros: Vec<Range<u32>>,
}

/// Converts a file's page count to a `u32`, capping a count that is too large. A real segment file always
/// fits, but a stray file with a relation file's name may not.
fn clamped(pages: u64) -> u32 {
    pages.try_into().unwrap_or(u32::MAX - 1)
}

impl ObservedFiles {
    /// Notes a relation file's length in pages, so that a later comparison with a backup can tell whether the
    /// file has shrunk or vanished. If the file was noted before, the earlier length stays.
    pub fn add_file(&mut self, file: RelationFile, pages: u64) {
        if !file.fork.is_map() {
            self.0.entry(file).or_insert(ObservedFile { pages: clamped(pages), zeros: Vec::new() });
        }
    }

    /// Updates the recorded relation files from a later listing of the data directory: adds the new files,
    /// removes those that have gone, and lowers the length of those that have shrunk.
    pub(crate) fn update(&mut self, later: ObservedFiles) {
        self.0.retain(|file, _| later.has(*file));
        for (file, seen) in later.0 {
            self.truncate(file, seen.pages.into());
            self.0.entry(file).or_insert(seen);
        }
    }

    pub(crate) fn forget(&mut self, file: RelationFile) {
        self.0.remove(&file);
    }

    pub(crate) fn files_with_pages(&self) -> impl Iterator<Item = RelationFile> {
        self.0.iter().filter(|(_, seen)| seen.pages > 0).map(|(file, _)| *file)
    }

    /// Lowers the recorded length of a relation file to `pages` pages, if the recorded length is greater.
    pub fn truncate(&mut self, file: RelationFile, pages: u64) {
        self.0.entry(file).and_modify(|seen| seen.pages = seen.pages.min(clamped(pages)));
    }

    /// Records that these pages of `file` are all zeros.
    pub fn add_zeros(&mut self, file: RelationFile, pages: impl Iterator<Item = u64>) {
        let Some(ObservedFile { zeros, .. }) = self.0.get_mut(&file) else { return };
        for page in pages.map(clamped) {
            match zeros.last_mut() {
                Some(run) if run.end == page => run.end += 1,
                _ => zeros.push(page..page + 1),
            }
        }
    }

    pub fn pages_of(&self, file: RelationFile) -> Option<u32> {
        self.0.get(&file).map(|seen| seen.pages)
    }

    /// The length in blocks of a relation's main fork, up to the end of its last segment file with pages.
    pub fn blocks_of(&self, relation: RelFileLocator, segment_blocks: u32) -> u32 {
        let file = |segment| RelationFile { relation, fork: Fork::Main, segment };
        let mut files = self.0.range(file(0)..=file(u32::MAX));
        let sizes = files.clone().map(|(file, seen)| (*file, seen.pages.into()));
        let strays = stray_segments(sizes, segment_blocks);
        let last = files.rfind(|(file, seen)| seen.pages > 0 && !strays.contains(file));
        last.map_or(0, |(file, seen)| {
            file.segment.saturating_mul(segment_blocks).saturating_add(seen.pages)
        })
    }

    pub(crate) fn has(&self, file: RelationFile) -> bool {
        self.0.contains_key(&file)
    }

    /// Returns whether the relation is unlogged, which is so if it has an init fork.
    pub fn is_unlogged(&self, relation: RelFileLocator) -> bool {
        self.has(RelationFile { relation, fork: Fork::Init, segment: 0 })
    }

    /// Returns the page numbers below `pages` at which the relation file was all zeros or had no page.
    pub fn zero_or_missing(&self, file: RelationFile, pages: u32) -> RoaringBitmap {
        let (size, zeros) =
            self.0.get(&file).map_or((0, &[][..]), |seen| (seen.pages, &seen.zeros));
        let mut zero_or_missing = RoaringBitmap::new();
        for run in zeros.iter().chain([&(size..pages)]) {
            zero_or_missing.insert_range(run.start..run.end.min(pages));
        }
        zero_or_missing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(number: u32) -> RelationFile {
        let relation = RelFileLocator { tablespace: 1663, database: 5, number };
        RelationFile { relation, fork: Fork::Main, segment: 0 }
    }

    #[test]
    fn zero_pages_and_pages_beyond_the_end_are_reported_up_to_the_given_length() {
        let mut files = ObservedFiles::default();
        files.add_file(file(1), 6);
        files.add_zeros(file(1), [1, 2, 4].into_iter());
        let pages = |number, length| Vec::from_iter(files.zero_or_missing(file(number), length));
        assert_eq!(pages(1, 8), [1, 2, 4, 6, 7]);
        assert_eq!(pages(1, 2), [1]);
        assert_eq!(pages(2, 2), [0, 1]);
    }

    #[test]
    fn a_later_listing_adds_removes_and_shrinks_files_but_never_grows_them() {
        let listing = |sizes: [(u32, u64); 3]| {
            let mut files = ObservedFiles::default();
            sizes.into_iter().for_each(|(number, pages)| files.add_file(file(number), pages));
            files
        };
        let mut files = listing([(1, 5), (2, 5), (3, 5)]);
        files.update(listing([(2, 3), (3, 9), (4, 1)]));
        let sizes = [1, 2, 3, 4].map(|number| files.pages_of(file(number)));
        assert_eq!(sizes, [None, Some(3), Some(5), Some(1)]);
    }
}
