//! Walks the WAL stream, accepting what recovery would accept.

use super::assembler::Assembler;
use super::page_header::PageHeader;
use super::record::Record;
use super::segment_start;
use crate::control::ControlFile;
use crate::version::Formats;
use crate::{Error, Lsn, Major, Result, Timeline};

const RECORD_ALIGNMENT: u64 = 8;

/// Verifies and decodes WAL that is pushed into it, in bounded memory.
#[derive(Debug, Clone)]
pub struct WalReader {
    verified_up_to: Lsn,
    /// An error is final: nothing after bad WAL can be replayed.
    stream: Result<Stream>,
}

impl WalReader {
    /// A reader that expects the stream from `segment_start(first_record)` onwards.
    ///
    /// Impossible arguments are reported by the first call to [`feed`](Self::feed).
    pub fn new(major: Major, control: &ControlFile, first_record: Lsn) -> WalReader {
        WalReader {
            verified_up_to: segment_start(first_record, control.wal_segment_size),
            stream: Stream::new(major, control, first_record),
        }
    }

    /// A reader that expects the stream from `start`, where a segment begins, and that passes over
    /// the rest of any record from before.
    pub fn from_segment(major: Major, control: &ControlFile, start: Lsn) -> WalReader {
        let mut reader = WalReader::new(major, control, start);
        reader.stream.iter_mut().for_each(|stream| stream.is_seeking = true);
        reader
    }

    /// Has records keep their rows and page images, which costs a copy.
    pub fn with_payloads(mut self) -> WalReader {
        self.stream.iter_mut().for_each(|stream| stream.record.keeps_payloads = true);
        self
    }

