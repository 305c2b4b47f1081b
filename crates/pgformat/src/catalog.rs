//! Just enough of the system catalogs to put names to numbers.

use crate::Major;
use crate::fields::{Cursor, split_at_first};

pub const PG_CLASS: u32 = 1259;
pub const PG_DATABASE: u32 = 1262;
pub const PG_NAMESPACE: u32 = 2615;
/// The file that says where the catalogs are that pg_class cannot locate.
pub const RELATION_MAP: &str = "pg_filenode.map";

const PAGE_LOWER_OFFSET: usize = 12;
const PAGE_HEADER_BYTES: usize = 24;
const NORMAL_POINTER: u32 = 1;
const ROW_COLUMNS_OFFSET: usize = 22;
const NAME_BYTES: usize = 64;

/// The number and the columns of each row on a table's page, dead ones included.
pub fn rows_of(page: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let lower = page.get(PAGE_LOWER_OFFSET..).and_then(|rest| Cursor(rest).u16());
    let pointers = lower.and_then(|lower| page.get(PAGE_HEADER_BYTES..lower.into()));
    (pointers.unwrap_or_default().as_chunks().0.iter().zip(1..)).filter_map(|(&pointer, number)| {
        let pointer = u32::from_ne_bytes(pointer);
        let (offset, state, length) = (pointer & 0x7FFF, pointer >> 15 & 3, pointer >> 17);
        let row = page.get(offset as usize..(offset + length) as usize)?;
        let columns = row.get(usize::from(*row.get(ROW_COLUMNS_OFFSET)?)..)?;
        (state == NORMAL_POINTER).then_some((number, columns))
    })
}

/// The OID and the name that open a row of any of the three catalogs.
pub fn oid_and_name(row: &[u8]) -> Option<(u32, String)> {
    let mut columns = Cursor(row);
    let (oid, name) = (columns.u32()?, split_at_first(columns.take(NAME_BYTES)?, 0).0);
    Some((oid, String::from_utf8_lossy(name).into_owned()))
}

/// Whether a row of pg_database has the connection limit that DROP DATABASE begins by setting.
pub fn is_being_dropped(row: &[u8], major: Major) -> bool {
    let rest = major.formats().ok().and_then(|formats| row.get(formats.connection_limit_offset..));
    rest.is_some_and(|rest| rest.starts_with(&(-2_i32).to_ne_bytes()))
}

/// The file number that a relation map gives a catalog.
pub fn mapped_file(map: &[u8], catalog: u32) -> Option<u32> {
    let mut pairs = Cursor(Cursor(map.get(4..)?).array(8)?);
    std::iter::from_fn(|| pairs.u32().zip(pairs.u32()))
        .find(|pair| pair.0 == catalog)
        .map(|it| it.1)
}

/// A row of pg_class.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Class {
    pub oid: u32,
    pub name: String,
    pub namespace: u32,
    pub file: u32,
    /// `relkind`, such as `r` for a table.
    pub kind: u8,
    pub is_temporary: bool,
    pub tablespace: u32,
}

impl Class {
    pub fn parse(row: &[u8], major: Major) -> Option<Class> {
        let (oid, name) = oid_and_name(row)?;
        let number = |offset: usize| Cursor(row.get(offset..)?).u32();
        let after_toast = row.get(major.formats().ok()?.class_toast_offset + 4..)?;
        let [_has_index, _is_shared, persistence, kind] = Cursor(after_toast).bytes()?;
        Some(Class {
            oid,
            name,
            namespace: number(68)?,
            file: number(88)?,
            tablespace: number(92)?,
            kind,
            is_temporary: persistence == b't',
        })
    }
}
