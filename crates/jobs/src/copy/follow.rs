//! `copy --follow`: keeps a second repository current.
//!
//! The WAL and the backups are copied by a thread each, so that a large backup does not hold up the WAL.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use history::rings::RingWal;
use jiff::Timestamp;
use quietio::{Error, ErrorKind, NoObserver, Result};
use repo::copy::Copier;
use repo::{BackupId, BackupRecord, FollowerRecord, PartialSegmentName, Repository};

use crate::JobContext;
use crate::text::count;

/// How often the follower's progress is recorded, unless it has changed in kind.
const RECORD_INTERVAL: Duration = Duration::from_secs(20);

struct Follower<'a> {
    context: &'a JobContext,
    from: &'a Repository,
    to: &'a Repository,
    interval: Duration,
    backups: Mutex<BackupProgress>,
}

#[derive(Default, Clone, PartialEq)]
struct BackupProgress {
    to_copy: u64,
    problem: Option<String>,
}

/// The first repository's backups. Their records are read again only when the list of their names has changed.
#[derive(Default)]
struct KnownBackups {
    ids: BTreeSet<BackupId>,
    records: Vec<BackupRecord>,
}

impl KnownBackups {
    /// Returns whether anything has changed.
    fn refresh(&mut self, repository: &Repository) -> Result<bool> {
        let ids = repository.backup_ids()?;
        if ids == self.ids && !ids.is_empty() {
            return Ok(false);
        }
        *self =
            KnownBackups { records: repository.backup_list()?.records().cloned().collect(), ids };
        Ok(true)
    }
}

/// Copies whatever is new every `interval`, until the context is interrupted. Fails only if the two repositories cannot be
/// used together at the start; any later failure is a warning, and is retried.
pub fn follow(
    context: &JobContext,
    from: &Repository,
    to: &Repository,
    interval: Duration,
    init: bool,
) -> Result<()> {
    if init {
        to.start_afresh();
    }
    let copier = Copier { from, to, workers: &context.workers, observer: &NoObserver };
    from.backup_list()?;
    copier.run_for_wal(&[])?;
    context.observer.note(&format!("keeping {} current until stopped", to.location()));
    let follower = Follower { context, from, to, interval, backups: Mutex::default() };
    std::thread::scope(|scope| {
        scope.spawn(|| follower.follow_backups());
        follower.follow_wal();
    });
    Ok(())
}

