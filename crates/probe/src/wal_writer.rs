//! A WAL writer that cycles through one preallocated file, and commits every few writes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use quietio::Interrupt;

use crate::recorder::Recorder;
use crate::schedule::Schedule;
use crate::{Error, Result, files};

/// A default load takes this share of what the idle disk can do, so that it queues only in a stall.
pub const DEFAULT_LOAD: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Shape {
    pub file_bytes: u64,
    pub write_bytes: u64,
    pub writes_per_commit: u32,
}

pub struct WalWriter {
    path: PathBuf,
    file: File,
    shape: Shape,
    contents: Vec<u8>,
}

impl WalWriter {
    pub fn create(
        path: PathBuf,
        shape: Shape,
        noise: &[u8],
        interrupt: &Interrupt,
    ) -> Result<Self> {
        files::fill(&path, shape.file_bytes, noise, interrupt)?;
        files::warm(&path, interrupt)?;
        let file = files::open(&path, 0).map_err(Error::io("open", &path))?;
        Ok(WalWriter { path, file, shape, contents: noise[..shape.write_bytes as usize].to_vec() })
    }

    /// Writes a second that this disk takes with ease. Finding out makes at most `most` writes.
    pub fn easy_rate(&self, most: u32, trial: Duration) -> Result<u32> {
        let (began, mut writes) = (Instant::now(), 0);
        while writes < u64::from(most) {
            self.write(writes)?;
            writes += 1;
            if self.ends_commit(writes) {
                self.sync()?;
                if began.elapsed() > trial {
                    break;
                }
            }
        }
        let capacity = writes as f64 / began.elapsed().as_secs_f64();
        Ok(((capacity * DEFAULT_LOAD) as u32).clamp(1, most))
    }

    /// The latencies of writes and of commits. A commit is due with its last write.
    pub fn follow(
        &self,
        schedule: &Schedule,
        writes_per_second: u32,
        recorder: impl Fn() -> Recorder,
    ) -> Result<(Recorder, Recorder)> {
        let (mut writes, mut commits) = (recorder(), recorder());
        // So that the first turn commits, and even a short run has a figure.
        let numbers = u64::from(self.shape.writes_per_commit) - 1..;
        for (number, turn) in numbers.zip(schedule.turns(Some(writes_per_second), (0, 1))) {
            if !turn.is_missed {
                self.write(number)?;
            }
            writes.record(turn);
            if self.ends_commit(number + 1) {
                if !turn.is_missed {
                    self.sync()?;
                }
                commits.record(turn);
            }
        }
        Ok((writes, commits))
    }

    fn ends_commit(&self, writes: u64) -> bool {
        writes.is_multiple_of(self.shape.writes_per_commit.into())
    }

    fn write(&self, number: u64) -> Result<()> {
        let Shape { file_bytes, write_bytes, .. } = self.shape;
        let offset = number % (file_bytes / write_bytes) * write_bytes;
        self.file.write_all_at(&self.contents, offset).map_err(Error::io("write", &self.path))
    }

    fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(Error::io("sync", &self.path))
    }
}
