//! Stores the backup's own WAL while the files are copied. It is never paced: falling behind would
//! make the server keep more and more of it.
//!
//! Every record is checked on the way, so that a backup whose WAL cannot be replayed is not stored.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cluster::{Message, Replication};
use pgformat::control::ControlFile;
use pgformat::wal::{self, Record, WalReader};
use pgformat::{Lsn, Major, Timeline};
use quietio::{BufferPool, Interrupt};
use repo::{Entry, Extent, FRAME_BYTES, FrameReader, RawPath, Repository, SLOT_BYTES, Tablespace};

use crate::added::{self, MemoryStorer};
use crate::{Error, Result};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What the stream and the rest of the backup know of each other.
pub struct WalProgress {
    pub received: AtomicU64,
    /// The stream ends once it has passed this.
    pub stop: OnceLock<Lsn>,
}

#[derive(Clone, Copy)]
pub struct WalStart<'a> {
    pub major: Major,
    pub control: &'a ControlFile,
    pub timeline: Timeline,
    pub lsn: Lsn,
}

pub struct StoredWal {
    pub segments: Vec<Entry>,
    /// The rest of pg_wal, with the folders first.
    pub other_entries: Vec<Entry>,
    pub created_tablespaces: Vec<Tablespace>,
}

/// Gathers the stream into frames and the frames into segment files.
struct Segments<'a, 'draft> {
    start: WalStart<'a>,
    storer: MemoryStorer<'draft>,
    position: Lsn,
    pending: Vec<u8>,
    extents: Vec<Extent>,
    entries: Vec<Entry>,
}

impl Segments<'_, '_> {
    fn segment_bytes(&self) -> u64 {
        self.start.control.wal_segment_size.into()
    }

    /// Segments are whole numbers of frames, so no frame spans two.
    fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(FRAME_BYTES - self.pending.len()));
            self.pending.extend_from_slice(part);
            self.position.0 += part.len() as u64;
            bytes = rest;
            if self.position.0.is_multiple_of(self.segment_bytes()) {
                self.end_segment()?;
            } else if self.pending.len() == FRAME_BYTES {
                self.store_pending()?;
            }
        }
        Ok(())
    }

    fn store_pending(&mut self) -> Result<()> {
        self.extents.extend(self.storer.extents(&self.pending)?);
        self.pending.clear();
        Ok(())
    }

    /// Recovery takes only segments of full size, and reads zeros as the end of the WAL.
    fn end_segment(&mut self) -> Result<()> {
        self.store_pending()?;
        let mut extents = std::mem::take(&mut self.extents);
        if !extents.is_empty() {
            let slots = self.segment_bytes() / SLOT_BYTES as u64
                - extents.iter().map(|extent| extent.slots()).sum::<u64>();
            extents.extend((slots > 0).then_some(Extent::Zeros { slots: slots as u32 }));
            let name = wal::segment_name(
                self.start.timeline,
                Lsn(self.position.0 - 1),
                self.start.control.wal_segment_size,
            );
            self.entries.push(added::file(format!("pg_wal/{name}"), self.segment_bytes(), extents));
        }
        Ok(())
    }
}

/// Returns once the WAL up to `progress.stop` is durable.
pub fn store(
    mut replication: Replication,
    start: WalStart<'_>,
    progress: &WalProgress,
    mut storer: MemoryStorer<'_>,
) -> Result<StoredWal> {
    let mut other_entries = vec![added::directory("pg_wal/archive_status")];
    other_entries.extend((start.major.0 >= 17).then(|| added::directory("pg_wal/summaries")));
    let history = replication.timeline_history()?;
    let history = history
        .map(|text| storer.file(format!("pg_wal/{}", wal::history_name(start.timeline)), &text))
        .transpose()?;

    let position = wal::segment_start(start.lsn, start.control.wal_segment_size);
    let mut stream = replication.stream_from(position)?;
    let mut segments = Segments {
        start,
        storer,
        position,
        pending: Vec::new(),
        extents: Vec::new(),
        entries: Vec::new(),
    };
    let mut reader = WalReader::new(start.major, start.control, start.lsn);
    let mut created_tablespaces = Vec::new();
    let mut reported_at = Instant::now();
    let failed = cluster::Error::server("stream the backup's WAL");
    let stop = loop {
        if let Some(&stop) = progress.stop.get().filter(|&&stop| segments.position >= stop) {
            break stop;
        }
        let mut report_now = reported_at.elapsed() >= REPORT_INTERVAL;
        match stream.next(Duration::from_millis(20)).map_err(&failed)? {
            Message::Wal { start, mut bytes } if start == segments.position.0 => {
                bytes.truncate(
                    progress
                        .stop
                        .get()
                        .map_or(usize::MAX, |stop| stop.0.saturating_sub(start) as usize),
                );
                let note =
                    |record: &Record<'_>| {
                        let created = record.created_tablespace();
                        created_tablespaces.extend(created.map(|(oid, path)| Tablespace {
                            oid,
                            location: RawPath(path.to_vec()),
                        }));
                    };
                reader.feed(&bytes, note).map_err(|error| Error::DamagedWal(error.to_string()))?;
                segments.append(&bytes)?;
                progress.received.fetch_max(segments.position.0, Ordering::Relaxed);
            }
            Message::Wal { start, .. } => {
                return Err(Error::DamagedWal(format!(
                    "the stream jumped from {} to {}",
                    segments.position,
                    Lsn(start)
                )));
            }
            Message::Keepalive { reply_now } => report_now |= reply_now,
            Message::Quiet => {}
            Message::End => return Err(Error::ServerChanged),
        }
        if report_now {
            stream.report_received(segments.position.0).map_err(&failed)?;
            reported_at = Instant::now();
        }
    };
    if reader.verified_up_to() < stop {
        return Err(Error::DamagedWal(format!(
            "its records end at {}, before the backup's end at {stop}",
            reader.verified_up_to()
        )));
    }
    segments.end_segment()?;
    segments.storer.packs.seal()?;

    // Our last segment ends early, so a restored server must never archive it under the same name.
    for entry in segments.entries.iter().chain(&history) {
        let name = entry.path.as_path().file_name().unwrap_or_default().to_string_lossy();
        other_entries.push(added::file(
            format!("pg_wal/archive_status/{name}.done"),
            0,
            Vec::new(),
        ));
    }
    other_entries.extend(history);
    // An in-place tablespace has no location of its own.
    created_tablespaces.retain(|tablespace| !tablespace.location.0.is_empty());
    Ok(StoredWal { segments: segments.entries, other_entries, created_tablespaces })
}

/// Reads the records of stored segments back from the repository.
pub fn replay(
    segments: &[Entry],
    repository: &Repository,
    start: WalStart<'_>,
    stop: Lsn,
    interrupt: &Interrupt,
    mut visit: impl FnMut(&Record<'_>),
) -> Result<()> {
    let mut frames = FrameReader::new(repository, &BufferPool::new(1));
    let mut reader = WalReader::new(start.major, start.control, start.lsn);
    let first = wal::segment_start(start.lsn, start.control.wal_segment_size);
    let mut bytes_left = stop.0.saturating_sub(first.0);
    for (frame, slots) in
        segments.iter().flat_map(Entry::extents).filter_map(|extent| extent.stored())
    {
        interrupt.check()?;
        let bytes = frames.slots(frame, slots)?;
        let wanted = &bytes[..bytes_left.min(bytes.len() as u64) as usize];
        bytes_left -= wanted.len() as u64;
        reader.feed(wanted, &mut visit).map_err(|error| Error::DamagedWal(error.to_string()))?;
    }
    Ok(())
}
