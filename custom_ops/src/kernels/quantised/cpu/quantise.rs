//! From values to blocks.

use std::array::from_fn;
use std::cell::Cell;

use candle_core::{Device, Result, Tensor};
use half::f16;
use rayon::prelude::*;

use crate::backend::assign;
use crate::backend::cpu::{Lanes, Level, Matrix, Row, Simd, vectorized};
use crate::kernels::quantised::trellis::{self, BEND, Block, CANDIDATES, LENGTH, MIDDLE, SLOPE};
use crate::kernels::quantised::{Format, Quantise};

pub(in crate::kernels::quantised) fn quantise(op: &Quantise, bytes: &Tensor) -> Result<()> {
    assign(bytes, &quantised(op)?)
}

pub(in crate::kernels::quantised) fn quantised(op: &Quantise) -> Result<Tensor> {
    let values = Matrix::of(op.values)?;
    let scales = op.column_scales.map_or(Ok(Vec::new()), Tensor::to_vec1::<f32>)?;
    let row_bytes = op.format.row_bytes(values.width());
    let mut bytes = vec![0u8; values.height() * row_bytes];
    let level = Level::current();
    bytes.par_chunks_mut(row_bytes).enumerate().for_each(|(row, bytes)| {
        let row = values.row(row);
        level.force(|| match op.format {
            Format::Q8 => blocks(row).zip(bytes.as_chunks_mut().0).for_each(|(values, bytes)| *bytes = to_q8(values)),
            Format::Q4 => blocks(row).zip(bytes.as_chunks_mut().0).for_each(|(values, bytes)| *bytes = to_q4(values)),
            Format::Trellis => {
                for ((values, scales), bytes) in
                    blocks::<LENGTH>(row).zip(scales.as_chunks::<LENGTH>().0).zip(bytes.as_chunks_mut().0)
                {
                    *bytes = vectorized!(|simd| to_trellis(simd, from_fn(|at| values[at] / scales[at])).pack());
                }
            }
        });
    });
    Tensor::from_vec(bytes, (values.height(), row_bytes), &Device::Cpu)
}

fn blocks<const N: usize>(row: Row<'_>) -> impl Iterator<Item = [f32; N]> {
    row.as_chunks::<N>().0.iter().map(|block| from_fn(|at| block[at].get()))
}

/// A block's f16 step, then its codes.
fn after_step<const N: usize>(step: f32, code: impl Fn(usize) -> u8) -> [u8; N] {
    let step = f16::from_f32(step).to_le_bytes();
    from_fn(|at| if at < 2 { step[at] } else { code(at - 2) })
}

fn inverse_or_zero(step: f32) -> f32 {
    if step == 0.0 { 0.0 } else { 1.0 / step }
}

fn to_q8(values: [f32; 32]) -> [u8; 34] {
    let step = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
    let inverse = inverse_or_zero(step);
    after_step(step, |at| (values[at] * inverse).round() as i8 as u8)
}

fn to_q4(values: [f32; 32]) -> [u8; 18] {
    let step = values.iter().fold(0f32, |most, &value| if value.abs() > most.abs() { value } else { most }) / -8.0;
    let inverse = inverse_or_zero(step);
    let code = |at: usize| ((values[at] * inverse + 8.5) as u8).min(15);
    after_step(step, |at| code(at) | code(at + 16) << 4)
}

/// The errors are vector code across the values, and the search across the candidates.
#[inline(always)]
fn to_trellis<S: Simd>(simd: S, mut y: [f32; LENGTH]) -> Block {
    trellis::rotate(&mut y);
    let codes = match trellis::candidates(&y) {
        Ok(codes) => codes,
        Err(code) => return Block::blank(code),
    };
    let scales = codes.map(trellis::scale);
    let inverses = scales.map(|scale| 1.0 / scale);
    let scaled: [_; LENGTH * CANDIDATES] = from_fn(|at| Cell::new(y[at / CANDIDATES] * inverses[at % CANDIDATES]));
    let errors = squared_errors(simd, &scaled);

    let mut costs = [0.0, f32::INFINITY, f32::INFINITY, f32::INFINITY].map(|cost| [cost; CANDIDATES]);
    let mut paths = [[0u64; CANDIDATES]; 4];
    for at in 0..LENGTH {
        let (old_costs, old_paths) = (costs, paths);
        for state in 0..4 {
            let (low, high) = (state >> 1, (state >> 1) + 2);
            for lane in 0..CANDIDATES {
                let from_low = old_costs[low][lane] + errors[trellis::subset(state)][at * CANDIDATES + lane].get();
                let from_high =
                    old_costs[high][lane] + errors[trellis::subset(state + 4)][at * CANDIDATES + lane].get();
                let takes_high = from_high < from_low;
                costs[state][lane] = std::hint::select_unpredictable(takes_high, from_high, from_low);
                paths[state][lane] = (state as u64 & 1) << at
                    | std::hint::select_unpredictable(takes_high, old_paths[high][lane], old_paths[low][lane]);
            }
        }
    }
    let mut best = (f32::INFINITY, 0, 0);
    for lane in 0..CANDIDATES {
        let state = (1..4).fold(0, |best, state| if costs[state][lane] < costs[best][lane] { state } else { best });
        let cost = costs[state][lane] * (scales[lane] * scales[lane]);
        if cost < best.0 {
            best = (cost, codes[lane], paths[state][lane]);
        }
    }
    Block::along(&y, best.1, best.2)
}

/// For each subset, from each value to the level of [`trellis::digit`].
#[inline(always)]
fn squared_errors<S: Simd, const N: usize>(simd: S, values: &[Cell<f32>; N]) -> [[Cell<f32>; N]; 4] {
    /// Adding this rounds to a whole number.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let errors = [const { [const { Cell::new(0.0) }; N] }; 4];
    let nine = simd.splat(9.0);
    for at in simd.steps(N) {
        let y = simd.load(values, at);
        let index = y * SLOPE / (y * y * BEND + 1.0).sqrt() + MIDDLE;
        for (subset, errors) in errors.iter().enumerate() {
            let digit = ((index - subset as f32) * 0.25).max(simd.splat(0.0));
            let digit = digit.if_below(nine, digit, nine) + ROUNDER - ROUNDER;
            let u = digit * 4.0 + (subset as f32 - MIDDLE);
            let error = y - u / (simd.splat(SLOPE * SLOPE) - u * u * BEND).sqrt();
            (error * error).store(errors, at);
        }
    }
    errors
}
