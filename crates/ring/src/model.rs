//! The real log on simulated media, through kills and power cuts.
//!
//! A seed decides everything, including the order of the threads. `PGQUIET_TEST_SEEDS` raises the
//! number of seeds.

mod medium;
mod turns;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use self::medium::{Simulated, Storage};
use self::turns::{Turns, pause, run_in_turns};
use crate::format::{BLOCK_BYTES, DATA_OFFSET, Identity, RECORD_BYTES};
use crate::log::Log;
use crate::{Entry, Error, Medium, Position, RingId, Tag};

const DEFAULT_SEEDS: u64 = 150;
const OPENINGS: usize = 25;
const WRITERS: usize = 3;

#[test]
fn persistent_memory_keeps_what_was_acknowledged_and_invents_nothing() {
    simulate(2, &[Medium::PersistentMemory]);
}

#[test]
fn a_block_device_keeps_what_was_acknowledged_and_invents_nothing() {
    simulate(12, &[Medium::BlockDevice]);
}

#[test]
fn a_ring_moved_between_media_keeps_what_was_acknowledged_and_invents_nothing() {
    simulate(8, &[Medium::PersistentMemory, Medium::BlockDevice]);
}

#[test]
fn a_torn_entry_that_a_later_opening_completes_stays_lost() {
    let identity = identity(2, 1);
    let storage = Storage::new(&identity, 1);
    let open = || open(&storage, Medium::PersistentMemory, identity).unwrap();
    let first_word = DATA_OFFSET as usize + 256;
    open().0.append([1, 1], b"first").unwrap();
    open().0.append([2, 2], b"torn").unwrap();
    storage.lock().unwrap().overwrite(first_word, &[0; 8]);

    let (log, found) = open();
    assert_eq!(found.len(), 1);
    // All that survives of this opening's entry in the same place.
    storage.lock().unwrap().overwrite(first_word, &log.space().end().to_le_bytes());
    for _ in 0..3 {
        assert_eq!(open().1, found);
    }
}

/// What the callers of the log know.
#[derive(Default)]
struct Ledger {
    /// Appends since the last opening that did not return.
    in_doubt: BTreeMap<Tag, Vec<u8>>,
    /// Entries that an append or an opening returned, each with its start.
    promised: BTreeMap<Tag, (u64, Entry)>,
    surely_released: u64,
    perhaps_released: u64,
    appends: u64,
}

impl Ledger {
    fn check(&mut self, found: &[Entry], starts: &BTreeMap<Tag, u64>) {
        assert!(found.is_sorted_by(|earlier, later| earlier.end < later.end), "out of order");
        for entry in found {
            let is_real = match self.promised.get(&entry.tag) {
                Some((_, promised)) => promised == entry,
                None => self.in_doubt.get(&entry.tag) == Some(&entry.bytes),
            };
            assert!(is_real, "{:?} is invented, altered or back from the dead", entry.tag);
            assert!(starts[&entry.tag] >= self.surely_released, "{:?} is released", entry.tag);
        }
        for (tag, (start, entry)) in &self.promised {
            assert!(*start < self.perhaps_released || found.contains(entry), "{tag:?} is lost");
        }
        // Whatever is missing now must stay so.
        self.in_doubt.clear();
        let promise = |entry: &Entry| (entry.tag, (starts[&entry.tag], entry.clone()));
        self.promised = found.iter().map(promise).collect();
    }
}

fn identity(data_blocks: u64, salt: u64) -> Identity {
    Identity { id: RingId([0; 16]), file_bytes: DATA_OFFSET + data_blocks * BLOCK_BYTES, salt }
}

fn open(
    storage: &Arc<Mutex<Storage>>,
    medium: Medium,
    identity: Identity,
) -> crate::Result<(Log, Vec<Entry>)> {
    let device = Simulated { storage: Arc::clone(storage), medium };
    Log::open(&device, Box::new(device.clone()), identity, Path::new("model"))
}

