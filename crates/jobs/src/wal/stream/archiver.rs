//! The thread that moves WAL from the receiver's ring buffer file to the repository, so that commits do not
//! wait for the repository.
//!
//! The receiving thread sends this thread a copy of all that it appends to the ring buffer. Space in the
//! buffer is released only after its WAL is durable in the repository, and a task that fails is retried,
//! never skipped. The WAL is compressed in fixed-size frames as it arrives, so the end of a segment causes no
//! burst of work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cluster::{Replication, Target};
use crossbeam_channel::{Receiver, Sender};
use pgformat::wal::{Segment, TimelineHistory};
use quietio::{FRAME_BYTES, Interrupt, Result};
use repo::{Encoder, PartialSegmentName, WalFrame};
use ring::Position;

use super::pieces::Pieces;
use super::repository::OpenRepository;
use super::server::{ServerTimeline, read_segment};
use super::timelines::{ArchiveChoice, store_history};
use crate::wal::publish::ArchiveWriter;

/// How often the receiver's archiver thread looks for WAL to store. Polling spares each commit the cost of
/// waking the thread.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Work for the thread that stores the receiver's WAL in the repository. The thread does the tasks in order.
pub(super) enum Task {
    /// Received WAL to archive: `bytes` at `offset` in `segment`, where offset 0 starts a new segment.
    /// `ring_end` is the position after these bytes in the receiver's ring buffer file, or `None` if they
    /// were read back from the archive.
    Chunk { segment: Segment, offset: usize, bytes: Vec<u8>, ring_end: Option<Position> },
    /// The receiver has begun to stream `timeline`. Stores its history file, in a separate WAL archive if
    /// another server has used the same timeline number.
    Timeline { timeline: ServerTimeline, server: Target, first_bytes: Vec<u8>, done: Sender<()> },
    /// Frees the receiver's ring buffer file up to this position, which is the end of a timeline history
    /// entry that has now been stored in the repository.
    Release(Position),
    /// Stores the WAL received so far in the repository, and checks that the repository is reachable even if
    /// there was no WAL to store. The `Sender` then tells the receiving thread that both have succeeded.
    Store(Sender<()>),
}

/// Why the receiver's archiver thread ended, after storing in the repository all the WAL that it was given.
#[derive(PartialEq)]
pub(super) enum ArchiverExit {
    Closed,
    /// The receiver's ring buffer file was removed or replaced, so a restore would not find WAL that is
    /// written to the file that is still open.
    RingReplaced,
    /// `pgquiet adopt` has begun a new generation, into which the cluster's WAL must go from now on.
    NewGeneration,
}

pub(super) struct RingArchiver<'a> {
    opened: &'a OpenRepository<'a>,
    interrupt: &'a Interrupt,
    writer: ArchiveWriter<'a>,
    /// The server's timeline history at the time that the receiver chose which of the repository's WAL
    /// archives to write to.
    history: TimelineHistory,
    encoder: Encoder,
    scratch: Vec<u8>,
    segment: Option<Segment>,
    /// The current WAL segment's bytes that have been compressed so far, in frames of a fixed uncompressed
    /// size.
    frames: Vec<WalFrame>,
    /// The last received bytes of the current WAL segment, which are too few to fill a compression frame yet.
    tail: Vec<u8>,
    /// `None` if each part of the segment replaces the one before, as it does in a folder.
    pieces: Option<Pieces>,
    /// For the WAL that is not in the repository yet: when its oldest bytes arrived, and where its newest
    /// bytes end in the receiver's ring buffer.
    unstored: Option<(Instant, Option<Position>)>,
    /// An archiving task that has failed, and must be retried before any task in the queue.
    failed_task: Option<Task>,
    /// Whether anything has been stored since the last look for a new generation.
    has_stored: bool,
}

impl<'a> RingArchiver<'a> {
    pub fn new(opened: &'a OpenRepository<'a>, interrupt: &'a Interrupt) -> Self {
        let writer = ArchiveWriter::new(opened.archive.clone(), opened.compression);
        RingArchiver {
            opened,
            interrupt,
            encoder: writer.encoder(),
            writer,
            history: opened.history.clone(),
            scratch: vec![0; FRAME_BYTES],
            segment: None,
            frames: Vec::new(),
            tail: Vec::new(),
            pieces: None,
            unstored: None,
            failed_task: None,
            has_stored: false,
        }
    }

