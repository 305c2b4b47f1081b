//! The layout of an archived WAL file: frames that each compress 1 MiB of WAL, then their index, then a
//! trailer.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use quietio::{Digest, FRAME_BYTES};
use store::{PrefetchGuard, Upload};

use crate::crypto::keys::Keys;
use crate::crypto::seal::{CarriedSeal, FORGED, Sealed, Sealer};
use crate::format::v1::{Encoding, WalFrameInfo, WalIndex};
use crate::storage::findings::Findings;
use crate::storage::healing::HealingObject;
use crate::storage::objects::Objects;
use crate::storage::second::Second;
use crate::storage::trailer::{self, Trailer};
use crate::{Decoder, Encoder, Error, Result, split_damage};

const MAGIC: &[u8; 7] = b"pgqwal_";
const USUAL_SEGMENT_BYTES: usize = 16 << 20;
const MAX_PREFETCHED_BYTES: u64 = 64 << 20;

pub struct WalFrame {
    info: WalFrameInfo,
    stored: Vec<u8>,
    /// Set if this compressed piece of WAL is already encrypted, because it was copied from another
    /// repository.
    seal: Option<CarriedSeal>,
    may_change_parameters: bool,
}

impl WalFrame {
    pub fn stored_bytes(&self) -> usize {
        self.stored.len()
    }

    pub(crate) fn encoding(&self) -> Encoding {
        self.info.encoding
    }

    /// Returns the WAL in freshly compressed `frames`, if it may hold an `XLOG_PARAMETER_CHANGE` record. That
    /// is rare, so the caller can afford to decode the records.
    pub fn wal_that_may_change_parameters(frames: &[WalFrame]) -> Option<Vec<u8>> {
        let count = frames.iter().rposition(|frame| frame.may_change_parameters)? + 2;
        WalFrame::decode(&frames[..count.min(frames.len())])
    }

    /// Returns the WAL in freshly compressed `frames`, if it is as little as an idle server writes. The caller
    /// can then afford to decode the records.
    pub fn wal_if_little(frames: &[WalFrame]) -> Option<Vec<u8>> {
        // Each page of WAL holds its own address, so equal frames are the zeros after a segment switch.
        let is_little = frames.windows(2).skip(1).all(|it| it[0].info.digest == it[1].info.digest);
        is_little.then(|| WalFrame::decode(&frames[..frames.len().min(2)])).flatten()
    }

    fn decode(frames: &[WalFrame]) -> Option<Vec<u8>> {
        let (mut wal, mut decoder) = (Vec::new(), Decoder::default());
        for WalFrame { info, stored, .. } in frames {
            let mut bytes = stored.clone();
            bytes.resize(info.bytes as usize, 0);
            decoder.decode(info.encoding, stored, &mut bytes).then(|| wal.extend(bytes))?;
        }
        Some(wal)
    }
}

impl Encoder {
    pub fn encode_wal_file(&mut self, bytes: &[u8]) -> Vec<WalFrame> {
        let mut scratch = vec![0; bytes.len().min(FRAME_BYTES)];
        bytes.chunks(FRAME_BYTES).map(|it| self.encode_wal(it, &mut scratch)).collect()
    }

    /// Compresses up to 1 MiB of a WAL file. `scratch` must be at least as long as `bytes`.
    pub fn encode_wal(&mut self, bytes: &[u8], scratch: &mut [u8]) -> WalFrame {
        assert!((1..=FRAME_BYTES).contains(&bytes.len()), "a frame has at most 1 MiB");
        let compressed = self.compress(bytes, &mut scratch[..bytes.len() - 1]);
        let (stored, encoding) = match compressed {
            Some((length, encoding)) => (scratch[..length].to_vec(), encoding),
            None => (bytes.to_vec(), Encoding::Raw),
        };
        let (digest, stored_bytes) = (Digest::of(bytes), stored.len() as u32);
        let info = WalFrameInfo { bytes: bytes.len() as u32, stored_bytes, encoding, digest };
        let may_change_parameters = pgformat::wal::may_hold_parameter_change(bytes);
        WalFrame { info, stored, seal: None, may_change_parameters }
    }
}

pub(super) fn write(
    upload: &mut dyn Upload,
    name: &str,
    frames: &[WalFrame],
    origin: Option<Digest>,
    mut sealer: Option<Sealer>,
) -> Result<()> {
    for (number, frame) in (0..).zip(frames) {
        let sealed = sealer.as_mut().map(|sealer| {
            let mut bytes = frame.stored.clone();
            sealer.add(number, &mut bytes, frame.seal.as_ref());
            bytes
        });
        upload.append(sealed.as_ref().unwrap_or(&frame.stored))?;
    }
    let frames = frames.iter().map(|frame| frame.info).collect();
    let index = WalIndex { name: name.into(), origin, frames };
    Ok(upload.append(&trailer::write(&index, MAGIC, sealer.as_ref()))?)
}

