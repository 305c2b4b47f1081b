//! Opens the cluster that is to be checked: its files, and a connection to its server if that is running.

use std::fs;
use std::path::{Path, PathBuf};

use cluster::backup::{Files, Kind, Range, SourceOptions};
use cluster::{
    DataDirectory, Directory, Extension, Inventory, Item, Postmaster, RemoteDirectory,
    RequiredPrivilege, Scope, Server,
};
use pgformat::control::{self, ControlFile};
use pgformat::relation::{self, RelationFile};
use pgformat::stray::stray_segments;
use pgformat::wal::history_file_name;
use pgformat::{Lsn, Major, RawPath, Timeline, page};
use quietio::{Error, Interrupt, Observer, Result};
use repo::{ClusterIdentity, Repository};

use crate::compare::{AncestorBackups, ObservedFiles};

const NEVER_STREAMED: &str = "`pgquiet check` should never read files through BASE_BACKUP";

/// Whether the checked cluster is running, and if not, how it stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterState {
    Primary,
    Standby,
    /// The cluster was shut down cleanly.
    Stopped,
    /// The cluster needs recovery: it crashed, or it is a restored backup that has not been started.
    Crashed,
}

pub struct CheckedCluster {
    pub files: Files,
    pub major: Major,
    /// The control file as it was before any page was read.
    pub control: ControlFile,
    pub control_bytes: Vec<u8>,
    pub state: ClusterState,
    /// The checked cluster's path or network address. Its standbys and other clones have the same system
    /// identifier, so only this address tells them apart.
    pub address: String,
    /// The server's `data_directory` setting, if a server is running and the role may read the setting.
    data_directory: Option<PathBuf>,
}

pub struct ServerConnection {
    pub server: Server,
    pub extension: Option<Extension>,
}

impl CheckedCluster {
    /// Opens the cluster that `options` names, and connects to its server if that is running.
    pub fn open(
        options: &SourceOptions,
        interrupt: &Interrupt,
        observer: &dyn Observer,
    ) -> Result<(Self, Option<ServerConnection>)> {
        let Some(path) = &options.data_directory else {
            let server = Server::connect(&options.target, interrupt).inspect_err(|_| {
                observer.note("to check a cluster that is stopped, give its data directory with -D")
            })?;
            return CheckedCluster::running(options, server, observer);
        };
        let major = major_of(path)?;
        let Some(postmaster) = Postmaster::of(path)? else {
            return CheckedCluster::stopped(options, path, major);
        };
        let mut failure = cluster::Error::OtherDirectory(path.clone());
        for target in [&postmaster.address(&options.target), &options.target] {
            match Server::connect(target, interrupt) {
                Ok(mut server) => {
                    if postmaster.is_of(&mut server, false)? {
                        return CheckedCluster::running(options, server, observer);
                    }
                }
                Err(error) if matches!(failure, cluster::Error::OtherDirectory(_)) => {
                    failure = error
                }
                Err(_) => {}
            }
        }
        interrupt.check()?;
        if postmaster.is_alive() {
            return Err(failure.into());
        }
        CheckedCluster::stopped(options, path, major)
    }

    fn stopped(
        options: &SourceOptions,
        path: &Path,
        major: Major,
    ) -> Result<(Self, Option<ServerConnection>)> {
        let mut cluster =
            CheckedCluster::new(local_files(options, path)?, major, ClusterState::Crashed)?;
        if control::clean_shutdown_lsn(&cluster.control_bytes).is_some()
            && !path.join("backup_label").exists()
        {
            cluster.state = ClusterState::Stopped;
        }
        Ok((cluster, None))
    }

