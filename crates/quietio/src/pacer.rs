//! The one gate that every bulk task passes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::interrupt::POLL;
use crate::{Interrupt, Interrupted, WriteWindow};

/// Unused allowance is kept this long, to make up for late wake-ups without letting bursts in.
const BURST: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// Zero admits nothing.
    pub bytes_per_second: Option<u64>,
    /// Tasks that have been admitted and whose results are not yet consumed.
    pub tasks_in_flight: usize,
    pub window_bytes: u64,
    pub flush_device: bool,
    pub low_priority: bool,
}

impl Limits {
    pub const UNPACED: Limits = Limits {
        bytes_per_second: None,
        tasks_in_flight: usize::MAX,
        window_bytes: 8 << 20,
        flush_device: false,
        low_priority: false,
    };
}

/// What has passed the pacer since it was last asked.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Meter {
    pub moved_bytes: u64,
    /// How long a task that was ready waited for the rate.
    pub held: Duration,
    /// Whether there was work to pace.
    pub working: bool,
}

pub struct Pacer {
    interrupt: Interrupt,
    window: Arc<WriteWindow>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    limits: Limits,
    /// Bytes admitted that the rate has not yet paid for. Negative while there is some to spare.
    debt_bytes: f64,
    settled_at: Instant,
    tasks_in_flight: usize,
    meter: Meter,
}

impl State {
    fn settle(&mut self) {
        let elapsed = std::mem::replace(&mut self.settled_at, Instant::now()).elapsed();
        self.debt_bytes = self.limits.bytes_per_second.map_or(0.0, |rate| {
            (self.debt_bytes - rate as f64 * elapsed.as_secs_f64())
                .max(-(rate as f64) * BURST.as_secs_f64())
        });
    }

    /// How long to wait before asking again, or nothing if the rate lets a task start.
    fn delay(&self) -> Option<Duration> {
        match self.limits.bytes_per_second {
            Some(0) => Some(POLL),
            Some(rate) if self.debt_bytes > 0.0 => {
                Some(Duration::from_secs_f64(self.debt_bytes / rate as f64))
            }
            _ => None,
        }
    }
}

/// Leave for one task to run. Dropping it tells the pacer that the task is done.
pub(crate) struct Admission<'pacer> {
    pacer: &'pacer Pacer,
    bytes: u64,
    pub low_priority: bool,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut state = self.pacer.lock();
        state.tasks_in_flight -= 1;
        state.meter.moved_bytes += self.bytes;
        self.pacer.changed.notify_all();
    }
}

impl Pacer {
    pub fn new(limits: Limits, interrupt: Interrupt) -> Self {
        let state = State {
            limits,
            debt_bytes: 0.0,
            settled_at: Instant::now(),
            tasks_in_flight: 0,
            meter: Meter::default(),
        };
        let window = Arc::new(WriteWindow::new(limits.window_bytes));
        let pacer = Pacer { interrupt, window, state: Mutex::new(state), changed: Condvar::new() };
        pacer.set_limits(limits);
        pacer
    }

    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }

    pub fn window(&self) -> &Arc<WriteWindow> {
        &self.window
    }

    pub fn set_limits(&self, limits: Limits) {
        self.window.set_limits(limits.window_bytes, limits.flush_device);
        let mut state = self.lock();
        state.settle();
        state.limits = limits;
        self.changed.notify_all();
    }

    pub fn is_unlimited(&self) -> bool {
        let limits = self.lock().limits;
        limits.bytes_per_second.is_none() && !limits.low_priority
    }

    pub fn read_meter(&self) -> Meter {
        let mut state = self.lock();
        let working = state.tasks_in_flight > 0;
        std::mem::replace(&mut state.meter, Meter { working, ..Meter::default() })
    }

    /// For work that one thread does by itself: waits for the rate to allow `bytes` more.
    pub fn pass(&self, bytes: u64) -> Result<(), Interrupted> {
        self.admit(bytes, &AtomicBool::new(false)).map(drop)
    }

    /// Waits until a task of `bytes` may start, or the job is interrupted or `abandoned`.
    pub(crate) fn admit(
        &self,
        bytes: u64,
        abandoned: &AtomicBool,
    ) -> Result<Admission<'_>, Interrupted> {
        let mut state = self.lock();
        loop {
            self.interrupt.check()?;
            if abandoned.load(Ordering::Relaxed) {
                return Err(Interrupted);
            }
            state.settle();
            state.meter.working = true;
            let delay = state.delay();
            if delay.is_none() && state.tasks_in_flight < state.limits.tasks_in_flight {
                break;
            }
            let timeout = delay.unwrap_or(POLL).min(POLL);
            let began = Instant::now();
            state = self.changed.wait_timeout(state, timeout).expect("no holder panics").0;
            state.meter.held += delay.map_or(Duration::ZERO, |_| began.elapsed());
        }
        state.debt_bytes += bytes as f64;
        state.tasks_in_flight += 1;
        Ok(Admission { pacer: self, bytes, low_priority: state.limits.low_priority })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
