//! Looks up the requested tables in the recovered server's catalogs.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use cluster::{Database, Relation, Relations};
use pgformat::catalog::FirstNormalObjectId;
use pgformat::relation::RelFileLocator;
use quietio::{Error, Result};
use serde::Deserialize;

use super::{Options, schemas};
use crate::drill::error;
use crate::drill::server::TemporaryServer;

const RELATIONS: &str = "SELECT json_build_array(class.oid::bigint, encode(namesend(nspname), 'hex'),
        encode(namesend(relname), 'hex'), ascii(relkind::text), coalesce(pg_relation_filenode(class.oid), 0)::bigint)
    FROM pg_class AS class JOIN pg_namespace AS schema ON schema.oid = relnamespace WHERE relpersistence <> 't'";

/// The schemas whose tables `pgquiet extract` always restores, because they hold catalogs that it queries:
/// PostgreSQL's and Citus's in pg_catalog, and TimescaleDB's in _timescaledb_catalog.
const CATALOG_SCHEMAS: [&str; 2] = ["pg_catalog", "_timescaledb_catalog"];

/// The OIDs of pg_largeobject and its index, which are restored only if the extracted tables refer to large
/// objects.
pub(super) const LARGE_OBJECT_RELATIONS: [u32; 2] = [2613, 2683];

pub(super) struct Tables {
    /// The requested tables, with their partitions and inheritance children.
    pub all: Vec<Relation>,
    /// The names of those whose rows no backup has, and that are dumped only as part of a schema or database.
    pub without_rows: Vec<String>,
    /// The tables that the user named.
    pub named: Vec<Relation>,
    /// All relations of the database.
    pub relations: Relations,
    /// The arguments that tell pg_dump what to dump, in the database's encoding.
    pub selectors: Vec<OsString>,
    /// The relfilenodes of all the relations that pg_dump will read.
    pub files: HashSet<u32>,
}

#[derive(Deserialize)]
pub(super) struct Name(#[serde(with = "hex")] pub Vec<u8>);

#[derive(Deserialize)]
struct DumpPattern {
    #[serde(with = "hex")]
    pattern: Vec<u8>,
    /// Why the table cannot be extracted, such as "is unlogged, so no backup has its rows". The error message
    /// puts the table's name before this text.
    obstacle: Option<String>,
}

impl Tables {
    pub fn find(
        server: &TemporaryServer<'_>,
        database: &Database,
        options: &Options,
    ) -> Result<Self> {
        let relations = query_relations(server, database)?;
        let schemas = schemas::find(server, database, &options.schemas)?;
        let named =
            options.tables.iter().map(|name| only_table(&relations, name, &database.shown_name()));
        let named = named.collect::<Result<Vec<_>>>()?;
        let is_in_schemas = |it: &Relation| {
            options.is_whole_database() || schemas.iter().any(|schema| schema.name == it.schema)
        };
        let in_schemas = Vec::from_iter(relations.all().iter().filter(|it| is_in_schemas(it)));
        let parts = relations.with_children(&in_schemas);
        // pg_dump reads an extension's table with a query, which opens its indexes.
        let mut files = files_to_dump(&relations, &named);
        files.extend(parts.iter().map(|it| it.storage.number));

        let is_table = |it: &&Relation| b"rpf".contains(&it.kind);
        let mut tables =
            Vec::from_iter(relations.with_children(&named).into_iter().filter(is_table));
        let of_named = HashSet::<u32>::from_iter(tables.iter().map(|it| it.oid));
        let is_other =
            |it: &&Relation| it.oid >= FirstNormalObjectId && !of_named.contains(&it.oid);
        tables.extend(parts.into_iter().filter(is_table).filter(is_other));
        let is_left_out = |it: &&&Relation| options.tables.is_empty() && !is_in_schemas(it);
        if let Some(child) = tables.iter().find(is_left_out) {
            return Err(Error::refused(
                format!(
                    "{} is a partition or child of a table in a requested schema, so the dump would lack its rows",
                    child.qualified_name()
                ),
                "name its schema too with --schema",
            ));
        }
        let sql = format!(
            r#"SELECT json_build_object('obstacle', CASE
                    WHEN relpersistence = 'u' AND relkind = 'r' THEN 'is unlogged, so no backup has its rows'
                    WHEN relkind = 'f' THEN 'is a foreign table, so no backup has its rows'
                    END, 'pattern', encode(convert_to(
                    format('"%s"."%s"', replace(nspname, '"', '""'), replace(relname, '"', '""')), getdatabaseencoding()), 'hex'))
                FROM unnest({}) WITH ORDINALITY AS wanted(oid, place) JOIN pg_class USING (oid)
                JOIN pg_namespace AS schema ON schema.oid = relnamespace ORDER BY place"#,
            oid_array(tables.iter().map(|table| table.oid))
        );
        let dumped = server.query_json::<DumpPattern>(database, &sql)?;
        let mut without_rows = Vec::new();
        for (table, dumped) in tables.iter().zip(&dumped) {
            let Some(obstacle) = &dumped.obstacle else { continue };
            if !of_named.contains(&table.oid) {
                without_rows.push(table.qualified_name());
                continue;
            }
            let problem = format!("{} {obstacle}", table.qualified_name());
            let hint = match named.iter().any(|it| it.oid == table.oid) {
                true => {
                    "`pgquiet restore` recovers only the definition of an unlogged or foreign table"
                }
                false => "name the other partitions with --table, or use `pgquiet restore`",
            };
            return Err(Error::refused(problem, hint));
        }
        let selectors: Vec<[OsString; 2]> = if options.tables.is_empty() {
            schemas.iter().map(|it| ["-n".into(), it.pattern.clone()]).collect()
        } else {
            // pg_dump ignores -n beside -t.
            let others = tables.iter().zip(dumped).filter(|(table, _)| !is_in_schemas(table));
            let others = others.map(|(_, it)| OsString::from_vec(it.pattern));
            let whole = schemas.iter().map(|it| [&it.pattern, OsStr::new("*")].join(".".as_ref()));
            others.chain(whole).map(|pattern| ["-t".into(), pattern]).collect()
        };
        Ok(Tables {
            all: tables.into_iter().cloned().collect(),
            without_rows,
            selectors: selectors.concat(),
            files,
            named: named.into_iter().cloned().collect(),
            relations,
        })
    }

    pub fn oid_array(&self) -> String {
        oid_array(self.all.iter().map(|table| table.oid))
    }

    /// Returns the relfilenodes of the relations with the given OIDs, and of their indexes, which any query
    /// on those relations opens.
    pub fn files_of(&self, oids: &[u32]) -> Vec<u32> {
        let relations_needed: Vec<_> =
            self.relations.all().iter().filter(|it| oids.contains(&it.oid)).collect();
        self.relations.with_children(&relations_needed).iter().map(|it| it.storage.number).collect()
    }
}

