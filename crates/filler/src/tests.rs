//! The filler without a mount, against a model of the files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use quietio::{
    BLOCK_BYTES, Error, ErrorKind, FRAME_BYTES, FileRange, NoObserver, Result, WriteWindow,
    file_ranges,
};
use tempfile::TempDir;

use crate::directory::Directory;
use crate::{Filler, Options, Priority, Source, Staging};

const SIZES: [usize; 5] = [0, 512, 3 * BLOCK_BYTES, FRAME_BYTES + 100, 5 * FRAME_BYTES / 2];

struct Backup {
    files: Vec<(PathBuf, Vec<u8>)>,
    folder: TempDir,
}

fn noise(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

impl Source for &Backup {
    fn read(&mut self, file: u32, wanted: FileRange) -> Result<(FileRange, &[u8])> {
        Ok((wanted, &self.files[file as usize].1[wanted.offset as usize..][..wanted.length]))
    }
}

impl Backup {
    fn new(random: &mut Rng) -> Self {
        let (folder, mut staging) = (tempfile::tempdir().unwrap(), Staging::default());
        for path in ["base", "base/5"].into_iter().flat_map(|it| staging.folders_for(it.as_ref())) {
            fs::create_dir(folder.path().join(path)).unwrap();
        }
        fs::write(folder.path().join("journal"), "").unwrap();
        let files = SIZES.map(|size| (format!("base/5/{size}").into(), noise(random, size)));
        Backup { files: files.into(), folder }
    }

    fn journal(&self) -> File {
        File::options().read(true).write(true).open(self.folder.path().join("journal")).unwrap()
    }

    fn open(&self) -> Result<Arc<Filler>> {
        let options = Options {
            data_directory: self.folder.path(),
            directories: &["base".into()],
            journal: self.journal(),
            window: Arc::new(WriteWindow::new(1 << 20)),
            reserves_space: true,
        };
        Filler::open(options, self.files.iter().map(|(path, it)| (&**path, it.len() as u64)))
    }

    /// Runs `work` with a filler that then ends without a last sync, as if it were killed.
    fn with_filler(&self, work: impl FnOnce(&Filler, &Directory)) {
        let filler = self.open().unwrap();
        let Some(directory) = filler.directories.get(Path::new("base")) else { return };
        std::thread::scope(|scope| {
            scope.spawn(|| filler.serve_fetches(Priority::Demand, &mut &*self, &NoObserver));
            let work = std::panic::AssertUnwindSafe(|| work(&filler, directory));
            let outcome = std::panic::catch_unwind(work);
            filler.stop();
            outcome.unwrap()
        })
    }

    fn fill(&self, filler: &Filler, mut is_chosen: impl FnMut() -> bool) {
        for (path, bytes) in &self.files {
            for range in file_ranges(bytes.len() as u64).filter(|_| is_chosen()) {
                filler.fill(path, range, &bytes[range.offset as usize..][..range.length]).unwrap();
            }
        }
    }
}

/// Does one random thing that a server or the background fill does, to the filler and to the `model`.
fn take_step(
    (backup, filler, directory): (&Backup, &Filler, &Directory),
    model: &mut BTreeMap<PathBuf, Vec<u8>>,
    random: &mut Rng,
) {
    let name = |random: &mut Rng| PathBuf::from(format!("5/{}", random.choice(SIZES).unwrap()));
    let path = name(random);
    let Some(bytes) = model.get_mut(&path) else {
        assert!(directory.open(&path).is_err());
        directory.create(&path, 0o600).unwrap();
        return drop(model.insert(path, Vec::new()));
    };
    let (file, unit) =
        (directory.open(&path).unwrap(), if random.u8(..8) > 0 { BLOCK_BYTES } else { 1 });
    let offset = random.usize(..=bytes.len() + 2 * BLOCK_BYTES) / unit * unit;
    let length = random.usize(unit..=20 * BLOCK_BYTES) / unit * unit;
    match random.u8(..40) {
        0 => {
            directory.unlink(&path).unwrap();
            model.remove(&path);
        }
        1 => {
            let (to, bytes) = (name(random), model.remove(&path).unwrap());
            filler.rename(directory, &path, &to).unwrap();
            model.insert(to, bytes);
        }
        2 | 3 => {
            file.set_len(offset as u64).unwrap();
            bytes.resize(offset, 0);
        }
        4 | 5 => filler.fsync(&file).unwrap(),
        6 | 7 => drop(filler.sync().unwrap()),
        8 | 9 => backup.fill(filler, || random.u8(..8) == 0),
        10..25 => {
            let written = noise(random, length);
            filler.write(&file, &written, offset as u64).unwrap();
            bytes.resize(bytes.len().max(offset + length), 0);
            bytes[offset..][..length].copy_from_slice(&written);
        }
        _ => {
            let expected = &bytes[offset.min(bytes.len())..(offset + length).min(bytes.len())];
            assert!(filler.read(&file, offset as u64, length).unwrap() == expected, "{path:?}");
        }
    }
}

#[test]
fn no_kill_loses_a_change_or_lets_a_hole_be_read() {
    let seeds = std::env::var("PGQUIET_TEST_SEEDS").map_or(6, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let random = &mut Rng::with_seed(seed);
        let backup = Backup::new(random);
        let in_base = |path: &Path| path.strip_prefix("base").unwrap().to_owned();
        let mut model =
            BTreeMap::from_iter(backup.files.iter().map(|it| (in_base(&it.0), it.1.clone())));
        for _ in 0..4 {
            backup.with_filler(|filler, directory| {
                let listed = directory.list("5".as_ref()).unwrap();
                assert_eq!(listed.len(), model.len(), "seed {seed}");
                (0..20).for_each(|_| take_step((&backup, filler, directory), &mut model, random));
            });
        }
        backup.with_filler(|filler, _| {
            backup.fill(filler, || true);
            assert!(filler.sync().unwrap() && filler.unfilled_bytes() == 0, "seed {seed}");
        });
        let base = backup.folder.path().join("base");
        let files = fs::read_dir(base.join("5")).unwrap().map(|it| it.unwrap().path());
        let read =
            |path: PathBuf| (path.strip_prefix(&base).unwrap().into(), fs::read(path).unwrap());
        assert!(BTreeMap::from_iter(files.map(read)) == model, "seed {seed}");
        assert_eq!(fs::read_dir(base).unwrap().count(), 1);
    }
}

#[test]
fn a_write_that_a_power_cut_has_torn_gives_way_to_the_backups_block() {
    let (backup, path) = (Backup::new(&mut Rng::with_seed(1)), format!("5/{}", SIZES[2]));
    backup.with_filler(|filler, directory| {
        let file = directory.open(path.as_ref()).unwrap();
        filler.write(&file, &[7; 2 * BLOCK_BYTES], 0).unwrap();
        file.file.write_all_at(&[0; 4096], 4096).unwrap();
    });
    backup.with_filler(|filler, directory| {
        let read =
            filler.read(&directory.open(path.as_ref()).unwrap(), 0, 2 * BLOCK_BYTES).unwrap();
        assert!(read == [&backup.files[2].1[..BLOCK_BYTES], &[7; BLOCK_BYTES]].concat());
    });
}

#[test]
fn a_damaged_journal_or_a_vanished_file_is_refused_and_a_torn_end_is_not() {
    let backup = Backup::new(&mut Rng::with_seed(1));
    backup.with_filler(|filler, directory| {
        let file = directory.open(format!("5/{}", SIZES[4]).as_ref()).unwrap();
        for block in 0..2 {
            filler.write(&file, &[7; BLOCK_BYTES], block * BLOCK_BYTES as u64).unwrap();
            filler.fsync(&file).unwrap();
        }
    });
    let (journal, refusal) = (backup.journal(), || backup.open().err().unwrap().to_string());
    journal.write_all_at(&[9; 70], journal.metadata().unwrap().len()).unwrap();
    backup.open().unwrap();

    let intact = fs::read(backup.folder.path().join("journal")).unwrap();
    journal.write_all_at(&[!intact[60]], 60).unwrap();
    assert!(refusal().contains("record 1 of the journal is damaged"));
    journal.write_all_at(&intact, 0).unwrap();
    fs::remove_file(backup.folder.path().join("base/pgquiet_fill/partial/4")).unwrap();
    assert!(refusal().contains("has vanished"));
}

#[test]
fn a_read_waits_for_a_repository_that_is_away_and_fails_on_damage() {
    struct Failing<'a>(Vec<ErrorKind>, &'a Backup);
    impl Source for Failing<'_> {
        fn read(&mut self, file: u32, wanted: FileRange) -> Result<(FileRange, &[u8])> {
            match self.0.pop() {
                Some(kind) => Err(Error::new(kind, "injected", "none")),
                None => self.1.read(file, wanted),
            }
        }
    }
    let backup = Backup::new(&mut Rng::with_seed(1));
    let (filler, path) = (backup.open().unwrap(), format!("5/{}", SIZES[1]));
    let file = filler.directories[Path::new("base")].open(path.as_ref()).unwrap();
    let source = &mut Failing(vec![ErrorKind::Unavailable, ErrorKind::Damaged], &backup);
    let [first, second] = std::thread::scope(|scope| {
        scope.spawn(|| filler.serve_fetches(Priority::Demand, source, &NoObserver));
        let outcomes = [(); 2].map(|()| filler.read(&file, 0, 100));
        filler.stop();
        outcomes
    });
    assert!(first.is_err() && second.unwrap() == backup.files[1].1[..100]);
}
