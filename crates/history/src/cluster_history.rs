//! [`ClusterHistory`], which tells every command which timeline is the production server's, what can be
//! recovered, and what must not expire.
//!
//! The type has further methods in other modules: `ranges` lists the recoverable ranges of WAL,
//! `requirements` finds the backups that must not expire, and `recovery::search` plans a recovery.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use pgformat::Lsn;
use pgformat::wal::{Record, Segment, TimelineHistory};
use quietio::{Digest, Error, NoObserver, Result, WorkerPool};
use repo::{BackupList, BackupRecord, ClusterIdentity, Repository, SourceInfo};

use crate::activity::Activity;
use crate::branch::Branch;
use crate::generation::Generation;
use crate::ranking::Ranking;
use crate::scan::WalScan;

/// A cluster's timelines and backups, as one repository holds them.
///
/// Each WAL archive is listed once, when a method first needs it. To see later changes to the repository,
/// make a new `ClusterHistory`.
pub struct ClusterHistory<'a> {
    repository: &'a Repository,
    pub(crate) backup_list: &'a BackupList,
    loaded: Mutex<Vec<Arc<Generation<'a>>>>,
}

impl<'a> ClusterHistory<'a> {
    /// Creates a read-only view of the repository's timelines and backups. This does no I/O: timelines and
    /// WAL are read only when first needed.
    pub fn new(repository: &'a Repository, backup_list: &'a BackupList) -> Self {
        ClusterHistory { repository, backup_list, loaded: Mutex::default() }
    }

    /// The production server's current cluster generation (each pg_upgrade begins one), as far as its backups
    /// show. Any later generation comes from a trial pg_upgrade of a restored copy. If only restored
    /// copies have backups, returns the generation of the newest backup.
    pub fn production_generation(&self) -> Result<Option<u32>> {
        Ok(self.newest_backup_at(Timestamp::MAX)?.map(|record| record.generation))
    }

