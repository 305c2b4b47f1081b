mod axis;
mod backup;
mod drawing;
mod timelines;

use jobs::text::{count, show_size};
use quietio::{Observer, Result};
use repo::{BackupList, ListedBackup};
use serde_json::json;

use super::describe;
use super::table::table;
use crate::Exit;
use crate::args::List;
use crate::process::Process;

pub fn run(List { common: args, time, backup, top }: &List, process: &Process) -> Result<Exit> {
    if let Some(id) = *backup {
        return backup::run(args, time, id, *top, process);
    }
    let (console, repository) =
        (&process.console, process.open_earlier(&process.context(None), &args.repository, time)?);
    let report = jobs::list::run(&repository.snapshot())?;
    let (backup_list, wal, damage) = (&report.backup_list, &report.wal, report.damage());
    if args.json {
        let mut backups = Vec::new();
        for record in backup_list.backups.iter().filter_map(|listed| listed.record.as_ref()) {
            let is_pinned = backup_list.pinned.contains(&record.id);
            let details = json!({ "stored_at": backup_list.stored_at.get(&record.id), "pinned": is_pinned, "damaged": backup_list.damaged.contains(&record.id), "line": wal.role_of(record.id) });
            backups.push(describe::merged(describe::backup_json(record), details));
        }
        console.json(&json!({ "backups": backups, "timelines": report.timelines, "wal": wal, "damaged_objects": damage }))?;
    } else if backup_list.backups.is_empty() {
        console.result("No backups yet.")?;
    } else {
        let heading = ["ID", "FINISHED", "VERSION", "TIMELINE", "CLUSTER", "STORED", "NOTES"];
        let mut rows = vec![heading.map(String::from)];
        for listed in &backup_list.backups {
            rows.push(row(listed, backup_list, wal.role_of(listed.id)));
        }
        console.result(table(&rows, 0..0).join("\n"))?;
        if let Some(terminal) =
            drawing::Terminal::of_stdout().filter(|_| !report.timelines.is_empty())
        {
            console
                .result(format!("\n{}", drawing::draw(&report.timelines, terminal).join("\n")))?;
        }
        // Of one timeline without WAL, the table has said everything.
        if report.timelines.len() > 1 || !wal.ranges.is_empty() {
            console.result(format!(
                "\nTimelines:\n{}",
                timelines::describe(&report.timelines).join("\n")
            ))?;
        }
    }
    if !args.json && !wal.ranges.is_empty() {
        console
            .result(format!("\nRecoverable to any point:\n{}", describe::ranges(wal).join("\n")))?;
    }
    if !wal.ranges.is_empty() && !repository.can_read_data()? {
        console.note("without --identity, each recoverable time range is shown as ending when its last WAL was stored, which may be after its last commit");
    }
    describe::wal_problems(wal).iter().for_each(|problem| console.warn(problem));
    wal.doubt.iter().for_each(|doubt| console.warn(&doubt.to_string()));
    for damage in &damage {
        console.warn(&format!("the repository is damaged: {damage}; run `pgquiet verify`"));
    }
    Ok(Exit::unless_damaged(!damage.is_empty()))
}

fn row(listed: &ListedBackup, backup_list: &BackupList, role: history::BranchRole) -> [String; 7] {
    let Some(record) = &listed.record else {
        return [&listed.id.to_string(), "?", "?", "?", "?", "?", "UNREADABLE"].map(String::from);
    };
    let notes = [
        backup_list.damaged.contains(&record.id).then(|| "DAMAGED".into()),
        (record.corrupt_pages() > 0).then(|| count(record.corrupt_pages(), "CORRUPT page")),
        backup_list.pinned.contains(&record.id).then(|| "pinned".into()),
        role.remark().map(Into::into),
        record.source.standby.then(|| "from a standby".into()),
        (!record.label.is_empty()).then(|| describe::printable(&record.label)),
    ];
    [
        record.id.to_string(),
        describe::local_time(record.stopped_at),
        record.cluster.major.to_string(),
        record.wal_ends().1.timeline.to_string(),
        show_size(record.sizes.cluster_bytes),
        show_size(record.sizes.stored_bytes),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}
