//! Memory that forked processes share.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::mapping::Mapping;

/// A value that never moves, and is never dropped, since another process may still use it.
/// It must hold no pointers to private memory.
pub struct Shared<T> {
    mapping: Mapping,
    value: PhantomData<T>,
}

impl<T: Sync> Shared<T> {
    pub fn new(value: T) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= 4096 && !std::mem::needs_drop::<T>()) };
        let (length, access) = (size_of::<T>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an unused range, which is page-aligned and large enough.
        let mapping = unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::SHARED)?;
            start.cast::<T>().write(value);
            Mapping::own(start, length)
        };
        Ok(Self { mapping, value: PhantomData })
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` put a value there, and nobody gets an exclusive reference to it.
        unsafe { &*self.mapping.start() }
    }
}
