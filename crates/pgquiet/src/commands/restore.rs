use std::collections::BTreeMap;

use jobs::restore::{LostBytes, Options, Report, Role, TargetAction};
use jobs::text::{count, show_size};
use quietio::{Error, Result};
use serde_json::json;

use super::{describe, fill, pace};
use crate::Exit;
use crate::args::{self, Connection, Yielding};
use crate::process::Process;

pub fn run(args: &args::Restore, process: &Process) -> Result<Exit> {
    // A real restore connects to a running server in order to slow down when that server's latency rises. A
    // dry run is never throttled, so it ignores the connection flags and asks for no password.
    let unconnected = Yielding { yield_to: Connection::default(), ..args.yielding };
    let yielding = if args.dry_run { &unconnected } else { &args.yielding };
    let (console, context) = (&process.console, process.recovery_context(yielding)?);
    let repository = process.open_for_recovery(&context, &args.common.repository, &args.reading)?;
    if args.serve {
        return fill::serve(&context, &repository, &args.directory, process);
    }
    let options = Options {
        directory: args.directory.clone(),
        target: args.targets.options(args.backup),
        action: args.target_action,
        standby: args.standby,
        production: args.production,
        archive: args.archive,
        settings: args.set.clone(),
        tablespace_mappings: args.tablespace_mapping.clone(),
        owner: args.owner.clone(),
        delta: args.delta,
        salvage: args.salvage,
        instant: args.instant.then(fill::filler_arguments),
        dry_run: args.dry_run,
        programs: args.pg_bin.clone(),
        no_host_check: args.no_host_check,
    };
    if args.instant && !args.dry_run && jobs::fill::is_filling(&args.directory) {
        let (directory, filler_arguments) = (args.directory.clone(), fill::filler_arguments());
        let repeated_restore = Some(options);
        let options =
            jobs::fill::Options { directory, filler_arguments, wait: false, repeated_restore };
        return fill::resume(&context, &options, args.common.json, process);
    }
    let report =
        jobs::restore::run(&context, &repository, &options).map_err(suggest_plain_restore)?;
    let (recovery, record) = (&report.recovery, &report.recovery.record);
    let fields = json!({
        "backup": describe::backup_json(record),
        "role": report.role,
        "recovery": describe::recovery_json(recovery),
        "directory": pgformat::RawPath::from(&report.directory),
        "tablespaces": report.tablespaces,
        "owner": report.owner,
        "adjusted_settings": BTreeMap::from_iter(report.adjusted_settings.iter().cloned()),
        "restored_bytes": record.restored_bytes(),
        "shared_bytes": report.spared.shared_bytes,
        "unchanged_bytes": report.spared.unchanged_bytes,
        "lost": report.losses,
        "dry_run": args.dry_run,
        "instant": args.instant,
        "seconds": report.seconds,
        "pacing": report.pacing,
    });
    let lines = [summary(&report, args), describe_role(&report)].concat();
    console.report(args.common.json, &fields, &lines)?;
    let has_damage = record.corrupt_pages() > 0 || !recovery.harmless_damage.is_empty();
    Ok(Exit::unless_damaged(has_damage || !report.losses.is_empty()))
}

/// Adds the same command without `--instant` to the hint of an error that says that FUSE is missing.
fn suggest_plain_restore(mut error: Error) -> Error {
    if error.cause::<jobs::fill::NoFuse>().is_some() {
        let words = std::env::args_os().filter(|word| word != "--instant");
        let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
        error.hint = error.hint.map(|hint| format!("{hint}\nor restore in full with: {command}"));
    }
    error
}

