//! Writes an object together with its parity, and finds that parity again.
//!
//! Parity is an object of its own, which releases that know nothing of it ignore. Only WAL files of format 2 and
//! the data of parity groups have theirs appended, since a second object would cost each `wal push` a second sync.

use std::ops::Range;
use std::sync::Arc;

use quietio::WriteWindow;
use store::{Object, Upload};

use crate::format::parity::{HEADER_BYTES, Layout, ParityEncoder, SECTOR_BYTES, Table};
use crate::storage::objects::Objects;
use crate::{Error, PackKind, Result};

pub(crate) const PARITY: &str = "parity";
/// The folder of the WAL's separate parity sorts after `wal/`, so that a snapshot's first listing leaves it out.
pub(crate) const WAL_PARITY: &str = "wal_parity";

/// The fewest parity sectors of a stripe, by the kind of object. Without its listings a backup cannot even be
/// salvaged, so those get far more than their share.
pub(crate) const MIN_PARITY: u32 = 8;
const MIN_WAL_PARITY: u32 = 4;
const MIN_LISTINGS_PARITY: u32 = 256;

/// The name of the object that holds the separate parity of `name`, or the copy of the record `name`.
pub(crate) fn parity_name(name: &str) -> String {
    match name.strip_prefix("wal/") {
        Some(rest) => format!("{WAL_PARITY}/{rest}"),
        None => format!("{PARITY}/{name}"),
    }
}

/// How an object's parity is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Protection {
    pub min_parity: u32,
    pub is_appended: bool,
}

impl Protection {
    pub const OF_GROUP: Protection = Protection { min_parity: MIN_PARITY, is_appended: true };

    pub fn of_pack(kind: PackKind) -> Self {
        let min_parity = if kind == PackKind::Listings { MIN_LISTINGS_PARITY } else { MIN_PARITY };
        Protection { min_parity, is_appended: false }
    }

    pub fn of_wal(is_appended: bool) -> Self {
        Protection { min_parity: MIN_WAL_PARITY, is_appended }
    }
}

/// An upload that also stores the parity of its bytes.
pub(crate) struct ParityUpload {
    store: Arc<Objects>,
    name: String,
    upload: Box<dyn Upload>,
    /// `None` once the parity has been appended.
    encoder: Option<ParityEncoder>,
    is_appended: bool,
}

impl ParityUpload {
    pub fn start(
        store: &Arc<Objects>,
        name: &str,
        Protection { min_parity, is_appended }: Protection,
        window: Arc<WriteWindow>,
    ) -> Result<Box<dyn Upload>> {
        let (upload, encoder) = (store.create(name, window)?, Some(ParityEncoder::new(min_parity)));
        let (store, name) = (Arc::clone(store), name.into());
        Ok(Box::new(ParityUpload { store, name, upload, encoder, is_appended }))
    }

    /// Separate parity is stored last, and only by the writer that got the name.
    fn finish_with(
        mut self,
        finish: impl FnOnce(Box<dyn Upload>) -> store::Result<bool>,
    ) -> store::Result<bool> {
        self.append_parity()?;
        let is_stored = finish(self.upload)?;
        if let Some(encoder) = self.encoder.filter(|_| is_stored) {
            self.store.replace(&parity_name(&self.name), &encoder.finish().0)?;
        }
        Ok(is_stored)
    }

    fn append_parity(&mut self) -> store::Result<()> {
        let Some(encoder) = self.encoder.take_if(|_| self.is_appended) else { return Ok(()) };
        let (parity, Table { layout, .. }) = encoder.finish();
        let padding = vec![0; (layout.appended_at() - layout.length) as usize];
        self.upload.append(&[padding, parity].concat())
    }
}

impl Upload for ParityUpload {
    fn append(&mut self, bytes: &[u8]) -> store::Result<()> {
        self.encoder
            .as_mut()
            .expect("an upload should have all its bytes before it is sent")
            .append(bytes);
        self.upload.append(bytes)
    }

    fn send_ahead(&mut self) -> store::Result<()> {
        self.append_parity()?;
        self.upload.send_ahead()
    }

    fn finish(self: Box<Self>) -> store::Result<bool> {
        self.finish_with(|upload| upload.finish())
    }

    fn finish_replacing(self: Box<Self>) -> store::Result<()> {
        self.finish_with(|upload| upload.finish_replacing().map(|()| true)).map(drop)
    }
}

impl Objects {
    /// Deletes an object and, before it, its separate parity or its copy. Readers would otherwise take the object
    /// for lost, and rebuild it.
    pub fn delete_with_parity(&self, name: &str) -> Result<()> {
        self.delete(&parity_name(name))?;
        Ok(self.delete(name)?)
    }

    /// Opens an object. Returns `None` if it is absent, or if the disk cannot read its inode.
    pub fn open_if_readable(&self, name: &str) -> Result<Option<Arc<dyn Object>>> {
        match self.open(name) {
            Err(error) if error.is_not_found() || error.is_media_error() => Ok(None),
            object => Ok(Some(object?.into())),
        }
    }
}

