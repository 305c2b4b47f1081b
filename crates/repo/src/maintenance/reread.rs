//! Rereads the slice of the repository that has gone longest unread, and mends what it finds.
//!
//! Rereading goes round the objects in the order of their names. Each object stands for a share of a round's time, in
//! proportion to its size, and is read once that much time has passed. So a round takes a month however often
//! backups run.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use quietio::{Observer, WorkerPool};
use serde::{Deserialize, Serialize};

use super::mend::{self, Marks};
use super::verify;
use crate::format::v1::PackObject;
use crate::metadata::marks::UNFINISHED;
use crate::storage::findings::{MENDED, UNMENDED};
use crate::storage::groups::StoredGroup;
use crate::storage::pack_cache::list_packs;
use crate::storage::parity::PARITY;
use crate::{Damage, Error, Repository, Result, WalFile, WalMark, split_damage};

/// How long it takes until everything has been reread once.
pub const ROUND: SignedDuration = SignedDuration::from_hours(30 * 24);
/// The default limit on what one command rereads. Daily backups then cover 7.5 TiB in a round.
pub const USUAL_MAX_BYTES: u64 = 256 << 30;
/// Less time than this is saved up for a later backup, since finding the slice takes a listing of every object.
pub const SHORTEST_SLICE: SignedDuration = SignedDuration::from_mins(10);
const REREADS: &str = "rereads";

/// Where rereading has got to.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Position {
    /// The time up to which the work has been done.
    done_until: Timestamp,
    round_began_at: Timestamp,
    /// The last object that this round has read, or an empty string.
    after: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub bytes: u64,
    #[serde(flatten)]
    pub mending: mend::Report,
    /// The damage that parity does not heal.
    pub damaged_objects: Vec<Damage>,
}

/// Rereads the slice that is due, and any object that a reader has marked as damaged. Stops at the first object that
/// takes it to `max_bytes`.
pub fn reread(
    repository: &Repository,
    max_bytes: u64,
    workers: &WorkerPool,
    observer: &dyn Observer,
) -> Result<Report> {
    if max_bytes == 0 {
        return Ok(Report::default());
    }
    let (store, now) = (repository.store(), Timestamp::now());
    let numbers = store.parse_names::<u64>(REREADS, "")?;
    let stored: Option<Position> =
        numbers.last().map_or(Ok(None), |&last| store.undamaged_record(&name_of(last)))?;
    let is_damaged = stored.is_none() && !numbers.is_empty();
    let first = || first_position(repository, now);
    let Some(before) = stored.map_or_else(first, |it| Ok(Some(it)))? else {
        return Ok(Report::default());
    };
    let mut position = before.clone();
    position.done_until = position.done_until.clamp(now - ROUND, now);

    let (examined, marks) = (repository.for_examination(), Marks::read(repository)?);
    let mut slice = Slice { objects: marks.unmended.clone(), ..Slice::default() };
    if now.duration_since(position.done_until) >= SHORTEST_SLICE {
        slice.extend(&objects_of(&repository.snapshot())?, &mut position, max_bytes, now);
    }
    let mut report = Report { bytes: slice.bytes, ..Report::default() };
    if !slice.objects.is_empty() || slice.ends_round {
        observer.phase("rereading a slice of the repository", None);
        report.damaged_objects = slice.read(&examined, workers)?;
        report.mending = mend::mend(&examined, &workers.pacer, observer)?;
        marks.clear(&examined, false)?;
        // Damaged packs and WAL files have been marked in their own ways.
        for damage in report.damaged_objects.iter().filter(|it| it.object.starts_with(PARITY)) {
            store.put_marker(&format!("{UNMENDED}/{}", damage.object))?;
        }
        for Damage { object, .. } in &report.mending.mended {
            store.put_marker(&format!("{MENDED}/{object}"))?;
        }
    }
    // If the number is taken, another backup has just read the same slice.
    if (position != before || is_damaged)
        && store
            .put_record(&name_of(numbers.last().map_or(0, |it| it.wrapping_add(1))), &position)?
    {
        numbers.into_iter().try_for_each(|number| store.tidy(&name_of(number)).map(drop))?;
    }
    Ok(report)
}

/// Starts the clock of a repository that has never been reread. Without that, backups that follow each other too
/// closely for any object to fall due would never save up enough time.
pub fn start_first_round(repository: &Repository) -> Result<()> {
    let store = repository.store();
    if store.list(REREADS)?.is_empty()
        && let Some(position) = first_position(repository, Timestamp::now())?
    {
        store.put_record(&name_of(0), &position)?;
    }
    Ok(())
}

fn name_of(number: u64) -> String {
    format!("{REREADS}/{number:06}")
}

/// Without a record of earlier rereading, the work follows the time since the newest backup. `None` if there is
/// no backup.
fn first_position(repository: &Repository, now: Timestamp) -> Result<Option<Position>> {
    let newest = repository.backup_ids()?.last().map(|id| id.began_at());
    Ok(newest.map(|done_until| Position { done_until, round_began_at: now, after: String::new() }))
}

/// The name and size of each object that is reread in its turn.
fn objects_of(repository: &Repository) -> Result<BTreeMap<String, u64>> {
    let (mut objects, unfinished) = (repository.wal_objects()?, UNFINISHED.all(repository)?);
    let packs = list_packs(repository.store(), None)?.into_iter();
    let finished = packs.filter(|(pack, _)| !unfinished.contains(&pack.id.writer));
    objects.extend(finished.map(|(pack, size)| (pack.to_string(), size)));
    let groups = StoredGroup::all(repository.store())?;
    objects.extend(groups.iter().map(|group| (group.data_name(), group.record.data.size)));
    Ok(objects)
}

