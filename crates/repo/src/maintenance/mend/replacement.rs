//! Replaces a stored pack, WAL file or group's data, together with its parity.
//!
//! The new bytes come from a later read than the one that examined the object, and that read may have failed in
//! another way. A pack's sectors are each checked against its parity as they are read. The other objects end with
//! their parity, so one bad read can mistake even their length, and they are checked whole before they are replaced.

use std::sync::Arc;

use quietio::Pacer;
use store::Upload;

use super::Outcome;
use crate::format::parity::SECTOR_BYTES;
use crate::format::v1::PackObject;
use crate::storage::groups::{Contents, StoredGroup};
use crate::storage::objects::Objects;
use crate::storage::parity::{ParityUpload, Protection, read_leniently};
use crate::{Result, WalFile};

/// An object's size and last bytes, which cover the digests of all others. `None` if the object cannot be opened,
/// and for a pack, whose name never stands for other bytes.
#[derive(PartialEq)]
pub(super) struct Version(Option<(u64, Vec<u8>)>);

impl Version {
    pub fn of(store: &Objects, name: &str) -> Result<Self> {
        if PackObject::parse(name).is_some() {
            return Ok(Version(None));
        }
        let Some(object) = store.open_if_readable(name)? else { return Ok(Version(None)) };
        let end = object.size().saturating_sub(SECTOR_BYTES as u64)..object.size();
        Ok(Version(Some((object.size(), read_leniently(&*object, end)?))))
    }
}

pub(super) struct Replacement<'a> {
    store: &'a Arc<Objects>,
    name: &'a str,
    upload: Box<dyn Upload>,
    /// All that has been appended, unless the object is a pack.
    bytes: Option<Vec<u8>>,
}

impl<'a> Replacement<'a> {
    pub fn start(
        store: &'a Arc<Objects>,
        name: &'a str,
        protection: Protection,
        pacer: &Pacer,
    ) -> Result<Self> {
        let upload = ParityUpload::start(store, name, protection, Arc::clone(pacer.window()))?;
        let bytes = PackObject::parse(name).is_none().then(Vec::new);
        Ok(Replacement { store, name, upload, bytes })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.iter_mut().for_each(|all| all.extend_from_slice(bytes));
        Ok(self.upload.append(bytes)?)
    }

    /// Replaces the object, unless the new bytes are wrong or the object is no longer the version that was `read`.
    /// `wal push` may meanwhile have replaced an unfinished segment with the finished one.
    pub fn finish(self, read: &Version) -> Result<Outcome> {
        let Replacement { store, name, upload, bytes } = self;
        if let Some(bytes) = bytes
            && !(is_intact(store, name, bytes)? && Version::of(store, name)? == *read)
        {
            return Ok(Outcome::Failed);
        }
        upload.finish_replacing()?;
        Ok(Outcome::Mended)
    }
}

/// Whether `bytes` are right for the WAL file or the group's data `name`.
fn is_intact(store: &Objects, name: &str, bytes: Vec<u8>) -> Result<bool> {
    if name.starts_with("wal/") {
        return WalFile::is_intact(store, name, bytes);
    }
    let group = StoredGroup::with_data(store, name)?;
    Ok(group.is_some_and(|group| group.record.data == Contents::of(&bytes)))
}
