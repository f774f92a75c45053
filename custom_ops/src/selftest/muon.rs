//! Muon, on stacks of several shapes in one call.

use candle_core::{DType, Result, Tensor};

use super::case::Role::{Constant, Output, Updated};
use super::case::{Buffers, Case, Slot};
use crate::backend;
use crate::kernels::Kernels;
use crate::kernels::muon::{Muon, Stack};

/// Each stack's weights, gradients and momentum.
const NAMES: [[&str; 3]; 3] = [["w0", "g0", "m0"], ["w1", "g1", "m1"], ["w2", "g2", "m2"]];

pub(super) fn cases() -> Vec<Case> {
    let noise = |_: &mut [f64]| {};
    vec![
        muon("wide and tall in one batch", &[[1, 70, 200], [1, 200, 70], [1, 65, 193]], 1.0, noise),
        muon("experts, not clipped", &[[5, 40, 24], [5, 24, 40], [3, 24, 40]], 0.0, noise).misaligned(),
        muon("thin factors", &[[1, 4, 300], [1, 130, 16], [2, 1, 7]], 1.0, noise),
        muon("three tiles a side, Gram form", &[[1, 700, 520]], 1.0, noise),
        muon("two tiles a side, standard form", &[[2, 330, 380]], 1.0, noise),
        muon("over 16 tiles long, which several blocks normalise", &[[2, 40, 1100]], 1.0, noise),
        muon("zero gradients", &[[1, 70, 200]], 1.0, |values| values.fill(0.0)),
    ]
}

fn muon(name: &str, shapes: &[[usize; 3]], clip: f64, shaper: fn(&mut [f64])) -> Case {
    let stacks = shapes.iter().zip(NAMES).flat_map(|(dims, [weights, gradients, momentum])| {
        [
            // Small beside the step, so that an error in the step shows.
            Slot::wide(weights, Updated, dims).map(|x| 0.05 * x),
            Slot::wide(gradients, Updated, dims).shaped(shaper),
            Slot::wide(momentum, Updated, dims).shaped(shaper).map(|x| 0.01 * x),
        ]
    });
    let others = [
        Slot::wide("squares", Constant, &[3]).map(|x| 20.0 + x * x),
        Slot::activation("compute_type", Constant, 1, 8),
        Slot::wide("rounding_error", Output, &[1]),
    ];
    let count = shapes.len();
    Case::new(format!("muon: {name}"), stacks.chain(others), move |kernels, x| step(kernels, x, count, clip))
}

fn step(kernels: Kernels, x: &Buffers, count: usize, clip: f64) -> Result<()> {
    let as_bf16 = |weights: &Tensor| backend::download(weights)?.to_dtype(DType::BF16);
    let stack = |(index, [weights, gradients, momentum]): (usize, [&str; 3])| {
        Ok(Stack {
            is_overwritten: false,
            weights: x[weights].clone(),
            gradients: x[gradients].clone(),
            momentum: x[momentum].clone(),
            rounded_weights: Some(as_bf16(&x[weights])?.to_device(x[weights].device())?),
            rate_factor: 1.0 + index as f64,
        })
    };
    let stacks = NAMES.into_iter().take(count).enumerate().map(stack).collect::<Result<Vec<_>>>()?;
    let round_products = x["compute_type"].dtype() == DType::BF16;
    Muon { stacks: &stacks, squares: &x["squares"], lr: 0.3, weight_decay: 0.5, clip, round_products }.run(kernels)?;

    // The bf16 copy must be exactly the new weights, rounded.
    let mut wrong = Vec::new();
    for Stack { weights, rounded_weights, .. } in &stacks {
        let rounded = rounded_weights.as_ref().map_or_else(|| as_bf16(weights), backend::download)?;
        wrong.push(rounded.ne(&as_bf16(weights)?)?.to_dtype(DType::F32)?.sum_all()?);
    }
    backend::assign(&x["rounding_error"], &Tensor::stack(&wrong, 0)?.sum_all()?)
}
