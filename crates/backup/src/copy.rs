//! Copies the inventory's files into packs.
//!
//! One thread opens the files and decides what to read of each piece. Workers each take a frame's
//! worth of pieces. Their frames are appended in file order, so a restore reads packs from start
//! to end.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use cluster::{DataDirectory, Item};
use pgformat::relation::RelationFile;
use quietio::{Crew, Observer, Reader, SourceFile};
use repo::{
    Batches, Compression, Content, Draft, Entry, Extent, FileMap, Gatherer, Leftovers,
    ListingWriter, PackKind, PackWriter, Parent, ParentFiles, Piece, RawPath, SLOT_BYTES, SlotSet,
};

use crate::audit::Audit;
use crate::pages::{PageChecker, Suspect};
use crate::summaries::Summaries;
use crate::worker::{Flaws, Fresh, Source, StoredBatch, StoredPiece, Task, Worker};
use crate::{Error, Result};

pub struct Copier<'a> {
    pub directory: &'a DataDirectory,
    pub draft: &'a Draft<'a>,
    pub leftovers: Option<&'a Leftovers<'a>>,
    pub parent: Option<&'a Parent<'a>>,
    pub summaries: Option<&'a Summaries>,
    /// Read everything, and see whether the summaries would have been right.
    pub audit: bool,
    pub checker: PageChecker<'a>,
    pub compression: Compression,
    pub crew: &'a Crew,
    pub reader: &'a Reader,
    pub observer: &'a dyn Observer,
}

#[derive(Default)]
pub struct Copied {
    pub files: u64,
    pub bytes: u64,
    pub read_bytes: u64,
    pub reused_bytes: u64,
    pub pages_checked: u64,
    pub suspect_files: Vec<SuspectFile>,
    pub shrunk_files: Vec<RawPath>,
    pub audit: Audit,
}

pub struct SuspectFile {
    pub path: RawPath,
    pub file: RelationFile,
    /// In order of block.
    pub suspects: Vec<Suspect>,
}

#[derive(Clone)]
struct Opened {
    source: Arc<Source>,
    file: Option<Arc<SourceFile>>,
    /// The parent's size and map of the same path.
    earlier: Option<Arc<(u64, FileMap)>>,
}

/// Takes the workers' results, in order.
struct Recorder<'a, 'listing> {
    packs: PackWriter<'a>,
    gatherer: Gatherer<'a>,
    listing: &'a mut ListingWriter<'listing>,
    /// The map so far of a file that began in an earlier batch.
    extents: Vec<Extent>,
    page_bytes: u64,
    observer: &'a dyn Observer,
    copied: Copied,
}

impl<'a> Copier<'a> {
    pub fn copy(&self, items: Vec<Item>, listing: &mut ListingWriter<'_>) -> Result<Copied> {
        self.observer.phase("copying", Some(items.iter().filter_map(|item| item.size).sum()));
        let mut earlier = self.parent.map(Parent::files).transpose()?;
        let pieces = items
            .into_iter()
            .filter_map(|item| self.open(item, earlier.as_mut()).transpose())
            .flat_map(repo::pieces_of_file(|opened: &Opened| opened.source.size));
        let batches = Batches::new(pieces).map(|batch| {
            let tasks = batch?.0.into_iter().map(|(opened, piece)| self.plan(opened, piece));
            let tasks = tasks.collect::<Result<Vec<_>>>()?;
            let slots: usize = tasks.iter().map(|task| task.to_read.len().max(1)).sum();
            Ok((tasks, (slots * SLOT_BYTES) as u64))
        });
        let packs =
            || PackWriter::new(self.draft, PackKind::Files, Arc::clone(self.crew.pacer.window()));
        let mut recorder = Recorder {
            packs: packs(),
            gatherer: Gatherer::new(packs(), self.compression),
            listing,
            extents: Vec::new(),
            page_bytes: self.checker.control.block_size.into(),
            observer: self.observer,
            copied: Copied::default(),
        };
        let outcome = self.crew.run(
            batches,
            |pool| Worker::new(self, pool),
            Worker::store,
            |batch| recorder.record(batch),
        );
        // Also after a failure, so that the next run can reuse what this one read.
        let sealed = recorder.packs.seal().and(recorder.gatherer.seal());
        outcome.and(sealed.map_err(Error::from)).map(|()| recorder.copied)
    }

