use candle_core::{Result, Tensor};

use super::trellis::{LEVEL_COUNT, LEVELS};
use super::{Expand, Format, Quantise};
use crate::backend::cuda::{Gpu, Launch, Pointer};

const THREADS: usize = 256;
/// The rows and the columns that a thread expands.
const EXPANDED_TILE: [usize; 2] = [4, 8];
/// Rows are launched in runs of fewer values than this, so that a kernel counts in 32 bits.
const MOST_VALUES: usize = 1 << 31;

#[repr(C)]
struct Arguments {
    values: Pointer,
    bytes: Pointer,
    column_scales: Pointer,
    offsets: Pointer,
    first_row: u32,
    rows: u32,
    columns: u32,
    row_bytes: u32,
    rows_an_expert: u32,
    levels: [f32; LEVEL_COUNT],
}

/// In the kernels' names.
pub(super) fn name_of(format: Format) -> &'static str {
    match format {
        Format::Q8 => "q8",
        Format::Q4 => "q4",
        Format::Trellis => "trellis",
    }
}

/// `values` is what is read or written beside the bytes of `op`. A thread takes a tile of that height and width.
fn launch(verb: &str, op: &Expand, values: &Tensor, [height, width]: [usize; 2]) -> Result<()> {
    let (rows, columns) = values.dims2()?;
    let kernel = &format!("{verb}_{}_{}", name_of(op.format), values.dtype().as_str());
    for first_row in (0..rows).step_by(MOST_VALUES / columns) {
        let count = (MOST_VALUES / columns).min(rows - first_row);
        let arguments = Arguments {
            values: Pointer::to(&values.narrow(0, first_row, count)?)?,
            bytes: Pointer::to(&op.bytes.narrow(0, first_row, count)?)?,
            column_scales: Pointer::to(op.column_scales)?,
            offsets: Pointer::to(op.offsets)?,
            first_row: first_row as u32,
            rows: count as u32,
            columns: columns as u32,
            row_bytes: op.format.row_bytes(columns) as u32,
            rows_an_expert: op.rows_an_expert() as u32,
            levels: *LEVELS,
        };
        let grid = [(count.div_ceil(height) * columns / width).div_ceil(THREADS), 1, 1];
        let launch = Launch { module: "quantised", kernel, grid, threads: THREADS, shared_bytes: 0 };
        // SAFETY: the op's `run` checked the shapes, the types and the alignment.
        unsafe { Gpu::of(values.device())?.launch(launch, &arguments) }?;
    }
    Ok(())
}

pub(super) fn quantise(op: &Quantise, bytes: &Tensor) -> Result<()> {
    let stored = Expand { format: op.format, bytes, column_scales: op.column_scales, offsets: None };
    launch("quantise", &stored, op.values, [1, op.format.block_length()])
}

pub(super) fn expand(op: &Expand, out: &Tensor) -> Result<()> {
    launch("expand", op, out, EXPANDED_TILE)
}
