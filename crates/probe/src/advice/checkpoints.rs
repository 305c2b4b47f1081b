//! `checkpoint_flush_after`, and the other ways of holding a checkpointer back.

use super::{Advice, evidence, least_by};
use crate::latency::{Findings, Outcome, Variant};
use crate::spread::Difference;
use crate::{KIB, MIB, show};

const SUBJECT: &str = "checkpoint_flush_after";
/// PostgreSQL's, on Linux.
const DEFAULT_BYTES: u64 = 256 * KIB;
const LARGEST_BYTES: u64 = 2 * MIB;

pub fn advice(findings: &Findings) -> Vec<Advice> {
    let [unpaced, remedies @ ..] = &findings.results[..] else { return Vec::new() };
    let others = remedies.iter().filter_map(|outcome| other_remedy(outcome, unpaced));
    flush_after(remedies, unpaced).into_iter().chain(others).collect()
}

/// Better for readers or for commits, and worse for neither.
fn is_better(outcome: &Outcome, other: &Outcome) -> bool {
    let differences = differences(outcome, other);
    differences.contains(&Difference::Lower) && !differences.contains(&Difference::Higher)
}

fn differences(outcome: &Outcome, other: &Outcome) -> [Difference; 2] {
    [
        outcome.read_p99_ms.against(&other.read_p99_ms),
        outcome.commit_p99_ms.against(&other.commit_p99_ms),
    ]
}

fn comparison(outcome: &Outcome, other: &Outcome) -> Vec<String> {
    let (name, other_name) = (&outcome.variant.label(), &other.variant.label());
    vec![
        evidence("Read p99, ms", (name, &outcome.read_p99_ms), (other_name, &other.read_p99_ms)),
        evidence(
            "Commit p99, ms",
            (name, &outcome.commit_p99_ms),
            (other_name, &other.commit_p99_ms),
        ),
    ]
}

fn flush_after(remedies: &[Outcome], unpaced: &Outcome) -> Option<Advice> {
    let paced: Vec<_> = (remedies.iter())
        .filter_map(|outcome| match outcome.variant {
            Variant::Paced { flush_after_bytes: bytes @ ..=LARGEST_BYTES } => {
                Some((bytes, outcome))
            }
            _ => None,
        })
        .collect();
    if paced.is_empty() {
        return None;
    }
    let helpful = paced.iter().filter(|(_, outcome)| is_better(outcome, unpaced));
    let best = least_by(helpful, |(_, it)| it.read_p99_ms.median * it.commit_p99_ms.median);
    let Some(&(mut bytes, best)) = best else {
        let evidence = paced.iter().flat_map(|(_, outcome)| comparison(outcome, unpaced)).collect();
        let differs = |it| differences(it, unpaced) != [Difference::WithinSpread; 2];
        let (value, text) = if paced.iter().all(|(_, outcome)| is_better(unpaced, outcome)) {
            (Some("0".into()), "Turn it off: every size made latency worse here.")
        } else if paced.iter().any(|(_, outcome)| differs(outcome)) {
            (None, "No size helped without also hurting. Leave it as it is.")
        } else {
            return Some(Advice::no_difference(SUBJECT, "Leave it as it is.", evidence));
        };
        return Some(Advice { subject: SUBJECT, value, text: text.into(), evidence });
    };

    let mut evidence = comparison(best, unpaced);
    let mut text = "Paced write-back shortens the stalls of a checkpoint.".to_owned();
    match paced.iter().find(|(bytes, _)| *bytes == DEFAULT_BYTES) {
        Some(&(_, default)) if bytes != DEFAULT_BYTES => {
            evidence.extend(comparison(best, default));
            bytes = if is_better(best, default) { bytes } else { DEFAULT_BYTES };
        }
        _ => {}
    }
    if bytes == DEFAULT_BYTES {
        text += " No size clearly beat this one, which is PostgreSQL's default.";
    }
    Some(Advice { subject: SUBJECT, value: Some(show::setting(bytes)), text, evidence })
}

fn other_remedy(outcome: &Outcome, unpaced: &Outcome) -> Option<Advice> {
    let subject = match outcome.variant {
        Variant::LowPriority => "The checkpointer's I/O priority",
        Variant::Cgroup => "A write limit for the checkpointer",
        _ => return None,
    };
    let evidence = comparison(outcome, unpaced);
    let text = if is_better(outcome, unpaced) {
        "It shortens the stalls of an unpaced checkpoint, but may lengthen the checkpoint."
    } else if differences(outcome, unpaced).contains(&Difference::Higher) {
        "It made latency worse."
    } else {
        return Some(Advice::no_difference(subject, "There is no reason to set one.", evidence));
    };
    Some(Advice { subject, value: None, text: text.into(), evidence })
}
