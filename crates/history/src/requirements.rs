//! Which backups and which WAL `pgquiet expire` must keep, so that the production server stays recoverable.

use std::collections::BTreeSet;

use jiff::Timestamp;
use pgformat::Lsn;
use pgformat::wal::segment_start;
use quietio::Result;
use repo::expire::{Reason, Requirements, RetentionDecision};
use repo::{BackupId, BackupRecord, is_in_future};

use crate::branch::Branch;
use crate::cluster_history::ClusterHistory;
use crate::ranking::{BranchRole, Ranking};

impl ClusterHistory<'_> {
    /// Works out which backups `pgquiet expire` must keep so that the cluster stays recoverable.
    ///
    /// `window_start` is the earliest time that must stay recoverable. The backups in `to_remove`, which the
    /// user wants removed, are never chosen as starting points for recovery.
    pub fn required(
        &self,
        window_start: Option<Timestamp>,
        to_remove: &[BackupId],
    ) -> Result<Requirements> {
        let production = self.production_generation()?;
        let (mut found, mut in_doubt) = (Requirements::default(), BTreeSet::new());
        for generation in self.generations()? {
            let generation = generation?;
            let (number, ranking) = (Some(generation.number), Ranking::of(&generation)?);
            let records = || generation.branches.iter().flat_map(|branch| &branch.backups);
            let with_role =
                |role| Vec::from_iter(records().filter(|it| ranking.role_of(it) == role));
            // If pg_upgrade was rehearsed on a restored copy, the upgraded copy's backups are counted apart
            // from the production server's, so that they cannot make production's backups expire.
            found.others.extend(records().filter(|_| number > production).map(|record| record.id));
            found.others.extend(with_role(BranchRole::Other).iter().map(|record| record.id));
            if ranking.candidates.len() > 1 && number >= production {
                in_doubt.extend(with_role(BranchRole::InDoubt).iter().map(|record| record.id));
                for branch in &ranking.candidates {
                    let own = self.backup_list.records().filter(|record| {
                        record.generation == generation.number && branch.descends_from(record)
                    });
                    found.groups.push(own.map(|record| record.id).collect());
                }
            }
            for (rank, branch) in ranking.by_preference().enumerate() {
                let is_candidate = rank < ranking.candidates.len() && number >= production;
                let is_in_window =
                    |start| Result::Ok(branch.last_commit()?.is_some_and(|it| it.time >= start));
                let may_be_production =
                    ranking.possible_candidates.iter().any(|&it| std::ptr::eq(it, branch));
                if (may_be_production && number >= production)
                    || (!branch.wal_archive.is_empty()
                        && (is_candidate || window_start.map_or(Ok(false), is_in_window)?))
                {
                    found.base_backups.extend(base_backup(branch, window_start, to_remove)?);
                }
            }
        }
        if let Some(number) = production.filter(|&it| self.doubt_about_generation(it).is_some()) {
            let own = self.backup_list.records().filter(|it| it.generation == number);
            found
                .groups
                .push(own.map(|it| it.id).filter(|id| !found.others.contains(id)).collect());
        }
        let ids = self.backup_list.backups.iter().map(|listed| listed.id);
        let of_production =
            ids.filter(|id| !found.others.contains(id) && !in_doubt.contains(id)).collect();
        found.groups.extend([of_production, found.others.clone()]);
        Ok(found)
    }
}

/// The LSN from which `pgquiet expire` must keep archived WAL, or `None` if no backup needs any.
/// `records` are the backups between two runs of pg_upgrade, and `decisions` says which of them are kept.
pub fn wal_needed_from<'r>(
    requirements: &Requirements,
    records: impl Iterator<Item = &'r BackupRecord>,
    decisions: &[RetentionDecision],
    window_start: Option<Timestamp>,
) -> Option<Lsn> {
    let is_base = |record: &BackupRecord| requirements.base_backups.contains(&record.id);
    let keeps_wal = |record: &&BackupRecord| {
        let reason_keeps_wal = |reason: &Reason| match reason {
            Reason::Pinned => false,
            Reason::FutureDate => window_start.is_none(),
            Reason::NoRule
            | Reason::Last
            | Reason::Daily
            | Reason::Weekly
            | Reason::Monthly
            | Reason::Undisplaced => window_start.is_none_or(|start| record.stopped_at >= start),
            _ => true,
        };
        // A backup that finished while `pgquiet expire` was running has no retention decision. To be
        // safe, the archived WAL that follows such a backup is kept.
        decisions.iter().find(|decision| decision.id == record.id).is_none_or(|decision| {
            !decision.expired
                && (is_base(record) || decision.kept_because.iter().any(reason_keeps_wal))
        })
    };
    let keeping: Vec<_> = records.filter(keeps_wal).collect();
    // The last backups of an abandoned timeline never expire, but must not hold back WAL for ever. So a
    // backup stops keeping WAL once it is older than all of the production server's backups that do,
    // unless it is needed as the starting point for a recovery that must stay possible.
    let of_production = keeping.iter().filter(|record| !requirements.others.contains(&record.id));
    let oldest = of_production.map(|record| record.stopped_at).min();
    let counts = |record: &&BackupRecord| Some(record.stopped_at) >= oldest || is_base(record);
    keeping.into_iter().filter(counts).map(first_segment_start).min()
}

/// The start of the first WAL segment that a backup needs.
pub fn first_segment_start(record: &BackupRecord) -> Lsn {
    segment_start(record.wal_ends().0.start, record.cluster.wal_segment_size)
}

/// Chooses the backup to keep so that a timeline stays recoverable from the time `window_start` on: the
/// newest undamaged backup that had ended by then, or else the oldest backup in the timeline's history.
fn base_backup(
    branch: &Branch<'_>,
    window_start: Option<Timestamp>,
    to_remove: &[BackupId],
) -> Result<Option<BackupId>> {
    let start = window_start.unwrap_or(Timestamp::MAX);
    let backups: Vec<_> =
        branch.backups.iter().filter(|record| !to_remove.contains(&record.id)).collect();
    // A backup that follows one from after `start` did not end before `start`, whatever its own date says.
    let is_after = |it: &BackupRecord| {
        it.started_at > start && !it.source.standby && !is_in_future(it.started_at)
    };
    let before = &backups[..backups.iter().position(|it| is_after(it)).unwrap_or(backups.len())];
    for record in before.iter().rev().filter(|record| record.stopped_at <= start) {
        if record.corrupt_files.is_empty()
            && branch.wal_archive.repository.known_damage(record)?.is_none()
        {
            return Ok(Some(record.id));
        }
    }
    Ok(backups.first().map(|record| record.id))
}
