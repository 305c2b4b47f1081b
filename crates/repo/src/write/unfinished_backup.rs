//! A backup that is being written, and the order of steps that completes or discards it.
//!
//! A backup stores an `unfinished` marker before any data. A later backup may reuse that data, without
//! knowing whether the first is dead or is about to fail and delete its data. To keep reuse and deletion from
//! both happening, the later backup stores a claim and then checks that the marker is still there, while the
//! failing backup removes the marker and then checks that there is no claim.
//!
//! Discarding a failed backup writes nothing, so it works on a full disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use quietio::Pacer;

use super::grouping::{self, Part};
use crate::error::{split_damage, unless_disk_is_full};
use crate::format::v1::{PackObject, Purpose};
use crate::metadata::backup_list::{BACKUP_RECORDS, SPARE_RECORDS};
use crate::metadata::marks::{CLAIMS, UNFINISHED};
use crate::storage::pack_cache::list_packs;
use crate::{
    BackupId, BackupRecord, Damage, Error, Lease, PackId, Repository, Result, ResumableBlocks,
};

fn claim_name(writer: BackupId, claimer: BackupId) -> String {
    format!("{CLAIMS}/{writer}/{claimer}")
}

pub struct UnfinishedBackup<'repository> {
    pub(crate) repository: &'repository Repository,
    pub(crate) pack_bytes: u64,
    id: BackupId,
    packs_started: AtomicU32,
    /// The pack files that this backup has made durable, with their sizes.
    durable: Mutex<BTreeMap<PackId, u64>>,
    claimed: Mutex<BTreeMap<PackId, u64>>,
    pub(crate) earlier_packs: Mutex<EarlierPacks>,
    pub(crate) lease: Lease,
    /// The parity groups of this backup's packs, both stored and still open.
    groups: Mutex<Vec<Part>>,
}

/// Which data files of earlier backups a new backup has found intact, and so may reuse, and which it has
/// found damaged.
#[derive(Default)]
pub(crate) struct EarlierPacks {
    marked: BTreeSet<PackId>,
    /// The packs that only their parity keeps readable.
    unmended: BTreeSet<PackId>,
    is_sound: BTreeMap<PackId, bool>,
    pub skipped_damage: BTreeSet<Damage>,
}

impl<'repository> UnfinishedBackup<'repository> {
    pub fn begin(repository: &'repository Repository, pack_bytes: u64) -> Result<Self> {
        repository.store.discard_abandoned_uploads()?;
        let lease = Lease::take(repository, Purpose::Backup, &[])?;
        let id = lease.id();
        let (marked, unmended) = (repository.damage_marks()?, repository.unmended_packs()?);
        let earlier_packs = EarlierPacks { marked, unmended, ..EarlierPacks::default() };
        if !UNFINISHED.put(repository, id)? {
            return Err(Error::Interfered(UNFINISHED.name(id)));
        }
        let (durable, claimed) = (Mutex::default(), Mutex::default());
        Ok(UnfinishedBackup {
            repository,
            pack_bytes,
            id,
            packs_started: AtomicU32::new(0),
            durable,
            claimed,
            earlier_packs: Mutex::new(earlier_packs),
            lease,
            groups: Mutex::default(),
        })
    }

    pub fn id(&self) -> BackupId {
        self.id
    }

