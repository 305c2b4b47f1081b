//! `wal push`, which a server runs as its `archive_command`, and an administrator runs to save an old pg_wal.
//!
//! The server may recycle a file as soon as the command succeeds, so success means that the file's WAL is
//! durable in the repository. A segment is checked against its name and the cluster first, and an archived
//! segment with different WAL is never replaced.
//!
//! When segments queue up, a background process stores them in parallel, and the server's later calls for
//! them have little left to do. The background process never changes archive_status: the server still asks
//! for each segment, so any command that follows `wal push` in `archive_command` misses none.

mod destination;
mod overlap;
mod skipped;
mod unfinished;

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use history::records;
use history::wal_archive::PARTIAL_SUFFIX;
use pgformat::Lsn;
use pgformat::wal::{Segment, SegmentHeader};
use quietio::{Digest, Error, FRAME_BYTES, Reader, Result, SourceFile, WorkerPool};
use repo::{ClusterIdentity, Compression, Repository, WalFrame, split_damage};

use self::destination::writer_for;
use self::overlap::Overlap;
use self::unfinished::{
    ValidPrefix, is_recycled_from_ancestor, prefix_of_ready, prefix_of_unrequested, valid_prefix,
};
use crate::wal::archive_choice::matches_stored;
use crate::wal::claims::Claims;
use crate::wal::publish::{ArchiveWriter, Conflict, conflict, mark_conflict};
use crate::wal::wal_dir::{PushDir, ServerWalDir, check_name};

/// The most queued WAL that one background process of `wal push` archives before it exits. That much takes
/// about a second, so the process ends soon after the server stops.
const BYTES_AHEAD: u32 = 512 << 20;
/// The largest possible `wal_segment_size`.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// One run of `archive_command`.
pub struct Push<'a> {
    pub repository: &'a Repository,
    pub compression: Option<Compression>,
    pub workers: &'a WorkerPool,
    pub reader: &'a Reader,
}

/// An open file in pg_wal that [`Push::open`] has found fit to be archived.
struct Input {
    name: String,
    file: SourceFile,
}

