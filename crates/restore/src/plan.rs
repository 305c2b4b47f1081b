//! Decides where everything goes, and refuses whatever could overwrite somebody's data.

use std::path::{Path, PathBuf};

use pgformat::relation::tablespace_directory;
use quietio::{Crew, Observer};
use repo::{RawPath, Repository, Root};

use crate::destination::{Destination, Occupancy};
use crate::owner::Ownership;
use crate::{Error, Options, Recovery, Result, files};

pub struct Plan<'a> {
    pub root: &'a Root,
    pub directory: PathBuf,
    pub tablespaces: Vec<Placement>,
    pub recovery: Recovery,
    pub(crate) ownership: Ownership,
    /// This cluster's folder in each tablespace.
    pub(crate) version_directory: String,
}

#[derive(Debug, Clone, serde::Serialize)]
pub struct Placement {
    pub oid: u32,
    pub from: RawPath,
    pub to: RawPath,
}

/// The path with the links and `..` of its existing part resolved, so that two names for one place
/// compare equal.
fn resolved(path: &Path) -> PathBuf {
    let existing = path.ancestors().find_map(|ancestor| {
        Some(ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?))
    });
    existing.unwrap_or_else(|| path.to_owned())
}

fn absolute(path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(path).map_err(Error::file("locate", path))?.components().collect())
}

impl<'a> Plan<'a> {
    pub fn new(root: &'a Root, options: &Options) -> Result<Self> {
        let directory = absolute(&options.directory)?;
        let plan = Plan {
            root,
            ownership: Ownership::choose(options.owner.as_deref(), &directory, &root.source)?,
            directory,
            tablespaces: place_tablespaces(root, &options.tablespace_mappings)?,
            recovery: options.recovery,
            version_directory: tablespace_directory(
                root.cluster.major,
                root.cluster.catalog_version,
            ),
        };
        plan.check_destination()?;
        Ok(plan)
    }

    /// Who the files are given to, when root restores.
    pub fn owner(&self) -> Option<&str> {
        self.ownership.user.as_ref().map(|user| user.name.as_str())
    }

    /// Returns the marker of an unfinished restore in the directory, if there is one.
    pub(crate) fn check_destination(&self) -> Result<Option<String>> {
        let marker = match Occupancy::of(&self.directory)? {
            Occupancy::Free => None,
            Occupancy::Unfinished { marker } => Some(marker),
            Occupancy::InUse => {
                return Err(Error::refused(
                    format!("{:?} is not empty", self.directory),
                    "restore into a new or empty directory",
                ));
            }
        };
        let mut taken = vec![resolved(&self.directory)];
        for Placement { oid, from, to } in &self.tablespaces {
            let place = resolved(to.as_path());
            if taken.contains(&place) {
                let problem = format!(
                    "the tablespace {oid} would share {to:?} with the data directory or another tablespace"
                );
                return Err(Error::refused(problem, "give each its own location with -T"));
            }
            taken.push(place);
            let is_ours = match Occupancy::of(&to.as_path().join(&self.version_directory))? {
                Occupancy::Free => true,
                Occupancy::Unfinished { marker: found } => marker.as_ref() == Some(&found),
                Occupancy::InUse => false,
            };
            if !is_ours
                && self
                    .root
                    .source
                    .tablespaces_created_in_wal
                    .iter()
                    .any(|created| created.oid == *oid)
            {
                let problem = format!(
                    "the tablespace at {to:?} was created during this backup, and replay would write into the cluster that uses it now"
                );
                return Err(Error::refused(
                    problem,
                    "restore a later backup, or restore this one on another host",
                ));
            } else if !is_ours {
                let problem = format!(
                    "the location {to:?} of tablespace {oid} already holds a cluster's files"
                );
                return Err(Error::refused(
                    problem,
                    format!("put the tablespace elsewhere with -T {from:?}=NEW"),
                ));
            }
        }
        Ok(marker)
    }

    /// Success means that the directory is whole and durable, and that every byte matched its digest.
    pub fn execute(
        &self,
        repository: &Repository,
        crew: &Crew,
        observer: &dyn Observer,
    ) -> Result<()> {
        let destination = Destination::prepare(self)?;
        let outcome = files::write_all(self, &destination, repository, crew, observer)
            .and_then(|control| destination.finish(&control));
        // A full disk hurts its other users. After any other failure, what was written may still
        // be the only copy of some tables, so it stays.
        if matches!(&outcome, Err(Error::File { cause, .. }) if quietio::is_out_of_space(cause))
            && let Err(error) = destination.abandon()
        {
            observer.warn(&format!("could not remove the unfinished restore: {error}"));
        }
        outcome
    }
}

fn place_tablespaces(root: &Root, mappings: &[(PathBuf, PathBuf)]) -> Result<Vec<Placement>> {
    let created = &root.source.tablespaces_created_in_wal;
    let mut placements: Vec<Placement> = Vec::new();
    for tablespace in root.source.tablespaces.iter().chain(created) {
        if !tablespace.location.as_path().is_absolute() {
            return Err(Error::malformed(root, "has a tablespace with a relative location"));
        }
        // A location can be dropped and used again within one backup; replay then does the same.
        if placements
            .iter()
            .all(|placed| placed.oid != tablespace.oid && placed.from != tablespace.location)
        {
            placements.push(Placement {
                oid: tablespace.oid,
                from: tablespace.location.clone(),
                to: tablespace.location.clone(),
            });
        }
    }
    for (position, (old, new)) in mappings.iter().enumerate() {
        if mappings[..position].iter().any(|(earlier, _)| earlier == old) {
            return Err(Error::refused(
                format!("-T names {old:?} twice"),
                "give each tablespace one new location",
            ));
        }
        if created.iter().any(|tablespace| tablespace.location.as_path() == old) {
            let problem = format!(
                "the tablespace at {old:?} was created during this backup, and replay will use that path whatever -T says"
            );
            return Err(Error::refused(
                problem,
                "restore a later backup, or restore this one on a host where that path is free",
            ));
        }
        let known: Vec<_> = placements.iter().map(|placed| placed.from.clone()).collect();
        let placed =
            placements.iter_mut().find(|placed| placed.from.as_path() == old).ok_or_else(|| {
                Error::refused(
                    format!("-T names {old:?}, but the backup has no tablespace there"),
                    format!("its tablespaces are at {known:?}"),
                )
            })?;
        placed.to = (&absolute(new)?).into();
    }
    Ok(placements)
}
