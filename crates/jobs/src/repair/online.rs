//! Puts pages back into a running server, through the pgquiet extension.
//!
//! The pages are rebuilt before the relation is locked. Under the lock, the rest of the WAL is read, which proves
//! them up to date or shows what has changed.

use std::time::{Duration, Instant};

use cluster::{PageRepair, RepairLock, RepairSession};
use pgformat::Lsn;
use procfs::process::FDTarget;
use quietio::{Error, Result, Wait};

use super::job::Job;
use super::plan::{Damage, Plan, Rebuilt, Replacement};
use super::progress::Progress;
use super::rebuild::Rebuild;
use super::{ForkReport, Outcome, Refusal, offline};

/// The shortest and the longest wait for a relation's lock. Other sessions queue behind a waiting lock, so it starts
/// short. The longest exceeds the default `deadlock_timeout`, after which autovacuum gives way.
const LOCK_WAITS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(1600)];
const PAGES_PER_QUERY: usize = 64;

pub(super) type RebuildOrRefusal<'a, 'r> = std::result::Result<Rebuild<'a, 'r>, Refusal>;

pub(super) fn pages_of<'p, 'a, 'r>(rebuild: &'p RebuildOrRefusal<'a, 'r>) -> Rebuilt<'p, 'a, 'r> {
    rebuild.as_ref().map(|it| &it.pages).map_err(|refusal| *refusal)
}

/// Replays what is queued for the damaged fork, and plans its repair.
pub(super) fn plan(
    job: &Job<'_>,
    damage: &Damage,
    rebuild: &mut RebuildOrRefusal<'_, '_>,
) -> Result<Plan> {
    rebuild.iter_mut().try_for_each(|it| it.pages.bring_up_to_date(damage.fork))?;
    Plan::new(job, damage, pages_of(rebuild))
}

fn catch_up(rebuild: &mut RebuildOrRefusal<'_, '_>, end: Lsn, is_paced: bool) -> Result<()> {
    if let Ok(reading) = rebuild
        && let Err(refusal) = reading.catch_up(end, is_paced)?
    {
        *rebuild = Err(refusal);
    }
    Ok(())
}

/// Repairs one fork, and adds the repaired blocks to `report`. Returns the last plan, with what is left undone.
pub(super) fn apply(
    job: &Job<'_>,
    (session, progress): (&mut RepairSession, &mut Progress),
    damage: &Damage,
    rebuild: &mut RebuildOrRefusal<'_, '_>,
    report: &mut ForkReport,
) -> Result<Plan> {
    let _wait = Wait::begin(format!("the lock on {}", report.path));
    let (began, [mut lock_wait, longest_wait]) = (Instant::now(), LOCK_WAITS);
    let mut is_first_try = true;
    loop {
        catch_up(rebuild, session.applied_wal_end()?, true)?;
        let mut planned = plan(job, damage, rebuild)?;
        if !is_first_try && began.elapsed() >= job.options.lock_timeout {
            planned.give_up(Refusal::LockTimeout);
        } else if must_stop(job, &planned) {
            planned.give_up(Refusal::MustStop);
        }
        if !planned.has_work() {
            return Ok(planned);
        }
        progress.prepare(job, damage.fork, &planned)?;
        catch_up(rebuild, session.applied_wal_end()?, true)?;

        let asked_at = Instant::now();
        let mut repaired = Vec::new();
        if let Some(mut lock) =
            session.lock(&report.path, damage.owner.oid.unwrap_or(0), lock_wait)?
        {
            if lock.timeline != job.ancestors.history.timeline() {
                return Err(Error::refused(
                    "the server's timeline changed during the repair",
                    "run the repair again",
                ));
            }
            catch_up(rebuild, lock.lsn, false)?;
            // A bad page that keeps changing must be in shared buffers, so the first try does not wait for a replay.
            let is_behind = pages_of(rebuild).is_ok_and(|it| it.is_behind(damage.fork));
            let mut only_buffers = is_behind
                && is_first_try
                && planned.lost.is_empty()
                && planned.short_files.is_empty();
            if !only_buffers {
                planned = plan(job, damage, rebuild)?;
                progress.prepare(job, damage.fork, &planned)?;
                only_buffers = !job.is_standby && lock.is_any_open(planned.xids.iter())?;
            }
            repaired = put_back(
                job,
                &mut lock,
                damage,
                (&mut planned, only_buffers),
                pages_of(rebuild),
                report,
            )?;
            drop(lock);
            progress.longest_lock = progress.longest_lock.max(Some(asked_at.elapsed()));
        }
        session.flush(&report.path, repaired.iter().copied())?;
        let mut files =
            Vec::from_iter(repaired.iter().map(|&block| job.files.locate(damage.fork, block).0));
        files.dedup();
        files.into_iter().try_for_each(|file| job.files.sync(file))?;
        if !planned.has_work() {
            return Ok(planned);
        }
        job.context.interrupt().sleep(2 * lock_wait)?;
        (lock_wait, is_first_try) = (longest_wait.min(2 * lock_wait), false);
    }
}

