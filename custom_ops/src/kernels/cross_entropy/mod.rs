//! Cross-entropy on one chunk of logits, which turn into their own gradient: whole logits never exist.
//!
//! ```text
//! loss[t] = logsumexp(logits[t]) - logits[t, target[t]]
//! gradient[t] = scale * ((1 + 2 z_loss logsumexp(logits[t])) softmax(logits[t]) - one_hot(target[t]))
//! logits, gradient: [n, V]    loss: [n]
//! ```
//!
//! The z-loss keeps the logits from drifting together (Chowdhery et al., 2022, arXiv:2204.02311).

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod head;
mod metal;
mod reference;

use candle_core::{Result, Tensor};

pub use self::head::{HeadLoss, RowFactors};
use super::check::Check;
use super::{Kernels, TokenIds};

pub struct CrossEntropy<'a> {
    /// `[n, V]`.
    pub logits: &'a Tensor,
    /// The whole batch's; row `i` of the logits has target `first + i`. A row without one has zero loss and gradient.
    pub targets: &'a TokenIds,
    pub first: usize,
    /// With this, each row of the logits is overwritten by the gradient of `scale * (loss + z_loss * logsumexp^2)`.
    pub gradient: Option<LossGradient>,
}

#[derive(Clone, Copy)]
pub struct LossGradient {
    pub scale: f64,
    pub z_loss: f64,
}

impl CrossEntropy<'_> {
    /// Writes each row's loss in nats, without the z-loss, to the wide `[n]` `losses`.
    pub fn run(&self, kernels: Kernels, losses: &Tensor) -> Result<()> {
        self.check(losses)?;
        dispatch!("cross_entropy", kernels, self.logits, run(self, losses))
    }

    fn check(&self, losses: &Tensor) -> Result<()> {
        let check = Check::new("cross_entropy", "logits", self.logits)?;
        check.that(self.first.saturating_add(check.tokens) <= self.targets.ids.len(), "every row needs a target")?;
        self.targets.check_below(check.columns)?;
        check.wide("losses", losses, &[check.tokens])
    }
}