    /// The size comes from the descriptor, because the server replaces some files by renaming.
    /// What a relation gains after this moment is in the WAL.
    fn open(&self, item: Item, earlier: Option<&mut ParentFiles<'_>>) -> Result<Option<Opened>> {
        let location = self.directory.join(&item.path);
        let (relation, is_directory) = (RelationFile::parse(&item.path), item.size.is_none());
        let mut source = Source {
            path: RawPath(item.path),
            mode: item.mode,
            relation,
            size: 0,
            modified_unix_seconds: 0,
            is_directory,
        };
        if is_directory {
            return Ok(Some(Opened { source: Arc::new(source), file: None, earlier: None }));
        }
        let file = match self.reader.open(&location) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.map_err(cluster::Error::file("open", &location))?,
        };
        (source.size, source.modified_unix_seconds) =
            (file.metadata().len(), file.metadata().mtime());
        for _ in 0..10 {
            // A file grows in steps smaller than a page.
            if relation.is_none()
                || source.size.is_multiple_of(self.checker.control.block_size.into())
            {
                break;
            }
            self.crew.pacer.interrupt().sleep(Duration::from_millis(10))?;
            source.size =
                file.current_size().map_err(cluster::Error::file("examine", &location))?;
        }
        let entry = earlier.map(|files| files.take(&source.path)).transpose()?.flatten();
        let earlier = entry.map(|entry| Arc::new((entry.size(), FileMap::new(entry.extents()))));
        Ok(Some(Opened { source: Arc::new(source), file: Some(Arc::new(file)), earlier }))
    }

    fn plan(&self, Opened { source, file, earlier }: Opened, piece: Piece) -> Result<Task> {
        let all = SlotSet::of(0..piece.slots());
        let (inheritance, unnamed) = Default::default();
        let mut task = Task { source, file, piece, inheritance, unnamed, to_read: all };
        let Some((parent, (earlier_size, map))) = self.parent.zip(earlier.as_deref()) else {
            return Ok(task);
        };
        task.inheritance = parent.inheritance(map, piece)?;
        let named = self.summaries.and_then(|it| it.changed(&task.source, *earlier_size, piece));
        task.unnamed = task.inheritance.slots - named.unwrap_or(all);
        let is_scattered = || parent.is_too_scattered(&task.inheritance, &task.source.path, piece);
        if !self.audit && !task.unnamed.is_empty() && (task.unnamed == all || !is_scattered()?) {
            task.to_read = all - task.unnamed;
        }
        Ok(task)
    }
}

impl Recorder<'_, '_> {
    fn record(&mut self, batch: StoredBatch) -> Result<()> {
        let (frame, loose) = match batch.fresh {
            Fresh::Frame(frame) => (Some(self.packs.append(frame)?), None),
            Fresh::Loose { slots, digests } => (None, Some((slots, digests))),
        };
        let mut fresh_slots = 0;
        for piece in batch.pieces {
            for (file_slot, reused) in (piece.piece.first_slot()..).zip(&piece.reused) {
                let extent = match (reused, frame, &loose) {
                    (&Some(extent), ..) => extent,
                    (None, Some(frame), _) => Extent::slot(frame, fresh_slots),
                    (None, None, loose) => {
                        let (slots, digests) = loose.as_ref().expect("it is one or the other");
                        let slot = &slots[fresh_slots * SLOT_BYTES..][..SLOT_BYTES];
                        self.gatherer.add(
                            slot,
                            digests[fresh_slots],
                            &piece.source.path,
                            file_slot,
                        )?
                    }
                };
                fresh_slots += usize::from(reused.is_none());
                repo::push_extent(&mut self.extents, extent);
            }
            self.end_piece(piece)?;
        }
        self.copied.audit.add(batch.audit);
        Ok(())
    }

    fn end_piece(&mut self, stored: StoredPiece) -> Result<()> {
        let StoredPiece {
            source,
            piece,
            read_slots,
            reused,
            flaws: Flaws { suspects, has_shrunk },
        } = stored;
        let bytes_of = |slots: usize| (slots * SLOT_BYTES).min(piece.length) as u64;
        let copied = &mut self.copied;
        copied.bytes += piece.length as u64;
        copied.read_bytes += bytes_of(read_slots);
        copied.reused_bytes += bytes_of(reused.iter().flatten().count());
        if let Some(file) = source.relation {
            copied.pages_checked += bytes_of(read_slots).div_ceil(self.page_bytes);
            match copied.suspect_files.last_mut() {
                _ if suspects.is_empty() => {}
                Some(last) if last.path == source.path => last.suspects.extend(suspects),
                _ => copied.suspect_files.push(SuspectFile {
                    path: source.path.clone(),
                    file,
                    suspects,
                }),
            }
        }
        if has_shrunk && copied.shrunk_files.last() != Some(&source.path) {
            copied.shrunk_files.push(source.path.clone());
        }
        self.observer.advance(piece.length as u64);
        if piece.is_last {
            let file = Content::File {
                size: piece.offset + piece.length as u64,
                modified_unix_seconds: source.modified_unix_seconds,
                extents: std::mem::take(&mut self.extents),
            };
            copied.files += u64::from(!source.is_directory);
            let content = if source.is_directory { Content::Directory } else { file };
            self.listing.add(Entry { path: source.path.clone(), mode: source.mode, content })?;
        }
        Ok(())
    }
}
