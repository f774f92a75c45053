//! What every layer needs during one pass over one batch.

use std::cell::Cell;
use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use hybrid_ops::Documents;
use hybrid_ops::backend::{self, BumpAllocator};
use hybrid_ops::kernels::fp8::ScaleRecords;
use hybrid_ops::kernels::gemm::Gemm;
use hybrid_ops::kernels::thin::{GradientQueue, Thin};
use hybrid_ops::kernels::{Kernels, Scaled, Steps, TokenIds};

use super::compute::Compute;
use super::declaration::WeightId;
use super::halved::HalvedWeights;
use super::parameters::{Direction, Parameters, Unit};
use super::piece::Piece;
use super::rope::RopeTables;
use crate::data::Batch;
use crate::random::Random;

/// On CUDA, a training pass whose residual stream has no more elements would wait on the allocator. It takes its
/// activations from a [`BumpAllocator`], whose chunks are as large as so many such streams.
pub(super) const SMALL_STREAM: usize = 1 << 20;
pub(super) const STREAMS_IN_A_CHUNK: usize = 32;

pub(super) struct Pass<'a> {
    pub compute: &'a Compute,
    pub parameters: &'a Parameters,
    pub rope: &'a RopeTables,
    pub documents: Documents,
    /// In a piece of a prompt: its decoder's slot, and the tokens before it. Else 0.
    pub slot: usize,
    pub past: usize,
    /// In a decoding step: the slot and the position of each row.
    pub steps: Option<Steps>,
    /// In a step on a CPU: copies that products read in place of their weights.
    pub halved: Option<&'a HalvedWeights>,
    /// False for a model without any, and for a pass through the base alone.
    pub has_adapters: bool,
    /// See [`Self::place_adapters_in`].
    pub has_placed_adapters: Cell<bool>,
    /// A block flushes it at the end of its backward pass.
    pub adapter_gradients: GradientQueue,
    pub allocator: BumpAllocator,
    /// In training with LoRA's dropout.
    pub dropout: Option<DropoutMasks>,
    /// In training with `precision = "fp8"`.
    pub fp8: Option<ScaleRecords>,
    /// If its tokens are only a stretch of a batch's.
    pub piece: Option<Piece>,
}

pub(super) struct DropoutMasks {
    pub rate: f64,
    /// Each token's mask is drawn from its key.
    pub keys: TokenIds,
}

impl DropoutMasks {
    /// A token's key depends on the step's stream, its piece's tokens and its place there. So the masks do not change
    /// with the way that rows are split into micro-batches and ranks.
    pub fn new(rate: f64, batch: &Batch, step: Random) -> Self {
        let mut keys = Vec::with_capacity(batch.inputs.len());
        for &length in &batch.lengths {
            let piece = &batch.inputs[keys.len()..][..length];
            let digest = piece.iter().fold(0, |digest, &id| step.u64(digest ^ u64::from(id)));
            keys.extend((0..length as u64).map(|place| step.u64(digest.wrapping_add(place)) as u32));
        }
        Self { rate, keys: TokenIds::new(keys) }
    }
}

/// `1 * tensor`.
pub(super) fn unscaled(tensor: &Tensor) -> Scaled<'_> {
    Scaled { factor: 1.0, tensor }
}

/// A copy on the CPU, in f32.
pub(super) fn on_host(tensor: &Tensor) -> Result<Tensor> {
    backend::download(tensor)?.to_dtype(DType::F32)
}

