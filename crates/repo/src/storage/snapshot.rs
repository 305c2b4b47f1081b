//! A view of object storage that lists each name once, for commands that only report.
//!
//! A request for each folder and for each absent object would add up to hundreds, although a listing returns
//! 1,000 names at a time. So everything before `wal/` is listed in one pass, which then answers for all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use quietio::{Buffer, WriteWindow};
use store::{Error, ListedObject, Object, PrefetchGuard, Result, Store, Upload};

use super::checked_store::CheckedStore;
use super::id_records::HEADER;

/// The folder that sorts last. It is listed only when asked for, because a reader must read the receivers'
/// ring files first.
const WAL: &str = "wal/";
/// The folders whose marks explain the archived WAL. They too are listed only when asked for, which is after
/// the WAL, since a mark is stored before the change that it explains.
const WAL_MARKS: [&str; 2] = ["expired/", "gaps/"];
/// An object up to this size, which a usual WAL segment fits in, is fetched with one request.
const LARGEST_FETCHED_BYTES: u64 = 17 << 20;
/// How many bytes of opened objects are kept, so that opening them again costs no request.
const KEPT_BYTES: usize = 128 << 20;

pub(crate) struct Snapshot {
    store: CheckedStore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Whether the names before `wal/` are known. `None` until they have been asked for.
    has_first_pass: Option<bool>,
    /// The folders that have been listed one by one, each with a slash at its end.
    folders: BTreeSet<String>,
    objects: BTreeMap<String, ListedObject>,
    opened: BTreeMap<String, Arc<dyn Object>>,
    wants_wal_data: bool,
}

impl State {
    fn covers(&self, name: &str) -> bool {
        let is_in_first_pass = name < WAL && !WAL_MARKS.iter().any(|it| name.starts_with(it));
        (is_in_first_pass && self.has_first_pass == Some(true))
            || self.folders.iter().any(|folder| name.starts_with(folder))
    }

    fn replace(&mut self, folder: &str, listed: Vec<ListedObject>) {
        self.objects.retain(|name, _| !name.starts_with(folder));
        self.objects.extend(listed.into_iter().map(|it| (format!("{folder}{}", it.name), it)));
    }
}

impl Snapshot {
    pub fn new(store: CheckedStore) -> Self {
        Snapshot { store, state: Mutex::default() }
    }

    fn locked(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("poisoned mutex")
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.locked();
        if state.has_first_pass.is_none() {
            // The header shows that the repository was at its location. Without it, each folder is listed by
            // itself, with the usual checks.
            let listed = self.store.identified()?.list_before(WAL)?;
            let listed = listed.filter(|all| all.iter().any(|it| it.name == HEADER));
            state.has_first_pass = Some(listed.is_some());
            state.replace("", listed.unwrap_or_default());
        }
        Ok(state)
    }

    /// Says whether WAL files will be read whole. A process that cannot decrypt them reads only their indexes.
    pub fn set_wants_wal_data(&self, wants_wal_data: bool) {
        self.locked().wants_wal_data = wants_wal_data;
    }

    /// What the listing says of the object `name`. `None` if the object is absent or was not listed.
    pub fn listed(&self, name: &str) -> Result<Option<ListedObject>> {
        Ok(self.state()?.objects.get(name).cloned())
    }

    fn list_again(&self, state: &mut State, prefix: &str) -> Result<()> {
        let folder = format!("{prefix}/");
        let mut listed = self.store.identified()?.list(prefix)?;
        // An empty listing may mean that the repository has vanished, so it is repeated with the check for that.
        // The marks, which most repositories lack, are not worth the requests.
        if listed.is_empty() && !WAL_MARKS.iter().any(|it| folder.starts_with(it)) {
            listed = self.store.list(prefix)?;
        }
        state.replace(&folder, listed);
        state.folders.insert(folder);
        Ok(())
    }
}

impl Store for Snapshot {
    fn location(&self) -> String {
        self.store.location()
    }

    fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    fn is_empty(&self) -> Result<bool> {
        self.store.is_empty()
    }

    fn clone_alignment(&self) -> u32 {
        self.store.clone_alignment()
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        let state = self.state()?;
        if let Some(object) = state.opened.get(name) {
            return Ok(Box::new(SharedObject(Arc::clone(object))));
        }
        let size = state.objects.get(name).map(|listed| listed.size);
        if size.is_none() && state.covers(name) {
            let (location, cause) =
                (format!("{}/{name}", self.location()), io::ErrorKind::NotFound);
            return Err(Error { action: "read", location, cause: cause.into(), hint: None });
        }
        let is_read_whole = (state.wants_wal_data || !name.starts_with(WAL))
            && size.is_some_and(|size| (1..=LARGEST_FETCHED_BYTES).contains(&size));
        drop(state);
        // The repository has its own cache of open packs.
        if name.starts_with("packs/") {
            return self.noticing_deletion(name, self.store.open(name));
        }
        let opened = if is_read_whole { self.store.fetch(name) } else { self.store.open(name) };
        let object = Arc::<dyn Object>::from(self.noticing_deletion(name, opened)?);
        let mut state = self.locked();
        if state.opened.values().map(|it| it.memory_bytes()).sum::<usize>() < KEPT_BYTES {
            state.opened.insert(name.into(), Arc::clone(&object));
        }
        Ok(Box::new(SharedObject(object)))
    }

    fn has(&self, name: &str) -> Result<bool> {
        let state = self.state()?;
        if state.covers(name) { Ok(state.objects.contains_key(name)) } else { self.store.has(name) }
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let (mut state, folder) = (self.state()?, format!("{prefix}/"));
        if !state.covers(&folder) {
            self.list_again(&mut state, prefix)?;
        }
        let within = state.objects.range(folder.clone()..).map_while(|(name, listed)| {
            Some(ListedObject { name: name.strip_prefix(&folder)?.into(), ..listed.clone() })
        });
        Ok(within.collect())
    }

    fn create(&self, name: &str, window: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        self.store.create(name, window)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.store.delete(name)
    }

    fn make_durable(&self, prefix: &str) -> Result<()> {
        self.store.make_durable(prefix)
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        self.store.discard_abandoned_uploads()
    }
}

impl Snapshot {
    /// Lists an object's folder again if the object has been deleted since it was listed. The reader then
    /// looks for the object that replaced it, such as a longer part of a WAL segment.
    fn noticing_deletion<T>(&self, name: &str, opened: Result<T>) -> Result<T> {
        if opened.as_ref().is_err_and(Error::is_not_found)
            && let Some((prefix, _)) = name.rsplit_once('/')
        {
            self.list_again(&mut self.locked(), prefix)?;
        }
        opened
    }
}

struct SharedObject(Arc<dyn Object>);

impl Object for SharedObject {
    fn stored_at(&self) -> Option<jiff::Timestamp> {
        self.0.stored_at()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.0.read(offset, length)
    }

    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>> {
        self.0.read_into(buffer, offset, length)
    }

    fn prefetch(&self, range: Range<u64>) -> PrefetchGuard {
        self.0.prefetch(range)
    }
}
