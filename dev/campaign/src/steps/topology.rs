//! Steps that replace the primary, or make a server a standby again.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::process::Signal;

use super::Step;
use crate::checks;
use crate::commit_history::CommitId;
use crate::deployment::{Deployment, PORTS};
use crate::filler::INSTANT;
use crate::sandbox::freeze;
use crate::server::Server;
use crate::setup::RECEIVER_NAME;

pub const STEPS: &[Step] = &[
    Step::new("switch-over", 4, can_switch_over, switch_over),
    Step::new("fail-over", 4, has_standby, fail_over),
    Step::new("fail-over-to-lagging", 4, has_standby, fail_over_to_lagging),
    Step::new(
        "fail-over-twice",
        3,
        |it| it.can_commit() && it.standbys.len() == 2,
        fail_over_twice,
    ),
    Step::new("fail-over-to-stale", 1, can_fail_over_to_stale, fail_over_to_stale),
    Step::new("fail-over-from-silent", 1, can_fail_over_from_silent, fail_over_from_silent),
    Step::new("rewind", 14, can_rewind, rewind),
    Step::new("rebuild-standby", 2, |it| can_rebuild(it) && it.standbys.len() == 2, rebuild),
    Step::new(
        "restore-standby",
        10,
        |it| can_rebuild(it) && it.standbys.len() < 2,
        |it, _| restore_standby(it, &[]),
    ),
    Step::new(
        "restore-standby-instantly",
        5,
        |it| can_rebuild(it) && it.standbys.len() < 2 && can_fill(it),
        |it, _| restore_standby(it, &INSTANT),
    ),
    Step::new(
        "restore-production",
        2,
        |it| it.can_commit() && it.can_restore(),
        |it, rng| restore_production(it, rng, &[]),
    ),
    Step::new(
        "restore-production-instantly",
        2,
        |it| it.can_commit() && it.can_restore() && can_fill(it),
        |it, rng| restore_production(it, rng, &INSTANT),
    ),
];

/// An instant restore cannot fall back on an older backup when it meets damage.
fn can_fill(it: &Deployment) -> bool {
    it.sandbox.installation.can_restore_instantly && it.first.damaged.is_empty()
}

fn has_standby(it: &Deployment) -> bool {
    it.can_commit() && !it.standbys.is_empty()
}

fn can_switch_over(it: &Deployment) -> bool {
    has_standby(it) && it.can_shut_down()
}

fn can_fail_over_to_stale(it: &Deployment) -> bool {
    it.can_commit() && it.standbys.len() == 2 && !it.setup.synchronous_standby
}

fn can_fail_over_from_silent(it: &Deployment) -> bool {
    has_standby(it) && it.receiver_should_stream()
}

/// No server is rewound while a transaction is prepared. PostgreSQL 18 loses a prepared transaction if
/// pg_rewind has copied its pg_twophase file from a later point in WAL than the start of recovery.
fn can_rewind(it: &Deployment) -> bool {
    !it.diverged.is_empty() && it.history.contents(it.history.head).prepared.is_empty()
}

fn can_rebuild(it: &Deployment) -> bool {
    it.can_restore() && it.can_archive()
}

fn switch_over(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.wait_for_standbys()?;
    it.primary.stop(Signal::INT)?;
    let old = promote(it, rng.usize(..it.standbys.len()), it.history.head)?;
    it.add_standby(old)?;
    it.follow_new_primary()?;
    it.commit_row()
}

/// Promotes the standby at `index`, which must have the commit `promised`. Returns the old primary.
fn promote(it: &mut Deployment, index: usize, promised: CommitId) -> Result<Server> {
    let mut server = it.standbys.remove(index).server;
    server.promote()?;
    it.replace_primary(server, promised)
}

pub fn crash_primary(it: &mut Deployment) -> Result<()> {
    it.primary.signal(Signal::QUIT)?;
    // A frozen archiver gets SIGCONT here, and then exits on the pending SIGQUIT.
    it.accidents.frozen_archiver = None;
    it.primary.stop(Signal::QUIT)
}

/// Returns the index of the standby to promote: the synchronous one if there is one, and otherwise a random
/// one.
fn pick_successor(it: &Deployment, rng: &mut Rng) -> usize {
    let any = rng.usize(..it.standbys.len());
    it.standbys.iter().position(|standby| standby.is_synchronous).unwrap_or(any)
}

fn crash_and_promote(it: &mut Deployment, index: usize, promised: CommitId) -> Result<()> {
    crash_primary(it)?;
    let old = promote(it, index, promised)?;
    it.diverged.push(old);
    it.follow_new_primary()?;
    it.commit_row()
}

fn fail_over(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.wait_for_standbys()?;
    crash_and_promote(it, pick_successor(it, rng), it.history.head)
}

fn fail_over_twice(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    fail_over(it, rng)?;
    if it.standbys.is_empty() { Ok(()) } else { fail_over(it, rng) }
}

