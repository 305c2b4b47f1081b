//! One run of the binary, and what it printed.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use serde_json::Value;
use tempfile::NamedTempFile;
use testkit::{Cluster, Run, Scratch, as_server_user, privileged, wait_until};

/// Returns the path of a copy of the binary, since the server's user may be unable to enter the checkout.
pub fn binary() -> PathBuf {
    static FOLDER: LazyLock<Scratch> = LazyLock::new(|| {
        let folder = Scratch::new();
        // Another process writes the copy. If this process did, a parallel test's forked child could inherit
        // the file open for writing, and executing the file would fail with ETXTBSY.
        Command::new("install").arg(env!("CARGO_BIN_EXE_pgquiet")).arg(&*folder).run();
        folder
    });
    FOLDER.join("pgquiet")
}

/// Starts an ssh server whose sessions find this build of pgquiet.
pub fn start_sshd() -> testkit::Sshd {
    testkit::Sshd::start(binary().parent().unwrap())
}

/// Returns a pgquiet command that runs as the server's user, with no server to connect to and none of this
/// machine's settings.
///
/// Tests keep the machine busy, so pacing is off and checkpoints are fast unless a flag says
/// otherwise.
pub fn pgquiet(subcommand: &str) -> Invocation {
    run_program(&binary()).arg(subcommand)
}

/// As [`pgquiet`], with the build that `scripts/test-last-release` makes.
pub fn last_release(subcommand: &str) -> Invocation {
    let path = std::env::var_os("PGQUIET_TEST_RELEASE").expect("run scripts/test-last-release");
    run_program(path.as_ref()).arg(subcommand)
}

/// Creates a symbolic link to the binary at `path`, and returns a command that runs pgquiet under that name.
pub fn pgquiet_linked_as(path: &Path) -> Invocation {
    std::os::unix::fs::symlink(binary(), path).unwrap();
    run_program(path)
}

/// Returns a pgquiet command whose standard output is a terminal of 80 columns.
pub fn pgquiet_in_terminal(subcommand: &str) -> Invocation {
    let command = format!("stty cols 80 rows 24; \"$PROGRAM\" {subcommand}");
    run_program(Path::new("script"))
        .args(&["-qec", &command, "/dev/null"])
        .env("PROGRAM", binary())
        .env("SHELL", "/bin/sh")
}

fn run_program(path: &Path) -> Invocation {
    let mut command = testkit::command(path);
    as_server_user(&mut command).current_dir("/");
    Invocation(command)
        .env("PATH", testkit::search_path())
        .env("PGQUIET_CONFIG", "/dev/null")
        .env("PGQUIET_PACE", "off")
        .env("PGQUIET_CHECKPOINT", "fast")
}

/// Returns a pgquiet command that runs as root. The command ignores variables that are set on it, since sudo
/// passes none on.
pub fn pgquiet_as_root(subcommand: &str) -> Invocation {
    let mut command = privileged("env");
    command.args(["-i", "PGHOST=/nonexistent", "PGQUIET_CONFIG=/dev/null", "PGQUIET_PACE=off"]);
    command.arg(format!("XDG_STATE_HOME={}", testkit::state_home().display()));
    command.arg(format!("PATH={}", testkit::search_path().display()));
    command.arg(binary()).arg(subcommand);
    Invocation(command)
}

/// Returns a pgquiet command that runs as a user who shares only the server's group, with `home` for that user's
/// files. Like [`pgquiet_as_root`], the command ignores variables that are set on it.
pub fn pgquiet_as_group_member(subcommand: &str, home: &Path) -> Invocation {
    let server_user = testkit::server_user();
    let mut command = privileged("setpriv");
    command.arg(format!("--reuid={}", server_user.uid.as_raw() + 1));
    command.args([&format!("--regid={}", server_user.gid), "--clear-groups", "env", "-i"]);
    command.args(["PGHOST=/nonexistent", "PGQUIET_CONFIG=/dev/null", "PGQUIET_PACE=off"]);
    command.arg(format!("HOME={}", home.display()));
    privileged("install").arg(binary()).arg(home).run();
    command.arg(home.join("pgquiet")).arg(subcommand).current_dir("/");
    Invocation(command)
}

#[must_use]
pub struct Invocation(Command);

impl Invocation {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn option(self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(flag).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.0.env_remove(name);
        self
    }

    pub fn current_dir(mut self, folder: &Path) -> Self {
        self.0.current_dir(folder);
        self
    }

