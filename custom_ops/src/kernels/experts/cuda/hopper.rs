//! The grouped products on our Hopper kernel. Each gives false or `None`, and does nothing, for what that does not take.

use candle_core::{DType, Result, Tensor};

use crate::backend::empty;
use crate::kernels::Scaled;
use crate::kernels::experts::{ExpertRows, GroupedGradient, GroupedProduct};
use crate::kernels::gemm::cuda::hopper::{Epilogue, Factor, GradientProduct, RowsProduct, row_sum_parts};
use crate::kernels::router::Routing;

fn factor<'a>(rows: ExpertRows<'a>, routing: &'a Routing) -> Factor<'a> {
    Factor { matrix: rows.tensor(), indices: rows.indices(routing) }
}

fn multiply(op: &GroupedProduct, epilogue: Epilogue) -> Result<bool> {
    let product = RowsProduct {
        a: factor(op.x, op.routing),
        w: &op.w.flatten_to(1)?,
        transposed: op.transposed,
        offsets: Some(&op.routing.offsets),
        alpha: op.alpha,
        plus: op.plus.map(|tensor| Scaled { factor: 1.0, tensor }),
    };
    // SAFETY: `GroupedProduct` checked the shapes against the routing.
    unsafe { product.run(epilogue) }
}

pub(super) fn product(op: &GroupedProduct, out: &Tensor) -> Result<bool> {
    multiply(op, Epilogue::Store { out })
}

pub(super) fn product_swiglu(op: &GroupedProduct, projected: Option<&Tensor>, activated: &Tensor) -> Result<bool> {
    multiply(op, Epilogue::Swiglu { weights: Some(&op.routing.row_weights), projected, activated })
}

pub(super) fn product_swiglu_backward(
    op: &GroupedProduct,
    projected: &Tensor,
    d_projected: &Tensor,
    activated: &Tensor,
) -> Result<Option<Tensor>> {
    let (rows, hidden) = activated.dims2()?;
    let d_weights = empty(&[rows, row_sum_parts(hidden)], DType::F32, activated.device())?;
    let weights = &op.routing.row_weights;
    let epilogue =
        Epilogue::WeightedSwigluGradient { weights, d_weights: &d_weights, projected, d_projected, activated };
    Ok(multiply(op, epilogue)?.then_some(d_weights))
}

fn gradient_product<'a>(op: &GroupedGradient<'a>) -> GradientProduct<'a> {
    let GroupedGradient { routing, dy, x, alpha, .. } = *op;
    GradientProduct { dy: factor(dy, routing), x: factor(x, routing), offsets: &routing.offsets, alpha }
}

pub(super) fn gradient(op: &GroupedGradient, gradient: &Tensor) -> Result<bool> {
    // SAFETY: `GroupedGradient` checked the shapes against the routing.
    unsafe { gradient_product(op).add_to(gradient) }
}

/// Gives the sum of the squares, in parts.
pub(super) fn write_gradient(op: &GroupedGradient, gradient: &Tensor) -> Result<Option<Tensor>> {
    // SAFETY: `GroupedGradient` checked the shapes against the routing.
    unsafe { gradient_product(op).write(gradient) }
}
