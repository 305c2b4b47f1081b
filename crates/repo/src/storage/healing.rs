//! An open pack or WAL file that turns to its parity once a read has met damage.
//!
//! Parity costs an intact object nothing, and is never trusted: the reader checks healed bytes against the same
//! digests as any others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock};

use quietio::Buffer;
use store::{Object, PrefetchGuard};

use super::findings::Finding;
use super::groups::LostMember;
use super::objects::Objects;
use super::parity::{MIN_PARITY, StoredParity, layout_at_end, parity_name, read_leniently};
use crate::format::parity::{ParityEncoder, SECTOR_BYTES, STRIPE_SECTORS, Table};
use crate::format::v1::PackObject;
use crate::{Damage, Error, Result};

type Sectors = BTreeMap<usize, Vec<u8>>;

pub(crate) struct HealingObject {
    store: Arc<Objects>,
    name: String,
    /// The name by which damage is reported, which for a pack leaves out the revision.
    label: String,
    /// `None` if the whole object is lost.
    stored: Option<Arc<dyn Object>>,
    /// The length without appended parity, as the stored bytes give it.
    length: u64,
    uses_group: bool,
    /// Set once damage has been met, to `None` if the object has no parity.
    healer: OnceLock<Option<Healer>>,
    /// Lets one thread look for the parity, which may mean rebuilding a pack, while the others wait.
    starting: Mutex<()>,
}

struct Healer {
    source: Source,
    /// The pack's parity group, once it has been looked for.
    group: OnceLock<Option<LostMember>>,
    /// The number and the repaired sectors of the stripe that was repaired last.
    repaired: Mutex<Option<(usize, Arc<Sectors>)>>,
}

enum Source {
    Parity(StoredParity),
    /// The pack's own parity is lost too, so the table was computed from the pack as its group gives it.
    Group(Table),
}

impl Healer {
    fn table(&self) -> &Table {
        match &self.source {
            Source::Parity(parity) => &parity.table,
            Source::Group(table) => table,
        }
    }
}

impl HealingObject {
    /// Returns `None` only if the store reports that the object does not exist.
    pub fn open(store: &Arc<Objects>, name: &str) -> Result<Option<Self>> {
        let mut object = HealingObject::lost(store, name);
        let stored: Arc<dyn Object> = match store.open(name) {
            Err(error) if error.is_not_found() => return Ok(None),
            Err(error) if error.is_media_error() => return Ok(Some(object)),
            stored => stored?.into(),
        };
        let appended = if object.is_pack() { None } else { layout_at_end(&*stored)? };
        object.length = appended.map_or(u64::MAX, |layout| layout.length).min(stored.size());
        object.stored = Some(stored);
        Ok(Some(object))
    }

    /// An object that can be read only from its parity.
    pub fn lost(store: &Arc<Objects>, name: &str) -> Self {
        let label = PackObject::parse(name).map_or(name.into(), |pack| pack.id.to_string());
        let (store, name, (healer, starting)) =
            (Arc::clone(store), name.into(), Default::default());
        HealingObject {
            store,
            name,
            label,
            stored: None,
            length: 0,
            uses_group: true,
            healer,
            starting,
        }
    }

    /// Bytes that are meant for the object `name`, without parity. Nothing heals them.
    pub fn in_memory(store: &Arc<Objects>, name: &str, bytes: Vec<u8>) -> Self {
        HealingObject {
            length: bytes.len() as u64,
            stored: Some(Arc::new(bytes)),
            healer: OnceLock::from(None),
            ..HealingObject::lost(store, name)
        }
    }

    /// Leaves the healing to the object's own parity, for reading it in order to rebuild another.
    pub fn without_group(self) -> Self {
        HealingObject { uses_group: false, ..self }
    }

    pub fn is_in(&self, store: &Arc<Objects>) -> bool {
        Arc::ptr_eq(&self.store, store)
    }

    fn is_pack(&self) -> bool {
        self.name.starts_with("packs/")
    }

    fn healer(&self) -> Option<&Healer> {
        self.healer.get()?.as_ref()
    }