fn summary(
    report: &Report,
    &args::Restore { dry_run, instant, .. }: &args::Restore,
) -> Vec<String> {
    let Report { recovery, directory, seconds, spared, .. } = report;
    let record = &recovery.record;
    let at_target = match recovery.action {
        _ if recovery.role == Role::Replica => {
            "the server stays a standby; set primary_conninfo to make the standby follow a primary"
        }
        TargetAction::Promote => "the server promotes onto a new timeline",
        TargetAction::Pause => {
            "the server pauses for read-only queries; SELECT pg_wal_replay_resume() promotes it"
        }
        TargetAction::Shutdown => "the server shuts down",
    };
    let restored = format!("backup {} into {directory:?}", record.id);
    let size = show_size(record.restored_bytes());
    let mut lines = vec![
        if dry_run {
            format!("Would restore {restored}. Nothing was written.")
        } else if instant {
            format!("Restoring {restored}. Its server can start now ({seconds:.1} s).")
        } else if !report.losses.is_empty() {
            format!("Salvaged what is readable of {restored} ({seconds:.1} s).")
        } else {
            format!("Restored {restored}, checked and durable ({seconds:.1} s).")
        },
        format!("  size        {size} with its WAL, for PostgreSQL {}", record.cluster.major),
        describe::recovery(recovery).join("\n"),
        format!("  then        {at_target}"),
    ];
    if spared.unchanged_bytes > 0 {
        let size = show_size(spared.unchanged_bytes);
        lines
            .push(format!("  unchanged   {size} in the data directory already matched the backup"));
    }
    if spared.shared_bytes > 0 {
        lines.push(format!(
            "  cloned      {} is shared with the repository, and takes no new space",
            show_size(spared.shared_bytes)
        ));
    }
    lines.extend(report.owner.iter().map(|owner| format!("  owner       {owner}")));
    for placed in &report.tablespaces {
        lines.push(format!("  tablespace  {} at {:?}", placed.oid, placed.to));
    }
    lines.extend(report.pacing.iter().flat_map(|pacing| pace::summary(pacing, 12)));
    if record.corrupt_pages() > 0 {
        let pages = count(record.corrupt_pages(), "corrupt page");
        lines.push(format!("The cluster had {pages} when it was backed up, and so has this copy:"));
        lines.extend(describe::corruption(&record.corrupt_files));
    }
    lines.extend(describe_losses(report));
    if !dry_run && instant {
        lines.push("The databases' files are restored while the server runs. `pgquiet fill` shows the progress, and resumes after a reboot.".into());
    }
    if !dry_run {
        lines.push("`pg_ctl start` on the restored directory finishes the recovery.".into());
    }
    lines
}

fn describe_losses(Report { losses, recovery, .. }: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    if !losses.relations.is_empty() {
        lines.push("These pages are LOST. The server raises an error when it reads one, unless the WAL replaces the whole page first:".into());
        lines.extend(describe::corruption_in_full(&losses.relations));
        lines.push("REINDEX rebuilds an index. To give up a table's lost rows and read the rest, SET zero_damaged_pages = on in that session.".into());
        if recovery.replay.is_some() {
            lines.push("If the recovery stops at an invalid page, the WAL changes a lost page; salvage again with `--target immediate`.".into());
        }
    }
    for LostBytes { path, ranges } in &losses.other_files {
        let ranges = Vec::from_iter(ranges.iter().map(|it| format!("{}-{}", it.start, it.end - 1)));
        lines.push(format!("Bytes {} of {path:?} are LOST, and hold zeros.", ranges.join(", ")));
    }
    lines.extend(
        losses
            .wal
            .iter()
            .map(|gap| format!("The WAL after {} is LOST, with its commits: {gap}.", gap.lsn)),
    );
    lines
}

/// Returns the last lines of the restore summary, which say whether the restored server is a separate copy, a
/// replica, or the new production server.
fn describe_role(report: &Report) -> Vec<String> {
    let Report { role, copy_archives, ref configured, .. } = *report;
    let mut lines = Vec::new();
    if !configured.withheld_libraries.is_empty() {
        lines.push(format!(
            "A restored copy does not preload {}, which could reach other servers; --set shared_preload_libraries=... overrides that.",
            describe::printable(&configured.withheld_libraries.join(", "))
        ));
    }
    if let Some(names) =
        configured.synchronous_standby_names.as_ref().filter(|_| role == Role::Production)
    {
        lines.push(format!(
            "The restored server's commits wait for the synchronous standbys {names:?}, as those of the backed-up server did; --set synchronous_standby_names= turns that off."
        ));
    }
    lines.push(match role {
        Role::Copy => format!(
            "This server is a copy, not the production server: archiving is {}, subscriptions do not run, and synchronous_standby_names is cleared.\n\
             To make this server replace the production server, start it and run `pgquiet adopt` on it.",
            if copy_archives { "set as on the backed-up server" } else { "off" }
        ),
        Role::Replica => "This server is a replica: it has the backed-up server's settings, without primary_conninfo and primary_slot_name.\n\
             Once promoted, the replica counts as the production server, whose backups and WAL `pgquiet restore` uses by default."
            .into(),
        Role::Production if configured.lacks_archiving => "This server is production, replacing the backed-up server, and runs its subscriptions. The backup has archive_mode off; \
             --set archive_mode=on with an archive_command turns WAL archiving on."
            .into(),
        Role::Production => "This server is production, replacing the backed-up server: it archives WAL and runs its subscriptions as that server did.".into(),
    });
    lines
}
