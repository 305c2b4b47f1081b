//! The names under which a WAL receiver archives pieces of a segment that it has not yet received in full.

use std::collections::BTreeSet;
use std::ops::Range;

use pgformat::wal::Segment;

pub(super) const SEGMENT_NAME_BYTES: usize = 24;

/// The file name suffix for a piece that holds the start of a WAL segment. The piece's length in bytes
/// follows the suffix.
const START: &str = ".part-";
/// The file name suffix for a piece that continues a partly archived WAL segment, followed by the piece's
/// offset and length. A WAL receiver stores such pieces over a network, and when it lacks the key to decrypt, and so
/// to extend, the part that is already archived.
const REST: &str = ".rest-";

pub struct PartialSegmentName;

impl PartialSegmentName {
    pub fn name(segment: impl std::fmt::Display, bytes: Range<usize>) -> String {
        match bytes.start {
            0 => format!("{segment}{START}{:08X}", bytes.end),
            offset => format!("{segment}{REST}{offset:08X}-{:08X}", bytes.len()),
        }
    }

    /// The file name under which the range `bytes` of a WAL segment is archived: PostgreSQL's name for the
    /// segment, with a suffix that gives the range unless it is the whole segment.
    pub fn name_in(segment: Segment, bytes: Range<usize>) -> String {
        match bytes.len() == segment.size as usize {
            true => segment.to_string(),
            false => PartialSegmentName::name(segment, bytes),
        }
    }

    /// The byte range of its segment that the file `name` holds. `None` if the name is not a partial
    /// segment's.
    pub fn range(name: &str) -> Option<Range<usize>> {
        let suffix = name.get(SEGMENT_NAME_BYTES..)?;
        let start = suffix.strip_prefix(START).map(|length| ("0", length));
        let (offset, length) = start.or_else(|| suffix.strip_prefix(REST)?.split_once('-'))?;
        let [offset, length] =
            [offset, length].map(|it| u32::from_str_radix(it, 16).ok().map(|it| it as usize));
        Some(offset?..offset? + length?)
    }

    /// How many bytes from a WAL segment's start the archived `pieces` of that segment cover without a hole.
    pub fn reach(pieces: impl Iterator<Item = Range<usize>>) -> usize {
        let mut pieces: Vec<_> = pieces.collect();
        pieces.sort_unstable_by_key(|piece| piece.start);
        pieces
            .into_iter()
            .fold(0, |reach, piece| if piece.start <= reach { reach.max(piece.end) } else { reach })
    }

    /// Whether the partial WAL segment `name` is redundant, because `others` has the whole segment, or a
    /// piece that includes all of `name`'s bytes.
    pub fn is_superseded(name: &str, others: &BTreeSet<String>) -> bool {
        let Some(piece) = PartialSegmentName::range(name) else { return false };
        let segment = &name[..SEGMENT_NAME_BYTES];
        let mut others =
            others.range(segment.to_owned()..).take_while(|other| other.starts_with(segment));
        let covers = |other: Range<usize>| {
            other.start <= piece.start && other.end >= piece.end && other != piece
        };
        others.any(|other| other == segment || PartialSegmentName::range(other).is_some_and(covers))
    }
}
