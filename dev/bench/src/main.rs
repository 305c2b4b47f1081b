//! Benchmarks pgquiet beside pg_basebackup and pgBackRest, by the method in `bench/README.md`.
//!
//! Every tool is run as an external program. Markdown tables go to standard output, each run's result to
//! standard error, and the raw figures to a JSON file in the work folder.

mod archive;
mod archived_load;
mod basebackup;
mod budget;
mod cache;
mod cgroup;
mod chart;
mod check;
mod cloud;
mod combine;
mod dataset;
mod drill;
mod harness;
mod idle;
mod incremental;
mod instant;
mod latency;
mod machine;
mod measure;
mod nvwal;
mod options;
mod probe;
mod receivers;
mod repair;
mod rows;
mod samples;
mod saturated;
mod scale;
mod select_load;
mod speed;
mod ssh;
mod table;
mod transactions;
mod working_set;

use anyhow::Result;
use clap::Parser;

use crate::harness::Harness;
use crate::options::{Options, Part, Suite};

fn main() -> Result<()> {
    testkit::disable_run_timeout();
    let options = Options::parse();
    // The probe suite needs no server and no dataset.
    if options.suite == Suite::Probe {
        return probe::run(&options);
    }
    let (suite, parts) = (options.suite, options.parts());
    let mut harness = Harness::open(options)?;
    println!("{}", harness.description);

    if matches!(suite, Suite::Speed | Suite::All) {
        speed::run(&harness)?;
    }
    if matches!(suite, Suite::Cache | Suite::All) {
        cache::run(&harness)?;
    }
    for part in parts {
        match part {
            Part::Latency => latency::compare_tools(&harness)?,
            Part::Budget => budget::run(&harness)?,
            Part::Idle => idle::run(&harness)?,
            Part::Saturated => saturated::run(&harness)?,
            Part::WorkingSet => working_set::run(&mut harness)?,
        }
    }
    if matches!(suite, Suite::Basebackup | Suite::All) {
        basebackup::run(&mut harness)?;
    }
    if matches!(suite, Suite::Receivers | Suite::All) {
        receivers::run(&harness)?;
    }
    if matches!(suite, Suite::Nvwal | Suite::All) {
        nvwal::run(&harness)?;
    }
    if matches!(suite, Suite::Archive | Suite::All) {
        archive::run(&mut harness)?;
    }
    if matches!(suite, Suite::Check | Suite::All) {
        check::run(&mut harness, check::speed)?;
    }
    if matches!(suite, Suite::CheckPaced | Suite::All) {
        check::run(&mut harness, check::paced)?;
    }
    if matches!(suite, Suite::CheckLocking | Suite::All) {
        check::run(&mut harness, check::locking)?;
    }
    if matches!(suite, Suite::Cloud | Suite::All) {
        cloud::run(&harness)?;
    }
    if matches!(suite, Suite::Ssh | Suite::All) {
        ssh::run(&harness)?;
    }
    if matches!(suite, Suite::Drill | Suite::All) {
        drill::run(&harness)?;
    }
    match suite {
        Suite::Instant => instant::run(&harness)?,
        Suite::Repair => repair::run(&mut harness)?,
        Suite::ScaleBytes => scale::in_bytes(&harness)?,
        Suite::ScaleFiles => scale::in_files(&harness)?,
        _ => {}
    }
    // These two suites run last, since they change the dataset.
    if matches!(suite, Suite::Combine | Suite::All) {
        combine::run(&harness)?;
    }
    if matches!(suite, Suite::Incremental | Suite::All) {
        incremental::run(&harness)?;
    }
    harness.close()
}
