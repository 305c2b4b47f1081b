//! Backup and restore with a repository on another host, through OpenSSH on loopback and an emulated network.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use testkit::page_cache::evict;
use testkit::{Link, Proxy, Run, Sshd, server_user};

use crate::harness::Harness;
use crate::machine::cores;
use crate::measure::run_and_sync;
use crate::rows::{Row, UNPACED, pgbackrest, pgbackrest_backup, pgbackrest_source};
use crate::samples::Samples;
use crate::table;

const RUNS: u32 = 3;
const DELAY: Duration = Duration::from_millis(30);

enum Tool {
    Pgquiet(Row),
    /// With this many processes, each of which has a connection of its own.
    Pgbackrest(usize),
}

pub fn run(harness: &Harness) -> Result<()> {
    ensure!(harness.rows.contains(&Row::PgbackrestZstd), "this suite needs pgBackRest");
    let ours = [Row::PgquietColumnar, Row::PgquietZstd]
        .map(|row| (row.label().to_owned(), Tool::Pgquiet(row)));
    // Each process waits a round trip for every file, so many more processes than cores are its best setting.
    let peers = [8 * cores(), 16 * cores()]
        .map(|count| (format!("pgBackRest, {count} processes"), Tool::Pgbackrest(count)));
    let tools = Vec::from_iter(ours.iter().chain(&peers));
    let mut samples = ["ssh-backup", "ssh-restore"].map(|name| Samples::new(harness, name));
    for run in harness.runs(RUNS) {
        for (label, tool) in &tools {
            harness.clear_output()?;
            let sshd = Sshd::start(harness.program("pgquiet").parent().unwrap_or(Path::new("/")));
            let (port, ssh) = (sshd.port(), sshd.add_key("bench", ""));
            let proxy = Proxy::choosing(move |_| port, Link { delay: DELAY, ..Link::default() });
            let commands = match *tool {
                Tool::Pgquiet(row) => pgquiet_commands(harness, row, &ssh, proxy.port()),
                Tool::Pgbackrest(count) => pgbackrest_commands(harness, count, &ssh, proxy.port())?,
            };
            harness.settle()?;
            let sources = [harness.server.data_dir().to_owned(), harness.repo()];
            for ((mut command, source), samples) in
                commands.into_iter().zip(sources).zip(&mut samples)
            {
                evict(&source);
                // Each command pays for its own login.
                sshd.cut_connections();
                samples.record(
                    label,
                    run,
                    &[("seconds", run_and_sync(harness, &mut command)?.seconds)],
                )?;
            }
            if matches!(tool, Tool::Pgquiet(_)) && run == 1 {
                testkit::assert_backup_verifies(harness.restored());
            }
        }
    }
    for (title, samples) in ["Backup over ssh", "Restore over ssh"].into_iter().zip(&samples) {
        let seconds = |label: &String| samples.median(label, "seconds").unwrap_or(f64::MAX);
        let best = peers
            .iter()
            .map(|it| &it.0)
            .min_by(|left, right| seconds(left).total_cmp(&seconds(right)));
        table::print(
            title,
            "30 ms added to each round trip (emulated), cold cache, `--pace off`. Both ends and the network share the machine.",
            harness.runs(RUNS),
            ["Tool", "Seconds", "Speed against the faster pgBackRest"],
            tools.iter().map(|(label, _)| {
                let speed = samples.ratio("seconds", best.unwrap_or(label), label);
                [label.clone(), samples.median_with_range(label, "seconds", 2), speed]
            }),
        );
    }
    Ok(())
}

/// Returns the backup command and the restore command.
fn pgquiet_commands(harness: &Harness, row: Row, ssh: &Path, port: u16) -> [Command; 2] {
    let command = |action| {
        let mut command = harness.command(harness.program("pgquiet"));
        command.args([
            action,
            "--repo",
            &format!("ssh://127.0.0.1:{port}{}", harness.repo().display()),
        ]);
        command.env("PGQUIET_SSH", ssh).args(UNPACED).args(&harness.options.pgquiet_arg);
        command
    };
    let (mut backup, mut restore) = (command("backup"), command("restore"));
    backup.args(["--checkpoint", "fast", "--compress", row.pgquiet_compression()]);
    restore.arg("-D").arg(harness.restored());
    [backup, restore]
}

/// pgBackRest backs up from the repository's host, and restores from the database's.
fn pgbackrest_commands(
    harness: &Harness,
    processes: usize,
    ssh: &Path,
    port: u16,
) -> Result<[Command; 2]> {
    pgbackrest(harness, "stanza-create")
        .args(pgbackrest_source(harness))
        .try_run()
        .map_err(Error::msg)?;
    let restore = Row::PgbackrestZstd
        .restore(harness)
        .expect("the pgBackRest zstd row has a restore command");
    let remote = |(local, far_end): (Command, &str)| {
        let mut command = harness.command(local.get_program());
        command
            .args(local.get_args().filter(|it| !it.to_string_lossy().starts_with("--process-max")));
        command.args([
            format!("--process-max={processes}"),
            format!("--{far_end}-host=127.0.0.1"),
            format!("--{far_end}-host-port={port}"),
        ]);
        command
            .arg(format!("--{far_end}-host-user={}", server_user().name))
            .arg("--cmd-ssh")
            .arg(ssh);
        command
    };
    Ok([(pgbackrest_backup(harness, "full", true), "pg1"), (restore, "repo1")].map(remote))
}
