//! Rebuilds the suspect pages from one backup and the WAL since.

mod versions;

use std::collections::{HashMap, HashSet};

use integrity::compare::BackupPages;
use pgformat::relation::{RelFileLocator, RelationFile};
use pgformat::wal::Record;
use pgformat::{Lsn, index_page, page};
use quietio::{Error, Result};
use repo::{BackupReader, BackupRecord, Entry, Listing};
use roaring::RoaringBitmap;
pub(super) use versions::{ForkVersions, Source, Version};

use super::Refusal;
use super::damage::{AllSuspects, RelationFork};
use super::job::Job;
use super::replay::{FIRST_SCRATCH_LSN, Replayer};
use super::survey::{DirectoryCopy, Survey, directory_of};
use super::wal_source::{Attempt, WalSource};

pub(super) struct Rebuild<'a, 'r> {
    pub backup: &'a BackupRecord,
    wal: WalSource<'a>,
    pub pages: Pages<'a, 'r>,
}

/// The state of the suspect pages at the last WAL record that was read.
pub(super) struct Pages<'a, 'r> {
    job: &'a Job<'a>,
    backup_end: Lsn,
    pub survey: Survey,
    replayer: &'r mut Replayer<'a>,
    /// Sorted by fork.
    forks: Vec<ForkVersions>,
    /// The positions in `forks` of those that have had each name.
    by_name: HashMap<RelFileLocator, Vec<usize>>,
    /// The scratch server's LSN and the real LSN of each GiST record, in order.
    gist_lsns: Vec<(Lsn, Lsn)>,
    /// The first error, since the WAL reader's callback cannot return one.
    failure: Option<Error>,
}

/// What one reading of the WAL is to follow.
pub(super) struct Request<'a> {
    pub suspects: &'a AllSuspects,
    /// The relfilenodes to survey, or `None` for all.
    pub numbers: Option<HashSet<u32>>,
    /// The copied databases, as an earlier reading found them.
    pub copies: &'a [DirectoryCopy],
}

impl<'a, 'r> Rebuild<'a, 'r> {
    /// Reads the suspect pages from a backup, and then the WAL: up to `end` if the server is running, and else all.
    pub fn new(
        job: &'a Job<'a>,
        backup: &'a BackupRecord,
        Request { suspects, numbers, copies }: Request<'_>,
        end: Option<Lsn>,
        replayer: &'r mut Replayer<'a>,
    ) -> Attempt<Self> {
        replayer.clear()?;
        let of_fork = |(fork, suspects): (&RelationFork, _)| {
            ForkVersions::new(*fork, Clone::clone(suspects), copies, replayer)
        };
        let forks = Vec::from_iter(suspects.iter().map(of_fork));
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (index, fork) in forks.iter().enumerate() {
            let names =
                HashSet::<RelFileLocator>::from_iter(fork.names.iter().map(|(name, _)| *name));
            names.into_iter().for_each(|name| by_name.entry(name).or_default().push(index));
        }
        let survey = Survey::new(job.cluster.major, job.flushed_lsn, numbers);
        let mut pages = Pages {
            job,
            backup_end: backup.wal_ends().1.end,
            survey,
            replayer,
            forks,
            by_name,
            gist_lsns: Vec::new(),
            failure: None,
        };
        pages.read_backup(backup)?;
        let mut rebuild = match WalSource::new(job, backup, |record| pages.add(record))? {
            Ok(wal) => Rebuild { backup, wal, pages },
            Err(refusal) => return Ok(Err(refusal)),
        };
        let read = match end {
            Some(end) => rebuild.wal.read_until(end, true, |record| rebuild.pages.add(record))?,
            None => rebuild.wal.read_all(|record| rebuild.pages.add(record))?,
        };
        Ok(rebuild.pages.conclude(read)?.map(|()| rebuild))
    }

    /// Gives the scratch server back, for another reading of the WAL.
    pub fn into_replayer(self) -> &'r mut Replayer<'a> {
        self.pages.replayer
    }

    /// Reads the WAL that a running server has added, up to `end`.
    pub fn catch_up(&mut self, end: Lsn, is_paced: bool) -> Attempt<()> {
        let read = self.wal.read_until(end, is_paced, |record| self.pages.add(record))?;
        self.pages.conclude(read)
    }
}

