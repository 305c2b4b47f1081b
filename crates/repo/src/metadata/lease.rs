//! Leases: files in the repository by which a running command tells `pgquiet expire`, on any host, which
//! backups and WAL not to delete.
//!
//! A command renews or extends its lease by storing another numbered file, and deletes them all when it ends.
//! `pgquiet expire` cancels the lease of a command that seems to have died. That is safe even if the command
//! is alive: a backup is first prevented from ever finishing, and a command that reads deleted data fails,
//! since it checks every byte.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use jiff::Timestamp;
use quietio::Observer;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::error::split_damage;
use crate::format::v1::{HeldWal, LeaseRecord, Process, Purpose};
use crate::storage::objects::Objects;
use crate::{BackupId, Error, Repository, Result};

const LEASES: &str = "leases";
/// In place of a number, this ends the lease of a holder that may not delete its records.
const ENDED: &str = "ended";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);
const LIFETIME_SECONDS: i64 = 24 * 3600;
const FILL_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// The backups and archived WAL that running commands and restored servers protect from expiry with their
/// leases.
#[derive(Default)]
pub struct Leased {
    pub backups: BTreeSet<BackupId>,
    pub wal: Vec<HeldWal>,
}

impl Process {
    fn current() -> Option<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let namespace = std::fs::metadata("/proc/self/ns/pid").ok()?.ino();
        let realm = format!("{}/{namespace}", boot.trim());
        Some(Process { realm, pid: std::process::id() as i32 })
    }

    fn has_ended(&self) -> bool {
        Process::current().is_some_and(|current| current.realm == self.realm)
            && Pid::from_raw(self.pid.max(0))
                .is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
    }
}

fn record_name(id: BackupId, number: u32) -> String {
    format!("{LEASES}/{id}.{number:04}")
}

/// Deletes a lease's records or, if this user may not, adds the one that ends the lease.
fn end(store: &Objects, id: BackupId, numbers: impl IntoIterator<Item = u32>) -> Result<()> {
    for number in numbers {
        if !store.tidy(&record_name(id, number))? {
            let (at, backups) = (Timestamp::now(), BTreeSet::new());
            let record =
                LeaseRecord { at, purpose: Purpose::Read, backups, wal: None, process: None };
            return store.put_record(&format!("{LEASES}/{id}.{ENDED}"), &record).map(drop);
        }
    }
    Ok(())
}

fn age_seconds(at: Timestamp) -> i64 {
    Timestamp::now().as_second() - at.as_second()
}

/// The state of one lease, by which a command keeps backups from being deleted. Each renewal stores another
/// numbered file in the repository, so the command shares this state with its renewing thread.
struct Series {
    store: Arc<Objects>,
    id: BackupId,
    purpose: Purpose,
    wal: Option<HeldWal>,
    /// The number of lease files that this command has tried to store (one per renewal or addition), and the
    /// backups that the lease keeps from being deleted.
    state: Mutex<(u32, BTreeSet<BackupId>)>,
}

impl Series {
    fn extend(&self, more: &[BackupId]) -> Result<()> {
        let (count, backups) = &mut *self.state.lock().expect("poisoned mutex");
        backups.extend(more);
        *count += 1;
        let (purpose, backups, process) = (self.purpose, backups.clone(), Process::current());
        let record = LeaseRecord { at: Timestamp::now(), purpose, backups, wal: self.wal, process };
        self.store.put_record(&record_name(self.id, *count - 1), &record).map(drop)
    }
}

/// Protects backups from expiry until it is dropped.
pub struct Lease {
    series: Arc<Series>,
    renewal: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    /// The same lease in the second repository.
    in_second: Option<Box<Lease>>,
}

impl Lease {
    pub(crate) fn take(
        repository: &Repository,
        purpose: Purpose,
        backups: &[BackupId],
    ) -> Result<Self> {
        Lease::take_with_wal(repository, purpose, backups, None)
    }

    fn take_with_wal(
        repository: &Repository,
        purpose: Purpose,
        backups: &[BackupId],
        wal: Option<HeldWal>,
    ) -> Result<Self> {
        let (store, id) = (Arc::clone(&repository.store), BackupId::generate());
        let series = Arc::new(Series { store, id, purpose, wal, state: Mutex::default() });
        let (running, ended) = mpsc::channel();
        let renewed = Arc::clone(&series);
        let thread = std::thread::spawn(move || {
            while ended.recv_timeout(RENEWAL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                // A failed renewal is ignored: the lease keeps backups from being deleted for a day, and
                // renewal is tried every hour.
                let _ = renewed.extend(&[]);
            }
        });
        let lease = Lease { series, renewal: Some((running, thread)), in_second: None };
        lease.hold(backups).map(|()| lease)
    }

    pub(crate) fn id(&self) -> BackupId {
        self.series.id
    }

