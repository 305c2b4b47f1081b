//! Rebuilds an index of a running primary.

use std::time::Duration;

use crate::client;
use crate::connection::SqlConnection;
use crate::error::attempt;
use crate::{Database, Result, Server};

const FEATURE_NOT_SUPPORTED: &str = "0A000";
/// The schema, the name and the OID of each index of the table that has the index `$1`, and whether it is valid.
const INDEXES: &str =
    "SELECT relnamespace::regnamespace, quote_ident(relname), indexrelid, indisvalid
    FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = (SELECT indrelid FROM pg_index WHERE indexrelid = $1::oid)
        AND (indexrelid = $1::oid OR relname ~ '_ccnew[0-9]*$')";

struct Index {
    quoted_name: String,
    oid: u32,
    is_valid: bool,
}

/// Lists the index `oid`, and the copies that REINDEX CONCURRENTLY has made of its table's indexes.
fn index_and_copies(connection: &mut SqlConnection, oid: u32) -> client::Result<Vec<Index>> {
    let rows = connection.query(INDEXES, &[&oid.to_string()])?;
    let index = |row: &client::Row| {
        let [schema, name] = [row.bytes(0)?, row.bytes(1)?].map(|it| connection.identifier(it));
        Ok(Index {
            quoted_name: format!("{schema}.{name}"),
            oid: row.parse(2)?,
            is_valid: row.flag(3)?,
        })
    };
    rows.iter().map(index).collect()
}

impl Server {
    /// Rebuilds the index `oid` without blocking writes. An index of a catalog or of an exclusion constraint cannot
    /// be rebuilt so, and its table is locked instead, if that is possible within `lock_timeout`.
    pub fn reindex(&self, database: &Database, oid: u32, lock_timeout: Duration) -> Result<()> {
        attempt("rebuild the index", || {
            let target = self.target.clone().with_database(&database.name);
            let connection = &mut SqlConnection::open(&target, &self.interrupt)?;
            let before = index_and_copies(connection, oid)?;
            let Some(Index { quoted_name, .. }) = before.iter().find(|it| it.oid == oid) else {
                return Ok(());
            };
            match connection.query(&format!("REINDEX INDEX CONCURRENTLY {quoted_name}"), &[]) {
                Err(client::Error::Refused { sqlstate, .. })
                    if sqlstate == FEATURE_NOT_SUPPORTED =>
                {
                    connection
                        .set(&[("lock_timeout", &lock_timeout.as_millis().max(1).to_string())])?;
                    connection.query(&format!("REINDEX INDEX {quoted_name}"), &[]).map(drop)
                }
                Err(error @ client::Error::Refused { .. }) => {
                    for copy in index_and_copies(connection, oid)? {
                        if !copy.is_valid && before.iter().all(|it| it.oid != copy.oid) {
                            let _ = connection.query(
                                &format!("DROP INDEX CONCURRENTLY {}", copy.quoted_name),
                                &[],
                            );
                        }
                    }
                    Err(error)
                }
                outcome => outcome.map(drop),
            }
        })
    }
}
