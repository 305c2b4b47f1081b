//! The backups that a repository holds.
//!
//! Each root is stored twice. Either copy restores the backup, and the loss of one is noticed
//! instead of making the backup vanish.

use std::collections::BTreeSet;

use crate::draft::unfinished_name;
use crate::error::split_damage;
use crate::{BackupId, Damage, Error, Repository, Result, Root, record};

pub(crate) const ROOTS: &str = "backups";
pub(crate) const SPARE_ROOTS: &str = "spares";

pub struct Catalog {
    /// Oldest first.
    pub backups: Vec<Listed>,
    /// Damage that belongs to no backup.
    pub damage: Vec<Damage>,
}

pub struct Listed {
    pub id: BackupId,
    /// Absent only if both copies are damaged.
    pub root: Option<Root>,
    pub damage: Vec<Damage>,
}

impl Catalog {
    /// The backup named, or else the newest. An unreadable newest one is an error: quietly taking
    /// an older one would lose the commits in between.
    pub fn choose(&self, id: Option<BackupId>) -> Result<&Listed> {
        match id {
            Some(id) => {
                self.backups.iter().find(|listed| listed.id == id).ok_or(Error::NoSuchBackup(id))
            }
            None => self.backups.last().ok_or(Error::NoBackups),
        }
    }
}

impl Listed {
    pub fn root(&self) -> Result<&Root> {
        self.root.as_ref().ok_or_else(|| Error::Damaged(self.damage[0].clone()))
    }
}

impl Repository {
    pub fn catalog(&self) -> Result<Catalog> {
        let damage = self.check_header()?.into_iter().collect();
        let mut backups =
            self.backup_ids()?.into_iter().map(|id| self.listed(id)).collect::<Result<Vec<_>>>()?;
        backups.sort_by_key(|listed| listed.root.as_ref().map(|root| root.stopped_at));
        // A backup with no readable root has only its id's time, which is too coarse to compare
        // with the server's clock. It goes after every backup that did not begin later.
        let unreadable = backups.iter().take_while(|listed| listed.root.is_none()).count();
        for listed in backups.drain(..unreadable).collect::<Vec<_>>() {
            let before =
                backups.iter().rposition(|other| other.id.began_at() <= listed.id.began_at());
            backups.insert(before.map_or(0, |position| position + 1), listed);
        }
        Ok(Catalog { backups, damage })
    }

    pub(crate) fn ids_under(&self, prefix: &str) -> Result<BTreeSet<BackupId>> {
        Ok(self
            .store()
            .list(prefix)?
            .iter()
            .filter_map(|listed| listed.name.parse().ok())
            .collect())
    }

    pub(crate) fn backup_ids(&self) -> Result<BTreeSet<BackupId>> {
        Ok(&self.ids_under(ROOTS)? | &self.ids_under(SPARE_ROOTS)?)
    }

    pub(crate) fn listed(&self, id: BackupId) -> Result<Listed> {
        let first = self.root_under(ROOTS, id)?;
        // The spare is stored between the root and the removal of this marker.
        let spare_is_due = !record::exists(self.store(), &unfinished_name(id))?
            || record::exists(self.store(), &format!("{SPARE_ROOTS}/{id}"))?;
        let spare = self.root_under(SPARE_ROOTS, id)?;
        let damage = [first.as_ref().err(), spare.as_ref().err().filter(|_| spare_is_due)];
        Ok(Listed {
            id,
            damage: damage.into_iter().flatten().cloned().collect(),
            root: first.or(spare).ok(),
        })
    }

    fn root_under(&self, prefix: &str, id: BackupId) -> Result<std::result::Result<Root, Damage>> {
        let name = format!("{prefix}/{id}");
        split_damage(record::get::<Root>(self.store(), &name).and_then(|root| match root {
            Some(root) if root.id == id && !root.wal_ranges.is_empty() => Ok(root),
            Some(_) => Err(Error::damaged(name, "is not this backup's root")),
            None => Err(Error::damaged(name, "is missing")),
        }))
    }
}
