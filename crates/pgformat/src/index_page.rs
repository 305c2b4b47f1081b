//! The special space of index pages, such as `BTPageOpaqueData`. It ends with a number that tells the kinds of index
//! apart, or in GIN with flags that cannot be mistaken for one.

use crate::{Lsn, page};

const MAX_BT_CYCLE_ID: u16 = 0xFF7F;
const GIST_PAGE_ID: u16 = 0xFF81;
const SPGIST_PAGE_ID: u16 = 0xFF82;
const BRIN_PAGETYPE_META: u16 = 0xF091;
const BRIN_PAGETYPE_REGULAR: u16 = 0xF093;
const BTP_DELETED: u16 = 1 << 2;
const F_DELETED: u16 = 1 << 1;
const GIN_DELETED: u16 = 1 << 2;

/// The size of a page's special space, and its last two 16-bit fields.
fn special_fields(page: &[u8]) -> Option<(usize, u16, u16)> {
    let special = page::special_space(page);
    let [.., before_last, last] = special.as_chunks().0 else { return None };
    Some((special.len(), u16::from_ne_bytes(*before_last), u16::from_ne_bytes(*last)))
}

/// Whether the index needs the page, and would not hand it out as a free one.
pub fn is_in_use(page: &[u8]) -> bool {
    match special_fields(page) {
        Some((16, btpo_flags, ..=MAX_BT_CYCLE_ID)) => btpo_flags & BTP_DELETED == 0,
        Some((16, flags, GIST_PAGE_ID)) => flags & F_DELETED == 0,
        Some((8, _, SPGIST_PAGE_ID | BRIN_PAGETYPE_REGULAR)) => !page::is_empty(page),
        Some((8, _, BRIN_PAGETYPE_META..)) => true,
        Some((8, _, gin_flags)) => gin_flags & GIN_DELETED == 0,
        _ => false,
    }
}

/// Replaces the NSN of a GiST page, which is the LSN of its last split. Other pages stay as they are.
pub fn change_gist_nsn(page: &mut [u8], change: impl FnOnce(Lsn) -> Lsn) {
    if let Some((special_bytes @ 16, _, GIST_PAGE_ID)) = special_fields(page) {
        // The NSN begins the special space, and is stored as `pd_lsn` is.
        let start = page.len() - special_bytes;
        let nsn = change(page::lsn(&page[start..]));
        page::set_lsn(&mut page[start..], nsn);
    }
}
