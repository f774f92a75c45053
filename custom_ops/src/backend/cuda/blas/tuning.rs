//! Picks the fastest of the algorithms that give the same bits.
//!
//! cuBLASLt's first suggestion can be 10% slower than a later one. A race may end differently in a resumed run, so only
//! algorithms that cannot change the result may enter: they add up each element in one piece, and on the operands at
//! hand their output is the first suggestion's, bit for bit.

use candle_core::cuda_backend::WrapErr;
use candle_core::{DType, Device, Result};
use cudarc::cublaslt::sys::cublasLtMatmulAlgo_t as Algorithm;

use super::Product;
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::backend::zeros;

/// Smaller products gain less than a race costs.
const MIN_MULTIPLICATIONS: usize = 1 << 34;
/// Short batches come in a dozen lengths, and a race for each would take as long as a hundred steps.
const FEWEST_TOKENS: usize = 2048;
/// The algorithms take turns, since a card under load changes its clock.
const ROUNDS: usize = 4;
const RUNS_A_ROUND: usize = 2;

/// A product that adds into its own output cannot be run again.
pub(super) fn is_worthwhile(product: &Product) -> bool {
    // A wide result is a weight's gradient, which sums over the tokens.
    let tokens = if product.out_type == DType::BF16 { product.m } else { product.k };
    !product.adds_to_output()
        && product.operand_type != DType::F32
        && tokens >= FEWEST_TOKENS
        && (product.m * product.n).saturating_mul(product.k) >= MIN_MULTIPLICATIONS
}

#[repr(C)]
struct Checksum {
    matrix: Rows,
    sum: Pointer,
    columns: i32,
}

/// Of the output's bits; zero if they all are.
fn checksum(product: &Product, device: &Device) -> Result<Vec<u32>> {
    let sum = zeros(&[2], DType::U32, device)?;
    let words = product.out_type.size_in_bytes() / 2;
    let matrix = Rows { data: product.out.data, stride: (words * product.out.stride) as i64 };
    let arguments = Checksum { matrix, sum: Pointer::to(&sum)?, columns: (words * product.n) as i32 };
    let launch =
        Launch { module: "checksum", kernel: "checksum", grid: [product.m, 1, 1], threads: 256, shared_bytes: 0 };
    // SAFETY: the output has m rows of n values, and the sum is 8 bytes.
    unsafe { Gpu::of(device)?.launch(launch, &arguments) }?;
    sum.to_vec1()
}

/// `queue` runs the product. The first of `algorithms` defines the right bits. `None` if there is nothing to choose by.
pub(super) fn fastest_equal(
    product: &Product,
    algorithms: &[Algorithm],
    device: &Device,
    queue: impl Fn(&Algorithm) -> Result<()>,
) -> Result<Option<Algorithm>> {
    let sums = algorithms.iter().map(|algorithm| queue(algorithm).and_then(|()| checksum(product, device)));
    let sums = sums.collect::<Result<Vec<_>>>()?;
    // An output of zeros would agree under any order of addition.
    let equal = algorithms.iter().zip(&sums).filter(|(_, sum)| **sum == sums[0] && **sum != [0, 0]);
    let equal: Vec<_> = equal.map(|(algorithm, _)| *algorithm).collect();

    let gpu = Gpu::of(device)?;
    let mut marks = vec![gpu.mark()?];
    for algorithm in equal.iter().cycle().take(ROUNDS * equal.len()) {
        (0..RUNS_A_ROUND).try_for_each(|_| queue(algorithm))?;
        marks.push(gpu.mark()?);
    }
    let mut totals = vec![0.0; equal.len()];
    for (turn, pair) in marks.windows(2).enumerate() {
        totals[turn % equal.len()] += pair[0].elapsed_ms(&pair[1]).w()?;
    }
    Ok(equal.into_iter().zip(totals).min_by(|a, b| f32::total_cmp(&a.1, &b.1)).map(|(algorithm, _)| algorithm))
}
