//! The latency probe's part of a report.

use super::{Block, Cell, Chart, Series, Table, notes};
use crate::latency::{Course, Findings, Load, Outcome, Run};
use crate::show;
use crate::spread::Spread;

type Kind = (&'static str, fn(&Run) -> &Course);
const KINDS: [Kind; 3] =
    [("read", |run| &run.read), ("WAL write", |run| &run.wal), ("commit", |run| &run.commit)];

const SKETCH_COLUMNS: usize = 72;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn blocks(findings: &Findings) -> Vec<Block> {
    let Findings { load, results, .. } = findings;
    let mut blocks = vec![Block::Heading("Latency"), Block::Paragraph(describe(load, results))];
    blocks.extend(notes(&findings.notes));
    blocks.extend(KINDS.into_iter().flat_map(|kind| table(kind, results)));

    let courses = results.iter().flat_map(|it| &it.runs).flat_map(|run| KINDS.map(|it| it.1(run)));
    let worst_ms = courses.flat_map(|it| it.worst_ms_by_step.iter().flatten().map(|&ms| ms.into()));
    let range = worst_ms.fold((f64::MAX, 0.0_f64), |(low, high), ms| (low.min(ms), high.max(ms)));
    blocks.push(Block::Subheading("Worst latency over time".into()));
    blocks.push(Block::Sketch(vec![format!(
        "Each checkpointer's middle run, from {} {} ms to {} {} ms. Dirtying is - and fsync is =.",
        LEVELS[0],
        show::figure(range.0),
        LEVELS[LEVELS.len() - 1],
        show::figure(range.1)
    )]));
    blocks.extend(results.iter().flat_map(|it| [sketch(it, range), chart(it, range)]));
    blocks
}

fn describe(load: &Load, results: &[Outcome]) -> String {
    let mut text = format!(
        "{} of {} pages, {}, over {}; {:.0}% came from the cache. {} WAL writes of {} a second, with \
         fdatasync after every {}. Each run of {} s has {}",
        show::count(load.readers, "reader"),
        show::setting(load.page_bytes),
        load.reads_per_second.map_or("flat out".into(), |rate| format!("{rate} a second in all")),
        show::bytes(load.data_bytes),
        Spread::of(&results[0].runs, |run| run.cached_share * 100.0).median,
        load.wal_writes_per_second,
        show::setting(load.wal_write_bytes),
        load.writes_per_commit,
        show::figure(load.run_seconds),
        show::count(load.checkpoints as usize, "checkpoint"),
    );
    if load.checkpoints > 0 {
        let [size, rate] =
            [load.checkpoint_bytes, load.checkpoint_bytes_per_second].map(show::bytes);
        text += &format!(" of {size}, dirtied at {rate}/s");
    }
    let limit = load.cgroup_bytes_per_second.map(show::bytes);
    text.extend(limit.map(|limit| format!(". The cgroup may write {limit}/s")));
    text + ". Latency counts from when a request was due."
}

fn table((name, course): Kind, results: &[Outcome]) -> [Block; 2] {
    let p99 = |outcome: &Outcome| Spread::of(&outcome.runs, |run| course(run).latencies.p99_ms);
    let row = |(index, outcome): (usize, &Outcome)| {
        let runs = &outcome.runs;
        let mean = |during: fn(&Course) -> Option<f64>| {
            let means: Vec<_> = runs.iter().map(course).filter_map(during).collect();
            if means.is_empty() { String::new().into() } else { Cell::median(&means, |&it| it) }
        };
        vec![
            outcome.variant.label().into(),
            Cell::median(runs, |run| course(run).latencies.p50_ms),
            Cell::with_bar(&p99(outcome)),
            Cell::verdict(&p99(outcome), (index > 0).then(|| p99(&results[0])).as_ref()),
            Cell::median(runs, |run| course(run).latencies.worst_ms),
            mean(|course| course.mean_before_checkpoint_ms),
            mean(|course| course.mean_during_fsync_ms),
            Cell::median(runs, |run| run.fsync_seconds() * 1e3),
        ]
    };
    let header = vec![
        "Checkpointer",
        "p50",
        "p99",
        "p99 vs unpaced",
        "Worst",
        "Mean before",
        "In fsync",
        "fsync took",
    ];
    let rows = results.iter().enumerate().map(row).collect();
    [Block::Subheading(format!("Each {name}, in ms")), Block::Table(Table { header, rows })]
}

/// The runs one after another.
fn chart(outcome: &Outcome, y_range: (f64, f64)) -> Block {
    let mut series = KINDS.map(|(name, _)| Series { name: name.into(), lines: Vec::new() });
    let (mut dirtying, mut fsync, mut start_s) = (Vec::new(), Vec::new(), 0.0);
    for run in &outcome.runs {
        for (series, (_, course)) in series.iter_mut().zip(KINDS) {
            let point = |(step, ms): (usize, &Option<f32>)| {
                Some((start_s + (step as f64 + 0.5) * run.step_seconds, f64::from((*ms)?)))
            };
            series
                .lines
                .push(course(run).worst_ms_by_step.iter().enumerate().filter_map(point).collect());
        }
        for checkpoint in &run.checkpoints {
            dirtying.push((start_s + checkpoint.began_s, start_s + checkpoint.fsync_began_s));
            fsync.push((start_s + checkpoint.fsync_began_s, start_s + checkpoint.ended_s));
        }
        start_s += run.seconds;
    }
    Block::Chart(Chart {
        title: outcome.variant.label(),
        x_label: "seconds, one run after another",
        y_label: "ms",
        x_names: Vec::new(),
        y_range: Some(y_range),
        series: series.into(),
        bands: vec![("dirtying", dirtying), ("fsync", fsync)],
    })
}

fn sketch(outcome: &Outcome, (low_ms, high_ms): (f64, f64)) -> Block {
    let mut runs: Vec<_> = outcome.runs.iter().collect();
    runs.sort_by(|left, right| left.read.latencies.p99_ms.total_cmp(&right.read.latencies.p99_ms));
    let run = runs[runs.len() / 2];
    let steps = (run.seconds / run.step_seconds).ceil() as usize;
    let steps_per_column = steps.div_ceil(SKETCH_COLUMNS).max(1);
    let level = |steps: &[Option<f32>]| {
        let Some(ms) = steps.iter().flatten().copied().reduce(f32::max) else { return ' ' };
        let height = (f64::from(ms) / low_ms).ln() / (high_ms / low_ms).ln();
        LEVELS[((height * LEVELS.len() as f64) as usize).min(LEVELS.len() - 1)]
    };
    let phase = |column: usize| {
        let [from_s, to_s] = [column, column + 1]
            .map(|column| (column * steps_per_column) as f64 * run.step_seconds);
        if run.has_fsync_between(from_s, to_s) {
            '='
        } else if run.checkpoints.iter().any(|it| it.began_s < to_s && it.ended_s > from_s) {
            '-'
        } else {
            ' '
        }
    };
    let phases: String = (0..steps.div_ceil(steps_per_column)).map(phase).collect();
    let mut lines = vec![format!("{:20}{phases}", outcome.variant.label())];
    lines.extend(KINDS.map(|(name, course)| {
        let levels: String =
            course(run).worst_ms_by_step.chunks(steps_per_column).map(level).collect();
        format!("  {name:18}{levels}")
    }));
    Block::Sketch(lines)
}
