//! Copying between repositories that each go on expiring in their own way.

use std::collections::BTreeMap;
use std::path::Path;

use quietio::{BLOCK_BYTES, FRAME_BLOCKS, FRAME_BYTES, NoObserver};
use repo::copy::{Copier, Report};
use repo::*;

use crate::faulty_store::{Fault, Faults};
use crate::sealing::{Vault, is_clean};
use crate::synthetic::{self, Files, noise, open, read_back, workers};

fn copy(from: &Repository, to: &Repository, named: &[BackupId]) -> Result<Report> {
    Copier { from, to, workers: &workers(), observer: &NoObserver }.run(named)
}

fn remove(repository: &Repository, id: BackupId) {
    let rules =
        expire::Rules { last: 0, daily: 0, weekly: 0, monthly: 0, zone: jiff::tz::TimeZone::UTC };
    let options = expire::Options {
        max_reread_bytes: u64::MAX,
        rules,
        named: vec![id],
        requirements: Default::default(),
        distrusts_writers: false,
        dry_run: false,
    };
    let report = expire::expire(repository, &options, &workers(), &NoObserver).unwrap();
    assert!(report.damage.is_empty() && report.postponed.is_none(), "{report:?}");
}

/// After a change to a run of blocks in one of three frames.
fn back_up_a_change(
    repository: &Repository,
    files: &mut Files,
    random: &mut fastrand::Rng,
) -> BackupId {
    let bytes = files.entry("a".into()).or_insert_with(|| noise(0, 3 * FRAME_BYTES));
    let start = random.usize(..2 * FRAME_BLOCKS) * BLOCK_BYTES;
    let length = random.usize(1..=FRAME_BLOCKS) * BLOCK_BYTES;
    random.fill(&mut bytes[start..][..length]);
    let draft = synthetic::begin(repository, 64 << 20).unwrap();
    let record = synthetic::store_changes(&draft, files, Compression::ZSTD).unwrap();
    draft.publish(&record).map(|()| record.id).unwrap()
}

fn ids(repository: &Repository) -> Vec<BackupId> {
    repository
        .backup_list()
        .map_or(Vec::new(), |it| it.backups.iter().map(|listed| listed.id).collect())
}

