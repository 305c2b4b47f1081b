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
    /// Tasks that workers may have in hand at once.
    pub running_tasks: usize,
    pub window_bytes: u64,
    pub flush_device: bool,
    pub low_priority: bool,
}

impl Limits {
    pub const UNPACED: Limits = Limits {
        bytes_per_second: None,
        running_tasks: usize::MAX,
        window_bytes: 8 << 20,
        flush_device: false,
        low_priority: false,
    };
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
    running_tasks: usize,
}

impl State {
    fn settle(&mut self) {
        let elapsed = std::mem::replace(&mut self.settled_at, Instant::now()).elapsed();
        self.debt_bytes = self.limits.bytes_per_second.map_or(0.0, |rate| {
            (self.debt_bytes - rate as f64 * elapsed.as_secs_f64())
                .max(-(rate as f64) * BURST.as_secs_f64())
        });
    }

    /// How long to wait before asking again, or nothing if a task may start.
    fn delay(&self) -> Option<Duration> {
        match self.limits.bytes_per_second {
            Some(0) => Some(POLL),
            Some(rate) if self.debt_bytes > 0.0 => {
                Some(Duration::from_secs_f64(self.debt_bytes / rate as f64))
            }
            _ => (self.running_tasks >= self.limits.running_tasks).then_some(POLL),
        }
    }
}

/// Leave for one task to run. Dropping it tells the pacer that the task is done.
pub(crate) struct Admission<'pacer> {
    pacer: &'pacer Pacer,
    pub low_priority: bool,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.pacer.lock().running_tasks -= 1;
        self.pacer.changed.notify_all();
    }
}

impl Pacer {
    pub fn new(limits: Limits, interrupt: Interrupt) -> Self {
        let state = State { limits, debt_bytes: 0.0, settled_at: Instant::now(), running_tasks: 0 };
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
            let Some(delay) = state.delay() else { break };
            state = self.changed.wait_timeout(state, delay.min(POLL)).expect("no holder panics").0;
        }
        state.debt_bytes += bytes as f64;
        state.running_tasks += 1;
        Ok(Admission { pacer: self, low_priority: state.limits.low_priority })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
