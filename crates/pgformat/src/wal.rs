//! The write-ahead log: the names of its files, and a reader that verifies it.
//!
//! WAL is one byte stream cut into segment files and, within those, into pages. Each page opens
//! with a header, longer on a segment's first page. Records begin on 8-byte boundaries and flow
//! around the page headers.

mod page_header;
mod reader;
mod record;

pub use reader::WalReader;
pub use record::{BlockReference, Record};

use crate::{Lsn, Timeline};

/// The name of the segment file that holds the byte at `position`.
///
/// An end position is one past its last byte, so at a segment boundary this names the next file.
pub fn segment_name(timeline: Timeline, position: Lsn, segment_size: u32) -> String {
    let (high, low) = (position.0 >> 32, position.0 as u32);
    format!("{:08X}{high:08X}{:08X}", timeline.0, low / segment_size.max(1))
}

/// Where the segment that holds the byte at `position` begins.
pub fn segment_start(position: Lsn, segment_size: u32) -> Lsn {
    Lsn(position.0 - position.0 % u64::from(segment_size.max(1)))
}

/// The name of the file that lists a timeline's ancestors.
pub fn history_name(timeline: Timeline) -> String {
    format!("{:08X}.history", timeline.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_depend_on_the_segment_size() {
        let position = Lsn(0x1A_FF30_0028);
        assert_eq!(segment_name(Timeline(11), position, 16 << 20), "0000000B0000001A000000FF");
        assert_eq!(segment_name(Timeline(1), position, 1 << 20), "000000010000001A00000FF3");
        assert_eq!(segment_name(Timeline(1), position, 1 << 30), "000000010000001A00000003");
        assert_eq!(segment_start(position, 16 << 20), Lsn(0x1A_FF00_0000));
        assert_eq!(history_name(Timeline(11)), "0000000B.history");
    }
}
