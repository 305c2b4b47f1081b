//! Names the foreign servers of a restored copy, since no setting keeps its queries from reaching them all.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cluster::{Catalog, DataDirectory, Database, Directory};
use quietio::Observer;

use crate::restore::Plan;
use crate::text::count;

const MAX_NAMED: usize = 10;
/// How many databases are read at once. After an instant restore, each read waits for the repository.
const THREADS: usize = 16;
/// How long an instant restore goes on to further databases, while the server waits to be started.
const INSTANT_TIME_LIMIT: Duration = Duration::from_millis(500);

/// Warns if the catalogs that `plan` has written have any foreign server.
pub(super) fn warn(plan: &Plan<'_>, observer: &dyn Observer) {
    let (servers, unread) = find(plan).unwrap_or_default();
    if !servers.is_empty() {
        observer.warn(&format!(
            "queries on this copy can read and write through {}, such as {}; redirect any that is production's with ALTER SERVER",
            count(servers.len() as u64, "foreign server"),
            servers[..servers.len().min(MAX_NAMED)].join(", "),
        ));
    }
    if unread > 0 {
        observer.note(&format!(
            "to save time, the search for foreign servers skipped {}; queries on this copy can reach production through any that psql's \\des lists",
            count(unread as u64, "database")
        ));
    }
}

/// Returns the foreign servers, and the number of databases for which no time was left.
fn find(plan: &Plan<'_>) -> Option<(Vec<String>, usize)> {
    let (path, major) = (plan.layout.directory.clone(), plan.layout.major);
    let directory = DataDirectory::open(&path).ok()?;
    let (_, control) = directory.control_file(major).ok()?;
    let new_catalog = || Catalog::new(None, Some((&directory, major, control)));
    let databases = Mutex::new(new_catalog().databases()?.to_vec());
    let deadline = plan.fill.as_ref().map(|_| Instant::now() + INSTANT_TIME_LIMIT);
    let next = || {
        let has_time = deadline.is_none_or(|it| Instant::now() < it);
        databases.lock().expect("poisoned mutex").pop_if(|_| has_time)
    };
    let search = || {
        let mut catalog = new_catalog();
        let in_database = |database: Database| {
            let names = catalog.foreign_servers(database.oid).unwrap_or_default().into_iter();
            names.map(move |name| format!("{name:?} in database {:?}", database.shown_name()))
        };
        Vec::from_iter(std::iter::from_fn(next).flat_map(in_database))
    };
    let mut servers = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(search)));
        Vec::from_iter(threads.into_iter().flat_map(quietio::join))
    });
    servers.sort();
    Some((servers, databases.into_inner().expect("poisoned mutex").len()))
}
