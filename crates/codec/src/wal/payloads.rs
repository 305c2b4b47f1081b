//! The pieces of data in WAL records: page images, new tuples, and structs of which nothing is known.
//!
//! A piece is recognized by its bytes rather than by its record's type, whose numbers differ between versions.

use std::rc::Rc;

use crate::column::{integers, strings};
use crate::page::{self, BLCKSZ};
use crate::parts::{Part, Parts};
use crate::rows::{self, Nulls, RowKind};
use crate::span::{Span, group_indexes, select};
use crate::stream::{Reader, Writer};
use crate::{Damaged, Result, ensure, heap, index, simd};

const STRUCT: u64 = 0;
const HEAP_TUPLE: u64 = 1;
const INDEX_TUPLE: u64 = 2;
/// A run of `xl_multi_insert_tuple`, each of which is a length and a tuple's body, at an even offset.
const HEAP_TUPLES: u64 = 3;
const DATALEN_BYTES: usize = 2;

/// A shorter image is kept as it is, since the pages could otherwise take many times the frame's size.
const MIN_IMAGE_BYTES: usize = BLCKSZ / 4;

/// An uncompressed image of a page, without the bytes from `hole_offset` that it is too short for.
pub struct Image {
    pub bytes: Span,
    pub hole_offset: usize,
}

/// Calls `found` with the body of each tuple in a multi-insert's data. Returns whether `piece` is such data.
fn multi_insert(source: &[u8], mut piece: Span, mut found: impl FnMut(Span)) -> bool {
    while piece.len() > DATALEN_BYTES {
        let length = heap::SIZE_OF_HEAP_HEADER + piece.number(source, 0, DATALEN_BYTES) as usize;
        let body = Span::new(piece.start as usize + DATALEN_BYTES, length);
        if body.end > piece.end || !heap::is_body(source, body) {
            return false;
        }
        found(body);
        if body.end == piece.end {
            return true;
        }
        // The server does not clear the byte that aligns the next tuple.
        piece = piece.skip(DATALEN_BYTES + length + length % 2);
    }
    false
}

pub fn write_data(writer: &mut Writer, source: &[u8], pieces: &[Span], kind: RowKind) {
    let classify = |&piece: &Span| match () {
        _ if heap::is_body(source, piece) => HEAP_TUPLE,
        _ if index::is_tuple(source, piece) => INDEX_TUPLE,
        _ if multi_insert(source, piece, drop) => HEAP_TUPLES,
        _ => STRUCT,
    };
    // A struct passes for a tuple now and then by chance.
    let is_tuples = pieces.iter().take(16).filter(|it| classify(it) != STRUCT).count() * 2
        > pieces.len().min(16);
    let classes =
        if is_tuples { pieces.iter().map(classify).collect() } else { vec![STRUCT; pieces.len()] };
    integers::write_counts(writer, &classes);
    for (class, indexes) in group_indexes(&classes) {
        let pieces = select(pieces, &indexes);
        writer.in_group(class, |writer| match class {
            HEAP_TUPLE => heap::write_bodies(writer, source, &pieces),
            INDEX_TUPLE => index::write(writer, source, &pieces),
            HEAP_TUPLES => write_multi_inserts(writer, source, &pieces),
            _ => rows::write(writer, source, &pieces, &Nulls::default(), kind),
        });
    }
}

fn write_multi_inserts(writer: &mut Writer, source: &[u8], pieces: &[Span]) {
    let (mut counts, mut bodies, mut paddings) = (Vec::new(), Vec::new(), Vec::new());
    for &piece in pieces {
        let first = bodies.len();
        multi_insert(source, piece, |body| {
            let padding = if body.end == piece.end { 0 } else { body.len() % 2 };
            paddings.push(body.number(source, body.len(), padding));
            bodies.push(body);
        });
        counts.push((bodies.len() - first) as u64);
    }
    integers::write_counts(writer, &counts);
    heap::write_bodies(writer, source, &bodies);
    integers::write(writer, &paddings, 1);
}

