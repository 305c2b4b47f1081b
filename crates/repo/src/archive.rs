//! The WAL archive of one cluster generation (the cluster between two runs of pg_upgrade).
//!
//! The archive holds WAL files under PostgreSQL's names. It also records how much WAL has expired, and where
//! WAL receivers keep the ring buffer files that may hold WAL which is not archived yet.

mod file;
mod marks;
mod partial_segment;
mod reused;
mod rings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use file::{WalFile, WalFrame};
use jiff::Timestamp;
pub use marks::WalMark;
pub use partial_segment::PartialSegmentName;
use pgformat::wal::{Segment, TimelineHistory, history_file_name, parse_history_file_name};
use pgformat::{Lsn, Timeline};
use quietio::{Digest, WriteWindow};
use store::{ListedObject, Upload};

use self::partial_segment::SEGMENT_NAME_BYTES;
use crate::crypto::seal::Sealer;
use crate::format::v1::TimelineRecord;
use crate::storage::parity::{PARITY, ParityUpload, Protection, parity_name};
use crate::{Error, Format, Repository, Result};

/// A segment's folder is named after the first 16 characters of its name, and so holds 4 GiB of one
/// timeline's WAL.
const FOLDER_NAME_BYTES: usize = 16;
/// A later piece of a segment gets parity only from this size on. Parity takes at least 20 KiB, and the whole segment soon
/// replaces the piece.
const MIN_PIECE_BYTES_WITH_PARITY: usize = 512 << 10;

/// Records that expiry removed the WAL segments before a position, so that their absence is not a gap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpiryMark {
    pub before: Lsn,
    /// The highest timeline whose WAL segments expiry removed. The record of expired WAL does not apply to
    /// later timelines, since one may fork from an old backup and still need WAL at the expired positions.
    pub highest_timeline: Timeline,
}

impl ExpiryMark {
    pub fn covers(self, other: ExpiryMark) -> bool {
        self.before >= other.before && self.highest_timeline >= other.highest_timeline
    }
}

/// The LSN before which expiry has removed the WAL of `timeline`, if it has removed any.
pub fn expired_before(marks: &[ExpiryMark], timeline: Timeline) -> Option<Lsn> {
    marks.iter().filter(|mark| timeline <= mark.highest_timeline).map(|mark| mark.before).max()
}

/// Lowers a mark that was stored at `marked_at` to where the archive's `segments`, each with the time at which it was
/// stored, really begin.
fn lowered(
    mark: ExpiryMark,
    marked_at: Timestamp,
    segments: &[(Segment, Timestamp)],
) -> ExpiryMark {
    // A rolled-back server may have put its own WAL in the place of what has expired.
    let first = segments.iter().filter(|it| it.1 < marked_at).map(|it| it.0.start).min();
    let first = first.map(|it| it.min(mark.before));
    let segments = segments.iter().map(|it| it.0).filter(|it| Some(it.start) >= first);
    let starts_by_end = BTreeMap::from_iter(segments.map(|it| (it.end(), it.start)));
    let last = starts_by_end.keys().next_back().map_or(mark.before, |&end| end.min(mark.before));
    let mut before =
        starts_by_end.range(last..).next().filter(|it| *it.1 < last).map_or(last, |it| *it.0);
    while let Some(&start) = starts_by_end.get(&before) {
        before = start;
    }
    ExpiryMark { before, ..mark }
}

impl TimelineRecord {
    pub fn now(copied_at: Option<Timestamp>) -> Self {
        TimelineRecord { at: Timestamp::now(), copied_at, restored_to_archive_at: None }
    }
}

/// Names the WAL archive that stores a range of timelines, from `first` up to the next entry's `first`. A
/// cluster has several WAL archives if two servers chose the same timeline number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Layer {
    first: Timeline,
    number: u32,
}

#[derive(Clone)]
pub struct WalObjects<'r> {
    repository: &'r Repository,
    generation: u32,
    /// Which numbered WAL archive stores each range of timelines, in ascending order. A new archive splits
    /// off when two servers choose the same timeline number, and leaves the earlier timelines in the older
    /// archives. The last entry is this archive itself.
    layers: Vec<Layer>,
}

impl Repository {
    /// The size of all pack files, their parity and the archived WAL. Records are left out, since they are tiny.
    pub fn stored_bytes(&self) -> Result<u64> {
        let objects = [self.store.list("packs")?, self.store.list(PARITY)?].concat();
        let sizes = objects.iter().map(|object| object.size);
        Ok(sizes.chain(self.wal_objects()?.into_values()).sum())
    }

