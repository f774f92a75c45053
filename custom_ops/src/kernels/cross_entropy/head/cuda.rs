//! The shape and the layout alone decide whether these kernels run, so runs repeat.

use candle_core::{DType, Result, Tensor};

use super::super::CrossEntropy;
use super::super::cuda::Arguments as LossArguments;
use super::HeadLoss;
use crate::backend::cuda::packs::{BLOCK, PackedKernel};
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::backend::empty;
use crate::kernels::check::{Check, has_contiguous_rows};
use crate::kernels::gemm::cuda::hopper::{Epilogue, Factor, RowsProduct, gain, row_sum_parts, takes};

/// The loss's own kernel, less our epilogue, takes as long as this much more of the product's summed axis.
const LOSS_WORTH: f64 = 400.0;
/// The new passes over the hidden states move as many bytes as the loss's kernel would for this many times their columns.
const HIDDEN_PASSES: f64 = 3.0;

#[repr(C)]
struct Arguments {
    loss: LossArguments,
    hidden: Rows,
    table: Rows,
    shifts: Pointer,
    factors: Pointer,
    sums: Rows,
    rows: i32,
    width: i32,
    parts: i32,
}

#[repr(C)]
struct Scaling {
    /// from, to
    matrices: [Rows; 2],
    factors: Pointer,
    rows: i32,
    columns: i32,
}

fn pays(gpu: &Gpu, rows: usize, vocabulary: usize, width: usize) -> bool {
    let worth = LOSS_WORTH * (1.0 - HIDDEN_PASSES * width as f64 / vocabulary as f64);
    gain(gpu, [rows, vocabulary, width], worth) > 0.0
}

/// Gives the rows' factors; `None` if it did nothing.
pub(super) fn run(op: &HeadLoss, loss: &CrossEntropy, losses: &Tensor) -> Result<Option<Tensor>> {
    let HeadLoss { hidden, table, vocabulary, .. } = *op;
    let device = hidden.device();
    let gpu = Gpu::of(device)?;
    let (rows, width) = hidden.dims2()?;
    let is_plain = table.dim(0)? == vocabulary && has_contiguous_rows(hidden) && has_contiguous_rows(table);
    if !(is_plain && takes(hidden, [Some(table), Some(loss.logits)])? && pays(gpu, rows, vocabulary, width)) {
        return Ok(None);
    }
    let parts = row_sum_parts(vocabulary);
    let shifts = &empty(&[rows], DType::F32, device)?;
    let sums = &empty(&[rows, parts], DType::F32, device)?;
    let factors = empty(&[rows], DType::F32, device)?;
    let arguments = Arguments {
        loss: LossArguments::new(loss, losses)?,
        hidden: Rows::of(hidden)?,
        table: Rows::of(table)?,
        shifts: Pointer::to(shifts)?,
        factors: Pointer::to(&factors)?,
        sums: Rows::of(sums)?,
        rows: rows as i32,
        width: width as i32,
        parts: parts as i32,
    };
    let launch =
        |kernel, blocks| Launch { module: "head", kernel, grid: [blocks, 1, 1], threads: BLOCK, shared_bytes: 0 };
    let a = Factor { matrix: hidden, indices: None };
    let product = RowsProduct { a, w: table, transposed: false, offsets: None, alpha: 1.0, plus: None };
    // SAFETY: `HeadLoss::run` checked the shapes and every target, and `takes` the alignment.
    unsafe {
        gpu.launch(launch("head_shifts", rows.div_ceil(BLOCK / 32)), &arguments)?;
        if !product.run(Epilogue::Exponential { shifts, sums, out: loss.logits })? {
            return Ok(None);
        }
        gpu.launch(launch("head_finish", rows), &arguments)?;
    }
    Ok(Some(factors))
}

pub(super) fn scale_rows(factors: &Tensor, from: &Tensor, to: &Tensor) -> Result<()> {
    let check = Check::new("head", "matrix", from)?;
    check.wide("factors", factors, &[check.tokens])?;
    let matrices = Rows::of_each([Some(from), Some(to)])?;
    let arguments =
        Scaling { matrices, factors: Pointer::to(factors)?, rows: check.tokens as i32, columns: check.columns as i32 };
    // SAFETY: the shapes are checked, and `to` is like `from`.
    unsafe { PackedKernel::new("head", "scale_rows", to, &matrices, &[check.columns])?.launch_over(to, &arguments) }
}
