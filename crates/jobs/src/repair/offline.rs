//! Puts pages back into a cluster that is not running. Each file is replaced by a repaired copy, so a crash leaves
//! all of its old pages or all of the new ones.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use pgformat::relation::RelationFile;
use quietio::{Error, Result};

use super::damage::RelationFork;
use super::job::Job;
use super::plan::{Plan, Rebuilt};

pub(super) fn apply(
    job: &Job<'_>,
    fork: RelationFork,
    plan: &Plan,
    rebuilt: Rebuilt<'_, '_, '_>,
) -> Result<()> {
    let with_pages = plan.replacements.keys().map(|&block| (job.files.locate(fork, block).0, 0));
    let files = BTreeMap::from_iter(
        with_pages.chain(plan.short_files.iter().map(|it| (it.file, it.wanted_bytes))),
    );
    for (file, min_bytes) in files.into_iter().rev() {
        let (copy, path) =
            (build_copy(job, (file, min_bytes), plan, rebuilt)?, job.files.full_path(file));
        require_stopped(job).inspect_err(|_| job.files.discard(&copy))?;
        let replace = || {
            fs::rename(&copy, &path)
                .and_then(|()| quietio::sync_directory(&path.with_file_name("")))
        };
        job.files.as_owner(replace).map_err(Error::file("replace", &path))?;
        require_stopped(job)?;
    }
    Ok(())
}

/// Builds a copy of one segment, with the plan's pages, and returns its path.
pub(super) fn build_copy(
    job: &Job<'_>,
    (file, min_bytes): (RelationFile, u64),
    plan: &Plan,
    rebuilt: Rebuilt<'_, '_, '_>,
) -> Result<PathBuf> {
    let (fork, segment_blocks) = (RelationFork::of(file), job.cluster.control.segment_blocks);
    let first = file.segment * segment_blocks;
    let pages = plan.replacements.range(first..first.saturating_add(segment_blocks)).filter_map(
        |(&block, replacement)| {
            let page = replacement.page(job, rebuilt, fork, block).transpose()?;
            Some(page.map(|bytes| (job.files.locate(fork, block).1, bytes)))
        },
    );
    job.files.build_copy(file, min_bytes, pages)
}

/// Fails if a server has started, or if any `postgres` works in the directory. postmaster.pid does not show the
/// backends of a killed postmaster, or a server in a container.
pub(super) fn require_stopped(job: &Job<'_>) -> Result<()> {
    let directory = &job.files.directory;
    let identity = |path: &PathBuf| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let works_here = |process: &procfs::process::Process| {
        process.stat().is_ok_and(|it| ["postgres", "postmaster"].contains(&&*it.comm))
            && identity(&format!("/proc/{}/cwd", process.pid).into()) == identity(directory)
    };
    let processes = procfs::process::all_processes().into_iter().flatten();
    if job.cluster.wal_end(&mut None).is_err() || processes.flatten().any(|it| works_here(&it)) {
        return Err(Error::refused(
            format!(
                "a server is running in {directory:?}, which was being repaired as a stopped cluster"
            ),
            "if it has just started, restart it, so that it opens the repaired files; then run the repair again, with -h and -p if the server is in a container",
        ));
    }
    Ok(())
}
