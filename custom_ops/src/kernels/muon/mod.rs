//! Muon: momentum, whose singular values Newton-Schulz iterations then bring near 1. For a matrix W of
//! `[rows, columns]` with the clipped gradient G:
//!
//! ```text
//! M = 0.95 M + 0.05 G
//! X = 0.95 M + 0.05 G,  then  X = X / max(|X|, 1e-7)         Nesterov's step, and the Frobenius norm
//! five times:  A = X X',  X = (a I + b A + c A A) X           on X' if W is tall
//! W = (1 - lr decay) W - lr 0.2 sqrt(max(rows, columns)) X
//! ```
//!
//! The last factor gives the update the size of AdamW's, so that one rate serves both (Liu et al., arXiv:2502.16982).
//! This is `torch.optim.Muon` with `adjust_lr_fn = "match_rms_adamw"`.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod metal;
mod newton_schulz;
mod reference;

use candle_core::{DType, Result, Tensor, bail};

use super::{Kernels, wide};

const MOMENTUM: f64 = 0.95;
const SMALLEST_NORM: f64 = 1e-7;
const ITERATIONS: usize = 5;
/// a, b and c.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.775, 2.0315];
/// The root mean square of a typical update of AdamW, at a rate of 1.
const ADAMW_RMS: f64 = 0.2;
/// On a card, stacks of one shape run together until they have this many elements, which bounds the scratch.
const BATCH_ELEMENTS: usize = 1 << 27;
/// As in `muon.cu`.
const MAX_STACKS: usize = 64;
const TILE: usize = 64;

/// One parameter: matrices of one shape, each orthogonalised by itself. Only experts have more than one.
pub struct Stack {
    /// Wide, `[matrices, rows, columns]`, all three.
    pub weights: Tensor,
    pub gradients: Tensor,
    pub momentum: Tensor,
    /// Receives the new weights too, in bf16.
    pub rounded_weights: Option<Tensor>,
    /// Multiplies the learning rate.
    pub rate_factor: f64,
    /// Its gradient will be overwritten, so an update need not zero it.
    pub is_overwritten: bool,
}

impl Stack {
    fn check(&self, like: &Tensor) -> Result<()> {
        let (matrices, rows, columns) = self.weights.dims3()?;
        let wide = [&self.weights, &self.gradients, &self.momentum].map(|buffer| (buffer, wide(like.dtype())));
        for (buffer, dtype) in wide.into_iter().chain(self.rounded_weights.iter().map(|copy| (copy, DType::BF16))) {
            let is_beside = buffer.device().same_device(like.device());
            let is_whole = buffer.dims() == self.weights.dims() && buffer.is_contiguous() && buffer.elem_count() > 0;
            if buffer.dtype() != dtype || !is_whole || !is_beside {
                bail!("muon: expected {matrices} x {rows} x {columns} contiguous {dtype:?} values, not {buffer:?}");
            }
        }
        Ok(())
    }

    /// The matrices, and each one's short and long side.
    fn sides(&self) -> [usize; 3] {
        let dims = self.weights.dims();
        [dims[0], dims[1].min(dims[2]), dims[1].max(dims[2])]
    }

    fn is_tall(&self) -> bool {
        self.weights.dims()[1] > self.weights.dims()[2]
    }
}

/// One step of Muon, after PyTorch's `clip_grad_norm_`. The gradients are left at zero, but for overwritten ones.
///
/// If the gradient norm is not finite, weights and momentum stay as they are.
pub struct Muon<'a> {
    /// Of any shapes.
    pub stacks: &'a [Stack],
    /// Flat and wide. Their sum is the squared norm of the whole model's gradient.
    pub squares: &'a Tensor,
    pub lr: f64,
    pub weight_decay: f64,
    /// The largest gradient norm; 0 for no clipping.
    pub clip: f64,
    /// Lets a card iterate in 16 bits. It takes f16, since the Gram form of the iteration is unstable in bf16.
    pub round_products: bool,
}

impl Muon<'_> {
    pub fn run(&self, kernels: Kernels) -> Result<()> {
        if self.squares.rank() != 1
            || !self.squares.is_contiguous()
            || self.squares.dtype() != wide(self.squares.dtype())
        {
            bail!("muon: the squares must be flat and wide, not {:?}", self.squares);
        }
        self.stacks.iter().try_for_each(|stack| stack.check(self.squares))?;
        dispatch!("muon", kernels, self.squares, run(self))
    }

    /// What W is multiplied by, and what X is before it is subtracted.
    fn factors(&self, stack: &Stack) -> [f64; 2] {
        let lr = self.lr * stack.rate_factor;
        [1.0 - lr * self.weight_decay, lr * ADAMW_RMS * (stack.sides()[2] as f64).sqrt()]
    }
}

/// The most elements, in the type of the iterations, that a step allocates for stacks of `[matrices, rows, columns]`.
pub fn scratch_elements([matrices, rows, columns]: [usize; 3], on_cuda: bool) -> usize {
    // Of X and of the squares.
    const COPIES: usize = 5;
    if !on_cuda {
        return COPIES * rows * columns;
    }
    let padded = matrices * rows.next_multiple_of(TILE) * columns.next_multiple_of(TILE);
    COPIES * padded * stacks_in_a_batch(padded)
}

fn stacks_in_a_batch(padded_elements: usize) -> usize {
    (BATCH_ELEMENTS / padded_elements).clamp(1, MAX_STACKS)
}
