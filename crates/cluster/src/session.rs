//! A backup session: the slot that keeps its WAL, its start and its stop.
//!
//! The slot belongs to the SQL session, which moves it forward, and not to the stream. A stream
//! moves a slot by reporting flushes, and that would let `synchronous_standby_names = '*'` choose
//! the backup as the standby that every commit waits for.

use jiff::Timestamp;
use pgclient::Row;
use pgformat::Lsn;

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

pub fn temporary_slot_name() -> String {
    format!("pgquiet_{:016x}", getrandom::u64().expect("the kernel supplies random numbers"))
}

impl Session {
    /// From here on the server keeps all WAL since its last checkpoint.
    pub fn open(mut server: Server) -> Result<Self> {
        let slot = temporary_slot_name();
        let sql = "SELECT pg_create_physical_replication_slot($1, true, true)";
        attempt("create a temporary replication slot", || server.connection.query(sql, &[&slot]))?;
        Ok(Session { server, slot })
    }

    /// In the data directory.
    pub(crate) fn slot_folder(&self) -> String {
        format!("pg_replslot/{}", self.slot)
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

    /// Lets the server recycle the WAL before `received`. It also shows that the backup can go on.
    pub fn release_wal_before(&mut self, received: Lsn) -> Result<()> {
        let sql = "SELECT pg_is_in_recovery(), pg_replication_slot_advance(slot_name, greatest($2, restart_lsn))
            FROM pg_replication_slots WHERE slot_name = $1";
        let is_standby = attempt("advance the backup's replication slot", || {
            self.server.connection.query(sql, &[&self.slot, &received.to_string()])?.only()?.flag(0)
        })?;
        if is_standby == self.server.standby { Ok(()) } else { Err(Error::ServerChanged) }
    }

    /// A backup that has its own WAL need not wait for the archiver.
    pub fn stop(&mut self, wait_for_archive: bool) -> Result<Stopped> {
        let call = if self.server.major.0 >= 15 {
            format!("pg_backup_stop({wait_for_archive})")
        } else {
            format!("pg_stop_backup(false, {wait_for_archive})")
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
