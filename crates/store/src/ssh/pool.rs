//! Spreads requests over a few ssh sessions, and sends a request again if its session is lost.
//!
//! OpenSSH lets a session have 2 MiB in transit, so on a long link one session cannot fill the line.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quietio::{Interrupt, Wait};

use super::connection::Connection;
use super::{SshUrl, command};

const SESSIONS: usize = 4;
/// Another session is opened once each has this many bytes to move.
const BUSY_BYTES: u64 = 1 << 20;
const BACKOFF: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(5)];

pub(super) struct Pool {
    pub address: SshUrl,
    words: Vec<String>,
    interrupt: Interrupt,
    slots: [Arc<Slot>; SESSIONS],
    has_connected: AtomicBool,
}

#[derive(Default)]
struct Slot {
    connection: Mutex<Option<Arc<Connection>>>,
    bytes: AtomicU64,
}

/// A session, counted as busy with some bytes until this is dropped.
pub(super) struct Session {
    pub connection: Arc<Connection>,
    pub load: Load,
}

pub(super) struct Load(Arc<Slot>, u64);

impl Drop for Load {
    fn drop(&mut self) {
        self.0.bytes.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Pool {
    pub fn new(address: SshUrl, words: Vec<String>, interrupt: Interrupt) -> Self {
        Pool { address, words, interrupt, slots: Default::default(), has_connected: false.into() }
    }

    /// Chooses a session for a request that moves `bytes`, and opens it if need be.
    pub fn session(&self, bytes: u64) -> io::Result<Session> {
        let busy = |slot: &&Arc<Slot>| slot.bytes.load(Ordering::Relaxed).max(BUSY_BYTES);
        let slot = self.slots.iter().min_by_key(busy).expect("there are sessions");
        // The far end may limit the number of sessions.
        self.session_in(slot, bytes).or_else(|error| match Arc::ptr_eq(slot, &self.slots[0]) {
            true => Err(error),
            false => self.session_in(&self.slots[0], bytes),
        })
    }

    fn session_in(&self, slot: &Arc<Slot>, bytes: u64) -> io::Result<Session> {
        slot.bytes.fetch_add(bytes, Ordering::Relaxed);
        let (load, mut known) = (Load(Arc::clone(slot), bytes), slot.connection.lock());
        let connection = match known.take().filter(|it| !it.is_lost()) {
            Some(connection) => connection,
            None => Arc::new(Connection::open(command::command(&self.words), &self.address.path)?),
        };
        self.has_connected.store(true, Ordering::Relaxed);
        Ok(Session { connection: Arc::clone(known.insert(connection)), load })
    }

    /// Calls `attempt` until it does not return `None`, which means that its session was lost.
    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
        let _wait = Wait::begin(format!(
            "{} to complete a request, which is retried if the link is cut",
            self.address.base_url()
        ));
        let (mut first_failure, mut backoff) = (None, BACKOFF[0]);
        loop {
            let error = match attempt() {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => io::Error::other("the ssh connection was lost"),
                // A first login is not repeated, since a host may ban an address whose logins fail.
                Err(error)
                    if error.kind() == ErrorKind::ConnectionAborted
                        && self.has_connected.load(Ordering::Relaxed) =>
                {
                    error
                }
                Err(error) => return Err(error),
            };
            // A Ctrl-C also ends ssh, so one more try lets an interrupted command give up its lease.
            let is_first = first_failure.is_none();
            let is_late = first_failure.get_or_insert_with(Instant::now).elapsed()
                >= self.address.retry_timeout();
            if is_late || (self.interrupt.sleep(backoff).is_err() && !is_first) {
                return Err(error);
            }
            backoff = BACKOFF[1].min(2 * backoff);
        }
    }
}
