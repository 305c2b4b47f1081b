//! Turns the flags that many commands share into an open repository and a `JobContext` (worker threads, I/O
//! throttling and progress output).

use std::sync::Arc;

use jobs::{Host, JobContext, Location, OpenRepository};
use quietio::{Error, Interrupt, Observer, Reader, Result};
use repo::Keyring;

use crate::args::{AsOf, KeyFiles, Pace, Pacing, Reading, RepositoryArgs, Yielding};
use crate::console::Console;
use crate::environment;

/// The process-wide state that every command uses: the terminal, and the flag that SIGINT and SIGTERM raise.
pub struct Process {
    pub console: Console,
    pub interrupt: Interrupt,
}

impl Process {
    /// Returns the worker threads and progress output for a command that has no I/O throttling flags.
    pub fn context(&self, threads: Option<u16>) -> JobContext {
        let observer = Arc::new(self.console.clone());
        JobContext::new(threads.map(usize::from), self.interrupt.clone(), observer)
    }

    pub fn paced_context(&self, flags: &Pacing) -> JobContext {
        let mut context = self.context(flags.jobs);
        context.reader = Reader::new(flags.read_path);
        context.pacing.automatic = flags.pace == Pace::Auto;
        context.pacing.latency_budget = flags.latency_budget;
        context.pacing.max_rate = flags.max_rate.bytes_per_second;
        context.pacing.min_rate = flags.min_rate;
        context
    }

    /// Returns the `JobContext` (worker threads and I/O throttling) for a command that can work without a
    /// database connection. If `yield_to` names a running server, the command slows down when that server's
    /// latency rises.
    pub fn yielding_context(&self, Yielding { yield_to, pacing }: &Yielding) -> JobContext {
        let mut context = self.paced_context(pacing);
        if context.pacing.automatic && yield_to.is_given() {
            let note = |_: &Error| {
                self.console
                    .note("the server whose latency this command should protect cannot be reached")
            };
            context.yield_to = yield_to.target(&self.interrupt).inspect_err(note).ok();
        }
        context
    }

    /// Returns the `JobContext` for a command that restores a server: that of [`Self::yielding_context`],
    /// plus the path of this pgquiet executable, for the restored server's restore_command.
    pub fn recovery_context(&self, flags: &Yielding) -> Result<JobContext> {
        let program =
            std::env::current_exe().map_err(Error::file("read", "/proc/self/exe".as_ref()))?;
        Ok(JobContext { program, ..self.yielding_context(flags) })
    }

    pub fn open(&self, context: &JobContext, args: &RepositoryArgs) -> Result<OpenRepository> {
        self.open_at(context, &args.repo, keyring(&args.keys))
    }

    pub fn open_earlier(
        &self,
        context: &JobContext,
        args: &RepositoryArgs,
        time: &AsOf,
    ) -> Result<OpenRepository> {
        self.open_as_of(context, &args.repo, keyring(&args.keys), time)
    }

    /// Opens the repository, and any second one, for a recovery.
    pub fn open_for_recovery(
        &self,
        context: &JobContext,
        args: &RepositoryArgs,
        reading: &Reading,
    ) -> Result<OpenRepository> {
        self.open_both(context, args, reading, true)
    }

    /// As [`Process::open_for_recovery`], where the restore has compared the two repositories' WAL already.
    pub fn open_for_fetch(
        &self,
        context: &JobContext,
        args: &RepositoryArgs,
        reading: &Reading,
    ) -> Result<OpenRepository> {
        self.open_both(context, args, reading, false)
    }

    fn open_both(
        &self,
        context: &JobContext,
        args: &RepositoryArgs,
        reading: &Reading,
        compares_wal: bool,
    ) -> Result<OpenRepository> {
        let keys = Keyring { may_not_fit: reading.second_repo.is_some(), ..keyring(&args.keys) };
        let first = self.open_as_of(context, &args.repo, keys.clone(), &reading.time)?;
        let Some(second) = &reading.second_repo else { return Ok(first) };
        first.with_second(
            context,
            self.open_as_of(context, second, Keyring { host_key: None, ..keys }, &reading.time)?,
            compares_wal,
        )
    }

    pub fn open_at(
        &self,
        context: &JobContext,
        location: &Location,
        keyring: Keyring,
    ) -> Result<OpenRepository> {
        self.open_as_of(context, location, keyring, &AsOf::default())
    }

    pub fn open_as_of(
        &self,
        context: &JobContext,
        location: &Location,
        keyring: Keyring,
        &AsOf { as_of }: &AsOf,
    ) -> Result<OpenRepository> {
        let host = Host {
            as_of,
            keyring,
            state_folders: environment::state_folders(),
            variables: Some(|name| std::env::var(name).ok()),
            requests: Arc::clone(&self.console.requests),
        };
        jobs::open(context, location, host)
    }
}

pub fn keyring(KeyFiles { identity, host_key }: &KeyFiles) -> Keyring {
    let folders = environment::configuration_folders().map(|folder| folder.join("keys")).collect();
    Keyring { identity: identity.clone(), host_key: host_key.clone(), folders, may_not_fit: false }
}