impl Pages<'_, '_> {
    pub fn versions_of(&self, fork: RelationFork) -> Option<&ForkVersions> {
        self.forks.binary_search_by_key(&fork, |it| it.fork).ok().map(|index| &self.forks[index])
    }

    /// Whether records for the fork have been read, and not yet replayed.
    pub fn is_behind(&self, fork: RelationFork) -> bool {
        self.versions_of(fork).is_some_and(|it| !self.replayer.has_replayed(it.last_queued))
    }

    pub fn bring_up_to_date(&mut self, fork: RelationFork) -> Result<()> {
        if self.is_behind(fork) { self.replayer.replay() } else { Ok(()) }
    }

    /// Returns one version of a block as the cluster would store it, or why it cannot be rebuilt. The fork
    /// must be up to date.
    pub fn page(&self, fork: &ForkVersions, block: u32, version: Version) -> Attempt<Vec<u8>> {
        assert!(
            !self.is_behind(fork.fork),
            "a page should not be read before its records are replayed"
        );
        let control = &self.job.cluster.control;
        let last_unknown = self.survey.last_unknown_record;
        match version.source {
            Source::Wal(lsn) if Some(lsn) > last_unknown => {}
            _ if last_unknown.is_some() => return Ok(Err(Refusal::UnknownRecord)),
            Source::Unused => return Ok(Ok(vec![0; control.block_size as usize])),
            Source::CorruptInBackup | Source::Unknown => return Ok(Err(Refusal::NoIntactCopy)),
            Source::Backup | Source::Wal(_) => {}
        }
        let mut bytes = self.replayer.read_page(fork.scratch_relations[version.number], block)?;
        // An image of a damaged page gets into the WAL if the server changes the page without looking at it.
        if page::check(&bytes, block, true).is_err() {
            return Ok(Err(Refusal::NoIntactCopy));
        }
        if page::lsn(&bytes) >= FIRST_SCRATCH_LSN {
            page::set_lsn(&mut bytes, version.lsn);
        }
        index_page::change_gist_nsn(&mut bytes, |nsn| {
            self.gist_lsns
                .binary_search_by_key(&nsn, |(scratch, _)| *scratch)
                .map_or(nsn, |index| self.gist_lsns[index].1)
        });
        page::set_checksum(&mut bytes, block, control.data_checksums);
        Ok(Ok(bytes))
    }

