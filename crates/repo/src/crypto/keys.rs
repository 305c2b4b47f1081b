//! An encrypted repository's keys.
//!
//! The keys for data are encrypted to a key pair of the repository's own, and only that pair is encrypted to
//! the users' public keys (the recipients). So changing the recipients rewrites one record. The change also
//! begins a new pair, so that a recipient who has been removed cannot read what is stored afterwards.

use std::path::PathBuf;
use std::sync::Arc;

use age::pq;
use age::secrecy::ExposeSecret;
use quietio::Digest;
use serde::Serialize;
use store::Store;

use super::current_keys::{KEYS, numbers, read_current_record};
use super::key_files::{Identity, Recipient};
use crate::error::split_damage;
use crate::format::v1::{FrameKey, Hex, HostKey, KeysRecord, PrivateKeys, Secret, SharedKeys};
use crate::storage::id_records::HEADER;
use crate::{Damage, Error, Result, envelope};

/// Where a command looks for the keys of an encrypted repository.
#[derive(Debug, Clone, Default)]
pub struct Keyring {
    pub identity: Option<PathBuf>,
    pub host_key: Option<PathBuf>,
    /// The folders to search for a host key, the file that decrypts a repository's metadata. A new host key
    /// is written into the first folder.
    pub folders: Vec<PathBuf>,
    /// Whether a private key (--identity) that does not fit this repository is ignored, as in `pgquiet copy`,
    /// where it may be meant for the other repository.
    pub may_not_fit: bool,
}

pub(crate) struct Keys {
    pub metadata: Secret,
    pub id: String,
    pub number: u32,
    pub shared: SharedKeys,
    public_key: pq::Recipient,
    /// The repository's private keys, in the order of the public keys' fingerprints. Empty if this process
    /// has only a host key, which decrypts metadata and no data.
    pub identities: Vec<Arc<pq::Identity>>,
    /// Damage to one of the two stored copies of the repository's encryption keys, if the other copy was
    /// used.
    pub damage: Vec<Damage>,
    /// The later records, which an unfinished `pgquiet keys set` or a forger has left.
    pub ignored: Vec<String>,
}

/// One numbered version of the repository's encryption keys, as it is stored.
pub(crate) struct StoredKeys {
    pub number: u32,
    pub record: KeysRecord,
    /// The encryption keys are stored twice. If one copy is damaged or missing, this says how.
    pub damage: Vec<Damage>,
    /// The numbers of the records that were stored later, and do not count.
    pub others: Vec<u32>,
}

impl StoredKeys {
    pub fn new(number: u32, record: KeysRecord) -> Self {
        StoredKeys { number, record, damage: Vec::new(), others: Vec::new() }
    }
}

pub(crate) fn names_of(number: u32) -> [String; 2] {
    [format!("{KEYS}/{number:04}"), format!("{KEYS}/{number:04}.spare")]
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("encryption keys can always be encoded as JSON")
}

/// Reads the record of the repository's encryption keys from either of its two copies, and also returns any
/// damage to the other.
pub(crate) fn read_record(store: &dyn Store, number: u32) -> Result<StoredKeys> {
    let (mut found, mut damage) = (None, Vec::new());
    for name in names_of(number) {
        match split_damage(envelope::get_plain(store, &name))? {
            Ok(Some(record)) => found = found.or(Some(record)),
            Ok(None) => damage.push(Damage::new(name, "is missing")),
            Err(problem) => damage.push(problem),
        }
    }
    let hint = "nothing can be decrypted without the keys; restore the folder keys/ from a copy of the repository";
    let record = found.ok_or_else(|| {
        let problem =
            format!("the repository's encryption keys cannot be read: {}, and its spare copy is damaged too", damage[0]);
        Error::refused(problem, hint)
    })?;
    Ok(StoredKeys { number, record, damage, others: Vec::new() })
}

/// Makes a record of encryption keys with a new key pair, and also returns its private keys.
pub(crate) fn make_record(
    id: &str,
    number: u32,
    metadata_key: &Secret,
    earlier: &[Arc<pq::Identity>],
    recipients: &[Recipient],
) -> (KeysRecord, PrivateKeys) {
    let newest = pq::Identity::generate();
    let all = || earlier.iter().map(Arc::as_ref).chain([&newest]);
    let identities = all().map(|it| it.to_string().expose_secret().to_owned()).collect();
    let private = PrivateKeys { metadata_key: metadata_key.clone(), identities };
    let wrapped: Vec<_> =
        recipients.iter().map(|recipient| Hex(recipient.encrypt(&json(&private)))).collect();
    let shared = SharedKeys {
        wrapped: Digest::of(&json(&wrapped)),
        public_key: newest.to_public().to_string(),
        fingerprints: all().map(|it| Digest::of(it.to_public().to_string().as_bytes())).collect(),
        recipients: recipients.iter().map(ToString::to_string).collect(),
    };
    let sealed = Hex(metadata_key.seal_metadata(&names_of(number)[0], json(&shared)));
    (KeysRecord { id: id.into(), wrapped, sealed }, private)
}

