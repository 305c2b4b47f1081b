//! Measures how soon `restore --instant` gives a first query on ten times the dataset, beside plain restores.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Error, Result};
use plotters::prelude::*;
use testkit::page_cache::evict;
use testkit::{Cluster, HttpProxy, ObjectServer, ProxyAction, Run};

use crate::archived_load::{archive_load, keep_wal};
use crate::harness::{Harness, remove_tree};
use crate::measure::{json_of, proc_field};
use crate::rows::{Row, UNPACED};
use crate::samples::Samples;
use crate::scale::copy_database;
use crate::table;

const RUNS: u32 = 1;
const DELAY: Duration = Duration::from_millis(30);
const PEER: &str = "pgBackRest";
const PLAIN: &str = "pgquiet";
const INSTANT: &str = "pgquiet `--instant`";
const SMALL: &str = "pgquiet `--instant`, the copies' large tables emptied";
const REMOTE: &str = "pgquiet `--instant`, from MinIO with 30 ms added (emulated)";
const REPLAY: &str = "pgquiet `--instant`, until 1 GiB of WAL is replayed";
const FIRST_QUERY: &str = "SELECT abalance FROM pgbench_accounts WHERE aid = 4711";
const CHART_COLOUR: RGBColor = RGBColor(0x75, 0x7f, 0x8b);

struct Repositories<'a> {
    harness: &'a Harness,
    minio: ObjectServer,
    proxy: HttpProxy,
}

impl Repositories<'_> {
    fn command(&self, row: &str, action: &str) -> Command {
        let (harness, url) = (self.harness, self.minio.url("bench", self.proxy.port()));
        let mut command = harness.command(harness.program("pgquiet"));
        command.args(action.split(' ')).arg("--repo").envs(self.minio.credentials());
        command.arg(match row {
            REMOTE => url.into(),
            SMALL => harness.output("small"),
            REPLAY => harness.output("replay"),
            _ => harness.output("large"),
        });
        command
    }

    /// Returns the cluster's size in GiB.
    fn back_up(&self, row: &str) -> Result<f64> {
        let mut backup = self.command(row, "backup");
        let report = json_of(backup.args(["--checkpoint=fast", "--json"]).args(UNPACED))?;
        Ok(report["cluster_bytes"].as_f64().context("the report has no cluster_bytes")?
            / 2f64.powi(30))
    }

    /// Restores from a cold cache, and returns when that began, how long the command took, and the server once it has
    /// answered a query.
    fn restore(&self, row: &str) -> Result<(Instant, Duration, Cluster)> {
        let harness = self.harness;
        remove_tree(&harness.restored())?;
        harness.settle()?;
        evict(&harness.output(""));
        let mut restore = match row {
            PEER => Row::PgbackrestZstd.restore(harness).context("pgBackRest has a restore")?,
            _ => self.command(row, "restore"),
        };
        match row {
            PEER => restore.args(["--type=none", "--archive-mode=off"]),
            PLAIN => restore.arg("-D").arg(harness.restored()).args(UNPACED),
            _ => restore.arg("-D").arg(harness.restored()).arg("--instant"),
        };
        let began = Instant::now();
        restore.try_run().map_err(Error::msg)?;
        if row == PEER {
            copy_wal(harness)?;
        }
        let (restored, mut server) = (began.elapsed(), Cluster::adopt(harness.restored()));
        server.start();
        if row == REPLAY {
            server.wait_for_promotion();
        }
        server.sql(FIRST_QUERY);
        Ok((began, restored, server))
    }

    /// Waits until the directory is filled, and returns the filler's peak memory in MiB.
    fn await_fill(&self) -> f64 {
        let (directory, mut peak) = (self.harness.restored(), 0.0);
        let filler = Command::new("pgrep")
            .args(["--newest", "--full", "pgquiet restore .*--serve"])
            .try_run();
        while directory.join("recovery.conf").is_symlink() {
            let status = format!("/proc/{}/status", filler.as_deref().unwrap_or_default());
            peak = proc_field(&status, "VmHWM").map_or(peak, |kib| kib / 1024.0);
            thread::sleep(Duration::from_millis(50));
        }
        peak
    }
}

/// The server does not archive, so pgBackRest's backup has no WAL of its own.
fn copy_wal(harness: &Harness) -> Result<()> {
    let mut copy = harness.command("cp");
    copy.arg("-rT").arg(harness.output("wal")).arg(harness.restored().join("pg_wal"));
    copy.try_run().map(drop).map_err(Error::msg)
}

fn back_up_with_pgbackrest(harness: &Harness) -> Result<()> {
    let segment = || harness.server.sql("SELECT pg_walfile_name(pg_switch_wal() + 1)");
    let first = segment();
    Row::PgbackrestZstd.backup(harness, &[])?.try_run().map_err(Error::msg)?;
    let (last, wal) = (segment(), harness.server.data_dir().join("pg_wal"));
    let names = fs::read_dir(&wal)?.flatten().map(|it| it.file_name().display().to_string());
    let segments = names.filter(|it| (&first..=&last).contains(&it)).map(|it| wal.join(it));
    harness.command("mkdir").arg(harness.output("wal")).run();
    harness.command("cp").args(segments).arg(harness.output("wal")).run();
    Ok(())
}

fn transactions_a_second(server: &Cluster, seconds: u32) -> Result<f64> {
    let mut pgbench = server.tool("pgbench");
    pgbench.args(["-n", "-N", "--client=4", &format!("--time={seconds}")]);
    let printed = pgbench.try_run().map_err(Error::msg)?;
    let figure = printed.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next());
    Ok(figure.context("pgbench printed no rate")?.parse()?)
}

