//! The pages of one fork that may be damaged, and the relation that they belong to.

use std::collections::BTreeMap;
use std::path::Path;

use cluster::{Catalog, Relation};
use integrity::{Finding, Problem};
use pgformat::catalog::{FirstNormalObjectId, RELMAPPER_FILENAME, mappings};
use pgformat::relation::{Fork, RelFileLocator, RelationFile};
use roaring::RoaringBitmap;

use super::job::Job;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RelationFork {
    pub relation: RelFileLocator,
    pub fork: Fork,
}

impl RelationFork {
    pub fn of(file: RelationFile) -> Self {
        RelationFork { relation: file.relation, fork: file.fork }
    }

    pub fn segment(self, segment: u32) -> RelationFile {
        RelationFile { relation: self.relation, fork: self.fork, segment }
    }
}

/// What the catalogs say about a damaged file. A field is `None` if they cannot be read, or lack the object.
#[derive(Clone, Default)]
pub struct Owner {
    pub database: Option<String>,
    pub relation: Option<Relation>,
    /// If the relation is an index or a TOAST table, the table that it belongs to.
    pub table: Option<Relation>,
    /// The relation's OID, which for a catalog is known even without pg_class.
    pub(super) oid: Option<u32>,
    pub(super) relam: Option<u32>,
    /// Whether up-to-date catalogs have no relation with this file.
    pub(super) is_orphan: bool,
}

impl Owner {
    pub(super) fn of(job: &Job<'_>, storage: RelFileLocator, catalog: &mut Catalog<'_>) -> Self {
        let database = catalog.database_name(storage.database);
        let relations = catalog.relations(storage.database);
        let relation = relations.and_then(|all| all.stored_in(storage));
        let known = relations.zip(relation);
        let catalog_oid = || {
            let path =
                job.files.path_of(RelationFile { relation: storage, fork: Fork::Main, segment: 0 });
            let map =
                job.cluster.directory().read(&Path::new(&path).with_file_name(RELMAPPER_FILENAME));
            let mapped =
                mappings(&map.unwrap_or_default()).find(|(_, number)| *number == storage.number);
            mapped
                .map(|(oid, _)| oid)
                .or((storage.number < FirstNormalObjectId).then_some(storage.number))
        };
        let oid = relation.map(|it| it.oid).or_else(catalog_oid);
        let is_current =
            relations.is_some_and(|all| all.is_from_server || job.cluster.has_current_catalogs());
        Owner {
            database,
            relation: relation.cloned(),
            table: known
                .filter(|(_, it)| b"it".contains(&it.kind))
                .and_then(|(all, it)| all.owner_of(it))
                .cloned(),
            oid,
            relam: known.and_then(|(all, it)| all.state_of(it)).map(|state| state.relam),
            is_orphan: is_current && oid.is_none(),
        }
    }

    pub(super) fn may_be_catalog(&self) -> bool {
        self.oid.is_none_or(|oid| oid < FirstNormalObjectId)
    }
}

/// The blocks of one fork that a repair must look at.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Suspects {
    /// The blocks that the check or the WAL shows to be damaged, or possibly so.
    pub reported: RoaringBitmap,
    /// The reported blocks and, if any of those is zeros or missing, all others that are.
    pub damaged: RoaringBitmap,
    /// If a file is missing or too short, the length of the fork on disk. Every later block is a suspect, since a
    /// process that still has a deleted file open can add pages to it.
    pub missing_from: Option<u32>,
    /// The blocks that the server has taken for unused since the backup. They were lost if they were in use.
    pub reused: RoaringBitmap,
    pub with_future_lsn: RoaringBitmap,
}

pub(super) type AllSuspects = BTreeMap<RelationFork, Suspects>;

impl Suspects {
    pub fn of_findings(job: &Job<'_>, findings: &[Finding]) -> AllSuspects {
        let mut all = AllSuspects::new();
        for Finding { bad_range, .. } in findings {
            let fork = RelationFork::of(bad_range.file);
            let suspects = all.entry(fork).or_default();
            let blocks = bad_range.first_block..=bad_range.last_block;
            match bad_range.problem {
                Problem::FutureLsn if !fork.fork.is_map() => {
                    suspects.with_future_lsn.insert_range(blocks)
                }
                _ => suspects.reported.insert_range(blocks),
            };
            if bad_range.problem == Problem::CutShort {
                suspects.missing_from = Some(bad_range.first_block);
            }
        }
        all.iter_mut().for_each(|(fork, suspects)| suspects.add_other_losses(job, *fork));
        all
    }

    /// Adds the blocks that the WAL shows to be `lost` or `reused`.
    pub fn add(
        &mut self,
        job: &Job<'_>,
        fork: RelationFork,
        lost: RoaringBitmap,
        reused: &RoaringBitmap,
    ) {
        let is_new = |block: &u32| !self.contains(*block);
        let (new_losses, new_reuses) =
            (lost.iter().any(|it| is_new(&it)), Vec::from_iter(reused.iter().filter(is_new)));
        self.reused.extend(new_reuses);
        if new_losses {
            self.reported |= lost;
            self.add_other_losses(job, fork);
        }
    }

    /// A check reports only the lost pages that the backup has, and the WAL shows only those from before the last
    /// checkpoint. The same fault may have taken later ones.
    fn add_other_losses(&mut self, job: &Job<'_>, fork: RelationFork) {
        self.damaged |= &self.reported;
        let Some(last) = self.damaged.max().filter(|_| !fork.fork.is_map()) else { return };
        let (observed, segment_blocks) = (job.observed_files, job.cluster.control.segment_blocks);
        let length = match fork.fork {
            Fork::Main => observed.blocks_of(fork.relation, segment_blocks),
            _ => observed.pages_of(fork.segment(0)).unwrap_or(0),
        };
        let is_missing = |block: u32| {
            block % segment_blocks
                >= observed.pages_of(fork.segment(block / segment_blocks)).unwrap_or(0)
        };
        if self.damaged.iter().any(is_missing) {
            self.missing_from = Some(length);
        }
        let absent = zero_or_missing(job, fork, length.max(last.saturating_add(1)));
        if self.missing_from.is_some() || !absent.is_disjoint(&self.damaged) {
            self.damaged |= absent;
        }
    }

    pub fn contains(&self, block: u32) -> bool {
        self.damaged.contains(block)
            || self.reused.contains(block)
            || self.missing_from.is_some_and(|it| block >= it)
    }

    /// The suspects among the first `length` blocks, without the reused ones.
    pub fn damaged_below(&self, length: u32) -> RoaringBitmap {
        let mut blocks = self.damaged.clone();
        blocks.insert_range(self.missing_from.unwrap_or(length).min(length)..length);
        blocks.remove_range(length..);
        blocks
    }
}

/// The blocks below `length` that the check saw as zeros, or did not see.
pub(super) fn zero_or_missing(job: &Job<'_>, fork: RelationFork, length: u32) -> RoaringBitmap {
    let segment_blocks = job.cluster.control.segment_blocks;
    let of_segment = |segment: u32| {
        let first = segment * segment_blocks;
        let pages = job
            .observed_files
            .zero_or_missing(fork.segment(segment), segment_blocks.min(length - first));
        pages.into_iter().map(move |page| first + page)
    };
    (0..length.div_ceil(segment_blocks)).flat_map(of_segment).collect()
}
