//! A frozen matrix that is stored with room for its adapters, so that they can run inside its products at no cost.
//!
//! ```text
//! [ W  scale B ]    forward:   [x, x A'] times the upper rows, transposed
//! [ A  0       ]    backward:  [dy, scale dy B] times the left columns
//! ```
//!
//! The adapters train in the flat buffers, so a pass copies them here first.

use candle_core::Result;
use hybrid_ops::backend;
use hybrid_ops::kernels::copies::{Copies, ScaledCopy};

use super::stack::{Stack, WeightViews};
use crate::model::compute::Compute;
use crate::model::declaration::Adapted;

/// Rows start on cache lines.
const ROW_ALIGNMENT: usize = 64;

/// What is stored for a matrix of these `dims`; `None` if it has too many ranks to be joined.
pub(in crate::model) fn joined_dims([rows, columns]: [usize; 2], adapted: &Adapted) -> Option<[usize; 2]> {
    let ranks = adapted.joined_ranks();
    (ranks <= Adapted::MOST_JOINED).then(|| [rows + ranks, (columns + ranks).next_multiple_of(ROW_ALIGNMENT)])
}

/// Zeros, if `stack` is to be stored so.
pub(super) fn allocate(stack: &Stack, adapted: Option<&Adapted>, compute: &Compute) -> Result<Option<WeightViews>> {
    let adapted = adapted.filter(|_| compute.joins_in_place && !stack.has_trained_part());
    let Some(dims) = adapted.and_then(|adapted| joined_dims([stack.rows, stack.row_length], adapted)) else {
        return Ok(None);
    };
    let joined = backend::zeros(&dims, stack.dtype, &compute.device)?;
    let value = joined.narrow(0, 0, stack.rows)?.narrow(1, 0, stack.row_length)?;
    Ok(Some(WeightViews { value, joined: Some(joined), quantised: None, gradients: Vec::new() }))
}

/// Of every adapter to its place.
pub(super) fn copies(all: &[Adapted], views: &[WeightViews]) -> Result<Copies> {
    let mut copies = Vec::new();
    for adapted in all {
        let WeightViews { value, joined: Some(joined), .. } = &views[adapted.base.0] else { continue };
        let (outputs, inputs) = value.dims2()?;
        let from = views[adapted.a.0].value.narrow(0, 0, adapted.ranks)?;
        let to = joined.narrow(0, outputs, adapted.ranks)?.narrow(1, 0, inputs)?;
        copies.push(ScaledCopy { from, factor: 1.0, to });
        for span in &adapted.spans {
            let from = span.rows_of(&views[span.b.0].value)?;
            copies.push(ScaledCopy { from, factor: span.scale, to: span.place_in(joined, inputs)? });
        }
    }
    Copies::new(copies)
}
