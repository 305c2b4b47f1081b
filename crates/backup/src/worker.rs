//! One batch of pieces: read, check, digest, leave out what is already stored, and compress.

use std::io;
use std::sync::Arc;

use pgformat::relation::RelationFile;
use quietio::{Buffer, BufferPool, SourceFile};
use repo::{
    Digest, EncodedFrame, Encoder, Extent, FrameReader, Inheritance, LOOSE_SLOTS, Origin, Piece,
    RawPath, SLOT_BYTES, SlotSet,
};

use crate::Result;
use crate::audit::Audit;
use crate::copy::Copier;
use crate::pages::Suspect;

/// A directory or a file, as it was when opened.
pub struct Source {
    pub path: RawPath,
    pub mode: u32,
    pub relation: Option<RelationFile>,
    pub size: u64,
    pub modified_unix_seconds: i64,
    pub is_directory: bool,
}

pub struct Task {
    pub source: Arc<Source>,
    /// It travels only as far as the worker, so finished batches hold no descriptors.
    pub file: Option<Arc<SourceFile>>,
    pub piece: Piece,
    pub inheritance: Inheritance,
    /// Inherited slots that have not changed, according to the WAL summaries.
    pub unnamed: SlotSet,
    /// All but some of `unnamed`.
    pub to_read: SlotSet,
}

pub struct StoredBatch {
    pub fresh: Fresh,
    pub pieces: Vec<StoredPiece>,
    pub audit: Audit,
}

/// The slots of a batch that are not yet stored anywhere, in order.
pub enum Fresh {
    Frame(EncodedFrame),
    Loose { slots: Buffer, digests: Vec<Digest> },
}

pub struct StoredPiece {
    pub source: Arc<Source>,
    pub piece: Piece,
    pub read_slots: usize,
    /// For each slot, where it already is, or nothing if it is the next fresh one.
    pub reused: Vec<Option<Extent>>,
    pub flaws: Flaws,
}

#[derive(Default)]
pub struct Flaws {
    pub suspects: Vec<Suspect>,
    pub has_shrunk: bool,
}

pub struct Worker<'a> {
    copier: &'a Copier<'a>,
    pool: BufferPool,
    encoder: Encoder,
    frames: Option<FrameReader<'a>>,
}

impl<'a> Worker<'a> {
    pub fn new(copier: &'a Copier<'a>, pool: BufferPool) -> Self {
        Worker { copier, pool, encoder: Encoder::new(copier.compression), frames: None }
    }

    pub fn store(&mut self, batch: Vec<Task>) -> Result<StoredBatch> {
        let mut buffer = self.pool.take();
        let (mut digests, mut origins, mut pieces) = (Vec::new(), Vec::new(), Vec::new());
        let mut audit = Audit::default();
        for mut task in batch {
            let start = digests.len() * SLOT_BYTES;
            let slots = &mut buffer[start..start + task.piece.slots() * SLOT_BYTES];
            let flaws = self.read(&mut task, slots).map_err(|cause| {
                cluster::Error::file("read", &self.copier.directory.join(&task.source.path.0))(
                    cause,
                )
            })?;
            // A slot that was not read is inherited, so its digest is never looked at.
            let mut read = vec![Digest([0; 16]); task.piece.slots()];
            for run in task.to_read.runs() {
                let bytes = &slots[run.start * SLOT_BYTES..run.end * SLOT_BYTES];
                read[run].copy_from_slice(&repo::slot_digests(bytes));
            }
            let reused = self.find_stored(&task, &read, slots, &mut audit)?;
            for index in (0..read.len()).filter(|&index| reused[index].is_none()) {
                assert!(task.to_read.contains(index), "a slot is either read or inherited");
                let (from, to) = (start + index * SLOT_BYTES, digests.len() * SLOT_BYTES);
                if from != to {
                    buffer.copy_within(from..from + SLOT_BYTES, to);
                }
                digests.push(read[index]);
                Origin::push(
                    &mut origins,
                    &task.source.path,
                    task.piece.first_slot() + index as u64,
                );
            }
            let Task { source, piece, to_read, .. } = task;
            pieces.push(StoredPiece { source, piece, read_slots: to_read.len(), reused, flaws });
        }
        let fresh = match digests.len() {
            ..LOOSE_SLOTS => Fresh::Loose { slots: buffer, digests },
            _ => Fresh::Frame(self.encoder.encode(buffer, digests, origins)),
        };
        Ok(StoredBatch { fresh, pieces, audit })
    }

    fn read(&self, task: &mut Task, slots: &mut [u8]) -> io::Result<Flaws> {
        let mut flaws = Flaws::default();
        let (Some(file), piece) = (&task.file, &mut task.piece) else { return Ok(flaws) };
        // A relation that has shrunk reads as zeros, and replay truncates it.
        let read_padded = |bytes: &mut [u8], offset| {
            file.read_at(bytes, offset).inspect(|&length| bytes[length..].fill(0))
        };
        slots[piece.length..].fill(0);
        let Some(relation) = task.source.relation else {
            let length = read_padded(&mut slots[..piece.length], piece.offset)?;
            // A configuration file that was rewritten shorter would not load with zeros after it.
            if piece.offset == 0 && piece.is_last {
                piece.length = length;
                task.to_read = SlotSet::of(0..piece.slots());
            }
            return Ok(flaws);
        };
        for run in task.to_read.runs() {
            let bytes = &mut slots[run.start * SLOT_BYTES..piece.length.min(run.end * SLOT_BYTES)];
            let offset = piece.offset + (run.start * SLOT_BYTES) as u64;
            let mut read = |bytes: &mut [u8], offset| {
                read_padded(bytes, offset).map(|length| flaws.has_shrunk |= length < bytes.len())
            };
            read(bytes, offset)?;
            flaws.suspects.extend(self.copier.checker.check(relation, offset, bytes, read)?);
        }
        Ok(flaws)
    }

    fn find_stored(
        &mut self,
        task: &Task,
        read: &[Digest],
        slots: &[u8],
        audit: &mut Audit,
    ) -> Result<Vec<Option<Extent>>> {
        let Copier { draft, parent, leftovers, summaries, .. } = *self.copier;
        let Task { source, piece, inheritance, to_read, .. } = task;
        let mut reused = vec![None; read.len()];
        let earlier = match (inheritance.slots & *to_read).is_empty() {
            true => Vec::new(),
            false => draft.repository().digests(&inheritance.extents())?,
        };
        let inherited = inheritance.each_slot().take_while(|&(index, _)| index < read.len());
        for (position, (index, extent)) in inherited.enumerate() {
            if !to_read.contains(index) || earlier[position] == read[index] {
                reused[index] = Some(extent);
            } else if let Some(summaries) =
                summaries.filter(|_| self.copier.audit && task.unnamed.contains(index))
            {
                let page = &slots[index * SLOT_BYTES..][..SLOT_BYTES];
                audit.judge(summaries, task, index, page, extent, self.frames())?;
            }
        }
        audit.unnamed_pages += task.unnamed.len() as u64;
        if !reused.contains(&None) {
            return Ok(reused);
        }
        if let Some(parent) = parent.filter(|_| to_read.len() == read.len())
            && parent.is_too_scattered(inheritance, &source.path, *piece)?
        {
            reused.fill(None);
        }
        if let Some(leftovers) = leftovers {
            leftovers.find(self.frames(), &source.path, piece.first_slot(), read, &mut reused)?;
        }
        Ok(reused)
    }

    fn frames(&mut self) -> &mut FrameReader<'a> {
        self.frames
            .get_or_insert_with(|| FrameReader::new(self.copier.draft.repository(), &self.pool))
    }
}
