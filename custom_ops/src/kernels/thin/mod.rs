//! The thin products of LoRA (Hu et al., 2021, arXiv:2106.09685), for all the adapters of a projection at once.
//!
//! ```text
//! narrow:     out[:, ranks] = the sum of scale * wide[:, columns] matrix, over the spans with these ranks
//! widen:      out[:, columns] = scale * narrow[:, ranks] matrix' + factor * plus
//! gradients:  gradient += scale * wide[:, columns]' narrow[:, ranks]
//! wide: [N, C]    narrow: [N, R]    a span's matrix and gradient: [its columns, its ranks]
//! ```
//!
//! Their time goes to launches in a small step, and to reading the wide matrix in a large one. So CUDA has kernels for them
//! in bf16. Everywhere else, and for ranks that are no multiple of 4, they are one [`Gemm`] for each span.

mod composed;
#[cfg(feature = "cuda")]
mod cuda;
mod queue;

use std::ops::Range;

use candle_core::{Result, Tensor};

pub use self::queue::GradientQueue;
use super::check::{Check, has_contiguous_rows};
#[cfg(doc)]
use super::gemm::Gemm;
use super::sum::Sum;
use super::{Kernels, Scaled, wide};

/// Up to here a wide matrix stays in the cache, and one block may take a whole sum.
const FEW_TOKENS: usize = 2048;

/// Neighbouring columns of a wide matrix, and the columns of a narrow one that they meet.
pub struct Span {
    pub columns: Range<usize>,
    /// Two spans have the same ranks, or share none.
    pub ranks: Range<usize>,
    /// With contiguous rows, as an adapter's B has, or contiguous columns, as the transpose of its A has.
    pub matrix: Tensor,
    /// Wide, and laid out as `matrix` is. `None` if that is frozen, or if the op has no use for it.
    pub gradient: Option<Tensor>,
    pub scale: f64,
}

/// The two sides of some spans' gradients.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub wide: &'a Tensor,
    pub narrow: &'a Tensor,
    pub spans: &'a [Span],
}

/// How the thin products run.
#[derive(Clone, Copy)]
pub struct Thin {
    pub kernels: Kernels,
    /// As in [`Gemm`].
    pub round_operands: bool,
    /// Whether these are the few rows of [`Gemm::step`].
    pub is_step: bool,
}

/// Returns the CUDA kernels' result, if they take these arguments.
macro_rules! try_cuda {
    ($thin:expr, $function:ident($($argument:expr),*)) => {
        #[cfg(feature = "cuda")]
        if $thin.kernels == Kernels::Fused && cuda::$function($($argument),*)? {
            return Ok(());
        }
    };
}

impl Sides<'_> {
    fn check(&self) -> Result<Check<'_>> {
        let check = Check::new("thin", "wide", self.wide)?;
        let ranks = self.narrow.dims2()?.1;
        check.activation("narrow", self.narrow, ranks)?;
        for span in self.spans {
            let is_inside = span.columns.end <= check.columns && span.ranks.end <= ranks;
            check.that(is_inside && !span.columns.is_empty() && !span.ranks.is_empty(), "a span must lie inside")?;
            let dims = [span.columns.len(), span.ranks.len()];
            check.matches("a span's matrix", &span.matrix, &dims, self.wide.dtype())?;
            if let Some(gradient) = &span.gradient {
                check.matches("a span's gradient", gradient, &dims, wide(self.wide.dtype()))?;
            }
            let overlaps = |other: &Span| other.ranks.start < span.ranks.end && span.ranks.start < other.ranks.end;
            let agree = self.spans.iter().all(|other| other.ranks == span.ranks || !overlaps(other));
            check.that(agree, "two spans have the same ranks, or share none")?;
        }
        Ok(check)
    }

    /// For an op that writes `narrow`.
    fn check_covered(&self) -> Result<Check<'_>> {
        let ranks: usize = self.firsts().map(|span| span.ranks.len()).sum();
        let check = self.check()?;
        check.that(ranks == self.narrow.dim(1)?, "the spans must cover every rank").map(|()| check)
    }

    /// Whether no earlier span has the ranks of this one.
    fn is_first(&self, index: usize) -> bool {
        self.spans[..index].iter().all(|earlier| earlier.ranks != self.spans[index].ranks)
    }

    fn firsts(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter().enumerate().filter(|&(index, _)| self.is_first(index)).map(|(_, span)| span)
    }
}

impl Span {
    /// Whether it is stored as `[ranks, columns]`.
    fn is_by_rank(&self) -> bool {
        !has_contiguous_rows(self.gradient.as_ref().unwrap_or(&self.matrix))
    }
}

impl Thin {
    /// `copy` gets the same values as `out`.
    pub fn narrow(self, wide: &Tensor, spans: &[Span], out: &Tensor, copy: Option<&Tensor>) -> Result<()> {
        let sides = Sides { wide, narrow: out, spans };
        sides.check_covered()?.activation("copy", copy, out.dim(1)?)?;
        try_cuda!(self, narrow(sides, copy));
        composed::narrow(self, sides)?;
        let again = Sum { first: Scaled { factor: 1.0, tensor: out }, second: None };
        copy.map_or(Ok(()), |copy| again.run(self.kernels, copy))
    }

    /// The spans are in column order, and the columns of none get only `plus`.
    pub fn widen(self, narrow: &Tensor, spans: &[Span], plus: Option<Scaled>, out: &Tensor) -> Result<()> {
        let sides = Sides { wide: out, narrow, spans };
        let check = sides.check()?;
        check.activation("plus", plus.map(|plus| plus.tensor), check.columns)?;
        check
            .that(spans.is_sorted_by(|span, next| span.columns.end <= next.columns.start), "spans must be in order")?;
        try_cuda!(self, widen(sides, plus));
        composed::widen(self, sides, plus)
    }

    /// Of any number of projections over the same tokens. The gradients overlap nothing.
    pub fn add_gradients(self, all: &[Sides]) -> Result<()> {
        let Some(first) = all.first() else { return Ok(()) };
        let check = first.check()?;
        check.that(check.tokens > 0, "a product must not be empty")?;
        for sides in &all[1..] {
            check.activation("another wide matrix", sides.wide, sides.check()?.columns)?;
        }
        #[cfg(feature = "cuda")]
        let all = &if self.kernels == Kernels::Fused { cuda::add_gradients(all)? } else { all.to_vec() };
        all.iter().try_for_each(|&sides| composed::add_gradients(self, sides))
    }

    /// Whether [`Self::narrow_and_add_gradients`] saves time, by reading so large a matrix once.
    pub fn reads_once(self, wide: &Tensor) -> bool {
        #[cfg(feature = "cuda")]
        if self.kernels == Kernels::Fused && cuda::takes(wide) {
            return wide.dims()[0] > FEW_TOKENS;
        }
        let _ = wide;
        false
    }

    /// Writes the narrowed `sides.wide` to `out`, and adds to the spans' gradients.
    pub fn narrow_and_add_gradients(self, sides: Sides, out: &Tensor) -> Result<()> {
        let narrowed = Sides { narrow: out, ..sides };
        sides.check()?;
        narrowed.check_covered()?;
        try_cuda!(self, narrow_and_add_gradients(sides, out));
        composed::narrow(self, narrowed)?;
        composed::add_gradients(self, sides)
    }
}
