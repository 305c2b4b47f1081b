//! Which revision of a pack counts, when there are several.
//!
//! It is the first to have been stored, since anybody who may add can put another pack under a name that expiry has freed,
//! and only a pack's own index has its digests.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::objects::Objects;
use crate::format::v1::PackObject;
use crate::{BackupId, PackId, Result};

/// The revisions of one backup's packs, the first to have been stored first.
fn in_stored_order(store: &Objects, writer: BackupId) -> Result<Vec<(Timestamp, PackObject)>> {
    let prefix = format!("packs/{writer}");
    let parse = |it: store::ListedObject| {
        Some((it.stored_at, PackObject::parse(&format!("{prefix}/{}", it.name))?))
    };
    let mut all = Vec::from_iter(store.list(&prefix)?.into_iter().filter_map(parse));
    all.sort();
    Ok(all)
}

/// The revisions of a pack that the store has now, the one that counts first.
pub(crate) fn revisions_of(store: &Objects, id: PackId) -> Result<Vec<PackObject>> {
    let all = in_stored_order(&store.reopened(false), id.writer)?.into_iter();
    Ok(all.map(|(_, object)| object).filter(|it| it.id == id).collect())
}

/// The revision that counted of each of one backup's packs, when they were listed.
pub(crate) struct FirstRevisions {
    /// Leaves out revision 0, to save memory.
    rewritten: BTreeMap<PackId, PackObject>,
    /// When the newest listed object was stored. The listing says nothing of an object that is newer.
    pub newest: Option<Timestamp>,
}

impl FirstRevisions {
    pub fn list(store: &Objects, writer: BackupId) -> Result<Self> {
        let all = in_stored_order(store, writer)?;
        let mut rewritten = BTreeMap::from_iter(all.iter().rev().map(|&(_, it)| (it.id, it)));
        rewritten.retain(|_, object| object.revision != 0);
        Ok(FirstRevisions { rewritten, newest: all.last().map(|&(stored_at, _)| stored_at) })
    }

    pub fn of(&self, id: PackId) -> PackObject {
        self.rewritten.get(&id).copied().unwrap_or(PackObject::first(id))
    }
}

/// Makes the `new` revision the one that counts, by deleting the `replaced` ones and any that were stored before it.
pub(crate) fn delete_replaced(
    store: &Objects,
    new: PackObject,
    replaced: &[PackObject],
) -> Result<()> {
    // A bucket's times may be whole seconds, and a revision that is added from now on must not tie with the new one.
    if store.bucket().is_some() && store.has_append_only_writer()? {
        std::thread::sleep(Duration::from_secs(1));
    }
    let stored = revisions_of(store, new.id)?;
    let earlier = &stored[..stored.iter().position(|it| *it == new).unwrap_or(0)];
    // The one that counts goes last, so that no other ever does.
    let mut old = stored.iter().rev().filter(|it| earlier.contains(it) || replaced.contains(it));
    old.try_for_each(|it| store.delete_with_parity(&it.to_string()))
}
