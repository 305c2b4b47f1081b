//! A repository's store, together with the keys that encrypt what goes into it.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use store::Store;

use super::checked_store::CheckedStore;
use super::findings::Findings;
use super::groups::RebuiltPacks;
use super::second::Second;
use super::snapshot::Snapshot;
use crate::crypto::keys::{Keyring, Keys};
use crate::format::v1::Cache;
use crate::{Format, Result};

const MAX_REQUESTS_AT_ONCE: usize = 16;
/// How often a writer looks for newer encryption keys. Each look is a list request, which object stores
/// charge for.
const KEYS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Objects {
    pub checked: CheckedStore,
    pub(super) snapshot: Option<Snapshot>,
    cache: OnceLock<Cache>,
    /// The repository's location, spelled the same from any working directory.
    pub place: String,
    pub keyring: Keyring,
    /// `None` until the keys have been looked for, and `Some(None)` if the repository is not encrypted.
    keys: Arc<Mutex<Option<Option<Arc<Keys>>>>>,
    keys_checked_at: Mutex<Instant>,
    /// The repository's format, once it has been found out.
    format: Arc<Mutex<Option<Format>>>,
    pub findings: Arc<Findings>,
    pub(super) rebuilt: Arc<RebuiltPacks>,
    pub(super) is_append_only: Arc<AtomicBool>,
    pub second: Option<Arc<Second>>,
    /// The earlier time as of which the store is read.
    pub as_of: Option<jiff::Timestamp>,
}

impl Deref for Objects {
    type Target = dyn Store;

    fn deref(&self) -> &Self::Target {
        match &self.snapshot {
            Some(snapshot) => snapshot,
            None => &self.checked,
        }
    }
}

impl Objects {
    pub fn new(store: Box<dyn Store>, place: String, keyring: Keyring) -> Self {
        let (checked, keys_checked_at) = (CheckedStore::new(store), Mutex::new(Instant::now()));
        let (snapshot, cache, keys, format, findings, rebuilt) = Default::default();
        Objects {
            checked,
            snapshot,
            cache,
            place,
            keyring,
            keys,
            keys_checked_at,
            format,
            findings,
            rebuilt,
            is_append_only: Arc::default(),
            second: None,
            as_of: None,
        }
    }

    /// Another handle on the same store and keys, with a new snapshot or with none.
    pub fn reopened(&self, as_snapshot: bool) -> Self {
        Objects {
            checked: self.checked.clone(),
            snapshot: as_snapshot.then(|| Snapshot::new(self.checked.clone())),
            cache: OnceLock::new(),
            place: self.place.clone(),
            keyring: self.keyring.clone(),
            keys: Arc::clone(&self.keys),
            keys_checked_at: Mutex::new(*self.keys_checked_at()),
            format: Arc::clone(&self.format),
            findings: Arc::clone(&self.findings),
            rebuilt: Arc::clone(&self.rebuilt),
            is_append_only: Arc::clone(&self.is_append_only),
            second: self.second.clone(),
            as_of: self.as_of,
        }
    }

    /// Another handle on the same store and keys, which notes what it finds in `findings`.
    pub fn with_findings(&self, findings: Findings) -> Self {
        Objects { findings: Arc::new(findings), ..self.reopened(false) }
    }

    pub fn is_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// The cache, as it was when this handle first needed it.
    pub fn cache(&self) -> &Cache {
        self.cache.get_or_init(|| self.read_cache())
    }

    /// The repository's keys, or `None` if it is not encrypted.
    pub fn keys(&self) -> Result<Option<Arc<Keys>>> {
        let mut known = self.keys.lock().expect("poisoned mutex");
        if known.is_none() {
            *known = Some(Keys::load(&**self, &self.place, &self.keyring)?.map(Arc::new));
        }
        let keys = known.clone().flatten();
        if let Some(snapshot) = &self.snapshot {
            snapshot.set_wants_wal_data(keys.as_ref().is_none_or(|keys| keys.can_unwrap()));
        }
        Ok(keys)
    }

    /// Returns the encryption keys for a new object. A long-running writer first checks whether `pgquiet keys
    /// set` has changed them, so that a user whose public key was removed cannot read what is stored
    /// afterwards.
    pub fn sealing_keys(&self) -> Result<Option<Arc<Keys>>> {
        match self.keys()? {
            Some(keys) if self.keys_checked_at().elapsed() >= KEYS_CHECK_INTERVAL => {
                self.newest_keys(keys).map(Some)
            }
            keys => Ok(keys),
        }
    }

    fn keys_checked_at(&self) -> MutexGuard<'_, Instant> {
        self.keys_checked_at.lock().expect("poisoned mutex")
    }

    /// Returns the repository's current encryption keys: `known`, unless `pgquiet keys set` has replaced
    /// them.
    pub fn newest_keys(&self, known: Arc<Keys>) -> Result<Arc<Keys>> {
        let began = Instant::now();
        let newer = known.successor(&self.checked, &self.keyring)?.map(Arc::new);
        if newer.is_some() {
            *self.keys.lock().expect("poisoned mutex") = Some(newer.clone());
        }
        *self.keys_checked_at() = began;
        Ok(newer.unwrap_or(known))
    }

    pub fn known_format(&self) -> MutexGuard<'_, Option<Format>> {
        self.format.lock().expect("poisoned mutex")
    }

    pub fn forget_keys(&self) {
        *self.keys.lock().expect("poisoned mutex") = None;
    }

    /// Applies `step` to each item, and returns the results in order. In object storage several steps run at
    /// once.
    pub fn each<I: Sync, T: Send>(&self, items: &[I], step: impl Fn(&I) -> T + Sync) -> Vec<T> {
        if !self.is_remote() || items.len() < 2 {
            return items.iter().map(step).collect();
        }
        std::thread::scope(|scope| {
            let shares = items.chunks(items.len().div_ceil(MAX_REQUESTS_AT_ONCE));
            let threads: Vec<_> = shares
                .map(|share| scope.spawn(|| share.iter().map(&step).collect::<Vec<_>>()))
                .collect();
            threads.into_iter().flat_map(quietio::join).collect()
        })
    }
}
