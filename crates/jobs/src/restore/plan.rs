//! Decides where a restore puts a backup's files and tablespaces, and refuses an unsuitable destination
//! before anything is written.

use std::path::{Path, PathBuf};

use datadir::{Layout, Ownership, TablespaceMapping, absolute};
use pgformat::Tablespace;
use pgformat::relation::tablespace_version_directory;
use quietio::{Error, Result};
use repo::BackupRecord;

use crate::fill::{self, FillPlan};
use crate::restore::startup::Adjustments;
use crate::restore::{Options, RecoveryConfig};

pub struct Plan<'a> {
    pub record: &'a BackupRecord,
    pub layout: Layout,
    pub recovery: RecoveryConfig,
    pub omission: Option<Omission<'a>>,
    /// Set if the databases' files are left to a filler.
    pub fill: Option<FillPlan<'a>>,
    pub adjustments: Adjustments,
    /// Whether the restore goes on past blocks that cannot be read.
    pub salvages: bool,
}

/// Files to leave out of a restore. The incomplete data directory is fit only for `pgquiet extract`, and must
/// not be kept as a cluster.
pub struct Omission<'a> {
    pub leaves_out: &'a (dyn Fn(&[u8]) -> bool + Sync),
    pub bytes: u64,
}

impl<'a> Plan<'a> {
    /// Plans a restore, and checks the destination directories without writing anything.
    pub fn new(
        record: &'a BackupRecord,
        options: &Options,
        recovery: RecoveryConfig,
        repository_folder: Option<&Path>,
    ) -> Result<Self> {
        let (directory, cluster) = (absolute(&options.directory)?, &record.cluster);
        let source = &record.source;
        let (owner, mode) = (source.owner.as_deref(), source.data_directory_mode);
        let layout = Layout {
            ownership: Ownership::choose(options.owner.as_deref(), &directory, owner, mode)?,
            directory,
            tablespaces: place_tablespaces(record, &options.tablespace_mappings)?,
            wal_directory: None,
            delta: options.delta,
            version_directory: tablespace_version_directory(cluster.major, cluster.catalog_version),
            major: cluster.major,
            system_identifier: cluster.system_identifier.clone(),
            source_directory: source.data_directory.as_path().to_owned(),
            inputs: repository_folder.into_iter().map(absolute).collect::<Result<_>>()?,
            fixed_tablespaces: source.tablespaces_created_in_wal.iter().map(|it| it.oid).collect(),
        };
        if fill::is_filling(&layout.directory) {
            return Err(Error::refused(
                format!("{:?} is being filled by `restore --instant`", layout.directory),
                "`pgquiet fill --wait` finishes that; or restore into another directory",
            ));
        }
        layout.check_destination()?;
        let (adjustments, salvages) = (Adjustments::default(), options.salvage);
        Ok(Plan { record, layout, recovery, omission: None, fill: None, adjustments, salvages })
    }

    /// Returns the user who is made the owner of the restored files, when root restores.
    pub fn owner(&self) -> Option<&str> {
        self.layout.ownership.user.as_ref().map(|user| user.name.as_str())
    }
}

fn place_tablespaces(
    record: &BackupRecord,
    mappings: &[(PathBuf, PathBuf)],
) -> Result<Vec<TablespaceMapping>> {
    let created = &record.source.tablespaces_created_in_wal;
    let mut placements: Vec<TablespaceMapping> = Vec::new();
    for Tablespace { oid, location } in record.source.tablespaces.iter().chain(created) {
        if !location.as_path().is_absolute() {
            return Err(malformed(record, "has a tablespace with a relative location"));
        }
        // If a tablespace was dropped during the backup and another was created at the same path, that path
        // is listed only once. WAL replay repeats the drop and the creation.
        if placements.iter().all(|placed| placed.oid != *oid && placed.from != *location) {
            let (from, to) = (location.clone(), location.clone());
            placements.push(TablespaceMapping { oid: *oid, from, to });
        }
    }
    for (position, (old, new)) in mappings.iter().enumerate() {
        if mappings[..position].iter().any(|(earlier, _)| earlier == old) {
            let hint = "give each tablespace one new location";
            return Err(Error::refused(
                format!("-T names {old:?} twice as the old location of a tablespace"),
                hint,
            ));
        }
        if created.iter().any(|tablespace| tablespace.location.as_path() == old) {
            let problem = format!(
                "the tablespace at {old:?} was created after this backup began, and WAL replay will use that path, so -T cannot move the tablespace"
            );
            let hint = "restore a later backup, or restore this one on a host where nothing else uses the tablespace's path";
            return Err(Error::refused(problem, hint));
        }
        let known: Vec<_> = placements.iter().map(|placed| placed.from.clone()).collect();
        let Some(placed) = placements.iter_mut().find(|it| it.from.as_path() == old) else {
            let problem = format!("-T names {old:?}, but the backup has no tablespace there");
            return Err(Error::refused(
                problem,
                format!("the backup's tablespaces are at {known:?}"),
            ));
        };
        placed.to = (&absolute(new)?).into();
    }
    Ok(placements)
}

/// Returns the error for a backup whose metadata or file listings break a rule of the repository's format.
pub(super) fn malformed(record: &BackupRecord, problem: impl Into<String>) -> Error {
    repo::Error::damaged(format!("backup {}", record.id), problem).into()
}
