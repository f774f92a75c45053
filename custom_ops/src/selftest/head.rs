//! The head's product with its loss, and the two products that take the gradient back.

use super::case::Role::{Constant, Output};
use super::case::{Case, Slot};
use super::glue::token_ids;
use crate::backend::empty_rows;
use crate::kernels::cross_entropy::{HeadLoss, LossGradient};
use crate::kernels::gemm::Gemm;

/// All but the last take the product kernel on Hopper, as `tests/ops/product_cuda.rs` checks.
pub(super) fn cases() -> Vec<Case> {
    vec![
        head([300, 8200, 40], Logits::Usual, 0.0).repeated(),
        head([1030, 2056, 136], Logits::Usual, 0.01),
        head([300, 4104, 16], Logits::FarApart, 1e-3),
        head([300, 4104, 16], Logits::FarApart, 0.05),
        head([9, 37, 21], Logits::Usual, 0.01).misaligned(),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Logits {
    Usual,
    /// Small integers times eight, which bf16 holds exactly. The losses lie on both sides of the end of the exponentials' range, and
    /// some rows lie so far below zero that a large z-loss turns their gradient round.
    FarApart,
}

fn head([tokens, vocabulary, width]: [usize; 3], logits: Logits, z_loss: f64) -> Case {
    let mut hidden = Slot::activation("hidden", Constant, tokens, width);
    let mut table = Slot::activation("table", Constant, vocabulary, width);
    if logits == Logits::FarApart {
        hidden = hidden.map(|x| 8.0 * x.round());
        table = table.map(f64::round).shaped(move |values| values.chunks_mut(width).for_each(|row| row[0] = 12.0));
    } else {
        table = table.map(move |x| x / (width as f64).sqrt());
    }
    let slots = [
        hidden,
        table,
        Slot::wide("losses", Output, &[tokens]),
        Slot::activation("d_hidden", Output, tokens, width),
        Slot::wide("d_table", Output, &[vocabulary, width]),
    ];
    let name = format!("head: {tokens} x {vocabulary} x {width}, {logits:?}, z-loss {z_loss}");
    Case::new(name, slots, move |kernels, x| {
        let targets = &token_ids(tokens + 2, vocabulary);
        let (hidden, table) = (&x["hidden"], &x["table"]);
        let gradient = LossGradient { scale: 1e-3, z_loss };
        let d_logits = &empty_rows(tokens, vocabulary, hidden.dtype(), hidden.device())?;
        let op = HeadLoss { hidden, table, vocabulary, round_operands: false, targets, first: 2, gradient };
        let factors = op.run(kernels, d_logits, &x["losses"])?;
        let product = |a, b| Gemm { a, b, alpha: 1.0, plus: None, round_operands: false };
        let (transposed, scaled) = (d_logits.t()?, factors.times(hidden)?);
        product(&transposed, &scaled).run(kernels, &x["d_table"])?;
        product(d_logits, table).run(kernels, &x["d_hidden"])?;
        factors.apply(&x["d_hidden"])
    })
}
