//! What every job (a backup, a restore and so on) runs with: worker threads, I/O pacing, a way to be
//! interrupted and a way to report progress.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::backup::{Kind, SourceOptions};
use cluster::{Server, Target};
use pacing::{Governor, LocalServerSensor, Settings};
use quietio::{Error, Interrupt, Limits, NoObserver, Observer, Pacer, Reader, Result, WorkerPool};
use repo::{Repository, RunRecord};

pub const DEFAULT_PACING: Settings = Settings {
    automatic: true,
    latency_budget: Duration::from_millis(1),
    max_rate: None,
    min_rate: 20 << 20,
    cpu_share: 1.0,
};

/// The worker threads and I/O pacing with which a job, such as a backup or a restore, runs. Only one job may
/// use a context at a time, because a job sets the speed of all the context's workers.
pub struct JobContext {
    pub workers: WorkerPool,
    /// Reads files without displacing the database's pages from the page cache.
    pub reader: Reader,
    pub pacing: Settings,
    /// The server whose query latency is watched to throttle a job that does not otherwise connect to a
    /// server, such as a restore. With `None`, or if that server is unreachable, the job is throttled to
    /// spare whatever PostgreSQL servers run on this host.
    pub yield_to: Option<Target>,
    pub observer: Arc<dyn Observer + Send>,
    /// The absolute path of the pgquiet executable that a restored server runs in its `restore_command` and
    /// `recovery_end_command`. The default is where the packages install it.
    pub program: PathBuf,
}

/// The report of a job, such as a backup, with how long the job took and how its I/O was throttled. The
/// field names are keys of the JSON output, beside those of the report.
#[derive(serde::Serialize)]
pub struct Measured<T> {
    #[serde(flatten)]
    pub report: T,
    pub seconds: f64,
    pub pacing: pacing::Report,
}

impl Default for JobContext {
    fn default() -> Self {
        JobContext::new(None, Interrupt::default(), Arc::new(NoObserver))
    }
}

impl JobContext {
    /// Sets up the worker threads that read, check and write data for a job such as a backup or a restore.
    /// `threads` is their number; with `None`, it depends on the number of CPUs.
    pub fn new(
        threads: Option<usize>,
        interrupt: Interrupt,
        observer: Arc<dyn Observer + Send>,
    ) -> Self {
        let pacer = Arc::new(Pacer::new(Limits::UNPACED, interrupt));
        let workers = WorkerPool::new(threads.unwrap_or_else(quietio::default_jobs), pacer);
        if let Some(wanted) = threads.filter(|&wanted| wanted > workers.jobs) {
            observer.note(&format!(
                "using {} jobs instead of {wanted}, to stay within the limit on open files (ulimit -n)",
                workers.jobs
            ));
        }
        JobContext {
            workers,
            reader: Reader::default(),
            pacing: DEFAULT_PACING,
            yield_to: None,
            observer,
            program: "/usr/bin/pgquiet".into(),
        }
    }

    pub fn interrupt(&self) -> &Interrupt {
        self.workers.pacer.interrupt()
    }

    /// Returns the options for reading the files of the server at `target`, with a connection for each worker.
    pub fn source(
        &self,
        target: Target,
        kind: Option<Kind>,
        data_directory: Option<PathBuf>,
    ) -> Result<SourceOptions> {
        if data_directory.is_some() && kind.is_some_and(|kind| kind != Kind::Local) {
            let hint = "omit -D, or omit --source";
            return Err(Error::refused(
                "-D applies only to the local source (--source local), which reads the data directory on this host",
                hint,
            ));
        }
        let (connections, reader) = (self.workers.jobs, self.reader.clone());
        Ok(SourceOptions { target, kind, data_directory, connections, reader })
    }

    /// Runs `job` with its worker threads throttled to spare the database. `job` receives the `Governor` that
    /// sets the threads' speed, and must tell that governor which server's latency to watch.
    pub fn run_paced<T>(&self, job: impl FnOnce(&Governor) -> Result<T>) -> Result<Measured<T>> {
        let began = Instant::now();
        let (report, pacing) =
            Governor::run(self.pacing, &self.workers.pacer, &*self.observer, job);
        if self.reader.left_pages_cached() {
            self.observer.warn(
                "pages that were read may have stayed in the page cache: this filesystem lacks RWF_DONTCACHE, and only \
                 the files' owner or root can see which pages were cached before",
            );
        }
        Ok(Measured { report: report?, seconds: began.elapsed().as_secs_f64(), pacing })
    }

    /// Runs a job that needs no server, throttled in favour of the server that [`Self::yield_to`] names. The
    /// job also runs if that server is down.
    pub fn run_yielding<T>(&self, job: impl FnOnce() -> Result<T>) -> Result<Measured<T>> {
        self.run_paced(|governor| {
            self.watch_server_to_yield_to(governor);
            job()
        })
    }

    /// Has `governor` watch the server that [`Self::yield_to`] names, or else the servers on this host.
    pub(crate) fn watch_server_to_yield_to(&self, governor: &Governor) {
        let watch = |target: &Target| {
            Server::connect(&target.clone().with(c"connect_timeout", "2"), self.interrupt())
                    .and_then(|mut server| server.attach_sensor(governor, &*self.observer))
                    .inspect_err(|_| self.observer.note("the server whose query latency should throttle this command cannot be reached, so the command is throttled to spare the PostgreSQL servers on this host instead"))
                    .is_ok()
        };
        if governor.is_automatic() && !self.yield_to.as_ref().is_some_and(watch) {
            governor.watch(LocalServerSensor::default());
        }
    }

    /// Stores the result of `check`, `verify`, `drill` or `backup --audit` in the repository for `pgquiet
    /// status`, and returns whether that worked. A failure is only a warning, so that a read-only repository
    /// can be examined.
    pub(crate) fn record_run(&self, repository: &Repository, run: &RunRecord) -> bool {
        if repository.as_of().is_some() {
            return false;
        }
        let warn = |error: Error| {
            let cause = error.message.lines().next().unwrap_or_default();
            self.observer.warn(&format!(
                "this command's result could not be recorded in the repository, so `pgquiet status` will not show it: {cause}"
            ));
        };
        repository.record_run(run).map_err(|error| warn(error.into())).is_ok()
    }
}