/// An open archived WAL file. Every byte that it returns has been checked against its digest.
pub struct WalFile {
    object: Box<HealingObject>,
    location: String,
    index: WalIndex,
    sealed: Option<Box<Sealed>>,
    fetched: OnceLock<PrefetchGuard>,
    second: Option<Arc<Second>>,
}

impl WalFile {
    /// Opens the WAL file that the object `location` holds. Returns `None` if there is no such object.
    pub(crate) fn open(store: &Arc<Objects>, location: String) -> Result<Option<Self>> {
        let object = HealingObject::open(store, &location)?;
        object.map(|object| WalFile::of_object(store, object, location)).transpose()
    }

    /// Whether `bytes`, which have no parity, would be an intact WAL file as the object `location`.
    pub(crate) fn is_intact(store: &Objects, location: &str, bytes: Vec<u8>) -> Result<bool> {
        // What is wrong with these bytes is no finding about the stored object.
        let store = &Arc::new(store.with_findings(Findings::default()));
        let object = HealingObject::in_memory(store, location, bytes);
        let file = WalFile::of_object(store, object, location.into());
        Ok(split_damage(file.and_then(|file| file.check()))?.is_ok())
    }

    fn of_object(store: &Objects, object: HealingObject, location: String) -> Result<Self> {
        let Trailer { index, sealed, .. } =
            object.healing(|| WalFile::read_index(store, &object, &location))?;
        let (object, sealed) = (Box::new(object), sealed.map(Box::new));
        Ok(WalFile {
            object,
            location,
            index,
            sealed,
            fetched: OnceLock::new(),
            second: store.second.clone(),
        })
    }

    fn read_index(
        store: &Objects,
        object: &HealingObject,
        location: &str,
    ) -> Result<Trailer<WalIndex>> {
        let trailer = trailer::read::<WalIndex>(object, location, MAGIC, store)?;
        let Trailer { index, sealed, frames_end } = &trailer;
        if index.name != location.rsplit('/').next().unwrap_or_default() {
            let problem = format!("holds the contents of another WAL file, {:?}", index.name);
            return Err(Error::damaged(location, problem));
        }
        let is_sound = |(number, frame): (usize, &WalFrameInfo)| {
            let least = if number + 1 == index.frames.len() { 1 } else { FRAME_BYTES };
            (least..=FRAME_BYTES).contains(&(frame.bytes as usize))
                && frame.stored_bytes <= frame.bytes
        };
        if !index.frames.iter().enumerate().all(is_sound)
            || stored_bytes(&index.frames) != *frames_end
            || sealed.as_ref().is_some_and(|it| !it.covers(index.frames.len()))
        {
            return Err(Error::damaged(location, "has a malformed table of contents"));
        }
        Ok(trailer)
    }

    pub fn length(&self) -> usize {
        self.index.frames.iter().map(|frame| frame.bytes as usize).sum()
    }

    pub fn frame_count(&self) -> usize {
        self.index.frames.len()
    }

    pub fn origin(&self) -> Option<Digest> {
        self.index.origin
    }

    /// Whether this file holds the same WAL bytes as `frames`, however each was compressed.
    pub fn was_made_of(&self, frames: &[WalFrame]) -> bool {
        let ours = self.index.frames.iter().map(|frame| frame.digest);
        ours.eq(frames.iter().map(|frame| frame.info.digest))
    }

    /// The byte range and digest of each frame (separately compressed 1 MiB piece) of the WAL file.
    pub fn frame_digests(&self) -> impl Iterator<Item = (Range<usize>, Digest)> {
        let starts = (0..).step_by(FRAME_BYTES).zip(&self.index.frames);
        starts.map(|(start, frame)| (start..start + frame.bytes as usize, frame.digest))
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.object.size()
    }

    /// When an encrypted WAL file was stored. No commit in the file is later than that, if the server's and
    /// the storing host's clocks agree. `None` for an unencrypted file.
    pub fn sealed_at(&self) -> Option<Timestamp> {
        self.sealed.as_ref()?.time()
    }

