//! Looks up the requested schemas in the recovered server's catalogs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use cluster::Database;
use quietio::{Error, Result};

use super::tables::Name;
use crate::drill::server::TemporaryServer;

pub(super) struct Schema {
    pub name: String,
    /// A pattern for pg_dump that matches only this schema, in the database's encoding.
    pub pattern: OsString,
}

/// The names that a typed schema may stand for, the likelier first.
pub(super) fn readings(typed: &str) -> [String; 2] {
    let quoted = typed.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
    [typed.into(), quoted.map_or(typed.to_ascii_lowercase(), |it| it.replace("\"\"", "\""))]
}

pub(super) fn find(
    server: &TemporaryServer<'_>,
    database: &Database,
    typed: &[String],
) -> Result<Vec<Schema>> {
    if typed.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "SELECT to_json(encode(namesend(nspname), 'hex')) FROM pg_namespace";
    let all: Vec<Name> = server.query_json(database, sql)?;
    let look_up = |name: String| {
        let Name(bytes) = all.iter().find(|it| database.encoding.decode_name(&it.0) == name)?;
        let doubled = Vec::from_iter(bytes.split(|&byte| byte == b'"')).join(&b"\"\""[..]);
        Some(Schema { name, pattern: OsString::from_vec([b"\"", &*doubled, b"\""].concat()) })
    };
    let absent = |typed: &str| {
        let database = database.shown_name();
        Error::refused(
            format!("the database {database:?} has no schema {typed:?} at the recovery target"),
            "check --schema; if the schema was dropped, `pgquiet wal events` gives the recovery target just before its tables were",
        )
    };
    let find = |it: &String| readings(it).into_iter().find_map(look_up).ok_or_else(|| absent(it));
    typed.iter().map(find).collect()
}
