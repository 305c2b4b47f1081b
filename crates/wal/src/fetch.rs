//! `restore_command`. "Absent" makes a server end its recovery, so it is the answer only when the
//! file is proven not to be there and no later WAL is.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pgformat::Lsn;
use pgformat::wal::{History, Segment, history_name, parse_history_name};
use quietio::{Crew, Observer};
use repo::{Archive, BackupId, ClusterIdentity, Decoder, FRAME_BYTES, Piecemeal, Repository};

use crate::home::{Home, check_name};
use crate::spool::Spool;
use crate::stock::Content;
use crate::{Error, Result, Stock};

/// What `restore` knew when it wrote the command.
#[derive(Debug, Clone, Default)]
pub struct Terms {
    /// From the end of the backup's own WAL to the end of what was found unbroken.
    pub proven: Option<Range<Lsn>>,
    /// The server has a target at the end of that, and fails by itself if the WAL ends sooner.
    pub has_target: bool,
    pub accept_loss: bool,
    pub lease: Option<BackupId>,
}

pub enum Fetched {
    /// With the lock that a prefetcher is to inherit, if one should be started.
    Served(Option<File>),
    Absent,
}

pub struct Fetch<'a> {
    pub repository: &'a Repository,
    pub crew: &'a Crew,
    pub observer: &'a dyn Observer,
    pub name: &'a str,
    pub destination: &'a Path,
    pub terms: Terms,
}

struct Place<'a> {
    home: Home<'a>,
    generation: u32,
    cluster: ClusterIdentity,
    archive: Archive<'a>,
    spool: Option<Spool>,
}

/// A file on its way out.
struct Output {
    content: Content,
    path: PathBuf,
    file: File,
}

