//! One PostgreSQL server: its data directory, its process and a session on it.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Child;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::commit_history::Contents;
use crate::deployment::PORTS;
use crate::filler::Filler;
use crate::sandbox::{Output, Sandbox};
use crate::sql::Session;

pub struct Server {
    sandbox: Rc<Sandbox>,
    /// The name of the data directory and of the log. It is unique within a sequence.
    pub name: String,
    /// The simulated host. Production's servers have one host for each port, and any other server has its
    /// own.
    pub host: String,
    pub port: u16,
    postmaster: Option<Child>,
    session: Option<Session>,
    pub filler: Option<Filler>,
}

impl Server {
    pub fn new(sandbox: &Rc<Sandbox>, name: String, port: u16) -> Self {
        let host = if PORTS.contains(&port) { format!("host{port}") } else { name.clone() };
        Self {
            sandbox: Rc::clone(sandbox),
            name,
            host,
            port,
            postmaster: None,
            session: None,
            filler: None,
        }
    }

    pub fn data_dir(&self) -> String {
        self.sandbox.path(&self.name)
    }

    /// Fills the data directory with a new cluster.
    pub fn create(&self) -> Result<()> {
        let template = &self.sandbox.installation.templates[&self.sandbox.major.get()];
        let mut copy = self.sandbox.command(&self.host, "cp");
        copy.arg("-a").arg(template.data_dir()?).arg(self.data_dir());
        self.sandbox.run(&mut copy)?.expect(&[0]).map(drop)
    }

    /// Takes charge of the filler, if the restore that has just made the data directory was an instant one.
    pub fn find_filler(&mut self) -> Result<()> {
        Filler::find(&self.sandbox, &self.host, &self.data_dir()).map(|it| self.filler = it)
    }

    /// Runs pgquiet on this server's host, connected to this server.
    pub fn pgquiet(&self, arguments: &[&str]) -> Result<Output> {
        self.sandbox.pgquiet(&self.host, &[arguments, &["-p", &self.port.to_string()]].concat())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.sandbox.folder.join(&self.name).join(name)
    }

    /// Appends to a configuration file, and has the server reload it.
    pub fn configure(&mut self, file: &str, lines: &str) -> Result<()> {
        self.sandbox.note(&format!("{}/{file}: {lines}", self.name));
        writeln!(File::options().append(true).open(self.file(file))?, "{lines}")?;
        self.signal(Signal::HUP)
    }

    /// Starts the postmaster without waiting for it.
    pub fn launch(&mut self) -> Result<()> {
        self.launch_with(&[])
    }

    fn launch_with(&mut self, settings: &[&str]) -> Result<()> {
        let mut postgres = self.sandbox.tool(&self.host, "postgres");
        postgres.args(settings.iter().flat_map(|setting| ["-c", setting]));
        postgres.args(["-D", &self.data_dir(), "-p", &self.port.to_string(), "-k"]);
        self.postmaster =
            Some(self.sandbox.spawn(postgres.arg(&*self.sandbox.folder), &self.name)?);
        Ok(())
    }

    pub fn start(&mut self) -> Result<()> {
        self.start_with(&[])
    }

    /// Starts the server with settings, each as `name=value`, that last until it stops.
    pub fn start_with(&mut self, settings: &[&str]) -> Result<()> {
        self.launch_with(settings)?;
        self.wait_for("accepts connections", "SELECT true")
    }

    pub fn restart(&mut self) -> Result<()> {
        self.stop(Signal::INT)?;
        self.start()
    }

    pub fn is_running(&mut self) -> bool {
        self.postmaster.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        ensure!(self.is_running(), "{} has stopped: {}", self.name, self.last_errors());
        Ok(())
    }

    pub fn log(&self) -> String {
        let bytes = fs::read(self.sandbox.log_path(&self.name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Returns the last three error lines of the server's log, newest first.
    pub fn last_errors(&self) -> String {
        let log = self.log();
        let is_error = |line: &&str| {
            ["FATAL", "PANIC", "error:"].iter().any(|word| line.contains(word))
                && !line.contains("the database system is")
        };
        log.lines().rev().filter(is_error).take(3).collect::<Vec<_>>().join(" | ")
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if let (true, Some(child)) = (self.is_running(), &self.postmaster) {
            kill_process(Pid::from_child(child), signal)?;
        }
        Ok(())
    }

    /// Signals the postmaster and waits for it to exit. `INT` is a clean shutdown, and `QUIT` simulates a
    /// crash.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        self.session = None;
        if self.is_running() {
            self.sandbox.note(&format!("stopping {} with {signal:?}", self.name));
            self.signal(signal)?;
        }
        let sandbox = Rc::clone(&self.sandbox);
        sandbox.wait_until(&format!("{} stops", self.name), || Ok(!self.is_running()))
    }

    pub fn query(&mut self, sql: &str) -> Result<Vec<String>> {
        let timeout = self.sandbox.installation.timeout;
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                let socket = self.sandbox.folder.join(format!(".s.PGSQL.{}", self.port));
                Session::open(&socket, timeout)
                    .with_context(|| format!("cannot connect to {}", self.name))?
            }
        };
        let rows = (session.query(sql, timeout))
            .with_context(|| format!("on {} (log: {})", self.name, self.last_errors()))?;
        self.session = Some(session);
        Ok(rows)
    }

