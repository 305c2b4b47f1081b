//! Chooses the backup and the timeline for a recovery target, and checks that the WAL reaches the target.

use jiff::Timestamp;
use pgformat::Timeline;
use quietio::{Error, Observer, Result, WorkerPool};
use repo::{BackupList, BackupRecord};

use super::seek::{self, Attempt, SeekResult, StopPoint};
use super::{MinimalWalLevel, MissingWal, RecoveryPlan, RecoveryRequest, Replay, Target};
use crate::branch::Branch;
use crate::cluster_history::ClusterHistory;
use crate::generation::Generation;
use crate::ranges::RecoverableRanges;
use crate::ranking::{BranchRole, Ranking, ambiguity_error, unreadable_candidate};
use crate::scan::{ScanEnd, WalScan};
use crate::time::show_time;

struct Search<'a> {
    request: &'a RecoveryRequest,
    backup_list: &'a BackupList,
    scan: WalScan<'a>,
    generation: &'a Generation<'a>,
    ranking: Ranking<'a>,
}

impl ClusterHistory<'_> {
    /// Chooses the backup and the timeline for a recovery, and checks every WAL record up to its target.
    pub fn plan(
        &self,
        request: &RecoveryRequest,
        workers: &WorkerPool,
        observer: &dyn Observer,
    ) -> Result<RecoveryPlan> {
        let listed = self.backup_list.choose(request.backup)?;
        let record = if request.backup.is_some() {
            listed.record()?
        } else {
            let time = if let Target::Time(time) = request.target { time } else { Timestamp::MAX };
            let found = self.newest_backup_at(time)?.or(self.backup_list.records().next_back());
            found.map_or_else(|| listed.record(), Ok)?
        };
        let generation = &*self.generation(record.generation, &record.cluster)?;
        let (scan, backup_list) =
            (WalScan { workers, observer, with_payloads: false }, self.backup_list);
        let search =
            Search { request, backup_list, scan, generation, ranking: Ranking::of(generation)? };
        let needs_newest = matches!(request.target, Target::Latest | Target::Immediate);
        if needs_newest
            && request.backup.is_none()
            && let Some(doubt) = self.doubt_about_generation(record.generation)
        {
            return Err(doubt);
        }
        let mut plan = if needs_newest
            && request.timeline.is_none()
            && !request.must_stop
            && generation.wal_archives.iter().all(|it| it.is_empty())
            && generation.wal_archives[0].archive.rings()?.is_empty()
        {
            search.without_archive(record)?
        } else {
            observer.phase("checking the WAL", None);
            search.run()?
        };
        // The newest backup's record is unreadable, so it is unknown where that backup ends. An older backup
        // stands in for it only if the archived WAL has a commit from after the unreadable backup began.
        if needs_newest && listed.record.is_none() {
            let last_commit = plan.replay.as_ref().and_then(|replay| replay.last_commit);
            if request.target == Target::Immediate || last_commit < Some(listed.id.began_at()) {
                listed.record()?;
            }
            plan.passed_over = Some(listed.id);
        }
        if request.target == Target::Latest && request.backup.is_none() {
            for number in self.later_without_backup(generation.number)? {
                observer.warn(&format!(
                    "the cluster has gone on in generation {number}, as after pg_upgrade or a change of the WAL segment size, and has no backup there, so this recovery leaves out its later commits"
                ));
            }
        }
        Ok(plan)
    }
}

