//! The decision of how fast to go: grow while within the budget, halve on a breach, and pause now
//! and then to see what the server is like without us. Time reaches it only through readings.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use quietio::{Limits, Meter};

use crate::baseline::Baseline;
use crate::report::{Period, Tally};
use crate::{Load, Report, Sample, Settings, Signal};

/// How often the controller expects a reading.
pub const TICK: Duration = Duration::from_millis(100);

const MIB: f64 = (1 << 20) as f64;
const STARTING_RATE: f64 = 64.0 * MIB;
/// Seconds in which the rate doubles: until the first breach, and after it.
const EAGER_DOUBLING: f64 = 0.3;
const CAREFUL_DOUBLING: f64 = 1.0;
/// The window follows the rate, so the rate must be able to run ahead of what a small window allows.
const MOST_RATE_OVER_THROUGHPUT: f64 = 4.0;

/// Work in flight takes this long to stop being felt after a change.
const SETTLING: Duration = Duration::from_millis(80);
const MEASURING: Duration = Duration::from_millis(380);
/// On a host too slow to give this many in that time, a pause goes on a little.
const ENOUGH_SAMPLES: usize = 16;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_INTERVAL: Duration = Duration::from_secs(10);
/// When slowing down has not helped this many times running, the cause may not be us.
const BREACHES_BEFORE_DOUBT: u32 = 3;
const RUN_OF_BREACHES_GAP: Duration = Duration::from_millis(700);
const SHORTEST_PAUSE_INTERVAL: Duration = Duration::from_secs(3);

const BLIND_HALVING: Duration = Duration::from_millis(500);
/// A server that stays unreachable must not hold up a restore for ever.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(10);

/// Priority does not rank across cgroups or sessions, so this share of the CPUs is left idle.
const SPARE_CPU_SHARE: f64 = 0.15;
/// Less will do where the statements themselves show when they lack CPU time, until the CPUs
/// stay full: idle time cannot show by how much they are overloaded.
const SPARE_CPU_SHARE_WITH_STATEMENTS: f64 = 0.05;

/// Averages over a reading's time, in CPUs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cpu {
    pub total: f64,
    pub idle: f64,
    pub ours: f64,
}

/// What happened since the last reading.
pub struct Reading {
    pub elapsed: Duration,
    pub meter: Meter,
    pub load: Load,
    pub samples: Vec<Sample>,
    pub cpu: Option<Cpu>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Decision {
    pub limits: Limits,
    /// Why the work is waiting, unless it is only for the user's own ceiling.
    pub hold: Option<Hold>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    Starting,
    Measuring,
    Suffering(Signal),
    BusyCpus,
    Blind,
}

impl fmt::Display for Hold {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Hold::Starting => "starting gently on a busy server",
            Hold::Measuring => "paused to measure the server without us",
            Hold::Suffering(Signal::Statements) => "statements or commits slowed down",
            Hold::Suffering(Signal::Replay) => "the standby's replay fell behind",
            Hold::Suffering(Signal::Canary) => "the server was slow to answer",
            Hold::Suffering(Signal::DiskWaits) => "long statements waited for the disk",
            Hold::BusyCpus => "the CPUs are busy",
            Hold::Blind => "the server does not answer, so its load is unknown",
        })
    }
}

struct Pause {
    began: Duration,
    samples: Vec<Sample>,
}

pub struct Controller {
    pub settings: Settings,
    now: Duration,
    load: Load,
    /// What latency allows, in bytes a second, and why it is no higher.
    rate: f64,
    rate_reason: Hold,
    eager: bool,
    breached_at: Option<Duration>,
    breaches_running: u32,
    baselines: BTreeMap<Signal, Baseline>,
    measured_at: Option<Duration>,
    pause: Option<Pause>,
    /// Recent averages.
    throughput: f64,
    our_cpus: f64,
    usable_cpus: Option<f64>,
    cpus_were_full: bool,
    /// How far the work is behind the floor. Negative while it is ahead.
    owed_bytes: f64,
    tally: Tally,
}

impl Controller {
    pub fn new(settings: Settings) -> Self {
        Controller {
            settings,
            now: Duration::ZERO,
            load: Load::Active,
            rate: STARTING_RATE,
            rate_reason: Hold::Starting,
            eager: true,
            breached_at: None,
            breaches_running: 0,
            baselines: BTreeMap::new(),
            measured_at: None,
            pause: None,
            throughput: 0.0,
            our_cpus: 0.0,
            usable_cpus: None,
            cpus_were_full: false,
            owed_bytes: 0.0,
            tally: Tally::default(),
        }
    }

