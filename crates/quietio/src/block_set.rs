//! A set of block numbers within a run of up to 128 blocks: a compressed frame, or 1 MiB of a file.

use std::ops::{Range, Sub};

use derive_more::{BitAnd, BitOr, BitOrAssign, From, Into};
use serde::{Deserialize, Serialize};

use crate::FRAME_BLOCKS;

const _: () = assert!(FRAME_BLOCKS == u128::BITS as usize);

/// A set of block numbers below [`FRAME_BLOCKS`]. Bit `n` stands for block `n`.
///
/// Repositories store this type: do not change how it is serialized.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    BitAnd,
    BitOr,
    BitOrAssign,
    From,
    Into,
)]
pub struct BlockSet(u128);

impl BlockSet {
    /// The set of the block numbers in `blocks`, without any that are [`FRAME_BLOCKS`] (128) or above.
    pub fn of(blocks: Range<usize>) -> Self {
        let below = |end: usize| !u128::MAX.unbounded_shl(end.min(FRAME_BLOCKS) as u32);
        BlockSet(below(blocks.end) & !below(blocks.start))
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, block: usize) -> bool {
        block < FRAME_BLOCKS && self.0 >> block & 1 == 1
    }

    /// Whether every block of `other` is in this set.
    pub fn includes(self, other: Self) -> bool {
        (other - self).is_empty()
    }

    /// The ranges of consecutive blocks in the set, ascending.
    pub fn runs(mut self) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let start = self.0.trailing_zeros();
            let run = start as usize..(start + self.0.checked_shr(start)?.trailing_ones()) as usize;
            self = self - BlockSet::of(run.clone());
            Some(run)
        })
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.runs().flatten()
    }
}

impl FromIterator<usize> for BlockSet {
    fn from_iter<I: IntoIterator<Item = usize>>(blocks: I) -> Self {
        let singles = blocks.into_iter().map(|block| BlockSet::of(block..block + 1));
        singles.fold(BlockSet::default(), |set, single| set | single)
    }
}

impl Sub for BlockSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        BlockSet(self.0 & !other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_give_back_the_blocks_up_to_both_ends_of_a_frame() {
        let set = BlockSet::of(0..2) | BlockSet::of(5..6) | BlockSet::of(100..500);
        assert_eq!(set.runs().collect::<Vec<_>>(), [0..2, 5..6, 100..128]);
        assert_eq!(set.iter().collect::<BlockSet>(), set);
        assert_eq!(BlockSet::of(0..128).runs().map(|run| run.len()).collect::<Vec<_>>(), [128]);
        assert_eq!(BlockSet::of(128..130).runs().count(), 0);
    }
}
