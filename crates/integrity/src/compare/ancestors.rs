//! Finds the backups in a server's timeline history, and intact copies of corrupt pages in them.

use std::collections::{HashMap, HashSet};

use history::ClusterHistory;
use pgformat::wal::TimelineHistory;
use pgformat::{Lsn, RawPath, Timeline, page};
use quietio::{Digest, Result, WorkerPool};
use repo::{
    BackupId, BackupList, BackupReader, BackupRecord, ClusterIdentity, Listing, Repository,
};
use roaring::RoaringBitmap;

use super::backup_pages::BackupPages;
use crate::BadRange;

/// A repository's backups, together with the timeline history of the server that is compared with them.
pub struct AncestorBackups<'a> {
    pub(super) repository: &'a Repository,
    pub backup_list: BackupList,
    pub history: TimelineHistory,
    history_digest: Option<Digest>,
    cluster: ClusterIdentity,
}

impl<'a> AncestorBackups<'a> {
    pub const NO_BACKUP: &'static str = "the repository has no backup of this cluster";

    /// Loads the repository's list of backups, and fails if the repository holds another cluster. `history`
    /// is the contents of the server's timeline history file.
    pub fn of(
        repository: &'a Repository,
        cluster: &ClusterIdentity,
        timeline: Timeline,
        history: Option<&[u8]>,
    ) -> Result<Self> {
        let (known, mut backup_list) = (repository.clusters()?, repository.backup_list()?);
        if !known.is_empty() {
            // An earlier generation of the same cluster may hold a history that the server has left.
            let generation = repo::generation_of(&known, cluster)?;
            backup_list
                .backups
                .retain(|it| it.record.as_ref().is_none_or(|it| it.generation == generation));
        }
        Ok(AncestorBackups {
            repository,
            backup_list,
            history: TimelineHistory::parse(timeline, history.unwrap_or_default())
                .map_err(cluster::Error::from)?,
            history_digest: history.map(Digest::of),
            cluster: cluster.clone(),
        })
    }

    /// Whether this process can decrypt the backups' pages.
    pub(crate) fn can_be_read(&self) -> bool {
        self.repository.require_identity().is_ok()
    }

    /// The backups in the server's timeline history, newest first.
    pub fn backups(&self) -> impl Iterator<Item = &BackupRecord> {
        let history = ClusterHistory::new(self.repository, &self.backup_list);
        history.ancestors(&self.cluster, &self.history, self.history_digest).into_iter()
    }

    /// The backups that the server can be compared with, best first. The best are those that started at or
    /// before the server's `checkpoint`, newest first. Later backups follow, since the server may be a standby
    /// that has not yet replayed their changes, and then the backups of other timeline histories.
    pub fn to_compare_with(&self, checkpoint: Lsn) -> Vec<&BackupRecord> {
        let (mut best, later): (Vec<_>, Vec<_>) =
            self.backups().partition(|record| record.wal_ends().0.start <= checkpoint);
        best.extend(later.into_iter().rev());
        let ancestors: HashSet<_> = best.iter().map(|record| record.id).collect();
        let is_other = |record: &&BackupRecord| {
            record.cluster.is_same_cluster(&self.cluster) && !ancestors.contains(&record.id)
        };
        best.extend(self.backup_list.records().rev().filter(is_other));
        best
    }

    /// Whether the backup is in the server's timeline history, and started at or before `checkpoint`.
    pub fn is_before(&self, record: &BackupRecord, checkpoint: Lsn) -> bool {
        record.wal_ends().0.start <= checkpoint && self.backups().any(|it| it.id == record.id)
    }

