//! The controller against a simulated server, on many seeds.

use std::ops::Range;
use std::time::Duration;

use pacing::{Controller, Cpu, Decision, Hold, Load, Reading, Sample, Settings, Signal, TICK};
use quietio::{Limits, Meter};

const MIB: f64 = (1 << 20) as f64;
const DISK_MIB_PER_SECOND: f64 = 1000.0;
const FLOOR_MIB: f64 = 20.0;
const SETTINGS: Settings = Settings {
    automatic: true,
    latency_budget: Duration::from_millis(1),
    max_rate: None,
    min_rate: (FLOOR_MIB * MIB) as u64,
    cpu_share: 1.0,
};

/// The world at one moment.
#[derive(Clone, Copy)]
struct World {
    load: Load,
    signal: Signal,
    /// Above this rate of ours, every further 50 MiB/s adds a millisecond.
    tolerated_mib: f64,
    /// Added whatever we do.
    neighbour_ms: f64,
    /// The typical latency; each sample is that times a long-tailed factor.
    usual_ms: f64,
    /// What the server wants of four CPUs. We need one for each 500 MiB/s, and get half if both want all.
    server_cpus: f64,
}

const BUSY: World = World {
    load: Load::Active,
    signal: Signal::Statements,
    tolerated_mib: 300.0,
    neighbour_ms: 0.0,
    usual_ms: 0.5,
    server_cpus: 0.5,
};
const IDLE: World = World { load: Load::Idle, ..BUSY };

struct Simulation {
    controller: Controller,
    random: fastrand::Rng,
    limits: Limits,
    /// For each tick, the rate that we reached and the decision that followed.
    ticks: Vec<(f64, Decision)>,
}

impl Simulation {
    fn run(&mut self, seconds: f64, world: World) -> Range<usize> {
        let first = self.ticks.len();
        (0..(seconds / TICK.as_secs_f64()).round() as usize).for_each(|_| self.tick(world));
        first..self.ticks.len()
    }

    fn tick(&mut self, world: World) {
        let allowed = self.limits.bytes_per_second.map_or(f64::INFINITY, |rate| rate as f64 / MIB);
        let mib = allowed.min(DISK_MIB_PER_SECOND);
        let added_ms = (mib - world.tolerated_mib).max(0.0) / 50.0 + world.neighbour_ms;
        let mut sample = || {
            let usual_ms = world.usual_ms * (0.5 - 0.7 * self.random.f64().ln());
            Sample::of(world.signal, Duration::from_secs_f64((usual_ms + added_ms) / 1e3))
        };
        let count = if world.load == Load::Active { 30 } else { 0 };
        let ours = mib / 500.0;
        let decision = self.controller.step(&Reading {
            elapsed: TICK,
            meter: Meter {
                moved_bytes: (mib * MIB * TICK.as_secs_f64()) as u64,
                held: TICK.mul_f64(1.0 - mib / DISK_MIB_PER_SECOND),
                working: !self.ticks.is_empty(),
            },
            load: world.load,
            samples: (0..count).map(|_| sample()).collect(),
            cpu: Some(Cpu { total: 4.0, ours, idle: (4.0 - ours - world.server_cpus).max(0.0) }),
        });
        self.limits = decision.limits;
        self.ticks.push((mib, decision));
    }

    fn mean_mib(&self, ticks: Range<usize>) -> f64 {
        self.ticks[ticks.clone()].iter().map(|(mib, _)| mib).sum::<f64>() / ticks.len() as f64
    }

    fn last_mib(&self) -> f64 {
        self.ticks.last().unwrap().0
    }

    fn held_for(&self, ticks: Range<usize>, reason: Hold) -> bool {
        self.ticks[ticks].iter().any(|(_, decision)| decision.hold == Some(reason))
    }
}

fn on_every_seed(settings: Settings, scenario: impl Fn(&mut Simulation)) {
    for seed in 0..50 {
        println!("seed {seed}");
        scenario(&mut Simulation {
            controller: Controller::new(settings),
            random: fastrand::Rng::with_seed(seed),
            limits: Limits { bytes_per_second: Some(0), ..Limits::UNPACED },
            ticks: Vec::new(),
        });
    }
}

#[test]
fn an_idle_server_gets_the_same_limits_as_no_pacing() {
    on_every_seed(SETTINGS, |world| {
        world.run(30.0, IDLE);
        let unpaced = Decision { limits: Limits::UNPACED, hold: None };
        assert!(world.ticks.iter().all(|(_, decision)| *decision == unpaced));
        let report = world.controller.report();
        assert_eq!((report.yielded_seconds, report.budget_held), (0.0, None));
    });
}

#[test]
fn a_steady_load_keeps_its_budget_and_leaves_us_most_of_what_it_tolerates() {
    on_every_seed(SETTINGS, |world| {
        let ticks = world.run(60.0, BUSY);
        let mean = world.mean_mib(ticks);
        assert!((180.0..350.0).contains(&mean), "{mean}");
        let report = world.controller.report();
        assert_eq!(
            (report.budget_held, report.slow_while_paused),
            (Some(true), false),
            "{report:?}"
        );
        assert!(report.yielded_seconds > 30.0);
    });
}

#[test]
fn a_step_in_any_signal_is_answered_within_a_second_and_named() {
    for signal in [Signal::Statements, Signal::Replay, Signal::Canary, Signal::DiskWaits] {
        on_every_seed(SETTINGS, |world| {
            let roomy = World { signal, tolerated_mib: 2000.0, ..BUSY };
            world.run(5.0, roomy);
            assert_eq!(world.last_mib(), DISK_MIB_PER_SECOND);
            let ticks = world.run(1.0, World { tolerated_mib: 150.0, ..roomy });
            assert!(world.last_mib() < 200.0, "{}", world.last_mib());
            assert!(world.held_for(ticks, Hold::Suffering(signal)));
            world.run(6.0, roomy);
            assert_eq!(world.last_mib(), DISK_MIB_PER_SECOND);
        });
    }
}

