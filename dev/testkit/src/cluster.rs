//! Starting and stopping one server, and running programs that connect to it.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::installation::major_of;
use crate::process::WAIT_TIMEOUT;
use crate::{Run, Scratch, wait_until};

/// The port of a server without a TCP listener, which appears only in the socket's name. It is not 5432, so a
/// program that has lost PGHOST cannot reach a real server.
const SOCKET_ONLY_PORT: u16 = 54_329;
const LOG_LINES_ON_PANIC: usize = 30;

/// Requests an immediate shutdown and waits for it. The process id comes from the socket's lock file, because
/// a test may have removed the data directory, or copied postmaster.pid from another server.
const STOP_SCRIPT: &str = r#"
    for lock in "$1"/.s.PGSQL.*.lock; do
        read -r pid <"$lock" && kill -QUIT "$pid" || continue
        for _ in $(seq 500); do
            [ -e "$lock" ] && kill -0 "$pid" || break
            sleep 0.02
        done
    done"#;

/// A PostgreSQL server with its own socket folder, stopped on drop.
pub struct Cluster {
    major: u32,
    data_dir: PathBuf,
    port: u16,
    tcp: bool,
    preloaded: Option<PathBuf>,
    scratch: Scratch,
}

impl Cluster {
    pub(crate) fn at(major: u32, data_dir: Option<PathBuf>) -> Self {
        let scratch = Scratch::with_cleanup(STOP_SCRIPT);
        let data_dir = data_dir.unwrap_or_else(|| scratch.join("data"));
        let data_dir = std::path::absolute(data_dir).expect("the data directory has no name");
        Self { major, data_dir, port: SOCKET_ONLY_PORT, tcp: false, preloaded: None, scratch }
    }

    /// Returns a cluster for an existing, stopped data directory, changing neither its files nor their owner.
    pub fn adopt(data_dir: impl AsRef<Path>) -> Self {
        let data_dir = data_dir.as_ref();
        Self::at(major_of(data_dir), Some(data_dir.to_owned()))
    }

    /// Adopts and starts a restored directory, and waits until it accepts writes.
    pub fn recover(data_dir: impl AsRef<Path>) -> Self {
        let mut cluster = Self::adopt(data_dir);
        cluster.start();
        cluster.wait_for_promotion();
        cluster
    }

    /// Creates a standby with pg_basebackup, and returns once the standby streams from this server.
    pub fn standby(&self) -> Self {
        let mut standby = Self::at(self.major, None);
        self.tool("pg_basebackup")
            .args(["--checkpoint=fast", "--write-recovery-conf", "--no-sync", "-D"])
            .arg(&standby.data_dir)
            .run();
        standby.start();
        standby.wait_for("SELECT status = 'streaming' FROM pg_stat_wal_receiver");
        standby
    }

    /// The PostgreSQL version.
    pub fn major(&self) -> u32 {
        self.major
    }

    /// The data directory.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// The folder of the Unix socket: libpq's `host`.
    pub fn socket_dir(&self) -> &Path {
        &self.scratch
    }

    /// The port in the socket's name, and of the TCP listener if there is one.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// A temporary folder for tablespaces, repositories and the like, which is removed with the cluster.
    pub fn scratch(&self) -> &Scratch {
        &self.scratch
    }

    /// A libpq connection string for the superuser and the `postgres` database.
    pub fn conninfo(&self) -> String {
        let host = self.socket_dir().display();
        format!("host='{host}' port={} user=postgres dbname=postgres", self.port)
    }

