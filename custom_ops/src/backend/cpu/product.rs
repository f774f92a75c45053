//! The register-blocked product under `gemm`, GDN and attention, for operands that fit a core's cache.
//!
//! A tile of the output stays in registers: each step broadcasts six elements of A and loads a few vectors of B. So
//! A may be transposed for free, and B needs contiguous rows. Every element is summed in the order of the inner
//! index, whatever tile it falls in: cutting the output up differently never changes a bit.

use super::fetch::{Fetcher, prefetch};
use super::scratch::LINE;
use super::{Matrix, Operand, Simd, vectorized};

pub(crate) const TILE_ROWS: usize = 6;
/// The most elements in a row of a packed A, and the distance between its rows.
pub(crate) const PACKED_DEPTH: usize = 256;
pub(crate) const PACKED_STRIDE: usize = PACKED_DEPTH + LINE;

/// Six rows of this many vectors, one row of B and one element of A fill the registers.
const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The width of a panel of [`Product::of_packed`].
pub(crate) fn tile_columns() -> usize {
    fn of<S: Simd>(_: S) -> usize {
        tile_vectors::<S>() * S::F32_LANES
    }
    vectorized!(|simd| of(simd))
}

/// Work that a product may skip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zeros {
    None,
    /// A holds zeros above its diagonal.
    LowerA,
    /// A holds zeros below its diagonal.
    UpperA,
    /// The caller ignores the output above its diagonal, which may be left unwritten.
    LowerOutput,
}

/// `alpha * A B + factor * plus`.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub(super) a: Operand<'a>,
    pub(super) b: Matrix<'a>,
    pub(super) packed: bool,
    pub(super) alpha: f32,
    pub(super) plus: Option<(f32, Matrix<'a>)>,
    pub(super) zeros: Zeros,
    pub(super) ahead: &'a [Matrix<'a>],
}

impl<'a> Product<'a> {
    #[inline(always)]
    pub fn of(a: impl Into<Operand<'a>>, b: Matrix<'a>) -> Self {
        Self { a: a.into(), b, packed: false, alpha: 1.0, plus: None, zeros: Zeros::None, ahead: &[] }
    }

    /// Operands whose strides are known at compile time, which takes a fifth of the instructions out of the loop.
    ///
    /// The rows of `a` lie [`PACKED_STRIDE`] apart, and may be more than the output's. Each row of `panels` holds
    /// [`tile_columns`] columns of B, row after row.
    pub fn of_packed(a: Matrix<'a>, panels: Matrix<'a>) -> Self {
        Self { packed: true, ..Self::of(a, panels) }
    }