#[derive(Default)]
struct Slice {
    objects: BTreeSet<String>,
    bytes: u64,
    ends_round: bool,
}

impl Slice {
    /// Adds the objects that are due at `now`, and moves `position` past them.
    fn extend(
        &mut self,
        objects: &BTreeMap<String, u64>,
        position: &mut Position,
        max_bytes: u64,
        now: Timestamp,
    ) {
        let total = objects.values().sum::<u64>().max(1);
        let (read, unread): (Vec<_>, Vec<_>) =
            objects.iter().partition(|it| *it.0 <= position.after);
        let next_round = read.into_iter().map(Some);
        for object in unread.into_iter().map(Some).chain([None]).chain(next_round) {
            let Some((name, &size)) = object else {
                (self.ends_round, position.round_began_at) = (true, now);
                position.after.clear();
                continue;
            };
            // A pack that was stored during this round is newer than anything that the round has read.
            let stored_at = PackObject::parse(name).map(|pack| pack.id.writer.began_at());
            if !stored_at.is_some_and(|at| position.round_began_at < at && at <= now) {
                let share = (ROUND.as_nanos() * i128::from(size) / i128::from(total)) as i64;
                let done_until = position.done_until + SignedDuration::from_nanos(share);
                if done_until > now || self.bytes >= max_bytes {
                    return;
                }
                (position.done_until, self.bytes) = (done_until, self.bytes + size);
                self.objects.insert(name.clone());
            }
            position.after.clone_from(name);
        }
    }

    /// Reads the slice, and marks and returns the damage that parity does not heal.
    fn read(&self, examined: &Repository, workers: &WorkerPool) -> Result<Vec<Damage>> {
        let store = examined.store();
        let packs = self.objects.iter().filter_map(|name| Some(PackObject::parse(name)?.id));
        let mut packs = BTreeSet::from_iter(packs);
        if self.ends_round {
            // A pack that is lost whole is in no listing, so only the backups that need it show its absence.
            let listed = BTreeSet::from_iter(list_packs(store, None)?.into_keys().map(|it| it.id));
            for record in examined.backup_list()?.records() {
                workers.pacer.interrupt().check()?;
                packs.extend(&examined.packs_used(record)?.0 - &listed);
            }
        }
        if self.ends_round || self.objects.iter().any(|name| !mend::is_data(name)) {
            mend::examine_records(examined)?;
        }
        let mut found = Vec::new();
        for damage in verify::damage_in(examined, &packs, workers)? {
            // No backup is affected by a pack that an expiry has just deleted.
            let affected =
                verify::backups_affected_by(examined, &damage, workers, &quietio::NoObserver)?;
            found.extend((!affected.is_empty()).then_some(damage));
        }
        for group in StoredGroup::all(&examined.snapshot().store)? {
            if self.objects.contains(&group.data_name()) {
                found.extend(mend::examine_group(examined, &group, &workers.pacer)?);
            }
        }
        let files = self.objects.iter().filter(|name| name.starts_with("wal/"));
        workers.run(
            files.map(|name| Ok::<_, Error>((name, WAL_FILE_COST))),
            |_| (),
            |(), name| {
                let check =
                    || WalFile::open(store, name.clone())?.iter().try_for_each(WalFile::check);
                Ok(split_damage(check())?.err())
            },
            |damage| {
                if let Some(damage) = damage.filter(|it| store.has(&it.object).unwrap_or(true)) {
                    examined.mark_wal(&damage.object, WalMark::Damaged)?;
                    found.push(damage);
                }
                Ok(())
            },
        )?;
        Ok(found)
    }
}

/// What the pacer is charged for a WAL file: the usual size of a segment, since decoding is most of the work.
const WAL_FILE_COST: u64 = 16 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the hours at which each of 50 objects is read, by backups that are `hours` apart.
    fn readings(hours: i64, max_bytes: u64) -> BTreeMap<String, Vec<i64>> {
        let objects = BTreeMap::from_iter((0..50).map(|it| (format!("wal/{it:02}"), 1 + it % 7)));
        let start = Timestamp::UNIX_EPOCH;
        let mut position =
            Position { done_until: start, round_began_at: start, after: String::new() };
        let mut readings = BTreeMap::<_, Vec<_>>::new();
        for hour in (hours..=3600).step_by(hours as usize) {
            let mut slice = Slice::default();
            slice.extend(
                &objects,
                &mut position,
                max_bytes,
                start + SignedDuration::from_hours(hour),
            );
            assert!(slice.bytes < max_bytes + 7);
            slice.objects.into_iter().for_each(|name| readings.entry(name).or_default().push(hour));
        }
        readings
    }

    #[test]
    fn each_object_is_read_once_a_month_however_often_backups_run() {
        for hours in [1, 24, 24 * 6, 24 * 30] {
            let readings = readings(hours, 1000);
            assert_eq!(readings.len(), 50);
            for (name, times) in readings {
                assert_eq!(times.len(), 5, "{hours} {name}");
                assert!(times.windows(2).all(|it| it[1] - it[0] <= 720 + hours), "{times:?}");
            }
        }
    }

    #[test]
    fn a_limit_slows_the_round_and_skips_nothing() {
        let readings = readings(24, 1);
        assert!(readings.len() == 50 && readings.values().all(|times| times.len() == 3));
    }
}
