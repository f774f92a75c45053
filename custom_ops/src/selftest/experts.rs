//! The router, and the experts' products, activation and sum.

use candle_core::{Device, Tensor};

use super::case::Role::{Constant, Input, Output, Parameter, Updated};
use super::case::{Buffers, Case, Role, Slot};
use crate::backend::{assign, empty_rows};
use crate::kernels::experts::ExpertRows::{Gathered, Sorted};
use crate::kernels::experts::{Combine, ExpertRows, GroupedGradient, GroupedProduct, WeightedSwiglu};
use crate::kernels::router::{RoutedGradients, Router, Routing};
use crate::kernels::{Scaled, wide};

pub(super) fn cases() -> Vec<Case> {
    let edges = || Picks::of_counts(&[1, 63, 0, 64, 65, 129, 0]);
    let spread = || Picks::spread(70, 5, 3);
    vec![
        router(75, 8, 2, Scores::Random, true).repeated(),
        router(33, 70, 5, Scores::Random, false).misaligned(),
        router(1, 256, 8, Scores::Random, true),
        router(32, 40, 40, Scores::Random, false),
        router(40, 1024, 10, Scores::Random, true),
        router(33_000, 3, 1, Scores::Tied, false),
        router(70, 64, 8, Scores::Tied, true),
        router(65, 6, 3, Scores::Zeros, true),
        router(50, 9, 2, Scores::FarApart, false),
        experts("counts at the tiles' edges", edges(), 64, 64, false),
        experts("counts at the tiles' edges", edges(), 72, 136, true),
        experts("counts at the tiles' edges", edges(), 21, 13, true).misaligned(),
        experts("all tokens on one", Picks::of_counts(&[0, 0, 300, 0]), 40, 24, false),
        experts("three picks", spread(), 264, 272, false),
        experts("three picks", spread(), 16, 8, true).repeated(),
        // On Hopper: several tiles for each block, in each of the six products.
        experts("many tiles", Picks::spread(150, 150, 3), 264, 40, true),
        experts("long sums", Picks::of_counts(&[700, 257, 0, 255]), 392, 200, false),
        experts("all active", Picks::spread(9, 11, 11), 32, 20, false),
        experts("many", Picks::spread(100, 300, 2), 16, 8, false),
        experts("one token", Picks::spread(1, 6, 2), 1040, 24, false),
        experts("one token", Picks::spread(1, 6, 2), 19, 7, true).misaligned(),
        experts("a decoding step", Picks { is_step: true, ..Picks::spread(5, 4, 2) }, 48, 72, true),
        narrow(edges(), 136, 4),
        narrow(edges(), 4, 136),
        narrow(spread(), 1, 1),
        narrow(spread(), 2056, 8),
        narrow(spread(), 3, 21).misaligned(),
        shared(75, 520),
        shared(3, 13).misaligned(),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scores {
    Random,
    /// A few values, each many times.
    Tied,
    /// Of both signs.
    Zeros,
    /// Past where `exp` overflows in f32.
    FarApart,
}

/// With a shared expert and a balance loss if it does not renormalise, or has eight experts.
fn router(tokens: usize, experts: usize, active: usize, scores: Scores, renormalize: bool) -> Case {
    let has_extras = !renormalize || experts == 8;
    let columns = if has_extras { (experts + 1).next_multiple_of(8) } else { experts };
    let picks = tokens * active;
    // Where scores are equal, the choice has no derivative.
    let is_smooth = scores == Scores::Random;
    let logits = Slot::activation("logits", if is_smooth { Input } else { Constant }, tokens, columns);
    let slots = [
        Some(logits.map(move |x| match scores {
            Scores::Random => x,
            Scores::Tied => x.round(),
            Scores::Zeros => 0.0 * x,
            Scores::FarApart => 100.0 + x - 200.0 * f64::from(x < -1.0),
        })),
        (!is_smooth).then(|| Slot::activation("d_logits", Updated, tokens, columns)),
        Some(Slot::wide("row_weights", Output, &[picks])),
        Some(Slot::wide("indices", Updated, &[3 * picks + experts + 1])),
        Some(Slot::wide("load", Updated, &[experts])),
        Some(Slot::wide("probability", if has_extras { Output } else { Updated }, &[experts])),
        has_extras.then(|| Slot::wide("shared_weights", Output, &[tokens])),
    ];
    let divided = if renormalize { ", renormalised" } else { "" };
    Case::new(format!("router: {tokens} x {active} of {experts}, {scores:?}{divided}"), slots, move |kernels, x| {
        let logits = &x["logits"].to_dtype(wide(x["logits"].dtype()))?;
        let op = Router { logits, experts, active, renormalize, has_shared: has_extras };
        let routed = op.forward(kernels)?;
        // Their sines, so that no wrong index is a small error.
        let sines = routed.routing.indices()?.into_iter().map(|index| f64::from(index).sin());
        assign(&x["indices"], &Tensor::from_iter(sines, &Device::Cpu)?)?;
        assign(&x["row_weights"], &routed.routing.row_weights)?;
        assign(&x["load"], &routed.load)?;
        assign(&x["probability"], &routed.probability)?;
        routed.shared_weights.map_or(Ok(()), |weights| assign(&x["shared_weights"], &weights))?;
        let in_parts = |whole: &Tensor| Tensor::stack(&[(whole * 0.25)?, (whole * 0.75)?], 1)?.contiguous();
        let shared = x.get_gradient("shared_weights").map(in_parts).transpose()?;
        let half = x.get_gradient("probability").map(|whole| whole * 0.5).transpose()?;
        let grads = RoutedGradients {
            row_weights: &in_parts(x.gradient("row_weights"))?,
            shared_weights: shared.as_ref(),
            probability: half.as_ref().map(|tensor| Scaled { factor: 2.0, tensor }),
        };
        op.backward(kernels, &routed.routing, &grads, x.get("d_logits").unwrap_or_else(|| x.gradient("logits")))
    })
}

/// A choice of experts for each token.
struct Picks {
    experts: usize,
    active: usize,
    chosen: Vec<u32>,
    is_step: bool,
}

impl Picks {
    /// One for each token, shuffled, so that each expert gets its count.
    fn of_counts(counts: &[usize]) -> Self {
        let sorted: Vec<u32> = (0..).zip(counts).flat_map(|(expert, &count)| vec![expert; count]).collect();
        let chosen = (0..sorted.len()).map(|token| sorted[token * 101 % sorted.len()]).collect();
        Self { experts: counts.len(), active: 1, chosen, is_step: false }
    }

    fn spread(tokens: usize, experts: usize, active: usize) -> Self {
        let of_token = |token: usize| (0..active).map(move |pick| ((token * token + experts - pick) % experts) as u32);
        Self { experts, active, chosen: (0..tokens).flat_map(of_token).collect(), is_step: false }
    }

    fn tokens(&self) -> usize {
        self.chosen.len() / self.active
    }

    fn weights(&self, role: Role) -> Slot {
        Slot::wide("weights", role, &[self.tokens(), self.active])
    }

    /// Exact in bf16, and scaled so that a product's values are near 1.
    fn matrices(&self, name: &'static str, outputs: usize, inputs: usize) -> Slot {
        let step = 1.0 / (32 * inputs.isqrt().next_power_of_two()) as f64;
        Slot::wide(name, Parameter, &[self.experts, outputs, inputs]).map(move |x| (32.0 * x).round() * step)
    }

    fn product<'a>(&self, routing: &'a Routing, x: ExpertRows<'a>, w: &'a Tensor) -> GroupedProduct<'a> {
        let is_step = self.is_step;
        GroupedProduct { routing, x, w, transposed: false, alpha: 1.0, plus: None, round_operands: false, is_step }
    }
}

