//! Copies the archived WAL from the oldest chosen backup on. It goes in order, so that an interrupted copy
//! leaves no gap. A damaged file is left out, since later backups need the WAL after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use pgformat::Lsn;
use pgformat::wal::{Segment, parse_history_file_name, segment_start};
use quietio::FRAME_BYTES;

use super::{Copier, Report};
use crate::{
    BackupRecord, Damage, Decoder, Error, PartialSegmentName, Repository, Result, WalFile, WalMark,
    WalObjects, expired_before, split_damage,
};

/// The most pieces in which the destination has a segment's start, before one file replaces them.
const MAX_PIECES: usize = 256;

pub(super) fn names_in(archive: &WalObjects<'_>) -> Result<BTreeSet<String>> {
    Ok(archive.list_own()?.into_iter().map(|file| file.name).collect())
}

impl Copier<'_> {
    pub(super) fn copy_wal(&self, records: &[&BackupRecord], report: &mut Report) -> Result<()> {
        let mut starts = BTreeMap::new();
        for record in records {
            let size = record.cluster.wal_segment_size;
            let start = segment_start(record.wal_ends().0.start, size);
            let earliest = starts.entry(record.generation).or_insert((start, size));
            *earliest = (start.min(earliest.0), size);
        }
        self.observer.phase("copying the WAL", None);
        for (generation, (start, size)) in starts {
            for from in self.from.archives(generation)? {
                self.copy_archive(&from, start, size, report)?;
            }
            let known = self.to.adoptions(generation)?.0;
            let ours = self.from.adoptions(generation)?.0;
            for adoption in ours.iter().filter(|it| !known.contains(it)) {
                self.to.record_adoption(generation, adoption)?;
            }
        }
        Ok(())
    }

    /// Over a network, sends only the new end of the part `name`, of whose start the destination has a few pieces. A
    /// receiver replaces its part every few seconds. Returns whether the destination now has all its bytes.
    fn has_extended(
        &self,
        from: &WalObjects<'_>,
        to: &WalObjects<'_>,
        name: &str,
        theirs: &BTreeSet<String>,
        report: &mut Report,
    ) -> Result<bool> {
        let segment = name.split('.').next().unwrap_or_default();
        let pieces = theirs.range(segment.to_owned()..).take_while(|it| it.starts_with(segment));
        let pieces = Vec::from_iter(pieces.filter_map(|it| PartialSegmentName::range(it)));
        if !self.to.is_remote()
            || !(1..MAX_PIECES).contains(&pieces.len())
            || !self.from.can_read_data()?
        {
            return Ok(false);
        }
        let Some(bytes) = from.open(name)?.map(|it| it.read_all()).transpose()? else {
            return Ok(false);
        };
        report.sent_bytes +=
            to.extend(segment, PartialSegmentName::reach(pieces.into_iter()), (0, &bytes))?;
        Ok(true)
    }

    fn copy_archive(
        &self,
        from: &WalObjects<'_>,
        start: Lsn,
        size: u32,
        report: &mut Report,
    ) -> Result<()> {
        let to = &from.counterpart_in(self.to)?;
        let (our_files, their_files) = (from.list_own()?, to.list_own()?);
        let [ours, mut theirs] = [&our_files, &their_files]
            .map(|files| BTreeSet::from_iter(files.iter().map(|it| it.name.clone())));
        // A file that is marked as damaged in the destination counts as absent, and is replaced.
        let (our_marks, their_marks) = (from.own_marks()?, to.own_marks()?);
        let is_damaged_there =
            |name: &String| their_marks.contains(&(name.clone(), WalMark::Damaged));
        theirs.retain(|name| !is_damaged_there(name));
        check_agreement(from, to, ours.intersection(&theirs), size)?;
        let marks_of = |archive: &WalObjects<'_>, files| {
            archive.marks_of_absent(files, std::iter::empty(), size)
        };
        // The destination's own expiry counts as it stands, except for WAL that it still has.
        let mut marks = marks_of(to, &their_files)?;
        // A writer who may only add can forge a mark, and a file that seems to supersede the pieces of a segment.
        let trusts_writers = !self.from.store().has_append_only_writer()?;
        if trusts_writers {
            marks.extend(marks_of(from, &our_files)?);
        }
        let is_wanted = |name: &&String| {
            Segment::parse(name, size).is_none_or(|(segment, _)| {
                let has_expired = Some(segment.start) < expired_before(&marks, segment.timeline);
                segment.start >= start
                    && !has_expired
                    && !PartialSegmentName::is_superseded(name, &theirs)
                    && !PartialSegmentName::is_superseded(name, &ours)
            })
        };
        let mut lacking: Vec<_> = ours.difference(&theirs).filter(is_wanted).cloned().collect();
        // Timeline history files are copied before WAL segments, since a timeline's segments cannot be used
        // without its history.
        let mut parts = Vec::from_iter(lacking.extract_if(.., |name| {
            PartialSegmentName::range(name).is_some_and(|it| it.start == 0)
        }));
        parts.retain(|name| !self.has_extended(from, to, name, &theirs, report).unwrap_or(false));
        lacking.extend(parts);
        lacking.sort_by_key(|name| (parse_history_file_name(name).is_none(), name.clone()));
        for marked @ (name, mark) in &our_marks {
            let is_in_range = Segment::parse(name, size).is_some_and(|(it, _)| it.start >= start);
            // Damage and its reports are the first repository's own, and only `pgquiet adopt` there can end a
            // conflict.
            if !matches!(mark, WalMark::Damaged | WalMark::Reported | WalMark::Conflict)
                && is_in_range
                && !their_marks.contains(marked)
            {
                match (*mark, Segment::parse(name, size)) {
                    // This mark only saves requests, so a failure to store it is ignored.
                    (WalMark::NoCommitSince(first), Some((last, _))) => {
                        drop(to.mark_no_commit(first, last))
                    }
                    _ => to.mark(name, *mark)?,
                }
            }
        }

        let frames_of = |named: (String, WalFile)| {
            let (count, named) = (named.1.frame_count(), Arc::new(named));
            (0..count).map(move |number| Ok((Ok((Arc::clone(&named), number)), FRAME_BYTES as u64)))
        };
        let tasks =
            lacking.into_iter().flat_map(|name| match split_damage(open_latest(from, name)) {
                Ok(Ok(named)) => frames_of(named).collect(),
                Ok(Err(damage)) => vec![Ok((Err(damage), 0))],
                Err(error) => vec![Err(error)],
            });
        let (keys, mut frames, mut damaged) =
            (self.to.store.keys()?, Vec::new(), Vec::<Damage>::new());
        self.workers.run(
            tasks,
            |pool| (pool.take(), Decoder::default()),
            |(scratch, decoder), task: Result<(Arc<(String, WalFile)>, usize), Damage>| match task {
                Ok((named, number)) => {
                    let frame = named.1.carry_frame(number, keys.as_deref(), decoder, scratch);
                    split_damage(frame.map(|frame| (frame, number, named)))
                }
                Err(damage) => Ok(Err(damage)),
            },
            |carried| {
                let (frame, number, named) = match carried {
                    Ok(carried) => carried,
                    Err(damage) => {
                        frames.clear();
                        damaged.push(damage);
                        return Ok(());
                    }
                };
                self.check_encoding(frame.encoding())?;
                let (name, file) = &*named;
                // The frames after a damaged one are dropped, so that such a file is never stored.
                frames.extend((frames.len() == number).then_some(frame));
                if frames.len() == file.frame_count() {
                    if let Some(timeline) = parse_history_file_name(name)
                        && let Some(arrival) = from.timeline_record(timeline)?
                    {
                        to.record_timeline(timeline, arrival)?;
                    }
                    let time = file.sealed_at().unwrap_or_else(Timestamp::now);
                    let upload =
                        to.upload(name, &frames, None, time, self.workers.pacer.window())?;
                    if is_damaged_there(name) {
                        to.finish_replacing(name, upload)?;
                        to.unmark(name, WalMark::Damaged)?;
                    } else {
                        upload.finish()?;
                    }
                    frames.clear();
                    report.wal_files += 1;
                    report.sent_bytes += file.stored_bytes();
                    theirs.insert(name.clone());
                }
                Ok(())
            },
        )?;
        damaged.dedup_by(|next, first| next.object == first.object);
        for damage in damaged {
            // A failure to mark the file is ignored, so that a read-only repository can be copied.
            let _ = self.from.mark_wal(&damage.object, WalMark::Damaged);
            let is_accepted = |(name, mark): &(String, WalMark)| {
                *mark == WalMark::Accepted && damage.object.starts_with(&from.object_of(name))
            };
            if !our_marks.iter().any(is_accepted) {
                report.damaged_objects.push(damage);
            }
        }
        if trusts_writers { to.delete_superseded(&theirs, &theirs) } else { Ok(()) }
    }
}

