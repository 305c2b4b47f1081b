//! Resolves the databases, relations and forks that the user selected to the files that a check reads.

use std::collections::HashSet;

use cluster::{Catalog, Database};
use pgformat::relation::{Fork, RelFileLocator, RelationFile};
use quietio::{Error, Result};

/// The databases, relations and forks to check, as the user named them. An empty list selects all.
#[derive(Debug, Default)]
pub struct Selection {
    pub databases: Vec<String>,
    pub relations: Vec<String>,
    pub forks: Vec<Fork>,
}

/// The databases, relations and forks that the user chose to check, resolved to OIDs and relfilenodes.
pub struct SelectedFiles {
    databases: HashSet<u32>,
    /// The RelFileLocators of the relations to check. `None` if the user named no relation.
    pub storage: Option<HashSet<RelFileLocator>>,
    forks: Vec<Fork>,
}

impl SelectedFiles {
    pub fn includes_database(&self, oid: u32) -> bool {
        self.databases.is_empty() || self.databases.contains(&oid)
    }

    pub fn includes(&self, file: RelationFile) -> bool {
        let is_wanted = match &self.storage {
            Some(storage) => storage.contains(&file.relation),
            None => self.includes_database(file.relation.database),
        };
        is_wanted && (self.forks.is_empty() || self.forks.contains(&file.fork))
    }
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.databases.is_empty() && self.relations.is_empty() && self.forks.is_empty()
    }

    /// Looks up the names of the databases and relations to check. If no database is named, relations are
    /// looked up in the connection's database, or in every database if there is no connection.
    pub(crate) fn resolve(&self, catalog: &mut Catalog<'_>) -> Result<SelectedFiles> {
        let mut selected =
            SelectedFiles { databases: HashSet::new(), storage: None, forks: self.forks.clone() };
        if self.databases.is_empty() && self.relations.is_empty() {
            return Ok(selected);
        }
        let all = catalog.databases().ok_or_else(|| unreadable("the list of databases"))?.to_vec();
        let named = self.databases.iter().map(|name| database_named(name, &all));
        let mut databases = named.collect::<Result<Vec<_>>>()?;
        selected.databases = databases.iter().map(|database| database.oid).collect();
        if self.relations.is_empty() {
            return Ok(selected);
        }
        if databases.is_empty() {
            databases =
                all.iter().find(|it| it.is_current).map_or(all.iter().collect(), |it| vec![it]);
        }
        selected.storage = Some(self.storage_in(&databases, catalog)?);
        Ok(selected)
    }

    /// Returns the RelFileLocators of the relations that the user named, in `databases`, with those of their
    /// indexes, TOAST tables and partitions.
    fn storage_in(
        &self,
        databases: &[&Database],
        catalog: &mut Catalog<'_>,
    ) -> Result<HashSet<RelFileLocator>> {
        let (mut storage, mut is_found) = (HashSet::new(), vec![false; self.relations.len()]);
        for database in databases {
            let place = format!("database {:?}", database.shown_name());
            let relations = catalog.relations(database.oid);
            let relations =
                relations.ok_or_else(|| unreadable(&format!("the catalog of {place}")))?;
            for (name, is_found) in self.relations.iter().zip(&mut is_found) {
                match relations.named(name)[..] {
                    [] => {}
                    [only] => {
                        let parts =
                            relations.with_children(&[only]).into_iter().map(|part| part.storage);
                        let parts: Vec<_> = parts.filter(|storage| storage.number != 0).collect();
                        *is_found |= !parts.is_empty();
                        storage.extend(parts);
                    }
                    ref several => {
                        let names: Vec<_> = several.iter().map(|it| it.qualified_name()).collect();
                        let problem = format!(
                            "relation name {name:?} is ambiguous in {place}: it may be any of {names:?}"
                        );
                        return Err(Error::refused(problem, "qualify the name with its schema"));
                    }
                }
            }
        }
        let Some(missing) = is_found.iter().position(|is_found| !is_found) else {
            return Ok(storage);
        };
        let name = &self.relations[missing];
        let names: Vec<_> = databases.iter().map(|database| database.shown_name()).collect();
        let problem =
            format!("no table or index with pages is called {name:?} in the databases {names:?}");
        Err(Error::refused(problem, "name the relation's database with --database"))
    }
}

fn database_named<'a>(name: &str, all: &'a [Database]) -> Result<&'a Database> {
    let hint = r"psql's \l lists the databases; names are case-sensitive";
    let found = Database::find(all, name);
    found.ok_or_else(|| Error::refused(format!("there is no database {name:?}"), hint))
}

fn unreadable(what: &str) -> Error {
    let hint = "check the whole cluster, without --database and --relation";
    Error::refused(format!("{what} cannot be read"), hint)
}
