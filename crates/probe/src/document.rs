//! A report laid out once, as plain data that becomes either text or a page.

mod chart;
mod html;
mod latency;
mod text;
mod wal;
mod write;

use crate::advice::Advice;
use crate::spread::Spread;
use crate::storage::Storage;
use crate::{Report, show};

pub struct Document<'report> {
    blocks: Vec<Block>,
    advice: &'report [Advice],
}

enum Block {
    Heading(&'static str),
    Subheading(String),
    Paragraph(String),
    Note(String),
    Table(Table),
    /// Only the page has these.
    Chart(Chart),
    /// Only the text has these, in place of a chart.
    Sketch(Vec<String>),
}

/// The first column is a label, and the others are figures.
struct Table {
    header: Vec<&'static str>,
    rows: Vec<Vec<Cell>>,
}

struct Cell {
    text: String,
    /// The page draws it as a bar, to the scale of its column.
    bar: Option<f64>,
}

/// Its vertical axis is logarithmic.
struct Chart {
    title: String,
    x_label: &'static str,
    y_label: &'static str,
    /// Names for 0, 1, 2 and so on, if the horizontal axis is not a quantity.
    x_names: Vec<String>,
    /// To give several charts one scale.
    y_range: Option<(f64, f64)>,
    series: Vec<Series>,
    /// A name, and the stretches of the horizontal axis to shade.
    bands: Vec<(&'static str, Vec<(f64, f64)>)>,
}

struct Series {
    name: String,
    /// The points of each are joined.
    lines: Vec<Vec<(f64, f64)>>,
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Cell { text, bar: None }
    }
}

impl Cell {
    fn with_bar(spread: &Spread) -> Self {
        Cell { text: spread.to_string(), bar: Some(spread.median) }
    }

    fn median<Run>(runs: &[Run], figure: impl Fn(&Run) -> f64) -> Self {
        show::figure(Spread::of(runs, figure).median).into()
    }

    /// Empty for the baseline itself, and where there is none.
    fn verdict(spread: &Spread, baseline: Option<&Spread>) -> Self {
        let baseline = baseline.filter(|&baseline| !std::ptr::eq(baseline, spread));
        baseline.map(|baseline| spread.verdict(baseline)).unwrap_or_default().into()
    }
}

impl<'report> Document<'report> {
    pub fn of(report: &'report Report) -> Self {
        let Report { host, storage, runs, seconds, .. } = report;
        let mut blocks = vec![Block::Paragraph(format!(
            "Linux {}, {}, {}. The probe took {seconds:.0} s. Figures are medians of {}, with \
             their range in brackets. A difference within that spread counts as none.",
            host.kernel,
            show::count(host.cpus, "CPU"),
            show::count(host.numa_nodes, "NUMA node"),
            show::count(*runs, "run"),
        ))];
        blocks.extend((1..).zip(storage).map(|(number, storage)| describe(number, storage)));
        blocks.extend(report.latency.iter().flat_map(latency::blocks));
        blocks.extend(report.write.iter().flat_map(|it| write::blocks(it, storage.len())));
        blocks.extend(report.wal.iter().flat_map(wal::blocks));
        Document { blocks, advice: &report.advice }
    }
}

fn describe(number: usize, storage: &Storage) -> Block {
    let filesystem = storage.filesystem.as_deref().unwrap_or("an unknown filesystem");
    let mut text = format!("Folder {number} is {}: {filesystem}", show::folder(&storage.folder));
    if let Some(disk) = &storage.disk {
        text += &format!(" on {}", disk.name);
        text.extend(disk.scheduler.as_ref().map(|name| format!(", scheduler {name}")));
        text.extend(disk.write_cache.as_ref().map(|mode| format!(", cache {mode}")));
    }
    if storage.is_volatile() {
        text += ", which is in memory and makes nothing durable";
    }
    Block::Paragraph(text + ".")
}

fn notes(notes: &[String]) -> impl Iterator<Item = Block> {
    notes.iter().cloned().map(Block::Note)
}

/// A series for each name, in the order of their first points.
fn series_of(points: impl Iterator<Item = (String, (f64, f64))>, are_joined: bool) -> Vec<Series> {
    let mut all: Vec<Series> = Vec::new();
    for (name, point) in points {
        match all.iter_mut().find(|series| series.name == name) {
            Some(series) if are_joined => series.lines[0].push(point),
            Some(series) => series.lines.push(vec![point]),
            None => all.push(Series { name, lines: vec![vec![point]] }),
        }
    }
    all
}