impl Push<'_> {
    /// Archives the file at `path` durably, or only its valid prefix if it is an unfinished WAL segment. If
    /// more segments wait to be archived, locks them and returns the file descriptor that holds the locks, so
    /// that [`Push::work_ahead`] can archive them in another process.
    pub fn run(&self, path: &Path) -> Result<Option<File>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        check_name(&name)?;
        let wal_dir = ServerWalDir::of(path)?;
        if !wal_dir.is_in_recovery() {
            wal_dir.remember_membership();
        }
        let dir @ PushDir { wal_dir, cluster, .. } = &self.admit(wal_dir)?;
        let input = self.open(dir, &name)?;
        let writer = writer_for(self.repository, self.compression, dir, &name)?;
        let segment = Segment::parse(&name, cluster.wal_segment_size).filter(|it| it.1.is_empty());
        let claims = Claims::open(wal_dir.path, self.repository.location());
        claims.iter().for_each(|claims| claims.wait_for_release(&name));
        if let Ok(Some(stored)) = split_damage(writer.archive.open(&name))?
            && stored.origin() == Some(file_identity(input.file.metadata()))
        {
            // A background process has already archived this very file, but may have died before it synced
            // the directory entry.
            writer.archive.make_durable(&name)?;
        } else {
            skipped::store_before(&name, dir, &writer)?;
            let is_requested = segment.is_some_and(|(it, _)| wal_dir.has_status(it, "ready"));
            self.store_one(input, dir, &writer).inspect_err(|error| {
                if is_requested {
                    mark_conflict(&writer.archive, error)
                }
            })?;
        }
        Ok(claims.zip(segment).and_then(|(claims, (segment, _))| {
            let next = queued_after(segment, wal_dir).next()?.to_string();
            let is_wanted = !claims.is_taken(&next) && !writer.archive.has(&next).ok()?;
            (is_wanted && queued_after(segment, wal_dir).all(|it| claims.take(&it.to_string())))
                .then_some(claims.directory)
        }))
    }

    /// In a background process, archives the waiting WAL segments after `path`, which [`Push::run`] has
    /// locked for that process.
    pub fn work_ahead(&self, path: &Path, claims: File) -> Result<()> {
        let dir @ PushDir { wal_dir, cluster, .. } = &self.admit(ServerWalDir::of(path)?)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let writer = writer_for(self.repository, self.compression, dir, &name)?;
        let own_claims = Claims { directory: claims, repository: self.repository.location() };
        let parsed = Segment::parse(&name, cluster.wal_segment_size);
        let observed = Claims::open(wal_dir.path, self.repository.location());
        let (Some((segment, _)), Some(observed)) = (parsed, observed) else { return Ok(()) };
        let inputs = queued_after(segment, wal_dir)
            .take_while(|&it| {
                observed.is_taken(&it.to_string()) && prefix_of_ready(it, dir).is_none()
            })
            .map_while(|it| self.open(dir, &it.to_string()).ok());
        let store = |input: &Input, frames: &[WalFrame], may_finish: &dyn Fn() -> bool| {
            // Checks that the segment file was not recycled while this background process read it. That can
            // happen if `archive_command` has meanwhile archived the segment itself and reported success.
            let path = wal_dir.path.join(&input.name);
            let origin = file_identity(input.file.metadata());
            let current = fs::metadata(&path).map_err(Error::file("examine", &path))?;
            if file_identity(&current) != origin {
                let problem = format!("{path:?} changed while it was being archived");
                return Err(Error::refused(problem, "run `pgquiet wal push` on the file again"));
            }
            let is_stored = writer.store_in_turn(&input.name, frames, origin, may_finish)?;
            is_stored.then(|| own_claims.release(&input.name));
            Ok(is_stored)
        };
        std::thread::scope(|scope| {
            let (mut overlap, store) = (Overlap::new(scope), &store);
            let compressed =
                self.compress_and_store(inputs.collect(), wal_dir, &writer, |input, frames| {
                    match self.repository.is_remote() {
                        true => overlap.start(move |may_finish| store(&input, &frames, may_finish)),
                        false => store(&input, &frames, &|| true).map(drop),
                    }
                });
            overlap.finish().and(compressed)
        })
    }

    /// Finds the cluster that the WAL directory belongs to, and its generation in the repository (each
    /// pg_upgrade begins one). Creates the repository or the generation if need be. A file from outside any
    /// data directory is taken to belong to the newest generation.
    fn admit<'d>(&self, wal_dir: ServerWalDir<'d>) -> Result<PushDir<'d>> {
        let (generation, cluster) = match &wal_dir.cluster {
            Some(cluster) => {
                self.repository.consult_data_directory(wal_dir.data_directory(), true);
                (self.repository.admit(cluster)?, cluster.clone())
            }
            None => wal_dir.generation(self.repository)?,
        };
        Ok(PushDir { wal_dir, generation, cluster })
    }

    /// Archives the one file that `wal push` was given. If the archive has other contents under that name,
    /// resolves the harmless cases, in which one of the two is an unfinished segment.
    fn store_one(&self, input: Input, dir: &PushDir<'_>, writer: &ArchiveWriter<'_>) -> Result<()> {
        let PushDir { wal_dir, cluster, .. } = dir;
        let name = input.name.clone();
        if let Some((segment, "")) = Segment::parse(&name, cluster.wal_segment_size) {
            if wal_dir.has_status(segment, "ready") {
                if let Some(bytes) = prefix_of_ready(segment, dir) {
                    return writer.store_prefix(segment, &bytes);
                }
            } else if let Some(prefix) = prefix_of_unrequested(segment, dir)? {
                return store_unrequested_prefix(segment, prefix, wal_dir, writer);
            }
        }
        let store =
            |input: Arc<Input>, frames: Vec<WalFrame>| writer.store(&input.name, &frames, None);
        let conflict = match self.compress_and_store(vec![input], wal_dir, writer, store) {
            Err(error) if error.cause::<Conflict>().is_some() => error,
            outcome => return outcome,
        };
        let Some((segment, suffix)) = Segment::parse(&name, cluster.wal_segment_size) else {
            return Err(conflict);
        };
        let path = wal_dir.path.join(&name);
        let bytes = fs::read(&path).map_err(Error::file("read", &path))?;
        match suffix {
            // The archive already has a different `.partial` file of this segment, from another standby that
            // was promoted within the same segment and had received a different amount of WAL. This file's
            // valid WAL is stored under a name that includes its length.
            PARTIAL_SUFFIX => writer.store_prefix(segment, &valid_prefix(segment, bytes, dir)),
            "" if is_stored_unfinished(&writer.archive, segment, &bytes, cluster)? => {
                writer.replace_bytes(&name, &bytes)
            }
            _ => Err(conflict),
        }
    }

    /// Opens a file in pg_wal. A segment must belong to this cluster and hold the WAL that its name stands
    /// for.
    fn open(&self, dir: &PushDir<'_>, name: &str) -> Result<Input> {
        let path = dir.wal_dir.path.join(name);
        let file = self.reader.open(&path).map_err(Error::file("open", &path))?;
        let length = file.metadata().len();
        if !file.metadata().is_file() || !(1..=MAX_FILE_BYTES).contains(&length) {
            let cause = "the WAL file is empty, larger than 1 GiB, or not a regular file";
            return Err(not_archived(&path, cause));
        }
        let parsed = Segment::parse(name, dir.cluster.wal_segment_size);
        if let Some((segment, "" | PARTIAL_SUFFIX)) = parsed {
            let mut start = [0; SegmentHeader::BYTES];
            file.read_at(&mut start, 0).map_err(Error::file("read", &path))?;
            check_segment(&path, segment, &start, length, dir)?;
        }
        Ok(Input { name: name.into(), file })
    }

    /// Compresses the WAL files in parallel and passes each one's compressed data to `store`. The files are
    /// passed in order, so that a reader of the archive never sees a gap.
    fn compress_and_store(
        &self,
        inputs: Vec<Input>,
        wal_dir: &ServerWalDir<'_>,
        writer: &ArchiveWriter<'_>,
        mut store: impl FnMut(Arc<Input>, Vec<WalFrame>) -> Result<()>,
    ) -> Result<()> {
        let tasks = inputs.into_iter().map(Arc::new).flat_map(|input| {
            let ranges = quietio::file_ranges(input.file.metadata().len());
            ranges.map(move |range| Ok(((Arc::clone(&input), range), FRAME_BYTES as u64)))
        });
        let mut frames = Vec::new();
        self.workers.run(
            tasks,
            |pool| (pool.take(), writer.encoder()),
            |(buffer, encoder), (input, range)| {
                let (bytes, scratch) = buffer.split_at_mut(range.length);
                let read = input.file.read_at(bytes, range.offset).and_then(|length| {
                    (length == bytes.len()).then_some(()).ok_or(ErrorKind::UnexpectedEof.into())
                });
                read.map_err(Error::file("read", &wal_dir.path.join(&input.name)))?;
                Ok((encoder.encode_wal(bytes, scratch), range.is_last.then_some(input)))
            },
            |(frame, finished)| {
                frames.push(frame);
                finished.map_or(Ok(()), |input| store(input, std::mem::take(&mut frames)))
            },
        )
    }
}

