//! The hashes by which stored bytes are checked and equal blocks are recognized.

use blake3::platform::Platform;
use blake3::{BLOCK_LEN, CHUNK_LEN, IncrementCounter, OUT_LEN};
use serde::{Deserialize, Serialize};

use crate::block::{BLOCK_BYTES, FRAME_BYTES};
use crate::priority::{at_low_priority, yielding_chunks};

/// How many inputs BLAKE3's widest vector code hashes at once.
const LANES: usize = 16;
const CHUNKS_PER_BLOCK: usize = BLOCK_BYTES / CHUNK_LEN;

// From the BLAKE3 specification. The `blake3` crate does not export these.
const IV: [u32; 8] = [
    0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19,
];
const CHUNK_START: u8 = 1;
const CHUNK_END: u8 = 2;
const PARENT: u8 = 4;
const ROOT: u8 = 8;

/// The first 128 bits of a BLAKE3 hash.
///
/// Repositories store this type: do not change how it is computed or serialized.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 16]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Digest::of_hash(blake3::hash(bytes).as_bytes())
    }

    fn of_hash(hash: &[u8; OUT_LEN]) -> Self {
        Digest(*hash.first_chunk().expect("a BLAKE3 hash has 32 bytes"))
    }
}

/// The digest of each 8 KiB block in `blocks`.
pub fn block_digests(blocks: &[u8]) -> Vec<Digest> {
    let digests = || {
        let mut digests = Vec::with_capacity(blocks.len().div_ceil(BLOCK_BYTES));
        for chunk in yielding_chunks(blocks) {
            let (batches, rest) = chunk.as_chunks();
            digests.extend(batches.iter().flat_map(digests_side_by_side));
            digests.extend(rest.chunks(BLOCK_BYTES).map(Digest::of));
        }
        digests
    };
    // Hash a small input on the calling thread, since passing it to the low-priority helper thread would cost
    // more than the hashing.
    if blocks.len() < FRAME_BYTES / 4 { digests() } else { at_low_priority(digests) }
}

/// The same as [`Digest::of`] each block, with a block in each vector lane.
///
/// BLAKE3 hashes the 1 KiB chunks of its input, and then pairs of hashes until one is left. A single block has too
/// few chunks and pairs to fill the lanes, and takes almost twice as long.
fn digests_side_by_side(blocks: &[u8; LANES * BLOCK_BYTES]) -> [Digest; LANES] {
    let (platform, chunks) = (Platform::detect(), blocks.as_chunks::<CHUNK_LEN>().0);
    // Each block's hashes are adjacent, so that two neighbours are the input of their parent.
    let mut hashes = [[0; OUT_LEN]; LANES * CHUNKS_PER_BLOCK];
    for number in 0..CHUNKS_PER_BLOCK {
        let place = |lane: usize| lane * CHUNKS_PER_BLOCK + number;
        let mut results = [[0; OUT_LEN]; LANES];
        platform.hash_many(
            &std::array::from_fn::<_, LANES, _>(|lane| &chunks[place(lane)]),
            &IV,
            number as u64,
            IncrementCounter::No,
            0,
            CHUNK_START,
            CHUNK_END,
            results.as_flattened_mut(),
        );
        results.into_iter().enumerate().for_each(|(lane, hash)| hashes[place(lane)] = hash);
    }
    for level in (0..CHUNKS_PER_BLOCK.ilog2()).rev() {
        let children = hashes;
        let pairs = children.as_flattened().as_chunks::<BLOCK_LEN>().0;
        let pairs = Vec::from_iter(&pairs[..LANES << level]);
        let flags = if level == 0 { PARENT | ROOT } else { PARENT };
        let parents = hashes.as_flattened_mut();
        platform.hash_many(&pairs, &IV, 0, IncrementCounter::No, flags, 0, 0, parents);
    }
    std::array::from_fn(|lane| Digest::of_hash(&hashes[lane]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_are_hashed_together_get_the_digests_that_they_have_alone() {
        let mut bytes = vec![0; FRAME_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let whole_blocks = (0..=2 * LANES + 1).map(|count| count * BLOCK_BYTES);
        for length in whole_blocks.chain([100, LANES * BLOCK_BYTES + 100, FRAME_BYTES]) {
            let alone = Vec::from_iter(bytes[..length].chunks(BLOCK_BYTES).map(Digest::of));
            assert_eq!(block_digests(&bytes[..length]), alone, "{length} bytes");
        }
    }
}
