//! Repairs what one check has found, from the newest backup that has each page intact.

use std::collections::HashSet;

use cluster::RepairSession;
use integrity::compare::{AncestorBackups, ObservedFiles};
use integrity::{CheckedCluster, ClusterState, SelectedFiles, ServerConnection};
use pgformat::Lsn;
use pgformat::relation::{Fork, RelationFile};
use quietio::Result;
use repo::{BackupRecord, Repository};

use super::damage::{AllSuspects, Owner, RelationFork, zero_or_missing};
use super::files::DataFiles;
use super::online::{self, RebuildOrRefusal};
use super::plan::{Damage, Plan};
use super::progress::Progress;
use super::rebuild::{Rebuild, Request};
use super::replay::Replayer;
use super::survey::{Survey, directory_of};
use super::wal_source::Attempt;
use super::{Options, Refusal, apply};
use crate::JobContext;

/// The most pages that one repair rebuilds, which is 16 GiB of them. Each takes about 100 bytes of memory.
const MAX_PAGES: u64 = 1 << 21;

pub(super) struct Job<'a> {
    pub context: &'a JobContext,
    pub repository: &'a Repository,
    pub options: &'a Options,
    pub cluster: &'a CheckedCluster,
    pub files: DataFiles,
    pub ancestors: AncestorBackups<'a>,
    pub selected: &'a SelectedFiles,
    pub observed_files: &'a ObservedFiles,
    /// Whether the cluster is in recovery as a standby, or will be when it starts.
    pub is_standby: bool,
    /// Whether the cluster is a standby that was made on the current timeline, and so has never been promoted.
    pub was_always_standby: bool,
    /// The redo pointer of the checkpoint before the check.
    pub flushed_lsn: Lsn,
    /// The LSN to which the pages of a cluster that is not running are rebuilt. Its own recovery goes on from there.
    pub target_lsn: Lsn,
    /// The WAL after this LSN is ignored, because the files of a cleanly stopped standby cannot reflect it.
    pub wal_limit: Lsn,
}

/// One reading of the WAL since a backup.
struct Round<'a> {
    backup: &'a BackupRecord,
    /// Whether no backup has been usable so far, so that all selected relations have yet to be searched.
    is_first: bool,
    has_older: bool,
}

/// The connections of a repair. Both are `None` if the server is not running.
pub(super) struct Connections<'c> {
    pub server: &'c mut Option<ServerConnection>,
    /// Opened when the first page is to be put back.
    pub session: Option<RepairSession>,
}

impl Connections<'_> {
    fn wal_position(&mut self) -> Result<Option<Lsn>> {
        Ok(self.server.as_mut().map(|it| it.server.applied_wal_end()).transpose()?)
    }

    pub fn session(&mut self) -> Result<Option<&mut RepairSession>> {
        if let (None, Some(connection)) = (&self.session, &mut *self.server) {
            self.session = Some(connection.server.repair_session()?);
        }
        Ok(self.session.as_mut())
    }
}

impl<'a> Job<'a> {
    pub fn is_running(&self) -> bool {
        matches!(self.cluster.state, ClusterState::Primary | ClusterState::Standby)
    }

    /// The LSN from which the cluster's own recovery will replay the WAL.
    pub fn recovery_start(&self) -> Lsn {
        if self.is_running() { Lsn(u64::MAX) } else { self.flushed_lsn }
    }

