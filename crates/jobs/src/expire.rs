//! `expire`: deletes the backups and the WAL that no retention rule keeps.

use std::collections::BTreeMap;
use std::time::Duration;

use history::ClusterHistory;
use jiff::Timestamp;
use quietio::Result;
use repo::expire::{self, Rules};
use repo::protection::ExtendedLocks;
use repo::{BackupId, BackupList, Repository};

use crate::wal::retention::{self, Trimmed};
use crate::{JobContext, Measured};

/// The options of an expiry. The default is that of `pgquiet expire` without flags, which deletes nothing.
#[derive(Default)]
pub struct Options {
    pub rules: Rules,
    /// How far back every point in time must stay recoverable. `None` keeps the WAL back to the oldest backup
    /// that a retention rule keeps.
    pub keep_wal: Option<Duration>,
    /// Backups to delete even if a retention rule keeps them.
    pub remove: Vec<BackupId>,
    /// Delete those even if an instant restore of them has not been finished, as long as no filler runs.
    pub abandon_fills: bool,
    /// Skip this run, instead of failing, if another `pgquiet expire` is running.
    pub scheduled: bool,
    /// How many bytes of packs may be read in order to put them into parity groups. `None` means
    /// [`repo::reread::USUAL_MAX_BYTES`].
    pub max_reread_bytes: Option<u64>,
    pub dry_run: bool,
}

pub struct Report {
    pub backups: expire::Report,
    pub wal: Trimmed,
    /// The backups that are not in the production server's timeline history, such as those of restored
    /// copies. The retention rules count them separately.
    pub outside_production: Vec<BackupId>,
    pub locks: Option<ExtendedLocks>,
}

/// Deletes the backups and the WAL that the retention rules do not keep. Returns `None` if a scheduled run
/// was skipped because another `pgquiet expire` is running.
pub fn run(
    context: &JobContext,
    repository: &Repository,
    options: Options,
) -> Result<Option<Measured<Report>>> {
    let Options { rules, keep_wal, remove, abandon_fills, scheduled, max_reread_bytes, dry_run } =
        options;
    let max_reread_bytes = max_reread_bytes.unwrap_or(repo::reread::USUAL_MAX_BYTES);
    let has_no_rule = rules.is_empty() && remove.is_empty() && keep_wal.is_none();
    if has_no_rule {
        context.observer.note("with no retention rule, such as --keep-last 7, nothing is deleted");
    }
    let window_start =
        keep_wal.map(|window| Timestamp::now().checked_sub(window).unwrap_or(Timestamp::MIN));
    let expired = context.run_yielding(|| {
        if abandon_fills && !dry_run {
            repository.abandon_fills(&remove)?;
        }
        let backup_list = repository.backup_list()?;
        let mut requirements =
            ClusterHistory::new(repository, &backup_list).required(window_start, &remove)?;
        let distrusts_writers = repository.distrusts_writers()?;
        if let Some(since) = window_start.or(rules.daily_since().filter(|_| distrusts_writers)) {
            requirements.base_backups.extend(base_backups_as_of(since, repository, &backup_list, &remove)?);
        } else if distrusts_writers && !rules.is_empty() {
            context.observer.note("without --keep-daily or --keep-wal, a hostile writer's backups could displace the recent ones");
        }
        let options =
            expire::Options { rules, named: remove, requirements, max_reread_bytes, distrusts_writers, dry_run };
        // Backups are deleted before WAL, because the WAL to keep depends on which backups really remain.
        let backups = expire::expire(repository, &options, &context.workers, &*context.observer)?;
        let wal = if has_no_rule {
            Trimmed::default()
        } else {
            let decisions = &backups.backups;
            retention::trim(repository, &options, decisions, window_start, context.interrupt())?
        };
        if !has_no_rule && !dry_run && !backups.backups.is_empty() {
            expire::delete_leftovers(repository, window_start.into_iter().chain(options.rules.daily_since()).min(), context.interrupt())?;
expire::delete_orphaned_wal_parity(repository)?;
            repository.update_cache(None);
        }
        Ok(Report { backups, wal, outside_production: options.requirements.others, locks: None })
    });
    // Whatever a hostile writer has added to make the expiry fail must not make the locks run out.
    let locks = if dry_run || context.interrupt().check().is_err() {
        Ok(None)
    } else {
        match extend_locks(context, repository) {
            // The packaged backup unit runs an expiry without rules on the database host, which should not be allowed to extend locks.
            Err(error)
                if has_no_rule
                    && matches!(error.cause(), Some(repo::Error::Store(it)) if it.is_denied()) =>
            {
                context.observer.note("this user may not extend the bucket's locks, so `pgquiet expire` must run elsewhere too");
                Ok(None)
            }
            locks => locks,
        }
    };
    let expired =
        expired.and_then(|it| Ok(Measured { report: Report { locks: locks?, ..it.report }, ..it }));
    match expired {
        Err(error) if scheduled && matches!(error.cause(), Some(repo::Error::OtherExpiry(_))) => {
            context.observer.note(
                "another expiry is running, so this scheduled run of `pgquiet expire` is skipped",
            );
            Ok(None)
        }
        expired => expired.map(Some),
    }
}

/// The backups from which the WAL since `time` is replayed, by what had been stored at that time. No timeline, adoption or
/// date that has been forged since can change them.
fn base_backups_as_of(
    time: Timestamp,
    repository: &Repository,
    backup_list: &BackupList,
    to_remove: &[BackupId],
) -> Result<Vec<BackupId>> {
    // A generation that began later has no such backup, so its first one stands in.
    let mut first_stored = BTreeMap::new();
    for record in backup_list.records().filter(|it| !to_remove.contains(&it.id)) {
        if let Some(&stored_at) = backup_list.stored_at.get(&record.id) {
            let first = first_stored.entry(record.generation).or_insert((stored_at, record.id));
            *first = (stored_at, record.id).min(*first);
        }
    }
    let (later, earlier): (Vec<_>, Vec<_>) = first_stored.into_values().partition(|it| it.0 > time);
    let mut bases = Vec::from_iter(later.into_iter().map(|(_, id)| id));
    if !earlier.is_empty() {
        let then = repository.without_later_objects(time);
        bases.extend(
            ClusterHistory::new(&then, &then.backup_list()?)
                .required(Some(time), to_remove)?
                .base_backups,
        );
    }
    Ok(bases)
}

fn extend_locks(context: &JobContext, repository: &Repository) -> Result<Option<ExtendedLocks>> {
    match repository.default_retention() {
        // Credentials that were made for a bucket without locks may not ask about them.
        Err(repo::Error::Store(error)) if error.is_denied() => {
            context.observer.note("if the bucket has Object Lock, its locks were not extended, since this user lacks s3:GetBucketObjectLockConfiguration");
            Ok(None)
        }
        retention => Ok(retention?
            .map(|it| repository.extend_locks(it, context.interrupt()))
            .transpose()?
            .flatten()),
    }
}
