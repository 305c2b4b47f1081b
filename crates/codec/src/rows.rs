//! Splits rows of attributes into a column for each field.
//!
//! The layout of the fields is inferred from the rows themselves, so no catalog is needed, and is stored with
//! them. A wrong layout costs only size: whatever follows a row's last field is kept, and rows that the layout
//! does not fit get another.

mod field;
mod inference;
mod layout_cache;
mod nulls;
mod sample;

use field::{EXTERNAL_HEADER, Field, MAX_SHORT_VARLENA_BYTES, form};
pub use layout_cache::{LayoutCache, RowKind};
pub use nulls::Nulls;

use crate::column::{integers, strings};
use crate::parts::{Part, Parts, split_by_flag};
use crate::span::{Span, align, group_indexes, mask, number_at, select};
use crate::stream::{Reader, Writer};
use crate::{Result, ensure, simd};

/// Fewer rows are kept whole.
const MIN_ROWS: usize = 16;
/// How many layouts are tried on rows that the ones before did not fit.
const MAX_LAYOUTS: u32 = 3;
const MAX_FIELDS: usize = 4096;

enum Column {
    Numbers(Vec<u64>, usize),
    Varlenas { forms: Vec<u64>, data: Vec<Span> },
}

pub fn write(writer: &mut Writer, source: &[u8], rows: &[Span], nulls: &Nulls, kind: RowKind) {
    writer.next_column(|writer| write_with_layouts(writer, source, rows, nulls, kind, MAX_LAYOUTS));
}

fn write_with_layouts(
    writer: &mut Writer,
    source: &[u8],
    rows: &[Span],
    nulls: &Nulls,
    kind: RowKind,
    layouts_left: u32,
) {
    if rows.is_empty() {
        return;
    }
    let layout = match rows.len() < MIN_ROWS || layouts_left == 0 {
        true => Vec::new(),
        false => writer.layouts.layout_for(source, rows, nulls, kind),
    };
    writer.number(layout.len() as u64);
    layout.iter().for_each(|field| field.write(writer));

    let mut misfits = vec![0; rows.len()];
    let (mut columns, mut rests) = split(&layout, source, rows, nulls, &mut misfits);
    integers::write_counts(writer, &misfits);
    let (fitting, others) = split_by_flag(&misfits);
    if !others.is_empty() {
        let (rows, nulls) = (select(rows, &fitting), nulls.select(&fitting));
        (columns, rests) = split(&layout, source, &rows, &nulls, &mut misfits);
    }
    writer.in_group(crate::choices::key_of(&layout), |writer| {
        for column in columns {
            match column {
                Column::Numbers(values, width) => integers::write(writer, &values, width),
                Column::Varlenas { forms, data } => {
                    writer.next_column(|it| write_varlenas(it, source, &forms, &data))
                }
            }
        }
        strings::write(writer, source, &rests);
    });
    let (rows, nulls) = (select(rows, &others), nulls.select(&others));
    write_with_layouts(writer, source, &rows, &nulls, kind, layouts_left.saturating_sub(1));
}

/// Returns the columns, and what follows each row's last field. Sets the flag in `misfits` of each row that the
/// layout does not fit, after which the results mean nothing.
fn split(
    layout: &[Field],
    source: &[u8],
    rows: &[Span],
    nulls: &Nulls,
    misfits: &mut [u64],
) -> (Vec<Column>, Vec<Span>) {
    let (mut columns, fields, bytes) = split_leading_numbers(layout, source, rows, misfits);
    let mut rests = simd::map(rows, |row| row.skip(bytes.min(row.len())));
    for &field in &layout[fields..] {
        let mut cursor = Cursor { source, rows, rests: &mut rests, misfits };
        match field.attribute {
            Some(attribute) => {
                let present = nulls.rows_with(attribute, rows.len());
                cursor.take(field, present.iter().map(|&row| row as usize), &mut columns)
            }
            None => cursor.take(field, 0..rows.len(), &mut columns),
        }
    }
    (columns, rests)
}

/// Does the work of [`split`] for the first fields, as far as each is a number that every row has at the same offset.
/// That is several times as fast. Also returns how many fields and bytes those are.
fn split_leading_numbers(
    layout: &[Field],
    source: &[u8],
    rows: &[Span],
    misfits: &mut [u64],
) -> (Vec<Column>, usize, usize) {
    let (mut columns, mut end) = (Vec::new(), 0);
    for field in layout {
        let (None, Some(width @ 1..=8)) = (field.attribute, field.width.map(usize::from)) else {
            break;
        };
        let (start, column) = (align(end, field.alignment.into()), |offset, width| {
            Vec::from_iter(rows.iter().map(|row| row.number(source, offset, width)))
        });
        if start != end {
            simd::update(misfits, &column(end, start - end), |it, padding| it | padding.min(1));
        }
        columns.push(Column::Numbers(column(start, width), width));
        end = start + width;
    }
    simd::update(misfits, rows, |it, row| it | u64::from(row.len() < end));
    let fields = columns.len();
    (columns, fields, end)
}

struct Cursor<'a> {
    source: &'a [u8],
    rows: &'a [Span],
    rests: &'a mut [Span],
    misfits: &'a mut [u64],
}

