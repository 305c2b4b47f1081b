//! Searches for a recovery target in the WAL of one timeline and its ancestors, starting from the newest
//! backup before the target.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;

use jiff::Timestamp;
use pgformat::encoding::ClusterEncodings;
use pgformat::relation::{Fork, RelFileLocator};
use pgformat::wal::Segment;
use pgformat::wal::{BlockReference, ByteEdit, Record};
use pgformat::{Lsn, RawPath, Tablespace, Timeline};
use quietio::{Error, Result};
use repo::{BackupList, BackupRecord, is_in_future};

use super::{RecoveryRequest, Target};
use crate::branch::Branch;
use crate::encodings;
use crate::scan::{ScanEnd, WalScan};
use crate::time::show_time;

/// After how many distinct pages the listing of those that replay reads ends. This bounds its memory.
const MAX_NAMED_PAGES: usize = 1 << 20;

/// A WAL record after which recovery could stop.
#[derive(Debug, Clone, Copy)]
pub(super) struct StopPoint {
    pub lsn: Lsn,
    pub end: Lsn,
    /// The timeline of the segment file in which the record ends.
    pub timeline: Timeline,
    pub last_commit: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum SeekResult {
    Reached(StopPoint),
    /// The recovery target is before the backup's end, where the data is not yet consistent.
    TooEarly,
    /// The search ended without reaching the recovery target. Holds the reason, and the last WAL record read.
    Ended(ScanEnd, StopPoint),
}

/// The result of searching for the recovery target in the WAL of one timeline history, starting from one
/// backup.
pub(super) struct Attempt<'a> {
    pub branch: &'a Branch<'a>,
    /// The backup that the recovery would restore, and whose following WAL was searched for the recovery
    /// target. `None` if the timeline has no backup that could precede the target.
    pub record: Option<&'a BackupRecord>,
    /// A newer backup that the search would have started from if that backup were not damaged.
    pub passed_over: Option<&'a BackupRecord>,
    pub result: SeekResult,
    /// The LSN of a record that sets `wal_level = minimal`, if the search ended there as at a gap.
    pub wal_level_minimal_at: Option<Lsn>,
    /// Whether this timeline history was in use at the recovery target time. The evidence is that the
    /// transactions just before and just after that time ended on the same timeline.
    pub spans_target_time: bool,
    pub limits: [u32; 5],
    /// The tablespaces that the WAL creates, each with the LSN of its record.
    pub tablespaces: Vec<(Lsn, Tablespace)>,
    pub in_place_edits: Vec<ByteEdit>,
    pub copied_databases: BTreeSet<u32>,
    pub read_pages: Vec<BlockReference>,
}

impl<'a> Attempt<'a> {
    fn new(branch: &'a Branch<'a>, record: Option<&'a BackupRecord>) -> Self {
        Attempt {
            branch,
            record,
            passed_over: None,
            result: SeekResult::TooEarly,
            wal_level_minimal_at: None,
            spans_target_time: false,
            limits: [0; 5],
            tablespaces: Vec::new(),
            in_place_edits: Vec::new(),
            copied_databases: BTreeSet::new(),
            read_pages: Vec::new(),
        }
    }

    pub fn reached(&self) -> Option<StopPoint> {
        if let SeekResult::Reached(point) = self.result { Some(point) } else { None }
    }

    /// The time of the last commit that the search for the recovery target passed, or of the backup's end if
    /// that is later.
    pub fn active_until(&self) -> Option<Timestamp> {
        let (SeekResult::Reached(point) | SeekResult::Ended(_, point)) = self.result else {
            return None;
        };
        point.last_commit.max(self.record.map(|record| record.stopped_at))
    }
}

/// Searches for the recovery target from each backup in a timeline's history, newest first. Returns the first
/// attempt that reaches the target, or else the attempt that best explains the failure.
pub(super) fn along_branch<'a>(
    scan: &WalScan<'_>,
    branch: &'a Branch<'a>,
    request: &RecoveryRequest,
    backup_list: &BackupList,
) -> Result<Attempt<'a>> {
    let candidates = branch.backups.iter().rev().filter(|record| {
        request.backup.is_none_or(|id| id == record.id)
            && match request.target {
                Target::Time(time) => record.stopped_at <= time,
                Target::Lsn(lsn) => record.wal_ends().1.end <= lsn,
                _ => true,
            }
    });
    if let (Target::Time(time), None) = (&request.target, request.backup) {
        refuse_time_that_passed_twice(branch, *time)?;
    }
    let (mut best_failure, mut searched_from) = (Attempt::new(branch, None), Lsn(u64::MAX));
    for &wanted in candidates {
        let substitute =
            branch.substitute_for(wanted, backup_list)?.filter(|_| request.backup.is_none());
        let record = substitute.unwrap_or(wanted);
        if record.wal_ends().1.end == searched_from {
            continue;
        }
        let passed_over = substitute.and(Some(wanted));
        let attempt = Attempt { passed_over, ..Attempt::new(branch, Some(record)) };
        let encodings = match &request.target {
            Target::Name(name) if !name.is_ascii() => {
                encodings::of_backup(branch.wal_archive.repository, record)?
            }
            _ => ClusterEncodings::new([]),
        };
        let seeker = Seeker {
            encodings,
            request,
            record,
            attempt,
            last: None,
            last_transaction_end: None,
            ended_by: None,
            named_pages: HashSet::new(),
        };
        let attempt = seeker.run(scan, searched_from)?;
        match attempt.result {
            SeekResult::Reached(_) => {
                if let (SeekResult::Ended(ScanEnd::Gap(segment), _), Target::Name(_)) =
                    (best_failure.result, &request.target)
                {
                    scan.observer.warn(&format!(
                        "the requested restore point was found, but a later one of the same name may be hidden by the gap in WAL segment {segment}"
                    ));
                }
                return Ok(attempt);
            }
            SeekResult::Ended(..) if !is_named_target(request) => return Ok(attempt),
            SeekResult::Ended(ScanEnd::Gap(_), _) | SeekResult::TooEarly => best_failure = attempt,
            SeekResult::Ended(..) if best_failure.record.is_none() => best_failure = attempt,
            SeekResult::Ended(..) => {}
        }
        searched_from = record.wal_ends().1.end;
    }
    Ok(best_failure)
}

