//! Decides which suspect pages are corrupt.
//!
//! A page is excused only if the first record of the backup's WAL to touch it replaces it whole.
//! Replay would otherwise read the bad page, or leave it for a query to find.

use std::collections::HashMap;

use pgformat::Lsn;
use pgformat::relation::{Fork, RelationId};
use pgformat::wal::BlockReference;
use repo::CorruptFile;

use crate::copy::SuspectFile;

type Page = (RelationId, Fork, u32);

pub struct Trial {
    files: Vec<SuspectFile>,
    /// Nothing until a record touches the page, and then whether that one replaced it.
    replaced: HashMap<Page, Option<bool>>,
}

impl Trial {
    pub fn new(mut files: Vec<SuspectFile>, wal_end: Lsn) -> Self {
        let mut replaced = HashMap::new();
        for SuspectFile { file, suspects, .. } in &mut files {
            suspects.retain(|suspect| suspect.problem.still_holds(wal_end));
            replaced.extend(
                suspects.iter().map(|suspect| ((file.relation, file.fork, suspect.block), None)),
            );
        }
        Trial { files, replaced }
    }

    pub fn has_suspects(&self) -> bool {
        !self.replaced.is_empty()
    }

    /// References must come in WAL order.
    pub fn hear(&mut self, reference: &BlockReference) {
        if let Some(first @ None) =
            self.replaced.get_mut(&(reference.relation, reference.fork, reference.block))
        {
            *first = Some(reference.replaces_page);
        }
    }

    pub fn excused_pages(&self) -> u64 {
        self.replaced.values().filter(|&&replaced| replaced == Some(true)).count() as u64
    }

    /// The files with corrupt pages, not yet named, each with its relation.
    pub fn corrupt_files(self) -> Vec<(RelationId, CorruptFile)> {
        let convict = |SuspectFile { path, file, mut suspects }| {
            suspects.retain(|suspect| {
                self.replaced[&(file.relation, file.fork, suspect.block)] != Some(true)
            });
            let problem = suspects.first()?.problem.to_string();
            let runs =
                suspects.chunk_by(|left, right| left.block.checked_add(1) == Some(right.block));
            let blocks = runs.map(|run| (run[0].block, run[run.len() - 1].block)).collect();
            Some((
                file.relation,
                CorruptFile {
                    path,
                    database: None,
                    relation: None,
                    fork: file.fork,
                    blocks,
                    problem,
                },
            ))
        };
        self.files.into_iter().filter_map(convict).collect()
    }
}

#[cfg(test)]
mod tests {
    use pgformat::page::Fault;
    use pgformat::relation::RelationFile;

    use super::*;
    use crate::pages::{Problem, Suspect};

    const BAD: Problem = Problem::Page(Fault::Header);

    fn relation_file(path: &str) -> RelationFile {
        RelationFile::parse(path.as_bytes()).unwrap()
    }

    fn suspects(path: &str, problem: Problem, blocks: &[u32]) -> SuspectFile {
        let suspects = blocks.iter().map(|&block| Suspect { block, problem }).collect();
        SuspectFile { path: path.into(), file: relation_file(path), suspects }
    }

    fn hear(trial: &mut Trial, path: &str, block: u32, replaces_page: bool) {
        let RelationFile { relation, fork, .. } = relation_file(path);
        trial.hear(&BlockReference { relation, fork, block, replaces_page });
    }

    fn convicted(trial: Trial) -> Vec<Vec<(u32, u32)>> {
        trial.corrupt_files().into_iter().map(|(_, file)| file.blocks).collect()
    }

    #[test]
    fn only_the_first_record_to_touch_a_page_can_excuse_it() {
        let mut trial = Trial::new(vec![suspects("base/5/9", BAD, &[10, 20, 30])], Lsn(0));
        for (block, replaces_page) in [(10, true), (20, false), (10, false), (20, true)] {
            hear(&mut trial, "base/5/9", block, replaces_page);
        }
        assert_eq!(trial.excused_pages(), 1);
        assert_eq!(convicted(trial), [[(20, 20), (30, 30)]]);
    }

    #[test]
    fn an_image_of_another_page_excuses_nothing() {
        let mut trial = Trial::new(vec![suspects("base/5/9", BAD, &[1])], Lsn(0));
        hear(&mut trial, "base/5/9", 2, true);
        for path in ["base/5/9_vm", "base/5/8", "base/6/9", "pg_tblspc/7/PG_18_202506291/5/9"] {
            hear(&mut trial, path, 1, true);
        }
        assert_eq!(trial.excused_pages(), 0);
        assert_eq!(convicted(trial), [[(1, 1)]]);
    }

    #[test]
    fn corrupt_pages_are_reported_by_file_in_runs() {
        let files = vec![
            suspects("base/5/8", BAD, &[0]),
            suspects("base/5/9_fsm", Problem::CutShort, &[1, 2, 3, 4, 5, 7, u32::MAX]),
        ];
        let mut trial = Trial::new(files, Lsn(0));
        hear(&mut trial, "base/5/8", 0, true);
        hear(&mut trial, "base/5/9_fsm", 3, true);
        let file = CorruptFile {
            path: "base/5/9_fsm".into(),
            database: None,
            relation: None,
            fork: Fork::FreeSpace,
            blocks: vec![(1, 2), (4, 5), (7, 7), (u32::MAX, u32::MAX)],
            problem: Problem::CutShort.to_string(),
        };
        assert_eq!(trial.corrupt_files(), [(relation_file("base/5/9").relation, file)]);
    }

    #[test]
    fn an_lsn_that_the_wal_caught_up_with_is_no_longer_suspect() {
        let ahead = || vec![suspects("base/5/9", Problem::FutureLsn(Lsn(1 << 40)), &[3])];
        let caught_up = Trial::new(ahead(), Lsn(1 << 40));
        assert!(!caught_up.has_suspects() && convicted(caught_up).is_empty());
        let still_ahead = Trial::new(ahead(), Lsn(1 << 30));
        assert!(still_ahead.has_suspects());
        assert_eq!(convicted(still_ahead), [[(3, 3)]]);
    }
}
