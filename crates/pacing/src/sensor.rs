//! What can be learned of a database's comfort.

use std::time::Duration;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    /// How long the users' statements take, commits included.
    Statements,
    /// How long WAL that a standby has received waits to be replayed.
    Replay,
    /// How long our own small query takes.
    Canary,
    /// How much of each 10 ms the long statements spend waiting for the disk.
    DiskWaits,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sample {
    pub signal: Signal,
    pub latency: Duration,
    /// A stall must count before it ends. Such a sample steers, and stays out of the report.
    pub unfinished: bool,
}

impl Sample {
    pub fn of(signal: Signal, latency: Duration) -> Self {
        Sample { signal, latency, unfinished: false }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// Nobody is there to feel anything.
    Idle,
    Active,
    /// An answer is overdue, perhaps because of us.
    Unresponsive,
    /// The connection failed, so the server may be gone for good.
    Unreachable,
}

pub struct Poll {
    pub load: Load,
    pub samples: Vec<Sample>,
    /// When to ask again.
    pub rest: Duration,
}

/// Polled on a thread of its own, at normal priority. It must only read.
pub trait Sensor: Send {
    /// Nothing if there was no answer. The next call tries afresh.
    fn poll(&mut self) -> Option<Poll>;

    /// Something that, called from another thread, makes a waiting `poll` return.
    fn canceller(&self) -> Box<dyn FnOnce() + Send> {
        Box::new(|| ())
    }
}
