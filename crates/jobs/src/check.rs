//! `check`: finds corrupt pages in a running or stopped cluster.

use integrity::{ClusterState, Options, Report};
use quietio::{Error, Result};
use repo::{Repository, RunKind, RunRecord};

use crate::repair::reindex;
use crate::text::count;
use crate::{JobContext, Measured};

pub(crate) const STOPPED_CLUSTER: &str = "stopped-cluster";
/// The most damaged files that a check's record lists. A repair of those files then clears the record.
const MAX_RECORDED_FILES: usize = 1000;

/// Checks the cluster. With a repository, also compares the cluster with its last backup, and records the result.
pub fn run(
    context: &JobContext,
    repository: Option<&Repository>,
    options: &Options,
) -> Result<Measured<Report>> {
    let checked = context.run_paced(|governor| {
        let mut checked =
            integrity::run(options, repository, &context.workers, governor, &*context.observer)
                .map_err(explain)?;
        Ok(Report { pending_indexes: reindex::pending(&mut checked), ..checked.report })
    })?;
    let report = &checked.report;
    let problem = (!report.has_passed()).then(|| verdict(report));
    // A check that found no corruption is recorded in the repository only if it read the whole cluster in one
    // run, without being resumed.
    let is_whole = options.selection.is_everything() && report.resumed_from.is_none();
    if let Some(repository) = repository.filter(|_| problem.is_some() || is_whole) {
        let mut paths =
            Vec::from_iter(report.findings.iter().map(|it| it.bad_range.path.as_path()));
        paths.extend(report.pending_indexes.iter().map(|it| std::path::Path::new(&it.path)));
        paths.dedup();
        let listed = paths.iter().filter(|_| paths.len() <= MAX_RECORDED_FILES);
        let run = RunRecord {
            corrupt_pages: report.corrupt_pages(),
            damaged_files: listed.map(|path| path.to_string_lossy().into()).collect(),
            ..RunRecord::new(RunKind::Check, &subject(report), checked.seconds, problem)
        };
        context.record_run(repository, &run);
    }
    Ok(checked)
}

/// The name under which the check of this server is recorded.
pub(crate) fn subject(report: &Report) -> String {
    match report.state {
        ClusterState::Stopped | ClusterState::Crashed => STOPPED_CLUSTER.into(),
        _ => repo::check_subject(report.standby_address.as_ref()),
    }
}

/// Adapts the error of a corruption check that could not finish. Callers take `ErrorKind::Damaged` to mean
/// that the cluster is corrupt, so an error about a damaged repository is changed to `ErrorKind::Failed`.
fn explain(error: Error) -> Error {
    let error = error.damage_as_failure();
    let hint = "run the check again with --resume";
    error.explain_interruption("interrupted before every page was checked", hint)
}

/// Returns the result of a check in one line.
pub fn verdict(report: &Report) -> String {
    let corrupt = count(report.corrupt_pages(), "corrupt page");
    match (report.corrupt_pages(), report.unverified_pages()) {
        (0, _) if report.has_damage() => {
            "DAMAGE FOUND: an earlier repair has left indexes that may lack entries".into()
        }
        (0, 0) => report.unreadable_backup.map_or("No damage found".into(), |id| {
            format!("NOT PROVEN GOOD: backup {id} is too damaged to show which pages are lost; take a new backup")
        }),
        (0, unjudged) => {
            format!("NOT PROVEN GOOD: {} could not be judged", count(unjudged, "page"))
        }
        (_, 0) => format!("DAMAGE FOUND: {corrupt}"),
        (_, unjudged) => {
            format!("DAMAGE FOUND: {corrupt}, and {unjudged} that could not be judged")
        }
    }
}
