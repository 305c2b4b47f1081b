//! Repairs what one check has found, from the newest backup that has each page intact.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use cluster::RepairSession;
use integrity::compare::{AncestorBackups, ObservedFiles};
use integrity::{CheckedCluster, ClusterState, SelectedFiles, ServerConnection};
use pgformat::Lsn;
use pgformat::relation::{Fork, RelationFile};
use quietio::Result;
use repo::{BackupRecord, Repository};
use roaring::RoaringBitmap;

use super::damage::{AllSuspects, Owner, RelationFork, zero_or_missing};
use super::files::{DataFiles, DiskPage};
use super::online::{self, RebuildOrRefusal, pages_of};
use super::plan::{Damage, Plan};
use super::rebuild::{Rebuild, Request};
use super::replay::Replayer;
use super::survey::{Survey, directory_of};
use super::{ForkReport, Options, Outcome, Refusal, offline, reindex};
use crate::JobContext;

/// The most pages that one repair rebuilds, which is 16 GiB of them. Each takes about 100 bytes of memory.
const MAX_PAGES: u64 = 1 << 21;
/// How often a repaired page is read back before it counts as bad. A running server may be writing it.
const READS_BACK: u32 = 20;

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
    /// The redo pointer of the checkpoint before the check.
    pub flushed_lsn: Lsn,
    /// The LSN to which the pages of a cluster that is not running are rebuilt. Its own recovery goes on from there.
    pub target_lsn: Lsn,
    /// The WAL after this LSN is ignored, because the files of a cleanly stopped standby cannot reflect it.
    pub wal_limit: Lsn,
}

/// What a repair has done so far.
pub(super) struct Progress {
    pub forks: Vec<ForkReport>,
    pub longest_lock: Option<Duration>,
    pub unsearched: Option<Refusal>,
    /// The folder for the damaged bytes, within the repair folder.
    pub saved_folder: PathBuf,
    pub has_saved: bool,
    /// The blocks whose damaged bytes have been saved, and whether the fork is marked for REINDEX.
    prepared: BTreeMap<RelationFork, (RoaringBitmap, bool)>,
}

