//! Writes a backup's files, and the backup_manifest that lets PostgreSQL's tools check them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use datadir::{DataDirWriter, FileOptions};
use pgformat::manifest::{BACKUP_MANIFEST, ManifestWriter};
use pgformat::{RawPath, control, crc};
use quietio::{Batches, Error, FRAME_BYTES, Result};
use repo::{BackupReader, Compression, Content, Entry, Repository};

use crate::JobContext;
use crate::fill::{STATE_FOLDER, UnfilledFiles};
use crate::restore::main_settings::{MAIN_SETTINGS_FILE, MainSettings};
use crate::restore::manifest::{Manifest, ManifestEntry};
use crate::restore::plan::malformed;
use crate::restore::recovery::SETTINGS_FILE;
use crate::restore::startup::Adjustments;
use crate::restore::worker::{RestoredFile, RestoredRange, Worker, WorkerContext, stored_ranges};
use crate::restore::{Losses, Plan, UnwrittenBytes, salvage};

/// The files that are written after all others: pg_control, and the configuration files that a restore edits.
type DeferredFiles = HashMap<PathBuf, Entry>;

impl Plan<'_> {
    /// Returns whether `path` is one of the [`DeferredFiles`], which are restored last. `restore --delta` writes
    /// those anew instead of comparing them with the existing files.
    pub(super) fn is_deferred(&self, path: &Path) -> bool {
        let always = [control::XLOG_CONTROL_FILE, SETTINGS_FILE, MAIN_SETTINGS_FILE];
        always.map(Path::new).contains(&path) || self.adjustments.replaces(path)
    }
}

struct Restorer<'a> {
    plan: &'a Plan<'a>,
    writer: &'a DataDirWriter<'a>,
    file_options: FileOptions<'a>,
    context: WorkerContext<'a>,
}

/// Writes every file of the backup into the data directory. pg_control is written last, since it makes the
/// directory startable.
pub(crate) fn write_and_commit(
    job: &JobContext,
    repository: &Repository,
    plan: &Plan<'_>,
    writer: &DataDirWriter<'_>,
) -> Result<(UnwrittenBytes, Losses)> {
    let is_uncompressed = plan.record.compression.parse() == Ok(Compression::None);
    let backup = BackupReader::new(repository, plan.record);
    let context = WorkerContext {
        writer,
        backup,
        is_uncompressed,
        is_delta: plan.layout.delta,
        salvages: plan.salvages,
    };
    let file_options = FileOptions {
        keep_existing: plan.layout.delta.then_some(&job.reader),
        ..FileOptions::new(job.workers.pacer.window())
    };
    let restorer = Restorer { plan, writer, file_options, context };
    let omitted_bytes = plan.omission.as_ref().map_or(0, |omission| omission.bytes);
    let total_bytes = plan.record.restored_bytes().saturating_sub(omitted_bytes);
    job.observer.phase("restoring", plan.fill.is_none().then_some(total_bytes));
    let mut manifest = restorer.start_manifest()?;
    let (mut lost, mut unfilled) = (BTreeMap::new(), UnfilledFiles::default());
    let (deferred, unchanged_bytes) =
        restorer.write_stored_files(job, &mut manifest, &mut lost, &mut unfilled)?;
    if let Some(fill) = &plan.fill {
        unfilled.write_state((plan, fill), writer, file_options.window)?;
    }
    let losses = salvage::name_losses(backup, lost)?;
    job.observer.phase("making it durable", None);
    let pg_control = restorer.write_deferred_files(deferred, manifest)?;
    let unwritten = UnwrittenBytes { shared_bytes: writer.cloned_bytes(), unchanged_bytes };
    writer.commit(&pg_control)?;
    Ok((unwritten, losses))
}

impl<'a> Restorer<'a> {
    fn start_manifest(&self) -> Result<Manifest> {
        let cluster = &self.plan.record.cluster;
        let Ok(system_identifier) = cluster.system_identifier.parse() else {
            return Err(malformed(self.plan.record, "has no system identifier"));
        };
        // A manifest that lacks the unfilled files is of no use, and goes when the fill's state folder does.
        let folder = Path::new(if self.plan.fill.is_some() { STATE_FOLDER } else { "" });
        self.writer.make_directory(folder)?;
        let file = self.writer.appender(&folder.join(BACKUP_MANIFEST), self.file_options.window)?;
        let writer = ManifestWriter::new(file, cluster.major, system_identifier);
        writer.map(Manifest::new).map_err(self.manifest_error())
    }

