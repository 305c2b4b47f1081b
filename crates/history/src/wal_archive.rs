//! All the WAL of one archive: whole segments, parts of segments, and what is still in the ring buffer files
//! of WAL receivers.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use pgformat::wal::{Segment, TimelineHistory, parse_history_file_name};
use pgformat::{Lsn, Timeline};
use quietio::{Error, FRAME_BYTES, Result};
use repo::{
    ClusterIdentity, Decoder, ExpiryMark, PartialSegmentName, Repository, WalFile, WalMark,
    WalObjects, expired_before,
};

use crate::records;
use crate::rings::{RingWal, UnreadableRing};

/// The suffix with which a promoted server archives the last segment of its old timeline. The file has a
/// segment's full size, but only its start need be valid WAL.
pub const PARTIAL_SUFFIX: &str = ".partial";

pub struct WalArchive<'r> {
    pub repository: &'r Repository,
    pub archive: WalObjects<'r>,
    pub generation: u32,
    pub cluster: ClusterIdentity,
    /// Every WAL segment of which the archive or a receiver has any bytes, and whether it is stored as one
    /// whole file.
    pub segments: BTreeMap<Segment, bool>,
    /// The byte ranges of the partial files that WAL receivers have stored, by segment.
    part_ranges: BTreeMap<Segment, Vec<Range<usize>>>,
    /// The WAL segments of which a promoted server has archived a `.partial` file.
    partial_files: BTreeSet<Segment>,
    /// What commands have found out about the segments. A command adds to it as it reads the WAL.
    marks: Mutex<BTreeSet<(Segment, WalMark)>>,
    pub histories: BTreeSet<Timeline>,
    pub expiry_marks: Vec<ExpiryMark>,
    pub unreadable_rings: Vec<UnreadableRing>,
    runs: RingWal,
}

/// The bytes of an archived WAL segment, or of as much of its beginning as is available.
pub enum SegmentData {
    Stored(WalFile),
    /// WAL assembled from partial segment files and receivers' ring buffers. `has_hole` says that more of the
    /// segment exists after a missing range.
    Gathered {
        bytes: Vec<u8>,
        has_hole: bool,
    },
}

impl SegmentData {
    pub fn length(&self) -> usize {
        match self {
            SegmentData::Stored(file) => file.length(),
            SegmentData::Gathered { bytes, .. } => bytes.len(),
        }
    }

    pub fn has_hole(&self) -> bool {
        matches!(self, SegmentData::Gathered { has_hole: true, .. })
    }

    /// Reads up to [`FRAME_BYTES`] of the WAL segment from `offset`, which must be a multiple of that size.
    /// Returns the number of bytes read.
    pub fn read(&self, offset: usize, decoder: &mut Decoder, output: &mut [u8]) -> Result<usize> {
        match self {
            SegmentData::Stored(file) => {
                Ok(file.read_frame(offset / FRAME_BYTES, decoder, output)?.len())
            }
            SegmentData::Gathered { bytes, .. } => {
                let frame = &bytes[offset..bytes.len().min(offset + FRAME_BYTES)];
                output[..frame.len()].copy_from_slice(frame);
                Ok(frame.len())
            }
        }
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        match self {
            SegmentData::Stored(file) => Ok(file.read_all()?),
            SegmentData::Gathered { bytes, .. } => Ok(bytes),
        }
    }
}

impl<'r> WalArchive<'r> {
    /// Reads the WAL receivers' ring buffers, and then lists the WAL archive. In this order, WAL that a
    /// receiver moves from its ring buffer to the archive meanwhile is not missed.
    pub fn open(archive: &WalObjects<'r>, cluster: &ClusterIdentity) -> Result<Self> {
        let (runs, unreadable_rings) = RingWal::of_archive(archive, cluster.wal_segment_size)?;
        WalArchive { unreadable_rings, ..WalArchive::unlisted(archive, cluster, runs) }.list()
    }

    /// Lists the WAL archive, and ignores the WAL that is still in receivers' ring buffers.
    pub fn without_rings(archive: &WalObjects<'r>, cluster: &ClusterIdentity) -> Result<Self> {
        WalArchive::unlisted(archive, cluster, RingWal::default()).list()
    }

