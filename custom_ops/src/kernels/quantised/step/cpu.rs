//! The weight's values are expanded in registers, or for the trellis a few rows at a time in the cache. The bits are those
//! of `Gemm::step` on the whole expanded weight.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::Step;
use crate::backend::cpu::{DOT_STREAMS, DotRows, Matrix, dots, for_dot_shares};
use crate::kernels::Scaled;
use crate::kernels::quantised::cpu::{StoredRows, with_stored_rows};

pub(super) fn run(op: &Step, out: &Tensor) -> Result<()> {
    let x = Matrix::of(op.x)?;
    let out = Matrix::of(out)?;
    let plus = op.plus.map(Scaled::on_cpu).transpose()?;
    let plus_of = |own: &Range<usize>| plus.map(|(factor, plus)| (factor, plus.columns(own.clone())));
    let alpha = op.alpha as f32;
    with_stored_rows(&op.weight, x.width(), |weight| {
        for_dot_shares(x, out.width(), &|own, scratch| match weight {
            StoredRows::Q8(rows) => dots(x, rows.part(own.clone()), alpha, plus_of(&own), out.columns(own)),
            StoredRows::Q4(rows) => dots(x, rows.part(own.clone()), alpha, plus_of(&own), out.columns(own)),
            StoredRows::Trellis(rows) => {
                let room = scratch.matrix(DOT_STREAMS, x.width());
                for first in own.clone().step_by(DOT_STREAMS) {
                    let few = first..own.end.min(first + DOT_STREAMS);
                    let expanded = room.rows(0..few.len());
                    few.clone().for_each(|row| rows.expand(row, expanded.row(row - first)));
                    dots(x, expanded, alpha, plus_of(&few), out.columns(few));
                }
            }
        });
    })
}
