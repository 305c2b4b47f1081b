//! What a restore writes in place of the databases' files, when a filler is to restore those.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use datadir::DataDirWriter;
use filler::{STAGING, Staging, split_path};
use pgformat::relation::RelationFile;
use pgformat::wal::BlockReference;
use quietio::{Error, Result, WriteWindow};
use repo::{BackupId, Content, Entry};

use super::state::{
    DESCRIPTION, Description, GUARD, JOURNAL, LOG, PROGRESS, REPLAYED_PAGES, STATE_FOLDER,
};
use crate::restore::{self, Plan};
use crate::text::show_size;

/// Spares a server that starts on a filling directory from opening and syncing every file. PostgreSQL ignores the
/// value's case, by which the filler tells this line from a user's when it takes it out again.
pub(crate) const SYNC_METHOD: (&str, &str) = ("recovery_init_sync_method", "SyncFS");

#[derive(Default)]
pub(crate) struct FillPlan<'a> {
    pub lease: Option<BackupId>,
    pub request: String,
    pub replayed_pages: &'a [BlockReference],
    /// Whether every file will be filled, so that the disks must have room for them all.
    pub needs_all_space: bool,
}

/// Returns what a repeated `restore --instant` must ask for in order to resume the first one.
pub(crate) fn describe_request(options: &restore::Options) -> String {
    let restore::Options { target, action, standby, production, .. } = options;
    let restore::RecoveryTarget { backup, point, exclusive, timeline, .. } = target;
    format!("{:?}", (backup, point, exclusive, timeline, action, standby, production))
}

/// The files that a restore has left to the filler so far.
#[derive(Default)]
pub(crate) struct UnfilledFiles {
    staging: Staging,
    /// Their sizes, added up for each filling directory.
    bytes: BTreeMap<PathBuf, u64>,
}

impl UnfilledFiles {
    /// Returns whether `entry` is in a filling directory. If so, a folder is created among the staged ones.
    pub fn take(&mut self, entry: &Entry, writer: &DataDirWriter<'_>) -> Result<bool> {
        let Some((directory, _)) = split_path(entry.path.as_path()) else { return Ok(false) };
        if entry.content == Content::Directory {
            let folders = self.staging.folders_for(entry.path.as_path());
            folders.iter().try_for_each(|folder| writer.make_directory(folder))?;
        }
        *self.bytes.entry(directory.into()).or_default() += entry.size();
        Ok(true)
    }

    /// Writes the state folder, which must exist, and the guard.
    pub fn write_state(
        self,
        (plan, fill): (&Plan<'_>, &FillPlan<'_>),
        writer: &DataDirWriter<'_>,
        window: &Arc<WriteWindow>,
    ) -> Result<()> {
        if fill.needs_all_space {
            self.require_space(&plan.layout.directory)?;
        }
        let cluster = &plan.record.cluster;
        let locate = |&BlockReference { relation, fork, block, .. }: &BlockReference| {
            let file = RelationFile { relation, fork, segment: block / cluster.segment_blocks };
            let offset = u64::from(block % cluster.segment_blocks) * u64::from(cluster.block_size);
            (offset, file.path(&plan.layout.version_directory))
        };
        let pages = Vec::from_iter(fill.replayed_pages.iter().map(locate));
        let (backup, lease, request) = (plan.record.id, fill.lease, fill.request.clone());
        let description =
            Description { backup, lease, request, directories: self.staging.directories };
        let files = [
            (DESCRIPTION, serde_json::to_vec(&description).expect("the paths are ASCII")),
            (REPLAYED_PAGES, serde_json::to_vec(&pages).expect("the pages are plain data")),
        ];
        for (name, bytes) in
            files.into_iter().chain([JOURNAL, PROGRESS, LOG].map(|it| (it, vec![])))
        {
            writer.write_file(&Path::new(STATE_FOLDER).join(name), &bytes, window)?;
        }
        writer.make_link(GUARD, &Path::new("base").join(STAGING))
    }

    /// A hole that cannot be filled would fail a read long after the restore.
    fn require_space(&self, data_directory: &Path) -> Result<()> {
        let mut by_device = BTreeMap::<u64, u64>::new();
        for (directory, bytes) in &self.bytes {
            let path = data_directory.join(directory);
            let examine =
                || io::Result::Ok((fs::metadata(&path)?.dev(), rustix::fs::statvfs(&path)?));
            let (device, disk) = examine().map_err(Error::file("examine", &path))?;
            let (free, needed) =
                (disk.f_bavail * disk.f_frsize, by_device.entry(device).or_default());
            *needed += bytes;
            if *needed > free {
                let (needed, free) = (show_size(*needed), show_size(free));
                let problem = format!("the databases need {needed}, and the disk has {free} free");
                let cause = io::Error::new(io::ErrorKind::StorageFull, problem);
                return Err(Error::file("restore into", &path)(cause));
            }
        }
        Ok(())
    }
}
