//! The model's files, and one run on them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use quietio::{Buffer, Interrupt};

use super::cgroup::Cgroup;
use super::checkpointer::{self, Checkpoint, Checkpointer};
use super::load::QUIET_SHARE;
use super::readers::Readers;
use super::{Load, Options, Run, Variant};
use crate::child::Child;
use crate::recorder::Recorder;
use crate::rounds::Rounds;
use crate::schedule::Schedule;
use crate::wal_writer::{Shape, WalWriter};
use crate::workspace::Workspace;
use crate::{Error, Result, files, team};

/// For the threads and the checkpointer to get ready.
const START_DELAY: Duration = Duration::from_millis(20);
const STEPS_IN_A_RUN: f64 = 200.0;
/// The share of a run that follows a late checkpoint, for the queues to drain.
const DRAINING_SHARE: f64 = 0.1;

pub struct Model<'run> {
    pub options: &'run Options,
    pub wal: WalWriter,
    pub cgroup: Option<Cgroup>,
    cached: PathBuf,
    /// Write-back is charged to the cgroup that made a file and cached it, not to who dirties it.
    cached_in_cgroup: PathBuf,
    uncached: PathBuf,
    noise: Buffer,
    interrupt: &'run Interrupt,
}

impl<'run> Model<'run> {
    pub fn create(
        options: &'run Options,
        workspace: &Workspace,
        cgroup: Option<Cgroup>,
        rounds: &Rounds<'run>,
    ) -> Result<Self> {
        let (noise, interrupt) = (files::noise(rounds.seed), rounds.interrupt);
        let shape = Shape {
            file_bytes: options.wal_bytes,
            write_bytes: options.wal_write_bytes,
            writes_per_commit: options.writes_per_commit,
        };
        let wal = WalWriter::create(workspace.join("wal"), shape, &noise, interrupt)?;
        let [cached, cached_in_cgroup, uncached] =
            ["cached", "cached-in-cgroup", "uncached"].map(|name| workspace.join(name));
        let fill = |path| files::fill(path, options.half_bytes(), &noise, interrupt);
        fill(&uncached)?;
        fill(&cached)?;
        if let Some(cgroup) = &cgroup {
            let inside = || {
                cgroup.join()?;
                fill(&cached_in_cgroup)?;
                files::warm(&cached_in_cgroup, interrupt)
            };
            Child::start(inside)?.finish(interrupt)?;
        }
        Ok(Model { options, wal, cgroup, cached, cached_in_cgroup, uncached, noise, interrupt })
    }

    fn cached(&self, variant: Variant) -> &Path {
        if variant == Variant::Cgroup { &self.cached_in_cgroup } else { &self.cached }
    }

    pub fn readers(&self, variant: Variant) -> Result<Readers> {
        files::warm(self.cached(variant), self.interrupt)?;
        let uncached = files::open(&self.uncached, 0).map_err(Error::io("open", &self.uncached))?;
        files::drop_cached(&uncached, 0, 0);
        let Options { page_bytes, cached_share, .. } = *self.options;
        Readers::open([self.cached(variant), &self.uncached], page_bytes, cached_share)
    }

    pub fn checkpointer(&self, variant: Variant, bytes_per_second: u64) -> Checkpointer<'_> {
        Checkpointer {
            path: self.cached(variant),
            file_bytes: self.options.half_bytes(),
            page: &self.noise[..self.options.page_bytes as usize],
            bytes_per_second,
            flush_after_bytes: match variant {
                Variant::Paced { flush_after_bytes } => Some(flush_after_bytes),
                _ => None,
            },
            interrupt: self.interrupt,
        }
    }

    pub fn run(&self, load: &Load, variant: Variant, seed: u64) -> Result<Run> {
        let readers = &self.readers(variant)?;
        let mut random = fastrand::Rng::with_seed(seed);
        let schedule = &Schedule::starting_in(START_DELAY);
        let length = Duration::from_secs_f64(load.run_seconds);
        let step_length = length.div_f64(STEPS_IN_A_RUN).max(Duration::from_micros(100));
        let recorder = || Recorder::in_steps(schedule.start, step_length);
        let mut checkpointer =
            Child::start(|| self.checkpoints(load, variant, schedule.start, seed))?;

        std::thread::scope(|scope| {
            let (reading, writing, checkpoints) = schedule.until_end_of(|| {
                let start_reader = |reader| {
                    let random = random.fork();
                    scope.spawn(move || {
                        let turns = schedule.turns(load.reads_per_second, (reader, load.readers));
                        readers.read(turns, random, recorder())
                    })
                };
                let reading: Vec<_> = (0..load.readers).map(start_reader).collect();
                let writing = scope
                    .spawn(move || self.wal.follow(schedule, load.wal_writes_per_second, recorder));
                let checkpoints = (checkpointer.finish(self.interrupt))
                    .inspect_err(|_| self.cgroup.iter().for_each(Cgroup::lift_limit))?;
                let left = (schedule.start + length).saturating_duration_since(Instant::now());
                self.interrupt.sleep(left.max(length.mul_f64(DRAINING_SHARE)))?;
                Ok::<_, Error>((reading, writing, checkpoints))
            })?;
            let elapsed = schedule.length();
            let reads = reading.into_iter().map(team::join).collect::<Result<_>>()?;
            Ok(Run::of(reads, team::join(writing)?, checkpoints, (elapsed, step_length), load))
        })
    }

    /// The work of the checkpointer's process.
    fn checkpoints(
        &self,
        load: &Load,
        variant: Variant,
        start: Instant,
        seed: u64,
    ) -> Result<Vec<Checkpoint>> {
        match (variant, &self.cgroup) {
            (Variant::Cgroup, Some(cgroup)) => cgroup.join()?,
            (Variant::LowPriority, _) => checkpointer::lower_priority().map_err(Error::Process)?,
            _ => {}
        }
        let checkpointer = self.checkpointer(variant, load.checkpoint_bytes_per_second);
        let mut random = fastrand::Rng::with_seed(!seed);
        let checkpoint = |number| {
            let offsets = checkpointer.choose(load.checkpoint_bytes, &mut random);
            let periods = (f64::from(number) + QUIET_SHARE) / f64::from(load.checkpoints);
            let due = start + Duration::from_secs_f64(periods * load.run_seconds);
            self.interrupt.sleep(due.saturating_duration_since(Instant::now()))?;
            checkpointer.checkpoint(&offsets, start)
        };
        (0..load.checkpoints).map(checkpoint).collect()
    }
}
