//! Which writer may write where.
//!
//! Space is reused only when it is released and no living writer can still touch it. The second
//! condition matters because a release may pass a stalled writer, which on waking would overwrite
//! an entry of the next lap. So each writer takes a seat, and shows there where it writes.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::mutex::{Held, RobustMutex};

/// More appends than this at one moment wait for each other.
const SEATS: usize = 256;
const NOT_WRITING: u64 = u64::MAX;

/// Always `reusable <= released <= end <= reusable + capacity`, and none of them ever falls.
pub struct Space {
    capacity: u64,
    end: AtomicU64,
    released: AtomicU64,
    /// Brought up to date only when room runs out.
    reusable: AtomicU64,
    seats: [Seat; SEATS],
}

#[repr(align(64))]
struct Seat {
    /// Only its holder ever needs it, so it delays nobody.
    occupied: RobustMutex,
    /// The occupant writes nothing before this position.
    writing_from: AtomicU64,
}

/// The right to write at `position`, until dropped.
pub struct Reservation<'a> {
    pub position: u64,
    seat: &'a Seat,
    _held: Held<'a>,
}

impl Space {
    pub fn new(capacity: u64, released: u64, end: u64) -> Self {
        let seat = |_| Seat { occupied: RobustMutex::new(), writing_from: NOT_WRITING.into() };
        Self {
            capacity,
            end: end.into(),
            released: released.into(),
            reusable: released.into(),
            seats: std::array::from_fn(seat),
        }
    }

    /// # Safety
    /// As for [`RobustMutex::share`].
    pub unsafe fn share(&self) -> io::Result<()> {
        // SAFETY: the caller's promise covers every seat.
        self.seats.iter().try_for_each(|seat| unsafe { seat.occupied.share() })
    }

    pub fn end(&self) -> u64 {
        self.end.load(SeqCst)
    }

    pub fn released(&self) -> u64 {
        self.released.load(SeqCst)
    }

    /// The position must already be durable as released.
    pub fn release(&self, position: u64) {
        self.released.fetch_max(position, SeqCst);
    }

    /// `None` if the ring is full.
    pub fn reserve(&self, span_bytes: u64, unit_bytes: u64) -> Option<Reservation<'_>> {
        let mut reservation = self.take_seat((self.end() / unit_bytes) as usize % SEATS);
        loop {
            let end = self.end();
            // Before the exchange, so that whoever sees the new end sees this too.
            reservation.seat.writing_from.store(end, SeqCst);
            let mut position = end.next_multiple_of(unit_bytes);
            // An entry never wraps, so that it is always one write.
            if position % self.capacity + span_bytes > self.capacity {
                position = position.next_multiple_of(self.capacity);
            }
            let new_end = position + span_bytes;
            let fits = |reusable| new_end <= reusable + self.capacity;
            if !fits(self.reusable.load(SeqCst)) && !fits(self.reclaim()) {
                return None;
            }
            if self.end.compare_exchange(end, new_end, SeqCst, SeqCst).is_ok() {
                reservation.position = position;
                return Some(reservation);
            }
        }
    }

    fn take_seat(&self, first_choice: usize) -> Reservation<'_> {
        loop {
            for seat in self.seats[first_choice..].iter().chain(&self.seats[..first_choice]) {
                if let Some(held) = seat.occupied.try_lock() {
                    return Reservation { position: NOT_WRITING, seat, _held: held };
                }
            }
            std::thread::yield_now();
        }
    }

    /// Advances and returns `reusable`.
    fn reclaim(&self) -> u64 {
        // Read first: a writer that sits down during the search gets a later position.
        let mut limit = self.released();
        for seat in &self.seats {
            let writing_from = seat.writing_from.load(SeqCst);
            if writing_from < limit {
                match seat.occupied.try_lock() {
                    Some(_held) => seat.writing_from.store(NOT_WRITING, SeqCst),
                    None => limit = writing_from,
                }
            }
        }
        self.reusable.fetch_max(limit, SeqCst).max(limit)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.seat.writing_from.store(NOT_WRITING, SeqCst);
    }
}
