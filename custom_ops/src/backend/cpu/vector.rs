//! A register of f32 lanes with ordinary operators, so that one kernel source serves every level.

use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

use super::Row;

#[derive(Clone, Copy)]
pub(crate) struct Vector<S: Simd> {
    simd: S,
    lanes: S::f32s,
}

/// `step_by` with a single counter.
pub(crate) struct Steps {
    at: usize,
    length: usize,
    lanes: usize,
}

impl Iterator for Steps {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let at = self.at;
        self.at += self.lanes;
        (at < self.length).then_some(at)
    }
}

/// Makes vectors from a level's token.
pub(crate) trait Lanes: Simd {
    /// Where the vectors of a row of this length begin.
    #[inline(always)]
    fn steps(self, length: usize) -> Steps {
        Steps { at: 0, length, lanes: Self::F32_LANES }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector { simd: self, lanes: self.splat_f32s(value) }
    }

    #[inline(always)]
    fn vector(self, lanes: Self::f32s) -> Vector<Self> {
        Vector { simd: self, lanes }
    }

    /// `first`, `first + 1` and so on.
    #[inline(always)]
    fn count_from(self, first: usize) -> Vector<Self> {
        const RAMP: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let lanes = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&RAMP[..Self::F32_LANES]));
        Vector { simd: self, lanes } + first as i32 as f32
    }

    /// The lanes from `at` on; those past the row's end are zero.
    #[inline(always)]
    fn load(self, row: Row, at: usize) -> Vector<Self> {
        let lanes = if holds_vector::<Self>(row, at) {
            // SAFETY: a whole vector lies inside the row.
            unsafe { row.as_ptr().add(at).cast::<Self::f32s>().read_unaligned() }
        } else {
            std::hint::cold_path();
            let rest = &row[at..];
            // SAFETY: the same cells as plain floats, which nothing writes during the load.
            self.partial_load_f32s(unsafe { std::slice::from_raw_parts(rest.as_ptr().cast(), rest.len()) })
        };
        Vector { simd: self, lanes }
    }
}

impl<S: Simd> Lanes for S {}

/// In a form that leaves one comparison in a loop, shared by all rows that are known to be equally long.
#[inline(always)]
fn holds_vector<S: Simd>(row: Row, at: usize) -> bool {
    at < row.len().saturating_sub(S::F32_LANES - 1)
}

macro_rules! operator {
    ($trait:ident, $method:ident, $instruction:ident) => {
        impl<S: Simd> $trait for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.with(self.simd.$instruction(self.lanes, other.lanes))
            }
        }

        impl<S: Simd> $trait<f32> for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.simd.splat(other))
            }
        }
    };
}
operator!(Add, add, add_f32s);
operator!(Sub, sub, sub_f32s);
operator!(Mul, mul, mul_f32s);
operator!(Div, div, div_f32s);

impl<S: Simd> Vector<S> {
    #[inline(always)]
    fn with(self, lanes: S::f32s) -> Self {
        Self { lanes, ..self }
    }

    /// Writes the lanes that fit the row from `at` on.
    #[inline(always)]
    pub fn store(self, row: Row, at: usize) {
        if holds_vector::<S>(row, at) {
            // SAFETY: a whole vector lies inside the row, and cells may be written through a shared reference.
            unsafe { row.as_ptr().add(at).cast::<S::f32s>().cast_mut().write_unaligned(self.lanes) }
        } else {
            std::hint::cold_path();
            let rest = &row[at..];
            let start = rest.as_ptr().cast::<f32>().cast_mut();
            // SAFETY: the same cells as plain floats, which nothing else touches during the store.
            self.simd.partial_store_f32s(unsafe { std::slice::from_raw_parts_mut(start, rest.len()) }, self.lanes);
        }
    }

    /// `self * factor + term`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        self.with(self.simd.mul_add_e_f32s(self.lanes, factor.lanes, term.lanes))
    }

    /// `if self < bound { below } else { otherwise }`, lane by lane.
    #[inline(always)]
    pub fn if_below(self, bound: Self, below: Self, otherwise: Self) -> Self {
        let is_below = self.simd.less_than_f32s(self.lanes, bound.lanes);
        self.with(self.simd.select_f32s(is_below, below.lanes, otherwise.lanes))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.with(self.simd.max_f32s(self.lanes, other.lanes))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        self.with(self.simd.sqrt_f32s(self.lanes))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.simd.reduce_sum_f32s(self.lanes)
    }

    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.simd.reduce_max_f32s(self.lanes)
    }

    /// Highest power first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = self.simd.splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, self.simd.splat(coefficient));
        }
        value
    }

    /// Within 3e-7 of the true value. Zero below -87, `exp(88)` above 88, and NaN stays NaN.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the lowest bits.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
        // ln 2 in two parts, the first so short that n times it is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let simd = self.simd;
        let x = simd.splat(88.0).if_below(self, simd.splat(88.0), self);
        let rounded = x.mul_add(simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
        let n = rounded - ROUNDER;
        let rest = n.mul_add(simd.splat(-LN_2_LOW), n.mul_add(simd.splat(-LN_2_HIGH), x));
        let series = rest.polynomial([1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
        let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded.lanes), simd.splat_u32s(23));
        self.if_below(simd.splat(-87.0), simd.splat(0.0), series * self.with(simd.transmute_f32s_u32s(power)))
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        self.simd.splat(1.0) / ((self * -1.0).exp() + 1.0)
    }

    /// SiLU and its derivative.
    #[inline(always)]
    pub fn silu(self) -> (Self, Self) {
        let sigmoid = self.sigmoid();
        let value = self * sigmoid;
        (value, value.mul_add(self.simd.splat(1.0) - sigmoid, sigmoid))
    }

    /// By its series near zero, where the form with `exp` cancels and a soft cap would magnify the error.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        let square = self * self;
        let series = self * square.polynomial([62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
        square.if_below(self.simd.splat(0.0625), series, (self * 2.0).sigmoid() * 2.0 - 1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::{Level, vectorized};
    use super::*;

    #[test]
    fn exp_and_tanh_are_accurate_at_every_level() {
        let inputs: Vec<_> = (-8690..8790).map(|step| Cell::new(step as f32 * 0.010001)).collect();
        let (exps, tanhs) = (inputs.clone(), inputs.clone());
        for level in Level::available() {
            level.force(|| {
                vectorized!(|simd| for at in simd.steps(inputs.len()) {
                    simd.load(&inputs, at).exp().store(&exps, at);
                    simd.load(&inputs, at).tanh().store(&tanhs, at);
                })
            });
            for ((x, exp), tanh) in inputs.iter().zip(&exps).zip(&tanhs) {
                let [x, exp, tanh] = [x, exp, tanh].map(|cell| f64::from(cell.get()));
                assert!((exp - x.exp()).abs() <= 3e-7 * x.exp(), "{level:?}: exp({x}) = {exp}");
                assert!((tanh - x.tanh()).abs() <= 1e-6 * x.tanh().abs(), "{level:?}: tanh({x}) = {tanh}");
            }
        }
    }

    #[test]
    fn exp_keeps_nan_and_takes_minus_infinity_to_zero() {
        for level in Level::available() {
            let exp = |x: f32| level.force(|| vectorized!(|simd| simd.splat(x).exp().sum()));
            assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) == 0.0 && exp(-1e30) == 0.0, "{level:?}");
        }
    }
}
