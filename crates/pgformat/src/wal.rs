//! The write-ahead log: the names of its files, and a reader that verifies and decodes its records.
//!
//! WAL is one byte stream cut into segment files and, within those, into pages. Each page opens
//! with a header, longer on a segment's first page. Records begin on 8-byte boundaries and flow
//! around the page headers.

mod assembler;
mod edit;
mod heap;
mod history;
mod image;
mod page_header;
mod reader;
mod record;
pub(crate) mod record_kinds;
mod reuse;
mod segment;
mod storage;
mod transaction;
mod writer;

pub use edit::ByteEdit;
pub use heap::{ItemPointer, RowChange};
pub use history::TimelineHistory;
pub use page_header::SegmentHeader;
pub use reader::WalReader;
pub use record::{BlockReference, POSTGRES_EPOCH_MICROSECONDS, Record, may_hold_parameter_change};
pub use segment::{
    Segment, history_file_name, parse_history_file_name, segment_name, segment_start,
};
pub use transaction::TransactionEnd;
pub use writer::WalWriter;