fn simulate(data_blocks: u64, media: &[Medium]) {
    let seeds = std::env::var("PGQUIET_TEST_SEEDS").map_or(DEFAULT_SEEDS, |n| n.parse().unwrap());
    let mut laps = 0;
    for seed in 0..seeds {
        let outcome = std::panic::catch_unwind(|| live(seed, identity(data_blocks, seed), media));
        laps += outcome.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
    assert!(laps > 5 * seeds, "only {laps} laps were run");
}

/// Runs one ring through its openings, and returns how many laps it made.
fn live(seed: u64, identity: Identity, media: &[Medium]) -> u64 {
    let mut random = Rng::with_seed(seed);
    let storage = Storage::new(&identity, random.u64(..));
    let ledger = Mutex::new(Ledger::default());
    let mut medium = media[0];
    let mut end = 0;
    for _ in 0..OPENINGS {
        let opened = Mutex::new(None);
        let opener = || match open(&storage, medium, identity) {
            Ok(log_and_entries) => *opened.lock().unwrap() = Some(log_and_entries),
            Err(error) => assert!(matches!(error, Error::Io { .. }), "{error}"),
        };
        run_in_turns(Turns::new(random.fork(), 20), vec![Box::new(opener)]);
        if let Some((log, found)) = opened.into_inner().unwrap() {
            let mut known = ledger.lock().unwrap();
            known.check(&found, &storage.lock().unwrap().starts);
            assert!(log.space().released() <= known.perhaps_released, "released too much");
            known.surely_released = log.space().released();
            known.perhaps_released = log.space().released();
            drop(known);

            let (log, ledger, storage) = (&log, &ledger, &*storage);
            // Two releasers would block on a real mutex, so the only one also appends.
            let actors = (0..=WRITERS).map(|index| {
                let mut random = random.fork();
                Box::new(move || {
                    loop {
                        pause();
                        let outcome = if index == 0 && random.u8(..4) > 0 {
                            release(log, ledger, &mut random)
                        } else {
                            append(log, ledger, storage, &mut random)
                        };
                        if outcome.is_err() {
                            assert!(storage.lock().unwrap().has_failed, "{outcome:?}");
                            return;
                        }
                    }
                }) as Box<dyn FnOnce() + Send>
            });
            let actors = actors.collect();
            run_in_turns(Turns::new(random.fork(), 250), actors);
            end = log.space().end();
        }
        // Otherwise only the processes died, and what they left unpersisted is still at risk.
        if random.u8(..3) > 0 {
            storage.lock().unwrap().cut_power();
            medium = media[random.usize(..media.len())];
        }
    }
    end / identity.capacity()
}

fn append(
    log: &Log,
    ledger: &Mutex<Ledger>,
    storage: &Mutex<Storage>,
    random: &mut Rng,
) -> crate::Result<()> {
    let mut bytes = vec![0; random.usize(..=log.identity.largest_entry()) >> random.u32(..8)];
    match random.u8(..4) {
        // Zeros are often there already, so such an entry is whole after few of its stores.
        0 => {}
        // Real entries of this ring, aligned so that the search will meet them.
        1 => {
            let storage = storage.lock().unwrap();
            let lines = (storage.visible.len() - bytes.len() - RECORD_BYTES) / 256;
            let source = &storage.visible[random.usize(..lines) * 256 + RECORD_BYTES..];
            bytes = source[..bytes.len()].to_vec();
        }
        _ => random.fill(&mut bytes),
    }
    let tag = {
        let mut ledger = ledger.lock().unwrap();
        ledger.appends += 1;
        let tag = [ledger.appends, random.u64(..)];
        ledger.in_doubt.insert(tag, bytes.clone());
        tag
    };
    let end = log.append(tag, &bytes)?;
    let mut ledger = ledger.lock().unwrap();
    ledger.in_doubt.remove(&tag);
    if let Some(end) = end {
        let start = storage.lock().unwrap().starts[&tag];
        ledger.promised.insert(tag, (start, Entry { tag, bytes, end }));
    }
    Ok(())
}

fn release(log: &Log, ledger: &Mutex<Ledger>, random: &mut Rng) -> crate::Result<()> {
    let position = {
        let mut ledger = ledger.lock().unwrap();
        let ends = ledger.promised.values().map(|(_, entry)| entry.end.0);
        let mut ends: Vec<_> = ends.filter(|&end| end > ledger.surely_released).collect();
        ends.push(log.space().end());
        let position = ends[random.usize(..ends.len())];
        ledger.perhaps_released = ledger.perhaps_released.max(position);
        position
    };
    log.release(Position(position))?;
    ledger.lock().unwrap().surely_released = position;
    Ok(())
}