    #[inline(always)]
    pub fn times(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The matrix may be the output itself.
    #[inline(always)]
    pub fn plus(self, plus: impl Into<Option<(f32, Matrix<'a>)>>) -> Self {
        Self { plus: plus.into(), ..self }
    }

    #[inline(always)]
    pub fn with(self, zeros: Zeros) -> Self {
        Self { zeros, ..self }
    }

    /// Draws `ahead` into the cache meanwhile, a little with each tile.
    #[inline(always)]
    pub fn fetching(self, ahead: &'a [Matrix<'a>]) -> Self {
        Self { ahead, ..self }
    }

    #[inline(always)]
    pub fn add_to(self, out: Matrix<'a>) {
        self.plus((1.0, out)).write(out);
    }

    #[inline(never)]
    pub fn write(&self, out: Matrix) {
        if self.packed {
            vectorized!(|simd| self.run::<_, Fused, true>(simd, out));
        } else {
            vectorized!(|simd| self.run::<_, Fused, false>(simd, out));
        }
    }

    #[inline(always)]
    pub(super) fn run<S: Simd, M: MultiplyAdd<S>, const PACKED: bool>(&self, simd: S, out: Matrix) {
        let ((a_rows, depth), rows, columns) = (self.a.shape(), out.height(), out.width());
        let panel_width = tile_vectors::<S>() * S::F32_LANES;
        let ((a, a_stride), (b, b_stride)) = (self.a.stored.raw(), self.b.raw());
        let (b_step, panel_step) = if PACKED {
            assert!(!self.a.transposed && a_stride == PACKED_STRIDE && a_rows >= rows);
            assert!(self.b.height() * panel_width >= columns && self.b.width() >= depth * panel_width);
            (panel_width, b_stride)
        } else {
            assert!(a_rows == rows && self.b.height() == depth && self.b.width() == columns);
            (b_stride, panel_width)
        };

        assert!(self.plus.is_none_or(|(_, plus)| plus.height() == rows && plus.width() == columns));
        let (a_stride, a_step) = match self.a.transposed {
            _ if PACKED => (PACKED_STRIDE, 1),
            true => (1, a_stride),
            false => (a_stride, 1),
        };
        let mut ahead = Fetcher::new(self.ahead, rows.div_ceil(TILE_ROWS) * columns.div_ceil(panel_width));

        let mut row = 0;
        while row < rows {
            // Eight rows go as four and four: a tile of one or two rows waits on its own additions.
            let height = match rows - row {
                1 | 2 => 1,
                3 => 3,
                4 | 5 | 8 => 4,
                _ => TILE_ROWS,
            };
            let (first, end, columns) = match self.zeros {
                Zeros::None => (0, depth, columns),
                Zeros::LowerA => (0, depth.min(row + height), columns),
                Zeros::UpperA => (depth.min(row), depth, columns),
                Zeros::LowerOutput => (0, depth, columns.min((row + height).next_multiple_of(S::F32_LANES))),
            };
            let strip = Strip::<PACKED> {
                a: a.wrapping_add(row * a_stride + first * a_step),
                a_stride,
                a_step,
                b: b.wrapping_add(first * b_step),
                b_step,
                panel_step,
                depth: end - first,
                columns,
                alpha: self.alpha,
                plus: self.plus.map(|(factor, plus)| (factor, plus.rows(row..row + height).raw())),
                out: out.rows(row..row + height).raw(),
            };
            // SAFETY: the assertions above put `height` rows of A, the output and `plus`, and all of B, in bounds.
            unsafe {
                match height {
                    1 => strip.run::<S, M, 1>(simd, &mut ahead),
                    3 => strip.run::<S, M, 3>(simd, &mut ahead),
                    4 => strip.run::<S, M, 4>(simd, &mut ahead),
                    _ => strip.run::<S, M, TILE_ROWS>(simd, &mut ahead),
                }
            }
            row += height;
        }
    }
}

/// One step of a product on 32-bit elements.
pub(super) trait MultiplyAdd<S: Simd> {
    fn step(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s;
}

struct Fused;

impl<S: Simd> MultiplyAdd<S> for Fused {
    #[inline(always)]
    fn step(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(a, b, sum)
    }
}

/// A few rows of a product. A stride leads to the next row of the output, a step to the next inner index.
struct Strip<const PACKED: bool> {
    a: *const f32,
    a_stride: usize,
    a_step: usize,
    b: *const f32,
    b_step: usize,
    panel_step: usize,
    depth: usize,
    columns: usize,
    alpha: f32,
    plus: Option<(f32, (*mut f32, usize))>,
    out: (*mut f32, usize),
}

impl<const PACKED: bool> Strip<PACKED> {
    /// # Safety
    /// The pointers cover `ROWS` rows, `depth` steps and `columns` columns.
    #[inline(always)]
    unsafe fn run<S: Simd, M: MultiplyAdd<S>, const ROWS: usize>(&self, simd: S, ahead: &mut Fetcher) {
        let a_rows: [_; ROWS] = std::array::from_fn(|row| self.a.wrapping_add(row * self.a_stride));
        // With a stride that it does not know, the compiler would derive each row's address anew in every step.
        let a_rows = if PACKED { a_rows } else { std::hint::black_box(a_rows) };
        let mut column = 0;
        while column < self.columns {
            ahead.advance();
            // SAFETY: each tile is at most as wide as the columns that are left.
            column += unsafe {
                match (self.columns - column) / S::F32_LANES {
                    4.. if tile_vectors::<S>() == 4 => self.tile::<S, M, ROWS, 4, false>(simd, &a_rows, column),
                    2.. => self.tile::<S, M, ROWS, 2, false>(simd, &a_rows, column),
                    1 => self.tile::<S, M, ROWS, 1, false>(simd, &a_rows, column),
                    0 => self.tile::<S, M, ROWS, 1, true>(simd, &a_rows, column),
                }
            };
        }
    }

