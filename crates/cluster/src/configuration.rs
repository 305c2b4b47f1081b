//! Gathers configuration that a plain copy of the data directory would lack or be misled by.
//!
//! Debian keeps it outside the directory, and a `data_directory` line would make a restored server
//! run on the source's files. Such a file is replaced by a version that stands alone, and the
//! originals are kept beside it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use pgformat::config::{Files, Syntax, make_portable};

use crate::{DataDirectory, Error, Locations, Result};

/// The folder, in a restored directory, that holds the originals under their full paths.
pub const SOURCE_CONFIGURATION: &str = "pgquiet_source_configuration";

#[derive(Default)]
pub struct Configuration {
    /// By path in the restored directory. These take the place of any file of the same path.
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    pub warnings: Vec<String>,
}

/// Reads the server's paths, where the data directory may be mounted elsewhere for us.
struct ServerFiles<'a> {
    server_directory: &'a Path,
    local_directory: &'a Path,
    read: BTreeMap<PathBuf, Vec<u8>>,
}

impl ServerFiles<'_> {
    fn local(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.server_directory)
            .map_or_else(|_| path.to_owned(), |inside| self.local_directory.join(inside))
    }
}

impl Files for ServerFiles<'_> {
    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = fs::read(self.local(path))?;
        let below_root: PathBuf =
            path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        self.read.insert(Path::new(SOURCE_CONFIGURATION).join(below_root), bytes.clone());
        Ok(bytes)
    }

    fn list(&mut self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.local(directory))?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries
            .iter()
            .filter(|entry| !entry.path().is_dir())
            .map(|entry| entry.file_name().into())
            .collect())
    }
}

impl Configuration {
    pub fn gather(locations: &Locations, directory: &DataDirectory) -> Result<Self> {
        let server_directory = &locations.data_directory;
        let automatic = server_directory.join("postgresql.auto.conf");
        let mut configuration = Configuration::default();
        for (source, name, syntax, server_needs_it) in [
            (&locations.config_file, "postgresql.conf", Syntax::Settings, true),
            (&automatic, "postgresql.auto.conf", Syntax::Settings, false),
            (&locations.hba_file, "pg_hba.conf", Syntax::Authentication, true),
            (&locations.ident_file, "pg_ident.conf", Syntax::Authentication, false),
        ] {
            let mut files = ServerFiles {
                server_directory,
                local_directory: &directory.path,
                read: BTreeMap::new(),
            };
            let local = files.local(source);
            match fs::File::open(&local) {
                // The data matters more than a file that can be written again.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let warning = format!(
                        "{source:?} does not exist here, so a restored server will need a {name}"
                    );
                    configuration.warnings.extend(server_needs_it.then_some(warning));
                    continue;
                }
                opened => opened.map_err(Error::file("read", &local))?,
            };
            let portable = make_portable(&mut files, source, syntax, server_directory)?;
            configuration.warnings.extend(portable.warnings);
            if !(portable.self_contained && *source == server_directory.join(name)) {
                configuration.files.insert(name.into(), portable.text);
                configuration.files.append(&mut files.read);
            }
        }
        Ok(configuration)
    }

    /// Whether a path of the data directory gives way to these files.
    pub fn replaces(&self, path: &[u8]) -> bool {
        let path = Path::new(OsStr::from_bytes(path));
        self.files.contains_key(path)
            || (!self.files.is_empty() && path.starts_with(SOURCE_CONFIGURATION))
    }
}