    /// The main loop of the receiver's archiver thread: stores queued WAL in the repository until
    /// `is_closing` is set. Repository failures are retried. Meanwhile the receiver's ring buffer file fills,
    /// and once it is full no more WAL is acknowledged. After `is_closing`, a failure is returned and the WAL
    /// stays in that file. But if the file has been deleted, retries go on until the receiver is interrupted.
    pub fn run(
        mut self,
        queue: &Receiver<Task>,
        is_closing: &AtomicBool,
        stop_sink: &Interrupt,
    ) -> Result<ArchiverExit> {
        let OpenRepository { destination, observer, .. } = self.opened;
        let ring_path = destination.repository.locate(self.opened.record.path.as_path());
        let (mut finish, mut is_failing) = (ArchiverExit::Closed, false);
        loop {
            if self.opened.ring.is_deleted_or_replaced(&ring_path) {
                finish = ArchiverExit::RingReplaced;
                stop_sink.raise();
            }
            if finish == ArchiverExit::Closed && self.has_new_generation() {
                finish = ArchiverExit::NewGeneration;
                stop_sink.raise();
            }
            let is_last = is_closing.load(Ordering::Acquire);
            let interval = if is_last { Duration::ZERO } else { destination.store_interval };
            let is_ring_only_copy =
                finish == ArchiverExit::RingReplaced && self.interrupt.check().is_ok();
            let must_retry = !is_last || is_ring_only_copy;
            match self.run_queued_tasks(queue, interval) {
                Err(error) if must_retry && error.cause::<repo::Error>().is_some() => {
                    if error.cause().is_some_and(repo::Error::is_wrong_repository)
                        && destination.repository.switch_to_replacement()
                    {
                        return Err(error);
                    }
                    if !std::mem::replace(&mut is_failing, true) {
                        observer.warn(&format!("cannot store WAL in the repository, so the WAL stays in the ring buffer file of this receiver, and the server must wait once that file is full: {error}"));
                    }
                    std::thread::sleep(RETRY_INTERVAL);
                }
                Ok(()) if !is_last => {
                    is_failing = false;
                    std::thread::sleep(POLL_INTERVAL);
                }
                outcome => return outcome.map(|()| finish),
            }
        }
    }

    /// Whether the cluster has a newer generation than the one being written to. The repository is asked only
    /// after it has just been written to, so that an idle receiver sends no requests.
    fn has_new_generation(&mut self) -> bool {
        let (archive, cluster) = (&self.writer.archive, &self.opened.cluster);
        std::mem::take(&mut self.has_stored)
            && archive.repository().is_superseded(archive.generation(), cluster).unwrap_or(false)
    }

    /// Processes the WAL and the timeline switches that the receiver has queued. Then stores the current
    /// segment in the repository if it is whole, has waited for `interval`, or the receiver's ring buffer is
    /// half full. A task that fails is kept for the next call.
    fn run_queued_tasks(&mut self, queue: &Receiver<Task>, interval: Duration) -> Result<()> {
        while let Some(task) = self.failed_task.take().or_else(|| queue.try_recv().ok()) {
            self.perform(&task).inspect_err(|_| self.failed_task = Some(task))?;
        }
        let ring = &self.opened.ring;
        let is_whole = self.segment.is_some_and(|segment| self.length() == segment.size as usize);
        let is_due = self.unstored.is_some_and(|(since, _)| since.elapsed() >= interval);
        if is_whole || is_due || ring.used_bytes() >= ring.capacity() / 2 {
            self.store()?;
        }
        Ok(())
    }

    /// Does one archiving task that the WAL receiver has queued. The receiver may have stopped waiting for
    /// the reply, so a failure to send one is ignored.
    fn perform(&mut self, task: &Task) -> Result<()> {
        if !matches!(task, Task::Chunk { offset: 1.., .. }) {
            self.store()?;
        }
        match task {
            Task::Chunk { segment, offset, bytes, ring_end } => {
                if *offset == 0 {
                    self.segment = Some(*segment);
                    self.frames.clear();
                    self.tail.clear();
                    self.pieces =
                        self.writer.archive.repository().is_remote().then(Pieces::default);
                }
                self.append(bytes, *ring_end);
            }
            Task::Timeline { timeline, server, first_bytes, done } => {
                self.choose_archive(timeline, server, first_bytes)?;
                store_history(&self.writer, timeline)?;
                self.has_stored = true;
                let _ = done.send(());
            }
            Task::Release(end) => self.opened.ring.release(*end)?,
            Task::Store(done) => {
                self.writer.archive.has_ring(&self.opened.record.id)?;
                let _ = done.send(());
            }
        }
        Ok(())
    }

