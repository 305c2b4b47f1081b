//! Copies backups and their WAL to a second repository, which gets only what it lacks.
//!
//! Pack files and their compressed frames keep their ids, so file listings and backup records are copied
//! unchanged. A copied backup may rely on blocks in the second repository that a concurrent expiry has found
//! unused and is about to delete, so copying holds the lease that keeps `pgquiet expire` out of that
//! repository.

mod mend;
mod packs;
mod wal;

use std::collections::BTreeSet;

use quietio::{Observer, WorkerPool};
use serde::Serialize;

use crate::format::v1::Encoding;
use crate::maintenance::{expire, verify};
use crate::metadata::backup_list::BACKUP_RECORDS;
use crate::metadata::marks::{PINS, UNFINISHED};
use crate::read::needed_blocks::NeededBlocks;
use crate::{
    BackupId, BackupRecord, Compression, Damage, Error, ListedBackup, Repository, Result,
    split_damage,
};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The backups that were copied, oldest first.
    pub copied: Vec<BackupId>,
    pub already_there: Vec<BackupId>,
    /// The backups that were left out, because they are damaged in the first repository.
    pub damaged_backups: BTreeSet<BackupId>,
    /// The damaged objects that were met. A WAL file is not named again once a later backup has been taken.
    pub damaged_objects: Vec<Damage>,
    pub packs: u64,
    pub wal_files: u64,
    pub sent_bytes: u64,
}

pub struct Copier<'a> {
    pub from: &'a Repository,
    pub to: &'a Repository,
    pub workers: &'a WorkerPool,
    pub observer: &'a dyn Observer,
}

