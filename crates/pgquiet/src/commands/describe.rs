//! Text and JSON that several commands print. Users' scripts depend on the JSON fields, so the fields are
//! listed here by hand and do not change when the repository's backup record does.

use std::path::Path;

use cluster::Relation;
use history::Target;
use integrity::Comparison;
use jobs::OpenRepository;
use jobs::health::{Finding, Level};
use jobs::restore::PlannedRecovery;
use jobs::text::{count, shell_word};
use pgformat::CorruptFile;
use pgformat::relation::Fork;
use repo::BackupRecord;
use serde_json::{Value, json};

const MAX_LISTED_RANGES: usize = 10;

pub fn backup_json(record: &BackupRecord) -> Value {
    let (first, last) = record.wal_ends();
    json!({
        "id": record.id,
        "label": record.label,
        "started_at": record.started_at,
        "stopped_at": record.stopped_at,
        "postgres_version": record.cluster.major,
        "system_identifier": record.cluster.system_identifier,
        "timeline": last.timeline,
        "start_lsn": first.start,
        "stop_lsn": last.end,
        "from_standby": record.source.standby,
        "data_checksums": record.source.data_checksums,
        "compression": record.compression,
        "generation": record.generation,
        "parent": record.basis.map(|basis| basis.parent),
        "method": record.basis.map_or(json!("full"), |basis| json!(basis.method)),
        "files": record.sizes.files,
        "cluster_bytes": record.sizes.cluster_bytes,
        "wal_segments": record.sizes.wal_segments,
        "stored_bytes": record.sizes.stored_bytes,
        "reused_bytes": record.sizes.reused_bytes,
        "tablespaces": record.source.tablespaces,
        "corrupt_pages": record.corrupt_pages(),
        "corrupt_files": record.corrupt_files,
    })
}

/// Adds the fields of one JSON object to another.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

pub fn local_time(time: jiff::Timestamp) -> String {
    let local = time.to_zoned_datetime(jiff::tz::TimeZone::system());
    local.strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

/// Escapes the control characters in text from a server or a user, so that a terminal does not act on them.
pub fn printable(text: &str) -> String {
    let escape = |character: char| match character.is_control() {
        true => character.escape_default().to_string(),
        false => character.into(),
    };
    text.chars().map(escape).collect()
}

/// Lists at most `most` names, as in `a, b, and 7 more`.
pub fn first_of(names: &[String], most: usize) -> String {
    let mut shown: Vec<_> = names.iter().take(most).map(|name| printable(name)).collect();
    shown.extend((names.len() > most).then(|| format!("and {} more", names.len() - most)));
    shown.join(", ")
}

pub fn ranges(recoverable: &history::RecoverableRanges) -> Vec<String> {
    let has_generations = recoverable.ranges.iter().any(|range| range.generation > 1);
    let line = |range: &history::Range| match has_generations {
        true => format!("  generation {}, {range}", range.generation),
        false => format!("  {range}"),
    };
    recoverable.ranges.iter().map(line).collect()
}

pub fn wal_problems(recoverable: &history::RecoverableRanges) -> Vec<String> {
    let gaps = recoverable.gaps.iter().map(|gap| gap.to_string().replacen("gap", "GAP", 1));
    let rings = recoverable.unreadable_rings.iter();
    let rings = rings
        .map(|ring| format!("there may be commits after the end of the archived WAL, but {ring}"));
    let stranded = recoverable.stranded.iter().map(|end| {
        format!("the WAL archive begins after segment {}, where the last backup ends, so none of the archived WAL can be recovered; take a new backup", end.segment)
    });
    gaps.chain(stranded).chain(rings).collect()
}

/// Returns the text that says what was verified on each data page: its header, and its checksum if enabled.
pub fn checks(data_checksums: bool) -> &'static str {
    if data_checksums {
        "page headers and checksums"
    } else {
        "page headers only, since the cluster has no data checksums"
    }
}

pub fn comparison(comparison: &Comparison) -> String {
    match comparison {
        Comparison::Compared { backup } => format!(
            "  losses   looked for zeroed pages and lost files by comparing with backup {backup}"
        ),
        Comparison::NotCompared { reason } => format!(
            "  losses   the cluster and its last backup were not compared, because {reason}"
        ),
    }
}

