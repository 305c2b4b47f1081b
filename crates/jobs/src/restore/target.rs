//! Chooses the backup for a recovery target, and takes a lease on that backup so that `pgquiet expire` does
//! not delete it.

use std::collections::BTreeSet;

use history::{ClusterHistory, RecoveryRequest, Replay, Target};
use quietio::{Error, Result};
use repo::{BackupId, BackupRecord, Damage, Lease, Repository};

use crate::JobContext;
use crate::restore::{Options, PlannedRecovery, Role, TargetAction};

/// Refuses a recovery through WAL that a running expiry has marked, and may have begun to delete before it could see this
/// command's lease.
fn refuse_expiring_wal(
    repository: &Repository,
    record: &BackupRecord,
    replay: Option<&Replay>,
) -> Result<()> {
    let Some(replay) = replay.filter(|it| !it.needs_only_own_wal() && repository.as_of().is_none())
    else {
        return Ok(());
    };
    let marks = repository
        .numbered_archive(record.generation, replay.archive.unwrap_or(0))?
        .expiry_marks()?;
    if repo::expired_before(&marks, record.wal_ends().1.timeline) > Some(replay.proven.start)
        && repository.is_expiry_running()?
    {
        return Err(Error::refused(
            format!("`pgquiet expire` is deleting the WAL that follows backup {}", record.id),
            "restore again once it has ended; if no expiry is running, its records may be forged, and --as-of leaves them out",
        ));
    }
    Ok(())
}

/// Plans a recovery: chooses the backup, and reads the WAL up to the recovery target. Also returns a lease
/// that keeps the backup from expiring, or `None` in a dry run or if the lease could not be stored. With
/// `must_stop`, the restored server is to stop at the last WAL record that this function read, even if more
/// WAL has been archived by then.
///
/// `damaged` are backups that this command has found damaged. Returns `None` if only one of those will do.
pub(crate) fn plan_recovery(
    context: &JobContext,
    repository: &Repository,
    options: &Options,
    must_stop: bool,
    damaged: &BTreeSet<BackupId>,
) -> Result<Option<(PlannedRecovery, Option<Lease>)>> {
    let (observer, request) = (&*context.observer, request(options, must_stop));
    if !options.dry_run {
        // A stopped `pgquiet wal stream` may have left a new timeline's WAL only in its ring buffer file, so
        // that WAL is stored in the repository first. A failure is ignored, since planning the recovery
        // reports any ring file that it cannot use.
        let _ = crate::wal::stream::store_timelines_left_in_rings(repository, observer);
    }
    let take_lease =
        |ids: &[_]| (!options.dry_run).then(|| repository.lease(ids, observer)).flatten();
    let candidates = repository.backup_list()?.ids(request.backup)?;
    let lease_on_candidates = take_lease(&candidates);
    // The list of backups is read again after taking the lease that keeps them from expiring, since `pgquiet
    // expire` may have deleted a backup before the lease was stored.
    let mut backup_list = repository.backup_list()?;
    backup_list.backups.retain(|it| request.backup.is_some() || candidates.contains(&it.id));
    backup_list.damaged.extend(damaged);
    let plan =
        ClusterHistory::new(repository, &backup_list).plan(&request, &context.workers, observer)?;
    if damaged.contains(&plan.backup) {
        return Ok(None);
    }
    // The damage may have been repaired since the backup was marked, and a real restore checks every byte
    // anyway. A dry run reads no data, and so has only the mark to go by.
    if backup_list.damaged.contains(&plan.backup) {
        let damage = Damage::of_marked_backup(plan.backup);
        if options.dry_run {
            return Err(repo::Error::Damaged(damage).into());
        }
        if !options.salvage {
            observer.warn(&format!(
                "{damage} unless it has been repaired since; trying it all the same"
            ));
        }
    }
    // The lease that keeps all candidate backups from expiring is dropped only after the chosen backup has
    // its own lease.
    let lease = lease_on_candidates.and_then(|_held| take_lease(&[plan.backup]));

    let listed = backup_list.choose(Some(plan.backup))?;
    refuse_expiring_wal(repository, listed.record()?, plan.replay.as_ref())?;
    let mut harmless_damage: Vec<_> =
        backup_list.damage.iter().chain(&listed.damage).cloned().collect();
    for damage in &harmless_damage {
        observer.warn(&format!(
            "the repository is damaged, though not so as to affect this restore: {damage}"
        ));
    }
    if let Some(id) = plan.passed_over {
        observer.warn(&format!(
            "backup {id} is damaged, so this recovery starts from the older backup {} and replays more WAL",
            plan.backup
        ));
        harmless_damage.push(Damage::of_marked_backup(id));
    }
    // WAL replay creates a tablespace at the path that it had on the backed-up server, so the restore must
    // check that path and cannot relocate the tablespace. The backup's metadata lists only the tablespaces
    // created during the backup, so those that later WAL creates are added.
    let mut record = listed.record()?.clone();
    let later = plan.replay.iter().flat_map(|replay| &replay.created_tablespaces);
    let later = later.filter(|it| !it.location.0.is_empty());
    record.source.tablespaces_created_in_wal.extend(later.cloned());

    let has_target =
        plan.replay.as_ref().map_or(request.target == Target::Immediate, |it| it.stop.is_some());
    let role = match options.production {
        _ if options.standby && !has_target => Role::Replica,
        true => Role::Production,
        false => Role::Copy,
    };
    let usual_action = if options.standby { TargetAction::Pause } else { TargetAction::Promote };
    let action = options.action.unwrap_or(usual_action);
    let (is_of_copy, replay) = (plan.is_of_copy, plan.replay);
    let planned =
        PlannedRecovery { record, is_of_copy, request, replay, role, action, harmless_damage };
    Ok(Some((planned, lease)))
}

fn request(options: &Options, must_stop: bool) -> RecoveryRequest {
    let Options { ref target, standby, action, .. } = *options;
    let point = target.point.clone().unwrap_or(Target::Latest);
    RecoveryRequest {
        exclusive: target.exclusive
            && matches!(point, Target::Time(_) | Target::Lsn(_) | Target::Xid(_)),
        target: point,
        timeline: target.timeline,
        backup: target.backup,
        accept_loss: target.accept_loss,
        standby,
        damage_is_gap: options.salvage,
        lists_read_pages: options.instant.is_some(),
        // If the user chose a recovery_target_action that would not happen by itself, the recovery needs an
        // explicit target, because PostgreSQL applies the action only at a target. Without one, a standby
        // keeps waiting for WAL, and any other server promotes.
        must_stop: must_stop
            || action.is_some_and(|action| standby || action != TargetAction::Promote),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_action_gets_a_target_unless_the_server_would_take_it_anyway() {
        for (standby, action, must_stop) in [
            (false, None, false),
            (false, Some(TargetAction::Promote), false),
            (false, Some(TargetAction::Pause), true),
            (true, None, false),
            (true, Some(TargetAction::Promote), true),
        ] {
            let options = Options { standby, action, ..Options::default() };
            assert_eq!(request(&options, false).must_stop, must_stop, "{standby} {action:?}");
        }
    }
}