    /// Whether this process's lease against expiry is still stored in the repository. `pgquiet expire` may
    /// have revoked it or, if this process was revived from a snapshot of its machine, the original process
    /// may have released it.
    pub(crate) fn is_in_force(&self) -> Result<bool> {
        Ok(self.series.store.has(&record_name(self.id(), 0))?)
    }

    /// Asks `pgquiet expire` not to delete `backups` while this lease is held. A deletion may already be
    /// under way, so the caller must check afterwards that each backup still exists.
    pub(crate) fn hold(&self, backups: &[BackupId]) -> Result<()> {
        self.series.extend(backups)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.renewal.take() {
            drop(running);
            let _ = thread.join();
        }
        let count = self.series.state.lock().expect("poisoned mutex").0;
        // A lease file that cannot be deleted does little harm: after a day at most, it no longer keeps
        // `pgquiet expire` from removing backups.
        let _ = end(&self.series.store, self.id(), 0..count);
    }
}

/// A lease by which a command or a restored server protects backups and WAL, as `pgquiet expire` reads it.
#[derive(Default)]
pub(crate) struct LeaseHolder {
    pub backups: BTreeSet<BackupId>,
    pub wal: Option<HeldWal>,
    /// One of the lease's records is damaged, so the lease may protect more backups from expiry than are
    /// known.
    pub is_unreadable: bool,
    pub is_alive: bool,
    pub is_expiry: bool,
    is_fill: bool,
    may_write: bool,
    /// The lease has its last record, so the others have not been read.
    has_ended: bool,
    records: Vec<String>,
}

impl Repository {
    /// Keeps `backups` from expiry while they are read. A repository that cannot be written can
    /// still be read, so failing to take the lease is only worth a warning.
    pub fn lease(&self, backups: &[BackupId], observer: &dyn Observer) -> Option<Lease> {
        let warn = |error: &Error| {
            let cause = match error {
                Error::Store(error) => error.cause.to_string(),
                other => other.to_string(),
            };
            observer.warn(&format!(
                "holding no lease to protect the backup from expiry, since the repository cannot be written ({cause}); if `pgquiet expire` removes the backup meanwhile, this command will fail"
            ));
        };
        if self.as_of().is_some() {
            return None;
        }
        let mut lease = Lease::take(self, Purpose::Read, backups).inspect_err(warn).ok()?;
        lease.in_second =
            self.second.as_ref().and_then(|it| it.lease(backups, observer)).map(Box::new);
        Some(lease)
    }

    /// Tells restores that WAL may be being deleted. Returns `None` if the disk is too full for that.
    pub fn lease_for_expiry(&self) -> Result<Option<Lease>> {
        crate::error::unless_disk_is_full(Lease::take(self, Purpose::Expire, &[]))
    }

    pub fn is_expiry_running(&self) -> Result<bool> {
        Ok(self.holders()?.values().any(|holder| holder.is_expiry && holder.is_alive))
    }

    /// Keeps archived WAL from expiry while a command may have to read it.
    pub fn lease_wal(&self, wal: HeldWal) -> Result<Lease> {
        Lease::take_with_wal(self, Purpose::Read, &[], Some(wal))
    }

    /// Takes a lease against expiry that outlives this process, for a restored server. The lease protects
    /// `backups` with the WAL that follows them, and also the archived `wal`.
    pub fn lease_for_server(
        &self,
        backups: BTreeSet<BackupId>,
        wal: Option<HeldWal>,
    ) -> Result<BackupId> {
        let (id, at) = (BackupId::generate(), Timestamp::now());
        let record = LeaseRecord { at, purpose: Purpose::Read, backups, wal, process: None };
        self.store.put_record(&record_name(id, 0), &record).map(|_| id)
    }

    /// Takes or extends the lease `id`, which keeps `backup` from expiry while a data directory is filled from it.
    ///
    /// That directory may have the only copy of later commits, and its host may be down for long. So the record is
    /// dated ahead, which makes every release honour it for [`FILL_LIFETIME`] more.
    pub fn extend_lease_for_fill(&self, id: BackupId, backup: BackupId) -> Result<()> {
        let number = self.lease_numbers(id)?.last().map_or(0, |last| last.saturating_add(1));
        let (at, backups) = (Timestamp::now() + FILL_LIFETIME, [backup].into());
        let record = LeaseRecord { at, purpose: Purpose::Read, backups, wal: None, process: None };
        self.store.put_record(&record_name(id, number), &record).map(drop)
    }

    /// Ends the leases that [`Repository::extend_lease_for_fill`] has taken on any of `backups`, unless a running
    /// command, which may be the filler, holds that backup too.
    pub fn abandon_fills(&self, backups: &[BackupId]) -> Result<()> {
        let (fills, others): (Vec<_>, Vec<_>) =
            self.holders()?.into_iter().partition(|(_, holder)| holder.is_fill);
        let is_in_use = |backup| {
            others
                .iter()
                .any(|(_, it)| it.is_alive && it.wal.is_none() && it.backups.contains(backup))
        };
        (fills.iter())
            .filter(|(_, fill)| {
                fill.backups.iter().all(|it| backups.contains(it) && !is_in_use(it))
            })
            .try_for_each(|(id, _)| self.end_lease(*id))
    }

