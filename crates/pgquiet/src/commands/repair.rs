use cluster::Relation;
use cluster::backup::Kind;
use integrity::{ClusterState, Selection, StateLocation};
use jobs::Measured;
use jobs::repair::{ForkReport, IndexReport, Outcome, Owner, Refusal, Report};
use jobs::text::{count, shell_word};
use pgformat::relation::Fork;
use quietio::Result;
use serde_json::{Value, json};

use super::describe::{self, printable};
use crate::Exit;
use crate::args::repair::Repair;
use crate::environment::state_folder;
use crate::process::Process;

/// The most runs of blocks that one line of the text output shows. The JSON has them all.
const MAX_RUNS_PER_LINE: usize = 10;

pub fn run(args: &Repair, process: &Process) -> Result<Exit> {
    let context = process.paced_context(&args.pacing);
    let server = args.connection.target(&process.interrupt)?;
    let options = jobs::repair::Options {
        check: integrity::Options {
            source: context.source(server, Some(Kind::Local), args.pgdata.clone())?,
            selection: Selection {
                databases: args.database.clone(),
                relations: args.relation.clone(),
                forks: Vec::new(),
            },
            state: StateLocation::Directory(state_folder()),
            resume: false,
        },
        dry_run: args.dry_run,
        lock_timeout: args.lock_timeout,
        programs: args.pg_bin.clone(),
        scratch: args.scratch.clone(),
    };
    let repository = process.open(&context, &args.common.repository)?;
    let Measured { report, seconds, pacing } = jobs::repair::run(&context, &repository, &options)?;
    let repo = repository.shell_word();
    let is_damage_left = report.is_damage_left()
        || (args.dry_run && report.forks.iter().any(ForkReport::has_repairs));
    let fields = json!({
        "cluster": report.state,
        "dry_run": args.dry_run,
        "damage_left": is_damage_left,
        "repaired_pages": report.pages_where(Outcome::is_repair),
        "refused_pages": report.refused_pages(),
        "forks": Vec::from_iter(report.forks.iter().map(|fork| fork_json(fork, &repo))),
        "indexes": Vec::from_iter(report.indexes.iter().map(index_json)),
        "saved_in": report.saved_in.as_ref().map(|path| path.to_string_lossy()),
        "longest_lock_ms": report.longest_lock.map(|it| it.as_secs_f64() * 1000.0),
        "wal_not_searched": report.unsearched.map(|it| it.to_string()),
        "seconds": seconds,
        "pacing": pacing,
    });
    let lines = Vec::from_iter(
        summary(&report, args.dry_run, seconds, &repo).iter().map(|it| printable(it)),
    );
    process.console.report(args.common.json, &fields, &lines)?;
    Ok(match report.unsearched {
        Some(_) if !is_damage_left => Exit::Failed,
        _ => Exit::unless_damaged(is_damage_left),
    })
}

/// The first and the last block of each run that had this outcome.
fn runs_of(fork: &ForkReport, outcome: &Outcome) -> Vec<(u32, u32)> {
    let mut blocks = fork.blocks[outcome].iter();
    Vec::from_iter(std::iter::from_fn(|| blocks.next_range()).map(|run| run.into_inner()))
}

fn fork_json(fork: &ForkReport, repo: &str) -> Value {
    let Owner { database, relation, .. } = &fork.owner;
    let outcome_json = |outcome: &Outcome| {
        let refusal = if let Outcome::Refused(refusal) = outcome { Some(refusal) } else { None };
        json!({
            "outcome": <&str>::from(outcome),
            "refusal": refusal.map(<&str>::from),
            "reason": refusal.map(Refusal::to_string),
            "blocks": runs_of(fork, outcome),
        })
    };
    json!({
        "database": database,
        "schema": relation.as_ref().map(|it| &it.schema),
        "relation": relation.as_ref().map(|it| &it.name),
        "fork": fork.fork,
        "file": fork.path,
        "backup": fork.backup,
        "length_restored": fork.is_length_restored,
        "pages": Vec::from_iter(fork.blocks.keys().map(outcome_json)),
        "dump_command": dump_command(fork, repo),
    })
}

fn index_json(IndexReport { database, statement, path, is_rebuilt, error }: &IndexReport) -> Value {
    json!({ "database": database, "file": path, "sql": statement, "rebuilt": is_rebuilt, "error": error })
}