/// Disconnects the asynchronous standbys, commits more on the primary, then crashes the primary and promotes
/// a standby.
fn fail_over_to_lagging(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.wait_for_standbys()?;
    let replayed = it.history.head;
    for index in 0..it.standbys.len() {
        if !it.standbys[index].is_synchronous {
            it.disconnect_standby(index)?;
        }
    }
    it.commit_row()?;
    if rng.bool() {
        it.switch_wal()?;
        it.commit_row()?;
    }
    let index = pick_successor(it, rng);
    let successor = &mut it.standbys[index];
    let fetches = !successor.server.value("SHOW restore_command")?.is_empty();
    let promised = if successor.is_synchronous {
        it.history.head
    } else if fetches && it.can_restore() {
        replayed.max(it.history.archived).max(it.history.received)
    } else {
        replayed
    };
    crash_and_promote(it, index, promised)
}

/// Fails over to one standby, and then to the other, which never followed the first. Unless the second
/// standby learns of the first's timeline from the repository, it chooses the same timeline number.
fn fail_over_to_stale(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.wait_for_standbys()?;
    let (replayed, first) = (it.history.head, rng.usize(..2));
    crash_primary(it)?;
    promote(it, first, replayed)?;
    it.commit_row()?;
    if rng.bool() {
        it.switch_wal()?;
    }
    let abandoned = it.timeline;
    crash_primary(it)?;
    // pg_rewind cannot tell two timelines with the same number apart, so neither old primary is kept.
    promote(it, 0, replayed)?;
    if it.timeline == abandoned {
        it.events.push("timeline number was used twice");
    }
    it.commit_row()
}

/// Fails over from a primary that dies while the receiver's connection to it stays open and carries no data.
fn fail_over_from_silent(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.wait_for_standbys()?;
    it.wait_for_receiver()?;
    let sender = it.primary.value(&format!(
        "SELECT pid FROM pg_stat_replication WHERE application_name = '{RECEIVER_NAME}' \
         ORDER BY backend_start"
    ))?;
    let _frozen = freeze(sender.parse()?)?;
    // Use SIGKILL, since after any other signal the postmaster would kill the frozen walsender.
    it.primary.stop(Signal::KILL)?;
    it.accidents.frozen_archiver = None;
    promote(it, pick_successor(it, rng), it.history.head)?;
    it.follow_new_primary()?;
    it.wait_for_receiver()?;
    it.commit_row()
}

fn rewind(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    let server = it.diverged.pop().context("no server has diverged")?;
    it.add_standby_by_rewind(server)
}

fn rebuild(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    it.standbys.remove(rng.usize(..it.standbys.len()));
    restore_standby(it, &[])
}

fn restore_standby(it: &mut Deployment, flags: &[&str]) -> Result<()> {
    // Archive a segment first. If the repository lacked the last failover's timeline, the standby would
    // replay the old timeline past the fork.
    it.switch_wal()?;
    let port = it.free_port()?;
    let mut server = it.new_server("server", port);
    let output = checks::restore(it, &it.first, &server, &[flags, &["--standby"]].concat())?;
    server.find_filler()?;
    if checks::asks_for_branch(&it.first, &output) {
        it.events.push("restore asked which branch is production's");
        return it.add_standby_by_basebackup();
    }
    checks::ensure_restored(output, &it.first, &server)?;
    let mut show = it.sandbox.tool(&server.host, "postgres");
    show.args(["-D", &server.data_dir(), "-C", "primary_conninfo"]);
    let upstream = it.sandbox.run(&mut show)?.expect(&[0])?.stdout.trim().to_owned();
    ensure!(upstream.is_empty(), "a restored standby inherited primary_conninfo = '{upstream}'");
    // The restored standby lacks the older WAL that a rewound server would ask it for.
    it.diverged.clear();
    it.add_standby(server)
}

/// Crashes the primary and discards every standby and former primary.
pub fn destroy_production(it: &mut Deployment) -> Result<()> {
    crash_primary(it)?;
    it.standbys.clear();
    it.diverged.clear();
    it.may_have_gaps = true;
    Ok(())
}

fn restore_production(it: &mut Deployment, rng: &mut Rng, flags: &[&str]) -> Result<()> {
    destroy_production(it)?;
    it.copy = None;
    if rng.bool() {
        it.start_receiver()?;
    }
    let has_production_flag = it.sandbox.installation.has_production_flag;
    let mut server = it.new_server("server", PORTS[rng.usize(..PORTS.len())]);
    let flag = if has_production_flag { "--production" } else { "--archive" };
    let output =
        checks::restore_production_branch(it, &it.first, &server, &[flags, &[flag]].concat())?;
    server.find_filler()?;
    checks::ensure_restored(output, &it.first, &server)?;
    if !has_production_flag {
        reapply_production_settings(it, &mut server)?;
    }
    server.launch()?;
    server.wait_for_promotion()?;
    it.replace_primary(server, it.history.promised())?;
    it.first.branch_may_be_ambiguous = false;
    it.ensure_synchronous_standby()?;
    it.wait_for_receiver()?;
    it.commit_row()
}

/// Sets production's `archive_mode` and `synchronous_standby_names` on a restored server, as a user must if
/// the binary has neither `restore --production` nor `adopt`.
pub fn reapply_production_settings(it: &Deployment, server: &mut Server) -> Result<()> {
    let (mode, names) = (it.setup.archive_mode, it.setup.synchronous_standby_names());
    let lines = format!("archive_mode = {mode}\nsynchronous_standby_names = '{names}'");
    server.configure("postgresql.auto.conf", &lines)
}
