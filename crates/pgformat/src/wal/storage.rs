//! The WAL records that create, truncate and drop files and directories. Their layouts are in
//! `catalog/storage_xlog.h`, `commands/dbcommands_xlog.h`, `commands/tablespace.h` and `utils/relmapper.h`.

use super::record::Record;
use super::record_kinds::{RM_DBASE_ID, RM_RELMAP_ID, RM_SMGR_ID, RM_TBLSPC_ID};
use crate::fields::{Cursor, split_at_first};
use crate::relation::{MAIN_FORKNUM, RelFileLocator};

const XLOG_SMGR_CREATE: u8 = 0x10;
const XLOG_SMGR_TRUNCATE: u8 = 0x20;
const SMGR_TRUNCATE_HEAP: u32 = 0x0001;
/// The WAL record that creates a database by copying files. PostgreSQL 14 calls it `XLOG_DBASE_CREATE`.
const XLOG_DBASE_CREATE_FILE_COPY: u8 = 0x00;
const XLOG_TBLSPC_CREATE: u8 = 0x00;
const XLOG_RELMAP_UPDATE: u8 = 0x00;

impl Record<'_> {
    /// The OID and location in an `xl_tblspc_create_rec`. An in-place tablespace has an empty location.
    pub fn created_tablespace(&self) -> Option<(u32, &[u8])> {
        let mut data = self.main_data_of(RM_TBLSPC_ID, XLOG_TBLSPC_CREATE)?;
        Some((data.u32()?, split_at_first(data.0, 0).0))
    }

    /// For a WAL record that creates a database by copying its directory (`xl_dbase_create_file_copy_rec`),
    /// the OIDs of the new and the source database. The copied pages are not in the WAL. The two OIDs are
    /// equal when a database moves to another tablespace.
    pub fn copied_database(&self) -> Option<(u32, u32)> {
        self.copied_directory().map(|(new, source)| (new.database, source.database))
    }

    /// The new and the source directory of [`Self::copied_database`], each with the relfilenode 0.
    pub fn copied_directory(&self) -> Option<(RelFileLocator, RelFileLocator)> {
        let mut data = self.main_data_of(RM_DBASE_ID, XLOG_DBASE_CREATE_FILE_COPY)?;
        let mut directory =
            || Some(RelFileLocator { database: data.u32()?, tablespace: data.u32()?, number: 0 });
        directory().zip(directory())
    }

    /// The relation whose main fork an `xl_smgr_create` creates.
    pub fn created_relation(&self) -> Option<RelFileLocator> {
        let mut data = self.main_data_of(RM_SMGR_ID, XLOG_SMGR_CREATE)?;
        RelFileLocator::read(&mut data).filter(|_| data.u32() == Some(MAIN_FORKNUM))
    }

    /// The database OID in an `xl_dbase_drop_rec`.
    pub fn dropped_database(&self) -> Option<u32> {
        self.main_data_of(RM_DBASE_ID, self.formats.xlog_dbase_drop)?.u32()
    }

    /// The relation whose main fork an `xl_smgr_truncate` truncates, and its new length in blocks. `None`
    /// also if the record truncates only other forks, as `pg_truncate_visibility_map` does.
    pub fn truncation(&self) -> Option<(RelFileLocator, u32)> {
        let mut data = self.main_data_of(RM_SMGR_ID, XLOG_SMGR_TRUNCATE)?;
        let (blkno, rlocator, flags) = (data.u32()?, RelFileLocator::read(&mut data)?, data.u32()?);
        (flags & SMGR_TRUNCATE_HEAP != 0).then_some((rlocator, blkno))
    }

    /// Calls `visit` with each relation whose main fork this WAL record creates, truncates or drops, and with
    /// the fork's new length in blocks (the "limit block" of WAL summaries). Relfilenode 0 stands for every
    /// relation in a database's directory.
    pub fn limit_blocks(&self, mut visit: impl FnMut(RelFileLocator, u32)) -> Option<()> {
        if let Some((relation, blocks)) = self.truncation() {
            visit(relation, blocks);
        } else if let Some(relation) = self.created_relation() {
            visit(relation, 0);
        } else if self.xl_rmid == RM_DBASE_ID && self.is_known() {
            let mut data = Cursor(self.main_data);
            let database = data.u32()?;
            let is_drop = self.dropped_database().is_some();
            let mut tablespaces = Cursor(if is_drop { data.array(4)? } else { data.take(4)? });
            while let Some(tablespace) = tablespaces.u32() {
                visit(RelFileLocator { tablespace, database, number: 0 }, 0);
            }
        } else {
            let mut dropped = Cursor(self.transaction_end()?.xlocators);
            std::iter::from_fn(|| RelFileLocator::read(&mut dropped)).for_each(|it| visit(it, 0));
        }
        Some(())
    }

    /// The database OID, which is zero for the shared catalogs, and the new contents of `pg_filenode.map` in
    /// an `xl_relmap_update`.
    pub fn relation_map(&self) -> Option<(u32, &[u8])> {
        let mut data = self.main_data_of(RM_RELMAP_ID, XLOG_RELMAP_UPDATE)?;
        let (dbid, _tsid) = (data.u32()?, data.u32()?);
        Some((dbid, data.array(1)?))
    }
}
