//! One run of one setup.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use quietio::{Buffer, Interrupt, Topology, WriteWindow};
use serde::Serialize;

use super::cpu::{Meter, Spent};
use super::memory::{NodePeak, Watch};
use super::stream::Stream;
use super::{Method, Options, Place, Setup};
use crate::recorder::{Latencies, Recorder};
use crate::rounds::Rounds;
use crate::schedule::Schedule;
use crate::storage::Storage;
use crate::wal_writer::{Shape, WalWriter};
use crate::workspace::Workspace;
use crate::{Error, MIB, PAGE_BYTES, Result, files, team};

pub const COMMITTER: Shape =
    Shape { file_bytes: MIB, write_bytes: PAGE_BYTES, writes_per_commit: 1 };
const MEMORY_SAMPLES_PER_SECOND: u32 = 200;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Run {
    pub bytes: u64,
    /// Including the final sync.
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub cpu_cycles: Option<u64>,
    pub memory: Vec<NodePeak>,
    pub commit: Option<Latencies>,
}

/// What all runs share.
pub struct Stage<'run> {
    pub commits_per_second: u32,
    options: &'run Options,
    /// One for each folder, as are the workspaces.
    committers: Vec<WalWriter>,
    workspaces: Vec<Workspace>,
    topology: Topology,
    noise: Buffer,
    interrupt: &'run Interrupt,
}

impl<'run> Stage<'run> {
    pub fn create(
        options: &'run Options,
        storage: &[Storage],
        topology: Topology,
        rounds: &Rounds<'run>,
    ) -> Result<Self> {
        let (noise, interrupt) = (files::noise(rounds.seed), rounds.interrupt);
        let workspaces: Vec<_> =
            storage.iter().map(|it| Workspace::inside(&it.folder)).collect::<Result<_>>()?;
        let committers = (workspaces.iter())
            .map(|it| WalWriter::create(it.join("commits"), COMMITTER, &noise, interrupt))
            .collect::<Result<_>>()?;
        Ok(Stage {
            commits_per_second: 0,
            options,
            committers,
            workspaces,
            topology,
            noise,
            interrupt,
        })
    }

    pub fn allows_direct_io(&self, folder: usize) -> Result<bool> {
        files::allows_direct_io(&self.workspaces[folder].join("direct"), &self.noise)
    }

    /// Starts the committer's work, and returns its mean latency in each folder with no writer.
    pub fn fit_committer(&mut self, most_per_second: u32, trial: Duration) -> Result<Vec<f64>> {
        self.commits_per_second = match self.options.commits_per_second {
            Some(rate) => rate,
            None => (self.committers.iter())
                .try_fold(most_per_second, |rate, committer| committer.easy_rate(rate, trial))?,
        };
        let mut means_ms = Vec::new();
        for folder in 0..self.committers.len() {
            let ((), _, commit) = self.watched(folder, || Ok(self.interrupt.sleep(trial)?))?;
            means_ms.extend(commit.map(|commit| commit.mean_ms));
        }
        Ok(means_ms)
    }

    /// Bytes a second of plain writes in the slowest folder, from ever larger runs.
    pub fn slowest_rate(&self, most_bytes: u64, trial: Duration) -> Result<f64> {
        let mut slowest = f64::INFINITY;
        for place in (0..self.workspaces.len()).map(Place::Folder) {
            let mut bytes = most_bytes.min(4 * MIB);
            let block_bytes = bytes.min(MIB);
            let setup =
                Setup { place, writers: 1, block_bytes, pinned: false, method: Method::PLAIN };
            loop {
                let run = self.run(&setup, bytes, Duration::MAX)?;
                bytes *= 2;
                if run.seconds >= trial.as_secs_f64() / 2.0 || bytes > most_bytes {
                    slowest = slowest.min(run.bytes as f64 / run.seconds);
                    break;
                }
            }
        }
        Ok(slowest)
    }

