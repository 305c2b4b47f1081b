//! Deletes what writers that may only add have had to leave: replaced records, and pieces of finished WAL segments.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use quietio::Interrupt;

use crate::{PartialSegmentName, Repository, Result, WalObjects, split_damage};

/// The folders in which only the highest number of each series of records counts.
const SERIES_FOLDERS: [&str; 4] = ["followers", "outcomes", "rereads", "schedule"];

/// A piece stays unless its whole segment was stored before `window_start`, since `--as-of` any later time needs it.
pub fn delete_leftovers(
    repository: &Repository,
    window_start: Option<Timestamp>,
    interrupt: &Interrupt,
) -> Result<()> {
    let store = repository.store();
    if !store.has_append_only_writer()? {
        return Ok(());
    }
    for folder in SERIES_FOLDERS {
        let mut all = BTreeMap::<_, BTreeMap<u64, _>>::new();
        for listed in store.list(folder)? {
            let (series, number) = listed.name.rsplit_once('.').unwrap_or(("", &listed.name));
            if let Ok(number) = number.parse() {
                all.entry(series.to_owned())
                    .or_default()
                    .insert(number, format!("{folder}/{}", listed.name));
            }
        }
        let replaced =
            Vec::from_iter(all.values().flat_map(|series| series.values().rev().skip(1)));
        store
            .each(&replaced, |name| store.delete_with_parity(name))
            .into_iter()
            .collect::<Result<()>>()?;
    }
    for generation in repository.clusters()?.into_keys() {
        repository.archive(generation).delete_old_ring_records()?;
        // Without the private key, the pieces go when their segment expires.
        if let Some(before) = window_start
            && repository.can_read_data()?
        {
            repository
                .archives(generation)?
                .iter()
                .try_for_each(|it| delete_superseded_pieces(it, before, interrupt))?;
        }
    }
    Ok(())
}

/// A piece is deleted only if its whole segment has the same bytes, since anybody who may add can store a false segment.
fn delete_superseded_pieces(
    archive: &WalObjects<'_>,
    before: Timestamp,
    interrupt: &Interrupt,
) -> Result<()> {
    let names = BTreeSet::from_iter(
        archive
            .list_own()?
            .into_iter()
            .filter(|file| file.stored_at < before)
            .map(|file| file.name),
    );
    let pieces = names
        .iter()
        .filter_map(|name| Some((name.split_once('.')?.0, name, PartialSegmentName::range(name)?)));
    let pieces = Vec::from_iter(pieces.filter(|(segment, ..)| names.contains(*segment)));
    let read = |name: &str| -> Result<Option<Vec<u8>>> {
        let bytes = archive.open(name).and_then(|file| file.map(|it| it.read_all()).transpose());
        Ok(split_damage(bytes)?.ok().flatten())
    };
    for of_segment in pieces.chunk_by(|left, right| left.0 == right.0) {
        interrupt.check()?;
        let Some(whole) = read(of_segment[0].0)? else { continue };
        let deleted = archive.repository().store.each(of_segment, |(_, name, range)| {
            let agrees = read(name)?.is_some_and(|bytes| whole.get(range.clone()) == Some(&bytes));
            if agrees { archive.delete(name) } else { Ok(()) }
        });
        deleted.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}
