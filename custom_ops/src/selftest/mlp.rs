//! An MLP's products with SwiGLU in their epilogue.

use super::case::Role::{Constant, Output};
use super::case::{Case, Slot};
use crate::backend::{assign, empty_rows};
use crate::kernels::gemm::Gemm;
use crate::kernels::norm::Norm;
use crate::kernels::{Scaled, mlp};

/// The first five are large enough for the one kernel on Hopper, as `tests/ops/product_cuda.rs` checks.
pub(super) fn cases() -> Vec<Case> {
    vec![
        swiglu([520, 328, 24], Inputs::Plain).repeated(),
        swiglu([1030, 712, 136], Inputs::WithTerms),
        swiglu([4500, 776, 8], Inputs::Plain),
        swiglu([520, 328, 24], Inputs::ExtremeGates),
        swiglu([520, 328, 24], Inputs::OddGradient),
        swiglu([75, 40, 64], Inputs::WithTerms),
        swiglu([9, 13, 21], Inputs::Plain).misaligned(),
        normed_swiglu([4100, 328, 24]),
        normed_swiglu([4040, 504, 264]),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Inputs {
    Plain,
    /// Something is added to each product, as by an adapter.
    WithTerms,
    /// Gates of zero, tiny ones, and ones so far below zero that their exponential overflows.
    ExtremeGates,
    /// The backward product sums over a length that the one kernel does not take.
    OddGradient,
}

fn swiglu([tokens, hidden, width]: [usize; 3], inputs: Inputs) -> Case {
    let weight =
        |name, rows, columns| Slot::activation(name, Constant, rows, columns).map(move |x| x / (width as f64).sqrt());
    let with_terms = inputs == Inputs::WithTerms;
    let term = |name, columns| with_terms.then(|| Slot::activation(name, Constant, tokens, columns));
    let gate_up = weight("gate_up", 2 * hidden, width).shaped(move |values| {
        let gates = values.chunks_mut(width).take(if inputs == Inputs::ExtremeGates { hidden } else { 0 });
        for (number, row) in gates.enumerate() {
            let factor = if number == 0 { 100.0 } else { [0.0, 1e-25, 1e-9, 1.0][number % 4] };
            row.iter_mut().for_each(|value| *value *= factor);
        }
    });
    let outputs = width + usize::from(inputs == Inputs::OddGradient);
    let slots = [
        Some(Slot::activation("x", Constant, tokens, width)),
        Some(Slot::activation("dy", Constant, tokens, outputs)),
        Some(gate_up),
        Some(weight("down", outputs, hidden)),
        Some(Slot::activation("activated", Output, tokens, hidden)),
        Some(Slot::activation("activated_again", Output, tokens, hidden)),
        // Apart, since one huge gate would hide the other's errors.
        Some(Slot::activation("d_gate", Output, tokens, hidden)),
        Some(Slot::activation("d_up", Output, tokens, hidden)),
        term("to_projected", 2 * hidden),
        term("to_gradient", hidden),
    ];
    Case::new(format!("mlp: {tokens} x {hidden} x {width}, {inputs:?}"), slots, move |kernels, x| {
        let alpha = if with_terms { 0.7 } else { 1.0 };
        let product = |a, b, term| {
            let plus = x.get(term).map(|tensor| Scaled { factor: 0.5, tensor });
            Gemm { a, b, alpha, plus, round_operands: false }
        };
        let gate_up = x["gate_up"].t()?;
        let kept = mlp::swiglu(kernels, &product(&x["x"], &gate_up, "to_projected"), &x["activated"])?;
        let d_projected = empty_rows(tokens, 2 * hidden, gate_up.dtype(), gate_up.device())?;
        let again = mlp::swiglu_backward(kernels, &product(&x["dy"], &x["down"], "to_gradient"), &kept, &d_projected)?;
        assign(&x["activated_again"], &again)?;
        assign(&x["d_gate"], &d_projected.narrow(1, 0, hidden)?)?;
        assign(&x["d_up"], &d_projected.narrow(1, hidden, hidden)?)
    })
}

/// Where the op declines, its caller runs the norm and then the product.
fn normed_swiglu([tokens, hidden, width]: [usize; 3]) -> Case {
    let sizes = move |values: &mut [f64]| {
        let rows = values.chunks_mut(width).zip([1.0, 300.0, 0.0, 1e-3].into_iter().cycle());
        rows.for_each(|(row, size)| row.iter_mut().for_each(|value| *value *= size));
    };
    let slots = [
        Slot::activation("x", Constant, tokens, width).shaped(sizes),
        Slot::wide("weight", Constant, &[width]).map(|x| 1.0 + 0.5 * x),
        Slot::activation("gate_up", Constant, 2 * hidden, width).map(move |x| x / (width as f64).sqrt()),
        Slot::activation("gate", Output, tokens, hidden),
        Slot::activation("activated", Output, tokens, hidden),
    ];
    Case::new(format!("mlp: {tokens} x {hidden} x {width}, normed"), slots, move |kernels, x| {
        let norm = Norm { x: &x["x"], weight: &x["weight"], eps: 1e-6, scale: 0.7, gate: None };
        let gate = match mlp::normed_swiglu(kernels, &norm, &x["gate_up"])? {
            Some(mlp::Kept::Gate { gate, activated }) => assign(&x["activated"], &activated).map(|()| gate)?,
            _ => {
                let a = &empty_rows(tokens, width, norm.x.dtype(), norm.x.device())?;
                norm.forward(kernels, None, a)?;
                let product = Gemm { a, b: &x["gate_up"].t()?, alpha: 1.0, plus: None, round_operands: false };
                let (mlp::Kept::Projection(kept) | mlp::Kept::Gate { gate: kept, .. }) =
                    mlp::swiglu(kernels, &product, &x["activated"])?;
                kept.narrow(1, 0, hidden)?
            }
        };
        assign(&x["gate"], &gate)
    })
}