    /// Writers that are not done after `time` stop there, and sync what they have.
    pub fn run(&self, setup: &Setup, bytes: u64, time: Duration) -> Result<Run> {
        let folder_of = |writer: usize| match setup.place {
            Place::All => writer % self.workspaces.len(),
            Place::Folder(folder) => folder,
        };
        let paths: Vec<_> = (0..setup.writers)
            .map(|writer| self.workspaces[folder_of(writer)].join(&format!("stream-{writer}")))
            .collect();
        let ((written, elapsed), memory, commit) =
            self.watched(folder_of(0), || self.write(setup, &paths, bytes, time))?;
        self.interrupt.check()?;
        self.remove(&paths)?;
        Ok(Run {
            bytes: written.iter().map(|(bytes, _)| bytes).sum(),
            seconds: elapsed.as_secs_f64(),
            cpu_seconds: written.iter().map(|(_, spent)| spent.time.as_secs_f64()).sum(),
            cpu_cycles: written.iter().map(|(_, spent)| spent.cycles).sum(),
            memory,
            commit,
        })
    }

    fn write(
        &self,
        setup: &Setup,
        paths: &[PathBuf],
        bytes: u64,
        time: Duration,
    ) -> Result<(Vec<(u64, Spent)>, Duration)> {
        let window = &Arc::new(WriteWindow::new(match setup.method {
            Method::Window { window_bytes } => window_bytes,
            _ => 0,
        }));
        let nodes = self.topology.place(setup.writers);
        team::together(setup.writers, |writer, start| {
            let mut block = &self.noise[..setup.block_bytes as usize];
            let mut on_own_node;
            if setup.pinned {
                self.topology.pin_this_thread(nodes[writer]);
                on_own_node = ring::Blocks::zeroed(setup.block_bytes);
                on_own_node.copy_from_slice(block);
                block = &on_own_node;
            }
            let blocks = bytes / setup.writers as u64 / setup.block_bytes;
            let (method, stride_bytes) = (setup.method, self.options.stride_bytes.min(bytes));
            let stream = Stream { method, block, blocks, stride_bytes, window };
            let may_go_on = || start.elapsed() < time && self.interrupt.check().is_ok();
            let (meter, path) = (Meter::start(), &paths[writer]);
            let written = stream.write(path, may_go_on).map_err(Error::io("write", path))?;
            Ok((written, meter.stop()))
        })
    }

    /// Runs `body` beside the committer of a folder, and watches memory meanwhile.
    fn watched<T>(
        &self,
        folder: usize,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Vec<NodePeak>, Option<Latencies>)> {
        let (schedule, mut watch) = (Schedule::starting_in(Duration::ZERO), Watch::start());
        let commit = || {
            self.committers[folder].follow(&schedule, self.commits_per_second, Recorder::default)
        };
        let sample = || {
            let turns = schedule.turns(Some(MEMORY_SAMPLES_PER_SECOND), (0, 1));
            turns.take_while(|turn| !turn.is_missed).for_each(|_| watch.sample());
        };
        let (outcome, commits) = std::thread::scope(|scope| {
            let (committer, outcome) = schedule.until_end_of(|| {
                scope.spawn(sample);
                ((self.commits_per_second > 0).then(|| scope.spawn(commit)), body())
            });
            (outcome, committer.map(team::join).transpose())
        });
        watch.sample();
        Ok((outcome?, watch.peaks(), commits?.map(|(_, commits)| commits.latencies())))
    }

    /// Durably, so that the next run does not pay for freeing the blocks.
    fn remove(&self, paths: &[PathBuf]) -> Result<()> {
        paths
            .iter()
            .try_for_each(|path| fs::remove_file(path).map_err(Error::io("remove", path)))?;
        (self.workspaces.iter().map(Workspace::path))
            .try_for_each(|path| quietio::sync_directory(path).map_err(Error::io("sync", path)))
    }
}
