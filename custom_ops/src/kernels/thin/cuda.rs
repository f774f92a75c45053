//! Each function says what the kernels did not take, and leaves that alone. It depends on the shapes and the layouts alone,
//! so runs repeat.

use candle_core::{DType, Result, Tensor};

use super::{FEW_TOKENS, Sides, Span};
use crate::backend::cuda::{Gpu, Launch, Pointer, Rows};
use crate::backend::empty;
use crate::kernels::Scaled;

/// As in `fragments.cuh` and `thin.cu`.
const MAX_SPANS: usize = 8;
const MAX_GRADIENTS: usize = 16;
const TOKENS: usize = 16;
const RANKS: usize = 16;
const SLAB: usize = 32;
const WARPS: usize = 8;
const NARROW_WARPS: usize = 16;
const STRIP: usize = 2 * SLAB * WARPS;

/// The ranges of tokens are cut to give about this many blocks.
const BLOCKS: usize = 1024;

/// Mirrors `Span` in `fragments.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct KernelSpan {
    matrix: Rows,
    gradient: Rows,
    /// begin, end, first_rank, ranks, by_rank
    sizes: [i32; 5],
    scale: f32,
    is_first: i32,
}

#[derive(Default)]
#[repr(C)]
struct Arguments {
    spans: [KernelSpan; MAX_SPANS],
    wide: Rows,
    narrow: Rows,
    plus: Rows,
    out: Rows,
    copy: Rows,
    narrowed_partials: Pointer,
    gradient_partials: Pointer,
    span_count: i32,
    tokens: i32,
    columns: i32,
    range: i32,
    strips: i32,
    plus_factor: f32,
}

#[derive(Default)]
#[repr(C)]
struct Gradients {
    spans: [KernelSpan; MAX_GRADIENTS],
    wide: [Rows; MAX_GRADIENTS],
    narrow: [Rows; MAX_GRADIENTS],
    span_count: i32,
    tokens: i32,
}

pub(super) fn takes(wide: &Tensor) -> bool {
    wide.device().is_cuda() && wide.dtype() == DType::BF16 && wide.dims()[1].is_multiple_of(8)
}

/// Whether ranks can be read four at a time.
fn has_quads(rows: Rows) -> bool {
    rows.data.0.is_multiple_of(8) && rows.stride % 4 == 0
}

/// The rows of a span's matrix or gradient as it is stored; `None` if it has no contiguous ones that way.
fn stored(matrix: &Tensor, by_rank: bool) -> Result<Option<Rows>> {
    let [along, across] = if by_rank { [0, 1] } else { [1, 0] }.map(|axis| matrix.stride()[axis]);
    let rows = Rows { data: Pointer::to(matrix)?, stride: across as i64 };
    Ok((along == 1).then_some(rows))
}

/// The parts of `columns` columns and of [`RANKS`] ranks that cover a span.
fn parts(span: &Span, columns: usize) -> usize {
    (span.columns.end - span.columns.start / 8 * 8).div_ceil(columns) * span.ranks.len().div_ceil(RANKS)
}

impl Arguments {
    fn of(sides: Sides) -> Result<Option<Self>> {
        if !takes(sides.wide) || sides.spans.len() > MAX_SPANS {
            return Ok(None);
        }
        let [wide, narrow] = Rows::of_each([Some(sides.wide), Some(sides.narrow)])?;
        let tokens = sides.wide.dim(0)? as i32;
        let mut arguments = Self { wide, narrow, span_count: sides.spans.len() as i32, tokens, ..Self::default() };
        for (index, span) in sides.spans.iter().enumerate() {
            let Some(own) = KernelSpan::of(span, sides.is_first(index))? else { return Ok(None) };
            arguments.spans[index] = own;
        }
        Ok((wide.is_aligned(2) && has_quads(narrow)).then_some(arguments))
    }

    /// The tokens of a block, in a grid that is `across` blocks wide.
    fn range(&self, across: usize, shortest: usize) -> usize {
        (self.tokens as usize * across / BLOCKS).next_multiple_of(2 * TOKENS).max(shortest)
    }
}

fn launch<P>(kernel: &str, [x, y]: [usize; 2], warps: usize, like: &Tensor, arguments: &P) -> Result<bool> {
    let launch = Launch { module: "thin", kernel, grid: [x, y, 1], threads: 32 * warps, shared_bytes: 0 };
    // SAFETY: `Sides::check` saw that the spans lie inside, and `Arguments::of` that every wide access is aligned.
    unsafe { Gpu::of(like.device())?.launch(launch, arguments) }.map(|()| true)
}

