//! The order in which a page's items lie. An item's *rank* is the number of items above it.

use super::line_pointers::MAX_POINTERS;
use super::{BLCKSZ, Page};
use crate::span::{Span, maxalign};
use crate::{Result, ensure, simd};

// The codes of ranks. A higher code counts down from the page's highest rank.
const LOWEST_UNUSED: u64 = 0;
const AFTER_LAST_EXCEPTION: u64 = 1;
const FROM_THE_END: u64 = 2;

/// Returns each item's rank, if the items fill the page from `upper` to `special` exactly.
pub fn ranks(page: &Page, items: &[Span]) -> Option<Vec<u16>> {
    simd::vectorized(
        #[inline(always)]
        || count_items_above(page, items),
    )
}

#[inline(always)]
fn count_items_above(page: &Page, items: &[Span]) -> Option<Vec<u16>> {
    // One bit for every 8 bytes of the page marks where an item starts, and another where one ends.
    let (mut starts, mut ends) = ([0u64; BLCKSZ / 512 + 1], [0u64; BLCKSZ / 512 + 1]);
    let mark = |bits: &mut [u64], offset: usize| bits[offset / 512] |= 1 << (offset / 8 % 64);
    let mut total = 0;
    for item in items {
        let (offset, length) = (item.start as usize - page.start, maxalign(item.len()));
        (offset >= page.upper && offset.is_multiple_of(8) && offset + length <= page.special)
            .then_some(())?;
        mark(&mut starts, offset);
        mark(&mut ends, offset + length);
        total += length;
    }
    let distinct = starts.iter().map(|it| it.count_ones() as usize).sum::<usize>();
    mark(&mut ends, page.upper);
    let mut boundaries = starts;
    mark(&mut boundaries, page.special);
    // Each item then reaches at least the next start, and by the total it reaches no further.
    (distinct == items.len() && boundaries == ends && total == page.special - page.upper)
        .then_some(())?;
    let mut above = [0; BLCKSZ / 512 + 1];
    for word in (0..BLCKSZ / 512).rev() {
        above[word] = above[word + 1] + starts[word + 1].count_ones();
    }
    let rank = |item: Span| {
        let offset = item.start as usize - page.start;
        (above[offset / 512] + (starts[offset / 512] >> (offset / 8 % 64)).count_ones() - 1) as u16
    };
    Some(simd::map(items, rank))
}

/// Most items lie right below an earlier pointer's. The exceptions were added later, often in order too.
pub struct RankCoder {
    is_used: [bool; MAX_POINTERS + 1],
    count: usize,
    lowest_unused: usize,
    last_exception: usize,
}

impl RankCoder {
    pub fn new(count: usize) -> RankCoder {
        RankCoder { is_used: [false; _], count, lowest_unused: 0, last_exception: 0 }
    }

    #[inline]
    pub fn encode(&mut self, rank: usize) -> u64 {
        let code = match rank {
            _ if rank == self.lowest_unused => LOWEST_UNUSED,
            _ if rank == self.last_exception + 1 => AFTER_LAST_EXCEPTION,
            _ => FROM_THE_END + (self.count - 1 - rank) as u64,
        };
        self.take(rank);
        code
    }

    /// Returns the indexes of a page's items in the order of their ranks, given each item's code.
    pub fn decode_order(codes: &[u64]) -> Result<Vec<u16>> {
        let (mut coder, mut order) = (RankCoder::new(codes.len()), vec![0; codes.len()]);
        for (item, &code) in (0..).zip(codes) {
            order[coder.decode(code)?] = item;
        }
        Ok(order)
    }

    #[inline]
    fn decode(&mut self, code: u64) -> Result<usize> {
        let rank = match code {
            LOWEST_UNUSED => self.lowest_unused,
            AFTER_LAST_EXCEPTION => self.last_exception + 1,
            _ => (self.count - 1).wrapping_sub((code - FROM_THE_END) as usize),
        };
        ensure(rank < self.count && !self.is_used[rank])?;
        self.take(rank);
        Ok(rank)
    }

    #[inline]
    fn take(&mut self, rank: usize) {
        self.is_used[rank] = true;
        if rank != self.lowest_unused {
            self.last_exception = rank;
        }
        while self.is_used[self.lowest_unused] {
            self.lowest_unused += 1;
        }
    }
}
