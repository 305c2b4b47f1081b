//! Throughput that a backup takes from a load with no CPU to spare.

use std::thread;
use std::time::Duration;

use anyhow::{Error, Result};
use testkit::Run;

use crate::lab::Lab;
use crate::measure::unix_seconds;
use crate::rows::Contender;
use crate::samples::Samples;
use crate::select_load::{SelectLoad, period_of};
use crate::table;

const RUNS: u32 = 3;

pub fn run(lab: &Lab) -> Result<()> {
    let contenders = Contender::control_and([lab.pgquiet_row()?]);
    let mut samples = Samples::new(lab, "saturated");
    for run in lab.runs(RUNS) {
        for contender in &contenders {
            lab.reset()?;
            let mut command = contender.command(lab)?;
            lab.warm_tables();
            let mut load = SelectLoad::start(lab)?;
            let start = unix_seconds();
            thread::sleep(Duration::from_secs(lab.options.alone_seconds));
            let period = period_of(|| command.try_run().map(drop).map_err(Error::msg))?;

            let seconds = period.end - period.start;
            let alone = load.throughput(start..period.start)?;
            let during = load.throughput(period)?;
            let figures = [
                ("seconds", seconds),
                ("tps_alone", alone),
                ("tps_during", during),
                ("lost_percent", 100.0 * (1.0 - during / alone)),
            ];
            samples.record(&contender.label, run, &figures)?;
        }
    }
    table::print(
        "Throughput on saturated CPUs",
        "Select-only pgbench with four clients a core, tables warm, default pacing.",
        lab.runs(RUNS),
        ["During", "Seconds", "Queries a second alone", "During", "Lost, %"],
        contenders.iter().map(|Contender { label, .. }| {
            [
                label.clone(),
                samples.spread(label, "seconds", 1),
                samples.cell(label, "tps_alone", 0),
                samples.cell(label, "tps_during", 0),
                samples.spread(label, "lost_percent", 1),
            ]
        }),
    );
    Ok(())
}
