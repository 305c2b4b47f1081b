//! The handle of an open repository.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use quietio::{Observer, Reader};
use store::{AsOf, FolderStore, Store};

use crate::error::split_damage;
use crate::storage::findings::Findings;
use crate::storage::objects::Objects;
use crate::storage::pack_cache::{Pack, PackCache, SmallFrames};
use crate::storage::second::Second;
use crate::{Error, Keyring, KnownRepositories, PackId, Result};

/// The objects that are read as they are now even as of an earlier time, in a store without versions. Expiry and a change of
/// keys replace them with later ones, and of those that are there, the first to have been stored counts.
fn is_replaced_by_later_objects(name: &str) -> bool {
    ["groups", "ids", "keys", "packs", "parity", "repository"]
        .contains(&name.split('/').next().unwrap_or_default())
}

pub struct Repository {
    pub(crate) store: Arc<Objects>,
    folder: Option<PathBuf>,
    pub(crate) packs: PackCache,
    pub(crate) small_frames: SmallFrames,
    pub(crate) second: Option<Box<Repository>>,
}

impl Repository {
    /// A repository in a local folder. This reads and writes nothing yet.
    pub fn in_folder(folder: PathBuf, reader: Reader, keyring: Keyring) -> Self {
        let whole: PathBuf =
            std::path::absolute(&folder).unwrap_or(folder.clone()).components().collect();
        let store = Box::new(FolderStore::new(folder.clone(), reader));
        Repository::new(Objects::new(store, format!("{whole:?}"), keyring), Some(folder))
    }

    pub fn in_store(store: Box<dyn Store>, keyring: Keyring) -> Self {
        let place = store.location();
        Repository::new(Objects::new(store, place, keyring), None)
    }

    fn new(store: Objects, folder: Option<PathBuf>) -> Self {
        let (packs, small_frames) = (PackCache::default(), SmallFrames::default());
        let second = store
            .second
            .as_ref()
            .map(|it| Box::new(Repository::new(it.store.reopened(false), None)));
        Repository { store: Arc::new(store), folder, packs, small_frames, second }
    }

    /// A handle for reporting on the repository with few requests. In object storage it lists each name only
    /// once, and so sees no later change, and it takes records from the cache. Nothing may be verified, deleted
    /// or restored on its word.
    pub fn snapshot(&self) -> Repository {
        Repository::new(self.store.reopened(self.store.is_remote()), self.folder.clone())
    }

    /// A handle that reads the repository as it was at `time`, and cannot write. Also returns whether it reads a bucket's
    /// earlier versions, without which it only leaves out what has been added since.
    pub fn at_earlier_time(&self, time: Timestamp) -> Result<(Repository, bool)> {
        let store = self.store_without_later_objects(time).with_earlier_versions()?;
        let reads_versions = store.reads_versions();
        let earlier = self.reading(store, time);
        if earlier.store.list("generations")?.is_empty() && earlier.backup_ids()?.is_empty() {
            let hint = "check --repo and --as-of; only an S3 bucket that keeps versions still has what has been deleted";
            return Err(Error::refused(
                format!("{} has no repository from before {time}", self.location()),
                hint,
            ));
        }
        Ok((earlier, reads_versions))
    }

    /// A handle that sees only what the repository has now and had at `time` already, and cannot write.
    pub fn without_later_objects(&self, time: Timestamp) -> Repository {
        self.reading(self.store_without_later_objects(time), time)
    }

    fn store_without_later_objects(&self, time: Timestamp) -> AsOf {
        AsOf::without_later_objects(
            Arc::new(self.store.checked.clone()),
            time,
            is_replaced_by_later_objects,
        )
    }

    fn reading(&self, store: AsOf, time: Timestamp) -> Repository {
        let mut objects =
            Objects::new(Box::new(store), self.location(), self.store.keyring.clone());
        objects.as_of = Some(time);
        Repository::new(objects, self.folder.clone())
    }

    pub fn as_of(&self) -> Option<Timestamp> {
        self.store.as_of
    }

