//! Fuzz targets for a repository's objects, which are read through the commands that use them.

pub mod framing;
pub mod sample;

use std::sync::Arc;

use pgformat::Timeline;
use quietio::{Interrupt, Limits, NoObserver, Pacer, WorkerPool};
use repo::copy::Copier;
use repo::expire::{self, Rules};
use repo::{BackupRecord, Encoder, Keyring, Repository, RingRecord};
use store::Store;

use self::framing::{frames_and_index, json_of, large_object, record};
use self::sample::{COMPRESSIONS, EMPTY_RECORD, ID, window};
use crate::input::{choose, join, parts};
use crate::memory_store::MemoryStore;

/// Only files up to this size are read whole, since a valid listing can describe a file of zeros of any size.
const LARGEST_READ_BYTES: u64 = 1 << 20;
pub const HISTORY_NAME: &str = "00000002.history";
pub const HISTORY_OBJECT: &str = "wal/0001/timelines/00000002.history";

pub fn workers() -> WorkerPool {
    // Turn huge pages off, since zeroing one for every buffer would take most of the time.
    _ = rustix::thread::disable_transparent_huge_pages(true);
    WorkerPool::new(1, Arc::new(Pacer::new(Limits::UNPACED, Interrupt::default())))
}

fn read_files(repository: &Repository, record: &BackupRecord) -> repo::Result<()> {
    _ = (record.restored_bytes(), record.corrupt_pages(), record.wal_ends());
    let backup = repo::BackupReader::new(repository, record);
    for entry in backup.all_entries()? {
        let entry = entry?;
        if entry.size() <= LARGEST_READ_BYTES {
            backup.read(&entry)?;
            repository.digests(entry.extents())?;
        }
    }
    Ok(())
}

/// Reads, verifies, copies and expires the repository. Returns `Some` if all succeed and find no damage.
fn run_commands(store: &MemoryStore) -> Option<()> {
    let (repository, workers) = (store.repository(Keyring::default()), workers());
    _ = repository.clusters();
    let backup_list = repository.backup_list().ok()?;
    let record = backup_list.choose(None).ok()?.record().ok()?;
    assert_is_usable(&record.cluster);
    // Stop early on evident damage, which most mutations cause. The commands would take far longer to find
    // it.
    repository.known_damage(record).ok()?.is_none().then_some(())?;
    let read = read_files(&repository, record);
    let verified = repo::verify::verify(&repository, None, &workers, &NoObserver);
    let second = MemoryStore::default().repository(Keyring::default());
    let copied =
        Copier { from: &repository, to: &second, workers: &workers, observer: &NoObserver }
            .run(&[]);
    let rules = Rules { last: 1, daily: 1, weekly: 1, monthly: 1, zone: jiff::tz::TimeZone::UTC };
    let options = expire::Options {
        max_reread_bytes: u64::MAX,
        rules,
        named: Vec::new(),
        requirements: Default::default(),
        distrusts_writers: true,
        dry_run: false,
    };
    let expired = expire::expire(&repository, &options, &workers, &NoObserver);
    (read.is_ok() && copied.is_ok() && expired.is_ok() && verified.ok()?.damaged_objects.is_empty())
        .then_some(())
}

/// Asserts that the cluster's sizes are not zero, since the commands that read WAL and pages divide by them.
fn assert_is_usable(cluster: &repo::ClusterIdentity) {
    assert!(cluster.block_size > 0 && cluster.segment_blocks > 0 && cluster.wal_segment_size > 0);
}

const RECORDS: [&str; 6] = [
    "backups/20260301-140300-9f3a61c2",
    "repository",
    "generations/0001",
    "leases/20260301-140300-00000001.0000",
    "receivers/0001/ring",
    "arrivals/0001/00000002",
];

/// Replaces one of `RECORDS`, chosen by the input's first byte, with the rest of the input as its JSON.
pub fn records(mut input: &[u8]) -> Option<()> {
    let store = sample::whole();
    match choose(&mut input, &RECORDS)? {
        name if name == RECORDS[0] => sample::set_backup_record(&store, input),
        name => store.set(name, record(input)),
    }
    let repository = store.repository(Keyring::default());
    let archive = repository.archive(1);
    _ = archive.timeline_record(Timeline(2));
    _ = repository.renew_lease("20260301-140300-00000001".parse().unwrap());
    let are_read = archive.rings().is_ok() && repository.leased().is_ok_and(|it| it.is_some());
    run_commands(&store).filter(|()| are_read)
}

