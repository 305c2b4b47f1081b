//! Finds which record of keys counts, if the store has several.
//!
//! Whoever has the host key can make a record with a key pair of their own. So a record counts only once those that were
//! stored before it are gone, and a writer that may only add cannot change the keys.

use std::collections::BTreeMap;

use jiff::Timestamp;
use store::Store;

use super::keys::{StoredKeys, names_of, read_record};
use crate::format::v1::KeysRecord;
use crate::{Error, Result, envelope};

pub(super) const KEYS: &str = "keys";

/// The numbers of the records, each with the time at which it was stored. The one that counts comes first.
pub(super) fn numbers(store: &dyn Store) -> Result<Vec<(u32, Timestamp)>> {
    let mut all = BTreeMap::<u32, (bool, Timestamp)>::new();
    for listed in store.list(KEYS)? {
        let Ok(number) = listed.name.trim_end_matches(".spare").parse() else { continue };
        let Some(copy) =
            names_of(number).iter().position(|it| *it == format!("{KEYS}/{}", listed.name))
        else {
            continue;
        };
        // A record of which only the spare is left is being deleted, unless there is no other.
        let (is_only_spare, at) = all.entry(number).or_insert((true, Timestamp::MAX));
        (*is_only_spare, *at) = (*is_only_spare && copy == 1, listed.stored_at.min(*at));
    }
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|&(_, rank)| rank);
    Ok(all.into_iter().map(|(number, (_, at))| (number, at)).collect())
}

/// Reads the record that counts, if its number is above `after`.
pub(super) fn read_current_record(store: &dyn Store, after: u32) -> Result<Option<StoredKeys>> {
    let mut listed = numbers(store)?;
    while let Some(&(number, _)) = listed.first().filter(|(number, _)| *number > after) {
        let outcome = read_record(store, number);
        // `pgquiet keys set` may have deleted the record since it was listed.
        if !outcome.as_ref().is_ok_and(|stored| stored.damage.is_empty()) {
            listed = numbers(store)?;
        }
        if listed.first().is_none_or(|it| it.0 == number) {
            let others = listed.iter().skip(1).map(|it| it.0).collect();
            return outcome.map(|stored| Some(StoredKeys { others, ..stored }));
        }
    }
    Ok(None)
}

/// Stores both copies of a new record, and then makes it count by deleting the earlier ones.
pub(crate) fn store_record(store: &dyn Store, number: u32, record: &KeysRecord) -> Result<()> {
    for name in names_of(number) {
        let is_same = || {
            envelope::get_plain::<KeysRecord>(store, &name)
                .is_ok_and(|it| it.is_some_and(|it| it.sealed.0 == record.sealed.0))
        };
        if !envelope::put_plain(store, &name, record)? && !is_same() {
            return Err(Error::refused(
                format!(
                    "another command has just changed the repository's encryption keys, or has left {name}"
                ),
                "run the command again; if `pgquiet status` warns of that record and no user's `keys set` has stored it, delete it and its spare",
            ));
        }
    }
    let all = numbers(store)?;
    let stored_at = all.iter().find(|it| it.0 == number).map(|it| it.1);
    // The record that has counted so far goes last, or another would count meanwhile.
    let earlier = all
        .iter()
        .rev()
        .filter(|&&(other, at)| other < number || (other > number && Some(at) < stored_at));
    earlier.flat_map(|it| names_of(it.0)).try_for_each(|name| Ok(store.delete(&name)?))
}
