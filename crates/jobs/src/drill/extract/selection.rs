//! Decides which of a backup's files `pgquiet extract` restores, and which it leaves out.
//!
//! The requested database may have been made from another one during WAL replay, as by CREATE DATABASE, which
//! copies the files under the same relfilenodes. If the template's file were left out, the table would
//! silently read as empty. So a needed relfilenode is restored in the requested database and also in every
//! database that replay copies.

use std::collections::HashSet;

use cluster::{Catalog, Database, Directory};
use pgformat::relation::{RelFileLocator, RelationFile};

use super::Options;
use super::backup_files::BackupFiles;
use super::schemas::readings;
use super::tables::files_to_dump;

pub(super) struct FileSelection<'a> {
    backup: BackupFiles<'a>,
    /// The OIDs of the databases to restore files from. No relation of any other database is restored.
    databases: HashSet<u32>,
    /// The relfilenodes to restore in each of the databases that files are restored from.
    kept: HashSet<u32>,
    /// The relations that the backup's catalogs list, in the databases that are partly restored. Only these
    /// relations' files may be left out of those databases; a file that the catalogs do not list is always
    /// restored.
    known: HashSet<RelFileLocator>,
}

impl<'a> FileSelection<'a> {
    pub fn from_backup_catalogs(
        backup: BackupFiles<'a>,
        options: &Options,
        copied: &[u32],
    ) -> Self {
        let named = catalog(&backup).and_then(|mut catalog| {
            Some(Database::find(catalog.databases()?, &options.database)?.oid)
        });
        let (databases, kept, known) = Default::default();
        let mut selection = FileSelection { backup, databases, kept, known };
        for &database in named.iter().chain(copied) {
            selection.add_database(database, options);
        }
        selection
    }

    /// Selects for restoring the files that the dump needs from a database, and returns whether any
    /// of them was not selected before.
    pub fn add_database(&mut self, database: u32, options: &Options) -> bool {
        let omitted = self.omitted().count();
        if self.databases.insert(database)
            && !options.is_whole_database()
            && let Some(mut catalog) = catalog(&self.backup)
            && let Some(relations) = catalog.relations(database)
        {
            let named: Vec<_> = options.tables.iter().flat_map(|it| relations.named(it)).collect();
            let schemas = Vec::from_iter(options.schemas.iter().flat_map(|it| readings(it)));
            let in_schemas = relations.all().iter().filter(|it| schemas.contains(&it.schema));
            let parts = relations.with_children(&Vec::from_iter(in_schemas));
            self.kept.extend(parts.iter().map(|it| it.storage.number));
            self.kept.extend(files_to_dump(relations, &named));
            self.known.extend(relations.storage());
        }
        self.omitted().count() < omitted
    }

    /// Selects files for restoring by their relfilenodes, and returns whether any of them was not selected
    /// before.
    pub fn add_files(&mut self, numbers: &HashSet<u32>) -> bool {
        let omitted = self.omitted().count();
        self.kept.extend(numbers);
        self.omitted().count() < omitted
    }

    pub fn has_database(&self, database: u32) -> bool {
        database == 0 || self.databases.contains(&database)
    }

    pub fn leaves_out(&self, path: &[u8]) -> bool {
        RelationFile::parse(path).is_some_and(|file| self.omits(file.relation))
    }

    pub fn omitted_bytes(&self) -> u64 {
        self.omitted().sum()
    }

    /// Returns the size of each file that is not restored.
    fn omitted(&self) -> impl Iterator<Item = u64> {
        let sizes = self.backup.relation_sizes.iter();
        sizes.filter(|(file, _)| self.omits(file.relation)).map(|(_, size)| *size)
    }

    fn omits(&self, relation: RelFileLocator) -> bool {
        !self.has_database(relation.database)
            || (relation.database != 0
                && self.known.contains(&relation)
                && !self.kept.contains(&relation.number))
    }
}

fn catalog<'a>(backup: &'a BackupFiles<'_>) -> Option<Catalog<'a>> {
    let major = backup.reader.record.cluster.major;
    Some(Catalog::new(None, Some((backup, major, backup.control_file(major).ok()?.1))))
}