    /// The backups in a server's timeline history, newest first. `history_digest` is the digest of the
    /// server's timeline history file. This does not read the archive.
    pub fn ancestors(
        &self,
        cluster: &ClusterIdentity,
        history: &TimelineHistory,
        history_digest: Option<Digest>,
    ) -> Vec<&'a BackupRecord> {
        let is_ancestor = |record: &&BackupRecord| {
            let (first, last) = record.wal_ends();
            // Two servers that were promoted separately may have chosen the same timeline number.
            let is_of_other_server = first.timeline == history.timeline()
                && record.source.lineage.history_digest != history_digest;
            record.cluster == *cluster
                && history.includes(last.timeline, last.end)
                && !is_of_other_server
        };
        self.backup_list.records().rev().filter(is_ancestor).collect()
    }

    /// The backups that a new incremental backup can be based on, best first: those with the same timeline
    /// history file as the server, then all others since the last pg_upgrade, each group newest first.
    ///
    /// Changed blocks can be found by comparing digests, which is correct against any backup, even one
    /// outside the server's timeline history. A closely related backup is preferred only because fewer blocks
    /// differ.
    pub fn parent_candidates(
        &self,
        generation: u32,
        history_digest: Option<Digest>,
    ) -> Vec<&'a BackupRecord> {
        let records = self.backup_list.records().rev();
        let mut records = Vec::from_iter(records.filter(|record| record.generation == generation));
        records.sort_by_key(|record| record.source.lineage.history_digest != history_digest);
        records
    }

    /// Passes each WAL record from the start of a backup to `visit`, for as long as the repository has the
    /// WAL and the records belong to `history`.
    pub fn read_wal_since(
        &self,
        backup: &BackupRecord,
        history: &TimelineHistory,
        workers: &WorkerPool,
        mut visit: impl FnMut(&Record<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let generation = self.generation(backup.generation, &backup.cluster)?;
        let Some(branch) = branch_from(backup, history, &generation) else { return Ok(()) };
        let scan = WalScan { workers, observer: &NoObserver, with_payloads: false };
        let visit = |record: &Record<'_>, timeline| match history.includes(timeline, record.end) {
            true => visit(record),
            false => ControlFlow::Break(()),
        };
        scan.run(branch, backup, visit).map(drop)
    }

    /// Passes the archived WAL that follows a backup to `consume`, in parts with their LSNs. It begins with the
    /// segment that has `start`, and goes on for as long as the repository has WAL that belongs to `history`.
    pub fn read_archived_wal(
        &self,
        (backup, history): (&BackupRecord, &TimelineHistory),
        start: Lsn,
        workers: &WorkerPool,
        mut consume: impl FnMut(Lsn, &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let generation = self.generation(backup.generation, &backup.cluster)?;
        let branch = branch_from(backup, history, &generation).filter(|it| it.is_archived);
        let Some(branch) = branch else { return Ok(()) };
        let scan = WalScan { workers, observer: &NoObserver, with_payloads: false };
        let consume = |segment: Segment, offset: usize, bytes: &[u8]| {
            let lsn = Lsn(segment.start.0 + offset as u64);
            match history.includes(segment.timeline, Lsn(lsn.0 + bytes.len() as u64)) {
                true => consume(lsn, bytes),
                false => Ok(ControlFlow::Break(())),
            }
        };
        scan.read_archive(branch, start, consume).map(drop)
    }

    /// All cluster generations (each pg_upgrade begins one), oldest first. If the WAL segment size changed
    /// within a generation, the size in its newest backup is used.
    pub fn generations(&self) -> Result<impl Iterator<Item = Result<Arc<Generation<'a>>>>> {
        let mut clusters = self.repository.clusters()?;
        clusters.extend(self.backup_list.records().map(|it| (it.generation, it.cluster.clone())));
        Ok(clusters.into_iter().map(|(number, cluster)| self.generation(number, &cluster)))
    }

    /// The cluster generation (each pg_upgrade begins one) that the production server was in at `time`, or
    /// that of the oldest backup if no backup had ended by then.
    pub fn generation_at(&self, time: Timestamp) -> Result<Arc<Generation<'a>>> {
        let record = self.newest_backup_at(time)?.or(self.backup_list.records().next());
        let record = record.ok_or(repo::Error::NoBackups)?;
        self.generation(record.generation, &record.cluster)
    }

    /// The timelines and backups of the cluster generation (each pg_upgrade begins one) with this number.
    pub fn generation(
        &self,
        number: u32,
        cluster: &ClusterIdentity,
    ) -> Result<Arc<Generation<'a>>> {
        let mut loaded = self.loaded.lock().expect("a thread panicked while loading timelines");
        let mut of_number = loaded.iter().filter(|it| it.number == number);
        if let Some(found) = of_number.find(|it| it.wal_archives[0].cluster == *cluster) {
            return Ok(Arc::clone(found));
        }
        let generation = Generation::load(self.repository, self.backup_list, number, cluster)?;
        loaded.push(Arc::new(generation));
        Ok(Arc::clone(&loaded[loaded.len() - 1]))
    }

    /// The newest backup that had ended by `time`, of the newest generation that production had reached.
    /// Backups taken after a trial pg_upgrade of a restored copy are passed over, unless no other backup had
    /// ended by then.
    pub(crate) fn newest_backup_at(&self, time: Timestamp) -> Result<Option<&'a BackupRecord>> {
        let ended = || self.backup_list.records().rev().filter(|record| record.stopped_at <= time);
        let mut newest: Option<&BackupRecord> = None;
        for record in ended() {
            if newest.is_none_or(|it| record.generation > it.generation)
                && self.shows_production_generation(record)?
            {
                newest = Some(record);
            }
        }
        Ok(newest.or(ended().next()))
    }

    /// The error for a default restore if a primary of a generation before `production` has been backed up
    /// since production last was. That primary was either started by mistake, or has taken production's place
    /// again after pg_upgrade was given up.
    pub(crate) fn doubt_about_generation(&self, production: u32) -> Option<Error> {
        let mut since =
            self.backup_list.records().rev().take_while(|it| it.generation != production);
        let rival = since.find(|it| {
            let is_copy = it.source.copied_at.or(it.source.restored_to_archive_at).is_some();
            it.generation < production && !it.source.standby && !is_copy
        })?;
        Some(Error::refused(
            format!(
                "backup {}, the newest, is of the cluster as it was before a pg_upgrade or a change of its WAL segment size, so it is in doubt which server is production",
                rival.id
            ),
            "run `pgquiet adopt` on the production server. To restore without doing so, choose a backup with --backup",
        ))
    }

    /// The generations after `generation` that have archived WAL and no backup.
    pub(crate) fn later_without_backup(&self, generation: u32) -> Result<Vec<u32>> {
        let mut found = Vec::new();
        for (number, cluster) in self.repository.clusters()?.split_off(&(generation + 1)) {
            if self.backup_list.records().all(|record| record.generation != number)
                && self.generation(number, &cluster)?.wal_archives.iter().any(|it| !it.is_empty())
            {
                found.push(number);
            }
        }
        Ok(found)
    }

    /// Whether production has gone on from `generation` to a later one, as far as backups and WAL show.
    pub fn has_moved_past(&self, generation: u32) -> Result<bool> {
        Ok(self.production_generation()? > Some(generation)
            || !self.later_without_backup(generation)?.is_empty())
    }

    /// Whether a backup shows that the production server has reached the backup's cluster generation (each
    /// pg_upgrade begins one). False for a backup of a restored copy on which pg_upgrade may only have been
    /// rehearsed.
    fn shows_production_generation(&self, record: &BackupRecord) -> Result<bool> {
        let SourceInfo { copied_at, restored_to_archive_at, .. } = record.source;
        let restored_at = copied_at.or(restored_to_archive_at);
        // A backup counts as the production server's if its server was never restored, or if the user has
        // declared the restored server to be production with `pgquiet adopt`.
        if restored_at.is_none()
            || self.repository.adoptions(record.generation)?.unless_adopted(restored_at).is_none()
        {
            return Ok(true);
        }
        // A restored copy does not count as the production server, except that one made by `restore
        // --archive` can take over without `pgquiet adopt`. If such a copy has been upgraded, look at the
        // cluster before that pg_upgrade to see whether the copy really took over.
        let source = self.backup_list.records().rfind(|other| {
            other.generation < record.generation
                && other.source.restored_to_archive_at != restored_at
        });
        let Some(source) = source.filter(|_| copied_at.is_none()) else {
            return Ok(copied_at.is_none());
        };
        let earlier = self.generation(source.generation, &source.cluster)?;
        // Find the timeline that the restored copy began when it was promoted: the lowest of the timelines
        // that are marked with the time of that restore.
        let copy = earlier.branches.iter().rfind(|it| it.restored_to_archive_at == restored_at);
        let Some(copy) = copy else { return Ok(true) };
        // The restored copy's pg_upgrade was only a rehearsal if another server, which may be production, has
        // had a commit or a backup without that upgrade since the copy was restored.
        for candidate in Ranking::of(&earlier)?.candidates {
            if !candidate.shares(copy, copy.timeline(), Lsn(0))
                && Activity::of(candidate, &earlier)?.last() > restored_at
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The branch that leads from `backup` along a server's `history`.
fn branch_from<'g, 'a>(
    backup: &BackupRecord,
    history: &TimelineHistory,
    generation: &'g Generation<'a>,
) -> Option<&'g Branch<'a>> {
    generation.branches.iter().find(|branch| {
        let is_same = |own: TimelineHistory| branch.ancestry().is_none_or(|known| known == own);
        history.up_to(branch.timeline()).is_some_and(is_same) && branch.has_backup(backup)
    })
}
