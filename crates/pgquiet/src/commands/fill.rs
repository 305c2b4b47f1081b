use std::ffi::OsString;
use std::path::Path;

use jobs::fill::{Options, Progress, Report};
use jobs::text::{show_age, show_size};
use jobs::{JobContext, OpenRepository};
use quietio::Result;

use crate::Exit;
use crate::args::Fill;
use crate::process::Process;

pub fn run(args: &Fill, process: &Process) -> Result<Exit> {
    let context = process.recovery_context(&args.yielding)?;
    if args.serve {
        let repository =
            process.open_for_recovery(&context, &args.common.repository, &args.reading)?;
        return serve(&context, &repository, &args.pgdata, process);
    }
    let (directory, filler_arguments) = (args.pgdata.clone(), filler_arguments());
    let options = Options { directory, filler_arguments, wait: args.wait, repeated_restore: None };
    resume(&context, &options, args.common.json, process)
}

/// The filler is this very command with `--serve`, so that it has the same flags, variables and settings.
pub(super) fn filler_arguments() -> Vec<OsString> {
    std::env::args_os().skip(1).chain(["--serve".into()]).collect()
}

pub(super) fn serve(
    context: &JobContext,
    repository: &OpenRepository,
    directory: &Path,
    process: &Process,
) -> Result<Exit> {
    let mounted = || drop(process.console.result("mounted"));
    jobs::fill::serve(context, repository, directory, mounted).map(|()| Exit::Done)
}

pub(super) fn resume(
    context: &JobContext,
    options: &Options,
    as_json: bool,
    process: &Process,
) -> Result<Exit> {
    let report = jobs::fill::run(context, options)?;
    let mut lines = summary(&report, &options.directory);
    if report.server_needs_restart {
        lines.push("Restart the server, which cannot use the files that it had open when the last filler ended.".into());
    }
    process.console.report(as_json, &report, &lines)?;
    Ok(Exit::Done)
}

fn summary(Report { resumed, progress, .. }: &Report, directory: &Path) -> Vec<String> {
    let Some(Progress { total_bytes, unfilled_bytes, seconds_left, problem }) = progress else {
        return vec![format!("{directory:?} has nothing left to fill.")];
    };
    let mut lines = vec![
        match resumed {
            true => format!("Resumed the fill of {directory:?}. Its server can start."),
            false => format!("{directory:?} is being filled."),
        },
        format!(
            "  filled      {} of {}",
            show_size(total_bytes - unfilled_bytes),
            show_size(*total_bytes)
        ),
    ];
    lines.extend(seconds_left.map(|it| format!("  time left   about {}", show_age(it as i64))));
    lines.extend(problem.iter().map(|problem| format!("The fill is stuck: {problem}")));
    lines
}
