use jobs::Measured;
use jobs::text::{count, show_size};
use jobs::wal::retention::Trimmed;
use quietio::{Error, Observer, Result};
use repo::BackupId;
use repo::expire::{Reason, Report, RetentionDecision, Rules};
use serde_json::json;

use super::{describe, pace};
use crate::process::Process;
use crate::{Exit, args};

pub fn run(args: &args::Expire, process: &Process) -> Result<Exit> {
    let (console, context) = (&process.console, process.yielding_context(&args.yielding));
    let repository = process.open(&context, &args.common.repository)?;
    if args.has_rules_of_other_repo {
        console.warn("the --keep rules in the settings are not applied, because the settings name another repository; give the rules as flags, or choose this repository's section with --cluster");
    }
    let [last, daily, weekly, monthly] =
        [args.keep_last, args.keep_daily, args.keep_weekly, args.keep_monthly]
            .map(|count| count.unwrap_or(0) as usize);
    let options = jobs::expire::Options {
        rules: Rules { last, daily, weekly, monthly, ..Rules::default() },
        keep_wal: args.keep_wal,
        remove: args.remove.clone(),
        abandon_fills: args.abandon_fills,
        scheduled: args.scheduled,
        max_reread_bytes: args.max_reread,
        dry_run: args.dry_run,
    };
    let Some(Measured { report, pacing, .. }) = jobs::expire::run(&context, &repository, options)?
    else {
        if args.common.json {
            console.json(&json!({ "skipped": true }))?;
        }
        return Ok(Exit::Done);
    };
    let jobs::expire::Report { backups: report, wal: trimmed, outside_production, locks } = report;
    let details =
        json!({ "wal": trimmed, "locks": locks, "dry_run": args.dry_run, "pacing": pacing });
    let mut lines = summary(&report, &trimmed, &outside_production, args.dry_run);
    lines.extend(locks.map(|it| {
        format!("Locked {} until {}.", count(it.objects, "object"), describe::local_time(it.until))
    }));
    lines.extend(pace::summary(&pacing, 9));
    console.report(args.common.json, &describe::merged(json!(report), details), &lines)?;
    if let Some(reason) = &report.postponed {
        console.warn(&format!("some space in the repository was not freed: {reason}"));
    }
    for damage in &report.damage {
        console.warn(&format!("the repository is damaged: {damage}; run `pgquiet verify`"));
    }
    let mut kept = report.backups.iter().filter(|decision| !decision.expired);
    if let Some(decision) = kept.find(|decision| args.remove.contains(&decision.id)) {
        let (id, reasons) = (decision.id, reasons(decision));
        return Err(Error::refused(
            format!("cannot remove backup {id}, and this is why the backup stays: {reasons}"),
            "to remove a pinned backup, unpin it; if the backup is in use, wait, or add --abandon-fills if an instant restore's directory is gone for good; if it is the last undamaged backup, take a new one first",
        ));
    }
    Ok(Exit::unless_damaged(!report.damage.is_empty()))
}

fn summary(
    report: &Report,
    trimmed: &Trimmed,
    outside_production: &[BackupId],
    dry_run: bool,
) -> Vec<String> {
    let line = |decision: &RetentionDecision| {
        let time = decision.stopped_at.map_or("?".into(), describe::local_time);
        let outcome = match decision.expired {
            false if outside_production.contains(&decision.id) => {
                format!(
                    "kept: {} (--keep rules apply separately to backups that are not production's)",
                    reasons(decision)
                )
            }
            false => format!("kept: {}", reasons(decision)),
            true if dry_run => "would expire".into(),
            true => "expired".into(),
        };
        format!("{}  {time}  {outcome}", decision.id)
    };
    let expired =
        count(report.backups.iter().filter(|decision| decision.expired).count() as u64, "backup");
    let (freed, deleted) =
        (show_size(report.freed_bytes), count(report.deleted_packs, "pack file"));
    let rewritten = report.rewritten_packs;
    let total = if dry_run {
        format!(
            "Would expire {expired} and free about {freed}, by deleting {deleted} and rewriting {rewritten}. Nothing was changed."
        )
    } else {
        format!(
            "Expired {expired} and freed {freed}, by deleting {deleted} and rewriting {rewritten}."
        )
    };
    let wal = (trimmed.deleted_files > 0).then(|| {
        let action = if dry_run { "Would delete" } else { "Deleted" };
        let files = count(trimmed.deleted_files, "archived file");
        format!("{action} {files} of WAL, with {}.", show_size(trimmed.freed_bytes))
    });
    report.backups.iter().map(line).chain(wal).chain([total]).collect()
}

fn reasons(decision: &RetentionDecision) -> String {
    let words = decision.kept_because.iter().map(|reason| match reason {
        Reason::NoRule => "no --keep rule was given",
        Reason::Last => "last",
        Reason::Daily => "daily",
        Reason::Weekly => "weekly",
        Reason::Monthly => "monthly",
        Reason::Wal => "replaying the retained WAL needs this backup",
        Reason::Undisplaced => {
            "a later backup cannot displace it, since a writer is not trusted to delete"
        }
        Reason::Pinned => "pinned",
        Reason::InUse => "a running command, a recovery or an instant restore is using this backup",
        Reason::LastClean => "this is the last backup free of corrupt pages and known damage",
        Reason::LastWhole => "this is the last backup whose stored data has no known damage",
        Reason::NoneWhole => "every backup is DAMAGED",
        Reason::FutureDate => "dated in the FUTURE, so no --keep rule can judge the backup",
        Reason::Unreadable => "UNREADABLE, so no --keep rule can judge the backup",
    });
    words.collect::<Vec<_>>().join(", ")
}
