//! Runs the steps of `pgquiet check` in order: open the cluster, scan its pages, compare it with a backup,
//! and describe the findings.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;

use cluster::Item;
use cluster::backup::PageChecker;
use pacing::{Governor, LocalServerSensor};
use pgformat::control::ControlFile;
use pgformat::relation::RelationFile;
use pgformat::{Lsn, RawPath, Timeline};
use quietio::{Observer, Result, WorkerPool};
use repo::Repository;

use crate::checked_cluster::{CheckedCluster, ServerConnection};
use crate::compare::{AncestorBackups, Comparer, Comparison, Losses, ObservedFiles};
use crate::progress::{Progress, StateFile};
use crate::recheck::Rechecker;
use crate::scan::{ScannedRange, Scanner, relation_of};
use crate::selection::SelectedFiles;
use crate::{
    BadRange, ClusterState, InconclusiveReason, Options, Problem, Report, missing_files, report,
};

struct Job<'a> {
    cluster: &'a CheckedCluster,
    connection: Option<ServerConnection>,
    selected: SelectedFiles,
    progress: Progress,
    workers: &'a WorkerPool,
    observer: &'a dyn Observer,
}

/// A cluster that has been checked, with what a repair needs to go on from there.
pub struct Checked {
    pub report: Report,
    pub cluster: CheckedCluster,
    pub connection: Option<ServerConnection>,
    pub selected: SelectedFiles,
    pub observed_files: ObservedFiles,
    /// An LSN such that all earlier changes were in the data files when the check began.
    pub flushed_lsn: Lsn,
}

/// Checks the selected files of a cluster for corruption. With a repository, also compares the cluster with
/// its newest backup, and looks for backups that have the bad pages intact. The cluster's corrupt pages are
/// returned in the report, never as an error, so an error of the kind `Damaged` means that the repository is
/// damaged.
pub fn run(
    options: &Options,
    repository: Option<&Repository>,
    workers: &WorkerPool,
    governor: &Governor,
    observer: &dyn Observer,
) -> Result<Checked> {
    let (cluster, mut connection) =
        CheckedCluster::open(&options.source, workers.pacer.interrupt(), observer)?;
    let (timeline, wal_end) =
        cluster.wal_end(&mut connection)?.unwrap_or((cluster.control.timeline, Lsn(u64::MAX)));
    let selected = options.selection.resolve(&mut cluster.catalog(&mut connection))?;
    if selected.storage.is_some() && connection.is_none() && !cluster.has_current_catalogs() {
        observer.warn("relation names are looked up as of the last checkpoint, so the new file of a relation that was rewritten since then is not checked");
    }
    let ancestors =
        repository.map(|repository| cluster.ancestor_backups(repository, timeline)).transpose()?;
    match &mut connection {
        Some(connection) => connection.server.attach_sensor(governor, observer)?,
        None if governor.is_automatic() => governor.watch(LocalServerSensor::default()),
        None => {}
    }

    let (control, location) = (&cluster.control, repository.map(Repository::location));
    let identity = (&cluster.address, control.system_identifier, timeline, control.data_checksums);
    let identity = format!("{identity:?} {:?} {location:?}", options.selection);
    let mut state = StateFile::new(&options.state, &identity, observer);
    let saved = state.load()?;
    match (&saved, options.resume) {
        (Some(_), false) => observer.note(
            "the check is starting from the beginning; --resume would have continued an interrupted check",
        ),
        (None, true) => observer.note(
            "there is no interrupted check to resume, so the check starts from the beginning",
        ),
        _ => {}
    }
    let saved = saved.filter(|_| options.resume);
    let resumed_from = saved.as_ref().map(|_| state.path.clone());
    let progress = saved.unwrap_or_else(|| Progress {
        flushed_lsn: control.checkpoint_redo,
        ..Progress::default()
    });
    let base =
        ancestors.as_ref().and_then(|it| it.to_compare_with(progress.flushed_lsn).first().copied());
    let _lease =
        repository.zip(base).and_then(|(repository, base)| repository.lease(&[base.id], observer));

    let mut job = Job { cluster: &cluster, connection, selected, progress, workers, observer };
    let finished = job.scan(wal_end, &mut state).and_then(|()| job.conclude(ancestors.as_ref()));
    let (losses, findings) = finished.inspect_err(|_| state.save(&job.progress))?;
    state.remove();
    let Job { connection, selected, progress, .. } = job;
    let report = Report {
        data_directory: cluster.local_directory().map(Into::into),
        state: cluster.state,
        standby_address: connection.as_ref().and_then(|it| it.server.standby_address()),
        source: cluster.kind(),
        data_checksums: control.data_checksums,
        used_extension: connection.as_ref().is_some_and(|it| it.extension.is_some()),
        resumed_from,
        counts: progress.counts,
        unreadable_backup: losses.as_ref().and_then(|losses| losses.unreadable_backup),
        comparison: losses.map(|losses| losses.comparison),
        findings,
        pending_indexes: Vec::new(),
    };
    let Progress { observed_files, flushed_lsn, .. } = progress;
    Ok(Checked { report, cluster, connection, selected, observed_files, flushed_lsn })
}

