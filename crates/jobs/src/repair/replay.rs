//! The scratch server that applies WAL records to the pages that are being rebuilt.
//!
//! The server is an empty cluster from initdb. The records are written into its pg_wal, and `postgres --single` then
//! replays them as if it had crashed. It runs no query and opens no socket.
//!
//! A record may also name pages that are not being rebuilt, and replay must not apply it to a stale state of those.
//! So a page that the record overwrites is sent to a relation that is never read, and any other to an empty page
//! whose LSN says that it is up to date. That page must exist, because BRIN's redo takes its buffer's block number.
//! All files are sparse.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgformat::control::{ControlFile, XLOG_CONTROL_FILE};
use pgformat::relation::{DEFAULTTABLESPACE_OID, Fork, RelFileLocator};
use pgformat::wal::{BlockReference, Record, WalWriter};
use pgformat::{Lsn, page};
use quietio::{Error, ErrorKind, Result};
use roaring::RoaringBitmap;
use rustix::process::Signal;

use super::job::Job;
use crate::drill::process::{Launcher, tail};
use crate::drill::scratch::{DEFAULT_PARENT, ScratchFolder};

/// Where the scratch server's WAL begins. Replay skips a record whose page has a later LSN, so this lies beyond the
/// LSN of any real page.
pub(super) const FIRST_SCRATCH_LSN: Lsn = Lsn(1 << 62);
/// The WAL is replayed whenever this much has been written, which bounds the scratch space.
const MAX_WAL_BYTES: u64 = 256 << 20;
/// The room that is left for the scratch server's own WAL after each replay.
const LSN_GAP: u64 = 1 << 30;
const DATABASE: u32 = 100_000;
const UP_TO_DATE_RELATION: u32 = 1;
const UNREAD_RELATION: u32 = 2;

pub(super) struct Replayer<'a> {
    job: &'a Job<'a>,
    /// The folder of the server's user. It has the cluster in `data`, and the relation files in `pages`.
    folder: PathBuf,
    /// The control file that initdb wrote, once initdb has run.
    initial_control: Option<(Vec<u8>, ControlFile)>,
    /// The WAL that has yet to be replayed, and where it began.
    wal: Option<(WalWriter, Lsn)>,
    next_start: Lsn,
    /// The number of blocks that each relation's files must have for the next replay.
    lengths: HashMap<u32, u32>,
    up_to_date_blocks: RoaringBitmap,
    last_relation: u32,
    _scratch: ScratchFolder<'a>,
}

impl<'a> Replayer<'a> {
    pub fn new(job: &'a Job<'a>) -> Result<Self> {
        let place = job.options.scratch.as_deref().unwrap_or(DEFAULT_PARENT.as_ref());
        let scratch = ScratchFolder::small(place, &*job.context.observer)?;
        let folder = scratch.join("repair");
        let create = || {
            quietio::create_directories(&folder, 0o700)?;
            let (user, group) = job.files.owner.unzip();
            std::os::unix::fs::chown(&folder, user, group)?;
            job.files.as_owner(|| fs::create_dir(folder.join("pages")))
        };
        create().map_err(Error::file("create", &folder))?;
        Ok(Replayer {
            job,
            folder,
            initial_control: None,
            wal: None,
            next_start: FIRST_SCRATCH_LSN,
            lengths: HashMap::new(),
            up_to_date_blocks: RoaringBitmap::new(),
            last_relation: UNREAD_RELATION,
            _scratch: scratch,
        })
    }

    /// Returns the number of a new relation, all of whose pages are zeros.
    pub fn new_relation(&mut self) -> u32 {
        self.last_relation += 1;
        self.last_relation
    }

    pub fn write_page(&self, relation: u32, block: u32, bytes: &[u8]) -> Result<()> {
        let mut bytes = bytes.to_vec();
        page::set_checksum(&mut bytes, block, true);
        self.with_file(relation, block, |file, offset| file.write_all_at(&bytes, offset))
    }

