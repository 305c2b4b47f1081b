//! Choosing a fault, and running a command with it.

use std::collections::BTreeMap;
use std::fmt;
use std::process::ExitStatus;

use fastrand::Rng;
use pgformat::wal::Segment;
use rustix::io::Errno;
use testkit::{Call, CallAction, Operation, intercept, wait_until};

use super::testbed::{RepoRole, Testbed};
use crate::harness::{Invocation, SEGMENT_BYTES};

/// How many calls of each kind a command makes.
pub type CallCounts = BTreeMap<Operation, u32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    Kill,
    /// The command is killed, and the caller then cuts the power.
    PowerCut,
    FullDisk,
    IoError,
}

impl FaultKind {
    pub const ALL: [FaultKind; 4] =
        [FaultKind::Kill, FaultKind::PowerCut, FaultKind::FullDisk, FaultKind::IoError];
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    operation: Operation,
    /// The number of the chosen call among the calls of that kind, counted from 1.
    ordinal: u32,
}

impl Fault {
    /// Chooses a fault at random. The kind of system call is chosen first, because otherwise thousands of
    /// reads would crowd out the one rename.
    pub fn choose(counts: &CallCounts, random: &mut Rng) -> Option<Self> {
        // The counts vary a little between runs, and a separate generator keeps that from changing the later
        // random choices.
        let mut random = random.fork();
        let kind = random.choice(FaultKind::ALL)?;
        let never_seen = CallCounts::from([(Operation::Write, 2)]);
        let counts = if counts.is_empty() { &never_seen } else { counts };
        let suits = |operation| kind != FaultKind::FullDisk || operation == Operation::Write;
        let suitable: Vec<_> = counts.iter().filter(|it| suits(*it.0)).collect();
        let (&operation, &count) = random.choice(suitable)?;
        // A quarter of the faults hit one of the last calls, which are those that make the command's result
        // visible.
        let first = if random.u8(..4) == 0 { count.saturating_sub(8) + 1 } else { 1 };
        Some(Fault { kind, operation, ordinal: random.u32(first..=count) })
    }
}

pub struct Run {
    pub status: ExitStatus,
    pub calls: CallCounts,
    /// Whether the command reached the chosen call and, for a full disk, really ran out of space.
    pub was_hit: bool,
    injected_at: Option<String>,
    complaints: String,
}

pub fn run(testbed: &Testbed, command: Invocation, fault: Option<Fault>) -> Run {
    let (mut calls, mut injected_at) = (CallCounts::new(), None);
    let kind = fault.map(|fault| fault.kind);
    let decide = |call: &Call| {
        if !testbed.holds(&call.path) {
            return CallAction::Proceed;
        }
        let ordinal = *calls.entry(call.operation).and_modify(|count| *count += 1).or_insert(1);
        let is_chosen =
            fault.is_some_and(|it| (it.operation, it.ordinal) == (call.operation, ordinal));
        if is_chosen {
            injected_at = Some(format!("{call:?}"));
        }
        match kind {
            // Every later call is killed too, so that a background child does not survive.
            Some(FaultKind::Kill | FaultKind::PowerCut) if injected_at.is_some() => {
                return CallAction::Kill;
            }
            Some(FaultKind::IoError) if is_chosen => return CallAction::Fail(Errno::IO),
            Some(FaultKind::FullDisk) if is_chosen => testbed.fill_disk_of(&call.path),
            _ => {}
        }
        CallAction::Proceed
    };
    let run_to_its_end = || {
        let mut running = command.spawn();
        // A receiver does not exit on a full disk, but waits until there is space.
        wait_until("the command ends or waits for space", || {
            let waits = ["the WAL stays in the ring", "trying again every second"];
            running.has_ended() || waits.iter().any(|it| running.stderr_contains(it))
        });
        if !running.has_ended() {
            testbed.make_room();
        }
        running.ends()
    };
    let (status, outcome) = intercept(run_to_its_end, decide);
    let has_copied = status.code() == Some(3) && reports_only_expired_wal(testbed, &outcome.stdout);
    let status = if has_copied { ExitStatus::default() } else { status };

    let found_no_room = ["No space left", "is full"].iter().any(|it| outcome.stderr.contains(it));
    let was_hit = injected_at.is_some() && (kind != Some(FaultKind::FullDisk) || found_no_room);
    assert!(
        injected_at.is_some() || status.success(),
        "the command failed without a fault: {outcome}"
    );
    let is_killed = was_hit && matches!(kind, Some(FaultKind::Kill | FaultKind::PowerCut));
    assert!(is_killed || status.code().is_some(), "the command crashed with {status}: {outcome}");
    let is_complaint = |line: &&str| line.starts_with("error:") || line.starts_with("warning:");
    let complaints = outcome.stderr.lines().filter(is_complaint).flat_map(|it| ["\n    ", it]);
    Run { status, calls, was_hit, injected_at, complaints: complaints.collect() }
}

/// Whether `copy` has done its work, and reports only that the first repository has expired WAL which the second never
/// got. It exits 3 for that once.
fn reports_only_expired_wal(testbed: &Testbed, printed: &str) -> bool {
    let is_expired = |line: &str| {
        let segment = line.split_once("the WAL has a gap in ").and_then(|(_, rest)| rest.get(..24));
        // A receiver that lags may store a segment after it has expired, so the segment's file can exist.
        let is_older = |name: &str| {
            let (segment, _) = Segment::parse(name, SEGMENT_BYTES as u32).unwrap();
            testbed.list(RepoRole::Original).iter().all(|backup| backup.start >= segment.end())
        };
        line.ends_with("before the newest backup.") && segment.is_some_and(is_older)
    };
    let findings = Vec::from_iter(printed.lines().skip(2));
    printed.starts_with("Copied") && !findings.is_empty() && findings.into_iter().all(is_expired)
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.injected_at.as_deref().unwrap_or("no fault");
        write!(out, "{} after {place}{}", self.status, self.complaints)
    }
}