impl<'a> Fetch<'a> {
    fn place(&self) -> Result<Place<'a>> {
        check_name(self.name)?;
        let home = Home::of(self.destination)?;
        let (generation, cluster) = home.generation(self.repository)?;
        self.repository.require_identity()?;
        // Only a server, which names its destination so, comes back for the next segment.
        let is_server = home.cluster.is_some()
            && self
                .destination
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"RECOVERY"));
        let spool = Spool::new(home.wal_folder, self.repository, generation).filter(|_| is_server);
        Ok(Place { home, generation, cluster, archive: self.repository.archive(generation), spool })
    }

    pub fn run(&self) -> Result<Fetched> {
        if let Some(lease) = self.terms.lease {
            // The server's user may be unable to write there, and WAL that expires is noticed.
            let _ = self.repository.renew_lease(lease);
        }
        let place = self.place()?;
        let Some((segment, "")) = Segment::parse(self.name, place.cluster.wal_segment_size) else {
            return self.other_file(&place);
        };
        let Some(proven) = &self.terms.proven else { return self.segment(&place, segment) };
        let is_unneeded = proven.is_empty() || segment.start >= proven.end;
        if place.home.has(self.name)
            && (segment.end() <= proven.start
                || (self.terms.has_target && proven.is_empty() && segment.start < proven.start))
        {
            // The backup's own copy is enough, and was checked.
            return Ok(Fetched::Absent);
        }
        match self.segment(&place, segment) {
            // The server reads ahead of its target, and must not fail for what it finds there.
            Err(error) if self.terms.has_target && is_unneeded => {
                self.observer
                    .warn(&format!("{segment} is after the target, and is withheld: {error}"));
                Ok(Fetched::Absent)
            }
            Ok(Fetched::Absent)
                if !is_unneeded && segment.end() > proven.start && !self.will_stream(&place) =>
            {
                Err(hole(segment, "it was there when the backup was restored"))
            }
            outcome => outcome,
        }
    }

    /// Such a standby gets the unfinished segment from its primary, and does not promote for want
    /// of a file.
    fn will_stream(&self, place: &Place<'_>) -> bool {
        place.home.is_standby() && !self.terms.has_target
    }

    fn other_file(&self, place: &Place<'_>) -> Result<Fetched> {
        // Recovery asks for history files as it begins and as it ends.
        place.spool.iter().for_each(Spool::clear);
        // The backup's own is right even where another timeline has had the same number.
        if self.terms.proven.is_some() && place.home.has(self.name) {
            return Ok(Fetched::Absent);
        }
        if let Some(file) = place.archive.open(self.name)? {
            return self.serve(Content::Stored(file), None).map(|()| Fetched::Served(None));
        }
        let timeline = parse_history_name(self.name).filter(|it| it.0 > 1);
        if let Some(timeline) = timeline.filter(|_| {
            !place.home.is_standby() && !place.home.has(self.name) && self.terms.proven.is_none()
        }) {
            let stock = Stock::with_runs(
                self.repository,
                place.generation,
                &place.cluster,
                Default::default(),
            )?;
            if stock.segments.keys().any(|segment| segment.timeline == timeline) {
                return Err(hole(self.name, "the archive has WAL of that timeline"));
            }
        }
        Ok(Fetched::Absent)
    }

    fn segment(&self, place: &Place<'_>, segment: Segment) -> Result<Fetched> {
        // For want of its timeline's first file, a standby would follow the parent past the fork.
        let is_left = |history: History| {
            history.span_of(segment.timeline).is_some()
                && !history.includes(segment.timeline, segment.end())
        };
        if self.will_stream(place) && place.home.newest_history().is_some_and(is_left) {
            return Ok(Fetched::Absent);
        }
        let is_prefetched =
            place.spool.as_ref().is_some_and(|it| it.take(segment, self.destination));
        if !is_prefetched {
            match place.archive.open(self.name)? {
                Some(file) => self.serve(Content::Stored(file), Some(segment))?,
                None if self.will_stream(place) && !self.is_in_pieces(place, segment)? => {
                    return Ok(Fetched::Absent);
                }
                None => return self.unfinished(place, segment),
            }
        }
        let has_next = || place.archive.has(&segment.next().to_string()).unwrap_or(false);
        let spool = place.spool.as_ref().filter(|spool| spool.runs_low(segment) && has_next());
        Ok(Fetched::Served(spool.and_then(Spool::claim)))
    }

    fn is_in_pieces(&self, place: &Place<'_>, segment: Segment) -> Result<bool> {
        let names = place.archive.names_from(self.name)?;
        Ok(Piecemeal::reach(names.iter().filter_map(|name| Piecemeal::range(name)))
            == segment.size as usize)
    }

    fn unfinished(&self, place: &Place<'_>, segment: Segment) -> Result<Fetched> {
        let stock = Stock::open(self.repository, place.generation, &place.cluster)?;
        let content = stock.read(segment)?;
        let length = content.as_ref().map_or(0, Content::length);
        let path = place.home.wal_folder.join(self.name);
        let own_copy = (self.terms.proven.is_none() && place.home.has(self.name))
            .then(|| fs::read(&path).map_err(Error::file("read", &path)))
            .transpose()?;
        // A file of this name may also be an old one that waits to be written over.
        let has_whole_copy = own_copy.as_ref().is_some_and(|bytes| {
            bytes.len() == segment.size as usize
                && stock.reader_from(segment, bytes).feed(bytes, |_| {}).is_ok()
        });
        if length < segment.size as usize && !self.terms.has_target && !has_whole_copy {
            if content.as_ref().is_some_and(Content::has_hole)
                || self.goes_on_after(&stock, segment)?
            {
                return Err(hole(segment, "the archive has later WAL"));
            }
            if let Some(ring) = stock.lost_rings.first().filter(|_| !self.terms.accept_loss) {
                return Err(Error::refused(
                    format!("{segment} may have more commits in a receiver's ring, and {ring}"),
                    "let the server's user read that file, or add --accept-loss to restore_command",
                ));
            }
        }
        if let (Some(proven), Some(Content::Gathered { bytes, .. })) =
            (&self.terms.proven, &content)
        {
            // The padding after a switch need not have arrived.
            let reach = segment.start.0 + length.max(stock.valid_length(segment, bytes)) as u64;
            if !proven.is_empty() && Lsn(reach) < proven.end.min(segment.end()) {
                return Err(hole(segment, "more of it was there when the backup was restored"));
            }
        }
        // What is served replaces the copy in pg_wal, so it must not be the shorter.
        let own_length = match &self.terms.proven {
            Some(proven) => proven.start.0.saturating_sub(segment.start.0) as usize,
            None => own_copy.map_or(0, |bytes| stock.valid_length(segment, &bytes)),
        };
        match content.filter(|_| length > own_length) {
            Some(content) => self.serve(content, Some(segment)).map(|()| Fetched::Served(None)),
            None => Ok(Fetched::Absent),
        }
    }

    /// Where no restore has named the timeline, the server may be following any that continues this one.
    fn goes_on_after(&self, stock: &Stock<'_>, segment: Segment) -> Result<bool> {
        let history_of = |timeline| -> Result<Option<History>> {
            let text =
                stock.archive.open(&history_name(timeline))?.map(|it| it.read_all()).transpose()?;
            Ok(History::parse(timeline, &text.unwrap_or_default()).ok())
        };
        let start =
            history_of(segment.timeline)?.map_or(Lsn(0), |history| history.own_span().start);
        if segment.end() <= start {
            return Ok(false);
        }
        for &timeline in stock
            .histories
            .iter()
            .filter(|&&it| it > segment.timeline && self.terms.proven.is_none())
        {
            if history_of(timeline)?
                .is_some_and(|history| history.includes(segment.timeline, segment.end()))
            {
                return Ok(true);
            }
        }
        Ok(stock
            .segments
            .keys()
            .any(|it| it.timeline == segment.timeline && it.start > segment.start))
    }

    /// Recovery takes only segments of full size, and reads zeros as the end of the WAL.
    fn serve(&self, content: Content, segment: Option<Segment>) -> Result<()> {
        let output = Output::create(content, segment, self.destination.to_owned());
        self.write([output].into_iter(), |_| Ok(()))
            .inspect_err(|_| drop(fs::remove_file(self.destination)))
    }

    /// Fetches the segments after this one, until the spool is full or the archive ends. The
    /// caller holds the spool's lock. Any failure is left for the fetch of that segment to meet.
    pub fn prefetch(&self) -> Result<()> {
        let place = self.place()?;
        let (Some(spool), Some((served, _))) =
            (&place.spool, Segment::parse(self.name, place.cluster.wal_segment_size))
        else {
            return Ok(());
        };
        spool.discard_others(served);
        let outputs = spool.wanted_after(served).map_while(|segment| {
            let file = place.archive.open(&segment.to_string()).ok()??;
            (file.length() == segment.size as usize).then_some(())?;
            Some(Output::create(
                Content::Stored(file),
                Some(segment),
                spool.unfinished_path(segment),
            ))
        });
        self.write(outputs, |output| {
            let name = output.path.file_name().unwrap_or_default().to_string_lossy();
            Segment::parse(&name, served.size).map_or(Ok(()), |(segment, _)| spool.keep(segment))
        })
    }

    /// Through the page cache, from which the server is about to read.
    fn write(
        &self,
        outputs: impl Iterator<Item = Result<Output>> + Send,
        mut finish: impl FnMut(&Output) -> Result<()>,
    ) -> Result<()> {
        let tasks = outputs.flat_map(|output| match output.map(Arc::new) {
            Ok(output) => (0..output.content.length())
                .step_by(FRAME_BYTES)
                .map(|offset| Ok(((Arc::clone(&output), offset), FRAME_BYTES as u64)))
                .collect(),
            Err(error) => vec![Err(error)],
        });
        self.crew.run(
            tasks,
            |pool| (pool.take(), Decoder::default()),
            |(buffer, decoder), (output, offset)| {
                let length = output.content.read(offset, decoder, buffer)?;
                (output.file.write_all_at(&buffer[..length], offset as u64))
                    .map_err(Error::file("write", &output.path))?;
                Ok((offset + length == output.content.length()).then_some(output))
            },
            |finished| finished.map_or(Ok(()), |output| finish(&output)),
        )
    }
}

impl Output {
    fn create(content: Content, segment: Option<Segment>, path: PathBuf) -> Result<Self> {
        let mut options = File::options();
        let create = options.write(true).create(true).truncate(true).mode(0o640).open(&path);
        let size = segment.map_or(0, |segment| segment.size.into());
        let file = create
            .and_then(|file| file.set_len(size).map(|()| file))
            .map_err(Error::file("create", &path))?;
        // The server will write over this file when it recycles it.
        quietio::preallocate(&file, 0, size);
        Ok(Output { content, path, file })
    }
}

fn hole(name: impl std::fmt::Display, evidence: &str) -> Error {
    Error::refused(
        format!("{name} is missing or unfinished, yet {evidence}; recovery must not end here"),
        "bring the file back, or restore again with a target before it; `pgquiet verify` shows the gaps",
    )
}
