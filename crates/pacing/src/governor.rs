//! Runs a sensor and the controller beside a job.
//!
//! They have a thread each, so that a server which stops answering cannot stop the controller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use quietio::{Observer, Pacer};

use crate::host::CpuClock;
use crate::remote::Listener;
use crate::{Controller, Hold, Load, Poll, Reading, Report, Sensor, Settings, TICK};

/// An answer that is this much overdue counts as lost.
const PATIENCE: Duration = Duration::from_millis(400);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// While a small share of the CPUs holds the work back, watching closely would cost more than the work.
const RELAXED_REST: Duration = Duration::from_millis(500);

/// A job's handle on its pacing.
pub struct Governor {
    automatic: bool,
    watches: Sender<Watch>,
}

struct Watch {
    sensor: Box<dyn Sensor>,
    /// Dropped once the job may begin.
    measuring: Sender<()>,
}

impl Governor {
    /// Runs `job` with `pacer` under control.
    pub fn run<T>(
        settings: Settings,
        pacer: &Pacer,
        observer: &dyn Observer,
        job: impl FnOnce(&Governor) -> T,
    ) -> (T, Report) {
        let controller = Controller::new(settings);
        pacer.set_limits(controller.limits().0);
        let listener = Listener::open().inspect_err(|error| {
            observer.warn(&format!("`pgquiet pace` cannot reach this command: {error}"));
        });
        let (watches, requests) = unbounded();
        std::thread::scope(|scope| {
            let control =
                scope.spawn(|| control(controller, pacer, observer, listener.ok(), requests));
            let outcome = job(&Governor { automatic: settings.automatic, watches });
            (outcome, control.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    pub fn is_automatic(&self) -> bool {
        self.automatic
    }

    /// Steers by `sensor` from now on. On a busy server, it returns once it has measured what the
    /// server is like without us, so a job calls this before it causes any load.
    pub fn watch(&self, sensor: impl Sensor + 'static) {
        let (measuring, measured) = bounded(0);
        if self.automatic
            && self.watches.send(Watch { sensor: Box::new(sensor), measuring }).is_ok()
        {
            let _ = measured.recv();
        }
    }
}

/// A sensor on its thread, which ends soon after this is dropped.
struct Watching {
    polls: Receiver<Poll>,
    cancel: Option<Box<dyn FnOnce() + Send>>,
    load: Load,
    due: Instant,
    is_relaxed: Arc<AtomicBool>,
}

impl Watching {
    fn start(mut sensor: Box<dyn Sensor>) -> (Self, Option<Poll>) {
        let (sender, polls) = unbounded();
        let cancel = Some(sensor.canceller());
        let is_relaxed = Arc::<AtomicBool>::default();
        let may_relax = Arc::clone(&is_relaxed);
        std::thread::spawn(move || {
            loop {
                let lost =
                    Poll { load: Load::Unreachable, samples: Vec::new(), rest: RETRY_INTERVAL };
                let mut poll = sensor.poll().unwrap_or(lost);
                if may_relax.load(Ordering::Relaxed) {
                    poll.rest = poll.rest.max(RELAXED_REST);
                }
                let rest = poll.rest;
                if sender.send(poll).is_err() {
                    return;
                }
                std::thread::sleep(rest);
            }
        });
        let first = polls.recv_timeout(PATIENCE).ok();
        (
            Watching { polls, cancel, load: Load::Unresponsive, due: Instant::now(), is_relaxed },
            first,
        )
    }

    fn fill(&mut self, reading: &mut Reading, first: Option<Poll>) {
        for poll in first.into_iter().chain(self.polls.try_iter()) {
            (self.load, self.due) = (poll.load, Instant::now() + poll.rest);
            reading.samples.extend(poll.samples);
        }
        reading.load = if self.due.elapsed() > PATIENCE { Load::Unresponsive } else { self.load };
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        self.cancel.take().into_iter().for_each(|cancel| cancel());
    }
}

/// Returns when the job has ended.
fn control(
    mut controller: Controller,
    pacer: &Pacer,
    observer: &dyn Observer,
    listener: Option<Listener>,
    requests: Receiver<Watch>,
) -> Report {
    let (mut watching, mut waiting_job, mut shown) = (None, None, None);
    let (mut read_at, mut cpu_clock) = (Instant::now(), CpuClock::read());
    loop {
        let mut first_poll = None;
        match requests.recv_deadline(read_at + TICK) {
            Ok(Watch { sensor, measuring }) => {
                let started = Watching::start(sensor);
                (watching, first_poll, waiting_job) = (Some(started.0), started.1, Some(measuring));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return controller.report(),
        }
        if let Some(listener) = &listener {
            let _ = listener.serve(&mut controller.settings);
        }
        let earlier = std::mem::replace(&mut cpu_clock, CpuClock::read());
        let mut reading = Reading {
            elapsed: std::mem::replace(&mut read_at, Instant::now()).elapsed(),
            meter: pacer.read_meter(),
            load: Load::Active,
            samples: Vec::new(),
            cpu: cpu_clock.as_ref().zip(earlier).map(|(now, earlier)| now.since(&earlier)),
        };
        if let Some(watching) = &mut watching {
            watching.fill(&mut reading, first_poll);
        }
        let decision = controller.step(&reading);
        pacer.set_limits(decision.limits);
        if let Some(watching) = &watching {
            let is_relaxed =
                controller.settings.cpu_share < 1.0 && decision.hold == Some(Hold::BusyCpus);
            watching.is_relaxed.store(is_relaxed, Ordering::Relaxed);
        }
        if !controller.is_measuring() {
            drop(waiting_job.take());
        }
        if std::mem::replace(&mut shown, decision.hold) != decision.hold {
            observer.holding_back(decision.hold.map(|hold| hold.to_string()).as_deref());
        }
    }
}
