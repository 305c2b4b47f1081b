//! `wal_sync_method`, and whether a ring is faster than segment files.

use super::{Advice, evidence};
use crate::show;
use crate::spread::Difference;
use crate::wal::{Design, Findings, Outcome};

const MOST_EXAMPLES: usize = 3;

/// A design against fdatasync, under every load that both were given.
struct Contest {
    /// Absent if they never differ.
    wins: Option<bool>,
    evidence: Vec<String>,
}

pub fn advice(findings: &Findings) -> Vec<Advice> {
    let method =
        contest(findings, Design::OpenDatasync, usize::MAX).map(|Contest { wins, evidence }| {
            const SUBJECT: &str = "wal_sync_method";
            let (value, text) = match wins {
                Some(true) => {
                    ("open_datasync", "It was faster under most loads, and slower under none.")
                }
                Some(false) => {
                    ("fdatasync", "Keep the default: open_datasync did not clearly beat it.")
                }
                None => {
                    return Advice::no_difference(
                        SUBJECT,
                        "Keep the default, fdatasync.",
                        evidence,
                    );
                }
            };
            Advice { subject: SUBJECT, value: Some(value.into()), text: text.into(), evidence }
        });
    // A receiver is one writer.
    let ring = contest(findings, Design::Ring, 1).map(|Contest { wins, evidence }| {
        const SUBJECT: &str = "The ring of pgquiet wal stream";
        let text = match wins {
            Some(true) => "It makes appends durable sooner than segment files do here.",
            Some(false) => "It did not clearly beat segment files here.",
            None => return Advice::no_difference(SUBJECT, "Segment files are as fast.", evidence),
        };
        Advice { subject: SUBJECT, value: None, text: text.into(), evidence }
    });
    method.into_iter().chain(ring).collect()
}

fn contest(findings: &Findings, design: Design, most_writers: usize) -> Option<Contest> {
    let mut pairs: Vec<_> = (findings.results.iter())
        .filter(|outcome| outcome.setup.design == design && outcome.setup.writers <= most_writers)
        .filter_map(|outcome| Some((outcome, findings.baseline_for(outcome)?)))
        .collect();
    let difference = |(outcome, baseline): &(&Outcome, &Outcome)| {
        outcome.appends_per_second.against(&baseline.appends_per_second)
    };
    let count = |wanted| pairs.iter().filter(|pair| difference(pair) == wanted).count();
    let (faster, slower, loads) =
        (count(Difference::Higher), count(Difference::Lower), pairs.len());
    let mut lines = vec![format!(
        "Of {}, {} was faster than fdatasync under {faster}, and slower under {slower}",
        show::count(loads, "load"),
        design.name()
    )];
    pairs.sort_by_key(|pair| difference(pair) == Difference::WithinSpread);
    lines.extend(pairs.iter().take(MOST_EXAMPLES).map(|(outcome, baseline)| {
        evidence(
            &format!("Appends a second, {}", outcome.setup.load_label()),
            (design.name(), &outcome.appends_per_second),
            ("fdatasync", &baseline.appends_per_second),
        )
    }));
    let wins = (faster + slower > 0).then_some(slower == 0 && 2 * faster > loads);
    (loads > 0).then_some(Contest { wins, evidence: lines })
}