fn summary(report: &Report, is_dry_run: bool, seconds: f64, repo: &str) -> Vec<String> {
    let repaired = count(report.pages_where(Outcome::is_repair), "page");
    let (refused, pending) =
        (report.refused_pages(), report.indexes.iter().filter(|it| !it.is_rebuilt).count());
    let verdict = match (is_dry_run, report.is_damage_left()) {
        (_, false) if report.unsearched.is_some() && (!is_dry_run || report.forks.is_empty()) => {
            format!("NOT PROVEN GOOD: repaired {repaired}, but could not look for all lost pages")
        }
        _ if report.forks.is_empty() && report.indexes.is_empty() => "No damage found".into(),
        (true, _) => format!(
            "Dry run, so nothing was changed: {repaired} can be repaired, and {refused} cannot"
        ),
        (false, false) => format!("Repaired {repaired}, and no damage is left"),
        (false, true) => format!(
            "DAMAGE IS LEFT: repaired {repaired}, refused {refused}, and indexes still to rebuild: {pending}"
        ),
    };
    let mut lines = vec![format!("{verdict} ({seconds:.1} s).")];
    lines.extend(
        report.saved_in.iter().map(|path| format!("  saved    the damaged bytes in {path:?}")),
    );
    let held = if report.state == ClusterState::Standby {
        "paused   replay"
    } else {
        "locked   a relation"
    };
    lines.extend(
        report
            .longest_lock
            .map(|it| format!("  {held} for at most {:.0} ms", it.as_secs_f64() * 1000.0)),
    );
    lines.extend(report.unsearched.map(|it| {
        format!("  skipped  the search for lost pages that the server has reused, because {it}")
    }));
    for fork in &report.forks {
        let Owner { database, relation, table, .. } = &fork.owner;
        lines.extend([
            String::new(),
            describe::fork_heading((database, relation, table), fork.fork, &fork.path),
        ]);
        lines.extend(
            fork.is_length_restored
                .then(|| "  a missing or short file: given its length again".into()),
        );
        lines.extend(fork.blocks.keys().map(|outcome| outcome_line(fork, outcome)));
        lines.extend(advice(fork, report.is_standby, repo));
    }
    if !report.indexes.is_empty() {
        lines.extend([
            String::new(),
            "These indexes may have lost entries while pages were missing:".into(),
        ]);
        lines.extend(report.indexes.iter().map(index_line));
    }
    if pending > 0 && !is_dry_run {
        lines.push(match report.state {
            _ if report.is_standby => "This server may have been the primary while the pages were lost, so run those statements on the primary.",
            ClusterState::Primary => "Deal with the refusals and errors above, and then run `pgquiet repair` again.",
            _ => "Start the server and run `pgquiet repair` again, which rebuilds them; or run those statements.",
        }.into());
    }
    if report.has_corrupt_backup && !is_dry_run && !report.is_damage_left() {
        lines.extend([
            String::new(),
            "The newest backup holds corrupt pages, so take a new one now.".into(),
        ]);
    }
    lines
}

fn outcome_line(fork: &ForkReport, outcome: &Outcome) -> String {
    let (runs, pages) = (runs_of(fork, outcome), fork.blocks[outcome].len());
    let show = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let mut shown = Vec::from_iter(runs.iter().take(MAX_RUNS_PER_LINE).map(show)).join(", ");
    shown.extend((runs.len() > MAX_RUNS_PER_LINE).then_some(" and more"));
    let blocks = if pages == 1 {
        format!("block {shown}")
    } else {
        format!("blocks {shown} ({pages} pages)")
    };
    let backup = fork.backup.map(|id| id.to_string()).unwrap_or_default();
    match outcome {
        Outcome::FromBackup => {
            format!("  {blocks}: rebuilt from backup {backup} and the WAL since")
        }
        Outcome::FromWal => format!("  {blocks}: rebuilt from the WAL"),
        Outcome::FromBuffers => {
            format!("  {blocks}: written from the server's copy in shared buffers")
        }
        Outcome::Reset => format!("  {blocks}: reset, which loses no rows"),
        Outcome::LeftToRecovery => {
            format!("  {blocks}: left to crash recovery, which overwrites such pages")
        }
        Outcome::LeftToReindex => {
            format!("  {blocks}: left to REINDEX, because the server has gone on without them")
        }
        Outcome::Refused(refusal) => format!("  {blocks}: NOT REPAIRED, because {refusal}"),
    }
}

fn index_line(
    IndexReport { database, statement, path, is_rebuilt, error }: &IndexReport,
) -> String {
    let database = database.as_ref().map_or(String::new(), |name| format!(" in database {name}"));
    let statement =
        statement.clone().unwrap_or_else(|| format!("REINDEX the relation with the file {path:?}"));
    match (is_rebuilt, error) {
        (true, _) => format!("  done{database}: {statement}"),
        (false, None) => format!("  STILL TO DO{database}: {statement}"),
        (false, Some(error)) => format!("  STILL TO DO{database}: {statement} ({error})"),
    }
}

