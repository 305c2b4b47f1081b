//! `doctor`: everything that `status` finds, and whether the next backup will work and be useful.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cluster::RequiredPrivilege;
use cluster::backup::{Kind, PgWal, Source, SourceOptions};
use quietio::{Error, Interrupt, NoObserver, Result};
use repo::{Format, Repository, RunKind};

use crate::JobContext;
use crate::health::Level::{Critical, Ok as Advice, Unknown, Warning};
use crate::health::live::ServerState;
use crate::health::recovery::check_archived;
use crate::health::status::examine;
use crate::health::stored::RepositoryState;
use crate::health::{Findings, Options, Report, Topic};

/// Runs `pgquiet doctor`, which looks for problems in the server, the repository, or both. `kind` and
/// `data_directory` say how a backup would read the cluster's files, so that the same access is tested.
pub fn doctor(
    context: &JobContext,
    repository: Option<&Repository>,
    options: &Options,
    kind: Option<Kind>,
    data_directory: Option<PathBuf>,
) -> Result<Report> {
    if repository.is_none() && options.server.is_none() {
        let hint = "give --repo, or omit --no-server";
        return Err(Error::refused(
            "there is nothing to examine: neither a repository nor a server was given",
            hint,
        ));
    }
    let target = options.server.as_ref().map(|server| server.target.clone()).unwrap_or_default();
    let source_options =
        &SourceOptions { connections: 1, ..context.source(target, kind, data_directory)? };
    let (mut report, interrupt) = (Report::default(), context.interrupt());
    let (stored, live) = examine(repository, options, interrupt, &mut report);
    let findings = &mut report.findings;
    if let Some(mut live) = live {
        if let Err(error) =
            check_settings(&mut live, findings).and_then(|()| check_grants(&mut live, findings))
        {
            findings.add_error(Unknown, Topic::Server, &error.into());
        }
        let gets_wal = gets_wal(&live, stored.as_ref());
        try_source(source_options, repository, gets_wal, interrupt, findings);
        check_wal_archiving(&live, repository.zip(stored.as_ref()), findings);
    }
    if let Some((repository, stored)) = repository.zip(stored.as_ref()) {
        report.protection = check_repository(repository, stored, findings);
    }
    interrupt.check()?;
    Ok(report)
}

fn check_settings(live: &mut ServerState<'_>, findings: &mut Findings) -> cluster::Result<()> {
    let alter = |setting: &str| format!("ALTER SYSTEM SET {setting}; SELECT pg_reload_conf();");
    let (has_slot, is_standby) = (live.our_slots().next().is_some(), live.server.standby);
    let mut check = |name: &str, bad: &str, level, effect: &str, fix: String| {
        if live.server.setting(name)?.is_some_and(|value| value == bad) {
            findings.add(level, Topic::Server, format!("{name} is {bad}, so {effect}"), fix);
        }
        cluster::Result::Ok(())
    };
    check("fsync", "off", Warning, "a power cut can corrupt the cluster", alter("fsync = on"))?;
    let level = if is_standby { Critical } else { Advice };
    let fix = alter("full_page_writes = on") + " on the primary";
    check("full_page_writes", "off", level, "no standby can be backed up", fix)?;
    let fix = alter("ignore_checksum_failure = off");
    check(
        "ignore_checksum_failure",
        "on",
        Warning,
        "queries read corrupt pages with no error",
        fix,
    )?;
    let fix = alter("zero_damaged_pages = off");
    check("zero_damaged_pages", "on", Warning, "reading a damaged page discards its rows", fix)?;
    let fix = "stop the server, and run pg_checksums --enable".into();
    check(
        "data_checksums",
        "off",
        Advice,
        "only pages' headers can be checked for corruption",
        fix,
    )?;
    let fix = alter("summarize_wal = on");
    check("summarize_wal", "off", Advice, "an incremental backup reads every page", fix)?;

    if has_slot && live.server.setting("max_slot_wal_keep_size")?.is_some_and(|it| it == "-1") {
        let fix = alter("max_slot_wal_keep_size = '50GB'")
            + " (replace 50GB with what pg_wal's disk can spare)";
        let problem = "while `pgquiet wal stream` is not running, its replication slot can fill pg_wal's disk";
        findings.add(Advice, Topic::Slot, problem, fix);
    }
    if !has_slot
        && live.server_status.archiver.is_some()
        && live.server.setting("archive_timeout")?.is_some_and(|it| it == "0")
    {
        let problem =
            "archive_timeout is 0, so a quiet server's last commits can wait long to be archived";
        findings.add(Advice, Topic::Archive, problem, alter("archive_timeout = '1min'"));
    }
    Ok(())
}

/// Reports missing privileges that a backup can work without. [`try_source`] finds the required ones.
fn check_grants(live: &mut ServerState<'_>, findings: &mut Findings) -> cluster::Result<()> {
    let privileges = live.server.privileges()?;
    let mut check = |privilege, level, problem: &str| {
        let grants = privileges.grants_for(&[privilege]);
        if !grants.is_empty() {
            let fix = format!("as a superuser, run: {}", grants.join(" "));
            findings.add(level, Topic::Grants, problem, fix);
        }
    };
    let problem = "I/O pacing cannot see how long other roles' statements take, so a backup cannot tell when to slow down for them";
    check(RequiredPrivilege::Activity, Warning, problem);
    let problem = "backups cannot find the data directory, or configuration outside it, since this role may not read the server's settings";
    check(RequiredPrivilege::Settings, Advice, problem);
    check(
        RequiredPrivilege::StartAndStop,
        Advice,
        "backups can use only one replication stream, since this role may not call the functions that start and stop a backup",
    );
    Ok(())
}

