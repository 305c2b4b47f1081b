//! The steps of a restore, in order.

use std::collections::BTreeSet;
use std::time::Instant;

use history::{MissingWal, Target};
use quietio::{Error, Result};
use repo::{BackupId, HeldWal, Lease};

use crate::fill::{self, FillPlan};
use crate::restore::commands::recovery_config;
use crate::restore::target::plan_recovery;
use crate::restore::{
    Losses, Options, Plan, PlannedRecovery, Report, Role, avoiding_damage, foreign_servers, startup,
};
use crate::text::count;
use crate::{JobContext, OpenRepository};

/// Runs `pgquiet restore`: chooses a backup from which the recovery target can be reached, writes it into the
/// data directory, and configures the server to replay WAL up to that target when it is started.
pub fn run(context: &JobContext, repository: &OpenRepository, options: &Options) -> Result<Report> {
    let began = Instant::now();
    for (name, _) in &options.settings {
        check_setting(name)
            .map_err(|problem| Error::refused(problem, format!("do not set {name}")))?;
    }
    if options.standby && repository.as_of().is_some() && options.target.point.is_none() {
        return Err(Error::refused(
            "a replica cannot follow its primary from a repository that it reads as of an earlier time",
            "leave out --standby, or first make a new repository with `pgquiet copy --as-of`",
        ));
    }
    repository.require_identity()?;
    if options.instant.is_some() {
        filler::check_availability()?;
    }
    let report = match options.salvage {
        true => salvage(context, repository, options)?,
        false => restore_from_best_backup(context, repository, options)?,
    };
    Ok(Report { seconds: began.elapsed().as_secs_f64(), ..report })
}

/// Restores as usual if that can be done, from an older backup if need be. Otherwise gives up what stands in the
/// way: the WAL after a gap, and the blocks that cannot be read.
fn salvage(context: &JobContext, repository: &OpenRepository, options: &Options) -> Result<Report> {
    let (mut options, mut gap) = (Options { salvage: false, ..options.clone() }, None);
    // Nothing shows which gap a transaction or a restore point lies behind.
    let is_named = matches!(options.target.point, Some(Target::Xid(_) | Target::Name(_)));
    loop {
        let error = match restore_from_best_backup(context, repository, &options) {
            Ok(report) => {
                return Ok(Report { losses: Losses { wal: gap, ..report.losses }, ..report });
            }
            Err(error) => error,
        };
        match error.cause::<MissingWal>() {
            Some(missing)
                if !is_named && gap.as_ref().is_none_or(|known| missing.lsn < known.lsn) =>
            {
                options.target.timeline = Some(missing.timeline);
                (options.target.point, options.target.exclusive) =
                    (Some(Target::Lsn(missing.lsn)), false);
                gap = Some(missing.clone());
            }
            None if error.is_damage() && !options.salvage => options.salvage = true,
            _ => return Err(error),
        }
    }
}

fn restore_from_best_backup(
    context: &JobContext,
    repository: &OpenRepository,
    options: &Options,
) -> Result<Report> {
    let restore = |damaged: &_| {
        let planned = plan_recovery(context, repository, options, false, damaged)?;
        planned
            .map(|(recovery, lease)| restore(context, repository, options, recovery, lease))
            .transpose()
    };
    match options.dry_run {
        true => Ok(restore(&BTreeSet::new())?.expect("a dry run finds no backup damaged")),
        false => avoiding_damage(context, repository, restore),
    }
}

