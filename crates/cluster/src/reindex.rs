//! Rebuilds an index of a running primary.

use std::time::Duration;

use crate::client;
use crate::connection::SqlConnection;
use crate::error::attempt;
use crate::{Database, Result, Server};

const FEATURE_NOT_SUPPORTED: &str = "0A000";
/// The schema, the name, the OID and the validity of the index `$1`, and of the copies that a REINDEX is building or has left.
const INDEXES: &str =
    "SELECT relnamespace::regnamespace, quote_ident(relname), indexrelid, indisvalid
    FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indexrelid = $1::oid OR relname ~ '_ccnew[0-9]*$' AND (indrelid, indkey) = (SELECT indrelid, indkey FROM pg_index WHERE indexrelid = $1::oid)";

struct Index {
    quoted_name: String,
    oid: u32,
    is_valid: bool,
}

/// Lists the index `oid`, and the copies that REINDEX CONCURRENTLY has made of it.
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
    /// be rebuilt so, and its table is locked instead, if that is possible within `lock_timeout`. Returns false if the index is
    /// invalid or gone, and so was left alone.
    pub fn reindex(&self, database: &Database, oid: u32, lock_timeout: Duration) -> Result<bool> {
        attempt("rebuild the index", || {
            let target = self.target.clone().with_database(&database.name);
            let connection = &mut SqlConnection::open(&target, &self.interrupt)?;
            let all = index_and_copies(connection, oid)?;
            // No query uses an invalid index, and a REINDEX would make it valid.
            let Some(Index { quoted_name, .. }) =
                all.iter().find(|it| it.oid == oid && it.is_valid)
            else {
                return Ok(false);
            };
            let mut outcome =
                connection.query(&format!("REINDEX INDEX CONCURRENTLY {quoted_name}"), &[]);
            if matches!(&outcome, Err(client::Error::Refused { sqlstate, .. }) if sqlstate == FEATURE_NOT_SUPPORTED)
            {
                connection
                    .set(&[("lock_timeout", &lock_timeout.as_millis().max(1).to_string())])?;
                outcome = connection.query(&format!("REINDEX INDEX {quoted_name}"), &[]);
            }
            // A successful REINDEX gives the index another OID.
            let left = if outcome.is_ok() {
                &all
            } else {
                &index_and_copies(connection, oid).unwrap_or_default()
            };
            // A REINDEX that failed, now or in an earlier repair, leaves its unfinished copy behind.
            for copy in left.iter().filter(|it| !it.is_valid) {
                let _ =
                    connection.query(&format!("DROP INDEX CONCURRENTLY {}", copy.quoted_name), &[]);
            }
            outcome.map(|_| true)
        })
    }
}
