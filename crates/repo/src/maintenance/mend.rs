//! Mends what an examination has found: replaces each damaged object with its healed bytes, and gives parity to the
//! objects that lack it. The bytes are handled as stored, so no private key is needed.

mod records;
mod replacement;

use std::collections::BTreeSet;

use quietio::{FRAME_BYTES, Observer, Pacer, WorkerPool};
pub use records::examine as examine_records;
use serde::Serialize;

use self::replacement::{Replacement, Version};
use super::expire::take_sole_lease;
use super::verify;
use crate::format::parity::ParityEncoder;
use crate::format::v1::PackObject;
use crate::storage::findings::{Finding, MENDED, UNMENDED};
use crate::storage::groups::StoredGroup;
use crate::storage::healing::HealingObject;
use crate::storage::pack_cache::list_packs;
use crate::storage::parity::{Protection, parity_name};
use crate::storage::revisions::revisions_of;
use crate::{Damage, Error, PackKind, Repository, Result, split_damage};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The damage that the storage did, and that has been undone.
    pub mended: Vec<Damage>,
    /// The damage that readers get past with the help of parity or of a second copy, and that is still there.
    pub unmended: Vec<Damage>,
    /// How many intact objects had no parity, and have been given it.
    pub given_parity: u64,
}

impl Report {
    pub fn is_clean(&self) -> bool {
        self.mended.is_empty() && self.unmended.is_empty()
    }
}

/// Mends what has been read through `examined`, a handle from [`Repository::for_examination`]. If the repository
/// cannot be written to, that is a warning, and the damage is reported as unmended.
pub fn mend(examined: &Repository, pacer: &Pacer, observer: &dyn Observer) -> Result<Report> {
    let mut report = Report::default();
    let is_damage = |it: &Finding| matches!(it, Finding::Healed(_) | Finding::DamagedParity(_));
    // An expiry must not delete an object between its reading and its replacing, which would bring it back.
    let lease =
        examined.store.findings.all().values().any(is_damage).then(|| take_sole_lease(examined));
    match lease.transpose().and_then(|_lease| mend_objects(examined, pacer, &mut report)) {
        Err(error @ Error::Interrupted(_)) => return Err(error),
        Err(error) => {
            observer.warn(&format!("could not mend the repository or add to its parity: {error}"))
        }
        Ok(()) => {}
    }
    for (name, finding) in examined.store.findings.all() {
        if let Finding::Healed(damage) | Finding::DamagedParity(damage) = finding {
            let _ = examined.store.put_marker(&format!("{UNMENDED}/{name}"));
            report.unmended.push(damage);
        }
    }
    Ok(report)
}

/// As [`mend`], for a caller that has kept expiries out. What has not been mended stays among the findings.
pub(crate) fn mend_objects(
    examined: &Repository,
    pacer: &Pacer,
    report: &mut Report,
) -> Result<()> {
    // Missing parity is added last, so that a disk with little room is used for the damage first.
    let mut findings = Vec::from_iter(examined.store.findings.all());
    findings.sort_by_key(|(_, finding)| *finding == Finding::NoParity);
    for (name, finding) in findings {
        let is_record = !is_data(&name);
        let outcome = match &finding {
            Finding::Suspect | Finding::Unreadable => continue,
            _ if is_record => records::mend(examined, &name)?,
            Finding::Healed(_) => replace_with_healed(examined, &name, pacer)?,
            _ => replace_parity(examined, &name, pacer)?,
        };
        if outcome != Outcome::Failed {
            examined.store.findings.forget(&name);
        }
        match (outcome, finding) {
            (Outcome::Mended, Finding::Healed(damage) | Finding::DamagedParity(damage)) => {
                report.mended.push(damage);
                examined.store.unmark(UNMENDED, &name)?;
            }
            (Outcome::Mended, _) => report.given_parity += u64::from(!is_record),
            _ => {}
        }
    }
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Mended,
    /// The object has been deleted on purpose since it was read.
    Obsolete,
    Failed,
}

/// Whether the object is a pack, a WAL file or a group's data, and not a record.
pub(crate) fn is_data(name: &str) -> bool {
    name.starts_with("packs/") || name.starts_with("wal/") || name.ends_with(".data")
}

fn protection_of(
    repository: &Repository,
    name: &str,
    object: &HealingObject,
) -> Result<Protection> {
    Ok(match PackObject::parse(name) {
        Some(pack) => {
            let opened = split_damage(repository.pack(pack.id))?;
            Protection::of_pack(opened.map_or(PackKind::Files, |pack| pack.index.kind))
        }
        None if name.starts_with("wal/") => Protection::of_wal(object.has_appended_parity()?),
        None => Protection::OF_GROUP,
    })
}

fn replace_with_healed(repository: &Repository, name: &str, pacer: &Pacer) -> Result<Outcome> {
    let store = repository.store();
    let version = Version::of(store, name)?;
    let object = match (HealingObject::open(store, name)?, PackObject::parse(name)) {
        (Some(object), _) => object,
        (None, Some(PackObject { id, .. }))
            if list_packs(store, Some(id.writer))?.keys().all(|other| other.id != id) =>
        {
            HealingObject::lost(store, name)
        }
        (None, _) => return Ok(Outcome::Obsolete),
    };
    let protection = protection_of(repository, name, &object)?;
    let mut replacement = Replacement::start(store, name, protection, pacer)?;
    let is_whole = object.read_healed(|bytes| {
        pacer.throttle(bytes.len() as u64)?;
        replacement.append(bytes)
    })?;
    // A replaced pack has a new time, so another revision, which may be forged, would count instead. Expiry mends such a pack.
    let has_rival = match PackObject::parse(name) {
        Some(pack) if store.has_append_only_writer()? => revisions_of(store, pack.id)?.len() > 1,
        _ => false,
    };
    if is_whole && !has_rival { replacement.finish(&version) } else { Ok(Outcome::Failed) }
}

