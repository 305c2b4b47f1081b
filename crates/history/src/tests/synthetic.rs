//! Test fixtures: a repository in a temporary folder, and simulated servers that only write WAL.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use pgformat::manifest::WalRange;
use pgformat::wal::{Segment, TimelineHistory, history_file_name};
use pgformat::{Lsn, Major, Timeline};
use quietio::{
    BufferPool, Digest, FRAME_BLOCKS, Interrupt, Limits, NoObserver, Pacer, Reader, WorkerPool,
    WriteWindow,
};
use repo::*;

use super::wal_writer::{CONTROL, SEGMENT, WalWriter, at};
use crate::{ClusterHistory, RecoverableRanges, RecoveryPlan, RecoveryRequest, Target};

/// The time that lies `minutes` after PostgreSQL's epoch, 2000-01-01.
pub fn time(minutes: i64) -> Timestamp {
    Timestamp::constant(946_684_800, 0) + SignedDuration::from_mins(minutes)
}

pub fn cluster() -> ClusterIdentity {
    ClusterIdentity {
        system_identifier: CONTROL.system_identifier.to_string(),
        major: Major(17),
        catalog_version: CONTROL.catalog_version,
        block_size: CONTROL.block_size,
        segment_blocks: CONTROL.segment_blocks,
        wal_segment_size: CONTROL.wal_segment_size,
    }
}

pub fn request(target: Target) -> RecoveryRequest {
    RecoveryRequest {
        target,
        exclusive: false,
        timeline: None,
        backup: None,
        accept_loss: false,
        standby: false,
        must_stop: false,
        damage_is_gap: false,
        lists_read_pages: false,
    }
}

pub struct Server {
    pub generation: u32,
    pub timeline: Timeline,
    pub copied_at: Option<Timestamp>,
    pub wal: WalWriter,
    history_file: String,
    archived_segments: usize,
}

impl Server {
    pub fn new() -> Self {
        let (copied_at, wal, history_file, archived_segments) = Default::default();
        Server {
            generation: 1,
            timeline: Timeline(1),
            copied_at,
            wal,
            history_file,
            archived_segments,
        }
    }

    /// Writes a commit record with the given time, and returns the LSN at which the record ends.
    pub fn commit(&mut self, minutes: i64) -> Lsn {
        self.wal.with_main_data(1, 0, &(minutes * 60_000_000).to_ne_bytes());
        self.wal.end()
    }

    pub fn restore_point(&mut self, minutes: i64, name: &str) {
        self.wal.with_main_data(
            0,
            0x70,
            &[&(minutes * 60_000_000).to_ne_bytes(), name.as_bytes(), &[0]].concat(),
        );
    }

    /// A standby that has all of this server's WAL, and is promoted to the next timeline.
    pub fn promoted_standby(&self) -> Server {
        let mut wal = WalWriter::default();
        (wal.bytes, wal.previous) = (self.wal.bytes.clone(), self.wal.previous);
        Server {
            timeline: Timeline(self.timeline.0 + 1),
            history_file: format!(
                "{}{}\t{}\tpromoted\n",
                self.history_file,
                self.timeline,
                wal.end()
            ),
            archived_segments: wal.bytes.len() / SEGMENT,
            wal,
            ..*self
        }
    }

    pub fn restored_copy(&self, minutes: i64) -> Server {
        Server { copied_at: Some(time(minutes)), ..self.promoted_standby() }
    }

    pub fn history(&self) -> TimelineHistory {
        TimelineHistory::parse(self.timeline, self.history_file.as_bytes()).unwrap()
    }

    pub fn history_digest(&self) -> Option<Digest> {
        (self.timeline > Timeline(1)).then(|| Digest::of(self.history_file.as_bytes()))
    }

    /// Ends the current WAL segment, as pg_switch_wal() does, and returns the segment with its contents.
    pub fn switch_wal(&mut self) -> (Segment, Vec<u8>) {
        self.wal.switch();
        let start = self.archived_segments * SEGMENT;
        self.archived_segments += 1;
        (
            Segment::containing(self.timeline, at(start), SEGMENT as u32),
            self.wal.bytes[start..].to_vec(),
        )
    }
}

