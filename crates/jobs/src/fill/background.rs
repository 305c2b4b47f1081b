//! Fills whatever the server has not read, at a pace that spares it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::{Postmaster, Server};
use filler::Filler;
use pacing::Governor;
use quietio::{BLOCK_BYTES, Batches, Error, FileRange, Result, file_ranges};
use repo::{RangeReader, StoredFile};

use super::mounting::Mounted;
use super::state::State;
use crate::JobContext;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Damage stays until somebody mends it, and reading a bucket can cost money.
const DAMAGE_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How many milliseconds a task is held back for the reads that wait. A busy server always has some.
const MAX_GIVING_WAY: u32 = 20;
const SERVER_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Each refused connection puts a line into the server's log.
const MAX_CONNECTION_ATTEMPTS: u32 = 3;

type Batch = Vec<(Arc<StoredFile>, FileRange)>;

/// Returns once every block is filled. Until then `problem` says why the last attempt fell short.
pub(super) fn fill_all(
    context: &JobContext,
    state: &State,
    mounted: &Mounted<'_>,
    problem: &Mutex<Option<String>>,
) -> Result<()> {
    let fill = || loop {
        let outcome = fill_once(context, mounted, problem);
        let Err(error) = outcome else { return Ok(()) };
        context.interrupt().check()?;
        let text = error.to_string();
        if problem.lock().expect("poisoned mutex").replace(text.clone()).as_ref() != Some(&text) {
            context.observer.warn(&format!("the fill cannot finish, and keeps trying: {text}"));
        }
        let interval = if error.is_damage() { DAMAGE_RETRY_INTERVAL } else { RETRY_INTERVAL };
        context.interrupt().sleep(interval)?;
    };
    let paced = context.run_paced(|governor| {
        context.watch_server_to_yield_to(governor);
        std::thread::scope(|scope| {
            let (_filling, ended) = mpsc::channel::<()>();
            if governor.is_automatic() && context.yield_to.is_none() {
                scope.spawn(move || watch_new_server(context, state, governor, &ended));
            }
            fill()
        })
    });
    paced.map(drop)
}

/// Has the pace follow the latency of the restored server, once that takes connections.
fn watch_new_server(
    context: &JobContext,
    state: &State,
    governor: &Governor,
    ended: &mpsc::Receiver<()>,
) {
    let mut attempts = 0;
    while ended.recv_timeout(SERVER_POLL_INTERVAL * 4u32.pow(attempts))
        == Err(RecvTimeoutError::Timeout)
    {
        let postmaster = Postmaster::of(&state.data_directory).ok().flatten();
        let Some(postmaster) = postmaster.filter(|it| it.is_alive() && it.takes_connections())
        else {
            continue;
        };
        // The user's PG* variables may well be meant for the server that was backed up.
        let target = postmaster.address(&Default::default()).with(c"connect_timeout", "2");
        let watched = Server::connect(&target.with_database(b"postgres"), context.interrupt())
            .and_then(|mut server| server.attach_sensor(governor, &*context.observer));
        attempts += 1;
        match watched {
            Ok(()) => return,
            Err(error) if attempts == MAX_CONNECTION_ATTEMPTS => {
                return context.observer.note(&format!(
                    "the fill is paced by the server's processes instead of its queries' latency, since the filler cannot connect: {error}"
                ));
            }
            Err(_) => {}
        }
    }
}

/// Goes through all files once. Damage is returned at the end, so that it holds up no other block.
fn fill_once(
    context: &JobContext,
    &Mounted { filler, files, .. }: &Mounted<'_>,
    problem: &Mutex<Option<String>>,
) -> Result<()> {
    let ranges = files.entries.iter().flat_map(|entry| {
        let file = Arc::new(StoredFile::new(entry));
        let ranges = file_ranges(file.entry.size()).map(move |range| (Arc::clone(&file), range));
        ranges.filter(|(file, range)| filler.lacks(file.entry.path.as_path(), *range)).map(Ok)
    });
    let give_way = |_: &_| {
        let waits = (0..MAX_GIVING_WAY).take_while(|_| filler.has_waiting_reads());
        waits.for_each(|_| std::thread::sleep(Duration::from_millis(1)));
        while filler.is_sync_behind() {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let mut first_damage = None;
    files.backup.read_many(
        &context.workers,
        Batches::new(ranges, 1).inspect(give_way),
        |batch: &Batch| batch.iter().map(|(file, range)| (&**file, *range)).collect(),
        |pool| files.backup.range_reader(&pool),
        |reader, batch| fill_batch(filler, reader, &batch),
        |damage| {
            first_damage = first_damage.take().or(damage);
            if first_damage.is_none() {
                problem.lock().expect("poisoned mutex").take();
            }
            Ok(())
        },
    )?;
    first_damage.map_or(Ok(()), Err)
}

/// Returns the damage that kept any of the ranges from being filled.
fn fill_batch(
    filler: &Filler,
    reader: &mut RangeReader<'_>,
    batch: &[(Arc<StoredFile>, FileRange)],
) -> Result<Option<Error>> {
    match (reader.read_ranges(batch.iter().map(|(file, range)| (&**file, *range))), batch) {
        (Ok(mut blocks), _) => {
            for (file, range) in batch {
                filler.fill(file.entry.path.as_path(), *range, &blocks[..range.length])?;
                blocks = &blocks[range.blocks() * BLOCK_BYTES..];
            }
            Ok(None)
        }
        (Err(error), [(file, _)]) if error.is_damage() => {
            let mut error = Error::from(error);
            error.message = format!("cannot fill {:?}: {}", file.entry.path, error.message);
            error.hint = Some("mend the repository with `pgquiet verify --mend-from`, or drop or rebuild the relation whose file that is".into());
            Ok(Some(error))
        }
        (Err(error), _) if error.is_damage() => batch
            .chunks(1)
            .try_fold(None, |first, one| Ok(first.or(fill_batch(filler, reader, one)?))),
        (Err(error), _) => Err(error.into()),
    }
}
