//! A model's structure without its weights: what `describe` and the memory estimate work from.

use std::collections::HashSet;

use super::block::Block;
use super::declaration::{Adapted, Declarations, ParameterInfo, Role, Scope};
use super::norm::RmsNorm;
use super::parameters::{ROW_MULTIPLE, joined_dims};
use super::vocabulary::{TOKEN_TABLES, TokenTable};
use crate::model::spec::ModelSpec;

pub(crate) struct Network {
    pub(super) spec: ModelSpec,
    pub(super) declarations: Declarations,
    pub(super) embedding: TokenTable,
    pub(super) blocks: Vec<Block>,
    pub(super) norm: RmsNorm,
    pub(super) head: TokenTable,
}

/// Every parameter of the model, in order. Allocates no weights.
pub(crate) fn parameter_list(spec: &ModelSpec) -> Vec<ParameterInfo> {
    Network::new(spec).declarations.parameters
}

impl Network {
    pub(crate) fn new(spec: &ModelSpec) -> Self {
        let mut declarations = Declarations { lora: spec.lora.clone().map(Into::into), ..Default::default() };
        let scope = &mut Scope::root(&mut declarations);
        let [embedding, head] = TOKEN_TABLES;
        let embedding = TokenTable::new(scope, embedding, spec);
        let blocks = (0..spec.layers.len()).map(|index| Block::new(&mut scope.layer(index), spec, index)).collect();
        let norm = RmsNorm::new(scope, "norm", spec.width, spec.norm_eps, 1.0);
        let head = if spec.tie_embeddings { embedding.clone() } else { TokenTable::new(scope, head, spec) };
        Self { spec: spec.clone(), declarations, embedding, blocks, norm, head }
    }

    pub(crate) fn parameters(&self) -> &[ParameterInfo] {
        &self.declarations.parameters
    }

    /// No gradient is needed below it. Past the last block if only the final norm or a separate head is trained.
    pub(crate) fn lowest_trained_block(&self, trainable: &dyn Fn(&str) -> bool) -> usize {
        let mut below_the_blocks = self.parameters().iter().take_while(|info| info.layer.is_none());
        if below_the_blocks.any(|info| trainable(&info.name)) {
            return 0;
        }
        let trained = self.parameters().iter().filter(|info| trainable(&info.name));
        trained.filter_map(|info| info.layer).min().unwrap_or(self.blocks.len())
    }

    /// The parameters of each weight. They are stored together: one that is trained brings along the others.
    pub(crate) fn weights(&self) -> impl Iterator<Item = &[ParameterInfo]> {
        self.declarations.weights.iter().map(|parts| &self.parameters()[parts.clone()])
    }

    /// The elements that [`super::Compute::joins_in_place`] adds to the weights that are `frozen`.
    pub(crate) fn room_for_adapters(&self, frozen: impl Fn(&[ParameterInfo]) -> bool) -> usize {
        let room = |adapted: &Adapted| {
            let parts = &self.parameters()[self.declarations.weights[adapted.base.0].clone()];
            let rows = parts.iter().map(|part| part.shape[0]).sum::<usize>().next_multiple_of(ROW_MULTIPLE);
            let columns = parts[0].shape[1];
            let [height, width] = joined_dims([rows, columns], adapted).filter(|_| frozen(parts))?;
            Some(height * width - rows * columns)
        };
        self.declarations.adapted.iter().filter_map(room).sum()
    }

    /// The names of the parameters for which those of `other` can serve, if `is_same` says which of them are frozen
    /// there at this network's values.
    pub(crate) fn stored_alike(&self, other: &Self, is_same: &dyn Fn(&str) -> bool) -> HashSet<String> {
        let format = |network: &Self| network.spec.lora.as_ref().and_then(|lora| lora.quantize);
        let is_alike = |own: &ParameterInfo, theirs: &ParameterInfo| {
            let has_same_format = own.role != Role::Projection || format(self) == format(other);
            own.name == theirs.name && own.shape == theirs.shape && has_same_format && is_same(&own.name)
        };
        let is_lent = |own: &&[ParameterInfo]| {
            let mut same_length = other.weights().filter(|theirs| theirs.len() == own.len());
            same_length.any(|theirs| own.iter().zip(theirs).all(|(own, theirs)| is_alike(own, theirs)))
        };
        self.weights().filter(is_lent).flatten().map(|parameter| parameter.name.clone()).collect()
    }

    /// Of a forward pass alone, without adapters.
    pub(crate) fn forward_flops_per_token(&self, seq_len: usize) -> f64 {
        let matrices = self.multiplied().filter(|matrix| matrix.role != Role::Adapter);
        let mixing = self.blocks.iter().map(|block| block.cost(seq_len, self.spec.width).flops / 3.0);
        2.0 * matrices.map(|matrix| matrix.active_elements() as f64).sum::<f64>() + mixing.sum::<f64>()
    }

    /// Forward and backward, for documents of `seq_len`. Recomputation is not counted.
    pub(crate) fn flops_per_token(&self, seq_len: usize, trainable: &dyn Fn(&str) -> bool) -> f64 {
        let lowest_trained = self.lowest_trained_block(trainable);
        let goes_backward = |layer: usize| layer >= lowest_trained;
        // One product each for the output, the input's gradient and the weight's gradient.
        let products = self.multiplied().map(|matrix| {
            let count = 1 + u8::from(matrix.layer.is_none_or(goes_backward)) + u8::from(trainable(&matrix.name));
            2.0 * matrix.active_elements() as f64 * f64::from(count)
        });
        // A backward pass counts as two forward passes.
        let mixing = self.blocks.iter().enumerate().map(|(layer, block)| {
            block.cost(seq_len, self.spec.width).flops / if goes_backward(layer) { 1.0 } else { 3.0 }
        });
        products.sum::<f64>() + mixing.sum::<f64>()
    }

    /// The matrices of the products. An embedding that is not also the head is only looked up.
    fn multiplied(&self) -> impl Iterator<Item = &ParameterInfo> {
        self.parameters().iter().skip(usize::from(!self.spec.tie_embeddings)).filter(|parameter| parameter.is_matrix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_below_the_lowest_trained_one_cost_only_their_forward_pass() {
        let flops = |layers: usize, trainable: &dyn Fn(&str) -> bool| {
            let config = format!(
                "model = {{ width = 32, layers = ['g'], repeat = {layers} }}
                 layer.g.mixer = {{ type = 'gdn', heads = 2, head_dim = 16 }}"
            );
            Network::new(&ModelSpec::from_toml(&config).unwrap()).flops_per_token(64, trainable)
        };
        let trained_block = flops(2, &|_| true) - flops(1, &|_| true);
        let frozen_block =
            flops(2, &|name| name.starts_with("layers.1")) - flops(1, &|name| name.starts_with("layers"));
        assert!((frozen_block / trained_block - 1.0 / 3.0).abs() < 1e-12, "{frozen_block} of {trained_block}");
    }
}
