//! Software prefetching. Kernels alternate between streaming a row and computing on it, and a processor's own
//! prefetcher idles while they compute; these ask for the memory during that time.

use super::scratch::LINE;
use super::{Matrix, Row};

/// Asks for one place of each row, to be called at every step of a loop that does not otherwise wait on memory.
#[inline(always)]
pub(crate) fn fetch(rows: &[Row], at: usize) {
    for row in rows {
        prefetch(row.as_ptr().wrapping_add(at).cast());
    }
}

/// Asks for every cache line of a row.
#[inline(always)]
pub(crate) fn fetch_row(row: Row) {
    const BYTES: usize = size_of::<[f32; LINE]>();
    let row = row.as_ptr_range();
    let mut line = row.start.map_addr(|address| address / BYTES * BYTES);
    while line < row.end {
        prefetch(line.cast());
        line = line.wrapping_add(LINE);
    }
}

/// Asks for as many bytes as `stretch` has, a page further on, for a reader that goes from one such stretch to the next.
#[inline(always)]
pub(crate) fn fetch_after(stretch: &[u8]) {
    const PAGE: usize = 4096;
    for at in (0..stretch.len()).step_by(size_of::<[f32; LINE]>()) {
        prefetch(stretch.as_ptr().wrapping_add(PAGE + at).cast());
    }
}

/// Walks over the rows of some matrices, in a given number of even instalments.
pub(super) struct Fetcher<'a> {
    matrices: &'a [Matrix<'a>],
    row: usize,
    /// Floats for each instalment, and those that are due.
    instalment: usize,
    due: usize,
}

impl<'a> Fetcher<'a> {
    #[inline(always)]
    pub fn new(matrices: &'a [Matrix<'a>], instalments: usize) -> Self {
        let floats: usize = matrices.iter().map(|matrix| matrix.height() * matrix.width()).sum();
        Self { matrices, row: 0, instalment: if floats == 0 { 0 } else { floats.div_ceil(instalments) }, due: 0 }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.due += self.instalment;
        while let [matrix, later @ ..] = self.matrices {
            if self.row == matrix.height() {
                (self.matrices, self.row) = (later, 0);
            } else if self.due >= matrix.width() {
                fetch_row(matrix.row(self.row));
                (self.row, self.due) = (self.row + 1, self.due - matrix.width());
            } else {
                return;
            }
        }
    }
}

#[inline(always)]
pub(super) fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and faults on no address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
