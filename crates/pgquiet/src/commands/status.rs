pub mod all;

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use jiff::Timestamp;
use jobs::Location;
use jobs::health::{Findings, Level, Report, Topic};
use jobs::text::{show_age, show_size};
use quietio::Result;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

use super::describe::{self, finding_lines, printable};
use crate::Exit;
use crate::args::health::Status;
use crate::process::Process;

/// If any of these libpq environment variables is set, `pgquiet status` assumes that the user chose a server,
/// and reports a problem if that server cannot be reached.
const SERVER_VARIABLES: [&str; 4] = ["PGHOST", "PGHOSTADDR", "PGPORT", "PGSERVICE"];

pub fn run(args: &Status, process: &Process) -> Result<Exit> {
    let (console, context) = (&process.console, process.context(None));
    if args.only_cluster.is_some() {
        // Only the parent process enforces --timeout, so a child of `status --all` must not outlive it.
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
    }
    let is_named = args.checks.connection.is_given()
        || SERVER_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
    let options = args.checks.options(is_named, &process.interrupt)?;
    let repository = process.open(&context, &args.common.repository);
    let mut report = jobs::health::status(&context, repository.as_deref(), &options)?;
    if args.only_cluster.is_some() {
        return console.json(&fields(&report)).map(|()| Exit::Done);
    }
    if let Some(path) = &args.prometheus {
        let repo = repo_label(Some(&args.common.repository.repo));
        let metrics = Report::metrics([(&report, vec![("repo", repo.as_str())])]);
        write_metrics(metrics, path, &mut report.findings);
    }
    console.report(args.common.json, &fields(&report), &summary(&report))?;
    Ok(Exit::Status(report.findings.level()))
}

fn fields(report: &Report) -> Value {
    let findings = json!({ "status": report.findings.level(), "findings": report.findings });
    describe::merged(findings, json!(report.figures))
}

/// Returns the value of the `repo` label. It is never empty, since Prometheus drops an empty label.
fn repo_label(location: Option<&Location>) -> String {
    location.and_then(Location::name).unwrap_or_else(|| "unknown".into())
}

/// Replaces the metrics file atomically, so that a collector never reads half a file. A failure is added to
/// `findings`.
fn write_metrics(metrics: io::Result<String>, path: &Path, findings: &mut Findings) {
    let write = || -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        file.write_all(metrics?.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        Ok(file.persist(&path).map(drop)?)
    };
    if let Err(error) = write() {
        let problem = format!("cannot write the metrics file {path:?}: {error}");
        let fix = "let this user write into the folder of the --prometheus file";
        findings.add(Level::Unknown, Topic::Repository, problem, fix);
    }
}

fn age(time: Timestamp) -> i64 {
    Timestamp::now().duration_since(time).as_secs().max(0)
}

fn ago(time: Option<Timestamp>) -> String {
    time.map_or("never".into(), |time| format!("{} ago", show_age(age(time))))
}

/// Returns the worst problem in one line, or else the age of the last backup.
fn headline(Report { findings, figures, .. }: &Report) -> String {
    match findings.0.first().filter(|finding| finding.level > Level::Ok) {
        Some(finding) => printable(finding.problem.lines().next().unwrap_or_default()),
        None => format!("the last backup ended {}", ago(figures.last_backup_at)),
    }
}

/// Returns the status report in the format of a Nagios plugin: a monitor shows the first line, and graphs the
/// values after its `|`.
fn summary(report @ Report { findings, figures, .. }: &Report) -> Vec<String> {
    let mut lines = vec![format!("{}: {}", findings.level(), headline(report))];
    let sizes = [
        ("WAL lag", figures.wal_lag_bytes),
        ("slot keeps", figures.slot_retained_bytes),
        ("unarchived", figures.unarchived_bytes),
        ("repository", figures.repository_bytes),
    ];
    if figures.backups.is_some() {
        lines.push(format!("  backup      {}", ago(figures.last_backup_at)));
        lines.push(format!("  drill       {}", ago(figures.last_drill_at)));
        lines.push(format!("  verify      {}", ago(figures.last_verify_at)));
        lines.push(format!("  check       {}", ago(figures.last_check_at)));
        let recoverable_until = figures.recoverable_until.map(describe::local_time);
        lines.extend(recoverable_until.map(|time| format!("  recoverable up to {time}")));
    }
    for (name, bytes) in sizes {
        lines.extend(bytes.map(|bytes| format!("  {name:12}{}", show_size(bytes))));
    }
    lines.extend(figures.copy_lag_seconds.map(|it| format!("  copy lag    {it} s")));
    if let Some((bare, ungrouped)) =
        figures.bytes_without_parity.zip(figures.bytes_in_no_parity_group)
    {
        let uncovered = [(bare, "a bad sector"), (ungrouped, "the loss of a whole pack")].map(
            |(bytes, event)| match bytes {
                0 => format!("covers everything against {event}"),
                _ => format!("does not yet cover {} against {event}", show_size(bytes)),
            },
        );
        lines.push(format!("  parity      {}", uncovered.join("; ")));
    }
    lines.extend(findings.0.iter().flat_map(finding_lines));
    lines.iter_mut().for_each(|line| *line = line.replace('|', "¦"));
    let measures = [
        figures.last_backup_at.map(|time| format!("backup_age={}s", age(time))),
        figures.wal_lag_bytes.map(|bytes| format!("wal_lag={bytes}B")),
        figures.repository_bytes.map(|bytes| format!("repository={bytes}B")),
    ];
    let measures: Vec<_> = measures.into_iter().flatten().collect();
    lines[0].extend((!measures.is_empty()).then(|| format!(" | {}", measures.join(" "))));
    lines
}
