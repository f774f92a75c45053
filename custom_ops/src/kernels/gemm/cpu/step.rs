//! The products of a decoding step on the CPU: a few rows against a weight as it is stored.
//!
//! The time goes to reading the weight, so it is read once and never packed. Each output is one dot product, whose bits
//! depend on neither the other rows nor the threads.

use candle_core::{DType, Result, Tensor};

use crate::backend::cpu::{Bf16Rows, DotRows, Matrix, dots, for_dot_shares};
use crate::kernels::Scaled;
use crate::kernels::gemm::Gemm;

/// `weight` is the transpose of `op.b`.
pub(in crate::kernels::gemm) fn step(op: &Gemm, weight: &Tensor, out: &Tensor) -> Result<()> {
    match weight.dtype() {
        DType::BF16 => against(op, Bf16Rows::of(weight)?, out),
        _ => against(op, Matrix::of(weight)?, out),
    }
}

fn against(op: &Gemm, weight: impl DotRows, out: &Tensor) -> Result<()> {
    let x = Matrix::of(op.a)?;
    let out = Matrix::of(out)?;
    let plus = op.plus.map(Scaled::on_cpu).transpose()?;
    let alpha = op.alpha as f32;
    for_dot_shares(x, out.width(), &|own, _| {
        let plus = plus.map(|(factor, plus)| (factor, plus.columns(own.clone())));
        dots(x, weight.part(own.clone()), alpha, plus, out.columns(own));
    });
    Ok(())
}
