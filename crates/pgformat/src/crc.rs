//! CRC-32C, which guards the control file, WAL records and manifest entries.

use crc_fast::CrcAlgorithm::Crc32Iscsi;

/// The CRC-32C of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC of two pieces joined, given the CRC of each.
///
/// One call costs as much as hashing about twenty pages, so combine extents rather than pages.
pub fn combine(first: u32, second: u32, second_len: u64) -> u32 {
    crc_fast::checksum_combine(Crc32Iscsi, first.into(), second.into(), second_len) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        assert_eq!(crc32c(b""), 0);
    }

    #[test]
    fn combining_any_split_gives_the_crc_of_the_whole() {
        let whole: Vec<u8> = (0..300u32).map(|i| (i * 31) as u8).collect();
        for split in 0..=whole.len() {
            let (first, second) = whole.split_at(split);
            assert_eq!(combine(crc32c(first), crc32c(second), second.len() as u64), crc32c(&whole));
        }
    }
}
