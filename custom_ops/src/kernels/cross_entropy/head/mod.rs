//! The head's product and its cross-entropy together. On Hopper, no kernel then reads the logits or writes them again.
//!
//! The product's epilogue stores exponentials, and adds them up. All that the gradient still needs is a change to the
//! target's entry, and a factor for each row, which commutes with the two products that follow:
//!
//! ```text
//! p = exp(logits - shift)        the shift follows the target's logit, which is known before the product
//! gradient = factor * (p - one_hot(target) sum(p) / c)        factor = scale c / sum(p),  c = 1 + 2 z_loss logsumexp
//! ```
//!
//! bf16 has the range for a loss of up to 100 nats. A row with more, or whose c is under a half, is computed again the
//! usual way, which is slow.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use super::{CrossEntropy, LossGradient};
use crate::kernels::gemm::Gemm;
use crate::kernels::{Kernels, TokenIds};

pub struct HeadLoss<'a> {
    /// `[n, width]`.
    pub hidden: &'a Tensor,
    /// A row of `width` for each of the `vocabulary` tokens, and then any rows of zeros.
    pub table: &'a Tensor,
    pub vocabulary: usize,
    /// As in [`Gemm`].
    pub round_operands: bool,
    /// As in [`CrossEntropy`].
    pub targets: &'a TokenIds,
    pub first: usize,
    pub gradient: LossGradient,
}

/// What each row of a matrix is still to be multiplied by. The default is one.
#[derive(Default)]
pub struct RowFactors {
    #[cfg(feature = "cuda")]
    factors: Option<Tensor>,
}

impl HeadLoss<'_> {
    /// Writes the `losses`, and to `d_logits` the logits' gradient but for the factors that it gives. That has a column
    /// for each of the table's rows.
    pub fn run(&self, kernels: Kernels, d_logits: &Tensor, losses: &Tensor) -> Result<RowFactors> {
        let Self { hidden, table, vocabulary, round_operands, targets, first, gradient } = *self;
        let product = Gemm { a: hidden, b: &table.t()?, alpha: 1.0, plus: None, round_operands };
        let logits = &d_logits.narrow(1, 0, vocabulary)?;
        let loss = CrossEntropy { logits, targets, first, gradient: Some(gradient) };
        product.check(d_logits)?;
        loss.check(losses)?;
        #[cfg(feature = "cuda")]
        if matches!(crate::kernels::route(kernels, hidden), crate::kernels::Route::Cuda)
            && let factors @ Some(_) = cuda::run(self, &loss, losses)?
        {
            return Ok(RowFactors { factors });
        }
        product.run(kernels, d_logits)?;
        loss.run(kernels, losses).map(|()| RowFactors::default())
    }
}

impl RowFactors {
    /// Multiplies the rows of `matrix` in place.
    pub fn apply(&self, _matrix: &Tensor) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(factors) = &self.factors {
            cuda::scale_rows(factors, _matrix, _matrix)?;
        }
        Ok(())
    }

    /// `matrix` with its rows multiplied, which may be itself.
    pub fn times(&self, matrix: &Tensor) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(factors) = &self.factors {
            let out = crate::backend::empty_rows(matrix.dim(0)?, matrix.dim(1)?, matrix.dtype(), matrix.device())?;
            return cuda::scale_rows(factors, matrix, &out).map(|()| out);
        }
        Ok(matrix.clone())
    }
}
