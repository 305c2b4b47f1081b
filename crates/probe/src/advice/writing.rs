//! pgquiet's jobs and window, from the runs that wrote as pgquiet does; and the fastest folder.

use quietio::Limits;

use super::{Advice, evidence, least_by};
use crate::show;
use crate::spread::{Difference, Spread};
use crate::storage::Storage;
use crate::write::{Findings, Method, Outcome, Place, Setup};

pub fn advice(findings: &Findings, storage: &[Storage]) -> Vec<Advice> {
    let results = &findings.results[..];
    // The widest window, in the first folder, is what the others are variations of.
    let place = results.first().map(|first| first.setup.place);
    let windowed = results.iter().filter(|it| Some(it.setup.place) == place);
    let widest = windowed.filter(|it| window_of(it).is_some()).max_by_key(|it| window_of(it));
    let mut advice = Vec::new();
    if let Some(Outcome { setup, .. }) = widest {
        let by_writers = alike(results, |other| Setup { writers: other.writers, ..*setup });
        let (writers, jobs) = jobs(&by_writers);
        let by_window = alike(results, |other| Setup { method: other.method, writers, ..*setup });
        advice.extend(jobs.into_iter().chain(window(&by_window)));
    }
    if let Some(Outcome { setup, .. }) = widest.or(results.first()) {
        advice.extend(folder(
            &alike(results, |other| Setup { place: other.place, ..*setup }),
            storage,
        ));
    }
    advice
}

fn window_of(outcome: &Outcome) -> Option<u64> {
    match outcome.setup.method {
        Method::Window { window_bytes } => Some(window_bytes),
        _ => None,
    }
}

/// The outcomes whose setups differ from a pattern only in what it takes from them.
fn alike(results: &[Outcome], pattern: impl Fn(&Setup) -> Setup) -> Vec<&Outcome> {
    results.iter().filter(|outcome| outcome.setup == pattern(&outcome.setup)).collect()
}

fn is_slower(outcome: &Outcome, other: &Outcome) -> bool {
    outcome.mib_per_second.against(&other.mib_per_second) == Difference::Lower
}

/// The fastest of some outcomes, and each of the others against it.
fn fastest<'all>(
    outcomes: &[&'all Outcome],
    name: impl Fn(&Outcome) -> String,
) -> (&'all Outcome, Vec<String>) {
    let best = *least_by(outcomes, |it| -it.mib_per_second.median).expect("the pattern is one");
    let line = |it: &&Outcome| {
        evidence("MiB/s", (&name(it), &it.mib_per_second), (&name(best), &best.mib_per_second))
    };
    (best, outcomes.iter().filter(|it| it.setup != best.setup).map(line).collect())
}

/// Also returns the fewest writers that are as fast as any.
fn jobs(outcomes: &[&Outcome]) -> (usize, Option<Advice>) {
    const SUBJECT: &str = "pgquiet --jobs";
    let (best, evidence) = fastest(outcomes, |it| show::count(it.setup.writers, "writer"));
    let as_fast = outcomes.iter().filter(|it| !is_slower(it, best));
    let writers = as_fast.map(|it| it.setup.writers).min().unwrap_or(best.setup.writers);
    let advice = if outcomes.iter().any(|it| is_slower(it, best)) {
        let text =
            "No other number wrote clearly faster. Compressing may still want one for each CPU.";
        Advice { subject: SUBJECT, value: Some(writers.to_string()), text: text.into(), evidence }
    } else {
        Advice::no_difference(SUBJECT, "Keep the default.", evidence)
    };
    (writers, (outcomes.len() > 1).then_some(advice))
}

/// The fastest of the windows that delay commits no more than the quietest does.
fn window(outcomes: &[&Outcome]) -> Option<Advice> {
    const SUBJECT: &str = "pgquiet's write window";
    let mut windows: Vec<_> =
        outcomes.iter().filter_map(|&it| Some((window_of(it)?, it.commit_ms?, it))).collect();
    windows.sort_by_key(|(bytes, ..)| *bytes);
    if windows.len() < 2 {
        return None;
    }
    let (quietest_bytes, quietest, _) = least_by(&windows, |(_, commit_ms, _)| commit_ms.median)?;
    let (quiet, loud): (Vec<&(u64, Spread, &Outcome)>, Vec<_>) =
        windows.iter().partition(|(_, it, _)| it.against(quietest) != Difference::Higher);
    let (_, _, best) = least_by(&quiet, |(.., it)| -it.mib_per_second.median)?;
    let bytes = quiet.iter().find(|(.., it)| !is_slower(it, best))?.0;

    let quietest_name = show::setting(*quietest_bytes);
    let delays =
        windows.iter().filter(|it| it.0 != *quietest_bytes).map(|(bytes, commit_ms, _)| {
            evidence(
                "Mean commit, ms",
                (&show::setting(*bytes), commit_ms),
                (&quietest_name, quietest),
            )
        });
    let quiet: Vec<_> = quiet.iter().map(|it| it.2).collect();
    let (_, speeds) = fastest(&quiet, |it| window_of(it).map(show::setting).unwrap_or_default());
    let lines = delays.chain(speeds).collect();
    let unpaced = show::setting(Limits::UNPACED.window_bytes);
    let text = if loud.iter().any(|it| it.0 > bytes && it.0 <= Limits::UNPACED.window_bytes) {
        format!(
            "A wider one delays commits. Beside a database keep --pace auto, which narrows the \
             window as it yields; --pace off uses {unpaced}."
        )
    } else if !loud.is_empty() || windows.iter().any(|(.., it)| is_slower(it, best)) {
        format!("No other was clearly quieter, or as quiet and faster. --pace off uses {unpaced}.")
    } else {
        return Some(Advice::no_difference(SUBJECT, "Any of these suits this disk.", lines));
    };
    Some(Advice { subject: SUBJECT, value: Some(show::setting(bytes)), text, evidence: lines })
}

fn folder(outcomes: &[&Outcome], storage: &[Storage]) -> Option<Advice> {
    const SUBJECT: &str = "The fastest folder";
    let name = |outcome: &Outcome| match outcome.setup.place {
        Place::Folder(index) => show::folder(&storage[index].folder),
        Place::All => "all folders".into(),
    };
    let (best, evidence) = fastest(outcomes, name);
    let text = format!(
        "These runs had {} ({}).",
        show::count(best.setup.writers, "writer"),
        best.setup.method.label()
    );
    match outcomes.iter().filter(|it| is_slower(it, best)).count() {
        _ if outcomes.len() < 2 => None,
        0 => Some(Advice::no_difference(SUBJECT, &text, evidence)),
        slower => {
            let value = (slower + 1 == outcomes.len()).then(|| name(best));
            Some(Advice { subject: SUBJECT, value, text, evidence })
        }
    }
}