/// Reads a range, with zeros in place of whatever is unreadable or past the object's end.
pub(crate) fn read_leniently(object: &dyn Object, range: Range<u64>) -> Result<Vec<u8>> {
    let length = (range.end - range.start) as usize;
    let mut bytes = match object.read(range.start, length) {
        Err(error) if error.is_media_error() && length > SECTOR_BYTES => {
            let middle = range.start + (length / 2).next_multiple_of(SECTOR_BYTES) as u64;
            let first = read_leniently(object, range.start..middle)?;
            [first, read_leniently(object, middle..range.end)?].concat()
        }
        Err(error) if error.is_media_error() || error.is_not_found() => Vec::new(),
        bytes => bytes.map_err(Error::Store)?,
    };
    bytes.resize(length, 0);
    Ok(bytes)
}

/// The layout of the parity that `object` ends with, if its last bytes are intact.
pub(crate) fn layout_at_end(object: &dyn Object) -> Result<Option<Layout>> {
    let start = object.size().saturating_sub(HEADER_BYTES as u64);
    Ok(Layout::parse(&read_leniently(object, start..object.size())?))
}

/// An object's parity, of which at least one table is intact.
pub(crate) struct StoredParity {
    pub table: Table,
    object: Arc<dyn Object>,
    /// Where the parity begins in `object`.
    start: u64,
}

impl StoredParity {
    /// Reads the parity that is all of `object`.
    pub fn separate(object: Arc<dyn Object>) -> Result<Option<Self>> {
        let first = Layout::parse(&read_leniently(&*object, 0..HEADER_BYTES as u64)?);
        if let Some(parity) = StoredParity::at(&object, 0, first)? {
            return Ok(Some(parity));
        }
        StoredParity::at(&object, 0, layout_at_end(&*object)?)
    }

    /// Reads the parity that was appended to `object`. If the object's end is damaged or cut off, the first table
    /// is looked for at each sector.
    pub fn appended(object: Arc<dyn Object>) -> Result<Option<Self>> {
        let last = layout_at_end(&*object)?;
        if let Some(parity) = StoredParity::at(&object, last.map_or(0, Layout::appended_at), last)?
        {
            return Ok(Some(parity));
        }
        // Parity is under a sixteenth of any object but a small one.
        let searched = object.size() / 16 + 16 * SECTOR_BYTES as u64;
        let start = object.size().saturating_sub(searched).next_multiple_of(SECTOR_BYTES as u64);
        let tail = read_leniently(&*object, start..object.size().max(start))?;
        for (index, sector) in tail.chunks(SECTOR_BYTES).enumerate().rev() {
            let offset = start + (index * SECTOR_BYTES) as u64;
            let layout = Layout::parse(sector).filter(|it| it.appended_at() == offset);
            if let Some(parity) = StoredParity::at(&object, offset, layout)? {
                return Ok(Some(parity));
            }
        }
        Ok(None)
    }

    fn at(object: &Arc<dyn Object>, start: u64, layout: Option<Layout>) -> Result<Option<Self>> {
        let Some(layout) = layout else { return Ok(None) };
        for offset in layout.offsets_of_tables().map(|offset| start + offset) {
            let end = offset + layout.table_bytes() as u64;
            if end <= object.size()
                && let Some(table) = Table::parse(&read_leniently(&**object, offset..end)?)
                && table.layout == layout
            {
                return Ok(Some(StoredParity { table, object: Arc::clone(object), start }));
            }
        }
        Ok(None)
    }

    pub fn is_appended(&self) -> bool {
        self.start > 0
    }

    pub fn read_sectors_of(&self, stripe: usize) -> Result<Vec<u8>> {
        let (layout, sectors) = (self.table.layout, self.table.layout.parity_of(stripe));
        let [start, end] = [sectors.start, sectors.end].map(|it| layout.offset_of_parity(it));
        read_leniently(&*self.object, self.start + start..self.start + end)
    }

    /// Reads all of the parity, and the zeros before appended parity, and returns whether every byte is intact.
    pub fn is_intact(&self) -> Result<bool> {
        let layout = self.table.layout;
        if self.object.size() != self.start + layout.total_bytes() {
            return Ok(false);
        }
        let from = layout.length.min(self.start);
        let bytes = match self.object.read(from, (self.object.size() - from) as usize) {
            Err(error) if error.is_media_error() => return Ok(false),
            // An expiry has deleted the object from object storage since it was opened.
            Err(error) if error.is_not_found() => return Ok(true),
            bytes => bytes?,
        };
        Ok(bytes.split_at_checked((self.start - from) as usize).is_some_and(|(padding, parity)| {
            padding.iter().all(|&byte| byte == 0) && self.table.is_intact(parity)
        }))
    }
}
