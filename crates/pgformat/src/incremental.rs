//! The `INCREMENTAL.*` files of pg_basebackup (17 and later): a header, then the blocks that it lists.

use crate::control::ControlFile;
use crate::fields::Cursor;
use crate::{Error, Result};

pub const PREFIX: &str = "INCREMENTAL.";
/// The magic number, the block count and the truncation length.
pub const FIXED_HEADER_BYTES: usize = 12;
const MAGIC: u32 = 0xd3ae_1f0d;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Header {
    /// Older backups supply only blocks below this.
    pub truncation_blocks: u32,
    /// Ascending, and counted from the start of the segment file.
    pub blocks: Vec<u32>,
}

fn invalid(expected: impl ToString, found: impl ToString) -> Error {
    Error::invalid("incremental file", expected, found)
}

impl Header {
    /// The header's length with its padding, which is all of the file but its blocks. `start` is
    /// the beginning of a file of `file_bytes`.
    pub fn length(start: &[u8], file_bytes: u64, control: &ControlFile) -> Result<usize> {
        let mut fields = Cursor(start);
        let (Some(magic), Some(count), Some(_)) = (fields.u32(), fields.u32(), fields.u32()) else {
            return Err(invalid("a header", format!("{} bytes", start.len())));
        };
        if magic != MAGIC {
            return Err(invalid(format!("magic number {MAGIC:#x}"), format!("{magic:#x}")));
        }
        if count > control.segment_blocks {
            return Err(invalid(format!("at most {} blocks", control.segment_blocks), count));
        }
        let length = match count {
            0 => FIXED_HEADER_BYTES,
            _ => (FIXED_HEADER_BYTES + 4 * count as usize)
                .next_multiple_of(control.block_size as usize),
        };
        let expected = length as u64 + u64::from(count) * u64::from(control.block_size);
        if file_bytes != expected {
            return Err(invalid(format!("{expected} bytes for {count} blocks"), file_bytes));
        }
        Ok(length)
    }

    /// `start` has at least the first [`Header::length`] bytes of the file.
    pub fn parse(start: &[u8], file_bytes: u64, control: &ControlFile) -> Result<Self> {
        Header::length(start, file_bytes, control)?;
        let mut fields = Cursor(&start[4..]);
        let mut read = || {
            let (count, truncation_blocks) = (fields.u32()?, fields.u32()?);
            Some(Header {
                truncation_blocks,
                blocks: (0..count).map(|_| fields.u32()).collect::<Option<_>>()?,
            })
        };
        let header = read().ok_or_else(|| invalid("a list of blocks", "its end"))?;
        let most = control.segment_blocks;
        if header.truncation_blocks > most {
            return Err(invalid(
                format!("a truncation length of at most {most}"),
                header.truncation_blocks,
            ));
        }
        if !header.blocks.is_sorted_by(|left, right| left < right)
            || header.blocks.last() >= Some(&most)
        {
            return Err(invalid(format!("ascending block numbers below {most}"), "others"));
        }
        Ok(header)
    }

    /// With its padding, so that the blocks can follow.
    pub fn encode(&self, block_size: u32) -> Vec<u8> {
        let fixed = [MAGIC, self.blocks.len() as u32, self.truncation_blocks];
        let mut bytes: Vec<u8> =
            fixed.iter().chain(&self.blocks).flat_map(|field| field.to_ne_bytes()).collect();
        if !self.blocks.is_empty() {
            bytes.resize(bytes.len().next_multiple_of(block_size as usize), 0);
        }
        bytes
    }

    /// The length of the file that this stands for.
    pub fn file_blocks(&self) -> u32 {
        self.blocks.last().map_or(0, |last| last + 1).max(self.truncation_blocks)
    }
}
