//! Relation pages: the header that all of them share, and the data checksum.

use std::fmt;

use crate::Lsn;
use crate::fields::{u16_at, u32_at};

const HEADER_BYTES: usize = 24;
const CHECKSUM_OFFSET: usize = 8;
const FLAGS_OFFSET: usize = 10;
const LOWER_OFFSET: usize = 12;
const UPPER_OFFSET: usize = 14;
const SPECIAL_OFFSET: usize = 16;
const SIZE_AND_VERSION_OFFSET: usize = 18;
const KNOWN_FLAGS: u16 = 0x0007;
const LAYOUT_VERSION: usize = 4;

/// The checksum reads a page as rows of 32 words and hashes each column, or lane, separately.
const LANES: usize = 32;
const ROW_BYTES: usize = LANES * 4;
const MULTIPLIER: u32 = 16_777_619;
const LANE_SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// What is wrong with a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    /// The header's fields are impossible.
    Header,
    /// The header says that the page was never used (`pd_upper` is 0), but it is not all zeros.
    NotZero,
    /// The contents do not match the checksum in the header.
    Checksum { stored: u16, computed: u16 },
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Header => f.write_str("invalid page header"),
            Fault::NotZero => f.write_str("page is marked as new but is not all zeros"),
            Fault::Checksum { stored, computed } => {
                write!(f, "checksum mismatch: stored {stored:04X}, computed {computed:04X}")
            }
        }
    }
}

impl std::error::Error for Fault {}

/// Checks one whole page. `block` counts from the start of the fork, not of the segment file.
///
/// A recent LSN excuses nothing: random bytes nearly always form a huge one.
pub fn check(page: &[u8], block: u32, checksums: bool) -> Result<(), Fault> {
    let header = page
        .first_chunk::<HEADER_BYTES>()
        .filter(|_| is_block_size(page.len()))
        .ok_or(Fault::Header)?;
    let field = |offset| usize::from(u16_at(header, offset));
    let (lower, upper, special) = (field(LOWER_OFFSET), field(UPPER_OFFSET), field(SPECIAL_OFFSET));
    if upper == 0 {
        return if is_zeros(page) { Ok(()) } else { Err(Fault::NotZero) };
    }
    let sane = u16_at(header, FLAGS_OFFSET) & !KNOWN_FLAGS == 0
        && [lower, upper, special, page.len()].is_sorted()
        && special.is_multiple_of(8)
        && field(SIZE_AND_VERSION_OFFSET) == page.len() | LAYOUT_VERSION;
    if !sane {
        return Err(Fault::Header);
    }
    if checksums {
        let (stored, computed) = (u16_at(header, CHECKSUM_OFFSET), checksum(page, block));
        if stored != computed {
            return Err(Fault::Checksum { stored, computed });
        }
    }
    Ok(())
}

pub fn is_zeros(page: &[u8]) -> bool {
    // A used page shows in its header. Without an early exit, the loop over the rest vectorises.
    let is_clear = |bytes: &[u8]| bytes.iter().fold(0, |bits, byte| bits | byte) == 0;
    is_clear(&page[..HEADER_BYTES.min(page.len())]) && is_clear(page)
}

/// Whether it has no line pointers.
pub fn is_empty(page: &[u8]) -> bool {
    page.first_chunk::<HEADER_BYTES>()
        .is_none_or(|header| usize::from(u16_at(header, LOWER_OFFSET)) <= HEADER_BYTES)
}

/// A heap page as the server prepares it, unlogged, before any row.
pub fn unused(page_bytes: u16, block: u32, checksums: bool) -> Vec<u8> {
    let mut page = vec![0; page_bytes.into()];
    let set = |page: &mut [u8], offset: usize, value: u16| {
        page[offset..offset + 2].copy_from_slice(&value.to_ne_bytes())
    };
    set(&mut page, LOWER_OFFSET, HEADER_BYTES as u16);
    set(&mut page, UPPER_OFFSET, page_bytes);
    set(&mut page, SPECIAL_OFFSET, page_bytes);
    set(&mut page, SIZE_AND_VERSION_OFFSET, page_bytes | LAYOUT_VERSION as u16);
    let sum = if checksums { checksum(&page, block) } else { 0 };
    set(&mut page, CHECKSUM_OFFSET, sum);
    page
}

/// The checksum that the header holds.
pub fn stored_checksum(page: &[u8]) -> u16 {
    page.first_chunk::<HEADER_BYTES>().map_or(0, |header| u16_at(header, CHECKSUM_OFFSET))
}

/// Where the last WAL record that changed the page ends; zero if `page` is too short to say.
pub fn lsn(page: &[u8]) -> Lsn {
    page.first_chunk::<8>().map_or(Lsn(0), |halves| {
        Lsn(u64::from(u32_at(halves, 0)) << 32 | u64::from(u32_at(halves, 4)))
    })
}

/// The data checksum that belongs in the header of `page`, whatever is stored there now.
pub fn checksum(page: &[u8], block: u32) -> u16 {
    ((hash(page) ^ block) % 65_535 + 1) as u16
}

pub(crate) fn is_block_size(bytes: usize) -> bool {
    bytes.is_power_of_two() && (1024..=32_768).contains(&bytes)
}

