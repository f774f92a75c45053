//! The grouped products for any card, type, size and alignment.

use candle_core::{DType, Result, Tensor};

use super::rows::Swiglu;
use crate::backend::cuda::packs::{BLOCK, PACK, PackedKernel};
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::backend::empty;
use crate::kernels::experts::{ExpertRows, GroupedGradient, GroupedProduct, WeightedSwiglu};
use crate::kernels::router::Routing;

/// As in `tile_product.cuh`.
const TILE: usize = 128;
const SHARED_BYTES: usize = 2 * 4 * TILE * 80;
/// Up to so many rows, or one for every other expert, few experts have two. Each row then reads its weights by itself.
const FEW_ROWS: usize = 32;
/// As in `experts_thin.cu`.
const MAX_RANK: usize = 8;
const STRIP: usize = 64;

/// As in `problem.cuh`, like the next two.
#[repr(C)]
struct Factor {
    rows: Rows,
    indices: Pointer,
    aligned: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
enum Finish {
    Store,
    Swiglu,
    SwigluBackward,
}

#[repr(C)]
struct Product {
    x: Factor,
    w: Factor,
    plus: Rows,
    out: Rows,
    swiglu: Swiglu,
    offsets: Pointer,
    row_experts: Pointer,
    alpha: f32,
    experts: i32,
    inner: i32,
    columns: i32,
    transposed: i32,
    finish: Finish,
    whole_packs: i32,
}

#[repr(C)]
struct Gradient {
    dy: Factor,
    x: Factor,
    gradient: Pointer,
    squares: Pointer,
    offsets: Pointer,
    alpha: f32,
    outputs: i32,
    inputs: i32,
}

impl Factor {
    fn new(rows: Rows, indices: Pointer, dtype: DType) -> Self {
        Self { rows, indices, aligned: rows.is_aligned(dtype.size_in_bytes()).into() }
    }