    /// Computes `VECTORS` vectors of columns, or with `PARTIAL` the few that are left, and returns their width.
    ///
    /// # Safety
    /// As for [`Self::run`], and those columns exist and lie in one panel.
    #[inline(always)]
    unsafe fn tile<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        &self,
        simd: S,
        a_rows: &[*const f32; ROWS],
        column: usize,
    ) -> usize {
        let (lanes, panel_width) = (S::F32_LANES, tile_vectors::<S>() * S::F32_LANES);
        let width = if PARTIAL { self.columns - column } else { VECTORS * lanes };
        let b = self.b.wrapping_add(column / panel_width * self.panel_step + column % panel_width);
        let (out, out_stride) = self.out;
        if self.depth >= 96 {
            let (first_touched, stride) = self.plus.map_or(self.out, |(_, plus)| plus);
            for row in 0..ROWS {
                for line in 0..(VECTORS * lanes).div_ceil(LINE) {
                    prefetch(first_touched.wrapping_add(row * stride + column + width - 1 - line * LINE));
                }
            }
        }
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        // SAFETY: every access is to one of `ROWS` rows, `depth` steps and `width` columns, as the caller promises.
        unsafe {
            let unrolled = if PACKED && ROWS == TILE_ROWS { self.depth / 4 } else { 0 };
            for four in 0..unrolled {
                for inner in 0..4 {
                    self.step::<S, M, ROWS, VECTORS, PARTIAL>(simd, &mut sums, (a_rows, b), 4 * four + inner, width);
                }
            }
            for inner in 4 * unrolled..self.depth {
                self.step::<S, M, ROWS, VECTORS, PARTIAL>(simd, &mut sums, (a_rows, b), inner, width);
            }
            for sum in sums.as_flattened_mut() {
                *sum = simd.mul_f32s(*sum, simd.splat_f32s(self.alpha));
            }
            if let Some((factor, (plus, stride))) = self.plus {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        let term = read::<S, PARTIAL>(simd, plus.add(row * stride + column + vector * lanes), width);
                        *sum = simd.mul_add_e_f32s(term, simd.splat_f32s(factor), *sum);
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    let to = out.add(row * out_stride + column + vector * lanes);
                    if PARTIAL {
                        simd.partial_store_f32s(std::slice::from_raw_parts_mut(to, width), sum);
                    } else {
                        to.cast::<S::f32s>().write_unaligned(sum);
                    }
                }
            }
        }
        width
    }

    /// Adds the terms of one inner index to a tile.
    ///
    /// # Safety
    /// As for [`Self::tile`], and `inner` is below `depth`.
    #[inline(always)]
    unsafe fn step<S: Simd, M: MultiplyAdd<S>, const ROWS: usize, const VECTORS: usize, const PARTIAL: bool>(
        &self,
        simd: S,
        sums: &mut [[S::f32s; VECTORS]; ROWS],
        (a_rows, b): (&[*const f32; ROWS], *const f32),
        inner: usize,
        width: usize,
    ) {
        let mut b_row = [simd.splat_f32s(0.0); VECTORS];
        for (vector, values) in b_row.iter_mut().enumerate() {
            // SAFETY: as the caller promises.
            *values = unsafe { read::<S, PARTIAL>(simd, b.add(inner * self.b_step + vector * S::F32_LANES), width) };
        }
        for (sums, a_row) in sums.iter_mut().zip(a_rows) {
            // SAFETY: as the caller promises.
            let a = simd.splat_f32s(unsafe { *a_row.add(inner * self.a_step) });
            for (sum, &b) in sums.iter_mut().zip(&b_row) {
                *sum = M::step(simd, a, b, *sum);
            }
        }
    }
}

/// # Safety
/// `from` points to a whole vector, or with `PARTIAL` to `width` floats.
#[inline(always)]
unsafe fn read<S: Simd, const PARTIAL: bool>(simd: S, from: *const f32, width: usize) -> S::f32s {
    // SAFETY: as the caller promises.
    unsafe {
        if PARTIAL {
            simd.partial_load_f32s(std::slice::from_raw_parts(from, width))
        } else {
            from.cast::<S::f32s>().read_unaligned()
        }
    }
}
