//! Finds the threads of this process that are blocked in a call into a filesystem, as on a hung mount.
//!
//! /proc/self/task/TID/syscall shows a sleeping thread's system call and arguments. Nothing here touches the
//! file itself, which would hang too.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_long};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How the first arguments of a system call name its file.
#[derive(Clone, Copy)]
enum Operand {
    Descriptor,
    Path,
    /// A directory's descriptor, and then a path.
    PathAt,
}

/// The system calls that reach a filesystem, with the verb for each in a message.
const CALLS: &[(&str, Operand, &[c_long])] = {
    use libc::*;
    &[
        ("open", Operand::PathAt, &[SYS_openat]),
        (
            "look up",
            Operand::PathAt,
            &[SYS_statx, SYS_newfstatat, SYS_readlinkat, SYS_faccessat, SYS_faccessat2],
        ),
        ("look up", Operand::Path, &[SYS_statfs, SYS_chdir]),
        ("look up", Operand::Descriptor, &[SYS_fstat, SYS_fstatfs]),
        ("list", Operand::Descriptor, &[SYS_getdents64]),
        ("read", Operand::Descriptor, &[SYS_read, SYS_pread64, SYS_preadv, SYS_preadv2]),
        ("copy", Operand::Descriptor, &[SYS_copy_file_range]),
        ("write", Operand::Descriptor, &[SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev2]),
        (
            "change",
            Operand::Descriptor,
            &[SYS_fallocate, SYS_ftruncate, SYS_fchmod, SYS_fchown, SYS_ioctl],
        ),
        ("change", Operand::PathAt, &[SYS_utimensat, SYS_fchownat]),
        ("sync", Operand::Descriptor, &[SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_syncfs]),
        ("lock", Operand::Descriptor, &[SYS_flock, SYS_fcntl]),
        ("create", Operand::PathAt, &[SYS_mkdirat]),
        ("link", Operand::PathAt, &[SYS_linkat]),
        ("rename", Operand::PathAt, &[SYS_renameat, SYS_renameat2]),
        ("remove", Operand::PathAt, &[SYS_unlinkat]),
        // Newer architectures have only the calls that take a directory's descriptor.
        #[cfg(target_arch = "x86_64")]
        ("open", Operand::Path, &[SYS_open]),
        #[cfg(target_arch = "x86_64")]
        ("look up", Operand::Path, &[SYS_stat, SYS_lstat, SYS_readlink, SYS_access]),
        #[cfg(target_arch = "x86_64")]
        (
            "change",
            Operand::Path,
            &[SYS_mkdir, SYS_rename, SYS_unlink, SYS_rmdir, SYS_chmod, SYS_chown],
        ),
    ]
};

#[derive(Default)]
pub(super) struct BlockedCalls {
    /// The call that each thread was in at the last poll, and when that call was first seen. The key is the
    /// thread's directory in /proc.
    seen: HashMap<PathBuf, (Call, Instant)>,
}

#[derive(PartialEq)]
struct Call {
    /// The index in [`CALLS`].
    kind: usize,
    arguments: Vec<u64>,
    /// The thread's counts of reads and writes, which tell one long call from a loop of equal calls.
    counters: String,
}

impl BlockedCalls {
    /// Looks at every thread, and describes the call that has been blocked longest, if for `at_least`.
    pub fn longest(&mut self, at_least: Duration) -> Option<(String, Duration)> {
        let mut earlier = std::mem::take(&mut self.seen);
        for thread in fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.path()) {
            let Some(call) = Call::of(&thread) else { continue };
            let same = earlier.remove(&thread).filter(|(before, _)| *before == call);
            self.seen.insert(thread, same.unwrap_or((call, Instant::now())));
        }
        let long = self.seen.iter().filter(|(_, (_, since))| since.elapsed() >= at_least);
        let described = long.filter_map(|(thread, (call, since))| {
            // The arguments are valid only while the call lasts.
            let subject = call.describe().filter(|_| Call::of(thread).as_ref() == Some(call))?;
            Some((*since, subject))
        });
        described.min().map(|(since, subject)| (subject, since.elapsed()))
    }
}

impl Call {
    fn of(thread: &Path) -> Option<Self> {
        let line = fs::read_to_string(thread.join("syscall")).ok()?;
        let mut words = line.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let kind = CALLS.iter().position(|(.., numbers)| numbers.contains(&number))?;
        let parse = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let counters = fs::read_to_string(thread.join("io")).unwrap_or_default();
        Some(Call { kind, arguments: words.map(parse).collect::<Option<_>>()?, counters })
    }

    /// Returns `None` for a call on a pipe, a socket, a terminal or the FUSE device, where waiting is normal.
    fn describe(&self) -> Option<String> {
        let ((verb, operand, _), &[first, second]) =
            (CALLS[self.kind], self.arguments.first_chunk()?);
        let path = match operand {
            Operand::Descriptor => path_of_descriptor(first)?,
            Operand::Path => path_at_address(first)?,
            Operand::PathAt if first as i32 == libc::AT_FDCWD => path_at_address(second)?,
            Operand::PathAt => {
                path_of_descriptor(first)?.join(path_at_address(second).unwrap_or_default())
            }
        };
        let bytes = path.as_os_str().as_bytes();
        let is_device = ["/dev/tty", "/dev/pts/", "/dev/console", "/dev/fuse"]
            .iter()
            .any(|it| bytes.starts_with(it.as_bytes()));
        (!is_device).then(|| format!("the filesystem to {verb} {:?}", path.components().as_path()))
    }
}

fn path_of_descriptor(descriptor: u64) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", descriptor as i32)).ok().filter(|it| it.is_absolute())
}

fn path_at_address(address: u64) -> Option<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = File::open("/proc/self/mem").ok()?.read_at(&mut bytes, address).ok()?;
    Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_bytes()).into())
}
