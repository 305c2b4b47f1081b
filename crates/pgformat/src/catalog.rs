//! Reads just enough of the system catalogs from their heap pages to find the names of databases and
//! relations.
//!
//! The layouts are in `storage/itemid.h`, `access/htup_details.h`, `access/clog.h`, `catalog/pg_class.h`
//! and `catalog/pg_database.h`, and in the server's `relmapper.c`.

use crate::Major;
use crate::encoding::Encoding;
use crate::fields::{Cursor, split_at_first, u16_at, u32_at};
use crate::page::{PD_LOWER_OFFSET, SizeOfPageHeaderData};

pub const RelationRelationId: u32 = 1259;
pub const DatabaseRelationId: u32 = 1262;
pub const ForeignServerRelationId: u32 = 1417;
pub const IndexRelationId: u32 = 2610;
pub const InheritsRelationId: u32 = 2611;
pub const NamespaceRelationId: u32 = 2615;
pub const BTREE_AM_OID: u32 = 403;
pub const HASH_AM_OID: u32 = 405;
/// The OIDs and relfilenodes that initdb assigns are below this number.
pub const FirstNormalObjectId: u32 = 16_384;
/// The file that has the relfilenodes of the mapped catalogs, whose `relfilenode` in pg_class is zero.
pub const RELMAPPER_FILENAME: &str = "pg_filenode.map";

const LP_UNUSED: u32 = 0;
const LP_NORMAL: u32 = 1;
const T_INFOMASK_OFFSET: usize = 20;
const T_HOFF_OFFSET: usize = 22;
const HEAP_XMAX_LOCK_ONLY: u16 = 0x0080;
const HEAP_XMIN_COMMITTED: u16 = 0x0100;
const HEAP_XMIN_FROZEN: u16 = 0x0300;
const HEAP_XMAX_COMMITTED: u16 = 0x0400;
const HEAP_XMAX_INVALID: u16 = 0x0800;
const HEAP_XMAX_IS_MULTI: u16 = 0x1000;
/// Transaction IDs below this one are special, such as the bootstrap transaction's, and are not looked up in
/// pg_xact.
const FirstNormalTransactionId: u32 = 3;
const TRANSACTION_STATUS_COMMITTED: u8 = 0x01;
const CLOG_XACTS_PER_BYTE: usize = 4;
const SLRU_PAGES_PER_SEGMENT: u32 = 32;

pub const NAMEDATALEN: usize = 64;
const DATABASE_ENCODING_OFFSET: usize = 72;
const RELNAMESPACE_OFFSET: usize = 68;
const RELAM_OFFSET: usize = 84;
const RELFILENODE_OFFSET: usize = 88;
const RELTABLESPACE_OFFSET: usize = 92;
const RELPAGES_OFFSET: usize = 96;
/// How far `relfrozenxid` lies behind `reltoastrelid`. `relminmxid` follows it.
const RELFROZENXID_DISTANCE: usize = 24;
const RELPERSISTENCE_TEMP: u8 = b't';
const RELPERSISTENCE_UNLOGGED: u8 = b'u';
const DATCOLLATE_NAME_OFFSET: usize = 76;
const DATCONNLIMIT_INVALID_DB: i32 = -2;

/// The offset number and the column data of each tuple on a heap page, dead tuples included.
pub fn rows_of(page: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    normal_items(page).map(|(offnum, _, columns)| (offnum, columns))
}

/// The column data of each tuple on a heap page whose insertion has committed and whose deletion has not.
pub fn live_rows_of(
    page: &[u8],
    mut is_committed: impl FnMut(u32) -> bool,
) -> impl Iterator<Item = &[u8]> {
    normal_items(page).filter_map(move |(_, row, columns)| {
        let (mut header, t_infomask) = (Cursor(row), Cursor(row.get(T_INFOMASK_OFFSET..)?).u16()?);
        let (t_xmin, t_xmax) = (header.u32()?, header.u32()?);
        let is_inserted = t_infomask & HEAP_XMIN_COMMITTED != 0
            || t_xmin < FirstNormalTransactionId
            || is_committed(t_xmin);
        let is_deleted = t_infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_LOCK_ONLY) == 0
            && (t_infomask & HEAP_XMAX_COMMITTED != 0 || (t_xmax != 0 && is_committed(t_xmax)));
        (is_inserted && !is_deleted).then_some(columns)
    })
}

