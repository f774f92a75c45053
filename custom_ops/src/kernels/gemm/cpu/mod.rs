//! Large products, as blocks that fit a core's cache.
//!
//! A task owns a block of the output and packs its own operands, so threads share nothing and never wait for each
//! other. The inner index is cut by its length alone, which keeps the bits the same for any number of threads.

mod pack;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::Gemm;
use crate::backend::cpu::{Bf16Unit, Matrix, Operand, Product, Scratch, nth, parallel, rows, threads_for, vectorized};
use crate::kernels::Scaled;
use crate::kernels::check::has_contiguous_rows;
use pack::{Format, Packer};
pub(super) use step::step;

/// The most rows in a task: packing B is then under 1% of its time.
const ROWS: usize = 1024;

/// A block of the whole product, or all of it.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Block<'a> {
    pub a: Operand<'a>,
    pub b: Operand<'a>,
    pub alpha: f32,
    pub plus: Option<(f32, Matrix<'a>)>,
    pub out: Matrix<'a>,
}

pub(super) fn run(op: &Gemm, out: &Tensor) -> Result<()> {
    multiply(op, op.round_operands.then(Bf16Unit::current).flatten(), out)
}

fn multiply(op: &Gemm, bf16: Option<Bf16Unit>, out: &Tensor) -> Result<()> {
    let (a_transposed, b_transposed) = (op.a.t()?, op.b.t()?);
    let operand = |tensor, transposed| -> Result<Operand> {
        Ok(if has_contiguous_rows(tensor) { Matrix::of(tensor)?.into() } else { Matrix::of(transposed)?.t() })
    };
    let whole = Block {
        a: operand(op.a, &a_transposed)?,
        b: operand(op.b, &b_transposed)?,
        alpha: op.alpha as f32,
        plus: op.plus.map(Scaled::on_cpu).transpose()?,
        out: Matrix::of(out)?,
    };
    let ((rows, depth), columns) = (whole.a.shape(), whole.out.width());
    // With few rows the time goes to reading B.
    let work = (rows.max(8) * columns).saturating_mul(depth);

    let (height, width) = task_shape(rows, columns, Format(bf16), threads_for(work));
    let across = columns.div_ceil(width);
    parallel(rows.div_ceil(height) * across, work, &|task, scratch| {
        let block = whole.part(nth(task / across, height, rows), nth(task % across, width, columns));
        let is_thin = rows < 4 && !block.a.transposed && block.b.transposed && bf16.is_none();
        if is_thin { block.by_dots() } else { block.by_panels(Format(bf16), scratch) }
    });
    Ok(())
}

/// The largest blocks that share out evenly between the threads, or are so many that it does not matter.
fn task_shape(rows: usize, columns: usize, format: Format, threads: usize) -> (usize, usize) {
    let (tile_rows, tile) = format.tile();
    let (mut down, mut across) = (rows.div_ceil(ROWS), columns.div_ceil(format.task_columns()));
    loop {
        let height = rows.div_ceil(down).next_multiple_of(tile_rows);
        let width = columns.div_ceil(across).next_multiple_of(tile);
        let tasks = rows.div_ceil(height) * columns.div_ceil(width);
        let is_even = tasks.next_multiple_of(threads) * 8 <= tasks * 9;
        match (height > tile_rows.max(24), width > tile) {
            (true, can_narrow) if !is_even && (height > width || !can_narrow) => down += 1,
            (_, true) if !is_even => across += 1,
            _ => return (height, width),
        }
    }
}

impl Block<'_> {
    /// On this thread, for a kernel that cuts its own blocks.
    pub fn run(self, round_operands: bool, scratch: &Scratch) {
        self.by_panels(Format(round_operands.then(Bf16Unit::current).flatten()), scratch);
    }

    fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let depth = self.a.shape().1;
        Self {
            a: self.a.block(rows.clone(), 0..depth),
            b: self.b.block(0..depth, columns.clone()),
            plus: self.plus.map(|(factor, plus)| (factor, plus.rows(rows.clone()).columns(columns.clone()))),
            out: self.out.rows(rows).columns(columns),
            ..self
        }
    }

    /// The terms of the inner indices `inner`, added to those of the earlier ones.
    fn slab(self, inner: Range<usize>) -> Self {
        Self {
            a: self.a.block(0..self.out.height(), inner.clone()),
            plus: if inner.start == 0 { self.plus } else { Some((1.0, self.out)) },
            b: self.b.block(inner, 0..self.out.width()),
            ..self
        }
    }

    /// A few rows against a weight as it is stored, which would take longer to pack than to use.
    fn by_dots(self) {
        vectorized!(|simd| for column in 0..self.out.width() {
            for row in 0..self.out.height() {
                let sum = self.alpha * rows::dot(simd, self.a.stored.row(row), self.b.stored.row(column));
                let term = self.plus.map_or(0.0, |(factor, plus)| factor * plus.at(row, column).get());
                self.out.at(row, column).set(sum + term);
            }
        });
    }

    fn by_panels(self, format: Format, scratch: &Scratch) {
        let ((rows, depth), columns) = (self.a.shape(), self.out.width());
        let slab_depth = format.slab_depth(depth);
        let packer = Packer::new(format, self.a.transposed, columns, slab_depth, scratch);
        let bands = rows.div_ceil(packer.band());
        // Counted through the slabs, so that the last band of one can fetch the first of the next.
        let band = |index| {
            self.slab(nth(index / bands, slab_depth, depth)).part(nth(index % bands, packer.band(), rows), 0..columns)
        };
        for first in (0..depth.div_ceil(slab_depth) * bands).step_by(bands) {
            let b = packer.pack_b(band(first).b);
            for index in first..first + bands {
                let (part, ahead) = (band(index), [band(index + 1).a.stored]);
                let product = Product::of_packed(packer.pack_a(part.a), b).times(part.alpha).plus(part.plus);
                format.multiply(&product.fetching(&ahead), part.out);
            }
        }
    }
}
