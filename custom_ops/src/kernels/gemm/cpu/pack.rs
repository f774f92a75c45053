//! Copies operands into the layout of `Product::of_packed`, rounding them to bf16 on the way if asked to.

use crate::backend::cpu::{
    Bf16Unit, Matrix, Operand, PACKED_DEPTH, PACKED_STRIDE, Product, Scratch, TILE_ROWS, fetch_row, nth, rows,
    tile_columns, transpose, vectorized,
};

/// How elements are stored and multiplied. A *word* is one f32, or the bf16 values of two inner indices.
#[derive(Clone, Copy)]
pub(super) struct Format(pub Option<Bf16Unit>);

impl Format {
    /// The rows and columns of the output that are computed at a time.
    pub fn tile(self) -> (usize, usize) {
        self.0.map_or_else(|| (TILE_ROWS, tile_columns()), Bf16Unit::tile)
    }

    /// The most columns in a task, whose packed B stays in the L2 cache. Processors with bf16 products have a larger
    /// cache, and need more columns to pay for packing A.
    pub fn task_columns(self) -> usize {
        if self.0.is_some() { 768 } else { 384 }
    }

    /// Cuts `depth` inner indices into equal slabs that fit a packed row, and gives their length.
    pub fn slab_depth(self, depth: usize) -> usize {
        let (most, step) = if self.0.is_some() { (2 * PACKED_DEPTH, 32) } else { (PACKED_DEPTH, 8) };
        depth.div_ceil(depth.div_ceil(most)).next_multiple_of(step)
    }

    fn words(self, depth: usize) -> usize {
        if self.0.is_some() { depth.next_multiple_of(32) / 2 } else { depth }
    }

    pub fn multiply(self, product: &Product, out: Matrix) {
        match self.0 {
            Some(unit) => unit.multiply(product, out),
            None => product.write(out),
        }
    }
}

/// One task's buffers.
pub(super) struct Packer<'a> {
    format: Format,
    a: Matrix<'a>,
    b: Matrix<'a>,
    /// bf16 words of a transposed A or B, before they are transposed.
    a_stored: Matrix<'a>,
    b_stored: Matrix<'a>,
}

impl<'a> Packer<'a> {
    pub fn new(format: Format, a_transposed: bool, columns: usize, slab_depth: usize, scratch: &'a Scratch) -> Self {
        let ((tile_rows, tile), words) = (format.tile(), format.words(slab_depth));
        // Few enough rows to stay in the L1 cache, but more than a cache line of each stored row of a transposed A.
        let band = usize::next_multiple_of(if a_transposed { 24 } else { 12 }, tile_rows);
        Self {
            format,
            a: Matrix::over(scratch.row(band * PACKED_STRIDE), band, words, PACKED_STRIDE),
            b: scratch.matrix(columns.div_ceil(tile), words * tile),
            a_stored: scratch.matrix(words, band),
            b_stored: scratch.matrix(tile, words),
        }
    }

    /// The most rows that [`Self::pack_a`] takes.
    pub fn band(&self) -> usize {
        self.a.height()
    }

    /// The result has [`Self::band`] rows, of which those past `a`'s hold arbitrary values.
    pub fn pack_a(&self, a: Operand) -> Matrix<'a> {
        let (rows, depth) = a.shape();
        let packed = self.a.columns(0..self.format.words(depth));
        match (a.transposed, self.format.0) {
            (false, None) => _ = rows::copy(packed, a.stored),
            (false, Some(unit)) => unit.pair_columns(packed, a.stored),
            (true, None) => _ = transpose(packed, a.stored),
            (true, Some(unit)) => {
                let words = self.a_stored.corner(packed.width(), rows);
                unit.pair_rows(words, a.stored);
                transpose(packed, words);
            }
        }
        packed
    }

    /// Each row of the result is a panel: a tile's width of `b`, row after row.
    pub fn pack_b(&self, b: Operand) -> Matrix<'a> {
        let ((depth, columns), (_, tile)) = (b.shape(), self.format.tile());
        match (b.transposed, self.format.0, tile) {
            (false, None, 16) => pack_in_order::<16>(self.b, b.stored),
            (false, None, 64) => pack_in_order::<64>(self.b, b.stored),
            _ => (0..columns.div_ceil(tile)).for_each(|index| {
                let b = b.block(0..depth, nth(index, tile, columns));
                self.pack_panel(Matrix::over(self.b.row(index), self.format.words(depth), b.shape().1, tile), b);
            }),
        }
        self.b
    }

    fn pack_panel(&self, panel: Matrix, b: Operand) {
        match (b.transposed, self.format.0) {
            (false, None) => _ = rows::copy(panel, b.stored),
            (false, Some(unit)) => unit.pair_rows(panel, b.stored),
            (true, None) => _ = transpose(panel, b.stored),
            (true, Some(unit)) => {
                let words = self.b_stored.corner(panel.width(), panel.height());
                unit.pair_columns(words, b.stored);
                transpose(panel, words);
            }
        }
    }
}

/// Fills all panels at once, reading `source` in the order of its memory: it is often a whole activation.
fn pack_in_order<const WIDTH: usize>(panels: Matrix, source: Matrix) {
    vectorized!(|_simd| for inner in 0..source.height() {
        fetch_row(source.row_or_last(inner + 8));
        let (whole, rest) = source.row(inner).as_chunks::<WIDTH>();
        let targets = panels.head(inner, WIDTH).rows(0..whole.len());
        for (index, cells) in whole.iter().enumerate() {
            let mut values = [0.0; WIDTH];
            values.iter_mut().zip(cells).for_each(|(value, cell)| *value = cell.get());
            targets.row(index).iter().zip(values).for_each(|(cell, value)| cell.set(value));
        }
        for (column, cell) in rest.iter().enumerate() {
            panels.at(whole.len(), inner * WIDTH + column).set(cell.get());
        }
    });
}
