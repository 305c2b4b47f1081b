//! Ownership of a range of address space.

use std::ffi::c_void;

pub struct Mapping {
    start: *mut c_void,
    length: usize,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// # Safety
    /// The range must come from `mmap`, and have no other owner.
    pub unsafe fn own(start: *mut c_void, length: usize) -> Self {
        Self { start, length }
    }

    pub fn start<T>(&self) -> *mut T {
        self.start.cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours alone.
        let _ = unsafe { rustix::mm::munmap(self.start, self.length) };
    }
}
