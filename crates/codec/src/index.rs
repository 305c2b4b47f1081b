//! Index tuples (`IndexTupleData` in `access/itup.h`), and the posting lists of B-trees (`access/nbtree.h`).

use crate::column::integers;
use crate::column::tids::{self, TID_BYTES, swap_halves};
use crate::parts::{Part, Parts};
use crate::rows::{self, Nulls, RowKind};
use crate::span::{Span, group_indexes, indexes_with_bits, maxalign, select};
use crate::stream::{Reader, Writer};
use crate::{Result, ensure, simd};

const HEADER_BYTES: usize = 8;
/// `IndexAttributeBitMapData` with its padding.
const BITMAP_BYTES: usize = 8;
const T_INFO_SHIFT: u32 = 48;
const INDEX_SIZE_MASK: u64 = 0x1FFF;
const INDEX_ALT_TID_MASK: u64 = 0x2000;
const INDEX_VAR_MASK: u64 = 0x4000;
const INDEX_NULL_MASK: u64 = 0x8000;
const BT_OFFSET_MASK: u64 = 0x0FFF;
const BT_IS_POSTING: u64 = 0x2000;

/// Whether [`write`] can encode the tuple.
#[inline]
pub fn is_tuple(source: &[u8], tuple: Span) -> bool {
    let t_info = tuple.number(source, 0, HEADER_BYTES) >> T_INFO_SHIFT;
    (t_info & INDEX_SIZE_MASK) as usize == tuple.len() && tuple.len() >= data_offset(t_info)
}

#[inline(always)]
fn data_offset(t_info: u64) -> usize {
    HEADER_BYTES + if t_info & INDEX_NULL_MASK == 0 { 0 } else { BITMAP_BYTES }
}

/// The offset and the number of the TIDs, if the tuple ends with a posting list as the server makes one.
#[inline]
fn posting_list(source: &[u8], tuple: Span, header: u64) -> Option<(usize, usize)> {
    let (t_info, ip_posid) = (header >> T_INFO_SHIFT, header >> 32 & 0xFFFF);
    if t_info & INDEX_ALT_TID_MASK == 0 || ip_posid & !BT_OFFSET_MASK != BT_IS_POSTING {
        return None;
    }
    let (offset, count) = (swap_halves(header) as usize, (ip_posid & BT_OFFSET_MASK) as usize);
    let end = offset + count * TID_BYTES;
    (count >= 2
        && offset >= data_offset(t_info)
        && maxalign(end) == tuple.len()
        && tuple.number(source, end, tuple.len() - end) == 0)
        .then_some((offset, count))
}

// A tuple's class keeps unlike tuples in separate columns: pivot tuples, and the keys of different indexes.
const CLASS_PIVOT: u64 = 1;
const CLASS_VARIABLE: u64 = 2;
const CLASS_KEY_BYTES_SHIFT: u32 = 2;

pub fn write(writer: &mut Writer, source: &[u8], tuples: &[Span]) {
    let headers = Vec::from_iter(tuples.iter().map(|tuple| tuple.number(source, 0, HEADER_BYTES)));
    let mut classes = vec![0; tuples.len()];
    for ((class, &tuple), &header) in classes.iter_mut().zip(tuples).zip(&headers) {
        let (t_info, list) = (header >> T_INFO_SHIFT, posting_list(source, tuple, header));
        let is_pivot = t_info & INDEX_ALT_TID_MASK != 0 && list.is_none();
        let key_bytes = list.map_or(tuple.len(), |(offset, _)| offset) - data_offset(t_info);
        *class = (u64::from(is_pivot) * CLASS_PIVOT)
            | match t_info & INDEX_VAR_MASK {
                0 => (key_bytes as u64) << CLASS_KEY_BYTES_SHIFT,
                _ => CLASS_VARIABLE,
            };
    }
    integers::write_counts(writer, &classes);
    for (class, indexes) in group_indexes(&classes) {
        let (tuples, headers) = (select(tuples, &indexes), select(&headers, &indexes));
        writer.in_group(class, |writer| write_class(writer, source, tuples, &headers));
    }
}