    /// Runs `read`, which reads from this object and checks the bytes. If that finds damage, runs it again with
    /// the help of the parity, even if healing had begun: `read` may have used bytes that it kept from before.
    pub fn healing<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = match read() {
            Err(Error::Damaged(damage)) if self.start_healing()? => {
                let damage = match self.stored {
                    Some(_) => damage,
                    None => Damage::new(&self.label, "is missing"),
                };
                let outcome = read();
                if outcome.is_ok() {
                    self.store.note(&self.name, Finding::Healed(damage));
                }
                outcome
            }
            outcome => outcome,
        };
        if outcome.as_ref().is_err_and(Error::is_damage) {
            self.store.note(&self.name, Finding::Unreadable);
        }
        outcome
    }

    /// Makes every later read check and repair its sectors. Returns false if the object has no parity.
    fn start_healing(&self) -> Result<bool> {
        let _starting = self.starting.lock().expect("poisoned mutex");
        if self.healer.get().is_none() {
            self.store.note(&self.name, Finding::Suspect);
            let group = OnceLock::new();
            if !self.uses_group {
                group.get_or_init(|| None);
            }
            let source = match self.parity()? {
                Some(parity) => Some(Source::Parity(parity)),
                None => self.rebuilt(&group)?.map(|bytes| {
                    let mut encoder = ParityEncoder::new(MIN_PARITY);
                    encoder.append(&bytes);
                    Source::Group(encoder.finish().1)
                }),
            };
            let healer = source.map(|source| Healer { source, group, repaired: Mutex::default() });
            self.healer.get_or_init(|| healer);
        }
        Ok(self.healer().is_some())
    }

    /// Finds the object's own parity.
    pub fn parity(&self) -> Result<Option<StoredParity>> {
        if let Some(stored) = self.stored.clone().filter(|_| !self.is_pack())
            && let Some(parity) = StoredParity::appended(stored)?
        {
            return Ok(Some(parity));
        }
        let separate = self.store.open_if_readable(&parity_name(&self.name))?;
        let parity = separate.map(StoredParity::separate).transpose()?.flatten();
        // A release that knows nothing of parity may have stored other WAL under the name since.
        Ok(parity.filter(|it| self.is_pack() || it.table.layout.length == self.length))
    }

    /// The pack as its parity group gives it, if it is in one.
    fn rebuilt(&self, group: &OnceLock<Option<LostMember>>) -> Result<Option<Arc<Vec<u8>>>> {
        if group.get().is_none() {
            let found = LostMember::find(&self.store, &self.name)?;
            group.get_or_init(|| found);
        }
        group.get().and_then(Option::as_ref).map(|it| it.rebuild(&self.store)).transpose()
    }

    /// The length of the object without appended parity.
    pub fn size(&self) -> u64 {
        self.healer().map_or(self.length, |healer| healer.table().layout.length)
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let end = self.size().min(offset.saturating_add(length as u64));
        match (self.healer(), &self.stored) {
            _ if offset >= end => Ok(Vec::new()),
            (Some(healer), _) => {
                let first = offset as usize / SECTOR_BYTES;
                let (bytes, _) =
                    self.healed(healer, first..(end as usize).div_ceil(SECTOR_BYTES))?;
                Ok(bytes[offset as usize % SECTOR_BYTES..][..(end - offset) as usize].to_vec())
            }
            (None, Some(stored)) => (stored.read(offset, (end - offset) as usize))
                .map_err(|error| Error::reading(&self.label, error)),
            (None, None) => Err(Error::damaged(&self.label, "is missing")),
        }
    }

    /// As [`Object::read_into`].
    pub fn read_into(
        &self,
        buffer: &mut Buffer,
        offset: u64,
        length: usize,
    ) -> Result<Range<usize>> {
        if let (None, Some(stored)) = (self.healer(), &self.stored) {
            let read = stored.read_into(buffer, offset, length);
            return read.map_err(|error| Error::reading(&self.label, error));
        }
        let bytes = self.read(offset, length)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(0..bytes.len())
    }

    /// Returns whole sectors, repaired as far as they can be, and whether all of them are right.
    fn healed(&self, healer: &Healer, sectors: Range<usize>) -> Result<(Vec<u8>, bool)> {
        let (mut bytes, mut is_whole) = (self.stored_sectors(sectors.clone())?, true);
        for (sector, place) in sectors.zip(bytes.chunks_mut(SECTOR_BYTES)) {
            if !healer.table().matches(sector, place) {
                match self.repaired(healer, sector / STRIPE_SECTORS)?.get(&sector) {
                    Some(repaired) => place.copy_from_slice(repaired),
                    None => is_whole = false,
                }
            }
        }
        Ok((bytes, is_whole))
    }

    fn stored_sectors(&self, sectors: Range<usize>) -> Result<Vec<u8>> {
        let [start, end] = [sectors.start, sectors.end].map(|it| (it * SECTOR_BYTES) as u64);
        let mut bytes = match &self.stored {
            Some(stored) => read_leniently(&**stored, start..end.min(self.size()))?,
            None => Vec::new(),
        };
        bytes.resize(sectors.len() * SECTOR_BYTES, 0);
        Ok(bytes)
    }

    /// Computes a stripe's damaged sectors: from the object's own parity or, where that is not enough, from the
    /// parity group, and then the rest from the object's own parity.
    fn repaired(&self, healer: &Healer, stripe: usize) -> Result<Arc<Sectors>> {
        let mut last = healer.repaired.lock().expect("poisoned mutex");
        if let Some((_, sectors)) = last.as_ref().filter(|(number, _)| *number == stripe) {
            return Ok(Arc::clone(sectors));
        }
        let (table, sectors) = (healer.table(), healer.table().layout.sectors_of(stripe));
        let mut data = self.stored_sectors(sectors.clone())?;
        let parity = match &healer.source {
            Source::Parity(parity) => parity.read_sectors_of(stripe)?,
            Source::Group(_) => Vec::new(),
        };
        let mut repaired = table.repair(stripe, &data, &parity);
        if repaired.is_empty()
            && let Some(rebuilt) = self.rebuilt(&healer.group)?
        {
            let theirs = rebuilt.chunks(SECTOR_BYTES).skip(sectors.start);
            for ((sector, ours), theirs) in sectors.zip(data.chunks_mut(SECTOR_BYTES)).zip(theirs) {
                if !table.matches(sector, ours) && table.matches(sector, theirs) {
                    ours[..theirs.len()].copy_from_slice(theirs);
                    repaired.insert(sector, ours.to_vec());
                }
            }
            repaired.append(&mut table.repair(stripe, &data, &parity));
        }
        Ok(Arc::clone(&last.insert((stripe, Arc::new(repaired))).1))
    }

    /// Passes all of the object to `take` a stripe at a time, with every sector checked and repaired. Returns
    /// false, perhaps after some stripes, if a sector cannot be repaired.
    pub fn read_healed(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        self.start_healing()?;
        let Some(healer) = self.healer() else { return Ok(false) };
        let layout = healer.table().layout;
        for sectors in (0..layout.stripes()).map(|stripe| layout.sectors_of(stripe)) {
            let left = layout.length as usize - sectors.start * SECTOR_BYTES;
            let (bytes, true) = self.healed(healer, sectors)? else { return Ok(false) };
            take(&bytes[..left.min(bytes.len())])?;
        }
        Ok(true)
    }

    /// Whether the stored bytes end with parity, or did before they were damaged.
    pub fn has_appended_parity(&self) -> Result<bool> {
        let is_shorter = self.stored.as_ref().is_some_and(|stored| self.length < stored.size());
        Ok(is_shorter || self.parity()?.is_some_and(|parity| parity.is_appended()))
    }

    pub fn stored_at(&self) -> Option<jiff::Timestamp> {
        self.stored.as_ref()?.stored_at()
    }

    /// In an examination, reads the object's parity, and notes if it is damaged, absent or of other contents.
    pub fn check_parity(&self) -> Result<()> {
        if !self.store.findings.is_examining {
            return Ok(());
        }
        let separate = parity_name(&self.name);
        let damaged = |object: &str, problem| Finding::DamagedParity(Damage::new(object, problem));
        let finding = match self.parity()? {
            Some(parity) if !parity.is_intact()? => match parity.is_appended() {
                true => damaged(&self.label, "has damaged parity"),
                false => damaged(&separate, "does not match its checksums"),
            },
            Some(parity) if self.ends_as(&parity.table)? => return Ok(()),
            Some(_) => Finding::NoParity,
            None if self.has_appended_parity()? => damaged(&self.label, "has damaged parity"),
            None => match self.store.open_if_readable(&separate)?.map(StoredParity::separate) {
                Some(Ok(None)) => damaged(&separate, "has lost both tables of its checksums"),
                Some(Err(error)) => return Err(error),
                _ => Finding::NoParity,
            },
        };
        self.store.note(&self.name, finding);
        Ok(())
    }

    /// Whether `table` is that of this object's contents. The last two sectors hold the digest of the object's
    /// index, which covers all else.
    fn ends_as(&self, table: &Table) -> Result<bool> {
        if table.layout.length != self.size() {
            return Ok(false);
        }
        let last = table.layout.sectors().saturating_sub(2)..table.layout.sectors();
        let bytes = self.stored_sectors(last.clone())?;
        Ok(last.zip(bytes.chunks(SECTOR_BYTES)).all(|(sector, it)| table.matches(sector, it)))
    }

    pub fn prefetch(&self, range: Range<u64>) -> PrefetchGuard {
        self.stored.as_ref().map(|stored| stored.prefetch(range)).unwrap_or_default()
    }

    pub fn memory_bytes(&self) -> usize {
        self.stored.as_ref().map_or(0, |stored| stored.memory_bytes())
    }

    /// The local file, for cloning blocks that have just been read and checked. `None` if this process has met
    /// damage in the object, through whichever handle, since those blocks may have been healed.
    pub fn file_to_clone(&self) -> Option<BorrowedFd<'_>> {
        self.stored.as_ref().filter(|_| !self.store.findings.has(&self.name))?.file()
    }
}