impl Job<'_> {
    /// Reads every selected page that has not been checked yet, and records the results in `self.progress`.
    fn scan(&mut self, wal_end: Lsn, state: &mut StateFile<'_>) -> Result<()> {
        let items = self.list()?;
        let bytes_left =
            items.iter().map(|(item, start)| item.size.unwrap_or(0).saturating_sub(*start)).sum();
        self.observer.phase("checking", Some(bytes_left));
        let control = &self.cluster.control;
        let checker = &PageChecker { control, wal_position: &AtomicU64::new(wal_end.0) };
        let mut rechecker =
            Rechecker { cluster: self.cluster, connection: &mut self.connection, checker };
        let (unopened, open_failures) = std::sync::mpsc::channel();
        let record_open_failures = |progress: &mut Progress| {
            for (item, problem) in open_failures.try_iter() {
                record_unopened(progress, item, problem, control);
            }
        };
        let scanner =
            Scanner { files: &self.cluster.files, checker, workers: self.workers, unopened };
        scanner.run(items, |mut scanned| {
            record_open_failures(&mut self.progress);
            if !scanned.suspects.is_empty() {
                for bad_range in rechecker.recheck(&mut scanned)? {
                    let BadRange { path, file, first_block, problem, .. } = &bad_range;
                    if self.progress.bad_ranges.last().is_none_or(|last| last.file != *file) {
                        self.observer.warn(&format!("{path:?}, block {first_block}: {problem}"));
                    }
                    bad_range.add_to(&mut self.progress.bad_ranges);
                }
            }
            record_scanned(&mut self.progress, &scanned, control.block_size);
            self.observer.advance(scanned.range.length as u64);
            state.save_if_due(&self.progress);
            Ok(())
        })?;
        record_open_failures(&mut self.progress);
        Ok(())
    }

    /// Lists the files that remain to be checked, each with the offset to begin at.
    fn list(&mut self) -> Result<Vec<(Item, u64)>> {
        self.observer.phase("listing the files", None);
        let inventory = self.cluster.list(self.workers.pacer.interrupt())?;
        inventory.warnings.iter().for_each(|warning| self.observer.warn(warning));
        let Progress { reached, observed_files, .. } = &mut self.progress;
        observed_files.update(self.cluster.observed_files_of(&inventory));
        let with_start = |item: Item| {
            let file = item.size.and(RelationFile::parse(&item.path))?;
            let reads = reached.as_ref().map(|(path, offset)| {
                (RawPath(item.path.clone()).as_path().cmp(path.as_path()), *offset)
            });
            let start = match reads {
                Some((std::cmp::Ordering::Less, _)) => return None,
                Some((std::cmp::Ordering::Equal, offset)) => offset,
                _ => 0,
            };
            self.selected.includes(file).then_some((item, start))
        };
        Ok(inventory.items.into_iter().filter_map(with_start).collect())
    }

    /// Runs the steps of a corruption check that follow the scan of the pages: compares the cluster with a
    /// backup, looks for missing files, and describes the findings.
    fn conclude(
        &mut self,
        ancestors: Option<&AncestorBackups<'_>>,
    ) -> Result<(Option<Losses>, Vec<report::Finding>)> {
        let end = self.cluster.wal_end(&mut self.connection)?;
        let mut bad_ranges = self.progress.bad_ranges.clone();
        self.remove_stray_files(&mut bad_ranges);
        let mut losses = ancestors.map(|ancestors| self.compare(ancestors, end)).transpose()?;
        losses.iter_mut().for_each(|losses| bad_ranges.append(&mut losses.bad_ranges));
        let Job { cluster, connection, selected, progress, workers, .. } = self;
        let interrupt = workers.pacer.interrupt();
        let missing = missing_files::find(
            cluster,
            connection,
            selected,
            &progress.observed_files,
            interrupt,
        )?;
        // The catalogs prove a file's loss even where the comparison with a backup could not.
        let proven: HashSet<_> =
            missing.iter().filter(|it| it.inconclusive.is_none()).map(|it| it.file).collect();
        bad_ranges.retain(|it| it.inconclusive.is_none() || !proven.contains(&it.file));
        let reported: HashSet<_> = bad_ranges.iter().map(|bad_range| bad_range.file).collect();
        bad_ranges.extend(missing.into_iter().filter(|it| !reported.contains(&it.file)));
        bad_ranges.sort_by_key(|it| (it.file.relation.database, it.file, it.first_block));
        // When an interrupted check is resumed, a relation file that cannot be opened is recorded a second
        // time, so duplicates are removed.
        bad_ranges.dedup();
        let readable = ancestors.filter(|ancestors| ancestors.can_be_read());
        let copies =
            readable.map(|ancestors| ancestors.intact_copies(&bad_ranges, workers)).transpose()?;
        let findings =
            report::describe(bad_ranges, copies, cluster.state, &mut cluster.catalog(connection));
        interrupt.check()?;
        Ok((losses, findings))
    }

    /// Removes from `bad_ranges` the stray files that have a number for their name: those that neither begin
    /// with a page header nor end with a whole page, and that belong to no relation. The catalogs alone prove
    /// nothing, because they do not show the relations of an open or prepared transaction.
    fn remove_stray_files(&mut self, bad_ranges: &mut Vec<BadRange>) {
        let has_current_catalogs = self.cluster.has_current_catalogs();
        let mut catalog = self.cluster.catalog(&mut self.connection);
        let is_stray = |ranges: &&[BadRange]| {
            let storage = ranges[0].file.relation;
            ranges[0].first_block == 0
                && ranges.iter().any(|it| it.problem == Problem::CutShort)
                && matches!(self.cluster.begins_with_page_header(&ranges[0].path), Ok(false))
                && catalog.relations(storage.database).is_some_and(|all| {
                    (all.is_from_server || has_current_catalogs) && all.stored_in(storage).is_none()
                })
        };
        let files = bad_ranges.chunk_by(|left, right| left.file == right.file);
        let strays: Vec<_> = files.filter(is_stray).map(|ranges| ranges[0].path.clone()).collect();
        for path in &strays {
            self.observer.warn(&format!("ignoring {path:?}, which belongs to no relation"));
        }
        bad_ranges.retain(|it| !strays.contains(&it.path));
    }

    /// Finds the pages that are zeros or missing in the cluster although a backup has them and no truncation
    /// or drop explains their absence. `end` is the end of the WAL, unless the cluster needs recovery.
    fn compare(
        &mut self,
        ancestors: &AncestorBackups<'_>,
        end: Option<(Timeline, Lsn)>,
    ) -> Result<Losses> {
        let flushed_lsn = self.progress.flushed_lsn;
        let Some(&base) = ancestors.to_compare_with(flushed_lsn).first() else {
            let unreadable_backup = ancestors.unreadable_after(None);
            let reason = unreadable_backup
                .map_or(AncestorBackups::NO_BACKUP.into(), |id| format!("backup {id} is damaged"));
            let comparison = Comparison::NotCompared { reason };
            return Ok(Losses { comparison, bad_ranges: Vec::new(), unreadable_backup });
        };
        let (wal_end, wal_doubt) = match end {
            None => (Lsn(u64::MAX), Some(InconclusiveReason::Crashed)),
            Some((timeline, end)) => {
                let has_changed = timeline != ancestors.history.timeline();
                (end, has_changed.then_some(InconclusiveReason::TimelineChanged))
            }
        };
        let CheckedCluster { ref files, ref control, state, .. } = *self.cluster;
        let is_standby = state != ClusterState::Primary && !self.cluster.has_current_catalogs();
        let Job { workers, observer, .. } = *self;
        let comparer = Comparer {
            ancestors,
            base,
            files,
            control,
            flushed_lsn,
            wal_end,
            wal_doubt,
            is_standby,
            workers,
            observer,
        };
        let catalog = &mut self.cluster.catalog(&mut self.connection);
        let is_selected = |file| self.selected.includes(file);
        comparer.run(&self.progress.observed_files, is_selected, None, catalog)
    }
}

