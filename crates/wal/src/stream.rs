//! A long-running receiver. It acknowledges a position only once its sink has made that durable.
//!
//! Each connection opens the sink afresh from what is on disk, so reconnecting and restarting after
//! a crash are one path. Both go on from the start of a segment, and compare what they hold.

mod folder;
mod overlap;
mod repository;
mod session;
mod storer;

use std::path::PathBuf;
use std::time::Duration;

use cluster::{Replication, Target};
pub use folder::Packing;
use pgformat::wal::Segment;
use pgformat::{Lsn, Timeline};
use quietio::{Interrupt, Observer};
use repo::{Compression, Repository};
use serde::Serialize;

use crate::{Error, Result};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const DUPLICATE_OBJECT: &str = "42710";

pub enum Destination<'a> {
    Repository(InRepository<'a>),
    Folder(InFolder),
}

pub struct InRepository<'a> {
    pub repository: &'a Repository,
    pub compression: Compression,
    /// By default, in the repository's folder.
    pub ring: Option<PathBuf>,
    /// Where it goes instead if there is no such folder, or if that must hold nothing in the clear.
    pub private_folder: PathBuf,
    pub ring_bytes: u64,
    /// How long the unfinished segment may be only in the ring.
    pub store_interval: Duration,
}

/// As pg_receivewal writes it.
pub struct InFolder {
    pub path: PathBuf,
    pub packing: Option<Packing>,
    pub sync: bool,
}

pub struct Options<'a> {
    pub target: Target,
    pub destination: Destination<'a>,
    pub slot: Option<String>,
    pub synchronous: bool,
    pub status_interval: Option<Duration>,
    /// Stop once the stream has passed this.
    pub end: Option<Lsn>,
    pub reconnect: bool,
    /// Go on from what the server still has, if it no longer has what comes next.
    pub skip_gap: bool,
    pub verbose: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub timeline: Option<Timeline>,
    pub durable_lsn: Option<Lsn>,
    pub received_bytes: u64,
    pub connections: u64,
    /// Of the last connection.
    pub ring_medium: Option<ring::Medium>,
    pub ring: Option<ring::Stats>,
}

/// Where the stream goes.
trait Sink {
    fn history(&mut self, timeline: Timeline, text: &[u8]) -> Result<()>;

    /// Each segment is written from its start, and in order. It may be left unfinished.
    fn write(&mut self, segment: Segment, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Makes all that was written durable.
    fn flush(&mut self) -> Result<()>;

    /// From here on, it is holding back what was written, and nothing may be acknowledged.
    fn withheld_from(&self) -> Option<Lsn> {
        None
    }
}

/// Where a sink would like the stream to begin.
#[derive(Default)]
struct Resume {
    /// Where its WAL ends.
    own: Option<Segment>,
    /// Worth trying before that: its gaps, and its last segment, to compare with the server's.
    earlier: Vec<Segment>,
    /// For a sink that has no WAL.
    wanted: Option<Lsn>,
}

struct Receiver<'a> {
    options: &'a Options<'a>,
    interrupt: &'a Interrupt,
    observer: &'a dyn Observer,
    report: Report,
    /// The server has said that it lacks the WAL before this.
    oldest_available: Lsn,
}

enum Ended {
    Finished,
    Disconnected,
    /// The server no longer has where we began, and there is another place to try.
    BeganTooEarly,
}

/// Returns once it is interrupted or has passed the end.
pub fn run(
    options: &Options<'_>,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<Report> {
    let report = Report::default();
    let mut receiver = Receiver { options, interrupt, observer, report, oldest_available: Lsn(0) };
    let mut last_complaint = String::new();
    loop {
        let (connections, received) = (receiver.report.connections, receiver.report.received_bytes);
        let error = match receiver.connect_and_receive() {
            Ok(Ended::Finished) => return Ok(receiver.report),
            Ok(Ended::BeganTooEarly) => continue,
            Ok(Ended::Disconnected) => {
                cluster::Error::Connect("the server has shut down".into()).into()
            }
            Err(Error::Interrupted(_) | Error::Server(cluster::Error::Interrupted(_))) => {
                return Ok(receiver.report);
            }
            Err(error) => error,
        };
        // At first, a failure to connect or to store is more likely a mistake than an outage.
        let may_pass = match error {
            Error::Server(cluster::Error::Format(_)) => false,
            Error::Server(_) => receiver.report.connections > 0,
            Error::Repository(repo::Error::Store(_)) => {
                connections > 0 || receiver.report.received_bytes > 0
            }
            _ => false,
        };
        if !(may_pass && options.reconnect) {
            return Err(error);
        }
        let complaint = error.to_string().lines().next().unwrap_or_default().to_owned();
        if complaint != last_complaint || receiver.report.received_bytes > received {
            observer.warn(&format!("{complaint}; trying again every second"));
            last_complaint = complaint;
        }
        if interrupt.sleep(RETRY_INTERVAL).is_err() {
            return Ok(receiver.report);
        }
    }
}

pub fn create_slot(replication: &mut Replication, name: &str, may_exist: bool) -> Result<bool> {
    match replication.create_slot(name, false) {
        Err(error) if may_exist && error.sqlstate() == Some(DUPLICATE_OBJECT) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

/// A byte that a crash kept from the disk reads as zero, so only the others count.
fn check_agreement(segment: Segment, held: &[u8], received: &[u8]) -> Result<()> {
    if held.iter().zip(received).all(|(&held, &received)| held == received || held == 0) {
        return Ok(());
    }
    Err(disagreement(segment))
}

fn disagreement(segment: Segment) -> Error {
    Error::refused(
        format!(
            "the server's {segment} differs from what was received of it before, which is kept"
        ),
        "this is another cluster, or a copy that went its own way on the same timeline; stream it to a place of its own",
    )
}
