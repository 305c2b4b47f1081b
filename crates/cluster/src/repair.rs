//! The session in which the pgquiet extension puts rebuilt pages into a running server.

use std::time::Duration;

use pgformat::{Lsn, Timeline};

use crate::catalog::ask_databases;
use crate::client;
use crate::connection::SqlConnection;
use crate::error::attempt;
use crate::{Error, Result, Server};

const LOCK_NOT_AVAILABLE: &str = "55P03";
const DEADLOCK_DETECTED: &str = "40P01";
/// How long the server keeps a relation locked for a client that has stopped sending.
const IDLE_TIMEOUT: &str = "60s";
/// How long the lock is held for a process that does not close its files. It still closes them when it can.
const BARRIER_TIMEOUT: &str = "10s";

pub struct RepairSession {
    connection: SqlConnection,
    /// The extension's schema, quoted for SQL.
    schema: String,
}

/// A transaction during which one relation does not change: a primary holds AccessExclusiveLock on it, and a
/// standby has paused replay. Dropping this ends the transaction.
pub struct RepairLock<'a> {
    session: &'a mut RepairSession,
    pub timeline: Timeline,
    /// The end of the flushed or replayed WAL, which includes every change to the relation.
    pub lsn: Lsn,
}

/// Where the server took a block's good page from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PageRepair {
    /// The page on disk was not damaged.
    Intact,
    FromBuffers,
    /// The server took the page that it was given.
    Replaced,
    /// The page is damaged, and the server was given none.
    StillDamaged,
}

/// Returns the schema of the extension in the connected database, and whether its version can repair pages.
fn find_extension(connection: &mut SqlConnection) -> client::Result<Option<(String, bool)>> {
    let sql = "SELECT extnamespace::regnamespace, extversion <> '1.0' FROM pg_extension WHERE extname = 'pgquiet'";
    let Some(row) = connection.query(sql, &[])?.pop() else { return Ok(None) };
    Ok(Some((connection.identifier(row.bytes(0)?), row.flag(1)?)))
}

fn array<T: ToString>(elements: impl Iterator<Item = T>) -> String {
    format!("{{{}}}", Vec::from_iter(elements.map(|it| it.to_string())).join(","))
}

fn applied_wal_end(connection: &mut SqlConnection) -> Result<Lsn> {
    let sql = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";
    attempt("ask where the WAL ends", || connection.row(sql, &[])?.parse(0))
}

impl Server {
    /// Returns the end of the WAL that a primary has flushed, or that a standby has replayed.
    pub fn applied_wal_end(&mut self) -> Result<Lsn> {
        applied_wal_end(&mut self.connection)
    }

    /// Opens a session in any database that has the extension. It can repair the pages of all databases.
    pub fn repair_session(&mut self) -> Result<RepairSession> {
        self.require_own_session()?;
        let mut others = ask_databases(&mut self.connection).unwrap_or_default();
        others.retain(|it| it.may_connect && !it.is_current);
        let others = others.iter().map(|it| self.target.clone().with_database(&it.name));
        let mut hint = "run CREATE EXTENSION pgquiet in any database of the primary, which needs no restart; or stop the server and run the repair again with -D";
        for target in [self.target.clone()].into_iter().chain(others) {
            // A database that cannot be queried may be the damaged one.
            let Ok(mut connection) = SqlConnection::open(&target, &self.interrupt) else {
                continue;
            };
            match find_extension(&mut connection) {
                Ok(Some((schema, true))) => {
                    let sql = format!("SELECT {schema}.pgquiet_flush_page('global/1', 0)");
                    attempt("use the pgquiet extension", || connection.query(&sql, &[]))?;
                    return Ok(RepairSession { connection, schema });
                }
                Ok(Some(_)) => {
                    hint = "install the extension's new files, and run ALTER EXTENSION pgquiet UPDATE on the primary"
                }
                _ => {}
            }
        }
        self.interrupt.check()?;
        let problem = "a running server is repaired through version 1.1 of the pgquiet extension, which no database has";
        Err(Error::Unfit { problem: problem.into(), hint })
    }
}

impl RepairSession {
    /// As [`Server::applied_wal_end`].
    pub fn applied_wal_end(&mut self) -> Result<Lsn> {
        applied_wal_end(&mut self.connection)
    }