    fn running(
        options: &SourceOptions,
        mut server: Server,
        observer: &dyn Observer,
    ) -> Result<(Self, Option<ServerConnection>)> {
        let privileges = server.privileges()?;
        let server_path =
            privileges.require(&[RequiredPrivilege::Settings]).ok().map(|()| server.locations());
        let server_path = server_path.transpose()?.map(|locations| locations.data_directory);
        let local_path = match (&options.data_directory, &server_path) {
            (Some(given), _) => Some(given),
            (None, Some(path))
                if options.kind != Some(Kind::Sql) && is_local_directory_of(path, &mut server)? =>
            {
                Some(path)
            }
            _ => None,
        };
        let mut needs = vec![
            RequiredPrivilege::Activity,
            RequiredPrivilege::WalPosition,
            RequiredPrivilege::Writes,
        ];
        needs.extend(match (local_path, options.kind) {
            (Some(_), _) => None,
            (None, Some(Kind::Local)) => Some(RequiredPrivilege::Settings),
            (None, _) => Some(RequiredPrivilege::ReadFiles),
        });
        privileges.require(&needs)?;
        let extension = server.extension(observer)?;
        let files = match local_path {
            Some(path) => local_files(options, path)?,
            None if options.kind == Some(Kind::Local) => {
                return Err(cluster::Error::OtherDirectory(server_path.unwrap_or_default()).into());
            }
            None => {
                let (role, count) = (&privileges.role, options.connections);
                let directory =
                    RemoteDirectory::open(&mut server, role, extension.as_ref(), count, observer)?;
                Files::Sql(directory)
            }
        };
        let state = if server.standby { ClusterState::Standby } else { ClusterState::Primary };
        let mut cluster = CheckedCluster::new(files, server.major, state)?;
        if let Some(path) = local_path
            && let consequence = "the data directory is recognized only by its postmaster.pid"
            && cluster::unless_denied(server.system_identifier(), consequence, observer)?
                .is_some_and(|identifier| identifier != cluster.control.system_identifier)
        {
            return Err(cluster::Error::OtherDirectory(path.clone()).into());
        }
        if local_path.is_none() {
            let settings = server.connection_settings().into_iter();
            let address =
                settings.filter(|(keyword, _)| ["host", "hostaddr", "port"].contains(&&**keyword));
            cluster.address = format!("{:?}", address.collect::<Vec<_>>());
        }
        cluster.data_directory = server_path;
        Ok((cluster, Some(ServerConnection { server, extension })))
    }

    fn new(files: Files, major: Major, state: ClusterState) -> Result<Self> {
        let directory = files.directory().expect(NEVER_STREAMED);
        let (control_bytes, control) = directory.control_file(major)?;
        let address = match &files {
            Files::Local(directory, _) => format!("{:?}", directory.path.canonicalize().ok()),
            _ => String::new(),
        };
        Ok(CheckedCluster {
            files,
            major,
            control,
            control_bytes,
            state,
            address,
            data_directory: None,
        })
    }

    pub fn directory(&self) -> &dyn Directory {
        self.files.directory().expect(NEVER_STREAMED)
    }

    /// The data directory's path, if the files are read on this host.
    pub fn local_directory(&self) -> Option<&Path> {
        let Files::Local(directory, _) = &self.files else { return None };
        Some(&directory.path)
    }

