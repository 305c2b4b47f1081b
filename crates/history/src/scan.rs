//! Reads the WAL that recovery would read, from a backup's start onwards, and checks every record.

use std::ops::ControlFlow;
use std::sync::Arc;

use pgformat::wal::{Record, Segment, WalReader, segment_start};
use pgformat::{Lsn, Timeline};
use quietio::{Buffer, Error, FRAME_BYTES, Interrupted, Observer, Result, WorkerPool};
use repo::{BackupRecord, Decoder, Repository};

use crate::branch::Branch;
use crate::records;
use crate::wal_archive::SegmentData;

/// Why a scan of the WAL ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScanEnd {
    /// The caller stopped reading WAL records before the WAL ran out.
    Stopped,
    /// The repository has no later WAL in this timeline's history.
    EndOfWal,
    /// All or part of the segment is missing, although the archive has later WAL.
    Gap(Segment),
    /// The archive lacks the WAL that follows the backup, and is not expected to have it: archiving began
    /// later, that WAL has expired, or the backup's server did not archive.
    NotContinued,
}

/// The cause of a failed scan: the archived WAL segment `object` differs from the WAL in the backup.
#[derive(Debug, derive_more::Display)]
#[display("{object} differs from the WAL in a backup")]
pub struct ConflictingWal {
    pub object: String,
}

impl std::error::Error for ConflictingWal {}

pub struct WalScan<'a> {
    pub workers: &'a WorkerPool,
    pub observer: &'a dyn Observer,
    /// Whether the WAL records passed to the scan's callback include their tuple data and full-page images.
    pub with_payloads: bool,
}

enum Step {
    Read { content: Arc<SegmentData>, segment: Segment, offset: usize, length: usize },
    End(ScanEnd),
}

/// Why the worker threads stop reading WAL. Even a normal end is passed as an `Err`, since returning an `Err`
/// is the only way to stop `WorkerPool::run` early.
enum Exit {
    End(ScanEnd),
    Failed(Error),
}

impl From<Interrupted> for Exit {
    fn from(interrupted: Interrupted) -> Self {
        Exit::Failed(interrupted.into())
    }
}

struct RecordFeeder<V> {
    reader: Option<WalReader>,
    visit: V,
    has_stopped: bool,
}

impl<V: FnMut(&Record<'_>, Timeline) -> ControlFlow<()>> RecordFeeder<V> {
    /// Decodes the WAL in `bytes` and passes each record to the `visit` callback. Invalid WAL after the
    /// record at which `visit` stops is not an error.
    fn feed(&mut self, bytes: &[u8], timeline: Timeline) -> pgformat::Result<()> {
        let Some(reader) = self.reader.as_mut().filter(|_| !self.has_stopped) else {
            return Ok(());
        };
        let fed = reader.feed(bytes, |record| {
            self.has_stopped = self.has_stopped || (self.visit)(record, timeline).is_break();
        });
        if self.has_stopped { Ok(()) } else { fed }
    }
}

