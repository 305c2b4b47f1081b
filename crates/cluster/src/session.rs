//! A backup session: the slot that keeps its WAL, its start and stop, and its WAL stream.
//!
//! The slot belongs to the SQL session, which moves it forward, and not to the stream. A stream
//! moves a slot by reporting flushes, and that would let `synchronous_standby_names = '*'` choose
//! the backup as the standby that every commit waits for.

use jiff::Timestamp;
use pgclient::{Connection, Row, WalStream};
use pgformat::{Lsn, Timeline};

use crate::error::attempt;
use crate::{Error, Result, Server};

const NOW_IN_MICROSECONDS: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

/// Dropping it ends the backup and drops the slot, as the death of this process would.
pub struct Session {
    pub server: Server,
    slot: String,
}

pub struct Stopped {
    pub lsn: Lsn,
    pub at: Timestamp,
    pub backup_label: Vec<u8>,
    pub tablespace_map: Vec<u8>,
}

pub(crate) fn timestamp(row: &Row, column: usize) -> pgclient::Result<Timestamp> {
    Timestamp::from_microsecond(row.parse(column)?)
        .map_err(|error| pgclient::Error::Protocol(error.to_string()))
}

impl Session {
    /// From here on the server keeps all WAL since its last checkpoint.
    pub fn open(mut server: Server) -> Result<Self> {
        let slot = format!(
            "pgquiet_{:016x}",
            getrandom::u64().expect("the kernel supplies random numbers")
        );
        let sql = "SELECT pg_create_physical_replication_slot($1, true, true)";
        attempt("create a temporary replication slot", || server.connection.query(sql, &[&slot]))?;
        Ok(Session { server, slot })
    }

    pub fn slot(&self) -> &str {
        &self.slot
    }

    /// Waits for a checkpoint. Files may be listed only after this returns.
    pub fn start(&mut self, label: &str, fast_checkpoint: bool) -> Result<(Lsn, Timestamp)> {
        // Version 14's default is an exclusive backup, which writes into the data directory.
        let call = if self.server.major.0 >= 15 {
            "pg_backup_start($1, $2)"
        } else {
            "pg_start_backup($1, $2, false)"
        };
        attempt("start the backup", || {
            let sql = format!("SELECT lsn, {NOW_IN_MICROSECONDS} FROM {call} AS lsn");
            let row = self
                .server
                .connection
                .query(&sql, &[label, &fast_checkpoint.to_string()])?
                .only()?;
            Ok((row.parse(0)?, timestamp(&row, 1)?))
        })
    }

    /// Lets the server recycle the WAL before `received`. It also shows that the session is alive.
    pub fn release_wal_before(&mut self, received: Lsn) -> Result<()> {
        let sql = "SELECT pg_replication_slot_advance(slot_name, greatest($2, restart_lsn)) FROM pg_replication_slots WHERE slot_name = $1";
        attempt("advance the backup's replication slot", || {
            self.server.connection.query(sql, &[&self.slot, &received.to_string()]).map(drop)
        })
    }

    /// Does not wait for the archiver: the backup has its own WAL.
    pub fn stop(&mut self) -> Result<Stopped> {
        let call = if self.server.major.0 >= 15 {
            "pg_backup_stop(false)"
        } else {
            "pg_stop_backup(false, false)"
        };
        attempt("end the backup", || {
            let sql = format!(
                "SELECT lsn, {NOW_IN_MICROSECONDS}, labelfile, coalesce(spcmapfile, '') FROM {call}"
            );
            let row = self.server.connection.query(&sql, &[])?.only()?;
            Ok(Stopped {
                lsn: row.parse(0)?,
                at: timestamp(&row, 1)?,
                backup_label: row.bytes(2)?.to_vec(),
                tablespace_map: row.bytes(3)?.to_vec(),
            })
        })
    }
}

/// A replication connection that has not begun to stream.
pub struct Replication {
    connection: Connection,
    pub system_identifier: u64,
    pub timeline: Timeline,
}

impl Replication {
    pub fn open(server: &Server) -> Result<Self> {
        let target =
            server.target.clone().with(c"replication", "true").with(c"target_session_attrs", "any");
        let mut connection =
            Connection::open(&target, server.interrupt.flag()).map_err(|error| match error {
                pgclient::Error::Connect(message) => Error::Replication(message),
                other => Error::server("open a replication connection")(other),
            })?;
        attempt("identify the server", move || {
            let row = connection.query("IDENTIFY_SYSTEM", &[])?.only()?;
            Ok(Replication {
                system_identifier: row.parse(0)?,
                timeline: Timeline(row.parse(1)?),
                connection,
            })
        })
    }

    /// The first timeline has none.
    pub fn timeline_history(&mut self) -> Result<Option<Vec<u8>>> {
        if self.timeline == Timeline(1) {
            return Ok(None);
        }
        attempt("fetch the timeline's history", || {
            Ok(Some(
                self.connection
                    .query(&format!("TIMELINE_HISTORY {}", self.timeline.0), &[])?
                    .only()?
                    .bytes(1)?
                    .to_vec(),
            ))
        })
    }

    pub fn stream_from(self, position: Lsn) -> Result<WalStream> {
        attempt("start streaming WAL", || {
            WalStream::start(self.connection, position.0, self.timeline.0)
        })
    }
}