    pub fn with_open_file_limit(mut self, soft: u64, hard: u64) -> Self {
        let limit = Rlimit { current: Some(soft), maximum: Some(hard) };
        // SAFETY: the closure only makes a system call, which is safe between fork and exec.
        unsafe { self.0.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
        self
    }

    /// Names the server in the PG* variables.
    pub fn connected_to(self, server: &Cluster) -> Self {
        self.env("PGHOST", server.socket_dir())
            .env("PGPORT", server.port().to_string())
            .env("PGUSER", "postgres")
            .env("PGDATABASE", "postgres")
    }

    pub fn spawn(mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let output = |file: &NamedTempFile| File::create(file).unwrap();
        self.0.stdin(Stdio::null()).stdout(output(&stdout)).stderr(output(&stderr));
        let arguments = format!("{:?}", self.0.get_args().collect::<Vec<_>>());
        Running { child: self.0.spawn().expect("cannot start pgquiet"), arguments, stdout, stderr }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        self.spawn().exits(code)
    }

    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        self.exits(0)
    }

    /// See [`Running::fails_with`].
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) -> Outcome {
        self.spawn().fails_with(words)
    }

    /// Adds `--json`, and returns the result of a run that must succeed.
    #[track_caller]
    pub fn json(self) -> Value {
        self.arg("--json").succeeds().json()
    }
}

/// A running pgquiet process, which is killed when this value is dropped.
#[must_use]
pub struct Running {
    child: Child,
    arguments: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    /// Waits until `done`, and panics if the process exits first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut() -> bool) {
        wait_until(what, || {
            assert!(!self.has_ended(), "pgquiet exited before {what}: {}", self.outcome());
            done()
        });
    }

    /// Waits until standard error holds `text`, such as the name of a phase.
    #[track_caller]
    pub fn wait_for_message(&mut self, text: &str) {
        let stderr = self.stderr.path().to_owned();
        self.wait_until(&format!("pgquiet prints {text:?}"), || read(&stderr).contains(text));
    }

    /// Whether standard error holds `text` yet.
    pub fn stderr_contains(&self, text: &str) -> bool {
        read(self.stderr.path()).contains(text)
    }

    /// The file that receives standard output, for output that is not text.
    pub fn stdout_path(&self) -> &Path {
        self.stdout.path()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("cannot signal pgquiet");
    }

    /// Lifts the `--max-rate` that kept the run going while the test acted. The run may have ended already, so a
    /// failure of `pgquiet pace` is ignored.
    pub fn unthrottled(self) -> Self {
        let pace = pgquiet("pace").option("--pid", self.child.id().to_string());
        pace.option("--max-rate", "none").spawn().ends();
        self
    }

    /// Stops the process with SIGSTOP during `action`, which may then take any time. Panics if the process
    /// has already exited.
    pub fn while_paused<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.signal(Signal::STOP);
        let result = action();
        assert!(!self.has_ended(), "pgquiet exited before the pause: {}", self.outcome());
        self.signal(Signal::CONT);
        result
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("cannot poll pgquiet").is_some()
    }

    /// Sends SIGKILL, and panics if the process had already exited.
    #[track_caller]
    pub fn kill(mut self) {
        self.signal(Signal::KILL);
        let status = self.child.wait().expect("cannot wait for pgquiet");
        assert_eq!(status.code(), None, "pgquiet exited before the kill: {}", self.outcome());
    }

    /// Waits for the process to exit with any status, and asserts that it did not panic.
    #[track_caller]
    pub fn ends(mut self) -> (ExitStatus, Outcome) {
        wait_until(&format!("pgquiet {} ends", self.arguments), || self.has_ended());
        let (status, outcome) = (self.child.wait().unwrap(), self.outcome());
        assert!(!outcome.stderr.contains("panicked"), "{outcome}");
        (status, outcome)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        let (status, outcome) = self.ends();
        assert!(status.code() == Some(code), "expected exit {code}, got {status}: {outcome}");
        outcome
    }

    /// Asserts that the process exits with 1, prints no result, and reports an error that has a hint and all
    /// of `words`.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) -> Outcome {
        let outcome = self.exits(1);
        assert!(outcome.stdout.is_empty(), "a failure printed a result: {outcome}");
        outcome.assert_stderr_has(&["error: ", "\nhint: "]);
        outcome.assert_stderr_has(words);
        outcome
    }

    fn outcome(&self) -> Outcome {
        let (stdout, stderr) = (read(self.stdout.path()), read(self.stderr.path()));
        Outcome { arguments: self.arguments.clone(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.has_ended() {
            eprintln!("--- still running when the test failed: {}", self.outcome());
        }
        // A process that sudo started may be out of this user's reach, and waiting for it could take for ever.
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
}

pub struct Outcome {
    arguments: String,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// Asserts that standard output contains all of `words`.
    #[track_caller]
    pub fn assert_stdout_has(&self, words: &[&str]) {
        for word in words {
            assert!(self.stdout.contains(word), "no {word:?} in the result of {self}");
        }
    }

    /// Asserts that standard error contains all of `words`.
    #[track_caller]
    pub fn assert_stderr_has(&self, words: &[&str]) {
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in the messages of {self}");
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arguments, stdout, stderr } = self;
        write!(out, "pgquiet {arguments}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
