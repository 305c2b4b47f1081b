//! Carries out the plan for one fork, and reports the outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use quietio::Result;
use roaring::RoaringBitmap;

use super::damage::RelationFork;
use super::files::DiskPage;
use super::job::{Connections, Job};
use super::online::{self, RebuildOrRefusal, pages_of};
use super::plan::{Damage, Plan};
use super::progress::Progress;
use super::{ForkReport, Outcome, Refusal, offline};

/// How often a repaired page is read back before it counts as bad. A running server may be writing it.
const READS_BACK: u32 = 20;

/// Carries out the plan for one fork, reads the pages back, and adds the outcome to `progress`.
pub(super) fn run(
    job: &Job<'_>,
    damage: &Damage,
    mut plan: Plan,
    rebuild: &mut RebuildOrRefusal<'_, '_>,
    connections: &mut Connections<'_>,
    progress: &mut Progress,
) -> Result<()> {
    let Damage { fork, owner, .. } = damage;
    let mut report = ForkReport {
        owner: owner.clone(),
        fork: fork.fork,
        path: job.files.path_of(fork.segment(0)),
        backup: rebuild.as_ref().ok().map(|it| it.backup.id),
        blocks: BTreeMap::new(),
        is_length_restored: false,
        needs_reindex: false,
        rows_until: None,
    };
    if !job.options.dry_run {
        match if plan.has_work() { connections.session()? } else { None } {
            Some(session) => {
                plan = online::apply(job, (session, progress), damage, rebuild, &mut report)?
            }
            None => {
                progress.prepare(job, *fork, &plan)?;
                offline::apply(job, *fork, &plan, pages_of(rebuild))?;
            }
        }
        progress.prepare(
            job,
            *fork,
            &Plan { needs_reindex: plan.needs_reindex, ..Plan::default() },
        )?;
    }
    for (block, replacement) in plan.replacements {
        report.blocks.entry(replacement.outcome()).or_default().insert(block);
    }
    report.is_length_restored |= !plan.short_files.is_empty();
    if !job.options.dry_run {
        read_back(job, *fork, &mut report)?;
    }
    plan.left
        .into_iter()
        .for_each(|(outcome, blocks)| *report.blocks.entry(outcome).or_default() |= blocks);
    progress.unsearched = progress.unsearched.or(plan.unsearched);
    (report.needs_reindex, report.rows_until) = (plan.needs_reindex, plan.rows_until);
    progress
        .forks
        .extend((!report.blocks.is_empty() || report.is_length_restored).then_some(report));
    Ok(())
}

fn read_back(job: &Job<'_>, fork: RelationFork, report: &mut ForkReport) -> Result<()> {
    let mut bad = RoaringBitmap::new();
    for (_, blocks) in report.blocks.iter_mut().filter(|(outcome, _)| outcome.is_repair()) {
        for block in blocks.iter() {
            let mut reads = 0;
            while matches!(job.files.read(fork, block)?, DiskPage::Bad(_) | DiskPage::Partial(_)) {
                reads += 1;
                if reads == READS_BACK {
                    bad.insert(block);
                    break;
                }
                job.context.interrupt().sleep(Duration::from_millis(5))?;
            }
        }
        *blocks -= &bad;
    }
    *report.blocks.entry(Outcome::Refused(Refusal::NotKept)).or_default() |= bad;
    report.blocks.retain(|_, blocks| !blocks.is_empty());
    Ok(())
}
