use jobs::Measured;
use jobs::drill::{CheckResults, Options, Report};
use jobs::restore::PlannedRecovery;
use jobs::text::{count, show_size};
use quietio::Result;
use serde_json::json;

use super::describe::{self, printable};
use crate::Exit;
use crate::args::drill::Drill;
use crate::process::Process;

pub fn run(args: &Drill, process: &Process) -> Result<Exit> {
    let (console, private) = (&process.console, &args.private);
    let context = process.recovery_context(&private.yielding)?;
    let repository = process.open_for_recovery(&context, &args.common.repository, &args.reading)?;
    let options = Options {
        server: private.options(),
        queries: args.query.clone(),
        database: Some(args.database.clone()),
        skip_amcheck: args.no_amcheck.clone(),
    };
    let Measured { report, seconds, pacing } = jobs::drill::run(&context, &repository, &options)?;
    let Report { recovery, checks, is_recorded } = report;
    let passed = checks.problems.is_empty();
    let fields = json!({
        "passed": passed,
        "recorded": is_recorded,
        "backup": describe::backup_json(&recovery.record),
        "recovery": describe::recovery_json(&recovery),
        "seconds": seconds,
        "pacing": pacing,
    });
    let lines = summary(&recovery, &checks, seconds);
    console.report(args.common.json, &describe::merged(fields, json!(checks)), &lines)?;
    Ok(Exit::unless_damaged(!passed || !recovery.harmless_damage.is_empty()))
}

fn summary(recovery: &PlannedRecovery, checks: &CheckResults, seconds: f64) -> Vec<String> {
    let (verdict, steps) =
        (if checks.problems.is_empty() { "passed" } else { "FAILED" }, &checks.step_seconds);
    let mut lines = vec![format!(
        "The restore drill of backup {} {verdict} ({seconds:.1} s).",
        recovery.record.id
    )];
    let cloned = (checks.shared_bytes > 0)
        .then(|| format!(", {} of it by cloning", show_size(checks.shared_bytes)));
    let size = show_size(recovery.record.restored_bytes());
    if let Some(seconds) = steps.restore {
        lines.push(format!("  restored    {size} in {seconds:.1} s{}", cloned.unwrap_or_default()));
    }
    lines.extend(describe::recovery(recovery));
    lines.extend(steps.recovery.map(|it| format!("  recovered   in {it:.1} s")));
    let databases = count(checks.databases.len() as u64, "database");
    if let Some(seconds) = steps.amcheck {
        lines.push(format!("  amcheck     found nothing wrong in {databases}, in {seconds:.1} s"));
    }
    for answer in checks.queries.iter().filter(|answer| answer.passed) {
        lines.push(format!("  query       {}", printable(&answer.query)));
        lines.extend(answer.output.lines().map(|row| format!("              {}", printable(row))));
    }
    lines.extend(checks.problems.iter().flat_map(|problem| problem.lines().map(printable)));
    lines
}
