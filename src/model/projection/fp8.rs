//! A projection's three products in FP8. Each reads its operands along the axis that it sums over:
//!
//! ```text
//! y = x W'         rows of x (e4m3), rows of W (e4m3)
//! dx = dy W        rows of dy (e5m2), the transpose of W
//! dW += dy' x      the transposes of dy and of x
//! ```
//!
//! W is rounded for each product, from the copy that a bf16 run reads. So no FP8 outlives a pass, and none can be stale.

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::fp8::{self, Form, Format, Fp8Gemm, Fp8Matrix, Fp8Rows, Scale};

use super::operand::{Epilogue, Operand, empty_fp8};
use crate::model::declaration::WeightId;
use crate::model::pass::Pass;

pub(super) const INPUT: Form = Form::rows(Format::E4M3);
/// For the weight's gradient.
pub(super) const INPUT_AGAIN: Form = Form::transposed(Format::E4M3);

pub(super) fn gradient_form(is_trained: bool) -> Form {
    Form { format: Format::E5M2, rows: true, transposed: is_trained }
}

/// `scale` is that of an earlier rounding of the same weight, if there was one.
pub(super) fn rounded_weight(pass: &Pass, weight: &Tensor, form: Form, scale: Option<Scale>) -> Result<Fp8Matrix> {
    let dims = weight.dims2()?.into();
    let rounded = match scale {
        Some(scale) => Fp8Matrix::with_scale(form, dims, scale)?,
        None => empty_fp8(pass, form, dims)?,
    };
    fp8::quantise(pass.kernels(), weight, &rounded).map(|()| rounded)
}

/// `out = alpha * a b' + plus`.
pub(super) fn product(
    pass: &Pass,
    alpha: f64,
    [a, b]: [&Fp8Rows; 2],
    plus: Option<Scaled>,
    out: &Tensor,
) -> Result<()> {
    Fp8Gemm { a, b, alpha, plus }.run(pass.kernels(), out)
}

/// `x W'` with an epilogue, and the scale of W. Only the first `rounded` columns are in FP8: the others need the
/// values of `x`.
pub(super) fn forward(
    pass: &Pass,
    x: &Operand,
    weight: &Tensor,
    rounded: usize,
    epilogue: Epilogue,
) -> Result<(Tensor, Scale)> {
    let width = weight.dim(0)?;
    let y = pass.activation(width)?;
    let with_columns = |first, count, call: &dyn Fn(Option<Scaled>, &Tensor) -> Result<()>| {
        let plus = epilogue.plus.map(|plus| plus.tensor.narrow(1, first, count)).transpose()?;
        let plus = epilogue.plus.zip(plus.as_ref()).map(|(plus, tensor)| Scaled { tensor, ..plus });
        call(plus, &y.narrow(1, first, count)?)
    };
    if rounded < width {
        let rest = weight.narrow(0, rounded, width - rounded)?.t()?;
        with_columns(rounded, width - rounded, &|plus, y| pass.product(epilogue.scale, &x.values, &rest, plus, y))?;
    }
    let x = x.fp8(pass, INPUT)?.rows()?;
    let weight = rounded_weight(pass, weight, INPUT, None)?;
    let rows = weight.rows()?.narrow(0, rounded)?;
    with_columns(0, rounded, &|plus, y| product(pass, epilogue.scale, [&x, &rows], plus, y))?;
    Ok((y, weight.scale()))
}

/// As [`Pass::add_matrix_gradient`]. `dy` is the transpose.
pub(super) fn add_gradient(pass: &Pass, weight: WeightId, scale: f64, x: &Operand, dy: &Fp8Rows) -> Result<()> {
    let x = x.fp8(pass, INPUT_AGAIN)?.transposed()?;
    pass.add_to_gradient(weight, dy.count(), |rows, plus, gradient| {
        product(pass, scale, [&dy.narrow(rows.start, rows.len())?, &x], plus, gradient)
    })
}