    /// Takes the next piece of the stream, of any size, and reports each record that it completes.
    ///
    /// Whatever follows the end of the written WAL is invalid, so do not feed beyond it.
    pub fn feed(&mut self, mut bytes: &[u8], mut on_record: impl FnMut(&Record<'_>)) -> Result<()> {
        let stream = self.stream.as_mut().map_err(|error| error.clone())?;
        let mut report = |record: &Record<'_>| {
            self.verified_up_to = record.end;
            on_record(record);
        };
        while !bytes.is_empty() {
            match stream.step(bytes, &mut report) {
                Ok(consumed) => bytes = &bytes[consumed..],
                Err(error) => {
                    self.stream = Err(error.clone());
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// The end of the last whole valid record, as the server counts it: aligned, before any page
    /// header that follows, and at the next segment after a switch. Stop LSNs are counted likewise.
    ///
    /// Until there is such a record this is where the stream begins, because a backup without
    /// even its checkpoint record cannot be restored.
    pub fn verified_up_to(&self) -> Lsn {
        self.verified_up_to
    }
}

#[derive(Debug, Clone)]
struct Stream {
    formats: &'static Formats,
    control: ControlFile,
    began_at: Lsn,
    /// Where the next byte fed belongs.
    position: u64,
    /// No record data lies before this: it is older WAL, alignment or the padding after a switch.
    next_record: u64,
    /// The start of the next page whose header must be valid.
    next_page: u64,
    header: PageHeader,
    timeline: Timeline,
    record: Assembler,
    previous_record: Option<Lsn>,
    /// The record that a crash left unfinished, until its replacement has been read.
    abandoned_record: Option<Lsn>,
    /// Where the first record begins is not yet known.
    is_seeking: bool,
}

impl Stream {
    fn new(major: Major, control: &ControlFile, first_record: Lsn) -> Result<Stream> {
        control.check_sizes()?;
        if !first_record.0.is_multiple_of(RECORD_ALIGNMENT) {
            return Err(Error::wal(first_record, "the start of a record", "an unaligned position"));
        }
        let position = segment_start(first_record, control.wal_segment_size).0;
        Ok(Stream {
            formats: major.formats()?,
            control: *control,
            began_at: first_record,
            position,
            next_record: first_record.0,
            next_page: position,
            header: PageHeader::EMPTY,
            timeline: Timeline(0),
            record: Assembler::new(),
            previous_record: None,
            abandoned_record: None,
            is_seeking: false,
        })
    }

    /// Consumes at least one byte from the front of `input` and says how many.
    fn step(&mut self, input: &[u8], report: &mut impl FnMut(&Record<'_>)) -> Result<usize> {
        let position = self.position;
        // Keeps every sum below from overflowing.
        if position >= u64::MAX - 2 * u64::from(self.control.wal_segment_size) {
            return Err(Error::wal(
                Lsn(position),
                "a position a server can reach",
                "the end of the range",
            ));
        }
        let before = |limit: u64| &input[..(limit - position).min(input.len() as u64) as usize];
        let consumed;
        if position >= self.next_page {
            consumed = self.header.receive(input);
            if self.header.is_complete() {
                self.enter_page()?;
            }
        } else if position < self.next_record {
            consumed = before(self.next_record.min(self.next_page)).len();
        } else {
            consumed = self.record.receive(Lsn(position), before(self.next_page))?;
            if self.record.is_complete() {
                self.finish_record(position + consumed as u64, report)?;
            }
        }
        self.position += consumed as u64;
        Ok(consumed)
    }

    fn enter_page(&mut self) -> Result<()> {
        let header = std::mem::replace(&mut self.header, PageHeader::EMPTY);
        let page = Lsn(self.next_page);
        header.check(page, self.formats, &self.control)?;
        if header.timeline() < self.timeline {
            let expected = format!("timeline {} or a later one", self.timeline);
            return Err(Error::wal(page, expected, header.timeline()));
        }
        self.timeline = header.timeline();

        if header.abandons_record() && self.record.start().is_some() {
            self.abandoned_record = self.record.start();
            self.record.clear();
        }
        let page_bytes = u64::from(self.control.wal_block_size);
        if self.is_seeking {
            let rest = u64::from(header.continuation().unwrap_or(0));
            let offset = header.length() as u64 + rest.next_multiple_of(RECORD_ALIGNMENT);
            self.is_seeking = offset > page_bytes;
            self.next_record = page.0 + offset.min(page_bytes);
        }
        self.check_continuation(page, &header)?;

        // Like recovery, ignore the pages between a segment's first and the first record's.
        self.next_page =
            (page.0 + page_bytes).max(self.next_record - self.next_record % page_bytes);
        Ok(())
    }

    fn check_continuation(&self, page: Lsn, header: &PageHeader) -> Result<()> {
        let data_start = page.0 + header.length() as u64;
        if self.next_record > data_start {
            // The page opens with WAL from before the first record, which may be anything.
            return Ok(());
        }
        if self.next_record > page.0 && self.next_record < data_start {
            return Err(Error::wal(
                Lsn(self.next_record),
                "the start of a record",
                "a page header",
            ));
        }
        let expected = self.record.start().map(|_| self.record.missing() as u32);
        if header.continuation() == expected {
            return Ok(());
        }
        let describe = |continuation| match continuation {
            Some(bytes) => format!("the last {bytes} bytes of a record"),
            None => "a new record".to_owned(),
        };
        Err(Error::wal(page, describe(expected), describe(header.continuation())))
    }

    fn finish_record(&mut self, end: u64, report: &mut impl FnMut(&Record<'_>)) -> Result<()> {
        let mut record =
            self.record.finish(self.previous_record, self.formats, self.control.block_size)?;
        // A stream that begins after the unfinished record has not seen it.
        if let Some(overwritten) = record.overwritten().filter(|&lsn| lsn >= self.began_at) {
            let abandoned = self.abandoned_record.take();
            if abandoned != Some(overwritten) {
                let found = abandoned.map_or("none".to_owned(), |lsn| format!("one at {lsn}"));
                return Err(Error::wal(
                    record.lsn,
                    format!("an unfinished record at {overwritten}"),
                    found,
                ));
            }
        }
        if record.ends_segment() {
            // The rest of the segment is padding, in which not even page headers are written.
            self.next_record = end.next_multiple_of(self.control.wal_segment_size.into());
            self.next_page = self.next_record;
        } else {
            self.next_record = end.next_multiple_of(RECORD_ALIGNMENT);
        }
        self.previous_record = Some(record.lsn);
        record.end = Lsn(self.next_record);
        report(&record);
        self.record.clear();
        Ok(())
    }
}
