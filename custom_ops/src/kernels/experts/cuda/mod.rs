//! The experts on CUDA: which kernels take a grouped product.

mod hopper;
mod portable;
mod rows;

use candle_core::{Result, Tensor};

use self::portable::{has_few_rows, is_thin};
pub(super) use self::rows::{combine, swiglu, swiglu_backward};
use super::{GroupedGradient, GroupedProduct};

pub(super) fn product(op: &GroupedProduct, out: &Tensor) -> Result<()> {
    if !has_few_rows(op) && !is_thin(op) && hopper::product(op, out)? {
        return Ok(());
    }
    portable::product(op, out)
}

pub(super) fn product_swiglu(op: &GroupedProduct, projected: Option<&Tensor>, activated: &Tensor) -> Result<()> {
    if !has_few_rows(op) && hopper::product_swiglu(op, projected, activated)? {
        return Ok(());
    }
    portable::product_swiglu(op, projected, activated)
}

pub(super) fn product_swiglu_backward(
    op: &GroupedProduct,
    projected: &Tensor,
    d_projected: &Tensor,
    activated: &Tensor,
) -> Result<Tensor> {
    match hopper::product_swiglu_backward(op, projected, d_projected, activated)? {
        Some(d_weights) => Ok(d_weights),
        None => portable::product_swiglu_backward(op, projected, d_projected, activated),
    }
}

pub(super) fn gradient(op: &GroupedGradient, gradient: &Tensor) -> Result<()> {
    if hopper::gradient(op, gradient)? {
        return Ok(());
    }
    portable::gradient(op, gradient)
}

pub(super) fn write_gradient(op: &GroupedGradient, gradient: &Tensor, squares: &Tensor) -> Result<()> {
    let parts = hopper::write_gradient(op, gradient)?.map_or_else(|| portable::write_gradient(op, gradient), Ok)?;
    rows::add_up(&parts, squares)
}
