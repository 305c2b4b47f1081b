//! The result of a check, with the names of the damaged relations and advice on each.

use std::path::PathBuf;

use cluster::{Catalog, Relation};
use repo::BackupId;

use crate::advice::{Advice, FileOwner};
use crate::{BadRange, ClusterState, Comparison, PageCounts};

pub struct Report {
    pub state: ClusterState,
    /// The data directory, if its files were read on this host.
    pub data_directory: Option<PathBuf>,
    /// The host and port of the checked server, if it is a standby.
    pub standby_address: Option<[String; 2]>,
    /// Whether the files were read from the local filesystem or through SQL.
    pub source: cluster::backup::Kind,
    pub data_checksums: bool,
    pub used_extension: bool,
    /// The file of saved progress from which an interrupted check was resumed.
    pub resumed_from: Option<PathBuf>,
    /// The numbers of files and pages checked. For a resumed check, they include those checked before the
    /// interruption.
    pub counts: PageCounts,
    /// Whether the cluster was compared with a backup to find lost pages. `None` if no repository was given.
    pub comparison: Option<Comparison>,
    /// The backup that the cluster should have been compared with, if it is too damaged for that.
    pub unreadable_backup: Option<BackupId>,
    /// The ranges of bad pages that were found, sorted by database, file and block.
    pub findings: Vec<Finding>,
    /// Left for the caller to fill in, since only `repair` knows of such indexes.
    pub pending_indexes: Vec<PendingIndex>,
}

/// An index that may have lost entries while a page of its table was missing, and has not been rebuilt since.
#[derive(serde::Serialize)]
pub struct PendingIndex {
    /// `None` if the catalogs cannot be read. The file may then be the table's.
    #[serde(rename = "index")]
    pub name: Option<String>,
    #[serde(rename = "file")]
    pub path: String,
}

impl Report {
    /// Whether every page is good, and nothing kept the check from looking for lost pages.
    pub fn has_passed(&self) -> bool {
        self.findings.is_empty()
            && self.pending_indexes.is_empty()
            && self.unreadable_backup.is_none()
    }

    /// Whether there is anything for `repair` to do.
    pub fn has_damage(&self) -> bool {
        self.corrupt_pages() > 0 || !self.pending_indexes.is_empty()
    }

    pub fn corrupt_pages(&self) -> u64 {
        self.pages_where(|bad_range| bad_range.inconclusive.is_none())
    }

    /// The number of pages that look bad but are not proven to be corrupt.
    pub fn unverified_pages(&self) -> u64 {
        self.pages_where(|bad_range| bad_range.inconclusive.is_some())
    }

    fn pages_where(&self, counts: impl Fn(&BadRange) -> bool) -> u64 {
        let bad_ranges = self.findings.iter().map(|finding| &finding.bad_range);
        bad_ranges.filter(|it| counts(it)).map(|it| u64::from(it.pages)).sum()
    }
}

/// A range of bad pages, with the relation that it belongs to and what to do about it.
pub struct Finding {
    pub bad_range: BadRange,
    /// The name of the database with the bad pages, or `None` for a shared catalog. The database, the
    /// relation and the table are also `None` if the catalogs cannot be read or lack the object.
    pub database: Option<String>,
    pub relation: Option<Relation>,
    /// If the relation is an index or a TOAST table, the table that it belongs to.
    pub table: Option<Relation>,
    /// The newest backup that holds an intact version of all the bad pages of this range.
    pub intact_in: Option<BackupId>,
    pub advice: Advice,
}

/// Adds the relation's name and repair advice to each of `bad_ranges`. If a repository was searched, `copies`
/// has for each range the newest backup with the pages intact.
pub(crate) fn describe(
    bad_ranges: Vec<BadRange>,
    copies: Option<Vec<Option<BackupId>>>,
    state: ClusterState,
    catalog: &mut Catalog<'_>,
) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    for (index, bad_range) in bad_ranges.into_iter().enumerate() {
        let storage = bad_range.file.relation;
        let (database, relations) =
            (catalog.database_name(storage.database), catalog.relations(storage.database));
        let relation = relations.and_then(|all| all.stored_in(storage));
        let table = match findings.last() {
            Some(last) if last.bad_range.file.relation == storage => last.table.clone(),
            _ => relations
                .zip(relation.filter(|it| b"it".contains(&it.kind)))
                .and_then(|(all, part)| all.owner_of(part))
                .cloned(),
        };
        let unlisted = if relations.is_some() { FileOwner::Orphan } else { FileOwner::Unknown };
        let owner = relation.map_or(unlisted, FileOwner::Known);
        let intact_in = copies.as_ref().map(|copies| copies[index]);
        let advice = Advice::on(&bad_range, owner, state, intact_in);
        let (relation, intact_in) = (relation.cloned(), intact_in.flatten());
        findings.push(Finding { bad_range, database, relation, table, intact_in, advice });
    }
    findings
}
