//! The order of writes that makes appends and releases durable, on any [`Device`].

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use crate::device::{Copied, Device, Source};
use crate::format::{EntryHeader, Epoch, Identity, State, salted_crc, span_of};
use crate::mutex::RobustMutex;
use crate::recovery::{Recovered, recover};
use crate::shared::Shared;
use crate::space::Space;
use crate::stats::Counters;
use crate::{Entry, Error, Position, Result, Tag};

pub struct Log {
    pub device: Box<dyn Device>,
    pub identity: Identity,
    path: PathBuf,
    epoch: Epoch,
    shared: Shared<Coordination>,
}

struct Coordination {
    space: Space,
    counters: Counters,
    is_poisoned: AtomicBool,
    releasing: RobustMutex,
    /// Of the last state known to be durable. If a releaser dies, the next writes the same block.
    sequence: AtomicU64,
}

impl Log {
    /// Recovers, and begins a new epoch. Nobody else may be writing.
    pub fn open(
        source: &impl Source,
        device: Box<dyn Device>,
        identity: Identity,
        path: &Path,
    ) -> Result<(Self, Vec<Entry>)> {
        let Recovered { entries, evidence, next_state } = recover(source, &identity, path)?;
        // A killed process may have left an entry or a state that can be read but is not durable.
        device.adopt(&evidence).map_err(Error::io("sync", path))?;
        let shared = Coordination::new(&identity, &next_state).map_err(Error::io("open", path))?;
        let log = Self { device, identity, path: path.to_owned(), epoch: next_state.epoch, shared };
        log.store_state(&next_state, "open")?;
        Ok((log, entries))
    }

    pub fn space(&self) -> &Space {
        &self.shared.space
    }

    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    pub fn append(&self, tag: Tag, payload: &[u8]) -> Result<Option<Position>> {
        const ACTION: &str = "append to";
        let (length, largest) = (payload.len(), self.identity.largest_entry());
        if length > largest {
            return Err(Error::EntryTooLong { path: self.path.clone(), length, largest });
        }
        self.refuse_if_poisoned(ACTION)?;
        let unit_bytes = self.device.medium().unit_bytes();
        let span_bytes = span_of(length, unit_bytes);
        let Some(reservation) = self.space().reserve(span_bytes, unit_bytes) else {
            self.counters().count_full();
            return Ok(None);
        };

        let started_at = Instant::now();
        let header = EntryHeader {
            position: reservation.position,
            epoch: self.epoch,
            tag,
            payload_bytes: length as u32,
            span_bytes: span_bytes as u32,
            payload_crc: salted_crc(self.identity.salt, payload),
        };
        let offset = self.identity.offset_of(header.position);
        let copied = self.device.copy(offset, &header.encode(self.identity.salt), payload);
        let copied_at = Instant::now();
        self.persist(copied, ACTION)?;
        self.counters().count_entry(length, copied_at - started_at, copied_at.elapsed());
        Ok(Some(Position(header.end())))
    }

    pub fn release(&self, Position(position): Position) -> Result<()> {
        const ACTION: &str = "release space in";
        let _held = self.shared.releasing.lock().map_err(Error::io(ACTION, &self.path))?;
        self.refuse_if_poisoned(ACTION)?;
        let end = self.space().end();
        if position > end {
            return Err(Error::PastTheEnd { path: self.path.clone(), position, end });
        }
        if position > self.space().released() {
            let sequence = self.shared.sequence.load(SeqCst) + 1;
            self.store_state(&State { sequence, epoch: self.epoch, released: position }, ACTION)?;
            self.shared.sequence.store(sequence, SeqCst);
            self.space().release(position);
        }
        Ok(())
    }

    fn store_state(&self, state: &State, action: &'static str) -> Result<()> {
        let copied = self.device.copy(state.offset(), &state.encode(self.identity.salt), &[]);
        self.persist(copied, action)
    }

    fn persist(&self, copied: Copied, action: &'static str) -> Result<()> {
        if let Err(cause) = self.device.persist(copied) {
            self.shared.is_poisoned.store(true, SeqCst);
            return Err(Error::io(action, &self.path)(cause));
        }
        // Another writer's failed flush may have covered these bytes too.
        self.refuse_if_poisoned(action)
    }

    fn refuse_if_poisoned(&self, action: &'static str) -> Result<()> {
        if self.shared.is_poisoned.load(SeqCst) {
            return Err(Error::Poisoned { action, path: self.path.clone() });
        }
        Ok(())
    }
}

impl Coordination {
    fn new(identity: &Identity, state: &State) -> io::Result<Shared<Self>> {
        let shared = Shared::new(Self {
            space: Space::new(identity.capacity(), state.released, state.epoch.start),
            counters: Counters::default(),
            is_poisoned: false.into(),
            releasing: RobustMutex::new(),
            sequence: state.sequence.into(),
        })?;
        // SAFETY: nobody else has the value yet, and a shared value never moves.
        unsafe {
            shared.space.share()?;
            shared.releasing.share()?;
        }
        Ok(shared)
    }
}
