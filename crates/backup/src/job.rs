//! The steps of a backup, in order.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use cluster::{
    Configuration, DataDirectory, Inventory, Locations, Replication, Server, Session, Stopped,
};
use nix::unistd::{Uid, User};
use pacing::Governor;
use pgformat::control::{self, ControlFile};
use pgformat::label::{self, BackupLabel};
use pgformat::manifest::WalRange;
use pgformat::{Lsn, relation};
use quietio::{Crew, Interrupt, Observer, Reader, WriteWindow};
use repo::{
    Blob, ClusterIdentity, CorruptFile, Draft, Entry, Lineage, ListingWriter, Listings, PackKind,
    PackWriter, Parent, RawPath, Repository, Root, Sizes, Source, Tablespace,
};

use crate::added::{self, MemoryStorer};
use crate::basis::Footing;
use crate::copy::{Copied, Copier, SuspectFile};
use crate::error::both;
use crate::pages::PageChecker;
use crate::verdict::Trial;
use crate::wal::{self, StoredWal, WalProgress, WalStart};
use crate::{Checkpoint, Error, Finding, Options, Outcome, Result};

const SLOT_ADVANCE_INTERVAL: Duration = Duration::from_secs(1);
/// The WAL has a window of its own, so that it never waits behind paced work.
const WAL_WINDOW_BYTES: u64 = 1 << 20;

/// Takes a backup. Success means that it is durable, with all the WAL that it needs.
pub fn run(
    options: &Options,
    repository: &Repository,
    crew: &Crew,
    reader: &Reader,
    governor: &Governor,
    observer: &dyn Observer,
) -> Result<Outcome> {
    // Everything that can refuse does so before the repository is touched or a checkpoint is asked for.
    let mut server = Server::connect(&options.target, crew.pacer.interrupt())?;
    server.check_fit_for_backup()?;
    Replication::open(&server)?;
    let locations = server.locations()?;
    let mut session = Session::open(server)?;
    let directory = DataDirectory::of_session(
        &session,
        options.data_directory.as_ref().unwrap_or(&locations.data_directory),
    )?;
    if let Some(folder) =
        options.repository_folder.as_ref().filter(|folder| lies_within(folder, &directory))
    {
        return Err(Error::RepositoryInCluster(folder.clone()));
    }
    let (_, control) = directory.control_file(session.server.major)?;
    let cluster = ClusterIdentity::new(session.server.major, &control);
    let generation = repository.admit(&cluster)?;
    session.server.be_watched_by(governor, observer)?;

    let draft = Draft::begin(repository, options.pack_bytes)?;
    let job = Job {
        options,
        draft: &draft,
        crew,
        reader,
        observer,
        directory,
        locations,
        cluster,
        generation,
    };
    let outcome = job.take_backup(&mut session);
    if let Err(error) = &outcome {
        // Leftovers are worth keeping for the next run, unless they are what filled the disk.
        let disk_is_full = matches!(error, Error::Repository(error) if error.is_out_of_space());
        if (disk_is_full || draft.stored_bytes() == 0)
            && let Err(error) = draft.discard()
        {
            observer.warn(&format!("could not remove this backup's leftovers: {error}"));
        }
    }
    outcome
}

/// The cluster that a backup with these connection settings would be of.
pub fn identify(
    target: &cluster::Target,
    data_directory: Option<&Path>,
    interrupt: &Interrupt,
) -> Result<ClusterIdentity> {
    let mut server = Server::connect(target, interrupt)?;
    server.check_fit_for_backup()?;
    let locations = server.locations()?;
    let session = Session::open(server)?;
    let directory =
        DataDirectory::of_session(&session, data_directory.unwrap_or(&locations.data_directory))?;
    let (_, control) = directory.control_file(session.server.major)?;
    Ok(ClusterIdentity::new(session.server.major, &control))
}

fn lies_within(folder: &Path, directory: &DataDirectory) -> bool {
    let real = std::path::absolute(folder)
        .ok()
        .and_then(|folder| folder.ancestors().find_map(|existing| existing.canonicalize().ok()));
    real.zip(directory.path.canonicalize().ok())
        .is_some_and(|(folder, directory)| folder.starts_with(directory))
}