    /// Stops all changes to the relation with the OID `relation`, whose fork is in the file `path`. Returns `None`
    /// if that takes longer than `timeout`.
    pub fn lock(
        &mut self,
        path: &str,
        relation: u32,
        timeout: Duration,
    ) -> Result<Option<RepairLock<'_>>> {
        let mut lock = RepairLock { session: self, timeline: Timeline(0), lsn: Lsn(0) };
        let RepairSession { connection, schema } = &mut *lock.session;
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}'",
            timeout.as_millis().max(1)
        );
        let sql = format!("SELECT timeline, lsn FROM {schema}.pgquiet_begin_repair($1, $2::oid)");
        let locked = attempt("lock the damaged relation", || {
            connection.query(&begin, &[])?;
            let row = connection.row(&sql, &[path, &relation.to_string()])?;
            Ok((Timeline(row.parse(0)?), row.parse(1)?))
        });
        match locked {
            Err(error)
                if matches!(error.sqlstate(), Some(LOCK_NOT_AVAILABLE | DEADLOCK_DETECTED)) =>
            {
                return Ok(None);
            }
            locked => (lock.timeline, lock.lsn) = locked?,
        }
        Ok(Some(lock))
    }

    /// Has the server write out these blocks of the fork that is in the file `path`.
    pub fn flush(&mut self, path: &str, blocks: impl Iterator<Item = u32>) -> Result<()> {
        let sql = format!(
            "SELECT count({}.pgquiet_flush_page($1, block)) FROM unnest($2::bigint[]) AS block",
            self.schema
        );
        attempt("write the repaired pages", || self.connection.query(&sql, &[path, &array(blocks)]))
            .map(drop)
    }
}

impl RepairLock<'_> {
    /// Whether any of these transactions or subtransactions is still open. They must not be older than the
    /// relation's `relfrozenxid`.
    pub fn is_any_open(&mut self, xids: impl Iterator<Item = u32>) -> Result<bool> {
        let connection = &mut self.session.connection;
        attempt("look for open transactions", || {
            let xmin: u64 =
                connection.row("SELECT pg_snapshot_xmin(pg_current_snapshot())", &[])?.parse(0)?;
            let recent = xids.filter(|&xid| !pgformat::catalog::precedes(xid, xmin as u32));
            let recent = array(recent.map(|xid| xmin + u64::from(xid.wrapping_sub(xmin as u32))));
            let sql = "SELECT EXISTS (SELECT FROM unnest($1::xid8[]) AS xid WHERE pg_xact_status(xid) = 'in progress')";
            connection.row(sql, &[&recent])?.flag(0)
        })
    }

    /// Has every process of the server reopen its relation files. With `missing_segment`, the server first renames
    /// the new file that was built for that segment into place.
    pub fn reopen_files(&mut self, missing_segment: Option<u32>) -> Result<()> {
        let RepairSession { connection, schema } = self.session;
        let segment = missing_segment.map_or("NULL".into(), |it| it.to_string());
        let sql = format!(
            "SET LOCAL statement_timeout = '{BARRIER_TIMEOUT}'; SELECT {schema}.pgquiet_reopen_files({segment}); SET LOCAL statement_timeout = 0"
        );
        attempt("have the server reopen the repaired files", || connection.query(&sql, &[]))
            .map(drop)
    }

    /// Has the server repair each block that is still damaged, from shared buffers or else with the given page.
    pub fn repair_pages(&mut self, pages: &[(u32, Option<Vec<u8>>)]) -> Result<Vec<PageRepair>> {
        let RepairSession { connection, schema } = self.session;
        let sql = format!(
            "SELECT coalesce({schema}.pgquiet_repair_page(block, decode(page, 'hex')), '')
            FROM unnest($1::bigint[], $2::text[]) AS pages(block, page)"
        );
        let blocks = array(pages.iter().map(|(block, _)| block));
        let pages =
            array(pages.iter().map(|(_, page)| page.as_ref().map_or("NULL".into(), hex::encode)));
        let outcomes = connection.map_rows(&sql, &[&blocks, &pages], |row| {
            Ok(match row.bytes(0)? {
                b"disk" => PageRepair::Intact,
                b"buffers" => PageRepair::FromBuffers,
                b"argument" => PageRepair::Replaced,
                _ => PageRepair::StillDamaged,
            })
        });
        outcomes.map_err(Error::server("put the rebuilt pages in place"))
    }
}

impl Drop for RepairLock<'_> {
    fn drop(&mut self) {
        // The pages stay, since a full-page image belongs to no transaction. Unlike COMMIT, this never waits for a
        // synchronous standby with the lock held. If it fails, the connection is gone, and the lock with it.
        let _ = self.session.connection.query("ROLLBACK", &[]);
    }
}
