//! Dumps the large objects that the extracted tables refer to.
//!
//! The large objects go into a separate dump file, because DROP TABLE does not remove them and so the live
//! database usually still has them. Loading them together with the table would fail, or would overwrite their
//! newer contents.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};

use cluster::Database;
use quietio::Result;

use super::LargeObjects;
use super::dump::Dump;
use super::tables::{LARGE_OBJECT_RELATIONS, Tables, oid_array};
use crate::drill::server::TemporaryServer;

#[derive(Default)]
pub(super) struct ReferencedObjects {
    referenced: Vec<u32>,
    unreferenced: usize,
}

impl ReferencedObjects {
    pub fn find(
        server: &TemporaryServer<'_>,
        database: &Database,
        tables: &Tables,
    ) -> Result<Self> {
        let all = server.query_json(database, "SELECT oid FROM pg_largeobject_metadata")?;
        let (mut unseen, mut referenced) = (HashSet::<u32>::from_iter(all), Vec::new());
        if !unseen.is_empty() {
            let columns = server.output_of(database, &print_oid_columns(tables))?;
            for row in BufReader::new(columns).split(b'\n') {
                let row = row.map_err(|error| server.unreadable_output(error))?;
                let numbers = (row.split(|byte| !byte.is_ascii_digit()))
                    .filter_map(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
                referenced.extend(numbers.filter(|number| unseen.remove(number)));
            }
        }
        Ok(ReferencedObjects { referenced, unreferenced: unseen.len() })
    }

    /// Returns the OIDs of the catalog relations that must be restored before [`Self::dump_beside`] can dump
    /// the large objects.
    pub fn relations(&self) -> Vec<u32> {
        if self.referenced.is_empty() { Vec::new() } else { LARGE_OBJECT_RELATIONS.to_vec() }
    }

    pub fn dump_beside(
        self,
        tables: &Dump,
        server: &TemporaryServer<'_>,
        database: &Database,
    ) -> Result<LargeObjects> {
        let (dumped, left_out) = (self.referenced.len(), self.unreferenced);
        if dumped == 0 {
            return Ok(LargeObjects { output: None, dumped, left_out });
        }
        let dump = tables.begin_beside("large-objects")?;
        // pg_dump dumps all large objects or none, so those that the extracted tables do not refer to are
        // deleted from the temporary server.
        let forget = format!(
            "DELETE FROM pg_largeobject_metadata
            WHERE NOT EXISTS (SELECT FROM unnest({}) AS kept WHERE kept = oid)",
            oid_array(self.referenced)
        );
        server.output_of(database, &forget)?;
        dump.write(server, database, ["--data-only", "-b", "-T", "*.*"].map(OsStr::new))?;
        let output = Some(dump.path.as_path().into());
        dump.finish()?;
        Ok(LargeObjects { output, dumped, left_out })
    }
}

/// Returns a psql script that prints the values in the extracted tables that may be large object OIDs: each
/// column of type `oid`, or of a domain, array or composite type built on `oid`. The script uses COPY, since
/// a query would open the tables' indexes, which are not restored.
fn print_oid_columns(tables: &Tables) -> String {
    format!(
        r"WITH RECURSIVE parts(whole, part) AS (
            SELECT oid, typbasetype FROM pg_type UNION ALL SELECT oid, typelem FROM pg_type
            UNION ALL SELECT pg_type.oid, atttypid FROM pg_type JOIN pg_attribute ON attrelid = typrelid AND attnum > 0
        ), holders(type) AS (
            SELECT 'oid'::regtype::oid UNION SELECT whole FROM parts JOIN holders ON part = type
        )
        SELECT format('COPY %s (%s) TO STDOUT', attrelid::regclass, string_agg(quote_ident(attname), ', '))
        FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid JOIN holders ON type = atttypid
        WHERE attrelid = ANY ({}) AND relkind = 'r' AND relpersistence = 'p' AND attnum > 0 AND attgenerated = ''
        GROUP BY attrelid \gexec",
        tables.oid_array()
    )
}
