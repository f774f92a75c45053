//! A sublayer is the function inside a residual branch, from `[tokens, width]` to the same. It owns all its weights;
//! the branch adds the norm and the residual connection.
//!
//! There is no autograd here. A forward pass returns a [`Tape`] with what its backward pass needs, and the backward
//! pass consumes it, which frees the activations as it goes.

use std::fmt::Display;
use std::iter::Sum;

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::norm::Norm;

use crate::model::compute::Compute;
use crate::model::pass::Pass;
use crate::model::projection::{Epilogue, Forms, Operand, PendingBackward};

pub(in crate::model) trait Sublayer: Send + Sync {
    /// The forward pass, as far as the backward pass needs it. [`Tape::output`] does the rest.
    fn forward_to_tape<'a>(&'a self, pass: &Pass, x: Operand) -> Result<Box<dyn Tape<'a> + 'a>>;

    /// The same for the output of `norm`, if its first product can absorb that. Otherwise it does nothing.
    fn absorb_norm<'a>(&'a self, _pass: &Pass, _norm: &Norm) -> Result<Option<Box<dyn Tape<'a> + 'a>>> {
        Ok(None)
    }

    /// What [`Self::forward_to_tape`] reads of `x`, so that the norm before it can write just that. Plain values must serve too.
    fn input_forms(&self, _pass: &Pass) -> Forms {
        Forms::PLAIN
    }

    /// What it carries from token to token, for `slots` sequences.
    fn decoding_state(&self, compute: &Compute, slots: usize) -> Result<Box<dyn DecodingState + '_>>;

    /// What it computes on the way, for one document. `output` is the input of its last projection.
    fn inspect(&self, pass: &Pass, x: &Tensor) -> Result<NamedTensors>;

    /// Whether its passes may be [pieces](crate::model::piece) that cut through a document. They may where it takes
    /// each token by itself.
    fn takes_pieces(&self) -> bool {
        true
    }

    /// For each token of documents of `seq_len`.
    fn cost(&self, seq_len: usize) -> Cost;
}

pub(in crate::model) trait Tape<'a> {
    /// Called at most once.
    fn output(&mut self, pass: &Pass, epilogue: Epilogue) -> Result<Tensor>;

    /// From the gradient of an output whose epilogue had `scale`. It adds to the weights' gradients on the way, but
    /// leaves those that need the sublayer's input to the caller.
    fn backward(self: Box<Self>, pass: &Pass, scale: f64, dy: Operand) -> Result<PendingBackward<'a>>;

    /// Means over the pass's tokens, as wide vectors that stay on the device; those of pieces are averaged. An
    /// auxiliary loss is reported as one of them.
    fn metrics(&self) -> NamedTensors {
        NamedTensors::new()
    }

    /// Comes just before [`Self::backward`], which is to add the gradient of its auxiliary loss `weight` times.
    /// `metrics` are those of all the sublayers, for a loss that pools them.
    fn weigh_auxiliary_loss(&mut self, _weight: f64, _metrics: &NamedTensors) {}
}

pub(in crate::model) trait DecodingState {
    /// The sublayer's output for the pass's step, or else for the next piece of its slot.
    fn decode(&mut self, pass: &Pass, x: Operand, epilogue: Epilogue) -> Result<Tensor>;

    fn change(&mut self, change: SlotChange) -> Result<()>;
}

/// What happens to a sequence's state between passes.
#[derive(Clone, Copy)]
pub(in crate::model) enum SlotChange {
    /// Back to the start of a sequence.
    Clear { slot: usize },
    /// Makes room for a sequence of `tokens`.
    Reserve { slot: usize, tokens: usize },
    /// `from` holds `tokens`, which are at least one.
    Copy { from: usize, to: usize, tokens: usize },
}

/// Tensors by name.
pub(in crate::model) type NamedTensors = Vec<(String, Tensor)>;

pub(in crate::model) fn named<const N: usize>(tensors: [(&str, Tensor); N]) -> NamedTensors {
    tensors.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
}

pub(in crate::model) fn under(
    prefix: impl Display,
    named_tensors: NamedTensors,
) -> impl Iterator<Item = (String, Tensor)> {
    named_tensors.into_iter().map(move |(name, tensor)| (format!("{prefix}.{name}"), tensor))
}

/// What a layer costs for each token, beside its matrices.
#[derive(Clone, Copy, Default)]
pub(in crate::model) struct Cost {
    /// Forward and backward.
    pub flops: f64,
    /// Activation elements on the tape.
    pub on_tape: f64,
    /// Those of them that an FP8 pass keeps in one byte each.
    pub on_tape_in_fp8: f64,
    /// Activation elements that the backward pass holds at once, beside the tape.
    pub scratch: f64,
    /// Not for each token: what decoding holds for a whole document, in a cache of activation elements and in a state of
    /// wide ones.
    pub cache: f64,
    pub state: f64,
}

impl Sum for Cost {
    /// Of layers that run one after the other.
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |a, b| Self {
            flops: a.flops + b.flops,
            on_tape: a.on_tape + b.on_tape,
            on_tape_in_fp8: a.on_tape_in_fp8 + b.on_tape_in_fp8,
            scratch: a.scratch.max(b.scratch),
            cache: a.cache + b.cache,
            state: a.state + b.state,
        })
    }
}
