use jobs::Measured;
use jobs::text::{count, show_size};
use jobs::wal::verify::fails_verification;
use quietio::{Observer, Result};
use repo::Keyring;
use repo::verify::{BackupVerdict, Report};
use serde_json::json;

use super::{describe, pace};
use crate::process::{Process, keyring};
use crate::{Exit, args};

pub fn run(args: &args::Verify, process: &Process) -> Result<Exit> {
    let (console, context) = (&process.console, process.yielding_context(&args.yielding));
    let repository = process.open_earlier(&context, &args.common.repository, &args.time)?;
    let keys = Keyring { may_not_fit: true, ..keyring(&args.common.repository.keys) };
    let second =
        args.mend_from.as_ref().map(|it| process.open_at(&context, it, keys)).transpose()?;
    let options = jobs::verify::Options { backup: args.backup, mend_from: second.as_deref() };
    let Measured { report, pacing, .. } = jobs::verify::run(&context, &repository, &options)?;
    let is_clean = report.is_clean();
    let jobs::verify::Report { backups: report, wal: archive, mending } = report;
    let is_decoded = repository.can_read_data()?;
    if !is_decoded {
        console.note(
            "without --identity, the data was checked in its encrypted form, and was not decrypted",
        );
    }
    archive.survey.doubt.iter().for_each(|doubt| console.warn(&doubt.to_string()));
    archive.survey.conflict.iter().for_each(|conflict| console.warn(conflict));
    let details =
        json!({ "clean": is_clean, "decoded": is_decoded, "wal": archive, "pacing": pacing });
    let none = if mending.is_clean() { "no damage" } else { "no other damage" };
    let lines = [
        mending_summary(&mending),
        summary(&report, none),
        wal_summary(&archive, none),
        pace::summary(&pacing, 9),
    ];
    let fields = describe::merged(describe::merged(details, json!(report)), json!(mending));
    console.report(args.common.json, &fields, &lines.concat())?;
    Ok(Exit::unless_damaged(!is_clean))
}

fn mending_summary(report: &repo::mend::Report) -> Vec<String> {
    let mended = report.mended.iter().map(|damage| format!("{damage}; MENDED"));
    let unmended = report
        .unmended
        .iter()
        .map(|damage| format!("{damage}; parity makes up for that, but it is NOT MENDED"));
    let mut lines = Vec::from_iter(mended.chain(unmended));
    if !report.is_clean() {
        let damaged = count(lines.len() as u64, "object");
        lines.push(format!(
            "The storage has damaged {damaged}, with no data lost. Check the repository's disk."
        ));
    }
    if report.given_parity > 0 {
        lines.push(format!(
            "Added parity to {} that had none.",
            count(report.given_parity, "object")
        ));
    }
    lines
}

fn wal_summary(archive: &jobs::wal::verify::Report, no_damage: &str) -> Vec<String> {
    let mut lines: Vec<_> = archive
        .damaged_objects
        .iter()
        .chain(&archive.known_damage)
        .map(ToString::to_string)
        .collect();
    lines.extend(describe::wal_problems(&archive.survey));
    let files = count(archive.files, "archived WAL file");
    let checked = format!("Checked {} of {files}", show_size(archive.checked_bytes));
    if !archive.is_clean() {
        let damaged = count(archive.damaged_objects.len() as u64, "damaged object");
        let gaps = archive.survey.gaps.iter().filter(|gap| fails_verification(gap));
        let advice = match gaps.clone().find(|gap| gap.is_alarm()) {
            Some(gap) => gap.advice(),
            None if !archive.survey.stranded.is_empty() => "take a new backup now",
            None if archive.has_damaged_history => {
                "store an intact copy of the timeline history file, from any server's pg_wal, with `pgquiet wal push`"
            }
            None => {
                "a restore of the latest state does not need that WAL, so the next verify will pass"
            }
        };
        let gaps = count((gaps.count() + archive.survey.stranded.len()) as u64, "gap");
        lines.push(format!(
            "{checked}: {damaged} and {gaps}. No recovery can get past a damaged file or a gap; {advice}."
        ));
    } else if !archive.survey.gaps.is_empty() || !archive.known_damage.is_empty() {
        let damaged = count(archive.known_damage.len() as u64, "damaged file");
        let gaps = count(archive.survey.gaps.len() as u64, "known gap");
        lines.push(format!(
            "{checked}: nothing new. A restore of the latest state is not affected by the {gaps} and {damaged}."
        ));
    } else if archive.files > 0 {
        lines.push(format!("{checked}: {no_damage} and no gap in the WAL."));
    }
    lines
}

fn summary(report: &Report, no_damage: &str) -> Vec<String> {
    let mut lines: Vec<_> = report.backups.iter().flat_map(verdict).collect();
    for damaged in &report.damaged_objects {
        let ids: Vec<_> = damaged.backups.iter().map(ToString::to_string).collect();
        let affected = if ids.is_empty() { "no backup's contents".into() } else { ids.join(", ") };
        lines.push(format!(
            "{} {}; this damage in the repository affects {affected}",
            damaged.object, damaged.problem
        ));
    }
    let backups = count(report.backups.len() as u64, "backup");
    let checked = format!("Checked {} of {backups}", show_size(report.checked_bytes));
    lines.push(if report.is_clean() {
        format!("{checked}: {no_damage}.")
    } else if report.damaged_objects.is_empty() {
        format!("{checked}: the backups are stored intact, but with pages that were already corrupt in the cluster.")
    } else {
        format!("{checked}: {}. Check the repository's disk, and take a new backup; then mend any DAMAGED backup from a second repository with --mend-from, or remove it with `pgquiet expire --remove`.", count(report.damaged_objects.len() as u64, "damaged object"))
    });
    lines
}

fn verdict(backup: &BackupVerdict) -> Vec<String> {
    let state = match (backup.restorable, backup.corrupt_files.is_empty()) {
        (false, _) => "DAMAGED, cannot be restored",
        (true, false) => "whole as stored, but the backup holds CORRUPT pages from the cluster",
        (true, true) => "whole",
    };
    let mut lines = vec![format!("{}  {state}", backup.id)];
    for path in &backup.damaged_files {
        lines.push(format!("  repository damage affects the backup's file {path:?}"));
    }
    let unnamed = backup.damaged_file_count - backup.damaged_files.len() as u64;
    if unnamed > 0 {
        let files = count(unnamed, "more file");
        lines.push(format!("  repository damage affects {files} of the backup"));
    }
    lines.extend(describe::corruption(&backup.corrupt_files));
    lines
}
