//! What a table's visibility map (`visibilitymap.c`) and free space map (`storage/fsm_internals.h`) say about
//! the table's length. A truncation clears the entries of both maps for the blocks that it removes.

use std::ops::RangeInclusive;

use crate::catalog::unfrozen_ids;
use crate::page::{self, SizeOfPageHeaderData};

const HEAPBLOCKS_PER_BYTE: usize = 4;
const BITS_PER_HEAPBLOCK: usize = 2;
const VISIBILITYMAP_ALL_VISIBLE: u8 = 0x01;
const VISIBILITYMAP_ALL_FROZEN: u8 = 0x02;
/// The offset of `fp_nodes`, which follows `fp_next_slot`, in a page of a free space map.
const FP_NODES_OFFSET: usize = SizeOfPageHeaderData + 4;
/// The number of pages of a free space map that precede its first bottom-level page.
pub const FSM_UPPER_PAGES: usize = 2;

/// Whether the visibility map `fork` marks any block from `first` on as all-visible.
pub fn has_visible_blocks_from(fork: &[u8], page_bytes: usize, first: u32) -> bool {
    let bytes = fork.chunks_exact(page_bytes).flat_map(|page| &page[SizeOfPageHeaderData..]);
    let mut bytes = bytes.skip(first as usize / HEAPBLOCKS_PER_BYTE);
    let earlier_bits = first as usize % HEAPBLOCKS_PER_BYTE * BITS_PER_HEAPBLOCK;
    bytes.next().is_some_and(|byte| byte >> earlier_bits != 0) || bytes.any(|&byte| byte != 0)
}

/// The heap blocks that one block of a visibility map covers.
pub fn heap_blocks_of(map_block: u32, page_bytes: usize) -> RangeInclusive<u32> {
    let count = ((page_bytes - SizeOfPageHeaderData) * HEAPBLOCKS_PER_BYTE) as u32;
    let first = map_block.saturating_mul(count);
    first..=first.saturating_add(count - 1)
}

/// Sets the bits of `heap_block` in its page of the visibility map, as far as the heap page bears them out.
pub fn set_visibility(map_page: &mut [u8], heap_block: u32, heap_page: &[u8]) {
    if page::is_all_visible(heap_page) {
        let is_frozen = unfrozen_ids(heap_page) == Default::default();
        let bits = VISIBILITYMAP_ALL_VISIBLE | if is_frozen { VISIBILITYMAP_ALL_FROZEN } else { 0 };
        let (map, index) = (&mut map_page[SizeOfPageHeaderData..], heap_block as usize);
        map[index / HEAPBLOCKS_PER_BYTE % map.len()] |=
            bits << (index % HEAPBLOCKS_PER_BYTE * BITS_PER_HEAPBLOCK);
    }
}

/// Whether the free space map `fork` records free space in any block from `first` on.
pub fn has_free_space_from(fork: &[u8], page_bytes: usize, first: u32) -> bool {
    let leaves_offset = FP_NODES_OFFSET + page_bytes / 2 - 1;
    let slots = page_bytes - leaves_offset;
    // After the root page, each middle-level page is followed by its `slots` bottom-level pages.
    let below_root = fork.chunks_exact(page_bytes).skip(1).enumerate();
    let bottom = below_root.filter(|(index, _)| index % (slots + 1) != 0);
    bottom.flat_map(|(_, page)| &page[leaves_offset..]).skip(first as usize).any(|&slot| slot != 0)
}
