//! Measures archiving a backlog of WAL segments through the server's own archiver, and fetching them back.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Error, Result, ensure};
use testkit::Run;
use testkit::page_cache::{evict, warm};

use crate::harness::{Harness, remove_tree};
use crate::machine::cores;
use crate::measure::size_mib;
use crate::rows::{Row, Tool, pgbackrest, pgbackrest_zstd};
use crate::samples::Samples;
use crate::table;

const RUNS: u32 = 5;
const SEGMENTS: usize = 200;
const TIMEOUT: Duration = Duration::from_secs(600);

pub fn run(harness: &mut Harness) -> Result<()> {
    harness.server.stop();
    harness.server.start_with(&[("archive_mode", "on"), ("wal_keep_size", "5GB")]);
    let names = queue_segments(harness)?;
    let rows: Vec<_> =
        [Row::PgquietColumnar, Row::PgquietZstd, Row::BaselineZstd, Row::PgbackrestZstd]
            .into_iter()
            .filter(|row| harness.rows.contains(row))
            .collect();
    let mut samples = Samples::new(harness, "archive");
    for run in harness.runs(RUNS) {
        for &row in &rows {
            harness.reset()?;
            // Preparing a backup command also creates pgBackRest's stanza. The command itself is not run.
            row.backup(harness, &[])?;
            let (push, stored) = (push_all(harness, row, &names)?, size_mib(&harness.repo()));
            let figures =
                [("push", push), ("mib", stored), ("fetch", fetch(harness, row, &names)?)];
            samples.record(row.label(), run, &figures)?;
        }
    }
    let peer = Row::PgbackrestZstd.label();
    table::print(
        "Archiving and fetching",
        &format!(
            "200 segments of pgbench's WAL. The server's archiver pushes them all from a warm cache. They \
             are then fetched from a cold cache, as by a server that spends no time replaying them. \
             pgBackRest is asynchronous, with a process for each core. Its zstd is level {}, and \
             pgquiet's level 1.",
            harness.options.peer_zstd_level
        ),
        harness.runs(RUNS),
        ["Tool", "Push, seconds", "Speed", "MiB", "Fetch, seconds", "Speed"],
        rows.iter().map(|row| row.label()).map(|label| {
            let (seconds, speed) = (
                |step| samples.median_with_range(label, step, 2),
                |step| samples.ratio(step, peer, label),
            );
            [
                label.into(),
                seconds("push"),
                speed("push"),
                samples.cell(label, "mib", 0),
                seconds("fetch"),
                speed("fetch"),
            ]
        }),
    );
    harness.server.restart();
    Ok(())
}

/// Runs pgbench until `SEGMENTS` segments are ready to archive, marks them as done, and returns their names.
/// The segments accumulate because archive_command is not set.
fn queue_segments(harness: &Harness) -> Result<Vec<String>> {
    let list = "SELECT left(name, 24) FROM pg_ls_archive_statusdir() WHERE name ~ '^.{24}.ready' ORDER BY 1";
    loop {
        let names: Vec<_> = harness.server.sql(list).lines().map(str::to_owned).collect();
        if names.len() >= SEGMENTS {
            for name in &names {
                set_status(harness, name, "ready", "done")?;
            }
            return Ok(names[names.len() - SEGMENTS..].to_vec());
        }
        let mut pgbench = harness.server.tool("pgbench");
        pgbench.args(["-n", "-N", "--protocol=prepared", "--client=4", "--time=3"]);
        pgbench.env("PGOPTIONS", "-c synchronous_commit=off").try_run().map_err(Error::msg)?;
    }
}

fn set_status(harness: &Harness, name: &str, from: &str, to: &str) -> Result<()> {
    let status = harness.server.data_dir().join("pg_wal/archive_status").join(name);
    Ok(fs::rename(status.with_extension(from), status.with_extension(to))?)
}

/// Returns the start of the tool's archive_command or restore_command, quoted for the shell.
fn command_line(harness: &Harness, row: Row, is_push: bool) -> String {
    let mut command;
    if row.tool() == Tool::Pgquiet {
        command = Command::new(harness.program(row.program()));
        command.args(["wal", if is_push { "push" } else { "fetch" }, "--repo"]).arg(harness.repo());
        command.args(is_push.then(|| format!("--compress={}", row.pgquiet_compression())));
    } else {
        command = pgbackrest(harness, if is_push { "archive-push" } else { "archive-get" });
        command
            .arg("--pg1-path")
            .arg(harness.server.data_dir())
            .arg("--spool-path")
            .arg(harness.output("spool"));
        command.args(["--archive-async", &format!("--process-max={}", cores())]);
        if is_push {
            command.args(pgbackrest_zstd(harness));
        } else {
            command.arg("--archive-get-queue-max=256MiB");
        }
    }
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| format!("'{}' ", word.display().to_string().replace('\'', r"'\''"))).collect()
}

fn push_all(harness: &Harness, row: Row, names: &[String]) -> Result<f64> {
    let folder = harness.server.data_dir().join("pg_wal");
    for name in names {
        warm(&folder.join(name));
        set_status(harness, name, "done", "ready")?;
    }
    let command = command_line(harness, row, true).replace('%', "%%").replace('\'', "''");
    harness.server.sql(&format!("ALTER SYSTEM SET archive_command = '{command}%p'"));
    let (start, last) = (Instant::now(), folder.join("archive_status").join(&names[SEGMENTS - 1]));
    harness.server.sql("SELECT pg_reload_conf()");
    while last.with_extension("ready").exists() && start.elapsed() < TIMEOUT {
        thread::sleep(Duration::from_millis(10));
    }
    let elapsed = start.elapsed();
    harness.server.sql("ALTER SYSTEM RESET archive_command; SELECT pg_reload_conf()");
    ensure!(
        elapsed < TIMEOUT,
        "timed out waiting for the archiver to push all segments\n{}",
        harness.server.log()
    );
    Ok(elapsed.as_secs_f64())
}

fn fetch(harness: &Harness, row: Row, names: &[String]) -> Result<f64> {
    let (command, folder) =
        (command_line(harness, row, false), harness.server.data_dir().join("pg_wal"));
    let destination = folder.join("RECOVERYXLOG");
    harness.sync()?;
    evict(&harness.repo());
    let start = Instant::now();
    for name in names {
        let _ = fs::remove_file(&destination);
        let mut shell = harness.command("sh");
        shell
            .current_dir(harness.server.data_dir())
            .arg("-c")
            .arg(format!("{command}{name} pg_wal/RECOVERYXLOG"));
        shell.try_run().map_err(Error::msg)?;
    }
    let seconds = start.elapsed().as_secs_f64();
    ensure!(
        fs::read(&destination)? == fs::read(folder.join(&names[SEGMENTS - 1]))?,
        "the last fetched segment differs from the one in pg_wal"
    );
    fs::remove_file(destination)?;
    // pgquiet's background process may still be fetching later segments into that folder.
    let is_removed = || remove_tree(&folder.join("pgquiet_prefetch")).is_ok();
    testkit::wait_until("the prefetched segments to be removed", is_removed);
    Ok(seconds)
}
