//! Lists the backups that a repository holds.
//!
//! Each backup's record is stored twice. Either copy restores the backup, and the loss of one is noticed
//! instead of making the backup vanish.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::split_damage;
use crate::metadata::backup_order;
use crate::metadata::marks::{CONDEMNED, PINS, UNFINISHED, UNRESTORABLE};
use crate::{BackupId, BackupRecord, Damage, Error, Repository, Result};

pub(crate) const BACKUP_RECORDS: &str = "backups";
pub(crate) const SPARE_RECORDS: &str = "spares";
const REVOKED: &str = "revoked";

pub struct BackupList {
    /// The backups, oldest first. The order does not depend on clocks, so their times need not increase.
    pub backups: Vec<ListedBackup>,
    /// Damage to the repository's header or keys, which belongs to no single backup.
    pub damage: Vec<Damage>,
    pub pinned: BTreeSet<BackupId>,
    /// The backups that a command has found too damaged to restore.
    pub damaged: BTreeSet<BackupId>,
    /// When the store took each backup's record, by its own clock.
    pub stored_at: BTreeMap<BackupId, Timestamp>,
}

#[derive(PartialEq)]
pub struct ListedBackup {
    pub id: BackupId,
    /// The backup's record. `None` only if both its copies are damaged.
    pub record: Option<BackupRecord>,
    pub damage: Vec<Damage>,
}

impl BackupList {
    /// The backup with this id or, if no id is given, the newest. The newest is returned even if its record
    /// is unreadable, since quietly taking an older backup would lose the commits in between.
    pub fn choose(&self, id: Option<BackupId>) -> Result<&ListedBackup> {
        match id {
            Some(id) => {
                self.backups.iter().find(|listed| listed.id == id).ok_or(Error::NoSuchBackup(id))
            }
            None => self.backups.last().ok_or(Error::NoBackups),
        }
    }

    /// Returns just the id `only` if one is given, failing if there is no such backup. Otherwise returns the
    /// ids of all backups.
    pub fn ids(&self, only: Option<BackupId>) -> Result<Vec<BackupId>> {
        match only {
            Some(_) => Ok(vec![self.choose(only)?.id]),
            None => Ok(self.backups.iter().map(|listed| listed.id).collect()),
        }
    }

    /// Whether the backup is known to be unrestorable, or a copy of its record is damaged.
    pub fn has_damage(&self, id: BackupId) -> bool {
        self.damaged.contains(&id)
            || self.backups.iter().any(|it| it.id == id && !it.damage.is_empty())
    }

    /// Whether the backup `id` comes after the backup `other`.
    pub fn is_newer(&self, id: BackupId, other: BackupId) -> bool {
        let position = |id| self.backups.iter().position(|listed| listed.id == id);
        position(id) > position(other)
    }

    /// The backup records that can be read, oldest first.
    pub fn records(&self) -> impl DoubleEndedIterator<Item = &BackupRecord> {
        self.backups.iter().filter_map(|listed| listed.record.as_ref())
    }
}

impl ListedBackup {
    pub fn record(&self) -> Result<&BackupRecord> {
        self.record.as_ref().ok_or_else(|| Error::Damaged(self.damage[0].clone()))
    }
}

impl Repository {
    pub fn backup_list(&self) -> Result<BackupList> {
        let mut damage = Vec::from_iter(self.check_header()?);
        damage.extend(self.store.keys()?.iter().flat_map(|keys| keys.damage.clone()));
        let prefixes = [BACKUP_RECORDS, SPARE_RECORDS, PINS.0, UNRESTORABLE.0];
        let lists = self.store.each(&prefixes, |prefix| self.store.list(prefix));
        let with_id =
            |it: store::ListedObject| Some((it.name.parse::<BackupId>().ok()?, it.stored_at));
        let lists = lists
            .into_iter()
            .map(|list| Ok(BTreeMap::from_iter(list?.into_iter().filter_map(with_id))));
        let lists = lists.collect::<Result<Vec<_>>>()?;
        let mut stored_at = lists[0].clone();
        lists[1].iter().for_each(|(&id, &at)| {
            _ = stored_at.entry(id).and_modify(|it| *it = at.min(*it)).or_insert(at)
        });
        let lists =
            Vec::from_iter(lists.into_iter().map(|list| BTreeSet::from_iter(list.into_keys())));
        let ids = &lists[0] | &lists[1];
        let (pinned, damaged) = (lists[2].clone(), &lists[3] & &ids);
        let listed = self.store.each(&Vec::from_iter(ids), |&id| self.listed(id)).into_iter();
        let backups = listed.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        Ok(BackupList {
            backups: backup_order::sorted(backups),
            damage,
            pinned,
            damaged,
            stored_at,
        })
    }

