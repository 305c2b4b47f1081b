//! Reads a server's WAL from the start of a backup: from the backup itself, then from pg_wal wherever that has it,
//! and else from the repository's archive and rings.
//!
//! pg_wal comes first because it is the server's own history, even if the server was rolled back to a snapshot. The
//! newest segment always comes from there, so WAL of another history ends in an invalid record.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use history::ClusterHistory;
use integrity::ClusterState;
use pgformat::wal::{Record, Segment, SegmentHeader, WalReader, segment_start};
use pgformat::{Lsn, control};
use quietio::{Error, FRAME_BYTES, Result};
use repo::{BackupReader, BackupRecord};

use super::Refusal;
use super::job::Job;

/// The outcome of a step that the state of the backups or the WAL can make impossible.
pub(super) type Attempt<T> = Result<std::result::Result<T, Refusal>>;

pub(super) struct WalSource<'a> {
    job: &'a Job<'a>,
    backup: &'a BackupRecord,
    reader: WalReader,
    /// The LSN of the next byte to take from pg_wal or the archive.
    position: Lsn,
    /// The backup's bytes from `position` on, which the reader has had. They must equal the server's.
    overlap: Vec<u8>,
}

impl<'a> WalSource<'a> {
    /// Reads the WAL that is stored in the backup.
    pub fn new(
        job: &'a Job<'a>,
        backup: &'a BackupRecord,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Attempt<Self> {
        let (control, (first, last)) = (&job.cluster.control, backup.wal_ends());
        let size = control.wal_segment_size;
        let mut reader = WalReader::new(job.cluster.major, control, first.start).with_payloads();
        let (mut position, mut overlap) = (segment_start(first.start, size), Vec::new());
        let mut is_valid = true;
        BackupReader::new(job.repository, backup).read_wal(last.end.0 - position.0, |bytes| {
            job.context.workers.pacer.throttle(bytes.len() as u64)?;
            if position >= segment_start(last.end, size) {
                overlap.extend_from_slice(bytes);
            }
            position.0 += bytes.len() as u64;
            is_valid &= reader.feed(bytes, &mut visit).is_ok();
            Ok::<_, Error>(())
        })?;
        if !is_valid || position != last.end {
            return Ok(Err(Refusal::InvalidWal(reader.verified_up_to())));
        }
        Ok(Ok(WalSource { job, backup, reader, position: segment_start(last.end, size), overlap }))
    }

    /// Reads the WAL of a cluster that is not running, to the end of pg_wal.
    pub fn read_all(&mut self, visit: impl FnMut(&Record<'_>)) -> Attempt<()> {
        let cluster = self.job.cluster;
        debug_assert!(matches!(cluster.state, ClusterState::Stopped | ClusterState::Crashed));
        let replayed =
            control::replayed_wal(&cluster.control_bytes).into_iter().map(|(_, end)| end).max();
        let last_archived =
            segment_start(cluster.control.checkpoint_redo, cluster.control.wal_segment_size);
        let stop = self.read(Lsn(u64::MAX), last_archived, true, visit)?;
        let is_enough = self.overlap.is_empty() && Some(self.reader.verified_up_to()) >= replayed;
        Ok(stop.or_else(|refusal| if is_enough { Ok(()) } else { Err(refusal) }))
    }

    /// Reads on to `end`, which a running server has flushed or replayed.
    pub fn read_until(
        &mut self,
        end: Lsn,
        is_paced: bool,
        visit: impl FnMut(&Record<'_>),
    ) -> Attempt<()> {
        let last_archived =
            segment_start(Lsn(end.0 - 1), self.job.cluster.control.wal_segment_size);
        self.read(end, last_archived, is_paced, visit)
    }

    /// Reads on to `end`. Only the WAL before `archive_end` may come from the repository.
    fn read(
        &mut self,
        end: Lsn,
        archive_end: Lsn,
        is_paced: bool,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Attempt<()> {
        let (pacer, mut buffer) = (&self.job.context.workers.pacer, vec![0; FRAME_BYTES]);
        while self.position < end {
            let (segment, before) = (self.segment_at(self.position), self.position);
            let Some(file) = self.open_in_pg_wal(segment) else {
                if let Err(refusal) = self.read_archive(archive_end, &mut visit)? {
                    return Ok(Err(refusal));
                } else if self.position == before {
                    return Ok(Err(Refusal::WalGap(segment)));
                }
                continue;
            };
            while self.position < end.min(segment.end()) {
                let length = (end.min(segment.end()).0 - self.position.0).min(FRAME_BYTES as u64);
                let bytes = &mut buffer[..length as usize];
                if is_paced { pacer.throttle(length) } else { pacer.interrupt().check() }?;
                if file.read_exact_at(bytes, self.position.0 - segment.start.0).is_err() {
                    return Ok(Err(Refusal::WalGap(segment)));
                } else if let Err(refusal) = self.feed(bytes, &mut visit) {
                    return Ok(Err(refusal));
                }
            }
        }
        Ok(Ok(()))
    }

    /// Reads archived WAL until `end`, or until pg_wal has the next segment.
    fn read_archive(&mut self, end: Lsn, visit: &mut impl FnMut(&Record<'_>)) -> Attempt<()> {
        if self.position >= end {
            return Ok(Ok(()));
        }
        let (Job { repository, ancestors, context, .. }, mut fed) = (self.job, Ok(()));
        let (history, origin) = (
            ClusterHistory::new(repository, &ancestors.backup_list),
            (self.backup, &ancestors.history),
        );
        let read =
            history.read_archived_wal(origin, self.position, &context.workers, |lsn, bytes| {
                let known =
                    self.position.0.checked_sub(lsn.0).expect("archived WAL should come in order");
                fed = self.feed(bytes.get(known as usize..).unwrap_or_default(), visit);
                let next = self.segment_at(self.position);
                let is_done = next.start == self.position
                    && (next.start >= end || self.open_in_pg_wal(next).is_some());
                Ok(if fed.is_err() || is_done {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            });
        match read {
            Err(error) if error.is_damage() => {
                context.observer.warn(&error.to_string());
                Ok(Err(Refusal::WalGap(self.segment_at(self.position))))
            }
            read => read.map(|()| fed),
        }
    }

    fn feed(
        &mut self,
        bytes: &[u8],
        visit: &mut impl FnMut(&Record<'_>),
    ) -> std::result::Result<(), Refusal> {
        let (known, new) = bytes.split_at(self.overlap.len().min(bytes.len()));
        if !self.overlap.starts_with(known) {
            return Err(Refusal::OtherHistory);
        }
        self.overlap.drain(..known.len());
        self.position.0 += bytes.len() as u64;
        self.reader.feed(new, visit).map_err(|_| Refusal::InvalidWal(self.reader.verified_up_to()))
    }

    fn segment_at(&self, lsn: Lsn) -> Segment {
        self.job.ancestors.history.segment_at(lsn, self.job.cluster.control.wal_segment_size)
    }

    /// Opens a segment in pg_wal, unless the file is absent, unreadable, or a recycled one with older contents.
    fn open_in_pg_wal(&self, segment: Segment) -> Option<File> {
        let (files, mut header) = (&self.job.files, [0; SegmentHeader::BYTES]);
        let file = files
            .as_owner(|| File::open(files.directory.join("pg_wal").join(segment.to_string())))
            .ok()?;
        file.read_exact_at(&mut header, 0).ok()?;
        (SegmentHeader::parse(&header).ok()?.start == segment.start).then_some(file)
    }
}
