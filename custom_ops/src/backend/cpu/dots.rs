//! The dot products of a few rows with many, for an operand that is read once and would cost more to pack than to use.
//!
//! A tile of up to four rows by four stays in registers. Its four rows of B come from the four quarters of B, which
//! gives the processor's prefetcher four long runs to follow; neighbouring rows would be many short ones.

use std::ops::Range;

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};
use half::bf16;

use super::fetch::prefetch;
use super::scratch::LINE;
use super::{Lanes, Matrix, Scratch, Simd, nth, parallel, threads_for, vectorized};

/// The rows of B in a tile.
pub(crate) const DOT_STREAMS: usize = 4;
/// How far ahead each run is asked for. The processor's own prefetcher stops at the end of a page.
const AHEAD_BYTES: usize = 2048;
/// The values that B stores together, as a quantised format does beside their step.
pub(crate) const DOT_BLOCK: usize = 32;
/// Enough to even out a thread that starts late. More would shorten the runs of memory that the prefetcher follows.
const TASKS_A_THREAD: usize = 4;
/// The most rows of B in a task, so that no thread waits long for the last one.
const TASK_ROWS: usize = 512;

/// The rows of B, in f32, in bf16 or quantised. Equal values give equal bits in each.
pub(crate) trait DotRows: Copy + Sync {
    /// Of [`DOT_BLOCK`] values.
    const BLOCK_BYTES: usize;

    /// (rows, columns)
    fn dims(self) -> (usize, usize);

    fn part(self, rows: Range<usize>) -> Self;

    fn start_of(self, row: usize) -> *const u8;

    /// `count` values of a block from `at` on, and zeros after them.
    ///
    /// # Safety
    /// `block` is one of this matrix's, which nothing writes meanwhile. It has those values, and `count` is at most a vector.
    unsafe fn load<S: Simd>(self, simd: S, block: *const u8, at: usize, count: usize) -> S::f32s;
}

impl DotRows for Matrix<'_> {
    const BLOCK_BYTES: usize = DOT_BLOCK * size_of::<f32>();

    #[inline(always)]
    fn dims(self) -> (usize, usize) {
        (self.height(), self.width())
    }

    fn part(self, rows: Range<usize>) -> Self {
        self.rows(rows)
    }

    #[inline(always)]
    fn start_of(self, row: usize) -> *const u8 {
        self.row(row).as_ptr().cast()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, block: *const u8, at: usize, count: usize) -> S::f32s {
        // SAFETY: as the caller promises.
        unsafe {
            let from = block.cast::<f32>().add(at);
            if count == S::F32_LANES {
                from.cast::<S::f32s>().read_unaligned()
            } else {
                simd.partial_load_f32s(std::slice::from_raw_parts(from, count))
            }
        }
    }
}

/// A contiguous bf16 matrix, which nothing writes meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Rows<'a> {
    values: &'a [bf16],
    rows: usize,
    columns: usize,
}

impl<'a> Bf16Rows<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (rows, columns) = tensor.dims2()?;
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cpu(CpuStorage::BF16(all)), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
            bail!("expected contiguous bf16 on the CPU, not {tensor:?}")
        };
        // SAFETY: the tensor keeps its allocation alive and in place for `'a`.
        let values = unsafe { &*std::ptr::from_ref(&all[start..end]) };
        Ok(Self { values, rows, columns })
    }
}

impl DotRows for Bf16Rows<'_> {
    const BLOCK_BYTES: usize = DOT_BLOCK * size_of::<bf16>();

    #[inline(always)]
    fn dims(self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    fn part(self, rows: Range<usize>) -> Self {
        Self { values: &self.values[rows.start * self.columns..rows.end * self.columns], rows: rows.len(), ..self }
    }

    #[inline(always)]
    fn start_of(self, row: usize) -> *const u8 {
        self.values[row * self.columns..][..self.columns].as_ptr().cast()
    }

    /// For a whole vector, the compiler makes one widening load and one shift of this.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, block: *const u8, at: usize, count: usize) -> S::f32s {
        let mut vector = simd.splat_f32s(0.0);
        let lanes: &mut [u32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
        // SAFETY: as the caller promises.
        let values = unsafe { std::slice::from_raw_parts(block.cast::<bf16>().add(at), count) };
        for (lane, value) in lanes.iter_mut().zip(values) {
            *lane = u32::from(value.to_bits()) << 16;
        }
        vector
    }
}

/// Shares the `outputs` rows of B out between the threads, for their products with `a`.
pub(crate) fn for_dot_shares(a: Matrix, outputs: usize, task: &(dyn Fn(Range<usize>, &Scratch) + Sync)) {
    // Reading a value of B takes longer than eight multiply-adds.
    let work = (a.height().max(8) * outputs).saturating_mul(a.width());
    let share = outputs.div_ceil(threads_for(work) * TASKS_A_THREAD).clamp(1, TASK_ROWS).next_multiple_of(DOT_STREAMS);
    parallel(outputs.div_ceil(share), work, &|index, scratch| task(nth(index, share, outputs), scratch));
}