/// The transaction IDs and the multixact IDs that the tuples of a heap page name, and that VACUUM has yet to freeze.
pub fn unfrozen_ids(page: &[u8]) -> (Vec<u32>, Vec<u32>) {
    let (mut xids, mut multixacts) = (Vec::new(), Vec::new());
    for header in normal_items(page).filter_map(|(_, row, _)| row.first_chunk::<T_HOFF_OFFSET>()) {
        let (t_xmin, t_xmax) = (u32_at(header, 0), u32_at(header, 4));
        let t_infomask = u16_at(header, T_INFOMASK_OFFSET);
        xids.extend((t_infomask & HEAP_XMIN_FROZEN != HEAP_XMIN_FROZEN).then_some(t_xmin));
        if t_infomask & HEAP_XMAX_IS_MULTI != 0 { &mut multixacts } else { &mut xids }.push(t_xmax);
    }
    xids.retain(|&xid| xid >= FirstNormalTransactionId);
    multixacts.retain(|&multixact| multixact != 0);
    (xids, multixacts)
}

/// Whether the transaction or multixact ID `left` is older than `right` (`TransactionIdPrecedes`).
pub fn precedes(left: u32, right: u32) -> bool {
    left.wrapping_sub(right).cast_signed() < 0
}

/// Whether any line pointer of a heap page is in use. VACUUM cuts off only pages that have none.
pub fn has_used_items(page: &[u8]) -> bool {
    item_ids(page).any(|(item_id, _)| lp_flags(item_id) != LP_UNUSED)
}

/// The path of the pg_xact segment that has the status of `xid`, relative to the data directory.
pub fn clog_path(xid: u32, block_size: u32) -> String {
    format!("pg_xact/{:04X}", xid / xacts_per_segment(block_size))
}

/// Whether `xid` has committed. `clog` is the contents of the segment that [`clog_path`] names, which has
/// two bits for each transaction.
pub fn has_committed(xid: u32, block_size: u32, clog: &[u8]) -> bool {
    let index = (xid % xacts_per_segment(block_size)) as usize;
    let status = |byte: &u8| byte >> (index % CLOG_XACTS_PER_BYTE * 2) & 3;
    clog.get(index / CLOG_XACTS_PER_BYTE).map(status) == Some(TRANSACTION_STATUS_COMMITTED)
}

fn xacts_per_segment(block_size: u32) -> u32 {
    SLRU_PAGES_PER_SEGMENT * block_size * CLOG_XACTS_PER_BYTE as u32
}

/// The first two columns of a row of pg_index (`indexrelid`, `indrelid`) or of pg_inherits (`inhrelid`,
/// `inhparent`).
pub fn child_and_parent(row: &[u8]) -> Option<(u32, u32)> {
    let mut columns = Cursor(row);
    columns.u32().zip(columns.u32())
}

/// The index's OID in a row of pg_index, if `indisready` is false: the index's concurrent build is running,
/// or has failed.
pub fn unready_index(row: &[u8], major: Major) -> Option<u32> {
    let indisready = *row.get(major.formats().ok()?.indisready_offset)?;
    Cursor(row).u32().filter(|_| indisready == 0)
}

/// The offset number, the whole tuple and the column data for each `LP_NORMAL` line pointer of a heap page.
fn normal_items(page: &[u8]) -> impl Iterator<Item = (u16, &[u8], &[u8])> {
    item_ids(page).filter_map(|(item_id, offnum)| {
        let (lp_off, lp_len) = (item_id & 0x7FFF, item_id >> 17);
        let row = page.get(lp_off as usize..(lp_off + lp_len) as usize)?;
        let columns = row.get(usize::from(*row.get(T_HOFF_OFFSET)?)..)?;
        (lp_flags(item_id) == LP_NORMAL).then_some((offnum, row, columns))
    })
}

/// Each line pointer of a page, with its offset number.
fn item_ids(page: &[u8]) -> impl Iterator<Item = (u32, u16)> {
    let pd_lower = page.get(PD_LOWER_OFFSET..).and_then(|rest| Cursor(rest).u16());
    let bytes = pd_lower.and_then(|pd_lower| page.get(SizeOfPageHeaderData..pd_lower.into()));
    bytes.unwrap_or_default().as_chunks().0.iter().copied().map(u32::from_ne_bytes).zip(1..)
}

fn lp_flags(item_id: u32) -> u32 {
    item_id >> 15 & 3
}

/// The first two columns of a row of pg_class, pg_database or pg_namespace: the OID and the name.
pub fn oid_and_name(row: &[u8]) -> Option<(u32, Vec<u8>)> {
    let mut columns = Cursor(row);
    let (oid, name) = (columns.u32()?, split_at_first(columns.take(NAMEDATALEN)?, 0).0);
    Some((oid, name.into()))
}

/// The OID and the encoding in a row of pg_database.
pub fn oid_and_encoding(row: &[u8]) -> Option<(u32, Encoding)> {
    let number = Cursor(row.get(DATABASE_ENCODING_OFFSET..)?).u32()?;
    Some((Cursor(row).u32()?, Encoding::from_number(number)))
}