    /// Repairs the suspects that the check found, and those that the WAL shows.
    pub fn run(
        &'a self,
        mut pending: AllSuspects,
        connections: &mut Connections<'_>,
        progress: &mut Progress,
    ) -> Result<()> {
        let position = connections.wal_position()?.unwrap_or(self.wal_limit);
        let is_earlier = |it: &&BackupRecord| {
            it.wal_ends().0.start <= self.target_lsn && it.wal_ends().1.end <= position
        };
        let backups = Vec::from_iter(self.ancestors.backups().filter(is_earlier));
        let has_only_others = self.ancestors.backups().next().is_none()
            && self.ancestors.backup_list.records().next().is_some();
        let mut refusal = if has_only_others { Refusal::OtherHistory } else { Refusal::NoBackup };
        let (replayer, mut last_usable) = (&mut Replayer::new(self)?, None);
        for (index, &backup) in backups.iter().enumerate() {
            let round = Round {
                backup,
                is_first: last_usable.is_none(),
                has_older: index + 1 < backups.len(),
            };
            match self.repair_from(round, &mut pending, replayer, connections, progress)? {
                Ok(()) => last_usable = Some(backup),
                Err(found) => {
                    refusal = found;
                    // An older backup needs the same WAL and more, so it helps only if the fault is this backup's.
                    if ![Refusal::OtherHistory, Refusal::NoIntactCopy].contains(&found) {
                        break;
                    }
                }
            }
            if last_usable.is_some() && pending.is_empty() {
                return Ok(());
            }
        }
        match last_usable {
            // No older backup has helped, so the forks that were put off get what this one can give.
            Some(backup) => {
                let round = Round { backup, is_first: false, has_older: false };
                let Err(found) =
                    self.repair_from(round, &mut pending, replayer, connections, progress)?
                else {
                    return Ok(());
                };
                progress.unsearched = Some(found);
                refusal = found;
            }
            None => progress.unsearched = Some(refusal),
        }
        for damage in self.with_owners(pending, connections) {
            let plan = Plan::new(self, &damage, Err(refusal))?;
            apply::run(self, &damage, plan, &mut Err(refusal), connections, progress)?;
        }
        Ok(())
    }

    /// Repairs the pending forks from one backup. Those for which an older backup may do better stay pending.
    fn repair_from(
        &'a self,
        Round { backup, is_first, has_older }: Round<'a>,
        pending: &mut AllSuspects,
        replayer: &mut Replayer<'a>,
        connections: &mut Connections<'_>,
        progress: &mut Progress,
    ) -> Attempt<()> {
        let _lease = self.repository.lease(&[backup.id], &*self.context.observer);
        let mut rebuild =
            match self.rebuild_from(backup, (pending, is_first), connections, replayer) {
                Err(error) if error.is_damage() => {
                    self.context.observer.warn(&error.to_string());
                    return Ok(Err(Refusal::NoIntactCopy));
                }
                Ok(Err(refusal)) => return Ok(Err(refusal)),
                rebuild => rebuild?,
            };
        // Only an earlier backup shows what became of the pages that this one already lacked.
        let lost_files = backup.corrupt_files.iter().filter(|it| it.is_lost);
        let lost_files = lost_files.filter_map(|it| RelationFile::parse(&it.path.0));
        let mut put_off = HashSet::<RelationFork>::from_iter(
            lost_files.filter(|it| self.selected.includes(*it)).map(RelationFork::of),
        );
        if progress.forks.is_empty() && pending.values().all(|it| it.reported.is_empty()) {
            put_off.extend(self.named_forks_with_holes());
        }
        put_off.retain(|_| has_older);
        put_off.iter().for_each(|fork| _ = pending.entry(*fork).or_default());
        for damage in self.with_owners(std::mem::take(pending), connections) {
            let plan = online::plan(self, &damage, &mut rebuild)?;
            if (has_older && plan.lacks_intact_copy()) || put_off.contains(&damage.fork) {
                pending.insert(damage.fork, damage.suspects);
            } else {
                apply::run(self, &damage, plan, &mut rebuild, connections, progress)?;
            }
        }
        Ok(Ok(()))
    }

    /// The relations that the user named and that have a page of zeros before one that is not. If the page was
    /// written and lost between two backups, only the WAL before the newer one shows that. Such pages are mostly
    /// harmless, so that WAL is read only when nothing else explains why the relation was named.
    fn named_forks_with_holes(&self) -> impl Iterator<Item = RelationFork> {
        let named = self.selected.storage.iter().flatten();
        named.map(|&relation| RelationFork { relation, fork: Fork::Main }).filter(|&fork| {
            let length =
                self.observed_files.blocks_of(fork.relation, self.cluster.control.segment_blocks);
            let zeros = zero_or_missing(self, fork, length);
            zeros.min().is_some_and(|first| zeros.len() < u64::from(length - first))
        })
    }

