//! Removes backups, and then frees the space that only they used.
//!
//! Backup records are deleted first, and only data that no remaining backup or running command needs is then
//! freed. So a kill at any step leaves every listed backup whole, and the next expiry finishes the work.

mod groups;
mod leftovers;
mod live_blocks;
mod repack;
mod retention;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};

pub use groups::delete_orphaned_wal_parity;
pub use leftovers::delete_leftovers;
use quietio::{Observer, WorkerPool};
pub(crate) use repack::read_back;
pub use retention::{Reason, Requirements, RetentionDecision, Rules};
pub use sweep::Report;

use crate::error::unless_disk_is_full;
use crate::metadata::backup_list::{BACKUP_RECORDS, SPARE_RECORDS};
use crate::metadata::lease::LeaseHolder;
use crate::metadata::marks::{CONDEMNED, PINS, UNFINISHED, UNRESTORABLE};
use crate::{
    BackupId, BackupList, BackupRecord, Error, Lease, ListedBackup, Repository, Result,
    is_in_future,
};

pub struct Options {
    pub rules: Rules,
    /// Backups to remove whatever the retention rules say.
    pub named: Vec<BackupId>,
    pub requirements: Requirements,
    /// How many bytes of packs may be read in order to put them into parity groups.
    pub max_reread_bytes: u64,
    /// Whether to keep more, so that a writer that may only add cannot make the time rules drop a backup.
    pub distrusts_writers: bool,
    pub dry_run: bool,
}

type Reasons = BTreeMap<BackupId, Vec<Reason>>;

pub fn expire(
    repository: &Repository,
    options: &Options,
    workers: &WorkerPool,
    observer: &dyn Observer,
) -> Result<Report> {
    // If the repository lists no backup, expiry deletes no data: the backup records may only have been
    // mislaid, and without them all stored data would seem unused.
    let is_idle = repository.backup_list()?.backups.is_empty()
        || (options.rules.is_empty() && options.named.is_empty());
    let may_write = !options.dry_run && !is_idle;
    let _lease = may_write.then(|| take_sole_lease(repository)).transpose()?;
    if may_write {
        repository.require_right_to_delete("expire backups")?;
    }
    let backup_list = repository.backup_list()?;
    options.named.iter().try_for_each(|&id| backup_list.choose(Some(id)).map(drop))?;
    if may_write {
        clean_up_after_killed_commands(repository)?;
    }
    let mut reasons = reasons_to_keep(repository, &backup_list, options)?;
    let mut report = Report::default();
    for listed in &backup_list.backups {
        workers.pacer.interrupt().check()?;
        let mut kept_because = reasons.remove(&listed.id).unwrap_or_default();
        if may_write && kept_because.is_empty() {
            kept_because = remove(repository, &backup_list, listed.id)?;
        }
        if may_write && !kept_because.is_empty() {
            cancel_removal(repository, listed.id)?;
        }
        let stopped_at = listed.record.as_ref().map(|record| record.stopped_at);
        let (id, expired) = (listed.id, kept_because.is_empty());
        report.backups.push(RetentionDecision { id, stopped_at, expired, kept_because });
    }
    if may_write {
        // Try again to clean up after killed commands. Cancelling a killed backup takes a small write, for
        // which a full disk may have room only now that old backups have been removed.
        clean_up_after_killed_commands(repository)?;
    }
    if !is_idle {
        sweep::sweep(repository, options, workers, observer, &mut report)?;
    }
    Ok(report)
}

/// Takes the lease that lets only one expiry run at a time, since two could each remove a backup that the
/// other is counting on keeping. Returns `None` if the disk is too full to store the lease, and expiry then
/// goes on without one.
pub(crate) fn take_sole_lease(repository: &Repository) -> Result<Option<Lease>> {
    let lease = repository.lease_for_expiry()?;
    let is_other = |(id, holder): &(BackupId, LeaseHolder)| {
        holder.is_expiry && holder.is_alive && lease.as_ref().is_none_or(|ours| ours.id() != *id)
    };
    match repository.holders()?.into_iter().find(is_other) {
        Some((id, _)) => Err(Error::OtherExpiry(id.began_at())),
        None => Ok(lease),
    }
}

