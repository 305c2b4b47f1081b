//! Mends a repository from a second one, where its own parity is not enough. Only what is damaged or missing is
//! taken, so the repository gains no backup and no timeline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pgformat::wal::{Segment, parse_history_file_name};
use quietio::{BlockSet, FRAME_BYTES};

use super::Copier;
use super::wal::{check_agreement, is_known_to_agree, names_in};
use crate::format::v1::PackObject;
use crate::maintenance::expire::{read_back, take_sole_lease};
use crate::metadata::backup_list::{BACKUP_RECORDS, SPARE_RECORDS};
use crate::read::needed_blocks::{NeededBlocks, PackBlocks};
use crate::storage::groups::{LostMember, StoredGroup};
use crate::storage::pack::PackUpload;
use crate::storage::pack_cache::{Pack, known_to_parity, list_packs};
use crate::storage::revisions::delete_replaced;
use crate::{
    Decoder, Error, FrameId, FrameReader, PackId, Repository, Result, WalMark, WalObjects,
    split_damage,
};

impl Copier<'_> {
    /// Replaces the `damaged` objects of the destination, and fills the gaps in its WAL that begin with one of them,
    /// as far as the source can. Returns the objects that were stored.
    pub fn mend(&self, damaged: &BTreeSet<String>) -> Result<BTreeSet<String>> {
        let Copier { from, to, observer, .. } = *self;
        let (ours, theirs) = (from.clusters()?, to.clusters()?);
        let mut shared = theirs.iter().filter_map(|(number, it)| Some((it, ours.get(number)?)));
        if shared.clone().next().is_none() || !shared.all(|(a, b)| a.is_same_cluster(b)) {
            return Err(Error::refused(
                format!("the repository at {} holds backups of another cluster", from.location()),
                "name a repository that `pgquiet copy` has filled from this one",
            ));
        }
        let _reading = from.lease(&from.backup_list()?.ids(None)?, observer);
        let _lease = take_sole_lease(to)?;
        observer.phase("mending from the second repository", None);
        let mut mended = self.mend_records()?;

        let mut needs = NeededBlocks::default();
        for record in to.backup_list()?.records() {
            self.workers.pacer.interrupt().check()?;
            if split_damage(needs.add(to, record))?.is_err() {
                let _ = split_damage(needs.add(from, record))?;
            }
        }
        let named = damaged.iter().filter_map(|name| Some(PackObject::parse(name)?.id));
        mended.extend(self.mend_packs(&BTreeSet::from_iter(named), needs)?);
        for (&generation, cluster) in &theirs {
            let sources = from.archives(generation)?;
            for archive in to.archives(generation)? {
                if let Some(source) = sources.iter().find(|it| it.number() == archive.number()) {
                    mended.extend(self.mend_wal(
                        source,
                        &archive,
                        damaged,
                        cluster.wal_segment_size,
                    )?);
                }
            }
        }
        Ok(mended)
    }

    /// Replaces the records of the backups that have no readable one.
    fn mend_records(&self) -> Result<BTreeSet<String>> {
        let mut mended = BTreeSet::new();
        for listed in self.to.backup_list()?.backups.iter().filter(|it| it.record.is_none()) {
            let Some(record) = self.from.record_of(listed.id)? else { continue };
            for name in [BACKUP_RECORDS, SPARE_RECORDS].map(|it| format!("{it}/{}", record.id)) {
                self.to.store.replace_record_of(self.to.format()?, &name, &record)?;
                mended.insert(name);
            }
        }
        Ok(mended)
    }

    /// Replaces the `damaged` packs with new revisions, and returns the names of those that were replaced.
    ///
    /// Even a damaged pack helps its parity group to heal the other members, and its new revision does not. So no
    /// pack is deleted before all have been read, nor while a member that stays damaged depends on it.
    fn mend_packs(
        &self,
        damaged: &BTreeSet<PackId>,
        mut needs: NeededBlocks,
    ) -> Result<Vec<String>> {
        let (store, mut revisions) = (self.to.store(), BTreeMap::new());
        for &id in damaged {
            let needed = needs.packs.remove(&id).unwrap_or_default();
            revisions.extend(split_damage(self.store_revision(id, &needed))?.map(|it| (id, it)));
        }
        let mut depended_on = BTreeMap::new();
        for group in StoredGroup::all(store)? {
            for (pack, _) in group.members() {
                if damaged.contains(&pack.id)
                    && !revisions.contains_key(&pack.id)
                    && LostMember::find(store, &pack.to_string())?.is_some()
                {
                    depended_on.extend(group.members().map(|(other, _)| (other.id, pack.id)));
                }
            }
        }
        let mut mended = Vec::new();
        for (id, revision) in revisions {
            if let Some(other) = depended_on.get(&id) {
                store.delete_with_parity(&revision.to_string())?;
                self.observer.warn(&format!(
                    "{id} was not replaced, because its parity group heals a part of {other} with it, and the second repository cannot mend {other}\n\
                     hint: restore or salvage what you need, take a new backup, and expire the backups that need {other}; then mend again"
                ));
                continue;
            }
            let stored = list_packs(store, Some(id.writer))?.into_keys();
            delete_replaced(
                store,
                revision,
                &Vec::from_iter(stored.filter(|it| it.id == id && *it != revision)),
            )?;
            self.to.packs.close_all();
            self.to.unmark_damaged(id)?;
            mended.push(id.to_string());
        }
        Ok(mended)
    }

    /// Stores a new revision of a pack, with each frame that is intact in either repository. Fails, and changes
    /// nothing, if neither has a frame that is `needed`.
    fn store_revision(&self, id: PackId, needed: &PackBlocks) -> Result<PackObject> {
        let (store, source) = (self.to.store(), self.from.pack(id)?);
        let own = split_damage(self.to.pack(id))?.ok();
        let (_fetched, keys) =
            ([Some(&source), own.as_ref()].map(|it| it.map(|it| it.prefetch())), store.keys()?);
        let frames = &own.as_ref().unwrap_or(&source).index.frames;
        let mut wanted =
            BTreeMap::from_iter(frames.iter().map(|it| (it.id.ordinal, BlockSet::default())));
        wanted.extend(needed);

        let old = Vec::from_iter(
            list_packs(store, Some(id.writer))?.into_keys().filter(|it| it.id == id),
        );
        let known = known_to_parity(store, &StoredGroup::all(store)?, Some(id.writer))?;
        let highest = known.get(&id).max(old.last());
        let name = highest.copied().unwrap_or(PackObject::first(id)).next_revision()?;

        let window = Arc::clone(self.workers.pacer.window());
        let mut upload = PackUpload::start(store, name, source.index.kind, window)?;
        let sides: [(&Repository, Option<&Arc<Pack>>); 2] =
            [(self.to, own.as_ref()), (self.from, Some(&source))];
        self.workers.run(
            wanted.into_iter().map(|task| Ok((task, FRAME_BYTES as u64))),
            |pool| (sides.map(|(repository, _)| FrameReader::new(repository, &pool)), pool),
            |(readers, pool), (ordinal, blocks): (u32, BlockSet)| {
                let frame = FrameId { pack: id, ordinal };
                for (reader, (_, pack)) in readers.iter_mut().zip(sides) {
                    if let Some(pack) = pack
                        && pack.index.frame(frame).is_ok_and(|it| it.blocks().includes(blocks))
                        && let Ok(carried) =
                            split_damage(reader.carry(pack, frame, keys.as_deref(), pool.take()))?
                    {
                        self.check_encoding(carried.encoding)?;
                        return Ok(Some((frame, carried)));
                    }
                }
                let lost =
                    || Error::damaged(id, "has a frame that is damaged in both repositories");
                blocks.is_empty().then_some(None).ok_or_else(lost)
            },
            |carried| carried.map_or(Ok(()), |(frame, carried)| upload.append(frame, carried)),
        )?;
        if upload.length == 0 || upload.finish()?.is_none() {
            return Err(Error::damaged(id, "could not be replaced"));
        }
        read_back(self.to, name, self.workers)?;
        Ok(name)
    }

    fn mend_wal(
        &self,
        from: &WalObjects<'_>,
        to: &WalObjects<'_>,
        damaged: &BTreeSet<String>,
        size: u32,
    ) -> Result<Vec<String>> {
        let (ours, theirs) = (names_in(from)?, names_in(to)?);
        let mut wanted = BTreeSet::new();
        for name in ours.iter().filter(|name| damaged.contains(&to.object_of(name))) {
            wanted.insert(name.clone());
            let mut segment = Segment::parse(name, size).map(|(segment, _)| segment.next());
            while let Some(next) = segment.map(|it| it.to_string())
                && ours.contains(&next)
                && !theirs.contains(&next)
            {
                wanted.insert(next);
                segment = segment.map(Segment::next);
            }
        }
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let agreed = check_agreement(from, to, ours.intersection(&theirs), size)?;
        let (keys, mut mended) = (self.to.store.keys()?, Vec::new());
        let (mut decoder, mut scratch) = (Decoder::default(), vec![0; FRAME_BYTES]);
        for name in wanted {
            if !is_known_to_agree(from, to, &name)? && !precedes(to, &name, &agreed, size)? {
                if damaged.contains(&to.object_of(&name)) {
                    self.observer.warn(&format!(
                        "the WAL file {name} was not replaced, because the two repositories have no later WAL in common, so the second one's file may be another server's\n\
                         hint: run `pgquiet copy` into the second repository once the server has archived more WAL, and mend again; if the server is gone, restore from the second repository"
                    ));
                }
                continue;
            }
            let Ok(Some(file)) = split_damage(from.open(&name))? else { continue };
            let frames = (0..file.frame_count()).map(|number| {
                self.workers.pacer.throttle(FRAME_BYTES as u64)?;
                let frame =
                    file.carry_frame(number, keys.as_deref(), &mut decoder, &mut scratch)?;
                self.check_encoding(frame.encoding()).map(|()| frame)
            });
            let Ok(frames) = split_damage(frames.collect::<Result<Vec<_>>>())? else { continue };
            let time = file.sealed_at().unwrap_or_else(jiff::Timestamp::now);
            let upload = to.upload(&name, &frames, None, time, self.workers.pacer.window())?;
            to.finish_replacing(&name, upload)?;
            to.unmark(&name, WalMark::Damaged)?;
            mended.push(to.object_of(&name));
        }
        Ok(mended)
    }
}

/// Whether the WAL file `name` is in the history that leads to one of the segments on which two repositories have
/// `agreed`. Agreement on earlier WAL proves nothing, since a clone may have gone its own way from there.
fn precedes(archive: &WalObjects<'_>, name: &str, agreed: &[Segment], size: u32) -> Result<bool> {
    for later in agreed {
        let is_before = match Segment::parse(name, size) {
            None => parse_history_file_name(name) == Some(later.timeline),
            Some((segment, _)) if segment.timeline == later.timeline => {
                segment.start <= later.start
            }
            Some((segment, _)) => {
                let history = split_damage(archive.history(later.timeline))?.ok().flatten();
                history.is_some_and(|(it, _)| it.includes(segment.timeline, segment.end()))
            }
        };
        if is_before {
            return Ok(true);
        }
    }
    Ok(false)
}
