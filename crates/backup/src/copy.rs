//! Copies the inventory's files into packs.
//!
//! Workers each take a frame's worth of files or of one file: read, check, digest, compress. The
//! frames are appended in file order, so a restore reads packs from start to end.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cluster::{DataDirectory, Item};
use pgformat::relation::RelationFile;
use quietio::{BufferPool, Crew, Observer, Reader, SourceFile};
use repo::{
    Batches, Compression, Content, Draft, EncodedFrame, Encoder, Entry, Extent, FrameReader,
    Leftovers, ListingWriter, Origin, PackKind, PackWriter, Piece, RawPath, SLOT_BYTES,
};

use crate::pages::{PageChecker, Suspect};
use crate::{Error, Result};

pub struct Copier<'a> {
    pub directory: &'a DataDirectory,
    pub draft: &'a Draft<'a>,
    pub leftovers: Option<&'a Leftovers<'a>>,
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
    pub reused_bytes: u64,
    pub pages_checked: u64,
    pub suspect_files: Vec<SuspectFile>,
}

pub struct SuspectFile {
    pub path: RawPath,
    pub file: RelationFile,
    /// In order of block.
    pub suspects: Vec<Suspect>,
}

/// A directory or a file, as it was when opened.
struct Source {
    path: RawPath,
    mode: u32,
    relation: Option<RelationFile>,
    size: u64,
    modified_unix_seconds: i64,
    is_directory: bool,
}

/// The descriptor travels only as far as the worker, so finished batches hold none.
type Opened = (Arc<Source>, Option<Arc<SourceFile>>);

struct Worker<'a> {
    pool: BufferPool,
    encoder: Encoder,
    leftover_frames: Option<FrameReader<'a>>,
}

struct StoredBatch {
    frame: Option<EncodedFrame>,
    pieces: Vec<StoredPiece>,
}

struct StoredPiece {
    source: Arc<Source>,
    piece: Piece,
    /// For each slot, where it already is, or nothing if it is the next slot of the batch's frame.
    reused: Vec<Option<Extent>>,
    suspects: Vec<Suspect>,
}

impl<'a> Copier<'a> {
    pub fn copy(&self, items: Vec<Item>, listing: &mut ListingWriter<'_>) -> Result<Copied> {
        self.observer.phase("copying", Some(items.iter().filter_map(|item| item.size).sum()));
        let pieces = items
            .into_iter()
            .filter_map(|item| self.open(item).transpose())
            .flat_map(repo::pieces_of_file(|(source, _): &Opened| source.size));
        let mut packs =
            PackWriter::new(self.draft, PackKind::Files, Arc::clone(self.crew.pacer.window()));
        let (mut copied, mut extents) = (Copied::default(), Vec::new());
        let outcome = self.crew.run(
            Batches::new(pieces),
            |pool| Worker {
                leftover_frames: self
                    .leftovers
                    .map(|_| FrameReader::new(self.draft.repository(), &pool)),
                encoder: Encoder::new(self.compression),
                pool,
            },
            |worker, batch| self.encode(worker, batch),
            |batch| self.record(batch, &mut packs, listing, &mut extents, &mut copied),
        );
        // Also after a failure, so that the next run can reuse what this one read.
        let sealed = packs.seal();
        outcome.and(sealed.map_err(Error::from)).map(|()| copied)
    }

    /// The size comes from the descriptor, because the server replaces some files by renaming.
    /// What a relation gains after this moment is in the WAL.
    fn open(&self, item: Item) -> Result<Option<Opened>> {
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
            return Ok(Some((Arc::new(source), None)));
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
        Ok(Some((Arc::new(source), Some(Arc::new(file)))))
    }

