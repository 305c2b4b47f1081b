use jobs::drill::open::Options;
use jobs::restore::PlannedRecovery;
use quietio::Result;

use super::describe;
use crate::Exit;
use crate::args::drill::Open;
use crate::process::Process;

pub fn run(args: &Open, process: &Process) -> Result<Exit> {
    let (console, private) = (&process.console, &args.private);
    let context = process.recovery_context(&private.yielding)?;
    let repository = process.open_for_recovery(&context, &args.repository, &args.reading)?;
    let (database, command) = (args.database.clone(), args.command.clone());
    let options = Options { server: private.options(), database, command };
    // The standard output is the command's alone.
    let opened = |recovery: &PlannedRecovery| {
        console.end_progress();
        let id = recovery.record.id;
        console.line(format!("Opened backup {id} in a temporary server. Changes are not kept."));
        describe::recovery(recovery).iter().for_each(|line| console.line(line));
        if recovery.record.corrupt_pages() > 0 {
            console.line("These pages were corrupt when they were backed up:");
            describe::corruption(&recovery.record.corrupt_files)
                .iter()
                .for_each(|it| console.line(it));
        }
    };
    jobs::drill::open::run(&context, &repository, &options, opened).map(Exit::OfCommand)
}
