//! The head, a chunk of tokens at a time: `logits = hidden table'`, from `[tokens, width]` to `[chunk, vocabulary]`.
//!
//! Whole logits would be the largest tensor of a step. So each chunk's are turned into their own gradient, which goes
//! back through the head before the next chunk reuses the buffer.

use std::ops::Range;

use candle_core::{Result, Tensor};
use hybrid_ops::backend;
use hybrid_ops::kernels::cross_entropy::{HeadLoss, LossGradient, RowFactors};
use hybrid_ops::kernels::{TokenIds, embedding};

use super::compute::Compute;
use super::pass::Pass;
use super::vocabulary::TokenTable;
use crate::data::{Batch, NO_TARGET};

/// The most tokens in a chunk. On a GPU, large chunks make fast products; on a CPU, the logits should stay in cache.
pub(super) fn chunk_tokens(vocab_size: usize, on_cpu: bool) -> usize {
    // macOS stops GPU work that holds up the display for long.
    let on_gpu = if cfg!(feature = "metal") { 1 << 26 } else { 1 << 29 };
    let logits = if on_cpu { 1 << 21 } else { on_gpu };
    1 << (logits / vocab_size).max(256).ilog2()
}

/// A model's head and its input for one batch.
pub(crate) struct ChunkedHead<'a> {
    pass: &'a Pass<'a>,
    table: &'a TokenTable,
    matrix: &'a Tensor,
    hidden: Tensor,
    /// One chunk's logits. The matrix's rows of zeros give it columns of zeros, which stay so in the gradient.
    buffer: Tensor,
    /// If `hidden` has only some of the batch's rows: for each input, its row there or none.
    places: Option<TokenIds>,
}

impl<'a> ChunkedHead<'a> {
    pub(super) fn new(pass: &'a Pass<'a>, table: &'a TokenTable, hidden: Tensor) -> Result<Self> {
        let matrix = table.matrix(pass)?;
        let chunk = chunk_tokens(table.vocab_size(), pass.compute.is_cpu()).min(hidden.dim(0)?);
        let buffer = backend::empty_rows(chunk, matrix.dim(0)?, hidden.dtype(), hidden.device())?;
        Ok(Self { pass, table, matrix, hidden, buffer, places: None })
    }

    /// The same head for only those inputs of `batch` that have a target, of which there must be one. A prompt then
    /// costs no logits. The two share their buffer.
    pub(crate) fn of_targets(&self, batch: &Batch) -> Result<Self> {
        let mut head = Self { hidden: self.hidden.clone(), buffer: self.buffer.clone(), places: None, ..*self };
        let mut places = vec![TokenIds::NONE; batch.targets.len()];
        let mut inputs = Vec::new();
        for (input, _) in batch.targets.iter().enumerate().filter(|&(_, &target)| target != NO_TARGET) {
            places[input] = inputs.len() as u32;
            inputs.push(input as u32);
        }
        if inputs.len() < places.len() {
            head.hidden = self.gathered(&self.hidden, inputs.len(), &TokenIds::new(inputs))?;
            head.places = Some(TokenIds::new(places));
        }
        Ok(head)
    }

    /// With chunks that are no longer than those of `other`.
    pub(crate) fn in_chunks_of(self, other: &ChunkedHead) -> Result<Self> {
        let buffer = self.buffer.narrow(0, 0, self.buffer.dim(0)?.min(other.buffer.dim(0)?))?;
        Ok(Self { buffer, ..self })
    }

    /// These `count` rows of `matrix`. The embedding lookup is a gather, with zeros for no row.
    fn gathered(&self, matrix: &Tensor, count: usize, rows: &TokenIds) -> Result<Tensor> {
        let out = backend::empty_rows(count, matrix.dim(1)?, matrix.dtype(), matrix.device())?;
        embedding::forward(self.pass.kernels(), rows, matrix, &out).map(|()| out)
    }

    /// Whether the backward pass adds to a gradient of the head's own.
    pub(crate) fn is_trained(&self) -> bool {
        self.table.is_trained(self.pass)
    }

    pub(crate) fn compute(&self) -> &Compute {
        self.pass.compute
    }

    /// The tokens of each chunk.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let tokens = self.hidden.dims()[0];
        let chunk = self.buffer.dims()[0];
        (0..tokens).step_by(chunk).map(move |first| first..tokens.min(first + chunk))
    }

    /// `[tokens, vocabulary]`, for at most a chunk of tokens. The next call overwrites them.
    pub(crate) fn logits(&self, tokens: &Range<usize>) -> Result<Tensor> {
        let x = self.hidden.narrow(0, tokens.start, tokens.len())?;
        let padded = self.buffer.narrow(0, 0, tokens.len())?;
        self.pass.product(1.0, &x, &self.matrix.t()?, None, &padded)?;
        padded.narrow(1, 0, self.table.vocab_size())
    }

    /// Has `to_gradient` overwrite each chunk's logits with their gradient. Adds to the head's own gradient, and returns
    /// that of the whole batch's hidden states.
    pub(crate) fn backpropagate(self, to_gradient: impl Fn(&Range<usize>, &Tensor) -> Result<()>) -> Result<Tensor> {
        self.go_back(|tokens, _, _| to_gradient(tokens, &self.logits(tokens)?).map(|()| RowFactors::default()))
    }

    /// The same for the cross-entropy of `targets`, which can then run inside the product. It fills `losses`.
    pub(crate) fn backpropagate_cross_entropy(
        self,
        targets: &TokenIds,
        gradient: LossGradient,
        losses: &Tensor,
    ) -> Result<Tensor> {
        self.go_back(|tokens, hidden, d_logits| {
            let op = HeadLoss {
                hidden,
                table: self.matrix,
                vocabulary: self.table.vocab_size(),
                round_operands: self.pass.compute.round_products,
                targets,
                first: tokens.start,
                gradient,
            };
            op.run(self.pass.kernels(), d_logits, &losses.narrow(0, tokens.start, tokens.len())?)
        })
    }

    /// `differentiate` gets a chunk's tokens, their hidden states, and the buffer for their logits' gradient.
    fn go_back(&self, differentiate: impl Fn(&Range<usize>, &Tensor, &Tensor) -> Result<RowFactors>) -> Result<Tensor> {
        let (tokens, width) = self.hidden.dims2()?;
        let d_hidden = backend::empty_rows(tokens, width, self.hidden.dtype(), self.hidden.device())?;
        for tokens in self.chunks() {
            let hidden = self.hidden.narrow(0, tokens.start, tokens.len())?;
            let d_logits = self.buffer.narrow(0, 0, tokens.len())?;
            let factors = differentiate(&tokens, &hidden, &d_logits)?;
            let d_own = d_hidden.narrow(0, tokens.start, tokens.len())?;
            self.pass.product(1.0, &d_logits, self.matrix, None, &d_own)?;
            factors.apply(&d_own)?;
            if self.is_trained() {
                self.table.add_head_gradient(self.pass, &factors.times(&hidden)?, &d_logits)?;
            }
        }
        match &self.places {
            Some(places) => self.gathered(&d_hidden, self.pass.documents.tokens(), places),
            None => Ok(d_hidden),
        }
    }
}