impl Repository {
    /// Fails if this repository and `other` have different WAL under one name. A restore that read both would mix two servers.
    pub fn check_agrees_with(&self, other: &Repository) -> Result<()> {
        let compare = || {
            for (generation, cluster) in self.clusters()? {
                for (ours, theirs) in
                    self.archives(generation)?.iter().zip(&other.archives(generation)?)
                {
                    check_agreement(
                        ours,
                        theirs,
                        names_in(ours)?.intersection(&names_in(theirs)?),
                        cluster.wal_segment_size,
                    )?;
                }
            }
            Ok(())
        };
        // Damage is what the other repository is there for.
        split_damage(compare()).map(drop)
    }
}

/// Opens a listed WAL file or, if a receiver has since replaced that partial segment, the longer file that
/// replaced it.
fn open_latest(archive: &WalObjects<'_>, mut name: String) -> Result<(String, WalFile)> {
    loop {
        if let Some(file) = archive.open(&name)? {
            return Ok((name, file));
        }
        let segment = name.split('.').next().unwrap_or_default();
        let replaces =
            |other: &String| PartialSegmentName::is_superseded(&name, &[other.clone()].into());
        let successor = archive.names_from(segment)?.into_iter().find(replaces);
        name = successor.ok_or_else(|| {
            let problem =
                format!("{} went missing while it was being copied", archive.object_of(&name));
            Error::refused(problem, "run `pgquiet copy` again")
        })?;
    }
}

