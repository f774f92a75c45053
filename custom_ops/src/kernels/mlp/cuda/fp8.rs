//! Launching `product_fp8_sm90.cu`.

use candle_core::{DType, Result};

use super::{BACKWARD_WORTH, FORWARD_WORTH, gain};
use crate::backend::cuda::{Gpu, Pointer, Rows};
use crate::kernels::Kernels;
use crate::kernels::activation::{Function, MergedActivation};
use crate::kernels::fp8::cuda::Phase;
use crate::kernels::fp8::{Format, Fp8Gemm, Fp8Matrix, PADDING, Target};
use crate::kernels::gemm::cuda::hopper::{Factor, Operands, Scaling, Shape, launch};

#[derive(Default)]
#[repr(C)]
struct Matrix {
    rows: Rows,
    transposed: Rows,
    record: Pointer,
}

#[repr(C)]
struct Arguments {
    operands: Operands,
    shape: Shape,
    scaling: Scaling,
    /// The scales of A and B.
    records: [Pointer; 2],
    /// merged, activated, kept
    matrices: [Matrix; 3],
    phase: Phase,
}

impl Matrix {
    fn of(matrix: Option<&Fp8Matrix>) -> Result<Self> {
        let Some(matrix) = matrix else { return Ok(Self::default()) };
        let [rows, transposed] = Rows::of_each([matrix.rows.as_ref(), matrix.transposed.as_ref()])?;
        Ok(Self { rows, transposed, record: Pointer::to(&matrix.scale.record)? })
    }
}

/// The backward pass if there is a `d_projected`. Gives false, and does nothing, for what the kernels do not take: that
/// includes arguments which do not fit together, for the separate ops to report.
pub(in crate::kernels::mlp) fn run(
    kernels: Kernels,
    product: &Fp8Gemm,
    activation: MergedActivation,
    dtype: DType,
    kept: &Fp8Matrix,
    hidden: Target,
    d_projected: Option<Target>,
) -> Result<bool> {
    let Fp8Gemm { a, b, alpha, plus } = *product;
    let device = a.bytes.device();
    let is_backward = d_projected.is_some();
    let merged = d_projected.unwrap_or(Target { values: None, fp8: Some(kept) });
    let (rows, inners) = a.bytes.dims2()?;
    let columns = activation.hidden;
    let format = if is_backward { Format::E5M2 } else { Format::E4M3 };
    let is = |matrix: &Fp8Matrix, format, columns| {
        matrix.format == format && matrix.dims == [rows, columns] && matrix.scale.record.device().same_device(device)
    };
    let is_swiglu = activation.function == Function::Silu && activation.has_value && columns.is_multiple_of(PADDING);
    let suits_product = [a.format, b.format] == [format, Format::E4M3]
        && b.bytes.dims() == [if is_backward { columns } else { 2 * columns }, inners]
        && b.bytes.device().same_device(device)
        && plus.is_none();
    // Only the backward kernel writes transposes, and it writes nothing else of `hidden`.
    let suits_merged = |fp8: &Fp8Matrix| fp8.rows.is_some() && (is_backward || fp8.transposed.is_none());
    let suits_hidden = |fp8: &Fp8Matrix| if is_backward { fp8.rows.is_none() } else { fp8.transposed.is_none() };
    let suits_targets = merged.values.or(hidden.values).is_none()
        && merged.fp8.is_some_and(|fp8| is(fp8, format, 2 * columns) && suits_merged(fp8))
        && hidden.fp8.is_none_or(|fp8| is(fp8, Format::E4M3, columns) && suits_hidden(fp8))
        && is(kept, Format::E4M3, 2 * columns)
        && kept.rows.is_some();
    let is_fused = kernels == Kernels::Fused && device.is_cuda() && dtype == DType::BF16;
    if !(is_fused && is_swiglu && suits_product && suits_targets) {
        return Ok(false);
    }
    let gpu = Gpu::of(device)?;
    let worth = if is_backward { BACKWARD_WORTH } else { FORWARD_WORTH };
    if !gpu.hopper || gain(gpu, [rows, b.count(), inners], worth) <= 0.0 {
        return Ok(false);
    }
    let kernel = if is_backward { "product_fp8_swiglu_gradient" } else { "product_fp8_swiglu" };
    for &phase in Phase::all_for(&[merged, hidden]) {
        let arguments = Arguments {
            operands: Operands::new(Factor { matrix: &a.bytes, indices: None }, &b.bytes, columns)?,
            shape: Shape::dense([rows, columns, inners]),
            scaling: Scaling { plus: Rows::default(), alpha: alpha as f32, beta: 0.0 },
            records: [Pointer::to(&a.record)?, Pointer::to(&b.record)?],
            matrices: [Matrix::of(merged.fp8)?, Matrix::of(hidden.fp8)?, Matrix::of(is_backward.then_some(kept))?],
            phase,
        };
        // SAFETY: the shapes are checked above, and an `Fp8Matrix` pads and aligns its rows to 16 bytes.
        unsafe { launch("product_fp8_sm90", kernel, &a.bytes, &arguments) }?;
    }
    Ok(true)
}