/// Finishes or cleans up what killed commands have left in the repository: partial uploads, leases against
/// expiry, and markers on backups.
fn clean_up_after_killed_commands(repository: &Repository) -> Result<()> {
    repository.store.discard_abandoned_uploads()?;
    let unfinished = UNFINISHED.all(repository)?;
    let mut holders = repository.holders()?;
    for (id, holder) in holders.extract_if(.., |_, holder| !holder.is_alive) {
        // A lease keeps the data that a command uses from being deleted. If the disk is too full to cancel
        // the lease of a dead command, leave the lease in place.
        unless_disk_is_full(repository.break_lease(id, &holder))?;
    }
    for id in unfinished.into_iter().filter(|id| !holders.contains_key(id)) {
        if let Some(record) = repository.record_of(id)? {
            unless_disk_is_full(repository.complete(&record))?;
        }
    }
    for id in CONDEMNED.all(repository)? {
        if repository.listed(id)?.is_none() {
            CONDEMNED.remove(repository, id)?;
        }
    }
    Ok(())
}

fn reasons_to_keep(
    repository: &Repository,
    backup_list: &BackupList,
    options: &Options,
) -> Result<Reasons> {
    let given_groups = &options.requirements.groups;
    let all = || backup_list.backups.iter();
    let members = |ids: &Vec<BackupId>| all().filter(|listed| ids.contains(&listed.id)).collect();
    let mut groups: Vec<Vec<_>> = given_groups.iter().map(members).collect();
    if groups.is_empty() {
        groups.push(all().collect());
    } else {
        // The retention rules apply to each group of backups separately. A backup that finished after the
        // caller formed the groups gets a group of its own, so that it displaces no other backup.
        let ungrouped = all().filter(|it| given_groups.iter().all(|ids| !ids.contains(&it.id)));
        groups.extend(ungrouped.map(|listed| vec![listed]));
    }
    let mut reasons = Reasons::new();
    let mut add = |(id, reason)| {
        let known: &mut Vec<_> = reasons.entry(id).or_default();
        known.extend((!known.contains(&reason)).then_some(reason));
    };
    for group in groups {
        reasons_within(repository, (backup_list, &group), options)?.into_iter().for_each(&mut add);
    }
    protections(repository, backup_list)?.into_iter().for_each(add);
    Ok(reasons)
}

/// Applies the retention rules to one group of backups, which must be sorted oldest first, and returns the
/// reasons to keep each backup.
fn reasons_within(
    repository: &Repository,
    (backup_list, group): (&BackupList, &[&ListedBackup]),
    options: &Options,
) -> Result<Vec<(BackupId, Reason)>> {
    let Options { rules, named, requirements, .. } = options;
    let is_named = |listed: &&ListedBackup| named.contains(&listed.id);
    let newest_first = || group.iter().copied().rev();
    let others = || newest_first().filter(|listed| !is_named(listed));
    let (mut dated, mut kept) = (Vec::new(), Vec::new());
    for listed in others() {
        match listed.record.as_ref().map(|record| record.stopped_at) {
            // A rule that counts days, weeks or months cannot place a backup that is dated in the future.
            Some(time) if rules.counts_periods() && is_in_future(time) => {
                kept.push((listed.id, Reason::FutureDate))
            }
            Some(time) => dated.push((listed.id, time)),
            None => kept.push((listed.id, Reason::Unreadable)),
        }
    }
    kept.extend(rules.keep(&dated));
    let with_times = |listed: &ListedBackup| {
        Some((
            listed.id,
            listed.record.as_ref()?.stopped_at,
            *backup_list.stored_at.get(&listed.id)?,
        ))
    };
    let by_store_time = rules.keep_by_store_time(
        &Vec::from_iter(others().filter_map(with_times)),
        options.distrusts_writers,
    );

    // The last undamaged backup stays even if the user named it for removal, unless it is outside the
    // production server's timeline history.
    let is_expendable = |listed: &&ListedBackup| requirements.others.contains(&listed.id);
    let records = || {
        let named = newest_first().filter(|listed| is_named(listed) && !is_expendable(listed));
        others().chain(named).filter_map(|listed| listed.record.as_ref())
    };
    let newest_whole = |is_candidate: fn(&BackupRecord) -> bool| {
        for record in records().filter(|record| is_candidate(record)) {
            if repository.known_damage(record)?.is_none() {
                return Ok(Some(record.id));
            }
        }
        Ok::<_, Error>(None)
    };
    let clean =
        newest_whole(|record| record.corrupt_files.is_empty())?.map(|id| (id, Reason::LastClean));
    let whole = match newest_whole(|_| true)? {
        Some(id) => vec![(id, Reason::LastWhole)],
        None => others().map(|listed| (listed.id, Reason::NoneWhole)).collect(),
    };
    let under_wal = others().filter(|listed| requirements.base_backups.contains(&listed.id));
    let under_wal = under_wal.map(|listed| (listed.id, Reason::Wal));
    for (id, reason) in by_store_time.into_iter().chain(clean).chain(whole).chain(under_wal) {
        if kept.iter().all(|&(other, _)| other != id) {
            kept.push((id, reason));
        }
    }
    Ok(kept)
}

