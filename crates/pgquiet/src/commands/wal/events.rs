use history::{UnreadableRing, show_time};
use jobs::text::count;
use jobs::wal::events::{EndReason, Event, Filter, Kind, LeftOut, Report, SearchedRange};
use pgformat::Timeline;
use quietio::Result;
use serde_json::json;

use crate::args::wal::Events;
use crate::commands::describe::{first_of, merged, printable};
use crate::process::Process;

const MAX_SHOWN_NAMES: usize = 10;

pub fn run(args: &Events, process: &Process) -> Result<()> {
    let (console, context) = (&process.console, process.yielding_context(&args.yielding));
    let repository = process.open_earlier(&context, &args.common.repository, &args.time)?;
    let Events { since, until, large_rows, .. } = *args;
    let filter = Filter { since, until, large_rows, timeline: args.timeline.map(Timeline) };
    let mut report = Report::default();
    let outcome = jobs::wal::events::run(&context, &repository, &filter, &mut report);
    // The events that were found are printed after a failure too, since they remain usable recovery targets.
    if report.searched.is_empty() {
        return outcome;
    } else if args.common.json {
        let filter = json!({ "since": since, "until": until, "large_rows": large_rows });
        return console.json(&merged(filter, json!(report))).and(outcome);
    }
    let mut lines: Vec<_> = report.events.iter().map(describe).collect();
    if lines.is_empty() {
        let mut text =
            "The WAL that was searched shows no drop, truncation, restore point or large transaction".to_owned();
        text.extend(since.map(|time| format!(" since {}", show_time(time))));
        text.extend(until.map(|time| format!(" until {}", show_time(time))));
        lines.push(text + ".");
    }
    lines.push(String::new());
    lines.extend(searched(&report));
    lines.push("Not listed:".into());
    lines.extend(left_out(&report.left_out, &filter).iter().map(|line| format!("  {line}")));
    console.result(lines.join("\n")).and(outcome)
}

/// Says which WAL was searched, and why the search got no further.
fn searched(Report { timeline, searched, .. }: &Report) -> Vec<String> {
    let timeline = timeline.map_or(String::new(), |timeline| format!(" of timeline {timeline}"));
    let mut lines = vec![format!("Searched the WAL{timeline}:")];
    for (index, range) in searched.iter().enumerate() {
        let SearchedRange { backup, start_lsn, end_lsn, .. } = range;
        let (start, end) = (show_time(range.start_time), show_time(range.end_time));
        let detail = printable(range.detail.as_deref().unwrap_or_default());
        let why = match range.ended_by {
            EndReason::EndOfWal => "the repository's WAL ends there".into(),
            EndReason::NotArchived => {
                "the WAL that follows was not archived, or has expired".into()
            }
            EndReason::Gap => format!("the archive has a gap in segment {detail}"),
            EndReason::Damage | EndReason::Failure => detail,
            EndReason::WalLevelMinimal => {
                "wal_level became minimal, which recovery cannot pass".into()
            }
            EndReason::Until => "the next transaction ended after --until".into(),
        };
        let unknown = match searched.get(index + 1) {
            Some(next) => format!("NOT SEARCHED from {end_lsn} to {}", next.start_lsn),
            None => format!("nothing after {end_lsn} was searched"),
        };
        lines.push(format!(
            "  from {start} ({start_lsn}, the end of backup {backup}) to {end} ({end_lsn})"
        ));
        lines.push(format!("  {unknown}: {why}"));
    }
    match searched.last().map(|range| range.ended_by) {
        Some(EndReason::EndOfWal) => lines.push(
            "  to have the newest WAL archived, run SELECT pg_switch_wal() on the primary, and search again".into(),
        ),
        Some(EndReason::NotArchived) => {
            lines.push("  `pgquiet doctor` says how to archive the server's WAL".into())
        }
        _ => {}
    }
    lines
}

fn left_out(left_out: &LeftOut, filter: &Filter) -> Vec<String> {
    let mut lines = Vec::new();
    if left_out.small_transactions > 0 {
        lines.push(format!(
            "{} that changed fewer than {}; --large-rows 1 lists them all",
            count(left_out.small_transactions, "transaction"),
            count(filter.large_rows, "row")
        ));
    }
    lines.extend(left_out.most_destructive.iter().map(|event| {
        let rows = event.rows.unwrap_or_default().total();
        let (time, what) = (show_time(event.time), what_happened(event));
        format!(
            "  the one that deleted or updated most: {time}  {what}; --large-rows {rows} lists it"
        )
    }));
    lines.extend(filter.since.map(|time| format!("events before {} (--since)", show_time(time))));
    let other =
        |timeline| format!("events on timeline {timeline}; --timeline {timeline} lists them");
    lines.extend(left_out.other_timelines.iter().map(other));
    if left_out.backups_of_other_generations > 0 {
        lines.push(format!(
            "events after {} from the other side of a pg_upgrade or another break in the WAL; --until chooses the side",
            count(left_out.backups_of_other_generations, "backup")
        ));
    }
    let in_ring = |ring: &UnreadableRing| printable(&format!("the newest events, perhaps: {ring}"));
    lines.extend(left_out.unreadable_rings.iter().map(in_ring));
    lines.push("other DDL, such as ALTER TABLE and DROP INDEX, and row changes in unlogged and temporary tables".into());
    lines
}

fn what_happened(event: &Event) -> String {
    let names = first_of(&event.names, MAX_SHOWN_NAMES);
    let database = printable(event.database.as_deref().unwrap_or_default());
    match event.kind {
        Kind::Drop => format!("dropped {names} in database {database}"),
        Kind::Truncate => format!("truncated {names} in database {database}"),
        Kind::DropDatabase => format!("dropped the database {database}"),
        Kind::RestorePoint => format!("restore point {names}"),
        Kind::LargeTransaction => {
            let rows = event.rows.unwrap_or_default();
            let verbs =
                [("inserted", rows.inserted), ("updated", rows.updated), ("deleted", rows.deleted)];
            let done = verbs.into_iter().filter(|&(_, rows)| rows > 0);
            let done = done.map(|(verb, rows)| format!("{verb} {}", count(rows, "row")));
            format!("{} of {names} in database {database}", done.collect::<Vec<_>>().join(", "))
        }
    }
}

fn describe(event: &Event) -> String {
    let what = what_happened(event);
    let transaction = event.xid.map_or(String::new(), |xid| format!(" (transaction {xid})"));
    let flags =
        format!("--target-lsn {} --target-timeline {}", event.target_lsn, event.target_timeline);
    format!("{}  {what}{transaction}\n    to stop just before: {flags}", show_time(event.time))
}
