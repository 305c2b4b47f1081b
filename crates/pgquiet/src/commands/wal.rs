//! The `wal` commands.

mod events;
mod stream;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use jobs::wal::fetch::{self, FetchOptions, Fetched};
use jobs::wal::finish::{self, FinishOptions};
use jobs::wal::push::Push;
use pgformat::Timeline;
use quietio::{Error, Observer, Result};
use serde_json::json;

use crate::Exit;
use crate::args::wal::{self as args, Wal};
use crate::console::Console;
use crate::process::{Process, keyring};

pub fn run(command: &Wal, process: &Process) -> Result<Exit> {
    let console = &process.console;
    match command {
        Wal::Push(args) => push(args, process)?,
        Wal::Fetch(args) => return fetch(args, process),
        Wal::Stream(args) => stream::run(args, process)?,
        Wal::Events(args) => events::run(args, process)?,
        Wal::Forget { common, ring } => {
            let repository = process.open(&process.context(None), &common.repository)?;
            let is_archived = jobs::wal::stream::forget_ring(&repository, *ring, console)?;
            match common.json {
                true => console.json(&json!({ "forgotten": ring.to_string(), "archived": is_archived }))?,
                false if is_archived => console.result(format!("The WAL ring buffer file {ring} could still be read, so its WAL has been archived. The repository no longer records the file."))?,
                false => console.result(format!("The repository no longer records the WAL ring buffer file {ring}. Recovery will proceed without any commits that only that file held."))?,
            }
        }
        &Wal::Finish { ref repo, ref keys, production, copied_at, lease } => {
            let context = &process.context(None);
            // PostgreSQL runs recovery_end_command in the data directory.
            let options =
                FinishOptions { data_directory: ".".as_ref(), production, copied_at, lease };
            let open = repo.as_ref().map(|it| || process.open_at(context, it, keyring(keys)));
            finish::run(context, open, &options, || std::process::exit(1))?;
        }
    }
    Ok(Exit::Done)
}

/// Archives one WAL file. Archiving is never throttled, since WAL that waits piles up in pg_wal.
fn push(args: &args::Push, process: &Process) -> Result<()> {
    let context = process.context(args.jobs.jobs);
    let repository = &*process.open(&context, &args.repository)?;
    let (workers, reader) = (&context.workers, &context.reader);
    let push = Push { repository, compression: args.compress, workers, reader };
    if args.ahead {
        let claims = std::io::stdin().as_fd().try_clone_to_owned();
        let claims = claims.map_err(Error::file("use", "/dev/stdin".as_ref()))?;
        push.work_ahead(&args.path, claims.into())?;
    } else if let Some(claims) = push.run(&args.path)? {
        start_working_ahead(claims, &process.console);
    }
    Ok(())
}

fn fetch(args: &args::Fetch, process: &Process) -> Result<Exit> {
    let args::Fetch { has_target, accept_loss, lease, archive, optional, .. } = *args;
    let options = FetchOptions {
        name: args.name.clone(),
        destination: args.destination.clone(),
        prefetch: args.ahead,
        proven: args.proven.clone(),
        has_target,
        accept_loss,
        lease,
        archive,
        other_timelines: args.other_timelines.clone(),
        proven_timeline: args.proven_timeline.map(Timeline),
        generation: args.generation,
        is_optional: optional,
        edits: args.edits.clone(),
    };
    let context = process.context(args.jobs.jobs);
    let open = || process.open_for_fetch(&context, &args.repository, &args.reading);
    match fetch::run(&context, open, &options, || std::process::exit(1))? {
        Fetched::Absent => return Ok(Exit::Absent),
        Fetched::Served(None) => {}
        Fetched::Served(Some(lock)) => start_working_ahead(lock, &process.console),
    }
    Ok(Exit::Done)
}

/// Starts `wal push` or `wal fetch` again in the background with `--ahead`, to archive or fetch the next WAL
/// segments before the server asks for them. The new process inherits the locked file `lock` as its standard
/// input. The server does not wait for the new process.
fn start_working_ahead(lock: File, console: &Console) {
    let mut child = Command::new("/proc/self/exe");
    child.arg0("pgquiet").args(std::env::args_os().skip(1)).arg("--ahead").process_group(0);
    if let Err(error) = child.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
        console.warn(&format!(
            "cannot start the background process that archives or fetches WAL segments before the server asks for them: {error}"
        ));
    }
}