/// Takes the steps that a backup takes before its checkpoint, and reports what fails.
fn try_source(
    source_options: &SourceOptions,
    repository: Option<&Repository>,
    gets_wal: bool,
    interrupt: &Interrupt,
    findings: &mut Findings,
) {
    let source = match Source::open_with_archive(source_options, interrupt, &NoObserver) {
        Ok(source) => source,
        Err(error) => {
            let is_grant =
                matches!(error, cluster::Error::Privileges { .. } | cluster::Error::Replication(_));
            let topic = if is_grant { Topic::Grants } else { Topic::Server };
            return findings.add_error(Critical, topic, &error.into());
        }
    };
    if let Some(PgWal { cause, .. }) = &source.pg_wal {
        let problem = format!(
            "backups will work only while the server's WAL reaches the repository, since they have no replication connection: {}",
            cause.message
        );
        let level = if gets_wal { Advice } else { Critical };
        findings.add(level, Topic::Grants, problem, cause.hint.as_deref().unwrap_or_default());
    }
    let kind = source.server_info.kind;
    if source_options.kind.is_none() && kind != Kind::Local {
        let local = SourceOptions { kind: Some(Kind::Local), ..source_options.clone() };
        let problem = format!(
            "backups will read from {kind}, through the server's page cache, and may evict the database's cached pages"
        );
        // A test of how a backup could read the cluster's files may take a temporary replication slot, and
        // the server may have only one free. So the first test's connections are closed before the local data
        // directory is tested.
        drop(source);
        let failure = Source::open_with_archive(&local, interrupt, &NoObserver).err();
        let hint = failure.and_then(|error| Error::from(error).hint);
        let fix = hint.as_deref().unwrap_or("run pgquiet on the database host");
        return findings.add(Advice, Topic::Server, problem, fix);
    }
    let Some(directory) = source.local_directory() else { return };
    let Some(folder) = repository.and_then(Repository::folder) else { return };
    if directory.contains(folder) {
        let problem = "the repository is inside the data directory";
        findings.add(Critical, Topic::Repository, problem, "move the repository to another disk");
    } else if folder.metadata().is_ok_and(|it| it.dev() == directory.metadata.dev()) {
        let problem = "the repository is on the database's filesystem, and would be lost with it";
        let fix = "keep a second repository elsewhere with `pgquiet copy`";
        findings.add(Advice, Topic::Repository, problem, fix);
    }
}

fn is_streamed(live: &ServerState<'_>, stored: Option<&RepositoryState>) -> bool {
    live.our_slots().next().is_some() || stored.is_some_and(|it| !it.wal.rings.is_empty())
}

/// Whether the server's WAL is archived or streamed to the repository, or has been.
fn gets_wal(live: &ServerState<'_>, stored: Option<&RepositoryState>) -> bool {
    let has_wal = |stored: &RepositoryState| {
        stored.wal.ranges.iter().any(|range| Some(range.generation) == live.generation_in(stored))
    };
    live.server_status.archiver.as_ref().is_some_and(|archiver| archiver.is_ours)
        || is_streamed(live, stored)
        || stored.is_some_and(has_wal)
}

fn check_wal_archiving(
    live: &ServerState<'_>,
    stored: Option<(&Repository, &RepositoryState)>,
    findings: &mut Findings,
) {
    let archiver = live.server_status.archiver.as_ref().filter(|archiver| archiver.is_ours);
    let state = stored.map(|(_, state)| state);
    let generation = state.and_then(|state| live.generation_in(state));
    if !gets_wal(live, state) {
        let fix = "run `pgquiet wal stream --slot pgquiet` as a service, or use `pgquiet wal push` as archive_command";
        let problem =
            "no WAL is kept in the repository, so only the moments of backups can be recovered";
        findings.add(Advice, Topic::Archive, problem, fix);
    }
    if let Some(((repository, stored), generation)) = stored.zip(generation)
        && let Some(file) = archiver.and_then(|archiver| archiver.last_file.as_ref())
        && !is_streamed(live, state)
    {
        check_archived(
            repository,
            stored,
            generation,
            file,
            live.server_status.wal_segment_size,
            findings,
        );
    }
}

fn check_repository(
    repository: &Repository,
    stored: &RepositoryState,
    findings: &mut Findings,
) -> Option<String> {
    check_backups(repository, stored, findings);
    let written = repository
        .try_writing()
        .map_err(|error| findings.add_error(Critical, Topic::Repository, &error.into()));
    written.ok().and_then(|()| super::protection::check(repository, findings))
}

fn check_backups(repository: &Repository, stored: &RepositoryState, findings: &mut Findings) {
    if repository.format().is_ok_and(|format| format < Format::NEWEST) {
        let problem =
            "the repository has format 1, whose backups and WAL are larger than those of format 2";
        let fix = "upgrade pgquiet on every host that uses the repository, and then run `pgquiet upgrade-format`";
        findings.add(Advice, Topic::Repository, problem, fix);
    }
    let Some(newest) = stored.production_backups().next_back() else { return };
    match repository.known_damage(newest) {
        Ok(damage) if damage == stored.lost_pack => {}
        Ok(None) => {}
        Ok(Some(damage)) => {
            findings.add_error(Critical, Topic::Damage, &repo::Error::Damaged(damage).into())
        }
        Err(error) => findings.add_error(Unknown, Topic::Repository, &error.into()),
    }
    if stored.outcomes.iter().all(|outcome| outcome.examination != RunKind::Drill) {
        let problem = "no backup has been tested by recovering it";
        findings.add(Advice, Topic::Drill, problem, "run `pgquiet drill`");
    }
}
