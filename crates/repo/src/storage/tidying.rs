//! Deletes objects that are merely no longer needed, if this user may delete at all. `pgquiet expire` deletes the rest.

use std::sync::atomic::Ordering;

use super::objects::Objects;
use super::parity::parity_name;
use crate::Result;

/// The marker that some writer has been refused a deletion. Such a writer cannot remove the marker either.
const APPEND_ONLY: &str = "append-only";

impl Objects {
    /// Deletes an object whose staying does no harm. Returns false if this user may not delete.
    pub fn tidy(&self, name: &str) -> Result<bool> {
        if !self.may_delete() {
            return Ok(false);
        }
        match self.delete(name) {
            // In a folder, whoever may add may also delete, so a refusal there is a fault.
            Err(error) if error.is_denied() && self.is_remote() => {
                // Expired credentials are refused too, but then so is the marker.
                self.note_append_only_writer()?;
                self.is_append_only.store(true, Ordering::Relaxed);
                Ok(false)
            }
            deleted => Ok(deleted.map(|()| true)?),
        }
    }

    /// As [`Objects::delete_with_parity`], where the object's staying does no harm.
    pub fn tidy_with_parity(&self, name: &str) -> Result<bool> {
        Ok(self.tidy(&parity_name(name))? && self.tidy(name)?)
    }

    /// False once the store has refused this process a deletion.
    pub fn may_delete(&self) -> bool {
        !self.is_append_only.load(Ordering::Relaxed)
    }

    pub fn note_append_only_writer(&self) -> Result<()> {
        self.put_marker(APPEND_ONLY).map(drop)
    }

    pub fn has_append_only_writer(&self) -> Result<bool> {
        Ok(self.has(APPEND_ONLY)?)
    }

    /// Whether this user, who has been refused a deletion, may overwrite an object all the same.
    pub fn try_overwriting(&self) -> Result<bool> {
        match self.replace_record(APPEND_ONLY, &crate::envelope::Empty {}) {
            Err(crate::Error::Store(error)) if error.is_denied() => Ok(false),
            replaced => replaced.map(|()| true),
        }
    }
}
