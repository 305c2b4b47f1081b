//! The temporary server in which `drill` and `extract` recover a backup. The server is started three times:
//!
//! 1. To recover. It may need the network to fetch WAL, but runs none of the cluster's code.
//! 2. In single-user mode, to make a role, since the backup's roles may be locked or restricted.
//! 3. To run queries, unable to open any connection itself.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cluster::Database;
use pgformat::encoding::Encoding;
use quietio::{Error, Result, Wait};
use rustix::process::Signal;
use serde::de::DeserializeOwned;

use crate::drill::cause::{Cause, Step};
use crate::drill::job::Job;
use crate::drill::process::{Process, isolate, remove_libpq_variables, tail};
use crate::drill::restored::RestoredCopy;
use crate::drill::settings::{FIXED_SETTINGS, INHERITED_SETTINGS, LOG_SETTINGS, SOCKET_FOLDER};
use crate::drill::{error, settings};

const LOG_FILE: &str = "server.log";
/// How long the postmaster may take to log the death of a backend that a client has already noticed.
const CRASH_REPORT_TIME: Duration = Duration::from_secs(10);

pub(crate) struct TemporaryServer<'a> {
    running: Option<Process<'a>>,
    restored: &'a RestoredCopy<'a>,
    programs: &'a Path,
    /// The superuser role that clients log in as. Its name is random, so that the cluster has no such role.
    role: String,
    pub log: File,
}

/// The result of a client program, with its standard output and standard error.
pub(crate) struct ClientOutput {
    pub succeeded: bool,
    pub output: File,
    pub errors: File,
    /// The length of the server's log when the client started.
    log_start: u64,
    /// The encoding of what the server logs for the client.
    log_encoding: Encoding,
    /// The database that the client used, with the encoding in which the client printed.
    printed_in: Database,
}

impl ClientOutput {
    /// Converts what the client printed to UTF-8.
    pub fn decode(&self, bytes: &[u8]) -> String {
        self.printed_in.decode_message(bytes)
    }

    pub fn last_errors(&self) -> String {
        tail(&self.errors, |bytes| self.decode(bytes))
    }
}

impl<'a> TemporaryServer<'a> {
    /// Runs a temporary PostgreSQL server on the restored backup until recovery reaches the target, and then
    /// shuts the server down. `more` has additional settings for the server.
    pub fn recover(
        job: &Job<'_>,
        restored: &'a RestoredCopy<'a>,
        programs: &'a Path,
        more: &[(&str, &str)],
    ) -> Result<Self> {
        job.context.observer.phase("recovering", None);
        settings::write(job, restored, more)?;
        let path = restored.scratch.join(LOG_FILE);
        let log = File::options().read(true).append(true).create_new(true).open(&path);
        let log = log.map_err(Error::file("create", &path))?;
        log.set_permissions(Permissions::from_mode(0o600)).map_err(Error::file("create", &path))?;
        let role = format!("pgquiet_{:016x}", RandomState::new().hash_one(()));
        let server = TemporaryServer { running: None, restored, programs, role, log };
        let wait = Wait::begin("the temporary server to start and replay the WAL");
        let mut running = server.start(server.postgres(&[])?, "the backup does not recover")?;
        drop(wait);
        let _wait = Wait::begin("the temporary server to write its checkpoint and shut down");
        let log_start = server.log_length()?;
        running.signal(Signal::INT);
        if !running.succeeds()? {
            return Err(server.failure(
                Step::Reading,
                log_start,
                "the recovered server does not shut down",
            ));
        }
        restored.abort_prepared_transactions()?;
        Ok(server)
    }

    /// Prepares the recovered server for queries, and starts it. The preparation runs in single-user mode,
    /// which ignores the databases' settings and event triggers, in `database`.
    pub fn open(&mut self, database: &Database) -> Result<()> {
        let _wait = Wait::begin("the temporary server to start for queries");
        // Of what ALTER DATABASE and ALTER ROLE ALL have set, only the inherited settings, the locales and
        // the extensions' own settings are kept. A database with the connection limit -2 is half dropped.
        let script = format!(
            "CREATE ROLE {role} SUPERUSER LOGIN;
            UPDATE pg_db_role_setting SET setconfig = (
                SELECT array_agg(setting) FROM unnest(setconfig) AS setting, lower(split_part(setting, '=', 1)) AS name
                WHERE name = ANY ('{{{inherited},dynamic_library_path,lc_monetary,lc_numeric,lc_time}}') OR name LIKE '%.%'
            ) WHERE setrole = 0;
            UPDATE pg_database SET datallowconn = datconnlimit <> -2 WHERE datname <> 'template0' OR datname = current_database()",
            role = self.role,
            inherited = INHERITED_SETTINGS.join(","),
        );
        // Single-user mode takes each line for a statement.
        let script = self.temporary_file(&(script.replace('\n', " ") + "\n"))?;
        let mut single = self.postgres(&["--single", "-c", "exit_on_error=on"])?;
        single.args(["--search_path=pg_catalog", "--"]).arg(database.os_name());
        isolate(single.stdin(script).stdout(Stdio::null()))?;
        let log_start = self.log_length()?;
        if !self.restored.launcher.spawn(&mut single, Signal::KILL)?.succeeds()? {
            let what = "cannot create a role to log in to the recovered server";
            return Err(self.failure(Step::Reading, log_start, what));
        }
        let mut postgres = self.postgres(&[])?;
        isolate(&mut postgres)?;
        self.running = Some(self.start(postgres, "the recovered server does not start again")?);
        Ok(())
    }

