//! What a repair has done so far, and what it stores before it changes a page.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use quietio::Result;
use roaring::RoaringBitmap;

use super::damage::RelationFork;
use super::files::DiskPage;
use super::job::Job;
use super::plan::Plan;
use super::{ForkReport, Refusal, reindex};

pub(super) struct Progress {
    pub forks: Vec<ForkReport>,
    pub longest_lock: Option<Duration>,
    pub unsearched: Option<Refusal>,
    /// The folder for the damaged bytes, within the repair folder.
    pub saved_folder: PathBuf,
    pub has_saved: bool,
    /// The blocks whose damaged bytes have been saved, and whether the fork is marked for REINDEX.
    prepared: BTreeMap<RelationFork, (RoaringBitmap, bool)>,
}

impl Progress {
    pub fn new() -> Self {
        let name =
            format!("{}-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"), std::process::id());
        let (forks, prepared) = Default::default();
        Progress {
            forks,
            longest_lock: None,
            unsearched: None,
            saved_folder: name.into(),
            has_saved: false,
            prepared,
        }
    }

    /// Does what must be durable before a plan is carried out: saves the damaged bytes, in a file for each run of
    /// blocks, and notes which indexes are to be rebuilt. The pages will no longer show either.
    pub fn prepare(&mut self, job: &Job<'_>, fork: RelationFork, plan: &Plan) -> Result<()> {
        let (saved, is_marked) = self.prepared.entry(fork).or_default();
        let blocks =
            Vec::from_iter(plan.replacements.keys().copied().filter(|&block| saved.insert(block)));
        for run in blocks.chunk_by(|left, right| left + 1 == *right && right % 1024 != 0) {
            let mut pages = Vec::new();
            for &block in run {
                pages.push(match job.files.read(fork, block)? {
                    DiskPage::Bad(bytes) | DiskPage::Partial(bytes) => (block, bytes),
                    _ => (block, Vec::new()),
                });
            }
            for part in pages.split(|(_, bytes)| bytes.is_empty()).filter(|part| !part.is_empty()) {
                let name = format!(
                    "{}-block-{}",
                    job.files.path_of(fork.segment(0)).replace('/', "-"),
                    part[0].0
                );
                job.files.keep(
                    &self.saved_folder.join(name),
                    &Vec::from_iter(part.iter().flat_map(|(_, it)| it).copied()),
                )?;
                self.has_saved = true;
            }
        }
        if plan.needs_reindex && !std::mem::replace(is_marked, true) {
            reindex::mark(&job.files, fork.relation)?;
        }
        Ok(())
    }
}
