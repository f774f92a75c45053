//! The parameters of one `WeightId`, which lie one below the other and act as one matrix.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::flat::ALIGNMENT;
use crate::model::compute::Compute;
use crate::model::declaration::{ParameterInfo, Role};
use crate::model::quantised::QuantisedMatrix;
use crate::model::spec::{LoraSpec, Quantization};

/// A matrix is followed by rows of zeros, up to a multiple of this. cuBLASLt has its fast kernels only for such sizes,
/// and neither a GDN projection nor a vocabulary need be one. The optimizer never touches these rows.
pub(in crate::model) const ROW_MULTIPLE: usize = 8;

/// A `WeightId`, as its layer uses it: a matrix comes with its rows of zeros.
#[derive(Clone)]
pub(in crate::model) struct WeightViews {
    /// Without rows, if the weight is quantised.
    pub value: Tensor,
    /// The larger matrix that `value` is the corner of, if it is stored with room for its adapters.
    pub joined: Option<Tensor>,
    pub quantised: Option<Arc<QuantisedMatrix>>,
    /// For each run of trainable rows: the first row, and the gradient.
    pub gradients: Vec<(usize, Tensor)>,
}

pub(super) struct Stack<'a> {
    pub parts: Vec<Part<'a>>,
    /// With the rows of zeros.
    pub rows: usize,
    pub row_length: usize,
    /// The type that kernels read.
    pub dtype: DType,
    pub format: Option<Quantization>,
    /// Whether a frozen part keeps a copy in full precision on the host. LoRA's base does not, as it is never saved.
    pub keeps_exact: bool,
}

pub(super) struct Part<'a> {
    pub info: &'a ParameterInfo,
    /// Of the stack.
    pub rows: Range<usize>,
    pub is_trained: bool,
}

impl<'a> Stack<'a> {
    pub fn new(
        infos: &'a [ParameterInfo],
        compute: &Compute,
        lora: Option<&LoraSpec>,
        trainable: &dyn Fn(&str) -> bool,
    ) -> Self {
        let mut rows = 0..0;
        let parts = Vec::from_iter(infos.iter().map(|info| {
            rows = rows.end..rows.end + info.shape[0];
            Part { info, rows: rows.clone(), is_trained: trainable(&info.name) }
        }));
        let first = &infos[0];
        let dtype = if first.is_matrix { compute.dtype } else { compute.wide() };
        let is_quantisable = first.role == Role::Projection && !parts.iter().any(|part| part.is_trained);
        Self {
            parts,
            rows: if first.is_matrix { rows.end.next_multiple_of(ROW_MULTIPLE) } else { rows.end },
            row_length: first.shape[1..].iter().product(),
            dtype,
            format: lora.and_then(|lora| lora.quantize).filter(|_| is_quantisable),
            keeps_exact: dtype != compute.wide() && lora.is_none(),
        }
    }

    /// Zeros, with room for `rows` of its rows.
    pub fn quantised(&self, rows: usize, format: Quantization, compute: &Compute) -> Result<QuantisedMatrix> {
        let first_rows = Vec::from_iter(self.parts.iter().map(|part| part.rows.start));
        QuantisedMatrix::zeros([rows, self.row_length], &first_rows, format, compute)
    }

    pub fn has_trained_part(&self) -> bool {
        self.parts.iter().any(|part| part.is_trained)
    }

    pub fn elements(&self) -> usize {
        self.rows * self.row_length
    }

    /// What it takes of a buffer that it shares with others.
    pub fn room(&self) -> usize {
        self.elements().next_multiple_of(ALIGNMENT)
    }

    /// The elements of some rows, if the stack begins at `start`.
    pub fn span(&self, start: usize, rows: &Range<usize>) -> Range<usize> {
        start + rows.start * self.row_length..start + rows.end * self.row_length
    }

    /// Some rows of a flat tensor that starts where the stack does.
    pub fn view(&self, stored: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
        let dims = [&[rows.len()], &self.parts[0].info.shape[1..]].concat();
        stored.narrow(0, rows.start * self.row_length, rows.len() * self.row_length)?.reshape(dims)
    }

    /// The rows of zeros.
    pub fn padding(&self) -> Range<usize> {
        self.parts.last().map_or(0, |part| part.rows.end)..self.rows
    }

    /// Both tensors are flat, and start where the stack does.
    pub fn dense_views(&self, value: &Tensor, gradient: Option<&Tensor>) -> Result<WeightViews> {
        let mut runs = Vec::<Range<usize>>::new();
        for part in self.parts.iter().filter(|part| part.is_trained) {
            match runs.last_mut() {
                Some(run) if run.end == part.rows.start => run.end = part.rows.end,
                _ => runs.push(part.rows.clone()),
            }
        }
        if let Some(run) = runs.last_mut().filter(|run| run.end == self.padding().start) {
            run.end = self.rows;
        }
        let gradients =
            gradient.into_iter().flat_map(|all| runs.iter().map(|run| Ok((run.start, self.view(all, run)?))));
        let gradients = gradients.collect::<Result<_>>()?;
        Ok(WeightViews { value: self.view(value, &(0..self.rows))?, joined: None, quantised: None, gradients })
    }

    pub fn quantised_views(&self, matrix: Arc<QuantisedMatrix>) -> Result<WeightViews> {
        let value = Tensor::zeros((0, self.row_length), DType::F32, &Device::Cpu)?;
        Ok(WeightViews { value, joined: None, quantised: Some(matrix), gradients: Vec::new() })
    }
}
