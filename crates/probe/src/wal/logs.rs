//! The files of every design, and a writer for each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use quietio::{Buffer, Interrupt};
use ring::{Medium, RECORD_BYTES, Ring};

use super::group_commit::GroupCommit;
use super::run::{Appender, Race, Run, Times};
use super::segments::{Cursor, Segments};
use super::{Design, Setup, span_on_disk};
use crate::workspace::Workspace;
use crate::{Error, PAGE_BYTES, Result, files};

/// Segment size, and whether it is for direct writes, which would first have to evict cached pages.
type SetKey = (u64, bool);

fn key_of(setup: &Setup) -> Option<SetKey> {
    Some((setup.segment_bytes?, setup.design == Design::Direct))
}

/// How many logs these setups need.
pub fn count(setups: &[Setup]) -> usize {
    setups.iter().map(key_of).collect::<BTreeSet<_>>().len()
}

pub struct Logs<'run> {
    pub medium: Medium,
    workspace: &'run Workspace,
    log_bytes: u64,
    sets: BTreeMap<SetKey, Segments>,
    ring: Option<Ring>,
    noise: Buffer,
    interrupt: &'run Interrupt,
}

impl<'run> Logs<'run> {
    pub fn new(
        workspace: &'run Workspace,
        log_bytes: u64,
        seed: u64,
        interrupt: &'run Interrupt,
    ) -> Result<Self> {
        let (noise, path) = (files::noise(seed), workspace.join("medium"));
        files::fill(&path, PAGE_BYTES, &noise, interrupt)?;
        let mapped = files::open(&path, 0).and_then(|file| ring::map_persistent(&file, PAGE_BYTES));
        let medium = match mapped.map_err(Error::io("map", &path))? {
            Some(memory) => memory.medium(),
            None => Medium::BlockDevice,
        };
        Ok(Logs {
            medium,
            workspace,
            log_bytes,
            sets: BTreeMap::new(),
            ring: None,
            noise,
            interrupt,
        })
    }

    pub fn allow_direct_io(&self) -> Result<bool> {
        files::allows_direct_io(&self.workspace.join("direct"), &self.noise)
    }

    pub fn ring_map_ms(&self) -> Option<f64> {
        let map = self.ring.as_ref()?.stats().map;
        (map.count > 0).then_some(map.nanoseconds as f64 / 1e6)
    }

    /// Makes a setup's log, unless an earlier one has.
    pub fn prepare(&mut self, setup: &Setup) -> Result<()> {
        match key_of(setup) {
            None if self.ring.is_none() => {
                self.ring = Some(Ring::open(&self.workspace.join("ring"), self.log_bytes)?.0);
            }
            Some(key @ (segment_bytes, is_direct)) if !self.sets.contains_key(&key) => {
                let name = |index| format!("segment-{}-{index}", self.sets.len());
                let indexes = 0..self.log_bytes / segment_bytes;
                let paths: Vec<_> = indexes.map(|it| self.workspace.join(&name(it))).collect();
                for path in &paths {
                    files::fill(path, segment_bytes, &self.noise, self.interrupt)?;
                    if !is_direct {
                        files::warm(path, self.interrupt)?;
                    }
                }
                self.sets.insert(key, Segments { paths, segment_bytes });
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends after `time`, or before the log would wrap or the disk be given more than its size.
    pub fn run(&self, setup: &Setup, time: Duration) -> Result<Run> {
        let Setup { design, record_bytes, writers, .. } = *setup;
        let record = &self.noise[..record_bytes as usize];
        let takes_lines =
            self.medium == Medium::PersistentMemory && (design.maps_segments() || design.is_ring());
        let span_bytes = if takes_lines { record_bytes } else { span_on_disk(record_bytes) };
        let race = |room_bytes: u64| Race {
            writers,
            most_records: room_bytes / span_bytes,
            time,
            interrupt: self.interrupt,
        };
        let Some(key) = key_of(setup) else {
            let ring = self.ring.as_ref().expect("it was prepared");
            // An entry never wraps, which can waste the room of one.
            let race = race(ring.capacity() - span_bytes);
            return race_on_ring(&race, ring, record, design == Design::RingLocked);
        };
        let segments = &self.sets[&key];
        let order = match design {
            Design::Mapped => Order::Reserved(AtomicU64::new(0)),
            _ => Order::Buffered(GroupCommit::new(writers as u64 * record_bytes)),
        };
        let writer = || {
            let cursor = Cursor::new(segments, design, self.medium);
            SegmentWriter { cursor, order: &order, record }
        };
        race(segments.paths.len() as u64 * segments.segment_bytes).run(writer, Times::default)
    }
}

/// How a record gets its place in the segments.
enum Order {
    /// The end of the log.
    Reserved(AtomicU64),
    Buffered(GroupCommit),
}

struct SegmentWriter<'run> {
    cursor: Cursor<'run>,
    order: &'run Order,
    record: &'run [u8],
}

impl Appender for SegmentWriter<'_> {
    fn append(&mut self) -> Result<()> {
        match self.order {
            Order::Buffered(buffer) => buffer.append(self.record, &mut self.cursor),
            Order::Reserved(end) => {
                let position = end.fetch_add(self.record.len() as u64, Ordering::Relaxed);
                self.cursor.store(position, self.record)
            }
        }
    }

    fn times(&self) -> Times {
        self.cursor.times
    }
}

struct RingWriter<'run> {
    ring: &'run Ring,
    /// Held for all of an append, since on persistent memory the copy is most of the flush.
    lock: Option<&'run Mutex<()>>,
    payload: &'run [u8],
}

