//! Where SwiGLU goes into the epilogue of our own kernel. The shape and the layout alone decide, so runs repeat.

pub(super) mod fp8;
pub(super) mod normed;

use candle_core::{Result, Tensor, bail};

use super::Kept;
use crate::backend::cuda::Gpu;
use crate::backend::{assign, empty, empty_rows};
use crate::kernels::Scaled;
use crate::kernels::check::has_contiguous_rows;
use crate::kernels::gemm::Gemm;
use crate::kernels::gemm::cuda::hopper::{Epilogue, Factor, RowsProduct, gain};
use crate::slow_path::announce_slow_path;

/// The activation's own kernel takes as long as this much more of the product's summed axis, forward and backward.
const FORWARD_WORTH: f64 = 300.0;
const BACKWARD_WORTH: f64 = 900.0;

fn run(op: &Gemm, epilogue: Epilogue) -> Result<bool> {
    if !has_contiguous_rows(op.a) {
        return Ok(false);
    }
    let transposed = has_contiguous_rows(op.b);
    let w = &if transposed { op.b.clone() } else { op.b.t()? };
    let a = Factor { matrix: op.a, indices: None };
    // SAFETY: `Gemm` checked the shapes.
    unsafe { RowsProduct { a, w, transposed, offsets: None, alpha: op.alpha, plus: op.plus }.run(epilogue) }
}

/// `None` if it did not run. What it keeps also settles whether the backward pass is one kernel.
pub(super) fn forward(op: &Gemm, activated: &Tensor) -> Result<Option<Kept>> {
    let gpu = Gpu::of(activated.device())?;
    let (rows, hidden) = activated.dims2()?;
    let inners = op.a.dim(1)?;
    let forward_gain = 2.0 * gain(gpu, [rows, 2 * hidden, inners], FORWARD_WORTH);
    let backward_gain = gain(gpu, [rows, hidden, inners], BACKWARD_WORTH).max(0.0);
    if !gpu.hopper || forward_gain + backward_gain <= 0.0 {
        return Ok(None);
    }
    let columns = if backward_gain > 0.0 { hidden } else { 2 * hidden };
    let kept = empty_rows(rows, columns, activated.dtype(), activated.device())?;
    let has_run = run(op, Epilogue::Swiglu { weights: None, projected: Some(&kept), activated })?;
    Ok(has_run.then(|| match backward_gain > 0.0 {
        true => Kept::Gate { gate: kept, activated: activated.clone() },
        false => Kept::Projection(kept),
    }))
}

pub(super) fn backward(op: &Gemm, gate: &Tensor, activated: &Tensor, d_projected: &Tensor) -> Result<()> {
    if run(op, Epilogue::SwigluGradient { gate, activated, d_projected })? {
        return Ok(());
    }
    // The kernel takes the same operands once they are laid out as it needs.
    announce_slow_path("an MLP's gradient is copied, since its rows are not aligned");
    let aligned = |matrix: &Tensor, zeros: [usize; 2]| {
        matrix.pad_with_zeros(0, 0, zeros[0])?.pad_with_zeros(1, 0, zeros[1])?.force_contiguous()
    };
    let zeros = op.a.dim(1)?.next_multiple_of(8) - op.a.dim(1)?;
    let a = &aligned(op.a, [0, zeros])?;
    let b = &aligned(op.b, [zeros, 0])?;
    let term = op.plus.map(|plus| plus.tensor.force_contiguous()).transpose()?;
    let plus = op.plus.zip(term.as_ref()).map(|(plus, tensor)| Scaled { tensor, ..plus });
    let out = &empty(d_projected.dims(), d_projected.dtype(), d_projected.device())?;
    if !run(&Gemm { a, b, plus, ..*op }, Epilogue::SwigluGradient { gate, activated, d_projected: out })? {
        bail!("swiglu: the backward product does not match the forward one");
    }
    assign(d_projected, out)
}
