//! Decides which of one fork's suspect pages are damaged, and which of those can safely be put back.

use std::collections::BTreeMap;

use integrity::ClusterState;
use pgformat::catalog::{self, BTREE_AM_OID, HASH_AM_OID};
use pgformat::relation::Fork;
use pgformat::{Lsn, index_page, page};
use quietio::Result;
use roaring::RoaringBitmap;

use super::damage::{Owner, RelationFork, Suspects};
use super::files::{DiskPage, ShortFile};
use super::job::Job;
use super::rebuild::{ForkVersions, Pages, Source, Version};
use super::survey::{ForkHistory, Survey};
use super::{Outcome, Refusal, maps};

/// The rebuilt pages, or why there are none.
pub(super) type Rebuilt<'p, 'a, 'r> = std::result::Result<&'p Pages<'a, 'r>, Refusal>;

pub(super) struct Damage {
    pub fork: RelationFork,
    pub owner: Owner,
    pub suspects: Suspects,
}

#[derive(Clone, Copy)]
pub(super) enum Replacement {
    Rebuilt(Version),
    MapPage,
    /// The page cannot be rebuilt, but a running server may have it in shared buffers.
    OnlyFromBuffers(Refusal),
}

#[derive(Default)]
pub(super) struct Plan {
    pub replacements: BTreeMap<u32, Replacement>,
    /// The damaged blocks that get no replacement.
    pub left: BTreeMap<Outcome, RoaringBitmap>,
    pub short_files: Vec<ShortFile>,
    /// The replaced blocks that are zeros or missing, so that the server takes them for empty.
    pub lost: RoaringBitmap,
    /// The unfrozen transaction IDs in the rebuilt heap pages.
    pub xids: RoaringBitmap,
    pub needs_reindex: bool,
    pub rows_until: Option<Lsn>,
    /// Why it is unknown whether some reused page was in use when the server took it for unused.
    pub unsearched: Option<Refusal>,
}

impl Replacement {
    pub fn outcome(self) -> Outcome {
        match self {
            Replacement::Rebuilt(Version { source: Source::Backup, .. }) => Outcome::FromBackup,
            Replacement::Rebuilt(Version { source: Source::Wal(_), .. }) => Outcome::FromWal,
            Replacement::Rebuilt(_) | Replacement::MapPage => Outcome::Reset,
            Replacement::OnlyFromBuffers(refusal) => Outcome::Refused(refusal),
        }
    }

    pub fn page(
        self,
        job: &Job<'_>,
        rebuilt: Rebuilt<'_, '_, '_>,
        fork: RelationFork,
        block: u32,
    ) -> Result<Option<Vec<u8>>> {
        Ok(match self {
            Replacement::Rebuilt(version) => {
                let pages =
                    rebuilt.expect("a plan should have rebuilt pages only if the WAL was read");
                pages
                    .page(
                        pages.versions_of(fork).expect("a planned fork should be rebuilt"),
                        block,
                        version,
                    )?
                    .ok()
            }
            Replacement::MapPage => Some(maps::new_page(job, fork, block)?),
            Replacement::OnlyFromBuffers(_) => None,
        })
    }
}

