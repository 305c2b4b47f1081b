//! What to set, and why. Nothing is recommended for a difference within the run-to-run spread.

mod checkpoints;
mod dirty_limits;
#[cfg(test)]
mod tests;
mod wal;
mod writing;

use serde::Serialize;

use crate::Report;
use crate::spread::{FEWEST_RUNS, Spread};

#[derive(Debug, Serialize)]
pub struct Advice {
    pub subject: &'static str,
    /// Absent unless the measurements single one out.
    pub value: Option<String>,
    pub text: String,
    pub evidence: Vec<String>,
}

impl Advice {
    fn no_difference(subject: &'static str, meaning: &str, evidence: Vec<String>) -> Self {
        Advice { subject, value: None, text: format!("No difference. {meaning}"), evidence }
    }
}

/// A figure of one setup against that of another.
fn evidence(figure: &str, (name, spread): (&str, &Spread), other: (&str, &Spread)) -> String {
    let (other_name, other) = other;
    format!("{figure}: {name} {spread}, {other_name} {other}; {}", spread.verdict(other))
}

fn least_by<T>(items: impl IntoIterator<Item = T>, figure: impl Fn(&T) -> f64) -> Option<T> {
    items.into_iter().min_by(|left, right| figure(left).total_cmp(&figure(right)))
}

pub fn from(report: &Report) -> Vec<Advice> {
    let none = |text| vec![Advice { subject: "None", value: None, text, evidence: Vec::new() }];
    if report.runs < FEWEST_RUNS {
        return none(format!("It takes --runs {FEWEST_RUNS} to tell a difference from chance."));
    }
    if report.storage.iter().all(|storage| storage.is_volatile()) {
        return none("Files in memory are not durable, and say nothing about a disk.".into());
    }
    let (latency, write) = (report.latency.as_ref(), report.write.as_ref());
    let mut advice = Vec::new();
    advice.extend(latency.into_iter().flat_map(checkpoints::advice));
    advice.extend(report.wal.iter().flat_map(wal::advice));
    advice.extend(dirty_limits::advice(latency, write, report.host.dirty_limits));
    advice.extend(write.into_iter().flat_map(|write| writing::advice(write, &report.storage)));
    advice.extend(unsteadiness(report));
    advice
}

/// Otherwise "no difference" would pass for "the same".
fn unsteadiness(report: &Report) -> Option<Advice> {
    let spreads = (report.latency.iter().flat_map(|it| &it.results).map(|it| it.read_p99_ms))
        .chain(report.write.iter().flat_map(|it| &it.results).map(|it| it.mib_per_second))
        .chain(report.wal.iter().flat_map(|it| &it.results).map(|it| it.appends_per_second));
    let (wide, narrow): (Vec<_>, Vec<_>) = spreads.partition(|it| it.high > 2.0 * it.low);
    let (wide, all) = (wide.len(), wide.len() + narrow.len());
    (4 * wide > all).then(|| Advice {
        subject: "Unsteady runs",
        value: None,
        text: "They can hide real differences. Probe again when the host is quieter, or with a \
               longer --duration."
            .into(),
        evidence: vec![format!("In {wide} of {all} setups, one run was over twice another")],
    })
}
