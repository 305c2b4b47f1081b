//! The steps from which sequences are made. To add one, write a function and add a row to its module's
//! `STEPS`.

mod accidents;
mod clocks;
mod copies;
mod discontinuities;
mod routine;
mod topology;
mod work;

use anyhow::Result;
use fastrand::Rng;

pub use self::accidents::end_accidents;
pub use self::clocks::correct_clocks;
pub use self::routine::copy_repository;
pub use self::work::publish_row;
use crate::Options;
use crate::deployment::Deployment;

pub struct Step {
    pub name: &'static str,
    /// How often the step is picked, relative to the other steps that are possible.
    weight: u32,
    is_possible: fn(&Deployment) -> bool,
    /// Runs the step. An error fails the sequence. All random choices must come from the given generator.
    pub run: fn(&mut Deployment, &mut Rng) -> Result<()>,
}

impl Step {
    const fn new(
        name: &'static str,
        weight: u32,
        is_possible: fn(&Deployment) -> bool,
        run: fn(&mut Deployment, &mut Rng) -> Result<()>,
    ) -> Self {
        Self { name, weight, is_possible, run }
    }

    /// A filling server needs its repository and its key, and a tool that takes its files needs them all.
    pub fn can_run_during_fill(&self) -> bool {
        let modules = [work::STEPS, routine::STEPS, topology::STEPS, copies::STEPS];
        modules.into_iter().flatten().any(|step| step.name == self.name)
            && !["rewind", "upgrade", "rotate-keys"].contains(&self.name)
    }
}

pub fn all() -> impl Iterator<Item = &'static Step> {
    [
        work::STEPS,
        routine::STEPS,
        topology::STEPS,
        copies::STEPS,
        accidents::STEPS,
        clocks::STEPS,
        discontinuities::STEPS,
    ]
    .into_iter()
    .flatten()
}

/// Picks a step that is possible now and that `options` does not leave out.
pub fn pick(it: &Deployment, options: &Options, rng: &mut Rng) -> Option<&'static Step> {
    let is_in = |names: &[String], step: &Step| names.iter().any(|name| name == step.name);
    let weight = |step: &Step| step.weight * if is_in(&options.favor, step) { 4 } else { 1 };
    // Every step draws an exponential waiting time, and the possible step with the shortest is picked. If
    // timing makes one more step possible in a rerun, the rerun picks either the same step or the additional
    // one.
    all()
        .map(|step| (step, -(1.0 - rng.f64()).ln() / f64::from(weight(step))))
        .filter(|(step, _)| (step.is_possible)(it) && !is_in(&options.without, step))
        .min_by(|one, other| one.1.total_cmp(&other.1))
        .map(|(step, _)| step)
}
