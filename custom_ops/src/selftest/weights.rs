//! Drawing weights, quantising them and expanding them.

use candle_core::{DType, Result, Tensor};

use super::case::Role::{Constant, Output};
use super::case::{Buffers, Case, Slot};
use crate::backend;
use crate::kernels::draw::{Distribution, Draw, Random};
use crate::kernels::quantised::{Expand, Format, Quantise, Step};
use crate::kernels::{Kernels, Scaled};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        draw(Distribution::Normal(0.02), 0, 5000),
        draw(Distribution::Normal(1.0), (1 << 33) + 1, 512),
        draw(Distribution::Uniform(0.25), 7, 1001),
    ];
    for format in [Format::Q8, Format::Q4, Format::Trellis] {
        let block = format.block_length();
        cases.extend(
            [(37, 3 * block, false), (1, block, false), (36, 17 * block, true)].map(|shape| quantised(format, shape)),
        );
        cases.extend([[1, 37, 3 * block], [7, 130, 35 * block], [9, 6, block]].map(|shape| step(format, shape)));
    }
    cases
}

fn draw(distribution: Distribution, first: usize, count: usize) -> Case {
    let name = format!("draw: {distribution:?}, {count} from {first}");
    Case::new(name, [Slot::wide("out", Output, &[count])], move |kernels, x| {
        let op = Draw { random: Random::new(5, "draw"), distribution, first, count };
        backend::assign(&x["out"], &op.run(kernels, x["out"].device())?)
    })
}

/// With `has_experts`, there are four, of which the third has no tokens.
fn quantised(format: Format, (rows, columns, has_experts): (usize, usize, bool)) -> Case {
    let with_zeros_and_an_outlier = move |values: &mut [f64]| {
        values[..if rows > 1 { columns } else { 0 }].fill(0.0);
        values[values.len() - 5] *= 30.0;
    };
    let slots = [
        Slot::wide("values", Constant, &[rows, columns]).map(|x| 0.02 * x).shaped(with_zeros_and_an_outlier),
        Slot::wide("scales", Constant, &[columns]).map(|x| (0.5 * x).exp()),
        Slot::activation("out", Output, rows, columns),
    ];
    let name = format!("quantised: {format:?}, {rows} x {columns}{}", if has_experts { ", experts" } else { "" });
    Case::new(name, slots, move |kernels, x| {
        let device = x["out"].device();
        let (bytes, column_scales) = &stored(kernels, format, x)?;
        let column_scales = column_scales.as_ref();
        let offsets = has_experts.then(|| Tensor::new(&[0u32, 1, 5, 5, 6], device)).transpose()?;
        let out = backend::empty(&[rows, columns], x["out"].dtype(), device)?;
        Expand { format, bytes, column_scales, offsets: offsets.as_ref() }.run(kernels, &out)?;
        if has_experts {
            backend::zero(&out.narrow(0, rows / 2, rows / 4)?)?;
        }
        backend::assign(&x["out"], &out)
    })
}

/// A decoding step's product. A card takes up to eight tokens straight from the blocks.
fn step(format: Format, [tokens, rows, columns]: [usize; 3]) -> Case {
    let slots = [
        Slot::wide("values", Constant, &[rows, columns]).map(move |x| x / (columns as f64).sqrt()),
        Slot::wide("scales", Constant, &[columns]).map(|x| (0.5 * x).exp()),
        Slot::activation("x", Constant, tokens, columns),
        Slot::activation("plus", Constant, tokens, rows),
        Slot::activation("out", Output, tokens, rows),
    ];
    Case::new(format!("quantised: {format:?}, a step of {tokens} x {rows} x {columns}"), slots, move |kernels, x| {
        let (bytes, column_scales) = &stored(kernels, format, x)?;
        let weight = Expand { format, bytes, column_scales: column_scales.as_ref(), offsets: None };
        let plus = (tokens > 1).then_some(Scaled { factor: 0.5, tensor: &x["plus"] });
        Step { x: &x["x"], weight, alpha: 0.7, plus }.run(kernels, &x["out"])
    })
}

/// The bytes of a case's `values`, and any column scales.
fn stored(kernels: Kernels, format: Format, x: &Buffers) -> Result<(Tensor, Option<Tensor>)> {
    let in_f32 = |name: &str| -> Result<Tensor> { x[name].to_dtype(DType::F32)?.force_contiguous() };
    let values = &in_f32("values")?;
    let (rows, columns) = values.dims2()?;
    let column_scales = format.has_column_scales().then(|| in_f32("scales")).transpose()?;
    let bytes = backend::empty(&[rows, format.row_bytes(columns)], DType::U8, values.device())?;
    Quantise { format, values, column_scales: column_scales.as_ref() }.run(kernels, &bytes)?;
    Ok((bytes, column_scales))
}