    fn manifest_error(&self) -> impl FnOnce(io::Error) -> Error {
        self.writer.file_error("write", Path::new(BACKUP_MANIFEST))
    }

    /// Restores every file except pg_control and the configuration files that a restore edits. Returns those
    /// excepted files, and how many existing bytes `restore --delta` found correct. The byte ranges that `restore
    /// --salvage` cannot read are added to `all_lost`, and the files that are left to a filler to `unfilled`.
    fn write_stored_files(
        &self,
        job: &JobContext,
        manifest: &mut Manifest,
        all_lost: &mut BTreeMap<RawPath, Vec<Range<u64>>>,
        unfilled: &mut UnfilledFiles,
    ) -> Result<(DeferredFiles, u64)> {
        let entries = self.context.backup.all_entries()?;
        let mut deferred = DeferredFiles::default();
        let files =
            entries.filter_map(|entry| self.prepare(entry, &mut deferred, unfilled).transpose());
        let ranges = files.flat_map(quietio::ranges_of_file(|file: &Arc<RestoredFile<'_>>| {
            file.stored.entry.size()
        }));
        let (mut file_crc, mut all_unchanged_bytes) = (0, 0);
        self.context.backup.read_many(
            &job.workers,
            Batches::new(ranges, self.file_options.descriptors_per_file()),
            // `restore --delta` reads from the repository only where the existing files differ, so no data is
            // prefetched for it.
            |batch| Vec::from_iter(stored_ranges(batch).filter(|_| !self.context.is_delta)),
            |pool| Worker::new(&self.context, pool),
            Worker::restore_batch,
            |restored| {
                for RestoredRange { file, range, crc, unchanged_bytes, lost } in restored {
                    if !lost.is_empty() {
                        all_lost.entry(file.stored.entry.path.clone()).or_default().extend(lost);
                    }
                    all_unchanged_bytes += unchanged_bytes;
                    file_crc = match range.offset {
                        0 => crc,
                        _ => crc::combine(file_crc, crc, range.length as u64),
                    };
                    job.observer.advance(range.length as u64);
                    if range.is_last {
                        self.finish_file(&file, file_crc, manifest)?;
                    }
                }
                Ok(())
            },
        )?;
        Ok((deferred, all_unchanged_bytes))
    }

    /// Prepares one entry of the backup for restoring. Returns the file if the worker threads are to write
    /// it, and `None` for a directory, a file that is written last, or a file left out of the restore. A
    /// directory is created at once, because the files in it follow.
    fn prepare(
        &self,
        entry: repo::Result<Entry>,
        deferred: &mut DeferredFiles,
        unfilled: &mut UnfilledFiles,
    ) -> Result<Option<Arc<RestoredFile<'a>>>> {
        let entry = entry?;
        let path = entry.path.as_path();
        if self.plan.fill.is_some() && unfilled.take(&entry, self.writer)? {
            return Ok(None);
        } else if entry.content == Content::Directory {
            self.writer.make_directory(path)?;
        } else if self.plan.is_deferred(path) {
            deferred.insert(path.to_owned(), entry);
        } else if self.plan.omission.as_ref().is_some_and(|it| (it.leaves_out)(&entry.path.0)) {
            // A relation file that `pgquiet extract` does not need is created as a sparse file of the right
            // size, which takes no space. If the file were missing, WAL replay would fill it with zeros up to
            // each page that a record changes.
            if entry.size() > FRAME_BYTES as u64 {
                let window = self.file_options.window;
                let sparse = FileOptions { preallocate: false, ..FileOptions::new(window) };
                self.writer.file(path, entry.size(), entry.mode, sparse)?.extend()?;
            }
        } else {
            let is_private = self.plan.adjustments.private_keys.iter().any(|key| key == path);
            let mode = if is_private { 0o600 } else { entry.mode };
            let output = self.writer.file(path, entry.size(), mode, self.file_options)?;
            let stored = repo::StoredFile::new(entry);
            return Ok(Some(Arc::new(RestoredFile { stored, output })));
        }
        Ok(None)
    }

    /// Sets a fully written file's modification time, queues it for syncing, and adds it to the manifest.
    fn finish_file(
        &self,
        file: &RestoredFile<'_>,
        crc: u32,
        manifest: &mut Manifest,
    ) -> Result<()> {
        let (entry, output) = (&file.stored.entry, &file.output);
        let modified_unix_seconds = match entry.content {
            Content::File { modified_unix_seconds, .. } => modified_unix_seconds,
            Content::Directory => 0,
        };
        let since_epoch = Duration::from_secs(modified_unix_seconds.max(0) as u64);
        if let Some(time) = SystemTime::UNIX_EPOCH.checked_add(since_epoch) {
            output.set_modified(time)?;
        }
        output.finish()?;
        // backup_manifest describes WAL by LSN ranges, and lists no file of pg_wal.
        if entry.path.as_path().starts_with("pg_wal") {
            return Ok(());
        }
        let listed = ManifestEntry { size: entry.size(), modified_unix_seconds, crc };
        manifest.add(entry.path.as_path(), listed).map_err(self.manifest_error())
    }

    /// Writes the configuration files, the signal file and the end of the manifest. Returns the contents of
    /// pg_control, which is not written yet.
    fn write_deferred_files(
        &self,
        deferred: DeferredFiles,
        mut manifest: Manifest,
    ) -> Result<Vec<u8>> {
        let (record, recovery) = (self.plan.record, &self.plan.recovery);
        let read = |name: &str| {
            deferred.get(Path::new(name)).map(|entry| self.context.backup.read(entry)).transpose()
        };
        let control = read(control::XLOG_CONTROL_FILE)?
            .ok_or_else(|| malformed(record, "has no pg_control"))?;
        let main = read(MAIN_SETTINGS_FILE)?;
        let auto_conf = read(SETTINGS_FILE)?.unwrap_or_default();
        // The files that postgresql.conf includes have been restored by now, so they can be read from disk.
        let directory = &self.plan.layout.directory;
        let directory = directory.canonicalize().map_err(Error::file("locate", directory))?;
        let main_path = directory.join(MAIN_SETTINGS_FILE);
        let assignments = main.as_deref().map(|text| cluster::read_settings_text(&main_path, text));
        let Adjustments { settings, files, .. } = &self.plan.adjustments;
        let configuration =
            recovery.configure(record, &control, assignments.as_ref(), &auto_conf, settings);
        let text = main.as_deref().unwrap_or_default();
        let text =
            self.edit_postgresql_conf(&configuration.main, &directory, text, &mut manifest)?;
        let mut files = files.clone();
        files.extend([(SETTINGS_FILE, configuration.auto_conf), (MAIN_SETTINGS_FILE, text)]);
        for (name, bytes) in files.iter().chain([&(recovery.signal_file(), Vec::new())]) {
            self.writer.write_file(Path::new(name), bytes, self.file_options.window)?;
        }
        files.push((control::XLOG_CONTROL_FILE, control.clone()));
        for (name, bytes) in &files {
            let entry = self.manifest_entry(bytes);
            manifest.add(Path::new(name), entry).map_err(self.manifest_error())?;
        }
        manifest.finish(record).map_err(self.manifest_error())?;
        Ok(control)
    }

    /// Returns the backup_manifest entry for pg_control or an edited configuration file, dated at the end of
    /// the backup.
    fn manifest_entry(&self, bytes: &[u8]) -> ManifestEntry {
        let modified_unix_seconds = self.plan.record.stopped_at.as_second();
        ManifestEntry { size: bytes.len() as u64, modified_unix_seconds, crc: crc::crc32c(bytes) }
    }

    /// Applies a restore's `changes` to the server's configuration. Rewrites the files that postgresql.conf
    /// names in include directives, and returns the new contents of postgresql.conf itself. `text` is the old
    /// contents of postgresql.conf, and `directory` the data directory's canonical path.
    fn edit_postgresql_conf(
        &self,
        changes: &MainSettings,
        directory: &Path,
        text: &[u8],
        manifest: &mut Manifest,
    ) -> Result<Vec<u8>> {
        let main_path = directory.join(MAIN_SETTINGS_FILE);
        for included in cluster::included_files(&main_path, text) {
            let Ok(path) = included.strip_prefix(directory) else { continue };
            let Some(entry) = manifest.pending.get_mut(path) else { continue };
            let old = fs::read(&included).map_err(self.writer.file_error("read", path))?;
            let new = changes.without_replaced(&old);
            if new != old {
                let metadata =
                    fs::metadata(&included).map_err(self.writer.file_error("stat", path))?;
                self.writer.rewrite_file(path, metadata.mode(), &new)?;
                *entry = self.manifest_entry(&new);
            }
        }
        let text = changes.without_replaced(text);
        Ok(changes.complete(&text, &cluster::read_settings_text(&main_path, &text)))
    }
}