    /// Opens the WAL archive without the cost of listing its files. [`WalArchive::read`] can still read a
    /// given WAL segment, but the `segments` map stays empty.
    pub fn unlisted(archive: &WalObjects<'r>, cluster: &ClusterIdentity, runs: RingWal) -> Self {
        WalArchive {
            repository: archive.repository(),
            archive: archive.clone(),
            generation: archive.generation(),
            cluster: cluster.clone(),
            segments: BTreeMap::new(),
            part_ranges: BTreeMap::new(),
            partial_files: BTreeSet::new(),
            marks: Mutex::default(),
            histories: BTreeSet::new(),
            expiry_marks: Vec::new(),
            unreadable_rings: Vec::new(),
            runs,
        }
    }

    /// Lists the archive's WAL segments and timeline history files, and reads the marks that say up to which
    /// LSN WAL has expired.
    fn list(mut self) -> Result<Self> {
        self.segments.extend(self.runs.0.keys().map(|&segment| (segment, false)));
        let files = self.archive.list()?;
        for file in &files {
            let range = PartialSegmentName::range(&file.name);
            match Segment::parse(&file.name, self.cluster.wal_segment_size) {
                Some((segment, "")) => drop(self.segments.insert(segment, true)),
                Some((segment, suffix)) if suffix == PARTIAL_SUFFIX || range.is_some() => {
                    self.segments.entry(segment).or_default();
                    self.partial_files.extend(range.is_none().then_some(segment));
                    self.part_ranges.entry(segment).or_default().extend(range);
                }
                _ => self.histories.extend(parse_history_file_name(&file.name)),
            }
        }
        let names = LazyCell::new(|| BTreeSet::from_iter(files.iter().map(|file| &file.name)));
        for (name, mark) in self.archive.marks()? {
            if mark != WalMark::Damaged || names.contains(&name) {
                self.note(&name, mark);
            }
        }
        self.expiry_marks = self.archive.marks_of_absent(
            &files,
            self.runs.0.keys().copied(),
            self.cluster.wal_segment_size,
        )?;
        self.segments
            .retain(|it, _| Some(it.start) >= expired_before(&self.expiry_marks, it.timeline));
        Ok(self)
    }

    /// Adds a mark on the archived file `name` to this view of the archive, without storing the mark. Damage
    /// to a partial file is left out if the archive has the whole segment, which a recovery reads instead.
    pub fn note(&self, name: &str, mark: WalMark) {
        if let Some((segment, suffix)) = Segment::parse(name, self.cluster.wal_segment_size) {
            let is_whole = self.segments.get(&segment) == Some(&true);
            let is_part = suffix == PARTIAL_SUFFIX || PartialSegmentName::range(name).is_some();
            if mark != WalMark::Damaged || suffix.is_empty() || (is_part && !is_whole) {
                self.locked_marks().insert((segment, mark));
            }
        }
    }

    /// Removes the marks of damage from this view of the archive, for a command that reads every file itself.
    pub fn forget_damage(&self) {
        self.locked_marks().retain(|(_, mark)| *mark != WalMark::Damaged);
    }

    /// The last segment of `timeline` under whose name a server has tried to store other WAL.
    pub fn last_conflict(&self, timeline: Timeline) -> Option<Segment> {
        let marks = self.locked_marks();
        marks
            .iter()
            .rfind(|(it, mark)| (it.timeline, *mark) == (timeline, WalMark::Conflict))
            .map(|it| it.0)
    }

    pub(crate) fn marks_on(&self, segment: Segment) -> Vec<WalMark> {
        let marks = self.locked_marks();
        let from_first = marks.range((segment, WalMark::Damaged)..);
        from_first.take_while(|(marked, _)| *marked == segment).map(|&(_, mark)| mark).collect()
    }

    /// Whether a search for a commit may pass over `segment` unread. Only a command that reports from a snapshot
    /// of object storage takes a mark's word for that.
    pub(crate) fn is_marked_idle(&self, segment: Segment) -> bool {
        let covers = |&(last, mark): &(Segment, WalMark)| {
            last.timeline == segment.timeline
                && matches!(mark, WalMark::NoCommitSince(first) if (first..=last.start).contains(&segment.start))
        };
        self.repository.is_snapshot() && self.locked_marks().iter().any(covers)
    }