impl Follower<'_> {
    /// Calls `pass` until the command is interrupted, and warns of each new failure. `pass` is given the last one.
    fn repeat(&self, mut pass: impl FnMut(&Option<String>) -> Result<()>) {
        let mut problem = None;
        loop {
            let began = Instant::now();
            let failure = pass(&problem).err().filter(|error| error.kind != ErrorKind::Interrupted);
            if let Some(error) = failure.as_ref().filter(|it| problem.as_ref() != Some(&it.message))
            {
                self.context.observer.warn(&format!("copying will be tried again: {error}"));
            }
            problem = failure.map(|error| error.message);
            if self
                .context
                .interrupt()
                .sleep(self.interval.saturating_sub(began.elapsed()))
                .is_err()
            {
                return;
            }
        }
    }

    fn follow_wal(&self) {
        // Like archiving, this is never paced.
        let context =
            JobContext::new(Some(2), self.context.interrupt().clone(), Arc::new(NoObserver));
        let (mut known, mut recorded) =
            (KnownBackups::default(), None::<(Instant, BackupProgress)>);
        self.repeat(|_| {
            let copied_until = Timestamp::now();
            known.refresh(self.from)?;
            let damage = self.copy_wal(&context, &known.records)?;
            let mut progress = self.backups.lock().expect("poisoned mutex").clone();
            progress.problem = progress.problem.or(damage.clone());
            if recorded
                .as_ref()
                .is_none_or(|(at, old)| at.elapsed() >= RECORD_INTERVAL || *old != progress)
            {
                let BackupProgress { to_copy: backups_to_copy, problem } = progress.clone();
                let record = FollowerRecord {
                    to: self.to.location(),
                    copied_until,
                    backups_to_copy,
                    problem,
                    series: String::new(),
                };
                self.to.record_follower(&record)?;
                // A follower may be allowed only to read the first repository.
                let _ = self.from.record_follower(&record);
                recorded = Some((Instant::now(), progress));
            }
            damage.map_or(Ok(()), |it| {
                Err(Error::refused(it, "run `pgquiet verify` on the first repository"))
            })
        })
    }

    /// Copies the archived WAL, and what the receivers on this host have only in their rings. Returns any damage that it met.
    fn copy_wal(&self, context: &JobContext, records: &[BackupRecord]) -> Result<Option<String>> {
        let sizes = BTreeMap::from_iter(
            records.iter().map(|it| (it.generation, it.cluster.wal_segment_size)),
        );
        // The rings are read first, so that WAL which moves to the archive meanwhile is not missed.
        let mut in_rings = Vec::new();
        for (generation, size) in sizes {
            for archive in self.from.archives(generation)? {
                in_rings.push((RingWal::of_archive(&archive, size)?.0, archive));
            }
        }
        let copier = Copier {
            from: self.from,
            to: self.to,
            workers: &context.workers,
            observer: &NoObserver,
        };
        let report = copier.run_for_wal(&Vec::from_iter(records))?;
        for (RingWal(segments), archive) in in_rings.into_iter().filter(|it| !it.0.0.is_empty()) {
            let theirs = archive.counterpart_in(self.to)?;
            for (segment, runs) in segments.into_iter().filter(|it| archive.owns(it.0.timeline)) {
                let name = segment.to_string();
                for (offset, run) in runs {
                    let names = theirs.names_from(&name)?;
                    if !names.contains(&name) {
                        let known = PartialSegmentName::reach(
                            names.iter().filter_map(|it| PartialSegmentName::range(it)),
                        );
                        theirs.extend(&name, known, (offset, &run))?;
                    }
                }
            }
        }
        Ok(report
            .damaged_objects
            .first()
            .map(|it| format!("the first repository is damaged: {it}")))
    }

    fn follow_backups(&self) {
        let (mut known, mut is_done) = (KnownBackups::default(), false);
        // The backups that the second repository has had. Its own expiry may have removed them since.
        let mut passed = None::<BTreeSet<BackupId>>;
        self.repeat(|last_problem| {
            if !known.refresh(self.from)? && is_done {
                return Ok(());
            }
            is_done = false;
            let theirs = BTreeSet::from_iter(self.to.backup_list()?.records().map(|it| it.id));
            let ids = Vec::from_iter(known.records.iter().map(|it| it.id));
            if passed.is_none() {
                let stored_at = self.from.backup_list()?.stored_at;
                let newest_there = theirs.iter().filter_map(|id| stored_at.get(id)).max();
                passed = Some(
                    stored_at
                        .iter()
                        .filter(|(_, at)| Some(*at) < newest_there)
                        .map(|(id, _)| *id)
                        .collect(),
                );
            }
            let passed = passed.get_or_insert_default();
            passed.extend(theirs);
            let backups = Vec::from_iter(ids.into_iter().filter(|id| !passed.contains(id)));
            let set = |to_copy: usize, problem| {
                *self.backups.lock().expect("poisoned mutex") =
                    BackupProgress { to_copy: to_copy as u64, problem }
            };
            set(backups.len(), last_problem.clone().filter(|_| !backups.is_empty()));
            if !backups.is_empty() {
                let copier = Copier {
                    from: self.from,
                    to: self.to,
                    workers: &self.context.workers,
                    observer: &NoObserver,
                };
                let report = match self
                    .context
                    .run_yielding(|| Ok(copier.run_for_backups(&backups)?))
                {
                    Err(error) if matches!(error.cause(), Some(repo::Error::OtherExpiry(_))) => {
                        return Ok(());
                    }
                    copied => copied?.report,
                };
                self.to.update_cache(None);
                // A damaged backup is tried again with the next one, since it may have been mended by then.
                passed.extend(backups.iter().filter(|id| !report.damaged_backups.contains(id)));
                self.context
                    .observer
                    .note(&format!("copied {}", count(report.copied.len() as u64, "backup")));
                let damaged = report
                    .damaged_backups
                    .first()
                    .map(|id| format!("backup {id} is damaged, and was not copied"));
                damaged.iter().for_each(|problem| self.context.observer.warn(problem));
                set(0, damaged);
            }
            is_done = true;
            Ok(())
        })
    }
}
