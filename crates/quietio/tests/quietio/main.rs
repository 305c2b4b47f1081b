//! Quiet I/O on a real filesystem, judged by the kernel's own account of its cache.

mod appending;
mod crew;
mod durability;
mod placement;
mod reading;

/// On the build's disk: `/tmp` may be a tmpfs, whose pages never leave the cache.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