    pub fn value(&mut self, sql: &str) -> Result<String> {
        self.query(sql)?.pop().with_context(|| format!("`{sql}` gave no row on {}", self.name))
    }

    /// Returns whether a query returns true. An error, as from a server that is starting, counts as false.
    pub fn is_true(&mut self, sql: &str) -> bool {
        // Connect only once postmaster.pid says that the server is ready, since it forks for each refused
        // connection.
        let is_ready = |text: String| text.contains("\nready") || text.contains("\nstandby");
        (self.session.is_some()
            || fs::read_to_string(self.file("postmaster.pid")).is_ok_and(is_ready))
            && self.value(sql).is_ok_and(|value| value == "t")
    }

    /// Waits until a query returns true, and fails at once if the server stops.
    pub fn wait_for(&mut self, what: &str, sql: &str) -> Result<()> {
        self.wait_until(what, |server| Ok(server.is_true(sql)))
    }

    pub fn wait_until(
        &mut self,
        what: &str,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let sandbox = Rc::clone(&self.sandbox);
        let waited = sandbox.wait_until(&format!("{} {what}", self.name), || {
            self.ensure_running()?;
            done(self)
        });
        match waited {
            Err(error) if self.is_running() => {
                bail!("{error:#}; its log has: {}", self.last_errors())
            }
            waited => waited,
        }
    }

    pub fn wait_for_promotion(&mut self) -> Result<()> {
        self.wait_for("ends its recovery", "SELECT NOT pg_is_in_recovery()")
    }

    pub fn promote(&mut self) -> Result<()> {
        self.sandbox.note(&format!("promoting {}", self.name));
        let asked = self.query("SELECT pg_promote(false)");
        asked.with_context(|| format!("{} was not promoted: {}", self.name, self.last_errors()))?;
        self.wait_for_promotion()
    }

    /// Returns the timeline that this primary writes to.
    pub fn timeline(&mut self) -> Result<u32> {
        let segment = self.value("SELECT pg_walfile_name(pg_current_wal_lsn())")?;
        Ok(u32::from_str_radix(&segment[..8], 16)?)
    }

    /// Waits until no file is left to archive.
    pub fn wait_for_archiver(&mut self) -> Result<()> {
        let mut polls = 0;
        self.wait_until("has archived all its WAL", |server| {
            // After three failures PostgreSQL's archiver sleeps for a minute, unless a signal wakes it.
            polls += 1;
            if polls % 32 == 0 {
                server.signal(Signal::HUP)?;
            }
            Ok(server.unarchived_files()?.is_empty())
        })
    }

    pub fn unarchived_files(&self) -> Result<Vec<String>> {
        let statuses = fs::read_dir(self.file("pg_wal/archive_status"))?.flatten();
        let names = statuses.filter_map(|status| status.file_name().into_string().ok());
        Ok(names.filter_map(|name| name.strip_suffix(".ready").map(String::from)).collect())
    }

    pub fn contents(&mut self) -> Result<Contents> {
        let hides_prepared = self.value("SELECT pg_is_in_recovery()")? == "t";
        let mut numbers = |sql| -> Result<_> {
            self.query(sql)?.iter().map(|number| Ok(number.parse()?)).collect()
        };
        let mut contents = Contents {
            rows: numbers("SELECT id FROM commits")?,
            prepared: numbers("SELECT gid FROM pg_prepared_xacts")?,
            hides_prepared,
            ..Contents::default()
        };
        let databases =
            self.query("SELECT datname FROM pg_database WHERE datname <> 'postgres'")?;
        contents.databases.extend(databases);
        for table in self.query("SELECT relname FROM pg_class WHERE relname ^@ 'numbered_'")? {
            let sum = self.value(&format!("SELECT coalesce(sum(value), 0) FROM {table}"))?;
            contents.tables.insert(table, sum.parse()?);
        }
        Ok(contents)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The wait is bounded: the postmaster kills any child that has not exited five seconds after SIGQUIT.
        let _ = self.stop(Signal::QUIT);
    }
}