    /// The name and size of each object that holds a WAL file.
    pub(crate) fn wal_objects(&self) -> Result<BTreeMap<String, u64>> {
        let mut objects = BTreeMap::new();
        // Each archive is listed by itself, because a snapshot already has those listings.
        for generation in self.clusters()?.into_keys() {
            for archive in self.archives(generation)? {
                let files = archive.list_own()?.into_iter();
                objects.extend(files.map(|file| (archive.object_of(&file.name), file.size)));
            }
        }
        Ok(objects)
    }
}

impl<'r> WalObjects<'r> {
    pub fn repository(&self) -> &'r Repository {
        self.repository
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    fn prefix(&self, kind: &str, number: u32) -> String {
        match number {
            0 => format!("{kind}/{:04}", self.generation),
            _ => format!("{kind}/{:04}.{number}", self.generation),
        }
    }

    fn folder_of(&self, name: &str) -> String {
        let is_segment = (name.get(..SEGMENT_NAME_BYTES))
            .is_some_and(|start| start.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let folder = if is_segment { &name[..FOLDER_NAME_BYTES] } else { "timelines" };
        let timeline = name.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        format!("{}/{folder}", self.prefix("wal", self.holder_of(Timeline(timeline.unwrap_or(0)))))
    }

    /// The name of the stored object that holds the WAL file `name`.
    pub fn object_of(&self, name: &str) -> String {
        format!("{}/{name}", self.folder_of(name))
    }

    /// Lists every WAL file of this archive, with its stored size.
    pub fn list(&self) -> Result<Vec<ListedObject>> {
        let lists = self.layers.iter().map(|layer| self.list_held_by(layer.number));
        Ok(lists.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Lists the WAL files in this WAL archive's own folder. An archive that was added because a server
    /// reused a timeline number leaves earlier timelines in an older archive, whose files are not listed.
    pub fn list_own(&self) -> Result<Vec<ListedObject>> {
        self.list_held_by(self.number())
    }

    fn list_held_by(&self, number: u32) -> Result<Vec<ListedObject>> {
        let prefix = self.prefix("wal", number);
        let in_its_folder = |listed: ListedObject| {
            let (folder, name) = listed.name.split_once('/')?;
            let is_in_place = self.folder_of(name) == format!("{prefix}/{folder}");
            is_in_place.then(|| ListedObject { name: name.into(), ..listed.clone() })
        };
        Ok(self.repository.store.list(&prefix)?.into_iter().filter_map(in_its_folder).collect())
    }

    /// Lists the files whose names begin with a segment's name: the whole segment and its partial forms.
    pub fn names_from(&self, segment: &str) -> Result<Vec<String>> {
        let mut names = self.names_near(segment)?;
        names.retain(|name| name.starts_with(segment));
        Ok(names)
    }

    /// Lists the archived WAL files in the same folder as `segment`. A folder holds 4 GiB of one timeline's
    /// WAL.
    pub fn names_near(&self, segment: &str) -> Result<Vec<String>> {
        let files = self.repository.store.list(&self.folder_of(segment))?.into_iter();
        Ok(files.map(|file| file.name).collect())
    }

    /// Reads a timeline's history file from the WAL archive, and returns its parsed contents and its digest.
    /// Timeline 1 has no history file, and so no digest.
    pub fn history(&self, timeline: Timeline) -> Result<Option<(TimelineHistory, Option<Digest>)>> {
        if timeline == Timeline(1) {
            return Ok(Some((TimelineHistory::without_ancestors(timeline), None)));
        }
        let name = history_file_name(timeline);
        let Some(file) = self.open(&name)? else { return Ok(None) };
        let text = file.read_all()?;
        let history = TimelineHistory::parse(timeline, &text).map_err(|error| {
            Error::damaged(self.object_of(&name), format!("is malformed: {error}"))
        })?;
        Ok(Some((history, Some(Digest::of(&text)))))
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.repository.store.has(&self.object_of(name))?)
    }

    /// Opens an archived WAL file. Returns `None` only if the storage reports that the file does not exist;
    /// any other failure is an error.
    pub fn open(&self, name: &str) -> Result<Option<WalFile>> {
        let (store, object) = (self.repository.store(), self.object_of(name));
        store.or_from_second(&object, WalFile::open(store, object.clone()), |second| {
            WalFile::open(second, object.clone())
        })
    }

    /// Stores a WAL file durably. Returns false, and changes nothing, if the archive has a file of that name.
    pub fn put(
        &self,
        name: &str,
        frames: &[WalFrame],
        origin: Option<Digest>,
        window: &Arc<WriteWindow>,
    ) -> Result<bool> {
        Ok(self.upload(name, frames, origin, Timestamp::now(), window)?.finish()?)
    }

    /// Sends a WAL file, which stays invisible until the caller finishes the upload.
    pub fn send_ahead(
        &self,
        name: &str,
        frames: &[WalFrame],
        origin: Option<Digest>,
        window: &Arc<WriteWindow>,
    ) -> Result<impl FnOnce() -> Result<bool> + use<>> {
        let mut upload = self.upload(name, frames, origin, Timestamp::now(), window)?;
        upload.send_ahead()?;
        Ok(move || Ok(upload.finish()?))
    }

    /// Stores as a piece the bytes of `run`, which lies at an offset in `segment`, that directly follow the `known` bytes of
    /// the segment. Returns how many bytes that took.
    pub fn extend(
        &self,
        segment: &str,
        known: usize,
        (offset, run): (usize, &[u8]),
    ) -> Result<u64> {
        let new =
            known.checked_sub(offset).and_then(|skipped| run.get(skipped..)).unwrap_or_default();
        if new.is_empty() {
            return Ok(0);
        }
        let frames = crate::Encoder::new(self.repository.compression(None)?).encode_wal_file(new);
        let name = PartialSegmentName::name(segment, known..known + new.len());
        self.put(&name, &frames, None, &Arc::new(WriteWindow::new(1 << 20)))?;
        Ok(frames.iter().map(|it| it.stored_bytes() as u64).sum())
    }

    /// Opens several WAL files and applies `read` to each, in object storage at once. An absent file gives `None`.
    pub fn read_each<T: Send>(
        &self,
        names: &[&String],
        read: impl Fn(WalFile) -> Result<T> + Sync,
    ) -> Vec<Result<Option<T>>> {
        self.repository.store.each(names, |name| self.open(name)?.map(&read).transpose())
    }

    /// Deletes those of the partial files `names` whose bytes are all in one of `others`, if this user may delete.
    pub fn delete_superseded<'n>(
        &self,
        names: impl IntoIterator<Item = &'n String>,
        others: &BTreeSet<String>,
    ) -> Result<()> {
        let (store, has_parity) =
            (self.repository.store(), self.repository.format()? == Format::V1);
        let superseded =
            names.into_iter().filter(|name| PartialSegmentName::is_superseded(name, others));
        let tidy = |object: &String| {
            if has_parity { store.tidy_with_parity(object) } else { store.tidy(object) }
        };
        store
            .each(&Vec::from_iter(superseded.map(|name| self.object_of(name))), tidy)
            .into_iter()
            .try_for_each(|it| it.map(drop))
    }

    /// Stores a file durably. An existing file of that name stays until the new one is durable.
    pub fn replace(
        &self,
        name: &str,
        frames: &[WalFrame],
        origin: Option<Digest>,
        window: &Arc<WriteWindow>,
    ) -> Result<()> {
        self.finish_replacing(name, self.upload(name, frames, origin, Timestamp::now(), window)?)
    }

    /// Finishes the upload of the file `name`, in place of any file of that name.
    pub(crate) fn finish_replacing(&self, name: &str, upload: Box<dyn Upload>) -> Result<()> {
        // Separate parity that outlived the old file could turn the new one back into it.
        self.repository.store.delete(&parity_name(&self.object_of(name)))?;
        Ok(upload.finish_replacing()?)
    }

    /// Writes a whole WAL file to the store, where it stays invisible until the caller finishes the upload.
    pub(crate) fn upload(
        &self,
        name: &str,
        frames: &[WalFrame],
        origin: Option<Digest>,
        time: Timestamp,
        window: &Arc<WriteWindow>,
    ) -> Result<Box<dyn Upload>> {
        let (store, object) = (self.repository.store(), self.object_of(name));
        let protection = Protection::of_wal(self.repository.format()? >= Format::V2);
        let mut upload = match PartialSegmentName::range(name) {
            Some(piece)
                if store.is_remote()
                    && piece.start > 0
                    && piece.len() < MIN_PIECE_BYTES_WITH_PARITY =>
            {
                store.create(&object, Arc::clone(window))?
            }
            _ => ParityUpload::start(store, &object, protection, Arc::clone(window))?,
        };
        // Timeline history files are encrypted as metadata, because expiry reads them on hosts that have only
        // the host key, which cannot decrypt data.
        let is_data = parse_history_file_name(name).is_none();
        let sealer = store.sealing_keys()?.map(|keys| Sealer::new(keys, object, is_data, time));
        file::write(&mut *upload, name, frames, origin, sealer).map(|()| upload)
    }

    /// Makes a file's name durable, in case the process that stored the file died before it synced the
    /// folder.
    pub fn make_durable(&self, name: &str) -> Result<()> {
        Ok(self.repository.store.make_durable(&self.folder_of(name))?)
    }

    /// Deletes a WAL file. In format 2, only files from before the upgrade have separate parity, and expiry deletes
    /// that later.
    pub fn delete(&self, name: &str) -> Result<()> {
        match self.repository.format()? {
            Format::V1 => self.repository.store.delete_with_parity(&self.object_of(name)),
            Format::V2 => Ok(self.repository.store.delete(&self.object_of(name))?),
        }
    }

    /// Archived WAL is kept in one folder per 4 GiB. Removes the folder in which the WAL file `name` belongs,
    /// if that folder is empty.
    pub fn remove_empty_folder(&self, name: &str) {
        self.repository.store.remove_empty_prefix(&self.folder_of(name));
    }

    /// Records when a timeline first reached the archive. Does nothing if the timeline already has a record.
    pub fn record_timeline(&self, timeline: Timeline, arrival: TimelineRecord) -> Result<()> {
        self.repository.store.put_record(&self.arrival_object(timeline), &arrival).map(drop)
    }

    pub fn timeline_record(&self, timeline: Timeline) -> Result<Option<TimelineRecord>> {
        self.repository.store.undamaged_record(&self.arrival_object(timeline))
    }

    fn arrival_object(&self, timeline: Timeline) -> String {
        format!("{}/{:08X}", self.prefix("arrivals", self.holder_of(timeline)), timeline.0)
    }

    pub fn expiry_marks(&self) -> Result<Vec<ExpiryMark>> {
        Ok(self.dated_expiry_marks()?.into_iter().map(|(mark, _)| mark).collect())
    }

    /// The expiry marks, lowered to where the archive's `files` really begin. The WAL that a mark covers may still be there:
    /// the expiry may have been killed, and anybody who may add can store a mark. Segments that are cut off from the later
    /// ones stay expired, since they would look like a gap. `in_rings` are the segments that receivers hold.
    pub fn marks_of_absent(
        &self,
        files: &[ListedObject],
        in_rings: impl Iterator<Item = Segment>,
        segment_size: u32,
    ) -> Result<Vec<ExpiryMark>> {
        let stored = files
            .iter()
            .filter(|file| !file.name.ends_with(".backup"))
            .filter_map(|file| Some((Segment::parse(&file.name, segment_size)?.0, file.stored_at)));
        let segments = Vec::from_iter(stored.chain(in_rings.map(|it| (it, Timestamp::MAX))));
        Ok(self
            .dated_expiry_marks()?
            .into_iter()
            .map(|(mark, at)| lowered(mark, at, &segments))
            .collect())
    }

    fn dated_expiry_marks(&self) -> Result<Vec<(ExpiryMark, Timestamp)>> {
        let parse = |listed: &ListedObject| {
            let (before, timeline) = listed.name.split_once('-')?;
            Some(ExpiryMark {
                before: Lsn(u64::from_str_radix(before, 16).ok()?),
                highest_timeline: Timeline(u32::from_str_radix(timeline, 16).ok()?),
            })
        };
        let mut marks = Vec::new();
        for (position, layer) in self.layers.iter().enumerate() {
            // A server that reuses another server's timeline number gets a separate WAL archive in the
            // repository, and shares only the earlier timelines. A marker saying that the other server's WAL
            // has expired must therefore count only for those shared timelines.
            let last = self.layers.get(position + 1).map_or(u32::MAX, |next| next.first.0 - 1);
            let clamp = |mark: ExpiryMark| ExpiryMark {
                highest_timeline: mark.highest_timeline.min(Timeline(last)),
                ..mark
            };
            let listed = self.repository.store.list(&self.prefix("expired", layer.number))?;
            marks.extend(listed.iter().filter_map(|it| Some((clamp(parse(it)?), it.stored_at))));
        }
        Ok(marks)
    }

    pub fn mark_expired(&self, mark: ExpiryMark) -> Result<()> {
        self.repository.store.put_marker(&self.mark_object(mark)).map(drop)
    }

    pub fn unmark_expired(&self, mark: ExpiryMark) -> Result<()> {
        Ok(self.repository.store.delete(&self.mark_object(mark))?)
    }

    fn mark_object(&self, mark: ExpiryMark) -> String {
        let prefix = self.prefix("expired", self.number());
        format!("{prefix}/{:016X}-{:08X}", mark.before.0, mark.highest_timeline.0)
    }
}
