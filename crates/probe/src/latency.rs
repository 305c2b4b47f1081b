//! A model of a database: readers and a WAL writer on a schedule, and a checkpointer beside them.
//!
//! Half of the data stays in the page cache, and is what the checkpointer dirties. The other half
//! is read without being kept. So the cached share of reads is a choice, whatever the memory.

mod cgroup;
mod checkpointer;
mod load;
mod model;
mod readers;
mod run;

use std::time::Duration;

use serde::Serialize;

use self::cgroup::Cgroup;
pub use self::checkpointer::Checkpoint;
pub use self::load::Load;
use self::model::Model;
pub use self::run::{Course, Run};
use crate::plan::Cost;
use crate::rounds::Rounds;
use crate::spread::Spread;
use crate::storage::Storage;
use crate::workspace::Workspace;
use crate::{Error, MIB, Result, files, show};

#[derive(Debug, Clone)]
pub struct Options {
    pub data_bytes: u64,
    pub page_bytes: u64,
    pub readers: usize,
    /// Of all readers together.
    pub read_rate: ReadRate,
    /// From 0 to 1.
    pub cached_share: f64,
    pub wal_bytes: u64,
    pub wal_write_bytes: u64,
    /// This and the other options that may be absent are then fitted to the disk.
    pub wal_writes_per_second: Option<u32>,
    pub writes_per_commit: u32,
    /// In each run.
    pub checkpoints: u32,
    pub checkpoint_bytes: Option<u64>,
    pub checkpoint_bytes_per_second: Option<u64>,
    pub cgroup_bytes_per_second: Option<u64>,
    /// What to compare with an unpaced checkpointer.
    pub remedies: Vec<Variant>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ReadRate {
    Fitted,
    PerSecond(u32),
    Unlimited,
}

/// How the checkpointer behaves.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "variant", rename_all = "snake_case")]
pub enum Variant {
    Unpaced,
    Paced { flush_after_bytes: u64 },
    LowPriority,
    Cgroup,
}

impl Variant {
    pub fn label(self) -> String {
        match self {
            Variant::Unpaced => "unpaced".into(),
            Variant::Paced { flush_after_bytes } => {
                format!("flush after {}", show::setting(flush_after_bytes))
            }
            Variant::LowPriority => "idle I/O priority".into(),
            Variant::Cgroup => "limited cgroup".into(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Findings {
    pub load: Load,
    /// The unpaced one is first.
    pub results: Vec<Outcome>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub variant: Variant,
    pub read_p99_ms: Spread,
    pub commit_p99_ms: Spread,
    pub runs: Vec<Run>,
}

impl Outcome {
    pub(crate) fn of(variant: Variant, runs: Vec<Run>) -> Self {
        let read_p99_ms = Spread::of(&runs, |run| run.read.latencies.p99_ms);
        let commit_p99_ms = Spread::of(&runs, |run| run.commit.latencies.p99_ms);
        Outcome { variant, read_p99_ms, commit_p99_ms, runs }
    }
}

impl Options {
    /// The size of the cached file, and of the uncached one.
    fn half_bytes(&self) -> u64 {
        self.data_bytes / 2 / self.page_bytes * self.page_bytes
    }

    fn variants(&self) -> Vec<Variant> {
        let remedies = if self.checkpoints > 0 { &self.remedies[..] } else { &[] };
        [&[Variant::Unpaced], remedies].concat()
    }

    pub(crate) fn cost(&self, runs: usize, duration: Duration) -> Result<Cost> {
        files::check_unit("--page-size", self.page_bytes)?;
        files::check_unit("--wal-write-size", self.wal_write_bytes)?;
        let smallest = MIB.max(4 * self.page_bytes);
        Error::unless(
            self.data_bytes >= smallest,
            format!("the latency probe needs a --size of at least {}", show::setting(smallest)),
            "give a larger --size",
        )?;
        Error::unless(
            self.wal_bytes >= self.wal_write_bytes,
            "--wal-size is smaller than one write".into(),
            "give a larger --wal-size, or a smaller --wal-write-size",
        )?;
        Error::unless(
            (self.page_bytes..=self.half_bytes()).contains(&self.largest_checkpoint_bytes()),
            "--checkpoint-size must be from one page to half of --size".into(),
            "change one of them; a checkpoint dirties only the cached half of the data",
        )?;

        let variants = self.variants();
        let halves = if variants.contains(&Variant::Cgroup) { 3.0 } else { 2.0 };
        let space_bytes = halves * self.half_bytes() as f64 + self.wal_bytes as f64;
        // The trials that fit the load write as much as two checkpoints and a second of WAL.
        let checkpoints = (variants.len() * runs) as f64 * f64::from(self.checkpoints) + 2.0;
        let wal_rate = self.wal_writes_per_second.unwrap_or(load::MOST_WAL_WRITES_PER_SECOND);
        let wal_writes = f64::from(wal_rate) * (duration.as_secs_f64() + 1.0);
        let written_bytes = space_bytes
            + checkpoints * self.largest_checkpoint_bytes() as f64
            + wal_writes * self.wal_write_bytes as f64;
        Ok(Cost { written_bytes, space_bytes })
    }

    /// By default every other page at most, or they would be written as one sequence.
    fn largest_checkpoint_bytes(&self) -> u64 {
        self.checkpoint_bytes.unwrap_or(self.half_bytes() / 2)
    }
}

pub(crate) fn probe(options: &Options, storage: &Storage, rounds: &Rounds) -> Result<Findings> {
    rounds.announce("writing the data");
    let workspace = Workspace::inside(&storage.folder)?;
    let mut notes = Vec::new();
    let mut variants = options.variants();
    let mut leave_out = |variants: &mut Vec<Variant>, variant: Variant, reason: String| {
        variants.retain(|&other| other != variant);
        notes.push(format!("The run with {} was left out: {reason}.", variant.label()));
    };
    let mut cgroup = None;
    if variants.contains(&Variant::Cgroup) {
        match Cgroup::create(storage, rounds.interrupt) {
            Ok(created) => cgroup = Some(created),
            Err(reason) => leave_out(&mut variants, Variant::Cgroup, reason),
        }
    }
    if variants.contains(&Variant::LowPriority)
        && let Err(reason) = checkpointer::may_lower_priority()
    {
        leave_out(&mut variants, Variant::LowPriority, reason.to_string());
    }

    let model = Model::create(options, &workspace, cgroup, rounds)?;
    let load = Load::fitted(&model, variants.len(), rounds)?;
    let runs = rounds.take_turns(&variants, |&variant, seed| model.run(&load, variant, seed))?;
    let results: Vec<_> =
        variants.into_iter().zip(runs).map(|(variant, runs)| Outcome::of(variant, runs)).collect();
    notes.extend(results.iter().flat_map(|outcome| doubts(outcome, &load, storage)));
    Ok(Findings { load, results, notes })
}

/// What makes a variant's figures mean less than they seem to.
fn doubts(outcome: &Outcome, load: &Load, storage: &Storage) -> Vec<String> {
    let mut doubts = Vec::new();
    let label = outcome.variant.label();
    let cached = Spread::of(&outcome.runs, |run| run.cached_share).median;
    if outcome.variant == Variant::Unpaced && (cached - load.cached_share).abs() > 0.1 {
        doubts.push(format!(
            "{:.0}% of reads were served from memory instead of {:.0}%: memory is short, or this \
             filesystem does not let the page cache be controlled.",
            cached * 100.0,
            load.cached_share * 100.0
        ));
    }
    let fell_behind = |course: &Course| course.latencies.missed > course.latencies.count / 20 + 1;
    if outcome.runs.iter().any(|run| fell_behind(&run.read) || fell_behind(&run.wal)) {
        doubts.push(format!(
            "Requests were still queued when a run ended ({label}), so its latencies are lower \
             bounds. Try a lower --read-rate or --wal-rate, or a longer --duration."
        ));
    }
    let scheduler = storage.disk.as_ref().and_then(|disk| disk.scheduler.as_deref());
    if outcome.variant == Variant::LowPriority
        && let Some(scheduler @ ("none" | "kyber")) = scheduler
    {
        doubts.push(format!("This disk's scheduler, {scheduler}, ignores I/O priority."));
    }
    doubts
}
