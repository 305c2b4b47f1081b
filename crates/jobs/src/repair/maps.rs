//! Makes a page to replace a bad one of a free space map or visibility map. The WAL does not have all changes to
//! these maps, so their pages cannot be rebuilt from it.

use pgformat::relation::Fork;
use pgformat::{maps, page};
use quietio::Result;

use super::damage::RelationFork;
use super::job::Job;

/// An empty page is right for either map, since it claims no free space and no page as all-visible. But a primary
/// logs the clearing of a bit only if the bit was set, so its standbys would keep theirs. A running primary logs the
/// empty page. A stopped one cannot, and gets every bit that the table's pages allow.
pub(super) fn new_page(job: &Job<'_>, fork: RelationFork, block: u32) -> Result<Vec<u8>> {
    let control = &job.cluster.control;
    // `PageInit` makes the same empty page for a table and for either map.
    let mut bytes = page::empty_heap_page(control.block_size as u16, block, false);
    if fork.fork == Fork::Visibility && !job.is_running() && !job.is_standby {
        let table = RelationFork { fork: Fork::Main, ..fork };
        let length = job.observed_files.blocks_of(fork.relation, control.segment_blocks);
        for heap_block in maps::heap_blocks_of(block, bytes.len()).take_while(|&it| it < length) {
            if let Some(heap_page) = job.files.read_intact(table, heap_block)? {
                maps::set_visibility(&mut bytes, heap_block, &heap_page);
            }
        }
    }
    page::set_checksum(&mut bytes, block, control.data_checksums);
    Ok(bytes)
}
