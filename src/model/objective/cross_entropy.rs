//! Cross-entropy on the next token. For each target y with logits z:
//!
//! ```text
//! loss = logsumexp(z) - z[y]        minimised: scale * (loss + z_loss * logsumexp(z)^2)
//! ```

use candle_core::Tensor;
use hybrid_ops::backend;
use hybrid_ops::kernels::TokenIds;
use hybrid_ops::kernels::cross_entropy::{self, LossGradient};

use super::seam::Objective;
use crate::data::{Batch, NO_TARGET};
use crate::error::Result;
use crate::model::head::ChunkedHead;

const _: () = assert!(NO_TARGET == TokenIds::NONE);

pub(crate) struct CrossEntropy {
    /// For the mean: one over the targets of the whole step, on all ranks.
    pub scale: f64,
    /// The weight of a term that keeps the logits from drifting together. It is not part of the reported loss.
    pub z_loss: f64,
}

impl Objective for CrossEntropy {
    fn backpropagate(&self, head: ChunkedHead, batch: &Batch, losses: &Tensor) -> Result<Tensor> {
        let gradient = LossGradient { scale: self.scale, z_loss: self.z_loss };
        Ok(head.backpropagate_cross_entropy(&TokenIds::new(batch.targets.clone()), gradient, losses)?)
    }

    fn weight_of(&self, batch: &Batch) -> f64 {
        self.scale * batch.target_count() as f64
    }
}

/// Each input's cross-entropy, as a wide vector.
pub(crate) fn token_losses(head: &ChunkedHead, batch: &Batch) -> Result<Tensor> {
    let losses = backend::empty(&[batch.inputs.len()], head.compute().wide(), &head.compute().device)?;
    let targets = &TokenIds::new(batch.targets.clone());
    for tokens in head.chunks() {
        let logits = &head.logits(&tokens)?;
        let op = cross_entropy::CrossEntropy { logits, targets, first: tokens.start, gradient: None };
        op.run(head.compute().kernels, &losses.narrow(0, tokens.start, tokens.len())?)?;
    }
    Ok(losses)
}