/// Whether the repository had its header, unencrypted, before anybody added keys. It cannot be encrypted in place.
fn was_plain_before_keys(store: &dyn Store) -> Result<bool> {
    let header_at = store.open(HEADER).ok().and_then(|it| it.stored_at());
    let is_first =
        header_at.zip(numbers(store)?.first()).is_some_and(|(header_at, keys)| header_at <= keys.1);
    Ok(is_first
        && envelope::get_plain::<envelope::Empty>(store, HEADER).is_ok_and(|it| it.is_some()))
}

impl Keys {
    /// Reads the repository's keys, or returns `None` if it is not encrypted. `place` is the repository's
    /// location as it is written in host key files.
    pub fn load(store: &dyn Store, place: &str, keyring: &Keyring) -> Result<Option<Self>> {
        let loaded = read_current_record(store, 0).and_then(|stored| {
            let Some(stored) = stored else { return Ok(None) };
            let (others, record) = (stored.others.clone(), (stored.number, stored.record.clone()));
            let proven =
                others.iter().filter_map(|&it| Keys::proven_successor(store, it, &record, keyring));
            let mut keys = proven
                .max_by_key(|it| it.number)
                .map_or_else(|| Keys::of_record(stored, place, keyring), Ok)?;
            keys.ignored = others
                .into_iter()
                .filter(|&it| it > keys.number)
                .map(|it| names_of(it)[0].clone())
                .collect();
            Ok(Some(keys))
        });
        match loaded {
            Ok(None) => keyring.allow_plain(place).map(|()| None),
            Err(error) if !matches!(error, Error::Store(_)) && was_plain_before_keys(store)? => {
                keyring.allow_plain(place).map(|()| None)
            }
            loaded => loaded,
        }
    }

    /// Opens the record `number` if it has all the private keys of the `current` record, which no forger can know. `pgquiet
    /// keys set` has then stored it, and was stopped before it deleted the other.
    fn proven_successor(
        store: &dyn Store,
        number: u32,
        current: &(u32, KeysRecord),
        keyring: &Keyring,
    ) -> Option<Self> {
        let stored = read_record(store, number).ok().filter(|_| number > current.0)?;
        let private = keyring.unwrap(&stored.record).ok()??;
        let earlier = Keys::open(
            StoredKeys::new(current.0, current.1.clone()),
            private.metadata_key.clone(),
            None,
        )
        .ok()?;
        let keys = Keys::open(stored, private.metadata_key.clone(), Some(private)).ok()?;
        let known = Vec::from_iter(
            keys.identities.iter().map(|it| Digest::of(it.to_public().to_string().as_bytes())),
        );
        (known == keys.shared.fingerprints && known.starts_with(&earlier.shared.fingerprints))
            .then_some(keys)
    }

    fn of_record(stored: StoredKeys, place: &str, keyring: &Keyring) -> Result<Self> {
        let private = keyring.unwrap(&stored.record)?;
        let host_key = keyring.host_key_for(&stored.record.id, place)?;
        let metadata = host_key.or(private.as_ref().map(|it| it.metadata_key.clone())).ok_or_else(|| {
            let hint = "give a private key with --identity, or with --host-key the key file that `pgquiet init` wrote; `pgquiet keys export` writes another such file";
            Error::refused("the repository is encrypted, and this user has no key for it", hint)
        })?;
        Keys::open(stored, metadata, private)
    }

    /// Reads the repository's newer encryption keys, if `pgquiet keys set` has changed who may decrypt since
    /// these keys were read. The key for metadata never changes, so a process whose private key was removed
    /// can still read metadata, but no new data.
    pub fn successor(&self, store: &dyn Store, keyring: &Keyring) -> Result<Option<Self>> {
        let Some(stored) = read_current_record(store, self.number)? else {
            return Ok(None);
        };
        let private = keyring.unwrap(&stored.record).unwrap_or_default();
        let mut newer = Keys::open(stored, self.metadata.clone(), private)?;
        if newer.identities.is_empty() {
            newer.identities.clone_from(&self.identities);
        }
        Ok(Some(newer))
    }

    pub fn open(
        stored: StoredKeys,
        metadata: Secret,
        private: Option<PrivateKeys>,
    ) -> Result<Self> {
        let StoredKeys { number, record, damage, .. } = stored;
        let open = || {
            let shared = metadata.open_metadata(&names_of(number)[0], &record.sealed.0)?;
            let shared: SharedKeys = serde_json::from_slice(&shared).ok()?;
            (shared.wrapped == Digest::of(&json(&record.wrapped))).then_some(())?;
            let identities = private.iter().flat_map(|private| &private.identities);
            let identities = identities.map(|it| it.parse().ok().map(Arc::new));
            let identities = identities.collect::<Option<_>>()?;
            Some((shared.public_key.parse().ok()?, shared, identities))
        };
        let (public_key, shared, identities) = open().ok_or_else(|| {
            let problem = format!("cannot decrypt the repository's keys: {} was not sealed with this host key, the key file that should decrypt the repository's metadata", names_of(number)[0]);
            Error::refused(problem, "check that the host key file is the one made for this repository; if it is, somebody has replaced the repository's keys")
        })?;
        Ok(Keys {
            metadata,
            id: record.id,
            number,
            shared,
            public_key,
            identities,
            damage,
            ignored: Vec::new(),
        })
    }