/// Refuses a target time if a backup that ended before that time follows one that began after it. The
/// server's clock was then set back, and the time names two points in the WAL.
fn refuse_time_that_passed_twice(branch: &Branch<'_>, time: Timestamp) -> Result<()> {
    let mut backups = branch.backups.iter();
    let after = backups
        .find(|it| it.started_at > time && !it.source.standby && !is_in_future(it.started_at));
    let Some((after, before)) = after.zip(backups.rfind(|it| it.stopped_at <= time)) else {
        return Ok(());
    };
    Err(Error::refused(
        format!(
            "the target time {} is ambiguous, because the server's clock was set back: backup {} is dated before it, yet is newer than backup {}, which is dated after it",
            show_time(time),
            before.id,
            after.id
        ),
        "choose the backup to recover from with --backup, or give --target-lsn; `pgquiet wal events` shows positions",
    ))
}

/// Whether the recovery target is a transaction ID or a restore point. Unlike a time or an LSN, such a target
/// cannot be compared with a backup's end, so several backups may have to be tried.
fn is_named_target(request: &RecoveryRequest) -> bool {
    matches!(request.target, Target::Xid(_) | Target::Name(_))
}

/// The archived segment that `error` reports as damaged, if it does.
fn damaged_segment(error: &Error, segment_size: u32) -> Option<Segment> {
    let repo::Error::Damaged(damage) = error.cause()? else { return None };
    let (_, name) = damage.object.strip_prefix("wal/")?.rsplit_once('/')?;
    Segment::parse(name, segment_size).map(|(segment, _)| segment)
}

struct Seeker<'w, 'a> {
    request: &'w RecoveryRequest,
    /// The encodings that a restore point's name may be in.
    encodings: ClusterEncodings,
    record: &'a BackupRecord,
    attempt: Attempt<'a>,
    last: Option<StopPoint>,
    /// Where a recovery to a target time would stop: at the last commit, abort, PREPARE or restore point read
    /// so far, or at the backup's end if that is later. Stopping just before the next commit instead would
    /// replay commands that take effect before they commit, such as DROP DATABASE.
    last_transaction_end: Option<StopPoint>,
    /// The time in the WAL record that showed the target time to have passed.
    ended_by: Option<Timestamp>,
    named_pages: HashSet<(RelFileLocator, Fork, u32)>,
}

