//! A few rows of the weight at a time are expanded into the cache, and multiplied there. The bits are those of
//! `Gemm::step` on the whole expanded weight.

use candle_core::{Result, Tensor};

use super::Step;
use crate::backend::cpu::{DOT_STREAMS, Matrix, dots, parallel, threads_for};
use crate::kernels::Scaled;
use crate::kernels::quantised::cpu::with_stored_rows;

/// Enough to even out a thread that starts late.
const TASKS_A_THREAD: usize = 4;

pub(super) fn run(op: &Step, out: &Tensor) -> Result<()> {
    let x = Matrix::of(op.x)?;
    let out = Matrix::of(out)?;
    let plus = op.plus.map(Scaled::on_cpu).transpose()?;
    // Expanding a value takes longer than eight multiply-adds.
    let work = (x.height().max(8) * out.width()).saturating_mul(x.width());
    let share = out.width().div_ceil(threads_for(work) * TASKS_A_THREAD).next_multiple_of(DOT_STREAMS).max(1);
    with_stored_rows(&op.weight, x.width(), |weight| {
        parallel(out.width().div_ceil(share), work, &|task, scratch| {
            let room = scratch.matrix(DOT_STREAMS, x.width());
            let end = out.width().min((task + 1) * share);
            for first in (task * share..end).step_by(DOT_STREAMS) {
                let own = first..end.min(first + DOT_STREAMS);
                let expanded = room.rows(0..own.len());
                own.clone().for_each(|row| weight.expand(row, expanded.row(row - first)));
                let plus = plus.map(|(factor, plus)| (factor, plus.columns(own.clone())));
                dots(x, expanded, op.alpha as f32, plus, out.columns(own));
            }
        });
    })
}