/// Returns the backups that must be kept because they are pinned with `pgquiet pin` or in use by a running
/// command. Unlike the retention rules, these reasons can arise while expiry runs.
fn protections(
    repository: &Repository,
    backup_list: &BackupList,
) -> Result<Vec<(BackupId, Reason)>> {
    let mut in_use = BTreeSet::new();
    for (id, holder) in repository.holders()?.into_iter().filter(|(_, holder)| holder.is_alive) {
        // A restored server's lease also holds its WAL, which is all that the server still needs. Such a lease
        // must not keep a damaged backup, and with it an alarm, for a day.
        let is_dispensable =
            |backup: &BackupId| holder.wal.is_some() && backup_list.has_damage(*backup);
        in_use.extend(holder.backups.iter().copied().filter(|it| !is_dispensable(it)).chain([id]));
    }
    let pinned = PINS.all(repository)?.into_iter().map(|id| (id, Reason::Pinned));
    Ok(pinned.chain(in_use.into_iter().map(|id| (id, Reason::InUse))).collect())
}

/// Removes a backup by deleting its record, unless it has meanwhile been pinned or a running command has
/// begun to use it. Returns the reasons why the backup was kept, or none if it was removed.
fn remove(repository: &Repository, backup_list: &BackupList, id: BackupId) -> Result<Vec<Reason>> {
    // Announce the backup's removal with a marker file, so that a concurrent `pgquiet pin` (a request to keep
    // the backup) fails. If the disk is too full for the marker, it is safe to go on, since a pin is a file
    // too and cannot be stored either.
    unless_disk_is_full(CONDEMNED.put(repository, id))?;
    let protections = protections(repository, backup_list)?.into_iter();
    let reasons: Vec<_> =
        protections.filter(|&(it, _)| it == id).map(|(_, reason)| reason).collect();
    if reasons.is_empty() {
        for folder in [UNFINISHED.0, SPARE_RECORDS, BACKUP_RECORDS, UNRESTORABLE.0] {
            repository.store.delete(&format!("{folder}/{id}"))?;
        }
        CONDEMNED.remove(repository, id)?;
    }
    Ok(reasons)
}

/// Undoes the first steps of removing a backup that is kept after all: stores the spare copy of its record
/// again, and deletes the `condemned` marker that announced the removal.
fn cancel_removal(repository: &Repository, id: BackupId) -> Result<()> {
    if CONDEMNED.is_on(repository, id)? {
        if let Some(record) = repository.record_of(id)? {
            repository.complete(&record)?;
        }
        CONDEMNED.remove(repository, id)?;
    }
    Ok(())
}