    fn conclude(&mut self, read: std::result::Result<(), Refusal>) -> Attempt<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        Ok(self.survey.minimal_wal_level.map_or(read, |lsn| Err(Refusal::MinimalWalLevel(lsn))))
    }

    fn add(&mut self, record: &Record<'_>) {
        if record.end > self.job.wal_limit || self.failure.is_some() {
            return;
        }
        match record.blocks().first() {
            None => self.add_limits(record),
            Some(first) if record.is_known() => {
                // With ignore_checksum_failure, a read of a corrupt page logs such an image of it. Within a backup,
                // though, the image may be needed to replace a torn page.
                let is_optional = record.is_fpi_for_hint()
                    && (self.backup_end..self.job.recovery_start()).contains(&record.lsn)
                    && self.survey.last_unknown_record.is_none();
                for &index in self.by_name.get(&first.relation).into_iter().flatten() {
                    match self.forks[index].apply(
                        record,
                        is_optional,
                        self.job.target_lsn,
                        self.replayer,
                    ) {
                        Ok(queued) => self
                            .gist_lsns
                            .extend(queued.filter(|_| record.is_gist()).zip(Some(record.end))),
                        Err(error) => self.failure = Some(error),
                    }
                }
            }
            Some(_) => {}
        }
        self.survey.add(record);
    }

    fn add_limits(&mut self, record: &Record<'_>) {
        let is_by_vacuum = self.survey.is_vacuum_truncation(record);
        record.limit_blocks(|relation, length| {
            let indexes = match relation.number {
                0 => Vec::from_iter(0..self.forks.len()),
                _ => self.by_name.get(&relation).cloned().unwrap_or_default(),
            };
            for index in indexes {
                let fork = &mut self.forks[index];
                if fork
                    .name_at(record)
                    .is_some_and(|name| [name, directory_of(name)].contains(&relation))
                {
                    fork.truncate(length, record, is_by_vacuum);
                }
            }
        });
    }

    /// Notes the length of each file in the backup, and copies the suspect pages to the scratch server.
    fn read_backup(&mut self, backup: &BackupRecord) -> Result<()> {
        let (reader, control) =
            (BackupReader::new(self.job.repository, backup), self.job.cluster.control);
        let mut stored_pages =
            BackupPages::new(reader, control.block_size, &self.job.context.workers);
        for entry in reader.entries(Listing::Files)? {
            let entry = entry?;
            let Some(file) = RelationFile::parse(&entry.path.0) else { continue };
            let first = file.segment.saturating_mul(control.segment_blocks);
            let pages = (entry.size() / u64::from(control.block_size))
                .min(control.segment_blocks.into()) as u32;
            self.survey.add_backup_file(file, first..first.saturating_add(pages));
            for index in self.forks_from(file) {
                let suspects = &self.forks[index].suspects;
                let wanted = RoaringBitmap::from_iter(
                    (0..pages).filter(|&page| suspects.contains(first.wrapping_add(page))),
                );
                self.read_backup_pages(
                    index,
                    (backup, &entry),
                    (first, wanted),
                    &mut stored_pages,
                )?;
            }
        }
        for corrupt_file in &backup.corrupt_files {
            let Some(file) = RelationFile::parse(&corrupt_file.path.0) else { continue };
            let blocks = || corrupt_file.blocks.iter().flat_map(|&(first, last)| first..=last);
            for index in self.forks_from(file) {
                let ForkVersions { suspects, current, .. } = &mut self.forks[index];
                let version = Version { source: Source::CorruptInBackup, ..Version::default() };
                current.extend(
                    blocks()
                        .filter(|&block| suspects.contains(block))
                        .map(|block| (block, version)),
                );
            }
            corrupt_file.blocks.iter().for_each(|&(first, last)| {
                self.survey.add_backup_file(file, first..last.saturating_add(1))
            });
        }
        Ok(())
    }

    /// The positions of the forks whose pages were in `file` when the backup was taken.
    fn forks_from(&self, file: RelationFile) -> Vec<usize> {
        let is_from_file = |&index: &usize| {
            let ForkVersions { fork, names, .. } = &self.forks[index];
            fork.fork == file.fork && names.last().is_some_and(|(name, _)| *name == file.relation)
        };
        self.by_name
            .get(&file.relation)
            .into_iter()
            .flatten()
            .copied()
            .filter(is_from_file)
            .collect()
    }

    /// Copies the `wanted` pages of one of the backup's files, which begins with the block `first`.
    fn read_backup_pages(
        &mut self,
        index: usize,
        (backup, entry): (&BackupRecord, &Entry),
        (first, wanted): (u32, RoaringBitmap),
        stored_pages: &mut BackupPages<'_>,
    ) -> Result<()> {
        let ForkVersions { names, current, scratch_relations, .. } = &mut self.forks[index];
        let newest_lsn = names
            .last()
            .map_or(Lsn(0), |(_, lsns)| lsns.end)
            .min(backup.wal_ends().1.end)
            .min(self.job.target_lsn);
        let mut written = Ok(());
        let read = stored_pages.visit(entry, &wanted, |page_number, bytes| {
            let block = first + page_number;
            let is_usable = page::check(bytes, block, backup.source.data_checksums).is_ok()
                && page::lsn(bytes) <= newest_lsn;
            let source = if is_usable { Source::Backup } else { Source::Unknown };
            current.insert(block, Version { source, ..Version::default() });
            if is_usable && written.is_ok() {
                written = self.replayer.write_page(scratch_relations[0], block, bytes);
            }
        });
        match read {
            Err(error) if error.is_damage() => {
                self.job.context.observer.warn(&error.to_string());
                let unknown = Version { source: Source::Unknown, ..Version::default() };
                wanted.iter().for_each(|page_number| {
                    _ = current.entry(first + page_number).or_insert(unknown)
                });
                written
            }
            read => read.and(written),
        }
    }
}