impl Copier<'_> {
    /// Copies the `named` backups, or all if none is named. Every byte is checked as it is read, and
    /// damaged backups and WAL files are left out.
    pub fn run(&self, named: &[BackupId]) -> Result<Report> {
        self.copy_backups(named, |records, report| self.copy_wal(records, report))
    }

    /// As [`Copier::run`], without the WAL.
    pub fn run_for_backups(&self, named: &[BackupId]) -> Result<Report> {
        self.copy_backups(named, |_, _| Ok(()))
    }

    /// Copies the backups, and then calls `finish` while they are still kept from expiring.
    fn copy_backups(
        &self,
        named: &[BackupId],
        finish: impl FnOnce(&[&BackupRecord], &mut Report) -> Result<()>,
    ) -> Result<Report> {
        let Copier { from, to, observer, .. } = *self;
        let backup_list = from.backup_list()?;
        named.iter().try_for_each(|&id| backup_list.choose(Some(id)).map(drop))?;
        let all = backup_list.backups.iter().map(|listed| listed.id);
        let wanted: Vec<_> = all.filter(|id| named.is_empty() || named.contains(id)).collect();
        wanted.first().ok_or(Error::NoBackups)?;
        let _reading = from.lease(&wanted, observer);
        // The backups are listed again, since a lease against expiry protects only a backup that still exists
        // after the lease was taken.
        let backup_list = from.backup_list()?;
        let listed = wanted.iter().map(|&id| backup_list.choose(Some(id)));
        let listed = listed.collect::<Result<Vec<_>>>()?;
        let records: Vec<_> = listed.iter().filter_map(|it| it.record.as_ref()).collect();

        self.prepare()?;
        let full = || {
            Error::refused(
                "cannot copy backups: the second repository's disk is full",
                "free some space on that disk",
            )
        };
        let lease = expire::take_sole_lease(to)?.ok_or_else(full)?;
        to.store.discard_abandoned_uploads()?;
        let theirs = to.backup_list()?;
        let is_there = |id| theirs.choose(Some(id)).is_ok_and(|it| it.record.is_some());
        let is_damaged =
            |it: &&&ListedBackup| it.record.is_none() || backup_list.damaged.contains(&it.id);
        let damaged_backups = listed.iter().filter(is_damaged).map(|it| it.id).collect();
        let mut report = Report { damaged_backups, ..Report::default() };
        let has_damage = !to.damage_marks()?.is_empty();
        let lacking = records.iter().copied().filter(|record| has_damage || !is_there(record.id));
        self.copy_undamaged(lacking.collect(), &mut report)?;
        report.damaged_backups.retain(|&id| !is_there(id));
        for record in &records {
            if is_there(record.id) {
                report.already_there.push(record.id);
                continue;
            } else if report.damaged_backups.contains(&record.id) {
                continue;
            } else if !lease.is_in_force()? {
                return Err(Error::refused(
                    "`pgquiet copy` has stopped, because `pgquiet expire` on the second repository took it for a killed command and may have removed copied data",
                    "check this host's clock, then run `pgquiet copy` again",
                ));
            }
            self.publish(record, backup_list.pinned.contains(&record.id))?;
            report.copied.push(record.id);
        }
        finish(&records, &mut report).map(|()| report)
    }

    /// Copies only the WAL from the oldest of the backups `records` on. That needs no lease, as archiving needs none.
    pub fn run_for_wal(&self, records: &[&BackupRecord]) -> Result<Report> {
        let mut report = Report::default();
        self.prepare()?;
        self.copy_wal(records, &mut report).map(|()| report)
    }

    /// Copies the data of the backups `records`, apart from those that are or turn out to be damaged.
    fn copy_undamaged(&self, mut records: Vec<&BackupRecord>, report: &mut Report) -> Result<()> {
        let Copier { from, workers, observer, .. } = *self;
        loop {
            records.retain(|record| !report.damaged_backups.contains(&record.id));
            observer.phase("reading the backups' file listings", None);
            let mut needs = NeededBlocks::default();
            let listed = records.iter().try_for_each(|record| {
                workers.pacer.interrupt().check()?;
                needs.add(from, record)
            });
            let copied = listed.and_then(|()| self.copy_packs(&needs, report));
            let Err(damage) = split_damage(copied)? else { return Ok(()) };
            let mut affected = verify::backups_affected_by(from, &damage, workers, observer)?;
            affected.retain(|&id| records.iter().any(|record| record.id == id));
            if affected.is_empty() {
                // A backup can be restored without its list of changed pages, but not copied.
                let is_affected = |record: &&&BackupRecord| {
                    let touched = record.listings.touched.iter();
                    touched
                        .flat_map(|blob| &blob.frames)
                        .any(|it| it.pack.to_string() == damage.object)
                };
                affected.extend(records.iter().filter(is_affected).map(|record| record.id));
            }
            if affected.is_empty() {
                return Err(Error::Damaged(damage));
            }
            report.damaged_backups.extend(affected);
            report.damaged_objects.push(damage);
        }
    }

    /// Gives a new destination repository the source's encryption keys and cluster identities, or checks that
    /// an existing destination agrees with them.
    fn prepare(&self) -> Result<()> {
        let (from, to) = (self.from.store(), self.to.store());
        if let Some(keys) = from.keys()? {
            keys.copy_to(from, to)?;
            if to.keys()?.is_none() {
                return Err(Error::refused(
                    format!(
                        "cannot copy encrypted backups to {}, which is not encrypted",
                        to.location()
                    ),
                    "name an empty location with --to and add --init, or name one that `pgquiet init --recipient` has made",
                ));
            }
        }
        // Whoever can read the first repository must be able to read a new second one.
        self.to.ensure_header_of(self.from.format()?)?;
        for (number, cluster) in self.from.clusters()? {
            self.to.admit_as(number, &cluster)?;
        }
        // What a hostile writer adds is copied too, so expiry must be as wary in the second repository.
        if from.has_append_only_writer()? && !to.has_append_only_writer()? {
            to.note_append_only_writer()?;
        }
        self.to.record_copy_of(self.from)
    }

    /// Refuses a frame that the hosts of the destination repository may be unable to decode.
    fn check_encoding(&self, encoding: Encoding) -> Result<()> {
        match encoding {
            Encoding::Columnar(_) => self.to.compression(Some(Compression::Columnar)).map(drop),
            Encoding::Raw | Encoding::Lz4(_) | Encoding::Zstd(_) => Ok(()),
        }
    }

    /// Stores a backup's record in the destination repository. Every backup record is stored twice, and until
    /// the second copy exists, an `unfinished` marker keeps its absence from counting as damage.
    fn publish(&self, record: &BackupRecord, is_pinned: bool) -> Result<()> {
        let name = format!("{BACKUP_RECORDS}/{}", record.id);
        if is_pinned {
            PINS.put(self.to, record.id)?;
        }
        UNFINISHED.put(self.to, record.id)?;
        if !self.to.put_backup_record(&name, record)? {
            let hint = "remove the unreadable backup from the --to repository with `pgquiet expire --remove`, and run `pgquiet copy` again";
            let problem = format!(
                "the second repository already has the backup record {name}, but that record cannot be read"
            );
            return Err(Error::refused(problem, hint));
        }
        self.to.complete(record)
    }
}
