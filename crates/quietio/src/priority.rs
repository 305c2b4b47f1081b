//! Low CPU priority for computing, and only for that.
//!
//! A thread that reads or writes holds locks that the database needs too, such as an inode's. If
//! it could be starved, so could the database. So each worker keeps its priority, and hands its
//! compressing and hashing to a companion thread that runs only when the CPU is otherwise idle.
//!
//! Priority ranks only within a cgroup or session, and each backend is a session of its own. Across
//! those, a backend that wakes up would wait for the next timer tick, up to 4 ms. So the companion
//! also offers the CPU after every small step.

use std::cell::{Cell, OnceCell};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// A zstd block, which takes about 0.2 ms at level 1.
const STEP_BYTES: usize = 128 << 10;

thread_local! {
    static IS_COMPANION: Cell<bool> = const { Cell::new(false) };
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

/// Cuts up the input of work that runs [`at_low_priority`], and yields before each part. Anywhere
/// else the input stays whole.
pub fn in_steps(input: &[u8]) -> impl ExactSizeIterator<Item = &[u8]> {
    let is_low = IS_COMPANION.get();
    let steps = input.chunks(if is_low { STEP_BYTES } else { usize::MAX });
    steps.inspect(move |_| {
        if is_low {
            std::thread::yield_now();
        }
    })
}

fn run_only_when_idle() {
    IS_COMPANION.set(true);
    // SAFETY: sched_param is plain integers, for which zero is valid, and it outlives the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}
