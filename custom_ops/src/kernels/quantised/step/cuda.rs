use candle_core::{Result, Tensor};

use super::Step;
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::kernels::quantised::cuda::name_of;
use crate::kernels::quantised::trellis::{LEVEL_COUNT, LEVELS};

/// As in `quantised_step.cu`.
const THREADS: usize = 128;
const ROWS: usize = 4;
const TOKENS: usize = 4;
/// Each `TOKENS` expand the weight again, so more are better served by one stored expansion.
const MOST_TOKENS: usize = 2 * TOKENS;

#[repr(C)]
struct Arguments {
    /// x, plus, out
    matrices: [Rows; 3],
    bytes: Pointer,
    column_scales: Pointer,
    /// tokens, rows, columns, row_bytes
    sizes: [u32; 4],
    alpha: f32,
    beta: f32,
    levels: [f32; LEVEL_COUNT],
}

pub(super) fn takes(x: &Tensor) -> Result<bool> {
    Ok(x.dim(0)? <= MOST_TOKENS && Rows::of(x)?.is_aligned(x.dtype().size_in_bytes()))
}

pub(super) fn run(op: &Step, out: &Tensor) -> Result<()> {
    let (tokens, columns) = op.x.dims2()?;
    let (rows, row_bytes) = op.weight.bytes.dims2()?;
    let arguments = Arguments {
        matrices: Rows::of_each([Some(op.x), op.plus.map(|plus| plus.tensor), Some(out)])?,
        bytes: Pointer::to(op.weight.bytes)?,
        column_scales: Pointer::to(op.weight.column_scales)?,
        sizes: [tokens, rows, columns, row_bytes].map(|size| size as u32),
        alpha: op.alpha as f32,
        beta: op.plus.map_or(0.0, |plus| plus.factor as f32),
        levels: *LEVELS,
    };
    let kernel = &format!("quantised_step_{}_{}", name_of(op.weight.format), out.dtype().as_str());
    let grid = [rows.div_ceil(ROWS), tokens.div_ceil(TOKENS), 1];
    let launch = Launch { module: "quantised_step", kernel, grid, threads: THREADS, shared_bytes: 0 };
    // SAFETY: `Step::run` checked the shapes, the types and the weight's alignment, and `takes` that of x.
    unsafe { Gpu::of(out.device())?.launch(launch, &arguments) }
}
