//! Frozen matrices in blocks of a few bits a value, and their expansion for a product.
//!
//! ```text
//! W: [rows, columns]    bytes: [rows, row_bytes], u8    column scales: [columns], f32
//!
//! q8_0, q4_0:  W[r, c] = d[block] q[r, c]           blocks of 32, with an f16 d: llama.cpp's, bit for bit
//! trellis:     W[r, c] = scale[c] (H y[block])[c]   blocks of 64; see trellis.rs
//! ```
//!
//! No block spans rows, a row starts on a multiple of 4 bytes, and bytes of zero expand to zeros. Every form of
//! [`Quantise`] gives the same bytes.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod metal;
mod reference;
mod step;
mod trellis;

use candle_core::{DType, Result, Tensor};

pub use self::step::Step;
use super::Kernels;
use super::check::Check;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Q8,
    Q4,
    Trellis,
}

impl Format {
    /// A row must be a whole number of blocks of this many values.
    pub fn block_length(self) -> usize {
        match self {
            Self::Q8 | Self::Q4 => 32,
            Self::Trellis => trellis::LENGTH,
        }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q8 => 34,
            Self::Q4 => 18,
            Self::Trellis => trellis::BYTES,
        }
    }

    pub fn row_bytes(self, columns: usize) -> usize {
        (columns / self.block_length() * self.block_bytes()).next_multiple_of(4)
    }

    pub fn has_column_scales(self) -> bool {
        self == Self::Trellis
    }

    /// For `rows` rows as wide as the first argument of `check`.
    fn check_stored(self, check: &Check, rows: usize, bytes: &Tensor, column_scales: Option<&Tensor>) -> Result<()> {
        check.quotient("a row's blocks", check.columns, self.block_length())?;
        check.matches("bytes", bytes, &[rows, self.row_bytes(check.columns)], DType::U8)?;
        check.that(column_scales.is_some() == self.has_column_scales(), "only the trellis has column scales")?;
        if let Some(scales) = column_scales {
            check.matches("column_scales", scales, &[check.columns], DType::F32)?;
        }
        check.that(
            lies_on(bytes, 4) && column_scales.is_none_or(is_aligned),
            "the weight must be contiguous and aligned",
        )
    }

    fn check(self, check: &Check, values: &Tensor, bytes: &Tensor, column_scales: Option<&Tensor>) -> Result<()> {
        self.check_stored(check, check.tokens, bytes, column_scales)?;
        check.that(is_aligned(values), "the values must be contiguous and aligned")
    }
}

fn lies_on(tensor: &Tensor, elements: usize) -> bool {
    tensor.is_contiguous() && tensor.layout().start_offset().is_multiple_of(elements)
}

fn is_aligned(tensor: &Tensor) -> bool {
    lies_on(tensor, if tensor.device().is_cuda() { 8 } else { 1 })
}

pub struct Quantise<'a> {
    pub format: Format,
    /// In f32.
    pub values: &'a Tensor,
    pub column_scales: Option<&'a Tensor>,
}

impl Quantise<'_> {
    pub fn run(&self, kernels: Kernels, bytes: &Tensor) -> Result<()> {
        let check = Check::new("quantise", "values", self.values)?;
        check.that(self.values.dtype() == DType::F32, "the values must be f32")?;
        self.format.check(&check, self.values, bytes, self.column_scales)?;
        dispatch!("quantise", kernels, self.values, quantise(self, bytes))
    }
}

pub struct Expand<'a> {
    pub format: Format,
    pub bytes: &'a Tensor,
    pub column_scales: Option<&'a Tensor>,
    /// For stacked experts, u32 `[experts + 1]`: where each one's tokens start. One without tokens may be left unwritten.
    pub offsets: Option<&'a Tensor>,
}

impl Expand<'_> {
    pub fn run(&self, kernels: Kernels, out: &Tensor) -> Result<()> {
        let check = Check::new("expand", "out", out)?;
        self.format.check(&check, out, self.bytes, self.column_scales)?;
        if let Some(offsets) = self.offsets {
            check.matches("offsets", offsets, &[offsets.elem_count()], DType::U32)?;
            check.that(offsets.is_contiguous(), "the offsets must be contiguous")?;
            check.quotient("an expert's rows", check.tokens, offsets.elem_count().saturating_sub(1))?;
        }
        dispatch!("expand", kernels, out, expand(self, out))
    }

    /// Of each expert; without experts, all.
    fn rows_an_expert(&self) -> usize {
        self.bytes.dims()[0] / self.offsets.map_or(1, |offsets| offsets.elem_count() - 1)
    }
}
