//! Stores files in an archive that other archivers and receivers may be writing at the same time.
//!
//! A file is created only if its name is free. If the name is taken, the digests of the contents are
//! compared, so storing the same file twice succeeds and a file with other contents is an error.

use std::sync::Arc;

use history::records;
use pgformat::Timeline;
use pgformat::wal::{
    Segment, SegmentHeader, TimelineHistory, history_file_name, parse_history_file_name,
};
use quietio::{Digest, Error, Result, WriteWindow};
use repo::{
    Compression, Encoder, PartialSegmentName, TimelineRecord, WalFrame, WalMark, WalObjects,
    split_damage,
};

use crate::wal::archive_choice::matches_stored;

/// The limit on bytes written to the WAL archive that have not reached the disk. It is small because the
/// archive may share a disk with the WAL that commits wait for.
const WINDOW_BYTES: u64 = 1 << 20;

/// Attached as the cause of a [`conflict`] error, so that callers can tell that the archive already has the
/// file with other contents.
#[derive(Debug, thiserror::Error)]
#[error("the archive has a WAL file named {0} with other contents")]
pub(crate) struct Conflict(pub String);

/// Marks the archived file that `error` names, if the error is a conflict that a running server cannot get
/// past, so that `status` and `restore` know that the archive may hold a history which the server has left. A
/// failure is ignored, since the server's next attempt marks the file again.
pub(crate) fn mark_conflict(archive: &WalObjects<'_>, error: &Error) {
    if let Some(Conflict(name)) = error.cause() {
        let _ = archive.mark(name, WalMark::Conflict);
    }
}

/// The error for a file that the archive already has with other contents.
pub(crate) fn conflict(name: &str) -> Error {
    Error::refused(
        format!("the archive already has {name} with other contents, so this WAL file was not stored and the archived one is kept"),
        "two servers are writing the same timeline, or this one was rolled back to a disk snapshot; turn archiving off on any clone, and if the production server still cannot archive, run `pgquiet adopt` on it",
    )
    .caused_by(Conflict(name.into()))
}

/// Each attempt to store a WAL file gets its own write window. After one failed write-back a window fails every
/// later write, so a receiver that kept its window could never store WAL again.
fn write_window() -> Arc<WriteWindow> {
    Arc::new(WriteWindow::new(WINDOW_BYTES))
}

pub(crate) struct ArchiveWriter<'r> {
    pub archive: WalObjects<'r>,
    compression: Compression,
}

impl<'r> ArchiveWriter<'r> {
    pub fn new(archive: WalObjects<'r>, compression: Compression) -> Self {
        ArchiveWriter { archive, compression }
    }

    pub fn encoder(&self) -> Encoder {
        Encoder::new(self.compression)
    }

