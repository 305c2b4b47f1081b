//! The records that insert, update and delete a table's rows.

use super::record::Record;
use crate::fields::Cursor;

const BULK_MANAGER: u8 = 9;
const MANAGER: u8 = 10;
const OPERATION_MASK: u8 = 0x70;
const INSERT: u8 = 0x00;
const DELETE: u8 = 0x10;
const UPDATE: u8 = 0x20;
const HOT_UPDATE: u8 = 0x40;
const OVERWRITE: u8 = 0x70;
const BULK_INSERT: u8 = 0x50;

const KEEPS_PREFIX: u8 = 1 << 5;
const KEEPS_SUFFIX: u8 = 1 << 6;
/// The fixed part of a row's header, of which a record has only the last five bytes.
const ROW_HEADER_BYTES: usize = 23;

/// A block, and the number of a row in it.
pub type RowPlace = (u32, u16);

/// Its table is that of the record's first block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowChange {
    Insert {
        new: RowPlace,
    },
    BulkInsert {
        rows: u16,
    },
    Update {
        old: RowPlace,
        new: RowPlace,
    },
    Delete {
        old: RowPlace,
    },
    /// Only of catalogs. It takes effect at once, whatever becomes of its transaction.
    Overwrite {
        row: RowPlace,
    },
}

impl Record<'_> {
    pub fn row_change(&self) -> Option<RowChange> {
        let first = self.blocks.first()?.block;
        let field = |offset: usize| Cursor(self.main_data.get(offset..)?).u16();
        Some(match (self.kind.0, self.kind.1 & OPERATION_MASK) {
            (MANAGER, INSERT) => RowChange::Insert { new: (first, field(0)?) },
            (MANAGER, DELETE) => RowChange::Delete { old: (first, field(4)?) },
            (MANAGER, UPDATE | HOT_UPDATE) => {
                let is_heap = |block: &&super::BlockReference| !block.fork.is_map();
                let old_block = self.blocks.iter().rfind(is_heap).map_or(first, |it| it.block);
                RowChange::Update { old: (old_block, field(4)?), new: (first, field(12)?) }
            }
            (MANAGER, OVERWRITE) => RowChange::Overwrite { row: (first, field(0)?) },
            (BULK_MANAGER, BULK_INSERT) => RowChange::BulkInsert { rows: field(2)? },
            _ => return None,
        })
    }

    /// The columns of the row that an insert or an update wrote, unless its page's image has them.
    /// An update leaves out what it shares with the two ends of the `old` row.
    pub fn new_row(&self, old: Option<&[u8]>) -> Option<Vec<u8>> {
        let mut data = Cursor(self.payload(0).map(|it| it.2).filter(|data| !data.is_empty())?);
        let flags = match self.row_change()? {
            RowChange::Update { .. } => *self.main_data.get(7)?,
            RowChange::Overwrite { .. } => return Some(data.0.to_vec()),
            _ => 0,
        };
        let mut shared =
            |flag| if flags & flag != 0 { data.u16().map(usize::from) } else { Some(0) };
        let (prefix, suffix) = (shared(KEEPS_PREFIX)?, shared(KEEPS_SUFFIX)?);
        let [.., columns_offset] = data.bytes::<5>()?;
        data.take(usize::from(columns_offset).checked_sub(ROW_HEADER_BYTES)?)?;
        let old = old.unwrap_or_default();
        Some([old.get(..prefix)?, data.0, &old[old.len().checked_sub(suffix)?..]].concat())
    }
}
