//! What every instance of the product kernel takes, as in `pipeline.cuh` and `schedules.cuh`.

use candle_core::{DType, Result, Tensor};

use crate::backend::cuda::{Gpu, Launch, Pointer, Rows, TensorMap};

/// As in `tile.cuh`.
pub(super) const TILE_COLUMNS: usize = 256;
pub(super) const MAX_GROUPS: usize = 1024;
pub(super) const MULTIPLYING_WARPS: usize = 8;
const TILE_ROWS: usize = 128;
const PANEL: usize = 64;
const THREADS: usize = 384;
const SHARED_BYTES: usize = 227 * 1024;
const CLUSTER: usize = 2;
/// A B of up to so many elements, or twice that with its gate, stays in L2 while whole rows of the result are written.
const CACHED_WEIGHTS: usize = 3 << 20;

/// A matrix with contiguous rows, or some of its rows.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
    pub matrix: &'a Tensor,
    /// The u32 index in `matrix` of each row.
    pub indices: Option<&'a Tensor>,
}

#[repr(C)]
pub(crate) struct Operands {
    a: TensorMap,
    b: TensorMap,
    source: Rows,
    indices: Pointer,
    pair_offset: i32,
}

#[repr(C)]
pub(crate) struct Shape {
    pub offsets: Pointer,
    pub groups: i32,
    pub rows: i32,
    pub columns: i32,
    pub inners: i32,
    pub b_stride: i32,
    pub band: i32,
}

impl Shape {
    /// Of a product with one group.
    pub fn dense(sizes: [usize; 3]) -> Self {
        let band = if sizes[1] * sizes[2] <= CACHED_WEIGHTS { 1 } else { 8 };
        let [rows, columns, inners] = sizes.map(|size| size as i32);
        Self { offsets: Pointer::default(), groups: 1, rows, columns, inners, b_stride: 0, band }
    }

    /// Groups seldom have the rows for a band.
    pub fn grouped(sizes: [usize; 3], offsets: &Tensor) -> Result<Self> {
        let groups = offsets.elem_count() as i32 - 1;
        Ok(Self { offsets: Pointer::to(offsets)?, groups, band: 1, ..Self::dense(sizes) })
    }
}

impl Factor<'_> {
    pub(super) fn rows(self) -> Result<usize> {
        self.indices.unwrap_or(self.matrix).dim(0)
    }
}

impl Operands {
    pub fn new(a: Factor, b: &Tensor, pair_offset: usize) -> Result<Self> {
        Ok(Self {
            a: if a.indices.is_some() { TensorMap::default() } else { TensorMap::clipped(a.matrix, 1, PANEL)? },
            b: TensorMap::clipped(b, 1, PANEL)?,
            source: Rows::of(a.matrix)?,
            indices: Pointer::to(a.indices)?,
            pair_offset: pair_offset as i32,
        })
    }
}

/// Whether the card and all of `matrices` suit the kernel.
pub(crate) fn takes<'t>(first: &'t Tensor, others: impl IntoIterator<Item = Option<&'t Tensor>>) -> Result<bool> {
    // A tensor map's coordinates, and the kernel's strides in bytes, have 32 bits.
    const LIMIT: usize = 1 << 30;
    for matrix in others.into_iter().flatten().chain([first]) {
        let (rows, columns) = matrix.dims2()?;
        let layout = Rows::of(matrix)?;
        let is_aligned = layout.is_aligned(2) && columns.is_multiple_of(8);
        if matrix.dtype() != DType::BF16 || !is_aligned || rows == 0 || rows.max(layout.stride as usize) >= LIMIT {
            return Ok(false);
        }
    }
    Ok(Gpu::of(first.device())?.hopper)
}

/// The share of the card's time that goes to a dense result of `rows` x `columns`, and not to the padding of its tiles
/// or to blocks that idle in the last round.
fn busy_share(gpu: &Gpu, rows: usize, columns: usize) -> f64 {
    let tiles = rows.div_ceil(CLUSTER * TILE_ROWS) * columns.div_ceil(TILE_COLUMNS);
    let rounded_up = tiles.next_multiple_of(gpu.multiprocessors / CLUSTER);
    (rows * columns) as f64 / (rounded_up * CLUSTER * TILE_ROWS * TILE_COLUMNS) as f64
}

/// What the kernel saves on each element of a result, in steps of the summed axis: the `worth` of what its epilogue
/// absorbs, less the idle part of its tiles.
pub(crate) fn gain(gpu: &Gpu, [rows, columns, inners]: [usize; 3], worth: f64) -> f64 {
    inners as f64 + worth - inners as f64 / busy_share(gpu, rows, columns)
}

/// One for each multiprocessor.
pub(super) fn blocks(gpu: &Gpu) -> usize {
    gpu.multiprocessors / CLUSTER * CLUSTER
}

/// # Safety
/// As for [`Gpu::launch`].
pub(crate) unsafe fn launch<P>(module: &'static str, kernel: &str, like: &Tensor, arguments: &P) -> Result<()> {
    let gpu = Gpu::of(like.device())?;
    let grid = [blocks(gpu), 1, 1];
    // SAFETY: as the caller promises.
    unsafe { gpu.launch(Launch { module, kernel, grid, threads: THREADS, shared_bytes: SHARED_BYTES }, arguments) }
}
