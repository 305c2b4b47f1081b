//! Relation pages: `PageHeaderData` in `storage/bufpage.h`, and the data checksum in
//! `storage/checksum_impl.h`.

use crate::Lsn;
use crate::fields::{u16_at, u32_at};

pub const SizeOfPageHeaderData: usize = 24;
const PD_CHECKSUM_OFFSET: usize = 8;
const PD_FLAGS_OFFSET: usize = 10;
pub(crate) const PD_LOWER_OFFSET: usize = 12;
const PD_UPPER_OFFSET: usize = 14;
const PD_SPECIAL_OFFSET: usize = 16;
const PD_PAGESIZE_VERSION_OFFSET: usize = 18;
const PD_ALL_VISIBLE: u16 = 0x0004;
const PD_VALID_FLAG_BITS: u16 = 0x0007;
const PG_PAGE_LAYOUT_VERSION: usize = 4;

/// The checksum reads a page as rows of this many 32-bit words, and keeps a separate sum for each column.
const N_SUMS: usize = 32;
const ROW_BYTES: usize = N_SUMS * 4;
const FNV_PRIME: u32 = 16_777_619;
const checksumBaseOffsets: [u32; N_SUMS] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// What is wrong with a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub enum PageError {
    /// The page header has impossible values.
    #[error("invalid page header")]
    Header,
    /// The header says that the page is new (`pd_upper` is 0), but the page is not all zeros.
    #[error("page is marked as new but is not all zeros")]
    NotZero,
    /// The page's contents do not match the data checksum in its header.
    #[error("checksum mismatch: stored {stored:04X}, computed {computed:04X}")]
    Checksum { stored: u16, computed: u16 },
}

/// Checks a page's header and, if `checksums` is set, its checksum. `block` counts from the start of the
/// fork, not of the segment file.
///
/// Unlike the server's base backup, this function does not skip a page that has a recent LSN, because
/// random bytes nearly always form a huge LSN.
pub fn check(page: &[u8], block: u32, checksums: bool) -> Result<(), PageError> {
    let header = page
        .first_chunk::<SizeOfPageHeaderData>()
        .filter(|_| is_block_size(page.len()))
        .ok_or(PageError::Header)?;
    let field = |offset| usize::from(u16_at(header, offset));
    let (pd_lower, pd_upper, pd_special) =
        (field(PD_LOWER_OFFSET), field(PD_UPPER_OFFSET), field(PD_SPECIAL_OFFSET));
    if pd_upper == 0 {
        return if is_zeros(page) { Ok(()) } else { Err(PageError::NotZero) };
    }
    let header_sane = u16_at(header, PD_FLAGS_OFFSET) & !PD_VALID_FLAG_BITS == 0
        && [pd_lower, pd_upper, pd_special, page.len()].is_sorted()
        && pd_special.is_multiple_of(8)
        && field(PD_PAGESIZE_VERSION_OFFSET) == page.len() | PG_PAGE_LAYOUT_VERSION;
    if !header_sane {
        return Err(PageError::Header);
    }
    if checksums {
        let (stored, computed) = (u16_at(header, PD_CHECKSUM_OFFSET), checksum(page, block));
        if stored != computed {
            return Err(PageError::Checksum { stored, computed });
        }
    }
    Ok(())
}

/// Whether `bytes` begin as the server begins a page of `page_bytes`. The page may be damaged or incomplete.
pub fn has_header(bytes: &[u8], page_bytes: usize) -> bool {
    bytes.first_chunk::<SizeOfPageHeaderData>().is_some_and(|header| {
        usize::from(u16_at(header, PD_PAGESIZE_VERSION_OFFSET))
            == page_bytes | PG_PAGE_LAYOUT_VERSION
    })
}

pub fn is_zeros(page: &[u8]) -> bool {
    // Test the page header first, which quickly rules out any page in use. The test for zeros has no early
    // exit, so that the compiler can vectorize it.
    let is_clear = |bytes: &[u8]| bytes.iter().fold(0, |bits, byte| bits | byte) == 0;
    is_clear(&page[..SizeOfPageHeaderData.min(page.len())]) && is_clear(page)
}

/// Whether the page has no line pointers (`PageIsEmpty`).
pub fn is_empty(page: &[u8]) -> bool {
    page.first_chunk::<SizeOfPageHeaderData>()
        .is_none_or(|header| usize::from(u16_at(header, PD_LOWER_OFFSET)) <= SizeOfPageHeaderData)
}

/// The page's special space, in which an index or a sequence keeps data of its own. Empty for an invalid page.
pub(crate) fn special_space(page: &[u8]) -> &[u8] {
    let header = page.first_chunk::<SizeOfPageHeaderData>().filter(|_| !is_zeros(page));
    header.and_then(|it| page.get(u16_at(it, PD_SPECIAL_OFFSET).into()..)).unwrap_or_default()
}

