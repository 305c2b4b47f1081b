//! Compares each stored type with its bytes in `fixtures.txt`, both written and read.
//!
//! Every field has a value of its own, so that swapping two fields of one type changes the bytes.
//! A line of that file is never edited. A new optional field gets a new line.

use jiff::Timestamp;
use pgformat::manifest::WalRange;
use pgformat::relation::Fork;
use pgformat::summary::BlockRefTable;
use pgformat::{CorruptFile, Lsn, Major, RawPath, Tablespace, Timeline};
use quietio::{BlockSet, Digest};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;

fn fixture(name: &str) -> &'static str {
    let mut lines = include_str!("fixtures.txt").lines();
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).expect(name)
}

#[track_caller]
fn assert_json<T: Serialize + DeserializeOwned>(name: &str, value: T) {
    let read: T = serde_json::from_str(fixture(name)).unwrap();
    for value in [value, read] {
        assert_eq!(serde_json::to_string(&value).unwrap(), fixture(name));
    }
}

#[track_caller]
fn assert_binary<T: Serialize + DeserializeOwned>(name: &str, value: T) {
    let read: T = postcard::from_bytes(&hex::decode(fixture(name)).unwrap()).unwrap();
    for value in [value, read] {
        assert_eq!(hex::encode(postcard::to_stdvec(&value).unwrap()), fixture(name));
    }
}

fn time(second: i64) -> Timestamp {
    Timestamp::new(1_772_373_780 + second, 123_456_000).unwrap()
}

fn backup_id(number: u32) -> BackupId {
    format!("20260301-140300-{number:08x}").parse().unwrap()
}

fn frame(ordinal: u32) -> FrameId {
    FrameId { pack: PackId { writer: backup_id(0x9f3a_61c2), number: 300 }, ordinal }
}

fn digest(byte: u8) -> Digest {
    Digest([byte; 16])
}

fn blob(number: u8) -> Blob {
    Blob { length: 70_000, digest: digest(number), frames: vec![frame(number.into())] }
}

fn cluster() -> ClusterIdentity {
    ClusterIdentity {
        system_identifier: "7612345678901234567".into(),
        major: Major(18),
        catalog_version: 202_506_291,
        block_size: 8192,
        segment_blocks: 131_072,
        wal_segment_size: 16 << 20,
    }
}

fn source() -> SourceInfo {
    SourceInfo {
        server_version_num: 180_001,
        standby: true,
        data_checksums: false,
        data_directory: "/data".into(),
        data_directory_mode: 0o750,
        owner: Some("postgres".into()),
        tablespaces: vec![Tablespace { oid: 16_384, location: RawPath(b"/\xff".into()) }],
        tablespaces_created_in_wal: vec![Tablespace { oid: 16_385, location: "/new".into() }],
        settings: [("max_connections".into(), "200".into())].into(),
        enabled_subscriptions: 2,
        lineage: Lineage {
            audited_until: None,
            server_started_at: time(1),
            history_digest: Some(digest(1)),
            history: None,
            last_summary: Some("summary".into()),
            shrunk_files: vec!["base/5/1".into()],
            suspect_files: vec!["base/5/2".into()],
            ..Lineage::default()
        },
        copied_at: None,
        restored_to_archive_at: None,
    }
}

#[test]
fn backup_records_keep_their_bytes() {
    let corrupt_file = |fork| CorruptFile {
        path: "base/5/3".into(),
        database: Some("shop".into()),
        relation: Some("public.items".into()),
        fork,
        blocks: vec![(3, 4)],
        problem: "checksum".into(),
        is_lost: true,
    };
    let record = BackupRecord {
        id: backup_id(1),
        label: "nightly".into(),
        sequence: 0,
        generation: 2,
        cluster: cluster(),
        started_at: time(2),
        stopped_at: time(3),
        wal_ranges: vec![WalRange {
            timeline: Timeline(3),
            start: Lsn(1 << 32),
            end: Lsn(0x1_0000_0128),
        }],
        source: source(),
        compression: "zstd:1".into(),
        basis: Some(ParentInfo { parent: backup_id(2), method: Method::Summaries }),
        sizes: Sizes {
            files: 1,
            cluster_bytes: 2,
            wal_segments: 3,
            stored_bytes: 4,
            reused_bytes: 5,
        },
        listings: Listings { files: blob(1), added: blob(2), wal: blob(3), touched: Some(blob(4)) },
        corrupt_files: vec![corrupt_file(Fork::Main)],
    };
    assert_json("backup", record);
    assert_json("forks", [Fork::FreeSpace, Fork::Visibility, Fork::Init].map(corrupt_file));
    assert_json("method", Method::Digests);
    let lineage = Lineage { history: Some("1\t0/1\n".into()), ..source().lineage };
    let (copied_at, restored_to_archive_at) = (Some(time(4)), Some(time(5)));
    assert_json(
        "source-of-copy",
        SourceInfo { lineage, copied_at, restored_to_archive_at, ..source() },
    );
}

#[test]
fn listings_keep_their_bytes() {
    let extents = vec![
        Extent::Stored { frame: frame(1), first_block: 2, blocks: 3 },
        Extent::Zeros { blocks: 200 },
    ];
    let content = Content::File { size: 1_662_976, modified_unix_seconds: -5, extents };
    let directory = Entry { path: "base".into(), mode: 0o700, content: Content::Directory };
    assert_binary(
        "entries",
        vec![directory, Entry { path: "base/1".into(), mode: 0o600, content }],
    );
    assert_binary("chunks", vec![blob(1), blob(2)]);
}

