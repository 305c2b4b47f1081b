//! Clears the failed checks that `pgquiet status` reports, once their damage has been repaired.

use integrity::SelectedFiles;
use pgformat::relation::RelationFile;
use quietio::Result;
use repo::{Repository, RunKind, RunRecord};

use super::Report;
use super::damage::RelationFork;
use crate::check::STOPPED_CLUSTER;

/// Removes each failed check of this server whose damage is gone. `subject` is the name under which a check of the
/// server would now be recorded.
pub(super) fn clear(
    repository: &Repository,
    subject: &str,
    selected: &SelectedFiles,
    report: &Report,
    began_at: jiff::Timestamp,
) -> Result<()> {
    let fork_of = |path: &String| RelationFile::parse(path.as_bytes()).map(RelationFork::of);
    let was_examined =
        |path: &String| fork_of(path).is_some_and(|it| selected.includes(it.segment(0)));
    let was_repaired =
        |path: &String| report.forks.iter().any(|it| fork_of(&it.path) == fork_of(path));
    for run in repository.run_records()?.0 {
        let RunRecord { examination: RunKind::Check, problem: Some(_), damaged_files, .. } = &run
        else {
            continue;
        };
        let is_gone = match run.subject == subject && subject != STOPPED_CLUSTER {
            true => damaged_files.iter().all(was_examined),
            // A stopped cluster has no name, so only the same damage shows that both are one server.
            false => {
                [subject, &run.subject].contains(&STOPPED_CLUSTER)
                    && damaged_files.iter().all(was_repaired)
            }
        };
        if is_gone && !damaged_files.is_empty() && run.at < began_at {
            repository.forget_run(&run)?;
        }
    }
    Ok(())
}
