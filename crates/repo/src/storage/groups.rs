//! Parity groups. A group's data is the exclusive or of its member packs, so any one member can be rebuilt from the
//! rest. A member is added or removed by reading that member alone.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use pgformat::crc::{self, crc32c};
use quietio::{FRAME_BYTES, Pacer, WriteWindow};
use serde::{Deserialize, Serialize};

use super::findings::UNMENDED;
use super::healing::HealingObject;
use super::objects::Objects;
use super::pack_cache::list_packs;
use super::parity::{PARITY, ParityUpload, Protection};
use crate::format::parity::SECTOR_BYTES;
use crate::format::v1::{PackObject, Secret};
use crate::{Error, Result, split_damage};

pub(crate) const GROUPS: &str = "groups";
/// A group is computed in memory, so larger packs join none.
pub(crate) const MAX_MEMBER_BYTES: u64 = 256 << 20;
const REBUILT_PACKS: NonZeroUsize = NonZeroUsize::new(16).expect("it is not zero");

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub size: u64,
    pub crc32c: u32,
}

impl Contents {
    pub const EMPTY: Contents = Contents { size: 0, crc32c: 0 };

    pub fn of(bytes: &[u8]) -> Self {
        Contents { size: bytes.len() as u64, crc32c: crc32c(bytes) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupRecord {
    pub data: Contents,
    /// The packs, by object name.
    pub members: BTreeMap<String, Contents>,
}

#[derive(Debug, Clone)]
pub(crate) struct StoredGroup {
    id: String,
    pub record: GroupRecord,
}

impl StoredGroup {
    /// Reads every group's record, and leaves out those that are damaged.
    pub fn all(store: &Objects) -> Result<Vec<StoredGroup>> {
        let ids = Vec::from_iter(store.parse_names::<String>(GROUPS, "")?);
        let is_sound = |GroupRecord { data, members }: &GroupRecord| {
            let fits = |(name, it): (&String, &Contents)| {
                PackObject::parse(name).is_some() && (1..=data.size).contains(&it.size)
            };
            data.size <= MAX_MEMBER_BYTES && members.iter().all(fits)
        };
        let groups = store.each(&ids, |id| {
            let record = store.undamaged_record(&format!("{GROUPS}/{id}"))?;
            Ok(record.filter(is_sound).map(|record| StoredGroup { id: id.clone(), record }))
        });
        groups.into_iter().filter_map(Result::transpose).collect()
    }

    /// Finds the group whose data is the object `name`.
    pub fn with_data(store: &Objects, name: &str) -> Result<Option<StoredGroup>> {
        if !name.starts_with(PARITY) {
            return Ok(None);
        }
        Ok(StoredGroup::all(store)?.into_iter().find(|group| group.data_name() == name))
    }

    pub fn record_name(&self) -> String {
        format!("{GROUPS}/{}", self.id)
    }

    pub fn data_name(&self) -> String {
        format!("{PARITY}/{GROUPS}/{}.data", self.id)
    }

    pub fn members(&self) -> impl Iterator<Item = (PackObject, u64)> {
        let members = self.record.members.iter();
        members.filter_map(|(name, contents)| Some((PackObject::parse(name)?, contents.size)))
    }

    /// Whether the group's data is among the `names` under `parity/groups/`.
    pub fn has_data_in(&self, names: &BTreeSet<String>) -> bool {
        names.contains(&format!("{}.data", self.id))
    }

    pub fn delete_data(&self, store: &Objects) -> Result<()> {
        Ok(store.delete(&self.data_name())?)
    }

    pub fn delete(&self, store: &Objects) -> Result<()> {
        // A group that stays only overlaps with the one that replaces it.
        if store.tidy(&self.data_name())? {
            store.tidy_with_parity(&self.record_name())?;
        }
        Ok(())
    }

    /// Replaces this group with one that lacks the pack `name`, if that is a member and both can be read. Otherwise
    /// the next expiry sees to it.
    pub fn remove(&mut self, store: &Arc<Objects>, name: &str, pacer: &Pacer) -> Result<()> {
        let mut rest = Group::default();
        if let Some(&contents) = self.record.members.get(name)
            && self.record.members.len() > 1
            && rest.add_group(store, self, pacer)?
            && rest.toggle(store, name, contents, pacer)?
        {
            std::mem::replace(self, rest.store(store, pacer.window())?).delete(store)?;
        }
        Ok(())
    }

    /// Reads a member, and returns whether it is right without the group's help.
    pub fn can_read_alone(
        &self,
        store: &Arc<Objects>,
        member: PackObject,
        pacer: &Pacer,
    ) -> Result<bool> {
        let name = member.to_string();
        Ok(read_whole(store, &name, self.record.members[&name], Some(pacer))?.1)
    }

    /// Reads the group's data and its parity, and returns whether the data is right. Damage is noted as a finding.
    pub fn check(&self, store: &Arc<Objects>, pacer: &Pacer) -> Result<bool> {
        let (_, is_right) = read_whole(store, &self.data_name(), self.record.data, Some(pacer))?;
        HealingObject::open(store, &self.data_name())?
            .iter()
            .try_for_each(|it| it.check_parity())?;
        Ok(is_right)
    }
}

fn read_paced(object: &HealingObject, size: u64, pacer: Option<&Pacer>) -> Result<Vec<u8>> {
    let (mut bytes, _fetched) = (Vec::with_capacity(size as usize), object.prefetch(0..size));
    for offset in (0..size).step_by(FRAME_BYTES) {
        let length = (size - offset).min(FRAME_BYTES as u64);
        pacer.map(|pacer| pacer.throttle(length)).transpose()?;
        bytes.extend(object.read(offset, length as usize)?);
    }
    Ok(bytes)
}

/// Reads a member or the data of a group, healed only by its own parity, and returns whether it has the `expected`
/// contents. Even if it has not, most of its sectors may be right.
fn read_whole(
    store: &Arc<Objects>,
    name: &str,
    expected: Contents,
    pacer: Option<&Pacer>,
) -> Result<(Vec<u8>, bool)> {
    let Some(object) = HealingObject::open(store, name)? else { return Ok((Vec::new(), false)) };
    let (object, mut bytes) = (object.without_group(), Vec::new());
    let read = object.healing(|| {
        bytes = read_paced(&object, expected.size, pacer)?;
        let is_right = Contents::of(&bytes) == expected;
        is_right.then_some(()).ok_or_else(|| Error::damaged(name, "does not match its checksum"))
    });
    let is_right = split_damage(read)?.is_ok();
    Ok((bytes, is_right))
}

/// A group that is being computed.
#[derive(Default)]
pub(crate) struct Group {
    data: Vec<u8>,
    pub members: BTreeMap<String, Contents>,
}

impl Group {
    fn xor(&mut self, offset: usize, bytes: &[u8]) {
        self.data.resize(self.data.len().max(offset + bytes.len()), 0);
        self.data[offset..].iter_mut().zip(bytes).for_each(|(ours, theirs)| *ours ^= theirs);
    }

    /// Adds the next `bytes` of the pack `name`, which is being written.
    pub fn append(&mut self, name: &str, bytes: &[u8]) {
        let member = self.members.entry(name.into()).or_insert(Contents::EMPTY);
        let (offset, length) = (member.size, bytes.len() as u64);
        member.crc32c = crc::combine(member.crc32c, crc32c(bytes), length);
        member.size += length;
        self.xor(offset as usize, bytes);
    }

    /// Adds all members of `other`, none of which may be in this group.
    pub fn add_open(&mut self, mut other: Group) {
        if self.members.is_empty() {
            std::mem::swap(self, &mut other);
        }
        self.xor(0, &other.data);
        self.members.append(&mut other.members);
    }

    /// Reads a stored pack and adds it, unless it has no parity or differs from its parity's checksums.
    pub fn add_pack(&mut self, store: &Arc<Objects>, name: &str, pacer: &Pacer) -> Result<()> {
        let Some(object) = HealingObject::open(store, name)? else { return Ok(()) };
        let Some(parity) = object.parity()? else { return Ok(()) };
        let size = object.size().min(MAX_MEMBER_BYTES);
        let bytes = split_damage(read_paced(&object, size, Some(pacer)))?.unwrap_or_default();
        let mut sectors = bytes.chunks(SECTOR_BYTES).enumerate();
        if parity.table.layout.length == bytes.len() as u64
            && sectors.all(|(sector, bytes)| parity.table.matches(sector, bytes))
        {
            self.append(name, &bytes);
        } else {
            store.put_marker(&format!("{UNMENDED}/{name}"))?;
        }
        Ok(())
    }

    /// Adds all members of a stored group, none of which may be in this one. Returns false, and changes nothing,
    /// if that group's data is damaged.
    pub fn add_group(
        &mut self,
        store: &Arc<Objects>,
        group: &StoredGroup,
        pacer: &Pacer,
    ) -> Result<bool> {
        let (data, true) = read_whole(store, &group.data_name(), group.record.data, Some(pacer))?
        else {
            return Ok(false);
        };
        self.add_open(Group { data, members: group.record.members.clone() });
        Ok(true)
    }

    /// Reads a pack that should have these `contents`, and adds it or, if it is a member, removes it. Returns
    /// false, and changes nothing, if the pack is damaged.
    pub fn toggle(
        &mut self,
        store: &Arc<Objects>,
        name: &str,
        contents: Contents,
        pacer: &Pacer,
    ) -> Result<bool> {
        let (bytes, true) = read_whole(store, name, contents, Some(pacer))? else {
            return Ok(false);
        };
        self.xor(0, &bytes);
        if self.members.remove(name).is_none() {
            self.members.insert(name.into(), contents);
        }
        self.data.truncate(self.members.values().map(|it| it.size as usize).max().unwrap_or(0));
        Ok(true)
    }

    /// Stores the group, which must have a member. The record comes first, so that no data is left without one.
    pub fn store(self, store: &Arc<Objects>, window: &Arc<WriteWindow>) -> Result<StoredGroup> {
        let record = GroupRecord { data: Contents::of(&self.data), members: self.members };
        let group = StoredGroup { id: hex::encode(&Secret::generate().0[..16]), record };
        let put = || {
            store.put_record(&group.record_name(), &group.record)?;
            let (protection, window) = (Protection::OF_GROUP, Arc::clone(window));
            let mut upload = ParityUpload::start(store, &group.data_name(), protection, window)?;
            self.data.chunks(FRAME_BYTES).try_for_each(|bytes| upload.append(bytes))?;
            Result::Ok(upload.finish()?)
        };
        put().inspect_err(|_| drop(group.delete(store))).map(|_| group)
    }
}

/// The packs that were rebuilt last, by group and name. Each rebuild reads a whole group.
pub(crate) struct RebuiltPacks(Mutex<LruCache<[String; 2], Arc<Vec<u8>>>>);

impl Default for RebuiltPacks {
    fn default() -> Self {
        RebuiltPacks(Mutex::new(LruCache::new(REBUILT_PACKS)))
    }
}

/// A pack that its own parity cannot heal, and a group whose other members all exist.
pub(crate) struct LostMember {
    group: StoredGroup,
    name: String,
}

impl LostMember {
    pub fn find(store: &Objects, name: &str) -> Result<Option<Self>> {
        let Some(pack) = PackObject::parse(name) else { return Ok(None) };
        let mut groups = StoredGroup::all(store)?;
        groups.retain(|group| group.record.members.contains_key(name));
        let listed = if groups.is_empty() { BTreeMap::new() } else { list_packs(store, None)? };
        let is_there = |(member, _)| member == pack || listed.contains_key(&member);
        for group in groups {
            if group.members().all(is_there) && store.has(&group.data_name())? {
                return Ok(Some(LostMember { group, name: name.into() }));
            }
        }
        Ok(None)
    }

    /// Returns the pack's bytes. They are wrong wherever another member is damaged beyond its own parity.
    pub fn rebuild(&self, store: &Arc<Objects>) -> Result<Arc<Vec<u8>>> {
        let LostMember { group, name } = self;
        let (mut rebuilt, key) =
            (store.rebuilt.0.lock().expect("poisoned mutex"), [group.id.clone(), name.clone()]);
        if let Some(bytes) = rebuilt.get(&key) {
            return Ok(Arc::clone(bytes));
        }
        let (mut sum, data_name) = (Group::default(), group.data_name());
        let others = group.record.members.iter().filter(|(other, _)| *other != name);
        for (other, &contents) in others.chain([(&data_name, &group.record.data)]) {
            sum.xor(0, &read_whole(store, other, contents, None)?.0);
        }
        sum.data.resize(group.record.members[name].size as usize, 0);
        while rebuilt.iter().map(|(_, it)| it.capacity() as u64).sum::<u64>() > MAX_MEMBER_BYTES / 2
        {
            rebuilt.pop_lru();
        }
        Ok(Arc::clone(rebuilt.get_or_insert(key, || Arc::new(sum.data))))
    }
}
