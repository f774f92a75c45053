//! The matrix product, with the additions that come free with it.
//!
//! ```text
//! out = alpha * a b + factor * plus
//! a: [M, K]    b: [K, N]    plus, out: [M, N]
//! ```

mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod metal;
mod reference;
mod step;

use candle_core::{DType, Result, Tensor};

pub(super) use self::cpu::Block as CpuBlock;
pub use self::step::{fits_bf16, halved, takes_halved};
use super::check::{Check, has_contiguous_rows};
use super::{Kernels, Scaled, wide};

/// `out = alpha * a b + plus`.
pub struct Gemm<'a> {
    /// `[M, K]`, with contiguous rows or contiguous columns.
    pub a: &'a Tensor,
    /// `[K, N]`, likewise.
    pub b: &'a Tensor,
    pub alpha: f64,
    /// Of `out`'s shape and type. It may be `out` itself, which is how gradients accumulate.
    pub plus: Option<Scaled<'a>>,
    /// Lets a CPU with bf16 instructions round f32 operands to bf16. Sums stay f32.
    pub round_operands: bool,
}

impl Gemm<'_> {
    /// `out` is `[M, N]` with contiguous rows, of the operands' type or wide.
    pub fn run(&self, kernels: Kernels, out: &Tensor) -> Result<()> {
        self.check(out)?;
        dispatch!("gemm", kernels, self.a, run(self, out))
    }

    pub(super) fn check(&self, out: &Tensor) -> Result<()> {
        self.check_with(out, self.a.dtype())
    }

    /// For a result of `columns` that is never stored whole, with the rows and the type of `like`.
    pub(super) fn check_unstored(&self, like: &Tensor, columns: usize) -> Result<()> {
        self.check_result(like, columns, self.a.dtype())
    }

    fn check_with(&self, out: &Tensor, b_type: DType) -> Result<()> {
        self.check_result(out, out.dims().last().copied().unwrap_or(0), b_type)
    }

    fn check_result(&self, out: &Tensor, columns: usize, b_type: DType) -> Result<()> {
        let check = Check::new("gemm", "out", out)?;
        let (inner, dtype) = (self.a.dims2()?.1, self.a.dtype());
        check.that(out.dtype() == dtype || out.dtype() == wide(dtype), "out must be of the operands' type or wide")?;
        check.that(inner > 0 && check.tokens > 0, "a product must not be empty")?;
        let operands = [("a", self.a, [check.tokens, inner], dtype), ("b", self.b, [inner, columns], b_type)];
        for (name, operand, dims, dtype) in operands {
            check.matches(name, operand, &dims, dtype)?;
            let has_unit_stride = has_contiguous_rows(operand) || has_contiguous_rows(&operand.t()?);
            check.that(has_unit_stride, "an operand must have contiguous rows or columns")?;
        }
        check.activation("plus", self.plus.map(|plus| plus.tensor), columns)
    }
}