    /// The repository's backups, as seen from this cluster on `timeline`.
    pub fn ancestor_backups<'a>(
        &self,
        repository: &'a Repository,
        timeline: Timeline,
    ) -> Result<AncestorBackups<'a>> {
        let history =
            self.directory().read(&Path::new("pg_wal").join(history_file_name(timeline))).ok();
        let identity = ClusterIdentity::new(self.major, &self.control);
        AncestorBackups::of(repository, &identity, timeline, history.as_deref())
    }

    pub fn kind(&self) -> Kind {
        if matches!(self.files, Files::Local(..)) { Kind::Local } else { Kind::Sql }
    }

    /// A new reader of the system catalogs, which has no cached results.
    pub fn catalog<'a>(
        &'a self,
        connection: &'a mut Option<ServerConnection>,
    ) -> cluster::Catalog<'a> {
        let server = connection.as_mut().map(|connection| &mut connection.server);
        cluster::Catalog::new(server, Some((self.directory(), self.major, self.control)))
    }

    pub fn version_directory(&self) -> String {
        relation::tablespace_version_directory(self.major, self.control.catalog_version)
    }

    /// Lists the cluster's relation files, without the stray files that only look like segments.
    pub fn list(&self, interrupt: &Interrupt) -> Result<Inventory> {
        let (version, scope) = (self.version_directory(), Scope::Relations);
        let mut inventory = match &self.files {
            Files::Local(directory, _) => {
                Inventory::take(directory, &version, scope, None, interrupt)?
            }
            Files::Sql(directory) => {
                let path = self.data_directory.as_deref();
                Inventory::take_remotely(directory, path, &version, scope, 0, None, interrupt)?
            }
            Files::Stream(_) => unreachable!("{NEVER_STREAMED}"),
        };
        let in_pages = |item: &Item| {
            RelationFile::parse(&item.path)
                .zip(Some(item.size? / u64::from(self.control.block_size)))
        };
        let Inventory { items, warnings, .. } = &mut inventory;
        let strays = stray_segments(items.iter().filter_map(in_pages), self.control.segment_blocks);
        let is_stray = |item: &mut Item| in_pages(item).is_some_and(|it| strays.contains(&it.0));
        warnings.extend(items.extract_if(.., is_stray).map(|item| {
            let path = RawPath(item.path);
            format!("skipping {path:?}, whose number is too high for a segment of that relation")
        }));
        Ok(inventory)
    }

    pub(crate) fn begins_with_page_header(&self, path: &RawPath) -> Result<bool> {
        let mut bytes = [0; page::SizeOfPageHeaderData];
        let Some(file) = self.files.open(&path.0, bytes.len() as u64)? else { return Ok(false) };
        self.files.request(vec![Range::of(&file, 0, bytes.len())])?.read(&mut bytes, None)?;
        Ok(page::has_header(&bytes, self.control.block_size as usize))
    }

    /// Returns the size in pages of each relation file in `inventory`, the list of the cluster's files.
    pub fn observed_files_of(&self, inventory: &Inventory) -> ObservedFiles {
        let mut observed_files = ObservedFiles::default();
        for item in &inventory.items {
            if let Some((file, size)) = RelationFile::parse(&item.path).zip(item.size) {
                observed_files.add_file(file, size.div_ceil(self.control.block_size.into()));
            }
        }
        observed_files
    }

    /// Whether the catalog files on disk have every committed change. That is certain only after a primary's
    /// clean shutdown, since a standby can stop without writing out its buffers.
    pub fn has_current_catalogs(&self) -> bool {
        self.state == ClusterState::Stopped
            && !control::is_shut_down_in_recovery(&self.control_bytes)
    }

    /// Returns the current end of the WAL, or `None` if the cluster needs recovery. Fails if the server has
    /// started or stopped since the corruption check began, because the verdict on every page assumes that it
    /// has not.
    pub fn wal_end(
        &self,
        connection: &mut Option<ServerConnection>,
    ) -> Result<Option<(Timeline, Lsn)>> {
        if let Some(connection) = connection {
            return Ok(Some(connection.server.wal_end()?));
        }
        let is_started = |directory: &DataDirectory| {
            Postmaster::of(&directory.path).map(|found| found.is_some_and(|it| it.is_alive()))
        };
        if self.directory().control_file(self.major)?.0 != self.control_bytes
            || matches!(&self.files, Files::Local(directory, _) if is_started(directory)?)
        {
            return Err(Error::refused(
                "a server has started in the data directory during the check",
                "run the check again; if the server runs in a container, give its address with -h and -p",
            ));
        }
        let end = control::clean_shutdown_lsn(&self.control_bytes)
            .filter(|_| self.state == ClusterState::Stopped);
        Ok(end.map(|end| (self.control.timeline, end)))
    }
}

/// Reads the major version from a data directory's `PG_VERSION`.
fn major_of(path: &Path) -> Result<Major> {
    let file = path.join("PG_VERSION");
    let text = match fs::read_to_string(&file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            let hint = "give the directory that holds PG_VERSION, base and global";
            return Err(Error::refused(format!("{path:?} is not a data directory"), hint));
        }
        text => text.map_err(cluster::Error::file("read", &file))?,
    };
    text.trim().parse().map(Major).map_err(|_| {
        let problem =
            format!("{file:?} does not contain a PostgreSQL major version of 14 or later");
        Error::refused(problem, "check that PG_VERSION holds only a version, such as 17")
    })
}

/// Whether `path` on this host is the data directory of `server`. The path's existence is no proof, because
/// this host may have a standby at the same path.
fn is_local_directory_of(path: &Path, server: &mut Server) -> Result<bool> {
    let Ok(Some(postmaster)) = Postmaster::of(path) else { return Ok(false) };
    Ok(postmaster.is_of(server, true)?)
}

fn local_files(options: &SourceOptions, path: &Path) -> Result<Files> {
    Ok(Files::Local(DataDirectory::open(path)?, options.reader.clone()))
}