pub fn record_seeds() -> Vec<Vec<u8>> {
    let store = sample::whole();
    let repository = store.repository(Keyring::default());
    let ring = RingRecord {
        id: "ring".into(),
        host: "host".into(),
        path: "ring".into(),
        archive: 0,
        knows_format: None,
    };
    repository.archive(1).record_ring(&ring).unwrap();
    repository
        .archive(1)
        .record_timeline(
            Timeline(2),
            repo::TimelineRecord {
                at: jiff::Timestamp::UNIX_EPOCH,
                ..repo::TimelineRecord::now(None)
            },
        )
        .unwrap();
    // Write the lease by hand, since pgquiet's own writer would include the current time and process ID.
    let lease = format!(
        r#"{{"format":1,"at":"2026-03-01T14:03:00Z","purpose":"backup","backups":["{ID}"],"process":{{"realm":"","pid":1}}}}"#
    );
    store.set(RECORDS[3], record(lease.as_bytes()));
    let seed = |(index, name)| [&[index], json_of(&store.get(name).unwrap())].concat();
    (0..).zip(RECORDS).map(seed).collect()
}

/// Stores an object under the name in the input: either an empty record or a copy of the backup's pack of
/// files.
pub fn object_name(mut input: &[u8]) -> Option<()> {
    let (is_pack, store) = (choose(&mut input, &[false, true])?, sample::whole());
    let pack = store.get(&format!("packs/{ID}/000000")).filter(|_| is_pack);
    store.set(str::from_utf8(input).ok()?, pack.unwrap_or_else(|| record(EMPTY_RECORD)));
    let repository = store.repository(Keyring::default());
    _ = (repository.archive(1).list(), repository.archive(1).expiry_marks());
    run_commands(&store)
}

pub fn object_name_seeds() -> Vec<Vec<u8>> {
    let names = [
        format!("\x01packs/{ID}/000000.4294967290"),
        format!("\0claims/{ID}/{ID}"),
        format!("\0damage/{ID}.000007"),
        format!("\0leases/{ID}.4294967290"),
        format!("\0pins/{ID}"),
        format!("\0unfinished/{ID}"),
        "\0expired/0001/0000000001000000-00000001".into(),
    ];
    names.map(String::into_bytes).into()
}

pub fn pack(input: &[u8]) -> Option<()> {
    let ([frames, index], store) = (parts(input), sample::whole());
    sample::set_files_pack(&store, frames, index);
    run_commands(&store)
}

pub fn pack_seeds() -> Vec<Vec<u8>> {
    let (frames, index) = sample::files_pack();
    vec![join(&[&frames, &index])]
}

/// Replaces a chunk of the listing's entries, or the listing's list of chunks, as the first byte chooses.
pub fn listing(mut input: &[u8]) -> Option<()> {
    run_commands(&match choose(&mut input, &[true, false])? {
        true => sample::with_listing(input, &sample::listing_of(input)),
        false => sample::with_listing(&sample::chunk(), input),
    })
}

pub fn listing_seeds() -> Vec<Vec<u8>> {
    let chunk = sample::chunk();
    vec![[vec![1], sample::listing_of(&chunk)].concat(), [vec![0], chunk].concat()]
}

pub fn read_archived(repository: &Repository) -> Option<()> {
    let file = repository.archive(1).open(HISTORY_NAME).ok()??;
    _ = (file.frame_digests().count(), file.sealed_at(), file.check());
    file.read_all().ok().map(drop)
}

pub fn archived_file(input: &[u8]) -> Option<()> {
    let ([frames, index], store) = (parts(input), MemoryStore::default());
    store.set(HISTORY_OBJECT, large_object(frames, index, b"pgqwal_1"));
    read_archived(&store.repository(Keyring::default()))
}

/// Returns an archived file's stored object for each compression. The first object has two frames.
pub fn archived_objects(store: &MemoryStore, repository: &Repository) -> Vec<Vec<u8>> {
    let (bytes, mut scratch) = (vec![7; quietio::FRAME_BYTES], vec![0; quietio::FRAME_BYTES]);
    let object = |compression| {
        let mut encoder = Encoder::new(compression);
        let lengths =
            [bytes.len(), 100].into_iter().skip(usize::from(compression != COMPRESSIONS[0]));
        let frames: Vec<_> =
            lengths.map(|it| encoder.encode_wal(&bytes[..it], &mut scratch)).collect();
        store.delete(HISTORY_OBJECT).unwrap();
        repository.archive(1).put(HISTORY_NAME, &frames, None, &window()).unwrap();
        store.get(HISTORY_OBJECT).unwrap()
    };
    COMPRESSIONS.map(object).into()
}

/// Reads the input as a WAL file with appended parity. Its first byte is changed, so that the parity is needed.
pub fn parity(input: &[u8]) -> Option<()> {
    let (mut object, store) = (input.to_vec(), MemoryStore::default());
    *object.first_mut()? ^= 1;
    store.set(HISTORY_OBJECT, object);
    read_archived(&store.repository(Keyring::default()).for_examination())
}

pub fn parity_seeds() -> Vec<Vec<u8>> {
    let store = sample::whole();
    store.set("repository", record(br#"{"format":2}"#));
    archived_objects(&store, &store.repository(Keyring::default())).split_off(1)
}

pub fn archived_file_seeds() -> Vec<Vec<u8>> {
    let store = sample::whole();
    let objects = archived_objects(&store, &store.repository(Keyring::default()));
    let seed = |(frames, index)| join(&[frames, index]);
    objects.iter().map(|object| seed(frames_and_index(object))).collect()
}
