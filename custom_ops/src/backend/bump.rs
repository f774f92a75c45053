//! Matrices that are cut from a few large allocations, for a pass that would wait on the card's allocator.
//!
//! No place is given out twice, and a chunk is freed with the last of its matrices. So one that lives long holds the
//! memory of its neighbours.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};

use super::memory::{empty, empty_rows, row_stride};

/// In elements. It is at least the allocator's own, which cuBLASLt's choices depend on.
const ALIGNMENT: usize = 256;

/// The default allocates each matrix by itself.
#[derive(Default)]
pub struct BumpAllocator {
    /// Of each chunk.
    elements: usize,
    /// The newest chunk, and how much of it is taken.
    open: Cell<Option<(Tensor, usize)>>,
}

impl BumpAllocator {
    pub fn with_chunks_of(elements: usize) -> Self {
        Self { elements, open: Cell::default() }
    }

    /// As [`empty_rows`]. All calls must name one device.
    pub fn empty_rows(&self, rows: usize, columns: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        let stride = row_stride(columns, dtype, device)?;
        let length = rows.saturating_mul(stride);
        // A larger one would leave too much of a chunk unused.
        if !(1..=self.elements / 3).contains(&length) {
            return empty_rows(rows, columns, dtype, device);
        }
        let fits = |(chunk, taken): &(Tensor, usize)| chunk.dtype() == dtype && taken + length <= self.elements;
        let (chunk, taken) = match self.open.take().filter(fits) {
            Some(open) => open,
            None => (empty(&[self.elements], dtype, device)?, 0),
        };
        let matrix = chunk.narrow(0, taken, length)?.reshape((rows, stride))?.narrow(1, 0, columns);
        self.open.set(Some((chunk, taken + length.next_multiple_of(ALIGNMENT))));
        matrix
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{assign, download};

    #[test]
    fn no_two_matrices_overlap() -> Result<()> {
        let allocator = BumpAllocator::with_chunks_of(3000);
        let mut all = Vec::new();
        for index in 0..40 {
            let dims = [1 + index % 9, 1 + index * 37 % 150];
            let matrix = allocator.empty_rows(dims[0], dims[1], DType::F32, &Device::Cpu)?;
            assign(&matrix, &Tensor::full(index as f32, &dims, &Device::Cpu)?)?;
            all.push(matrix);
        }
        assert!(all.iter().filter(|matrix| matrix.layout().start_offset() > 0).count() > 15);
        for (index, matrix) in all.iter().enumerate() {
            assert!(download(matrix)?.flatten_all()?.to_vec1::<f32>()?.iter().all(|&value| value == index as f32));
        }
        Ok(())
    }
}
