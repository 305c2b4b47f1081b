//! Reversible changes that make a column of numbers simpler.

use crate::span::mask;
use crate::{Result, ensure, simd};

/// Reads a number of `width` bytes as a signed one.
#[inline(always)]
pub fn signed(value: u64, width: usize) -> i64 {
    let unused = 64 - 8 * width;
    (value << unused).cast_signed() >> unused
}

#[inline(always)]
pub fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}

/// The difference of each value from its prediction, as 0, -1, 1, -2, 2 and so on become 0, 1, 2, 3, 4.
pub fn deltas(values: &[u64], predictions: &[u64], width: usize) -> Vec<u64> {
    let mut deltas = values.to_vec();
    simd::update(&mut deltas, predictions, |value, prediction| {
        let delta = signed(value.wrapping_sub(prediction), width);
        ((delta << 1) ^ (delta >> 63)).cast_unsigned()
    });
    deltas
}

pub fn halves(values: &[u64], width: usize) -> [Vec<u64>; 2] {
    let low = mask(width / 2);
    [simd::map(values, |value| value & low), simd::map(values, |value| value >> (4 * width))]
}

/// The value of each run of equal values, and one less than its length.
pub fn runs(values: &[u64]) -> (Vec<u64>, Vec<u64>) {
    let (ends, mut start) = (run_ends(values), 0);
    let extra_length = |&end: &u32| u64::from(end - std::mem::replace(&mut start, end + 1));
    (crate::span::select(values, &ends), ends.iter().map(extra_length).collect())
}

/// The index of the last value of each run. `values` is not empty.
fn run_ends(values: &[u64]) -> Vec<u32> {
    const AT_ONCE: usize = 32;
    let mut ends = Vec::with_capacity(values.len());
    let (groups, rest) = values[1..].as_chunks::<AT_ONCE>();
    simd::vectorized(
        #[inline(always)]
        || {
            let previous = values.as_chunks::<AT_ONCE>().0;
            for ((start, next), previous) in (0..).step_by(AT_ONCE).zip(groups).zip(previous) {
                let bit = |index: usize| u32::from(next[index] != previous[index]) << index;
                let mut changes = (0..AT_ONCE).fold(0, |bits, index| bits | bit(index));
                ends.extend((0..changes.count_ones()).map(|_| {
                    let index = changes.trailing_zeros();
                    changes &= changes - 1;
                    start + index
                }));
            }
        },
    );
    let last = values.len() - 1;
    let is_end = |&index: &usize| index == last || values[index] != values[index + 1];
    ends.extend((last - rest.len()..=last).filter(is_end).map(|index| index as u32));
    ends
}

pub fn expand_runs(distinct: &[u64], extra_lengths: &[u64], count: usize) -> Result<Vec<u64>> {
    /// This many values are written for a run of any length, which spares short runs a branch.
    const AT_ONCE: usize = 8;
    ensure(extra_lengths.iter().sum::<u64>() + distinct.len() as u64 == count as u64)?;
    let (mut values, mut start) = (vec![0; count + AT_ONCE], 0);
    for (&value, &extra) in distinct.iter().zip(extra_lengths) {
        let end = start + extra as usize + 1;
        values[start..start + AT_ONCE].fill(value);
        if end > start + AT_ONCE {
            values[start + AT_ONCE..end].fill(value);
        }
        start = end;
    }
    values.truncate(count);
    Ok(values)
}

/// Turns each value into `(value - base) / factor`, as for timestamps in whole seconds.
///
/// The division multiplies by the inverse of the factor's odd part, and rotates by its power of two. That is
/// reversible even for a value that is no multiple, which merely becomes large.
#[derive(Clone, Copy)]
pub struct Scale {
    pub base: u64,
    pub factor: u64,
    pub width: usize,
}

impl Scale {
    /// Takes as the base the lowest multiple of `factor` away from the first value that is not above any value.
    pub fn of(values: &[u64], width: usize, factor: u64) -> Scale {
        let lowest = simd::fold(values, i64::MAX, |low, value| low.min(signed(value, width)));
        let below_first = signed(values[0], width).abs_diff(lowest);
        let base = values[0].wrapping_sub(below_first.div_ceil(factor).wrapping_mul(factor));
        Scale { base: base & mask(width), factor, width }
    }

    pub fn divide(self, values: &[u64]) -> Vec<u64> {
        let (odd, right, left, mask) = self.terms();
        // Each step of Newton's method doubles the number of correct bits.
        let inverse =
            (0..5).fold(odd, |it, _| it.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(it))));
        simd::map(values, |value| {
            let product = value.wrapping_sub(self.base).wrapping_mul(inverse) & mask;
            (product >> right | product << left) & mask
        })
    }

    pub fn multiply(self, values: &mut [u64]) {
        let (odd, left, right, mask) = self.terms();
        simd::map_in_place(values, |value| {
            (value << left | value >> right).wrapping_mul(odd).wrapping_add(self.base) & mask
        });
    }

    /// The factor's odd part, the two shifts of the rotation, and the mask of the width.
    fn terms(self) -> (u64, u32, u32, u64) {
        let (twos, bits) = (self.factor.trailing_zeros(), 8 * self.width as u32);
        (self.factor >> twos, twos, (bits - twos) % bits, mask(self.width))
    }
}

/// Turns `float4` or `float8` values that were typed with few decimal digits into integers.
#[derive(Clone, Copy)]
pub struct Decimal {
    /// The digits after the decimal point.
    pub digits: u8,
    width: usize,
}

impl Decimal {
    pub const MAX_DIGITS: u8 = 10;

    pub fn new(digits: u8, width: usize) -> Option<Decimal> {
        (digits <= Decimal::MAX_DIGITS && matches!(width, 4 | 8))
            .then_some(Decimal { digits, width })
    }

    pub fn to_integers(self, floats: &[u64]) -> Vec<u64> {
        let power = self.power();
        let round = |float: f64| float * power + 0.5f64.copysign(float);
        match self.width {
            4 => simd::map(floats, |it| {
                u64::from((round(f32::from_bits(it as u32).into()) as i32).cast_unsigned())
            }),
            _ => simd::map(floats, |it| (round(f64::from_bits(it)) as i64).cast_unsigned()),
        }
    }

    /// IEEE 754 fixes the result of each step, so every processor gives the same bits.
    pub fn to_floats(self, integers: &[u64]) -> Vec<u64> {
        let power = self.power();
        match self.width {
            4 => simd::map(integers, |it| {
                u64::from(((f64::from(it as i32) / power) as f32).to_bits())
            }),
            _ => simd::map(integers, |it| (it.cast_signed() as f64 / power).to_bits()),
        }
    }

    fn power(self) -> f64 {
        10u64.pow(self.digits.into()) as f64
    }
}
