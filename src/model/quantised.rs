//! A frozen matrix kept in a block format, and expanded on its device for each product.
//!
//! The trellis format first divides each column by its size, so that a column's error is in proportion to it. A trained
//! matrix has small weights where its input is large, and there an error of the usual size would do the most harm
//! (Müller et al., "SINQ", arXiv:2509.22944).

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use hybrid_ops::backend;
use hybrid_ops::kernels::quantised::{Expand, Format, Quantise, Step};
use hybrid_ops::kernels::{Kernels, Scaled};

use super::compute::Compute;
use crate::model::spec::Quantization;

/// A column's size is measured on this many runs of rows, spread evenly over its parameter.
const SAMPLE_RUNS: usize = 8;
const SAMPLE_RUN_ROWS: usize = 256;
/// Since the other rows may differ, no column's scale is further than this factor from 1.
const MOST_COLUMN_SCALE: f64 = 16.0;

fn blocks(format: Quantization) -> Format {
    match format {
        Quantization::Q8 => Format::Q8,
        Quantization::Q4 => Format::Q4,
        Quantization::Trellis => Format::Trellis,
    }
}

/// A row must be a whole number of blocks of this many values.
pub(crate) fn block_length(format: Quantization) -> usize {
    blocks(format).block_length()
}

/// Without column scales, which take as much as seven more rows of each parameter.
pub(super) fn bytes_an_element(format: Quantization) -> f64 {
    blocks(format).block_bytes() as f64 / block_length(format) as f64
}

pub(super) fn row_bytes(format: Quantization, columns: usize) -> usize {
    blocks(format).row_bytes(columns)
}

/// The values that a model computes with, once `matrix` is quantised.
#[cfg(test)]
pub(crate) fn as_quantised(matrix: &Tensor, format: Quantization) -> Result<Tensor> {
    let (rows, columns) = matrix.dims2()?;
    let plain =
        QuantisedMatrix::zeros([rows, columns], &[0], format, &super::tests::on_cpu(DType::F32, Kernels::Candle))?;
    plain.fit_columns(&(0..rows), matrix)?;
    plain.set_rows(&(0..rows), matrix)?;
    plain.expanded(DType::F32)
}

/// The rows of a parameter of `rows` that [`QuantisedMatrix::fit_columns`] wants to see.
pub(super) fn sample_of(rows: usize) -> Vec<Range<usize>> {
    let run = |index: usize| {
        let first = index * rows / SAMPLE_RUNS;
        first..((index + 1) * rows / SAMPLE_RUNS).min(first + SAMPLE_RUN_ROWS)
    };
    if rows <= SAMPLE_RUNS * SAMPLE_RUN_ROWS {
        std::iter::once(0..rows).collect()
    } else {
        (0..SAMPLE_RUNS).map(run).collect()
    }
}

/// One or more parameters, one below the other.
#[derive(Clone)]
pub(super) struct QuantisedMatrix {
    format: Quantization,
    columns: usize,
    kernels: Kernels,
    /// `[rows, row_bytes]`
    bytes: Tensor,
    /// Each parameter's first row and its f32 scales, from the top. They hold down to the next entry's row.
    column_scales: Vec<(usize, Tensor)>,
}

impl QuantisedMatrix {
    /// Its parameters begin at `first_rows`. Their scales get their place now: made later, between the large temporaries of
    /// loading, each would split a card's free memory.
    pub fn zeros(
        [rows, columns]: [usize; 2],
        first_rows: &[usize],
        format: Quantization,
        compute: &Compute,
    ) -> Result<Self> {
        let Compute { device, kernels, .. } = compute;
        let row_bytes = row_bytes(format, columns);
        let bytes = backend::zeros(&[rows.max(1), row_bytes], DType::U8, device)?.narrow(0, 0, rows)?;
        let ones = |&first_row: &usize| Ok((first_row, Tensor::from_vec(vec![1f32; columns], columns, device)?));
        let scaled = first_rows.iter().filter(|_| blocks(format).has_column_scales());
        Ok(Self { format, columns, kernels: *kernels, bytes, column_scales: scaled.map(ones).collect::<Result<_>>()? })
    }

    /// The same matrix, with all its rows in `bytes`.
    pub fn over(&self, bytes: Tensor) -> Self {
        Self { bytes, ..self.clone() }
    }

    pub fn has_column_scales(&self) -> bool {
        blocks(self.format).has_column_scales()
    }

    /// Chooses the column scales of the parameter in `rows` from a `sample` of its rows. All its rows must be set after.
    pub fn fit_columns(&self, rows: &Range<usize>, sample: &Tensor) -> Result<()> {
        let Some((_, scales)) = self.column_scales.iter().find(|(first_row, _)| *first_row == rows.start) else {
            return Ok(());
        };
        // Each row counts the same, whatever its size.
        let squares = self.in_f32(sample)?.sqr()?;
        let shares = squares.broadcast_div(&(squares.mean_keepdim(1)? + f64::from(f32::MIN_POSITIVE))?)?;
        let sizes = shares.mean(0)?.sqrt()?.clamp(MOST_COLUMN_SCALE.recip(), MOST_COLUMN_SCALE)?;
        // Rounded, so that devices which add in other orders seldom differ.
        backend::assign(scales, &sizes.to_dtype(DType::BF16)?.to_dtype(DType::F32)?)
    }