    /// Makes readers take from `second` what this repository lacks or has damaged. One must be a copy of the other.
    pub fn with_second(
        self,
        second: Repository,
        observer: Arc<dyn Observer + Send>,
    ) -> Result<Self> {
        if !self.is_related_to(&second)? {
            return Err(Error::refused(
                format!(
                    "`pgquiet copy` has filled neither of {} and {} from the other",
                    self.location(),
                    second.location()
                ),
                "check both locations; to restore from the second alone, give it as --repo",
            ));
        }
        let mut store = self.store.reopened(false);
        store.second =
            Some(Arc::new(Second { store: second.store, observer, has_supplied: false.into() }));
        Ok(Repository::new(store, self.folder))
    }

    /// Whether anything has been taken from a second repository so far.
    pub fn has_used_second(&self) -> bool {
        self.store
            .second
            .as_ref()
            .is_some_and(|it| it.has_supplied.load(std::sync::atomic::Ordering::Relaxed))
    }

    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    pub fn is_snapshot(&self) -> bool {
        self.store.is_snapshot()
    }

    /// A handle that asks the store every time, even if this one is a snapshot.
    pub fn live(&self) -> Repository {
        Repository::new(self.store.reopened(false), self.folder.clone())
    }

    /// Makes readers warn `observer` of each damaged object that its parity heals.
    pub fn observed_by(self, observer: Arc<dyn Observer + Send>) -> Self {
        Repository::new(self.store.with_findings(Findings::reported_to(observer)), self.folder)
    }

    /// A handle whose readers check parity too, and collect what they find for [`crate::mend::mend`].
    pub fn for_examination(&self) -> Repository {
        Repository::new(self.store.with_findings(Findings::of_examination()), self.folder.clone())
    }

    /// Makes every operation fail unless the repository's path or URL still holds the same repository that
    /// this host used before.
    pub fn known_to(self, known: KnownRepositories) -> Self {
        self.store.checked.set_known(known);
        self
    }

    pub(crate) fn store(&self) -> &Arc<Objects> {
        &self.store
    }

    /// The size at which a backup closes a pack file and starts the next. A backup holds that much parity
    /// in memory, and needs some dozens of packs to fill a parity group. In object storage, each file is also sent
    /// from memory in one request.
    pub fn usual_pack_bytes(&self) -> u64 {
        if self.store.is_remote() { 16 << 20 } else { 32 << 20 }
    }

    /// How many bytes of pack files a writer may be uploading while it fills the next.
    pub(crate) fn bytes_in_flight(&self) -> u64 {
        if self.store.is_remote() { 96 << 20 } else { 0 }
    }

    /// Returns the newer revision of the pack file, if expiry has rewritten `pack` since it was opened.
    /// Readers in object storage need this, since a deleted file stays readable only in a local folder,
    /// through its open file descriptor. Otherwise returns the second repository's pack, if there is one.
    pub(crate) fn successor(&self, pack: &Pack) -> Result<Option<Arc<Pack>>> {
        if let Some(second) = self.second.as_ref().filter(|it| pack.object.is_in(&it.store)) {
            return second.successor(pack);
        }
        self.packs.forget(pack);
        match split_damage(self.packs.get(self.store(), pack.name.id))? {
            Ok(newer) if newer.name > pack.name => Ok(Some(newer)),
            _ => self.pack_of_second(pack.name.id),
        }
    }

    fn pack_of_second(&self, id: PackId) -> Result<Option<Arc<Pack>>> {
        let Some((repository, second)) = self.second.as_ref().zip(self.store.second.as_ref())
        else {
            return Ok(None);
        };
        Ok(split_damage(repository.pack(id))?.ok().inspect(|_| second.note(&id.to_string())))
    }

    pub(crate) fn pack(&self, id: PackId) -> Result<Arc<Pack>> {
        match self.packs.get(self.store(), id) {
            Err(error) if error.is_damage() => self.pack_of_second(id)?.ok_or(error),
            pack => pack,
        }
    }

    /// The repository's location for messages. It is the same from any working directory, and holds no
    /// secret.
    pub fn location(&self) -> String {
        self.store.place.clone()
    }

    /// The repository's folder, or `None` in object storage.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Resolves a path from the repository's records, which may be relative to the repository's folder.
    pub fn locate(&self, recorded: &Path) -> PathBuf {
        self.folder().unwrap_or(Path::new("")).join(recorded)
    }
}
