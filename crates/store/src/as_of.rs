//! A store as it was at an earlier time, for reading only.
//!
//! In every store, objects that were stored later are left out. In an S3 bucket that keeps versions, those that were
//! deleted or overwritten later are there again.

use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use quietio::WriteWindow;

use crate::{Bucket, Error, ListedObject, Object, Result, Store, Upload, Version};

pub struct AsOf {
    store: Arc<dyn Store>,
    time: Timestamp,
    /// The bucket, if its versions are read.
    bucket: Option<Bucket>,
    is_exempt: fn(&str) -> bool,
}

impl AsOf {
    /// The objects that the store has now, and either had at `time` already or that are exempt from that.
    pub fn without_later_objects(
        store: Arc<dyn Store>,
        time: Timestamp,
        is_exempt: fn(&str) -> bool,
    ) -> Self {
        AsOf { store, time, bucket: None, is_exempt }
    }

    /// Reads the versions that were current at the time instead, if the store is a bucket that keeps versions.
    pub fn with_earlier_versions(self) -> Result<Self> {
        let Some(bucket) = self.store.bucket() else { return Ok(self) };
        // A bucket whose versioning has been suspended since still has its versions, and a user may be allowed to list
        // versions but not to read the bucket's settings.
        let has_versions = match bucket.has_kept_versions() {
            Err(error) if error.is_denied() => true,
            found => found?,
        };
        Ok(AsOf { bucket: has_versions.then_some(bucket), ..self })
    }

    pub fn reads_versions(&self) -> bool {
        self.bucket.is_some()
    }

    fn versions(&self, start: &str) -> Result<Option<Vec<Version>>> {
        self.bucket.as_ref().map_or(Ok(None), |it| it.versions_at(start, self.time))
    }

    /// Whether an object that the store has now was there at the time.
    fn is_old_enough(&self, name: &str, object: &dyn Object) -> Result<bool> {
        match object.stored_at() {
            _ if (self.is_exempt)(name) => Ok(true),
            // HTTP rounds the time down to a second, and a listing may not.
            Some(at) if at.subsec_nanosecond() == 0 && at.as_second() == self.time.as_second() => {
                let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
                Ok(self.list(folder)?.iter().any(|it| it.name == file))
            }
            at => Ok(at <= Some(self.time)),
        }
    }

    fn refuse<T>(&self, action: &'static str, name: &str) -> Result<T> {
        let cause = io::Error::new(io::ErrorKind::ReadOnlyFilesystem, "the past cannot be changed");
        Err(Error {
            action,
            location: format!("{}/{name}", self.location()),
            cause,
            hint: Some("leave out --as-of"),
        })
    }
}

impl Store for AsOf {
    fn location(&self) -> String {
        format!("{} as of {}", self.store.location(), self.time)
    }

    fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(self.list("")?.iter().all(|it| it.name.starts_with(crate::cloud::TRIAL)))
    }

    fn clone_alignment(&self) -> u32 {
        self.store.clone_alignment()
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        let found = match self.versions(name)?.zip(self.bucket.as_ref()) {
            Some((versions, bucket)) => versions
                .into_iter()
                .find(|it| it.object.name == name)
                .map(|it| bucket.open(it))
                .transpose()?,
            None => {
                let object = self.store.open(name)?;
                self.is_old_enough(name, &*object)?.then_some(object)
            }
        };
        let location = format!("{}/{name}", self.store.location());
        found.ok_or(Error {
            action: "read",
            location,
            cause: io::ErrorKind::NotFound.into(),
            hint: None,
        })
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let folder = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let within = |Version { object, .. }| {
            Some(ListedObject { name: object.name.strip_prefix(&folder)?.into(), ..object })
        };
        Ok(match self.versions(&folder)? {
            Some(versions) => versions.into_iter().filter_map(within).collect(),
            None => self
                .store
                .list(prefix)?
                .into_iter()
                .filter(|it| {
                    it.stored_at <= self.time || (self.is_exempt)(&format!("{folder}{}", it.name))
                })
                .collect(),
        })
    }

    fn create(&self, name: &str, _: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        self.refuse("write", name)
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.refuse("delete", name)
    }

    fn make_durable(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        Ok(())
    }
}
