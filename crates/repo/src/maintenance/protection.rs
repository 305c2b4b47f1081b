//! How well the store protects the repository from its own writers, and the renewal of S3's Object Lock.
//!
//! A bucket locks each object for a fixed period from its upload. New backups share old packs, so those locks must be
//! extended for as long as the packs are needed.

use std::collections::BTreeSet;

use jiff::Timestamp;
use quietio::Interrupt;
use store::{Bucket, ConditionalWrites, DefaultRetention, Version};

use crate::storage::id_records::HEADER;
use crate::{Repository, Result};

/// The folders whose objects no restore needs, and that are soon replaced.
const UNLOCKED_FOLDERS: [&str; 6] =
    ["cache/", "followers/", "leases/", "outcomes/", "rereads/", "schedule/"];
/// Locks are extended by this share of the period beyond it, so that only some runs need a request for each object.
const SLACK: f64 = 0.25;
const LOCKS_PER_ROUND: usize = 1024;
const PROBE: &str = "conditional-write-trial.version";

/// What the store allows this user, and what it keeps whatever they do.
pub struct Protection {
    pub conditional_writes: ConditionalWrites,
    /// Whether this user can delete or overwrite an object, so that it is no longer the current one.
    pub may_change: bool,
    /// `None` unless the store is an S3 bucket that keeps versions.
    pub versions: Option<Versions>,
    /// Why it is unknown whether the bucket keeps versions.
    pub unreadable_settings: Option<store::Error>,
}

pub struct Versions {
    /// Whether this user can delete a version that is not locked.
    pub may_delete: bool,
    pub retention: Option<DefaultRetention>,
    /// The earliest end of the locks on the oldest pack, WAL file and backup record. In the past if one has no lock.
    pub locked_until: Option<Timestamp>,
}

/// The locks that an expiry has extended.
#[derive(Debug, serde::Serialize)]
pub struct ExtendedLocks {
    pub objects: u64,
    pub until: Timestamp,
}

impl Repository {
    /// How the store locks new objects, if it does.
    pub fn default_retention(&self) -> Result<Option<DefaultRetention>> {
        Ok(self.store.bucket().map_or(Ok(None), |bucket| bucket.default_retention())?)
    }

    /// Whether the repository is set up so that some writer cannot destroy backups itself, and could only trick an expiry
    /// into that.
    pub fn distrusts_writers(&self) -> Result<bool> {
        let is_locked = match self.default_retention() {
            Err(crate::Error::Store(error)) if error.is_denied() => false,
            found => found?.is_some(),
        };
        Ok(is_locked || self.store.has_append_only_writer()?)
    }

    /// Extends the lock on every object that the repository has, if the locks are due for that. Call this after an
    /// expiry, which leaves only what the kept backups need.
    pub fn extend_locks(
        &self,
        retention: DefaultRetention,
        interrupt: &Interrupt,
    ) -> Result<Option<ExtendedLocks>> {
        let (Some(bucket), DefaultRetention { mode, period }) = (self.store.bucket(), retention)
        else {
            return Ok(None);
        };
        // The header is locked last, so its lock says that all others last as long, and no writer can forge that.
        if bucket.locked_until(HEADER, None)? > Some(Timestamp::now() + period) {
            return Ok(None);
        }
        let until =
            Timestamp::from_second((Timestamp::now() + period.mul_f64(1.0 + SLACK)).as_second())
                .unwrap_or(Timestamp::MAX);
        let all = bucket.versions("")?.unwrap_or_default();
        let present = BTreeSet::from_iter(
            all.iter().filter(|it| it.is_latest && !it.is_delete_marker).map(|it| &it.object.name),
        );
        // If a hostile writer has overwritten an object, an earlier version is the true one.
        let is_needed = |Version { object, is_delete_marker, .. }: &&Version| {
            !is_delete_marker
                && present.contains(&object.name)
                && !UNLOCKED_FOLDERS.iter().any(|it| object.name.starts_with(it))
        };
        let (headers, others): (Vec<_>, Vec<_>) =
            all.iter().filter(is_needed).partition(|it| it.object.name == HEADER);
        for round in others.chunks(LOCKS_PER_ROUND).chain(headers.rchunks(1)) {
            interrupt.check()?;
            self.store
                .each(round, |version| bucket.lock(version, &mode, until))
                .into_iter()
                .collect::<store::Result<()>>()?;
        }
        Ok(Some(ExtendedLocks { objects: (headers.len() + others.len()) as u64, until }))
    }

    /// Finds out by trying what this user can do to a repository that is reached over a network.
    pub fn protection(&self) -> Result<Option<Protection>> {
        if !self.store.is_remote() {
            return Ok(None);
        }
        self.try_writing()?;
        let may_change = self.store.may_delete() || self.store.try_overwriting()?;
        let (versions, unreadable_settings) =
            match self.store.bucket().map(|it| self.versions_in(&it)) {
                Some(Err(crate::Error::Store(error))) if error.is_denied() => (None, Some(error)),
                found => (found.transpose()?.flatten(), None),
            };
        Ok(Some(Protection {
            conditional_writes: self.store.conditional_writes()?,
            may_change,
            versions,
            unreadable_settings,
        }))
    }

    fn versions_in(&self, bucket: &Bucket) -> Result<Option<Versions>> {
        if !bucket.keeps_versions()? {
            return Ok(None);
        }
        let (retention, mut ends) = (bucket.default_retention()?, Vec::new());
        for folder in ["packs", "wal", "backups"].into_iter().filter(|_| retention.is_some()) {
            if let Some(oldest) = self.store.list(folder)?.into_iter().min_by_key(|it| it.stored_at)
            {
                ends.push(
                    bucket
                        .locked_until(&format!("{folder}/{}", oldest.name), None)?
                        .unwrap_or_default(),
                );
            }
        }
        let may_delete = retention.is_none() && self.try_deleting_version(bucket)?;
        Ok(Some(Versions { may_delete, retention, locked_until: ends.into_iter().min() }))
    }

    fn try_deleting_version(&self, bucket: &Bucket) -> Result<bool> {
        self.store.put_if_absent(PROBE, b"\n")?;
        let versions = bucket.versions(PROBE)?.unwrap_or_default();
        match versions.iter().try_for_each(|it| bucket.delete_version(it)) {
            Err(error) if error.is_denied() => Ok(false),
            deleted => Ok(deleted.map(|()| true)?),
        }
    }
}