    /// Reads a page as the last [`Self::replay`] left it.
    pub fn read_page(&self, relation: u32, block: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.job.cluster.control.block_size as usize];
        self.with_file(relation, block, |file, offset| file.read_exact_at(&mut bytes, offset))?;
        Ok(bytes)
    }

    /// Queues a record, and returns the LSN that replay will give its pages. `relation_of` names the relation of
    /// each block that is being rebuilt.
    pub fn append(
        &mut self,
        record: &Record<'_>,
        relation_of: impl Fn(&BlockReference) -> Option<u32>,
    ) -> Result<Lsn> {
        if self.wal.is_none() {
            self.begin_wal()?;
        }
        let (writer, start) = self.wal.as_mut().expect("the scratch WAL should have begun");
        let mut new_blocks = Vec::new();
        let relocate = |block: &BlockReference| {
            let is_map = block.fork.is_map();
            let other =
                if is_map || block.replaces_page { UNREAD_RELATION } else { UP_TO_DATE_RELATION };
            let number = relation_of(block).unwrap_or(other);
            if number == UP_TO_DATE_RELATION && self.up_to_date_blocks.insert(block.block) {
                new_blocks.push(block.block);
            }
            if !is_map {
                let length = self.lengths.entry(number).or_default();
                *length = block.block.saturating_add(1).max(*length);
            }
            // Recovery would treat a relation with an init fork as unlogged, and reset it.
            let fork = if is_map { block.fork } else { Fork::Main };
            (RelFileLocator { tablespace: DEFAULTTABLESPACE_OID, database: DATABASE, number }, fork)
        };
        let end = writer.append_relocated(record, relocate).map_err(cluster::Error::from)?;
        let is_due = end.0 - start.0 > MAX_WAL_BYTES;
        for block in new_blocks {
            let mut bytes =
                page::empty_heap_page(self.job.cluster.control.block_size as u16, block, false);
            page::set_lsn(&mut bytes, Lsn(u64::MAX));
            self.write_page(UP_TO_DATE_RELATION, block, &bytes)?;
        }
        if is_due { self.replay() } else { self.write_segments() }?;
        Ok(end)
    }

    /// Whether the record for which [`Self::append`] returned `lsn` has been replayed.
    pub fn has_replayed(&self, lsn: Lsn) -> bool {
        lsn < self.next_start
    }

    /// Has the server replay the queued records.
    pub fn replay(&mut self) -> Result<()> {
        let (Some((writer, _)), Some((control_bytes, _))) = (&mut self.wal, &self.initial_control)
        else {
            return Ok(());
        };
        // The records have advanced the next transaction ID to where the scratch server has no pg_xact. A shutdown
        // checkpoint sets it back.
        writer.append_checkpoint(control_bytes);
        let end = writer.position();
        writer.pad_segment();
        self.write_segments()?;
        let ControlFile { segment_blocks, block_size, .. } = self.job.cluster.control;
        for (relation, length) in std::mem::take(&mut self.lengths) {
            let segment_ends = (1..length.div_ceil(segment_blocks)).map(|it| it * segment_blocks);
            for end in segment_ends.chain([length]) {
                let lengthen = |file: &File, offset| {
                    file.set_len(file.metadata()?.len().max(offset + u64::from(block_size)))
                };
                self.with_file(relation, end - 1, lengthen)?;
            }
        }
        self.run("postgres", |command| {
            command.args([
                "--single",
                "-F",
                "-c",
                "shared_buffers=16MB",
                "-c",
                "max_connections=10",
                "-D",
                "data",
                "template1",
            ]);
        })?;
        if self.read_control()?.1.checkpoint_redo < end {
            return Err(failure("the scratch server stopped its replay early".into()));
        }
        (self.wal, self.next_start) = (None, Lsn(end.0.next_multiple_of(LSN_GAP) + LSN_GAP));
        Ok(())
    }

    /// Forgets all pages and queued records.
    pub fn clear(&mut self) -> Result<()> {
        (self.wal, self.lengths, self.up_to_date_blocks) = Default::default();
        self.empty_folder(&self.folder.join("pages"))
    }

    fn begin_wal(&mut self) -> Result<()> {
        let data = self.folder.join("data");
        if self.initial_control.is_none() {
            self.run("initdb", |command| {
                command.args([
                    "--no-sync",
                    "--data-checksums",
                    "--wal-segsize=1",
                    "--no-locale",
                    "--auth=reject",
                    "--username=pgquiet",
                    "data",
                ]);
            })?;
            let link = data.join(format!("base/{DATABASE}"));
            self.job
                .files
                .as_owner(|| symlink("../../pages", &link))
                .map_err(Error::file("create", &link))?;
            self.initial_control = Some(self.read_control()?);
        }
        let (control_bytes, control) =
            self.initial_control.as_ref().expect("initdb should have run");
        let sizes = |it: &ControlFile| (it.catalog_version, it.block_size, it.segment_blocks);
        if sizes(control) != sizes(&self.job.cluster.control) {
            let problem = "PostgreSQL's programs were built with another catalog version, block size or segment size than the cluster's";
            return Err(Error::refused(problem, "name the server's own bin folder with --pg-bin"));
        }
        self.empty_folder(&data.join("pg_wal"))?;
        let mut writer = WalWriter::new(self.job.cluster.major, *control, self.next_start)
            .map_err(cluster::Error::from)?;
        self.write_file(&data.join(XLOG_CONTROL_FILE), &writer.append_checkpoint(control_bytes))?;
        self.wal = Some((writer, self.next_start));
        Ok(())
    }

    fn write_segments(&mut self) -> Result<()> {
        while let Some((segment, bytes)) =
            self.wal.as_mut().and_then(|(writer, _)| writer.take_full_segment())
        {
            self.write_file(&self.folder.join(format!("data/pg_wal/{segment}")), &bytes)?;
        }
        Ok(())
    }

    fn run(&self, program: &str, add_arguments: impl FnOnce(&mut Command)) -> Result<()> {
        let Job { files, context, .. } = self.job;
        let launcher = Launcher {
            user: files.owner,
            low_priority: false,
            folder: self.folder.clone(),
            interrupt: context.interrupt(),
        };
        let log =
            tempfile::tempfile().map_err(Error::file("create a file in", &std::env::temp_dir()))?;
        let [stdout, stderr] = [(); 2]
            .map(|()| log.try_clone().map_err(Error::file("open the log of", program.as_ref())));
        let mut command = launcher.command(&self.programs()?.join(program));
        add_arguments(command.current_dir(&self.folder).stdout(stdout?).stderr(stderr?));
        match launcher
            .spawn(&mut command, Signal::KILL)?
            .wait_until(|| false)?
            .filter(|it| !it.success())
        {
            None => Ok(()),
            Some(status) => {
                let output = tail(&log, |bytes| String::from_utf8_lossy(bytes).into_owned());
                Err(failure(format!(
                    "{program} failed ({status}) in the scratch cluster that rebuilds the pages:\n{output}"
                )))
            }
        }
    }

    /// Prefers the programs that last ran the cluster, since an older minor release may not know all of its records.
    /// The server's user can choose that path, so nothing in it is ever run as root.
    fn programs(&self) -> Result<PathBuf> {
        let Job { cluster, options, .. } = self.job;
        let last_command = cluster.directory().read("postmaster.opts".as_ref()).unwrap_or_default();
        let last_command = String::from_utf8_lossy(&last_command);
        let last_folder =
            Path::new(last_command.split(" \"").next().unwrap_or_default().trim()).parent();
        match last_folder.filter(|it| {
            options.programs.is_none() && it.is_absolute() && it.join("initdb").is_file()
        }) {
            Some(folder) => Ok(folder.into()),
            None => crate::programs::find(options.programs.as_deref(), cluster.major, "initdb"),
        }
    }

    fn read_control(&self) -> Result<(Vec<u8>, ControlFile)> {
        let path = self.folder.join("data").join(XLOG_CONTROL_FILE);
        let bytes =
            self.job.files.as_owner(|| fs::read(&path)).map_err(Error::file("read", &path))?;
        let control = ControlFile::parse(&bytes, self.job.cluster.major);
        Ok((
            bytes,
            control.map_err(|error| {
                failure(format!("the scratch cluster is of another version: {error}"))
            })?,
        ))
    }

    fn write_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.job.files.as_owner(|| fs::write(path, bytes)).map_err(Error::file("write", path))
    }

    /// Removes a folder's files, and keeps its subfolders.
    fn empty_folder(&self, folder: &Path) -> Result<()> {
        let remove = |entry: io::Result<fs::DirEntry>| {
            let path = entry?.path();
            if path.is_dir() { Ok(()) } else { fs::remove_file(path) }
        };
        self.job
            .files
            .as_owner(|| fs::read_dir(folder)?.try_for_each(remove))
            .map_err(Error::file("empty", folder))
    }

    /// Calls `work` with the segment file that has a relation's block, and with the block's offset.
    fn with_file(
        &self,
        relation: u32,
        block: u32,
        work: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> Result<()> {
        let ControlFile { segment_blocks, block_size, .. } = self.job.cluster.control;
        let path = self.folder.join(match block / segment_blocks {
            0 => format!("pages/{relation}"),
            segment => format!("pages/{relation}.{segment}"),
        });
        let open =
            || OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path);
        let offset = u64::from(block % segment_blocks) * u64::from(block_size);
        self.job
            .files
            .as_owner(open)
            .and_then(|file| work(&file, offset))
            .map_err(Error::file("use", &path))
    }
}

fn failure(problem: String) -> Error {
    let hint = "check that --scratch has room, and name the server's own bin folder with --pg-bin";
    Error::new(ErrorKind::Failed, problem, hint)
}
