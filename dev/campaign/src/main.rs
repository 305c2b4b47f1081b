//! Runs seeded sequences of transactions, failovers, restored copies and injected failures on real servers,
//! and checks every server and restore against a record of acknowledged commits. `docs/testing.md` lists the
//! guarantees.
//!
//! This crate only runs the pgquiet binary, and uses none of the product's code.

mod advice;
mod agreement;
mod checks;
mod clocks;
mod commit_history;
mod deployment;
mod filler;
mod receiver;
mod reports;
mod repository;
mod sandbox;
mod sequence;
mod server;
mod setup;
mod sql;
mod standbys;
mod steps;
mod template;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use testkit::{Run, Scratch};

use crate::sandbox::Installation;
use crate::template::Template;

/// Runs seeded sequences of transactions, failovers, restores and injected failures against a pgquiet binary
#[derive(Parser)]
#[command(args_override_self = true)]
pub struct Options {
    /// The binary to test
    #[arg(long, value_name = "PATH")]
    pgquiet: PathBuf,
    /// The first sequence's seed; the others count up from it
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// How many sequences to run
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    sequences: u32,
    /// How many steps each sequence has
    #[arg(long, default_value_t = 25)]
    steps: u32,
    /// How many sequences run at once
    #[arg(long, short, default_value_t = 4, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    jobs: usize,
    /// PostgreSQL's major version at the start; without this, the seed picks one
    #[arg(long, value_name = "MAJOR", value_parser = parse_major)]
    postgres: Option<u32>,
    /// Steps to leave out, separated by commas
    #[arg(long, value_name = "STEPS", value_delimiter = ',', value_parser = PossibleValuesParser::new(steps::all().map(|step| step.name)))]
    without: Vec<String>,
    /// Steps to pick four times as often, separated by commas
    #[arg(long, value_name = "STEPS", value_delimiter = ',', value_parser = PossibleValuesParser::new(steps::all().map(|step| step.name)))]
    favor: Vec<String>,
    /// How long a command, query or wait may take before the sequence fails
    #[arg(long, value_name = "SECONDS", default_value_t = 90)]
    patience: u64,
    /// Where the logs of a failed sequence go, in a folder named after its seed
    #[arg(long, value_name = "DIR", default_value = "target/campaign")]
    logs: PathBuf,
    /// Keep the logs, data directories and repositories of every sequence
    #[arg(long)]
    keep: bool,
}

fn parse_major(text: &str) -> Result<u32> {
    let major = text.parse().ok().filter(|major| testkit::MAJORS.contains(major));
    major.with_context(|| format!("the supported versions are {:?}", testkit::MAJORS))
}

#[derive(Default)]
struct Totals {
    passed: u32,
    failed: Vec<u64>,
    steps: BTreeMap<&'static str, u32>,
    events: BTreeMap<&'static str, u32>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    // Run a copy of the binary, since the server's user may be unable to reach it, and a build may replace it
    // meanwhile.
    let programs = Scratch::new();
    let pgquiet = programs.join("pgquiet");
    fs::copy(&options.pgquiet, &pgquiet)
        .with_context(|| format!("cannot copy {}", options.pgquiet.display()))?;
    let help = testkit::command(&pgquiet).args(["restore", "--help"]).try_run();
    let help = help.map_err(|report| anyhow!(report))?;
    let has_fuse = testkit::as_server_user(&mut testkit::command("sh"))
        .args(["-c", "command -v fusermount3 && test -w /dev/fuse"])
        .try_run();
    let installation = Arc::new(Installation {
        has_production_flag: help.contains("--production"),
        can_restore_instantly: help.contains("--instant") && has_fuse.is_ok(),
        pgquiet,
        libfaketime: match options.without.iter().any(|step| step == "jump-clock") {
            true => String::new(),
            false => clocks::find_libfaketime()?,
        },
        templates: testkit::MAJORS.map(|major| (major, Template::new(major))).into(),
        timeout: Duration::from_secs(options.patience),
    });

    let first = u64::from(options.seed);
    let seeds = Mutex::new(first..first + u64::from(options.sequences));
    let totals = Mutex::new(Totals::default());
    thread::scope(|scope| {
        let job = || run_sequences(&seeds, &installation, &options, &totals);
        let jobs: Vec<_> = (0..options.jobs).map(|_| scope.spawn(job)).collect();
        jobs.into_iter().try_for_each(|job| job.join().expect("a job panicked"))
    })?;

    let mut totals = totals.into_inner().expect("no job panicked");
    println!("steps that ran:");
    for step in steps::all() {
        println!("{:7} {}", totals.steps.get(step.name).unwrap_or(&0), step.name);
    }
    println!("events within those steps:");
    totals.events.iter().for_each(|(event, count)| println!("{count:7} {event}"));
    if !totals.failed.is_empty() {
        totals.failed.sort_unstable();
        println!("failed seeds: {:?}", totals.failed);
    }
    println!("campaign: {} passed, {} failed", totals.passed, totals.failed.len());
    Ok(if totals.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_sequences(
    seeds: &Mutex<Range<u64>>,
    installation: &Arc<Installation>,
    options: &Options,
    totals: &Mutex<Totals>,
) -> Result<()> {
    let next_seed = || seeds.lock().expect("no job panicked").next();
    while let Some(seed) = next_seed() {
        let began = Instant::now();
        let report = sequence::run(seed, installation, options)?;
        let seconds = began.elapsed().as_secs();
        let mut totals = totals.lock().expect("no job panicked");
        report.steps.iter().for_each(|step| *totals.steps.entry(step).or_default() += 1);
        report.events.iter().for_each(|event| *totals.events.entry(event).or_default() += 1);
        let Some(failure) = report.failure else {
            totals.passed += 1;
            println!("seed {seed}: passed ({seconds} s)");
            continue;
        };
        totals.failed.push(seed);
        println!("seed {seed}: FAILED ({seconds} s) {}", failure.replace('\n', "\n    "));
        println!("  setup: {:?}", report.setup);
        println!("  steps: {}", report.steps.join(" "));
        println!("  logs:  {}", options.logs.join(format!("seed-{seed}")).display());
        let without = options.without.iter().map(|step| format!(" --without {step}"));
        let favored = options.favor.iter().map(|step| format!(" --favor {step}"));
        println!(
            "  rerun: scripts/campaign --pgquiet {} --postgres {} --steps {} --seed {seed}{}",
            options.pgquiet.display(),
            report.setup.major,
            options.steps,
            without.chain(favored).collect::<String>()
        );
    }
    Ok(())
}
