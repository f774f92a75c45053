//! The iterations' products in f16 on Hopper, where a symmetric one costs little more than half.

use candle_core::{Result, Tensor};

use crate::backend::cuda::{Gpu, Pointer};
use crate::backend::empty;
use crate::kernels::gemm::cuda::hopper::{Factor, Operands, launch};
use crate::kernels::muon::newton_schulz::{Polynomial, Products};

#[repr(C)]
struct Arguments {
    operands: Operands,
    left: Pointer,
    out: Pointer,
    /// matrices, rows, columns, inners
    sizes: [i32; 4],
    /// product, left_factor, diagonal
    factors: [f32; 3],
}

/// As in `muon_sm90.cu`: the side of what a cluster of two blocks takes at a time.
const SQUARE: usize = 256;

pub(super) struct Hopper;

/// How many of `stacks` to take at a time, at `most`, so that the symmetric products leave the fewest clusters idle.
pub(super) fn batch_size(gpu: &Gpu, [height, side]: [usize; 2], stacks: usize, most: usize) -> usize {
    let across = side.div_ceil(SQUARE);
    let squares = height * across * (across + 1) / 2;
    // In half rounds, of which a launch costs one.
    let time = |batch: usize| 2 * (batch * squares).div_ceil(gpu.multiprocessors / 2) + usize::from(batch > 0);
    (1..=most).min_by_key(|size| stacks / size * time(*size) + time(stacks % size)).unwrap_or(1)
}

fn product(kernel: &str, left: &Tensor, right: &Tensor, columns: usize, polynomial: Polynomial) -> Result<Tensor> {
    let (matrices, rows, inners) = left.dims3()?;
    let out = empty(&[matrices, rows, columns], left.dtype(), left.device())?;
    let arguments = Arguments {
        operands: Operands::new(Factor { matrix: &left.flatten_to(1)?, indices: None }, &right.flatten_to(1)?, 0)?,
        left: Pointer::to((polynomial != Polynomial::PLAIN).then_some(left))?,
        out: Pointer::to(&out)?,
        sizes: [matrices, rows, columns, inners].map(|size| size as i32),
        factors: [polynomial.product, polynomial.left_factor, polynomial.diagonal].map(|factor| factor as f32),
    };
    // SAFETY: the iterations pass contiguous batches of matching shapes, which `update` padded to whole tiles.
    unsafe { launch("muon_sm90", kernel, left, &arguments) }.map(|()| out)
}

impl Products for Hopper {
    fn symmetric(&self, left: &Tensor, right: &Tensor, polynomial: Polynomial) -> Result<Tensor> {
        product("muon_symmetric", left, right, left.dim(1)?, polynomial)
    }

    fn apply(&self, square: &Tensor, x: &Tensor) -> Result<Tensor> {
        product("muon_apply", square, x, x.dim(2)?, Polynomial::PLAIN)
    }
}