/// Whether a valid page of a main fork belongs to a table. Only those have no special space.
pub fn is_heap(page: &[u8]) -> bool {
    !is_zeros(page) && special_space(page).is_empty()
}

/// Whether every transaction sees all tuples of a heap page (`PageIsAllVisible`).
pub(crate) fn is_all_visible(page: &[u8]) -> bool {
    page.first_chunk::<SizeOfPageHeaderData>()
        .is_some_and(|it| u16_at(it, PD_FLAGS_OFFSET) & PD_ALL_VISIBLE != 0)
}

/// Sets the page's `pd_lsn`.
pub fn set_lsn(page: &mut [u8], lsn: Lsn) {
    page[..8].copy_from_slice(&[(lsn.0 >> 32) as u32, lsn.0 as u32].map(u32::to_ne_bytes).concat());
}

/// Sets the page's `pd_checksum`, to zero unless `checksums` is set. A page of zeros stays as it is.
pub fn set_checksum(page: &mut [u8], block: u32, checksums: bool) {
    let sum = if checksums && !is_zeros(page) { checksum(page, block) } else { 0 };
    page[PD_CHECKSUM_OFFSET..][..2].copy_from_slice(&sum.to_ne_bytes());
}

/// Whether the page's LSN is that of a WAL record. A page that was written without WAL has the LSN 0, or 1
/// (`GistBuildLSN`) in a GiST index.
pub fn is_logged(page: &[u8]) -> bool {
    lsn(page) > Lsn(1)
}

/// An empty heap page as `PageInit` makes it. The server writes no WAL record for such a page.
pub fn empty_heap_page(page_bytes: u16, block: u32, checksums: bool) -> Vec<u8> {
    let mut page = vec![0; page_bytes.into()];
    let set = |page: &mut [u8], offset: usize, value: u16| {
        page[offset..offset + 2].copy_from_slice(&value.to_ne_bytes())
    };
    set(&mut page, PD_LOWER_OFFSET, SizeOfPageHeaderData as u16);
    set(&mut page, PD_UPPER_OFFSET, page_bytes);
    set(&mut page, PD_SPECIAL_OFFSET, page_bytes);
    set(&mut page, PD_PAGESIZE_VERSION_OFFSET, page_bytes | PG_PAGE_LAYOUT_VERSION as u16);
    set_checksum(&mut page, block, checksums);
    page
}

/// Fills a page whose contents are unknown, so that the server raises an error when it reads the page. Every field
/// of the header but the LSN is all ones, which `PageIsVerified` refuses with or without checksums.
pub fn fill_as_lost(page: &mut [u8]) {
    let text = b"This page was lost from the backup. ".iter().cycle();
    let header = std::iter::repeat_n(&0, PD_CHECKSUM_OFFSET)
        .chain(std::iter::repeat_n(&0xFF, SizeOfPageHeaderData - PD_CHECKSUM_OFFSET));
    page.iter_mut().zip(header.chain(text)).for_each(|(byte, filler)| *byte = *filler);
}

/// The page's `pd_checksum`, or zero if `page` is shorter than a header.
pub fn stored_checksum(page: &[u8]) -> u16 {
    page.first_chunk::<SizeOfPageHeaderData>()
        .map_or(0, |header| u16_at(header, PD_CHECKSUM_OFFSET))
}

/// The page's `pd_lsn`, which is the end of the last WAL record that changed it. Zero if `page` is too
/// short.
pub fn lsn(page: &[u8]) -> Lsn {
    page.first_chunk::<8>().map_or(Lsn(0), |halves| {
        Lsn(u64::from(u32_at(halves, 0)) << 32 | u64::from(u32_at(halves, 4)))
    })
}

/// Computes the page's data checksum as `pg_checksum_page` does, ignoring the stored `pd_checksum`.
pub fn checksum(page: &[u8], block: u32) -> u16 {
    ((pg_checksum_block(page) ^ block) % 65_535 + 1) as u16
}

/// Whether PostgreSQL can be built with this `BLCKSZ`.
pub(crate) fn is_block_size(bytes: usize) -> bool {
    bytes.is_power_of_two() && (1024..=32_768).contains(&bytes)
}

fn pg_checksum_block(page: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2, which is all that the function requires.
        return unsafe { pg_checksum_block_avx2(page) };
    }
    pg_checksum_block_fallback(page)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn pg_checksum_block_avx2(page: &[u8]) -> u32 {
    pg_checksum_block_fallback(page)
}

