//! Maps a range of a file to the stored blocks that hold it.

use quietio::{BLOCK_BYTES, Buffer, Digest, FileRange};

use crate::{Extent, FrameReader, Repository, Result};

/// A backed-up file's extents (runs of stored blocks), each with the file's block number at which it ends.
pub struct FileMap(Vec<(u64, Extent)>);

impl FileMap {
    pub fn new(extents: &[Extent]) -> Self {
        let mut end = 0;
        let with_end = |&extent: &Extent| {
            end += extent.blocks();
            (end, extent)
        };
        FileMap(extents.iter().map(with_end).collect())
    }

    /// The block numbers of the extent that holds `block`, which must be in the file.
    pub fn extent_around(&self, block: u64) -> std::ops::Range<u64> {
        let (end, extent) = self.0[self.0.partition_point(|&(end, _)| end <= block)];
        end - extent.blocks()..end
    }

    /// The extents (runs of stored blocks) that make up a range of the backed-up file, trimmed to that range.
    pub fn extents_of(&self, range: FileRange) -> impl Iterator<Item = Extent> {
        let (first, last) = (range.first_block(), range.first_block() + range.blocks() as u64);
        let from_first = &self.0[self.0.partition_point(|&(end, _)| end <= first)..];
        from_first.iter().map_while(move |&(end, extent)| {
            let start = end - extent.blocks();
            let skipped = first.saturating_sub(start);
            let blocks =
                end.min(last).checked_sub(start.max(first)).filter(|&blocks| blocks > 0)?;
            Some(match extent {
                Extent::Stored { frame, first_block, .. } => Extent::Stored {
                    frame,
                    first_block: first_block.saturating_add(skipped as u16),
                    blocks: blocks as u16,
                },
                Extent::Zeros { .. } => Extent::Zeros { blocks: blocks as u32 },
            })
        })
    }
}

impl FrameReader<'_> {
    /// Reads and checks the stored blocks that `extents` name, which must total at most 1 MiB, and returns
    /// them one after another.
    pub(crate) fn gather<'a>(
        &'a mut self,
        extents: &[Extent],
        scratch: &'a mut Buffer,
    ) -> Result<&'a [u8]> {
        if let [only] = extents
            && let Some((frame, blocks)) = only.stored()
        {
            return self.blocks(frame, blocks);
        }
        let (mut stored, mut length) = (Vec::new(), 0);
        for extent in extents {
            let place = length..length + extent.blocks() as usize * BLOCK_BYTES;
            length = place.end;
            match extent.stored() {
                Some((frame, blocks)) => stored.push((frame, blocks, place)),
                None => scratch[place].fill(0),
            }
        }
        // The reads are sorted so that each compressed frame is decompressed once, however the file's blocks
        // alternate between frames.
        stored.sort_by_key(|(frame, ..)| *frame);
        for (frame, blocks, place) in stored {
            scratch[place].copy_from_slice(self.blocks(frame, blocks)?);
        }
        Ok(&scratch[..length])
    }
}

impl Repository {
    /// Returns the digest of each 8 KiB block in the given runs of a backed-up file's blocks. The digests
    /// were stored by the backup, so the data itself is not read.
    pub fn digests(&self, extents: &[Extent]) -> Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for extent in extents {
            match extent.stored() {
                Some((frame, blocks)) => {
                    let mut pack = self.pack(frame.pack)?;
                    // Expiry may have dropped the blocks of a backup that only the second repository still has.
                    if self.second.is_some() && pack.locate(frame, blocks.clone()).is_err() {
                        pack = self.successor(&pack)?.unwrap_or(pack);
                    }
                    let (info, positions) = pack.locate(frame, blocks)?;
                    digests.extend_from_slice(&info.digests[positions]);
                }
                None => {
                    let zeros = Digest::of(&[0; BLOCK_BYTES]);
                    digests.extend(std::iter::repeat_n(zeros, extent.blocks() as usize));
                }
            }
        }
        Ok(digests)
    }
}
