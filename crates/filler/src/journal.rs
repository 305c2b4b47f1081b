//! The journal, from which a resumed fill learns which blocks it must not overwrite.
//!
//! A crash may lose any record that has not been synced. Each record says how many had been synced before it, so a
//! bad record among those is known to be damage, and is not taken for the end.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use parking_lot::Mutex;
use pgformat::crc::crc32c;
use quietio::{BlockSet, Digest};

const RECORD_BYTES: usize = 48;
/// How much space is kept allocated after the last record, so that tables can be dropped on a full disk.
const RESERVED_BYTES: u64 = 4 << 20;

/// `file` is a file's position among the backup's files in filling directories.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Record {
    /// These blocks of one frame of a partial file are durable, and so are the file's name and size.
    Synced { file: u32, frame: u64, blocks: BlockSet },
    /// The server is about to write a block that has not been synced. The digest tells whether the write survived.
    Written { file: u32, block: u64, digest: Digest },
    /// The file has durably been cut to this size, so nothing after that is to be filled.
    Truncated { file: u32, size: u64 },
    /// The file is whole or has been deleted.
    Done { file: u32 },
    /// The filling directory at this position has no unfilled file, and its files are being moved into place.
    DirectoryDone { directory: u32 },
}

impl Record {
    fn encode(self, synced: u64) -> [u8; RECORD_BYTES] {
        let (kind, subject, number, payload): (u32, _, _, _) = match self {
            Record::Synced { file, frame, blocks } => {
                (1, file, frame, u128::from(blocks).to_le_bytes())
            }
            Record::Written { file, block, digest } => (2, file, block, digest.0),
            Record::Truncated { file, size } => (3, file, size, [0; 16]),
            Record::Done { file } => (4, file, 0, [0; 16]),
            Record::DirectoryDone { directory } => (5, directory, 0, [0; 16]),
        };
        let mut bytes = [0; RECORD_BYTES];
        bytes[4..8].copy_from_slice(&kind.to_le_bytes());
        bytes[8..16].copy_from_slice(&synced.to_le_bytes());
        bytes[16..24].copy_from_slice(&u64::from(subject).to_le_bytes());
        bytes[24..32].copy_from_slice(&number.to_le_bytes());
        bytes[32..].copy_from_slice(&payload);
        let crc = crc32c(&bytes[4..]);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// Returns the record, and how many records had been synced when it was written.
    fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<(Record, u64)> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        (word(0) as u32 == crc32c(&bytes[4..])).then_some(())?;
        let (file, number, payload) = (word(2) as u32, word(3), *bytes.last_chunk()?);
        let record = match word(0) >> 32 {
            1 => {
                Record::Synced { file, frame: number, blocks: u128::from_le_bytes(payload).into() }
            }
            2 => Record::Written { file, block: number, digest: Digest(payload) },
            3 => Record::Truncated { file, size: number },
            4 => Record::Done { file },
            5 => Record::DirectoryDone { directory: file },
            _ => return None,
        };
        Some((record, word(1)))
    }
}

pub(crate) struct Journal {
    file: File,
    counts: Mutex<Counts>,
    /// Held during a sync, since only one of two overlapping syncs would be told of a failure.
    syncing: Mutex<()>,
    /// Why nothing may be recorded or read any more. After a failed sync, for one, the kernel may have dropped data.
    failure: OnceLock<String>,
}

#[derive(Clone, Copy)]
struct Counts {
    written: u64,
    synced: u64,
    /// The count after the last record that is not a [`Record::Written`]. Those need no sync.
    needing_sync: u64,
}

impl Journal {
    /// Passes each record to `visit`, and cuts off what a crash has left after them.
    pub fn open(file: File, mut visit: impl FnMut(Record)) -> io::Result<Self> {
        forget_cached(&file)?;
        let (mut reader, mut bytes, mut count) = (BufReader::new(&file), [0; RECORD_BYTES], 0);
        for index in 0..file.metadata()?.len() / RECORD_BYTES as u64 {
            reader.read_exact(&mut bytes)?;
            match Record::decode(&bytes) {
                Some((record, _)) if index == count => {
                    visit(record);
                    count += 1;
                }
                Some((_, synced)) if synced > count => {
                    let problem = format!("record {count} of the journal is damaged");
                    return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
                }
                _ => {}
            }
        }
        if file.metadata()?.len() > count * RECORD_BYTES as u64 {
            file.set_len(count * RECORD_BYTES as u64)?;
        }
        reserve_space(&file, count * RECORD_BYTES as u64);
        file.sync_all()?;
        let counts = Mutex::new(Counts { written: count, synced: count, needing_sync: 0 });
        Ok(Journal { file, counts, syncing: Mutex::default(), failure: OnceLock::new() })
    }

    pub fn append(&self, records: &[Record]) -> io::Result<()> {
        let mut counts = self.counts.lock();
        self.check()?;
        let bytes = Vec::from_iter(records.iter().flat_map(|it| it.encode(counts.synced)));
        let offset = counts.written * RECORD_BYTES as u64;
        // A full disk may have taken some of the records, which a resumed fill must not find.
        self.file.write_all_at(&bytes, offset).inspect_err(|_| {
            let _ = self.must_succeed(self.file.set_len(offset));
        })?;
        counts.written += records.len() as u64;
        let (end, step) = (offset + bytes.len() as u64, RESERVED_BYTES / 4);
        if end / step != offset / step {
            reserve_space(&self.file, end);
        }
        if records.iter().any(|it| !matches!(it, Record::Written { .. })) {
            counts.needing_sync = counts.written;
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        let needed = self.counts.lock().needing_sync;
        let _syncing = self.syncing.lock();
        let Counts { written, synced, .. } = *self.counts.lock();
        if synced < needed {
            self.must_succeed(self.file.sync_data())?;
            self.counts.lock().synced = written;
        }
        self.check()
    }

    /// Passes on the result of a sync, or of another step that cannot be repeated. A failure ends the fill.
    pub fn must_succeed(&self, result: io::Result<()>) -> io::Result<()> {
        result.inspect_err(|error| self.fail(error.to_string()))
    }

    /// Ends the fill: every later request of the server's fails.
    pub fn fail(&self, cause: String) {
        let _ = self.failure.set(cause);
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(io::Error::other(cause.clone())))
    }
}

fn reserve_space(file: &File, end: u64) {
    let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, end, RESERVED_BYTES);
}

/// Makes later reads of `file` show what the disk has. After a failed sync, the page cache may have more.
pub(crate) fn forget_cached(file: &File) -> io::Result<()> {
    file.sync_all().map(|()| quietio::residency::evict(file, 0, 0))
}