    /// The LSN up to which the backup's server and this server wrote the same WAL, as far as their timeline
    /// histories show.
    pub(super) fn shared_until(&self, record: &BackupRecord) -> Lsn {
        let (timeline, text) = (record.wal_ends().1.timeline, &record.source.lineage.history);
        let text = text.as_deref().unwrap_or_default().as_bytes();
        let has_ancestors = |it: &TimelineHistory| it.spans.len() > 1;
        // Without one of the history files, only the server's switch away from the backup's timeline is known.
        let theirs = TimelineHistory::parse(timeline, text).ok().filter(has_ancestors);
        let Some(TimelineHistory { spans: theirs }) = theirs
            .filter(|_| self.history_digest.is_some() || self.history.timeline() == Timeline(1))
        else {
            return self.history.switch_point(timeline).unwrap_or(Lsn(u64::MAX));
        };
        let fork = self.history.spans.iter().zip(theirs).find(|(ours, theirs)| *ours != theirs);
        fork.map_or(Lsn(u64::MAX), |(ours, theirs)| ours.end.min(theirs.end))
    }

    /// The newest backup whose record cannot be read, if it is listed after `base`.
    pub(crate) fn unreadable_after(&self, base: Option<BackupId>) -> Option<BackupId> {
        let mut later = self.backup_list.backups.iter().rev().take_while(|it| Some(it.id) != base);
        later.find(|listed| listed.record.is_none()).map(|listed| listed.id)
    }

    /// For each of `bad_ranges`, the newest backup that holds an intact copy of every page of that range.
    pub(crate) fn intact_copies(
        &self,
        bad_ranges: &[BadRange],
        workers: &WorkerPool,
    ) -> Result<Vec<Option<BackupId>>> {
        let mut copies = vec![None; bad_ranges.len()];
        for record in self.backups().take(if bad_ranges.is_empty() { 0 } else { usize::MAX }) {
            match self.find_intact_pages(record, bad_ranges, &mut copies, workers) {
                Err(error) if error.is_damage() => {}
                outcome => outcome?,
            }
            if !copies.contains(&None) {
                break;
            }
        }
        Ok(copies)
    }

    /// Searches one backup for intact versions of bad pages. Sets each empty entry of `copies` to this
    /// backup's ID if the backup has all the pages of the corresponding entry of `bad_ranges` intact.
    fn find_intact_pages(
        &self,
        record: &BackupRecord,
        bad_ranges: &[BadRange],
        copies: &mut [Option<BackupId>],
        workers: &WorkerPool,
    ) -> Result<()> {
        let mut wanted: HashMap<&RawPath, Vec<usize>> = HashMap::new();
        for index in (0..bad_ranges.len()).filter(|&index| copies[index].is_none()) {
            wanted.entry(&bad_ranges[index].path).or_default().push(index);
        }
        let backup = BackupReader::new(self.repository, record);
        let mut stored_pages = BackupPages::new(backup, record.cluster.block_size, workers);
        let wal_end = record.wal_ends().1.end;
        for entry in backup.entries(Listing::Files)? {
            let entry = entry?;
            let Some(indexes) = wanted.get(&entry.path) else { continue };
            let first =
                bad_ranges[indexes[0]].file.segment.wrapping_mul(record.cluster.segment_blocks);
            let pages_of = |index: usize| {
                bad_ranges[index].first_block.wrapping_sub(first)
                    ..=bad_ranges[index].last_block.wrapping_sub(first)
            };
            let mut not_intact = RoaringBitmap::new();
            indexes.iter().for_each(|&index| _ = not_intact.insert_range(pages_of(index)));
            stored_pages.visit(&entry, &not_intact.clone(), |index, bytes| {
                if page::check(bytes, first.wrapping_add(index), record.source.data_checksums)
                    .is_ok()
                    && !cluster::backup::Problem::FutureLsn(page::lsn(bytes)).still_holds(wal_end)
                {
                    not_intact.remove(index);
                }
            })?;
            for &index in indexes {
                if not_intact.range_cardinality(pages_of(index)) == 0 {
                    copies[index] = Some(record.id);
                }
            }
        }
        Ok(())
    }
}
