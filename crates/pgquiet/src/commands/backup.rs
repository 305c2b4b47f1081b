use jobs::Measured;
use jobs::backup::{Audit, ChangeDetection, Options, Outcome, Report};
use jobs::text::{count, show_size};
use quietio::{Observer, Result};
use repo::{Method, ParentInfo, ScheduledBackup};
use serde_json::json;

use super::{describe, pace};
use crate::process::Process;
use crate::{Exit, args};

pub fn run(args: &args::Backup, process: &Process) -> Result<Exit> {
    let (console, context) = (&process.console, process.paced_context(&args.pacing));
    let repository = process.open(&context, &args.common.repository)?;
    let options = Options {
        server: args.connection.target(context.interrupt())?,
        source: args.source.kind(),
        data_directory: args.pgdata.clone(),
        label: args.label.clone(),
        checkpoint: args.checkpoint,
        compression: args.compress,
        pack_bytes: args.pack_size,
        changes_by: match args.changes {
            _ if args.audit => ChangeDetection::Audit,
            _ if args.full => ChangeDetection::Full,
            chosen => chosen,
        },
        max_reread_bytes: args.max_reread,
        scheduled: args.scheduled,
        period: args.period,
        archive_timeout: args.archive_timeout,
    };
    let backup = match jobs::backup::run(&context, &repository, &options)? {
        Outcome::BackedUp(backup) => backup,
        Outcome::Skipped(period, ScheduledBackup { id, node }) => {
            let fields = json!({ "skipped": true, "id": id, "node": node });
            let [start, end] = [period.start, period.end].map(|time| time.strftime("%F %T"));
            let node = describe::printable(&node);
            let text = format!(
                "The --scheduled period from {start} to {end} already has backup {id}, made by {node}."
            );
            return console.report(args.common.json, &fields, &[text]).map(|()| Exit::Done);
        }
    };
    let Report { record, audit, .. } = &backup.report;
    if let Some(copied_at) = record.source.copied_at {
        console.warn(&format!(
            "this server is a restored copy, made at {}, so this backup does not count as a backup of the production server\n\
             hint: if the server has replaced the production server, run `pgquiet adopt`",
            describe::local_time(copied_at)
        ));
    }
    let mut fields = describe::merged(describe::backup_json(record), json!(backup));
    fields["skipped"] = json!(false);
    console.report(args.common.json, &fields, &summary(&backup, &repository))?;
    let missed_pages = audit.as_ref().map(|audit| audit.missed_pages);
    Ok(Exit::unless_damaged(record.corrupt_pages() > 0 || missed_pages > Some(0)))
}

fn summary(
    Measured { report, seconds, pacing }: &Measured<Report>,
    repository: &jobs::OpenRepository,
) -> Vec<String> {
    let (record, sizes) = (&report.record, report.record.sizes);
    let (first, last) = record.wal_ends();
    let checks = describe::checks(record.source.data_checksums);
    let (read, total) = (show_size(report.read_bytes), show_size(sizes.cluster_bytes));
    let files = count(sizes.files, "file");
    let mut lines = vec![
        format!("Backup {} is stored and durable ({seconds:.1} s).", record.id),
        format!("  read     {read} of {total} in {files}, from {}", report.source),
        format!("  stored   {} ({})", show_size(sizes.stored_bytes), record.compression),
        format!("  WAL      {} to {} on timeline {}", first.start, last.end, last.timeline),
        format!("  checked  {}: {checks}", count(report.pages_checked, "page")),
    ];
    if sizes.reused_bytes > 0 {
        let found = record.basis.map_or(String::new(), |ParentInfo { parent, method }| {
            let method = if method == Method::Summaries { "WAL summaries" } else { "page hashes" };
            format!(", comparing with backup {parent} by {method}")
        });
        let reused = show_size(sizes.reused_bytes);
        lines.insert(3, format!("  reused   {reused} that was already stored{found}"));
    }
    lines.extend(report.comparison.iter().map(describe::comparison));
    lines.extend(report.audit.iter().flat_map(audit));
    if report.audit.is_none() && report.audited_pages > 0 {
        let pages = count(report.audited_pages, "unchanged page");
        lines.push(format!("  audited  a slice of {pages}"));
    }
    if report.reread.bytes > 0 {
        lines.push(format!("  reread   {} of the repository", show_size(report.reread.bytes)));
    }
    if report.pages_replaced_by_wal > 0 {
        lines.push(format!(
            "  excused  {} that failed the header or checksum check, but that replay of the backup's WAL overwrites",
            count(report.pages_replaced_by_wal, "page")
        ));
    }
    lines.extend(pace::summary(pacing, 9));
    if record.corrupt_pages() > 0 {
        lines.push(format!(
            "The cluster has {}, listed below. The backup holds the same corrupt pages, and is marked as corrupt:",
            count(record.corrupt_pages(), "corrupt page")
        ));
        lines.extend(describe::corruption(&record.corrupt_files));
        let directory = Some(record.source.data_directory.as_path()).filter(|it| it.is_absolute());
        lines.push("Keep your earlier backups and check the cluster's disk. To repair, run on the database host:".into());
        lines.push(format!(
            "  {}",
            describe::printable(&describe::repair_command(Some(repository), directory))
        ));
    }
    lines
}

fn audit(audit: &Audit) -> Vec<String> {
    let unnamed = count(audit.unnamed_pages, "page");
    if audit.missed_pages == 0 {
        return vec![format!(
            "  audit    passed: the WAL summaries were right about all {unnamed} that they call unchanged"
        )];
    }
    let mut lines = vec![format!(
        "  audit    FAILED: of {unnamed} that the WAL summaries call unchanged, these differ ({} in all):",
        audit.missed_pages
    )];
    for page in &audit.missed {
        lines.push(format!("             block {} of {:?}", page.block, page.path));
    }
    lines.push("           This backup has the page changes that the WAL summaries missed, but earlier backups may not. Use --changes digests until you know why the summaries missed them.".into());
    lines
}
