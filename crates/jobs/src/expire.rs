//! `expire`: deletes the backups and the WAL that no retention rule keeps.

use std::time::Duration;

use history::ClusterHistory;
use jiff::Timestamp;
use quietio::Result;
use repo::expire::{self, Rules};
use repo::{BackupId, Repository};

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
        let requirements =
            ClusterHistory::new(repository, &backup_list).required(window_start, &remove)?;
        let options =
            expire::Options { rules, named: remove, requirements, max_reread_bytes, dry_run };
        // Backups are deleted before WAL, because the WAL to keep depends on which backups really remain.
        let backups = expire::expire(repository, &options, &context.workers, &*context.observer)?;
        let wal = if has_no_rule {
            Trimmed::default()
        } else {
            let decisions = &backups.backups;
            retention::trim(repository, &options, decisions, window_start, context.interrupt())?
        };
        if !has_no_rule && !dry_run && !backups.backups.is_empty() {
            expire::delete_orphaned_wal_parity(repository)?;
            repository.update_cache(None);
        }
        Ok(Report { backups, wal, outside_production: options.requirements.others })
    });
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