pub fn run(harness: &Harness) -> Result<()> {
    harness.clear_output()?;
    let minio = ObjectServer::minio_in(&harness.output("minio"));
    let repositories = Repositories { harness, proxy: HttpProxy::to(minio.port()), minio };
    let has_peer = harness.rows.contains(&Row::PgbackrestZstd);
    harness.invalidate_dataset()?;
    copy_database(&harness.server, 1..10);
    let first_segment = keep_wal(&harness.server);
    let large = repositories.back_up(PLAIN)?;
    repositories.back_up(REMOTE)?;
    has_peer.then(|| back_up_with_pgbackrest(harness)).transpose()?;
    harness
        .command("cp")
        .arg("-al")
        .args(["large", "replay"].map(|name| harness.output(name)))
        .run();
    archive_load(&harness.server, "copy_1", &first_segment, || {
        repositories.command(REPLAY, "wal push")
    });
    let copies = (1..10).map(|number| format!("copy_{number}"));
    copies
        .clone()
        .for_each(|it| drop(harness.server.sql_in(&it, "TRUNCATE pgbench_accounts, events")));
    let small = repositories.back_up(SMALL)?;
    copies.for_each(|it| drop(harness.server.sql(&format!("DROP DATABASE {it}"))));
    harness.revalidate_dataset()?;
    repositories.proxy.decide(|_, _| ProxyAction::Delayed(DELAY));

    let rows = Vec::from_iter(
        [INSTANT, SMALL, REMOTE, REPLAY, PLAIN].into_iter().chain(has_peer.then_some(PEER)),
    );
    let mut samples = Samples::new(harness, "instant");
    for run in harness.runs(RUNS) {
        for &row in &rows {
            let (began, restored, mut server) = repositories.restore(row)?;
            let mut figures = vec![("first_query", began.elapsed().as_secs_f64())];
            if ![PLAIN, PEER].contains(&row) {
                figures.push(("peak_rss_mib", repositories.await_fill()));
                figures.push(("filled", began.elapsed().as_secs_f64()));
            } else {
                figures.push(("filled", restored.as_secs_f64()));
            }
            if [INSTANT, PLAIN].contains(&row) {
                server.wait_for_promotion();
                // Both the table and its index are read, so that the directories start from the same cache.
                server.sql("SELECT sum(abalance) FROM pgbench_accounts; SET enable_seqscan = off; SELECT sum(aid) FROM pgbench_accounts");
                harness.sync()?;
                figures.push(("tps", transactions_a_second(&server, 20)?));
            }
            server.stop();
            samples.record(row, run, &figures)?;
        }
    }
    table::print(
        "Instant restore",
        &format!(
            "{large:.1} GiB, or {small:.1} GiB in as many files with the copies' large tables emptied. Cold cache. The \
             times count from the start of the restore. The server is idle during the fill, which has default pacing. \
             pgbench -N then runs for 20 s on four new connections."
        ),
        harness.runs(RUNS),
        [
            "Restore",
            "First query, seconds",
            "Sooner than pgBackRest",
            "All files written, seconds",
            "Filler's peak memory, MiB",
            "Transactions a second",
        ],
        rows.iter().map(|&row| {
            [
                row.into(),
                samples.median_with_range(row, "first_query", 2),
                samples.ratio("first_query", PEER, row),
                samples.cell(row, "filled", 1),
                samples.cell(row, "peak_rss_mib", 0),
                samples.cell(row, "tps", 0),
            ]
        }),
    );
    harness.options.chart.iter().try_for_each(|path| chart_load_during_fill(&repositories, path))
}

/// Plots pgbench's rate from the command until a little after the fill has ended.
fn chart_load_during_fill(repositories: &Repositories<'_>, path: &Path) -> Result<()> {
    let (began, _, mut server) = repositories.restore(INSTANT)?;
    server.wait_for_promotion();
    let (mut points, mut filled_at) =
        (vec![(0.0, 0.0), (began.elapsed().as_secs_f64(), 0.0)], None);
    // pgbench connects anew for each point, as a pool does from time to time.
    while filled_at.is_none_or(|at| began.elapsed().as_secs_f64() < at + 10.0) {
        let rate = transactions_a_second(&server, 2)?;
        points.push((began.elapsed().as_secs_f64(), rate));
        if !repositories.harness.restored().join("recovery.conf").is_symlink() {
            filled_at.get_or_insert(began.elapsed().as_secs_f64());
        }
    }
    server.stop();
    let (end, top) =
        (began.elapsed().as_secs_f64(), points.iter().map(|it| it.1).fold(0.0, f64::max) * 1.1);
    let (area, font) = (
        SVGBackend::new(path, (860, 300)).into_drawing_area(),
        ("sans-serif", 15).into_font().color(&CHART_COLOUR),
    );
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "pgbench during an instant restore. The vertical line is the end of the fill.",
            font.clone(),
        )
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(70)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    let whole = |value: &f64| format!("{value:.0}");
    (chart.configure_mesh().disable_mesh().axis_style(CHART_COLOUR).label_style(font))
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .x_desc("Seconds from the command")
        .y_desc("Transactions a second")
        .draw()?;
    chart.draw_series(LineSeries::new(points, RGBColor(0x2f, 0x81, 0xf7).stroke_width(2)))?;
    chart
        .draw_series(filled_at.map(|at| PathElement::new([(at, 0.0), (at, top)], CHART_COLOUR)))?;
    Ok(area.present()?)
}
