//! Follows the advice of `status` as an administrator would, and checks that the alarms then clear.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::clocks::Clocks;
use crate::deployment::{Deployment, Which};
use crate::reports::{self, Alarm};
use crate::{agreement, steps};

/// What an administrator can be told to do, in the order in which several actions are taken.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    CorrectClocks,
    Adopt,
    RestartReceiver,
    WaitForArchiver,
    BackUp,
    /// Removes the backup with this ID.
    Remove(String),
    /// Removes the backups that `verify` says are affected by damage.
    RemoveDamaged,
    Verify,
}

/// The words by which an alarm's `fix` asks for each action. A backup to remove is named by `--remove ID`.
const PHRASES: &[(&str, Action)] = &[
    ("correct the clock", Action::CorrectClocks),
    ("`pgquiet adopt`", Action::Adopt),
    ("start `pgquiet wal stream", Action::RestartReceiver),
    ("start the standbys", Action::RestartReceiver),
    ("the archive command's error", Action::WaitForArchiver),
    ("take a new backup", Action::BackUp),
    ("take a backup", Action::BackUp),
    ("run `pgquiet backup`", Action::BackUp),
    ("expire the damaged backups with --remove", Action::RemoveDamaged),
    ("`pgquiet verify`", Action::Verify),
];

/// How often clearing some alarms may bring up others.
const ROUNDS: usize = 4;

/// Checks that the commands agree about a repository, and follows the advice of `status` until it is OK.
pub fn clear_alarms(it: &mut Deployment, which: Which) -> Result<()> {
    let mut alarms = agreement::check(it, which)?;
    for _ in 0..ROUNDS {
        if alarms.is_empty() {
            return Ok(());
        }
        let actions = actions_for(&alarms)?;
        it.sandbox.note(&format!("following the advice of status: {actions:?}"));
        it.events.push("advice of status was followed");
        follow(it, which, &actions)
            .with_context(|| format!("while following the advice of {alarms:?}"))?;
        let followed = std::mem::replace(&mut alarms, agreement::check(it, which)?);
        for Alarm { topic, problem, fix } in &alarms {
            ensure!(
                !followed.iter().any(|it| (&it.topic, &it.fix) == (topic, fix)),
                "an alarm about the {which} repository outlasted {actions:?}: {problem}; {fix}"
            );
        }
    }
    ensure!(alarms.is_empty(), "the {which} repository keeps raising new alarms: {alarms:?}");
    Ok(())
}

fn actions_for(alarms: &[Alarm]) -> Result<BTreeSet<Action>> {
    let mut actions = BTreeSet::new();
    for Alarm { problem, fix, .. } in alarms {
        let asked: Vec<_> = PHRASES.iter().filter(|(words, _)| fix.contains(words)).collect();
        if asked.is_empty() {
            bail!("status gives advice that the campaign does not know: {problem}; {fix}");
        }
        actions.extend(asked.into_iter().map(|(_, action)| action.clone()));
        let ids = fix.split("--remove ").skip(1).filter_map(|rest| rest.split([' ', '`']).next());
        actions.extend(ids.map(|id| Action::Remove(id.into())));
    }
    Ok(actions)
}

fn follow(it: &mut Deployment, which: Which, actions: &BTreeSet<Action>) -> Result<()> {
    for action in actions {
        take(it, which, action)?;
        // Production writes only to the first repository, from which `pgquiet copy` fills the second.
        if which == Which::Second && matches!(action, Action::Adopt | Action::BackUp) {
            steps::copy_repository(it)?;
        }
    }
    it.primary.wait_for_archiver()?;
    it.wait_for_receiver()
}

fn take(it: &mut Deployment, which: Which, action: &Action) -> Result<()> {
    match action {
        // A backup that is dated in the future brings this advice even after the clocks have been corrected.
        Action::CorrectClocks if *it.sandbox.clocks.borrow() == Clocks::default() => {}
        Action::CorrectClocks => steps::correct_clocks(it)?,
        Action::Adopt => {
            it.primary.pgquiet(&["adopt", "--repo", &it.first.path])?.expect(it.exit_codes())?;
            it.record_backup_of_primary();
            it.first.branch_may_be_ambiguous = false;
            // After a rollback, the receiver must start again to stream into the new generation.
            if it.accidents.unrepaired_gap {
                it.restart_receiver()?;
            }
        }
        Action::RestartReceiver => it.restart_receiver()?,
        Action::WaitForArchiver => it.primary.wait_for_archiver()?,
        Action::BackUp => {
            it.back_up(&it.primary, &[])?.expect(it.exit_codes())?;
            it.record_backup_of_primary();
        }
        Action::Remove(id) => {
            let mut command = vec!["expire", "--repo", &it.repository(which).path, "--remove", id];
            // A server that was destroyed during its fill has left a lease behind.
            command
                .extend(it.sandbox.installation.can_restore_instantly.then_some("--abandon-fills"));
            it.sandbox.pgquiet(&it.primary.host, &command)?.expect(it.exit_codes())?;
        }
        Action::RemoveDamaged => {
            for id in reports::damaged_backups(it, which)? {
                take(it, which, &Action::Remove(id))?;
            }
        }
        Action::Verify => drop(reports::run(it, which, &["verify"])?.expect(&[0, 3])?),
    }
    Ok(())
}