    fn locked_marks(&self) -> MutexGuard<'_, BTreeSet<(Segment, WalMark)>> {
        self.marks.lock().expect("a thread panicked while noting the state of a WAL segment")
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.histories.is_empty() && self.unreadable_rings.is_empty()
    }

    pub fn segment_at(&self, history: &TimelineHistory, position: Lsn) -> Segment {
        history.segment_at(position, self.cluster.wal_segment_size)
    }

    /// The archive's segments that hold any WAL of the timeline history `history`.
    pub fn segments_in(&self, history: &TimelineHistory) -> impl Iterator<Item = Segment> {
        let is_in_history =
            |segment: &Segment| history.includes(segment.timeline, Lsn(segment.start.0 + 1));
        self.segments.keys().copied().filter(is_in_history)
    }

    /// Whether the archive shows that `history` continues after `segment`, by a later segment or a later
    /// timeline switch.
    pub fn continues_after(&self, history: &TimelineHistory, segment: Segment) -> bool {
        (history.own_span().start >= segment.end() && self.histories.contains(&history.timeline()))
            || self.segments_in(history).any(|other| other.start > segment.start)
    }

    /// Whether the archive is expected to have the WAL at `position`: archiving had begun by then, and that
    /// WAL has not expired.
    pub fn should_have_wal_at(&self, history: &TimelineHistory, position: Lsn) -> bool {
        match expired_before(&self.expiry_marks, self.segment_at(history, position).timeline) {
            Some(mark) => mark <= position,
            None => self.segments_in(history).any(|segment| segment.start <= position),
        }
    }

    /// Whether the archive has all of the WAL `segment`, as one file or in parts. Receivers' ring buffers and
    /// `.partial` files do not count.
    pub fn has_all_of(&self, segment: Segment) -> bool {
        let parts = self.part_ranges.get(&segment).into_iter().flatten().cloned();
        self.segments.get(&segment).is_some_and(|&is_whole| {
            is_whole || PartialSegmentName::reach(parts) == segment.size as usize
        })
    }

    /// Whether a recovery can read all of the WAL `segment`.
    pub(crate) fn is_complete(&self, segment: Segment) -> Result<bool> {
        if self.stored_until(segment) == segment.end() {
            return Ok(true);
        }
        // A `.partial` file that a server archived at its promotion may hold a whole WAL segment, but only
        // decoding its records can show that. If the repository is encrypted and the key is not at hand, the
        // file is ignored.
        if !self.partial_files.contains(&segment) || !self.repository.can_read_data()? {
            return Ok(false);
        }
        match self.read(segment) {
            Err(error) if error.is_damage() => Ok(false),
            content => Ok(content?.is_some_and(|it| it.length() == segment.size as usize)),
        }
    }

    /// The byte ranges of a WAL segment that the archive and the receivers' ring buffers had when they were
    /// listed. `.partial` files do not count, since their names do not say how much of them is WAL.
    fn stored_ranges(&self, segment: Segment) -> impl Iterator<Item = Range<usize>> {
        let state = self.segments.get(&segment);
        let whole = (state == Some(&true)).then_some(0..segment.size as usize);
        let parts = state.and(self.part_ranges.get(&segment)).into_iter().flatten().cloned();
        let runs = state.and(self.runs.0.get(&segment)).into_iter().flatten();
        whole.into_iter().chain(parts).chain(runs.map(|(offset, run)| *offset..offset + run.len()))
    }

    /// The LSN up to which the WAL `segment` is stored without a gap.
    pub fn stored_until(&self, segment: Segment) -> Lsn {
        let length = PartialSegmentName::reach(self.stored_ranges(segment));
        segment.end().min(Lsn(segment.start.0 + length as u64))
    }

    /// Whether some of the WAL `segment` is stored after a part of it that is missing.
    pub(crate) fn has_hole(&self, segment: Segment) -> bool {
        let length = (self.stored_until(segment).0 - segment.start.0) as usize;
        !self.partial_files.contains(&segment)
            && self.stored_ranges(segment).any(|range| range.start > length)
    }

    /// The first missing segment of each gap in the archived WAL of `history`, between the LSNs `start` and
    /// `end`.
    pub fn gaps(&self, history: &TimelineHistory, start: Lsn, end: Lsn) -> Vec<Segment> {
        let is_whole = |segment: &Segment| self.has_all_of(*segment);
        let after_whole = (self.segments_in(history).filter(is_whole).map(|segment| segment.end()))
            .filter(|&position| position > start);
        let candidates =
            [start].into_iter().chain(after_whole).map(|it| self.segment_at(history, it));
        candidates.filter(|segment| segment.start < end && !is_whole(segment)).collect()
    }

    /// Reads as much of a WAL segment as the archive and the receivers' ring buffers have. `None` if they
    /// have none of it.
    pub fn read(&self, segment: Segment) -> Result<Option<SegmentData>> {
        let name = segment.to_string();
        let (mut bytes, has_part_after_hole) = loop {
            // A segment's partial files are listed before its whole file is opened, because a WAL receiver
            // stores the whole file and then deletes the partial ones.
            let is_whole = self.segments.get(&segment) == Some(&true);
            let parts = if is_whole { Vec::new() } else { self.archive.names_from(&name)? };
            if let Some(file) = self.archive.open(&name)? {
                let (length, size) = (file.length(), segment.size as usize);
                if length != size {
                    let problem = format!("has {length} bytes, but a WAL segment has {size}");
                    return Err(self.damaged(segment, problem));
                }
                return Ok(Some(SegmentData::Stored(file)));
            }
            if let Some(found) = self.longest_prefix(segment, &parts)? {
                break found;
            }
        };
        let has_hole = self.runs.extend(segment, &mut bytes) || has_part_after_hole;
        Ok((has_hole || !bytes.is_empty()).then_some(SegmentData::Gathered { bytes, has_hole }))
    }

    /// As [`WalArchive::read`], but returns the bytes, which are empty if none of the segment exists.
    pub fn read_bytes(&self, segment: Segment) -> Result<Vec<u8>> {
        self.read(segment)?.map_or(Ok(Vec::new()), SegmentData::into_bytes)
    }

    /// Joins the partial files `names` of a WAL segment, from the segment's start up to the first missing
    /// byte. Also returns whether any file lies beyond that gap. `None` if a file has been deleted since it
    /// was listed.
    fn longest_prefix(
        &self,
        segment: Segment,
        names: &[String],
    ) -> Result<Option<(Vec<u8>, bool)>> {
        let (mut longest, mut later_parts) = (Vec::new(), Vec::new());
        // A whole file that was listed and is gone supersedes nothing.
        let all = BTreeSet::from_iter(names.iter().filter(|name| name.contains('.')).cloned());
        let is_partial_file = |name: &str| {
            Segment::parse(name, segment.size).is_some_and(|it| it.1 == PARTIAL_SUFFIX)
        };
        let is_needed = |name: &&String| {
            is_partial_file(name)
                || (PartialSegmentName::range(name).is_some()
                    && !PartialSegmentName::is_superseded(name, &all))
        };
        let needed = Vec::from_iter(all.iter().filter(is_needed));
        for (name, bytes) in
            needed.iter().zip(self.archive.read_each(&needed, |file| file.read_all()))
        {
            let Some(mut bytes) = bytes? else { return Ok(None) };
            let range = PartialSegmentName::range(name);
            // Shorter pieces have been passed over on the strength of this name.
            if range.as_ref().is_some_and(|it| it.len() != bytes.len()) {
                let problem = format!("has {} bytes, which is not what its name says", bytes.len());
                return Err(repo::Error::damaged(self.archive.object_of(name), problem).into());
            }
            let offset = range.map_or(0, |it| it.start);
            bytes.truncate(segment.size as usize);
            if is_partial_file(name) {
                bytes.truncate(records::valid_length(&self.cluster, segment, &bytes));
            }
            match offset {
                0 => longest = std::cmp::max_by_key(longest, bytes, Vec::len),
                _ => later_parts.push((offset, bytes)),
            }
        }
        let has_hole = RingWal([(segment, later_parts)].into()).extend(segment, &mut longest);
        Ok(Some((longest, has_hole)))
    }

    /// Opens the archived files of a WAL segment, whole or partial, which works even if their data cannot be
    /// decrypted.
    pub(crate) fn parts(&self, segment: Segment) -> Result<Vec<WalFile>> {
        let whole = segment.to_string();
        let is_whole = self.segments.get(&segment) == Some(&true);
        let mut names =
            if is_whole { vec![whole.clone()] } else { self.archive.names_from(&whole)? };
        names.retain(|name| *name == whole || PartialSegmentName::range(name).is_some());
        let files = self.archive.read_each(&Vec::from_iter(&names), Ok);
        files.into_iter().filter_map(|file| file.map_err(Error::from).transpose()).collect()
    }

    pub fn damaged(&self, segment: Segment, problem: impl Into<String>) -> Error {
        repo::Error::damaged(self.archive.object_of(&segment.to_string()), problem).into()
    }
}
