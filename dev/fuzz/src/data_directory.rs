//! Fuzz targets for the binary files of a data directory, and for its file names.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use cluster::{Catalog, Directory, FileStatus, Postmaster};
use pgformat::catalog::{
    DatabaseRelationId, IndexRelationId, InheritsRelationId, NamespaceRelationId,
    RelationRelationId,
};
use pgformat::control::{self, ControlFile};
use pgformat::crc::crc32c;
use pgformat::relation::{self, RelationFile};
use pgformat::wal::{Segment, parse_history_file_name};
use pgformat::{Major, exclusion, page, summary};

use crate::input::{choose, join, parts, texts, words};
use crate::scratch;

pub const MAJORS: [Major; 6] = [Major(17), Major(18), Major(14), Major(15), Major(16), Major(19)];
/// The smallest `BLCKSZ` that PostgreSQL allows, which keeps inputs short.
pub const BLOCK_BYTES: usize = 1024;

pub fn page(input: &[u8]) -> Option<()> {
    _ = (page::lsn(input), page::is_empty(input), page::stored_checksum(input));
    _ = page::check(input, 0, true).map_err(|fault| fault.to_string());
    assert_ne!(page::checksum(input, 0), 0);
    page::check(input, 0, false).ok()
}

pub fn page_seeds() -> Vec<Vec<u8>> {
    vec![
        page::empty_heap_page(1024, 0, true),
        page::empty_heap_page(8192, 0, false),
        vec![0; BLOCK_BYTES],
    ]
}

fn seal_control(bytes: &mut [u8], major: Major) -> Option<()> {
    let crc_offset = match major.0 {
        ..18 => 288,
        18 => 292,
        19.. => 308,
    };
    let (covered, rest) = bytes.split_at_mut_checked(crc_offset)?;
    *rest.first_chunk_mut()? = crc32c(covered).to_ne_bytes();
    Some(())
}

/// Returns the pg_control of a running PostgreSQL 17 primary with WAL segments of 1 MiB.
pub fn control_bytes() -> Vec<u8> {
    let mut bytes = vec![0; 512];
    let (identifier, version, state, redo) = ((0, 77), (8, 1700), (16, 6), (40, 1 << 20));
    let sizes = [(216, BLOCK_BYTES as u32), (220, 131_072), (224, 1024), (228, 1 << 20)];
    for (offset, value) in [identifier, version, state, redo, (48, 1)].into_iter().chain(sizes) {
        bytes[offset..][..4].copy_from_slice(&value.to_ne_bytes());
    }
    seal_control(&mut bytes, Major(17));
    bytes
}

pub fn usual_control() -> ControlFile {
    ControlFile::parse(&control_bytes(), Major(17)).unwrap()
}

pub fn control_file(mut input: &[u8]) -> Option<()> {
    let (major, mut bytes) = (choose(&mut input, &MAJORS)?, input.to_vec());
    seal_control(&mut bytes, major);
    _ = (control::required_parameters(&bytes), control::clean_shutdown_lsn(&bytes));
    _ = (control::is_shut_down_in_recovery(&bytes), control::is_in_production(&bytes));
    ControlFile::parse(&bytes, major).ok().map(drop)
}

pub fn control_file_seeds() -> Vec<Vec<u8>> {
    vec![[vec![0], control_bytes()].concat()]
}

struct Files<'a>(HashMap<&'static str, &'a [u8]>);

impl Directory for Files<'_> {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let found = path.to_str().and_then(|path| self.0.get(path));
        found.map(|bytes| bytes.to_vec()).ok_or(io::ErrorKind::NotFound.into())
    }

    fn list(&self, _: &Path) -> io::Result<Vec<(OsString, Option<FileStatus>)>> {
        Ok(Vec::new())
    }
}

