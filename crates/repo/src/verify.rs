//! Reads back everything that backups rely on, and says which of them any damage touches.
//!
//! Each pack is read once, however many backups share it. Verifying writes nothing.

use std::collections::{BTreeMap, BTreeSet};

use quietio::{Crew, Observer};
use serde::Serialize;

use crate::error::split_damage;
use crate::{
    BackupId, CorruptFile, Damage, Entry, Error, Extent, FrameId, FrameReader, Listed, PackId,
    RawPath, Repository, Result, Root,
};

const MOST_NAMED_FILES: usize = 20;

#[derive(Debug, Serialize)]
pub struct Report {
    pub backups: Vec<BackupVerdict>,
    pub damaged_objects: Vec<DamagedObject>,
    pub checked_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct BackupVerdict {
    pub id: BackupId,
    /// Whether every stored byte that a restore needs is as it was written.
    pub restorable: bool,
    pub damaged_file_count: u64,
    /// The first few of them.
    pub damaged_files: Vec<RawPath>,
    /// Pages that were already corrupt in the cluster.
    pub corrupt_files: Vec<CorruptFile>,
}

#[derive(Debug, Serialize)]
pub struct DamagedObject {
    pub object: String,
    /// The first one found.
    pub problem: String,
    pub backups: BTreeSet<BackupId>,
}

impl Report {
    pub fn is_clean(&self) -> bool {
        self.damaged_objects.is_empty()
            && self.backups.iter().all(|backup| backup.corrupt_files.is_empty())
    }
}

#[derive(Default)]
struct Findings(BTreeMap<String, DamagedObject>);

impl Findings {
    fn note(&mut self, damage: &Damage, affected: Option<BackupId>) {
        let Damage { object, problem } = damage.clone();
        let found = self.0.entry(object.clone()).or_insert(DamagedObject {
            object,
            problem,
            backups: BTreeSet::new(),
        });
        found.backups.extend(affected);
    }
}

/// The outcome of reading the packs.
#[derive(Default)]
struct Stored {
    /// The slot count of each frame that is whole, by ordinal, and zero for any other.
    whole_frames: BTreeMap<PackId, Vec<u8>>,
    bytes: u64,
}

impl Stored {
    fn holds(&self, frame: FrameId, slots: usize) -> bool {
        let whole = self
            .whole_frames
            .get(&frame.pack)
            .and_then(|frames| frames.get(frame.ordinal as usize));
        whole.is_some_and(|&count| usize::from(count) >= slots)
    }
}

pub fn verify(
    repository: &Repository,
    only: Option<BackupId>,
    crew: &Crew,
    observer: &dyn Observer,
) -> Result<Report> {
    let catalog = repository.catalog()?;
    let backups = match only {
        Some(_) => std::slice::from_ref(catalog.choose(only)?),
        None => &catalog.backups,
    };
    let roots = || backups.iter().filter_map(|listed| listed.root.as_ref());
    let mut findings = Findings::default();
    catalog.damage.iter().for_each(|damage| findings.note(damage, None));
    for generation in roots().map(|root| root.generation).collect::<BTreeSet<_>>() {
        if let Err(damage) = repository.generation(generation)? {
            findings.note(&damage, None);
        }
    }

    observer.phase("reading the listings", None);
    let mut packs = BTreeSet::new();
    for root in roots() {
        crew.pacer.interrupt().check()?;
        packs.extend(packs_used(repository, root)?);
    }
    let stored = read_packs(repository, &packs, crew, observer, &mut findings)?;
    let verdicts = backups
        .iter()
        .map(|listed| judge(repository, listed, &stored, &mut findings))
        .collect::<Result<_>>()?;
    Ok(Report {
        backups: verdicts,
        damaged_objects: findings.0.into_values().collect(),
        checked_bytes: stored.bytes,
    })
}

/// Visits every entry that can be read, and the damage that hides the others.
fn visit_entries(
    repository: &Repository,
    root: &Root,
    mut visit: impl FnMut(std::result::Result<Entry, Damage>),
) -> Result<()> {
    for listing in root.listings.all() {
        match split_damage(repository.entries(listing))? {
            Ok(mut entries) => entries.try_for_each(|entry| split_damage(entry).map(&mut visit))?,
            Err(damage) => visit(Err(damage)),
        }
    }
    Ok(())
}

fn packs_used(repository: &Repository, root: &Root) -> Result<BTreeSet<PackId>> {
    let mut packs = BTreeSet::new();
    for listing in root.listings.all() {
        let chunks = split_damage(repository.chunks(listing))?.unwrap_or_default();
        packs.extend(
            chunks.iter().chain([listing]).flat_map(|blob| &blob.frames).map(|frame| frame.pack),
        );
    }
    visit_entries(repository, root, |entry| {
        for extent in entry.iter().flat_map(Entry::extents) {
            if let Extent::Stored { frame, .. } = extent {
                packs.insert(frame.pack);
            }
        }
    })?;
    Ok(packs)
}

struct FrameCheck {
    frame: FrameId,
    slots: u8,
    /// The zeros that align the frame.
    padding: std::ops::Range<u64>,
}

fn read_packs(
    repository: &Repository,
    packs: &BTreeSet<PackId>,
    crew: &Crew,
    observer: &dyn Observer,
    findings: &mut Findings,
) -> Result<Stored> {
    let sizes: BTreeMap<_, _> = repository
        .store()
        .list("packs")?
        .into_iter()
        .map(|pack| (format!("packs/{}", pack.name), pack.size))
        .collect();
    let mut stored = Stored {
        bytes: packs.iter().filter_map(|pack| sizes.get(&pack.to_string())).sum(),
        ..Stored::default()
    };
    observer.phase("verifying", Some(stored.bytes));

    let checks_of = |id: PackId| {
        let pack = repository.pack(id)?;
        let mut previous_end = 0;
        let checks = pack.index.frames.iter().map(|info| {
            let padding = std::mem::replace(&mut previous_end, info.end())..info.offset;
            // Paced by what it decodes to, since that is what the work follows.
            let bytes = (info.digests.len() * crate::SLOT_BYTES) as u64;
            Ok((
                Ok((
                    FrameCheck { frame: info.id, slots: info.digests.len() as u8, padding },
                    info.stored_bytes,
                )),
                bytes,
            ))
        });
        Ok(checks.collect())
    };
    let tasks = packs.iter().flat_map(|&id| match split_damage::<Vec<_>>(checks_of(id)) {
        Ok(Ok(checks)) => checks,
        Ok(Err(damage)) => vec![Ok((Err(damage), 0))],
        Err(error) => vec![Err(error)],
    });
    crew.run(
        tasks,
        |pool| FrameReader::new(repository, &pool),
        |reader, task: std::result::Result<(FrameCheck, u32), Damage>| {
            let (check, stored_bytes) = match task {
                Ok(task) => task,
                Err(damage) => return Ok((None, Some(damage))),
            };
            observer.advance(stored_bytes.into());
            Ok(match split_damage(reader.check(check.frame))? {
                Ok(()) => (
                    Some((check.frame, check.slots)),
                    split_damage(check_padding(repository, &check))?.err(),
                ),
                Err(damage) => (None, Some(damage)),
            })
        },
        |(whole, damage)| {
            if let Some((frame, slots)) = whole {
                let frames = stored.whole_frames.entry(frame.pack).or_default();
                frames.resize(frame.ordinal as usize, 0);
                frames.push(slots);
            }
            damage.iter().for_each(|damage| findings.note(damage, None));
            Ok::<(), Error>(())
        },
    )?;
    Ok(stored)
}

fn check_padding(repository: &Repository, check: &FrameCheck) -> Result<()> {
    let (id, length) = (check.frame.pack, check.padding.end - check.padding.start);
    let padding =
        repository.pack_holding(check.frame)?.object.read(check.padding.start, length as usize);
    if padding.map_err(|error| Error::reading(id, error))?.iter().any(|&byte| byte != 0) {
        return Err(Error::damaged(id, "has changed bytes between its frames"));
    }
    Ok(())
}

fn judge(
    repository: &Repository,
    listed: &Listed,
    stored: &Stored,
    findings: &mut Findings,
) -> Result<BackupVerdict> {
    let id = listed.id;
    listed.damage.iter().for_each(|damage| findings.note(damage, Some(id)));
    let mut verdict = BackupVerdict {
        id,
        restorable: false,
        damaged_file_count: 0,
        damaged_files: Vec::new(),
        corrupt_files: Vec::new(),
    };
    let Some(root) = &listed.root else { return Ok(verdict) };
    verdict.restorable = true;
    verdict.corrupt_files.clone_from(&root.corrupt_files);
    visit_entries(repository, root, |entry| {
        let mut file_is_whole = true;
        for extent in entry.iter().flat_map(Entry::extents) {
            if let &Extent::Stored { frame, first_slot, slots } = extent
                && !stored.holds(frame, usize::from(first_slot) + usize::from(slots))
            {
                file_is_whole = false;
                findings.note(
                    &Damage {
                        object: frame.pack.to_string(),
                        problem: "lacks slots that a listing names".into(),
                    },
                    Some(id),
                );
            }
        }
        verdict.restorable &= file_is_whole && entry.is_ok();
        match entry {
            Err(damage) => findings.note(&damage, Some(id)),
            Ok(_) if file_is_whole => {}
            Ok(entry) => {
                verdict.damaged_file_count += 1;
                if verdict.damaged_files.len() < MOST_NAMED_FILES {
                    verdict.damaged_files.push(entry.path);
                }
            }
        }
    })?;
    Ok(verdict)
}
