//! Learns from the WAL which pages each relation should have, and what the server has done that could rest on the
//! loss of one.

use std::collections::{HashMap, HashSet};

use pgformat::catalog::{self, PgClass};
use pgformat::relation::{Fork, RelFileLocator, RelationFile};
use pgformat::wal::{Record, RowChange};
use pgformat::{Lsn, Major};
use roaring::RoaringBitmap;

use super::damage::RelationFork;

/// What the backup and the WAL since say about one fork.
#[derive(Clone, Default)]
pub(super) struct ForkHistory {
    /// The blocks that the backup has or that the WAL names, and that have not been cut off since.
    pub blocks: RoaringBitmap,
    /// The blocks that the WAL names before the last checkpoint, which must therefore be on disk.
    pub flushed: RoaringBitmap,
    /// The blocks that the server has initialized anew, or that VACUUM has cut off.
    pub reused: RoaringBitmap,
    pub created_at: Lsn,
    pub is_dropped: bool,
    /// The newest transaction that has written to the fork, or zero.
    newest_xid: u32,
}

impl ForkHistory {
    pub fn length(&self) -> u32 {
        self.blocks.max().map_or(0, |last| last + 1)
    }
}

/// A table's `relfrozenxid` and `relminmxid` as VACUUM last set them.
#[derive(Clone, Copy)]
pub(super) struct FreezeLimits {
    pub relfrozenxid: u32,
    pub relminmxid: u32,
    /// The WAL record before the one that set them.
    pub set_after: Lsn,
}

/// A CREATE DATABASE or ALTER DATABASE that copied a directory, whose pages are then not in the WAL.
#[derive(Clone, Copy)]
pub(super) struct DirectoryCopy {
    pub lsn: Lsn,
    pub new: RelFileLocator,
    pub source: RelFileLocator,
}

pub(super) struct Survey {
    major: Major,
    flushed_lsn: Lsn,
    /// The relfilenodes to follow, or `None` for all. The database is left open, since a copied relation keeps its
    /// relfilenode.
    numbers: Option<HashSet<u32>>,
    pub forks: HashMap<RelationFork, ForkHistory>,
    pub copies: Vec<DirectoryCopy>,
    /// By the OIDs of the database, which is zero for a shared catalog, and of the table.
    pub freeze_limits: HashMap<(u32, u32), FreezeLimits>,
    /// When VACUUM last changed each table.
    pub vacuumed_at: HashMap<RelFileLocator, Lsn>,
    pub minimal_wal_level: Option<Lsn>,
    /// The end of the last record of an extension's own kind, which may have changed any page.
    pub last_unknown_record: Option<Lsn>,
}

/// The directory that holds a relation, as WAL records name it.
pub(super) fn directory_of(relation: RelFileLocator) -> RelFileLocator {
    RelFileLocator { number: 0, ..relation }
}

impl Survey {
    pub fn new(major: Major, flushed_lsn: Lsn, numbers: Option<HashSet<u32>>) -> Self {
        let (forks, copies, freeze_limits, vacuumed_at) = Default::default();
        Survey {
            major,
            flushed_lsn,
            numbers,
            forks,
            copies,
            freeze_limits,
            vacuumed_at,
            minimal_wal_level: None,
            last_unknown_record: None,
        }
    }

    fn history_of(&mut self, relation: RelFileLocator, fork: Fork) -> Option<&mut ForkHistory> {
        let is_followed =
            !fork.is_map() && self.numbers.as_ref().is_none_or(|it| it.contains(&relation.number));
        is_followed.then(|| self.forks.entry(RelationFork { relation, fork }).or_default())
    }

    /// Notes that the backup has these blocks in a file.
    pub fn add_backup_file(&mut self, file: RelationFile, blocks: std::ops::Range<u32>) {
        if let Some(history) = self.history_of(file.relation, file.fork) {
            history.blocks.insert_range(blocks);
        }
    }

    /// Whether the record is a truncation by VACUUM. The only other kind is a TRUNCATE by the transaction that
    /// created the file, which no other transaction can have written to. Call this before [`Self::add`].
    pub fn is_vacuum_truncation(&self, record: &Record<'_>) -> bool {
        record.truncation().is_some_and(|(relation, length)| {
            let newest_xid = self
                .forks
                .get(&RelationFork { relation, fork: Fork::Main })
                .map_or(0, |it| it.newest_xid);
            length > 0 || newest_xid == 0 || catalog::precedes(newest_xid, record.xl_xid)
        })
    }