/// The segments that a background process may archive before the server asks for them: the consecutive ones
/// after `segment` that have a `.ready` file, up to [`BYTES_AHEAD`] of WAL in all.
fn queued_after(segment: Segment, wal_dir: &ServerWalDir<'_>) -> impl Iterator<Item = Segment> {
    let later = std::iter::successors(Some(segment.next()), |it| Some(it.next()));
    (later.take((BYTES_AHEAD / segment.size).max(1) as usize))
        .take_while(|&segment| wal_dir.has_status(segment, "ready"))
}

/// Checks that a file of `length` bytes, which begins with `start`, is `segment` of this cluster.
fn check_segment(
    path: &Path,
    segment: Segment,
    start: &[u8],
    length: u64,
    dir: &PushDir<'_>,
) -> Result<()> {
    let PushDir { wal_dir, cluster, .. } = dir;
    if start.iter().all(|&byte| byte == 0) {
        return Err(unused_file(path, "the file has zeros in place of a WAL segment header"));
    }
    let header = SegmentHeader::parse(start).map_err(|error| not_archived(path, error))?;
    let (major, system) = (header.major, header.system_identifier.to_string());
    if (major, &system) != (cluster.major, &cluster.system_identifier) {
        let cause = format!(
            "the WAL segment is from PostgreSQL {major} with system identifier {system}, not from {cluster}"
        );
        Err(not_archived(path, cause))
    } else if length != u64::from(segment.size) || header.segment_size != segment.size {
        let cause = format!("the file has {length} bytes, but a WAL segment has {}", segment.size);
        Err(not_archived(path, cause))
    } else if header.start != segment.start
        || header.timeline > segment.timeline
        || (is_recycled_from_ancestor(segment, &header, wal_dir)
            && !wal_dir.has_status(segment, "ready"))
    {
        let SegmentHeader { start, timeline, .. } = header;
        let cause = format!(
            "the segment file holds the WAL from {start} on timeline {timeline}, which is not what it is named for"
        );
        Err(unused_file(path, cause))
    } else {
        Ok(())
    }
}

