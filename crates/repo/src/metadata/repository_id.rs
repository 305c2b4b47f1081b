//! Which repository a location holds.
//!
//! An empty mount point looks like a place for a new repository, and WAL stored there is hidden
//! once the filesystem is back. So each repository has a random id, and a host remembers the id
//! that it found at each location. [`CheckedStore`] compares the two before its first request, and
//! then keeps checking that the repository is still there.
//!
//! That check reads only the names under `ids/`. It therefore needs no
//! key, and damage to a record's bytes cannot lock anybody out.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::envelope::Empty;
use crate::format::v1::{IdRecord, Secret};
use crate::storage::id_records::{COPY_OF, ID_BYTES, IDS, INIT, IdRecords, names_of};
use crate::{Damage, Error, Repository, Result, StateFolder, split_damage};

/// What [`Repository::init_plain`] did.
#[derive(Debug)]
pub enum Initialized {
    Created,
    Accepted,
    /// `pgquiet init` found a repository at the given path or URL, but could not write to it. Only this
    /// user's state files record that it is the right one, so other users and hosts that knew a different
    /// repository there will still refuse it.
    AcceptedForThisUser(Error),
}

/// How a repository came to be.
pub struct Provenance {
    /// When the repository got its id. `None` if it has none yet.
    pub created_at: Option<Timestamp>,
    /// Whether `pgquiet copy` has copied backups into the repository.
    pub is_copy: bool,
}

impl Repository {
    /// Turns off, for `pgquiet init`, the check that the path or URL still holds the repository that this
    /// host used before. The first write then notes in the repository that the change is intended, so that
    /// other hosts and users stop refusing it too.
    pub fn start_afresh(&self) {
        self.store.checked.start_afresh();
    }

    /// Also checks the repository's id against the repository ids that are recorded in a server's data
    /// directory, which the server's standbys and restored copies inherit.
    pub fn consult_data_directory(&self, directory: &std::path::Path, may_write: bool) {
        let folder = StateFolder::DataDirectory { path: directory.into(), may_write };
        self.store.checked.add_folder(folder);
    }

    /// Whether this host has used a repository at the location before, which shows that the location is not a
    /// typing mistake.
    pub fn is_known_here(&self) -> bool {
        self.store.checked.is_remembered()
    }

    /// Switches to a repository that `pgquiet init` has put in this one's place, and returns whether there is
    /// one. The caller must then discard all that it knows of the old repository.
    pub fn switch_to_replacement(&self) -> bool {
        let is_replaced = self.store.checked.identify_again();
        if is_replaced {
            self.store.forget_keys();
            *self.store.known_format() = None;
        }
        is_replaced
    }

    /// Creates a repository without encryption. If the path or URL already holds a repository, records that
    /// one as the repository which hosts should expect there.
    pub fn init_plain(&self) -> Result<Initialized> {
        self.start_afresh();
        match self.check_header() {
            Err(Error::Absent(_)) => return self.ensure_header().map(|()| Initialized::Created),
            found => drop(found?),
        }
        match self.ensure_id() {
            Err(error @ Error::Store(_)) if !error.is_wrong_repository() => {
                self.store.checked.accept()?;
                Ok(Initialized::AcceptedForThisUser(error))
            }
            outcome => outcome.map(|()| Initialized::Accepted),
        }
    }

    /// Gives the repository an id if it has none, and writes a lost copy of the id again.
    pub(crate) fn ensure_id(&self) -> Result<()> {
        let (store, checked) = (self.store(), &self.store.checked);
        if checked.has_both_id_records()? {
            return Ok(());
        }
        let records = IdRecords::list(checked)?;
        let new = hex::encode(&Secret::generate().0[..ID_BYTES]);
        let ids = Some(records.ids()).filter(|ids| !ids.is_empty()).unwrap_or([&*new].into());
        let created_at = Some(self.created_at(&records)?.unwrap_or_else(Timestamp::now));
        for name in ids.into_iter().flat_map(names_of).filter(|name| !records.has(name)) {
            store.put_record(&name, &IdRecord { created_at })?;
        }
        let now = Timestamp::now().as_nanosecond();
        for key in checked.keys_to_init() {
            store.put_marker(&format!("{IDS}/{INIT}{key}-{now}"))?;
        }
        Ok(checked.accept()?)
    }

    /// Records that this repository was copied from `source`. A server that archived to `source` and is
    /// restored from this copy may then archive to the copy, instead of refusing it as the wrong repository.
    pub(crate) fn record_copy_of(&self, source: &Repository) -> Result<()> {
        let (theirs, ours) = (IdRecords::list(&**source.store)?, IdRecords::list(&**self.store)?);
        for id in theirs.ids().into_iter().chain(theirs.copied_from()) {
            let name = format!("{IDS}/{COPY_OF}{id}");
            if !ours.has(&name) {
                self.store.put_marker(&name)?;
            }
        }
        Ok(())
    }

    /// Whether one repository is a copy of the other, or both are copies of a third.
    pub(crate) fn is_related_to(&self, other: &Repository) -> Result<bool> {
        let (ours, theirs) = (IdRecords::list(&**self.store)?, IdRecords::list(&**other.store)?);
        if ours.ids().is_empty() || theirs.ids().is_empty() {
            // A repository of the first release has no id until a later one writes to it.
            for repository in [self, other] {
                drop(split_damage(repository.check_header())?);
            }
            let (ours, theirs) = (self.clusters()?, other.clusters()?);
            return Ok(ours.iter().any(|(number, cluster)| theirs.get(number) == Some(cluster)));
        }
        let known = BTreeSet::from_iter(ours.ids().into_iter().chain(ours.copied_from()));
        Ok(theirs.ids().into_iter().chain(theirs.copied_from()).any(|id| known.contains(id)))
    }

    pub fn provenance(&self) -> Result<Provenance> {
        let records = IdRecords::list(&**self.store)?;
        let is_copy = records.copied_from().next().is_some();
        Ok(Provenance { created_at: self.created_at(&records)?, is_copy })
    }

    fn created_at(&self, records: &IdRecords) -> Result<Option<Timestamp>> {
        let name = records.ids().into_iter().flat_map(names_of).find(|name| records.has(name));
        let record = name.map(|name| self.store.undamaged_record::<IdRecord>(&name)).transpose()?;
        Ok(record.flatten().and_then(|record| record.created_at))
    }

    pub(crate) fn damaged_id_records(&self) -> Result<Vec<Damage>> {
        let records = IdRecords::list(&**self.store)?;
        let mut names: BTreeSet<_> = records.0.iter().map(|name| format!("{IDS}/{name}")).collect();
        names.extend(records.ids().into_iter().flat_map(names_of));
        let read = |name: &String| split_damage(self.store.required_record::<Empty>(name));
        names.iter().filter_map(|name| read(name).map(Result::err).transpose()).collect()
    }
}