fn hash(page: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2, which is all that the function requires.
        return unsafe { hash_avx2(page) };
    }
    hash_baseline(page)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn hash_avx2(page: &[u8]) -> u32 {
    hash_baseline(page)
}

/// Vectorised by the compiler for the caller's instruction set. On AArch64 that always has NEON.
#[inline(always)]
fn hash_baseline(page: &[u8]) -> u32 {
    let mut lanes = LANE_SEEDS;
    if let Some((first, rest)) = page.as_chunks::<ROW_BYTES>().0.split_first() {
        // The stored checksum counts as zero. XOR is its own inverse, so folding it into the seed
        // cancels it without writing to the page.
        lanes[CHECKSUM_OFFSET / 4] ^=
            u32::from_ne_bytes([first[CHECKSUM_OFFSET], first[CHECKSUM_OFFSET + 1], 0, 0]);
        mix_row(&mut lanes, first);
        for row in rest {
            mix_row(&mut lanes, row);
        }
    }
    mix_row(&mut lanes, &[0; ROW_BYTES]);
    mix_row(&mut lanes, &[0; ROW_BYTES]);
    lanes.iter().fold(0, |folded, lane| folded ^ lane)
}

#[inline(always)]
fn mix_row(lanes: &mut [u32; LANES], row: &[u8; ROW_BYTES]) {
    for (lane, word) in lanes.iter_mut().zip(row.as_chunks::<4>().0) {
        let mixed = *lane ^ u32::from_ne_bytes(*word);
        *lane = mixed.wrapping_mul(MULTIPLIER) ^ (mixed >> 17);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    /// One lane at a time over a patched copy, with `black_box` to keep it scalar.
    fn hash_scalar(page: &[u8]) -> u32 {
        let mut padded = [page, &[0; 2 * ROW_BYTES]].concat();
        padded[CHECKSUM_OFFSET..][..2].fill(0);
        let words = padded.as_chunks::<4>().0;
        (0..LANES).fold(0, |folded, lane| {
            folded
                ^ words[lane..].iter().step_by(LANES).fold(LANE_SEEDS[lane], |sum, word| {
                    let mixed = black_box(sum ^ u32::from_ne_bytes(*word));
                    mixed.wrapping_mul(MULTIPLIER) ^ (mixed >> 17)
                })
        })
    }

    fn noise(length: usize) -> Vec<u8> {
        (0..length as u64)
            .map(|i| ((i + 1).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
            .collect()
    }

    fn set(page: &mut [u8], offset: usize, value: u16) {
        page[offset..][..2].copy_from_slice(&value.to_ne_bytes());
    }

    fn valid_page(size: u16, block: u32) -> Vec<u8> {
        let mut page = noise(size.into());
        set(&mut page, FLAGS_OFFSET, 5);
        set(&mut page, LOWER_OFFSET, 40);
        set(&mut page, UPPER_OFFSET, 512);
        set(&mut page, SPECIAL_OFFSET, size);
        set(&mut page, SIZE_AND_VERSION_OFFSET, size | 4);
        let sum = checksum(&page, block);
        set(&mut page, CHECKSUM_OFFSET, sum);
        page
    }

    #[test]
    fn every_variant_agrees_with_the_scalar_one_at_every_size_and_alignment() {
        let bytes = noise(32_768 + 32);
        for size in (10..=15).map(|power| 1 << power) {
            for misalignment in 0..32 {
                let page = &bytes[misalignment..][..size];
                assert_eq!(hash_baseline(page), hash_scalar(page));
                assert_eq!(hash(page), hash_scalar(page));
            }
        }
    }

    #[test]
    fn a_page_is_valid_only_at_its_own_block_number() {
        for size in [1024, 8192, 32_768] {
            let page = valid_page(size, 7);
            assert_eq!(check(&page, 7, true), Ok(()));
            assert!(matches!(check(&page, 8, true), Err(Fault::Checksum { .. })));
            assert_eq!(check(&page, 8, false), Ok(()));
        }
    }

    #[test]
    fn impossible_headers_fail_without_checksums() {
        for (offset, value) in [
            (FLAGS_OFFSET, 8),
            (LOWER_OFFSET, 513),
            (UPPER_OFFSET, 8200),
            (SPECIAL_OFFSET, 8200),
            (SPECIAL_OFFSET, 8188),
            (SIZE_AND_VERSION_OFFSET, 4096 | 4),
            (SIZE_AND_VERSION_OFFSET, 8192 | 3),
        ] {
            let mut page = valid_page(8192, 0);
            set(&mut page, offset, value);
            assert_eq!(check(&page, 0, false), Err(Fault::Header), "{value} at {offset}");
        }
    }

    #[test]
    fn a_new_page_must_be_whole_and_all_zeros() {
        let mut page = vec![0; 8192];
        assert_eq!(check(&page, 3, true), Ok(()));
        assert_eq!(check(&page[..8000], 3, true), Err(Fault::Header));
        page[8191] = 1;
        assert_eq!(check(&page, 3, false), Err(Fault::NotZero));
    }

    #[test]
    fn the_lsn_is_stored_high_half_first() {
        assert_eq!(lsn(&[1u32.to_ne_bytes(), 2u32.to_ne_bytes()].concat()), Lsn(0x1_0000_0002));
    }
}
