//! The folder, environment and journal in which one sequence runs its programs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use testkit::{Cleanup, Scratch, as_server_user, give_to_server_user};

use crate::clocks::Clocks;
use crate::template::Template;

/// The host that runs the timers and the administrator's commands.
pub const BACKUP_HOST: &str = "backup";

/// The binary, template clusters and settings that all sequences share.
pub struct Installation {
    pub pgquiet: PathBuf,
    /// The `LD_PRELOAD` that gives a program a wrong clock.
    pub libfaketime: String,
    pub templates: BTreeMap<u32, Template>,
    /// Whether the binary has `restore --production` and `adopt`.
    pub has_production_flag: bool,
    /// Whether the binary has `restore --instant`, and the server's user may use FUSE.
    pub can_restore_instantly: bool,
    /// How long a command, query or wait may take before the sequence fails.
    pub timeout: Duration,
}

/// A program's exit code and output. `code` is `None` if a signal ended the program.
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Output {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Fails unless the exit code is one of these.
    pub fn expect(self, codes: &[i32]) -> Result<Self> {
        let (command, code) = (&self.command, self.code.unwrap_or(-1));
        ensure!(codes.contains(&code), "`{command}` exited {code}: {}", self.stderr.trim());
        Ok(self)
    }

    pub fn json(&self) -> Result<serde_json::Value> {
        serde_json::from_str(&self.stdout)
            .with_context(|| format!("`{}` printed no JSON: {}", self.command, self.stderr.trim()))
    }
}

/// The folder in which one sequence runs. Servers listen only on sockets in it, so ports cannot collide
/// between sequences.
///
/// Each simulated host has its own home folder, so that the state which pgquiet saves on one host is
/// invisible on the others. All hosts share one configuration folder, and so the repository's host key.
pub struct Sandbox {
    pub installation: Arc<Installation>,
    pub folder: Scratch,
    /// The version of PostgreSQL that production runs.
    pub major: Cell<u32>,
    pub clocks: RefCell<Clocks>,
    began: Instant,
}

