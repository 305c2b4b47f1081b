//! A mutex between processes, which the kernel frees when its holder dies.
//!
//! It makes no system call unless it has to wait. So it also tells, at no cost to a writer, whether
//! that writer is slow or dead.

use std::cell::UnsafeCell;
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: the cell is touched only by the pthread functions, which are made for concurrent use.
unsafe impl Sync for RobustMutex {}

/// Not `Send`, because the thread that locked must unlock.
pub struct Held<'a>(&'a RobustMutex, PhantomData<*const ()>);

impl RobustMutex {
    pub fn new() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER))
    }

    /// # Safety
    /// Nobody may be using the mutex, and it must not move afterwards.
    pub unsafe fn share(&self) -> io::Result<()> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call initialises the attributes, and the caller vouches for the mutex.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))?;
            check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST))?;
            check(libc::pthread_mutex_init(self.0.get(), attributes))?;
            check(libc::pthread_mutexattr_destroy(attributes))
        }
    }

    pub fn lock(&self) -> io::Result<Held<'_>> {
        // SAFETY: the mutex is initialised.
        self.held_after(unsafe { libc::pthread_mutex_lock(self.0.get()) })
    }

    /// `None` if a living thread holds it.
    pub fn try_lock(&self) -> Option<Held<'_>> {
        // SAFETY: the mutex is initialised.
        self.held_after(unsafe { libc::pthread_mutex_trylock(self.0.get()) }).ok()
    }

    fn held_after(&self, code: libc::c_int) -> io::Result<Held<'_>> {
        match code {
            // SAFETY: this code means that we hold the mutex now.
            libc::EOWNERDEAD => check(unsafe { libc::pthread_mutex_consistent(self.0.get()) })?,
            code => check(code)?,
        }
        Ok(Held(self, PhantomData))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.0.0.get()) };
    }
}

fn check(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}
