//! Takes from a second repository what the first lacks or has damaged.
//!
//! The two may have different keys, and different revisions of a pack, so bytes are never mixed within an object.
//! Each reader turns to the second repository for a whole record or frame, which is then checked as usual.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quietio::Observer;
use store::ListedObject;

use super::objects::Objects;
use crate::{Result, split_damage};

/// The folders that `pgquiet copy` fills with the same names. Marks, leases and keys are each repository's own.
const COPIED_FOLDERS: [&str; 7] =
    ["arrivals", "backups", "generations", "production", "reused", "spares", "wal"];

pub(crate) struct Second {
    pub store: Arc<Objects>,
    pub observer: Arc<dyn Observer + Send>,
    pub has_supplied: AtomicBool,
}

impl Second {
    /// Notes that `what` has been taken from the second repository, and tells the user the first time.
    pub fn note(&self, what: &str) {
        if !self.has_supplied.swap(true, Ordering::Relaxed) {
            self.observer.note(&format!("taking {what}, and whatever else the first repository lacks or has damaged, from {}", self.store.place));
        }
    }
}

impl Objects {
    fn second_for(&self, name: &str) -> Option<&Second> {
        self.second
            .as_deref()
            .filter(|_| COPIED_FOLDERS.contains(&name.split('/').next().unwrap_or_default()))
    }

    /// As [`store::Store::list`], with the objects that only the second repository has.
    pub fn list(&self, prefix: &str) -> store::Result<Vec<ListedObject>> {
        let mut listed = (**self).list(prefix)?;
        if let Some(second) = self.second_for(prefix) {
            listed.extend(second.store.list(prefix)?);
            listed.sort_by(|left, right| left.name.cmp(&right.name));
            listed.dedup_by(|later, first| later.name == first.name);
        }
        Ok(listed)
    }

    pub fn has(&self, name: &str) -> store::Result<bool> {
        Ok((**self).has(name)?
            || self.second_for(name).map_or(Ok(false), |it| it.store.has(name))?)
    }

    /// Returns `first`, the outcome of reading the object `name` here, unless the object is absent or damaged and
    /// `read` gets it from the second repository.
    pub fn or_from_second<T>(
        &self,
        name: &str,
        first: Result<Option<T>>,
        read: impl FnOnce(&Arc<Objects>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let is_lacking = first.as_ref().map_or_else(|error| error.is_damage(), Option::is_none);
        let Some(second) = self.second_for(name).filter(|_| is_lacking) else { return first };
        match split_damage(read(&second.store))? {
            Ok(Some(found)) => {
                second.note(name);
                Ok(Some(found))
            }
            // An object that only the second repository has must not seem absent because it is damaged there.
            Err(damage) if first.is_ok() => Err(crate::Error::Damaged(damage)),
            _ => first,
        }
    }
}
