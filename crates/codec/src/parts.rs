//! Decoded columns that are waiting to be put back into their rows.
//!
//! A row's place in a page or in the WAL depends on its length, which is known only when all of its columns are
//! decoded. A decoder therefore returns [`Parts`], whose caller asks for the lengths, and then has each
//! column written straight to its place.

use std::rc::Rc;

use crate::span::{Span, indexes_where, select, set_bits_at};
use crate::{Damaged, Result, simd};

/// So many rows stay in the processor's first cache while one part after another is written to them.
const ROWS_IN_CACHE: usize = 192;

/// One piece of each row.
pub enum Part {
    /// Numbers of the given number of bytes.
    Numbers(usize, Vec<u64>),
    /// Numbers, each with its own number of bytes.
    Words { values: Vec<u64>, lengths: Vec<u32> },
    /// As many zero bytes as each number says.
    Zeros(Vec<u32>),
    /// The same bytes in every row.
    Repeated(Vec<u8>),
    /// Spans, which must be valid, of a buffer.
    Slices(Rc<Vec<u8>>, Vec<Span>),
    /// Pieces of only the rows at these indexes.
    Some(Vec<u32>, Parts),
    /// For each row, as many of the items as its count says.
    Lists { counts: Vec<u64>, items: Parts },
}

/// A number of rows, each of which is its parts one after another.
pub struct Parts {
    parts: Vec<Part>,
    /// Damaged input can make these wrap round, which [`Parts::write`] then notices.
    lengths: Vec<u32>,
}

impl Parts {
    pub fn new(rows: usize) -> Parts {
        Parts { parts: Vec::new(), lengths: vec![0; rows] }
    }

    pub fn of(rows: usize, part: Part) -> Parts {
        let mut parts = Parts::new(rows);
        parts.push(part);
        parts
    }

    pub fn lengths(&self) -> &[u32] {
        &self.lengths
    }

    pub fn push(&mut self, part: Part) {
        let totals = &mut self.lengths[..];
        match &part {
            Part::Zeros(lengths) if simd::fold(lengths, 0, |bits, it| bits | it) == 0 => return,
            Part::Repeated(bytes) if bytes.is_empty() => return,
            Part::Numbers(width, _) => {
                simd::map_in_place(totals, |it| it.wrapping_add(*width as u32))
            }
            Part::Repeated(bytes) => {
                simd::map_in_place(totals, |it| it.wrapping_add(bytes.len() as u32))
            }
            Part::Words { lengths, .. } | Part::Zeros(lengths) => {
                simd::update(totals, lengths, u32::wrapping_add)
            }
            Part::Slices(_, spans) => {
                simd::update(totals, spans, |it, span| it.wrapping_add(span.end - span.start))
            }
            Part::Some(rows, parts) => {
                for (&row, &length) in rows.iter().zip(&parts.lengths) {
                    totals[row as usize] = totals[row as usize].wrapping_add(length);
                }
            }
            Part::Lists { counts, items } => {
                let mut lengths = items.lengths.iter();
                for (total, &count) in totals.iter_mut().zip(counts) {
                    let own = lengths.by_ref().take(count as usize);
                    *total = own.fold(*total, |sum, &length| sum.wrapping_add(length));
                }
            }
        }
        self.parts.push(part);
    }

    /// Adds each of `other`'s rows to the end of the same row.
    pub fn append(&mut self, other: Parts) {
        simd::update(&mut self.lengths, &other.lengths, u32::wrapping_add);
        self.parts.extend(other.parts);
    }

    /// Adds `other`'s rows to the ends of the rows at `indexes`, which ascend.
    pub fn append_to(&mut self, indexes: Vec<u32>, other: Parts) {
        match indexes.len() {
            0 => {}
            count if count == self.lengths.len() => self.append(other),
            _ => self.push(Part::Some(indexes, other)),
        }
    }

