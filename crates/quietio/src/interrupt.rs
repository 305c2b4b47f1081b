//! A request to stop, which every wait and every task boundary honours.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest that a wait goes without looking at the flag. A signal handler can only set a
/// flag; it cannot wake a condition variable.
pub(crate) const POLL: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Default)]
pub struct Interrupt(Arc<AtomicBool>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupt {
    /// The flag itself, for signal handlers and for crates that do not know this one.
    pub fn flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.0)
    }

    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<(), Interrupted> {
        if self.0.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
    }

    /// Runs one of several parts of a job, and interrupts the others if it fails or panics.
    pub fn raise_if_failed<T, E>(&self, part: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let failed = SetOnDrop(&self.0);
        part().inspect(|_| std::mem::forget(failed))
    }

    pub fn sleep(&self, duration: Duration) -> Result<(), Interrupted> {
        let end = Instant::now() + duration;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.check()?;
            std::thread::sleep(left.min(POLL));
        }
        self.check()
    }
}

pub(crate) struct SetOnDrop<'flag>(pub &'flag AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