    fn of(rows: ExpertRows, routing: &Routing) -> Result<Self> {
        Ok(Self::new(Rows::of(rows.tensor())?, Pointer::to(rows.indices(routing))?, rows.tensor().dtype()))
    }
}

/// Whether the time of `op` goes to reading weights that no two rows share.
pub(super) fn has_few_rows(op: &GroupedProduct) -> bool {
    !op.transposed && op.routing.row_count() <= FEW_ROWS.max(op.routing.experts() / 2)
}

/// Whether it sums over no more than an adapter's low rank, so that its time goes to writing its result.
pub(super) fn is_thin(op: &GroupedProduct) -> bool {
    op.plus.is_none() && op.sizes().is_ok_and(|(inner, _)| inner <= MAX_RANK)
}

/// # Safety
/// As for [`Gpu::launch`].
unsafe fn launch_tiles<P>(kernel: &str, like: &Tensor, grid: [usize; 3], arguments: &P) -> Result<()> {
    let kernel = &format!("{kernel}_{}", like.dtype().as_str());
    let launch = Launch { module: "experts_portable", kernel, grid, threads: BLOCK, shared_bytes: SHARED_BYTES };
    // SAFETY: as the caller promises.
    unsafe { Gpu::of(like.device())?.launch(launch, arguments) }
}

fn multiply(op: &GroupedProduct, finish: Finish, out: Option<&Tensor>, swiglu: Swiglu) -> Result<()> {
    let GroupedProduct { routing, w, .. } = *op;
    let (inner, columns) = op.sizes()?;
    let [plus, out] = Rows::of_each([op.plus, out])?;
    let is_aligned = swiglu.matrices.iter().chain([&plus, &out]).all(|rows| rows.is_aligned(2));
    let arguments = Product {
        x: Factor::of(op.x, routing)?,
        w: Factor::new(Rows { data: Pointer::to(w)?, stride: w.dim(2)? as i64 }, Pointer::default(), w.dtype()),
        plus,
        out,
        swiglu,
        offsets: Pointer::to(&routing.offsets)?,
        row_experts: Pointer::to(&routing.row_experts)?,
        alpha: op.alpha as f32,
        experts: routing.experts() as i32,
        inner: inner as i32,
        columns: columns as i32,
        transposed: op.transposed.into(),
        finish,
        whole_packs: (is_aligned && columns.is_multiple_of(PACK) && swiglu.hidden % PACK as i32 == 0).into(),
    };
    if has_few_rows(op) {
        let factors = [arguments.x.rows, arguments.w.rows];
        let kernel = PackedKernel::new("experts_few_rows", "experts_few_rows", w, &factors, &[inner])?;
        // SAFETY: `GroupedProduct` checked the shapes against the routing. A warp has two columns.
        return unsafe { kernel.launch([columns.div_ceil(2 * BLOCK / 32), routing.row_count()], &arguments) };
    }
    if finish == Finish::Store && is_thin(op) {
        let packs = columns.div_ceil(PACK);
        let threads = packs.next_multiple_of(32).min(BLOCK);
        let kernel = PackedKernel::new("experts_thin", "experts_thin", w, &[out], &[columns])?.with_threads(threads);
        // SAFETY: `GroupedProduct` checked the shapes against the routing.
        return unsafe { kernel.launch([routing.row_count().div_ceil(STRIP), packs.div_ceil(threads)], &arguments) };
    }
    let kernel = if op.transposed { "experts_product_transposed" } else { "experts_product" };
    let slots = routing.row_count() / TILE + routing.experts();
    // SAFETY: `GroupedProduct` checked the shapes against the routing.
    unsafe { launch_tiles(kernel, w, [slots * columns.div_ceil(TILE), 1, 1], &arguments) }
}

pub(super) fn product(op: &GroupedProduct, out: &Tensor) -> Result<()> {
    multiply(op, Finish::Store, Some(out), Swiglu::default())
}

pub(super) fn product_swiglu(op: &GroupedProduct, projected: Option<&Tensor>, activated: &Tensor) -> Result<()> {
    multiply(op, Finish::Swiglu, None, Swiglu::forward(&op.routing.row_weights, projected, activated)?)
}

pub(super) fn product_swiglu_backward(
    op: &GroupedProduct,
    projected: &Tensor,
    d_projected: &Tensor,
    activated: &Tensor,
) -> Result<Tensor> {
    let activation = WeightedSwiglu { projected, weights: &op.routing.row_weights };
    let (swiglu, d_weights) = Swiglu::backward(&activation, d_projected, activated, TILE)?;
    multiply(op, Finish::SwigluBackward, None, swiglu).map(|()| d_weights)
}

pub(super) fn gradient(op: &GroupedGradient, gradient: &Tensor) -> Result<()> {
    launch_gradient(op, gradient, None)
}

/// Returns the sum of the squares, in parts.
pub(super) fn write_gradient(op: &GroupedGradient, gradient: &Tensor) -> Result<Tensor> {
    let warps = gradient_grid(gradient)?.iter().product::<usize>() * BLOCK / 32;
    let squares = empty(&[warps], DType::F32, gradient.device())?;
    launch_gradient(op, gradient, Some(&squares)).map(|()| squares)
}

fn gradient_grid(gradient: &Tensor) -> Result<[usize; 3]> {
    let (experts, outputs, inputs) = gradient.dims3()?;
    Ok([outputs.div_ceil(TILE) * inputs.div_ceil(TILE), experts, 1])
}

fn launch_gradient(op: &GroupedGradient, gradient: &Tensor, squares: Option<&Tensor>) -> Result<()> {
    let (_, outputs, inputs) = gradient.dims3()?;
    let arguments = Gradient {
        dy: Factor::of(op.dy, op.routing)?,
        x: Factor::of(op.x, op.routing)?,
        gradient: Pointer::to(gradient)?,
        squares: Pointer::to(squares)?,
        offsets: Pointer::to(&op.routing.offsets)?,
        alpha: op.alpha as f32,
        outputs: outputs as i32,
        inputs: inputs as i32,
    };
    // SAFETY: `GroupedGradient` checked the shapes against the routing.
    unsafe { launch_tiles("experts_gradient", op.x.tensor(), gradient_grid(gradient)?, &arguments) }
}