    /// Everything that the server has logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.scratch.join("server.log")
    }

    /// Returns a command for one of this version's PostgreSQL programs, which connects to this server and
    /// runs as the server's user.
    pub fn tool(&self, name: &str) -> Command {
        self.connected(crate::tool(self.major, name))
    }

    /// Returns a command for any program, which connects to this server and runs as this process's user. See
    /// also [`as_server_user`](crate::as_server_user).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.connected(crate::command(program))
    }

    fn connected(&self, mut command: Command) -> Command {
        command.env("PGHOST", self.socket_dir()).env("PGPORT", self.port.to_string());
        command.env("PGUSER", "postgres").env("PGDATABASE", "postgres");
        command
    }

    /// Durably appends a setting to postgresql.conf, for the next start or reload.
    pub fn configure(&self, name: &str, value: &str) {
        let path = self.data_dir.join("postgresql.conf");
        let value = value.replace('\\', "\\\\").replace('\'', "''");
        OpenOptions::new()
            .append(true)
            .open(&path)
            .and_then(|mut file| writeln!(file, "{name} = '{value}'").and(file.sync_data()))
            .unwrap_or_else(|error| panic!("cannot append to {}: {error}", path.display()));
    }

    /// Sets the server's `LD_PRELOAD`, from the next start on.
    pub fn preload(&mut self, library: Option<PathBuf>) {
        self.preloaded = library;
    }

    /// Makes the server listen on a free port of 127.0.0.1 too, from the next start on.
    pub fn listen_on_loopback(&mut self) {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|l| l.local_addr());
        self.port = address.expect("cannot find a free port").port();
        self.tcp = true;
    }

    /// Starts the server with `pg_ctl start`. The only settings on the command line say where to listen.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(&[]);
    }

    /// Starts with more settings on the command line, such as `config_file`.
    #[track_caller]
    pub fn start_with(&mut self, settings: &[(&str, &str)]) {
        self.start_command(settings).run();
    }

    /// Starts with more variables in the server's environment, such as `LD_PRELOAD`.
    #[track_caller]
    pub fn start_with_environment(&mut self, variables: &[(&str, &Path)]) {
        self.start_command(&[]).envs(variables.iter().copied()).run();
    }

    /// Starts a server that is expected to refuse to start. The error includes the server's log.
    pub fn try_start(&mut self) -> Result<(), String> {
        self.start_command(&[]).try_run().map(drop).map_err(|report| report + &self.log())
    }

    fn start_command(&self, settings: &[(&str, &str)]) -> Command {
        let port = self.port.to_string();
        let sockets = format!("\"{}\"", self.socket_dir().display());
        let listening = [
            ("listen_addresses", if self.tcp { "127.0.0.1" } else { "" }),
            ("port", &port),
            ("unix_socket_directories", &sockets),
        ];
        let mut pg_ctl = self.pg_ctl("start");
        pg_ctl.arg("--log").arg(self.log_path());
        pg_ctl.envs(self.preloaded.iter().map(|library| ("LD_PRELOAD", library)));
        for (name, value) in listening.iter().chain(settings) {
            // pg_ctl passes these options through a shell, so they need quoting.
            pg_ctl.arg("-o").arg(format!("-c {name}='{}'", value.replace('\'', r"'\''")));
        }
        pg_ctl
    }

    fn pg_ctl(&self, action: &str) -> Command {
        let mut pg_ctl = crate::tool(self.major, "pg_ctl");
        pg_ctl.args([action, "--wait", &format!("--timeout={}", WAIT_TIMEOUT.as_secs()), "-D"]);
        pg_ctl.arg(&self.data_dir);
        pg_ctl
    }

    /// Stops the server with a fast shutdown.
    #[track_caller]
    pub fn stop(&mut self) {
        self.pg_ctl("stop").arg("--mode=fast").run();
    }

    /// Stops the server with a fast shutdown, and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// Simulates a crash, by sending SIGKILL to the postmaster and all its children.
    pub fn kill(&mut self) {
        assert!(self.kill_if_running(), "the server is not running");
    }

    /// As [`Cluster::kill`], for a server that may have crashed by itself. Returns whether it was running.
    pub fn kill_if_running(&mut self) -> bool {
        let Some(postmaster) = self.postmaster_pid() else { return false };
        let signal = |pid: u32, signal| {
            // A backend may have exited by itself.
            let _ = Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, signal));
        };
        signal(postmaster, Signal::STOP); // so that the postmaster forks no more children
        let mut processes = children_of(postmaster);
        processes.push(postmaster);
        processes.iter().for_each(|&pid| signal(pid, Signal::KILL));
        wait_until("the server is dead", || processes.iter().all(|&pid| parent_of(pid).is_none()));
        // In a container whose init process reaps no orphans, these lock files would name a zombie and block
        // the next start.
        let _ = fs::remove_file(self.socket_lock());
        let _ = fs::remove_file(self.data_dir.join("postmaster.pid"));
        true
    }

    /// Returns the postmaster's process id, or `None` if the server is not running.
    pub fn postmaster_pid(&self) -> Option<u32> {
        let pid = fs::read_to_string(self.socket_lock()).ok()?.lines().next()?.parse().ok()?;
        parent_of(pid).map(|_| pid)
    }

    fn socket_lock(&self) -> PathBuf {
        self.socket_dir().join(format!(".s.PGSQL.{}.lock", self.port))
    }

    /// Promotes a standby and waits until it accepts writes.
    #[track_caller]
    pub fn promote(&self) {
        self.pg_ctl("promote").run();
        self.wait_for_promotion();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_ON_PANIC)..].join("\n");
            eprintln!("--- end of the log of {}\n{tail}", self.data_dir.display());
        }
    }
}

/// Returns the id of a process's parent, or `None` if the process has exited, even if it has not been reaped.
fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}

fn children_of(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").expect("cannot list /proc");
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&pid| parent_of(pid) == Some(parent))
        .collect()
}
