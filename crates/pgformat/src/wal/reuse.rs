//! The WAL records that the server writes only for a page that it takes to be unused, and those of VACUUM.

use super::heap::{XLOG_HEAP_INSERT, XLOG_HEAP_UPDATE, XLOG_HEAP2_MULTI_INSERT};
use super::record::{BlockReference, Payload, Record};
use super::record_kinds::{
    RM_BRIN_ID, RM_BTREE_ID, RM_GIN_ID, RM_GIST_ID, RM_HEAP_ID, RM_HEAP2_ID, RM_SPGIST_ID,
    RM_XLOG_ID,
};
use crate::page;

const XLOG_FPI: u8 = 0xB0;
const XLOG_HEAP_INIT_PAGE: u8 = 0x80;
/// `XLOG_HEAP2_VACUUM` and `XLOG_HEAP2_FREEZE_PAGE` before PostgreSQL 17, and `XLOG_HEAP2_PRUNE_VACUUM_SCAN` and
/// `XLOG_HEAP2_PRUNE_VACUUM_CLEANUP` from then on.
const XLOG_HEAP2_BY_VACUUM: [u8; 2] = [0x20, 0x30];
const XLOG_BTREE_SPLIT_L: u8 = 0x30;
const XLOG_BTREE_SPLIT_R: u8 = 0x40;
const XLOG_BTREE_NEWROOT: u8 = 0xA0;
const XLOG_GIN_CREATE_PTREE: u8 = 0x10;
const XLOG_GIN_SPLIT: u8 = 0x30;
const XLOG_GIN_INSERT_LISTPAGE: u8 = 0x70;
const XLOG_GIST_PAGE_SPLIT: u8 = 0x30;
const XLOG_SPGIST_PICKSPLIT: u8 = 0x50;
const SPGIST_LAST_FIXED_BLKNO: u32 = 2;
const XLOG_BRIN_INIT_PAGE: u8 = 0x80;

impl Record<'_> {
    /// Whether the server took `block`, one of [`Self::blocks`], for an empty heap page or for a free index page,
    /// and initialized it. The record must have been read with its payloads.
    pub fn takes_as_unused(&self, block: &BlockReference) -> bool {
        let Some(index) = self.blocks.iter().position(|it| it == block) else { return false };
        let Payload { block_id, will_init, .. } = self.payloads[index];
        match (self.xl_rmid, self.xl_info, self.xl_info ^ XLOG_HEAP_INIT_PAGE) {
            (RM_HEAP_ID, _, XLOG_HEAP_INSERT | XLOG_HEAP_UPDATE)
            | (RM_HEAP2_ID, _, XLOG_HEAP2_MULTI_INSERT)
            | (RM_BTREE_ID, XLOG_BTREE_NEWROOT, _)
            | (RM_GIN_ID, XLOG_GIN_CREATE_PTREE | XLOG_GIN_INSERT_LISTPAGE, _)
            | (RM_BRIN_ID, XLOG_BRIN_INIT_PAGE.., _) => block_id == 0,
            // A split of the root, which is the record's block 2, takes two new pages.
            (RM_GIN_ID, XLOG_GIN_SPLIT, _) => {
                block_id == 1 || (block_id == 0 && self.payloads.iter().any(|it| it.block_id == 2))
            }
            (RM_GIST_ID, XLOG_GIST_PAGE_SPLIT, _) => block_id >= 2,
            // A split initializes its source page anew, or if that is a root, turns it into an inner page.
            (RM_SPGIST_ID, info, _) => {
                will_init
                    && (info, block_id) != (XLOG_SPGIST_PICKSPLIT, 0)
                    && block.block > SPGIST_LAST_FIXED_BLKNO
            }
            (RM_BTREE_ID, XLOG_BTREE_SPLIT_L | XLOG_BTREE_SPLIT_R, _) => block_id == 1,
            // VACUUM logs an empty heap page that has never been logged, before it marks the page all-visible.
            (RM_XLOG_ID, XLOG_FPI, _) => self
                .page_image(index)
                .is_some_and(|image| page::is_heap(&image) && page::is_empty(&image)),
            _ => false,
        }
    }

    /// Whether VACUUM wrote the record for a heap page. It writes one for each page whose index entries it has
    /// removed.
    pub fn is_heap_vacuum(&self) -> bool {
        self.xl_rmid == RM_HEAP2_ID && XLOG_HEAP2_BY_VACUUM.contains(&self.xl_info)
    }

    /// Whether replay may write the record's LSN into a GiST page as its NSN.
    pub fn is_gist(&self) -> bool {
        self.xl_rmid == RM_GIST_ID
    }
}
