//! The steps of `pgquiet extract`, which dumps tables from a backup, in order.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;

use pgformat::CorruptFile;
use pgformat::relation::{RelFileLocator, RelationFile};
use quietio::{Error, Result};

use super::backup_files::BackupFiles;
use super::dump::Dump;
use super::large_objects::ReferencedObjects;
use super::selection::FileSelection;
use super::tables::Tables;
use super::{Extracted, Options, Report, extensions};
use crate::drill::job::Job;
use crate::drill::restored::{RestoredCopy, find_database};
use crate::drill::server::TemporaryServer;
use crate::drill::{error, job};
use crate::programs;
use crate::restore::Omission;
use crate::{JobContext, Measured, OpenRepository};

/// Dumps the tables as they were at the recovery target.
pub fn run(
    context: &JobContext,
    repository: &OpenRepository,
    options: &Options,
) -> Result<Measured<Report>> {
    repository.require_identity()?;
    let (recovery, Measured { report: extracted, seconds, pacing }) =
        job::run(context, repository, &options.server, |job| extract(job, options))?;
    Ok(Measured { report: Report { recovery, extracted }, seconds, pacing })
}

fn extract(job: &Job<'_>, options: &Options) -> Result<Extracted> {
    let major = job.record.cluster.major;
    let programs = programs::find(job.options.programs.as_deref(), major, "pg_dump")?;
    let dump = Dump::begin(&options.output)?;
    job.context.observer.phase("reading the backup's catalogs", None);
    let mut selection =
        FileSelection::from_backup_catalogs(BackupFiles::new(job)?, options, job.copied_databases);
    let mut read_bytes = 0;
    loop {
        let leaves_out = &|path: &[u8]| selection.leaves_out(path);
        let bytes = selection.omitted_bytes();
        let restored = RestoredCopy::restore(job, Some(Omission { leaves_out, bytes }))?;
        read_bytes += job.record.sizes.cluster_bytes.saturating_sub(bytes);
        let mut server =
            TemporaryServer::recover(job, &restored, &programs, &[("ignore_invalid_pages", "on")])?;
        let databases = restored.databases(major)?;
        let database = find_database(&databases, &options.database)?;
        if selection.add_database(database.oid, options) {
            job.context.observer.note("the requested database had another name when the backup was taken, so `pgquiet extract` begins again and restores that database's files too");
            continue;
        }
        server.open(database)?;
        let mut tables = Tables::find(&server, database, options)?;
        if selection.add_files(&tables.files) {
            job.context.observer.note("the requested tables need files that were not restored, as happens if a table was renamed or got a partition after the backup, so `pgquiet extract` begins again with those files");
            continue;
        }
        extensions::refuse_known(&server, database, &tables)?;
        require_valid_pages(&server.log, |file| is_needed_file(file, &tables, &selection))?;

        let empty_tables = extensions::EmptyTables::find(&server, database, &tables)?;
        let references = match options.is_whole_database() {
            true => ReferencedObjects::default(),
            false => ReferencedObjects::find(&server, database, &tables)?,
        };
        let more = [empty_tables.extension_tables.clone(), references.relations()].concat();
        tables.files.extend(tables.files_of(&more));
        if selection.add_files(&tables.files) {
            job.context.observer.note(
                "the dump also needs large objects or an extension's tables, so `pgquiet extract` begins again and restores their files too",
            );
            continue;
        }
        let is_needed = |file| is_needed_file(file, &tables, &selection);
        require_valid_pages(&server.log, is_needed)?;
        empty_tables.refuse_managed(&server, database)?;

        job.context.observer.phase("dumping", None);
        dump.write(&server, database, tables.selectors.iter().map(|it| it.as_os_str()))?;
        // The tables' dump gets its final name last, so that it never exists without the dump of its large
        // objects.
        let large_objects = references.dump_beside(&dump, &server, database)?;
        let (is_sql, dump_bytes) = (dump.is_sql(), dump.finish()?);
        let is_dumped = |file: &&CorruptFile| {
            RelationFile::parse(&file.path.0).is_some_and(|it| is_needed(it.relation))
        };
        let corrupt_files = job.record.corrupt_files.iter().filter(is_dumped).cloned().collect();
        return Ok(Extracted {
            tables: tables.all.iter().map(|table| table.qualified_name()).collect(),
            tables_without_rows: tables.without_rows.clone(),
            is_sql,
            dump_bytes,
            large_objects,
            read_bytes,
            corrupt_files,
        });
    }
}

fn is_needed_file(file: RelFileLocator, tables: &Tables, selection: &FileSelection<'_>) -> bool {
    selection.has_database(file.database) && tables.files.contains(&file.number)
}

/// Fails if WAL replay met an invalid page in a relation that the dump needs. With ignore_invalid_pages, the
/// server only logs a warning for each such page.
fn require_valid_pages(mut log: &File, is_needed: impl Fn(RelFileLocator) -> bool) -> Result<()> {
    let failed = || Error::file("read", Path::new("the temporary server's log"));
    log.rewind().map_err(failed())?;
    for line in BufReader::new(log).split(b'\n') {
        let line = String::from_utf8_lossy(&line.map_err(failed())?).into_owned();
        let Some((_, rest)) = line.split_once("WARNING:  page ") else { continue };
        let file = rest.split(' ').find_map(|word| RelationFile::parse(word.as_bytes()));
        if file.is_some_and(|file| !file.fork.is_map() && is_needed(file.relation)) {
            let problem = "the WAL changes a page that the table lacks in the backup";
            return Err(error::corrupt_data(problem, &format!("  page {rest}")));
        }
    }
    Ok(())
}