/// Reads the system catalogs from the files in the input, and looks up a relation by a name as a user types
/// it.
pub fn catalogs(mut input: &[u8]) -> Option<()> {
    let major = choose(&mut input, &MAJORS)?;
    let [typed, map, fates, databases, classes, schemas, links] = parts(input);
    let files = Files(HashMap::from([
        ("global/pg_filenode.map", map),
        ("base/5/pg_filenode.map", map),
        ("pg_xact/0000", fates),
        ("global/1", databases),
        ("base/5/2", classes),
        ("base/5/3", schemas),
        ("base/5/4", links),
    ]));
    let mut catalog = Catalog::new(None, Some((&files, major, usual_control())));
    let relations = catalog.relations(5)?;
    let named = relations.named(&String::from_utf8_lossy(typed));
    for relation in &named {
        _ = (relation.qualified_name(), relations.owner_of(relation));
        relations.with_children(&[relation]);
    }
    named.first().map(drop)
}

fn table_page(rows: &[Vec<u8>]) -> Vec<u8> {
    const HEADER_BYTES: usize = 24;
    let (mut page, mut end) = (page::empty_heap_page(BLOCK_BYTES as u16, 0, false), BLOCK_BYTES);
    for (index, columns) in rows.iter().enumerate() {
        let mut row = [words(&[3, 0, 0, 0, 0, 0]), columns.clone()].concat();
        row[22] = HEADER_BYTES as u8;
        end -= row.len();
        page[end..][..row.len()].copy_from_slice(&row);
        let pointer = (end | 1 << 15 | row.len() << 17) as u32;
        page[HEADER_BYTES + 4 * index..][..4].copy_from_slice(&pointer.to_ne_bytes());
    }
    page[12..14].copy_from_slice(&((HEADER_BYTES + 4 * rows.len()) as u16).to_ne_bytes());
    page
}

pub fn catalog_seeds() -> Vec<Vec<u8>> {
    let row = |oid: u32, name: &str, file: u32| {
        let mut columns = [&oid.to_ne_bytes(), name.as_bytes()].concat();
        columns.resize(68, 0);
        [columns, words(&[11, 0, 0, 0, 0, file]), words(&[0; 13])].concat()
    };
    let classes = [
        row(RelationRelationId, "pg_class", 0),
        row(NamespaceRelationId, "pg_namespace", 3),
        row(IndexRelationId, "pg_index", 4),
        row(InheritsRelationId, "pg_inherits", 4),
    ];
    vec![join(&[
        b"\0\"pg_catalog\".PG_CLASS",
        &words(&[0, 2, DatabaseRelationId, 1, RelationRelationId, 2]),
        &[0x55],
        &table_page(&[row(5, "postgres", 0)]),
        &table_page(&classes),
        &table_page(&[row(11, "pg_catalog", 0)]),
        &table_page(&[words(&[IndexRelationId, RelationRelationId])]),
    ])]
}

pub fn file_name(input: &[u8]) -> Option<()> {
    _ = exclusion::treatment(input);
    let name = String::from_utf8_lossy(input);
    let segment = |size| Segment::parse(&name, size).map(|(segment, _)| segment.next());
    let kinds = [
        RelationFile::parse(input).is_some(),
        relation::is_temporary(input),
        segment(1 << 20).or(segment(1 << 30)).is_some(),
        parse_history_file_name(&name).is_some(),
        summary::WalSummaryFile::parse(&name).is_some(),
    ];
    kinds.contains(&true).then_some(())
}

pub fn file_name_seeds() -> Vec<Vec<u8>> {
    texts(&[
        "base/5/16384_vm.2",
        "base/5/t3_16384",
        "global/1262",
        "pg_tblspc/7/PG_17_202406281/5/9_init",
        "000000010000000200000003.partial",
        "00000002.history",
        "0000000100000000010000280000000001000100.summary",
    ])
}

pub fn postmaster_pid(input: &[u8]) -> Option<()> {
    let folder = scratch::empty_folder("postmaster");
    scratch::write(&folder, "postmaster.pid", input);
    let postmaster = Postmaster::of(&folder).ok()??;
    _ = (postmaster.is_alive(), postmaster.address(&cluster::Target::default()));
    Some(())
}

pub fn postmaster_pid_seeds() -> Vec<Vec<u8>> {
    texts(&["-4242\n/data\n1772373780\n5432\n/run/postgresql\n*\n  5432001  3\nready   \n"])
}