/// Fails if the source and destination repositories have different WAL under one file name, as when two
/// restored servers chose the same timeline number. Each WAL record points to the one before, so comparing
/// each timeline's last common segment that both can open is enough. Returns those segments.
pub(super) fn check_agreement<'a>(
    from: &WalObjects<'_>,
    to: &WalObjects<'_>,
    common: impl Iterator<Item = &'a String>,
    size: u32,
) -> Result<Vec<Segment>> {
    let mut agreed = Vec::<Segment>::new();
    for name in BTreeSet::from_iter(common).into_iter().rev() {
        if let Some((segment, "")) = Segment::parse(name, size) {
            let is_last = agreed.iter().all(|later| later.timeline != segment.timeline);
            agreed.extend((is_last && is_known_to_agree(from, to, name)?).then_some(segment));
        } else if parse_history_file_name(name).is_some() {
            is_known_to_agree(from, to, name)?;
        }
    }
    Ok(agreed)
}

/// Compares the file `name` of two archives, and fails if it differs. Returns false if either cannot open it.
pub(super) fn is_known_to_agree(
    from: &WalObjects<'_>,
    to: &WalObjects<'_>,
    name: &str,
) -> Result<bool> {
    let open =
        |archive: &WalObjects<'_>| split_damage(archive.open(name)).map(|it| it.ok().flatten());
    let Some((ours, theirs)) = open(from)?.zip(open(to)?) else { return Ok(false) };
    if !ours.frame_digests().eq(theirs.frame_digests()) {
        return Err(Error::refused(
            format!(
                "the WAL file {name} has different contents in the two repositories, so their WAL cannot be used together"
            ),
            "two servers have written the same timeline; give each a repository of its own",
        ));
    }
    Ok(true)
}
