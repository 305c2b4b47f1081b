//! Checks of the behaviour that every [`Store`] must have. Each check is given an empty store.

use std::sync::{Arc, Barrier};

use quietio::{Buffer, WriteWindow};
use store::{MAX_BUFFERED_READ, Store, Upload};

type Check = (&'static str, fn(&dyn Store));

macro_rules! by_name {
    ($($check:ident)*) => { &[$((stringify!($check), $check)),*] };
}

pub const CHECKS: &[Check] = by_name! {
    objects_of_any_size_come_back_whole
    ranges_are_short_only_at_the_end
    an_upload_is_invisible_until_it_is_finished
    a_dropped_upload_leaves_nothing
    an_upload_that_is_sent_ahead_stays_invisible
    an_object_is_never_replaced
    an_object_stays_until_its_replacement_is_finished
    one_of_many_racing_writers_wins
    a_listing_is_sorted_recursive_and_relative
    deleting_is_repeatable_and_takes_one_object
    discarding_abandoned_uploads_keeps_objects_and_running_uploads
};

pub fn random_data(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

pub fn start(store: &dyn Store, name: &str, bytes: &[u8]) -> Box<dyn Upload> {
    let mut upload = store.create(name, Arc::new(WriteWindow::new(1 << 20))).unwrap();
    bytes.chunks(700_001).for_each(|part| upload.append(part).unwrap());
    upload
}

pub fn contents(store: &dyn Store, name: &str) -> Option<Vec<u8>> {
    match store.open(name) {
        Err(error) if error.is_not_found() => None,
        object => Some(object.and_then(|object| object.read(0, object.size() as usize)).unwrap()),
    }
}

fn listing(store: &dyn Store, prefix: &str) -> Vec<String> {
    let listed = store.list(prefix).unwrap();
    listed.iter().map(|object| format!("{} {}", object.name, object.size)).collect()
}

pub fn objects_of_any_size_come_back_whole(store: &dyn Store) {
    for size in [0, 1, 4096, 1 << 20, (5 << 20) + 3] {
        let (name, bytes) = (format!("a/{size}"), random_data(size));
        assert!(start(store, &name, &bytes).finish().unwrap());
        assert!(contents(store, &name) == Some(bytes), "{name}");
    }
}

pub fn ranges_are_short_only_at_the_end(store: &dyn Store) {
    let (size, mut random) = ((3 << 20) + 5, fastrand::Rng::with_seed(1));
    let bytes = random_data(size);
    store.put_if_absent("a", &bytes).unwrap();
    let (object, mut buffer) = (store.open("a").unwrap(), Buffer::unpooled());
    let offsets = [0, 1, 4095, 4096, size - 1, size, size + 1, size + 9000];
    let edges =
        offsets.into_iter().flat_map(|at| [0, 1, MAX_BUFFERED_READ].map(|count| (at, count)));
    let others = (0..50).map(|_| (random.usize(..size), random.usize(..MAX_BUFFERED_READ)));
    for (offset, length) in edges.chain(others) {
        let expected = &bytes[offset.min(size)..(offset + length).min(size)];
        assert!(object.read(offset as u64, length).unwrap() == expected, "{length} at {offset}");
        let place = object.read_into(&mut buffer, offset as u64, length).unwrap();
        assert!(buffer[place] == *expected, "{length} at {offset}, into a buffer");
    }
}

pub fn an_upload_is_invisible_until_it_is_finished(store: &dyn Store) {
    let upload = start(store, "a/b", &random_data(2 << 20));
    assert!(contents(store, "a/b").is_none() && listing(store, "a").is_empty());
    assert!(upload.finish().unwrap());
    assert_eq!(listing(store, "a"), ["b 2097152"]);
}

pub fn an_upload_that_is_sent_ahead_stays_invisible(store: &dyn Store) {
    let bytes = random_data(300 << 10);
    let [mut kept, mut dropped] = ["a/kept", "a/dropped"].map(|name| start(store, name, &bytes));
    kept.send_ahead().and_then(|()| dropped.send_ahead()).unwrap();
    assert!(start(store, "a/later", &bytes).finish().unwrap());
    drop(dropped);
    assert_eq!(listing(store, "a"), ["later 307200"]);
    assert!(kept.finish().unwrap());
    assert_eq!(listing(store, "a"), ["kept 307200", "later 307200"]);
    assert!(contents(store, "a/kept") == Some(bytes));
}

pub fn a_dropped_upload_leaves_nothing(store: &dyn Store) {
    assert!(store.is_empty().unwrap());
    drop(start(store, "a", &random_data(2 << 20)));
    drop(start(store, "folder/b", b"never finished"));
    assert!(store.is_empty().unwrap() && listing(store, "").is_empty());
    assert!(store.put_if_absent("a", b"").unwrap());
    assert!(!store.is_empty().unwrap());
}

pub fn an_object_is_never_replaced(store: &dyn Store) {
    let slower = start(store, "a", b"begun first");
    assert!(store.put_if_absent("a", b"finished first").unwrap());
    assert!(!slower.finish().unwrap());
    assert!(!store.put_if_absent("a", b"begun last").unwrap());
    assert_eq!(contents(store, "a").unwrap(), b"finished first");
    assert_eq!(listing(store, ""), ["a 14"]);
}

pub fn an_object_stays_until_its_replacement_is_finished(store: &dyn Store) {
    store.replace("a/b", b"old").unwrap();
    drop(start(store, "a/b", b"never finished"));
    let replacement = start(store, "a/b", b"newer");
    assert_eq!(contents(store, "a/b").unwrap(), b"old");
    replacement.finish_replacing().unwrap();
    assert_eq!(contents(store, "a/b").unwrap(), b"newer");
    assert_eq!(listing(store, ""), ["a/b 5"]);
}

pub fn one_of_many_racing_writers_wins(store: &dyn Store) {
    let together = &Barrier::new(8);
    let won = std::thread::scope(|scope| {
        let race = |writer: u8| {
            together.wait();
            store.put_if_absent("a/b/c", &[writer]).unwrap().then_some(writer)
        };
        [0, 1, 2, 3, 4, 5, 6, 7]
            .map(|writer| scope.spawn(move || race(writer)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(contents(store, "a/b/c").unwrap(), won.into_iter().flatten().collect::<Vec<_>>());
}

pub fn a_listing_is_sorted_recursive_and_relative(store: &dyn Store) {
    for name in ["a/z", "ab/other", "a/m/deep", "a/m-", "a/b", "top"] {
        store.put_if_absent(name, name.as_bytes()).unwrap();
    }
    assert_eq!(listing(store, "a"), ["b 3", "m- 4", "m/deep 8", "z 3"]);
    assert_eq!(listing(store, "a/m"), ["deep 8"]);
    assert!(listing(store, "absent").is_empty());
}

pub fn deleting_is_repeatable_and_takes_one_object(store: &dyn Store) {
    store.delete("a/b").unwrap();
    store.put_if_absent("a/b", b"1").unwrap();
    store.put_if_absent("a/bc", b"2").unwrap();
    store.delete("a/b").unwrap();
    store.delete("a/b").unwrap();
    assert_eq!(contents(store, "a/b"), None);
    assert_eq!(listing(store, "a"), ["bc 1"]);
}

pub fn discarding_abandoned_uploads_keeps_objects_and_running_uploads(store: &dyn Store) {
    store.discard_abandoned_uploads().unwrap();
    store.make_durable("a").unwrap();
    store.put_if_absent("a/done", b"1").unwrap();
    let running = start(store, "a/running", b"22");
    store.discard_abandoned_uploads().unwrap();
    store.make_durable("a").unwrap();
    assert!(running.finish().unwrap());
    assert_eq!(listing(store, "a"), ["done 1", "running 2"]);
}
