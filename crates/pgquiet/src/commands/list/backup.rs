//! `list --backup`: one backup in detail.

use history::ClusterHistory;
use jobs::sizes::{Report, Size, TableSize};
use jobs::text::{count, show_size};
use quietio::{Observer, Result};
use repo::{BackupId, BackupRecord};
use serde_json::json;

use crate::Exit;
use crate::args::Common;
use crate::commands::describe::{self, merged, printable};
use crate::commands::table::table;
use crate::process::Process;

pub fn run(
    args: &Common,
    time: &crate::args::AsOf,
    id: BackupId,
    top: usize,
    process: &Process,
) -> Result<Exit> {
    let (console, context) = (&process.console, process.context(None));
    let repository = process.open_earlier(&context, &args.repository, time)?;
    let backup_list = repository.backup_list()?;
    let listed = backup_list.choose(Some(id))?;
    let record = listed.record()?;
    let history = ClusterHistory::new(&repository, &backup_list);
    let role = history.recoverable()?.role_of(id);
    let report = jobs::sizes::run(&context, &repository, &history, record, top)?;

    let (is_pinned, is_damaged) =
        (backup_list.pinned.contains(&id), backup_list.damaged.contains(&id));
    let previous = report.previous.map(|it| it.id);
    let details = json!({ "pinned": is_pinned, "damaged": is_damaged, "line": role, "previous_backup": previous });
    let fields = merged(merged(describe::backup_json(record), details), json!(report));
    let [.., notes] = super::row(listed, &backup_list, role);
    console.report(args.json, &fields, &lines(record, &notes, &report))?;
    if !report.has_names {
        console.note("names are encrypted, so this shows OIDs and file paths, and each index and TOAST table by itself; give the private key with --identity");
    }
    for damage in &report.damage {
        console.warn(&format!(
            "names or the comparison are missing, because {}; run `pgquiet verify`",
            damage.message
        ));
    }
    Ok(Exit::unless_damaged(is_damaged || !report.damage.is_empty() || !listed.damage.is_empty()))
}

fn lines(record: &BackupRecord, notes: &str, report: &Report<'_>) -> Vec<String> {
    let (sizes, (first, last)) = (record.sizes, record.wal_ends());
    let finished = |record: &BackupRecord| describe::local_time(record.stopped_at);
    let previous = report.previous.map(|it| format!("{}, finished {}", it.id, finished(it)));
    let mut lines = vec![
        format!("Backup {}", record.id),
        format!("  finished  {}", finished(record)),
        format!(
            "  cluster   PostgreSQL {}, {} in {}",
            record.cluster.major,
            show_size(sizes.cluster_bytes),
            count(sizes.files, "file")
        ),
        format!("  WAL       timeline {}, {} to {}", last.timeline, first.start, last.end),
        format!("  stored    {}, with its WAL and file listings", show_size(sizes.stored_bytes)),
        format!("  previous  {}", previous.as_deref().unwrap_or("no backup to compare with")),
    ];
    lines.extend((!notes.is_empty()).then(|| format!("  notes     {notes}")));

    let heading =
        |names: [&str; 2]| ["SIZE", "GROWTH", "STORED", names[0], names[1]].map(String::from);
    let mut databases = vec![heading(["DATABASE", ""])];
    for database in &report.databases {
        let remark = if database.size.bytes == 0 { "dropped" } else { "" };
        databases.push(row(
            database.size,
            database_name(database.oid, &database.name),
            remark.into(),
        ));
    }
    databases.push(row(report.other_files, database_name(0, &None), String::new()));
    let mut section = |title: &str, rows: &[[String; 5]]| {
        if rows.len() > 1 {
            lines.push(format!("\n{title}"));
            lines.extend(table(rows, 0..3).iter().map(|line| format!("  {line}")));
        }
    };
    section("Databases", &databases);
    for (title, tables) in [
        ("Largest tables", &report.largest_tables),
        ("Tables that grew most", &report.fastest_growing_tables),
        ("Tables that cost most to store", &report.costliest_tables),
    ] {
        let heading = heading(["DATABASE", if report.has_names { "TABLE" } else { "FILE" }]);
        section(title, &Vec::from_iter([heading].into_iter().chain(tables.iter().map(table_row))));
    }
    lines
}

fn database_name(oid: u32, name: &Option<String>) -> String {
    match name {
        Some(name) => printable(name),
        None if oid == 0 => "(shared)".into(),
        None => format!("OID {oid}"),
    }
}

fn table_row(table: &TableSize) -> [String; 5] {
    let name = printable(table.name.as_ref().unwrap_or(&table.path));
    row(table.size, database_name(table.database_oid, &table.database), name)
}

fn row(size: Size, database: String, name: String) -> [String; 5] {
    let growth = match size.growth_bytes {
        None => "-".into(),
        Some(0) => show_size(0),
        Some(bytes) => {
            format!("{}{}", if bytes > 0 { '+' } else { '-' }, show_size(bytes.unsigned_abs()))
        }
    };
    [show_size(size.bytes), growth, show_size(size.stored_bytes), database, name]
}