/// Carries out a planned `recovery`, while `lease` keeps its backup from expiring.
fn restore(
    context: &JobContext,
    repository: &OpenRepository,
    options: &Options,
    recovery: PlannedRecovery,
    lease: Option<Lease>,
) -> Result<Report> {
    let observer = &*context.observer;
    refuse_joining_other_history(repository, options, &recovery)?;
    let config =
        |server_lease| recovery_config(context, repository, options, &recovery, server_lease);
    let record = &recovery.record;
    let mut plan = Plan::new(record, options, config(None)?, repository.folder())?;
    let (adjustments, configured) = startup::check(context, repository, options, &recovery, &plan)?;
    plan.adjustments = adjustments;
    plan.fill = options.instant.as_ref().map(|_| FillPlan {
        lease: lease.as_ref().map(|_| BackupId::generate()),
        request: fill::describe_request(options),
        replayed_pages: recovery.replay.as_ref().map_or(&[], |replay| &replay.read_pages),
        needs_all_space: true,
    });
    if plan.fill.is_some() && lease.is_none() && !options.dry_run {
        require_pin(repository, record.id)?;
    }
    let fill_lease = plan.fill.as_ref().and_then(|fill| fill.lease);
    let fetches_wal = recovery.fetches_wal();
    let server_lease = (lease.is_some() && fetches_wal)
        .then(|| lease_for_server(repository, &recovery))
        .transpose()?;

    // A standby that is restored from the backup of a restored copy will follow that copy and not production,
    // so the report calls the standby a copy too.
    let is_replica = recovery.role == Role::Replica;
    let role = if is_replica && plan.recovery.source_is_copy { Role::Copy } else { recovery.role };
    if role == Role::Copy && record.source.enabled_subscriptions > 0 {
        let subscriptions =
            count(record.source.enabled_subscriptions, "enabled logical subscription");
        observer.note(&format!("the cluster has {subscriptions}, which a copy does not run; the restored server is a copy, isolated from production, until `pgquiet adopt` declares it production"));
    }
    // Neither the object storage credentials nor the repository's private key are written into the restored
    // server's configuration, so the user is told that the server needs them.
    if fetches_wal && repository.folder().is_none() {
        observer.note("the restored server fetches WAL as it recovers, so its user needs the object store's credentials or the ssh key in their usual variables or files");
    }
    if let Some(identity) = repository.identity.as_ref().filter(|_| fetches_wal) {
        observer.note(&format!(
            "the restored server's user must be able to read {identity:?} until its recovery ends, to decrypt the WAL with that private key"
        ));
    }

    let written = config(server_lease).and_then(|config| {
        plan.recovery = config;
        fill_lease.iter().try_for_each(|&it| repository.extend_lease_for_fill(it, record.id))?;
        let execute = || plan.execute(context, repository);
        match (options.dry_run, &plan.fill) {
            (true, _) => Ok(Default::default()),
            // The server waits for these few files, so only the fill is paced.
            (_, Some(_)) => execute().map(|written| (written, None)),
            (_, None) => context.run_yielding(execute).map(|it| (it.report, Some(it.pacing))),
        }
    });
    if written.is_err() {
        server_lease.into_iter().chain(fill_lease).for_each(|it| drop(repository.end_lease(it)));
    }
    let ((spared, losses), pacing) = written?;
    if let Some(arguments) = options.instant.as_ref().filter(|_| !options.dry_run) {
        fill::start_filler(context, &plan.layout.directory, arguments)?;
    }
    if role == Role::Copy && !options.dry_run {
        foreign_servers::warn(&plan, observer);
    }
    Ok(Report {
        role,
        copy_archives: if is_replica { record.source.copied_at.is_none() } else { options.archive },
        owner: plan.owner().map(String::from),
        directory: plan.layout.directory.clone(),
        tablespaces: plan.layout.tablespaces.clone(),
        adjusted_settings: plan.adjustments.settings_without_secrets(),
        recovery,
        spared,
        losses,
        configured,
        seconds: 0.0,
        pacing,
    })
}

/// Refuses an instant restore that could store no lease, unless its backup is pinned. If the backup expired during
/// the fill, the server would be left with a part of its data.
fn require_pin(repository: &OpenRepository, id: BackupId) -> Result<()> {
    if repository.backup_list()?.pinned.contains(&id) {
        return Ok(());
    }
    Err(Error::refused(
        format!(
            "the repository cannot be written, so backup {id} could expire while the directory is being filled"
        ),
        format!(
            "run `pgquiet pin {id}` where the repository can be written, or restore without --instant"
        ),
    ))
}

/// Refuses to make a server that archives from a backup of a history that the cluster has left by a rollback.
/// The server's WAL would go into the cluster's newest generation, whose earlier WAL it does not share.
fn refuse_joining_other_history(
    repository: &OpenRepository,
    options: &Options,
    PlannedRecovery { record, role, .. }: &PlannedRecovery,
) -> Result<()> {
    let may_archive = *role != Role::Copy || options.archive;
    if may_archive
        && repo::generation_of(&repository.clusters()?, &record.cluster)
            .is_ok_and(|newest| newest > record.generation)
    {
        return Err(Error::refused(
            format!(
                "backup {} is from before the cluster was rolled back and adopted, so it can be restored only as a copy",
                record.id
            ),
            "restore without --production, --standby and --archive; to make that copy production, start it and run `pgquiet adopt`",
        ));
    }
    Ok(())
}

/// Takes the lease that keeps `pgquiet expire` from deleting the WAL that the restored server will fetch. The
/// server's `restore_command` renews the lease, and its `recovery_end_command` ends the lease.
fn lease_for_server(
    repository: &OpenRepository,
    recovery: &PlannedRecovery,
) -> repo::Result<BackupId> {
    let record = &recovery.record;
    // A replica's lease protects only WAL, so that the backup from which the replica was made can expire.
    let backups = (recovery.role != Role::Replica).then_some(record.id).into_iter().collect();
    let from =
        pgformat::wal::segment_start(record.wal_ends().1.end, record.cluster.wal_segment_size);
    repository.lease_for_server(backups, Some(HeldWal { generation: record.generation, from }))
}

/// Refuses a setting that the user may not give to a restored server.
pub fn check_setting(name: &str) -> std::result::Result<(), &'static str> {
    match name.to_lowercase().as_str() {
        name if name.starts_with("recovery_target") => {
            Err("give the recovery target with the --target flags")
        }
        "restore_command" | "recovery_end_command" => {
            Err("restore sets restore_command and recovery_end_command itself")
        }
        "include" | "include_if_exists" | "include_dir" => {
            Err("an include line is a directive, and not a setting")
        }
        "data_directory" | "config_file" => {
            Err("data_directory and config_file would point the server at another cluster's files")
        }
        _ => Ok(()),
    }
}
