//! Runs tasks on worker threads and hands back their results in order.
//!
//! One thread makes tasks and admits them through the pacer, the workers run them, and the calling
//! thread consumes the results. Few tasks are between those two ends at once, which bounds memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::interrupt::SetOnDrop;
use crate::pacer::Admission;
use crate::{BufferPool, Interrupted, Pacer, Topology};

pub const MAX_JOBS: usize = 256;

/// Twice the CPUs, so that some workers compute while others wait for the disk. The cap keeps
/// default memory use the same on any machine.
pub fn default_jobs() -> usize {
    (2 * std::thread::available_parallelism().map_or(1, usize::from)).clamp(4, 16)
}

/// Tasks in flight hold their files open, and the usual soft limit is only 1,024.
pub fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

pub struct Crew {
    pub jobs: usize,
    pub topology: Topology,
    pub pacer: Arc<Pacer>,
}

struct Assignment<'pacer, Task, Outcome> {
    task: Task,
    admission: Admission<'pacer>,
    reply: Sender<Outcome>,
}

impl Crew {
    pub fn new(jobs: usize, pacer: Arc<Pacer>) -> Self {
        Crew { jobs, topology: Topology::of_this_machine(), pacer }
    }

    /// Each task comes with the bytes that it will move. `equip` makes a worker's private state.
    /// The first error in task order ends the run.
    pub fn run<Task: Send, State, Output: Send, Error: Send + From<Interrupted>>(
        &self,
        tasks: impl Iterator<Item = Result<(Task, u64), Error>> + Send,
        equip: impl Fn(BufferPool) -> State + Sync,
        work: impl Fn(&mut State, Task) -> Result<Output, Error> + Sync,
        mut consume: impl FnMut(Output) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let in_flight = 2 * self.jobs + 8;
        let pools: Vec<_> = (0..self.topology.node_count())
            .map(|_| BufferPool::new(in_flight / self.topology.node_count() + 2))
            .collect();
        let placement = self.topology.place(self.jobs);
        let abandoned = AtomicBool::new(false);

        let serve = |node: usize, queue: Receiver<Assignment<'_, Task, Result<Output, Error>>>| {
            self.topology.pin_this_thread(node);
            let mut state = None;
            for Assignment { task, admission, reply } in queue {
                if !abandoned.load(Ordering::Relaxed) {
                    let state = state.get_or_insert_with(|| equip(pools[node].clone()));
                    let _ = reply.send(work(state, task));
                }
                drop(admission);
            }
        };

        std::thread::scope(|scope| {
            // A thread cannot take back a priority that it gave up, so each priority has its own.
            let [normal, low] = [false, true].map(|low_priority| {
                let (sender, queue) = unbounded();
                for &node in &placement {
                    let queue = queue.clone();
                    scope.spawn(move || {
                        if low_priority {
                            run_only_when_idle();
                        }
                        serve(node, queue);
                    });
                }
                sender
            });
            let (in_order, replies) = bounded(in_flight);
            let abandoned = &abandoned;
            scope.spawn(move || {
                for task in tasks {
                    let (reply, outcome) = bounded(1);
                    if in_order.send(outcome).is_err() {
                        return;
                    }
                    match task
                        .and_then(|(task, bytes)| Ok((task, self.pacer.admit(bytes, abandoned)?)))
                    {
                        Ok((task, admission)) => {
                            let queue = if admission.low_priority { &low } else { &normal };
                            let _ = queue.send(Assignment { task, admission, reply });
                        }
                        Err(error) => return drop(reply.send(Err(error))),
                    }
                }
            });
            let _stop_the_others = SetOnDrop(abandoned);
            // A reply goes missing only when its thread panicked, and the scope passes that on.
            replies
                .into_iter()
                .try_for_each(|outcome| consume(outcome.recv().map_err(|_| Interrupted)??))
        })
    }
}

/// Any other thread that wakes up then takes the CPU from this one at once.
fn run_only_when_idle() {
    // SAFETY: sched_param is plain integers, for which zero is valid, and it outlives the call.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
}
