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

use crate::manifest::WalRange;
use crate::{Error, Lsn, Result, Timeline};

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

/// Cuts a range that begins on its timeline at each switch on the way to `newest`, oldest first.
/// Each line of that one's `history` has an ancestor and the position at which it was left.
pub fn ranges_along(whole: WalRange, newest: Timeline, history: &[u8]) -> Result<Vec<WalRange>> {
    let text = String::from_utf8_lossy(history);
    let lines =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        Some((Timeline(fields.next()?.parse().ok()?), fields.next()?.parse().ok()?))
    };
    let ancestors = lines.map(|line| {
        parse(line)
            .ok_or_else(|| Error::invalid("timeline history", "a timeline and a position", line))
    });
    let mut ranges: Vec<WalRange> = Vec::new();
    for ancestor in ancestors.chain([Ok((newest, whole.end))]) {
        let (timeline, left_at): (_, Lsn) = ancestor?;
        let start = ranges.last().map_or(whole.start, |last| last.end);
        if timeline >= whole.timeline && (ranges.is_empty() || start < whole.end) {
            ranges.push(WalRange { timeline, start, end: left_at.min(whole.end) });
        }
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_cut_at_the_switches_within_it() {
        let range = |timeline, start, end| WalRange {
            timeline: Timeline(timeline),
            start: Lsn(start),
            end: Lsn(end),
        };
        let history = b"1\t0/10\tno recovery target specified\n\n2\t0/30\tx\n\n4\t0/50\tx\n";
        let cut = |whole| ranges_along(whole, Timeline(5), history).unwrap();
        assert_eq!(cut(range(2, 0x20, 0x30)), [range(2, 0x20, 0x30)]);
        assert_eq!(
            cut(range(2, 0x20, 0x60)),
            [range(2, 0x20, 0x30), range(4, 0x30, 0x50), range(5, 0x50, 0x60)]
        );
        assert_eq!(ranges_along(range(1, 8, 9), Timeline(1), b""), Ok(vec![range(1, 8, 9)]));
    }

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
