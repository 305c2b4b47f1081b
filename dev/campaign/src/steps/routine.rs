//! Steps that run the maintenance commands of timers and administrators.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Step, accidents, topology};
use crate::deployment::{COPY_PORT, Copied, Deployment, Which};
use crate::sandbox::{BACKUP_HOST, Output};
use crate::server::Server;
use crate::template::ROLE_WITHOUT_REPLICATION;
use crate::{agreement, checks, reports};

pub const STEPS: &[Step] = &[
    Step::new("back-up-primary", 5, |_| true, back_up_primary),
    Step::new("back-up-standby", 5, |it| !it.standbys.is_empty(), back_up_standby),
    Step::new("expire", 6, |_| true, expire),
    Step::new("verify", 2, |it| it.first.is_reachable(), verify),
    Step::new("copy-repository", 4, |_| true, |it, _| copy_repository(it)),
    Step::new("follow", 2, |it| it.first.is_reachable() && it.second.is_reachable(), follow),
    Step::new("monitor", 4, |_| true, monitor),
    Step::new("rotate-keys", 6, |it| it.setup.encrypted && it.first.is_reachable(), rotate_keys),
    Step::new("upgrade", 2, can_upgrade, upgrade),
    Step::new("upgrade-needlessly", 1, |it| it.first.is_reachable(), upgrade_needlessly),
];

/// Checks a command's exit code, and returns whether it was 0. The command must fail while its repository is
/// unreachable. Otherwise it must exit with 0, or with 3 if the campaign has damaged the first repository.
fn check_exit_code(it: &Deployment, output: Output, is_reachable: bool) -> Result<bool> {
    if !is_reachable {
        ensure!(!output.succeeded(), "the command succeeded while its repository was unreachable");
        return Ok(false);
    }
    Ok(output.expect(it.exit_codes())?.succeeded())
}

/// Backs up a server with a random `--source`, and at times with a role that lacks REPLICATION. Returns whether the backup exited with 0.
pub fn back_up(it: &Deployment, server: &Server, rng: &mut Rng) -> Result<bool> {
    let sources = ["local", "sql", "replication"];
    let mut flags = vec!["--source", sources[rng.usize(..sources.len())]];
    flags.extend((rng.u8(..5) == 0).then_some("--full"));
    if flags[1] != "replication" && rng.bool() {
        // Such a backup must be refused if the WAL does not arrive, so the usual role then takes over.
        let may_be_refused = accidents::has_accident(it) || server.port == COPY_PORT;
        let timeout = if may_be_refused { "1s" } else { "1min" };
        let role = ["-U", ROLE_WITHOUT_REPLICATION, "--archive-timeout", timeout];
        let output = it.back_up(server, &[&flags[..], &role].concat())?;
        if !(may_be_refused && output.stderr.contains("REPLICATION;")) {
            return check_exit_code(it, output, it.first.is_reachable());
        }
    }
    check_exit_code(it, it.back_up(server, &flags)?, it.first.is_reachable())
}

pub fn back_up_primary(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    if back_up(it, &it.primary, rng)? {
        it.record_backup_of_primary();
    }
    Ok(())
}

/// Backs up a standby. The backup may end before the last commit that the standby has replayed, so it does
/// not advance the commit that a restore must reach.
fn back_up_standby(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    let index = rng.usize(..it.standbys.len());
    it.wait_for_standby(index)?;
    back_up(it, &it.standbys[index].server, rng).map(drop)
}

fn expire(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    let repository = if rng.u8(..4) == 0 && it.copied.is_some() { &it.second } else { &it.first };
    let keep = rng.u8(1..3).to_string();
    let output = it
        .sandbox
        .pgquiet(BACKUP_HOST, &["expire", "--repo", &repository.path, "--keep-last", &keep])?;
    check_exit_code(it, output, repository.is_reachable()).map(drop)
}

/// Runs `verify` and allows WAL gaps, since a running archiver may be about to fill one. Only the final check
/// forbids gaps.
fn verify(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    checks::verify(it, &it.first, false)
}

/// Runs `pgquiet copy`, and checks that it exits with 0 only if it has left no new gap in the second
/// repository, and a restore from there can go ahead.
pub fn copy_repository(it: &mut Deployment) -> Result<()> {
    let command = ["copy", "--repo", &it.first.path, "--to", &it.second.path];
    if !(it.first.is_reachable() && it.second.is_reachable()) {
        return check_exit_code(it, it.sandbox.pgquiet(BACKUP_HOST, &command)?, false).map(drop);
    }
    let old_gaps = if it.has_second { reports::gaps(it, Which::Second)? } else { Vec::new() };
    let output = it.sandbox.pgquiet(BACKUP_HOST, &command)?.expect(&[0, 3])?;
    it.has_second = true;
    // `pgquiet copy` leaves out WAL that is only in the receiver's ring, so received commits do not count.
    it.copied = (!it.needs_backup()).then(|| Copied {
        promised: it.history.backed_up.max(it.history.archived),
        head: it.history.head,
        major: it.sandbox.major.get(),
    });
    it.second.restored = None;
    it.second.timeline = it.first.timeline;
    it.second.branch_may_be_ambiguous = it.first.branch_may_be_ambiguous;
    it.second.has_wrong_dates = it.first.has_wrong_dates;

    let gaps = reports::gaps(it, Which::Second)?;
    if !output.succeeded() {
        it.events.push("copy reported damage or a gap");
        let is_excused = !gaps.is_empty() || it.needs_backup();
        return if is_excused { Ok(()) } else { output.expect(it.exit_codes()).map(drop) };
    }
    // A spell of `wal_level = minimal` was chosen, and matters only if it stops a restore.
    let is_new = |gap: &&Value| old_gaps.iter().all(|old| old["segment"] != gap["segment"]);
    if let Some(gap) = gaps.iter().filter(is_new).find(|gap| gap["cause"] != "minimal_wal_level") {
        bail!("copy exited 0, but left a gap in the second repository: {gap}");
    }
    match reports::dry_run(it, Which::Second)? {
        Err(refusal) if !checks::asks_for_branch(&it.second, &refusal) => {
            bail!("copy exited 0, but a restore of its result refuses: {}", refusal.stderr.trim())
        }
        _ => Ok(()),
    }
}