impl Cursor<'_> {
    #[inline(always)]
    fn locate(&mut self, field: Field, row: usize) -> (u64, Span) {
        let Some(value) = field.locate(self.source, self.rows[row], self.rests[row].start) else {
            self.misfits[row] = 1;
            return (0, Span::default());
        };
        self.rests[row].start = value.data.end;
        (value.form, value.data)
    }

    /// Moves past `field` in the rows at `indexes`, and adds its values to `columns`.
    fn take(
        &mut self,
        field: Field,
        indexes: impl ExactSizeIterator<Item = usize>,
        columns: &mut Vec<Column>,
    ) {
        let source = self.source;
        match field.width {
            None => {
                let field = Field::varlena(field.alignment);
                let (mut forms, mut data) =
                    (vec![0; indexes.len()], vec![Span::default(); indexes.len()]);
                for ((row, form), span) in indexes.zip(&mut forms).zip(&mut data) {
                    (*form, *span) = self.locate(field, row);
                }
                columns.push(Column::Varlenas { forms, data });
            }
            Some(width @ 16) => {
                let field = Field::fixed(width, field.alignment);
                let starts =
                    Vec::from_iter(indexes.map(|row| self.locate(field, row).1.start as usize));
                for offset in [0, 8] {
                    let values = starts.iter().map(|start| number_at(source, start + offset, 8));
                    columns.push(Column::Numbers(values.collect(), 8));
                }
            }
            Some(width) => {
                let (field, width) = (Field::fixed(width, field.alignment), usize::from(width));
                let (mut values, mask) = (vec![0; indexes.len()], mask(width));
                for (row, value) in indexes.zip(&mut values) {
                    *value = self.locate(field, row).1.number(source, 0, 8) & mask;
                }
                columns.extend((width != 0).then_some(Column::Numbers(values, width)));
            }
        }
    }
}

/// Compressed values and TOAST pointers go into columns of their own, since they are nothing like the others.
fn varlena_groups(forms: &[u64]) -> Vec<(u64, Vec<u32>)> {
    group_indexes(&simd::map(forms, |it| it.max(form::LONG)))
}

fn write_varlenas(writer: &mut Writer, source: &[u8], forms: &[u64], data: &[Span]) {
    integers::write_counts(writer, forms);
    if simd::fold(forms, 0, u64::max) <= form::LONG {
        return strings::write(writer, source, data);
    }
    for (_, indexes) in varlena_groups(forms) {
        strings::write(writer, source, &select(data, &indexes));
    }
}

pub fn read(reader: &mut Reader<'_>, count: usize, nulls: &Nulls) -> Result<Parts> {
    if count == 0 {
        return Ok(Parts::new(0));
    }
    let fields = reader.number_up_to(MAX_FIELDS)?;
    let layout: Vec<Field> = (0..fields).map(|_| Field::read(reader)).collect::<Result<_>>()?;
    let (fitting, others) = split_by_flag(&integers::read_counts(reader, count)?);
    if others.is_empty() {
        return read_columns(reader, &layout, count, nulls);
    }
    reader.reserve(count as u64, 8 * nulls.0.len())?;
    let mut parts = Parts::new(count);
    let rows = read_columns(reader, &layout, fitting.len(), &nulls.select(&fitting))?;
    parts.append_to(fitting, rows);
    let rows = reader.nested(|reader| read(reader, others.len(), &nulls.select(&others)))?;
    parts.append_to(others, rows);
    Ok(parts)
}

fn read_columns(
    reader: &mut Reader<'_>,
    layout: &[Field],
    count: usize,
    nulls: &Nulls,
) -> Result<Parts> {
    let mut rows = Parts::new(count);
    for &field in layout {
        reader.reserve(count as u64, 4)?;
        match field.attribute {
            Some(attribute) => {
                let present = nulls.rows_with(attribute, count);
                let values = read_field(reader, field, &select(rows.lengths(), &present))?;
                rows.append_to(present, values);
            }
            None => rows.append(read_field(reader, field, rows.lengths())?),
        }
    }
    rows.append(strings::read(reader, count)?);
    Ok(rows)
}

/// Reads one field of rows whose earlier fields end at `offsets`.
fn read_field(reader: &mut Reader<'_>, field: Field, offsets: &[u32]) -> Result<Parts> {
    let (count, alignment) = (offsets.len(), usize::from(field.alignment));
    let Some(width) = field.width.map(usize::from) else {
        return read_varlenas(reader, alignment, offsets);
    };
    let mut parts = Parts::of(count, Part::padding(offsets, |_| alignment));
    for _ in 0..width.div_ceil(8) {
        parts.push(Part::Numbers(width.min(8), integers::read(reader, count, width.min(8))?));
    }
    Ok(parts)
}

fn read_varlenas(reader: &mut Reader<'_>, alignment: usize, offsets: &[u32]) -> Result<Parts> {
    let count = offsets.len();
    let forms = integers::read_counts(reader, count)?;
    let highest_form = simd::fold(&forms, 0, u64::max);
    ensure(highest_form <= form::EXTERNAL)?;
    let mut data = Parts::new(count);
    if highest_form <= form::LONG {
        data = strings::read(reader, count)?;
    } else {
        for (_, indexes) in varlena_groups(&forms) {
            let strings = strings::read(reader, indexes.len())?;
            data.append_to(indexes, strings);
        }
    }
    let is_short = |length: u32| length as usize <= MAX_SHORT_VARLENA_BYTES;
    let mut lengths = data.lengths().to_vec();
    simd::update(&mut lengths, &forms, |length, form| match form {
        form::USUAL if is_short(length) => 1,
        form::EXTERNAL => 2,
        _ => 4,
    });
    let mut values = forms;
    simd::update(&mut values, data.lengths(), |form, length| match form {
        form::USUAL if is_short(length) => u64::from(length + 1) << 1 | 1,
        form::EXTERNAL => EXTERNAL_HEADER,
        _ => u64::from(length.wrapping_add(4) << 2) | form & form::COMPRESSED,
    });
    let padding = Part::padding(offsets, |row| if lengths[row] == 4 { alignment } else { 1 });
    let mut parts = Parts::of(count, padding);
    parts.push(Part::Words { values, lengths });
    parts.append(data);
    Ok(parts)
}