    /// Switches to the WAL archive that `timeline` belongs in. A repository has several archives if two
    /// servers have used one timeline number. `first_bytes` is what has been received of the timeline's first
    /// segment.
    fn choose_archive(
        &mut self,
        timeline: &ServerTimeline,
        server: &Target,
        first_bytes: &[u8],
    ) -> Result<()> {
        let (history, previous) = (&timeline.history, &self.writer.archive);
        // An archive that was chosen for this timeline or a descendant is kept. But once the timeline's first
        // WAL has arrived the choice is made again, since that WAL may differ from the archived WAL.
        let has_new_evidence = !first_bytes.is_empty() && *history == self.history;
        if self.history.up_to(history.timeline()).as_ref() == Some(history) && !has_new_evidence {
            return Ok(());
        }
        // Choosing the archive may need a segment from the streaming server, to compare with the archived
        // one. If that server is gone, the choice is made without the segment, since the WAL already received
        // must still be archived.
        let read_from_server = &|segment| {
            let connected = Replication::open(server, self.interrupt).ok();
            Ok(connected.and_then(|mut it| read_segment(&mut it, history, segment).ok()?))
        };
        let cluster = &self.opened.cluster;
        let choice = ArchiveChoice { cluster, timeline, first_bytes, read_from_server };
        let archive =
            choice.choose(previous.repository(), previous.generation(), Some(previous))?;
        archive.record_ring(&self.opened.record)?;
        // The pieces that follow must not continue those in another archive.
        if archive.number() != previous.number() {
            self.pieces = None;
        }
        (self.writer.archive, self.history) = (archive, history.clone());
        Ok(())
    }

    fn length(&self) -> usize {
        self.frames.len() * FRAME_BYTES + self.tail.len()
    }

    fn append(&mut self, bytes: &[u8], ring_end: Option<Position>) {
        self.pieces.iter_mut().for_each(|it| it.append(bytes));
        self.tail.extend_from_slice(bytes);
        let (whole, rest) = self.tail.as_chunks::<FRAME_BYTES>();
        self.frames
            .extend(whole.iter().map(|frame| self.encoder.encode_wal(frame, &mut self.scratch)));
        self.tail.drain(..self.tail.len() - rest.len());
        self.unstored = Some((self.unstored.map_or_else(Instant::now, |it| it.0), ring_end));
    }

    /// Archives as much of the current WAL segment as has arrived, frees that WAL's space in the receiver's
    /// ring buffer, and deletes any shorter archived prefix of the segment.
    fn store(&mut self) -> Result<()> {
        let (Some(segment), Some((_, ring_end))) = (self.segment, self.unstored) else {
            return Ok(());
        };
        let is_whole = self.length() == segment.size as usize;
        if let Some(pieces) = self.pieces.as_mut().filter(|_| !is_whole)
            && pieces.store(&self.writer, segment)?
        {
            return self.note_stored(ring_end);
        }
        let (name, whole) =
            (PartialSegmentName::name_in(segment, 0..self.length()), self.frames.len());
        if !self.tail.is_empty() {
            self.frames.push(self.encoder.encode_wal(&self.tail, &mut self.scratch));
        }
        let stored = self.writer.store(&name, &self.frames, None);
        self.frames.truncate(whole);
        stored?;
        self.pieces.iter_mut().for_each(Pieces::forget_stored);
        self.note_stored(ring_end)?;
        self.writer.delete_superseded(segment, name)
    }

    fn note_stored(&mut self, ring_end: Option<Position>) -> Result<()> {
        ring_end.map_or(Ok(()), |end| self.opened.ring.release(end))?;
        (self.unstored, self.has_stored) = (None, true);
        Ok(())
    }
}
