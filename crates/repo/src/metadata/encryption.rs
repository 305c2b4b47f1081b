//! Creates an encrypted repository, changes the public keys (recipients) that it is encrypted to, and gives
//! its keys to the destination of `pgquiet copy`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::crypto::current_keys::store_record;
use crate::crypto::keys::{Keys, StoredKeys, make_record, names_of, read_record};
use crate::format::v1::{HostKey, Secret};
use crate::storage::objects::Objects;
use crate::{Error, Keyring, Recipient, Repository, Result, envelope};

impl Repository {
    /// Creates an encrypted repository, and returns the path of its host key file.
    pub fn init(&self, recipients: &[Recipient]) -> Result<PathBuf> {
        self.start_afresh();
        let store = self.store();
        if !store.is_empty()? {
            let hint = "give --repo a new or empty location, since an existing repository cannot be encrypted in place; `pgquiet copy` can then copy existing backups there";
            return Err(Error::refused(
                format!("cannot create an encrypted repository: {} is not empty", store.location()),
                hint,
            ));
        }
        let (id, key) = (hex::encode(&Secret::generate().0[..8]), Secret::generate());
        let (path, (record, _)) =
            (store.keyring.path_for_new_key(&id)?, make_record(&id, 1, &key, &[], recipients));
        HostKey { repository: id, made_for: store.place.clone(), key }.write(&path)?;
        // If the repository's keys cannot be stored, the key file that was just written for this host is
        // removed. Anything that did get stored can still be decrypted with the user's private key.
        store_record(&***store, 1, &record).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        store.forget_keys();
        self.ensure_header().map(|()| path)
    }

    fn required_keys(&self) -> Result<Arc<Keys>> {
        self.check_header()?;
        self.store.keys()?.ok_or_else(|| {
            let hint =
                "make an encrypted repository with `pgquiet init --recipient`, and fill it with `pgquiet copy`";
            Error::refused("the repository is not encrypted", hint)
        })
    }

    pub fn is_encrypted(&self) -> Result<bool> {
        Ok(self.store.keys()?.is_some())
    }

    /// Whether this process can read backed-up data. False for an encrypted repository that was opened with
    /// only its host key, which decrypts just metadata.
    pub fn can_read_data(&self) -> Result<bool> {
        Ok(self.store.keys()?.is_none_or(|keys| keys.can_unwrap()))
    }

    pub fn require_identity(&self) -> Result<()> {
        self.can_read_data()?.then_some(()).ok_or(Error::Locked)
    }

    /// The records of keys that do not count, because an unfinished `pgquiet keys set` or a forger has left them.
    pub fn ignored_keys(&self) -> Result<Vec<String>> {
        Ok(self.store.keys()?.map(|keys| keys.ignored.clone()).unwrap_or_default())
    }

    pub fn recipients(&self) -> Result<Vec<String>> {
        Ok(self.required_keys()?.shared.recipients.clone())
    }

    /// Replaces the recipients. If the given identity is not among the new ones, nothing shows that anybody
    /// has a private key for them. A file that can undo the change is then written first, and its path is
    /// returned.
    pub fn set_recipients(&self, recipients: &[Recipient]) -> Result<Option<PathBuf>> {
        let keys = self.required_keys()?;
        let earlier = keys.can_unwrap().then_some(&keys.identities).ok_or(Error::Locked)?;
        let number = keys.number.checked_add(1).ok_or_else(|| {
            Error::damaged(&names_of(keys.number)[0], "has the highest possible version number, so the encryption keys cannot be changed again")
        })?;
        // The new keys would be stored in vain, since they count only once the old ones are deleted.
        self.require_right_to_delete("change the keys")?;
        let (record, private) = make_record(&keys.id, number, &keys.metadata, earlier, recipients);
        let next = Keys::open(
            StoredKeys::new(number, record.clone()),
            keys.metadata.clone(),
            Some(private),
        )?;
        let keyring = &self.store().keyring;
        let is_proven = matches!(keyring.unwrap(&record), Ok(Some(_)));
        let undo_file = (!is_proven).then(|| keys.write_undo_file(&next, keyring)).transpose()?;
        store_record(&**self.store, number, &record).map(|()| undo_file)
    }

    /// Brings back the recipients from before the change that wrote `undo_file`, and returns them.
    pub fn undo_set_recipients(&self, undo_file: &Path) -> Result<Vec<String>> {
        crate::crypto::undo::undo(self.store(), undo_file)
    }

    /// Writes another file with the repository's host key, which decrypts its metadata, and returns the
    /// file's path.
    pub fn export_host_key(&self, path: Option<&Path>) -> Result<PathBuf> {
        let (keys, store) = (self.required_keys()?, self.store());
        let keyring = Keyring { host_key: path.map(Path::to_owned), ..store.keyring.clone() };
        let path = keyring.path_for_new_key(&keys.id)?;
        let (repository, made_for) = (keys.id.clone(), store.place.clone());
        HostKey { repository, made_for, key: keys.metadata.clone() }.write(&path).map(|()| path)
    }
}

impl Keys {
    /// Gives these encryption keys to the destination repository of `pgquiet copy`, if that is empty or has
    /// an earlier version of them.
    pub fn copy_to(&self, from: &Objects, to: &Objects) -> Result<()> {
        let is_behind = |theirs: &Keys| {
            theirs.number < self.number
                && self.shared.fingerprints.starts_with(&theirs.shared.fingerprints)
        };
        if to.is_empty()? || to.keys()?.is_some_and(|theirs| is_behind(&theirs)) {
            store_record(&**to, self.number, &read_record(&**from, self.number)?.record)?;
            to.forget_keys();
        } else if to.keys()?.is_some_and(|it| {
            !it.damage.is_empty() && it.shared.fingerprints == self.shared.fingerprints
        }) {
            // An earlier `pgquiet copy` was stopped after it had stored the record of encryption keys and
            // before it stored the spare copy.
            let record = read_record(&**from, self.number)?.record;
            envelope::put_plain(&**to, &names_of(self.number)[1], &record)?;
        }
        Ok(())
    }
}