/// The whole layer, forward and backward. `with_terms` turns on all that can be added on the way.
fn experts(what: &str, picks: Picks, width: usize, hidden: usize, with_terms: bool) -> Case {
    const SCALE: f64 = 0.5;
    let tokens = picks.tokens();
    let rows = picks.chosen.len();
    let term = |name, rows, columns| with_terms.then(|| Slot::activation(name, Constant, rows, columns));
    let slots = [
        Some(Slot::activation("x", Input, tokens, width)),
        Some(picks.weights(Input)),
        Some(picks.matrices("gate_up", 2 * hidden, width)),
        Some(picks.matrices("down", width, hidden)),
        Some(Slot::activation("projected", Updated, rows, 2 * hidden)),
        Some(Slot::activation("activated", if with_terms { Output } else { Updated }, rows, hidden)),
        Some(Slot::activation("activated_again", Updated, rows, hidden)),
        Some(Slot::activation("d_projected", Updated, rows, 2 * hidden)),
        Some(Slot::activation("y", Updated, rows, width)),
        Some(Slot::wide("written_gate_up", Updated, &[picks.experts, 2 * hidden, width]).map(|_| f64::NAN)),
        Some(Slot::wide("written_down", Updated, &[picks.experts, width, hidden]).map(|_| f64::NAN)),
        Some(Slot::wide("squares", Updated, &[2])),
        Some(Slot::activation("out", Output, tokens, width)),
        term("to_projected", rows, 2 * hidden),
        term("shared", tokens, width),
        term("residual", tokens, width),
    ];
    let terms = if with_terms { ", with terms" } else { "" };
    Case::new(format!("experts: {what}, {width} x {hidden}{terms}"), slots, move |kernels, x| {
        let dtype = x["x"].dtype();
        let routing = &Routing::of_choices(picks.experts, &picks.chosen, &x["weights"])?;
        let gate_up = &x["gate_up"].to_dtype(dtype)?;
        let down = &x["down"].to_dtype(dtype)?;
        let up = GroupedProduct { plus: x.get("to_projected"), ..picks.product(routing, Gathered(&x["x"]), gate_up) };
        up.swiglu(kernels, Some(&x["projected"]), &x["activated"])?;
        if picks.is_step {
            up.swiglu(kernels, None, &x["activated"])?;
        }
        picks.product(routing, Sorted(&x["activated"]), down).run(kernels, &x["y"])?;
        let plus = x.get("residual").map(|tensor| Scaled { factor: 0.75, tensor });
        Combine { routing, rows: &x["y"], shared: x.get("shared"), scale: SCALE, plus }.run(kernels, &x["out"])?;

        let d_out = Gathered(x.gradient("out"));
        let d_projected = Sorted(&x["d_projected"]);
        let plus = x.get_gradient("activated");
        let back = GroupedProduct { transposed: true, alpha: SCALE, plus, ..picks.product(routing, d_out, down) };
        let parts = back.swiglu_backward(kernels, &x["projected"], &x["d_projected"], &x["activated_again"])?;
        assign(x.gradient("weights"), &routing.by_pick(&parts.sum(1)?)?)?;
        let of_down = gradient(routing, d_out, Sorted(&x["activated_again"]), SCALE);
        of_down.add_to(kernels, x.gradient("down"))?;
        of_down.write(kernels, &x["written_down"], &x["squares"].narrow(0, 0, 1)?)?;
        let of_gate_up = gradient(routing, d_projected, Gathered(&x["x"]), 1.0);
        of_gate_up.add_to(kernels, x.gradient("gate_up"))?;
        of_gate_up.write(kernels, &x["written_gate_up"], &x["squares"].narrow(0, 1, 1)?)?;
        let rows = &empty_rows(rows, width, dtype, x["x"].device())?;
        GroupedProduct { transposed: true, ..picks.product(routing, d_projected, gate_up) }.run(kernels, rows)?;
        Combine { routing, rows, shared: None, scale: 1.0, plus: None }.run(kernels, x.gradient("x"))
    })
}

