//! The advice that the report gives for each range of bad pages.

use cluster::Relation;
use pgformat::relation::Fork;
use repo::BackupId;

use crate::{BadRange, ClusterState, InconclusiveReason};

#[derive(PartialEq)]
pub struct Advice {
    pub text: String,
    /// A statement that repairs the damage, to be run in the relation's database.
    pub sql: Option<String>,
}

/// The relation that a damaged file belongs to.
#[derive(Clone, Copy)]
pub(crate) enum FileOwner<'a> {
    Known(&'a Relation),
    /// The catalog lists no relation that is stored in the damaged file.
    Orphan,
    /// The database's catalog could not be read.
    Unknown,
}

impl Advice {
    /// Chooses the repair advice for a range of bad pages. `intact_in` is the newest backup that has those
    /// pages intact: `None` if no repository was searched, and `Some(None)` if no backup has them intact.
    pub(crate) fn on(
        bad_range: &BadRange,
        owner: FileOwner<'_>,
        state: ClusterState,
        intact_in: Option<Option<BackupId>>,
    ) -> Self {
        let text = match (bad_range.inconclusive, owner) {
            (Some(InconclusiveReason::Crashed), _) => {
                "Start the server, let it recover, and check again."
            }
            (Some(InconclusiveReason::OldCatalog), _) => {
                "Check again while the server runs, as a role that may connect to this database."
            }
            (Some(InconclusiveReason::Recovering), _) => {
                "Check again after the server's next checkpoint, which writes any page that recovery has repaired in memory."
            }
            (Some(InconclusiveReason::NoIdentity), _) => "Check again with --identity.",
            (Some(InconclusiveReason::TimelineChanged), _) => "Check again.",
            (Some(InconclusiveReason::NotLogged), _) => {
                "Check again. If the pages are still reported, REINDEX the index on the primary."
            }
            (
                Some(
                    InconclusiveReason::MissingWal
                    | InconclusiveReason::DamagedBackup
                    | InconclusiveReason::NoEarlierBackup,
                ),
                _,
            ) => {
                "Rows may be lost. Pin your backups, and test the table with `pg_amcheck --heapallindexed` or against `pgquiet extract`. \
                 If no row is missing, take a new backup of this server, with which later checks compare."
            }
            (Some(InconclusiveReason::Changing | InconclusiveReason::StalledWrite), _) => {
                "Check again, or install the pgquiet extension, which can block writes to a page while it is read."
            }
            (None, FileOwner::Orphan) => {
                "No committed relation has this file in the system catalogs. A crash may have left it behind, or the catalog may be damaged."
            }
            _ if state == ClusterState::Standby => {
                "Check the primary too, and do not promote this standby until `pgquiet repair` has rebuilt the pages."
            }
            (None, FileOwner::Known(relation)) => {
                return Advice::on_relation(relation, bad_range.file.fork, intact_in);
            }
            (None, FileOwner::Unknown) => return repair_advice(intact_in),
        };
        Advice { text: text.into(), sql: None }
    }

    fn on_relation(relation: &Relation, fork: Fork, intact_in: Option<Option<BackupId>>) -> Self {
        let (text, command) = match (relation.kind, fork) {
            (b'i', _) => ("The index can be rebuilt from its table.", "REINDEX INDEX"),
            (_, Fork::FreeSpace | Fork::Visibility) => (
                "No rows are lost: the server treats a bad page of a free space map or visibility map as empty.",
                "VACUUM (DISABLE_PAGE_SKIPPING)",
            ),
            (b'r', Fork::Init) => (
                "No rows are lost: the init fork is only the empty state that an unlogged table is reset to after a crash.",
                "VACUUM FULL",
            ),
            (b'm', _) => (
                "The materialized view can be refreshed from its query.",
                "REFRESH MATERIALIZED VIEW",
            ),
            _ => return repair_advice(intact_in),
        };
        Advice { text: text.into(), sql: Some(relation.statement(command)) }
    }
}

fn repair_advice(intact_in: Option<Option<BackupId>>) -> Advice {
    let source = match intact_in {
        Some(Some(id)) => format!("Keep backup {id} until `pgquiet repair` has rebuilt the pages."),
        Some(None) => "No backup in this repository has these pages intact, but `pgquiet repair` may find them in the WAL.".into(),
        None => "Keep your backups until `pgquiet repair` has rebuilt the pages.".into(),
    };
    let text = format!(
        "Rows may be lost. {source} Repair a running server before it stops: it may still have the pages in memory."
    );
    Advice { text, sql: None }
}