impl Sandbox {
    pub fn new(installation: Arc<Installation>, major: u32) -> Self {
        let folder = scratch();
        folder.create_dir("homes");
        folder.create_dir("configuration");
        folder.create_dir("logs");
        Self {
            installation,
            folder,
            major: Cell::new(major),
            clocks: RefCell::default(),
            began: Instant::now(),
        }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("logs/{name}.log"))
    }

    pub fn open_log(&self, name: &str) -> Result<File> {
        Ok(File::options().create(true).append(true).open(self.log_path(name))?)
    }

    /// Appends a line to journal.log, which is kept with the other logs if the sequence fails.
    pub fn note(&self, text: &str) {
        let (now, elapsed) = (jiff::Timestamp::now(), self.began.elapsed().as_secs_f32());
        let line = format!("{} {elapsed:6.2} {}\n", now.strftime("%T%.3f"), text.trim_end());
        // Ignore a write error, which would otherwise hide the sequence's own result.
        let _ = self.open_log("journal").map(|mut log| log.write_all(line.as_bytes()));
    }

    /// Returns a command that runs on `host`, and is killed when this thread ends. It runs as the server's
    /// user, since root would ignore the file permissions that simulate outages.
    pub fn command(&self, host: &str, program: impl AsRef<OsStr>) -> Command {
        let home = format!("homes/{host}");
        if !self.folder.join(&home).exists() {
            self.folder.create_dir(&home);
        }
        let mut command = testkit::command(program);
        as_server_user(&mut command).current_dir(&self.folder).stdin(Stdio::null());
        command.env("HOME", self.path(&home)).env("LC_ALL", "C").env("TZ", "UTC");
        command.env_remove("XDG_STATE_HOME").env("XDG_CONFIG_HOME", self.path("configuration"));
        command.env("PGHOST", &*self.folder).env("PGUSER", "postgres");
        command.env("PGDATABASE", "postgres").env("PGQUIET_PACE", "off");
        self.clocks.borrow().apply(host, &self.installation.libfaketime, &mut command);
        let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        command
    }

    /// Returns a command that runs one of PostgreSQL's programs, of production's version.
    pub fn tool(&self, host: &str, name: &str) -> Command {
        self.command(host, testkit::bin_dir(self.major.get()).join(name))
    }

    pub fn pgquiet(&self, host: &str, arguments: &[&str]) -> Result<Output> {
        self.run(self.command(host, &self.installation.pgquiet).args(arguments))
    }

    /// Starts a program in the background, with its output appended to the log named `log`.
    pub fn spawn(&self, command: &mut Command, log: &str) -> Result<Child> {
        self.note(&format!("{}$ {} &", host_of(command), self.describe(command)));
        let log = self.open_log(log)?;
        Ok(command.stdout(log.try_clone()?).stderr(log).spawn()?)
    }

    pub fn run(&self, command: &mut Command) -> Result<Output> {
        let described = self.describe(command);
        self.note(&format!("{}$ {described}", host_of(command)));
        // Capture output in files. A pipe would stay open until the program's background processes had exited
        // too.
        let (stdout, stderr) = (self.path("stdout"), self.path("stderr"));
        let mut child =
            command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?).spawn()?;
        let ended =
            self.wait_until(&format!("`{described}` ends"), || Ok(child.try_wait()?.is_some()));
        child.kill()?;
        let code = child.wait()?.code();
        let (stdout, stderr) = (fs::read_to_string(stdout)?, fs::read_to_string(stderr)?);
        self.note(&format!("exit {code:?}\n{stdout}{stderr}"));
        ended.map(|()| Output { code, stdout, stderr, command: described })
    }

    fn describe(&self, command: &Command) -> String {
        let program = Path::new(command.get_program()).file_name().unwrap_or_default();
        let words: Vec<_> =
            [program].into_iter().chain(command.get_args()).map(OsStr::to_string_lossy).collect();
        words.join(" ").replace(&self.path(""), "")
    }

    /// Polls until `done` returns true, or fails after the timeout. `what` completes the message "waiting
    /// until ...".
    pub fn wait_until(&self, what: &str, done: impl FnMut() -> Result<bool>) -> Result<()> {
        let timeout = self.installation.timeout;
        ensure!(poll(timeout, done)?, "gave up after {timeout:?} of waiting until {what}");
        Ok(())
    }

    /// Writes a file that only the server's user can read. An existing file is replaced atomically.
    pub fn write_private(&self, name: &str, text: &str) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;

        let draft = self.folder.join("draft");
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        give_to_server_user(&draft);
        Ok(fs::rename(draft, self.path(name))?)
    }
}

fn host_of(command: &Command) -> String {
    let home = command.get_envs().find(|(name, _)| *name == "HOME").and_then(|(_, home)| home);
    home.and_then(|home| Path::new(home).file_name()).unwrap_or_default().display().to_string()
}

/// Creates a temporary folder, in /dev/shm if that has room for several sequences, and otherwise on disk.
pub fn scratch() -> Scratch {
    let free = rustix::fs::statvfs("/dev/shm").map_or(0, |it| it.f_bavail * it.f_frsize);
    if free > 4 << 30 { Scratch::in_memory() } else { Scratch::new() }
}

/// Polls `done`, and returns whether it returned true within `limit`.
pub fn poll(limit: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !done()? {
        if began.elapsed() > limit {
            return Ok(false);
        }
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
    Ok(true)
}

/// Sends SIGSTOP to a process, or to a process group if the number is negative. Dropping the result sends
/// SIGCONT.
pub fn freeze(process: i32) -> Result<Cleanup> {
    use rustix::process::{Pid, kill_process, kill_process_group};

    let pid = Pid::from_raw(process.abs()).context("process 0 cannot be frozen")?;
    let resume = Cleanup::new(r#"kill -s CONT -- "$1""#, &[&process.to_string()]);
    match process < 0 {
        true => kill_process_group(pid, Signal::STOP)?,
        false => kill_process(pid, Signal::STOP)?,
    }
    Ok(resume)
}
