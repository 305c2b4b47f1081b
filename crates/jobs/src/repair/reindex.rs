//! Remembers which indexes may have lost entries, and rebuilds them.
//!
//! An empty file in the repair folder names an index by its storage, or a table whose indexes have yet to be looked
//! up. REINDEX gives an index new storage, so the file becomes void whoever rebuilds the index.

use std::path::Path;

use cluster::{Catalog, Relation};
use integrity::{Checked, CheckedCluster, PendingIndex, ServerConnection};
use pgformat::relation::{Fork, RelFileLocator, RelationFile};
use quietio::{Result, Wait};

use super::files::{DataFiles, REPAIR_FOLDER};
use super::job::Job;
use super::{ForkReport, IndexReport};

const PREFIX: &str = "reindex-";

fn file_name(RelFileLocator { tablespace, database, number }: RelFileLocator) -> String {
    format!("{PREFIX}{tablespace}-{database}-{number}")
}

pub(super) fn mark(files: &DataFiles, storage: RelFileLocator) -> Result<()> {
    files.keep(file_name(storage).as_ref(), &[])
}

fn unmark(files: &DataFiles, storage: RelFileLocator) {
    files.discard(&files.directory.join(REPAIR_FOLDER).join(file_name(storage)));
}

fn marked(cluster: &CheckedCluster) -> Vec<RelFileLocator> {
    let parse = |name: &str| {
        let mut numbers = name.strip_prefix(PREFIX)?.split('-').map(|it| it.parse().ok());
        Some(RelFileLocator {
            tablespace: numbers.next()??,
            database: numbers.next()??,
            number: numbers.next()??,
        })
    };
    let names = cluster.directory().list(Path::new(REPAIR_FOLDER)).unwrap_or_default();
    let mut all = Vec::from_iter(names.iter().filter_map(|(name, _)| parse(name.to_str()?)));
    all.sort_by_key(|it| (it.database, it.number));
    all
}

/// The indexes that a marked relation stands for, and whether the catalogs are up to date. `None` if they cannot be
/// read.
fn indexes_of(
    cluster: &CheckedCluster,
    storage: RelFileLocator,
    catalog: &mut Catalog<'_>,
) -> Option<(Vec<Relation>, bool)> {
    if storage.database != 0 && catalog.databases()?.iter().all(|it| it.oid != storage.database) {
        return Some((Vec::new(), true));
    }
    let all = catalog.relations(storage.database)?;
    let is_current = all.is_from_server || cluster.has_current_catalogs();
    let Some(marked) = all.stored_in(storage) else {
        return is_current.then_some((Vec::new(), true));
    };
    let is_meant = |it: &&Relation| {
        it.kind == b'i'
            && (it.oid == marked.oid
                || all.owner_of(it).is_some_and(|table| table.oid == marked.oid))
    };
    Some((all.with_children(&[marked]).into_iter().filter(is_meant).cloned().collect(), is_current))
}

/// The selected indexes that an earlier repair has left to be rebuilt. No page shows that an index lacks entries.
pub(crate) fn pending(
    Checked { cluster, connection, selected, .. }: &mut Checked,
) -> Vec<PendingIndex> {
    let (mut catalog, mut pending) = (cluster.catalog(connection), Vec::new());
    let path_of = |storage| first_file(storage).path(&cluster.version_directory());
    for storage in marked(cluster).into_iter().filter(|&it| selected.includes(first_file(it))) {
        match indexes_of(cluster, storage, &mut catalog) {
            Some((indexes, _)) => pending.extend(indexes.iter().map(|index| PendingIndex {
                name: Some(index.qualified_name()),
                path: path_of(index.storage),
            })),
            None => pending.push(PendingIndex { name: None, path: path_of(storage) }),
        }
    }
    pending
}

fn first_file(relation: RelFileLocator) -> RelationFile {
    RelationFile { relation, fork: Fork::Main, segment: 0 }
}

/// Reports the marked indexes among the selected relations, and rebuilds them if the server is a running primary.
/// `forks` is what this repair has done.
pub(super) fn run(
    job: &Job<'_>,
    connection: &mut Option<ServerConnection>,
    forks: &[ForkReport],
) -> Result<Vec<IndexReport>> {
    let (Job { cluster, files, options, .. }, is_dry_run) = (job, job.options.dry_run);
    let storage_of =
        |fork: &ForkReport| RelationFile::parse(fork.path.as_bytes()).map(|file| file.relation);
    // An index that is built while rows are missing would let their keys be inserted again.
    let with_missing_rows = Vec::from_iter(
        forks.iter().filter(|it| it.refusals().next().is_some()).filter_map(storage_of),
    );
    let mut catalog = cluster.catalog(connection);
    let mut must_wait = Vec::new();
    for &storage in &with_missing_rows {
        let indexes = indexes_of(cluster, storage, &mut catalog).unwrap_or_default().0.into_iter();
        must_wait.extend(indexes.map(|it| it.storage).filter(|it| *it != storage));
    }
    // A dry run has marked nothing.
    let unmarked = forks.iter().filter(|it| is_dry_run && it.needs_reindex).filter_map(storage_of);
    let mut pending: Vec<(RelFileLocator, Option<Relation>)> = Vec::new();
    for storage in marked(cluster)
        .into_iter()
        .filter(|&it| job.selected.includes(first_file(it)))
        .chain(unmarked)
    {
        let Some((indexes, is_current)) = indexes_of(cluster, storage, &mut catalog) else {
            pending.push((storage, None));
            continue;
        };
        if is_current && !is_dry_run && indexes.iter().all(|it| it.storage != storage) {
            indexes.iter().try_for_each(|it| mark(files, it.storage))?;
            unmark(files, storage);
        }
        pending.extend(indexes.into_iter().map(|it| (it.storage, Some(it))));
    }
    pending.sort_by_key(|(storage, _)| *storage);
    pending.dedup_by_key(|(storage, _)| *storage);
    let databases = catalog.databases().unwrap_or_default().to_vec();
    let rebuild = |(storage, index): (RelFileLocator, Option<Relation>)| {
        let database = databases.iter().find(|it| {
            if storage.database == 0 { it.may_connect } else { it.oid == storage.database }
        });
        let rebuilt = match (connection.as_ref(), database, &index) {
            (Some(ServerConnection { server, .. }), Some(database), Some(index))
                if !is_dry_run && !job.is_standby && !must_wait.contains(&storage) =>
            {
                let _wait = Wait::begin(format!("REINDEX of {}", index.qualified_name()));
                Some(server.reindex(database, index.oid, options.lock_timeout))
            }
            _ => None,
        };
        if matches!(rebuilt, Some(Ok(_))) {
            unmark(files, storage);
        }
        let is_rebuilt = matches!(rebuilt, Some(Ok(true)));
        (!matches!(rebuilt, Some(Ok(false)))).then(|| IndexReport {
            database: database.map(cluster::Database::shown_name),
            statement: index.map(|it| it.statement("REINDEX INDEX")),
            path: files.path_of(first_file(storage)),
            is_rebuilt,
            error: rebuilt
                .and_then(std::result::Result::err)
                .map(|it| it.to_string().lines().next().unwrap_or_default().into()),
        })
    };
    Ok(pending.into_iter().filter_map(rebuild).collect())
}