fn gradient<'a>(routing: &'a Routing, dy: ExpertRows<'a>, x: ExpertRows<'a>, alpha: f64) -> GroupedGradient<'a> {
    GroupedGradient { routing, dy, x, alpha, round_operands: false }
}

/// The products of an adapter, one of whose sides is its rank.
fn narrow(picks: Picks, outputs: usize, inputs: usize) -> Case {
    const ALPHA: f64 = 1.5;
    let rows = picks.chosen.len();
    let slots = [
        Slot::activation("x", Input, rows, inputs),
        picks.weights(Constant),
        picks.matrices("w", outputs, inputs),
        Slot::activation("plus", Constant, rows, outputs),
        Slot::activation("y", Output, rows, outputs),
        Slot::activation("without_plus", Updated, rows, outputs).map(|_| f64::NAN),
    ];
    Case::new(format!("experts: a product of {outputs} x {inputs}"), slots, move |kernels, x| {
        let routing = &Routing::of_choices(picks.experts, &picks.chosen, &x["weights"])?;
        let w = &x["w"].to_dtype(x["x"].dtype())?;
        let forward = GroupedProduct { alpha: ALPHA, ..picks.product(routing, Sorted(&x["x"]), w) };
        GroupedProduct { plus: Some(&x["plus"]), ..forward }.run(kernels, &x["y"])?;
        forward.run(kernels, &x["without_plus"])?;
        let dy = Sorted(x.gradient("y"));
        GroupedProduct { x: dy, transposed: true, ..forward }.run(kernels, x.gradient("x"))?;
        gradient(routing, dy, forward.x, ALPHA).add_to(kernels, x.gradient("w"))
    })
}

fn shared(tokens: usize, hidden: usize) -> Case {
    let slots = [
        Slot::activation("projected", Input, tokens, 2 * hidden),
        Slot::wide("weights", Input, &[tokens]),
        Slot::activation("activated", Output, tokens, hidden),
        Slot::activation("activated_again", Updated, tokens, hidden),
    ];
    Case::new(format!("experts: the shared one's activation, {tokens} x {hidden}"), slots, |kernels, x: &Buffers| {
        let op = WeightedSwiglu { projected: &x["projected"], weights: &x["weights"] };
        op.forward(kernels, &x["activated"])?;
        let parts = op.backward(kernels, x.gradient("activated"), x.gradient("projected"), &x["activated_again"])?;
        assign(x.gradient("weights"), &parts.sum(1)?)
    })
}