    /// Decompresses and checks one 1 MiB frame of the WAL file into `output`, which must have room for
    /// `FRAME_BYTES`.
    pub fn read_frame<'a>(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        match self.opened_bytes(number, decoder, output) {
            Err(error)
                if error.is_damage() && self.read_from_second(number, decoder, output)? => {}
            opened => drop(opened?),
        }
        Ok(&output[..self.index.frames[number].bytes as usize])
    }

    /// Reads a frame from the second repository's file, and returns whether that has it intact.
    fn read_from_second(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &mut [u8],
    ) -> Result<bool> {
        let Some(second) = &self.second else { return Ok(false) };
        let file =
            split_damage(WalFile::open(&second.store, self.location.clone()))?.ok().flatten();
        let Some(file) = file.filter(|it| it.frame_digests().eq(self.frame_digests())) else {
            return Ok(false);
        };
        let is_read = split_damage(file.opened_bytes(number, decoder, output))?.is_ok();
        is_read.then(|| second.note(&self.location));
        Ok(is_read)
    }

    /// As [`WalFile::read_frame`], but if this process lacks the key, checks the encrypted bytes and returns
    /// `None`.
    pub fn check_frame<'a>(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &'a mut [u8],
    ) -> Result<Option<&'a [u8]>> {
        if number == 0 {
            self.object.check_parity()?;
        }
        match self.sealed.as_ref().filter(|sealed| !sealed.can_open(number)) {
            Some(sealed) => self.sealed_bytes(number, sealed).map(|_| None),
            None => self.read_frame(number, decoder, output).map(Some),
        }
    }

    pub fn check(&self) -> Result<()> {
        let (mut output, mut decoder) = (vec![0; FRAME_BYTES], Decoder::default());
        (0..self.frame_count())
            .try_for_each(|number| self.check_frame(number, &mut decoder, &mut output).map(drop))
    }

    /// Checks one compressed frame of the WAL file and returns it as stored, for copying into a repository
    /// whose encryption keys are `into`. The frame stays encrypted if those keys can decrypt it.
    pub(crate) fn carry_frame(
        &self,
        number: usize,
        into: Option<&Keys>,
        decoder: &mut Decoder,
        scratch: &mut [u8],
    ) -> Result<WalFrame> {
        let seal = self.sealed.as_ref().zip(into).and_then(|(it, into)| it.carry(number, into));
        let stored = match self.sealed.as_ref().filter(|_| seal.is_some()) {
            Some(sealed) => self.sealed_bytes(number, sealed)?,
            None => self.opened_bytes(number, decoder, scratch)?,
        };
        Ok(WalFrame { info: self.index.frames[number], stored, seal, may_change_parameters: false })
    }

    fn damaged_frame(&self, number: usize, problem: &str) -> Error {
        Error::damaged(
            &self.location,
            format!("has a frame of WAL data, number {number}, that {problem}"),
        )
    }

    fn unchecked_bytes(&self, number: usize) -> Result<Vec<u8>> {
        self.fetched.get_or_init(|| self.object.prefetch(0..MAX_PREFETCHED_BYTES));
        let (info, offset) =
            (self.index.frames[number], stored_bytes(&self.index.frames[..number]));
        self.object.read(offset, info.stored_bytes as usize)
    }

    fn sealed_bytes(&self, number: usize, sealed: &Sealed) -> Result<Vec<u8>> {
        self.object.healing(|| {
            let stored = self.unchecked_bytes(number)?;
            let is_intact = sealed.is_intact(number, &stored);
            is_intact.then_some(stored).ok_or_else(|| self.damaged_frame(number, FORGED))
        })
    }

    /// Returns one frame of the WAL file decrypted but still compressed. Also decompresses the frame into
    /// `output` and checks its digest.
    fn opened_bytes(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &mut [u8],
    ) -> Result<Vec<u8>> {
        self.object.healing(|| self.try_opening(number, decoder, output))
    }

    fn try_opening(
        &self,
        number: usize,
        decoder: &mut Decoder,
        output: &mut [u8],
    ) -> Result<Vec<u8>> {
        let (info, mut stored) = (self.index.frames[number], self.unchecked_bytes(number)?);
        if let Some(sealed) = &self.sealed
            && !sealed.open(number, number as u32, &mut stored)?
        {
            return Err(self.damaged_frame(number, FORGED));
        }
        let output = &mut output[..info.bytes as usize];
        if info.encoding == Encoding::Raw && stored.len() == output.len() {
            output.copy_from_slice(&stored);
        }
        let is_whole = info.encoding.matches(&stored)
            && decoder.decode(info.encoding, &stored, output)
            && Digest::of(output) == info.digest;
        is_whole
            .then_some(stored)
            .ok_or_else(|| self.damaged_frame(number, "does not match its digest"))
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        // The length that an archived WAL file states for itself is not trusted, so at most a usual 16 MiB
        // segment is allocated in advance. Beyond that, the buffer grows only as data is really decompressed.
        let mut bytes = Vec::with_capacity(self.length().min(USUAL_SEGMENT_BYTES));
        let mut decoder = Decoder::default();
        for (number, (place, _)) in self.frame_digests().enumerate() {
            bytes.resize(place.end, 0);
            self.read_frame(number, &mut decoder, &mut bytes[place])?;
        }
        Ok(bytes)
    }
}

fn stored_bytes(frames: &[WalFrameInfo]) -> u64 {
    frames.iter().map(|frame| u64::from(frame.stored_bytes)).sum()
}