impl Progress {
    pub fn new() -> Self {
        let name =
            format!("{}-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"), std::process::id());
        let (forks, prepared) = Default::default();
        Progress {
            forks,
            longest_lock: None,
            unsearched: None,
            saved_folder: name.into(),
            has_saved: false,
            prepared,
        }
    }

    pub fn has_prepared(&self, fork: RelationFork) -> bool {
        self.prepared.contains_key(&fork)
    }

    /// Does what must be durable before a plan is carried out: saves the damaged bytes, in a file for each run of
    /// blocks, and notes which indexes are to be rebuilt. The pages will no longer show either.
    pub fn prepare(&mut self, job: &Job<'_>, fork: RelationFork, plan: &Plan) -> Result<()> {
        let (saved, is_marked) = self.prepared.entry(fork).or_default();
        let blocks =
            Vec::from_iter(plan.replacements.keys().copied().filter(|&block| saved.insert(block)));
        for run in blocks.chunk_by(|left, right| left + 1 == *right && right % 1024 != 0) {
            let mut pages = Vec::new();
            for &block in run {
                pages.push(match job.files.read(fork, block)? {
                    DiskPage::Bad(bytes) | DiskPage::Partial(bytes) => (block, bytes),
                    _ => (block, Vec::new()),
                });
            }
            for part in pages.split(|(_, bytes)| bytes.is_empty()).filter(|part| !part.is_empty()) {
                let name = format!(
                    "{}-block-{}",
                    job.files.path_of(fork.segment(0)).replace('/', "-"),
                    part[0].0
                );
                job.files.keep(
                    &self.saved_folder.join(name),
                    &Vec::from_iter(part.iter().flat_map(|(_, it)| it).copied()),
                )?;
                self.has_saved = true;
            }
        }
        if plan.needs_reindex && !std::mem::replace(is_marked, true) {
            reindex::mark(&job.files, fork.relation)?;
        }
        Ok(())
    }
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

    fn session(&mut self) -> Result<Option<&mut RepairSession>> {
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
        let (mut replayer, mut is_searching) = (Replayer::new(self)?, true);
        for (index, &backup) in backups.iter().enumerate() {
            let _lease = self.repository.lease(&[backup.id], &*self.context.observer);
            let lost_files = backup
                .corrupt_files
                .iter()
                .filter(|it| it.is_lost)
                .filter_map(|it| RelationFile::parse(&it.path.0));
            let lost_forks = HashSet::<RelationFork>::from_iter(
                lost_files.filter(|it| self.selected.includes(*it)).map(RelationFork::of),
            );
            let has_older = index + 1 < backups.len();
            let mut rebuild = match self.rebuild_from(
                backup,
                (&mut pending, is_searching),
                connections,
                &mut replayer,
            ) {
                Err(error) if error.is_damage() => {
                    self.context.observer.warn(&error.to_string());
                    Err(Refusal::NoIntactCopy)
                }
                outcome => outcome?,
            };
            match rebuild {
                Err(found @ (Refusal::OtherHistory | Refusal::NoIntactCopy)) => {
                    refusal = found;
                    continue;
                }
                Err(found) => {
                    refusal = found;
                    break;
                }
                Ok(_) => is_searching = false,
            }
            // Only an earlier backup shows what became of the pages that this one already lacked.
            lost_forks
                .iter()
                .filter(|_| has_older)
                .for_each(|fork| _ = pending.entry(*fork).or_default());
            for damage in self.with_owners(std::mem::take(&mut pending), connections) {
                let plan = online::plan(self, &damage, &mut rebuild)?;
                if has_older && (plan.lacks_intact_copy() || lost_forks.contains(&damage.fork)) {
                    pending.insert(damage.fork, damage.suspects);
                } else {
                    self.repair(&damage, plan, &mut rebuild, connections, progress)?;
                }
            }
            if pending.is_empty() {
                break;
            }
        }
        progress.unsearched = is_searching.then_some(refusal);
        for damage in self.with_owners(pending, connections) {
            let plan = Plan::new(self, &damage, Err(refusal))?;
            self.repair(&damage, plan, &mut Err(refusal), connections, progress)?;
        }
        Ok(())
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
        let fitting = by_need.into_iter().filter(|(fork, it)| {
            pages += it.damaged.len() + it.reused.len();
            if pages > MAX_PAGES && it.damaged.is_empty() {
                let path = self.files.path_of(fork.segment(0));
                self.context.observer.warn(&format!(
                    "too many pages of {path} were reused to tell whether any was lost"
                ));
            }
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

    /// Carries out the plan for one fork, reads the pages back, and adds the outcome to `progress`.
    fn repair(
        &self,
        damage: &Damage,
        mut plan: Plan,
        rebuild: &mut RebuildOrRefusal<'_, '_>,
        connections: &mut Connections<'_>,
        progress: &mut Progress,
    ) -> Result<()> {
        let Damage { fork, owner, .. } = damage;
        let mut report = ForkReport {
            owner: owner.clone(),
            fork: fork.fork,
            path: self.files.path_of(fork.segment(0)),
            backup: rebuild.as_ref().ok().map(|it| it.backup.id),
            blocks: BTreeMap::new(),
            is_length_restored: false,
            needs_reindex: false,
            rows_until: None,
        };
        if !self.options.dry_run {
            match if plan.has_work() { connections.session()? } else { None } {
                Some(session) => {
                    plan = online::apply(self, (session, progress), damage, rebuild, &mut report)?
                }
                None => {
                    progress.prepare(self, *fork, &plan)?;
                    offline::apply(self, *fork, &plan, pages_of(rebuild))?;
                }
            }
            progress.prepare(
                self,
                *fork,
                &Plan { needs_reindex: plan.needs_reindex, ..Plan::default() },
            )?;
        }
        for (block, replacement) in plan.replacements {
            report.blocks.entry(replacement.outcome()).or_default().insert(block);
        }
        report.is_length_restored |= !plan.short_files.is_empty();
        if !self.options.dry_run {
            self.read_back(*fork, &mut report)?;
        }
        plan.left
            .into_iter()
            .for_each(|(outcome, blocks)| *report.blocks.entry(outcome).or_default() |= blocks);
        (report.needs_reindex, report.rows_until) = (plan.needs_reindex, plan.rows_until);
        progress
            .forks
            .extend((!report.blocks.is_empty() || report.is_length_restored).then_some(report));
        Ok(())
    }

    fn read_back(&self, fork: RelationFork, report: &mut ForkReport) -> Result<()> {
        let mut bad = RoaringBitmap::new();
        for (_, blocks) in report.blocks.iter_mut().filter(|(outcome, _)| outcome.is_repair()) {
            for block in blocks.iter() {
                let mut reads = 0;
                while matches!(
                    self.files.read(fork, block)?,
                    DiskPage::Bad(_) | DiskPage::Partial(_)
                ) {
                    reads += 1;
                    if reads == READS_BACK {
                        bad.insert(block);
                        break;
                    }
                    self.context.interrupt().sleep(Duration::from_millis(5))?;
                }
            }
            *blocks -= &bad;
        }
        *report.blocks.entry(Outcome::Refused(Refusal::NotKept)).or_default() |= bad;
        report.blocks.retain(|_, blocks| !blocks.is_empty());
        Ok(())
    }
}