/// Computes a page's raw checksum in portable code. The compiler vectorizes this function for its caller's
/// instruction set, which on AArch64 always includes NEON.
#[inline(always)]
fn pg_checksum_block_fallback(page: &[u8]) -> u32 {
    let mut sums = checksumBaseOffsets;
    if let Some((first, rest)) = page.as_chunks::<ROW_BYTES>().0.split_first() {
        // The page's `pd_checksum` field must count as zero in its own checksum. XOR is its own inverse, so
        // folding the stored value into the initial sum cancels it without writing to the page.
        sums[PD_CHECKSUM_OFFSET / 4] ^=
            u32::from_ne_bytes([first[PD_CHECKSUM_OFFSET], first[PD_CHECKSUM_OFFSET + 1], 0, 0]);
        checksum_comp_row(&mut sums, first);
        for row in rest {
            checksum_comp_row(&mut sums, row);
        }
    }
    checksum_comp_row(&mut sums, &[0; ROW_BYTES]);
    checksum_comp_row(&mut sums, &[0; ROW_BYTES]);
    sums.iter().fold(0, |folded, sum| folded ^ sum)
}

#[inline(always)]
fn checksum_comp_row(sums: &mut [u32; N_SUMS], row: &[u8; ROW_BYTES]) {
    for (sum, word) in sums.iter_mut().zip(row.as_chunks::<4>().0) {
        let mixed = *sum ^ u32::from_ne_bytes(*word);
        *sum = mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    /// A reference version of the page checksum, which computes one partial sum at a time over a copy of the
    /// page with `pd_checksum` cleared. `black_box` prevents vectorization.
    fn pg_checksum_block_scalar(page: &[u8]) -> u32 {
        let mut padded = [page, &[0; 2 * ROW_BYTES]].concat();
        padded[PD_CHECKSUM_OFFSET..][..2].fill(0);
        let words = padded.as_chunks::<4>().0;
        (0..N_SUMS).fold(0, |folded, column| {
            folded
                ^ words[column..].iter().step_by(N_SUMS).fold(
                    checksumBaseOffsets[column],
                    |sum, word| {
                        let mixed = black_box(sum ^ u32::from_ne_bytes(*word));
                        mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17)
                    },
                )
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
        set(&mut page, PD_FLAGS_OFFSET, 5);
        set(&mut page, PD_LOWER_OFFSET, 40);
        set(&mut page, PD_UPPER_OFFSET, 512);
        set(&mut page, PD_SPECIAL_OFFSET, size);
        set(&mut page, PD_PAGESIZE_VERSION_OFFSET, size | 4);
        let sum = checksum(&page, block);
        set(&mut page, PD_CHECKSUM_OFFSET, sum);
        page
    }

    #[test]
    fn every_variant_agrees_with_the_scalar_one_at_every_size_and_alignment() {
        let bytes = noise(32_768 + 32);
        for size in (10..=15).map(|power| 1 << power) {
            for misalignment in 0..32 {
                let page = &bytes[misalignment..][..size];
                assert_eq!(pg_checksum_block_fallback(page), pg_checksum_block_scalar(page));
                assert_eq!(pg_checksum_block(page), pg_checksum_block_scalar(page));
            }
        }
    }

    #[test]
    fn a_page_is_valid_only_at_its_own_block_number() {
        for size in [1024, 8192, 32_768] {
            let page = valid_page(size, 7);
            assert_eq!(check(&page, 7, true), Ok(()));
            assert!(matches!(check(&page, 8, true), Err(PageError::Checksum { .. })));
            assert_eq!(check(&page, 8, false), Ok(()));
        }
    }

    #[test]
    fn impossible_headers_fail_without_checksums() {
        for (offset, value) in [
            (PD_FLAGS_OFFSET, 8),
            (PD_LOWER_OFFSET, 513),
            (PD_UPPER_OFFSET, 8200),
            (PD_SPECIAL_OFFSET, 8200),
            (PD_SPECIAL_OFFSET, 8188),
            (PD_PAGESIZE_VERSION_OFFSET, 4096 | 4),
            (PD_PAGESIZE_VERSION_OFFSET, 8192 | 3),
        ] {
            let mut page = valid_page(8192, 0);
            set(&mut page, offset, value);
            assert_eq!(check(&page, 0, false), Err(PageError::Header), "{value} at {offset}");
        }
    }

    #[test]
    fn a_new_page_must_be_whole_and_all_zeros() {
        let mut page = vec![0; 8192];
        assert_eq!(check(&page, 3, true), Ok(()));
        assert_eq!(check(&page[..8000], 3, true), Err(PageError::Header));
        page[8191] = 1;
        assert_eq!(check(&page, 3, false), Err(PageError::NotZero));
    }

    #[test]
    fn the_lsn_is_stored_high_half_first() {
        assert_eq!(lsn(&[1u32.to_ne_bytes(), 2u32.to_ne_bytes()].concat()), Lsn(0x1_0000_0002));
    }
}