    pub fn add(&mut self, record: &Record<'_>) {
        if !record.is_known() {
            self.last_unknown_record = Some(record.end);
        }
        let Some(first) = record.blocks().first() else { return self.add_file_changes(record) };
        if record.is_heap_vacuum() {
            self.vacuumed_at.insert(first.relation, record.lsn);
        } else if first.relation.database != 0
            && let Some(class) = self.pg_class_row(record)
        {
            let PgClass { relfrozenxid, relminmxid, .. } = class;
            let key = (if class.relisshared { 0 } else { first.relation.database }, class.oid);
            let limits = FreezeLimits { relfrozenxid, relminmxid, set_after: record.xl_prev };
            self.freeze_limits.extend((relfrozenxid != 0).then_some((key, limits)));
        }
        let is_flushed = record.end <= self.flushed_lsn;
        for block in record.blocks() {
            let Some(history) = self.history_of(block.relation, block.fork) else { continue };
            if !history.blocks.insert(block.block)
                && block.replaces_page
                && record.takes_as_unused(block)
            {
                history.reused.insert(block.block);
            }
            if is_flushed {
                history.flushed.insert(block.block);
            }
            if record.xl_xid != 0
                && (history.newest_xid == 0 || catalog::precedes(history.newest_xid, record.xl_xid))
            {
                history.newest_xid = record.xl_xid;
            }
        }
    }

    /// The row that an in-place update writes. Within a database, only pg_class gets those.
    fn pg_class_row(&self, record: &Record<'_>) -> Option<PgClass> {
        let RowChange::Inplace { row: (_, offnum) } = record.row_change()? else { return None };
        let in_image = || {
            Some(catalog::rows_of(&record.page_image(0)?).find(|(it, _)| *it == offnum)?.1.to_vec())
        };
        PgClass::parse(&record.new_row(None).or_else(in_image)?, self.major)
    }

    fn add_file_changes(&mut self, record: &Record<'_>) {
        if record.sets_minimal_wal_level() {
            self.minimal_wal_level.get_or_insert(record.lsn);
        }
        let is_by_vacuum = self.is_vacuum_truncation(record);
        if let Some((relation, length)) = record.truncation() {
            let Some(history) = self.history_of(relation, Fork::Main) else { return };
            if is_by_vacuum {
                history.reused.extend(history.blocks.range(length..));
            }
            history.blocks.remove_range(length..);
            history.flushed.remove_range(length..);
        } else if let Some(relation) = record.created_relation() {
            if let Some(history) = self.history_of(relation, Fork::Main) {
                *history = ForkHistory { created_at: record.end, ..ForkHistory::default() };
            }
        } else {
            record.limit_blocks(|dropped, _| self.add_drop(dropped));
        }
        if let Some((new, source)) = record.copied_directory() {
            self.copies.push(DirectoryCopy { lsn: record.lsn, new, source });
            let sources =
                self.forks.iter().filter(|(fork, _)| directory_of(fork.relation) == source);
            let copies = Vec::from_iter(sources.map(|(fork, history)| {
                let relation = RelFileLocator { number: fork.relation.number, ..new };
                (
                    RelationFork { relation, ..*fork },
                    ForkHistory { created_at: record.end, ..history.clone() },
                )
            }));
            self.forks.extend(copies);
        }
    }

    /// Notes that a relation has gone, or with the relfilenode 0, all of a directory.
    fn add_drop(&mut self, relation: RelFileLocator) {
        let dropped = ForkHistory { is_dropped: true, ..ForkHistory::default() };
        if relation.number == 0 {
            let inside =
                self.forks.iter_mut().filter(|(fork, _)| directory_of(fork.relation) == relation);
            return inside.for_each(|(_, history)| *history = dropped.clone());
        }
        for fork in [Fork::Main, Fork::Init] {
            self.forks
                .entry(RelationFork { relation, fork })
                .and_modify(|it| *it = dropped.clone());
        }
    }
}
