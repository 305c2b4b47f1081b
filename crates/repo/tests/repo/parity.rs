//! Sectors that the disk refuses to read, and parity groups under an expiry that fails.

use std::fs;

use quietio::BLOCK_BYTES;

use crate::faulty_store::{Fault, Faults};
use crate::history::*;
use crate::synthetic::*;

#[test]
fn a_sector_that_cannot_be_read_is_healed_and_mended_in_any_object() {
    let mut template = History::new(Files::from([("a".into(), noise(1, 600 * BLOCK_BYTES))]));
    template.back_up(RAW);
    verify_and_mend(&open(template.path()));
    for (name, bytes) in template.snapshot() {
        for offset in [0, bytes.len() / 2, bytes.len() - 1] {
            let (history, faults) = (template.copy(), Faults::new(|_| None));
            faults.bad_sectors.lock().unwrap().insert(name.clone(), offset as u64 / 4096);
            let repository = faults.open(history.path());
            assert!(read_back(&repository, history.ids[0]).unwrap() == history.files, "{name}");
            let mended = verify_and_mend(&repository).mended;
            assert!(
                mended.len() == 1 && mended[0].object == name,
                "{name} at {offset}: {mended:?}"
            );
            assert!(faults.bad_sectors.lock().unwrap().is_empty(), "{name} was not replaced");
            assert!(history.snapshot() == template.snapshot());
        }
    }
}

/// Two backups of 40 packs in one group. The second needs most packs of the first, of which one is lost, and only a
/// part of another.
fn with_a_lost_pack() -> (History, String) {
    let files = (0..40).map(|it| (format!("{it:02}").as_str().into(), noise(it, 5 * BLOCK_BYTES)));
    let mut history = History::new(files.collect());
    for _ in 0..2 {
        let repository = open(history.path());
        let draft = begin(&repository, 1).unwrap();
        let record = match history.ids.is_empty() {
            true => store(&draft, &history.files, RAW),
            false => store_changes(&draft, &history.files, RAW),
        };
        draft.publish(&record.unwrap()).unwrap();
        history.note(draft.id());
        history.files.pop_last();
        history.change(0..3, 99);
    }
    history.keep_last(2);
    assert_eq!(objects(history.path(), "groups").len(), 1);
    let lost = format!("packs/{}/000007", history.ids[0]);
    for name in [lost.clone(), format!("parity/{lost}")] {
        fs::remove_file(history.path().join(name)).unwrap();
    }
    (history, lost)
}

#[test]
fn a_lost_pack_can_still_be_rebuilt_wherever_an_expiry_is_killed_or_finds_the_disk_full() {
    let (template, lost) = with_a_lost_pack();
    let newest = template.ids[1];
    for fault in [Fault::Refused, Fault::DiskFull] {
        for chosen in 0.. {
            let (history, writes) = (template.copy(), std::sync::atomic::AtomicUsize::new(0));
            let faults = Faults::new(move |step| {
                let is_hit = ["create", "finish"].contains(&step.action)
                    || (step.action == "delete" && fault == Fault::Refused);
                (is_hit && writes.fetch_add(1, std::sync::atomic::Ordering::Relaxed) >= chosen)
                    .then_some(fault)
            });
            let outcome = expire(&faults.open(history.path()), &keeping(1));
            let is_undisturbed = faults.injected() == 0;
            assert!(read_back(&open(history.path()), newest).unwrap() == history.contents[&newest]);

            let_leases_run_out(history.path());
            history.keep_last(1);
            let mended = verify_and_mend(&open(history.path())).mended;
            assert!(
                mended.len() == 1 && mended[0].object == lost,
                "{fault:?} {chosen}: {mended:?}"
            );
            history.assert_all_whole();
            if is_undisturbed {
                let report = outcome.unwrap();
                assert!(report.deleted_packs > 0 && report.rewritten_packs == 1 && chosen > 10);
                break;
            }
        }
    }
}

#[test]
fn a_group_outlasts_a_member_that_is_to_be_rewritten_and_is_damaged_beyond_its_own_parity() {
    let (history, _) = with_a_lost_pack();
    verify_and_mend(&open(history.path()));
    let partly_used = format!("packs/{}/000000", history.ids[0]);
    fs::remove_file(history.path().join(format!("parity/{partly_used}"))).unwrap();
    flip_bit(&history.path().join(&partly_used), 4 * BLOCK_BYTES);

    assert!(history.keep_last(1).postponed.is_some());
    assert_eq!(verify_and_mend(&open(history.path())).mended[0].object, partly_used);
    assert_eq!(history.keep_last(1).rewritten_packs, 1);
    history.assert_all_whole();
}

#[test]
fn a_groups_data_gets_its_parity_back_if_the_end_of_that_is_damaged_or_cut_off() {
    let (history, _) = with_a_lost_pack();
    verify_and_mend(&open(history.path()));
    let is_data = |(name, _): &(String, _)| name.ends_with(".data");
    let (name, intact) = history.snapshot().into_iter().find(is_data).unwrap();
    let (path, last_sector) = (history.path().join(name), (intact.len() - 1) / 4096 * 4096);
    let zeroed = [&intact[..last_sector], &vec![0; intact.len() - last_sector]].concat();
    let data_bytes =
        u64::from_le_bytes(*intact[intact.len() - 20..].first_chunk().unwrap()) as usize;
    for damaged in [&zeroed, &intact[..last_sector], &intact[..data_bytes + 1]] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(verify_and_mend(&open(history.path())).unmended, []);
        assert!(fs::read(&path).unwrap() == intact, "{} bytes", damaged.len());
    }
}

#[test]
fn a_copy_into_a_repository_with_a_lost_pack_keeps_all_that_the_pack_had() {
    let (second, lost) = with_a_lost_pack();
    let mut first = second.copy();
    verify_and_mend(&open(first.path()));
    // The first repository goes on to need only a part of the pack that the second has lost.
    first.files.get_mut(&"07".into()).unwrap()[..3 * BLOCK_BYTES].fill(7);
    let newest = first.back_up(RAW).id;
    first.keep_last(1);
    assert!(first.path().join(format!("{lost}.1")).exists());

    let (from, to, workers) = (&open(first.path()), &open(second.path()), &workers());
    repo::copy::Copier { from, to, workers, observer: &quietio::NoObserver }.run(&[]).unwrap();
    for (id, files) in second.contents.iter().chain([(&newest, &first.files)]) {
        assert!(read_back(&open(second.path()), *id).unwrap() == *files, "{id}");
    }
}