impl Search<'_> {
    /// Plans a recovery that stops at a backup's own end, for a repository without archived WAL. The backup
    /// is `named` if the user asked for one, and otherwise the production server's newest.
    fn without_archive(&self, named: &BackupRecord) -> Result<RecoveryPlan> {
        let record = match self.ranking.candidates[..] {
            _ if self.request.backup.is_some() => named,
            [production] => production.backups.last().expect("a candidate has a backup"),
            _ => return Err(ambiguity_error(&self.ranking.candidates)?),
        };
        self.mention_newer_backup(record);
        let is_of_copy = self.generation.is_of_copy(record);
        Ok(RecoveryPlan { backup: record.id, is_of_copy, replay: None, passed_over: None })
    }

    /// Tells the user if a backup of a server other than production is newer than the `chosen` backup.
    fn mention_newer_backup(&self, chosen: &BackupRecord) {
        let of_others = self.ranking.others.iter().filter_map(|branch| branch.backups.last());
        let newer = of_others.filter(|record| {
            self.backup_list.is_newer(record.id, chosen.id)
                && self.ranking.role_of(record) == BranchRole::Other
        });
        let newest = newer.max_by_key(|record| (record.sequence, record.stopped_at));
        if let Some(BackupRecord { id, .. }) = newest.filter(|_| self.request.backup.is_none()) {
            self.scan.observer.note(&format!(
                "backup {id} is newer than the one being restored, but is from a restored copy or an abandoned timeline, not from the production server's history; give --backup to restore it"
            ));
        }
    }

    fn seek<'b>(&self, branch: &'b Branch<'b>) -> Result<Attempt<'b>> {
        seek::along_branch(&self.scan, branch, self.request, self.backup_list)
    }

    fn run(&self) -> Result<RecoveryPlan> {
        let Search { request, ranking, .. } = self;
        let is_wanted = |branch: &&Branch<'_>| {
            request.timeline.is_none_or(|timeline| timeline == branch.timeline())
                && request.backup.is_none_or(|id| branch.backups.iter().any(|it| it.id == id))
        };
        let mut branches = ranking.by_preference().filter(is_wanted);
        let Some(preferred) = branches.next() else {
            let timeline =
                request.timeline.map_or("any timeline".into(), |it| format!("timeline {it}"));
            let problem = match request.backup {
                Some(id) => format!("backup {id} does not belong to the history of {timeline}"),
                None => format!("no backup belongs to the history of {timeline}"),
            };
            return Err(self.refusal(problem, None)?);
        };
        // Collect the timelines to search if the recovery target is not on the preferred timeline, which is
        // normally the production server's. Timelines written by restored copies of the cluster are left out,
        // unless the same copy wrote the preferred timeline.
        let others: Vec<_> = branches
            .filter(|it| it.copied_at == preferred.copied_at || it.copied_at.is_none())
            .collect();
        if request.timeline.is_none()
            && request.target != Target::Immediate
            && let Some(damage) = unreadable_candidate(self.generation, preferred)?
        {
            return Err(repo::Error::Damaged(damage.clone()).into());
        }
        let candidates: Vec<_> = ranking.candidates.iter().copied().filter(is_wanted).collect();
        if candidates.len() > 1 && request.target == Target::Latest {
            return Err(ambiguity_error(&candidates)?);
        }
        let first = self.seek(preferred)?;
        if candidates.len() > 1 && !self.is_shared(&first, &candidates)? {
            return Err(ambiguity_error(&candidates)?);
        }
        match request.target {
            Target::Latest => self.plan_to_latest(first),
            Target::Time(_) => self.plan_to_time(first, &others),
            _ => self.plan_to_record(first, &others),
        }
    }

    /// Whether the recovery can go ahead although it is unclear which of the timelines `candidates` is the
    /// production server's. It can if they all reach the recovery target at the same WAL record. `attempt` is
    /// the finished search for the target on the first of those timelines.
    fn is_shared(&self, attempt: &Attempt<'_>, candidates: &[&Branch<'_>]) -> Result<bool> {
        let preferred = attempt.branch;
        let Some(point) = attempt.reached() else { return Ok(false) };
        let timeline = preferred.history.timeline_at(point.lsn);
        for &candidate in candidates.iter().filter(|&&it| !std::ptr::eq(it, preferred)) {
            let reached = self.seek(candidate)?.reached();
            if reached.is_none_or(|it| it.end != point.end)
                || !candidate.shares(preferred, timeline, point.end)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Plans a recovery to the end of the WAL, and warns of any commits that it leaves out.
    fn plan_to_latest(&self, attempt: Attempt<'_>) -> Result<RecoveryPlan> {
        let (request, observer, branch) = (self.request, self.scan.observer, attempt.branch);
        attempt.record.inspect(|record| self.mention_newer_backup(record));
        let SeekResult::Ended(scan_end, last) = attempt.result else {
            return Err(self.unreachable_error(&attempt)?);
        };
        let will_stream = request.standby && !request.must_stop;
        match scan_end {
            ScanEnd::Gap(segment) if will_stream && attempt.wal_level_minimal_at.is_none() => observer.warn(&format!(
                "the archive lacks WAL segment {segment}, so the standby must get it from its primary"
            )),
            ScanEnd::Gap(_) => return Err(self.unreachable_error(&attempt)?),
            ScanEnd::NotContinued
                if branch.is_archived && request.backup.is_none() && !request.accept_loss && !will_stream =>
            {
                let problem = "the archived WAL begins only after the newest backup ended, so the commits in it cannot be recovered";
                let advice = "store the missing WAL with `pgquiet wal push`, or give `--target immediate` to restore the backup without those commits";
                return Err(self.refusal(problem.into(), Some(advice.into()))?);
            }
            ScanEnd::NotContinued => observer.warn(
                "the WAL archive does not continue this backup (the WAL that follows the backup is not archived), so recovery stops at the backup's end, and later commits are left out",
            ),
            _ => {}
        }
        branch.conflict().inspect(|problem| observer.warn(problem));
        let rings_matter = scan_end != ScanEnd::NotContinued || request.backup.is_none();
        for ring in branch.wal_archive.unreadable_rings.iter().filter(|_| rings_matter) {
            let problem = format!(
                "the last commits may be only in a receiver's ring buffer of WAL, and {ring}"
            );
            if !request.accept_loss && !will_stream {
                let hint = "restore on the receiver's host as a user who can read the ring file, or copy that file to the same \
                            path on this host, or give --accept-loss to recover without those commits";
                return Err(Error::refused(problem, hint));
            }
            observer.warn(&problem);
        }
        let reached = attempt.active_until();
        for other in self.generation.branches.iter().filter(|&it| !std::ptr::eq(it, branch)) {
            let last_commit = other.last_commit()?.map(|commit| commit.time);
            if let Some(time) = last_commit.filter(|&time| Some(time) > reached) {
                observer.warn(&format!(
                    "timeline {} has commits up to {}, which this recovery along timeline {} leaves out",
                    other.timeline(), show_time(time), branch.timeline()
                ));
            }
        }
        // If the timeline to recover has no archived WAL segment yet, set an explicit stop LSN. Without one,
        // the restored server would replay the parent timeline's WAL past the switch point.
        let may_continue = scan_end == ScanEnd::EndOfWal && last.timeline == branch.timeline();
        let must_stop = request.must_stop || !(may_continue || request.standby);
        Ok(self.make_plan(&attempt, last, must_stop))
    }

    /// Plans a recovery to a target time, along the timeline that was in use at that time. That need not be
    /// the production server's present timeline: commits that an earlier point-in-time recovery undid exist
    /// only on the older timeline.
    fn plan_to_time(&self, first: Attempt<'_>, others: &[&Branch<'_>]) -> Result<RecoveryPlan> {
        let mut attempts = vec![first];
        for branch in others {
            let latest = attempts.iter().map(Attempt::active_until).max().flatten();
            if attempts.iter().any(|it| it.spans_target_time && it.active_until() == latest) {
                break;
            }
            attempts.push(self.seek(branch)?);
        }
        // Running out of WAL before the target time is normally an error, since later commits may not be
        // archived yet. But if any timeline has WAL past the target time, a timeline that ends earlier may be
        // recovered to its end.
        let is_target_passed = attempts.iter().any(|attempt| attempt.reached().is_some());
        let usable = attempts.iter().rev().filter_map(|attempt| match attempt.result {
            SeekResult::Ended(ScanEnd::EndOfWal, last) if is_target_passed => Some((attempt, last)),
            _ => Some((attempt, attempt.reached()?)),
        });
        let Some((best, point)) = usable.max_by_key(|(attempt, _)| attempt.active_until()) else {
            return Err(self.unreachable_error(&attempts[0])?);
        };
        for other in &attempts {
            if let SeekResult::Ended(ScanEnd::Gap(segment), _) = other.result
                && other.active_until() >= best.active_until()
                && !best.branch.history.includes(segment.timeline, segment.end())
                && (!best.spans_target_time || other.active_until() > best.active_until())
            {
                return Err(self.unreachable_error(other)?);
            }
        }
        self.mention_other_timeline(attempts[0].branch, point);
        Ok(self.make_plan(best, point, true))
    }

    /// Plans a recovery to the backup's end, an LSN, a transaction or a restore point, along the first
    /// timeline that reaches that target.
    fn plan_to_record(&self, first: Attempt<'_>, others: &[&Branch<'_>]) -> Result<RecoveryPlan> {
        let preferred = first.branch;
        if let Some(point) = first.reached() {
            return Ok(self.make_plan(&first, point, true));
        }
        // The same LSN or transaction ID can mean different things on different timelines. So if the recovery
        // target may lie in a WAL gap of the first-choice timeline, a match on another timeline is accepted
        // only in WAL that both timelines share.
        let may_be_in_gap = matches!(first.result, SeekResult::Ended(ScanEnd::Gap(_), _));
        for branch in others {
            let attempt = self.seek(branch)?;
            let is_acceptable = |point: &StopPoint| {
                !may_be_in_gap || preferred.history.includes(point.timeline, point.end)
            };
            if let Some(point) = attempt.reached().filter(is_acceptable) {
                self.mention_other_timeline(preferred, point);
                return Ok(self.make_plan(&attempt, point, true));
            }
        }
        Err(self.unreachable_error(&first)?)
    }

    fn mention_other_timeline(&self, preferred: &Branch<'_>, point: StopPoint) {
        if !preferred.history.includes(point.timeline, point.end) {
            self.scan.observer.note(&format!(
                "the recovery target is on timeline {}, which the cluster has since left for timeline {}; give --target-timeline to choose the timeline",
                point.timeline, preferred.timeline()
            ));
        }
    }

    fn make_plan(&self, attempt: &Attempt<'_>, last: StopPoint, must_stop: bool) -> RecoveryPlan {
        let branch = attempt.branch;
        let record = attempt.record.expect("a recovery was planned without a backup to start from");
        // When recovery has a stop LSN, `recovery_target_timeline` is the timeline of the last WAL segment to
        // replay, so that the server asks only for WAL files that were checked while planning the recovery.
        let timeline = if must_stop { last.timeline } else { branch.timeline() };
        let highest_archived = branch.wal_archive.histories.last();
        let tablespaces = attempt.tablespaces.iter().filter(|(lsn, _)| *lsn <= last.lsn);
        let replay = Replay {
            timeline,
            archive: (timeline > Timeline(1)).then(|| branch.wal_archive.archive.number()),
            highest_timeline: highest_archived.map_or(timeline, |&it| it.max(timeline)),
            may_fetch: branch.is_archived || must_stop,
            proven: record.wal_ends().1.end..last.end,
            stop: must_stop.then_some(last.lsn),
            last_commit: last.last_commit,
            limits: attempt.limits,
            copied_databases: attempt.copied_databases.iter().copied().collect(),
            read_pages: attempt.read_pages.clone(),
            created_tablespaces: tablespaces.map(|(_, created)| created.clone()).collect(),
            in_place_edits: attempt.in_place_edits.clone(),
        };
        let is_of_copy = self.generation.is_of_copy(record);
        let passed_over = attempt.passed_over.map(|record| record.id);
        RecoveryPlan { backup: record.id, is_of_copy, replay: Some(replay), passed_over }
    }

    /// The error that says why the search of the WAL, `attempt`, did not reach the recovery target.
    fn unreachable_error(&self, attempt: &Attempt<'_>) -> Result<Error> {
        let target = &self.request.target;
        let SeekResult::Ended(scan_end, last) = attempt.result else {
            let backup =
                self.request.backup.map_or("the oldest backup".into(), |id| format!("backup {id}"));
            return self.refusal(format!("{target} is before the end of {backup}, which is the earliest point at which recovery can stop"), None);
        };
        if let (ScanEnd::Gap(segment), Some(lsn)) = (scan_end, attempt.wal_level_minimal_at) {
            let object = attempt.branch.wal_archive.archive.object_of(&segment.to_string());
            let cause = MinimalWalLevel { object, lsn };
            let advice = format!(
                "`--target-lsn {lsn} --target-exclusive` recovers everything before wal_level became minimal"
            );
            return Ok(self.refusal(cause.to_string(), Some(advice))?.caused_by(cause));
        }
        let last_commit =
            last.last_commit.map_or("nothing was committed after the backup".into(), |time| {
                format!("the last commit is at {}", show_time(time))
            });
        let (problem, advice) = match (scan_end, target) {
            (ScanEnd::Gap(segment), _) => (
                format!("{target} cannot be reached: the archive has a gap in WAL segment {segment}, and before the gap {last_commit}"),
                format!("--target-lsn {} recovers everything before the gap", last.end),
            ),
            (_, Target::Xid(_) | Target::Name(_)) => (
                format!("cannot find the recovery target: {target} is not in the WAL that follows the backups"),
                "`pgquiet wal events` lists restore points; a subtransaction, or a transaction that wrote nothing, cannot be a target".into(),
            ),
            (ScanEnd::NotContinued, _) => (
                format!("{target} cannot be reached: the WAL archive does not continue the last backup before the target (the WAL that follows that backup is not archived)"),
                "give --backup ID to restore a backup as it was when it finished, without later WAL".into(),
            ),
            _ => (
                format!("cannot reach the recovery target: {target} is after the stored WAL, which ends at {}; {last_commit}", last.end),
                "`--target latest` recovers all stored WAL. If the server is running, SELECT pg_switch_wal() makes it archive its \
                 newest commits".into(),
            ),
        };
        let refusal = self.refusal(problem, Some(advice))?;
        Ok(match scan_end {
            ScanEnd::Gap(segment) => refusal.caused_by(MissingWal {
                segment: segment.to_string(),
                lsn: last.end,
                timeline: attempt.branch.timeline(),
            }),
            _ => refusal,
        })
    }

    /// Builds the error for a recovery that cannot be done. Its hint lists the ranges of WAL that can be
    /// recovered to.
    fn refusal(&self, problem: String, advice: Option<String>) -> Result<Error> {
        let mut recoverable = RecoverableRanges::default();
        recoverable.add(self.generation, &self.ranking, self.backup_list, false)?;
        let mut hint =
            vec![advice.map_or("these ranges of WAL can be recovered to:".into(), |advice| {
                format!("{advice}. These ranges of WAL can be recovered to:")
            })];
        hint.extend(recoverable.ranges.iter().map(|range| format!("  {range}")));
        let rings = recoverable.unreadable_rings.iter();
        hint.extend(rings.map(|ring| format!("Later WAL may exist, but {ring}")));
        Ok(Error::refused(problem, hint.join("\n")))
    }
}
