//! Running programs and waiting for things.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::Scratch;

/// How long a test waits for a condition. The limit is generous because tests share a small machine, and only
/// a failing test reaches it.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long a program may take under [`Run`], so that a hung program cannot hang the test suite.
const RUN_TIMEOUT: Duration = Duration::from_secs(600);
static HAS_RUN_TIMEOUT: AtomicBool = AtomicBool::new(true);
const SHORTEST_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_millis(250);

/// Returns a command that cannot reach a real server or object store by accident: it inherits no `PG*`,
/// `PGQUIET_*` or cloud provider's variable, and its default host does not exist.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let leads_elsewhere = |name: &OsStr| {
        ["PG", "AWS_", "AZURE_", "CLOUDSDK_", "GCE_", "GOOGLE_", "IDENTITY_", "SSH_"]
            .iter()
            .any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
    };
    return_freed_memory();
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| leads_elsewhere(name)) {
        command.env_remove(name);
    }
    command.env("PGHOST", "/nonexistent").env("NO_PROXY", "127.0.0.1");
    command.env("XDG_STATE_HOME", state_home());
    command
}

/// Makes malloc give large freed buffers back to the kernel. Running a program as another user forks this
/// process, which takes time in proportion to the memory that the process holds.
fn return_freed_memory() {
    static ONCE: Once = Once::new();
    // SAFETY: mallopt takes no pointers, and locks malloc's state itself.
    ONCE.call_once(|| _ = unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10) });
}

/// The `XDG_STATE_HOME` of every [`command`]. Each test's thread has its own, so that no test
/// shares state with another, or writes any into a real home.
pub fn state_home() -> PathBuf {
    static HOMES: LazyLock<Scratch> = LazyLock::new(Scratch::new);
    let thread = format!("{:?}", thread::current().id());
    HOMES.join(thread.replace(|it: char| !it.is_ascii_alphanumeric(), ""))
}

/// Lets programs take any time under [`Run`], as a benchmark on a large cluster needs.
pub fn disable_run_timeout() {
    HAS_RUN_TIMEOUT.store(false, Ordering::Relaxed);
}

/// Runs a [`Command`] to its end, replacing whatever standard streams the command was given. A program that
/// is still running after ten minutes is killed, and the caller panics with its command line and output.
pub trait Run {
    /// Like [`Run::try_run`], with `input` as standard input.
    fn try_run_with_input(&mut self, input: &[u8]) -> Result<String, String>;

    /// Returns standard output without its trailing newlines, or on failure a report with all the output.
    fn try_run(&mut self) -> Result<String, String> {
        self.try_run_with_input(b"")
    }

    /// Like [`Run::try_run`], but panics on failure.
    #[track_caller]
    fn run(&mut self) -> String {
        match self.try_run() {
            Ok(output) => output,
            Err(report) => panic!("{report}"),
        }
    }
}

impl Run for Command {
    fn try_run_with_input(&mut self, input: &[u8]) -> Result<String, String> {
        // Files instead of pipes: a pipe can fill up, and a background child can keep a pipe open.
        let [stdin, stdout, stderr] = [input, b"", b""]
            .map(|contents| memory_file(contents).expect("cannot create a file in memory"));
        let share = |file: &File| file.try_clone().expect("cannot duplicate a file descriptor");
        self.stdin(stdin).stdout(share(&stdout)).stderr(share(&stderr));
        let mut child = self.spawn().map_err(|error| format!("cannot run {self:?}: {error}"))?;
        let status = wait_or_kill(&mut child).expect("cannot wait for a child process");

        let [stdout, stderr] = [stdout, stderr].map(read_text);
        let (program, arguments) = (self.get_program(), self.get_args().collect::<Vec<_>>());
        match status {
            Some(status) if status.success() => Ok(stdout.trim_end_matches('\n').to_owned()),
            Some(status) => {
                Err(format!("{program:?} {arguments:?} failed ({status})\n{stdout}{stderr}"))
            }
            // A timeout is no `Err`, because a test that expects the program to fail would then pass.
            None => panic!(
                "{program:?} {arguments:?} was killed after {RUN_TIMEOUT:?}\n{stdout}{stderr}--- stdin\n{}",
                String::from_utf8_lossy(input)
            ),
        }
    }
}

fn memory_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("testkit", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}

fn read_text(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind()
        .and_then(|()| file.read_to_end(&mut bytes))
        .expect("cannot read a program's output");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns the child's exit status, or `None` if the child had to be killed after [`RUN_TIMEOUT`].
fn wait_or_kill(child: &mut Child) -> io::Result<Option<ExitStatus>> {
    if HAS_RUN_TIMEOUT.load(Ordering::Relaxed) {
        let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
        let timeout = Timespec::try_from(RUN_TIMEOUT).expect("the timeout fits a timespec");
        if retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&timeout)))? == 0 {
            // The child is not reaped, because one that runs as root or is stuck in the kernel survives the kill.
            let _ = child.kill();
            return Ok(None);
        }
    }
    child.wait().map(Some)
}

/// Polls until `done`, and panics after three minutes. `what` completes "waiting until ...".
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        // Most conditions start psql and a backend, which in a long wait slows all other tests.
        thread::sleep((began.elapsed() / 8).clamp(SHORTEST_POLL, LONGEST_POLL));
    }
}
