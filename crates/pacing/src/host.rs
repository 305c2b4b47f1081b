//! What this machine shows without a connection: its CPUs, and the servers that run on it.

use std::time::{Duration, Instant};

use procfs::{CurrentSI, KernelStats};
use rustix::time::{ClockId, clock_gettime};

use crate::{Cpu, Load, Poll, Sensor};

/// Totals for the CPUs that this process may use.
pub(crate) struct CpuClock {
    at: Instant,
    cpus: usize,
    idle: Duration,
    ours: Duration,
}

impl CpuClock {
    pub fn read() -> Option<Self> {
        let allowed = rustix::thread::sched_getaffinity(None).ok()?;
        let all = KernelStats::current().ok()?.cpu_time;
        // The list leaves out CPUs that are offline, so positions are numbers only if none is.
        let is_restricted = (allowed.count() as usize) < all.len();
        let idle_times: Vec<_> = (all.iter().enumerate())
            .filter(|(number, _)| !is_restricted || allowed.is_set(*number))
            .map(|(_, cpu)| cpu.idle_duration() + cpu.iowait_duration().unwrap_or_default())
            .collect();
        Some(CpuClock {
            at: Instant::now(),
            cpus: idle_times.len(),
            idle: idle_times.iter().sum(),
            ours: clock_gettime(ClockId::ProcessCPUTime).try_into().ok()?,
        })
    }

    pub fn since(&self, earlier: &Self) -> Cpu {
        let elapsed = self.at - earlier.at;
        Cpu {
            total: self.cpus as f64,
            idle: self.idle.saturating_sub(earlier.idle).div_duration_f64(elapsed),
            ours: self.ours.saturating_sub(earlier.ours).div_duration_f64(elapsed),
        }
    }
}

/// For a command that was given no server to watch: notices whether any PostgreSQL process here is
/// working. It has no latencies to offer.
#[derive(Default)]
pub struct LocalServers {
    cpu_ticks: Option<u64>,
    active_at: Option<Instant>,
}

impl LocalServers {
    const REST: Duration = Duration::from_millis(250);
    const QUIET_AFTER: Duration = Duration::from_secs(2);
    /// An idle server's background processes use a tick now and then.
    const BUSY_TICKS: u64 = 2;
}

impl Sensor for LocalServers {
    fn poll(&mut self) -> Option<Poll> {
        let servers = (procfs::process::all_processes().into_iter().flatten())
            .filter_map(|process| process.ok()?.stat().ok())
            .filter(|stat| matches!(&*stat.comm, "postgres" | "postmaster"));
        // A backend that has ended counts in its parent's figures.
        let ticks: u64 =
            servers.map(|stat| stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64).sum();
        let earlier = self.cpu_ticks.replace(ticks);
        if earlier.is_some_and(|earlier| ticks >= earlier + Self::BUSY_TICKS) {
            self.active_at = Some(Instant::now());
        }
        let may_be_active = (earlier.is_none() && ticks > 0)
            || self.active_at.is_some_and(|moment| moment.elapsed() < Self::QUIET_AFTER);
        let load = if may_be_active { Load::Active } else { Load::Idle };
        Some(Poll { load, samples: Vec::new(), rest: Self::REST })
    }
}
