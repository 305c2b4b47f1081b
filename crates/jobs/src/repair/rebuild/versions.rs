//! Follows the suspect pages of one fork through the WAL.

use std::collections::BTreeMap;
use std::ops::Range;

use pgformat::relation::RelFileLocator;
use pgformat::wal::{BlockReference, Record};
use pgformat::{Lsn, catalog};
use quietio::Result;

use crate::repair::Refusal;
use crate::repair::damage::{RelationFork, Suspects};
use crate::repair::replay::Replayer;
use crate::repair::survey::{DirectoryCopy, directory_of};

/// What the rebuilding of a page starts from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::repair) enum Source {
    /// Nothing has been written to the block.
    #[default]
    Unused,
    Backup,
    /// The record that ends at this LSN has an image of the page, or initializes it.
    Wal(Lsn),
    /// The page was already corrupt or lost when the backup was taken.
    CorruptInBackup,
    /// The backup's page cannot be read, is torn, or is too new.
    Unknown,
}

/// The contents of a block between two events that discard them, such as a truncation.
#[derive(Clone, Copy, Default)]
pub(in crate::repair) struct Version {
    /// How many versions of the block came before. Each has a scratch relation of its own, so that all survive.
    pub number: usize,
    pub source: Source,
    /// The end of the last record that was applied.
    pub lsn: Lsn,
    /// Whether a later record was left for the cluster's own recovery to apply.
    pub is_behind: bool,
}

/// A version that the server discarded because it took the page for unused.
pub(in crate::repair) struct DiscardedVersion {
    pub block: u32,
    pub version: Version,
    /// The refusal that follows if the page was in use after all.
    pub cause: Refusal,
    /// The WAL record before the one that discarded the page.
    pub xl_prev: Lsn,
    pub lsn: Lsn,
    /// The transaction that discarded the page, if it emptied the whole relation.
    emptied_by: Option<u32>,
}

impl DiscardedVersion {
    /// Whether the transaction that wrote a row of this heap page also emptied the relation, as a TRUNCATE of a new
    /// table does. VACUUM's transaction is newer than every row that it finds.
    pub fn is_by_writer_of(&self, page: &[u8]) -> bool {
        self.emptied_by.is_some_and(|xid| {
            catalog::unfrozen_ids(page).0.iter().any(|&it| !catalog::precedes(it, xid))
        })
    }
}

pub(in crate::repair) struct ForkVersions {
    pub fork: RelationFork,
    pub suspects: Suspects,
    /// The relation that had these pages in each range of the WAL, newest first. There are several if its database
    /// was copied.
    pub names: Vec<(RelFileLocator, Range<Lsn>)>,
    pub current: BTreeMap<u32, Version>,
    pub discarded: Vec<DiscardedVersion>,
    /// The scratch relation of each version number.
    pub scratch_relations: Vec<u32>,
    /// The scratch server's LSN of the last record that was queued for this fork.
    pub last_queued: Lsn,
}

impl ForkVersions {
    pub fn new(
        fork: RelationFork,
        suspects: Suspects,
        copies: &[DirectoryCopy],
        replayer: &mut Replayer<'_>,
    ) -> Self {
        let (mut names, mut name, mut until) = (Vec::new(), fork.relation, Lsn(u64::MAX));
        for copy in copies.iter().rev() {
            if copy.new == directory_of(name) {
                names.push((name, copy.lsn..until));
                (name, until) = (RelFileLocator { number: name.number, ..copy.source }, copy.lsn);
            }
        }
        names.push((name, Lsn(0)..until));
        let (current, discarded, last_queued) = Default::default();
        ForkVersions {
            fork,
            suspects,
            names,
            current,
            discarded,
            scratch_relations: vec![replayer.new_relation()],
            last_queued,
        }
    }

    /// The relation that has these pages when `record` is written. `None` for the record that copies them.
    pub fn name_at(&self, record: &Record<'_>) -> Option<RelFileLocator> {
        let is_current =
            |(_, lsns): &&(_, Range<Lsn>)| lsns.start < record.lsn && record.lsn < lsns.end;
        self.names.iter().find(is_current).map(|(name, _)| *name)
    }

    /// Queues the record for replay if it changes a suspect page, and returns the scratch server's LSN for it. A
    /// record that ends after `target` is applied only to a page that another such record has overwritten. One that
    /// `is_optional` is applied only to a page that cannot be rebuilt without it.
    pub fn apply(
        &mut self,
        record: &Record<'_>,
        is_optional: bool,
        target: Lsn,
        replayer: &mut Replayer<'_>,
    ) -> Result<Option<Lsn>> {
        let (name, mut relations) = (self.name_at(record), Vec::new());
        let is_ours = |it: &&BlockReference| (Some(it.relation), it.fork) == (name, self.fork.fork);
        for block in
            record.blocks().iter().filter(is_ours).filter(|it| self.suspects.contains(it.block))
        {
            let version = self.current.entry(block.block).or_default();
            if block.replaces_page
                && version.source != Source::Unused
                && record.takes_as_unused(block)
            {
                self.discarded.push(version.discard(block.block, Refusal::Reused, record));
            }
            match version.source {
                Source::Backup | Source::Wal(_) if is_optional => continue,
                _ if block.replaces_page => {
                    (version.source, version.is_behind) = (Source::Wal(record.end), false)
                }
                Source::Wal(lsn) if lsn > target => {}
                Source::Backup | Source::Wal(_) if record.end <= target => {}
                // A hint's record has no image if full_page_writes is off, and then changes nothing.
                Source::Unused if !record.is_fpi_for_hint() => {
                    version.source = Source::Unknown;
                    continue;
                }
                _ => {
                    version.is_behind = true;
                    continue;
                }
            }
            version.lsn = record.end;
            while self.scratch_relations.len() <= version.number {
                self.scratch_relations.push(replayer.new_relation());
            }
            relations.push((*block, self.scratch_relations[version.number]));
        }
        if relations.is_empty() {
            return Ok(None);
        }
        let relation_of = |block: &BlockReference| {
            relations.iter().find(|(it, _)| it == block).map(|(_, it)| *it)
        };
        self.last_queued = replayer.append(record, relation_of)?;
        Ok(Some(self.last_queued))
    }

    /// Ends the versions of the blocks from `length` on, which `record` cuts off or drops.
    pub fn truncate(&mut self, length: u32, record: &Record<'_>, is_by_vacuum: bool) {
        if record.truncation().is_none() {
            self.discarded.clear();
        }
        for (&block, version) in
            self.current.range_mut(length..).filter(|(_, it)| it.source != Source::Unused)
        {
            let discarded = version.discard(block, Refusal::CutOff, record);
            self.discarded.extend(is_by_vacuum.then_some(discarded));
        }
    }
}

impl Version {
    /// Begins the block's next version, and returns this one.
    fn discard(&mut self, block: u32, cause: Refusal, record: &Record<'_>) -> DiscardedVersion {
        let version =
            std::mem::replace(self, Version { number: self.number + 1, ..Version::default() });
        let emptied_by = record
            .truncation()
            .filter(|&(_, length)| length == 0 && record.xl_xid != 0)
            .map(|_| record.xl_xid);
        DiscardedVersion {
            block,
            version,
            cause,
            xl_prev: record.xl_prev,
            lsn: record.lsn,
            emptied_by,
        }
    }
}