pub struct Fixture {
    pub repository: Repository,
    workers: WorkerPool,
    window: Arc<WriteWindow>,
    _folder: tempfile::TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        // The test repository is put in /dev/shm if possible, where fsync takes no time.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let repository = Repository::in_folder(
            folder.path().join("repo"),
            Reader::default(),
            Keyring::default(),
        );
        repository.admit(&cluster()).unwrap();
        let workers =
            WorkerPool::new(1, Arc::new(Pacer::new(Limits::UNPACED, Interrupt::default())));
        Fixture {
            repository,
            workers,
            window: Arc::new(WriteWindow::new(1 << 20)),
            _folder: folder,
        }
    }

    pub fn ask<T>(&self, question: impl FnOnce(&ClusterHistory<'_>) -> T) -> T {
        question(&ClusterHistory::new(&self.repository, &self.repository.backup_list().unwrap()))
    }

    pub fn recoverable(&self) -> RecoverableRanges {
        self.ask(|history| history.recoverable().unwrap())
    }

    pub fn plan(&self, request: &RecoveryRequest) -> quietio::Result<RecoveryPlan> {
        self.ask(|history| history.plan(request, &self.workers, &NoObserver))
    }

    /// Expires all but the newest `last` backups and those that `requirements` protects.
    pub fn expire(&self, last: usize, requirements: &expire::Requirements) -> expire::Report {
        let options = expire::Options {
            distrusts_writers: false,
            max_reread_bytes: u64::MAX,
            rules: expire::Rules {
                last,
                daily: 0,
                weekly: 0,
                monthly: 0,
                zone: jiff::tz::TimeZone::UTC,
            },
            named: Vec::new(),
            requirements: requirements.clone(),
            dry_run: false,
        };
        expire::expire(&self.repository, &options, &self.workers, &NoObserver).unwrap()
    }

    pub fn put_wal_file(&self, name: &str, bytes: &[u8]) {
        let frame = Encoder::new(Compression::Lz4).encode_wal(bytes, &mut vec![0; bytes.len()]);
        assert!(self.repository.archive(1).put(name, &[frame], None, &self.window).unwrap());
    }

    /// Ends the server's current segment, and archives it.
    pub fn archive(&self, server: &mut Server) {
        let (segment, bytes) = server.switch_wal();
        self.put_wal_file(&segment.to_string(), &bytes);
    }

    pub fn commit_and_archive(&self, server: &mut Server, minutes: &[i64]) {
        minutes.iter().for_each(|&it| _ = server.commit(it));
        self.archive(server);
    }

    /// Promotes a standby of `primary`, and archives the new timeline's history file.
    pub fn promote(&self, primary: &Server, minutes: i64) -> Server {
        self.promote_with(
            primary,
            TimelineRecord { at: time(minutes), ..TimelineRecord::now(None) },
        )
    }

    pub fn promote_with(&self, primary: &Server, arrival: TimelineRecord) -> Server {
        let server = primary.promoted_standby();
        self.repository.archive(1).record_timeline(server.timeline, arrival).unwrap();
        self.put_wal_file(&history_file_name(server.timeline), server.history_file.as_bytes());
        server
    }

    /// Declares the server to be production, as `restore --production` does, or as `adopt` does after taking
    /// `backup`.
    pub fn adopt(&self, server: &Server, minutes: i64, backup: Option<BackupId>) {
        let Server { timeline, copied_at, .. } = *server;
        let adoption = Adoption {
            at: time(minutes),
            timeline,
            history_digest: server.history_digest(),
            copied_at,
            backup,
            lsn: backup.map(|_| server.wal.end()),
        };
        self.repository.record_adoption(server.generation, &adoption).unwrap();
    }

    /// Stores a backup that has no files, and one WAL record.
    pub fn back_up(&self, server: &mut Server, minutes: i64) -> BackupId {
        let (timeline, start, end) = (server.timeline, server.wal.filler(8), server.wal.end());
        let backup = UnfinishedBackup::begin(&self.repository, 1 << 20).unwrap();
        let packs = |kind| PackWriter::new(&backup, kind, Arc::clone(&self.window));
        let (mut data, mut listings) =
            (packs(PackKind::Files), ListingWriter::new(packs(PackKind::Listings)));
        let mut bytes = server.wal.bytes[server.archived_segments * SEGMENT..].to_vec();
        bytes.resize(SEGMENT, 0);
        let frame = Encoder::new(Compression::Lz4).encode_bytes(BufferPool::new(1).take(), &bytes);
        let frame = data.append(frame).unwrap();
        data.make_durable().unwrap();
        let extents = vec![Extent::Stored { frame, first_block: 0, blocks: FRAME_BLOCKS as u16 }];
        let path = format!("pg_wal/{}", Segment::containing(timeline, start, SEGMENT as u32));
        let content = Content::File { size: SEGMENT as u64, modified_unix_seconds: 0, extents };
        listings.add(Entry { path: path.as_str().into(), mode: 0o600, content }).unwrap();
        let (wal, empty) = (listings.end_listing().unwrap(), listings.end_listing().unwrap());
        listings.make_durable().unwrap();
        let record = BackupRecord {
            id: backup.id(),
            label: String::new(),
            sequence: 0,
            generation: server.generation,
            cluster: cluster(),
            started_at: time(minutes),
            stopped_at: time(minutes),
            wal_ranges: vec![WalRange { timeline, start, end }],
            source: SourceInfo {
                server_version_num: 170_000,
                standby: false,
                data_checksums: true,
                data_directory: "/data".into(),
                data_directory_mode: 0o700,
                owner: None,
                tablespaces: Vec::new(),
                tablespaces_created_in_wal: Vec::new(),
                settings: Default::default(),
                enabled_subscriptions: 0,
                copied_at: server.copied_at,
                restored_to_archive_at: None,
                lineage: Lineage {
                    history_digest: server.history_digest(),
                    history: server.history_digest().map(|_| server.history_file.clone()),
                    ..Lineage::default()
                },
            },
            compression: String::new(),
            basis: None,
            sizes: Sizes::default(),
            listings: Listings { files: empty.clone(), added: empty, wal, touched: None },
            corrupt_files: Vec::new(),
        };
        backup.publish(&record).unwrap();
        record.id
    }
}
