//! Durable appends by several designs of a log, with their time broken down.

mod group_commit;
mod logs;
mod run;
mod segments;

use serde::{Serialize, Serializer};

use self::logs::Logs;
pub use self::run::{Breakdown, Run};
use crate::plan::Cost;
use crate::rounds::Rounds;
use crate::spread::Spread;
use crate::storage::Storage;
use crate::workspace::Workspace;
use crate::{Error, MIB, PAGE_BYTES, Result, show};

/// A ring's entry can be a quarter of the ring.
const SMALLEST_LOG_RECORDS: u64 = 8;

/// Each list is one dimension of the matrix.
#[derive(Debug, Clone)]
pub struct Options {
    /// The size of each log, and the most that a run writes.
    pub log_bytes: u64,
    pub designs: Vec<Design>,
    pub writers: Vec<usize>,
    pub record_bytes: Vec<u64>,
    /// The designs that do not map segments use only the first.
    pub segment_bytes: Vec<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Design {
    Fdatasync,
    /// Through the page cache, as PostgreSQL's setting of that name is by default.
    OpenDatasync,
    Direct,
    /// Each writer copies its own record into its own mapping, and persists it.
    Mapped,
    MappedBuffered,
    Ring,
    RingLocked,
}

impl Design {
    pub const ALL: [Design; 7] = [
        Design::Fdatasync,
        Design::OpenDatasync,
        Design::Direct,
        Design::Mapped,
        Design::MappedBuffered,
        Design::Ring,
        Design::RingLocked,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Design::Fdatasync => "fdatasync",
            Design::OpenDatasync => "open-datasync",
            Design::Direct => "direct",
            Design::Mapped => "mapped",
            Design::MappedBuffered => "mapped-buffered",
            Design::Ring => "ring",
            Design::RingLocked => "ring-locked",
        }
    }

    fn maps_segments(self) -> bool {
        matches!(self, Design::Mapped | Design::MappedBuffered)
    }

    fn is_ring(self) -> bool {
        matches!(self, Design::Ring | Design::RingLocked)
    }
}

impl Serialize for Design {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Setup {
    pub design: Design,
    /// A ring has no segments.
    pub segment_bytes: Option<u64>,
    pub record_bytes: u64,
    pub writers: usize,
}

impl Setup {
    pub fn label(&self) -> String {
        match self.segment_bytes.filter(|_| self.design.maps_segments()) {
            Some(bytes) => format!("{}, {} segments", self.design.name(), show::setting(bytes)),
            None => self.design.name().into(),
        }
    }

    pub fn load_label(&self) -> String {
        format!("{} of {}", show::count(self.writers, "writer"), show::setting(self.record_bytes))
    }
}

#[derive(Debug, Serialize)]
pub struct Findings {
    pub medium: ring::Medium,
    /// Paid once, before the runs. Absent if no ring was mapped.
    pub ring_map_ms: Option<f64>,
    pub results: Vec<Outcome>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub setup: Setup,
    pub appends_per_second: Spread,
    pub runs: Vec<Run>,
}

impl Findings {
    /// fdatasync under the same load.
    pub(crate) fn baseline_for(&self, outcome: &Outcome) -> Option<&Outcome> {
        let load = |it: &Outcome| (it.setup.writers, it.setup.record_bytes);
        (self.results.iter())
            .find(|it| it.setup.design == Design::Fdatasync && load(it) == load(outcome))
    }
}

impl Outcome {
    pub(crate) fn of(setup: Setup, runs: Vec<Run>) -> Self {
        let appends_per_second = Spread::of(&runs, |run| run.append.count as f64 / run.seconds);
        Outcome { setup, appends_per_second, runs }
    }
}

impl Options {
    /// Setups that differ only in their design or segments are neighbours.
    fn matrix(&self) -> Vec<Setup> {
        let mut setups = Vec::new();
        for &record_bytes in &self.record_bytes {
            for &writers in &self.writers {
                for &design in &self.designs {
                    let sizes = if design.maps_segments() { usize::MAX } else { 1 };
                    setups.extend(self.segment_bytes.iter().take(sizes).map(|&bytes| {
                        let segment_bytes = (!design.is_ring()).then_some(bytes);
                        Setup { design, segment_bytes, record_bytes, writers }
                    }));
                }
            }
        }
        setups
    }

    pub(crate) fn cost(&self, runs: usize) -> Result<Cost> {
        for &bytes in &self.record_bytes {
            Error::unless(
                bytes.is_multiple_of(ring::LINE_BYTES) && (1..=MIB).contains(&bytes),
                format!("--record-sizes cannot have {}", show::setting(bytes)),
                "give multiples of 256B, up to 1MB",
            )?;
        }
        let largest_record = self.record_bytes.iter().max().unwrap_or(&0);
        let smallest = ring::SMALLEST_RING_BYTES.max(SMALLEST_LOG_RECORDS * largest_record);
        Error::unless(
            self.log_bytes >= smallest,
            format!("the WAL probe needs a --size of at least {}", show::setting(smallest)),
            "give a larger --size",
        )?;
        for &bytes in &self.segment_bytes {
            Error::unless(
                bytes.is_multiple_of(MIB) && (MIB..=self.log_bytes).contains(&bytes),
                format!("--segment-sizes cannot have {}", show::setting(bytes)),
                "give multiples of 1MB, up to --size",
            )?;
        }
        let setups = self.matrix();
        let space_bytes = logs::count(&setups) as f64 * self.log_bytes as f64;
        let run_bytes = (setups.len() * runs) as f64 * self.log_bytes as f64;
        Ok(Cost { written_bytes: space_bytes + run_bytes, space_bytes })
    }
}

/// The most that a record makes a disk write, since that takes whole pages.
fn span_on_disk(record_bytes: u64) -> u64 {
    let straddled = if record_bytes.is_multiple_of(PAGE_BYTES) { 0 } else { PAGE_BYTES };
    record_bytes.next_multiple_of(PAGE_BYTES) + straddled
}

pub(crate) fn probe(options: &Options, storage: &Storage, rounds: &Rounds) -> Result<Findings> {
    rounds.announce("writing the logs");
    let workspace = Workspace::inside(&storage.folder)?;
    let mut logs = Logs::new(&workspace, options.log_bytes, rounds.seed, rounds.interrupt)?;
    let (mut setups, mut notes) = (options.matrix(), Vec::new());
    if options.designs.contains(&Design::Direct) && !logs.allow_direct_io()? {
        setups.retain(|setup| setup.design != Design::Direct);
        notes.push("The direct design was left out: this filesystem has no direct I/O.".into());
    }
    Error::unless(!setups.is_empty(), notes.join(" "), "give other --designs")?;
    setups.iter().try_for_each(|setup| logs.prepare(setup))?;

    let time = rounds.time_for_each_run(setups.len());
    let runs = rounds.take_turns(&setups, |setup, _| logs.run(setup, time))?;
    let results =
        setups.into_iter().zip(runs).map(|(setup, runs)| Outcome::of(setup, runs)).collect();
    Ok(Findings { medium: logs.medium, ring_map_ms: logs.ring_map_ms(), results, notes })
}