/// Carries out as much of the plan as it can, removes that from the plan, and returns the repaired blocks.
fn put_back(
    job: &Job<'_>,
    lock: &mut RepairLock<'_>,
    damage: &Damage,
    (plan, only_buffers): (&mut Plan, bool),
    rebuilt: Rebuilt<'_, '_, '_>,
    report: &mut ForkReport,
) -> Result<Vec<u32>> {
    let mut new_files = Vec::new();
    if !plan.short_files.is_empty() {
        if only_buffers || must_stop(job, plan) {
            return Ok(Vec::new());
        }
        for short in &plan.short_files {
            if short.exists {
                job.files.extend(short)?;
            } else {
                offline::build_copy(job, (short.file, short.wanted_bytes), plan, rebuilt)?;
                lock.reopen_files(Some(short.file.segment))?;
                new_files.push(short.file);
            }
        }
        plan.short_files.clear();
        report.is_length_restored = true;
    }
    // Replay may know a length from before the file was lengthened, by this run or by one that was killed.
    if job.is_standby && (report.is_length_restored || !plan.lost.is_empty()) {
        lock.reopen_files(None)?;
    }
    let (mut repaired, replacements) = (Vec::new(), Vec::from_iter(plan.replacements.clone()));
    for batch in replacements.chunks(PAGES_PER_QUERY) {
        let with_page = |&(block, replacement): &(u32, Replacement)| {
            Ok((
                block,
                if only_buffers {
                    None
                } else {
                    replacement.page(job, rebuilt, damage.fork, block)?
                },
            ))
        };
        let results =
            lock.repair_pages(&batch.iter().map(with_page).collect::<Result<Vec<_>>>()?)?;
        for (&(block, replacement), result) in batch.iter().zip(results) {
            let is_in_new_file = new_files.contains(&job.files.locate(damage.fork, block).0);
            let outcome = match (result, replacement) {
                (PageRepair::StillDamaged, Replacement::OnlyFromBuffers(_)) => {
                    Some(replacement.outcome())
                }
                (PageRepair::StillDamaged, _) => continue,
                (PageRepair::Intact, _) if !is_in_new_file => None,
                (PageRepair::FromBuffers, _) => Some(Outcome::FromBuffers),
                (PageRepair::Intact | PageRepair::Replaced, _) => Some(replacement.outcome()),
            };
            plan.replacements.remove(&block);
            repaired.extend((result != PageRepair::StillDamaged).then_some(block));
            outcome
                .into_iter()
                .for_each(|it| _ = report.blocks.entry(it).or_default().insert(block));
        }
    }
    Ok(repaired)
}

/// Whether the server would miss the return of a file or its pages. Without the barrier, a process goes on writing
/// to a deleted file that it has open, and a standby's replay overwrites the pages beyond the length that it knows.
fn must_stop(job: &Job<'_>, plan: &Plan) -> bool {
    if job.cluster.major.has_smgr_release_barrier() || plan.short_files.is_empty() {
        return false;
    }
    let missing = plan.short_files.iter().filter(|it| !it.exists);
    let deleted = Vec::from_iter(missing.map(|it| {
        let path = job.files.path_of(it.file);
        // A tablespace's files show their real paths, which share only the database's directory.
        let name_and_directory = Vec::from_iter(path.rsplit('/').take(2));
        format!("/{}/{} (deleted)", name_and_directory[1], name_and_directory[0])
    }));
    let is_deleted = |target: &FDTarget| matches!(target, FDTarget::Path(path) if deleted.iter().any(|it| path.to_string_lossy().ends_with(it)));
    let has_one_open = || {
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        processes
            .flat_map(|it| it.fd().into_iter().flatten().flatten())
            .any(|it| is_deleted(&it.target))
    };
    job.is_standby || (!deleted.is_empty() && has_one_open())
}
