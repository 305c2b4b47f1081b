//! The same inventory, through the server's file functions. They follow every link, and show
//! neither modes nor inodes.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use quietio::Interrupt;

use super::{
    Choice, DANGLING_PAUSE, DANGLING_TRIES, Inventory, Item, Scope, TABLESPACE_LINKS, choose,
};
use crate::{Directory, Error, RemoteDirectory, Result, Status};

/// A data directory has four levels. Far more than that is a link to a folder that contains it.
const MOST_LEVELS: usize = 20;

struct Walk<'a> {
    scope: Scope,
    directory: &'a RemoteDirectory,
    version_directory: &'a str,
    directory_mode: u32,
    interrupt: &'a Interrupt,
    /// Tablespaces that really lie inside the data directory.
    copied_elsewhere: HashSet<PathBuf>,
    locations: HashMap<u32, PathBuf>,
    inventory: Inventory,
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Inventory {
    /// `data_directory` is the server's own path of it, if that is known.
    pub fn take_remotely(
        directory: &RemoteDirectory,
        data_directory: Option<&Path>,
        version_directory: &str,
        scope: Scope,
        directory_mode: u32,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let links = Path::new(TABLESPACE_LINKS);
        let mut locations = HashMap::new();
        for (name, _) in directory.list(links).map_err(Error::file("list", links))? {
            if let Some(oid) = name.to_str().and_then(|name| name.parse().ok()) {
                locations.extend(directory.tablespace_location(oid)?.map(|found| (oid, found)));
            }
        }
        let inside = |location: &PathBuf| {
            Some(location.strip_prefix(data_directory?).ok()?.join(version_directory))
        };
        let mut walk = Walk {
            scope,
            directory,
            version_directory,
            directory_mode,
            interrupt,
            copied_elsewhere: locations.values().filter_map(inside).collect(),
            locations,
            inventory: Inventory::default(),
        };
        walk.folder(&[])?;
        Ok(walk.inventory)
    }
}

impl Walk<'_> {
    fn folder(&mut self, path: &[u8]) -> Result<()> {
        let folder = as_path(path);
        if folder.components().count() > MOST_LEVELS {
            return Err(Error::Unfit {
                problem: format!("{folder:?} is more than {MOST_LEVELS} levels deep"),
                hint: "remove the link that leads in a circle, or back up on the database host",
            });
        }
        let listed = self.directory.list(folder).map_err(Error::file("list", folder))?;
        let statuses: HashMap<_, _> = listed.into_iter().collect();
        for (name, child, choice) in choose(path, statuses.keys().cloned().collect(), self.scope) {
            self.interrupt.check()?;
            match (choice, statuses[&name]) {
                (Choice::EmptyDirectory, _) => self.add(child, None),
                (Choice::Tablespace(oid), status) => self.tablespace(oid, child, status)?,
                (Choice::Entry, Some(status)) => self.entry(child, status)?,
                (Choice::Entry, None) => self.check_vanished(path, &name)?,
            }
        }
        Ok(())
    }

    fn entry(&mut self, path: Vec<u8>, status: Status) -> Result<()> {
        let name = as_path(&path).file_name().unwrap_or_default().as_bytes();
        // A socket looks like an empty file.
        if name.starts_with(b".s.PGSQL.") || self.copied_elsewhere.contains(as_path(&path)) {
            return Ok(());
        }
        self.add(path.clone(), Some(status));
        if status.is_directory { self.folder(&path) } else { Ok(()) }
    }

    /// A name that stays listed with nothing behind it is a link, perhaps to a volume that is not
    /// mounted. The server's own files vanish often, and are never worth a second listing.
    fn check_vanished(&self, folder: &[u8], name: &OsStr) -> Result<()> {
        let (folder, path) = (as_path(folder), as_path(folder).join(name));
        let is_doubtful =
            pgformat::relation::RelationFile::parse(path.as_os_str().as_bytes()).is_none();
        if !is_doubtful {
            return Ok(());
        }
        for _ in 0..DANGLING_TRIES {
            let listed = self.directory.list(folder).map_err(Error::file("list", folder))?;
            if !listed.iter().any(|(found, status)| found == name && status.is_none()) {
                return Ok(());
            }
            self.interrupt.sleep(DANGLING_PAUSE)?;
        }
        Err(Error::dangling(&path))
    }

    /// Other clusters may share the location, so only this one's folder is taken. One that is newer
    /// than `locations` is left to replay.
    fn tablespace(&mut self, oid: u32, link: Vec<u8>, status: Option<Status>) -> Result<()> {
        let Some(location) = self.locations.get(&oid).cloned() else { return Ok(()) };
        if location == as_path(&link) {
            self.inventory.has_tablespace_in_place = true;
            return status.map_or(Ok(()), |status| self.entry(link, status));
        }
        let ours = [&link[..], b"/", self.version_directory.as_bytes()].concat();
        for _ in 0..DANGLING_TRIES {
            if let Some(status) = self.directory.status(&ours)? {
                if location.is_relative() && self.scope == Scope::Backup {
                    return Err(Error::Unfit {
                        problem: format!("the link of tablespace {oid} is relative: {location:?}"),
                        hint: "make it absolute, or back up on the database host",
                    });
                }
                self.inventory.tablespaces.push((oid, location));
                self.add(link, None);
                return self.entry(ours, status);
            }
            if self.directory.tablespace_location(oid)?.is_none() {
                return Ok(());
            }
            self.interrupt.sleep(DANGLING_PAUSE)?;
        }
        Err(Error::dangling(as_path(&link)))
    }

    fn add(&mut self, path: Vec<u8>, status: Option<Status>) {
        let file = status.filter(|status| !status.is_directory);
        let mode = match file {
            None => self.directory_mode,
            // The server refuses a private key that its group can read.
            Some(_) if path.ends_with(b".key") => 0o600,
            Some(_) => self.directory_mode & 0o640,
        };
        self.inventory.items.push(Item {
            path,
            mode,
            size: file.map(|file| file.size),
            modified_unix_seconds: file.map_or(0, |file| file.modified_unix_seconds),
        });
    }
}
