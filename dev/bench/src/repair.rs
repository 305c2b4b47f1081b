//! Measures the repair of one page in ten times the dataset, beside a restore and recovery of the whole cluster.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use testkit::page_cache::evict;
use testkit::{Cluster, Run};

use crate::archived_load::{archive_load, keep_wal};
use crate::harness::Harness;
use crate::measure::json_of;
use crate::rows::UNPACED;
use crate::samples::Samples;
use crate::scale::copy_database;
use crate::table;

const RUNS: u32 = 3;
const RUNNING: &str = "`repair`, running server";
const STOPPED: &str = "`repair`, stopped cluster";
const RESTORE: &str = "`restore` and recovery";
const DATABASE: &str = "copy_1";
const TABLE: &str = "pgbench_accounts";

fn pgquiet(harness: &Harness, action: &str) -> Command {
    let mut command = harness.command(harness.program("pgquiet"));
    command.args(action.split(' ')).arg("--repo").arg(harness.repo());
    command
}

/// Damages a page that the WAL has changed and that is not in shared buffers, and returns the figures of its repair.
fn damage_and_repair(
    harness: &mut Harness,
    row: &str,
    run: u32,
) -> Result<Vec<(&'static str, f64)>> {
    let sql = format!(
        "SELECT pg_relation_filepath('{TABLE}'), (ctid::text::point)[0] FROM {TABLE} WHERE abalance <> 0 OFFSET {run} * 1000 LIMIT 1"
    );
    let found = harness.server.sql_in(DATABASE, &sql);
    let (path, block) = found.split_once('|').context("the load changed too few rows")?;
    let path = harness.server.data_dir().join(path);
    harness.server.stop();
    File::options()
        .write(true)
        .open(path)?
        .write_all_at(&[0xEE; 512], block.parse::<u64>()? * 8192 + 4096)?;
    if row == RUNNING {
        harness.server.start();
    }
    harness.sync()?;
    evict(&harness.repo());
    evict(harness.server.data_dir());
    let mut repair = pgquiet(harness, "repair");
    repair
        .args(["--json", "--database", DATABASE, "--relation", TABLE, "-D"])
        .arg(harness.server.data_dir());
    let began = Instant::now();
    let report = json_of(&mut repair)?;
    let mut figures = vec![("seconds", began.elapsed().as_secs_f64())];
    ensure!(report["repaired_pages"] == 1, "the page was not repaired: {report}");
    figures.extend(report["longest_lock_ms"].as_f64().map(|it| ("locked_ms", it)));
    if row == STOPPED {
        harness.server.start();
    }
    Ok(figures)
}

pub fn run(harness: &mut Harness) -> Result<()> {
    harness.clear_output()?;
    harness.invalidate_dataset()?;
    copy_database(&harness.server, 1..10);
    harness.server.sql_in(DATABASE, "CREATE EXTENSION pgquiet");
    let first_segment = keep_wal(&harness.server);
    pgquiet(harness, "backup").arg("--checkpoint=fast").args(UNPACED).run();
    archive_load(&harness.server, DATABASE, &first_segment, || pgquiet(harness, "wal push"));

    let mut samples = Samples::new(harness, "repair");
    for run in harness.runs(RUNS) {
        for row in [RUNNING, STOPPED] {
            samples.record(row, run, &damage_and_repair(harness, row, run)?)?;
        }
    }
    // The disk need not hold the cluster twice.
    (1..10).for_each(|number| drop(harness.server.sql(&format!("DROP DATABASE copy_{number}"))));
    harness.revalidate_dataset()?;
    harness.settle()?;
    evict(&harness.repo());
    let began = Instant::now();
    pgquiet(harness, "restore").arg("-D").arg(harness.restored()).args(UNPACED).run();
    let mut restored = Cluster::adopt(harness.restored());
    restored.start();
    restored.wait_for_promotion();
    samples.record(RESTORE, 1, &[("seconds", began.elapsed().as_secs_f64())])?;
    restored.stop();
    table::print(
        "Repair",
        "One page of a table of 1.3 GiB that is named with --relation, in ten times the dataset, with 1 GiB of archived WAL since \
         the backup. Cold cache. The repair has default pacing. The restore is unpaced, and runs once.",
        harness.runs(RUNS),
        ["Method", "Seconds", "Sooner than the restore", "Relation locked, ms"],
        [RUNNING, STOPPED, RESTORE].map(|row| {
            [
                row.into(),
                samples.median_with_range(row, "seconds", 1),
                samples.ratio("seconds", RESTORE, row),
                samples.median_with_range(row, "locked_ms", 1),
            ]
        }),
    );
    Ok(())
}