/// Whether a row of pg_database is marked invalid, which is the first step of DROP DATABASE.
pub fn is_being_dropped(row: &[u8], major: Major) -> bool {
    let rest = major.formats().ok().and_then(|formats| row.get(formats.datconnlimit_offset..));
    rest.is_some_and(|rest| rest.starts_with(&DATCONNLIMIT_INVALID_DB.to_ne_bytes()))
}

/// The `datcollate` and `datctype` in a row of pg_database.
pub fn database_locales(row: &[u8], major: Major) -> Option<[String; 2]> {
    let datconnlimit_offset = major.formats().ok()?.datconnlimit_offset;
    let text = |bytes: &[u8]| String::from_utf8_lossy(split_at_first(bytes, 0).0).into_owned();
    // Where the two columns are of type name, they come before `datconnlimit`.
    if let Some(names) = row.get(DATCOLLATE_NAME_OFFSET..datconnlimit_offset)
        && let ([collate, ctype], _) = names.as_chunks::<NAMEDATALEN>()
    {
        return Some([text(collate), text(ctype)]);
    }
    // As text they follow `datconnlimit` and three more columns of four bytes. A text of under 127 bytes has a
    // header of one byte, which holds the length including itself, and a flag in the lowest bit.
    let mut columns = Cursor(row.get(datconnlimit_offset + 16..)?);
    let mut short_text = || {
        let [header] = columns.bytes().filter(|[header]| header & 1 == 1)?;
        columns.take(usize::from(header >> 1).checked_sub(1)?).map(text)
    };
    Some([short_text()?, short_text()?])
}

/// The relfilenode that the contents of a `pg_filenode.map` give the catalog with the OID `catalog`.
pub fn mapped_relfilenode(map: &[u8], catalog: u32) -> Option<u32> {
    mappings(map).find_map(|(oid, relfilenode)| (oid == catalog).then_some(relfilenode))
}

/// The OID and the relfilenode of each catalog in the contents of a `pg_filenode.map`.
pub fn mappings(map: &[u8]) -> impl Iterator<Item = (u32, u32)> {
    let mut pairs = Cursor(map.get(4..).and_then(|rest| Cursor(rest).array(8)).unwrap_or_default());
    std::iter::from_fn(move || pairs.u32().zip(pairs.u32()))
}

/// Some columns of a row of pg_class (`FormData_pg_class`).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PgClass {
    pub oid: u32,
    /// The name, in the database's encoding.
    pub relname: Vec<u8>,
    pub relnamespace: u32,
    /// The number in the relation's file names. Zero for a mapped catalog, and for a relation without
    /// storage.
    pub relfilenode: u32,
    /// The kind of relation, such as `r` for a table.
    pub relkind: u8,
    pub is_temporary: bool,
    pub is_unlogged: bool,
    pub relam: u32,
    pub relpages: u32,
    pub relisshared: bool,
    /// The OID of the relation's TOAST table, or zero.
    pub reltoastrelid: u32,
    pub reltablespace: u32,
    pub relfrozenxid: u32,
    pub relminmxid: u32,
}

impl PgClass {
    pub fn parse(row: &[u8], major: Major) -> Option<PgClass> {
        let (oid, name) = oid_and_name(row)?;
        let oid_at = |offset: usize| Cursor(row.get(offset..)?).u32();
        let reltoastrelid_offset = major.formats().ok()?.reltoastrelid_offset;
        let mut from_reltoastrelid = Cursor(row.get(reltoastrelid_offset..)?);
        let (toast, [_relhasindex, is_shared, relpersistence, kind]) =
            (from_reltoastrelid.u32()?, from_reltoastrelid.bytes()?);
        Some(PgClass {
            oid,
            relname: name,
            relnamespace: oid_at(RELNAMESPACE_OFFSET)?,
            relfilenode: oid_at(RELFILENODE_OFFSET)?,
            reltablespace: oid_at(RELTABLESPACE_OFFSET)?,
            relkind: kind,
            reltoastrelid: toast,
            relisshared: is_shared != 0,
            is_temporary: relpersistence == RELPERSISTENCE_TEMP,
            is_unlogged: relpersistence == RELPERSISTENCE_UNLOGGED,
            relam: oid_at(RELAM_OFFSET)?,
            relpages: oid_at(RELPAGES_OFFSET)?,
            relfrozenxid: oid_at(reltoastrelid_offset + RELFROZENXID_DISTANCE)?,
            relminmxid: oid_at(reltoastrelid_offset + RELFROZENXID_DISTANCE + 4)?,
        })
    }
}
