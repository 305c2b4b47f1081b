//! Marker files that say where a recovery cannot get through the archived WAL, so that commands which read no
//! WAL, such as `status`, know what other commands have found.

use std::fmt;

use pgformat::Lsn;
use pgformat::wal::Segment;

use super::{Layer, WalObjects};
use crate::{Repository, Result};

const GAPS: &str = "gaps";
/// How far behind a new run of segments without a commit an earlier run's mark is kept. Segments that are
/// stored out of order may yet join the two.
const KEPT_SEGMENTS: u64 = 64;

/// What is known about one archived WAL file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WalMark {
    /// A command found the file damaged.
    Damaged,
    /// `pgquiet verify` has reported the gap in the WAL that begins with this segment.
    Reported,
    /// A backup has been taken since the gap that begins with this segment appeared.
    Accepted,
    /// A server has tried to store other WAL under this segment's name.
    Conflict,
    /// The segment has a record, at this LSN, that sets `wal_level = minimal`. Archive recovery stops there.
    MinimalWalLevel(Lsn),
    /// No segment of this timeline, from the one that starts at this LSN up to this one, has a commit record.
    NoCommitSince(Lsn),
}

impl fmt::Display for WalMark {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            WalMark::Damaged => out.write_str("damaged"),
            WalMark::Reported => out.write_str("reported"),
            WalMark::Accepted => out.write_str("accepted"),
            WalMark::Conflict => out.write_str("conflict"),
            WalMark::MinimalWalLevel(lsn) => write!(out, "minimal-{:016X}", lsn.0),
            WalMark::NoCommitSince(lsn) => write!(out, "idle-{:016X}", lsn.0),
        }
    }
}

impl WalMark {
    fn parse(text: &str) -> Option<Self> {
        let lsn = text.split_once('-').and_then(|it| u64::from_str_radix(it.1, 16).ok()).map(Lsn);
        let plain = [WalMark::Damaged, WalMark::Reported, WalMark::Accepted, WalMark::Conflict];
        let with_lsn = lsn.map(|lsn| [WalMark::MinimalWalLevel(lsn), WalMark::NoCommitSince(lsn)]);
        let mut marks = plain.into_iter().chain(with_lsn.into_iter().flatten());
        marks.find(|mark| mark.to_string() == text)
    }
}

/// The name of the marker file for the WAL file that is stored as `object`. `None` if `object` is not in a
/// WAL archive.
fn marker_of(object: &str, mark: WalMark) -> Option<String> {
    let (archive, rest) = object.strip_prefix("wal/")?.split_once('/')?;
    Some(format!("{GAPS}/{archive}/{mark}.{}", rest.split_once('/')?.1))
}

impl Repository {
    /// Stores a mark for the archived WAL file `object`. Does nothing for any other kind of object.
    pub fn mark_wal(&self, object: &str, mark: WalMark) -> Result<()> {
        marker_of(object, mark).map_or(Ok(()), |name| self.store.put_marker(&name).map(drop))
    }
}

impl WalObjects<'_> {
    /// Lists the marks on this archive's WAL files, each with the name of its file.
    pub fn marks(&self) -> Result<Vec<(String, WalMark)>> {
        self.marks_of(&self.layers)
    }

    /// As [`WalObjects::marks`], without the files that this archive reads from an older one.
    pub fn own_marks(&self) -> Result<Vec<(String, WalMark)>> {
        self.marks_of(&self.layers[self.layers.len() - 1..])
    }

    fn marks_of(&self, layers: &[Layer]) -> Result<Vec<(String, WalMark)>> {
        let mut marks = Vec::new();
        for layer in layers {
            let folder = self.prefix(GAPS, layer.number);
            for listed in self.repository.store.list(&folder)? {
                if let Some((text, name)) = listed.name.split_once('.')
                    && let Some(mark) = WalMark::parse(text)
                    && marker_of(&self.object_of(name), mark)
                        == Some(format!("{folder}/{}", listed.name))
                {
                    marks.push((name.to_owned(), mark));
                }
            }
        }
        Ok(marks)
    }

    pub fn mark(&self, name: &str, mark: WalMark) -> Result<()> {
        self.repository.mark_wal(&self.object_of(name), mark)
    }

    /// Marks the segments from the LSN `first` up to `last` as having no commit. Adjoining runs of such
    /// segments get one mark, and old runs lose theirs, so that the marks stay few.
    pub fn mark_no_commit(&self, mut first: Lsn, mut last: Segment) -> Result<()> {
        let run_of =
            |(name, mark): (String, WalMark)| match (Segment::parse(&name, last.size)?, mark) {
                ((end, ""), WalMark::NoCommitSince(start)) if end.timeline == last.timeline => {
                    Some((start, end))
                }
                _ => None,
            };
        let mut runs = Vec::from_iter(self.marks()?.into_iter().filter_map(run_of));
        runs.sort();
        for &(start, end) in runs.iter().rev().chain(&runs) {
            if start <= last.end() && first <= end.end() {
                (first, last) = (first.min(start), last.max(end));
            }
        }
        if !runs.contains(&(first, last)) {
            self.mark(&last.to_string(), WalMark::NoCommitSince(first))?;
        }
        for (start, end) in runs.into_iter().filter(|&run| run != (first, last) && run.1 <= last) {
            if start >= first || first.0 - end.start.0 > KEPT_SEGMENTS * u64::from(last.size) {
                self.unmark(&end.to_string(), WalMark::NoCommitSince(start))?;
            }
        }
        Ok(())
    }

    pub fn unmark(&self, name: &str, mark: WalMark) -> Result<()> {
        let marker = marker_of(&self.object_of(name), mark);
        marker.map_or(Ok(()), |marker| self.repository.store.tidy(&marker).map(drop))
    }
}