    /// Writes each row at its position in `output`, where there must be zeros, and moves the position past it.
    pub fn write(&self, output: &mut [u8], positions: &mut [u32]) -> Result<()> {
        for parts in self.parts.chunk_by(|a, b| !a.is_nested() && !b.is_nested()) {
            let at_once = if parts[0].is_nested() { positions.len().max(1) } else { ROWS_IN_CACHE };
            for (first, positions) in (0..).step_by(at_once).zip(positions.chunks_mut(at_once)) {
                parts.iter().try_for_each(|part| part.write(output, first, positions))?;
            }
        }
        Ok(())
    }

    /// Writes the rows one after another into a new buffer.
    pub fn concatenate(
        &self,
        reader: &mut crate::stream::Reader<'_>,
    ) -> Result<(Vec<u8>, Vec<Span>)> {
        let lengths = self.lengths.iter().map(|&length| u64::from(length));
        let mut bytes = vec![0; reader.reserve(lengths.clone().sum(), 1)?];
        let spans = crate::span::consecutive(lengths);
        self.write(&mut bytes, &mut simd::map(&spans, |span| span.start))?;
        Ok((bytes, spans))
    }
}

impl Part {
    /// The zeros that align each of `offsets` as `alignment_of` says for its index.
    #[inline]
    pub fn padding(offsets: &[u32], alignment_of: impl Fn(usize) -> usize) -> Part {
        let padding = |(index, &offset): (usize, &u32)| {
            offset.wrapping_neg() & (alignment_of(index) as u32 - 1)
        };
        Part::Zeros(offsets.iter().enumerate().map(padding).collect())
    }

    fn is_nested(&self) -> bool {
        matches!(self, Part::Some(..) | Part::Lists { .. })
    }

    /// Writes this part of the rows from `first` on, one for each position. A nested part writes all its rows.
    fn write(&self, output: &mut [u8], first: usize, positions: &mut [u32]) -> Result<()> {
        let rows = first..first + positions.len();
        match self {
            Part::Numbers(width, values) => {
                set_numbers(output, positions, &values[rows]);
                simd::map_in_place(positions, |it| it.saturating_add(*width as u32));
            }
            Part::Words { values, lengths } => {
                set_numbers(output, positions, &values[rows.clone()]);
                simd::update(positions, &lengths[rows], u32::saturating_add);
            }
            Part::Zeros(lengths) => simd::update(positions, &lengths[rows], u32::saturating_add),
            Part::Repeated(bytes) => {
                positions.iter_mut().try_for_each(|position| copy(output, position, bytes))?
            }
            Part::Slices(bytes, spans) => {
                for (position, span) in positions.iter_mut().zip(&spans[rows]) {
                    copy(output, position, span.of(bytes))?;
                }
            }
            Part::Some(rows, parts) => {
                let mut own = select(positions, rows);
                parts.write(output, &mut own)?;
                rows.iter().zip(own).for_each(|(&row, end)| positions[row as usize] = end);
            }
            Part::Lists { counts, items } => {
                let mut starts = Vec::with_capacity(items.lengths.len());
                let mut lengths = items.lengths.iter();
                for (position, &count) in positions.iter_mut().zip(counts) {
                    for &length in lengths.by_ref().take(count as usize) {
                        starts.push(*position);
                        *position = position.saturating_add(length);
                    }
                }
                items.write(output, &mut starts)?;
            }
        }
        Ok(())
    }
}

pub fn set_numbers(output: &mut [u8], positions: &[u32], values: &[u64]) {
    if simd::fold(values, 0, |bits, value| bits | value) != 0 {
        for (&position, &value) in positions.iter().zip(values) {
            set_bits_at(output, position as usize, value);
        }
    }
}

#[inline]
fn copy(output: &mut [u8], position: &mut u32, bytes: &[u8]) -> Result<()> {
    let start = *position as usize;
    output.get_mut(start..start + bytes.len()).ok_or(Damaged)?.copy_from_slice(bytes);
    *position += bytes.len() as u32;
    Ok(())
}

/// Splits the indexes of `flags` into those of zeros and those of other values.
pub fn split_by_flag(flags: &[u64]) -> (Vec<u32>, Vec<u32>) {
    if simd::fold(flags, 0, |bits, flag| bits | flag) == 0 {
        return ((0..flags.len() as u32).collect(), Vec::new());
    }
    (indexes_where(flags, |flag| flag == 0), indexes_where(flags, |flag| flag != 0))
}
