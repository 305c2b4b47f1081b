//! The two streams of an encoded frame.
//!
//! The control stream has every choice that the encoder made, and the columns that are too short to be
//! compressed by themselves. It is compressed as a whole. The bulk stream has the other columns.

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{InBuffer, OutBuffer, ResetDirective};

use crate::choices::Choices;
use crate::column::integers;
use crate::rows::LayoutCache;
use crate::{Damaged, Result};

/// How deeply the encodings of a column may nest.
const MAX_DEPTH: u32 = 32;
/// How much zstd compresses between two chances to yield the CPU: one of its blocks.
const STEP_BYTES: usize = 128 << 10;

pub struct Writer {
    pub control: Vec<u8>,
    pub bulk: Vec<u8>,
    pub layouts: LayoutCache,
    /// Identifies the column that is being written, for [`Choices`].
    pub place: u64,
    pub integer_choices: Choices<integers::Method>,
    /// Whether a column of strings did better as words.
    pub word_choices: Choices<bool>,
    zstd: Compressor<'static>,
}

impl Writer {
    pub fn new() -> Writer {
        let zstd = Compressor::new(1).expect("1 is a zstd level");
        let (control, bulk, layouts, integer_choices, word_choices) = Default::default();
        Writer { control, bulk, layouts, place: 0, integer_choices, word_choices, zstd }
    }

    pub fn size(&self) -> usize {
        self.control.len() + self.bulk.len()
    }

    pub fn byte(&mut self, byte: u8) {
        self.control.push(byte);
    }

    pub fn number(&mut self, number: u64) {
        push_varint(&mut self.control, number);
    }

    /// Writes a short string with its length.
    pub fn string(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.control.extend_from_slice(bytes);
    }

    /// Adds `bytes` to the bulk stream as one zstd frame, and returns its size. Adds nothing if that would be
    /// over `limit` bytes.
    pub fn compress(&mut self, bytes: &[u8], level: i32, limit: usize) -> Option<usize> {
        let start = self.bulk.len();
        self.bulk.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        let size = compress(&mut self.zstd, bytes, level, &mut self.bulk).filter(|&it| it <= limit);
        self.bulk.truncate(start + size.unwrap_or(0));
        size
    }

    /// Runs `write` only to learn how many bytes it writes.
    pub fn measure(&mut self, write: impl FnOnce(&mut Writer)) -> usize {
        let (control, bulk) = (self.control.len(), self.bulk.len());
        self.in_group(u64::MAX, write);
        let size = self.size() - control - bulk;
        self.control.truncate(control);
        self.bulk.truncate(bulk);
        size
    }

    /// Moves both streams to the end of `output`.
    pub fn finish(&mut self, output: &mut Vec<u8>) {
        let (control, bulk_bytes) = (std::mem::take(&mut self.control), self.bulk.len());
        self.place = 0;
        push_varint(output, control.len() as u64);
        push_varint(output, bulk_bytes as u64);
        if self.compress(&control, 1, control.len() - 1).is_none() {
            self.bulk.extend(&control);
        }
        output.append(&mut self.bulk);
    }
}

/// Appends `bytes`, compressed, to `output`, which must have the capacity.
fn compress(
    zstd: &mut Compressor<'_>,
    bytes: &[u8],
    level: i32,
    output: &mut Vec<u8>,
) -> Option<usize> {
    let start = output.len();
    zstd.context_mut().reset(ResetDirective::SessionOnly).ok()?;
    zstd.set_compression_level(level).ok()?;
    let steps = bytes.chunks(STEP_BYTES);
    let (context, mut output) = (zstd.context_mut(), OutBuffer::around_pos(output, start));
    context.set_pledged_src_size(Some(bytes.len() as u64)).ok()?;
    let count = steps.len();
    for (number, step) in (1..).zip(steps) {
        use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_continue, ZSTD_e_end};
        // zstd reads its input in place if the first step is also the last.
        let directive = if number == count { ZSTD_e_end } else { ZSTD_e_continue };
        quietio::yield_if_due();
        let mut input = InBuffer::around(step);
        let unflushed = context.compress_stream2(&mut output, &mut input, directive).ok()?;
        if input.pos() != step.len() || (number == count && unflushed != 0) {
            return None;
        }
    }
    Some(output.pos() - start)
}

