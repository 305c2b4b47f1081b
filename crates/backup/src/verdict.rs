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