/// A backup's list of the pages that its WAL changes (`Listings::touched`) is stored in this encoding.
#[test]
fn the_blocks_that_a_backups_wal_changes_keep_their_bytes() {
    let (tablespace, database, number, main_fork, limit, chunks) = (1663, 5, 16_400, 0, 9, 1);
    let mut summary = Vec::new();
    for word in [0x652b_137b_u32, tablespace, database, number, main_fork, limit, chunks] {
        summary.extend(word.to_ne_bytes());
    }
    let (block_count, blocks) = (2_u16, [3, 7]);
    summary.extend([block_count].into_iter().chain(blocks).flat_map(u16::to_ne_bytes));
    summary.extend([0; 24]);
    summary.extend(pgformat::crc::crc32c(&summary).to_ne_bytes());
    let mut changes = BlockRefTable::default();
    changes.add_summary(&summary).unwrap();
    assert_binary("touched", changes);
}

#[test]
fn indexes_keep_their_bytes() {
    let encodings = [Encoding::Raw, Encoding::Lz4(digest(1)), Encoding::Zstd(digest(2))];
    let frame_info = |encoding| FrameInfo {
        id: frame(1),
        offset: 16_384,
        stored_bytes: 8000,
        encoding,
        dropped: BlockSet::of(100..102),
        digests: vec![digest(3)],
        origins: vec![Origin { path: "base/5/1".into(), file_block: 130, blocks: 3 }],
    };
    let (id, frames) = (frame(0).pack, encodings.map(frame_info).into());
    assert_binary("pack-index", PackIndex { id, kind: PackKind::Files, alignment: 8192, frames });
    assert_binary("pack-kinds", [PackKind::Files, PackKind::Wal, PackKind::Listings]);
    let frame = WalFrameInfo {
        bytes: 1 << 20,
        stored_bytes: 900,
        encoding: encodings[2],
        digest: digest(4),
    };
    assert_binary(
        "wal-index",
        WalIndex { name: "00000002.history".into(), origin: Some(digest(5)), frames: vec![frame] },
    );
}

#[test]
fn keys_and_seals_keep_their_bytes() {
    let keys = vec![
        FrameKey::Open(Secret([1; 32])),
        FrameKey::Wrapped { to: digest(2), bytes: vec![3, 4] },
    ];
    let frames = vec![FrameSeal { key: 1, tag: [5; 16], digest: digest(6) }];
    assert_binary("seals", Seals { unix_seconds: 1_772_373_780, keys, frames });
    assert_json(
        "keys",
        KeysRecord { id: "ab".into(), wrapped: vec![Hex(vec![1])], sealed: Hex(vec![2]) },
    );
    assert_json(
        "private-keys",
        PrivateKeys { metadata_key: Secret([3; 32]), identities: vec!["identity".into()] },
    );
    let shared = SharedKeys {
        public_key: "public".into(),
        fingerprints: vec![digest(4)],
        recipients: vec!["recipient".into()],
        wrapped: digest(5),
    };
    assert_json("shared-keys", shared);
    assert_json(
        "host-key",
        HostKey { repository: "ab".into(), made_for: "/repo".into(), key: Secret([6; 32]) },
    );
}

#[test]
fn records_of_timelines_keep_their_bytes() {
    let adoption = Adoption {
        at: time(1),
        timeline: Timeline(2),
        history_digest: Some(digest(3)),
        copied_at: Some(time(4)),
        backup: Some(backup_id(5)),
        lsn: None,
    };
    assert_json("adoption", adoption);
    assert_json(
        "arrival",
        TimelineRecord { at: time(1), copied_at: None, restored_to_archive_at: None },
    );
    let (copied_at, restored_to_archive_at) = (Some(time(2)), Some(time(3)));
    assert_json(
        "arrival-of-copy",
        TimelineRecord { at: time(1), copied_at, restored_to_archive_at },
    );
    assert_json("reused-timeline", ReusedTimelineRecord { parent: 1, timeline: Timeline(3) });
    assert_json(
        "ring",
        RingRecord {
            id: "ab".into(),
            host: "db1".into(),
            path: "rings/0001".into(),
            archive: 2,
            knows_format: None,
        },
    );
}

#[test]
fn records_of_commands_keep_their_bytes() {
    let lease = LeaseRecord {
        at: time(1),
        purpose: Purpose::Read,
        backups: [backup_id(2)].into(),
        wal: Some(HeldWal { generation: 3, from: Lsn(4) }),
        process: Some(Process { realm: "boot/1".into(), pid: 5 }),
    };
    assert_json("lease", lease);
    assert_json("lease-purposes", [Purpose::Backup, Purpose::Expire]);
    let outcome = RunRecord {
        examination: RunKind::Drill,
        subject: "all".into(),
        at: time(1),
        seconds: 2.5,
        problem: Some("damaged".into()),
        corrupt_pages: 3,
        is_partial: true,
        damaged_files: Vec::new(),
        is_withdrawn: false,
        object: "not stored".into(),
    };
    assert_json("outcome", outcome);
    assert_json("outcome-kinds", [RunKind::Verify, RunKind::Check, RunKind::Audit]);
    let schedule = ScheduleRecord {
        running: Some(RunningNode { node: "db1".into(), lease: backup_id(1) }),
        backups: vec![ScheduledBackup { id: backup_id(2), node: "db2".into() }],
    };
    assert_json("schedule", schedule);
    assert_json(
        "known-repository",
        KnownRepositoryRecord { location: "/repo".into(), id: "ab".into(), since: time(1) },
    );
}
