//! Runs the sequence of one seed, and keeps its logs if it fails.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use fastrand::Rng;
use testkit::Run;

use crate::deployment::Deployment;
use crate::sandbox::{Installation, Sandbox};
use crate::setup::Setup;
use crate::{Options, checks, steps};

pub struct Report {
    pub setup: Setup,
    /// The steps that began, in order.
    pub steps: Vec<&'static str>,
    pub events: Vec<&'static str>,
    pub failure: Option<String>,
}

pub fn run(seed: u64, installation: &Arc<Installation>, options: &Options) -> Result<Report> {
    let mut rng = Rng::with_seed(seed);
    let setup = Setup::pick(&mut rng, options.postgres);
    let sandbox = Rc::new(Sandbox::new(Arc::clone(installation), setup.major));
    sandbox.note(&format!("seed {seed}: {setup:?}"));
    let mut deployment = Deployment::new(&sandbox, setup);
    let mut steps = Vec::new();
    let run_steps = || run_steps(&mut deployment, &mut steps, &mut rng, options);
    let result = catch_unwind(AssertUnwindSafe(run_steps))
        .unwrap_or_else(|_| Err(anyhow!("the campaign itself panicked")));
    let failure = result.err().map(|error| format!("{error:#}").replace(&sandbox.path(""), ""));
    sandbox.note(failure.as_deref().unwrap_or("passed"));
    let events = std::mem::take(&mut deployment.events);
    // End any outage, whose file permissions would let only root copy or remove the folder.
    let _ = deployment.end_outages();
    drop(deployment);

    let kept = options.logs.join(format!("seed-{seed}"));
    if kept.exists() {
        fs::remove_dir_all(&kept)?;
    }
    if failure.is_some() || options.keep {
        fs::create_dir_all(&options.logs)?;
        let to_keep = sandbox.path(if options.keep { "." } else { "logs" });
        Command::new("cp").arg("-a").arg(to_keep).arg(&kept).try_run().map_err(|it| anyhow!(it))?;
    }
    Ok(Report { setup, steps, events, failure })
}

fn run_steps(
    deployment: &mut Deployment,
    begun: &mut Vec<&'static str>,
    rng: &mut Rng,
    options: &Options,
) -> Result<()> {
    deployment.start().context("while setting up")?;
    for number in 1..=options.steps {
        // Each step gets its own generator, so that its random choices do not shift those of later steps.
        let mut rng = rng.fork();
        let Some(step) = steps::pick(deployment, options, &mut rng) else { break };
        deployment.sandbox.note(&format!("=== step {number}: {}", step.name));
        begun.push(step.name);
        let finished = if step.can_run_during_fill() { Ok(()) } else { deployment.finish_fills() };
        (finished.and_then(|()| (step.run)(deployment, &mut rng)))
            .and_then(|()| checks::after_step(deployment))
            .with_context(|| format!("in step {number}, {}", step.name))?;
    }
    deployment.sandbox.note("=== final checks");
    (deployment.finish_fills().and_then(|()| checks::after_sequence(deployment)))
        .context("in the final checks")
}
