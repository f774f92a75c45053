//! What a formula such as AdamW implements. Ranks, checkpoints and the memory plan follow from what it says here.

use candle_core::Tensor;
use hybrid_ops::kernels::adamw::Segment;

use crate::error::Result;
use crate::model::{Compute, ParameterInfo};
use crate::train::config::OptimizerConfig;

pub(crate) trait Method {
    /// Tells it from the other methods.
    fn id(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// The wide tensors that it keeps for each parameter, in that parameter's shape. They start at zero, and a
    /// checkpoint stores each as `STATE.PARAMETER`.
    fn state_names(&self) -> &'static [&'static str];

    /// If it works on whole matrices: the rows of one in `parameter`. Each of its shards is then some whole matrices of
    /// one parameter. If not, a shard is any stretch of its parameters.
    fn rows_together(&self, _parameter: &ParameterInfo) -> Option<usize> {
        None
    }

    /// What an update of `parameter` allocates for a moment, if an activation's element takes `activation_bytes`.
    fn scratch_bytes(&self, _parameter: &ParameterInfo, _activation_bytes: f64, _on_cuda: bool) -> f64 {
        0.0
    }

    /// The update of some shards: all of a rank's, or under offload those that are on the device at one time.
    fn prepare(&self, shards: Vec<ShardBuffers>, config: &OptimizerConfig, compute: &Compute) -> Result<Update>;
}

/// Clips the shards' gradients, applies them, and leaves them at zero, but for overwritten ones. If the norm of the model's gradient is not
/// finite, it changes neither weights nor state. It never waits for the device.
pub(crate) type Update = Box<dyn Fn(&Step) -> Result<()>>;

/// Flat tensors of one length.
pub(crate) struct ShardBuffers {
    pub weights: Tensor,
    pub gradients: Tensor,
    /// In bf16: the copy of the weights that products read.
    pub rounded_weights: Option<Tensor>,
    /// One for each of [`Method::state_names`].
    pub state: Vec<Tensor>,
    /// Where the parameters lie in these tensors. What lies between them is padding, or frozen.
    pub segments: Vec<Segment>,
    /// It begins with this parameter, or with a part of it.
    pub first: ParameterInfo,
}

pub(crate) struct Step<'a> {
    /// Counted from 1.
    pub number: u64,
    pub lr: f64,
    /// Their sum is the squared norm of the whole model's gradient.
    pub squares: &'a Tensor,
}