    pub fn repository(&self) -> &'repository Repository {
        self.repository
    }

    pub(crate) fn next_pack(&self) -> PackId {
        PackId { writer: self.id, number: self.packs_started.fetch_add(1, Ordering::Relaxed) }
    }

    pub(crate) fn note_durable(&self, pack: PackId, size: u64) {
        self.durable.lock().expect("poisoned mutex").insert(pack, size);
    }

    pub(crate) fn add_group(&self, group: Part) {
        self.groups.lock().expect("poisoned mutex").push(group);
    }

    /// Puts the rest of this backup's packs into parity groups, if the backup has stored enough to fill one.
    pub fn close_groups(&self, pacer: &Pacer) -> Result<()> {
        let mut parts = std::mem::take(&mut *self.groups.lock().expect("poisoned mutex"));
        let grouped = BTreeSet::from_iter(parts.iter().flat_map(Part::members));
        let durable = self.durable.lock().expect("poisoned mutex").clone();
        let packs = durable.into_iter().map(|(id, size)| (PackObject::first(id), size));
        let others = packs.filter(|(pack, _)| !grouped.contains(&pack.to_string()));
        parts.extend(others.filter_map(|(pack, size)| Part::of_pack(pack, size)));
        unless_disk_is_full(grouping::close(self.repository.store(), parts, pacer)).map(drop)
    }

    pub fn stored_bytes(&self) -> u64 {
        self.durable.lock().expect("poisoned mutex").values().sum()
    }

    pub(crate) fn may_build_on(&self, pack: PackId) -> Result<bool> {
        let mut earlier_packs = self.earlier_packs.lock().expect("poisoned mutex");
        if let Some(&is_sound) = earlier_packs.is_sound.get(&pack) {
            return Ok(is_sound);
        }
        let mut pack_damage = self.repository.pack_damage(pack, &earlier_packs.marked)?;
        if pack_damage.is_none() {
            let name = self.repository.pack(pack)?.name.to_string();
            if earlier_packs.unmended.contains(&pack) || self.repository.store.findings.has(&name) {
                pack_damage = Some(Damage::new(pack, "is damaged, and has not been mended yet"));
            }
        }
        earlier_packs.is_sound.insert(pack, pack_damage.is_none());
        earlier_packs.skipped_damage.extend(pack_damage.clone());
        Ok(pack_damage.is_none())
    }

    /// Notes damage to an earlier backup, which is no reason for this one to fail.
    pub(crate) fn skip_damage<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        let note = |damage| {
            self.earlier_packs.lock().expect("poisoned mutex").skipped_damage.insert(damage)
        };
        Ok(split_damage(outcome)?.map_err(note).ok())
    }

    /// Claims the pack files of every other unfinished backup, so that they are not deleted and this backup
    /// can reuse their blocks.
    pub fn claim_resumable_blocks(&self) -> Result<ResumableBlocks<'repository>> {
        let store = self.repository.store();
        let mut claimed = self.claimed.lock().expect("poisoned mutex");
        let unfinished = UNFINISHED.all(self.repository)?;
        for other in unfinished.into_iter().filter(|&other| other != self.id) {
            if let Some(record) = self.repository.record_of(other)? {
                // The backup `other` is marked unfinished, but its metadata is stored, so it is complete. At
                // most the second copy of that metadata is missing.
                self.repository.complete(&record)?;
            } else if !self.repository.packs_of(other)?.is_empty() {
                store.put_marker(&claim_name(other, self.id))?;
                if UNFINISHED.is_on(self.repository, other)? {
                    claimed.append(&mut self.repository.packs_of(other)?);
                }
            }
        }
        let marked = &self.repository.damage_marks()? | &self.repository.unmended_packs()?;
        let unmarked = claimed.keys().copied().filter(|pack| !marked.contains(pack));
        ResumableBlocks::in_packs(self.repository, unmarked)
    }

    /// Stores the backup's record, after checking that every pack file which it names is durable. From then
    /// on the backup exists.
    pub fn publish(&self, record: &BackupRecord) -> Result<()> {
        let store = self.repository.store();
        let name = format!("{BACKUP_RECORDS}/{}", self.id);
        if store.has(&name)? {
            return Err(Error::LostLease);
        }
        self.make_packs_durable()?;
        self.check_earlier_packs()?;
        // This backup must be marked `unfinished` until both copies of its metadata are stored, or readers
        // would report the missing second copy as damage. A concurrent backup that reused this one's data
        // removes the marker when it finishes, so store the marker again if need be.
        if !UNFINISHED.is_on(self.repository, self.id)? {
            UNFINISHED.put(self.repository, self.id)?;
        }

        if !self.repository.put_backup_record(&name, record)? {
            return Err(Error::LostLease);
        }
        self.repository.complete(record)?;
        for writer in self.claimed_writers() {
            match self.repository.record_of(writer)? {
                Some(record) => self.repository.complete(&record)?,
                None => UNFINISHED.remove(self.repository, writer)?,
            }
        }
        Ok(())
    }

    /// Fails unless the earlier backups' pack files that this one reuses still exist, and have not been
    /// marked damaged since.
    fn check_earlier_packs(&self) -> Result<()> {
        let earlier_packs = self.earlier_packs.lock().expect("poisoned mutex");
        let marked = self.repository.damage_marks()?;
        let listed = list_packs(self.repository.store(), None)?;
        let present: BTreeSet<_> = listed.into_keys().map(|object| object.id).collect();
        // A listing of the store can miss a pack file that expiry is rewriting, so an unlisted file is opened
        // before it counts as lost.
        self.repository.packs.close_all();
        for (&pack, _) in earlier_packs.is_sound.iter().filter(|&(_, &is_sound)| is_sound) {
            if (marked.contains(&pack) || !present.contains(&pack))
                && self.repository.pack_damage(pack, &marked)?.is_some()
            {
                return Err(Error::LostParentPack(pack.to_string()));
            }
        }
        Ok(())
    }

    fn claimed_writers(&self) -> BTreeSet<BackupId> {
        self.claimed.lock().expect("poisoned mutex").keys().map(|pack| pack.writer).collect()
    }

    /// Succeeds only if every pack file that this backup started, or claimed from an interrupted backup, is
    /// stored in full and durably.
    fn make_packs_durable(&self) -> Result<()> {
        let mut relied_on = self.claimed.lock().expect("poisoned mutex").clone();
        relied_on.extend(&*self.durable.lock().expect("poisoned mutex"));
        let mut present = BTreeMap::new();
        for writer in self.claimed_writers().into_iter().chain([self.id]) {
            present.append(&mut self.repository.packs_of(writer)?);
            self.repository.store.make_durable(&format!("packs/{writer}"))?;
        }
        let not_durable = (0..self.packs_started.load(Ordering::Relaxed))
            .map(|number| PackId { writer: self.id, number })
            .find(|pack| !relied_on.contains_key(pack));
        let changed = relied_on.iter().find(|&(pack, size)| present.get(pack) != Some(size));
        match not_durable.or(changed.map(|(&pack, _)| pack)) {
            Some(pack) => Err(Error::Interfered(pack.to_string())),
            None => Ok(()),
        }
    }

    /// Deletes the data that this failed backup has stored, unless another backup has reserved that data for
    /// reuse, or this backup may have finished after all.
    pub fn discard(&self) -> Result<()> {
        let store = self.repository.store();
        // Keep the data if the backup finished after all, as when the write of its metadata reported failure
        // but took effect.
        if self.repository.listed(self.id)?.is_some() {
            return Ok(());
        }
        // Keep the data too if this process's lease file is gone from the repository. The process may have
        // been revived from a snapshot of its machine after the original finished the backup, and later
        // incremental backups may share the data even if that backup has since been removed.
        if !self.lease.is_in_force()? {
            return Ok(());
        }
        // Withdraw this backup's reservations of other unfinished backups' data, or those backups could never
        // delete that data.
        for writer in self.claimed_writers() {
            store.tidy(&claim_name(writer, self.id))?;
        }
        if store.tidy(&UNFINISHED.name(self.id))?
            && store.list(&format!("{CLAIMS}/{}", self.id))?.is_empty()
        {
            for part in &*self.groups.lock().expect("poisoned mutex") {
                part.delete(store)?;
            }
            // A pack whose parity did not fit on the disk exists, but was never noted as durable.
            for pack in self.repository.packs_of(self.id)?.keys() {
                store.delete_with_parity(&pack.to_string())?;
            }
        }
        Ok(())
    }
}

impl Repository {
    /// Finishes a backup whose record has been stored: stores the record's spare copy, and removes the
    /// backup's `unfinished` marker. Calling this again is harmless.
    pub(crate) fn complete(&self, record: &BackupRecord) -> Result<()> {
        self.put_backup_record(&format!("{SPARE_RECORDS}/{}", record.id), record)?;
        UNFINISHED.remove(self, record.id)
    }

    /// The data files that the backup `writer` stored, with their sizes. Versions that `pgquiet expire`
    /// rewrote are left out: callers ask only about unfinished backups, whose files are never rewritten.
    fn packs_of(&self, writer: BackupId) -> Result<BTreeMap<PackId, u64>> {
        let listed = list_packs(self.store(), Some(writer))?.into_iter();
        let originals = listed.filter(|(object, _)| object.revision == 0);
        Ok(originals.map(|(object, size)| (object.id, size)).collect())
    }
}
