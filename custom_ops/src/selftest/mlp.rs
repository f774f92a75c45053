//! An MLP's products with SwiGLU in their epilogue.

use super::case::Role::{Constant, Output};
use super::case::{Case, Slot};
use crate::backend::{assign, empty_rows};
use crate::kernels::gemm::Gemm;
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