fn write_class(writer: &mut Writer, source: &[u8], mut tuples: Vec<Span>, headers: &[u64]) {
    let has_nulls = simd::map(headers, |header| header >> 63);
    integers::write_counts(writer, &has_nulls);
    let with_nulls = indexes_with_bits(&has_nulls, u64::MAX);
    let bitmap = |&row: &u32| tuples[row as usize].number(source, HEADER_BYTES, BITMAP_BYTES);
    let bitmaps = Vec::from_iter(with_nulls.iter().map(bitmap));
    integers::write(writer, &bitmaps, BITMAP_BYTES);

    let (mut extra_tids, mut tids) = (vec![0; tuples.len()], Vec::with_capacity(tuples.len()));
    for ((tuple, &header), extra) in tuples.iter_mut().zip(headers).zip(&mut extra_tids) {
        match posting_list(source, *tuple, header) {
            Some((offset, count)) => {
                tids.extend(
                    (0..count).map(|it| tuple.number(source, offset + it * TID_BYTES, TID_BYTES)),
                );
                (tuple.end, *extra) = (tuple.start + offset as u32, count as u64 - 1);
            }
            None => tids.push(header & !(0xFFFF << T_INFO_SHIFT)),
        }
        *tuple = tuple.skip(data_offset(header >> T_INFO_SHIFT));
    }
    integers::write_counts(writer, &extra_tids);
    tids::write(writer, &tids);
    rows::write(
        writer,
        source,
        &tuples,
        &nulls(&bitmaps, &with_nulls, tuples.len()),
        RowKind::IndexKey,
    );
}

/// A tuple does not say how many attributes it has, so the last one that is ever present ends the bitmap.
fn nulls(bitmaps: &[u64], with_nulls: &[u32], count: usize) -> Nulls {
    let mut nulls = Nulls::default();
    if !with_nulls.is_empty() {
        let present = bitmaps.iter().fold(1, |bits, bitmap| bits | bitmap);
        nulls.push(
            bitmaps,
            u64::MAX >> present.leading_zeros().saturating_sub(1),
            with_nulls,
            count,
        );
    }
    nulls
}

pub fn read(reader: &mut Reader<'_>, count: usize) -> Result<Parts> {
    let mut parts = Parts::new(count);
    for (class, indexes) in group_indexes(&integers::read_counts(reader, count)?) {
        let tuples = read_class(reader, class, indexes.len())?;
        parts.append_to(indexes, tuples);
    }
    Ok(parts)
}

fn read_class(reader: &mut Reader<'_>, class: u64, count: usize) -> Result<Parts> {
    let has_nulls = integers::read_counts(reader, count)?;
    let with_nulls = indexes_with_bits(&has_nulls, u64::MAX);
    let bitmaps = integers::read(reader, with_nulls.len(), BITMAP_BYTES)?;
    let mut list_lengths = integers::read_counts(reader, count)?;
    ensure(simd::fold(&list_lengths, 0, u64::max) < BT_OFFSET_MASK)?;
    let tid_count =
        reader.reserve_in_frame(list_lengths.iter().sum::<u64>() + count as u64, TID_BYTES)?;
    let tids = tids::read(reader, tid_count)?;
    let keys = rows::read(reader, count, &nulls(&bitmaps, &with_nulls, count))?;

    let flags = if class & CLASS_PIVOT == 0 { 0 } else { INDEX_ALT_TID_MASK }
        | if class & CLASS_VARIABLE == 0 { 0 } else { INDEX_VAR_MASK };
    let mut headers = has_nulls;
    simd::update(&mut headers, keys.lengths(), |has_nulls, key_bytes| {
        let flags = flags | if has_nulls == 0 { 0 } else { INDEX_NULL_MASK };
        (flags | (data_offset(flags) as u64 + u64::from(key_bytes)) & INDEX_SIZE_MASK)
            << T_INFO_SHIFT
    });
    let (mut listed, mut paddings) =
        (Vec::with_capacity(tid_count.min(2 * (tid_count - count))), Vec::new());
    if tid_count == count {
        simd::update(&mut headers, &tids, |header, tid| header | tid);
    } else {
        let mut rest = &tids[..];
        paddings = vec![0; count];
        for ((header, length), padding) in
            headers.iter_mut().zip(&mut list_lengths).zip(&mut paddings)
        {
            let own = rest.split_off(..*length as usize + 1).expect("the TIDs were counted");
            if let &[tid] = own {
                *header |= tid;
                continue;
            }
            let (t_info, count) = (*header >> T_INFO_SHIFT, own.len() as u64);
            let offset = t_info & INDEX_SIZE_MASK;
            let end = offset as usize + own.len() * TID_BYTES;
            let t_info = t_info & !INDEX_SIZE_MASK | INDEX_ALT_TID_MASK | maxalign(end) as u64;
            *header = swap_halves(offset) | (BT_IS_POSTING | count) << 32 | t_info << T_INFO_SHIFT;
            (*length, *padding) = (count, (maxalign(end) - end) as u32);
            listed.extend_from_slice(own);
        }
    }
    let mut parts = Parts::of(count, Part::Numbers(HEADER_BYTES, headers));
    let bitmaps = Parts::of(with_nulls.len(), Part::Numbers(BITMAP_BYTES, bitmaps));
    parts.append_to(with_nulls, bitmaps);
    parts.append(keys);
    if !listed.is_empty() {
        let items = Parts::of(listed.len(), Part::Numbers(TID_BYTES, listed));
        parts.push(Part::Lists { counts: list_lengths, items });
        parts.push(Part::Zeros(paddings));
    }
    Ok(parts)
}
