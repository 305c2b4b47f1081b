//! The records of where receivers keep their ring buffer files, which may hold WAL that is not archived yet.
//!
//! A ring's record is `RING`. A receiver that can neither replace nor delete it adds `RING.NNNNNN` instead, or
//! `RING.NNNNNN-empty` once the ring holds no more WAL. The highest number counts.

use std::collections::BTreeMap;

use super::WalObjects;
use crate::Result;
use crate::format::v1::RingRecord;

const EMPTY: &str = "-empty";

/// One ring's records by number: each object's name, and whether it says that the ring is empty.
type Records = BTreeMap<u32, (String, bool)>;

fn current(records: &Records) -> Option<&str> {
    records.values().last().filter(|(_, is_empty)| !is_empty).map(|(name, _)| &**name)
}

impl WalObjects<'_> {
    fn ring_records(&self) -> Result<BTreeMap<String, Records>> {
        let (folder, mut all) = (self.prefix("receivers", 0), BTreeMap::<String, Records>::new());
        // A ring has the WAL of today, which has no place in the repository as it was.
        if self.repository.as_of().is_some() {
            return Ok(all);
        }
        for listed in self.repository.store.list(&folder)? {
            let (id, suffix) = listed.name.split_once('.').unwrap_or((&listed.name, "0"));
            if let Ok(number) = suffix.trim_end_matches(EMPTY).parse() {
                let record = (format!("{folder}/{}", listed.name), suffix.ends_with(EMPTY));
                all.entry(id.into()).or_default().insert(number, record);
            }
        }
        Ok(all)
    }

    fn records_of(&self, id: &str) -> Result<Records> {
        Ok(self.ring_records()?.remove(id).unwrap_or_default())
    }

    fn next_name(&self, id: &str, records: &Records) -> String {
        let suffix = records.keys().last().map(|last| format!(".{:06}", last.saturating_add(1)));
        format!("{}/{id}{}", self.prefix("receivers", 0), suffix.unwrap_or_default())
    }

    pub fn rings(&self) -> Result<Vec<RingRecord>> {
        let all = self.ring_records()?;
        all.values()
            .filter_map(|it| self.repository.store.record(current(it)?).transpose())
            .collect()
    }

    pub fn ring(&self, id: &str) -> Result<Option<RingRecord>> {
        current(&self.records_of(id)?).map_or(Ok(None), |name| self.repository.store.record(name))
    }

    pub fn has_ring(&self, id: &str) -> Result<bool> {
        Ok(current(&self.records_of(id)?).is_some())
    }

    /// Registers a WAL receiver's ring buffer file as possibly holding WAL that belongs in this archive,
    /// whichever archive `ring` names.
    pub fn record_ring(&self, ring: &RingRecord) -> Result<()> {
        let ring = &RingRecord { archive: self.number(), ..ring.clone() };
        let (store, records) = (self.repository.store(), self.records_of(&ring.id)?);
        // The file may have been moved since an earlier record.
        if let Some(name) = current(&records) {
            match store.replace_record(name, ring) {
                Err(crate::Error::Store(error)) if error.is_denied() && store.is_remote() => {}
                replaced => return replaced,
            }
            if store.undamaged_record(name)?.as_ref() == Some(ring) {
                return Ok(());
            }
        }
        let name = self.next_name(&ring.id, &records);
        if store.put_record(&name, ring)? { Ok(()) } else { store.replace_record(&name, ring) }
    }

    /// Records that a receiver's ring holds no more WAL. Returns whether the ring had a record, readable or not.
    pub fn forget_ring(&self, id: &str) -> Result<bool> {
        let (store, records) = (self.repository.store(), self.records_of(id)?);
        let Some(name) = current(&records) else { return Ok(false) };
        for (old, _) in records.values() {
            if !store.tidy_with_parity(old)? {
                // An earlier release takes any object in this folder for a ring's record.
                let empty = self.next_name(id, &records) + EMPTY;
                match store.undamaged_record::<RingRecord>(name)? {
                    Some(ring) => store.put_record(&empty, &ring)?,
                    None => store.put_marker(&empty)?,
                };
                break;
            }
        }
        Ok(true)
    }

    /// Deletes the records that later ones have replaced, and those of empty rings.
    pub(crate) fn delete_old_ring_records(&self) -> Result<()> {
        for records in self.ring_records()?.values() {
            let mut old = records.values().filter(|(name, _)| Some(&**name) != current(records));
            old.try_for_each(|(name, _)| self.repository.store.delete_with_parity(name))?;
        }
        Ok(())
    }
}
