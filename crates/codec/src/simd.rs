//! Chooses the vector instructions for a loop at run time.
//!
//! Each loop is written once, in plain Rust, and the compiler vectorizes it for each instruction set. All
//! versions therefore give the same bytes.

use std::cell::Cell;
use std::mem::MaybeUninit;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum InstructionSet {
    /// What every processor of the architecture has: SSE2 on x86-64, and NEON on AArch64.
    Portable,
    Avx2,
    Avx512,
}

thread_local! {
    static CHOSEN: Cell<InstructionSet> = Cell::new(InstructionSet::best());
}

impl InstructionSet {
    /// The best set that this processor has.
    pub fn best() -> InstructionSet {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt")
        {
            // Processors from before VBMI2 lower their clock for 512-bit instructions, which the database
            // would feel.
            let has_avx512 = is_x86_feature_detected!("avx512vbmi2")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            return if has_avx512 { InstructionSet::Avx512 } else { InstructionSet::Avx2 };
        }
        InstructionSet::Portable
    }

    /// Makes this thread use no better set than this one, so that tests can compare the sets.
    pub fn limit_this_thread(self) {
        CHOSEN.set(self.min(InstructionSet::best()));
    }
}

/// Runs `work`, compiled for the best instruction set. The closure must be marked `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt,avx512vbmi2,avx512dq,avx512vl")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        match CHOSEN.get() {
            // SAFETY: `InstructionSet::best` has found each feature that the function enables.
            InstructionSet::Avx512 => return unsafe { with_avx512(work) },
            // SAFETY: `InstructionSet::best` has found each feature that the function enables.
            InstructionSet::Avx2 => return unsafe { with_avx2(work) },
            InstructionSet::Portable => {}
        }
    }
    work()
}

/// Applies `function` to each value, with vector instructions.
#[inline(always)]
pub fn map<T: Copy, U: Copy>(values: &[T], function: impl Fn(T) -> U) -> Vec<U> {
    let mut results = Vec::with_capacity(values.len());
    update(results.spare_capacity_mut(), values, |_, value| MaybeUninit::new(function(value)));
    // SAFETY: the capacity is at least the number of values, and `update` has set an element for each.
    unsafe { results.set_len(values.len()) };
    results
}

/// Replaces each target with `function` of it and of the value at the same index, with vector instructions.
#[inline(always)]
pub fn update<T: Copy, U: Copy>(targets: &mut [U], values: &[T], function: impl Fn(U, T) -> U) {
    vectorized(
        #[inline(always)]
        || {
            for (target, &value) in targets.iter_mut().zip(values) {
                *target = function(*target, value);
            }
        },
    )
}

/// Replaces each value with `function` of it, with vector instructions.
#[inline(always)]
pub fn map_in_place<T: Copy>(values: &mut [T], function: impl Fn(T) -> T) {
    vectorized(
        #[inline(always)]
        || {
            for value in values {
                *value = function(*value);
            }
        },
    )
}

/// Folds the values with vector instructions, which needs a `function` whose order does not matter.
#[inline(always)]
pub fn fold<T: Copy, U>(values: &[T], mut result: U, function: impl Fn(U, T) -> U) -> U {
    vectorized(
        #[inline(always)]
        || {
            for &value in values {
                result = function(result, value);
            }
            result
        },
    )
}
