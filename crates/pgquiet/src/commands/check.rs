use std::collections::BTreeSet;

use cluster::Relation;
use cluster::backup::Kind;
use integrity::{ClusterState, Comparison, Finding, Report, Selection, StateLocation};
use jobs::check::verdict;
use jobs::text::{count, shell_word};
use jobs::{Measured, OpenRepository};
use quietio::Result;
use serde_json::{Value, json};

use super::describe::{self, printable};
use super::pace;
use crate::Exit;
use crate::args::check::{Check, Source};
use crate::environment::state_folder;
use crate::process::{Process, keyring};

/// The most ranges of bad pages that the text output of `check` shows for one file. The JSON has them all.
const MAX_LINES_PER_FILE: usize = 20;
const MAX_NAMED_RELATIONS: usize = 3;

pub fn run(args: &Check, process: &Process) -> Result<Exit> {
    let (console, mut context) = (&process.console, process.paced_context(&args.pacing));
    context.pacing.cpu_share = args.cpu_share;
    let kind = match args.source {
        Source::Auto => None,
        Source::Local => Some(Kind::Local),
        Source::Sql => Some(Kind::Sql),
    };
    let server = args.connection.target(&process.interrupt)?;
    let options = integrity::Options {
        source: context.source(server, kind, args.pgdata.clone())?,
        selection: Selection {
            databases: args.database.clone(),
            relations: args.relation.clone(),
            forks: args.fork.clone(),
        },
        state: args
            .state
            .clone()
            .map_or_else(|| StateLocation::Directory(state_folder()), StateLocation::File),
        resume: args.resume,
    };
    let open = |location| process.open_at(&context, location, keyring(&args.keys));
    let repository = args.repo.as_ref().map(open).transpose()?;
    let Measured { report, seconds, pacing } =
        jobs::check::run(&context, repository.as_deref(), &options)?;
    let repair = repair_command(&report, repository.as_ref());
    // The JSON is built only on request, since a failed disk can give a finding for every file.
    if args.json {
        console.json(&json!({
            "cluster": report.state,
            "source": report.source,
            "extension": report.used_extension,
            "data_checksums": report.data_checksums,
            "resumed": report.resumed_from.is_some(),
            "files": report.counts.files,
            "pages_checked": report.counts.pages,
            "zero_pages": report.counts.zero_pages,
            "corrupt_pages": report.corrupt_pages(),
            "unjudged_pages": report.unverified_pages(),
            "comparison": report.comparison,
            "unreadable_backup": report.unreadable_backup,
            "findings": report.findings.iter().map(finding_json).collect::<Vec<_>>(),
            "indexes_to_rebuild": report.pending_indexes,
        "repair_command": repair,
            "seconds": seconds,
            "pacing": pacing,
        }))?;
    } else {
        let repair = repair
            .map(|it| format!("\n\nTo repair, run on the database host:\n  {}", printable(&it)));
        console
            .result(summary(&report, seconds, &pacing).join("\n") + &repair.unwrap_or_default())?;
    }
    Ok(match report.has_damage() {
        true => Exit::DamageFound,
        false if report.has_passed() => Exit::Done,
        false => Exit::Failed,
    })
}

/// The command that repairs the corrupt pages. It names their relations if those are few, to spare a second check of
/// the whole cluster.
fn repair_command(report: &Report, repository: Option<&OpenRepository>) -> Option<String> {
    let corrupt = report.findings.iter().filter(|it| it.bad_range.inconclusive.is_none());
    let names = corrupt
        .map(|it| it.database.as_ref().zip(it.relation.as_ref().map(Relation::qualified_name)));
    let mut command = describe::repair_command(repository, report.data_directory.as_deref());
    if let Some(names) = names.collect::<Option<BTreeSet<_>>>()
        && let Some((database, _)) = names.first()
        && report.pending_indexes.is_empty()
        && names.len() <= MAX_NAMED_RELATIONS
        && names.iter().all(|(other, _)| other == database)
    {
        command += &format!(" --database {}", shell_word(database));
        command.extend(names.iter().map(|(_, name)| format!(" --relation {}", shell_word(name))));
    }
    report.has_damage().then_some(command)
}

