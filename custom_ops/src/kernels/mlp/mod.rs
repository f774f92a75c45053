//! An MLP's products with SwiGLU, or SwiGLU's gradient, in their epilogue (Shazeer, 2020, arXiv:2002.05202).
//!
//! ```text
//! forward:   [gate | up] = the product;  activated = SiLU(gate) * up
//! backward:  the product is d_activated, and only [d_gate | d_up] is stored
//! ```
//!
//! On Hopper that is one kernel, for the shapes where it is the faster. Otherwise, and in the plain form, it is the
//! product followed by [`Activation`].

#[cfg(feature = "cuda")]
mod cuda;
mod fp8;

use candle_core::{Result, Tensor};

pub use self::fp8::Fp8Activated;
use super::Kernels;
use super::activation::{Activation, ActivationGradients, Function};
use super::check::Check;
use super::gemm::Gemm;
use super::norm::Norm;
#[cfg(feature = "cuda")]
use super::{Route, route};
use crate::backend::empty_rows;

fn halves(merged: &Tensor) -> Result<[Tensor; 2]> {
    let hidden = merged.dim(1)? / 2;
    Ok([merged.narrow(1, 0, hidden)?, merged.narrow(1, hidden, hidden)?])
}

/// What the forward pass leaves for the backward pass: two values for each of `activated`'s.
pub enum Kept {
    /// `[gate | up]`.
    Projection(Tensor),
    /// On Hopper, where the gradient's epilogue does without `up`, and `activated` is not written twice.
    Gate { gate: Tensor, activated: Tensor },
}

/// The product is `[N, 2 H]`, and `activated` is `[N, H]`. Nothing may change that before the backward pass.
pub fn swiglu(kernels: Kernels, product: &Gemm, activated: &Tensor) -> Result<Kept> {
    let check = Check::new("swiglu", "activated", activated)?;
    product.check_unstored(activated, 2 * check.columns)?;
    #[cfg(feature = "cuda")]
    if matches!(route(kernels, activated), Route::Cuda)
        && let Some(kept) = cuda::forward(product, activated)?
    {
        return Ok(kept);
    }
    let projected = empty_rows(check.tokens, 2 * check.columns, activated.dtype(), activated.device())?;
    product.run(kernels, &projected)?;
    let [gate, up] = &halves(&projected)?;
    Activation { function: Function::Silu, x: gate, value: Some(up) }.forward(kernels, activated)?;
    Ok(Kept::Projection(projected))
}

/// The same for the product of `norm`'s output and the transpose of the `[2 H, width]` `matrix`, without that output ever
/// being written. It gives [`Kept::Gate`], or `None` where it would gain nothing.
pub fn normed_swiglu(_kernels: Kernels, norm: &Norm, matrix: &Tensor) -> Result<Option<Kept>> {
    let check = Check::new("swiglu", "x", norm.x)?;
    check.wide("the norm's weight", norm.weight, &[check.columns])?;
    check.that(norm.gate.is_none(), "the norm must have no gate")?;
    check.matches("matrix", matrix, &[matrix.dim(0)? / 2 * 2, check.columns], norm.x.dtype())?;
    #[cfg(feature = "cuda")]
    if matches!(route(_kernels, matrix), Route::Cuda) && super::check::has_contiguous_rows(matrix) {
        return cuda::normed::forward(norm, matrix);
    }
    Ok(None)
}

/// The `[N, H]` product is the gradient of `activated`. Writes the `[N, 2 H]` `d_projected`, and gives `activated` again.
pub fn swiglu_backward(kernels: Kernels, product: &Gemm, kept: &Kept, d_projected: &Tensor) -> Result<Tensor> {
    match kept {
        Kept::Projection(projected) => {
            let [gate, up] = &halves(projected)?;
            let [d_gate, d_up] = &halves(d_projected)?;
            let like_gate = || empty_rows(gate.dim(0)?, gate.dim(1)?, gate.dtype(), gate.device());
            let d_activated = like_gate()?;
            product.run(kernels, &d_activated)?;
            let activated = like_gate()?;
            let grads = ActivationGradients { x: d_gate, value: Some(d_up) };
            let op = Activation { function: Function::Silu, x: gate, value: Some(up) };
            op.backward(kernels, &d_activated, &grads, Some(&activated)).map(|()| activated)
        }
        #[cfg(not(feature = "cuda"))]
        Kept::Gate { .. } => candle_core::bail!("swiglu: only a Hopper card keeps the gate alone"),
        #[cfg(feature = "cuda")]
        Kept::Gate { gate, activated } => {
            product.check(activated)?;
            let check = Check::new("swiglu", "activated", activated)?;
            check.activation("gate", gate, check.columns)?;
            check.activation("d_projected", d_projected, 2 * check.columns)?;
            cuda::backward(product, gate, activated, d_projected).map(|()| activated.clone())
        }
    }
}
