//! Reads and writes records, the small JSON files that hold a repository's metadata. In an encrypted
//! repository, the JSON is encrypted and stored as a field of an outer JSON document.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::crypto::seal::FORGED;
use crate::envelope::{Empty, SEALED, decode, encode, read, with_digest};
use crate::storage::findings::Finding;
use crate::storage::id_records::HEADER;
use crate::storage::objects::Objects;
use crate::storage::parity::parity_name;
use crate::{Error, Format, Result, split_damage};

/// The folders whose records are stored a second time, under `parity/`, as the header is. Backup records, keys and
/// ids have spares of their own. Markers have no contents, and the other records are soon replaced.
pub(crate) const COPIED_FOLDERS: [&str; 7] =
    ["arrivals", "generations", "groups", "outcomes", "production", "receivers", "reused"];

fn has_copy(name: &str) -> bool {
    name == HEADER || name.split_once('/').is_some_and(|(it, _)| COPIED_FOLDERS.contains(&it))
}

#[derive(Serialize, Deserialize)]
struct EncryptedRecord {
    #[serde(with = "hex")]
    sealed: Vec<u8>,
}

impl Objects {
    /// Stores a record durably. Returns false, and changes nothing, if the name is taken.
    pub fn put_record(&self, name: &str, body: &impl Serialize) -> Result<bool> {
        self.put_record_of(Format::V1, name, body)
    }

    /// As [`Objects::put_record`], for a record that only readers of `format` may use.
    pub fn put_record_of(&self, format: Format, name: &str, body: &impl Serialize) -> Result<bool> {
        self.put_stored_form(name, &self.stored_form(format, name, body)?, has_copy(name))
    }

    /// As [`Objects::put_record`], and stores a copy even though the other records of that folder have none.
    pub fn put_record_twice(&self, name: &str, body: &impl Serialize) -> Result<bool> {
        self.put_stored_form(name, &self.stored_form(Format::V1, name, body)?, true)
    }

    fn put_stored_form(&self, name: &str, bytes: &[u8], has_copy: bool) -> Result<bool> {
        let is_stored = self.put_if_absent(name, bytes)?;
        if is_stored && has_copy {
            match self.replace(&parity_name(name), bytes) {
                // Somebody has taken the copy's name, which must not keep a writer that may only add from its work.
                Err(error) if error.is_denied() && self.is_remote() => {}
                replaced => replaced?,
            }
        }
        Ok(is_stored)
    }

    /// Stores an empty marker object, of which only the name matters. Returns false if the name is taken.
    pub fn put_marker(&self, name: &str) -> Result<bool> {
        self.put_record(name, &Empty {})
    }

    /// Durably writes `body` to the JSON metadata file `name` in the repository. An existing file of that
    /// name stays until the new one is durable.
    pub fn replace_record(&self, name: &str, body: &impl Serialize) -> Result<()> {
        self.replace_record_of(Format::V1, name, body)
    }

    pub fn replace_record_of(
        &self,
        format: Format,
        name: &str,
        body: &impl Serialize,
    ) -> Result<()> {
        let bytes = self.stored_form(format, name, body)?;
        if !has_copy(name) {
            return Ok(self.replace(name, &bytes)?);
        }
        // The old copy goes first, so that a crash cannot leave it to stand in for the new record.
        self.delete(&parity_name(name))?;
        self.replace(name, &bytes)?;
        Ok(self.replace(&parity_name(name), &bytes)?)
    }

    fn stored_form(&self, format: Format, name: &str, body: &impl Serialize) -> Result<Vec<u8>> {
        let json = encode(body, format, Vec::new());
        let Some(keys) = self.keys()? else { return Ok(with_digest(json)) };
        let sealed = keys.metadata.seal_metadata(name, json);
        Ok(with_digest(encode(EncryptedRecord { sealed }, format, vec![SEALED.into()])))
    }

    /// Reads a JSON record from the repository. Returns `None` if there is no object of that name.
    pub fn record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        if let Some(snapshot) = &self.snapshot
            && let Some(listed) = snapshot.listed(name)?
            && let Some(copy) = self.cache().records.get(name).filter(|it| it.is_copy_of(&listed))
            && let Ok(record) = T::deserialize(&copy.fields)
        {
            return Ok(Some(record));
        }
        self.stored_record(name)
    }

    /// As [`Objects::record`], but never from the cache.
    pub fn stored_record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.or_from_second(name, self.own_record(name), |second| second.own_record(name))
    }

    fn own_record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let keys = self.keys()?;
        let Some(json) = self.read_or_copy(name)? else { return Ok(None) };
        let Some(keys) = keys else { return decode(name, &json, None).map(Some) };
        let EncryptedRecord { sealed } = decode(name, &json, Some(SEALED))?;
        let opened = keys.metadata.open_metadata(name, &sealed);
        let json = opened.ok_or_else(|| Error::damaged(name, FORGED))?;
        decode(name, &json, None).map(Some)
    }

    /// Reads a record's outer JSON or, if that is damaged, its copy's. A copy never stands in for a record that is
    /// absent, which may have been deleted on purpose.
    fn read_or_copy(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let damage = match split_damage(read(&**self, name))? {
            Ok(json) => return Ok(json),
            Err(damage) => damage,
        };
        match split_damage(read(&**self, &parity_name(name)))? {
            Ok(Some(json)) => {
                self.note(name, Finding::Healed(damage));
                Ok(Some(json))
            }
            _ => Err(Error::Damaged(damage)),
        }
    }

    /// Reads a JSON record that must exist, and reports its absence as damage to the repository.
    pub fn required_record<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.record(name)?.ok_or_else(|| Error::damaged(name, "is missing"))
    }

    /// Reads a JSON record from the repository. Returns `None` if it is absent or damaged.
    pub fn undamaged_record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(split_damage(self.record(name))?.ok().flatten())
    }

    /// Lists `folder`, and parses what follows `prefix` in each name, such as a number or a backup's id. Names
    /// of any other form are left out.
    pub fn parse_names<T: FromStr + Ord>(&self, folder: &str, prefix: &str) -> Result<BTreeSet<T>> {
        let listed = self.list(folder)?;
        Ok(listed.iter().filter_map(|it| it.name.strip_prefix(prefix)?.parse().ok()).collect())
    }
}