fn finding_json(finding: &Finding) -> Value {
    let Finding { bad_range, database, relation, table, intact_in, advice } = finding;
    json!({
        "verdict": if bad_range.inconclusive.is_some() { "unjudged" } else { "corrupt" },
        "database": database,
        "schema": relation.as_ref().map(|it| &it.schema),
        "relation": relation.as_ref().map(|it| &it.name),
        "table": table.as_ref().map(Relation::qualified_name),
        "fork": bad_range.file.fork,
        "file": bad_range.path,
        "block": bad_range.first_block,
        "last_block": bad_range.last_block,
        "pages": bad_range.pages,
        "problem": bad_range.problem,
        "doubt": bad_range.inconclusive,
        "expected_checksum": bad_range.checksums.map(|it| it.expected),
        "found_checksum": bad_range.checksums.map(|it| it.found),
        "intact_in_backup": intact_in,
        "advice": advice.text,
        "sql": advice.sql,
    })
}

fn summary(report: &Report, seconds: f64, pacing: &pacing::Report) -> Vec<String> {
    let cluster = match report.state {
        ClusterState::Primary => "a running primary",
        ClusterState::Standby => "a running standby",
        ClusterState::Stopped => "a stopped cluster",
        ClusterState::Crashed => "a cluster that needs recovery",
    };
    let with_extension = if report.used_extension { ", with the pgquiet extension" } else { "" };
    let (pages, files) = (count(report.counts.pages, "page"), count(report.counts.files, "file"));
    let mut lines = vec![
        format!("{} ({seconds:.1} s).", verdict(report)),
        format!("  read     {files} of {cluster}, from {}{with_extension}", report.source),
        format!("  checked  {pages}: {}", describe::checks(report.data_checksums)),
    ];
    lines.extend(report.resumed_from.iter().map(|path| format!("  resumed  from {path:?}")));
    let not_compared = Comparison::NotCompared { reason: "there is no --repo".into() };
    lines.push(describe::comparison(report.comparison.as_ref().unwrap_or(&not_compared)));
    lines.extend(pace::summary(pacing, 9));
    lines.extend(report.pending_indexes.iter().map(|index| {
        printable(&format!("  REINDEX  {}", index.name.as_ref().unwrap_or(&index.path)))
    }));
    let by_file =
        report.findings.chunk_by(|left, right| left.bad_range.file == right.bad_range.file);
    lines.extend(by_file.flat_map(file_lines).map(|line| printable(&line)));
    lines
}

fn file_lines(findings: &[Finding]) -> Vec<String> {
    let Finding { bad_range, database, relation, table, .. } = &findings[0];
    let heading =
        describe::fork_heading((database, relation, table), bad_range.file.fork, &bad_range.path);
    let mut lines = vec![String::new(), heading];
    let (shown, rest) = findings.split_at(findings.len().min(MAX_LINES_PER_FILE));
    lines.extend(shown.iter().map(block_line));
    if !rest.is_empty() {
        let pages = rest.iter().map(|finding| u64::from(finding.bad_range.pages)).sum();
        lines.push(format!("  and {}, which --json lists", count(pages, "more page")));
    }
    for (index, Finding { advice, .. }) in shown.iter().enumerate() {
        if shown[..index].iter().all(|earlier| earlier.advice != *advice) {
            lines.push(format!("  {}", advice.text));
            lines.extend(advice.sql.iter().map(|sql| format!("    {sql}")));
        }
    }
    lines
}

fn block_line(Finding { bad_range, intact_in, .. }: &Finding) -> String {
    let (first, last) = (bad_range.first_block, bad_range.last_block);
    let mut line = match bad_range.pages {
        1 => format!("  block {first}: {}", bad_range.problem),
        pages => format!("  blocks {first}-{last} ({pages} pages): {}", bad_range.problem),
    };
    if let Some(checksums) = bad_range.checksums {
        line +=
            &format!(" (expected page checksum {}, found {})", checksums.expected, checksums.found);
    }
    line.extend(bad_range.inconclusive.map(|doubt| format!("; NOT JUDGED, because {doubt}")));
    line.extend(intact_in.map(|id| format!("; intact in backup {id}")));
    line
}
