//! The WAL records that insert, update and delete heap tuples. Their layouts are in `access/heapam_xlog.h`.

use super::record::{BlockReference, Record};
use super::record_kinds::{RM_HEAP_ID, RM_HEAP2_ID};
use crate::fields::Cursor;

const XLOG_HEAP_OPMASK: u8 = 0x70;
pub(super) const XLOG_HEAP_INSERT: u8 = 0x00;
const XLOG_HEAP_DELETE: u8 = 0x10;
pub(super) const XLOG_HEAP_UPDATE: u8 = 0x20;
const XLOG_HEAP_HOT_UPDATE: u8 = 0x40;
const XLOG_HEAP_INPLACE: u8 = 0x70;
pub(super) const XLOG_HEAP2_MULTI_INSERT: u8 = 0x50;

const XLH_UPDATE_PREFIX_FROM_OLD: u8 = 1 << 5;
const XLH_UPDATE_SUFFIX_FROM_OLD: u8 = 1 << 6;
/// The size of the fixed part of a tuple header, which a WAL record replaces with an `xl_heap_header`.
const SizeofHeapTupleHeader: usize = 23;
/// The size of `xl_heap_header`, whose last byte is `t_hoff`.
const SizeOfHeapHeader: usize = 5;

/// A tuple's block number and offset number (`ItemPointerData`).
pub type ItemPointer = (u32, u16);

/// What a heap WAL record does to the tuples of the relation in its first block reference.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowChange {
    Insert {
        new: ItemPointer,
    },
    MultiInsert {
        rows: u16,
    },
    Update {
        old: ItemPointer,
        new: ItemPointer,
    },
    Delete {
        old: ItemPointer,
    },
    /// An in-place update, which only catalogs get. It takes effect at once, even if its transaction
    /// aborts.
    Inplace {
        row: ItemPointer,
    },
}

impl Record<'_> {
    /// The change to heap tuples that this WAL record makes. `None` for a record of any other type.
    pub fn row_change(&self) -> Option<RowChange> {
        let first = self.blocks.first()?.block;
        // The offsets below are those of `offnum` in `xl_heap_insert`, `xl_heap_delete` and
        // `xl_heap_inplace`, of `old_offnum` and `new_offnum` in `xl_heap_update`, and of `ntuples` in
        // `xl_heap_multi_insert`.
        let field = |offset: usize| Cursor(self.main_data.get(offset..)?).u16();
        Some(match (self.xl_rmid, self.xl_info & XLOG_HEAP_OPMASK) {
            (RM_HEAP_ID, XLOG_HEAP_INSERT) => RowChange::Insert { new: (first, field(0)?) },
            (RM_HEAP_ID, XLOG_HEAP_DELETE) => RowChange::Delete { old: (first, field(4)?) },
            (RM_HEAP_ID, XLOG_HEAP_UPDATE | XLOG_HEAP_HOT_UPDATE) => {
                let is_heap = |block: &&BlockReference| !block.fork.is_map();
                let old_block = self.blocks.iter().rfind(is_heap).map_or(first, |it| it.block);
                RowChange::Update { old: (old_block, field(4)?), new: (first, field(12)?) }
            }
            (RM_HEAP_ID, XLOG_HEAP_INPLACE) => RowChange::Inplace { row: (first, field(0)?) },
            (RM_HEAP2_ID, XLOG_HEAP2_MULTI_INSERT) => RowChange::MultiInsert { rows: field(2)? },
            _ => return None,
        })
    }

    /// Returns the column data of the tuple that a heap insert or update record wrote. `None` if the tuple is
    /// only in a full-page image. For an update, pass the old tuple's column data as `old`, because the
    /// record omits any prefix and suffix that the two tuples share.
    pub fn new_row(&self, old: Option<&[u8]>) -> Option<Vec<u8>> {
        let mut data = Cursor(self.payload(0).map(|it| it.2).filter(|data| !data.is_empty())?);
        let flags = match self.row_change()? {
            // Byte 7 of a heap update record's main data is `xl_heap_update.flags`.
            RowChange::Update { .. } => *self.main_data.get(7)?,
            RowChange::Inplace { .. } => return Some(data.0.to_vec()),
            _ => 0,
        };
        let mut shared_length =
            |flag| if flags & flag != 0 { data.u16().map(usize::from) } else { Some(0) };
        let prefix = shared_length(XLH_UPDATE_PREFIX_FROM_OLD)?;
        let suffix = shared_length(XLH_UPDATE_SUFFIX_FROM_OLD)?;
        let [.., t_hoff] = data.bytes::<SizeOfHeapHeader>()?;
        data.take(usize::from(t_hoff).checked_sub(SizeofHeapTupleHeader)?)?;
        let old = old.unwrap_or_default();
        Some([old.get(..prefix)?, data.0, &old[old.len().checked_sub(suffix)?..]].concat())
    }
}
