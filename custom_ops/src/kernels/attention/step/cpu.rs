//! A step of attention on the CPU.
//!
//! A task is a block of one sequence's keys, with all the heads: it fetches the cache in the order of its memory, and a
//! single sequence fills every thread. Each block has a softmax of its own, and these are then merged in order.

use std::cell::Cell;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use super::KvCache;
use crate::backend::cpu::rows::{self, head};
use crate::backend::cpu::{DOT_STREAMS, Lanes, Matrix, Product, Scratch, dots, fetch_row, parallel, vectorized};
use crate::backend::empty;
use crate::kernels::Steps;
use crate::kernels::attention::{Attention, Heads};

const BLOCK: usize = 64;
/// The keys between two rounds of prefetching. More would ask for more lines than a core can have under way.
const BAND: usize = DOT_STREAMS;
/// What an element of a cache costs, in multiply-adds of a product. The time goes to memory.
const WORK_PER_ELEMENT: usize = 16;

struct Block<'a> {
    /// `[H, dk]`
    q: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
}

/// For each head, `[H, dv + 2]`: the weighted sum of the values, the largest score, and the sum of the weights.
#[derive(Clone, Copy)]
struct Partial<'a>(Matrix<'a>);

impl<'a> Partial<'a> {
    fn values(self) -> Matrix<'a> {
        self.0.columns(0..self.0.width() - 2)
    }

    fn peak(self, head: usize) -> &'a Cell<f32> {
        self.0.at(head, self.0.width() - 2)
    }

    fn sum(self, head: usize) -> &'a Cell<f32> {
        self.0.at(head, self.0.width() - 1)
    }
}

impl Block<'_> {
    fn attend(&self, heads: Heads, soft_cap: Option<f32>, partial: Partial, scratch: &Scratch) {
        let group = heads.heads / heads.kv_heads;
        let count = self.keys.height();
        let scale = (heads.key_dim as f32).sqrt().recip();
        let scores = scratch.matrix(heads.heads, count);
        // A head's part of each row is too short for the processor's own prefetcher. So each band's work begins by asking
        // for the next band's keys, and for its own values.
        let band = |first: usize| first.min(count)..count.min(first + BAND);
        band(0).for_each(|row| fetch_row(self.keys.row(row)));
        for first in (0..count).step_by(BAND) {
            band(first + BAND).for_each(|row| fetch_row(self.keys.row(row)));
            band(first).for_each(|row| fetch_row(self.values.row(row)));
            for kv_head in 0..heads.kv_heads {
                let keys = self.keys.rows(band(first)).head(kv_head, heads.key_dim);
                dots(self.q.band(kv_head, group), keys, scale, None, scores.band(kv_head, group).columns(band(first)));
            }
        }
        vectorized!(|simd| for index in 0..heads.heads {
            let scores = scores.row(index);
            if let Some(cap) = soft_cap {
                for at in simd.steps(count) {
                    ((simd.load(scores, at) / cap).tanh() * cap).store(scores, at);
                }
            }
            // The lanes past the row's end load as zeros, which are no scores.
            let end = simd.splat(count as f32);
            let mut peaks = simd.splat(f32::MIN);
            for at in simd.steps(count) {
                peaks = simd.count_from(at).if_below(end, peaks.max(simd.load(scores, at)), peaks);
            }
            let peak = peaks.largest();
            let mut sums = simd.splat(0.0);
            for at in simd.steps(count) {
                let weights = (simd.load(scores, at) - peak).exp();
                weights.store(scores, at);
                sums = simd.count_from(at).if_below(end, sums + weights, sums);
            }
            partial.peak(index).set(peak);
            partial.sum(index).set(sums.sum());
        });
        for kv_head in 0..heads.kv_heads {
            let values = self.values.head(kv_head, heads.value_dim);
            Product::of(scores.band(kv_head, group), values).write(partial.values().band(kv_head, group));
        }
    }
}

pub(super) fn step(op: &Attention, heads: Heads, steps: &Steps, caches: &[&KvCache], out: &Tensor) -> Result<()> {
    let [q, k, v, out] = [op.q, op.k, op.v, out].map(Matrix::of);
    let [q, k, v, out] = [q?, k?, v?, out?];
    let mut blocks = Vec::new();
    let mut blocks_of_row = Vec::<Range<usize>>::new();
    for (row, (cache, &position)) in caches.iter().zip(&steps.positions).enumerate() {
        let keys = Matrix::of(&cache.keys)?;
        let values = Matrix::of(&cache.values)?;
        rows::copy(keys.band(position % keys.height(), 1), k.band(row, 1));
        rows::copy(values.band(position % keys.height(), 1), v.band(row, 1));
        let q = Matrix::over(q.row(row), heads.heads, heads.key_dim, heads.key_dim);
        let seen = keys.height().min(position + 1);
        let first = blocks.len();
        blocks.extend((0..seen).step_by(BLOCK).map(|start| {
            let own = start..seen.min(start + BLOCK);
            Block { q, keys: keys.rows(own.clone()), values: values.rows(own) }
        }));
        blocks_of_row.push(first..blocks.len());
    }

    let partials = empty(&[blocks.len() * heads.heads, heads.value_dim + 2], DType::F32, &Device::Cpu)?;
    let partials = Matrix::of(&partials)?;
    let partial = |block: usize| Partial(partials.band(block, heads.heads));
    let soft_cap = op.soft_cap.map(|cap| cap as f32);
    let work = blocks.len() * BLOCK * (k.width() + v.width()) * WORK_PER_ELEMENT;
    parallel(blocks.len(), work, &|block, scratch| blocks[block].attend(heads, soft_cap, partial(block), scratch));

    parallel(caches.len(), partials.height() * partials.width() * WORK_PER_ELEMENT, &|row, _| {
        let own = || blocks_of_row[row].clone().map(partial);
        out.band(row, 1).fill(0.0);
        vectorized!(|simd| for index in 0..heads.heads {
            let out = head(out.row(row), index, heads.value_dim);
            let peak = own().map(|partial| partial.peak(index).get()).fold(f32::MIN, f32::max);
            let mut sum = 0.0;
            for partial in own() {
                let shrink = (partial.peak(index).get() - peak).exp();
                sum += shrink * partial.sum(index).get();
                rows::add(simd, out, shrink, partial.values().row(index));
            }
            rows::scale(simd, out, sum.recip(), out);
        });
    });
    Ok(())
}
