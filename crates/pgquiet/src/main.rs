//! The command line: arguments, settings, progress, output and exit codes. The `jobs` crate does the work.

mod args;
mod commands;
mod console;
mod environment;
mod exit;
mod moment;
mod process;
mod settings;
mod units;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use quietio::{Error, ErrorKind, Interrupt, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::Command;
use crate::args::wal::Wal;
use crate::console::Console;
use crate::exit::{Convention, Exit};
use crate::process::Process;

/// Maps the name of a PostgreSQL program to the pgquiet subcommand that does the same job.
const REPLACEMENTS: [(&str, &[&str]); 3] = [
    ("pg_basebackup", &["basebackup"]),
    ("pg_combinebackup", &["combine"]),
    ("pg_receivewal", &["wal", "stream"]),
];

/// Returns the command-line arguments. If pgquiet was started through a link named pg_basebackup or another
/// program in [`REPLACEMENTS`], the matching subcommand is inserted. Such links serve tools that can be given
/// a program's path but no subcommand.
fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let program = words.first().and_then(|path| Path::new(path).file_name());
    if let Some((_, command)) = REPLACEMENTS.iter().find(|(name, _)| program == Some(name.as_ref()))
    {
        words.splice(..1, ["pgquiet"].iter().chain(*command).map(OsString::from));
    }
    words
}

fn main() -> ExitCode {
    quietio::keep_freed_memory();
    let words = command_line();
    let convention = Convention::of(&words);
    let exit = std::panic::catch_unwind(|| {
        let console = Console::new();
        console.report_waits();
        let command = match settings::parse(&words) {
            Ok(command) => command,
            Err(error) => {
                let _ = error.print();
                return if error.use_stderr() { Exit::WrongUsage } else { Exit::Done };
            }
        };
        // PostgreSQL itself runs `wal push`, `wal fetch` and `wal finish`, the first two for each segment, so
        // printing counts of object storage requests would fill the server's log.
        let is_run_by_server =
            matches!(command, Command::Wal(Wal::Push(_) | Wal::Fetch(_) | Wal::Finish { .. }));
        let outcome = run(command, &console);
        console.end_progress();
        if !is_run_by_server {
            console.show_requests();
        }
        outcome.unwrap_or_else(|error| {
            console.error(&error);
            if error.is_damage() { Exit::DamageFound } else { Exit::Failed }
        })
    });
    convention.code(exit.unwrap_or(Exit::Failed))
}

fn stop_on_signals(interrupt: &Interrupt) -> std::io::Result<()> {
    let signalled = Interrupt::default();
    for signal in [SIGINT, SIGTERM] {
        // The first signal asks for an orderly stop. A second signal exits at once, which is as safe as a
        // crash.
        signal_hook::flag::register_conditional_shutdown(signal, 1, signalled.flag())?;
        signal_hook::flag::register(signal, signalled.flag())?;
        signal_hook::flag::register(signal, interrupt.flag())?;
    }
    Ok(())
}

fn run(command: Command, console: &Console) -> Result<Exit> {
    let interrupt = Interrupt::default();
    // `wal fetch` installs no signal handler. It must die of SIGINT or SIGTERM, since that is how PostgreSQL
    // tells a shutdown from a failed restore_command.
    // `serve` only waits for its client, and has nothing to finish.
    if !matches!(command, Command::Wal(Wal::Fetch(_)) | Command::Serve(_)) {
        stop_on_signals(&interrupt).map_err(|error| Error::wrap(ErrorKind::Failed, error))?;
    }
    quietio::raise_open_file_limit()?;
    let process = &Process { console: console.clone(), interrupt };
    match command {
        Command::Backup(args) => commands::backup::run(&args, process),
        Command::Restore(args) => commands::restore::run(&args, process),
        Command::Fill(args) => commands::fill::run(&args, process),
        Command::Adopt(args) => commands::adopt::run(&args, process),
        Command::Check(args) => commands::check::run(&args, process),
        Command::Repair(args) => commands::repair::run(&args, process),
        Command::Drill(args) => commands::drill::run(&args, process),
        Command::Open(args) => commands::open::run(&args, process),
        Command::Extract(args) => commands::extract::run(&args, process),
        Command::Status(args) => commands::status::run(&args, process),
        Command::StatusOfAll(args) => commands::status::all::run(&args, process),
        Command::Doctor(args) => commands::doctor::run(&args, process),
        Command::Completions { shell } => commands::manuals::completions(shell, console),
        Command::Manuals { folder } => commands::manuals::write(&folder),
        Command::Serve(args) => commands::serve::run(&args),
        Command::List(args) => commands::list::run(&args, process),
        Command::Expire(args) => commands::expire::run(&args, process),
        Command::Pin(args) => commands::pin::run(&args, true, process),
        Command::Unpin(args) => commands::pin::run(&args, false, process),
        Command::Upgrade(args) => commands::upgrade::run(&args, process),
        Command::UpgradeFormat(args) => commands::upgrade_format::run(&args, process),
        Command::Copy(args) => commands::copy::run(&args, process),
        Command::Init(args) => commands::keys::init(&args, process),
        Command::Keys(command) => commands::keys::run(&command, process),
        Command::Wal(command) => commands::wal::run(&command, process),
        Command::Basebackup(args) => commands::basebackup::run(&args, process),
        Command::Combine(args) => commands::combine::run(&args, process),
        Command::Probe(command) => commands::probe::run(&command, process),
        Command::Nvwal(command) => commands::nvwal::run(&command, console),
        Command::Pace(args) => commands::pace::run(&args, console),
        Command::Verify(args) => commands::verify::run(&args, process),
    }
}
