//! LoRA's thin products. Each case has the spans of a projection's B matrices, and the one of its A matrices.

use std::ops::Range;

use candle_core::Result;

use super::case::Role::{Constant, Output, Updated};
use super::case::{Buffers, Case, Slot};
use crate::kernels::Scaled;
use crate::kernels::copies::{Copies, ScaledCopy};
use crate::kernels::thin::{GradientQueue, Sides, Span, Thin};

/// For each span, its columns and which adapter it belongs to.
type Layout = &'static [(Range<usize>, usize)];

const WHOLE: Layout = &[(0..1096, 0)];
/// With gaps, edges off the grid of eight columns, and an adapter in two places.
const RAGGED: Layout = &[(0..40, 0), (40..620, 1), (632..645, 0), (645..657, 2)];

pub(super) fn cases() -> Vec<Case> {
    vec![
        thin(1, 64, RAGGED, 4),
        thin(17, 24, RAGGED, 20),
        thin(530, 2312, WHOLE, 16),
        thin(2081, 40, RAGGED, 32),
        thin(33, 37, RAGGED, 3),
        thin(33, 64, WHOLE, 8).misaligned(),
        many_gradients(),
        copies(16),
        copies(3).misaligned(),
    ]
}

fn thin(tokens: usize, inputs: usize, layout: Layout, rank: usize) -> Case {
    let outputs = layout[layout.len() - 1].0.end.next_multiple_of(8);
    let ranks = layout.iter().map(|(_, adapter)| (adapter + 1) * rank).max().unwrap_or(0);
    let activation = |name, role, columns| Slot::activation(name, role, tokens, columns);
    let slots = [
        activation("x A'", Output, ranks),
        activation("n B'", Output, outputs),
        activation("dy B", Output, ranks),
        activation("n A", Output, inputs),
        activation("dy B at once", Output, ranks),
        activation("x A' again", Output, ranks),
        Slot::wide("dA", Updated, &[ranks, inputs]),
        Slot::wide("dB", Updated, &[outputs, rank]),
        Slot::wide("dB at once", Updated, &[outputs, rank]),
        activation("x", Constant, inputs),
        activation("dy", Constant, outputs),
        activation("n", Constant, ranks),
        Slot::activation("A", Constant, ranks, inputs),
        Slot::activation("B", Constant, outputs, rank),
    ];
    let of_b = move |x: &Buffers, gradient: &str| -> Result<Vec<Span>> {
        let span = |(columns, adapter): &(Range<usize>, usize)| {
            let rows = |name| x[name].narrow(0, columns.start, columns.len());
            Ok(Span {
                columns: columns.clone(),
                ranks: adapter * rank..(adapter + 1) * rank,
                matrix: rows("B")?,
                gradient: (*adapter != 2).then(|| rows(gradient)).transpose()?,
                scale: 0.5 + *adapter as f64,
            })
        };
        layout.iter().map(span).collect()
    };
    let name = format!("thin: {tokens} tokens, {inputs} inputs, {} spans of rank {rank}", layout.len());
    Case::new(name, slots, move |kernels, x| {
        let thin = Thin { kernels, round_operands: false, is_step: false };
        let a = &[Span {
            columns: 0..inputs,
            ranks: 0..ranks,
            matrix: x["A"].t()?,
            gradient: Some(x["dA"].t()?),
            scale: 1.0,
        }];
        let b = &of_b(x, "dB")?;
        thin.narrow(&x["x"], a, &x["x A'"], Some(&x["x A' again"]))?;
        thin.widen(&x["n"], b, (tokens % 2 == 1).then_some(Scaled { factor: 0.7, tensor: &x["dy"] }), &x["n B'"])?;
        thin.narrow(&x["dy"], b, &x["dy B"], None)?;
        thin.widen(&x["n"], a, None, &x["n A"])?;
        let of_outputs = Sides { wide: &x["dy"], narrow: &x["n"], spans: b };
        thin.add_gradients(&[Sides { wide: &x["x"], narrow: &x["n"], spans: a }, of_outputs])?;
        thin.narrow_and_add_gradients(Sides { spans: &of_b(x, "dB at once")?, ..of_outputs }, &x["dy B at once"])
    })
}

/// More projections than one launch takes, and among them one whose ranks it does not take.
fn many_gradients() -> Case {
    const PROJECTIONS: usize = 19;
    let slots = [
        Slot::wide("dB", Updated, &[PROJECTIONS * 40, 8]),
        Slot::activation("dy", Constant, 70, PROJECTIONS * 40),
        Slot::activation("n", Constant, 70, PROJECTIONS * 8),
        Slot::activation("B", Constant, 40, 8),
    ];
    Case::new(format!("thin: the gradients of {PROJECTIONS} projections"), slots, |kernels, x| {
        let thin = Thin { kernels, round_operands: false, is_step: false };
        let queue = GradientQueue::default();
        for index in 0..PROJECTIONS {
            let ranks = if index == 5 { 6 } else { 8 };
            let gradient = Some(x["dB"].narrow(0, 40 * index, 40)?.narrow(1, 0, ranks)?);
            let span =
                Span { columns: 0..40, ranks: 0..ranks, matrix: x["B"].narrow(1, 0, ranks)?, gradient, scale: 0.5 };
            queue.add(thin, &x["dy"].narrow(1, 40 * index, 40)?, &x["n"].narrow(1, 8 * index, 8)?, vec![span])?;
        }
        queue.flush(thin)
    })
}

/// A and B go to their places beside a matrix, which must stay as it is.
fn copies(rank: usize) -> Case {
    const OUTPUTS: usize = 2200;
    const INPUTS: usize = 72;
    let slots = [
        Slot::activation("joined", Updated, OUTPUTS + rank, INPUTS + rank),
        Slot::activation("A", Constant, rank, INPUTS),
        Slot::activation("B", Constant, OUTPUTS, rank),
    ];
    Case::new(format!("thin: copies of rank {rank}"), slots, move |kernels, x| {
        let below = x["joined"].narrow(0, OUTPUTS, rank)?.narrow(1, 0, INPUTS)?;
        let beside = x["joined"].narrow(0, 0, OUTPUTS)?.narrow(1, INPUTS, rank)?;
        let a = ScaledCopy { from: x["A"].clone(), factor: 1.0, to: below };
        Copies::new(vec![a, ScaledCopy { from: x["B"].clone(), factor: 1.5, to: beside }])?.run(kernels)
    })
}