fn push_varint(output: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        output.push(number as u8 | 0x80);
        number >>= 7;
    }
    output.push(number as u8);
}

fn take_varint(input: &mut &[u8]) -> Result<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first().ok_or(Damaged)?;
        number |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(Damaged)
}

fn take<'a>(input: &mut &'a [u8], length: u64) -> Result<&'a [u8]> {
    input.split_off(..usize::try_from(length).map_err(|_| Damaged)?).ok_or(Damaged)
}

pub struct Reader<'a> {
    control: &'a [u8],
    bulk: &'a [u8],
    zstd: &'a mut Decompressor<'static>,
    /// How many more bytes the frame's columns may take in memory. This bounds the time too.
    allowance: usize,
    frame_bytes: usize,
    depth: u32,
}

impl<'a> Reader<'a> {
    /// Opens what [`Writer::finish`] wrote. `control` is a buffer for the control stream.
    pub fn new(
        mut input: &'a [u8],
        zstd: &'a mut Decompressor<'static>,
        control: &'a mut Vec<u8>,
        frame_bytes: usize,
        allowance: usize,
    ) -> Result<Reader<'a>> {
        let (control_bytes, bulk_bytes) = (take_varint(&mut input)?, take_varint(&mut input)?);
        let bulk = take(&mut input, bulk_bytes)?;
        let mut reader = Reader { control: input, bulk, zstd, allowance, frame_bytes, depth: 0 };
        if input.len() as u64 != control_bytes {
            control.resize(reader.reserve(control_bytes, 1)?, 0);
            decompress(reader.zstd, input, control)?;
            reader.control = control;
        }
        Ok(reader)
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.control.split_off_first().copied().ok_or(Damaged)
    }

    pub fn number(&mut self) -> Result<u64> {
        take_varint(&mut self.control)
    }

    pub fn number_up_to(&mut self, limit: usize) -> Result<usize> {
        usize::try_from(self.number()?).ok().filter(|&number| number <= limit).ok_or(Damaged)
    }

    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.number()?;
        take(&mut self.control, length)
    }

    pub fn control(&mut self, length: usize) -> Result<&'a [u8]> {
        take(&mut self.control, length as u64)
    }

    pub fn bulk(&mut self, length: usize) -> Result<&'a [u8]> {
        take(&mut self.bulk, length as u64)
    }

    /// Fills `output` from the zstd frame in the next `size` bytes of the bulk stream.
    pub fn decompress(&mut self, size: u64, output: &mut [u8]) -> Result<()> {
        decompress(self.zstd, take(&mut self.bulk, size)?, output)
    }

    /// Must be called before memory is taken for `count` elements of `size` bytes. Returns `count`.
    pub fn reserve(&mut self, count: u64, size: usize) -> Result<usize> {
        let count = usize::try_from(count).map_err(|_| Damaged)?;
        let bytes = count.checked_mul(size).ok_or(Damaged)?;
        self.allowance = self.allowance.checked_sub(bytes).ok_or(Damaged)?;
        Ok(count)
    }

    /// As [`Reader::reserve`], for elements that each take at least `size` bytes of the frame. Decoding them needs
    /// temporary memory too, which stays small only because their number does.
    pub fn reserve_in_frame(&mut self, count: u64, size: usize) -> Result<usize> {
        crate::ensure(count <= (self.frame_bytes / size) as u64)?;
        self.reserve(count, 8)
    }

    /// Must surround each recursive read.
    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // Even a column of no values takes some memory.
        self.reserve(1, 64)?;
        quietio::yield_if_due();
        self.depth += 1;
        let result = if self.depth > MAX_DEPTH { Err(Damaged) } else { read(self) };
        self.depth -= 1;
        result
    }

    pub fn is_at_end(&self) -> bool {
        self.control.is_empty() && self.bulk.is_empty()
    }
}

fn decompress(zstd: &mut Decompressor<'_>, input: &[u8], output: &mut [u8]) -> Result<()> {
    crate::ensure(zstd.decompress_to_buffer(input, output).ok() == Some(output.len()))
}