impl Appender for RingWriter<'_> {
    fn append(&mut self) -> Result<()> {
        let _held = self.lock.map(|lock| lock.lock().expect("no holder panics"));
        self.ring.append([0, 0], self.payload)?.expect("a run ends before the ring is full");
        Ok(())
    }

    fn times(&self) -> Times {
        Times::default()
    }
}

fn race_on_ring(race: &Race, ring: &Ring, record: &[u8], is_locked: bool) -> Result<Run> {
    ring.release(ring.end())?;
    let (before, lock) = (ring.stats(), Mutex::new(()));
    // The ring's header counts as part of the record, so that all designs store as much.
    let writer =
        || RingWriter { ring, lock: is_locked.then_some(&lock), payload: &record[RECORD_BYTES..] };
    race.run(writer, || {
        let after = ring.stats();
        Times {
            map: Duration::ZERO,
            copy: Duration::from_nanos(after.copy.nanoseconds - before.copy.nanoseconds),
            persist: Duration::from_nanos(after.persist.nanoseconds - before.persist.nanoseconds),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    /// The records are of a size that divides neither a page nor a segment.
    #[test]
    fn every_design_stores_every_record_whole_and_in_its_place() {
        let (interrupt, record_bytes) = (Interrupt::default(), 65_536 + 768);
        for design in Design::ALL {
            let workspace = Workspace::inside(&std::env::temp_dir()).unwrap();
            let mut logs = Logs::new(&workspace, 3 * MIB, 1, &interrupt).unwrap();
            let segment_bytes = (!design.is_ring()).then_some(MIB);
            let setup = Setup { design, segment_bytes, record_bytes, writers: 5 };
            logs.prepare(&setup).unwrap();
            logs.noise = files::noise(2);
            let appends = logs.run(&setup, Duration::MAX).unwrap().append.count as usize;
            assert!(appends as u64 * record_bytes > 2 * MIB, "{design:?} made {appends}");

            let mut record = &logs.noise[..record_bytes as usize];
            let stored: Vec<u8> = match key_of(&setup) {
                Some(key) => {
                    logs.sets[&key].paths.iter().flat_map(|it| std::fs::read(it).unwrap()).collect()
                }
                None => {
                    record = &record[RECORD_BYTES..];
                    let entries = ring::read(&workspace.join("ring")).unwrap().entries;
                    entries.into_iter().flat_map(|entry| entry.bytes).collect()
                }
            };
            assert!(stored.starts_with(&record.repeat(appends)), "{design:?}");
        }
    }
}
