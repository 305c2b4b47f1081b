//! A wrapper around the repository's storage that fails every operation unless the location still holds the
//! expected repository, and not, for example, an empty mount point.
//!
//! The check comes before a write, so that no file is left in the wrong place, and after it, so that success
//! means that the object is in the right one. It also follows every answer that an object is absent, since
//! every object of a vanished repository seems absent. A failed check is reported like an outage of the
//! storage, and operations work again once the repository is back.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use quietio::WriteWindow;
use store::{Bucket, ConditionalWrites, Error, ListedObject, Object, Result, Store, Upload};

use super::id_records::{HEADER, IdRecords, names_of};
use super::known::{KnownRepositories, KnownRepository, StateFolder};
use crate::error::WrongRepository;

/// In object storage, checking that the expected repository is still at its URL costs a request. Checks that
/// are only a precaution, such as the one before a write, therefore run at most this often.
const REMOTE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const HINT: &str = "mount the repository's filesystem, or correct the location; to start afresh there on purpose, \
                    or to use the repository that is there now, run `pgquiet init`";

#[derive(Clone)]
pub(crate) struct CheckedStore {
    store: Arc<dyn Store>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    known: KnownRepositories,
    is_starting_afresh: bool,
    /// How to recognize the repository that this process found at its path or URL. `None` until one has been
    /// found.
    found: Option<Found>,
}

#[derive(Clone)]
struct Found {
    /// The names of the objects that identify the repository. The repository counts as still present while
    /// any of these objects exists.
    objects: Vec<String>,
    has_both_id_records: bool,
    /// When the repository was last seen at its location, or `None` after a check that failed.
    checked_at: Option<Instant>,
}

impl CheckedStore {
    pub fn new(store: Box<dyn Store>) -> Self {
        CheckedStore { store: store.into(), state: Arc::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("poisoned mutex")
    }

    pub fn set_known(&self, known: KnownRepositories) {
        *self.state() = State { known, ..State::default() };
    }

    pub(crate) fn add_folder(&self, folder: StateFolder) {
        let mut state = self.state();
        if !state.known.folders.contains(&folder) {
            state.known.folders.push(folder);
            state.found = None;
        }
    }

    pub(crate) fn start_afresh(&self) {
        let mut state = self.state();
        (state.is_starting_afresh, state.found) = (true, None);
    }

    /// Returns a digest of each spelling of the repository's path or URL while `pgquiet init` runs, and
    /// otherwise an empty list. `pgquiet init` names marker files after these digests, to tell other hosts
    /// that this repository is now the right one at that path or URL.
    pub(crate) fn keys_to_init(&self) -> Vec<String> {
        let state = self.state();
        if state.is_starting_afresh { state.known.keys() } else { Vec::new() }
    }

    pub(crate) fn has_both_id_records(&self) -> Result<bool> {
        self.check_if_due()?;
        let state = self.state();
        Ok(!state.is_starting_afresh
            && state.found.as_ref().is_some_and(|it| it.has_both_id_records))
    }

    pub(crate) fn is_remembered(&self) -> bool {
        let known = self.state().known.clone();
        !known.read().is_empty()
    }

    /// Returns whether the repository's path or URL now holds a different repository that this host may use,
    /// as when the user has replaced it on purpose with `pgquiet init`.
    pub(crate) fn identify_again(&self) -> bool {
        let objects = || self.state().found.as_ref().map(|found| found.objects.clone());
        let before = objects();
        self.is_remembered() && self.identify().is_ok() && objects() != before
    }

    /// Records on this host the id of the repository that is at the location now. The repository may only
    /// just have been given that id.
    pub(crate) fn accept(&self) -> Result<()> {
        let records = IdRecords::list(self)?;
        let (known, was_starting_afresh) = {
            let mut state = self.state();
            (state.known.clone(), std::mem::take(&mut state.is_starting_afresh))
        };
        match Vec::from_iter(records.ids()) {
            ids if !ids.is_empty() => known.remember(&ids),
            _ if was_starting_afresh => known.forget(),
            _ => return Err(self.gone_meanwhile()),
        }
        self.note_found(&records)
    }

    /// Checks that the repository at the location matches every repository id that this host has recorded for
    /// that location.
    fn identify(&self) -> Result<()> {
        let (known, is_starting_afresh) = {
            let state = self.state();
            (state.known.clone(), state.is_starting_afresh)
        };
        // Read the host's records of the repository's id before the repository's own id. A concurrent process
        // that creates the repository writes them in the opposite order, so the host can never seem to know
        // an id that the repository lacks.
        let remembered = if is_starting_afresh { Vec::new() } else { known.read() };
        let records = IdRecords::list(&*self.store)?;
        let (ids, init_at) = (Vec::from_iter(records.ids()), records.last_init_at(&known.keys()));
        // Both the host and a server's data directory remember which repository belongs at a path. A data
        // directory that was copied from another machine may remember that machine's repository. So the data
        // directory is overruled if this host has known the present repository for longer.
        let own = remembered
            .iter()
            .filter(|it| !it.is_in_data_directory && ids.contains(&&*it.record.id));
        let own_since = own.map(|it| it.record.since).min();
        let is_satisfied =
            |KnownRepository { record, is_in_data_directory, .. }: &KnownRepository| {
                ids.contains(&&*record.id)
                || init_at.is_some_and(|at| at > record.since)
                || (*is_in_data_directory && own_since.is_some_and(|since| since < record.since))
                // Also accept a repository that `pgquiet copy` filled from the expected one. After a
                // disaster, a server may be restored from that second repository and must then archive its
                // WAL there.
                || (*is_in_data_directory && records.copied_from().any(|id| id == record.id))
            };
        if let Some(KnownRepository { record, file, .. }) =
            remembered.iter().find(|known| !is_satisfied(known))
        {
            let problem = match !ids.is_empty() || self.store.has(HEADER)? {
                true => "another repository has taken its place",
                false => "the repository has vanished",
            };
            let since = record.since.strftime("%F %T UTC");
            return Err(self.wrong(format!("{problem} (the file {file:?} records which repository this location has held since {since})")));
        }
        if !ids.is_empty() && !is_starting_afresh {
            known.remember(&ids);
        }
        self.note_found(&records)
    }

    fn note_found(&self, records: &IdRecords) -> Result<()> {
        let names: Vec<_> = records.ids().into_iter().flat_map(names_of).collect();
        let has_both_id_records = !names.is_empty() && names.iter().all(|name| records.has(name));
        let objects = match names.is_empty() {
            false => names,
            // A repository that has no id yet is recognized by the existence of its header object instead,
            // since a command that only reads cannot give it an id.
            true if self.store.has(HEADER)? => vec![HEADER.into()],
            true => return Ok(()),
        };
        let found = Found { objects, has_both_id_records, checked_at: Some(Instant::now()) };
        self.state().found = Some(found);
        Ok(())
    }

    fn identify_once(&self) -> Result<()> {
        if self.state().found.is_some() { Ok(()) } else { self.identify() }
    }

    /// Returns the store without the checks that follow an answer, for a caller that has other evidence that
    /// the repository is still there.
    pub(super) fn identified(&self) -> Result<&dyn Store> {
        self.identify_once().map(|()| &*self.store)
    }

    fn check(&self) -> Result<()> {
        let Some(Found { objects, .. }) = self.state().found.clone() else { return Ok(()) };
        let (began, mut is_there) = (Instant::now(), false);
        for name in &objects {
            is_there = is_there || self.store.has(name)?;
        }
        self.state().found.iter_mut().for_each(|it| it.checked_at = is_there.then_some(began));
        if is_there { Ok(()) } else { Err(self.gone_meanwhile()) }
    }

    fn check_if_due(&self) -> Result<()> {
        let checked_at = self.state().found.as_ref().map(|found| found.checked_at);
        match checked_at {
            None => self.identify(),
            Some(Some(at)) if self.store.is_remote() && at.elapsed() < REMOTE_CHECK_INTERVAL => {
                Ok(())
            }
            Some(_) => self.check(),
        }
    }

    /// Returns `outcome` only if the repository is still at its location. Had its filesystem been unmounted,
    /// a write could succeed in the wrong place, and every file would be "not found". Other errors mislead
    /// nobody, and are returned unchecked.
    fn checked_after<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if !error.is_not_found() => Err(error),
            outcome => self.check().and(outcome),
        }
    }

    fn gone_meanwhile(&self) -> Error {
        self.wrong(
            "the repository has vanished, or another has taken its place, while this command ran"
                .into(),
        )
    }

    fn wrong(&self, problem: String) -> Error {
        let (location, cause) = (self.store.location(), io::Error::other(WrongRepository(problem)));
        Error { action: "use the repository at", location, cause, hint: Some(HINT) }
    }
}

