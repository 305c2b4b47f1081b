//! Deletes the archived WAL that no remaining backup needs.
//!
//! `pgquiet expire` first deletes backups, except those that `Requirements` names. Only then does [`trim`]
//! delete the WAL from before the remaining backups. If the command is killed at any step, everything that a
//! retention rule promised is still there.

use history::{ClusterHistory, WalArchive, first_segment_start, wal_needed_from};
use jiff::Timestamp;
use pgformat::Lsn;
use pgformat::wal::Segment;
use quietio::{Interrupt, Result};
use repo::expire::{Options, RetentionDecision};
use repo::{ExpiryMark, Leased, Repository};
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Trimmed {
    pub deleted_files: u64,
    pub freed_bytes: u64,
}

/// Deletes the archived WAL that is no longer needed after an expiry of backups, which had these `options`
/// and made these `decisions`. `window_start` is the earliest time that `--keep-wal` keeps recoverable. With
/// `None`, every backup that a retention rule keeps also keeps all WAL after it.
pub fn trim(
    repository: &Repository,
    options: &Options,
    decisions: &[RetentionDecision],
    window_start: Option<Timestamp>,
    interrupt: &Interrupt,
) -> Result<Trimmed> {
    let Options { ref requirements, dry_run, .. } = *options;
    let mut trimmed = Trimmed::default();
    let backup_list = repository.backup_list()?;
    // If a backup's metadata is unreadable, the WAL that the backup needs is unknown, so no WAL is deleted.
    let has_unreadable = backup_list.backups.iter().any(|listed| listed.record.is_none());
    if backup_list.backups.is_empty() || has_unreadable {
        return Ok(trimmed);
    }
    let _lease = (!dry_run).then(|| repository.lease_for_expiry()).transpose()?;
    let history = ClusterHistory::new(repository, &backup_list);
    let production_generation = history.production_generation()?;
    for generation in history.generations()? {
        for wal_archive in &generation?.wal_archives {
            let (generation, size) = (wal_archive.generation, wal_archive.cluster.wal_segment_size);
            let backups = || backup_list.records().filter(|record| record.generation == generation);
            if backups().any(|record| record.cluster.wal_segment_size != size) {
                continue;
            }
            let is_superseded = Some(generation) < production_generation;
            let marked = wal_archive.expiry_marks.iter().map(|mark| mark.before);
            let end = wal_archive.segments.keys().map(|segment| segment.end()).chain(marked).max();
            let needed_from = wal_needed_from(requirements, backups(), decisions, window_start);
            if let Some(cutoff) = needed_from.or(end.filter(|_| is_superseded)) {
                let is_leased = |leased: &Leased| {
                    let mut records = backups().filter(|it| leased.backups.contains(&it.id));
                    let mut wal = leased.wal.iter().filter(|it| it.generation == generation);
                    records.any(|it| first_segment_start(it) < cutoff)
                        || wal.any(|it| it.from < cutoff)
                };
                remove_before(wal_archive, cutoff, dry_run, is_leased, interrupt, &mut trimmed)?;
            }
        }
    }
    Ok(trimmed)
}

/// Deletes the archive's WAL segments before `cutoff`, unless a running command, such as a restore, holds a
/// lease that protects them.
///
/// To avoid a race with a restore that is starting, this function first stores an expiry marker and then
/// reads the leases, while a restore first stores its lease and then reads the markers. So either this
/// function sees the lease, or the restore sees the marker.
fn remove_before(
    wal_archive: &WalArchive<'_>,
    cutoff: Lsn,
    dry_run: bool,
    is_leased: impl Fn(&Leased) -> bool,
    interrupt: &Interrupt,
    trimmed: &mut Trimmed,
) -> Result<()> {
    let (archive, size) = (&wal_archive.archive, wal_archive.cluster.wal_segment_size);
    let mut files = archive.list_own()?;
    files.retain(|file| Segment::parse(&file.name, size).is_some_and(|(it, _)| it.start < cutoff));
    let segments = files.iter().filter_map(|file| Segment::parse(&file.name, size));
    let timelines = segments.map(|(segment, _)| segment.timeline);
    let Some(highest_timeline) = timelines.max() else { return Ok(()) };
    let mark = ExpiryMark { before: cutoff, highest_timeline };
    let is_new_mark =
        !dry_run && !archive.expiry_marks()?.iter().any(|earlier| earlier.covers(mark));
    let mut is_marked = false;
    if is_new_mark {
        // The marker that warns restores of this WAL's expiry is normally stored before the WAL is deleted.
        // If the disk is full, it is stored afterwards. That is safe: no restore can begin to rely on the WAL
        // meanwhile, since a restore must first store a lease on the same full disk.
        match archive.mark_expired(mark) {
            Err(error) if error.is_out_of_space() => {}
            outcome => is_marked = outcome.map(|()| true)?,
        }
    }
    if wal_archive.repository.leased()?.is_none_or(|leased| is_leased(&leased)) {
        if is_marked {
            archive.unmark_expired(mark)?;
        }
        return Ok(());
    }
    for file in &files {
        interrupt.check()?;
        if !dry_run {
            archive.delete(&file.name)?;
            archive.remove_empty_folder(&file.name);
        }
        trimmed.deleted_files += 1;
        trimmed.freed_bytes += file.size;
    }
    for (name, mark) in archive.own_marks()?.into_iter().filter(|_| !dry_run) {
        if Segment::parse(&name, size).is_some_and(|(it, _)| it.start < cutoff) {
            archive.unmark(&name, mark)?;
        }
    }
    if is_new_mark {
        archive.mark_expired(mark)?;
        let older = archive.expiry_marks()?.into_iter().filter(|&it| it != mark && mark.covers(it));
        older.into_iter().try_for_each(|mark| archive.unmark_expired(mark))?;
    }
    Ok(())
}
