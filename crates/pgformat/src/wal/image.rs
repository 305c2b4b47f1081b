//! The page images in WAL records.

use super::record::Record;
use crate::fields::Cursor;

const LZ4: u8 = 0x08;
const ZSTD: u8 = 0x10;

impl Record<'_> {
    /// One of [`Self::blocks`] as this record left it, if there is an image and it was kept.
    pub fn page_image(&self, index: usize) -> Option<Vec<u8>> {
        let (payload, stored @ [_, ..], _) = self.payload(index)? else { return None };
        let length = (self.block_size as usize).checked_sub(payload.hole_bytes)?;
        let mut page = match payload.image_flags & self.formats.image_compressed {
            0 => stored.to_vec(),
            LZ4 => lz4_flex::block::decompress(stored, length).ok()?,
            ZSTD => zstd::bulk::decompress(stored, length).ok()?,
            _ => expand_pglz(stored, length)?,
        };
        (page.len() == length && payload.hole_offset <= length).then(|| {
            let hole = std::iter::repeat_n(0, payload.hole_bytes);
            page.splice(payload.hole_offset..payload.hole_offset, hole);
            page
        })
    }
}

/// PostgreSQL's own compression. Each bit of a control byte, lowest first, stands for a literal
/// byte or for a copy of earlier output.
fn expand_pglz(stored: &[u8], length: usize) -> Option<Vec<u8>> {
    let (mut input, mut output) = (Cursor(stored), Vec::with_capacity(length));
    loop {
        let control = input.u8()?;
        for bit in 0..8 {
            if control & (1 << bit) == 0 {
                output.push(input.u8()?);
            } else {
                let [high, low] = input.bytes()?.map(usize::from);
                let extra = if high & 0x0F == 0x0F { input.u8()?.into() } else { 0 };
                let from = output.len().checked_sub((high & 0xF0) << 4 | low)?;
                for position in from..from + (high & 0x0F) + 3 + extra {
                    output.push(*output.get(position)?);
                }
            }
            if output.len() >= length {
                return Some(output);
            }
        }
    }
}
