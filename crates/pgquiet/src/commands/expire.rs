use quietio::{Interrupt, Observer};
use repo::expire::{self, Fate, Reason, Report, Rules};
use serde_json::json;

use super::bulk::Bulk;
use super::{describe, pace};
use crate::console::Console;
use crate::units::{count, show_size};
use crate::{Exit, args};

pub fn run(args: &args::Expire, interrupt: &Interrupt, console: &Console) -> anyhow::Result<Exit> {
    let [last, daily, weekly, monthly] =
        [args.keep_last, args.keep_daily, args.keep_weekly, args.keep_monthly]
            .map(|count| count.unwrap_or(0) as usize);
    let rules = Rules { last, daily, weekly, monthly, zone: jiff::tz::TimeZone::system() };
    if rules.is_empty() && args.remove.is_empty() {
        console.note("with no rule, such as --keep-last 7, nothing is deleted");
    }
    let options = expire::Options { rules, named: args.remove.clone(), dry_run: args.dry_run };
    let bulk = Bulk::new(&args.pacing, interrupt);
    let repository = bulk.repository(&args.common);
    let (report, paced) = bulk.run_beside(&args.watched, console, || {
        expire::expire(&repository, &options, &bulk.crew, console)
    })?;

    if args.common.json {
        console.json(&describe::merged(
            json!(report),
            json!({ "dry_run": args.dry_run, "pacing": paced }),
        ))?;
    } else {
        console.result(
            [summary(&report, args.dry_run), pace::summary(&paced, 9)].concat().join("\n"),
        )?;
    }
    report
        .postponed
        .iter()
        .for_each(|reason| console.warn(&format!("some space was not freed: {reason}")));
    for damage in &report.damage {
        console.warn(&format!("the repository is damaged: {damage}; run `pgquiet verify`"));
    }
    if let Some(fate) =
        report.backups.iter().find(|fate| !fate.expired && args.remove.contains(&fate.id))
    {
        anyhow::bail!(
            "backup {} stays: {}\nhint: unpin it, wait for the command that uses it, or take a sound backup first",
            fate.id,
            reasons(fate)
        );
    }
    Ok(Exit::unless_damaged(!report.damage.is_empty()))
}

fn summary(report: &Report, dry_run: bool) -> Vec<String> {
    let line = |fate: &Fate| {
        let time = fate.stopped_at.map_or("?".into(), describe::local_time);
        let outcome = match fate.expired {
            false => format!("kept: {}", reasons(fate)),
            true if dry_run => "would go".into(),
            true => "expired".into(),
        };
        format!("{}  {time}  {outcome}", fate.id)
    };
    let expired = count(report.backups.iter().filter(|fate| fate.expired).count() as u64, "backup");
    let (freed, deleted) = (show_size(report.freed_bytes), count(report.deleted_packs, "pack"));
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
    report.backups.iter().map(line).chain([total]).collect()
}

fn reasons(fate: &Fate) -> String {
    let words = fate.kept_because.iter().map(|reason| match reason {
        Reason::NoRule => "no rule was given",
        Reason::Last => "last",
        Reason::Daily => "daily",
        Reason::Weekly => "weekly",
        Reason::Monthly => "monthly",
        Reason::Pinned => "pinned",
        Reason::InUse => "in use by a running command",
        Reason::LastClean => "the last one free of corrupt pages and known damage",
        Reason::LastWhole => "the last one with no known damage",
        Reason::NoneWhole => "every backup is DAMAGED",
        Reason::FutureDate => "dated in the FUTURE, so no rule can judge it",
        Reason::Unreadable => "UNREADABLE, so no rule can judge it",
    });
    words.collect::<Vec<_>>().join(", ")
}