impl<'a> Seeker<'_, 'a> {
    /// Searches for the recovery target in the WAL that follows one backup. Backups are tried newest first,
    /// so the search for a transaction or a restore point stops at the LSN `limit`, where the previously
    /// tried backup ends.
    fn run(mut self, scan: &WalScan<'_>, limit: Lsn) -> Result<Attempt<'a>> {
        let mut found = None;
        let scan_end = scan.run(self.attempt.branch, self.record, |record, timeline| {
            found = self.step(record, timeline);
            let is_over = found.is_some()
                || self.attempt.wal_level_minimal_at.is_some()
                || (is_named_target(self.request) && record.lsn >= limit);
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let scan_end = scan_end.or_else(|error| {
            let segment = damaged_segment(&error, self.record.cluster.wal_segment_size);
            segment.filter(|_| self.request.damage_is_gap).map(ScanEnd::Gap).ok_or(error)
        })?;
        let backup_end = self.record.wal_ends().1.end;
        let last = self.last.filter(|last| last.end >= backup_end);
        if let (Some(time), Some(Some(stop)), Target::Time(target)) =
            (self.ended_by, found, &self.request.target)
            && is_in_future(time)
            && !is_in_future(*target)
        {
            return Err(Error::refused(
                format!(
                    "cannot tell which transactions ended before the target time, because the server's clock was wrong: the one after {} is dated {}, in the future",
                    stop.end,
                    show_time(time)
                ),
                format!(
                    "check this host's clock; --target-lsn {} recovers everything before that transaction",
                    stop.lsn
                ),
            ));
        }
        let Attempt { branch, wal_level_minimal_at, .. } = self.attempt;
        let segment_at = |lsn| branch.wal_archive.segment_at(&branch.history, lsn);
        let scan_end = wal_level_minimal_at.map_or(scan_end, |lsn| ScanEnd::Gap(segment_at(lsn)));
        self.attempt.result = match (found, last, &self.request.target) {
            (Some(Some(stop)), ..) if stop.end >= backup_end => SeekResult::Reached(stop),
            (Some(_), ..) | (None, None, _) => SeekResult::TooEarly,
            (None, Some(last), Target::Lsn(lsn))
                if *lsn <= wal_level_minimal_at.unwrap_or(last.end) =>
            {
                SeekResult::Reached(last)
            }
            (None, Some(last), Target::Time(time)) if self.covers(*time, last) => {
                SeekResult::Reached(self.last_transaction_end.unwrap_or(last))
            }
            (None, Some(last), _) => SeekResult::Ended(scan_end, last),
        };
        Ok(self.attempt)
    }

    /// Whether every commit up to `time` is known to lie at or before the WAL record `last`.
    fn covers(&self, time: Timestamp, last: StopPoint) -> bool {
        // A backup of a primary that ended after `time` shows that all commits up to `time` are in the WAL
        // before the backup's end. A backup of a standby does not, because the standby may have been lagging.
        let is_later_backup = |record: &&BackupRecord| {
            !record.source.standby
                && record.stopped_at >= time
                && record.wal_ends().1.end <= last.end
        };
        last.last_commit == Some(time) || self.attempt.branch.backups.iter().any(is_later_backup)
    }

    /// Checks one WAL record against the recovery target. Returns `None` if the search must continue, or else
    /// the last record that recovery is to replay. `Some(None)` means that the target precedes every record.
    fn step(&mut self, record: &Record<'_>, timeline: Timeline) -> Option<Option<StopPoint>> {
        if record.sets_minimal_wal_level() {
            self.attempt.wal_level_minimal_at = Some(record.lsn);
            return None;
        }
        let (before, exclusive) = (self.last, self.request.exclusive);
        let backup_end = self.record.wal_ends().1.end;
        let transaction = record.transaction_end();
        let commit = transaction.filter(|end| end.is_commit).map(|end| end.time);
        let last_commit = commit.or(before.and_then(|point| point.last_commit));
        let point = StopPoint { lsn: record.lsn, end: record.end, timeline, last_commit };
        let is_target = match &self.request.target {
            Target::Latest => false,
            Target::Immediate => {
                record.end >= self.attempt.passed_over.unwrap_or(self.record).wal_ends().1.end
            }
            Target::Lsn(lsn) => record.lsn >= *lsn,
            Target::Xid(xid) => transaction.is_some_and(|end| end.xid == *xid),
            Target::Name(name) => {
                record.restore_point().is_some_and(|(_, it)| self.encodings.matches(name, it))
            }
            Target::Time(target) => {
                let time =
                    transaction.map(|end| end.time).or(record.restore_point().map(|it| it.0));
                if time.is_some_and(|time| time > *target || (exclusive && time == *target)) {
                    let timeline_at = |lsn| self.attempt.branch.history.timeline_at(lsn);
                    self.attempt.spans_target_time = self
                        .last_transaction_end
                        .is_some_and(|it| timeline_at(it.lsn) == timeline_at(record.lsn));
                    self.ended_by = time;
                    return Some(self.last_transaction_end);
                }
                // Recovery to a time also replays each PREPARE TRANSACTION up to that time, because the
                // transaction's coordinator may since have decided to commit it.
                let was_prepared = record.prepared_at().is_some_and(|time| time <= *target);
                if time.is_some() || was_prepared || record.lsn < backup_end {
                    self.last_transaction_end = Some(point);
                }
                false
            }
        };
        if is_target && exclusive {
            return Some(before);
        }
        self.note_requirements(record);
        self.last = Some(point);
        is_target.then_some(self.last)
    }

    /// Collects the parameter changes, new tablespaces, copied databases and reads that replaying this WAL
    /// record involves.
    fn note_requirements(&mut self, record: &Record<'_>) {
        if let Some((limits, _)) = record.parameter_change() {
            self.attempt.limits = std::array::from_fn(|it| limits[it].max(self.attempt.limits[it]));
        }
        if self.request.lists_read_pages && self.named_pages.len() < MAX_NAMED_PAGES {
            let is_read = |it: &&BlockReference| {
                self.named_pages.insert((it.relation, it.fork, it.block)) && !it.replaces_page
            };
            self.attempt.read_pages.extend(record.blocks().iter().filter(is_read));
        }
        self.attempt.copied_databases.extend(record.copied_database().map(|(_, old)| old));
        if let Some((oid, location)) = record.created_tablespace() {
            let created = Tablespace { oid, location: RawPath(location.to_vec()) };
            self.attempt.tablespaces.push((record.lsn, created));
            self.attempt.in_place_edits.extend(record.in_place_edits());
        }
    }
}