pub fn corruption(files: &[CorruptFile]) -> Vec<String> {
    files.iter().map(|file| corrupt_file(file, MAX_LISTED_RANGES)).collect()
}

/// Like [`corruption`], but names every range of blocks.
pub fn corruption_in_full(files: &[CorruptFile]) -> Vec<String> {
    files.iter().map(|file| corrupt_file(file, usize::MAX)).collect()
}

fn corrupt_file(file: &CorruptFile, max_ranges: usize) -> String {
    let run = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let mut runs: Vec<_> = file.blocks.iter().take(max_ranges).map(run).collect();
    if file.blocks.len() > max_ranges {
        runs.push(format!("and more ({})", count(file.pages(), "page")));
    }
    let relation = file.relation.as_deref().map_or("an unknown relation".into(), printable);
    let database = file.database.as_deref().map(printable);
    let database = database.map_or(String::new(), |name| format!(" in database {name}"));
    let blocks = if file.pages() == 1 { "block" } else { "blocks" };
    let rebuilt = if file.fork.is_map() { " (the server rebuilds pages of this fork)" } else { "" };
    let CorruptFile { fork, path, problem, .. } = file;
    let location = format!("{fork} fork, {blocks} {}, file {path:?}", runs.join(", "));
    format!("  {relation}{database}, {location}: {problem}{rebuilt}")
}

pub fn finding_lines(Finding { level, topic, problem, fix }: &Finding) -> Vec<String> {
    let level = if *level == Level::Ok { "advice".into() } else { level.to_string() };
    let [problem, fix] = [problem, fix].map(|text| text.replace('\n', "\n  "));
    let text = format!("{level}, {topic}: {problem}\n  fix: {fix}");
    text.lines().map(|line| printable(&line.replace('\t', "  "))).collect()
}

pub fn recovery_json(PlannedRecovery { request, record, replay, .. }: &PlannedRecovery) -> Value {
    let (replay, end) = (replay.as_ref(), record.wal_ends().1);
    json!({
        "target_time": if let Target::Time(time) = request.target { Some(time) } else { None },
        "timeline": replay.map_or(end.timeline, |replay| replay.timeline),
        "end_lsn": replay.map_or(end.end, |replay| replay.proven.end),
        "last_commit_at": replay.and_then(|replay| replay.last_commit),
        "stops_there": replay.is_none_or(|replay| replay.stop.is_some()),
    })
}

/// Returns the summary lines that say where a planned recovery will stop.
pub fn recovery(PlannedRecovery { request, record, replay, .. }: &PlannedRecovery) -> Vec<String> {
    let backup_end = local_time(record.stopped_at);
    let Some(replay) = replay else {
        return vec![format!(
            "  recovers    to the backup's end, {backup_end}; no later WAL is stored"
        )];
    };
    let just_before = if request.exclusive { "just before " } else { "" };
    let target = format!("{just_before}{}", request.target);
    let commit = replay.last_commit.filter(|_| !replay.proven.is_empty());
    let commit =
        commit.map_or(format!("none after the backup ended at {backup_end}"), history::show_time);
    vec![
        format!("  recovers    to {target}, on timeline {}", replay.timeline),
        format!("  last commit {commit}"),
        format!("  WAL         checked, and unbroken up to {}", replay.proven.end),
    ]
}

/// Names a damaged file by its database, its relation, and the table that the relation belongs to.
pub fn fork_heading(
    (database, relation, table): (&Option<String>, &Option<Relation>, &Option<Relation>),
    fork: Fork,
    path: &impl std::fmt::Debug,
) -> String {
    let relation = relation.as_ref().map_or("An unknown relation".into(), Relation::qualified_name);
    let table = table.as_ref().map_or(String::new(), |it| format!(" (of {})", it.qualified_name()));
    let database = database.as_ref().map_or(String::new(), |name| format!(" in database {name}"));
    format!("{relation}{table}{database}, {fork} fork, file {path:?}")
}

pub fn repair_command(
    repository: Option<&OpenRepository>,
    data_directory: Option<&Path>,
) -> String {
    let repo = repository.map_or("REPO".into(), OpenRepository::shell_word);
    let directory = data_directory.map(|it| format!(" -D {}", shell_word(&it.to_string_lossy())));
    format!("pgquiet repair --repo {repo}{}", directory.unwrap_or_default())
}