    /// Renews the lease that keeps `pgquiet expire` from deleting the backup or WAL that a restored server
    /// still needs. Does nothing if the lease has ended, or was renewed within the last hour.
    pub fn renew_lease(&self, id: BackupId) -> Result<()> {
        let Some(last) = self.lease_numbers(id)?.pop_last() else { return Ok(()) };
        let is_due = |it: &LeaseRecord| age_seconds(it.at) >= RENEWAL_INTERVAL.as_secs() as i64;
        if let Some(record) = self.store.record(&record_name(id, last))?.filter(is_due) {
            let renewed = LeaseRecord { at: Timestamp::now(), ..record };
            self.store.put_record(&record_name(id, last.saturating_add(1)), &renewed)?;
        }
        Ok(())
    }

    pub fn end_lease(&self, id: BackupId) -> Result<()> {
        end(&self.store, id, self.lease_numbers(id)?)
    }

    fn lease_numbers(&self, id: BackupId) -> Result<BTreeSet<u32>> {
        self.store.parse_names(LEASES, &format!("{id}."))
    }

    /// The backups and WAL that running commands and restored servers have asked `pgquiet expire` not to
    /// delete. `None` if one of those requests (leases) cannot be read.
    pub fn leased(&self) -> Result<Option<Leased>> {
        let mut leased = Leased::default();
        for holder in self.holders()?.into_values().filter(|holder| holder.is_alive) {
            if holder.is_unreadable {
                return Ok(None);
            }
            // A restored server already has its backup's data, and needs only the WAL.
            leased.backups.extend(holder.backups.into_iter().filter(|_| holder.wal.is_none()));
            leased.wal.extend(holder.wal);
        }
        Ok(Some(leased))
    }

    pub(crate) fn holders(&self) -> Result<BTreeMap<BackupId, LeaseHolder>> {
        let is_recent = |at| age_seconds(at) < LIFETIME_SECONDS;
        let mut holders = BTreeMap::<BackupId, LeaseHolder>::new();
        let all = self.store.list(LEASES)?;
        let ended = BTreeSet::<BackupId>::from_iter(
            all.iter()
                .filter_map(|it| it.name.strip_suffix(ENDED)?.strip_suffix('.')?.parse().ok()),
        );
        for listed in &all {
            let Some(Ok(id)) = listed.name.split_once('.').map(|(id, _)| id.parse()) else {
                continue;
            };
            let name = format!("{LEASES}/{}", listed.name);
            if ended.contains(&id) {
                let holder = holders.entry(id).or_default();
                holder.records.push(name);
                holder.has_ended = true;
                continue;
            }
            let found = split_damage(self.store.record::<LeaseRecord>(&name))?;
            let Some(found) = found.transpose() else { continue };
            let holder = holders.entry(id).or_default();
            holder.records.push(name);
            holder.may_write |=
                found.as_ref().map_or(true, |record| record.purpose == Purpose::Backup);
            match found {
                Ok(LeaseRecord { at, purpose, backups, wal, process }) => {
                    holder.is_fill = purpose == Purpose::Read && wal.is_none() && process.is_none();
                    holder.wal = holder.wal.or(wal);
                    holder.is_expiry |= purpose == Purpose::Expire;
                    holder.backups.extend(backups);
                    holder.is_alive |= is_recent(at) && !process.is_some_and(|it| it.has_ended());
                }
                Err(_) => {
                    holder.is_unreadable = true;
                    holder.is_alive |= is_recent(id.began_at());
                }
            }
        }
        Ok(holders)
    }

    pub(crate) fn break_lease(&self, id: BackupId, holder: &LeaseHolder) -> Result<()> {
        // Anybody who may add can end a lease, so a backup may still be running.
        let first = holder
            .has_ended
            .then(|| self.store.undamaged_record::<LeaseRecord>(&record_name(id, 0)));
        if holder.may_write
            || first.transpose()?.flatten().is_some_and(|it| it.purpose == Purpose::Backup)
        {
            self.revoke(id)?;
        }
        holder.records.iter().try_for_each(|name| Ok(self.store.delete(name)?))
    }

    /// Refuses a command that cannot do without deleting, before it begins.
    pub(crate) fn require_right_to_delete(&self, action: &str) -> Result<()> {
        if self.store.is_remote() {
            crate::error::unless_disk_is_full(self.try_writing())?;
        }
        self.store.may_delete().then_some(()).ok_or_else(|| {
            Error::refused(
                format!("cannot {action}, since this user may only add to {}", self.location()),
                "run the command on another host, with credentials that may delete",
            )
        })
    }

    /// Tests that the repository can be written, by storing a small lease record and deleting it.
    pub fn try_writing(&self) -> Result<()> {
        Lease::take(self, Purpose::Read, &[]).map(drop)
    }
}
