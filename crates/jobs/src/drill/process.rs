//! Starts the temporary server of `drill` or `extract`, and its clients, as child processes that never
//! outlive the command, and that can be prevented from opening connections.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use quietio::{Error, Interrupt, Result, Wait};
use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::drill::scratch::require_reserve;

const POLL: Duration = Duration::from_millis(10);
const LOWEST_PRIORITY: i32 = 19;
const SHOWN_BYTES: u64 = 4096;
const SHOWN_LINES: usize = 12;

/// Starts child processes with the right user, priority and environment.
pub(crate) struct Launcher<'a> {
    /// The user and group ids of the child processes, if they differ from this process's.
    pub user: Option<(u32, u32)>,
    /// Run the child processes at the lowest CPU priority.
    pub low_priority: bool,
    /// A folder whose disk is watched: the child processes are stopped before they fill that disk.
    pub folder: PathBuf,
    pub interrupt: &'a Interrupt,
}

/// A child process that is sent `stop_signal` when this struct is dropped, or when the thread that started
/// the child dies.
pub(crate) struct Process<'a> {
    child: Child,
    /// The file name of the child's program.
    name: String,
    stop_signal: Signal,
    launcher: &'a Launcher<'a>,
}

impl<'a> Launcher<'a> {
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        remove_libpq_variables(&mut command);
        if let Some((user, group)) = self.user {
            command.uid(user).gid(group);
        }
        // The child gets its own process group, so that a terminal's Ctrl-C reaches only pgquiet, which then
        // stops the child.
        command.env("LC_ALL", "C").stdin(Stdio::null()).process_group(0);
        command
    }

    pub fn spawn(&'a self, command: &mut Command, stop_signal: Signal) -> Result<Process<'a>> {
        self.spawn_with_priority(command, stop_signal, self.low_priority)
    }

    /// Runs a command of the user's, on this process's terminal. Ctrl-C is then for that command alone, as it
    /// cancels a query in psql.
    pub fn run_in_foreground(&'a self, command: &mut Command) -> Result<ExitStatus> {
        let mut running = self.spawn_with_priority(command, Signal::TERM, false)?;
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
        Wait::ignore_this_thread();
        Ok(running.wait_until(|| false)?.expect("only its exit ends the wait"))
    }

    fn spawn_with_priority(
        &'a self,
        command: &mut Command,
        stop_signal: Signal,
        low_priority: bool,
    ) -> Result<Process<'a>> {
        let parent = rustix::process::getpid();
        let prepare = move || {
            rustix::process::set_parent_process_death_signal(Some(stop_signal))?;
            quietio::restore_open_file_limit()?;
            if low_priority {
                rustix::process::setpriority_process(None, LOWEST_PRIORITY)?;
            }
            let is_orphan = rustix::process::getppid() != Some(parent);
            if is_orphan { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        };
        // SAFETY: the `pre_exec` closure only makes system calls, which is safe between fork and exec.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let child = child.map_err(Error::file("run", command.get_program().as_ref()))?;
        let name =
            Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
        Ok(Process { child, name, stop_signal, launcher: self })
    }
}

pub(crate) fn remove_libpq_variables(command: &mut Command) {
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
}

/// Makes the `connect` system call fail in `command` and its child processes, so that the temporary server
/// cannot reach the production server through a foreign table, dblink or a program that it runs.
pub(crate) fn isolate(command: &mut Command) -> Result<()> {
    let compile = || -> std::result::Result<BpfProgram, seccompiler::BackendError> {
        let (rules, refusal) =
            ([(libc::SYS_connect, Vec::new())], SeccompAction::Errno(libc::EPERM as u32));
        let architecture = std::env::consts::ARCH.try_into()?;
        SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, architecture)?.try_into()
    };
    let filter = compile().map_err(|error| {
        let problem = format!("cannot keep the temporary server that recovers the backup from connecting to other servers: {error}");
        Error::refused(problem, "restore the backup with `pgquiet restore`, and start the server yourself")
    })?;
    let apply = move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error());
    // SAFETY: the `pre_exec` closure only makes system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(apply) };
    Ok(())
}

impl Process<'_> {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the child process to exit and returns its status. Stops waiting and returns `None` as soon
    /// as the callback `is_enough` returns true.
    pub fn wait_until(&mut self, is_enough: impl Fn() -> bool) -> Result<Option<ExitStatus>> {
        let _wait = Wait::begin(format!("{} to finish", self.name));
        loop {
            let status = self.child.try_wait().expect("waitpid should work on a child process");
            // systemd signals the child processes too when it stops pgquiet, so after an interrupt their exit
            // status says nothing about the backup being tested.
            self.launcher.interrupt.check()?;
            if status.is_some() || is_enough() {
                return Ok(status);
            }
            require_reserve(&self.launcher.folder)?;
            self.launcher.interrupt.sleep(POLL)?;
        }
    }

    pub fn succeeds(&mut self) -> Result<bool> {
        Ok(self.wait_until(|| false)?.is_some_and(|status| status.success()))
    }

    pub fn signal(&mut self, signal: Signal) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        self.signal(self.stop_signal);
        let _wait = Wait::begin(format!("{} to stop", self.name));
        let _ = self.child.wait();
    }
}

/// Returns the last lines that a program wrote, converted by `decode` and indented.
pub(crate) fn tail(mut output: &File, decode: impl Fn(&[u8]) -> String) -> String {
    let (length, mut bytes) = (output.metadata().map_or(0, |it| it.len()), Vec::new());
    let _ = (output.seek(SeekFrom::Start(length.saturating_sub(SHOWN_BYTES))))
        .and_then(|_| output.read_to_end(&mut bytes));
    // The bytes before the first ASCII one may be the rest of a character that was cut.
    let cut = bytes.iter().take_while(|byte| length > SHOWN_BYTES && !byte.is_ascii()).count();
    let text = decode(&bytes[cut..]);
    let lines: Vec<_> =
        text.lines().map(|line| format!("  {}", line.replace(char::is_control, " "))).collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
}