    pub fn is_measuring(&self) -> bool {
        self.pause.is_some()
    }

    pub fn report(&self) -> Report {
        self.tally.report(self.settings.latency_budget)
    }

    pub fn step(&mut self, reading: &Reading) -> Decision {
        self.account(reading);
        let previous = std::mem::replace(&mut self.load, reading.load);
        match reading.load {
            Load::Active if self.pause.is_some() => self.go_on_measuring(reading),
            Load::Active => self.steer(reading),
            Load::Idle => self.pause = None,
            Load::Unresponsive | Load::Unreachable => self.steer_blindly(reading, previous),
        }
        let (limits, reason) = self.limits();
        let waits = self.pause.is_some() || reading.meter.held > reading.elapsed / 4;
        Decision { limits, hold: reason.filter(|_| waits) }
    }

    /// Books the time that has passed under the limits that were in force.
    fn account(&mut self, Reading { elapsed, meter, cpu, .. }: &Reading) {
        self.now += *elapsed;
        let seconds = elapsed.as_secs_f64();
        let average = |old: f64, new: f64, over_seconds: f64| {
            old + (new - old) * (seconds / over_seconds).min(1.0)
        };
        if !meter.working || elapsed.is_zero() {
            return;
        }
        if self.limits().1.is_some() {
            self.tally.yielded += meter.held.min(*elapsed);
            if self.pause.is_none() && self.wanted_rate().0 <= self.floor() {
                self.tally.at_floor += *elapsed;
            }
        }
        let floor = self.floor();
        // Nothing is owed for a time in which this process was stopped.
        let due = floor * (*elapsed).min(3 * TICK).as_secs_f64();
        self.owed_bytes =
            (self.owed_bytes + due - meter.moved_bytes as f64).clamp(-floor, 2.0 * floor);
        if self.pause.is_none() {
            self.throughput = average(self.throughput, meter.moved_bytes as f64 / seconds, 0.3);
            self.our_cpus = average(self.our_cpus, cpu.map_or(0.0, |cpu| cpu.ours), 0.3);
        }
        let sees_statements = self.baselines.contains_key(&Signal::Statements);
        let is_full = cpu.is_some_and(|cpu| cpu.idle < 0.01 * cpu.total);
        let stays_full = std::mem::replace(&mut self.cpus_were_full, is_full) && is_full;
        let spare = if sees_statements && !stays_full {
            SPARE_CPU_SHARE_WITH_STATEMENTS
        } else {
            SPARE_CPU_SHARE
        };
        self.usable_cpus = cpu.map(|cpu| {
            let left_by_others = cpu.ours + cpu.idle;
            let share =
                if left_by_others < cpu.total / 2.0 { self.settings.cpu_share } else { 1.0 };
            let usable = (left_by_others - spare * cpu.total).min(share * cpu.total);
            average(self.usable_cpus.unwrap_or(usable), usable, 0.15)
        });
    }

    fn steer(&mut self, reading: &Reading) {
        let since = |moment: Option<Duration>| moment.map_or(Duration::MAX, |then| self.now - then);
        let (since_pause, since_breach) = (since(self.measured_at), since(self.breached_at));
        let in_doubt =
            self.breaches_running >= BREACHES_BEFORE_DOUBT && since_breach <= RUN_OF_BREACHES_GAP;
        let interval = if in_doubt { SHORTEST_PAUSE_INTERVAL } else { PAUSE_INTERVAL };
        let has_reason = reading.meter.working || self.measured_at.is_none();
        if reading.meter.working && self.measured_at.is_some() {
            self.tally.record(Period::During, &reading.samples);
        }
        if since_pause >= interval && has_reason && !reading.samples.is_empty() {
            // With no work in flight there is nothing to settle.
            let head_start = if reading.meter.working { Duration::ZERO } else { SETTLING };
            let began = self.now.saturating_sub(head_start);
            self.pause = Some(Pause { began, samples: Vec::new() });
        } else if reading.meter.working && since_breach.saturating_sub(reading.elapsed) >= SETTLING
        {
            match self.suffering_signal(&reading.samples) {
                Some(signal) => {
                    self.breaches_running = if since_breach <= RUN_OF_BREACHES_GAP {
                        self.breaches_running + 1
                    } else {
                        1
                    };
                    self.breached_at = Some(self.now);
                    self.halve(Hold::Suffering(signal));
                }
                None => self.grow(reading.elapsed),
            }
        }
    }