/// Each side is given as its writer and its reader.
fn live_a_history(seed: u64, sides: [&dyn Fn(bool) -> Repository; 2]) {
    let (mut random, mut files, mut contents) =
        (fastrand::Rng::with_seed(seed), Files::new(), BTreeMap::new());
    for _ in 0..5 {
        let id = back_up_a_change(&sides[0](false), &mut files, &mut random);
        contents.insert(id, files.clone());
    }
    for _ in 0..8 {
        let chosen = random.choice(ids(&sides[0](false))).unwrap();
        copy(&sides[0](false), &sides[1](false), &[chosen]).unwrap();
        assert!(ids(&sides[1](false)).contains(&chosen));
        assert_eq!(copy(&sides[0](false), &sides[1](false), &[chosen]).unwrap().sent_bytes, 0);
        // With or without the identity, which lets an expiry drop single blocks.
        let side = sides[usize::from(random.u8(..3) > 0)](random.bool());
        remove(&side, random.choice(ids(&side)).unwrap());
        for side in sides {
            assert!(is_clean(&side(false)), "seed {seed}");
            assert!(
                ids(&side(true))
                    .iter()
                    .all(|id| read_back(&side(true), *id).unwrap() == contents[id]),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn every_backup_stays_whole_through_copies_and_expiries_on_both_sides() {
    for seed in 0..4 {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        live_a_history(seed, [&|_| open(first.path()), &|_| open(second.path())]);
    }
}

#[test]
fn so_it_does_where_the_second_is_encrypted_or_both_are() {
    let side = |vault: &Vault, folder: &Path, reads| {
        if reads { vault.reader_at(folder, "first") } else { vault.host_at(folder) }
    };
    let (vault, plain) = (Vault::new(), tempfile::tempdir().unwrap());
    live_a_history(5, [&|_| open(plain.path()), &|reads| side(&vault, &vault.folder, reads)]);
    let (vault, second) = (Vault::new(), tempfile::tempdir().unwrap());
    live_a_history(
        6,
        [&|reads| side(&vault, &vault.folder, reads), &|reads| side(&vault, second.path(), reads)],
    );
}

#[test]
fn a_copy_that_fails_at_any_step_lists_only_whole_backups_and_can_be_repeated() {
    let (first, mut files, mut random) =
        (tempfile::tempdir().unwrap(), Files::new(), fastrand::Rng::with_seed(3));
    let history: Vec<_> = (0..3)
        .map(|_| (back_up_a_change(&open(first.path()), &mut files, &mut random), files.clone()))
        .collect();
    for failing in 0.. {
        let second = tempfile::tempdir().unwrap();
        copy(&open(first.path()), &open(second.path()), &[history[1].0, history[2].0]).unwrap();
        remove(&open(second.path()), history[1].0);
        let changes = std::sync::atomic::AtomicUsize::new(0);
        let faults = Faults::new(move |step| {
            let is_change = usize::from(["finish", "delete"].contains(&step.action));
            (changes.fetch_add(is_change, std::sync::atomic::Ordering::Relaxed) + is_change
                > failing)
                .then_some(Fault::Refused)
        });
        let outcome = copy(&open(first.path()), &faults.open(second.path()), &[]);
        let assert_whole = || {
            for (id, files) in history.iter().filter(|it| ids(&open(second.path())).contains(&it.0))
            {
                synthetic::assert_whole(second.path(), *id, files);
            }
        };
        assert_whole();
        // The failed copy's process is this one, so its lease would pass for alive.
        std::fs::remove_dir_all(second.path().join("leases")).unwrap();
        copy(&open(first.path()), &open(second.path()), &[]).unwrap();
        assert_eq!(ids(&open(second.path())).len(), 3);
        assert_whole();
        if outcome.is_ok() {
            return assert!(failing > 8);
        }
    }
}

#[test]
fn damage_is_not_copied_and_a_copy_mends_what_was_found_damaged_there() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (mut files, mut random) = (Files::new(), fastrand::Rng::with_seed(1));
    let id = back_up_a_change(&open(first.path()), &mut files, &mut random);
    let flip = |folder: &Path| {
        synthetic::remove_parity(folder);
        let pack = folder.join(format!("packs/{id}/000000"));
        let mut bytes = std::fs::read(&pack).unwrap();
        bytes[100] ^= 1;
        std::fs::write(pack, bytes).unwrap();
    };
    let run = || copy(&open(first.path()), &open(second.path()), &[]);
    flip(first.path());
    assert!(run().unwrap().damaged_backups == [id].into() && ids(&open(second.path())).is_empty());
    flip(first.path());
    assert!(is_clean(&open(first.path())));
    run().unwrap();
    flip(second.path());
    assert!(!is_clean(&open(second.path())));
    run().unwrap();
    synthetic::assert_whole(second.path(), id, &files);
}

#[test]
fn a_copy_is_never_decrypted_and_follows_a_change_of_recipients() {
    let (vault, mut files, mut random) = (Vault::new(), Files::new(), fastrand::Rng::with_seed(1));
    let [plain, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    back_up_a_change(&vault.host(), &mut files, &mut random);
    open(plain.path()).admit(&synthetic::cluster()).unwrap();
    let refusal = copy(&vault.reader("first"), &open(plain.path()), &[]).unwrap_err().to_string();
    assert!(refusal.contains("is not encrypted"), "{refusal}");

    copy(&vault.host(), &vault.host_at(second.path()), &[]).unwrap();
    vault.reader("first").set_recipients(&[vault.new_identity("second")]).unwrap();
    let id = back_up_a_change(&vault.host(), &mut files, &mut random);
    copy(&vault.host(), &vault.host_at(second.path()), &[]).unwrap();
    assert!(read_back(&vault.reader_at(second.path(), "second"), id).unwrap() == files);

    let stranger = Vault::new();
    assert!(matches!(copy(&vault.host(), &stranger.host(), &[]), Err(Error::Locked)));
    copy(&vault.reader("second"), &stranger.host(), &[]).unwrap();
    assert!(read_back(&stranger.reader("first"), id).unwrap() == files);
}

#[test]
fn a_piece_that_a_receiver_replaces_during_a_copy_is_sent_as_it_is_then() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    back_up_a_change(&open(first.path()), &mut Files::new(), &mut fastrand::Rng::with_seed(1));
    let name = |length| PartialSegmentName::name("000000010000000000000000", 0..length);
    let folder = first.path().to_owned();
    let put = move |length| {
        let frame =
            Encoder::new(Compression::None).encode_wal(&noise(1, length), &mut vec![0; length]);
        let window = std::sync::Arc::new(quietio::WriteWindow::new(1 << 20));
        open(&folder).archive(1).put(&name(length), &[frame], None, &window).unwrap();
    };
    put(100);
    let folder = first.path().to_owned();
    let receiver = Faults::new(move |step| {
        if step.action == "open" && step.name.ends_with(&name(100)) {
            put(200);
            open(&folder).archive(1).delete(&name(100)).unwrap();
        }
        None
    });
    copy(&receiver.open(first.path()), &open(second.path()), &[]).unwrap();
    assert!(open(second.path()).archive(1).has(&name(200)).unwrap());
}

#[test]
fn a_frame_of_which_each_side_has_kept_other_blocks_is_merged() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let back_up = |changed: std::ops::Range<usize>| {
        let mut bytes = noise(0, FRAME_BYTES);
        bytes[changed.start * BLOCK_BYTES..changed.end * BLOCK_BYTES].fill(7);
        let (repository, files) = (open(first.path()), Files::from([("a".into(), bytes)]));
        let draft = synthetic::begin(&repository, 64 << 20).unwrap();
        let record = synthetic::store_changes(&draft, &files, Compression::None).unwrap();
        draft.publish(&record).map(|()| (record.id, files)).unwrap()
    };
    let ((base, _), keeps_the_end) = (back_up(0..0), back_up(0..100));
    copy(&open(first.path()), &open(second.path()), &[]).unwrap();
    remove(&open(second.path()), base);
    remove(&open(first.path()), keeps_the_end.0);
    let keeps_the_start = back_up(28..128);
    remove(&open(first.path()), base);
    copy(&open(first.path()), &open(second.path()), &[]).unwrap();
    for (id, files) in [keeps_the_end, keeps_the_start] {
        synthetic::assert_whole(second.path(), id, &files);
    }
}

#[test]
fn a_wal_file_that_a_second_repository_replaces_leaves_no_parity_of_its_old_bytes() {
    let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (from, to, workers) = (&open(first.path()), &open(second.path()), &workers());
    let (name, copier) =
        ("000000010000000000000000", Copier { from, to, workers, observer: &NoObserver });
    back_up_a_change(from, &mut Files::new(), &mut fastrand::Rng::with_seed(1));
    let frame = Encoder::new(Compression::None).encode_wal(&noise(1, 100), &mut [0; 100]);
    from.archive(1).put(name, &[frame], None, workers.pacer.window()).unwrap();
    copier.run(&[]).unwrap();
    let object = to.archive(1).object_of(name);
    // Format 1 keeps a WAL file's parity in an object of its own, which stays when the format is upgraded.
    let parity = second.path().join(object.replacen("wal", "wal_parity", 1));
    std::fs::create_dir_all(parity.parent().unwrap()).unwrap();
    for is_mending in [false, true] {
        std::fs::write(&parity, noise(2, 100)).unwrap();
        to.archive(1).mark(name, WalMark::Damaged).unwrap();
        match is_mending {
            false => assert_eq!(copier.run(&[]).unwrap().wal_files, 1),
            true => assert!(copier.mend(&[object.clone()].into()).unwrap().contains(&object)),
        }
        assert!(!parity.exists(), "{is_mending}");
    }
}
