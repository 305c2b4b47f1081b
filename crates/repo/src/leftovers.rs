//! Finds slots that an interrupted backup already stored.
//!
//! Origins only say where to look. A slot is reused if its digest equals that of the bytes just
//! read, and its frame reads back whole.

use std::collections::HashMap;

use crate::error::split_damage;
use crate::pack::FrameInfo;
use crate::{Digest, Extent, FrameReader, PackId, PackKind, RawPath, Repository, Result};

pub struct Leftovers<'repository> {
    repository: &'repository Repository,
    /// Memory follows files and packs, not frames: digests stay in the packs' indexes.
    spans: HashMap<RawPath, Vec<Span>>,
}

/// The part of one pack that has slots of one file.
struct Span {
    pack: PackId,
    frames: std::ops::Range<usize>,
    file_slots: std::ops::Range<u64>,
}

impl<'repository> Leftovers<'repository> {
    pub(crate) fn in_packs(
        repository: &'repository Repository,
        packs: impl Iterator<Item = PackId>,
    ) -> Result<Self> {
        let mut spans: HashMap<RawPath, Vec<Span>> = HashMap::new();
        for id in packs {
            let Ok(pack) = split_damage(repository.pack(id))? else { continue };
            for (position, frame) in
                pack.index.frames.iter().enumerate().filter(|_| pack.index.kind == PackKind::Files)
            {
                for origin in &frame.origins {
                    let end = origin.file_slot.saturating_add(origin.slots.into());
                    let of_file = spans.entry(origin.path.clone()).or_default();
                    match of_file.last_mut() {
                        Some(span) if span.pack == id => {
                            (span.frames.end, span.file_slots.end) = (position + 1, end)
                        }
                        _ => of_file.push(Span {
                            pack: id,
                            frames: position..position + 1,
                            file_slots: origin.file_slot..end,
                        }),
                    }
                }
            }
        }
        Ok(Leftovers { repository, spans })
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// For each digest of `path` from `first_slot` on, a one-slot extent with those bytes, if any.
    pub fn find(
        &self,
        reader: &mut FrameReader<'_>,
        path: &RawPath,
        first_slot: u64,
        digests: &[Digest],
    ) -> Result<Vec<Option<Extent>>> {
        let wanted = first_slot..first_slot + digests.len() as u64;
        let overlaps =
            |span: &&Span| span.file_slots.start < wanted.end && wanted.start < span.file_slots.end;
        let mut found = vec![None; digests.len()];
        for span in self.spans.get(path).into_iter().flatten().filter(overlaps) {
            let Ok(pack) = split_damage(self.repository.pack(span.pack))? else { continue };
            for frame in pack.index.frames.get(span.frames.clone()).unwrap_or_default() {
                let matches: Vec<_> = slots_from(frame, path, &wanted)
                    .map(|(file_slot, frame_slot)| ((file_slot - first_slot) as usize, frame_slot))
                    .filter(|&(index, frame_slot)| {
                        found[index].is_none() && frame.digests[frame_slot] == digests[index]
                    })
                    .collect();
                if !matches.is_empty() && split_damage(reader.check(frame.id))?.is_ok() {
                    for (index, frame_slot) in matches {
                        found[index] = Some(Extent::Stored {
                            frame: frame.id,
                            first_slot: frame_slot as u16,
                            slots: 1,
                        });
                    }
                }
            }
        }
        Ok(found)
    }
}

/// The file slots within `wanted` that a frame holds, each with its slot in the frame.
fn slots_from(
    frame: &FrameInfo,
    path: &RawPath,
    wanted: &std::ops::Range<u64>,
) -> impl Iterator<Item = (u64, usize)> {
    let starts = frame.origins.iter().scan(0, |next, origin| {
        Some((origin, std::mem::replace(next, *next + usize::from(origin.slots))))
    });
    starts.filter(move |(origin, _)| origin.path == *path).flat_map(|(origin, start)| {
        let end = origin.file_slot.saturating_add(origin.slots.into());
        (origin.file_slot.max(wanted.start)..end.min(wanted.end))
            .map(move |slot| (slot, start + (slot - origin.file_slot) as usize))
    })
}