    fn steer_blindly(&mut self, reading: &Reading, previous: Load) {
        self.pause = None;
        self.tally.blind += reading.elapsed;
        let since_halving = self.now - self.breached_at.unwrap_or_default();
        let still_hangs = reading.load == Load::Unresponsive && since_halving >= BLIND_HALVING;
        if matches!(previous, Load::Idle | Load::Active) || still_hangs {
            self.breached_at = Some(self.now);
            self.halve(Hold::Blind);
        } else if since_halving >= GIVEN_UP_AFTER {
            self.grow(reading.elapsed);
        }
    }

    fn suffering_signal(&mut self, samples: &[Sample]) -> Option<Signal> {
        let budget = self.settings.latency_budget;
        let signal = self.baselines.iter_mut().find_map(|(&signal, baseline)| {
            baseline.is_breached_by(&latencies_of(signal, samples), budget).then_some(signal)
        })?;
        self.baselines.values_mut().for_each(Baseline::forget_evidence);
        Some(signal)
    }

    fn halve(&mut self, reason: Hold) {
        self.rate = (self.rate.min(self.throughput.max(STARTING_RATE)) / 2.0).max(self.floor());
        self.rate_reason = reason;
        self.eager = false;
    }

    fn grow(&mut self, elapsed: Duration) {
        let doubling = if self.eager { EAGER_DOUBLING } else { CAREFUL_DOUBLING };
        let grown = self.rate * (elapsed.min(2 * TICK).as_secs_f64() / doubling).exp2();
        self.rate = grown.min((MOST_RATE_OVER_THROUGHPUT * self.throughput).max(STARTING_RATE));
    }

    fn go_on_measuring(&mut self, reading: &Reading) {
        let Some(mut pause) = self.pause.take() else { return };
        let length = self.now - pause.began;
        if length.saturating_sub(reading.elapsed) >= SETTLING {
            pause.samples.extend(&reading.samples);
        }
        let has_enough = pause.samples.len() >= ENOUGH_SAMPLES || length >= LONGEST_PAUSE;
        if length < SETTLING + MEASURING || !has_enough {
            self.pause = Some(pause);
            return;
        }
        let period = if self.measured_at.is_none() { Period::Before } else { Period::Paused };
        self.tally.record(period, &pause.samples);
        for sample in &pause.samples {
            self.baselines.entry(sample.signal).or_default();
        }
        for (&signal, baseline) in &mut self.baselines {
            if baseline.learn(latencies_of(signal, &pause.samples), self.settings.latency_budget) {
                self.tally.slow_while_paused = true;
                self.eager = true;
            }
        }
        self.measured_at = Some(self.now);
        self.breaches_running = 0;
    }

    fn ceiling(&self) -> f64 {
        self.settings.max_rate.map_or(f64::INFINITY, |rate| rate as f64)
    }

    fn floor(&self) -> f64 {
        (self.settings.min_rate as f64).min(self.ceiling())
    }

    /// The lower of what latency and the CPUs allow, before the floor and the ceiling.
    fn wanted_rate(&self) -> (f64, Hold) {
        let by_cpu = match self.usable_cpus {
            Some(usable) if usable <= 0.0 => 0.0,
            Some(usable) if self.throughput > 0.0 => self.throughput * usable / self.our_cpus,
            _ => f64::INFINITY,
        };
        if by_cpu < self.rate { (by_cpu, Hold::BusyCpus) } else { (self.rate, self.rate_reason) }
    }

    /// The limits, and the reason for them if they are below the ceiling.
    pub(crate) fn limits(&self) -> (Limits, Option<Hold>) {
        if !self.settings.automatic || self.load == Load::Idle {
            return (Limits { bytes_per_second: self.settings.max_rate, ..Limits::UNPACED }, None);
        }
        let (wanted, reason) = self.wanted_rate();
        // What is owed is made up within about a second, so pauses do not lower the floor.
        let floor = self.floor() + self.owed_bytes.max(0.0);
        let rate = wanted.max(floor).min(self.ceiling());
        let limits = Limits {
            bytes_per_second: Some(rate as u64),
            tasks_in_flight: (rate * 0.02 / MIB).max(2.0) as usize,
            window_bytes: (rate * 0.002).clamp(MIB / 8.0, 4.0 * MIB) as u64,
            flush_device: true,
            // On saturated CPUs, low priority would not reach even the floor.
            low_priority: wanted > floor && self.owed_bytes < self.floor(),
        };
        match self.pause {
            Some(_) => (Limits { bytes_per_second: Some(0), ..limits }, Some(Hold::Measuring)),
            None => (limits, Some(reason).filter(|_| rate < self.ceiling())),
        }
    }
}

fn latencies_of(signal: Signal, samples: &[Sample]) -> Vec<Duration> {
    samples.iter().filter(|sample| sample.signal == signal).map(|sample| sample.latency).collect()
}