pub(crate) struct Job<'a> {
    pub options: &'a Options,
    pub draft: &'a Draft<'a>,
    crew: &'a Crew,
    reader: &'a Reader,
    pub observer: &'a dyn Observer,
    pub directory: DataDirectory,
    locations: Locations,
    cluster: ClusterIdentity,
    pub generation: u32,
}

/// The result of the part of a backup that runs beside the WAL stream.
struct Files {
    copied: Copied,
    listing: Blob,
    tablespaces: Vec<Tablespace>,
    has_tablespace_in_place: bool,
    configuration: Configuration,
    control_bytes: Vec<u8>,
}

impl<'a> Job<'a> {
    pub fn interrupt(&self) -> &Interrupt {
        self.crew.pacer.interrupt()
    }

    fn packs(&self, kind: PackKind) -> PackWriter<'a> {
        let window = match kind {
            PackKind::Wal => Arc::new(WriteWindow::new(WAL_WINDOW_BYTES)),
            _ => Arc::clone(self.crew.pacer.window()),
        };
        PackWriter::new(self.draft, kind, window)
    }

    fn take_backup(&self, session: &mut Session) -> Result<Outcome> {
        let label = self.options.label.clone().unwrap_or_default();
        let (start_lsn, started_at) = self.start(session, &label)?;
        let (_, control) = self.directory.control_file(self.cluster.major)?;
        let history = self.open_replication(&session.server, &control)?.timeline_history()?;
        let start = WalStart {
            major: self.cluster.major,
            control: &control,
            timeline: control.timeline,
            lsn: start_lsn,
        };
        let footing = self.find_footing(&mut session.server, start, history.as_deref())?;
        let replication = self.open_replication(&session.server, &control)?;

        let mut listings = ListingWriter::new(self.packs(PackKind::Listings));
        footing.parent.iter().try_for_each(|parent| listings.build_on(parent))?;
        let progress = WalProgress { received: AtomicU64::new(start_lsn.0), stop: OnceLock::new() };
        let ((mut files, stopped), wal) = std::thread::scope(|scope| {
            let storer = MemoryStorer::new(self.packs(PackKind::Wal), self.options.compression);
            let wal = scope.spawn(|| {
                self.interrupt()
                    .raise_if_failed(|| wal::store(replication, start, &progress, storer))
            });
            let files = self.interrupt().raise_if_failed(|| {
                self.copy_and_stop(session, start, &footing, &progress, &mut listings)
            });
            both(files, wal.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        let written_label = BackupLabel::parse(&stopped.backup_label)?;
        if (written_label.start_lsn, written_label.timeline) != (start.lsn, start.timeline) {
            return Err(Error::ServerChanged);
        }

        let suspects = std::mem::take(&mut files.copied.suspect_files);
        let (corrupt_files, pages_replaced_by_wal) =
            self.judge(suspects, &wal, start, stopped.lsn, &mut session.server)?;
        let source = self.describe_source(
            &mut session.server,
            &control,
            &files,
            &stopped,
            &wal,
            footing.lineage.clone(),
        )?;
        let added = self.store_added(&files, &stopped)?;
        let mut sizes = Sizes {
            files: files.copied.files
                + added.iter().filter(|entry| entry.content != repo::Content::Directory).count()
                    as u64,
            cluster_bytes: files.copied.bytes + added.iter().map(Entry::size).sum::<u64>(),
            wal_segments: wal.segments.len() as u64,
            reused_bytes: files.copied.reused_bytes,
            stored_bytes: 0,
        };
        let added = listings.write_listing(added)?;
        let wal = listings.write_listing(wal.other_entries.into_iter().chain(wal.segments))?;
        listings.seal()?;
        sizes.stored_bytes = self.draft.stored_bytes();

        let root = Root {
            id: self.draft.id(),
            label,
            generation: self.generation,
            cluster: self.cluster.clone(),
            started_at,
            stopped_at: stopped.at,
            wal_ranges: vec![WalRange {
                timeline: start.timeline,
                start: start.lsn,
                end: stopped.lsn,
            }],
            source,
            compression: self.options.compression.to_string(),
            basis: footing.basis(self.options.finding),
            sizes,
            listings: Listings { files: files.listing, added, wal },
            corrupt_files,
        };
        self.interrupt().check()?;
        self.draft.publish(&root)?;
        Ok(Outcome {
            root,
            read_bytes: files.copied.read_bytes,
            fallback_reason: footing.doubt,
            audit: Some(files.copied.audit).filter(|_| self.options.finding == Finding::Audit),
            pages_checked: files.copied.pages_checked,
            pages_replaced_by_wal,
        })
    }

    fn start(&self, session: &mut Session, label: &str) -> Result<(Lsn, jiff::Timestamp)> {
        let fast = match self.options.checkpoint {
            Checkpoint::Auto => !session.server.is_busy()?,
            chosen => chosen == Checkpoint::Fast,
        };
        if !fast {
            self.observer.note(
                "the checkpoint is spread out to spare the server, which can take most of checkpoint_timeout; \
                 --checkpoint fast does not wait",
            );
        }
        self.observer.phase(
            if fast { "waiting for a fast checkpoint" } else { "waiting for a spread checkpoint" },
            None,
        );
        let label = if label.is_empty() {
            format!("pgquiet {}", self.draft.id())
        } else {
            label.to_owned()
        };
        Ok(session.start(&label, fast)?)
    }

    /// Opened only now, since an idle connection might not outlast a spread checkpoint.
    fn open_replication(&self, server: &Server, control: &ControlFile) -> Result<Replication> {
        let replication = Replication::open(server)?;
        if replication.system_identifier != control.system_identifier {
            return Err(cluster::Error::OtherDirectory(self.directory.path.clone()).into());
        }
        if replication.timeline != control.timeline {
            let problem = format!(
                "the standby is on timeline {}, but its last restartpoint is on {}",
                replication.timeline, control.timeline
            );
            return Err(cluster::Error::Unfit {
                problem,
                hint: "run CHECKPOINT on the primary, then run the backup again",
            }
            .into());
        }
        Ok(replication)
    }

    /// Copies on another thread, because the session must keep moving the slot meanwhile.
    fn copy_and_stop(
        &self,
        session: &mut Session,
        start: WalStart<'_>,
        footing: &Footing<'a>,
        progress: &WalProgress,
        listings: &mut ListingWriter<'a>,
    ) -> Result<(Files, Stopped)> {
        let (files, ()) = std::thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let files = scope.spawn(move || {
                let _running = running;
                self.copy_files(start, footing, progress, listings)
            });
            let kept_alive = self.interrupt().raise_if_failed(|| {
                while ended.recv_timeout(SLOT_ADVANCE_INTERVAL)
                    == Err(mpsc::RecvTimeoutError::Timeout)
                {
                    session.release_wal_before(Lsn(progress.received.load(Ordering::Relaxed)))?;
                }
                Ok(())
            });
            both(files.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), kept_alive)
        })?;
        self.observer.phase("finishing the WAL", None);
        let stopped = session.stop()?;
        progress.stop.get_or_init(|| stopped.lsn);
        Ok((files, stopped))
    }

    fn copy_files(
        &self,
        start: WalStart<'_>,
        footing: &Footing<'a>,
        progress: &WalProgress,
        listings: &mut ListingWriter<'a>,
    ) -> Result<Files> {
        self.observer.phase("listing the files", None);
        let version_directory =
            relation::tablespace_directory(start.major, start.control.catalog_version);
        let Inventory { mut items, tablespaces, has_tablespace_in_place, warnings } =
            Inventory::take(
                &self.directory.path,
                &version_directory,
                self.options.repository_folder.as_deref(),
                self.interrupt(),
            )?;
        let configuration = Configuration::gather(&self.locations, &self.directory)?;
        warnings
            .iter()
            .chain(&configuration.warnings)
            .for_each(|warning| self.observer.warn(warning));
        items.retain(|item| {
            item.path != control::PATH.as_bytes() && !configuration.replaces(&item.path)
        });

        let leftovers = (self.options.finding != Finding::Nothing)
            .then(|| self.draft.claim_leftovers())
            .transpose()?
            .filter(|found| !found.is_empty());
        if leftovers.is_some() {
            self.observer.note(
                "reusing what an interrupted backup stored, wherever the cluster still matches it",
            );
        }
        let copier = Copier {
            directory: &self.directory,
            draft: self.draft,
            leftovers: leftovers.as_ref(),
            parent: footing.parent.as_ref(),
            summaries: footing.summaries.as_ref(),
            audit: self.options.finding == Finding::Audit,
            checker: PageChecker { control: start.control, wal_position: &progress.received },
            compression: self.options.compression,
            crew: self.crew,
            reader: self.reader,
            observer: self.observer,
        };
        let copied = copier.copy(items, listings)?;
        for damage in footing.parent.iter().flat_map(Parent::shunned) {
            self.observer.warn(&format!("{damage}, so this backup does not build on it"));
        }
        // Last, because a standby's backup is consistent only from the point that this copy names.
        let (control_bytes, _) = self.directory.control_file(start.major)?;
        let tablespaces = tablespaces
            .iter()
            .map(|(oid, location)| Tablespace { oid: *oid, location: location.into() })
            .collect();
        Ok(Files {
            copied,
            listing: listings.end_listing()?,
            tablespaces,
            has_tablespace_in_place,
            configuration,
            control_bytes,
        })
    }

    /// Returns the corrupt files, and how many pages were excused.
    fn judge(
        &self,
        suspects: Vec<SuspectFile>,
        wal: &StoredWal,
        start: WalStart<'_>,
        stop: Lsn,
        server: &mut Server,
    ) -> Result<(Vec<CorruptFile>, u64)> {
        let mut trial = Trial::new(suspects, stop);
        if trial.has_suspects() {
            self.observer.phase("looking for bad pages in the WAL", None);
            wal::replay(
                &wal.segments,
                self.draft.repository(),
                start,
                stop,
                self.interrupt(),
                |record| {
                    record.blocks().iter().for_each(|reference| trial.hear(reference));
                },
            )?;
        }
        let excused = trial.excused_pages();
        let (relations, mut files): (Vec<_>, Vec<_>) = trial.corrupt_files().into_iter().unzip();
        for (file, name) in files.iter_mut().zip(server.relation_names(&relations)) {
            (file.database, file.relation) = (name.database, name.relation);
        }
        Ok((files, excused))
    }

    fn describe_source(
        &self,
        server: &mut Server,
        control: &ControlFile,
        files: &Files,
        stopped: &Stopped,
        wal: &StoredWal,
        lineage: Lineage,
    ) -> Result<Source> {
        // One that was dropped before the listing is still needed by the WAL from before the drop.
        let mut tablespaces = files.tablespaces.clone();
        for (oid, location) in label::parse_tablespace_map(&stopped.tablespace_map)? {
            if location.starts_with(b"/") && tablespaces.iter().all(|listed| listed.oid != oid) {
                tablespaces.push(Tablespace { oid, location: RawPath(location) });
            }
        }
        for Tablespace { location, .. } in &wal.created_tablespaces {
            self.observer.warn(&format!(
                "the tablespace at {location:?} was created during the backup, so this backup can restore it only to \
                 that path; the next backup will not have this limit"
            ));
        }
        let mut settings = server.settings_missing_from_files()?;
        // Since 14.5, recovery panics at a folder in pg_tblspc unless this allows it.
        if files.has_tablespace_in_place && server.version_num() >= 14_00_05 {
            settings.insert("allow_in_place_tablespaces".into(), "on".into());
        }
        Ok(Source {
            server_version_num: server.version_num(),
            standby: server.standby,
            data_checksums: control.data_checksums,
            data_directory: (&self.locations.data_directory).into(),
            data_directory_mode: self.directory.metadata.mode() & 0o777,
            owner: User::from_uid(Uid::from_raw(self.directory.metadata.uid()))
                .ok()
                .flatten()
                .map(|user| user.name),
            tablespaces,
            tablespaces_created_in_wal: wal.created_tablespaces.clone(),
            settings,
            enabled_subscriptions: server.enabled_subscriptions()?,
            lineage: Lineage { shrunk_files: files.copied.shrunk_files.clone(), ..lineage },
        })
    }

    fn store_added(&self, files: &Files, stopped: &Stopped) -> Result<Vec<Entry>> {
        let configuration = &files.configuration.files;
        let mut storer = MemoryStorer::new(self.packs(PackKind::Files), self.options.compression);
        let mut entries: Vec<_> =
            added::folders_of(configuration.keys().map(|path| path.as_path())).collect();
        for (path, text) in configuration {
            entries.push(storer.file(path, text)?);
        }
        entries.push(storer.file("backup_label", &stopped.backup_label)?);
        entries.push(storer.file(control::PATH, &files.control_bytes)?);
        storer.packs.seal()?;
        Ok(entries)
    }
}
