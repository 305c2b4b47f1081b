//! The file with which `pgquiet keys undo` takes back a change of recipients.
//!
//! The file is the next record of encryption keys, made in advance for the former recipients. It is kept on
//! the host and not in the repository, where a removed recipient could use it to go on reading.

use std::path::{Path, PathBuf};

use quietio::Digest;

use super::current_keys::{read_current_record, store_record};
use super::key_files::{Recipient, read, write_private};
use super::keys::{Keyring, Keys, StoredKeys, make_record};
use crate::format::v1::KeysRecord;
use crate::storage::objects::Objects;
use crate::{Error, Result};

impl Keys {
    /// Writes the file that leads from the keys `next` back to the recipients of these keys, and returns its
    /// path.
    pub fn write_undo_file(&self, next: &Keys, keyring: &Keyring) -> Result<PathBuf> {
        let former: Vec<_> =
            self.shared.recipients.iter().filter_map(|it| Recipient::parse(it)).collect();
        let number = next.number.saturating_add(1);
        let (record, _) = make_record(&self.id, number, &self.metadata, &next.identities, &former);
        let name = hex::encode(&Digest::of(next.shared.public_key.as_bytes()).0[..8]);
        let text =
            serde_json::to_string(&record).expect("encryption keys can always be encoded as JSON");
        let beside_identity = keyring.identity.as_deref().and_then(Path::parent);
        let folders =
            keyring.folders.first().map(PathBuf::as_path).into_iter().chain(beside_identity);
        let mut paths = folders.map(|folder| folder.join(format!("{name}.undo")));
        paths.find(|path| write_private(path, &text).is_ok()).ok_or_else(|| {
            Error::refused(
                "the recipients were not changed, because the file that would undo the change can be written neither to ~/.config/pgquiet/keys nor beside the private key",
                "make one of those folders writable, or add a new recipient's private key to the file given with --identity",
            )
        })
    }
}

/// Stores the record of encryption keys in the undo file at `path`, and returns its recipients.
pub(crate) fn undo(store: &Objects, path: &Path) -> Result<Vec<String>> {
    let unfit = || {
        Error::refused(
            format!("{path:?} does not undo this repository's latest change of recipients"),
            "check --repo, and name the file that the latest `pgquiet keys set` wrote",
        )
    };
    let record: KeysRecord = serde_json::from_str(&read(path)?).map_err(|_| unfit())?;
    let private = store.keyring.unwrap(&record)?.ok_or(Error::Locked)?;
    let (metadata, current) = (private.metadata_key.clone(), read_current_record(&**store, 0)?);
    let current =
        Keys::open(current.ok_or_else(unfit)?, metadata.clone(), None).map_err(|_| unfit())?;
    let number = current.number.saturating_add(1);
    let undone = Keys::open(StoredKeys::new(number, record.clone()), metadata, Some(private))
        .map_err(|_| unfit())?;
    // A record that lacked one of the repository's key pairs would make the data of that pair unreadable.
    if !undone.shared.fingerprints.starts_with(&current.shared.fingerprints) {
        return Err(unfit());
    }
    store_record(&**store, number, &record)?;
    Ok(undone.shared.recipients)
}