    /// Whether the store itself agrees with what this handle's `backup_list` says of the backup `id`. A
    /// snapshot may have taken that from the cache.
    pub fn confirms(&self, backup_list: &BackupList, id: BackupId) -> Result<bool> {
        Ok(!self.is_snapshot()
            || self.live().listed(id)?.as_ref() == backup_list.choose(Some(id)).ok())
    }

    /// The ids that have a record, which may be a revocation. This reads no record.
    pub fn backup_ids(&self) -> Result<BTreeSet<BackupId>> {
        let ids_under = |folder| self.store.parse_names(folder, "");
        Ok(&ids_under(BACKUP_RECORDS)? | &ids_under(SPARE_RECORDS)?)
    }

    /// Reads both copies of a backup's record. Returns `None` if there is no such backup, or it has just
    /// expired.
    pub(crate) fn listed(&self, id: BackupId) -> Result<Option<ListedBackup>> {
        // A backup's metadata is stored twice, and a missing second copy normally counts as damage. It does
        // not while the backup is marked `unfinished` (the copy is yet to be stored) or `condemned` (`pgquiet
        // expire` is deleting the backup).
        let is_changing =
            || Ok::<_, Error>(UNFINISHED.is_on(self, id)? || CONDEMNED.is_on(self, id)?);
        let prefixes = [SPARE_RECORDS, BACKUP_RECORDS];
        let copies = self.store.each(&prefixes, |prefix| self.record_under(prefix, id));
        let copies = copies.into_iter().collect::<Result<Vec<_>>>()?;
        if let [Some(Ok(_)), Some(Ok(record))] = &copies[..] {
            return Ok(Some(ListedBackup { id, record: Some(record.clone()), damage: Vec::new() }));
        }
        // A snapshot lists the two copies and the markers at different moments, so it cannot show damage.
        if self.is_snapshot() {
            return if let [None, None] = copies[..] { Ok(None) } else { self.live().listed(id) };
        }
        let was_changing = is_changing()?;
        let [spare, first] = prefixes.map(|prefix| self.record_under(prefix, id));
        let missing = |prefix: &str| Damage::new(format!("{prefix}/{id}"), "is missing");
        let (first, spare) = match (first?, spare?) {
            (None, None) => return Ok(None),
            (Some(first), None) if was_changing || is_changing()? => (first, None),
            (None, _) | (_, None) if !self.backup_ids()?.contains(&id) => return Ok(None),
            (first, spare) => (
                first.unwrap_or_else(|| Err(missing(BACKUP_RECORDS))),
                Some(spare.unwrap_or_else(|| Err(missing(SPARE_RECORDS)))),
            ),
        };
        let copies = || [Some(&first), spare.as_ref()].into_iter().flatten();
        Ok(Some(ListedBackup {
            id,
            damage: copies().filter_map(|copy| copy.as_ref().err()).cloned().collect(),
            record: copies().find_map(|copy| copy.as_ref().ok()).cloned(),
        }))
    }

    pub(crate) fn record_of(&self, id: BackupId) -> Result<Option<BackupRecord>> {
        Ok(self.listed(id)?.and_then(|listed| listed.record))
    }

    /// Stores a placeholder under the name of a backup's record, so that the process writing that backup can
    /// never publish it. This changes nothing if the record is already there.
    pub(crate) fn revoke(&self, id: BackupId) -> Result<()> {
        let name = format!("{BACKUP_RECORDS}/{id}");
        self.store.put_record_twice(&name, &json!({ REVOKED: true })).map(drop)
    }

    fn record_under(
        &self,
        prefix: &str,
        id: BackupId,
    ) -> Result<Option<Result<BackupRecord, Damage>>> {
        let name = format!("{prefix}/{id}");
        let read = || {
            let found = self.store.record::<Value>(&name)?;
            let Some(fields) = found.filter(|fields| fields[REVOKED] != true) else {
                return Ok(None);
            };
            match BackupRecord::deserialize(fields) {
                Ok(record) if !record.cluster.has_possible_sizes() => Err(Error::damaged(
                    &name,
                    "records a block or segment size that PostgreSQL does not allow",
                )),
                Ok(record) if record.id == id && !record.wal_ranges.is_empty() => Ok(Some(record)),
                Ok(_) => Err(Error::damaged(&name, "is not this backup's record")),
                Err(error) => Err(Error::damaged(&name, format!("is malformed: {error}"))),
            }
        };
        Ok(split_damage(read())?.transpose())
    }
}