impl Pass<'_> {
    /// The pass over one piece of this one's tokens, which sees them as these `documents`.
    pub fn of_piece(&self, piece: Piece, documents: Documents) -> Self {
        let masks =
            |whole: &DropoutMasks| DropoutMasks { rate: whole.rate, keys: whole.keys.narrow(piece.rows.clone()) };
        let fp8 = self.fp8.as_ref().map(|_| ScaleRecords::default());
        Self {
            documents,
            steps: None,
            has_placed_adapters: Cell::new(false),
            adapter_gradients: GradientQueue::default(),
            allocator: BumpAllocator::default(),
            dropout: self.dropout.as_ref().map(masks),
            fp8,
            piece: Some(piece),
            ..*self
        }
    }

    pub fn kernels(&self) -> Kernels {
        self.compute.kernels
    }

    pub fn thin(&self) -> Thin {
        Thin { kernels: self.kernels(), round_operands: self.compute.round_products, is_step: self.steps.is_some() }
    }

    /// One more than the last position of any of its tokens.
    pub fn end(&self) -> usize {
        self.steps.as_ref().map_or_else(|| self.past + self.documents.longest(), Steps::longest)
    }

    /// Comes before any work on `unit`, and ends that on the unit before. A sharded model gathers its weights here.
    pub fn enter(&self, unit: Unit, direction: Direction) -> Result<()> {
        self.parameters.enter(unit, direction).map_err(candle_core::Error::msg)
    }

    /// Ends a pass that has gone backward through any unit. A sharded model sends its last gradients here.
    pub fn end_backward(&self) -> Result<()> {
        self.parameters.end_backward().map_err(candle_core::Error::msg)
    }

    pub fn value(&self, weight: WeightId) -> &Tensor {
        self.halved.and_then(|halved| halved.get(weight)).unwrap_or(&self.parameters.views(weight).value)
    }

    /// A weight with its adapters, if it is stored with room for them. A pass's first call copies them all there. A decoding
    /// step gets none, as the products of a captured one fetch their weights before earlier kernels have ended.
    pub fn place_adapters_in(&self, weight: WeightId) -> Result<Option<&Tensor>> {
        let joined = self.parameters.views(weight).joined.as_ref().filter(|_| self.steps.is_none());
        if joined.is_some() && !self.has_placed_adapters.replace(true) {
            self.parameters.adapter_copies.run(self.kernels())?;
        }
        Ok(joined)
    }

    /// The gradient of a weight that is one parameter; `None` if it is frozen.
    pub fn gradient(&self, weight: WeightId) -> Option<&Tensor> {
        self.parameters.gradients(weight).first().map(|(_, gradient)| gradient)
    }

    /// Adds `scale * dy' x` to a matrix's gradient. Frozen parts cost no product.
    pub fn add_matrix_gradient(&self, weight: WeightId, scale: f64, x: &Tensor, dy: &Tensor) -> Result<()> {
        self.add_to_gradient(weight, dy.dim(1)?, |rows, plus, gradient| {
            self.product(scale, &dy.narrow(1, rows.start, rows.len())?.t()?, x, plus, gradient)
        })
    }

    /// Calls `product(rows, plus, out)` for each run of trained rows among a matrix's first `height`. `plus` is what the
    /// gradient holds so far, and `None` for a step's first term.
    pub fn add_to_gradient(
        &self,
        weight: WeightId,
        height: usize,
        product: impl Fn(Range<usize>, Option<Scaled>, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let is_first = self.parameters.overwritten.is_first_term(weight);
        self.parameters.open_gradients(weight).iter().try_for_each(|(first_row, gradient)| {
            let rows = gradient.dim(0)?.min(height - first_row);
            let gradient = &gradient.narrow(0, 0, rows)?;
            product(*first_row..first_row + rows, (!is_first).then(|| unscaled(gradient)), gradient)
        })
    }

    /// An unwritten `[tokens, columns]` activation.
    pub fn activation(&self, columns: usize) -> Result<Tensor> {
        self.allocator.empty_rows(self.documents.tokens(), columns, self.compute.dtype, &self.compute.device)
    }

    pub fn activation_like(&self, other: &Tensor) -> Result<Tensor> {
        self.activation(other.dim(1)?)
    }

    /// An unwritten tensor of the wide type.
    pub fn wide(&self, dims: &[usize]) -> Result<Tensor> {
        backend::empty(dims, self.compute.wide(), &self.compute.device)
    }

    /// `out = alpha * a b + plus`.
    pub fn product(&self, alpha: f64, a: &Tensor, b: &Tensor, plus: Option<Scaled>, out: &Tensor) -> Result<()> {
        let op = Gemm { a, b, alpha, plus, round_operands: self.compute.round_products };
        if self.steps.is_some() { op.step(self.kernels(), out) } else { op.run(self.kernels(), out) }
    }
}