    /// The bytes of the rows from `first_row` on. `values` may have any type and device.
    pub fn encode(&self, first_row: usize, values: &Tensor) -> Result<Tensor> {
        let values = self.in_f32(values)?;
        let count = values.dim(0)?;
        let bytes = backend::empty(&[count, row_bytes(self.format, self.columns)], DType::U8, values.device())?;
        for (run, scales) in self.runs(&(first_row..first_row + count)) {
            let part = |matrix: &Tensor| matrix.narrow(0, run.start - first_row, run.len());
            Quantise { format: blocks(self.format), values: &part(&values)?, column_scales: scales.as_ref() }
                .run(self.kernels, &part(&bytes)?)?;
        }
        Ok(bytes)
    }

    /// Blocks never span rows, so the other rows keep their bits.
    pub fn set_rows(&self, rows: &Range<usize>, values: &Tensor) -> Result<()> {
        backend::assign(&self.bytes.narrow(0, rows.start, rows.len())?, &self.encode(rows.start, values)?)
    }

    pub fn expanded(&self, dtype: DType) -> Result<Tensor> {
        self.expanded_rows(&(0..self.bytes.dim(0)?), dtype)
    }

    pub fn expanded_rows(&self, rows: &Range<usize>, dtype: DType) -> Result<Tensor> {
        self.expand(rows, None, dtype)
    }

    /// The `rows` of one parameter that stacks experts. Those of an expert without tokens are left unwritten; `offsets`
    /// is u32 `[experts + 1]`, and says where each one's tokens start.
    pub fn expanded_experts(&self, rows: &Range<usize>, offsets: &Tensor, dtype: DType) -> Result<Tensor> {
        self.expand(rows, Some(offsets), dtype)
    }

    fn expand(&self, rows: &Range<usize>, offsets: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
        let device = self.bytes.device();
        let out =
            backend::empty(&[rows.len(), self.columns], if device.is_cpu() { DType::F32 } else { dtype }, device)?;
        for (run, scales) in self.runs(rows) {
            let bytes = &self.bytes.narrow(0, run.start, run.len())?;
            let offsets = offsets.filter(|_| run == *rows);
            Expand { format: blocks(self.format), bytes, column_scales: scales.as_ref(), offsets }
                .run(self.kernels, &out.narrow(0, run.start - rows.start, run.len())?)?;
        }
        out.to_dtype(dtype)
    }

    /// `out = alpha * x W' + plus` for the few rows of a decoding step, with as many rows of W as `out` has columns.
    pub fn step(&self, x: &Tensor, alpha: f64, plus: Option<Scaled>, out: &Tensor) -> Result<()> {
        self.runs(&(0..out.dim(1)?)).into_iter().try_for_each(|(run, scales)| {
            let own = |matrix: &Tensor| matrix.narrow(1, run.start, run.len());
            let bytes = &self.bytes.narrow(0, run.start, run.len())?;
            let weight = Expand { format: blocks(self.format), bytes, column_scales: scales.as_ref(), offsets: None };
            let term = plus.map(|plus| own(plus.tensor)).transpose()?;
            let plus = plus.zip(term.as_ref()).map(|(plus, tensor)| Scaled { tensor, ..plus });
            Step { x, weight, alpha, plus }.run(self.kernels, &own(out)?)
        })
    }

    /// `rows`, cut wherever the column scales change.
    fn runs(&self, rows: &Range<usize>) -> Vec<(Range<usize>, Option<Tensor>)> {
        let all = &self.column_scales;
        if all.is_empty() {
            return vec![(rows.clone(), None)];
        }
        let ends = all[1..].iter().map(|(first_row, _)| *first_row).chain([usize::MAX]);
        let run = |((first, scales), end): (&(usize, Tensor), usize)| {
            (rows.start.max(*first)..rows.end.min(end), Some(scales.clone()))
        };
        all.iter().zip(ends).map(run).filter(|(run, _)| !run.is_empty()).collect()
    }

    /// A contiguous copy on this matrix's device.
    fn in_f32(&self, values: &Tensor) -> Result<Tensor> {
        let wide = backend::empty(values.dims(), DType::F32, self.bytes.device())?;
        backend::assign(&wide, values)?;
        Ok(wide)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::model::tests::relative_error;
    use crate::random::Random;

    #[test]
    fn a_small_column_has_as_small_an_error_in_the_trellis_format() {
        let random = Random::new(1, "columns");
        let value = |at: u64| random.normal_pair(at)[0] * if at % 64 == 5 { 0.1 } else { 1.0 };
        let matrix = Tensor::from_iter((0..256 * 64).map(value), &Device::Cpu).unwrap().reshape((256, 64)).unwrap();
        let column = |matrix: &Tensor| matrix.narrow(1, 5, 1).unwrap();
        let error = |format| relative_error(&column(&as_quantised(&matrix, format).unwrap()), &column(&matrix));
        assert!(error(Quantization::Trellis) < 0.07 && error(Quantization::Q4) > 0.5);
    }

    #[test]
    fn a_sample_is_bounded_and_spread_over_all_rows() {
        assert_eq!(sample_of(7).pop(), Some(0..7));
        for rows in [2048, 2049, 262_144] {
            let runs = sample_of(rows);
            assert_eq!(runs.iter().map(Range::len).sum::<usize>(), 2048);
            assert!(runs.is_sorted_by(|run, next| run.end <= next.start));
            assert!((rows * 7 / 8..=rows).contains(&runs.last().unwrap().end));
        }
    }
}
