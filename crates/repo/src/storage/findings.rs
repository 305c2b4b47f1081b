//! What a command has found wrong with the objects that it has read, and the marks by which it tells later commands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use quietio::Observer;

use crate::storage::objects::Objects;
use crate::{Damage, Result};

/// The mark on an object that was read only with the help of its parity, and is still damaged.
pub(crate) const UNMENDED: &str = "unmended";
/// The mark on an object that a backup has mended. It keeps `status` warning until `verify` has read everything.
pub(crate) const MENDED: &str = "mended";

/// What is wrong with one object, from the mildest to the worst.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Finding {
    /// A read has turned to the object's parity, and has not ended yet.
    Suspect,
    /// The object is intact, and has no parity of its present contents.
    NoParity,
    DamagedParity(Damage),
    /// The object is damaged, and its parity made up for that.
    Healed(Damage),
    Unreadable,
}

#[derive(Default)]
pub(crate) struct Findings {
    /// Whether the command checks parity too, and mends what it finds. Other commands leave marks.
    pub is_examining: bool,
    pub observer: Option<Arc<dyn Observer + Send>>,
    by_object: Mutex<BTreeMap<String, Finding>>,
}

impl Findings {
    pub fn of_examination() -> Self {
        Findings { is_examining: true, ..Findings::default() }
    }

    pub fn reported_to(observer: Arc<dyn Observer + Send>) -> Self {
        Findings { observer: Some(observer), ..Findings::default() }
    }

    fn locked(&self) -> MutexGuard<'_, BTreeMap<String, Finding>> {
        self.by_object.lock().expect("poisoned mutex")
    }

    pub fn has(&self, name: &str) -> bool {
        self.locked().contains_key(name)
    }

    pub fn all(&self) -> BTreeMap<String, Finding> {
        self.locked().clone()
    }

    pub fn forget(&self, name: &str) {
        self.locked().remove(name);
    }
}

impl Objects {
    /// Notes a finding about the object `name`, unless one of that kind or a worse one is known.
    pub fn note(&self, name: &str, finding: Finding) {
        let is_news = |known: &Finding| {
            std::mem::discriminant(known) != std::mem::discriminant(&finding) && *known < finding
        };
        {
            let mut findings = self.findings.locked();
            if !findings.get(name).is_none_or(is_news) {
                return;
            }
            findings.insert(name.into(), finding.clone());
        }
        if let (Finding::Healed(damage), false) = (finding, self.findings.is_examining) {
            if let Some(observer) = &self.findings.observer {
                observer.warn(&format!(
                    "the repository is damaged, and its parity has made up for that: {damage}\n\
                     hint: run `pgquiet verify`, which mends the damage, and check the repository's disk"
                ));
            }
            // A failure is ignored, so that a read-only repository can be restored from.
            let _ = self.put_marker(&format!("{UNMENDED}/{name}"));
        }
    }

    /// The names of the objects that have the `mark`, [`UNMENDED`] or [`MENDED`].
    pub fn marked(&self, mark: &str) -> Result<BTreeSet<String>> {
        self.parse_names(mark, "")
    }

    pub fn unmark(&self, mark: &str, name: &str) -> Result<()> {
        let marker = format!("{mark}/{name}");
        self.tidy(&marker)?;
        for (end, _) in marker.rmatch_indices('/') {
            self.remove_empty_prefix(&marker[..end]);
        }
        Ok(())
    }
}