impl Plan {
    /// The fork must be up to date in `rebuilt`.
    pub fn new(job: &Job<'_>, damage: &Damage, rebuilt: Rebuilt<'_, '_, '_>) -> Result<Self> {
        let (Damage { fork, owner, suspects }, mut plan) = (damage, Plan::default());
        suspects.with_future_lsn.iter().for_each(|block| plan.refuse(block, Refusal::FutureLsn));
        let history =
            rebuilt.map(|pages| (pages, pages.versions_of(*fork), pages.survey.forks.get(fork)));
        match history {
            _ if fork.fork.is_map() => plan.reset_map(job, damage)?,
            Ok((_, _, Some(ForkHistory { is_dropped: true, .. }))) => return Ok(Plan::default()),
            _ if owner.is_orphan => plan.refuse_damaged(job, damage, Refusal::Orphan)?,
            _ if fork.fork == Fork::Main && job.observed_files.is_unlogged(fork.relation) => {
                plan.refuse_damaged(job, damage, Refusal::Unlogged)?
            }
            Err(refusal) => plan.refuse_damaged(job, damage, refusal)?,
            Ok((_, None, _)) => plan.refuse_damaged(job, damage, Refusal::TooManyPages)?,
            Ok((_, _, None)) => plan.refuse_damaged(job, damage, Refusal::NoIntactCopy)?,
            Ok((pages, Some(versions), Some(history))) => {
                plan.rebuild(job, damage, pages, versions, history)?
            }
        }
        if !suspects.reused.is_empty() && matches!(history, Err(_) | Ok((_, None, _))) {
            plan.unsearched = Some(history.err().unwrap_or(Refusal::TooManyPages));
        }
        if !plan.short_files.is_empty()
            && !job.files.full_path(fork.segment(0)).with_file_name("").is_dir()
        {
            plan.give_up(Refusal::MissingDirectory);
        } else if job.is_running() && !job.is_standby && owner.oid.is_none() {
            plan.give_up(if owner.is_orphan { Refusal::Orphan } else { Refusal::UnknownRelation });
        }
        Ok(plan)
    }

    pub fn has_work(&self) -> bool {
        !self.replacements.is_empty() || !self.short_files.is_empty()
    }

    /// Whether an older backup may have what this plan lacks.
    pub fn lacks_intact_copy(&self) -> bool {
        let is_lacking = |outcome: Outcome| outcome == Outcome::Refused(Refusal::NoIntactCopy);
        self.left
            .keys()
            .copied()
            .chain(self.replacements.values().map(|it| it.outcome()))
            .any(is_lacking)
    }

    /// Refuses all that was to be replaced. A page that had a reason already keeps it.
    pub fn give_up(&mut self, refusal: Refusal) {
        if self.replacements.is_empty() && !self.short_files.is_empty() {
            self.refuse(0, refusal);
        }
        for (block, replacement) in std::mem::take(&mut self.replacements) {
            self.refuse(
                block,
                if let Replacement::OnlyFromBuffers(first) = replacement { first } else { refusal },
            );
        }
        self.short_files.clear();
    }

    fn refuse(&mut self, block: u32, refusal: Refusal) {
        self.left.entry(Outcome::Refused(refusal)).or_default().insert(block);
    }

    /// Refuses to rebuild a page. A buffer does not mend a lost page, since the server may have reused it.
    fn refuse_to_rebuild(
        &mut self,
        job: &Job<'_>,
        block: u32,
        on_disk: &DiskPage,
        refusal: Refusal,
    ) {
        match on_disk {
            DiskPage::Bad(_) if job.is_running() => {
                _ = self.replacements.insert(block, Replacement::OnlyFromBuffers(refusal))
            }
            _ => self.refuse(block, refusal),
        }
    }

    fn refuse_damaged(&mut self, job: &Job<'_>, damage: &Damage, refusal: Refusal) -> Result<()> {
        for block in &damage.suspects.reported {
            match job.files.read(damage.fork, block)? {
                DiskPage::Intact(_) => {}
                on_disk => self.refuse_to_rebuild(job, block, &on_disk, refusal),
            }
        }
        Ok(())
    }

    fn reset_map(&mut self, job: &Job<'_>, Damage { fork, suspects, .. }: &Damage) -> Result<()> {
        for block in &suspects.reported {
            match job.files.read(*fork, block)? {
                DiskPage::Missing | DiskPage::Zeros => continue,
                DiskPage::Partial(_) => self.short_files = job.files.short_files(*fork, block + 1),
                DiskPage::Bad(_) | DiskPage::Intact(_) => {}
            }
            self.replacements.insert(block, Replacement::MapPage);
        }
        Ok(())
    }