impl KernelSpan {
    fn of(span: &Span, is_first: bool) -> Result<Option<Self>> {
        let Span { columns, ranks, .. } = span;
        let by_rank = span.is_by_rank();
        let gradient =
            span.gradient.as_ref().map_or(Ok(Some(Rows::default())), |gradient| stored(gradient, by_rank))?;
        let Some((matrix, gradient)) = stored(&span.matrix, by_rank)?.zip(gradient) else { return Ok(None) };
        let is_aligned = match by_rank {
            true => matrix.is_aligned(2) && (columns.start | columns.end).is_multiple_of(8),
            false => has_quads(matrix),
        };
        Ok((is_aligned && (ranks.start | ranks.end).is_multiple_of(4)).then(|| Self {
            matrix,
            gradient,
            sizes: [columns.start, columns.end, ranks.start, ranks.len(), by_rank.into()].map(|size| size as i32),
            scale: span.scale as f32,
            is_first: is_first.into(),
        }))
    }
}

pub(super) fn narrow(sides: Sides, copy: Option<&Tensor>) -> Result<bool> {
    let tokens = sides.wide.dim(0)?;
    let Some(arguments) = Arguments::of(sides)?.filter(|_| tokens <= FEW_TOKENS) else {
        return Ok(false);
    };
    let chunks = sides.firsts().map(|span| span.ranks.len().div_ceil(RANKS)).sum();
    let arguments = Arguments { out: arguments.narrow, copy: Rows::of(copy)?, ..arguments };
    launch("thin_narrow", [tokens.div_ceil(TOKENS), chunks], NARROW_WARPS, sides.wide, &arguments)
}

pub(super) fn widen(sides: Sides, plus: Option<Scaled>) -> Result<bool> {
    let Some(arguments) = Arguments::of(sides)? else { return Ok(false) };
    let added = Rows::of(plus.map(|plus| plus.tensor))?;
    if !added.is_aligned(2) {
        return Ok(false);
    }
    let (tokens, columns) = sides.wide.dims2()?;
    let across = columns.div_ceil(WARPS * SLAB);
    let range = arguments.range(across, 2 * TOKENS);
    let arguments = Arguments {
        out: arguments.wide,
        plus: added,
        plus_factor: plus.map_or(0.0, |plus| plus.factor as f32),
        columns: columns as i32,
        range: range as i32,
        ..arguments
    };
    launch("thin_widen", [tokens.div_ceil(range), across], WARPS, sides.wide, &arguments)
}

/// `all` have the same tokens, and are not empty. Gives those that the kernel does not take.
pub(super) fn add_gradients<'a>(all: &[Sides<'a>]) -> Result<Vec<Sides<'a>>> {
    let tokens = all[0].wide.dim(0)?;
    let mut trained = Vec::new();
    let mut refused = Vec::new();
    for &sides in all {
        let Some(Arguments { spans, wide, narrow, .. }) = Arguments::of(sides)?.filter(|_| tokens <= FEW_TOKENS) else {
            refused.push(sides);
            continue;
        };
        let own = sides.spans.iter().zip(spans).filter(|(span, _)| span.gradient.is_some());
        trained.extend(own.map(|(span, own)| (parts(span, SLAB), own, wide, narrow)));
    }
    for spans in trained.chunks(MAX_GRADIENTS) {
        let mut arguments = Gradients { span_count: spans.len() as i32, tokens: tokens as i32, ..Default::default() };
        for (index, &(_, span, wide, narrow)) in spans.iter().enumerate() {
            arguments.spans[index] = span;
            arguments.wide[index] = wide;
            arguments.narrow[index] = narrow;
        }
        let blocks = spans.iter().map(|&(blocks, ..)| blocks).sum();
        launch("thin_gradients", [blocks, 1], WARPS, all[0].wide, &arguments)?;
    }
    Ok(refused)
}

pub(super) fn narrow_and_add_gradients(sides: Sides, out: &Tensor) -> Result<bool> {
    let are_by_column = !sides.spans.iter().any(Span::is_by_rank);
    let Some(arguments) = Arguments::of(sides)?.filter(|_| are_by_column) else { return Ok(false) };
    let (tokens, columns) = out.dims2()?;
    let strips = sides.spans.iter().map(|span| parts(span, STRIP)).sum();
    // A block's part of the gradient is as large as 32 of its rows.
    let range = arguments.range(strips, 128);
    let ranges = tokens.div_ceil(range);
    let narrowed_partials = empty(&[strips, tokens, RANKS], DType::F32, out.device())?;
    let gradient_partials = empty(&[ranges, strips, STRIP * RANKS], DType::F32, out.device())?;
    let arguments = Arguments {
        out: Rows::of(out)?,
        narrowed_partials: Pointer::to(&narrowed_partials)?,
        gradient_partials: Pointer::to(&gradient_partials)?,
        columns: columns as i32,
        range: range as i32,
        strips: strips as i32,
        ..arguments
    };
    launch("thin_both", [strips, ranges], WARPS, out, &arguments)?;
    launch("thin_finish", [(strips * STRIP * RANKS + tokens * columns).div_ceil(32 * WARPS), 1], WARPS, out, &arguments)
}
