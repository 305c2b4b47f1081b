//! Runs real threads one at a time, in a seeded order, and kills them.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use fastrand::Rng;

/// One pause in so many kills its thread alone.
const PAUSES_PER_DEATH: u32 = 150;

thread_local! {
    static ACTOR: RefCell<Option<(Arc<Mutex<Turns>>, usize)>> = const { RefCell::new(None) };
}

/// What a killed thread unwinds with.
struct Killed;

pub struct Turns {
    random: Rng,
    /// After that, every thread is killed.
    pauses_left: u32,
    /// Each living thread with its share of the turns. A small share makes a stalled writer.
    living: Vec<(usize, Thread, u32)>,
    running: Option<usize>,
}

impl Turns {
    pub fn new(mut random: Rng, most_pauses: u32) -> Self {
        Self { pauses_left: random.u32(..most_pauses), random, living: Vec::new(), running: None }
    }

    fn pass_on(&mut self) {
        let total: u32 = self.living.iter().map(|(.., share)| share).sum();
        let mut ticket = self.random.u32(..total.max(1));
        for (index, thread, share) in &self.living {
            if ticket < *share {
                self.running = Some(*index);
                return thread.unpark();
            }
            ticket -= share;
        }
    }
}

/// Returns when every actor has ended or been killed.
pub fn run_in_turns(turns: Turns, actors: Vec<Box<dyn FnOnce() + Send + '_>>) {
    let turns = &Arc::new(Mutex::new(turns));
    thread::scope(|scope| {
        let mut setup = turns.lock().unwrap();
        for (index, actor) in actors.into_iter().enumerate() {
            let handle = scope.spawn(move || {
                ACTOR.set(Some((Arc::clone(turns), index)));
                wait_for_turn(turns, index);
                let outcome = catch_unwind(AssertUnwindSafe(actor));
                let mut turns = turns.lock().unwrap();
                turns.living.retain(|(other, ..)| *other != index);
                turns.pass_on();
                drop(turns);
                if let Some(panic) = outcome.err().filter(|panic| !panic.is::<Killed>()) {
                    resume_unwind(panic);
                }
            });
            let share = [1, 30, 30][setup.random.usize(..3)];
            setup.living.push((index, handle.thread().clone(), share));
        }
        setup.pass_on();
    });
}

/// Lets other actors run, and may never return. Outside an actor it does nothing.
pub fn pause() {
    let Some((turns, index)) = ACTOR.with_borrow(Clone::clone) else { return };
    turns.lock().unwrap().pass_on();
    wait_for_turn(&turns, index);
    let mut turns = turns.lock().unwrap();
    let is_killed = turns.pauses_left == 0 || turns.random.u32(..PAUSES_PER_DEATH) == 0;
    turns.pauses_left = turns.pauses_left.saturating_sub(1);
    drop(turns);
    if is_killed {
        resume_unwind(Box::new(Killed));
    }
}

pub fn is_actor() -> bool {
    ACTOR.with_borrow(Option::is_some)
}

fn wait_for_turn(turns: &Mutex<Turns>, index: usize) {
    while turns.lock().unwrap().running != Some(index) {
        thread::park();
    }
}
