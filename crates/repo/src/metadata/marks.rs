//! Marker files in the repository, whose names alone carry their meaning. They say that a backup is pinned
//! (kept for ever), unfinished, too damaged to restore or about to be deleted, that a data file is damaged,
//! or that a backup is reusing the data of an interrupted one.

use std::collections::BTreeSet;

use crate::error::split_damage;
use crate::format::v1::PackObject;
use crate::storage::findings::UNMENDED;
use crate::{BackupId, Damage, Error, PackId, Repository, Result};

pub(crate) struct BackupMark(pub &'static str);

pub(crate) const PINS: BackupMark = BackupMark("pins");
pub(crate) const CONDEMNED: BackupMark = BackupMark("condemned");
pub(crate) const UNFINISHED: BackupMark = BackupMark("unfinished");
pub(crate) const UNRESTORABLE: BackupMark = BackupMark("unrestorable");
pub(crate) const CLAIMS: &str = "claims";
const DAMAGE: &str = "damage";

impl BackupMark {
    pub fn name(&self, id: BackupId) -> String {
        format!("{}/{id}", self.0)
    }

    pub fn all(&self, repository: &Repository) -> Result<BTreeSet<BackupId>> {
        repository.store.parse_names(self.0, "")
    }

    pub fn is_on(&self, repository: &Repository, id: BackupId) -> Result<bool> {
        Ok(repository.store.has(&self.name(id))?)
    }

    /// Stores this marker, such as a pin, for a backup. Returns false if the backup already has it.
    pub fn put(&self, repository: &Repository, id: BackupId) -> Result<bool> {
        repository.store.put_marker(&self.name(id))
    }

    /// Leaves the marker if this user may not delete.
    pub fn remove(&self, repository: &Repository, id: BackupId) -> Result<()> {
        repository.store.tidy(&self.name(id)).map(drop)
    }
}

fn damage_name(pack: PackId) -> String {
    format!("{DAMAGE}/{}.{:06}", pack.writer, pack.number)
}

fn marked_damage(pack: PackId) -> Damage {
    Damage::new(pack, "was found damaged by an earlier check")
}

impl Repository {
    /// Pins a backup, so that it never expires.
    ///
    /// To be safe against a concurrent expiry, this stores the pin and then looks for expiry's `condemned`
    /// marker, while expiry stores that marker and then looks for pins. At least one of the two sees the
    /// other, so a backup whose pin succeeded is never deleted.
    pub fn pin(&self, id: BackupId) -> Result<()> {
        self.backup_list()?.choose(Some(id))?;
        PINS.put(self, id)?;
        if CONDEMNED.is_on(self, id)? {
            let hint = "once `pgquiet expire` has ended, `pgquiet list` shows whether the backup was pinned in time";
            return Err(Error::refused(format!("backup {id} is being expired"), hint));
        }
        if self.listed(id)?.is_none() {
            PINS.remove(self, id)?;
            return Err(Error::NoSuchBackup(id));
        }
        Ok(())
    }

    pub fn unpin(&self, id: BackupId) -> Result<()> {
        if !PINS.is_on(self, id)? {
            self.backup_list()?.choose(Some(id))?;
        }
        Ok(self.store.delete(&PINS.name(id))?)
    }

    pub(crate) fn damage_marks(&self) -> Result<BTreeSet<PackId>> {
        let parse = |listed: store::ListedObject| {
            let (writer, number) = listed.name.split_once('.')?;
            Some(PackId { writer: writer.parse().ok()?, number: number.parse().ok()? })
        };
        Ok(self.store.list(DAMAGE)?.into_iter().filter_map(parse).collect())
    }

    pub(crate) fn unmended_packs(&self) -> Result<BTreeSet<PackId>> {
        let names = self.store.marked(UNMENDED)?;
        Ok(names.iter().filter_map(|name| Some(PackObject::parse(name)?.id)).collect())
    }

    pub fn marked_damage(&self) -> Result<Vec<Damage>> {
        Ok(self.damage_marks()?.into_iter().map(marked_damage).collect())
    }

    /// Records whether a backup can be restored, as a command that read the backup has found.
    pub fn set_restorable(&self, id: BackupId, is_restorable: bool) -> Result<()> {
        match is_restorable {
            true => UNRESTORABLE.remove(self, id),
            false => UNRESTORABLE.put(self, id).map(drop),
        }
    }

    /// Keeps later backups from reusing blocks of a pack file that a reader found damaged.
    pub(crate) fn mark_damaged(&self, pack: PackId) -> Result<()> {
        self.store.put_marker(&damage_name(pack)).map(drop)
    }

    pub(crate) fn unmark_damaged(&self, pack: PackId) -> Result<()> {
        self.store.tidy(&damage_name(pack)).map(drop)
    }

    /// A pack file's damage, as far as its index and the markers left by earlier checks show, without reading
    /// its data.
    pub(crate) fn pack_damage(
        &self,
        pack: PackId,
        marked: &BTreeSet<PackId>,
    ) -> Result<Option<Damage>> {
        if marked.contains(&pack) {
            return Ok(Some(marked_damage(pack)));
        }
        Ok(split_damage(self.pack(pack))?.err())
    }
}
