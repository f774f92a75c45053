//! Which parameters Muon takes. Its formula is at the head of the op, `hybrid_ops::kernels::muon`.

use candle_core::{DType, Tensor};
use hybrid_ops::kernels::muon::{self, Stack};

use super::method::{Method, ShardBuffers, Update};
use crate::error::Result;
use crate::model::spec::ModelSpec;
use crate::model::{Compute, ParameterInfo, Role};
use crate::train::config::OptimizerConfig;

/// A thinner matrix is mostly a gate, whose few rows each serve one head and have no reason to be orthogonal.
const SHORTEST_SIDE: usize = 128;

pub(super) struct Muon;

/// Of one matrix: the experts' lie one below the other in a parameter.
fn rows_of(parameter: &ParameterInfo) -> usize {
    parameter.shape[0] / parameter.stacked
}

impl Muon {
    /// The blocks' matrices but for thin ones, and LoRA's factors, which stand for such matrices.
    pub fn suits(parameter: &ParameterInfo, model: &ModelSpec) -> bool {
        let &[_, columns] = parameter.shape.as_slice() else { return false };
        let is_wide = rows_of(parameter).min(columns) >= SHORTEST_SIDE.min(model.width);
        parameter.is_matrix && parameter.layer.is_some() && (is_wide || parameter.role == Role::Adapter)
    }
}

fn stack(shard: &ShardBuffers) -> Result<Stack> {
    let stacked = |flat: &Tensor| flat.reshape(((), rows_of(&shard.first), shard.first.shape[1]));
    Ok(Stack {
        weights: stacked(&shard.weights)?,
        gradients: stacked(&shard.gradients)?,
        momentum: stacked(&shard.state[0])?,
        rounded_weights: shard.rounded_weights.as_ref().map(stacked).transpose()?,
        rate_factor: shard.segments[0].rate_factor,
        is_overwritten: shard.segments[0].is_overwritten,
    })
}

impl Method for Muon {
    fn state_names(&self) -> &'static [&'static str] {
        &["momentum"]
    }

    fn rows_together(&self, parameter: &ParameterInfo) -> Option<usize> {
        Some(rows_of(parameter))
    }

    fn scratch_bytes(&self, parameter: &ParameterInfo, activation_bytes: f64, on_cuda: bool) -> f64 {
        let dims = [parameter.stacked, rows_of(parameter), parameter.shape[1]];
        muon::scratch_elements(dims, on_cuda) as f64 * activation_bytes
    }

    fn prepare(&self, shards: Vec<ShardBuffers>, config: &OptimizerConfig, compute: &Compute) -> Result<Update> {
        let stacks = shards.iter().map(stack).collect::<Result<Vec<_>>>()?;
        let &OptimizerConfig { weight_decay, clip, .. } = config;
        let kernels = compute.kernels;
        let round_products = compute.dtype == DType::BF16;
        Ok(Box::new(move |step| {
            let op =
                muon::Muon { stacks: &stacks, squares: step.squares, lr: step.lr, weight_decay, clip, round_products };
            Ok(op.run(kernels)?)
        }))
    }
}
