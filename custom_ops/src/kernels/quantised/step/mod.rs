//! The product of a decoding step with a quantised weight, which is expanded as it is read and never stored.
//!
//! ```text
//! out = alpha * x W' + factor * plus
//! x: [N, columns]    W: [rows, columns]    plus, out: [N, rows]
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use super::Expand;
use crate::backend::empty;
use crate::kernels::check::Check;
use crate::kernels::gemm::Gemm;
use crate::kernels::{Kernels, Route, Scaled, route};

pub struct Step<'a> {
    pub x: &'a Tensor,
    /// Of no experts.
    pub weight: Expand<'a>,
    pub alpha: f64,
    pub plus: Option<Scaled<'a>>,
}

impl Step<'_> {
    /// The plain form, which Metal takes too and CUDA for many rows, expands the whole weight first.
    pub fn run(&self, kernels: Kernels, out: &Tensor) -> Result<()> {
        let &Self { x, ref weight, alpha, plus } = self;
        let check = Check::new("quantised step", "x", x)?;
        let rows = weight.bytes.dim(0)?;
        weight.format.check_stored(&check, rows, weight.bytes, weight.column_scales)?;
        check.that(weight.offsets.is_none(), "experts have products of their own")?;
        check.activation("plus", plus.map(|plus| plus.tensor), rows)?;
        check.activation("out", out, rows)?;
        match route(kernels, x) {
            Route::Cpu => crate::profile::on_host("quantised_step", || cpu::run(self, out)),
            #[cfg(feature = "cuda")]
            Route::Cuda if cuda::takes(x)? => cuda::run(self, out),
            _ => {
                let expanded = empty(&[rows, check.columns], x.dtype(), x.device())?;
                weight.run(kernels, &expanded)?;
                Gemm { a: x, b: &expanded.t()?, alpha, plus, round_operands: false }.step(kernels, out)
            }
        }
    }
}
