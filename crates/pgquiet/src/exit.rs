//! How a command ended, and the exit code for that.

use std::ffi::OsString;
use std::process::ExitCode;

use jobs::health::Level;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done,
    Failed,
    WrongUsage,
    DamageFound,
    /// `wal fetch` has established that the repository does not have the requested file.
    Absent,
    Status(Level),
    /// The exit code of the command that `pgquiet open` ran.
    OfCommand(u8),
}

/// The set of exit codes that a command uses. Scripts and servers depend on these codes.
#[derive(Clone, Copy, PartialEq)]
pub enum Convention {
    Pgquiet,
    /// The exit codes of a pgquiet command that replaces a PostgreSQL program such as pg_basebackup. Like
    /// those programs, the command exits with 1 both for wrong usage and for failure.
    Replacement,
    /// The exit codes of `wal fetch`, which exits with 126 on failure. PostgreSQL takes a restore_command's
    /// codes 1 to 125 for "no such file", and may then end recovery and promote.
    RestoreCommand,
    /// The exit codes of `pgquiet status`, which follow Nagios: 1 is a warning, 2 is critical, and 3
    /// (unknown) means that the command itself failed.
    Monitor,
}

impl Convention {
    /// Decides which set of exit codes the command uses. The decision is made from the unparsed command line,
    /// so that a usage error also exits with the right code.
    pub fn of(words: &[OsString]) -> Self {
        let (mut words, mut rest) =
            (words.iter().skip(1).map(|word| word.as_encoded_bytes()), Vec::new());
        while let Some(word) = words.next() {
            match word.strip_prefix(b"--config").or(word.strip_prefix(b"--cluster")) {
                Some([]) => drop(words.next()),
                Some(_) => {}
                None => rest.push(word),
            }
        }
        let is_folder = |flag: &&[u8]| flag.starts_with(b"-D") || flag.starts_with(b"--dir");
        match &rest[..] {
            [b"probe" | b"drill" | b"extract" | b"open", ..] => Convention::Pgquiet,
            [b"status", ..] => Convention::Monitor,
            [b"basebackup" | b"combine", ..] => Convention::Replacement,
            [b"wal", b"stream", flags @ ..] if flags.iter().any(is_folder) => {
                Convention::Replacement
            }
            [b"wal", b"push" | b"stream" | b"events" | b"forget" | b"finish", ..] => {
                Convention::Pgquiet
            }
            // `wal fetch` must never exit with 2, which PostgreSQL takes for "no such file", even if its
            // flags wrongly come before the subcommand.
            all if all.contains(&&b"wal"[..]) && all.contains(&&b"fetch"[..]) => {
                Convention::RestoreCommand
            }
            _ => Convention::Pgquiet,
        }
    }

    pub fn code(self, exit: Exit) -> ExitCode {
        ExitCode::from(match (exit, self) {
            (Exit::Done, _) => 0,
            (Exit::Absent, _) => 1,
            (Exit::OfCommand(code), _) => code,
            (Exit::Status(level), _) => level.code(),
            (_, Convention::Monitor) => Level::Unknown.code(),
            (_, Convention::RestoreCommand) => 126,
            (Exit::Failed, _) | (Exit::WrongUsage, Convention::Replacement) => 1,
            (Exit::WrongUsage, _) => 2,
            (Exit::DamageFound, _) => 3,
        })
    }
}

impl Exit {
    pub fn unless_damaged(damaged: bool) -> Self {
        if damaged { Exit::DamageFound } else { Exit::Done }
    }
}