    pub fn store_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.store(name, &self.encode(bytes), None)
    }

    /// Archives the first bytes of a WAL segment under a name that marks the file as partial, or all of the
    /// segment under its plain name. Does nothing if `bytes` is empty.
    pub fn store_prefix(&self, segment: Segment, bytes: &[u8]) -> Result<()> {
        let name = PartialSegmentName::name_in(segment, 0..bytes.len());
        if bytes.is_empty() { Ok(()) } else { self.store_bytes(&name, bytes) }
    }

    /// Stores a timeline's history file, after any earlier history files that the archive lacks: a server
    /// that looks for the latest timeline stops at the first missing file. `read_history` returns an earlier
    /// file if the server has it. Otherwise an ancestor's file is derived from `text`.
    pub fn store_history(
        &self,
        timeline: Timeline,
        text: &[u8],
        read_history: impl Fn(Timeline) -> Option<Vec<u8>>,
    ) -> Result<()> {
        for earlier in (2..timeline.0).map(Timeline) {
            let name = history_file_name(earlier);
            let Some(earlier_text) = read_history(earlier)
                .or_else(|| TimelineHistory::ancestor_text(text, earlier).map(Vec::from))
            else {
                continue;
            };
            if !matches!(split_damage(self.archive.history(earlier))?, Ok(Some(_))) {
                // The repository records when each timeline began, and takes the one that began last for the
                // current one. The lower-numbered timeline whose history file is being filled in here gets
                // the start time of the server's own `timeline`. If it were stamped with the clock's time, it
                // would seem the newer of the two, although it may have been abandoned.
                let record = self.archive.timeline_record(timeline)?;
                let at = record.map_or_else(jiff::Timestamp::now, |it| it.at);
                let earlier_record = TimelineRecord { at, ..TimelineRecord::now(None) };
                self.archive.record_timeline(earlier, earlier_record)?;
                self.store_bytes(&name, &earlier_text)?;
            }
        }
        self.store_bytes(&history_file_name(timeline), text)
    }

    /// Replaces the archived file `name` with `bytes`. The old file stays in place until the new one is
    /// durable.
    pub fn replace_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        Ok(self.archive.replace(name, &self.encode(bytes), None, &write_window())?)
    }

    /// Deletes the partial files of `segment` whose bytes are all in the stored file `name`.
    pub fn delete_superseded(&self, segment: Segment, name: String) -> Result<()> {
        Ok(self
            .archive
            .delete_superseded(&self.archive.names_from(&segment.to_string())?, &[name].into())?)
    }

    pub fn encode(&self, bytes: &[u8]) -> Vec<WalFrame> {
        self.encoder().encode_wal_file(bytes)
    }

    /// As [`ArchiveWriter::store`] for a segment, whose bytes are sent before `may_finish` is called. Returns false, and
    /// stores nothing, if that does.
    pub fn store_in_turn(
        &self,
        name: &str,
        frames: &[WalFrame],
        origin: Digest,
        may_finish: &dyn Fn() -> bool,
    ) -> Result<bool> {
        self.mark_minimal_wal_level(name, frames)?;
        let finish = self.archive.send_ahead(name, frames, Some(origin), &write_window())?;
        if !may_finish() {
            return Ok(false);
        } else if finish()? {
            self.mark_if_idle(name, frames);
        } else {
            self.store(name, frames, Some(origin))?;
        }
        Ok(true)
    }

    /// Archives the compressed WAL in `frames` as the file `name`, and succeeds once that is durable. An
    /// archived file with other contents is never replaced. A damaged one is, and stays in place until its
    /// replacement is durable. `origin` identifies the file in pg_wal, so that a later `wal push` can
    /// recognize that file without reading it.
    pub fn store(&self, name: &str, frames: &[WalFrame], origin: Option<Digest>) -> Result<()> {
        parse_history_file_name(name).map_or(Ok(()), |timeline| {
            self.archive.record_timeline(timeline, TimelineRecord::now(None))
        })?;
        self.mark_minimal_wal_level(name, frames)?;
        let mut was_damaged = false;
        loop {
            match split_damage(self.archive.open(name))? {
                Ok(None) if self.archive.put(name, frames, origin, &write_window())? => {
                    self.mark_if_idle(name, frames);
                    return Ok(());
                }
                Ok(None) => {}
                Ok(Some(stored)) if !stored.was_made_of(frames) => return Err(conflict(name)),
                Ok(Some(stored)) if split_damage(stored.check())?.is_ok() => {
                    return Ok(self.archive.make_durable(name)?);
                }
                // A read can fail by chance, so an archived WAL file is overwritten with the new copy only
                // after it has seemed damaged twice.
                Ok(Some(_)) | Err(_) if !was_damaged => was_damaged = true,
                Ok(Some(_)) | Err(_) => {
                    self.archive.replace(name, frames, origin, &write_window())?;
                    return Ok(self.archive.unmark(name, WalMark::Damaged)?);
                }
            }
        }
    }

    /// Marks a stored segment that has little WAL and no commit, so that `status` finds an idle server's last
    /// commit without reading every segment since. A failure is ignored, since the mark only saves requests.
    fn mark_if_idle(&self, name: &str, frames: &[WalFrame]) {
        if name.bytes().all(|byte| byte.is_ascii_hexdigit())
            && let Some(wal) = WalFrame::wal_if_little(frames)
            && let Ok(header) = SegmentHeader::parse(&wal)
            && header.segment_size.is_power_of_two()
            && header.segment_size as usize >= wal.len()
            && let Some((segment, "")) = Segment::parse(name, header.segment_size)
            && segment.start == header.start
            && records::lacks_commit(&header, &wal)
        {
            let _ = self.archive.mark_no_commit(segment.start, segment);
        }
    }

    /// Marks each record in the WAL `frames` of the file `name` that sets `wal_level = minimal`, so that
    /// `status` knows without reading the WAL that no recovery gets past it.
    fn mark_minimal_wal_level(&self, name: &str, frames: &[WalFrame]) -> Result<()> {
        // The records of a later piece cannot be decoded without the segment's start, so the whole segment gets the mark.
        let is_later_piece = PartialSegmentName::range(name).is_some_and(|it| it.start > 0);
        let wal = WalFrame::wal_that_may_change_parameters(frames).filter(|_| !is_later_piece);
        let Some(wal) = wal else { return Ok(()) };
        let clusters = self.archive.repository().clusters()?;
        let Some(cluster) = clusters.get(&self.archive.generation()) else { return Ok(()) };
        let Some((segment, _)) = Segment::parse(name, cluster.wal_segment_size) else {
            return Ok(());
        };
        // A file that another server's WAL keeps from being stored must not leave a mark on that WAL.
        if matches_stored(&self.archive, segment, &wal)? == Some(false) {
            return Ok(());
        }
        let mut found = Vec::new();
        // Invalid WAL only ends the search here. `verify` and `restore` report it.
        let _ = records::reader_from(cluster, segment, &wal).feed(&wal, |record| {
            found.extend(record.sets_minimal_wal_level().then_some(record.lsn))
        });
        let mark = |lsn| self.archive.mark(&segment.to_string(), WalMark::MinimalWalLevel(lsn));
        Ok(found.into_iter().try_for_each(mark)?)
    }
}
