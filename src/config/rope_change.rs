//! `model.rope_theta` and `model.rope_scaling`: another RoPE for a model whose layers the config does not spell out.

use super::field::{Bounds, Table};
use super::read_model::saved_model;
use super::tree::Origin;
use super::{MixerSpec, ModelSpec, RopeScaling};
use crate::error::Result;

pub(super) const KEYS: [&str; 2] = ["rope_theta", "rope_scaling"];

#[derive(Clone, Debug)]
pub(crate) struct RopeChange {
    theta: Option<f64>,
    /// `Some(None)` turns a scaling off.
    scaling: Option<Option<RopeScaling>>,
    origin: Origin,
}

impl RopeChange {
    pub(super) fn read(model: &Table<'_>) -> Result<Option<Self>> {
        let Some(first) = KEYS.iter().find_map(|key| model.get(key)) else { return Ok(None) };
        if saved_model(model).is_none() {
            return Err(first.error("needs `model.from`; a new model sets it in a layer's \"attention\" mixer"));
        }
        Ok(Some(Self {
            theta: model.get("rope_theta").map(|field| field.number(Bounds::Positive)).transpose()?,
            scaling: model
                .get("rope_scaling")
                .map(|_| model.optional("rope_scaling", RopeScaling::read))
                .transpose()?,
            origin: first.origin().clone(),
        }))
    }

    /// Changes every mixer that has RoPE.
    pub(crate) fn apply(&self, spec: &mut ModelSpec) -> Result<()> {
        let mut is_used = false;
        for mixer in spec.layers.iter_mut().flat_map(|layer| &mut layer.mixers) {
            if let MixerSpec::Attention(attention) = mixer
                && attention.rotated_dim() > 0
            {
                attention.rope_theta = self.theta.unwrap_or(attention.rope_theta);
                attention.rope_scaling = self.scaling.unwrap_or(attention.rope_scaling);
                if matches!(attention.rope_scaling, Some(RopeScaling::Yarn { .. })) && attention.rope_theta <= 1.0 {
                    return Err(self.origin.error("a \"yarn\" `rope_scaling` needs a `rope_theta` above 1"));
                }
                is_used = true;
            }
        }
        if is_used { Ok(()) } else { Err(self.origin.error("no layer of `model.from` has RoPE to change")) }
    }
}
