//! Steps that inject failures. A failure lasts until the step `end-accidents`, or the end of the sequence.

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use super::Step;
use crate::deployment::{Deployment, Which};
use crate::receiver::SLOT;
use crate::repository::Repository;
use crate::sandbox::freeze;
use crate::{advice, checks};

pub const STEPS: &[Step] = &[
    Step::new("outage", 4, |it| it.first.is_reachable(), |it, rng| pick(it, rng).fail()),
    Step::new("unmount", 4, |it| it.first.is_reachable(), |it, rng| pick(it, rng).unmount()),
    Step::new("damage", 3, |it| it.first.is_reachable(), damage),
    Step::new("forge", 2, |it| it.first.is_reachable(), |it, _| it.first.forge_expiry()),
    Step::new("drop-connections", 3, Deployment::can_commit, drop_connections),
    Step::new("kill-receiver", 4, |it| it.receiver.is_some(), |it, _| it.restart_receiver()),
    Step::new("freeze-receiver", 3, Deployment::receiver_should_stream, freeze_receiver),
    Step::new("freeze-archiver", 2, Deployment::can_archive, freeze_archiver),
    Step::new("freeze-backup", 1, can_freeze_backup, freeze_backup),
    Step::new("end-accidents", 18, has_accident, |it, _| end_accidents(it)),
];

pub fn has_accident(it: &Deployment) -> bool {
    !(it.can_restore() && it.can_archive() && it.second.is_reachable())
        || it.accidents.frozen_receiver.is_some()
        || it.accidents.frozen_backup.is_some()
}

fn can_freeze_backup(it: &Deployment) -> bool {
    it.first.is_reachable() && it.accidents.frozen_backup.is_none()
}

/// Picks the repository for an outage. The second repository is eligible only after a copy to it has
/// succeeded.
fn pick<'a>(it: &'a mut Deployment, rng: &mut Rng) -> &'a mut Repository {
    let is_second = rng.u8(..3) == 0 && it.copied.is_some() && it.second.is_reachable();
    let repository = if is_second { &mut it.second } else { &mut it.first };
    it.sandbox.note(&format!("making {} unreachable", repository.path));
    repository
}

fn damage(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    if let Some(object) = it.first.damage(rng)? {
        it.sandbox.note(&format!("damaged {object}"));
    }
    it.accidents.unrepaired_damage = !it.first.damaged.is_empty();
    Ok(())
}

/// Terminates every walsender. The standbys fall back on their restore_command, and the receiver has to
/// reconnect.
fn drop_connections(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    it.primary.query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")?;
    it.commit_row()?;
    it.wait_for_standbys()
}

/// Suspends the receiver and ends the segment, so that the archiver stores that segment before the receiver
/// does.
fn freeze_receiver(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    let receiver = it.receiver.as_ref().context("there is no receiver")?;
    it.accidents.frozen_receiver = Some(receiver.freeze()?);
    it.switch_wal()
}

fn freeze_archiver(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    let archiver = "FROM pg_stat_activity WHERE backend_type = 'archiver'";
    it.primary.wait_for("has an archiver", &format!("SELECT true {archiver}"))?;
    let pid = it.primary.value(&format!("SELECT pid {archiver}"))?;
    it.accidents.frozen_archiver = Some(freeze(pid.parse()?)?);
    Ok(())
}

fn freeze_backup(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    let sources = ["local", "sql", "replication"];
    let mut backup = it.sandbox.command(&it.primary.host, &it.sandbox.installation.pgquiet);
    backup.args(["backup", "--repo", &it.first.path, "-p", &it.primary.port.to_string()]);
    backup.args(["--checkpoint", "fast", "--max-rate", "1MB", "--source", sources[rng.usize(..3)]]);
    let backup = it.accidents.frozen_backup.insert(it.sandbox.spawn(&mut backup, "frozen-backup")?);
    let has_slot =
        format!("SELECT true FROM pg_replication_slots WHERE active AND slot_name <> '{SLOT}'");
    it.primary.wait_for("has the backup's replication slot", &has_slot)?;
    Ok(kill_process(Pid::from_child(backup), Signal::STOP)?)
}

/// Ends every injected failure. Whatever else is wrong, such as damage or a WAL gap, is repaired only as
/// `status` advises.
pub fn end_accidents(it: &mut Deployment) -> Result<()> {
    it.accidents.frozen_archiver = None;
    it.accidents.frozen_receiver = None;
    it.end_outages()?;
    it.primary.wait_for_archiver()?;
    if it.accidents.frozen_backup.is_some() {
        checks::wait_for_backup_slots_to_drop(it)
            .context("a suspended backup's replication slot still retains WAL")?;
    }
    if let Some(mut backup) = it.accidents.frozen_backup.take() {
        backup.kill()?;
        backup.wait()?;
    }
    it.wait_for_receiver()?;
    if it.needs_backup() {
        // A gap shows only once the archive has WAL from after it.
        it.commit_row()?;
        it.switch_wal()?;
    }
    advice::clear_alarms(it, Which::First)?;
    (it.accidents.unrepaired_damage, it.accidents.unrepaired_gap) = (false, false);
    if it.has_second {
        advice::clear_alarms(it, Which::Second)?;
    }
    Ok(())
}
