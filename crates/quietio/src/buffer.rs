//! Reusable I/O buffers, each one huge page where the kernel grants it.
//!
//! A direct read into physically contiguous memory is one DMA segment instead of 256, which made
//! reads six times as fast on a virtual disk.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};

use crossbeam_channel::{Receiver, Sender};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

pub const BUFFER_BYTES: usize = 2 << 20;

/// Twice the size, so that an aligned half lies within. The rest is never touched.
const MAPPED_BYTES: usize = 2 * BUFFER_BYTES;

/// Mapped, because an allocator that reuses its heap would clear all of it in small pages.
struct Memory {
    mapping: *mut c_void,
}

// SAFETY: it owns its mapping as a `Vec` does, and changes it only through `&mut`.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    fn new() -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other memory is affected.
        let mapping = unsafe {
            mmap_anonymous(std::ptr::null_mut(), MAPPED_BYTES, access, MapFlags::PRIVATE)
        };
        let memory = Memory { mapping: mapping.expect("there is memory for a buffer") };
        // SAFETY: the range is ours and page-aligned, and this advice changes no contents.
        // Without huge pages the buffer works all the same, so a refusal does not matter.
        let _ = unsafe { madvise(memory.aligned().cast(), BUFFER_BYTES, Advice::LinuxHugepage) };
        memory
    }

    fn aligned(&self) -> *mut u8 {
        self.mapping.map_addr(|address| address.next_multiple_of(BUFFER_BYTES)).cast()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it outlives its owner.
        let _ = unsafe { munmap(self.mapping, MAPPED_BYTES) };
    }
}

/// The buffers of one NUMA node. Memory lands on the node of the worker that first touches it,
/// and a buffer returns to this pool whichever thread drops it.
#[derive(Clone)]
pub struct BufferPool {
    returned: Sender<Memory>,
    spare: Receiver<Memory>,
}

impl BufferPool {
    pub fn new(most_spare: usize) -> Self {
        let (returned, spare) = crossbeam_channel::bounded(most_spare.max(1));
        BufferPool { returned, spare }
    }

    /// A buffer of [`BUFFER_BYTES`], holding whatever its last user left.
    pub fn take(&self) -> Buffer {
        let memory = self.spare.try_recv().unwrap_or_else(|_| Memory::new());
        Buffer { memory: Some(memory), home: self.returned.clone() }
    }
}

pub struct Buffer {
    /// Absent only while it is dropped.
    memory: Option<Memory>,
    home: Sender<Memory>,
}

impl Buffer {
    pub fn unpooled() -> Self {
        BufferPool::new(1).take()
    }

    fn start(&self) -> *mut u8 {
        self.memory.as_ref().expect("it has not been dropped").aligned()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes lie within our mapping, and the kernel initialized them.
        unsafe { std::slice::from_raw_parts(self.start(), BUFFER_BYTES) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` makes this the only borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), BUFFER_BYTES) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // A full or departed pool just lets the memory go.
        let _ = self.memory.take().map(|memory| self.home.try_send(memory));
    }
}