#[test]
fn bursts_are_spared_and_the_gaps_between_them_used() {
    on_every_seed(SETTINGS, |world| {
        for _ in 0..10 {
            let gap = world.run(3.0, IDLE);
            assert!(world.mean_mib(gap) > 900.0);
            let burst = world.run(4.0, World { tolerated_mib: 100.0, ..BUSY });
            assert!(world.mean_mib(burst.start + 1..burst.end) < 150.0);
        }
    });
}

#[test]
fn a_noisy_neighbour_is_told_apart_from_us_and_reported() {
    on_every_seed(SETTINGS, |world| {
        world.run(5.0, BUSY);
        let noisy = World { neighbour_ms: 10.0, ..BUSY };
        world.run(4.0, noisy);
        let later = world.run(30.0, noisy);
        assert!(world.mean_mib(later) > 150.0);
        let report = world.controller.report();
        assert!(report.slow_while_paused, "{report:?}");
        assert!(report.paused.unwrap().p50_ms > 10.0 && report.before.unwrap().p50_ms < 1.0);
    });
}

#[test]
fn statements_that_vary_by_more_than_the_budget_do_not_stall_the_work() {
    on_every_seed(SETTINGS, |world| {
        let ticks = world.run(60.0, World { usual_ms: 40.0, tolerated_mib: 2000.0, ..BUSY });
        let mean = world.mean_mib(ticks);
        assert!(mean > 400.0, "{mean}");
    });
}

#[test]
fn a_server_that_hangs_takes_us_to_the_floor_until_it_answers() {
    on_every_seed(SETTINGS, |world| {
        world.run(5.0, BUSY);
        let ticks = world.run(30.0, World { load: Load::Unresponsive, ..BUSY });
        assert!(world.last_mib() <= FLOOR_MIB * 1.01);
        assert!(world.held_for(ticks, Hold::Blind));
        assert_eq!(world.controller.report().blind_seconds, 30.0);
        world.run(5.0, BUSY);
        let later = world.run(10.0, BUSY);
        assert!(world.mean_mib(later) > 150.0);
    });
}

#[test]
fn a_server_that_is_gone_slows_us_for_a_while_only() {
    on_every_seed(SETTINGS, |world| {
        world.run(5.0, BUSY);
        let (before, gone) = (world.last_mib(), World { load: Load::Unreachable, ..BUSY });
        world.run(9.0, gone);
        assert!(world.last_mib() < 0.6 * before);
        world.run(10.0, gone);
        assert_eq!(world.last_mib(), DISK_MIB_PER_SECOND);
        assert!(world.limits.flush_device && world.limits.low_priority);
    });
}

#[test]
fn the_floor_holds_through_pauses_and_the_broken_budget_is_admitted() {
    on_every_seed(Settings { min_rate: 200 << 20, ..SETTINGS }, |world| {
        let ticks = world.run(60.0, World { tolerated_mib: 0.0, ..BUSY });
        let mean = world.mean_mib(ticks);
        assert!((195.0..230.0).contains(&mean), "{mean}");
        let report = world.controller.report();
        assert_eq!((report.budget_held, report.slow_while_paused), (Some(false), false));
        assert!(report.at_floor_seconds > 10.0);
    });
}

#[test]
fn saturated_cpus_leave_us_the_floor_at_a_priority_that_can_reach_it() {
    on_every_seed(SETTINGS, |world| {
        let roomy = World { tolerated_mib: 2000.0, ..BUSY };
        world.run(5.0, roomy);
        assert!(world.limits.low_priority);
        let ticks = world.run(1.0, World { server_cpus: 4.0, ..roomy });
        assert!(world.last_mib() <= FLOOR_MIB * 1.01 && !world.limits.low_priority);
        assert!(world.held_for(ticks, Hold::BusyCpus));
    });
}

#[test]
fn a_share_of_the_cpus_holds_only_while_others_use_over_half() {
    on_every_seed(Settings { cpu_share: 0.02, ..SETTINGS }, |world| {
        let roomy = World { tolerated_mib: 2000.0, ..BUSY };
        world.run(5.0, roomy);
        assert!(world.last_mib() > 500.0);
        world.run(2.0, World { server_cpus: 2.5, ..roomy });
        assert!((35.0..45.0).contains(&world.last_mib()), "{}", world.last_mib());
    });
}

#[test]
fn the_ceiling_is_never_passed_even_where_the_floor_is_higher() {
    for automatic in [true, false] {
        on_every_seed(Settings { automatic, max_rate: Some(10 << 20), ..SETTINGS }, |world| {
            for state in [IDLE, BUSY, World { load: Load::Unreachable, ..BUSY }, BUSY] {
                let ticks = world.run(15.0, state);
                assert!(world.mean_mib(ticks) > 9.0);
            }
            assert!(world.ticks.iter().all(|(mib, _)| *mib <= 10.0));
        });
    }
}

#[test]
fn a_budget_tightened_on_the_way_lowers_the_rate() {
    on_every_seed(Settings { latency_budget: Duration::from_millis(10), ..SETTINGS }, |world| {
        let loose = world.run(30.0, BUSY);
        world.controller.settings.latency_budget = Duration::from_micros(250);
        let tight = world.run(30.0, BUSY);
        assert!(world.mean_mib(tight) < 0.6 * world.mean_mib(loose));
    });
}