/// `out = alpha * A B' + factor * plus`. `plus` may be `out` itself.
#[inline(never)]
pub(crate) fn dots(a: Matrix, b: impl DotRows, alpha: f32, plus: Option<(f32, Matrix)>, out: Matrix) {
    let (height, width) = b.dims();
    assert!(a.width() == width);
    let dots = Dots { a, b, alpha, plus, out };
    let quarter = height / DOT_STREAMS;
    vectorized!(|simd| {
        for column in 0..quarter {
            dots.columns(simd, [column, column + quarter, column + 2 * quarter, column + 3 * quarter]);
        }
        for column in DOT_STREAMS * quarter..height {
            dots.columns(simd, [column]);
        }
    });
}

struct Dots<'a, B> {
    a: Matrix<'a>,
    b: B,
    alpha: f32,
    plus: Option<(f32, Matrix<'a>)>,
    out: Matrix<'a>,
}

impl<B: DotRows> Dots<'_, B> {
    #[inline(always)]
    fn columns<S: Simd, const COLUMNS: usize>(&self, simd: S, columns: [usize; COLUMNS]) {
        let mut row = 0;
        while row < self.a.height() {
            row += match self.a.height() - row {
                4.. if S::REGISTER_COUNT >= 32 => self.tile::<S, 4, COLUMNS>(simd, row, columns),
                3 if S::REGISTER_COUNT >= 32 => self.tile::<S, 3, COLUMNS>(simd, row, columns),
                2.. => self.tile::<S, 2, COLUMNS>(simd, row, columns),
                _ => self.tile::<S, 1, COLUMNS>(simd, row, columns),
            };
        }
    }

    /// Writes `ROWS` rows of these columns, and returns that number.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &self,
        simd: S,
        first_row: usize,
        columns: [usize; COLUMNS],
    ) -> usize {
        let mut a: [_; ROWS] = std::array::from_fn(|row| self.a.start_of(first_row + row));
        let mut b: [_; COLUMNS] = std::array::from_fn(|index| self.b.start_of(columns[index]));
        let depth = self.a.width();
        let mut sums = [[simd.splat_f32s(0.0); COLUMNS]; ROWS];
        for _ in 0..depth / DOT_BLOCK {
            if first_row == 0 {
                for block in b {
                    for line in 0..B::BLOCK_BYTES.div_ceil(size_of::<[f32; LINE]>()) {
                        prefetch(block.wrapping_add(AHEAD_BYTES).cast::<f32>().wrapping_add(line * LINE));
                    }
                }
            }
            for vector in 0..DOT_BLOCK / S::F32_LANES {
                // SAFETY: every row has `depth` values, so the whole block lies inside it.
                unsafe { self.add_products(simd, &mut sums, a, b, vector * S::F32_LANES, S::F32_LANES) };
            }
            a = a.map(|block| block.wrapping_add(Matrix::BLOCK_BYTES));
            b = b.map(|block| block.wrapping_add(B::BLOCK_BYTES));
        }
        let rest = depth % DOT_BLOCK;
        for at in simd.steps(rest) {
            // SAFETY: these are the last values of each row.
            unsafe { self.add_products(simd, &mut sums, a, b, at, S::F32_LANES.min(rest - at)) };
        }
        let mut totals = [[0.0; COLUMNS]; ROWS];
        for (totals, sums) in totals.iter_mut().zip(sums) {
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = simd.reduce_sum_f32s(sum);
            }
        }
        for (row, totals) in (first_row..).zip(totals) {
            for (column, total) in columns.into_iter().zip(totals) {
                let term = self.plus.map_or(0.0, |(factor, plus)| factor * plus.at(row, column).get());
                self.out.at(row, column).set(self.alpha * total + term);
            }
        }
        ROWS
    }

    /// # Safety
    /// As for [`DotRows::load`], of each block.
    #[inline(always)]
    unsafe fn add_products<S: Simd, const ROWS: usize, const COLUMNS: usize>(
        &self,
        simd: S,
        sums: &mut [[S::f32s; COLUMNS]; ROWS],
        a: [*const u8; ROWS],
        b: [*const u8; COLUMNS],
        at: usize,
        count: usize,
    ) {
        let mut b_vectors = [simd.splat_f32s(0.0); COLUMNS];
        for (vector, b) in b_vectors.iter_mut().zip(b) {
            // SAFETY: as the caller promises.
            *vector = unsafe { self.b.load(simd, b, at, count) };
        }
        for (sums, a) in sums.iter_mut().zip(a) {
            // SAFETY: as the caller promises.
            let a = unsafe { self.a.load(simd, a, at, count) };
            for (sum, b) in sums.iter_mut().zip(b_vectors) {
                *sum = simd.mul_add_e_f32s(a, b, *sum);
            }
        }
    }
}
