//! `copy`: copies backups and their WAL to a second repository.

mod follow;

pub use follow::follow;
use history::{ClusterHistory, Gap};
use quietio::Result;
use repo::copy::Copier;
use repo::{BackupId, Repository, WalMark};
use serde::Serialize;

use crate::wal::verify::fails_verification;
use crate::{JobContext, Measured};

#[derive(Default)]
pub struct Options {
    /// The backups to copy. An empty list means all backups.
    pub backups: Vec<BackupId>,
    /// Let `pgquiet copy` write to the destination repository even if it is not the repository that this host
    /// last saw at that path or URL, which is otherwise refused.
    pub init: bool,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub copied: repo::copy::Report,
    /// The gaps in the second repository's WAL that need attention.
    pub gaps: Vec<Gap>,
}

impl Report {
    /// Whether everything was copied, and the second repository's WAL has no new gap.
    pub fn is_complete(&self) -> bool {
        self.copied.damaged_backups.is_empty()
            && self.copied.damaged_objects.is_empty()
            && self.gaps.is_empty()
    }
}

pub fn run(
    context: &JobContext,
    from: &Repository,
    to: &Repository,
    options: &Options,
) -> Result<Measured<Report>> {
    if options.init {
        to.start_afresh();
    }
    let copier = Copier { from, to, workers: &context.workers, observer: &*context.observer };
    context.run_yielding(|| {
        let copied = copier.run(&options.backups)?;
        to.update_cache(None);
        let recoverable = ClusterHistory::new(to, &to.backup_list()?).recoverable()?;
        recoverable.doubt.iter().for_each(|doubt| context.observer.warn(&doubt.to_string()));
        let new_gaps = recoverable.gaps.into_iter().filter(fails_verification);
        let gaps = Vec::from_iter(new_gaps.chain(recoverable.stranded));
        for gap in &gaps {
            to.mark_wal(&gap.object, WalMark::Reported)?;
            // No backup is ever taken into a second repository to end the alarm about a gap, so one that has
            // been copied counts.
            if !gap.blocks_restore {
                to.mark_wal(&gap.object, WalMark::Accepted)?;
            }
        }
        Ok(Report { copied, gaps })
    })
}
