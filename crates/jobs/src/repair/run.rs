//! Runs a repair: checks the cluster, repairs what is damaged, rebuilds indexes, and records the result.

use std::fs::File;

use integrity::{Checked, ClusterState};
use pacing::Governor;
use pgformat::catalog::{
    DatabaseRelationId, IndexRelationId, InheritsRelationId, NamespaceRelationId,
    RelationRelationId,
};
use pgformat::label::BackupLabel;
use pgformat::{Lsn, control};
use quietio::{Error, Result};
use repo::{Repository, RunKind, RunRecord};

use super::damage::Suspects;
use super::files::{DataFiles, REPAIR_FOLDER};
use super::job::{Connections, Job};
use super::progress::Progress;
use super::{ForkReport, Options, Refusal, Report, alarms, offline, reindex};
use crate::{JobContext, Measured, check};

/// The catalogs from which a check learns which relations there are.
const LISTING_CATALOGS: [u32; 5] = [
    DatabaseRelationId,
    RelationRelationId,
    NamespaceRelationId,
    IndexRelationId,
    InheritsRelationId,
];
/// One round may mend pg_database, the next a database's pg_class, and the last the relations that it lists.
const MAX_ROUNDS: u32 = 3;

/// Repairs the selected part of a cluster. Damage that is left is in the report, and never an error.
pub fn run(
    context: &JobContext,
    repository: &Repository,
    options: &Options,
) -> Result<Measured<Report>> {
    repository.require_identity()?;
    let began_at = jiff::Timestamp::now();
    let repaired = context.run_paced(|governor| {
        repair(context, repository, options, governor).map_err(|error| {
            error.damage_as_failure().explain_interruption(
                "the repair was interrupted",
                "run it again, which finishes it",
            )
        })
    })?;
    let Measured { report: (report, checked), seconds, pacing } = repaired;
    if !options.dry_run && !report.is_damage_left() && report.unsearched.is_none() {
        let subject = check::subject(&checked.report);
        if let Err(error) =
            alarms::clear(repository, &subject, &checked.selected, &report, began_at)
        {
            context
                .observer
                .warn(&format!("`pgquiet status` will go on reporting the damage: {error}"));
        }
        let is_proven =
            checked.report.unreadable_backup.is_none() && report.state != ClusterState::Crashed;
        if options.check.selection.is_everything() && is_proven {
            context
                .record_run(repository, &RunRecord::new(RunKind::Check, &subject, seconds, None));
        }
    }
    Ok(Measured { report, seconds, pacing })
}

fn repair(
    context: &JobContext,
    repository: &Repository,
    options: &Options,
    governor: &Governor,
) -> Result<(Report, Checked)> {
    let (mut progress, mut lock) = (Progress::new(), None);
    for round in 1.. {
        let mut checked = integrity::run(
            &options.check,
            Some(repository),
            &context.workers,
            governor,
            &*context.observer,
        )?;
        let Checked { report, cluster, connection, selected, observed_files, flushed_lsn } =
            &mut checked;
        let files = DataFiles::of(cluster)?;
        if lock.is_none() && !options.dry_run {
            lock = Some(lock_directory(&files)?);
        }
        let replayed = control::replayed_wal(&cluster.control_bytes);
        let timeline = match connection {
            Some(connection) => connection.server.wal_end()?.0,
            None => replayed
                .iter()
                .map(|(timeline, _)| *timeline)
                .max()
                .unwrap_or(cluster.control.timeline),
        };
        let consistent_lsn =
            control::consistent_lsn(&cluster.control_bytes).unwrap_or(*flushed_lsn);
        let is_standby = match cluster.state {
            ClusterState::Primary | ClusterState::Standby => cluster.state == ClusterState::Standby,
            ClusterState::Stopped | ClusterState::Crashed => {
                files.directory.join("standby.signal").exists()
            }
        };
        let first_label = cluster.directory().read("backup_label.old".as_ref()).ok();
        let first_label = first_label.and_then(|it| BackupLabel::parse(&it).ok());
        let job = Job {
            context,
            repository,
            options,
            cluster,
            ancestors: cluster.ancestor_backups(repository, timeline)?,
            selected,
            observed_files,
            is_standby,
            was_always_standby: is_standby && first_label.is_some_and(|it| it.timeline == timeline),
            flushed_lsn: *flushed_lsn,
            target_lsn: if connection.is_some() { Lsn(u64::MAX) } else { consistent_lsn },
            wal_limit: if cluster.state == ClusterState::Stopped {
                consistent_lsn
            } else {
                Lsn(u64::MAX)
            },
            files,
        };
        if !job.is_running() {
            require_started_once(&job.files)?;
            offline::require_stopped(&job)?;
        }
        let earlier = progress.forks.len();
        let suspects = Suspects::of_findings(&job, &report.findings);
        job.run(suspects, &mut Connections { server: connection, session: None }, &mut progress)?;
        if !options.dry_run && round < MAX_ROUNDS && may_reveal_more(&progress.forks[earlier..]) {
            progress
                .forks
                .iter_mut()
                .for_each(|fork| fork.blocks.retain(|outcome, _| outcome.is_repair()));
            progress.forks.retain(ForkReport::has_repairs);
            progress.unsearched = None;
            continue;
        }
        let indexes = reindex::run(&job, connection, &progress.forks)?;
        context.interrupt().check()?;
        let report = Report {
            state: cluster.state,
            is_standby,
            indexes,
            saved_in: progress
                .has_saved
                .then(|| job.files.directory.join(REPAIR_FOLDER).join(&progress.saved_folder)),
            longest_lock: progress.longest_lock,
            unsearched: progress.unsearched,
            has_corrupt_backup: job
                .ancestors
                .backups()
                .next()
                .is_some_and(|it| it.corrupt_pages() > 0),
            forks: progress.forks,
            data_directory: job.files.directory,
        };
        return Ok((report, checked));
    }
    unreachable!("the last round should return")
}

/// Whether another check may find more, or name more files, because a catalog has been repaired.
fn may_reveal_more(forks: &[ForkReport]) -> bool {
    let has_unnamed = forks
        .iter()
        .flat_map(ForkReport::refusals)
        .any(|it| matches!(it, Refusal::Orphan | Refusal::UnknownRelation));
    let mut repaired = forks.iter().filter(|it| it.has_repairs()).map(|it| &it.owner);
    repaired.any(|it| {
        it.oid.is_none_or(|oid| LISTING_CATALOGS.contains(&oid))
            || (has_unnamed && it.may_be_catalog())
    })
}

fn lock_directory(files: &DataFiles) -> Result<File> {
    let directory = File::open(&files.directory).map_err(Error::file("open", &files.directory))?;
    match directory.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => Err(Error::refused(
            format!("another command is changing {:?}", files.directory),
            "wait until it has ended",
        )),
        // A filesystem without locks leaves it to the user to run one repair at a time.
        _ => Ok(directory),
    }
}

/// The files of a restored backup are from many moments, and pg_control does not say which WAL they need.
fn require_started_once(files: &DataFiles) -> Result<()> {
    match files.directory.join("backup_label").exists() {
        true => Err(Error::refused(
            format!("{:?} is a restored backup that has not been recovered", files.directory),
            "start the server first; if it cannot start, restore an earlier backup with --backup",
        )),
        false => Ok(()),
    }
}