impl Store for CheckedStore {
    fn location(&self) -> String {
        self.store.location()
    }

    fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    fn is_empty(&self) -> Result<bool> {
        self.identify_once()?;
        self.checked_after(self.store.is_empty())
    }

    fn clone_alignment(&self) -> u32 {
        self.store.clone_alignment()
    }

    fn create(&self, name: &str, window: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        self.check_if_due()?;
        let upload = self.store.create(name, window).or_else(|it| self.checked_after(Err(it)))?;
        Ok(Box::new(CheckedUpload { upload, store: self.clone() }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        self.identify_once()?;
        match self.store.open(name) {
            Ok(object) if self.store.is_remote() => Ok(object),
            outcome => self.checked_after(outcome),
        }
    }

    fn fetch(&self, name: &str) -> Result<Box<dyn Object>> {
        self.identified()?.fetch(name).or_else(|error| self.checked_after(Err(error)))
    }

    fn has(&self, name: &str) -> Result<bool> {
        self.identify_once()?;
        let is_there = self.store.has(name)?;
        if is_there { self.check_if_due() } else { self.check() }.map(|()| is_there)
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        self.identify_once()?;
        let listed = self.store.list(prefix)?;
        if listed.is_empty() { self.check() } else { self.check_if_due() }.map(|()| listed)
    }

    fn bucket(&self) -> Option<Bucket> {
        self.store.bucket()
    }

    fn conditional_writes(&self) -> Result<ConditionalWrites> {
        self.store.conditional_writes()
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.check_if_due()?;
        self.store.delete(name)
    }

    fn make_durable(&self, prefix: &str) -> Result<()> {
        self.store.make_durable(prefix)?;
        self.check_if_due()
    }

    fn remove_empty_prefix(&self, prefix: &str) {
        if self.check_if_due().is_ok() {
            self.store.remove_empty_prefix(prefix);
        }
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        self.check_if_due()?;
        self.store.discard_abandoned_uploads()
    }
}

struct CheckedUpload {
    upload: Box<dyn Upload>,
    store: CheckedStore,
}

impl Upload for CheckedUpload {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.upload.append(bytes)
    }

    fn send_ahead(&mut self) -> Result<()> {
        self.upload.send_ahead()
    }

    fn finish(self: Box<Self>) -> Result<bool> {
        self.store.check_if_due()?;
        self.store.checked_after(self.upload.finish())
    }

    fn finish_replacing(self: Box<Self>) -> Result<()> {
        self.store.check_if_due()?;
        self.store.checked_after(self.upload.finish_replacing())
    }
}
