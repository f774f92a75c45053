//! A pre-norm inside the first product: its weights go into a copy of the matrix, and each row's scale into the epilogue.

use candle_core::{DType, Result, Tensor};

use super::super::Kept;
use super::{BACKWARD_WORTH, FORWARD_WORTH, gain};
use crate::backend::cuda::packs::BLOCK;
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::backend::{empty, empty_rows};
use crate::kernels::gemm::cuda::hopper::{Epilogue, Factor, RowsProduct, takes};
use crate::kernels::norm::Norm;

/// It saves writing the normed rows, and costs reading and writing the matrix. So it needs this many tokens for each of
/// the matrix's rows.
const TOKENS_PER_OUTPUT: usize = 4;

#[repr(C)]
struct Arguments {
    /// x, matrix, folded
    matrices: [Rows; 3],
    weight: Pointer,
    row_scales: Pointer,
    /// tokens, outputs, width
    sizes: [i32; 3],
    eps: f32,
    scale: f32,
}

/// `None` if it did not run.
pub(in crate::kernels::mlp) fn forward(norm: &Norm, matrix: &Tensor) -> Result<Option<Kept>> {
    let device = matrix.device();
    let gpu = Gpu::of(device)?;
    let (tokens, width) = norm.x.dims2()?;
    let outputs = matrix.dim(0)?;
    let hidden = outputs / 2;
    let fills_the_card = gain(gpu, [tokens, outputs, width], FORWARD_WORTH) > 0.0
        && gain(gpu, [tokens, hidden, width], BACKWARD_WORTH) > 0.0;
    let pays = fills_the_card && tokens >= TOKENS_PER_OUTPUT * outputs;
    if !(pays && hidden.is_multiple_of(8) && takes(norm.x, [Some(matrix)])?) {
        return Ok(None);
    }
    let folded = &empty_rows(outputs, width, matrix.dtype(), device)?;
    let weights = &empty(&[tokens], DType::F32, device)?;
    let gate = empty_rows(tokens, hidden, matrix.dtype(), device)?;
    let activated = empty_rows(tokens, hidden, matrix.dtype(), device)?;
    let arguments = Arguments {
        matrices: Rows::of_each([norm.x, matrix, folded].map(Some))?,
        weight: Pointer::to(norm.weight)?,
        row_scales: Pointer::to(weights)?,
        sizes: [tokens, outputs, width].map(|size| size as i32),
        eps: norm.eps as f32,
        scale: norm.scale as f32,
    };
    let grid = [(tokens + outputs).div_ceil(BLOCK / 32), 1, 1];
    let a = Factor { matrix: norm.x, indices: None };
    let product = RowsProduct { a, w: folded, transposed: false, offsets: None, alpha: 1.0, plus: None };
    // SAFETY: `normed_swiglu` checked the shapes, and `takes` the alignment.
    let has_run = unsafe {
        gpu.launch(
            Launch { module: "normed", kernel: "norm_fold", grid, threads: BLOCK, shared_bytes: 0 },
            &arguments,
        )?;
        product.run(Epilogue::NormedSwiglu { weights, gate: &gate, activated: &activated })?
    };
    Ok(has_run.then_some(Kept::Gate { gate, activated }))
}
