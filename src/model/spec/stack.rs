//! The keys of `[model]` that give a model's shape.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_inline_default::serde_inline_default;
use serde_json::json;

use super::layer::LayerSpec;
use super::lora::LoraSpec;
use crate::config::changes;
use crate::config::schema::{below_one, positive};

pub(crate) const MAX_LAYERS: usize = 1 << 10;
const LARGEST_DEFAULT_MIX: f64 = 0.2;
/// Stands for a mix that is not written. No config can give it.
const NO_MIX: f64 = 0.0;

// The limits are far above any real model, and low enough that a count of bytes fits 64 bits.
#[serde_inline_default]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ModelSpec {
    /// The width of the residual stream. Default: required without `from`.
    #[serde(default)]
    #[schemars(range(min = 1, max = 1 << 20))]
    pub width: usize,
    /// Names of `[layer.NAME]` tables, bottom first. Default: required without `from`.
    #[serde(serialize_with = "layer_names", skip_deserializing)]
    #[schemars(!skip_deserializing, default, with = "Vec<String>", length(min = 1))]
    pub layers: Vec<LayerSpec>,
    /// Rows of the embedding; every token id in the data must be below it. Beside `from`, a larger size grows the
    /// embedding and the head. Default: that of `from`, else the tokenizer's.
    #[serde(default)]
    #[schemars(with = "Option<usize>", range(min = 1, max = 1 << 28))]
    pub vocab_size: usize,
    /// The output head is the embedding.
    #[serde_inline_default(true)]
    pub tie_embeddings: bool,
    /// The epsilon of the RMS norms.
    #[serde_inline_default(1e-6)]
    #[schemars(transform = positive)]
    pub norm_eps: f64,
    /// `"norm"` multiplies the norms of layer l (from 1) by 1/sqrt(l). `"residual"` makes each branch
    /// x = sqrt(1 - t) x + sqrt(t) f(x).
    #[serde(default)]
    pub depth_scale: DepthScale,
    /// That t, above 0 and below 1. Default: 1 / (2 x the layers), and at most 0.2; beside a `from` that mixes, that
    /// model's.
    #[serde_inline_default(LARGEST_DEFAULT_MIX)]
    #[serde(skip_serializing_if = "is_left_out")]
    #[schemars(transform = positive, transform = below_one)]
    pub residual_mix: f64,
    /// Only a model in training has adapters: a saved one opens with them merged.
    #[serde(skip)]
    pub lora: Option<LoraSpec>,
}

/// How a layer's contribution shrinks with depth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DepthScale {
    #[default]
    None,
    Norm,
    Residual,
}
serde_plain::derive_display_from_serialize!(DepthScale);

impl ModelSpec {
    /// Each branch shrinks the stream by sqrt(1 - t). With this t, a stack of any depth keeps about 0.6 of its embedding.
    /// With a fixed one, a deep stack would forget its input.
    pub(super) fn mix_for_depth(&self) -> f64 {
        (0.5 / self.layers.len() as f64).min(LARGEST_DEFAULT_MIX)
    }

    /// For a config file. An unused mix that nobody chose is left out, or it would take effect once the file is given
    /// residual scaling. It reads back as the same number, which the checksums of adapters' bases include.
    pub(super) fn as_written(&self) -> Self {
        let is_idle = self.depth_scale != DepthScale::Residual && self.residual_mix == LARGEST_DEFAULT_MIX;
        Self { residual_mix: if is_idle { NO_MIX } else { self.residual_mix }, ..self.clone() }
    }

    /// Says so if the mix leaves too little of the embedding for the last layer to learn from.
    pub(crate) fn forgetfulness(&self) -> Option<String> {
        let left = (1.0 - self.residual_mix).powi(self.layers.len() as i32);
        (self.depth_scale == DepthScale::Residual && left < 0.05).then(|| {
            format!(
                "with `model.residual_mix` = {}, {} layers keep only {left:.1e} of their input, and may learn very little; \
                 the default for this depth is {}",
                self.residual_mix,
                self.layers.len(),
                self.mix_for_depth()
            )
        })
    }

    /// What changed since `before`, a phrase for each key. The names of the layers do not count.
    pub(crate) fn changes_since(&self, before: &Self) -> Vec<String> {
        let outline = |spec: &Self| {
            let mut model = json!(spec);
            model["layers"] = spec.layers.len().into();
            model
        };
        let mut found = changes("model", &outline(before), &outline(self));
        for (old, new) in before.layers.iter().zip(&self.layers) {
            for change in changes(&format!("layer.{}", new.name), &json!(old), &json!(new)) {
                if !found.contains(&change) {
                    found.push(change);
                }
            }
        }
        found
    }
}

fn is_left_out(mix: &f64) -> bool {
    *mix == NO_MIX
}

fn layer_names<S: Serializer>(layers: &[LayerSpec], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(layers.iter().map(|layer| &layer.name))
}
