//! Checks the pages of a relation file as they are read.
//!
//! A read can overlap the server's write of the same page, so a bad page is read again, and the
//! good copy is the one stored. No number of re-reads is proof, since a writer can stall for any
//! time: a page that stays bad is only a suspect until the backup's WAL has been seen.

use std::fmt;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pgformat::Lsn;
use pgformat::control::ControlFile;
use pgformat::page;
use pgformat::relation::RelationFile;

/// A crash can leave files with pages that are ahead of the WAL by as much as was still buffered.
const PLAUSIBLE_LSN_LEAD: u64 = 4 << 30;
const REREAD_DELAYS_MS: [u64; 4] = [0, 1, 5, 20];
/// Changes to the map forks may leave no image in the WAL, so their writers get longer to finish.
const MAP_REREAD_DELAYS_MS: [u64; 6] = [0, 1, 5, 20, 200, 1000];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Problem {
    Page(page::Fault),
    FutureLsn(Lsn),
    CutShort,
}

impl Problem {
    /// An LSN that was ahead of the WAL stream may only show that the stream was behind.
    pub fn still_holds(self, wal_end: Lsn) -> bool {
        !matches!(self, Problem::FutureLsn(lsn) if lsn.0 <= wal_end.0.saturating_add(PLAUSIBLE_LSN_LEAD))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Problem::Page(fault) => fault.fmt(out),
            Problem::FutureLsn(lsn) => write!(out, "its LSN, {lsn}, is beyond the end of the WAL"),
            Problem::CutShort => out.write_str("the file ends in the middle of the page"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Suspect {
    /// Counted from the start of the fork.
    pub block: u32,
    pub problem: Problem,
}

pub struct PageChecker<'a> {
    pub control: &'a ControlFile,
    /// How far the WAL stream has come.
    pub wal_position: &'a AtomicU64,
}

impl PageChecker<'_> {
    /// Checks `bytes`, which were read at `offset` of `file`, and mends what `reread` can mend.
    pub fn check(
        &self,
        file: RelationFile,
        offset: u64,
        bytes: &mut [u8],
        mut reread: impl FnMut(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Vec<Suspect>> {
        let page_bytes = self.control.block_size as usize;
        let first_block = file
            .segment
            .wrapping_mul(self.control.segment_blocks)
            .wrapping_add((offset / page_bytes as u64) as u32);
        let block = |index: usize| first_block.wrapping_add(index as u32);
        let mut bad: Vec<_> = bytes
            .chunks(page_bytes)
            .enumerate()
            .filter_map(|(index, page)| Some((index, self.problem(page, block(index))?)))
            .collect();

        for &delay in
            if file.fork.is_map() { &MAP_REREAD_DELAYS_MS[..] } else { &REREAD_DELAYS_MS[..] }
        {
            if bad.is_empty() {
                break;
            }
            std::thread::sleep(Duration::from_millis(delay));
            for (index, _) in std::mem::take(&mut bad) {
                let page = bytes
                    .chunks_mut(page_bytes)
                    .nth(index)
                    .expect("the index came from these chunks");
                reread(page, offset + (index * page_bytes) as u64)?;
                bad.extend(self.problem(page, block(index)).map(|problem| (index, problem)));
            }
        }
        Ok(bad
            .into_iter()
            .map(|(index, problem)| Suspect { block: block(index), problem })
            .collect())
    }

    fn problem(&self, page: &[u8], block: u32) -> Option<Problem> {
        if page.len() < self.control.block_size as usize {
            // Extending a file on a full disk leaves part of a page of zeros, which the server ignores.
            return page.iter().any(|&byte| byte != 0).then_some(Problem::CutShort);
        }
        match page::check(page, block, self.control.data_checksums) {
            Err(fault) => Some(Problem::Page(fault)),
            Ok(()) => Some(Problem::FutureLsn(page::lsn(page))).filter(|problem| {
                problem.still_holds(Lsn(self.wal_position.load(Ordering::Relaxed)))
            }),
        }
    }
}