    fn rebuild(
        &mut self,
        job: &Job<'_>,
        damage: &Damage,
        pages: &Pages<'_, '_>,
        versions: &ForkVersions,
        history: &ForkHistory,
    ) -> Result<()> {
        let Damage { fork, owner, suspects } = damage;
        let is_reused = self.find_reuse(pages, versions)?;
        let mut length = history.length();
        let (mut oldest_lost_index_page, mut has_lost_rows, mut must_stay_short) =
            (None, false, None);
        for block in suspects.damaged_below(length) | &suspects.reported {
            let (on_disk, version) = (
                job.files.read(*fork, block)?,
                versions.current.get(&block).copied().unwrap_or_default(),
            );
            let is_bad = matches!(on_disk, DiskPage::Bad(_) | DiskPage::Partial(_));
            let is_missing = matches!(on_disk, DiskPage::Missing | DiskPage::Partial(_));
            match version.source {
                _ if matches!(on_disk, DiskPage::Intact(_)) => continue,
                Source::Unused if !is_bad => continue,
                Source::Wal(lsn)
                    if lsn > job.flushed_lsn && job.recovery_will_overwrite(&on_disk) =>
                {
                    self.left
                        .entry(Outcome::LeftToRecovery)
                        .or_default()
                        .extend(is_bad.then_some(block));
                    continue;
                }
                _ => {}
            }
            let bytes = match pages.page(versions, block, version)? {
                Ok(bytes) => bytes,
                Err(refusal) => {
                    self.refuse_to_rebuild(job, block, &on_disk, refusal);
                    must_stay_short = must_stay_short.or(is_missing.then_some(refusal));
                    continue;
                }
            };
            if page::is_zeros(&bytes) && !is_bad {
                continue;
            } else if page::is_heap(&bytes)
                && !version.is_behind
                && !self.add_xids(&bytes, damage, &pages.survey)
            {
                self.refuse(block, Refusal::VacuumedPast);
                must_stay_short =
                    must_stay_short.or((is_missing && is_bad).then_some(Refusal::VacuumedPast));
                continue;
            }
            if is_missing || !is_bad {
                self.lost.insert(block);
                length = length.max(block + 1);
                has_lost_rows |= page::is_heap(&bytes) && catalog::has_used_items(&bytes);
                if !page::is_heap(&bytes) && !page::is_zeros(&bytes) {
                    oldest_lost_index_page = Some(
                        page::lsn(&bytes).min(oldest_lost_index_page.unwrap_or(Lsn(u64::MAX))),
                    );
                }
            }
            self.replacements.insert(block, Replacement::Rebuilt(version));
        }
        self.left.retain(|_, blocks| !blocks.is_empty());

        let has_vanished = !job.files.full_path(fork.segment(0)).exists();
        let is_left_to_recovery = job.recovery_will_overwrite(&DiskPage::Missing)
            && (!has_vanished || history.created_at > job.flushed_lsn);
        if suspects.missing_from.is_some()
            && (!self.lost.is_empty() || (self.left.is_empty() && !is_left_to_recovery))
        {
            self.short_files = job.files.short_files(*fork, length);
        }
        // A page that cannot be rebuilt must not turn into zeros, which the server would take for an empty page.
        if let Some(refusal) = must_stay_short {
            self.leave_lost_pages(Outcome::Refused(refusal));
            return Ok(());
        }
        // A standby changes no index by itself, and a server that cannot open a relation acts on none of its pages.
        if job.was_always_standby || has_vanished || fork.fork != Fork::Main {
            return Ok(());
        }
        self.needs_reindex = has_lost_rows;
        if owner.relation.as_ref().map_or(oldest_lost_index_page.is_some(), |it| it.kind == b'i') {
            self.judge_index(owner, oldest_lost_index_page, is_reused, &pages.survey);
        }
        Ok(())
    }