/// Runs `pgquiet copy --follow` for one round, so that the second repository also gets the WAL in the receiver's ring. A
/// plain copy then finishes the backups.
fn follow(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    copy_repository(it)?;
    let mut command = it.sandbox.command(BACKUP_HOST, &it.sandbox.installation.pgquiet);
    command.args(["copy", "--follow", "--repo", &it.first.path, "--to", &it.second.path]);
    let mut follower = it.sandbox.spawn(&mut command, "follower")?;
    let records =
        [&it.first, &it.second].map(|it| std::path::Path::new(&it.path).join("followers"));
    let waited =
        it.sandbox.wait_until("the follower has recorded its progress", || Ok(records[1].exists()));
    kill_process(Pid::from_child(&follower), Signal::TERM)?;
    ensure!(follower.wait()?.success(), "the follower has failed");
    waited?;
    // `status` advises this for a follower that is no longer wanted.
    records.iter().filter(|it| it.exists()).try_for_each(fs::remove_dir_all)?;
    copy_repository(it)
}

/// Checks the commands' answers, and follows the advice of `status` unless an injected failure lasts.
fn monitor(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    if accidents::has_accident(it) {
        agreement::check_both(it)
    } else {
        accidents::end_accidents(it)
    }
}

/// Replaces the repository's only encryption key while the archiver and the receiver run.
fn rotate_keys(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    let (private, public) = it.generate_key()?;
    // The second repository switches to the new key only at the next `pgquiet copy`, so its identity file
    // keeps every key.
    let all_keys = fs::read_to_string(it.sandbox.path("second.key"))? + &private;
    it.sandbox.write_private("second.key", &all_keys)?;
    it.sandbox.write_private("first.key", &all_keys)?;
    let command =
        [&["keys", "set", "--recipient", &public][..], &it.first.reading_flags()].concat();
    it.sandbox.pgquiet(BACKUP_HOST, &command)?.expect(&[0])?;
    it.sandbox.write_private("first.key", &private)
}

/// The upgrade uses pg_dump, which omits prepared transactions and restores a subscription without its
/// replication slot, so the cluster must have neither.
fn can_upgrade(it: &Deployment) -> bool {
    let contents = it.history.contents(it.history.head);
    it.sandbox.major.get() < testkit::NEWEST_MAJOR
        && it.can_restore()
        && it.can_commit()
        && it.publisher.is_none()
        && contents.prepared.is_empty()
        && contents.databases.is_empty()
}

/// Moves production to a new cluster of the next major version, by dump and restore. The repository sees the
/// same change as after pg_upgrade, and a dump takes a tenth of the time.
fn upgrade(it: &mut Deployment, _: &mut Rng) -> Result<()> {
    let (dump_file, port) = (it.sandbox.path("dump.sql"), it.primary.port);
    let mut dump = it.sandbox.tool(&it.primary.host, "pg_dump");
    dump.args(["-p", &port.to_string(), "--clean", "--if-exists", "-f", &dump_file]);
    it.sandbox.run(dump.args(["-t", "commits", "-t", "numbered_*"]))?.expect(&[0])?;
    topology::destroy_production(it)?;
    (it.accidents.frozen_receiver, it.receiver, it.copy) = (None, None, None);

    it.sandbox.major.update(|major| major + 1);
    it.primary = it.new_server("server", port);
    it.start_new_primary()?;
    it.timeline = 1;
    let mut load = it.sandbox.tool(&it.primary.host, "psql");
    load.args(["-p", &port.to_string(), "-Xq", "-c", "SET synchronous_commit = local"]);
    it.sandbox.run(load.args(["-v", "ON_ERROR_STOP=1", "-f", &dump_file]))?.expect(&[0])?;
    ensure!(
        run_upgrade(it, &it.primary)?,
        "`pgquiet upgrade` added no generation for the new cluster"
    );
    it.start_receiver()?;
    it.ensure_synchronous_standby()?;
    // This commit tells the new cluster's backup from the old one's.
    it.commit_row()?;
    it.back_up(&it.primary, &[])?.expect(&[0])?;
    it.record_backup_of_primary();
    Ok(())
}

/// Runs `pgquiet upgrade` on the cluster that the repository already has. On any server and timeline, the
/// command must add no generation.
fn upgrade_needlessly(it: &mut Deployment, rng: &mut Rng) -> Result<()> {
    let standby = it.standbys.get(rng.usize(..3)).map(|standby| &standby.server);
    ensure!(
        !run_upgrade(it, standby.unwrap_or(&it.primary))?,
        "`pgquiet upgrade` added a generation for an unchanged cluster"
    );
    Ok(())
}

/// Runs `pgquiet upgrade`, and returns whether it added a generation to the repository.
fn run_upgrade(it: &Deployment, server: &Server) -> Result<bool> {
    let output = server.pgquiet(&["upgrade", "--repo", &it.first.path, "--json"])?;
    output.expect(&[0])?.json()?["added"]
        .as_bool()
        .context("`pgquiet upgrade` printed no \"added\" field")
}
