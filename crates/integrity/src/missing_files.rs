//! Finds the relation files that should exist and do not. Without this search, a relation whose file is
//! missing would pass `pgquiet check`, because it has no pages to read.

use std::collections::BTreeSet;

use pgformat::RawPath;
use pgformat::relation::{Fork, RelationFile};
use quietio::{Interrupt, Result};

use crate::checked_cluster::{CheckedCluster, ServerConnection};
use crate::compare::ObservedFiles;
use crate::selection::SelectedFiles;
use crate::{BadRange, InconclusiveReason, Problem};

/// Returns an entry for each relation file that is selected for checking and is missing from the cluster.
///
/// To rule out a concurrent CREATE or DROP, a file is reported only if the catalog names its relation both
/// before and after the file was found missing. That suffices because PostgreSQL creates a file before the
/// CREATE commits, and removes it after the DROP commits.
pub(crate) fn find(
    cluster: &CheckedCluster,
    connection: &mut Option<ServerConnection>,
    selected: &SelectedFiles,
    observed_files: &ObservedFiles,
    interrupt: &Interrupt,
) -> Result<Vec<BadRange>> {
    let mut expected = expected_files(cluster, connection, selected, observed_files);
    let is_missing = |file: &RelationFile, observed_files: &ObservedFiles| {
        selected.includes(*file)
            && !observed_files.has(*file)
            && !observed_files.is_unlogged(file.relation)
    };
    expected.retain(|file| is_missing(file, observed_files));
    if expected.is_empty() {
        return Ok(Vec::new());
    }
    let listed_again = cluster.observed_files_of(&cluster.list(interrupt)?);
    let mut catalog = cluster.catalog(connection);
    let mut expected: Vec<_> =
        expected.into_iter().filter(|file| is_missing(file, &listed_again)).collect();
    expected.sort_by_key(|file| file.relation.database);
    let confirm = |file: RelationFile| {
        let relations = catalog.relations(file.relation.database)?;
        // A standby has no file for an unlogged index until the index's build ends.
        relations.state_of(relations.stored_in(file.relation)?).filter(|state| state.is_ready)?;
        let is_current = relations.is_from_server || cluster.has_current_catalogs();
        (is_current || selected.storage.is_some()).then(|| BadRange {
            inconclusive: (!is_current).then_some(InconclusiveReason::OldCatalog),
            ..vanished(cluster, file)
        })
    };
    Ok(expected.into_iter().filter_map(confirm).collect())
}

/// Returns the relation files that must exist in the cluster: the first segment of each relation's main fork,
/// and segment N-1 wherever segment N has pages.
fn expected_files(
    cluster: &CheckedCluster,
    connection: &mut Option<ServerConnection>,
    selected: &SelectedFiles,
    observed_files: &ObservedFiles,
) -> BTreeSet<RelationFile> {
    let mut storage: Vec<_> = selected.storage.iter().flatten().copied().collect();
    if selected.storage.is_none() {
        let mut catalog = cluster.catalog(connection);
        let databases = catalog.databases().unwrap_or_default().to_vec();
        for database in databases.iter().filter(|it| selected.includes_database(it.oid)) {
            storage.extend(catalog.relations(database.oid).iter().flat_map(|all| all.storage()));
        }
    }
    let first_segment = |relation| RelationFile { relation, fork: Fork::Main, segment: 0 };
    let previous_segment = |file: RelationFile| {
        file.segment.checked_sub(1).map(|segment| RelationFile { segment, ..file })
    };
    let earlier_segments = observed_files.files_with_pages().filter_map(previous_segment);
    storage.into_iter().map(first_segment).chain(earlier_segments).collect()
}

fn vanished(cluster: &CheckedCluster, file: RelationFile) -> BadRange {
    let path = RawPath(file.path(&cluster.version_directory()).into());
    let block = file.segment.saturating_mul(cluster.control.segment_blocks);
    BadRange::new(&path, file, (block, block), Problem::Vanished)
}
