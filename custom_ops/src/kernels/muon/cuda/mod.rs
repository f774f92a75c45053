//! Muon on a card. Matrices whose sides fill the same number of tiles form a batch, and go through each kernel together.

mod batched;
mod hopper;

use std::collections::BTreeMap;

use candle_core::{DType, Result, Tensor};

use super::newton_schulz::orthogonalise;
use super::{MAX_STACKS, MOMENTUM, Muon, SMALLEST_NORM, Stack, TILE, stacks_in_a_batch};
use crate::backend::cuda::packs::BLOCK;
use crate::backend::cuda::{Gpu, Launch, Pointer};
use crate::backend::empty;
use crate::kernels::clip::CLIP_EPS;

/// In one block, which first adds up its whole matrix's squares.
const TILES_TO_NORMALISE: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct StackArguments {
    /// weights, gradients, momentum, rounded_weights
    buffers: [Pointer; 4],
    rows: i32,
    columns: i32,
    /// kept, rate
    factors: [f32; 2],
    is_overwritten: i32,
    has_quads: i32,
}

#[repr(C)]
struct Arguments {
    stacks: [StackArguments; MAX_STACKS],
    x: Pointer,
    tile_squares: Pointer,
    squares: Pointer,
    segments: i32,
    /// height, short_tiles, long_tiles
    shape: [i32; 3],
    /// momentum, clip, clip_eps, smallest_norm
    settings: [f32; 4],
}

pub(super) fn run(op: &Muon) -> Result<()> {
    let gpu = Gpu::of(op.squares.device())?;
    let mut by_shape = BTreeMap::<_, Vec<_>>::new();
    for stack in op.stacks {
        let [height, short, long] = stack.sides();
        by_shape.entry([height, short.div_ceil(TILE), long.div_ceil(TILE)]).or_default().push(stack);
    }
    for (shape, stacks) in by_shape {
        let most = stacks_in_a_batch(shape.iter().product::<usize>() * TILE * TILE);
        let size = hopper::batch_size(gpu, [shape[0], shape[1] * TILE], stacks.len(), most);
        stacks.chunks(size).try_for_each(|batch| update(op, batch, shape))?;
    }
    Ok(())
}

fn arguments(op: &Muon, batch: &[&Stack], shape: [usize; 3], x: &Tensor, tile_squares: &Tensor) -> Result<Arguments> {
    let mut stacks = [StackArguments::default(); MAX_STACKS];
    for (place, stack) in stacks.iter_mut().zip(batch) {
        let (_, rows, columns) = stack.weights.dims3()?;
        let buffers = [
            Pointer::to(&stack.weights)?,
            Pointer::to(&stack.gradients)?,
            Pointer::to(&stack.momentum)?,
            Pointer::to(&stack.rounded_weights)?,
        ];
        let factors = op.factors(stack).map(|factor| factor as f32);
        let is_aligned = |(buffer, bytes): (&Pointer, u64)| buffer.0.is_multiple_of(4 * bytes);
        let has_quads = columns.is_multiple_of(4) && buffers.iter().zip([4, 4, 4, 2]).all(is_aligned);
        *place = StackArguments {
            buffers,
            rows: rows as i32,
            columns: columns as i32,
            factors,
            is_overwritten: stack.is_overwritten.into(),
            has_quads: has_quads.into(),
        };
    }
    Ok(Arguments {
        stacks,
        x: Pointer::to(x)?,
        tile_squares: Pointer::to(tile_squares)?,
        squares: Pointer::to(op.squares)?,
        segments: op.squares.elem_count() as i32,
        shape: shape.map(|size| size as i32),
        settings: [MOMENTUM, op.clip, CLIP_EPS, SMALLEST_NORM].map(|value| value as f32),
    })
}

fn update(op: &Muon, batch: &[&Stack], shape: [usize; 3]) -> Result<()> {
    let device = op.squares.device();
    let gpu = Gpu::of(device)?;
    let [height, short_tiles, long_tiles] = shape;
    let bands = batch.len() * height * short_tiles;
    let dtype = if op.round_products { DType::F16 } else { DType::F32 };
    let x = empty(&[batch.len() * height, short_tiles * TILE, long_tiles * TILE], dtype, device)?;
    let tile_squares = empty(&[bands * long_tiles], DType::F32, device)?;
    let mut arguments = arguments(op, batch, shape, &x, &tile_squares)?;
    let launch = |pass: &str, [x, y]: [usize; 2], arguments: &Arguments| {
        let kernel = &format!("muon_{pass}_{}", dtype.as_str());
        let launch = Launch { module: "muon", kernel, grid: [x, y, 1], threads: BLOCK, shared_bytes: 0 };
        // SAFETY: `Muon::run` checked the stacks, and X and the squares have a tile for each of theirs.
        unsafe { gpu.launch(launch, arguments) }
    };
    launch("advance", [bands * long_tiles, 1], &arguments)?;
    launch("normalise", [bands, long_tiles.div_ceil(TILES_TO_NORMALISE)], &arguments)?;
    let x = match gpu.hopper && op.round_products {
        true => orthogonalise(&hopper::Hopper, x)?,
        false => batched::orthogonalise(x)?,
    };
    arguments.x = Pointer::to(&x)?;
    launch("descend", [bands * long_tiles, 1], &arguments)
}
