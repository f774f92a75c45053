//! A weighted sum of two activations, for the few additions that no other op absorbs.
//!
//! `out = first_factor * first + second_factor * second`, all `[N, C]`.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod metal;
mod reference;

use candle_core::{Result, Tensor};

use super::check::Check;
use super::{Kernels, Scaled};

/// `out = first + second`.
pub struct Sum<'a> {
    pub first: Scaled<'a>,
    pub second: Option<Scaled<'a>>,
}

impl Sum<'_> {
    pub fn run(&self, kernels: Kernels, out: &Tensor) -> Result<()> {
        let check = Check::new("sum", "first", self.first.tensor)?;
        check.activation("second", self.second.map(|second| second.tensor), check.columns)?;
        check.activation("out", out, check.columns)?;
        dispatch!("sum", kernels, out, run(self, out))
    }
}