/// Computes the parity of an object that has just been found intact, and stores it.
fn replace_parity(repository: &Repository, name: &str, pacer: &Pacer) -> Result<Outcome> {
    let store = repository.store();
    let version = Version::of(store, name)?;
    let Some(object) = HealingObject::open(store, name)? else { return Ok(Outcome::Obsolete) };
    // Once the end of a group's parity is damaged, only the group's record says where its data ends.
    let size = StoredGroup::with_data(store, name)?.map_or(object.size(), |it| it.record.data.size);
    let (protection, _fetched) =
        (protection_of(repository, name, &object)?, object.prefetch(0..size));
    let pieces = (0..size).step_by(FRAME_BYTES).map(|offset| {
        let length = (size - offset).min(FRAME_BYTES as u64);
        pacer.throttle(length)?;
        object.read(offset, length as usize)
    });
    let write = || {
        if !protection.is_appended {
            let mut encoder = ParityEncoder::new(protection.min_parity);
            pieces.into_iter().try_for_each(|piece| piece.map(|bytes| encoder.append(&bytes)))?;
            store.replace(&parity_name(name), &encoder.finish().0)?;
            return Ok(Outcome::Mended);
        }
        let mut replacement = Replacement::start(store, name, protection, pacer)?;
        pieces.into_iter().try_for_each(|piece| replacement.append(&piece?))?;
        replacement.finish(&version)
    };
    if size == 0 {
        return Ok(Outcome::Failed);
    }
    Ok(split_damage(write())?.unwrap_or(Outcome::Failed))
}

/// The parity groups that can no longer be relied on to rebuild a member.
#[derive(Default)]
pub struct UselessGroups {
    groups: Vec<StoredGroup>,
    /// The damage to the groups' data that nothing heals.
    pub damage: Vec<Damage>,
}

impl UselessGroups {
    /// Deletes the groups' data, so that `status` shows their members as not covered, and the next expiry groups
    /// them anew. Every member must have been found intact.
    pub fn delete_data(&self, repository: &Repository) -> Result<()> {
        self.groups.iter().try_for_each(|group| group.delete_data(repository.store()))
    }
}

pub fn examine_groups(examined: &Repository, pacer: &Pacer) -> Result<UselessGroups> {
    let (store, mut useless) = (examined.store(), UselessGroups::default());
    let (groups, packs) = (StoredGroup::all(store)?, list_packs(store, None)?);
    for group in groups {
        // The first release's `pgquiet copy` may store other frames under a lost member's name.
        let is_other = |(pack, size): (PackObject, u64)| {
            packs.get(&pack).is_some_and(|&it| it != size) && !store.findings.has(&pack.to_string())
        };
        let damage = examine_group(examined, &group, pacer)?;
        if damage.is_some() || group.members().any(is_other) {
            useless.groups.push(group);
        }
        useless.damage.extend(damage);
    }
    Ok(useless)
}

pub(crate) fn examine_group(
    examined: &Repository,
    group: &StoredGroup,
    pacer: &Pacer,
) -> Result<Option<Damage>> {
    let store = examined.store();
    // A group has no data while it is being stored or deleted.
    let is_damaged = !group.check(store, pacer)? && store.has(&group.data_name())?;
    let problem =
        "is damaged beyond repair, so its parity group must be built again by `pgquiet expire`";
    Ok(is_damaged.then(|| Damage::new(group.data_name(), problem)))
}

/// The marks that readers and backups had put on damaged objects when an examination began.
pub struct Marks {
    pub(crate) unmended: BTreeSet<String>,
    mended: BTreeSet<String>,
}

impl Marks {
    pub fn read(repository: &Repository) -> Result<Self> {
        let store = repository.store();
        Ok(Marks { unmended: store.marked(UNMENDED)?, mended: store.marked(MENDED)? })
    }

    /// Reads the marked packs. The mark may be on a pack that only an unfinished backup uses, which no verification
    /// of backups reads.
    pub fn examine_packs(&self, examined: &Repository, workers: &WorkerPool) -> Result<()> {
        let packs = self.unmended.iter().filter(|name| !examined.store.findings.has(name));
        let packs = BTreeSet::from_iter(packs.filter_map(|name| Some(PackObject::parse(name)?.id)));
        if !packs.is_empty() {
            verify::damage_in(examined, &packs, workers)?;
        }
        Ok(())
    }

    /// Removes the marks of the objects that have been read and mended since. With `is_whole`, the whole repository
    /// has been read.
    pub fn clear(&self, examined: &Repository, is_whole: bool) -> Result<()> {
        let (store, findings) = (examined.store(), examined.store.findings.all());
        let is_unmended = |name: &String| {
            matches!(findings.get(name), Some(Finding::Healed(_) | Finding::DamagedParity(_)))
        };
        let mut cleared = self.unmended.iter().filter(|name| !is_unmended(name));
        cleared.try_for_each(|name| store.unmark(UNMENDED, name))?;
        self.mended.iter().filter(|_| is_whole).try_for_each(|name| store.unmark(MENDED, name))
    }
}