    /// Reads the WAL since a backup, and adds the suspects that it shows to `pending`. Their records have passed by
    /// then, so the WAL is read again if there are any. Unless `is_searching`, only the pending forks are looked at.
    fn rebuild_from<'r>(
        &'a self,
        backup: &'a BackupRecord,
        (pending, is_searching): (&mut AllSuspects, bool),
        connections: &mut Connections<'_>,
        replayer: &'r mut Replayer<'a>,
    ) -> Result<RebuildOrRefusal<'a, 'r>> {
        self.context.observer.phase(&format!("reading the WAL since backup {}", backup.id), None);
        let numbers_of = |all: &AllSuspects| all.keys().map(|fork| fork.relation.number).collect();
        let selected_numbers =
            self.selected.storage.as_ref().map(|all| all.iter().map(|it| it.number).collect());
        let numbers = if is_searching { selected_numbers } else { Some(numbers_of(pending)) };
        let before = self.within_limit(pending);
        let request = Request { suspects: &before, numbers, copies: &[] };
        let first =
            match Rebuild::new(self, backup, request, connections.wal_position()?, replayer)? {
                Ok(first) => first,
                Err(refusal) => return Ok(Err(refusal)),
            };
        self.add_suspects(&first.pages.survey, (pending, is_searching), connections);
        let (suspects, copies) = (self.within_limit(pending), first.pages.survey.copies.clone());
        let is_copied =
            |fork: &RelationFork| copies.iter().any(|copy| copy.new == directory_of(fork.relation));
        if suspects == before && !suspects.keys().any(is_copied) {
            return Ok(Ok(first));
        }
        self.context.observer.phase("rebuilding the pages", None);
        let request =
            Request { suspects: &suspects, numbers: Some(numbers_of(pending)), copies: &copies };
        Rebuild::new(self, backup, request, connections.wal_position()?, first.into_replayer())
    }

    /// Adds the pages that the WAL has written and the disk lacks, and those that the server has reused.
    fn add_suspects(
        &self,
        survey: &Survey,
        (pending, is_searching): (&mut AllSuspects, bool),
        connections: &mut Connections<'_>,
    ) {
        let mut found = AllSuspects::new();
        for (&fork, history) in &survey.forks {
            let is_unlogged =
                fork.fork == Fork::Main && self.observed_files.is_unlogged(fork.relation);
            let is_wanted = if is_searching {
                self.selected.includes(fork.segment(0))
            } else {
                pending.contains_key(&fork)
            };
            let Some(last) = history
                .flushed
                .max()
                .max(history.reused.max())
                .filter(|_| is_wanted && !is_unlogged)
            else {
                continue;
            };
            let lost = zero_or_missing(self, fork, last + 1) & &history.flushed;
            if !lost.is_empty() || !history.reused.is_empty() {
                let mut suspects = pending.get(&fork).cloned().unwrap_or_default();
                suspects.add(self, fork, lost, &history.reused);
                found.insert(fork, suspects);
            }
        }
        let of_relations =
            self.with_owners(found, connections).into_iter().filter(|it| !it.owner.is_orphan);
        pending.extend(of_relations.map(|it| (it.fork, it.suspects)));
    }

    /// The suspects to rebuild: all but the maps, and at most [`MAX_PAGES`], with damage before mere reuse.
    fn within_limit(&self, all: &AllSuspects) -> AllSuspects {
        let mut by_need = Vec::from_iter(all.iter().filter(|(fork, _)| !fork.fork.is_map()));
        by_need.sort_by_key(|(_, it)| (it.damaged.is_empty(), it.damaged.len() + it.reused.len()));
        let mut pages = 0;
        let fitting = by_need.into_iter().filter(|(_, it)| {
            pages += it.damaged.len() + it.reused.len();
            pages <= MAX_PAGES
        });
        fitting.map(|(fork, suspects)| (*fork, suspects.clone())).collect()
    }

    fn with_owners(&self, all: AllSuspects, connections: &mut Connections<'_>) -> Vec<Damage> {
        let (mut catalog, mut all) =
            (self.cluster.catalog(connections.server), Vec::from_iter(all));
        all.sort_by_key(|(fork, _)| fork.relation.database);
        let with_owner = |(fork, suspects): (RelationFork, _)| Damage {
            fork,
            owner: Owner::of(self, fork.relation, &mut catalog),
            suspects,
        };
        all.into_iter().map(with_owner).collect()
    }
}
