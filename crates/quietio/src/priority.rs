//! Low CPU priority for computing, and only for that.
//!
//! A thread that reads or writes holds locks that the database needs too, such as an inode's. If
//! it could be starved, so could the database. So each worker keeps its priority, and hands its
//! compressing and hashing to a companion thread that runs only when the CPU is otherwise idle.

use std::cell::{Cell, OnceCell};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

thread_local! {
    static LOWERED: Cell<bool> = const { Cell::new(false) };
    /// It inherits its worker's NUMA node.
    static COMPANION: OnceCell<Option<ThreadPool>> = const { OnceCell::new() };
}

/// Says what [`at_low_priority`] does during `body`.
pub(crate) fn computing_low<T>(lowered: bool, body: impl FnOnce() -> T) -> T {
    let before = LOWERED.replace(lowered);
    let outcome = body();
    LOWERED.set(before);
    outcome
}

/// Runs `compute` at low priority if this is part of a task that the pacer wants so, and
/// otherwise just runs it. It must take no lock and do no I/O.
pub fn at_low_priority<T: Send>(compute: impl FnOnce() -> T + Send) -> T {
    if !LOWERED.get() {
        return compute();
    }
    let start = || {
        ThreadPoolBuilder::new().num_threads(1).start_handler(|_| run_only_when_idle()).build().ok()
    };
    COMPANION.with(|companion| match companion.get_or_init(start) {
        Some(companion) => companion.install(compute),
        None => compute(),
    })
}

fn run_only_when_idle() {
    // SAFETY: sched_param is plain integers, for which zero is valid, and it outlives the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}
