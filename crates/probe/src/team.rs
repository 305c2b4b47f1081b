//! Threads that start together.

use std::sync::RwLock;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use crate::Result;

/// Each member's outcome, and the time from the start until the last one ended.
pub fn together<T: Send>(
    members: usize,
    work: impl Fn(usize, Instant) -> Result<T> + Sync,
) -> Result<(Vec<T>, Duration)> {
    let gate = RwLock::new(Instant::now());
    std::thread::scope(|scope| {
        let mut closed = gate.write().expect("nobody else has it yet");
        let (gate, work) = (&gate, &work);
        let take_part = move |member| {
            let start = *gate.read().expect("all threads could start");
            (work(member, start), start.elapsed())
        };
        let threads: Vec<_> =
            (0..members).map(|member| scope.spawn(move || take_part(member))).collect();
        *closed = Instant::now();
        drop(closed);
        let (outcomes, times): (Vec<_>, Vec<_>) = threads.into_iter().map(join).unzip();
        Ok((
            outcomes.into_iter().collect::<Result<_>>()?,
            times.into_iter().max().unwrap_or_default(),
        ))
    })
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