/// Returns the OIDs as an SQL constant of type oid[].
pub(super) fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    let oids: Vec<_> = oids.into_iter().map(|oid| oid.to_string()).collect();
    format!("'{{{}}}'::oid[]", oids.join(","))
}

/// Returns the relfilenodes that pg_dump reads: the tables with their partitions and TOAST tables, the
/// catalogs and the sequences. Of the tables' indexes, it reads only those of TOAST tables.
pub(super) fn files_to_dump(relations: &Relations, tables: &[&Relation]) -> HashSet<u32> {
    let has_catalogs = |schema: &str| CATALOG_SCHEMAS.contains(&schema);
    let is_catalog = |it: &Relation| {
        (it.oid < FirstNormalObjectId || has_catalogs(&it.schema))
            && !LARGE_OBJECT_RELATIONS.contains(&it.oid)
    };
    let mut relations_needed: Vec<_> =
        relations.all().iter().filter(|it| is_catalog(it) || it.kind == b'S').collect();
    relations_needed.extend(tables);
    let mut parts = relations.with_children(&relations_needed);
    parts.retain(|it| it.kind != b'i' || it.schema == "pg_toast" || has_catalogs(&it.schema));
    parts.iter().map(|it| it.storage.number).collect()
}

fn query_relations(server: &TemporaryServer<'_>, database: &Database) -> Result<Relations> {
    let relation = |(oid, Name(schema), Name(name), kind, number)| {
        let [schema, name] = [schema, name].map(|it| database.encoding.decode_name(&it));
        let storage = RelFileLocator { tablespace: 0, database: 0, number };
        Relation { oid, schema, name, kind, storage }
    };
    let all = server.query_json(database, RELATIONS)?.into_iter().map(relation);
    let parts = format!(
        "SELECT json_build_array(part::bigint, whole::bigint) FROM ({}) AS parts(part, whole)",
        cluster::CHILD_RELATIONS_QUERY
    );
    Relations::new(all.collect(), server.query_json(database, &parts)?, database.encoding)
        .ok_or_else(|| {
            let cause = "  pg_class has no row for pg_class";
            error::corrupt_data("the recovered catalogs are damaged", cause)
        })
}

fn only_table<'a>(relations: &'a Relations, typed: &str, database: &str) -> Result<&'a Relation> {
    let found = relations.named(typed);
    let tables: Vec<_> = found.iter().copied().filter(|it| b"rp".contains(&it.kind)).collect();
    match (&tables[..], found.first()) {
        (&[only], _) => Ok(only),
        ([], Some(other)) => {
            let name = other.qualified_name();
            let problem = format!("{name} is not a table, so a dump would have none of its rows");
            Err(Error::refused(
                problem,
                "give --table the tables that store the rows, such as a view's base tables",
            ))
        }
        ([], None) => Err(Error::refused(
            format!("the database {database:?} has no table {typed:?} at the recovery target"),
            "if the table was dropped, `pgquiet wal events` gives its name and the recovery target just before the drop",
        )),
        (several, _) => {
            let names: Vec<_> = several.iter().map(|it| it.qualified_name()).collect();
            let problem = format!("the table name {typed:?} may mean {}", names.join(" or "));
            Err(Error::refused(problem, "give the table's schema too"))
        }
    }
}
