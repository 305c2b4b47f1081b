//! How a large object ends: its index, the index's length (32 bits, little-endian), its digest, and
//! eight bytes that name the kind of object.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;
use store::Object;

use crate::{Digest, Error, Result};

const LARGEST_INDEX_BYTES: u64 = 64 << 20;
const TRAILER_BYTES: u64 = 4 + 16 + 8;

pub(crate) fn seal(index: &impl Serialize, magic: &[u8; 8]) -> Vec<u8> {
    let mut tail = postcard::to_stdvec(index).expect("an index has nothing that cannot be encoded");
    let (length, digest) = (tail.len() as u32, Digest::of(&tail));
    tail.extend([&length.to_le_bytes()[..], &digest.0, magic].concat());
    tail
}

/// Returns the index, and the offset at which it begins.
pub(crate) fn read<T: DeserializeOwned>(
    object: &dyn Object,
    name: &impl Display,
    magic: &[u8; 8],
) -> Result<(T, u64)> {
    let read = |offset, length: u64| {
        object.read(offset, length as usize).map_err(|error| Error::reading(name, error))
    };
    let trailer_start = object.size().saturating_sub(TRAILER_BYTES);
    let trailer = read(trailer_start, TRAILER_BYTES)?;
    let (length, digest) =
        (trailer.strip_suffix(magic).and_then(|rest| rest.split_first_chunk::<4>()))
            .ok_or_else(|| Error::damaged(name, "is cut short or has lost its trailer"))?;
    let length = u64::from(u32::from_le_bytes(*length)).min(trailer_start).min(LARGEST_INDEX_BYTES);
    let bytes = read(trailer_start - length, length)?;
    if Digest::of(&bytes).0 != digest {
        return Err(Error::damaged(name, "has an index that does not match its digest"));
    }
    let index =
        postcard::from_bytes(&bytes).map_err(|_| Error::damaged(name, "has a malformed index"))?;
    Ok((index, trailer_start - length))
}
