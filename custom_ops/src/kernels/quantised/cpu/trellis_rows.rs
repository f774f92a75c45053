//! Reading the trellis format, a row at a time.

use crate::backend::cpu::{Row, fetch_after, vectorized};
use crate::kernels::quantised::trellis::{self, Block, LENGTH, Square};

pub(in crate::kernels::quantised) struct TrellisRows<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) row_bytes: usize,
    pub(super) scales: &'a [f32],
}

impl TrellisRows<'_> {
    pub fn expand(&self, row: usize, out: Row) {
        let bytes = &self.bytes[row * self.row_bytes..][..self.row_bytes];
        fetch_after(bytes);
        let blocks = bytes.as_chunks().0.iter().zip(self.scales.as_chunks::<LENGTH>().0);
        vectorized!(|_simd| for ((bytes, scales), out) in blocks.zip(out.as_chunks::<LENGTH>().0) {
            let block = Block::unpack(bytes);
            let values = trellis::rotate_columns(levels_by_column(&block));
            let scale = trellis::scale(block.code);
            for ((out, value), column_scale) in out.iter().zip(values.as_flattened()).zip(scales) {
                out.set(value * scale * column_scale);
            }
        });
    }
}

/// Each word of a block is a lane. Computing a level is faster than looking it up.
#[inline(always)]
fn levels_by_column(block: &Block) -> Square {
    let highs = (block.path ^ block.path << 2).to_le_bytes();
    let lows = (block.path << 1).to_le_bytes();
    let mut digits = block.digits;
    let mut columns = [[0.0; 8]; 8];
    for (at, column) in columns.iter_mut().enumerate() {
        for word in 0..8 {
            let subset = 2 * (u32::from(highs[word]) >> at & 1) + (u32::from(lows[word]) >> at & 1);
            column[word] = trellis::level((4 * (digits[word] % 10) + subset) as i32);
            digits[word] /= 10;
        }
    }
    columns
}
