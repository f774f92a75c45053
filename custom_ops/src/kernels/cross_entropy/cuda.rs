use candle_core::{Result, Tensor};

use super::CrossEntropy;
use crate::backend::cuda::packs::{PACK, PackedKernel};
use crate::backend::cuda::{Pointer, Rows};

#[repr(C)]
pub(super) struct Arguments {
    logits: Rows,
    targets: Pointer,
    losses: Pointer,
    vocabulary: i32,
    with_gradient: i32,
    scale: f32,
    z_loss: f32,
}

impl Arguments {
    pub fn new(op: &CrossEntropy, losses: &Tensor) -> Result<Self> {
        let (rows, vocabulary) = op.logits.dims2()?;
        Ok(Self {
            logits: Rows::of(op.logits)?,
            // `op.targets` keeps this table alive.
            targets: Pointer::to(&op.targets.on_device(losses.device())?.narrow(0, op.first, rows)?)?,
            losses: Pointer::to(losses)?,
            vocabulary: vocabulary as i32,
            with_gradient: op.gradient.is_some().into(),
            scale: op.gradient.map_or(0.0, |gradient| gradient.scale as f32),
            z_loss: op.gradient.map_or(0.0, |gradient| gradient.z_loss as f32),
        })
    }
}

pub(super) fn run(op: &CrossEntropy, losses: &Tensor) -> Result<()> {
    let (rows, vocabulary) = op.logits.dims2()?;
    let arguments = Arguments::new(op, losses)?;
    let kernel = PackedKernel::new("cross_entropy", "cross_entropy", op.logits, &[arguments.logits], &[])?;
    let threads = vocabulary.div_ceil(2 * PACK).next_multiple_of(32).min(1024);
    // SAFETY: `CrossEntropy::run` checked the shapes, and every target.
    unsafe { kernel.with_threads(threads).launch([rows, 1], &arguments) }
}
