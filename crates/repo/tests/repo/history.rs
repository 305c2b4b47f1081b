//! A repository together with what each of its backups must hold.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use quietio::{BLOCK_BYTES, NoObserver};
use repo::expire::{Options, Reason, Report, Rules};
use repo::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir, tempdir_in};

use crate::synthetic::*;

pub const RAW: Compression = Compression::None;

pub struct History {
    folder: TempDir,
    /// What the next backup will hold.
    pub files: Files,
    pub contents: BTreeMap<BackupId, Files>,
    /// In the order taken.
    pub ids: Vec<BackupId>,
}

impl History {
    pub fn new(files: Files) -> Self {
        // Thousands of these are made, and none needs its syncs to reach a disk.
        let folder = tempdir_in("/dev/shm").or_else(|_| tempdir()).unwrap();
        History { folder, files, contents: BTreeMap::new(), ids: Vec::new() }
    }

    /// Each backup changes half of one file, so expiry has packs both to delete and to rewrite.
    pub fn of(backups: u64) -> Self {
        let mut history = History::new(Files::from([("a".into(), noise(0, 4 * BLOCK_BYTES))]));
        for number in 1..=backups {
            history.change(0..2, number);
            history.back_up(RAW);
        }
        history
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn copy(&self) -> Self {
        let copy = History::new(self.files.clone());
        for (name, bytes) in self.snapshot() {
            let path = copy.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        History { contents: self.contents.clone(), ids: self.ids.clone(), ..copy }
    }

    pub fn snapshot(&self) -> BTreeMap<String, Vec<u8>> {
        let with_bytes = |name: String| (name.clone(), fs::read(self.path().join(name)).unwrap());
        objects(self.path(), "").into_iter().map(with_bytes).collect()
    }

    /// Of the first file.
    pub fn change(&mut self, blocks: Range<usize>, seed: u64) {
        let file = self.files.values_mut().next().unwrap();
        file[blocks.start * BLOCK_BYTES..blocks.end * BLOCK_BYTES]
            .copy_from_slice(&noise(seed, blocks.len() * BLOCK_BYTES));
    }

    pub fn back_up(&mut self, compression: Compression) -> BackupRecord {
        self.back_up_with(compression, |_| ())
    }

    pub fn back_up_with(
        &mut self,
        compression: Compression,
        edit: impl Fn(&mut BackupRecord),
    ) -> BackupRecord {
        let repository = open(self.path());
        let draft = begin(&repository, 1 << 20).unwrap();
        let mut record = store_changes(&draft, &self.files, compression).unwrap();
        edit(&mut record);
        draft.publish(&record).unwrap();
        self.note(record.id);
        record
    }

    /// Says that backup `id` holds the present files.
    pub fn note(&mut self, id: BackupId) {
        self.contents.insert(id, self.files.clone());
        self.ids.push(id);
    }

    #[track_caller]
    pub fn keep_last(&self, count: usize) -> Report {
        expire(&open(self.path()), &keeping(count)).unwrap()
    }

    /// Flips a bit in the first pack of a backup, which has no parity, and returns that pack's name.
    pub fn spoil(&self, backup: usize, offset: usize) -> String {
        let pack = format!("packs/{}/000000", self.ids[backup]);
        remove_parity(self.path());
        flip_bit(&self.path().join(&pack), offset);
        pack
    }

    pub fn pack_bytes(&self) -> u64 {
        let size = |name| fs::metadata(self.path().join(name)).unwrap().len();
        objects(self.path(), "packs").into_iter().map(size).sum()
    }

    #[track_caller]
    pub fn assert_all_whole(&self) {
        let repository = open(self.path());
        for id in listed(self.path()) {
            assert!(read_back(&repository, id).unwrap() == self.contents[&id], "{id} has changed");
        }
        let report = verify(self.path()).unwrap();
        assert!(report.damaged_objects.is_empty(), "{report:?}");
    }
}

pub fn keeping(last: usize) -> Options {
    let rules = Rules { last, daily: 0, weekly: 0, monthly: 0, zone: jiff::tz::TimeZone::UTC };
    Options {
        rules,
        named: Vec::new(),
        requirements: Default::default(),
        max_reread_bytes: u64::MAX,
        distrusts_writers: false,
        dry_run: false,
    }
}

pub fn expire(repository: &Repository, options: &Options) -> Result<Report> {
    repo::expire::expire(repository, options, &workers(), &NoObserver)
}

pub fn reasons(report: &Report) -> Vec<&[Reason]> {
    report.backups.iter().map(|decision| &*decision.kept_because).collect()
}

/// Makes every lease look as if another host had last renewed it that long ago.
pub fn move_leases_to_another_host(folder: &Path, hours_ago: i64) {
    for path in objects(folder, "leases").into_iter().map(|name| folder.join(name)) {
        let text = fs::read_to_string(&path).unwrap();
        let mut lease: Value = serde_json::from_str(&text[..text.len() - 33]).unwrap();
        lease["at"] = json!(jiff::Timestamp::now() - jiff::SignedDuration::from_hours(hours_ago));
        lease["process"] = json!({ "realm": "elsewhere", "pid": i32::MAX });
        fs::write(path, record_bytes(&lease.to_string())).unwrap();
    }
}

pub fn let_leases_run_out(folder: &Path) {
    move_leases_to_another_host(folder, 25);
}

pub fn flip_bit(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 1;
    fs::write(path, bytes).unwrap();
}
