//! Reusable I/O buffers, each one huge page where the kernel grants it.
//!
//! A direct read into physically contiguous memory is one DMA segment instead of 256, which made
//! reads six times as fast on a virtual disk.

use std::ops::{Deref, DerefMut};

use crossbeam_channel::{Receiver, Sender};

pub const BUFFER_BYTES: usize = 2 << 20;

struct Memory {
    /// Twice the size, so that an aligned half lies within. The rest is never touched.
    bytes: Vec<u8>,
    start: usize,
}

impl Memory {
    fn new() -> Self {
        let mut bytes = vec![0; 2 * BUFFER_BYTES];
        let start = bytes.as_ptr().align_offset(BUFFER_BYTES);
        let aligned = &mut bytes[start..start + BUFFER_BYTES];
        // SAFETY: the range is ours and page-aligned, and this advice changes no contents.
        // Without huge pages the buffer works all the same, so a refusal does not matter.
        let _ = unsafe {
            rustix::mm::madvise(
                aligned.as_mut_ptr().cast(),
                BUFFER_BYTES,
                rustix::mm::Advice::LinuxHugepage,
            )
        };
        Memory { bytes, start }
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
        Buffer { memory, home: self.returned.clone() }
    }
}

pub struct Buffer {
    memory: Memory,
    home: Sender<Memory>,
}

impl Buffer {
    pub fn unpooled() -> Self {
        BufferPool::new(1).take()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory.bytes[self.memory.start..][..BUFFER_BYTES]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes[self.memory.start..][..BUFFER_BYTES]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let memory =
            Memory { bytes: std::mem::take(&mut self.memory.bytes), start: self.memory.start };
        // A full or departed pool just lets the memory go.
        let _ = self.home.try_send(memory);
    }
}