impl WalScan<'_> {
    /// Reads the backup's own WAL, and then the archived WAL along the timeline history `branch`. `visit`
    /// gets each record, and the timeline of the segment file in which the record ends.
    pub fn run(
        &self,
        branch: &Branch<'_>,
        record: &BackupRecord,
        visit: impl FnMut(&Record<'_>, Timeline) -> ControlFlow<()>,
    ) -> Result<ScanEnd> {
        let wal_archive = &*branch.wal_archive;
        let mut feeder = RecordFeeder { reader: None, visit, has_stopped: false };
        let backup_tail = self.read_own_wal(wal_archive.repository, record, &mut feeder)?;
        if feeder.has_stopped {
            return Ok(ScanEnd::Stopped);
        } else if !branch.is_archived {
            return Ok(ScanEnd::NotContinued);
        }
        let backup_end = record.wal_ends().1.end;
        let first = wal_archive.segment_at(&branch.history, backup_end);
        self.read_archive(branch, backup_end, |segment, offset, bytes| {
            let own = backup_tail.get(offset..).filter(|_| segment.start == first.start);
            let own = own.unwrap_or_default();
            let (known, new) = bytes.split_at(own.len().min(bytes.len()));
            if !own.starts_with(known) {
                let object = wal_archive.archive.object_of(&segment.to_string());
                let problem = format!(
                    "differs from the WAL in backup {}, so two servers have written this timeline under the same number",
                    record.id
                );
                return Err(wal_archive.damaged(segment, problem).caused_by(ConflictingWal { object }));
            }
            feeder.feed(new, segment.timeline).map_err(|error| {
                wal_archive.damaged(segment, format!("has WAL that cannot be replayed: {error}"))
            })?;
            self.observer.advance(bytes.len() as u64);
            Ok(if feeder.has_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })
    }

    /// Reads the archived WAL of `branch` from the start of the segment that has `start`. `consume` gets the
    /// bytes in order, each part with its segment and its offset there.
    pub(crate) fn read_archive(
        &self,
        branch: &Branch<'_>,
        start: Lsn,
        mut consume: impl FnMut(Segment, usize, &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ScanEnd> {
        let wal_archive = &*branch.wal_archive;
        let mut next = Some(wal_archive.segment_at(&branch.history, start));
        let steps = std::iter::from_fn(|| {
            let segment = next.take()?;
            let steps = steps_for_segment(branch, segment, start);
            let is_last = |step: &Step| matches!(step, Step::End(_));
            if steps.as_ref().is_ok_and(|steps| !steps.iter().any(is_last)) {
                next = Some(wal_archive.segment_at(&branch.history, segment.end()));
            }
            Some(match steps {
                Ok(steps) => steps.into_iter().map(|step| Ok((step, FRAME_BYTES as u64))).collect(),
                Err(error) => vec![Err(Exit::Failed(error))],
            })
        });
        let exit = self.workers.run(
            steps.flatten(),
            |pool| (pool, Decoder::default()),
            |(pool, decoder), step| match step {
                Step::End(scan_end) => Err(Exit::End(scan_end)),
                Step::Read { content, segment, offset, length } => {
                    let mut buffer = pool.take();
                    content.read(offset, decoder, &mut buffer).map_err(Exit::Failed)?;
                    Ok((buffer, segment, offset, length))
                }
            },
            |(buffer, segment, offset, length): (Buffer, Segment, usize, usize)| match consume(
                segment,
                offset,
                &buffer[..length],
            )
            .map_err(Exit::Failed)?
            {
                ControlFlow::Break(()) => Err(Exit::End(ScanEnd::Stopped)),
                ControlFlow::Continue(()) => Ok(()),
            },
        );
        match exit.expect_err("reading the WAL ended without a reason being recorded") {
            Exit::End(scan_end) => Ok(scan_end),
            Exit::Failed(error) => Err(error),
        }
    }

    /// Scans the WAL that is stored in the backup itself. Returns the backup's part of the segment in which
    /// the backup ends.
    fn read_own_wal(
        &self,
        repository: &Repository,
        record: &BackupRecord,
        feeder: &mut RecordFeeder<impl FnMut(&Record<'_>, Timeline) -> ControlFlow<()>>,
    ) -> Result<Vec<u8>> {
        let size = record.cluster.wal_segment_size;
        let (first, last) = record.wal_ends();
        let damaged = |problem| repo::Error::damaged(format!("backup {}", record.id), problem);
        let (mut position, mut tail) = (segment_start(first.start, size), Vec::new());
        let length = last.end.0.saturating_sub(position.0);
        repo::BackupReader::new(repository, record).read_wal(length, |bytes| {
            self.workers.pacer.interrupt().check()?;
            feeder.reader.get_or_insert_with(|| {
                let control = records::control(&record.cluster, bytes);
                let reader = WalReader::new(record.cluster.major, &control, first.start);
                if self.with_payloads { reader.with_payloads() } else { reader }
            });
            if position >= segment_start(last.end, size) {
                tail.extend_from_slice(bytes);
            }
            position.0 += bytes.len() as u64;
            (feeder.feed(bytes, last.timeline))
                .map_err(|error| damaged(format!("has WAL that cannot be replayed: {error}")))
        })?;
        if position != last.end {
            let problem =
                format!("has WAL only up to {position}, which is before the backup's end");
            return Err(damaged(problem).into());
        }
        Ok(tail)
    }
}

/// Lists the reads that fetch one WAL segment from the archive. Recovery cannot continue past a missing or
/// incomplete segment, so for such a segment the list ends with a `Step::End`, which says why no more WAL is
/// read.
fn steps_for_segment(branch: &Branch<'_>, wanted: Segment, backup_end: Lsn) -> Result<Vec<Step>> {
    let (wal_archive, history) = (&branch.wal_archive, &branch.history);
    let (mut best, mut has_hole) = (None::<(SegmentData, Segment, usize)>, false);
    let mut end = wanted.end();
    // Several timelines may have a file for this segment. The file with the most usable bytes is read,
    // and an ancestor's file is usable only up to its switch point.
    for span in history.spans.iter().rev().filter(|span| span.timeline <= wanted.timeline) {
        let segment = Segment { timeline: span.timeline, ..wanted };
        end = end.min(span.end);
        let usable = end.0.saturating_sub(segment.start.0) as usize;
        let so_far = best.as_ref().map_or(0, |best| best.2);
        if usable > so_far
            && let Some(content) = wal_archive.read(segment)?
        {
            has_hole |= content.has_hole();
            let length = content.length().min(usable);
            best = (length > so_far).then_some((content, segment, length)).or(best);
        }
    }
    let length = best.as_ref().map_or(0, |best| best.2);
    let scan_end = if length == wanted.size as usize {
        None
    } else if !has_hole && !wal_archive.continues_after(history, wanted) {
        Some(ScanEnd::EndOfWal)
    } else if wanted.start <= backup_end && !wal_archive.should_have_wal_at(history, backup_end) {
        Some(ScanEnd::NotContinued)
    } else {
        Some(ScanEnd::Gap(wanted))
    };
    let reads = best.into_iter().flat_map(|(content, segment, length)| {
        let content = Arc::new(content);
        (0..length).step_by(FRAME_BYTES).map(move |offset| Step::Read {
            content: Arc::clone(&content),
            segment,
            offset,
            length: FRAME_BYTES.min(length - offset),
        })
    });
    Ok(reads.chain(scan_end.map(Step::End)).collect())
}
