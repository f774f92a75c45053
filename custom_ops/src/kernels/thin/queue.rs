//! The adapters' gradients of several projections, gathered so that a small step needs one launch for them all.

use std::cell::RefCell;

use candle_core::{Result, Tensor};

use super::{FEW_TOKENS, Sides, Span, Thin};

/// The wide matrices that wait should still be in a card's cache.
const HELD_BYTES: usize = 32 << 20;

/// Nothing may change a matrix that is in it, and the gradients are whole only after [`Self::flush`].
#[derive(Default)]
pub struct GradientQueue(RefCell<Vec<Waiting>>);

struct Waiting {
    wide: Tensor,
    narrow: Tensor,
    spans: Vec<Span>,
}

impl GradientQueue {
    /// Takes the `wide`, the `narrow` and the `spans` of a [`Sides`].
    pub fn add(&self, thin: Thin, wide: &Tensor, narrow: &Tensor, spans: Vec<Span>) -> Result<()> {
        if spans.is_empty() {
            return Ok(());
        }
        let mut waiting = self.0.borrow_mut();
        waiting.push(Waiting { wide: wide.clone(), narrow: narrow.clone(), spans });
        let bytes = waiting.iter().map(|own| own.wide.elem_count()).sum::<usize>() * wide.dtype().size_in_bytes();
        drop(waiting);
        if bytes > HELD_BYTES || wide.dim(0)? > FEW_TOKENS { self.flush(thin) } else { Ok(()) }
    }

    pub fn flush(&self, thin: Thin) -> Result<()> {
        let waiting = self.0.take();
        let all = waiting.iter().map(|Waiting { wide, narrow, spans }| Sides { wide, narrow, spans });
        thin.add_gradients(&Vec::from_iter(all))
    }
}