fn not_archived(path: &Path, cause: impl Display) -> Error {
    Error::refused(
        format!("WAL file {path:?} was not archived: {cause}"),
        "check that --repo is this cluster's repository, and that the WAL file is as the server wrote it",
    )
}

/// The error for a file that holds none of the WAL that its name stands for.
fn unused_file(path: &Path, cause: impl Display) -> Error {
    let hint = "the server preallocates and recycles files in pg_wal for future WAL, and those need not be saved; \
                if the server did write this segment, push another copy of it";
    Error::refused(not_archived(path, cause).message, hint)
}

/// Archives the valid leading part of a segment that an administrator, and not the server, passed to `wal
/// push`. The segment may be unfinished or damaged. Damage is an error, but the WAL before it is archived
/// first, since there may be no other copy.
fn store_unrequested_prefix(
    segment: Segment,
    ValidPrefix { bytes, ends_at_damage }: ValidPrefix,
    wal_dir: &ServerWalDir<'_>,
    writer: &ArchiveWriter<'_>,
) -> Result<()> {
    let (path, has_wal) =
        (wal_dir.path.join(segment.to_string()), bytes.len() > SegmentHeader::BYTES);
    if has_wal {
        // Checks that this unfinished segment agrees with the WAL already archived for the same segment.
        // Storing alone would not detect a conflict, because an unfinished segment's archived name includes
        // its length, and so may be unused.
        if matches_stored(&writer.archive, segment, &bytes)? == Some(false) {
            return Err(conflict(&segment.to_string()));
        }
        writer.store_prefix(segment, &bytes)?;
    }
    if ends_at_damage {
        let end = Lsn(segment.start.0 + bytes.len() as u64);
        return Err(Error::refused(
            format!(
                "{path:?} was archived only up to {end}: the WAL record at that LSN is invalid, although the server wrote later WAL"
            ),
            "push an intact copy of the segment, such as a standby's; unless the repository has one, recovery cannot go past that point",
        ));
    }
    if has_wal { Ok(()) } else { Err(unused_file(&path, "the segment file holds no WAL record")) }
}

/// Whether the file that is archived as the whole `segment` is really unfinished, and its records are a
/// prefix of `bytes`, the new copy that is being pushed. Replacing such a file loses no WAL.
fn is_stored_unfinished(
    archive: &repo::WalObjects<'_>,
    segment: Segment,
    bytes: &[u8],
    cluster: &ClusterIdentity,
) -> Result<bool> {
    let is_readable = archive.repository().can_read_data()?;
    let Some(stored) = archive.open(&segment.to_string())?.filter(|_| is_readable) else {
        return Ok(false);
    };
    let mut stored = stored.read_all()?;
    let extent = records::measure(cluster, segment, &mut stored);
    Ok(extent.is_unfinished
        && extent.valid_length > 0
        && bytes.starts_with(&stored[..extent.valid_length]))
}

/// A digest of the file's inode, size and ctime. A segment does not change while it waits to be archived, so
/// an equal digest stands for equal contents.
fn file_identity(file: &Metadata) -> Digest {
    let identity = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    Digest::of(format!("{identity:?}").as_bytes())
}
