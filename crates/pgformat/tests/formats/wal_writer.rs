//! Lays out version 17 WAL with small pages, so that tests can put a record anywhere.

use pgformat::control::ControlFile;
use pgformat::crc::crc32c;
use pgformat::{Lsn, Timeline};

pub const PAGE: usize = 1024;
pub const SEGMENT: usize = 1 << 20;
const START: u64 = 0x1_0000_0000;

pub const CONTROL: ControlFile = ControlFile {
    system_identifier: 77,
    catalog_version: 1,
    checkpoint_redo: Lsn(START),
    timeline: Timeline(2),
    block_size: 8192,
    segment_blocks: 131_072,
    wal_block_size: PAGE as u32,
    wal_segment_size: SEGMENT as u32,
    data_checksums: true,
};

/// The position of the byte at `offset` in a written stream.
pub fn at(offset: usize) -> Lsn {
    Lsn(START + offset as u64)
}

#[derive(Default)]
pub struct WalWriter {
    pub bytes: Vec<u8>,
    pub previous: Lsn,
    next_page_flags: u16,
}

impl WalWriter {
    pub fn end(&self) -> Lsn {
        at(self.bytes.len())
    }

    pub fn record(&mut self, manager: u8, info: u8, body: &[u8]) -> Lsn {
        let mut record = (24 + body.len() as u32).to_ne_bytes().to_vec();
        record.extend([0; 4]);
        record.extend(self.previous.0.to_ne_bytes());
        record.extend([info, manager, 0, 0]);
        record.extend(crc32c(&[body, &record].concat()).to_ne_bytes());
        record.extend(body);

        self.open_page(0);
        self.previous = self.end();
        for (index, &byte) in record.iter().enumerate() {
            self.open_page(record.len() - index);
            self.bytes.push(byte);
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        self.previous
    }

    pub fn with_main_data(&mut self, manager: u8, info: u8, data: &[u8]) -> Lsn {
        self.record(manager, info, &[&[254], &(data.len() as u32).to_ne_bytes()[..], data].concat())
    }

    pub fn filler(&mut self, data_bytes: usize) -> Lsn {
        self.with_main_data(0, 0x20, &vec![0xAB; data_bytes])
    }

    /// Writes one record that ends exactly at `offset`.
    pub fn fill_to(&mut self, offset: usize) -> Lsn {
        let pages = (self.bytes.len().next_multiple_of(PAGE)..offset).step_by(PAGE);
        let headers: usize = pages.map(|page| if page % SEGMENT == 0 { 40 } else { 24 }).sum();
        let lsn = self.filler(offset - self.bytes.len() - headers - 29);
        assert_eq!(self.end(), at(offset));
        lsn
    }

    pub fn switch(&mut self) -> Lsn {
        let lsn = self.record(0, 0x40, &[]);
        self.bytes.resize(self.bytes.len().next_multiple_of(SEGMENT), 0);
        lsn
    }

    /// Starts a record and loses it from the page at `offset` on, as a crash does.
    pub fn abandon_record(&mut self, offset: usize) -> Lsn {
        let previous = self.previous;
        let lsn = self.fill_to(offset + PAGE);
        self.bytes.truncate(offset);
        (self.previous, self.next_page_flags) = (previous, 0x8);
        lsn
    }

    pub fn overwrite(&mut self, abandoned: Lsn) -> Lsn {
        self.with_main_data(0, 0xD0, &[abandoned.0.to_ne_bytes(), [0; 8]].concat())
    }

    fn open_page(&mut self, remaining: usize) {
        if !self.bytes.len().is_multiple_of(PAGE) {
            return;
        }
        let (address, long) = (self.end(), self.bytes.len().is_multiple_of(SEGMENT));
        let flags = std::mem::take(&mut self.next_page_flags)
            | u16::from(remaining > 0)
            | u16::from(long) << 1;
        self.bytes.extend([0xD116, flags].map(u16::to_ne_bytes).concat());
        self.bytes.extend(CONTROL.timeline.0.to_ne_bytes());
        self.bytes.extend(address.0.to_ne_bytes());
        self.bytes.extend([remaining as u32, 0].map(u32::to_ne_bytes).concat());
        if long {
            self.bytes.extend(CONTROL.system_identifier.to_ne_bytes());
            self.bytes.extend([SEGMENT as u32, PAGE as u32].map(u32::to_ne_bytes).concat());
        }
    }
}
