//! One signal's latencies while we stand still, and the test of whether it now suffers.
//!
//! If we add at most the budget to every statement, then no more than half of them can take longer
//! than the baseline's median plus the budget, and no more than 5% longer than its 95th percentile
//! plus the budget. Each share is watched by a cumulative sum of its excess, which a gross breach
//! fills in one tick and a slight one in several.

use std::collections::VecDeque;
use std::time::Duration;

const REMEMBERED_PAUSES: usize = 3;
/// A tick with more samples than this is no stronger evidence: one stall delays many at once.
const FULL_WEIGHT_SAMPLES: usize = 20;

struct Level {
    quantile: f64,
    /// Where latencies vary by far more than the budget, a short baseline's error is all that the
    /// test would see. So the share may always exceed the baseline's own by this much.
    margin: f64,
    /// Samples too many that make a breach.
    alarm: f64,
}

const LEVELS: [Level; 2] = [
    Level { quantile: 0.5, margin: 0.2, alarm: 8.0 },
    Level { quantile: 0.95, margin: 0.05, alarm: 4.0 },
];

#[derive(Default)]
pub(crate) struct Baseline {
    pauses: VecDeque<Vec<Duration>>,
    sorted: Vec<Duration>,
    excess: [f64; LEVELS.len()],
}

impl Baseline {
    /// Takes in a pause's latencies. Returns whether they were over the budget themselves; if so,
    /// the server has changed, and the older pauses are forgotten.
    pub fn learn(&mut self, latencies: Vec<Duration>, budget: Duration) -> bool {
        let slow_without_us =
            self.shares_too_many(&latencies, budget).zip(&LEVELS).any(|(share, level)| {
                share > 2.0 * level.margin && share * latencies.len() as f64 > level.alarm
            });
        let kept = if slow_without_us { 0 } else { REMEMBERED_PAUSES - 1 };
        self.pauses.truncate(kept);
        self.pauses.push_front(latencies);
        self.sorted = self.pauses.iter().flatten().copied().collect();
        self.sorted.sort_unstable();
        self.forget_evidence();
        slow_without_us
    }

    /// Weighs one tick's latencies.
    pub fn is_breached_by(&mut self, latencies: &[Duration], budget: Duration) -> bool {
        let weight = latencies.len().min(FULL_WEIGHT_SAMPLES) as f64;
        let shares: Vec<_> = self.shares_too_many(latencies, budget).collect();
        for (excess, share) in self.excess.iter_mut().zip(shares) {
            *excess = (*excess + weight * share).max(0.0);
        }
        self.excess.iter().zip(&LEVELS).any(|(excess, level)| *excess > level.alarm)
    }

    pub fn forget_evidence(&mut self) {
        self.excess = Default::default();
    }

    /// For each level, the share of `latencies` over its limit, less the share that is allowed.
    fn shares_too_many(
        &self,
        latencies: &[Duration],
        budget: Duration,
    ) -> impl Iterator<Item = f64> {
        let comparable = !latencies.is_empty() && !self.sorted.is_empty();
        LEVELS.iter().filter(move |_| comparable).map(move |level| {
            let position = (self.sorted.len() as f64 * level.quantile) as usize;
            let limit = self.sorted[position].saturating_add(budget);
            let share_over = |all: &[Duration]| {
                all.iter().filter(|&&latency| latency > limit).count() as f64 / all.len() as f64
            };
            let allowed = (1.0 - level.quantile).max(share_over(&self.sorted) + level.margin);
            share_over(latencies) - allowed
        })
    }
}
