//! Runs of bytes, in which every other kind of column ends.

use crate::stream::{Reader, Writer};
use crate::{Damaged, Result, ensure, simd};

const INLINE: u8 = 0;
const RAW: u8 = 1;
const ZSTD: u8 = 2;
const PACKED: u8 = 3;
const HEXADECIMAL: u8 = 4;

/// Shorter runs go into the control stream, since a zstd frame and its tables would cost more bytes and time.
const MIN_BULK_BYTES: usize = 1024;
/// Text is a small part of a frame, and gains more from a higher zstd level than anything else does.
const TEXT_LEVEL: i32 = 3;

/// Writes one byte of each of many numbers.
pub fn write_plane(writer: &mut Writer, bytes: &[u8]) {
    let (lowest, highest) =
        simd::fold(bytes, (u8::MAX, 0), |(low, high), byte| (low.min(byte), high.max(byte)));
    // Among few symbols zstd finds chance matches, which are slower and larger than literals.
    let bits = match highest.wrapping_sub(lowest) {
        _ if bytes.len() < MIN_BULK_BYTES => return write(writer, bytes, 1),
        0..2 => 1,
        2..4 => 2,
        4..16 => 4,
        _ => return write(writer, bytes, 1),
    };
    writer.control.extend([PACKED, bits, lowest]);
    let packed = match bits {
        1 => pack::<8>(bytes, |byte| byte - lowest),
        2 => pack::<4>(bytes, |byte| byte - lowest),
        _ => pack::<2>(bytes, |byte| byte - lowest),
    };
    write(writer, &packed, 1);
}

/// Writes strings that have been joined together.
pub fn write_text(writer: &mut Writer, bytes: &[u8]) {
    if bytes.len() >= MIN_BULK_BYTES && is_hexadecimal(bytes) {
        writer.byte(HEXADECIMAL);
        return write(writer, &pack::<2>(bytes, |digit| (digit & 0xF) + 9 * (digit >> 6)), 1);
    }
    write(writer, bytes, TEXT_LEVEL);
}

/// Whether all of `bytes` are lower-case hexadecimal digits.
pub fn is_hexadecimal(bytes: &[u8]) -> bool {
    let is_digit = |byte: u8| (byte.wrapping_sub(b'0') < 10) | (byte.wrapping_sub(b'a') < 6);
    bytes.chunks(1024).all(|chunk| simd::fold(chunk, true, |all, byte| all & is_digit(byte)))
}

pub fn write(writer: &mut Writer, bytes: &[u8], zstd_level: i32) {
    if bytes.is_empty() {
        return;
    }
    if bytes.len() < MIN_BULK_BYTES {
        writer.byte(INLINE);
        return writer.control.extend_from_slice(bytes);
    }
    match writer.compress(bytes, zstd_level, bytes.len() - bytes.len() / 64 - 4) {
        Some(size) => {
            writer.byte(ZSTD);
            writer.number(size as u64);
        }
        None => write_raw(writer, bytes),
    }
}

pub fn write_raw(writer: &mut Writer, bytes: &[u8]) {
    if !bytes.is_empty() {
        writer.byte(RAW);
        writer.bulk.extend_from_slice(bytes);
    }
}

pub fn read(reader: &mut Reader<'_>, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; reader.reserve(length, 1)?];
    read_into(reader, &mut bytes)?;
    Ok(bytes)
}

pub fn read_into(reader: &mut Reader<'_>, output: &mut [u8]) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let length = output.len() as u64;
    match reader.byte()? {
        INLINE => output.copy_from_slice(reader.control(output.len())?),
        RAW => output.copy_from_slice(reader.bulk(output.len())?),
        ZSTD => {
            let size = reader.number()?;
            reader.decompress(size, output)?
        }
        PACKED => {
            let (bits, lowest) = (reader.byte()?, reader.byte()?);
            ensure(matches!(bits, 1 | 2 | 4))?;
            let packed = reader.nested(|it| read(it, (length * u64::from(bits)).div_ceil(8)))?;
            let symbol = |code: u8| code.wrapping_add(lowest);
            match bits {
                1 => unpack::<8>(&packed, output, symbol),
                2 => unpack::<4>(&packed, output, symbol),
                _ => unpack::<2>(&packed, output, symbol),
            }
        }
        HEXADECIMAL => {
            let packed = reader.nested(|it| read(it, length.div_ceil(2)))?;
            unpack::<2>(&packed, output, |code| code + if code < 10 { b'0' } else { b'a' - 10 })
        }
        _ => return Err(Damaged),
    }
    Ok(())
}

/// Puts the codes of every `N` symbols into one byte, the first in the lowest bits.
#[inline(always)]
fn pack<const N: usize>(symbols: &[u8], code_of: impl Fn(u8) -> u8) -> Vec<u8> {
    let join = |group: &[u8]| {
        group.iter().enumerate().fold(0, |byte, (index, &it)| byte | code_of(it) << (index * 8 / N))
    };
    let (groups, rest) = symbols.as_chunks::<N>();
    let mut packed = vec![0; symbols.len().div_ceil(N)];
    simd::update(&mut packed, groups, |_, group| join(&group));
    if !rest.is_empty() {
        packed[groups.len()] = join(rest);
    }
    packed
}

#[inline(always)]
fn unpack<const N: usize>(packed: &[u8], symbols: &mut [u8], symbol_of: impl Fn(u8) -> u8) {
    let split = |byte: u8| -> [u8; N] {
        std::array::from_fn(|index| symbol_of(byte >> (index * 8 / N) & ((1 << (8 / N)) - 1)))
    };
    let (groups, rest) = symbols.as_chunks_mut::<N>();
    simd::update(groups, packed, |_, byte| split(byte));
    if let Some(&last) = packed.get(groups.len()) {
        rest.copy_from_slice(&split(last)[..rest.len()]);
    }
}
