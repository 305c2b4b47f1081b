//! A backup, or part of one, restored into a scratch folder. Its tablespaces are moved there too, so that
//! recovery writes nowhere else.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use cluster::{Catalog, DataDirectory, Database, Directory};
use pgformat::Major;
use pgformat::wal::Segment;
use quietio::{Error, Result};

use crate::drill::error;
use crate::drill::job::Job;
use crate::drill::process::Launcher;
use crate::drill::scratch::{DATA_DIRECTORY, ScratchFolder};
use crate::fill::FillPlan;
use crate::restore::{Omission, Plan, UnwrittenBytes};
use crate::wal::edits;

pub(crate) struct RestoredCopy<'a> {
    pub scratch: ScratchFolder<'a>,
    pub directory: PathBuf,
    pub launcher: Launcher<'a>,
    pub spared: UnwrittenBytes,
}

impl<'a> RestoredCopy<'a> {
    pub fn restore(job: &Job<'a>, omission: Option<Omission<'_>>) -> Result<Self> {
        RestoredCopy::new(job, omission, None)
    }

    /// Restores all but the databases' files, which can be used only within [`crate::fill::while_mounted`].
    pub fn restore_unfilled(job: &Job<'a>) -> Result<Self> {
        let replayed_pages = job.planned.replay.as_ref().map_or(&[][..], |it| &it.read_pages);
        RestoredCopy::new(job, None, Some(FillPlan { replayed_pages, ..FillPlan::default() }))
    }

    fn new(
        job: &Job<'a>,
        omission: Option<Omission<'_>>,
        fill: Option<FillPlan<'_>>,
    ) -> Result<Self> {
        let omitted_bytes = match &fill {
            Some(_) => job.record.sizes.cluster_bytes,
            None => omission.as_ref().map_or(0, |omission| omission.bytes),
        };
        let scratch =
            ScratchFolder::new(job, job.record.restored_bytes().saturating_sub(omitted_bytes))?;
        let directory = scratch.join(DATA_DIRECTORY);
        // Every tablespace gets a folder and a link before recovery, even one that the WAL creates later. The
        // WAL is edited to create such a tablespace in place, which PostgreSQL does through the link.
        let mut record = job.record.clone();
        let source = &mut record.source;
        source.tablespaces.append(&mut source.tablespaces_created_in_wal);
        // A relative location is left for the restore to refuse.
        for it in source.tablespaces.iter_mut().filter(|it| it.location.as_path().is_absolute()) {
            it.location = (&scratch.join(&format!("tablespace-{}", it.oid))).into();
        }
        let options = crate::restore::Options {
            directory: directory.clone(),
            owner: job.options.owner.clone(),
            ..Default::default()
        };
        let plan =
            Plan { omission, fill, ..Plan::new(&record, &options, job.recovery.clone(), None)? };
        let (spared, _) = plan
            .execute(job.context, job.repository)
            // The usual hint after an interrupted restore tells the user to finish the restore. That hint is
            // replaced here, since a drill or extract removes its temporary data directory.
            .map_err(|error| error.explain_interruption("interrupted", "run the command again"))?;
        let owner = fs::metadata(&directory).map_err(Error::file("examine", &directory))?;
        let launcher = Launcher {
            user: plan.owner().map(|_| (owner.uid(), owner.gid())),
            low_priority: job.context.pacing.automatic,
            folder: directory.clone(),
            interrupt: job.context.interrupt(),
        };
        let restored = RestoredCopy { scratch, directory, launcher, spared };
        for path in restored.files_in("pg_wal")? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if let Some((segment, "")) = Segment::parse(&name, record.cluster.wal_segment_size) {
                edits::apply(job.in_place_edits, segment, &path)?;
            }
        }
        Ok(restored)
    }

    /// Aborts the prepared transactions of the cleanly stopped server, by removing their state files. ROLLBACK
    /// PREPARED would come too late, since their locks can block the creation of a role, or any login.
    pub fn abort_prepared_transactions(&self) -> Result<()> {
        let files = self.files_in("pg_twophase")?;
        files.iter().try_for_each(|it| fs::remove_file(it).map_err(Error::file("remove", it)))
    }

    /// Reads the list of databases from pg_database's files, which needs no database to connect to.
    pub fn databases(&self, major: Major) -> Result<Vec<Database>> {
        let path = self.directory.clone();
        let directory = DataDirectory::open(&path)?;
        let unreadable = |cause: &str| {
            error::corrupt_data("the recovered list of databases cannot be read", cause)
        };
        let (_, control) =
            directory.control_file(major).map_err(|error| unreadable(&error.to_string()))?;
        let mut catalog = Catalog::new(None, Some((&directory, major, control)));
        catalog.databases().map(Vec::from).ok_or_else(|| unreadable("  pg_database has no rows"))
    }

    fn files_in(&self, folder: &str) -> Result<Vec<PathBuf>> {
        let folder = self.directory.join(folder);
        let list =
            || fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>();
        list().map_err(Error::file("list", &folder))
    }
}

/// Returns the database that the user named.
pub(crate) fn find_database<'a>(all: &'a [Database], name: &str) -> Result<&'a Database> {
    Database::find(all, name).ok_or_else(|| {
        let names: Vec<_> = all.iter().take(20).map(Database::shown_name).collect();
        Error::refused(
            format!("there is no database {name:?} at the recovery target; there are {names:?}"),
            "check --database; if the database was dropped, `pgquiet wal events` gives the recovery target just before the drop",
        )
    })
}