/// Says what else can be done about the pages that were refused.
fn advice(fork: &ForkReport, is_standby: bool, repo: &str) -> Vec<String> {
    let Some(refusal) = fork.refusals().next() else { return Vec::new() };
    let (relation, table) = (fork.owner.relation.as_ref(), table_of(&fork.owner));
    let with_sql = |text: &str, statement: Option<String>| {
        vec![format!("  {text}"), format!("    {}", statement.unwrap_or_default())]
    };
    let text = match refusal {
        Refusal::LockTimeout => "Run the repair again, perhaps with a longer --lock-timeout.",
        Refusal::MustStop => "Stop the server, and run the repair again with -D.",
        Refusal::MissingDirectory => "Mount the tablespace. If it is gone, restore a backup.",
        Refusal::NotKept => "Check the disk, and move the cluster to another one.",
        Refusal::Orphan => {
            "A crash may have left the file behind, or the catalog may be damaged. No query reads it."
        }
        Refusal::UnknownRelation => {
            "Repair the whole cluster, or stop the server and run the repair again with -D."
        }
        _ if fork.rows_until.is_some()
            && let Some(dump) = dump_command(fork, repo) =>
        {
            let mut lines = with_sql(
                "The old rows cannot go back into place. Dump them, once the WAL is archived:",
                Some(dump),
            );
            let rewrite = "Then rewrite the table on the primary, which also rebuilds its indexes, and load the rows that it lacks:";
            lines.extend(with_sql(rewrite, table.map(|it| it.statement("VACUUM FULL"))));
            return lines;
        }
        _ if is_standby => {
            "Check the primary too. If it is undamaged, rebuild this standby from it."
        }
        _ if relation.is_some_and(|it| it.kind == b'i') => {
            return with_sql(
                "The index can be rebuilt from its table:",
                relation.map(|it| it.statement("REINDEX INDEX")),
            );
        }
        Refusal::Unlogged => {
            return with_sql(
                "Empty the table, and load it again:",
                table.map(|it| it.statement("TRUNCATE")),
            );
        }
        _ => {
            let Some((database, table)) = fork.owner.database.as_ref().zip(table) else {
                return vec![
                    "  `pgquiet list` shows to which times a backup can be restored.".into(),
                ];
            };
            let (database, table) = (shell_word(database), shell_word(&table.qualified_name()));
            let command = format!(
                "pgquiet extract --repo {repo} --database {database} -t {table} -o rows.sql"
            );
            return with_sql(
                "The table can be dumped as it was at the last time that can be recovered:",
                Some(command),
            );
        }
    };
    vec![format!("  {text}")]
}

/// The table that holds the rows: the relation itself, or the table of a TOAST table.
fn table_of(owner: &Owner) -> Option<&Relation> {
    owner.table.as_ref().or(owner.relation.as_ref())
}

/// The command that dumps the rows of the pages that the server has given up, from a recovered copy.
fn dump_command(fork: &ForkReport, repo: &str) -> Option<String> {
    let (lsn, backup, relation) = (fork.rows_until?, fork.backup?, fork.owner.relation.as_ref()?);
    let database =
        shell_word(fork.owner.database.as_deref().unwrap_or(jobs::drill::DEFAULT_DATABASE));
    let source =
        format!("--repo {repo} --backup {backup} --target-lsn {lsn} --database {database}");
    let file = format!("rows-{}", relation.oid);
    match (relation.kind, fork.fork) {
        (b'r' | b'm', Fork::Main) => {
            let given_up =
                [Refusal::Reused, Refusal::CutOff, Refusal::VacuumedPast].map(Outcome::Refused);
            let runs = given_up
                .iter()
                .filter(|it| fork.blocks.contains_key(it))
                .flat_map(|it| runs_of(fork, it));
            let ranges = Vec::from_iter(runs.map(|(first, last)| {
                format!("ctid BETWEEN $$({first},0)$$ AND $$({last},65535)$$")
            }));
            let sql = format!(
                "COPY (SELECT * FROM ONLY {} WHERE {}) TO STDOUT (FORMAT csv, HEADER)",
                relation.qualified_name(),
                ranges.join(" OR ")
            );
            Some(format!("pgquiet open {source} -- psql -Xc {} >{file}.csv", shell_word(&sql)))
        }
        (b't', Fork::Main) => {
            let table = shell_word(&table_of(&fork.owner)?.qualified_name());
            Some(format!("pgquiet extract {source} -t {table} -o {file}.sql"))
        }
        _ => None,
    }
}