pub fn read_data(reader: &mut Reader<'_>, count: usize) -> Result<Parts> {
    let mut parts = Parts::new(count);
    for (class, indexes) in group_indexes(&integers::read_counts(reader, count)?) {
        let pieces = match class {
            STRUCT => rows::read(reader, indexes.len(), &Nulls::default()),
            HEAP_TUPLE => heap::read_bodies(reader, indexes.len()),
            INDEX_TUPLE => index::read(reader, indexes.len()),
            HEAP_TUPLES => read_multi_inserts(reader, indexes.len()),
            _ => Err(Damaged),
        };
        parts.append_to(indexes, pieces?);
    }
    Ok(parts)
}

fn read_multi_inserts(reader: &mut Reader<'_>, count: usize) -> Result<Parts> {
    let counts = integers::read_counts(reader, count)?;
    ensure(!counts.contains(&0))?;
    let tuple_count =
        reader.reserve_in_frame(counts.iter().sum(), DATALEN_BYTES + heap::SIZE_OF_HEAP_HEADER)?;
    let bodies = heap::read_bodies(reader, tuple_count)?;
    let values = integers::read(reader, tuple_count, 1)?;
    let (mut lengths, mut end) = (simd::map(bodies.lengths(), |length| length % 2), 0);
    for &count in &counts {
        end += count as usize;
        lengths[end - 1] = 0;
    }
    let datalen =
        |length: u32| (length as u16).wrapping_sub(heap::SIZE_OF_HEAP_HEADER as u16).into();
    let mut items =
        Parts::of(tuple_count, Part::Numbers(DATALEN_BYTES, simd::map(bodies.lengths(), datalen)));
    items.append(bodies);
    items.push(Part::Words { values, lengths });
    Ok(Parts::of(count, Part::Lists { counts, items }))
}

/// Puts the holes back, and stores the images as pages.
pub fn write_images(writer: &mut Writer, source: &[u8], images: &[Image]) {
    let (mut lengths, mut pages, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for &Image { bytes, hole_offset } in images {
        if !(MIN_IMAGE_BYTES.max(hole_offset)..=BLCKSZ).contains(&bytes.len()) {
            lengths.push(0);
            others.push(bytes);
            continue;
        }
        let (before, after) = bytes.of(source).split_at(hole_offset);
        pages.extend_from_slice(before);
        pages.resize(pages.len() + BLCKSZ - bytes.len(), 0);
        pages.extend_from_slice(after);
        lengths.push(bytes.len() as u64);
    }
    integers::write(writer, &lengths, 2);
    strings::write_joined(writer, source, &others);
    page::write(writer, &pages, true);
}

/// Returns the images of each block. `hole_offsets` has a column of `count` values for each block.
pub fn read_images(
    reader: &mut Reader<'_>,
    hole_offsets: &[Vec<u64>],
    count: usize,
) -> Result<Vec<Parts>> {
    let lengths = integers::read(reader, hole_offsets.len() * count, 2)?;
    let page_count = lengths.iter().filter(|&&length| length != 0).count();
    let (other_bytes, others) =
        strings::read(reader, lengths.len() - page_count)?.concatenate(reader)?;
    let mut bytes = vec![0; reader.reserve(page_count as u64, BLCKSZ)? * BLCKSZ];
    page::read(reader, &mut bytes)?;
    let other_start = bytes.len() as u32;
    bytes.extend(other_bytes);

    let (bytes, mut others, mut page_start) = (Rc::new(bytes), others.into_iter(), 0);
    let mut blocks = Vec::new();
    for (lengths, hole_offsets) in lengths.chunks(count).zip(hole_offsets) {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for (&length, &hole_offset) in lengths.iter().zip(hole_offsets) {
            if length == 0 {
                let Span { start, end } = others.next().ok_or(Damaged)?;
                before.push(Span { start: other_start + start, end: other_start + end });
                after.push(Span::default());
                continue;
            }
            ensure(hole_offset <= length && length as usize <= BLCKSZ)?;
            let rest = (length - hole_offset) as usize;
            before.push(Span::new(page_start, hole_offset as usize));
            page_start += BLCKSZ;
            after.push(Span::new(page_start - rest, rest));
        }
        let mut images = Parts::of(count, Part::Slices(Rc::clone(&bytes), before));
        images.push(Part::Slices(Rc::clone(&bytes), after));
        blocks.push(images);
    }
    Ok(blocks)
}
