//! The kernel's limits on dirty memory. The probe changes no setting, so these are worked out from
//! how fast the disk drains, once a measurement has shown that draining hurts.

use super::{Advice, evidence};
use crate::host::DirtyLimits;
use crate::spread::{Difference, Spread};
use crate::write::Method;
use crate::{MIB, latency, show, write};

const SUBJECT: &str = "The dirty-memory limits";
/// How much of the disk's time may be owed when write-back starts, and when writers must wait.
const BACKGROUND_SECONDS: f64 = 0.25;
const BLOCKING_SECONDS: f64 = 1.0;
/// Lower limits throttle every small burst of writes.
const SMALLEST_BLOCKING_BYTES: u64 = 32 * MIB;

struct Drain {
    hurts: bool,
    mib_per_second: Spread,
    of_what: &'static str,
    evidence: Vec<String>,
}

pub fn advice(
    latency: Option<&latency::Findings>,
    write: Option<&write::Findings>,
    limits: Option<DirtyLimits>,
) -> Option<Advice> {
    let mut drains = [latency.and_then(of_checkpoints), write.and_then(of_streams)];
    let hurting = drains.iter().position(|drain| drain.as_ref().is_some_and(|drain| drain.hurts));
    let Some(drain) = hurting.and_then(|index| drains[index].take()) else {
        let evidence: Vec<_> = drains.into_iter().flatten().flat_map(|it| it.evidence).collect();
        let meaning = "A backlog of dirty pages of the size tried did not delay others.";
        return (!evidence.is_empty()).then(|| Advice::no_difference(SUBJECT, meaning, evidence));
    };

    let (limits, rate) = (limits?, drain.mib_per_second.median * MIB as f64);
    let mut evidence = drain.evidence;
    evidence.push(format!("Write-back of {}, MiB/s: {}", drain.of_what, drain.mib_per_second));
    evidence.push(format!(
        "Write-back now starts at {}, which is {} s of that, and writers wait at {}",
        show::bytes(limits.background_bytes),
        show::figure(limits.background_bytes as f64 / rate),
        show::bytes(limits.blocking_bytes),
    ));
    let blocking = ((rate * BLOCKING_SECONDS) as u64).max(SMALLEST_BLOCKING_BYTES);
    let background = (blocking as f64 * BACKGROUND_SECONDS / BLOCKING_SECONDS) as u64;
    // The rate is too rough to ask for a small change.
    if limits.background_bytes <= 2 * background {
        let text = "Leave them: they already keep the backlog short for this disk.".into();
        return Some(Advice { subject: SUBJECT, value: None, text, evidence });
    }
    let [background, blocking] =
        [background, blocking.min(limits.blocking_bytes)].map(|bytes| bytes / MIB * MIB);
    Some(Advice {
        subject: SUBJECT,
        value: Some(format!("vm.dirty_background_bytes={background} vm.dirty_bytes={blocking}")),
        text: format!(
            "Draining a backlog delays others, and {} and {} keep it short. They are worked out, \
             not tried, and apply to every disk of the host.",
            show::bytes(background),
            show::bytes(blocking)
        ),
        evidence,
    })
}

fn of_checkpoints(findings: &latency::Findings) -> Option<Drain> {
    let runs = &findings.results.first()?.runs;
    let compare = |figure: &str, course: fn(&latency::Run) -> &latency::Course| {
        let means =
            |it: &latency::Course| it.mean_during_fsync_ms.zip(it.mean_before_checkpoint_ms);
        let means: Vec<_> = runs.iter().map(course).map(means).collect::<Option<_>>()?;
        let (during, before) = (Spread::of(&means, |it| it.0), Spread::of(&means, |it| it.1));
        let line = evidence(figure, ("during an unpaced fsync", &during), ("before it", &before));
        Some((during.against(&before) == Difference::Higher, line))
    };
    let comparisons =
        [compare("Mean read, ms", |run| &run.read), compare("Mean commit, ms", |run| &run.commit)];
    let (hurts, evidence): (Vec<_>, Vec<_>) = comparisons.into_iter().flatten().unzip();
    let checkpoint_mib = findings.load.checkpoint_bytes as f64 / MIB as f64;
    Some(Drain {
        hurts: hurts.contains(&true),
        mib_per_second: Spread::of(runs, |run| checkpoint_mib / run.fsync_seconds()),
        of_what: "scattered pages",
        evidence,
    })
}

/// Plain writes against the same with no backlog, for the first setup that has both.
fn of_streams(findings: &write::Findings) -> Option<Drain> {
    let plain = findings.results.iter().find(|it| it.setup.method == Method::PLAIN)?;
    let method = Method::Buffered { preallocate: false, write_back: true, drop_cache: false };
    let early =
        findings.results.iter().find(|it| it.setup == write::Setup { method, ..plain.setup })?;
    let (behind_plain, behind_early) = (plain.commit_ms?, early.commit_ms?);
    Some(Drain {
        hurts: behind_plain.against(&behind_early) == Difference::Higher,
        mib_per_second: plain.mib_per_second,
        of_what: "a plain stream",
        evidence: vec![evidence(
            "Mean commit, ms",
            ("beside plain writes", &behind_plain),
            ("with early write-back", &behind_early),
        )],
    })
}
