//! The user's retention rules, and the reasons for which a backup is kept.

use std::collections::BTreeSet;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::BackupId;

/// How many backups to keep. A daily, weekly or monthly count of N keeps the newest backup of each of the
/// latest N days, weeks or months that have a backup, so a repository that stops getting backups does not
/// become empty.
#[derive(Debug, Clone)]
pub struct Rules {
    pub last: usize,
    pub daily: usize,
    pub weekly: usize,
    pub monthly: usize,
    /// The time zone in which days begin. Weeks begin on Monday.
    pub zone: TimeZone,
}

/// The constraints that the cluster's timeline history puts on the retention rules of `pgquiet expire`.
#[derive(Debug, Clone, Default)]
pub struct Requirements {
    /// Groups of backups, to each of which the retention rules are applied separately, so that one group's
    /// backups never cause another's to expire. There is a group for the production server, one for each
    /// timeline that may or may not be production's, and one for all other backups. A backup that
    /// is in no group forms one by itself. If there are no groups, the rules apply to all backups together.
    pub groups: Vec<Vec<BackupId>>,
    /// The backups that are not in the production server's timeline history, such as those of restored
    /// copies.
    pub others: Vec<BackupId>,
    /// The backups that must be kept as starting points for replaying the retained WAL. There is one for the
    /// production server's timeline, one for each timeline that may yet prove to be production's, and one for
    /// each other timeline with a commit within the `--keep-wal` period.
    pub base_backups: Vec<BackupId>,
}

#[derive(Debug, Serialize)]
pub struct RetentionDecision {
    pub id: BackupId,
    pub stopped_at: Option<Timestamp>,
    pub expired: bool,
    pub kept_because: Vec<Reason>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NoRule,
    Last,
    Daily,
    Weekly,
    Monthly,
    /// The backup is kept because point-in-time recovery through the retained WAL has to start from it.
    Wal,
    Pinned,
    InUse,
    /// Retention keeps the newest backup that has no corrupt page and no known damage in the repository.
    LastClean,
    /// Retention keeps the newest backup that has no known damage in the repository.
    LastWhole,
    /// Every backup is damaged, so all are kept: any of them may have data that the others lost.
    NoneWhole,
    Unreadable,
    FutureDate,
    /// A later backup may be a hostile writer's, so it does not displace this one.
    Undisplaced,
}

/// How long after its end an honest backup's record may be stored.
const MAX_STORING_DELAY: SignedDuration = SignedDuration::from_hours(1);

/// Maps a date to a value that is equal for all days of one day, week or month.
type Period = fn(Date) -> (i16, i16);

