//! Reading q8_0 and q4_0, a vector at a time. A block is an f16 step, and then 32 codes that count steps.

use std::ops::Range;
use std::sync::LazyLock;

use half::f16;

use crate::backend::cpu::{DOT_BLOCK, DotRows, Lanes, Row, Simd, fetch_after, vectorized};

const STEP_BYTES: usize = size_of::<f16>();

/// Every f16, by its bits. Converting one would take as long as the rest of its block.
static STEPS: LazyLock<[f32; 1 << 16]> =
    LazyLock::new(|| std::array::from_fn(|bits| f16::from_bits(bits as u16).to_f32()));

/// With codes of 8 or 4 bits.
#[derive(Clone, Copy)]
pub(in crate::kernels::quantised) struct SteppedRows<'a, const BITS: usize> {
    bytes: &'a [u8],
    row_bytes: usize,
    columns: usize,
    steps: &'static [f32; 1 << 16],
}

impl<'a, const BITS: usize> SteppedRows<'a, BITS> {
    pub(super) fn new(bytes: &'a [u8], row_bytes: usize, columns: usize) -> Self {
        assert!(columns.is_multiple_of(DOT_BLOCK) && columns / DOT_BLOCK * Self::BLOCK_BYTES <= row_bytes);
        Self { bytes, row_bytes, columns, steps: &STEPS }
    }

    #[inline(always)]
    fn row(self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.row_bytes..][..self.row_bytes]
    }

    pub(super) fn expand(self, row: usize, out: Row) {
        fetch_after(self.row(row));
        let blocks = self.row(row).chunks_exact(Self::BLOCK_BYTES).zip(out.as_chunks::<DOT_BLOCK>().0);
        vectorized!(|simd| for (block, out) in blocks {
            for at in simd.steps(DOT_BLOCK) {
                simd.vector(self.values(simd, block, at)).store(out, at);
            }
        });
    }

    /// A vector of a block's values. In q4_0 the first 16 are the low halves of the bytes.
    #[inline(always)]
    fn values<S: Simd>(self, simd: S, block: &[u8], at: usize) -> S::f32s {
        let step = self.steps[usize::from(u16::from_le(bytemuck::pod_read_unaligned(&block[..STEP_BYTES])))];
        let codes = &block[STEP_BYTES + at % (DOT_BLOCK * BITS / 8)..][..S::F32_LANES];
        let mut vector = simd.splat_f32s(0.0);
        let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
        for (lane, &code) in lanes.iter_mut().zip(codes) {
            let count = if BITS == 8 { i32::from(code as i8) } else { (i32::from(code) >> (at / 16 * 4) & 15) - 8 };
            *lane = count as f32;
        }
        simd.mul_f32s(vector, simd.splat_f32s(step))
    }
}

impl<const BITS: usize> DotRows for SteppedRows<'_, BITS> {
    const BLOCK_BYTES: usize = STEP_BYTES + DOT_BLOCK * BITS / 8;

    #[inline(always)]
    fn dims(self) -> (usize, usize) {
        (self.bytes.len() / self.row_bytes, self.columns)
    }

    fn part(self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes..rows.end * self.row_bytes], ..self }
    }

    #[inline(always)]
    fn start_of(self, row: usize) -> *const u8 {
        self.row(row).as_ptr()
    }

    /// A row is whole blocks, so `count` is a whole vector.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, block: *const u8, at: usize, _count: usize) -> S::f32s {
        // SAFETY: as the caller promises.
        self.values(simd, unsafe { std::slice::from_raw_parts(block, Self::BLOCK_BYTES) }, at)
    }
}