    /// Refuses the pages that were in use when the server took them for unused, and returns whether there are any.
    fn find_reuse(&mut self, pages: &Pages<'_, '_>, versions: &ForkVersions) -> Result<bool> {
        let mut is_found = false;
        for discarded in &versions.discarded {
            let refusal = match discarded.version {
                Version { source: Source::CorruptInBackup, .. } => Refusal::NoIntactCopy,
                Version { is_behind: false, .. } => {
                    let bytes = match pages.page(versions, discarded.block, discarded.version)? {
                        Ok(bytes) => bytes,
                        Err(refusal) => {
                            self.unsearched = Some(refusal);
                            continue;
                        }
                    };
                    let was_in_use = match page::is_heap(&bytes) {
                        true => catalog::has_used_items(&bytes),
                        false => {
                            discarded.cause == Refusal::Reused && index_page::is_in_use(&bytes)
                        }
                    };
                    // A backup that ran during the reuse may have the later page.
                    if !was_in_use
                        || page::lsn(&bytes) > discarded.lsn
                        || discarded.is_by_writer_of(&bytes)
                    {
                        continue;
                    }
                    self.offer_rows_until(discarded.xl_prev);
                    discarded.cause
                }
                _ => continue,
            };
            self.refuse(discarded.block, refusal);
            is_found = true;
        }
        Ok(is_found)
    }

    /// Notes the transactions that a heap page names. Returns false if VACUUM has declared any of them frozen, since
    /// pg_xact may then no longer say whether it committed.
    fn add_xids(
        &mut self,
        bytes: &[u8],
        Damage { fork, owner, .. }: &Damage,
        survey: &Survey,
    ) -> bool {
        let (xids, multixacts) = catalog::unfrozen_ids(bytes);
        let oid = owner.oid.unwrap_or(fork.relation.number);
        if let Some(limits) = survey.freeze_limits.get(&(fork.relation.database, oid))
            && (xids.iter().any(|&xid| catalog::precedes(xid, limits.relfrozenxid))
                || multixacts
                    .iter()
                    .any(|&multixact| catalog::precedes(multixact, limits.relminmxid)))
        {
            self.offer_rows_until(limits.set_after);
            return false;
        }
        self.xids.extend(xids);
        true
    }

    /// Decides whether an index with lost pages must be rebuilt. VACUUM passes over a page of zeros, whose entries
    /// may then point to rows that are gone. Otherwise a B-tree or hash index raises an error at such a page, where
    /// other kinds may go on without it.
    fn judge_index(
        &mut self,
        owner: &Owner,
        oldest_lost_page: Option<Lsn>,
        is_reused: bool,
        survey: &Survey,
    ) {
        let vacuumed_at = owner
            .table
            .as_ref()
            .map_or(Some(&Lsn(u64::MAX)), |it| survey.vacuumed_at.get(&it.storage));
        let is_stale = is_reused
            || oldest_lost_page.zip(vacuumed_at).is_some_and(|(page, vacuum)| page < *vacuum);
        let raises_errors = matches!(owner.relam, Some(BTREE_AM_OID | HASH_AM_OID));
        self.needs_reindex = is_stale || (oldest_lost_page.is_some() && !raises_errors);
        // REINDEX may need a catalog's index in order to run, so that gets its pages back in any case.
        if is_stale && !owner.may_be_catalog() {
            self.leave_lost_pages(Outcome::LeftToReindex);
        }
        if self.needs_reindex
            && let Some(reused) = self.left.remove(&Outcome::Refused(Refusal::Reused))
        {
            *self.left.entry(Outcome::LeftToReindex).or_default() |= reused;
            self.rows_until = None;
        }
    }

    fn leave_lost_pages(&mut self, outcome: Outcome) {
        for block in std::mem::take(&mut self.lost) {
            self.replacements.remove(&block);
            self.left.entry(outcome).or_default().insert(block);
        }
        self.short_files.clear();
    }

    fn offer_rows_until(&mut self, lsn: Lsn) {
        self.rows_until = Some(self.rows_until.map_or(lsn, |earlier| earlier.min(lsn)));
    }
}

impl Job<'_> {
    /// Whether a page is left alone if the WAL overwrites it after the last checkpoint. A crash tears such pages,
    /// and a standby can stop without writing them at all.
    fn recovery_will_overwrite(&self, on_disk: &DiskPage) -> bool {
        match self.cluster.state {
            ClusterState::Crashed => true,
            ClusterState::Stopped => {
                self.is_standby && matches!(on_disk, DiskPage::Zeros | DiskPage::Missing)
            }
            ClusterState::Primary | ClusterState::Standby => false,
        }
    }
}
