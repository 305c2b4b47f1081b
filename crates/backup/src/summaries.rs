//! Learns from the server's WAL summaries which pages changed since the parent, or why they cannot
//! be trusted to say.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use cluster::{DataDirectory, Server};
use pgformat::Lsn;
use pgformat::relation::Fork;
use pgformat::summary::{self, Changes, Name};
use quietio::Interrupt;
use repo::{
    ClusterIdentity, Entry, Lineage, Piece, RawPath, Repository, Root, SLOT_BYTES, SlotSet,
};

use crate::Result;
use crate::wal::{self, WalStart};
use crate::worker::Source;

const POLL: Duration = Duration::from_millis(5);
/// As long as the server itself waits for a summarizer that makes no progress.
const PATIENCE: Duration = Duration::from_secs(60);

/// Completes "WAL summaries are not used, because".
pub type Doubt = String;

pub struct Summaries {
    changes: Changes,
    /// Where this backup starts.
    pub end: Lsn,
    pub data_checksums: bool,
    segment_blocks: u32,
    /// Files that the parent did not read well. Reading a corrupt one again keeps its mark.
    read_whole: HashSet<RawPath>,
}

/// The summaries of one timeline that the server holds.
pub struct Shelf<'a> {
    directory: &'a DataDirectory,
    start: WalStart<'a>,
    /// In order of start.
    files: Vec<(Name, String)>,
}

