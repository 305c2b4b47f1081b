//! The operations that every store implements.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use jiff::Timestamp;
use quietio::{Buffer, WriteWindow};
use serde::{Deserialize, Serialize};

use crate::{Bucket, ConditionalWrites, Result};

/// The most bytes of a stored file that one call of [`Object::read_into`] can read: a buffer's size, less
/// room to align both ends for direct I/O.
pub const MAX_BUFFERED_READ: usize = quietio::BUFFER_BYTES - 2 * quietio::DIRECT_ALIGNMENT;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListedObject {
    /// The object's name, relative to the prefix that was listed.
    pub name: String,
    pub size: u64,
    /// The ETag, which changes with the object's contents. `None` for a file in a folder.
    pub etag: Option<String>,
    /// When the store took the object, by its own clock. A writer over a network cannot choose this.
    pub stored_at: Timestamp,
}

pub trait Store: Send + Sync {
    /// Returns the store's path or URL, for messages. The text contains no credentials.
    fn location(&self) -> String;

    /// Whether each call to this store waits for the network, in which case callers should make several calls
    /// concurrently.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether the store's location holds no data, from pgquiet or from any other program.
    fn is_empty(&self) -> Result<bool>;

    /// Returns the alignment that an offset in an object needs for the filesystem to clone (reflink) a range
    /// from it.
    fn clone_alignment(&self) -> u32;

    /// Starts to write an object, which stays invisible to readers until [`Upload::finish`].
    fn create(&self, name: &str, window: Arc<WriteWindow>) -> Result<Box<dyn Upload>>;

    fn open(&self, name: &str) -> Result<Box<dyn Object>>;

    /// Opens an object that is not empty and will be read whole. Object storage sends it in one response.
    fn fetch(&self, name: &str) -> Result<Box<dyn Object>> {
        self.open(name)
    }

    fn has(&self, name: &str) -> Result<bool> {
        match self.open(name) {
            Err(error) if error.is_not_found() => Ok(false),
            object => object.map(|_| true),
        }
    }

    /// Lists every object under `prefix/`, recursively, sorted by name.
    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>>;

    /// Lists every object whose name sorts before `end`, in one pass. Returns `None` if the store cannot.
    fn list_before(&self, _end: &str) -> Result<Option<Vec<ListedObject>>> {
        Ok(None)
    }

    /// The S3 bucket that holds the objects, if one does.
    fn bucket(&self) -> Option<Bucket> {
        None
    }

    /// Finds out how surely [`Upload::finish`] leaves an existing object alone. This may write to the store.
    fn conditional_writes(&self) -> Result<ConditionalWrites> {
        Ok(ConditionalWrites::Atomic)
    }

    /// Durably removes an object. Removing an object that does not exist succeeds.
    fn delete(&self, name: &str) -> Result<()>;

    /// Makes the objects directly under `prefix/` durable. A writer that is killed in [`Upload::finish`] can
    /// leave an object that is visible but would not survive a power cut.
    fn make_durable(&self, prefix: &str) -> Result<()>;

    /// Removes the folder of `prefix/` if the store has folders and that folder is empty. An upload to the
    /// prefix that is still in progress can finish afterwards.
    fn remove_empty_prefix(&self, _prefix: &str) {}

    /// Removes the partial data of uploads whose writers were killed.
    fn discard_abandoned_uploads(&self) -> Result<()>;

    /// Stores a small object durably. Returns false, and changes no object, if an object with that name
    /// exists.
    fn put_if_absent(&self, name: &str, bytes: &[u8]) -> Result<bool> {
        let mut upload = self.create(name, Arc::new(WriteWindow::new(1 << 20)))?;
        upload.append(bytes)?;
        upload.finish()
    }

    /// Stores a small object durably, replacing any object with that name as [`Upload::finish_replacing`]
    /// does.
    fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut upload = self.create(name, Arc::new(WriteWindow::new(1 << 20)))?;
        upload.append(bytes)?;
        upload.finish_replacing()
    }
}

/// An object that is being written. Dropping an unfinished upload discards its data.
pub trait Upload: Send {
    /// Appends bytes to the object. After an error, the upload can no longer be finished.
    fn append(&mut self, bytes: &[u8]) -> Result<()>;

    /// Sends the appended bytes, which must be all, while the object stays invisible. Uploads can thus overlap, and yet
    /// finish in a chosen order.
    fn send_ahead(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes the object durable and then visible. Returns false if an object with that name already exists.
    fn finish(self: Box<Self>) -> Result<bool>;

    /// Makes the object durable, and then atomically replaces any object with the same name. After any
    /// failure, the name refers to either the old object or the new one.
    fn finish_replacing(self: Box<Self>) -> Result<()>;
}

/// A guard that keeps the bytes fetched by [`Object::prefetch`] in memory until the guard is dropped.
#[derive(Default)]
#[must_use]
pub struct PrefetchGuard {
    pub(crate) _ranges: Vec<Arc<dyn Send + Sync>>,
}

/// An object that is open for reading. `read` and `read_into` return fewer bytes than requested only at the
/// end of the object.
pub trait Object: Send + Sync {
    fn size(&self) -> u64;

    /// When the store took the object, perhaps rounded down to a second. `None` if it does not come from a store.
    fn stored_at(&self) -> Option<Timestamp> {
        None
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>>;

    /// Reads `length` bytes at `offset`, and returns the range of `buffer` that holds them. The store may
    /// read surrounding bytes too, to keep its I/O aligned.
    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>>;

    /// Starts to fetch a range that is about to be read, in the background and in a few large requests.
    fn prefetch(&self, _range: Range<u64>) -> PrefetchGuard {
        PrefetchGuard::default()
    }

    /// Returns how many bytes of the stored file this handle keeps cached in memory while it is open.
    fn memory_bytes(&self) -> usize {
        0
    }

    /// Returns the local file that holds the object, for cloning its blocks. `None` if the store has no local
    /// files.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Bytes in memory can be read like a stored object.
impl Object for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let rest = self.get(offset as usize..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].to_vec())
    }

    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>> {
        let bytes = Object::read(self, offset, length)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(0..bytes.len())
    }
}