    fn encode(&self, worker: &mut Worker<'a>, batch: Vec<(Opened, Piece)>) -> Result<StoredBatch> {
        let mut buffer = worker.pool.take();
        let (mut digests, mut origins, mut pieces) = (Vec::new(), Vec::<Origin>::new(), Vec::new());
        for ((source, file), piece) in batch {
            let start = digests.len() * SLOT_BYTES;
            let slots = &mut buffer[start..start + piece.slots() * SLOT_BYTES];
            let suspects = match file {
                Some(file) => self
                    .read(&source, &file, piece, slots)
                    .map_err(cluster::Error::file("read", &self.location(&source)))?,
                None => Vec::new(),
            };
            let read = repo::slot_digests(slots);
            let reused = match self.leftovers.zip(worker.leftover_frames.as_mut()) {
                Some((leftovers, frames)) => {
                    leftovers.find(frames, &source.path, piece.first_slot(), &read)?
                }
                None => vec![None; read.len()],
            };
            for index in (0..read.len()).filter(|&index| reused[index].is_none()) {
                let (from, to) = (start + index * SLOT_BYTES, digests.len() * SLOT_BYTES);
                if from != to {
                    buffer.copy_within(from..from + SLOT_BYTES, to);
                }
                digests.push(read[index]);
                match origins.last_mut() {
                    Some(origin) if index > 0 && reused[index - 1].is_none() => origin.slots += 1,
                    _ => origins.push(Origin {
                        path: source.path.clone(),
                        file_slot: piece.first_slot() + index as u64,
                        slots: 1,
                    }),
                }
            }
            pieces.push(StoredPiece { source, piece, reused, suspects });
        }
        let frame = (!digests.is_empty()).then(|| worker.encoder.encode(buffer, digests, origins));
        Ok(StoredBatch { frame, pieces })
    }

    fn read(
        &self,
        source: &Source,
        file: &SourceFile,
        piece: Piece,
        slots: &mut [u8],
    ) -> io::Result<Vec<Suspect>> {
        // A file that has shrunk reads as zeros, and replay truncates it.
        let read_padded = |bytes: &mut [u8], offset| {
            file.read_at(bytes, offset).map(|length| bytes[length..].fill(0))
        };
        let (bytes, padding) = slots.split_at_mut(piece.length);
        padding.fill(0);
        read_padded(bytes, piece.offset)?;
        source.relation.map_or(Ok(Vec::new()), |relation| {
            self.checker.check(relation, piece.offset, bytes, read_padded)
        })
    }

    fn location(&self, source: &Source) -> PathBuf {
        self.directory.join(&source.path.0)
    }

    /// `extents` is the map so far of a file that began in an earlier batch.
    fn record(
        &self,
        batch: StoredBatch,
        packs: &mut PackWriter<'_>,
        listing: &mut ListingWriter<'_>,
        extents: &mut Vec<Extent>,
        copied: &mut Copied,
    ) -> Result<()> {
        let frame = batch.frame.map(|frame| packs.append(frame)).transpose()?;
        let mut fresh = frame.into_iter().flat_map(|frame| {
            (0..).map(move |first_slot| Extent::Stored { frame, first_slot, slots: 1 })
        });
        for StoredPiece { source, piece, reused, suspects } in batch.pieces {
            copied.bytes += piece.length as u64;
            copied.reused_bytes +=
                (reused.iter().flatten().count() * SLOT_BYTES).min(piece.length) as u64;
            for slot in reused {
                repo::push_extent(
                    extents,
                    slot.or_else(|| fresh.next())
                        .expect("a slot that is not reused is in the frame"),
                );
            }
            if let Some(file) = source.relation {
                copied.pages_checked +=
                    piece.length.div_ceil(self.checker.control.block_size as usize) as u64;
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
            self.observer.advance(piece.length as u64);
            if piece.is_last {
                let Source { size, modified_unix_seconds, .. } = *source;
                let file =
                    Content::File { size, modified_unix_seconds, extents: std::mem::take(extents) };
                copied.files += u64::from(!source.is_directory);
                let content = if source.is_directory { Content::Directory } else { file };
                listing.add(Entry { path: source.path.clone(), mode: source.mode, content })?;
            }
        }
        Ok(())
    }
}