impl Default for Rules {
    /// Returns no retention rule, which keeps every backup, with days that begin in the local time zone.
    fn default() -> Self {
        Rules { last: 0, daily: 0, weekly: 0, monthly: 0, zone: TimeZone::system() }
    }
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        [self.last, self.daily, self.weekly, self.monthly] == [0; 4]
    }

    pub(super) fn counts_periods(&self) -> bool {
        [self.daily, self.weekly, self.monthly] != [0; 3]
    }

    /// The time from which `--keep-daily` counts, if every day has a backup.
    pub fn daily_since(&self) -> Option<Timestamp> {
        let days = SignedDuration::from_hours(24 * self.daily as i64);
        (self.daily > 0).then(|| Timestamp::now().checked_sub(days).unwrap_or(Timestamp::MIN))
    }

    /// Applies the rules that count periods to the times at which the store took the backups, which no writer can choose.
    /// Each backup is given with its own date and with that time.
    pub(super) fn keep_by_store_time(
        &self,
        newest_first: &[(BackupId, Timestamp, Timestamp)],
        distrusts_writers: bool,
    ) -> Vec<(BackupId, Reason)> {
        if !self.counts_periods() {
            return Vec::new();
        }
        let periods = Rules { last: 0, ..self.clone() };
        let all = Vec::from_iter(newest_first.iter().map(|&(id, _, stored_at)| (id, stored_at)));
        let honest = newest_first.iter().filter(|(_, date, stored_at)| {
            stored_at.duration_since(*date).abs() <= MAX_STORING_DELAY
        });
        let honest = Vec::from_iter(honest.map(|&(id, _, stored_at)| (id, stored_at)));
        let mut kept = Vec::new();
        for mut backups in [all.clone(), honest] {
            // The order of the backups can be forged too, so it counts only within a day.
            backups.sort_by_key(|&(_, at)| std::cmp::Reverse(self.zone.to_datetime(at).date()));
            kept.extend(periods.keep(&backups));
        }
        if distrusts_writers {
            let mut backups = all;
            backups.sort_by_key(|&(_, at)| std::cmp::Reverse(at));
            let since = self.daily_since().unwrap_or(Timestamp::MAX);
            let mut undisplaced =
                Vec::from_iter(backups.iter().filter(|(_, at)| *at >= since).map(|it| it.0));
            for (count, _, period) in self.periods() {
                let period = |at| period(self.zone.to_datetime(at).date());
                let by_period = backups.chunk_by(|left, right| period(left.1) == period(right.1));
                undisplaced.extend(by_period.take(count).filter_map(|it| Some(it.last()?.0)));
            }
            kept.extend(undisplaced.into_iter().map(|id| (id, Reason::Undisplaced)));
        }
        kept
    }

    fn periods(&self) -> [(usize, Reason, Period); 3] {
        [
            (self.daily, Reason::Daily, |day| (day.year(), day.day_of_year())),
            (self.weekly, Reason::Weekly, |day| {
                (day.iso_week_date().year(), day.iso_week_date().week().into())
            }),
            (self.monthly, Reason::Monthly, |day| (day.year(), day.month().into())),
        ]
    }

    pub(super) fn keep(&self, newest_first: &[(BackupId, Timestamp)]) -> Vec<(BackupId, Reason)> {
        let ids = newest_first.iter().map(|&(id, _)| id);
        if self.is_empty() {
            return ids.map(|id| (id, Reason::NoRule)).collect();
        }
        let mut kept: Vec<_> = ids.take(self.last).map(|id| (id, Reason::Last)).collect();
        for (count, reason, period) in self.periods() {
            let period =
                |&(_, at): &(BackupId, Timestamp)| period(self.zone.to_datetime(at).date());
            // After a clock has jumped, a period's backups need not be next to each other.
            let mut seen = BTreeSet::new();
            let newest_of_each = newest_first.iter().filter(|backup| seen.insert(period(backup)));
            kept.extend(newest_of_each.take(count).map(|&(id, _)| (id, reason)));
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: Rules = Rules { last: 0, daily: 0, weekly: 0, monthly: 0, zone: TimeZone::UTC };
    /// Backup times, newest first. 28 December 2026 and 4 January 2027 are Mondays.
    const TIMES: [&str; 7] = [
        "2027-01-04T23:30:00Z",
        "2027-01-04T01:00:00Z",
        "2027-01-03T12:00:00Z",
        "2026-12-31T12:00:00Z",
        "2026-12-27T12:00:00Z",
        "2026-09-01T12:00:00Z",
        "2025-09-01T12:00:00Z",
    ];

    fn kept(rules: Rules) -> Vec<usize> {
        let backups = TIMES.map(|time| (BackupId::generate(), time.parse().unwrap()));
        let position = |(id, _)| backups.iter().position(|backup| backup.0 == id).unwrap();
        rules.keep(&backups).into_iter().map(position).collect()
    }

    #[test]
    fn each_rule_keeps_the_newest_backup_of_its_latest_periods() {
        assert_eq!(kept(Rules { last: 2, ..NONE }), [0, 1]);
        assert_eq!(kept(Rules { daily: 3, ..NONE }), [0, 2, 3]);
        assert_eq!(kept(Rules { weekly: 3, ..NONE }), [0, 2, 4]);
        assert_eq!(kept(Rules { monthly: 9, ..NONE }), [0, 3, 5, 6]);
        assert_eq!(kept(NONE), [0, 1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn days_begin_at_local_midnight() {
        let zone = TimeZone::fixed(jiff::tz::Offset::from_hours(2).unwrap());
        assert_eq!(kept(Rules { daily: 3, zone, ..NONE }), [0, 1, 2]);
    }
}
