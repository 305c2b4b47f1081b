//! Sets the speed of bulk work by what a database feels. docs/pacing.md describes the behaviour.
//!
//! A [`Sensor`] supplies latencies. The [`Controller`], which has no clock and does no I/O, turns
//! them into limits. The [`Governor`] runs both beside a job and passes the limits to its pacer.

mod baseline;
mod controller;
mod governor;
mod host;
pub mod remote;
mod report;
mod sensor;

use std::time::Duration;

pub use controller::{Controller, Cpu, Decision, Hold, Reading, TICK};
pub use governor::Governor;
pub use host::LocalServers;
pub use report::{Latencies, Report};
pub use sensor::{Load, Poll, Sample, Sensor, Signal};

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Settings {
    /// Without this, only `max_rate` applies.
    pub automatic: bool,
    pub latency_budget: Duration,
    /// Both rates are in bytes a second. Where they cross, the ceiling wins.
    pub max_rate: Option<u64>,
    pub min_rate: u64,
    /// The share of the CPUs that the work may take while others use over half. Statements much
    /// shorter than the budget lose throughput long before they are late.
    pub cpu_share: f64,
}