impl<'a> Shelf<'a> {
    /// Waits for the summarizer to reach the backup's start, but for no longer than `limit`.
    pub fn reach(
        server: &mut Server,
        directory: &'a DataDirectory,
        start: WalStart<'a>,
        limit: Duration,
        interrupt: &Interrupt,
    ) -> Result<std::result::Result<Self, Doubt>> {
        if start.major.0 < 17 {
            return Ok(Err("PostgreSQL has them only from version 17".into()));
        }
        let began = Instant::now();
        let (mut progress, mut progressed_at) = (Lsn(0), began);
        loop {
            let state = match server.summarizer() {
                Ok(Some(state)) => state,
                Ok(None) => return Ok(Err("summarize_wal is off".into())),
                Err(cluster::Error::Server { cause, .. }) => {
                    return Ok(Err(format!("the summarizer cannot be asked: {cause}")));
                }
                Err(error) => return Err(error.into()),
            };
            if state.summarized >= start.lsn {
                break;
            }
            if state.pending != progress {
                (progress, progressed_at) = (state.pending, Instant::now());
            }
            if progressed_at.elapsed() > PATIENCE || began.elapsed() > limit {
                return Ok(Err(format!("the summarizer is behind, at {}", state.summarized)));
            }
            interrupt.sleep(POLL.max(began.elapsed() / 10).min(Duration::from_secs(1)))?;
        }
        // A summary that is not listed leaves a gap, and that is noticed.
        let entries = fs::read_dir(directory.path.join(summary::DIRECTORY)).into_iter().flatten();
        let mut files: Vec<_> = (entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok()))
        .filter_map(|file| Some((Name::parse(&file)?, file)))
        .filter(|(name, _)| name.timeline == start.timeline)
        .collect();
        files.sort_by_key(|(name, _)| (name.start, name.end));
        Ok(Ok(Shelf { directory, start, files }))
    }

    /// Identifies the very file whose summary reaches `position`. A copy of the cluster that came
    /// to the same position by another history would have written it at another time.
    pub fn summary_reaching(&self, position: Lsn) -> Option<String> {
        let (_, file) =
            self.files.iter().find(|(name, _)| name.start < position && position <= name.end)?;
        let metadata =
            fs::metadata(self.directory.path.join(summary::DIRECTORY).join(file)).ok()?;
        Some(format!("{file} {}.{:09}", metadata.mtime(), metadata.mtime_nsec()))
    }

    pub fn since(
        &self,
        parent: &Root,
        lineage: &Lineage,
        repository: &Repository,
        interrupt: &Interrupt,
    ) -> Result<std::result::Result<Summaries, Doubt>> {
        if let Some(doubt) = self.doubt_about(parent, lineage) {
            return Ok(Err(doubt.into()));
        }
        let mut changes = Changes::default();
        let mut covered = parent.wal_ends().0.start;
        for (name, file) in &self.files {
            interrupt.check()?;
            if name.start <= covered && covered < name.end.min(self.start.lsn) {
                let bytes = fs::read(self.directory.path.join(summary::DIRECTORY).join(file));
                let added = bytes.map_err(|error| error.to_string()).and_then(|bytes| {
                    changes.add_summary(&bytes).map_err(|error| error.to_string())
                });
                if let Err(cause) = added {
                    return Ok(Err(format!("{file} cannot be read: {cause}")));
                }
                covered = name.end;
            }
        }
        if covered < self.start.lsn {
            return Ok(Err(format!("they have a gap at {covered}")));
        }
        match self.add_wal_of(parent, &mut changes, repository, interrupt) {
            Err(error) if error.is_damage() => {
                return Ok(Err("that backup's WAL is damaged".into()));
            }
            outcome => outcome?,
        }
        let corrupt = parent.corrupt_files.iter().map(|file| &file.path);
        Ok(Ok(Summaries {
            changes,
            end: self.start.lsn,
            data_checksums: self.start.control.data_checksums,
            segment_blocks: self.start.control.segment_blocks,
            read_whole: corrupt.chain(&parent.source.lineage.shrunk_files).cloned().collect(),
        }))
    }

    fn doubt_about(&self, parent: &Root, lineage: &Lineage) -> Option<&'static str> {
        let (control, earlier, (first, last)) =
            (self.start.control, &parent.source, parent.wal_ends());
        Some(if earlier.data_checksums != control.data_checksums {
            "data checksums were switched on or off since that backup"
        } else if control.block_size as usize != SLOT_BYTES {
            "the cluster's pages are not 8 kB"
        } else if parent.cluster != ClusterIdentity::new(self.start.major, control) {
            "the cluster's layout has changed since that backup"
        } else if first.timeline != self.start.timeline
            || earlier.lineage.history_digest != lineage.history_digest
        {
            "the timeline has changed since that backup"
        } else if last.end > self.start.lsn {
            "this backup starts before that one's end"
        } else if !control.data_checksums
            && earlier.lineage.server_started_at != lineage.server_started_at
        {
            // After a rollback, the parent's hint bits could show transactions that never committed.
            "the server has restarted, and without checksums its WAL does not show every change"
        } else if earlier.lineage.last_summary.is_none() {
            "the server had none when that backup was taken"
        } else if earlier.lineage.last_summary != self.summary_reaching(first.start) {
            "the server does not have the one that it had when that backup was taken"
        } else {
            return None;
        })
    }

    /// The server may have been rolled back to a snapshot from the middle of the parent's run. The
    /// parent then holds changes that never happened, and only its own WAL names them.
    fn add_wal_of(
        &self,
        parent: &Root,
        changes: &mut Changes,
        repository: &Repository,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let (first, last) = parent.wal_ends();
        let mut segments: Vec<Entry> =
            repository.entries(&parent.listings.wal)?.collect::<repo::Result<_>>()?;
        segments.retain(|entry| entry.size() == u64::from(parent.cluster.wal_segment_size));
        let start = WalStart { lsn: first.start, ..self.start };
        wal::replay(&segments, repository, start, last.end, interrupt, |record| {
            changes.add_record(record)
        })
    }
}

impl Summaries {
    /// The slots of a piece that may have changed, or nothing if summaries cannot say for this file.
    pub fn changed(&self, source: &Source, earlier_size: u64, piece: Piece) -> Option<SlotSet> {
        let file = source.relation.filter(|file| file.fork == Fork::Main)?;
        let is_regular = |size: u64| {
            size.is_multiple_of(SLOT_BYTES as u64)
                && size / SLOT_BYTES as u64 <= self.segment_blocks.into()
        };
        if !is_regular(source.size)
            || !is_regular(earlier_size)
            || self.read_whole.contains(&source.path)
        {
            return None;
        }
        let first =
            file.segment.checked_mul(self.segment_blocks)?.checked_add(piece.first_slot() as u32)?;
        let blocks =
            self.changes.among(file.relation, first..first.checked_add(piece.slots() as u32)?);
        Some(blocks.map(|block| (block - first) as usize).collect())
    }
}