    fn postgres(&self, first_arguments: &[&str]) -> Result<Command> {
        let RestoredCopy { scratch, directory, launcher, .. } = self.restored;
        let failed = Error::file("open the log of the temporary server in", directory);
        let log = || self.log.try_clone().map_err(&failed);
        let mut command = launcher.command(&self.programs.join("postgres"));
        command.args(first_arguments).arg("-D").arg(directory);
        for (name, file) in [("config_file", "postgresql.conf"), ("hba_file", "pg_hba.conf")] {
            let mut argument = OsString::from(format!("--{name}="));
            argument.push(scratch.join(file));
            command.arg(argument);
        }
        let settings = FIXED_SETTINGS.iter().chain(&LOG_SETTINGS);
        command.args(settings.map(|(name, value)| format!("--{name}={value}")));
        // The server's restore_command runs `pgquiet wal fetch` with all the flags that it needs.
        // PGQUIET_CONFIG keeps that command from picking up other options from a pgquiet.toml.
        command.env("PGQUIET_CONFIG", "/dev/null");
        command.current_dir(directory).stdout(log()?).stderr(log()?);
        Ok(command)
    }

    fn start(&self, mut postgres: Command, failure: &str) -> Result<Process<'a>> {
        let log_start = self.log_length()?;
        let mut running = self.restored.launcher.spawn(&mut postgres, Signal::QUIT)?;
        let is_ready = || {
            let lines =
                fs::read(self.restored.directory.join("postmaster.pid")).unwrap_or_default();
            lines.trim_ascii_end().ends_with(b"\nready")
        };
        match running.wait_until(is_ready)? {
            None => Ok(running),
            Some(_) => Err(self.failure(Step::Start, log_start, failure)),
        }
    }

    fn log_length(&self) -> Result<u64> {
        let metadata = self.log.metadata();
        Ok(metadata.map_err(Error::file("examine", &self.restored.scratch.join(LOG_FILE)))?.len())
    }

    /// Returns the cause of a failure, from what the server has logged since its log had `log_start` bytes.
    fn cause(&self, step: Step, log_start: u64, encoding: Encoding) -> Option<(Cause, String)> {
        // The log is opened anew, because the server's writes move the position of `self.log`.
        let mut log = File::open(self.restored.scratch.join(LOG_FILE)).ok()?;
        log.seek(SeekFrom::Start(log_start)).ok()?;
        Cause::in_log(step, BufReader::new(log), encoding)
    }

    /// Returns the error for a run of `postgres` that failed.
    fn failure(&self, step: Step, log_start: u64, what: &str) -> Error {
        // Recovery runs in no database, so its messages have no known encoding.
        let encoding = Encoding::SQL_ASCII;
        let shown = tail(&self.log, |bytes| encoding.decode(bytes));
        error::failed(what, &shown, self.cause(step, log_start, encoding))
    }

    /// Fails if a client failed. The error is damage only if the server's log shows the backup to be at fault.
    pub fn require_success(&self, finished: &ClientOutput, step: Step, what: &str) -> Result<()> {
        if finished.succeeded {
            return Ok(());
        }
        let mut shown = finished.last_errors();
        let (has_crashed, began) = (shown.contains("server closed the connection"), Instant::now());
        let mut cause = self.cause(step, finished.log_start, finished.log_encoding);
        let _wait = Wait::begin("the temporary server to log why its backend ended");
        while cause.is_none() && has_crashed && began.elapsed() < CRASH_REPORT_TIME {
            self.restored.launcher.interrupt.sleep(Duration::from_millis(100))?;
            cause = self.cause(step, finished.log_start, finished.log_encoding);
        }
        if step == Step::Amcheck {
            shown = [tail(&finished.output, |bytes| finished.decode(bytes)), shown]
                .join("\n")
                .trim_matches('\n')
                .into();
        }
        Err(error::failed(what, &shown, cause))
    }

    pub fn client(&self, program: &str, database: &Database) -> Command {
        let mut command = self.restored.launcher.command(&self.programs.join(program));
        command.current_dir(&self.restored.directory).arg("--no-password");
        // The database is named in PGDATABASE, because --dbname would take a name such as `a=b` for a
        // connection string.
        command.env("PGDATABASE", database.os_name()).env("PGUSER", &self.role);
        command.env("PGHOST", SOCKET_FOLDER).env("PGPORT", "5432");
        command.env("PGPASSFILE", "/nonexistent");
        command
    }

    /// Gives a command of the user's the variables with which it connects to this server from any working directory,
    /// and finds PostgreSQL's programs of the same version.
    pub fn connect_from_anywhere(&self, command: &mut Command, database: &Database) {
        let postmaster = self.running.as_ref().expect("the server has been opened").id();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.programs.as_os_str(), &path].join(":".as_ref());
        remove_libpq_variables(command);
        command.env("PGDATABASE", database.os_name()).env("PGUSER", &self.role).env("PATH", path);
        command.env("PGHOST", format!("/proc/{postmaster}/cwd")).env("PGPORT", "5432");
    }

    /// Runs a client of `database`. The client must print in that database's encoding, as it does by default.
    pub fn run(
        &self,
        client: &mut Command,
        database: &Database,
        output: Option<&File>,
    ) -> Result<ClientOutput> {
        let failed = || {
            Error::file(
                "store the output of a PostgreSQL client program in",
                &self.restored.directory,
            )
        };
        let output = output
            .map_or_else(|| self.temporary_file(""), |file| file.try_clone().map_err(failed()))?;
        let errors = self.temporary_file("")?;
        client.stdout(output.try_clone().map_err(failed())?);
        client.stderr(errors.try_clone().map_err(failed())?);
        let log_start = self.log_length()?;
        let succeeded = self.restored.launcher.spawn(client, Signal::KILL)?.succeeds()?;
        let (log_encoding, printed_in) = (database.encoding, database.clone());
        Ok(ClientOutput { succeeded, output, errors, log_start, log_encoding, printed_in })
    }

    fn psql(&self, database: &Database) -> Command {
        let mut psql = self.client("psql", database);
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
        psql.arg("--set=ON_ERROR_STOP=1").env("PGCLIENTENCODING", "SQL_ASCII");
        psql
    }

    /// Runs a query that the user typed, with a null printed as `null`. The server converts the query and its
    /// result, unless it has no conversion between UTF-8 and the database's encoding.
    pub fn run_typed(&self, database: &Database, query: &str, null: &str) -> Result<ClientOutput> {
        let is_converted = !["SQL_ASCII", "MULE_INTERNAL"].contains(&database.encoding.name());
        let mut psql = self.psql(database);
        psql.envs(is_converted.then_some(("PGCLIENTENCODING", "UTF8")));
        psql.arg(format!("--pset=null={null}")).arg("--command").arg(query);
        let mut finished = self.run(&mut psql, database, None)?;
        if is_converted {
            finished.printed_in.encoding = Encoding::SQL_ASCII;
        }
        Ok(finished)
    }

    /// Runs a psql script, and returns a file with its unconverted output, positioned at the start.
    pub fn output_of(&self, database: &Database, script: &str) -> Result<File> {
        let script = format!(
            "SET search_path = pg_catalog; SET standard_conforming_strings = on;\n{script}"
        );
        let mut psql = self.psql(database);
        let mut finished =
            self.run(psql.arg("--file=-").stdin(self.temporary_file(&script)?), database, None)?;
        self.require_success(&finished, Step::Reading, &no_answer(database))?;
        finished.output.rewind().map_err(|error| self.unreadable_output(error))?;
        Ok(finished.output)
    }

    pub fn unreadable_output(&self, cause: std::io::Error) -> Error {
        let action = "read a query's result from the temporary server in";
        Error::file(action, &self.restored.directory)(cause)
    }

    /// Runs a psql script whose rows are JSON values, and returns the parsed rows.
    pub fn query_json<T: DeserializeOwned>(
        &self,
        database: &Database,
        script: &str,
    ) -> Result<Vec<T>> {
        let (mut output, mut bytes) = (self.output_of(database, script)?, Vec::new());
        output.read_to_end(&mut bytes).map_err(|error| self.unreadable_output(error))?;
        // The backslashes that the conversion adds must be doubled, unlike those of the JSON itself.
        let convert = |part| database.encoding.decode(part).replace('\\', r"\\");
        let text = Vec::from_iter(bytes.split(|&byte| byte == b'\\').map(convert)).join(r"\");
        let rows = serde_json::Deserializer::from_str(&text).into_iter();
        rows.collect::<serde_json::Result<_>>()
            .map_err(|error| error::failed(&no_answer(database), &error.to_string(), None))
    }

    /// Returns an unnamed file in the scratch folder that holds `text`, positioned at the start.
    fn temporary_file(&self, text: &str) -> Result<File> {
        let folder = self.restored.scratch.join("");
        let create = || {
            let mut file = tempfile::tempfile_in(&folder)?;
            file.write_all(text.as_bytes()).and_then(|()| file.rewind()).map(|()| file)
        };
        create().map_err(Error::file("write a temporary file in", &folder))
    }
}

fn no_answer(database: &Database) -> String {
    format!("in the recovered backup, the database {:?} does not answer", database.shown_name())
}