    pub fn can_unwrap(&self) -> bool {
        self.identities.len() == self.shared.fingerprints.len()
    }

    /// Whether this process should try to decrypt `key`, which is itself the key to some stored data. False
    /// if the process lacks the private key that `key` was encrypted to. A process with all of the
    /// repository's private keys always tries, so that a `key` that matches none is reported as an error.
    pub fn should_unwrap(&self, key: &FrameKey) -> bool {
        let FrameKey::Wrapped { to, .. } = key else { return true };
        self.can_unwrap()
            || self.shared.fingerprints.iter().take(self.identities.len()).any(|it| it == to)
    }

    pub fn wrap(&self, secret: &Secret) -> FrameKey {
        let bytes = age::encrypt(&self.public_key, &secret.0)
            .expect("encrypting into a memory buffer cannot fail");
        FrameKey::Wrapped { to: Digest::of(self.shared.public_key.as_bytes()), bytes }
    }

    pub fn unwrap(&self, key: &FrameKey) -> Option<Secret> {
        match key {
            FrameKey::Open(secret) => Some(secret.clone()),
            FrameKey::Wrapped { to, bytes } => {
                let position = self.shared.fingerprints.iter().position(|known| known == to)?;
                let identity = self.identities.get(position)?;
                age::decrypt(&**identity, bytes).ok()?.try_into().ok().map(Secret)
            }
        }
    }

    pub fn knows(&self, key: &FrameKey) -> bool {
        !matches!(key, FrameKey::Wrapped { to, .. } if !self.shared.fingerprints.contains(to))
    }
}

impl Keyring {
    /// Refuses an unencrypted repository if the user has an encryption key for it. Otherwise anybody who can
    /// write to the storage could turn encryption off by deleting the repository's stored keys.
    fn allow_plain(&self, place: &str) -> Result<()> {
        let given = self.host_key.clone().or(self.identity.clone().filter(|_| !self.may_not_fit));
        given.or_else(|| HostKey::made_for(&self.folders, place).pop()).map_or(Ok(()), |key| {
            Err(Error::refused(
                format!("there is no encrypted repository at {place}, though the key file {key:?} implies that there should be one"),
                "check --repo, or create an encrypted repository with `pgquiet init --recipient`; to do without encryption, leave out --identity and --host-key, or remove the key file",
            ))
        })
    }

    pub(crate) fn unwrap(&self, record: &KeysRecord) -> Result<Option<PrivateKeys>> {
        let Some(path) = &self.identity else { return Ok(None) };
        let identity = Identity::read(path)?;
        let mut opened = record.wrapped.iter().filter_map(|it| identity.decrypt(&it.0));
        match opened.find_map(|bytes| serde_json::from_slice(&bytes).ok()) {
            None if !self.may_not_fit => Err(Error::refused(
                format!(
                    "cannot decrypt the repository: the identity in {path:?} is not one of this repository's recipients"
                ),
                "give the right file with --identity; `pgquiet keys list` shows the public keys that the repository is encrypted to, on a host that can decrypt its metadata; `pgquiet keys undo` takes back a mistaken `keys set`",
            )),
            private => Ok(private),
        }
    }

    fn host_key_for(&self, id: &str, place: &str) -> Result<Option<Secret>> {
        let by_id =
            self.folders.iter().map(|folder| HostKey::path_in(folder, id)).find(|it| it.exists());
        let by_place = || HostKey::made_for(&self.folders, place).pop();
        let Some(path) = self.host_key.clone().or(by_id).or_else(by_place) else { return Ok(None) };
        let key = HostKey::read(&path)?;
        (key.repository == id).then_some(Some(key.key)).ok_or_else(|| {
            let hint =
                "check --repo and --host-key; if the repository was deleted and created again, remove the old repository's key file";
            Error::refused(format!("the key file {path:?}, a pgquiet host key for decrypting metadata, is for another repository"), hint)
        })
    }

    pub(crate) fn path_for_new_key(&self, id: &str) -> Result<PathBuf> {
        let usual = self.folders.first().map(|folder| HostKey::path_in(folder, id));
        self.host_key.clone().or(usual).ok_or_else(|| {
            let problem = "cannot choose where to write the key file that lets this host decrypt the repository's metadata, since this user has no home folder";
            Error::refused(problem, "name a file with --host-key")
        })
    }
}
