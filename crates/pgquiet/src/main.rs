//! The command line: arguments, settings, progress, output and exit codes. The work is elsewhere.

mod args;
mod commands;
mod console;
mod settings;
mod units;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use quietio::Interrupt;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::Command;
use crate::console::Console;

/// Scripts depend on these numbers. Wrong usage is 2, and comes from the argument parser.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    DamageFound = 3,
}

impl Exit {
    fn unless_damaged(damaged: bool) -> Self {
        if damaged { Exit::DamageFound } else { Exit::Done }
    }

    fn after(error: &anyhow::Error) -> Self {
        let is_damage = error.downcast_ref().is_some_and(backup::Error::is_damage)
            || error.downcast_ref().is_some_and(restore::Error::is_damage)
            || error.downcast_ref().is_some_and(repo::Error::is_damage);
        if is_damage { Exit::DamageFound } else { Exit::Failed }
    }
}

/// PostgreSQL's programs, and the commands that replace them.
const REPLACEMENTS: [(&str, &str); 2] =
    [("pg_basebackup", "basebackup"), ("pg_combinebackup", "combine")];

/// A link with one of those programs' names runs its replacement, for callers that take only a path.
fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let program = words.first().and_then(|path| Path::new(path).file_name());
    if let Some((_, command)) = REPLACEMENTS.iter().find(|(name, _)| program == Some(name.as_ref()))
    {
        words.splice(..1, ["pgquiet".into(), command.into()]);
    }
    words
}

fn main() -> ExitCode {
    let words = command_line();
    let is_replacement =
        REPLACEMENTS.iter().any(|(_, command)| words.get(1).is_some_and(|word| word == command));
    let command = match settings::parse(&words) {
        Ok(command) => command,
        // Those programs have one exit code for every failure.
        Err(error) if error.use_stderr() && is_replacement => {
            let _ = error.print();
            return ExitCode::from(Exit::Failed as u8);
        }
        Err(error) => error.exit(),
    };
    let exit = std::panic::catch_unwind(move || {
        let console = Console::new();
        let outcome = run(command, &console);
        console.end_progress();
        outcome.unwrap_or_else(|error| {
            console.error(&error);
            Exit::after(&error)
        })
    });
    ExitCode::from(exit.unwrap_or(Exit::Failed) as u8)
}

fn run(command: Command, console: &Console) -> anyhow::Result<Exit> {
    let interrupt = Interrupt::default();
    let signalled = Interrupt::default();
    for signal in [SIGINT, SIGTERM] {
        // The first signal asks for an orderly stop. A second one is safe too, as any kill is.
        signal_hook::flag::register_conditional_shutdown(
            signal,
            Exit::Failed as i32,
            signalled.flag(),
        )?;
        signal_hook::flag::register(signal, signalled.flag())?;
        signal_hook::flag::register(signal, interrupt.flag())?;
    }
    quietio::raise_open_file_limit();
    match command {
        Command::Backup(args) => commands::backup::run(&args, &interrupt, console),
        Command::Restore(args) => commands::restore::run(&args, &interrupt, console),
        Command::List(args) => commands::list::run(&args, console),
        Command::Expire(args) => commands::expire::run(&args, &interrupt, console),
        Command::Pin(args) => commands::pin::run(&args, true, console),
        Command::Unpin(args) => commands::pin::run(&args, false, console),
        Command::Upgrade(args) => commands::upgrade::run(&args, &interrupt, console),
        Command::Basebackup(args) => commands::basebackup::run(&args, &interrupt, console),
        Command::Combine(args) => commands::combine::run(&args, &interrupt, console),
        Command::Pace(args) => commands::pace::run(&args, console),
        Command::Verify(args) => commands::verify::run(&args, &interrupt, console),
    }
}