/// Records a file that vanished or was unreadable when the scan tried to open it.
fn record_unopened(progress: &mut Progress, item: Item, problem: Problem, control: &ControlFile) {
    let file = RelationFile::parse(&item.path).expect("a scanned file should be a relation file");
    if problem == Problem::Vanished {
        return progress.observed_files.forget(file);
    }
    let first = file.segment.saturating_mul(control.segment_blocks);
    let later_pages = item.size.unwrap_or(0).saturating_sub(1) / u64::from(control.block_size);
    let last = first.saturating_add(later_pages as u32);
    progress.bad_ranges.push(BadRange::new(&RawPath(item.path), file, (first, last), problem));
}

/// Records a scanned part of a relation file in the check's progress: the page counts, the file's length and
/// all-zero pages, and the position at which an interrupted check resumes.
fn record_scanned(progress: &mut Progress, scanned: &ScannedRange, page_bytes: u32) {
    let ScannedRange { file, range, pages, zeros, .. } = scanned;
    let (counts, first_page) = (&mut progress.counts, range.offset / u64::from(page_bytes));
    counts.files += u64::from(range.offset == 0);
    counts.pages += *pages as u64;
    counts.zero_pages += zeros.len() as u64;
    if range.is_last || *pages < range.length.div_ceil(page_bytes as usize) {
        progress.observed_files.truncate(relation_of(file), first_page + *pages as u64);
    }
    let zero_pages = zeros.iter().map(|&index| first_page + index as u64);
    progress.observed_files.add_zeros(relation_of(file), zero_pages);
    progress.reached = Some((file.info.path.clone(), range.offset + range.length.max(1) as u64));
}
