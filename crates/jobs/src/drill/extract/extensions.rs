//! Refuses to extract tables whose rows an extension keeps elsewhere, since pg_dump would succeed without
//! those rows.

use cluster::{Database, Relation};
use quietio::{Error, Result};

use super::tables::{Tables, oid_array};
use crate::drill::server::TemporaryServer;

/// A subquery that returns a row for each object that belongs to an extension, with the extension's name.
const MEMBERS: &str = "(SELECT classid, objid, extname FROM pg_depend JOIN pg_extension ON pg_extension.oid = refobjid
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e') AS member";

/// Refuses to extract tables whose rows pg_dump may miss: tables of TimescaleDB or Citus, tables with an
/// access method other than heap, and tables that belong to an extension.
pub(super) fn refuse_known(
    server: &TemporaryServer<'_>,
    database: &Database,
    tables: &Tables,
) -> Result<()> {
    let oids = tables.oid_array();
    // In a schema or database, pg_dump treats an extension's tables as the extension has asked.
    let mut named = tables.relations.with_children(&Vec::from_iter(&tables.named));
    named.retain(|it| b"rpf".contains(&it.kind));
    let named = oid_array(named.iter().map(|it| it.oid));
    // `pgquiet extract` refuses to dump a TimescaleDB hypertable or any of its chunks (its inheritance
    // children), since TimescaleDB may have compressed a chunk's rows into another table.
    let script = format!(
        r"SELECT to_regclass('_timescaledb_catalog.hypertable') IS NOT NULL AS has_timescaledb,
            to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL AS has_citus \gset
        \if :has_timescaledb
            SELECT json_build_array(class.oid::bigint, 'is part of a TimescaleDB hypertable, whose rows may be in other tables')
            FROM pg_class AS class LEFT JOIN pg_inherits ON inhrelid = class.oid JOIN _timescaledb_catalog.hypertable
                ON to_regclass(format('%I.%I', schema_name, table_name)) IN (class.oid, inhparent)
            WHERE class.oid = ANY ({oids});
        \endif
        \if :has_citus
            SELECT json_build_array(logicalrelid::bigint, 'is managed by Citus, which keeps its rows in shards')
            FROM pg_dist_partition WHERE logicalrelid = ANY ({oids});
        \endif
        SELECT json_build_array(class.oid::bigint, format('has the access method %s, which may keep its rows elsewhere', amname))
        FROM pg_class AS class JOIN pg_am ON pg_am.oid = relam
        WHERE class.oid = ANY ({oids}) AND relkind = 'r' AND amhandler <> 'heap_tableam_handler'::regproc;
        SELECT json_build_array(objid::bigint, 'belongs to an extension, so pg_dump leaves out some or all of its rows')
        FROM {MEMBERS} WHERE classid = 'pg_class'::regclass AND objid = ANY ({named});"
    );
    refuse_first(server.query_json(database, &script)?, &tables.all)
}

/// The tables that `pgquiet extract` is to dump from a backup and that are empty on disk, as are all their
/// partitions. Such a table may only look empty, because an extension keeps its rows elsewhere.
pub(super) struct EmptyTables {
    empty: Vec<Relation>,
    /// The OIDs of extensions' tables with a regclass column, in which an extension may list the tables that
    /// it manages. [`Self::refuse_managed`] reads these tables.
    pub extension_tables: Vec<u32>,
}

impl EmptyTables {
    /// Finds which of the tables to extract are empty on disk. The tables' files must have been restored.
    pub fn find(
        server: &TemporaryServer<'_>,
        database: &Database,
        tables: &Tables,
    ) -> Result<Self> {
        let sql = format!(
            "SELECT oid FROM unnest({}) AS oid WHERE pg_relation_size(oid) > 0",
            tables.oid_array()
        );
        let filled: Vec<u32> = server.query_json(database, &sql)?;
        let is_empty = |table: &&Relation| {
            !tables.relations.with_children(&[table]).iter().any(|part| filled.contains(&part.oid))
        };
        let empty: Vec<_> = tables.named.iter().filter(is_empty).cloned().collect();
        let mut extension_tables = Vec::new();
        if !empty.is_empty() {
            let sql = format!("SELECT attrelid {}", regclass_columns());
            extension_tables = server.query_json(database, &sql)?;
        }
        Ok(EmptyTables { empty, extension_tables })
    }

    /// Refuses to dump a table that is empty on disk if an extension refers to the table or has a trigger or
    /// rule on it. The extension may keep the rows elsewhere, where pg_dump would miss them.
    pub fn refuse_managed(&self, server: &TemporaryServer<'_>, database: &Database) -> Result<()> {
        if self.empty.is_empty() {
            return Ok(());
        }
        let oids = oid_array(self.empty.iter().map(|table| table.oid));
        let problem =
            "'has no rows of its own, and the extension ' || extname || ' may keep them elsewhere'";
        let script = format!(
            r"WITH uses(relation, classid, objid) AS (
                SELECT tgrelid, 'pg_proc'::regclass::oid, tgfoid FROM pg_trigger
                UNION ALL SELECT ev_class, refclassid, refobjid FROM pg_rewrite
                    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
            )
            SELECT json_build_array(relation::bigint, {problem}) FROM uses JOIN {MEMBERS} USING (classid, objid)
            WHERE relation = ANY ({oids});
            SELECT json_build_array(objid::bigint, {problem}) FROM pg_depend JOIN pg_extension ON pg_extension.oid = refobjid
            WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_extension'::regclass AND objid = ANY ({oids});
            SELECT format('SELECT json_build_array(%1$I::bigint, %2$L) FROM %3$s WHERE %1$I = ANY (%4$L::oid[])',
                attname, {problem}, attrelid::regclass, {oids}) {} \gexec",
            regclass_columns()
        );
        refuse_first(server.query_json(database, &script)?, &self.empty)
    }
}

/// Returns the FROM and WHERE clauses that find the regclass columns of extensions' own tables.
fn regclass_columns() -> String {
    format!(
        "FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
            JOIN {MEMBERS} ON classid = 'pg_class'::regclass AND objid = attrelid
        WHERE atttypid = 'regclass'::regtype AND relkind = 'r'"
    )
}

/// Fails with the first of `problems`, which are reasons why a table cannot be extracted. Each has the OID of
/// one of `tables`, and the error message's text after that table's name.
fn refuse_first(problems: Vec<(u32, String)>, tables: &[Relation]) -> Result<()> {
    let first = problems.iter().find_map(|(oid, problem)| {
        Some(format!("{} {problem}", tables.iter().find(|it| it.oid == *oid)?.qualified_name()))
    });
    let hint = "recover the cluster with `pgquiet restore`, load the extension that manages the table, and copy the table's rows out";
    first.map_or(Ok(()), |problem| Err(Error::refused(problem, hint)))
}
