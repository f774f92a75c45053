//! Our own kernel for small products, such as LoRA's on a short batch.
//!
//! The card does these sooner than the host gets through a call of cuBLASLt, which must also choose an algorithm for
//! each new count of tokens. The choice between the two depends on the shape and layout alone, so runs repeat.

use candle_core::{DType, Device, Result};

use crate::backend::cuda::{Gpu, Launch, Operand, Product, Rows};

const WARPS: usize = 8;
const TILE: usize = 16;
const STRETCH: usize = 64;

/// The kernel shares no load between tiles, and no tile between blocks. Past these limits that makes it the slower.
const MAX_MULTIPLICATIONS: usize = 1 << 25;
const MAX_INNER: usize = 2048;

#[repr(C)]
struct Factor {
    rows: Rows,
    outers: i32,
    along_inner: i32,
}

#[repr(C)]
pub(super) struct SmallProduct {
    factors: [Factor; 2],
    plus: Rows,
    out: Rows,
    alpha: f32,
    beta: f32,
    inners: i32,
    split_bits: u32,
}

/// `None` unless its rows, of `length` elements, start and end on multiples of 16 bytes.
fn aligned_rows(operand: Operand, length: usize, dtype: DType) -> Option<Rows> {
    let (rows, bytes) = (Rows { data: operand.data, stride: operand.stride as i64 }, dtype.size_in_bytes());
    (rows.is_aligned(bytes) && (length * bytes).is_multiple_of(16)).then_some(rows)
}

impl SmallProduct {
    /// `None` for a product that is left to cuBLASLt.
    pub fn of(product: &Product) -> Option<Self> {
        let &Product { m, n, k, a, b, alpha, beta, operand_type, out_type, .. } = product;
        let padded = [m, n, k].iter().try_fold(1usize, |count, size| count.checked_mul(size.next_multiple_of(TILE)))?;
        let is_small = padded <= MAX_MULTIPLICATIONS && k <= MAX_INNER;
        if !is_small || operand_type != DType::BF16 || (a.transposed && b.transposed) {
            return None;
        }
        let factor = |operand, outers: usize, along_inner: bool| {
            let rows = aligned_rows(operand, if along_inner { k } else { outers }, operand_type)?;
            Some(Factor { rows, outers: outers as i32, along_inner: along_inner.into() })
        };
        Some(Self {
            factors: [factor(a, m, !a.transposed)?, factor(b, n, b.transposed)?],
            plus: if beta == 0.0 { Rows::default() } else { aligned_rows(product.plus, n, out_type)? },
            out: aligned_rows(product.out, n, out_type)?,
            alpha,
            beta,
            inners: k as i32,
            split_bits: k.div_ceil(STRETCH).next_power_of_two().min(WARPS).ilog2(),
        })
    }

    /// # Safety
    /// As for [`Product::run`], with `out_type` that product's.
    pub unsafe fn run(&self, out_type: DType, device: &Device) -> Result<()> {
        let [tile_rows, tile_columns] = self.factors.each_ref().map(|factor| (factor.outers as usize).div_ceil(TILE));
        let launch = Launch {
            module: "gemm_small",
            kernel: if out_type == DType::F32 { "gemm_small_to_f32" } else { "gemm_small" },
            grid: [(tile_columns << self.split_bits).div_ceil(WARPS), tile_rows, 1],
            threads: 32 * WARPS,
            shared_bytes: 0,
        };
        // SAFETY: the kernel stays inside the operands, for which the caller vouches.
        unsafe { Gpu::of(device)?.launch(launch, self) }
    }
}
