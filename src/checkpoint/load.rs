//! A saved model on a device, with every parameter frozen: to evaluate, or to generate with.

use hybrid_ops::backend;

use super::SavedModel;
use crate::console::warning;
use crate::error::Result;
use crate::lora::require_quantisable;
use crate::model::spec::{LoraSpec, ModelSpec, Quantization};
use crate::model::{Compute, GIB, Model, Role, RowSource};

/// How a loaded model holds its matrices.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Holding {
    /// Keeps the projections in this format, and any adapter beside them, as a LoRA run does.
    pub quantize: Option<Quantization>,
    /// Nobody will read the weights back, so rounded ones need no exact copy on the host.
    pub only_computes: bool,
}

impl SavedModel {
    pub(crate) fn load(&self, compute: &Compute, holding: Holding) -> Result<Model> {
        let quantize = holding.quantize.or_else(|| self.format_if_too_large(compute));
        let own = &self.description.spec;
        quantize.map_or(Ok(()), |format| require_quantisable(own, format, "quantize"))?;
        let apart = self.adapted().filter(|_| quantize.is_some());
        let lora = match apart {
            Some(adapted) => Some(LoraSpec { quantize, dropout: 0.0, ..adapted.adapter.spec.clone() }),
            None => (quantize.is_some() || holding.only_computes).then(|| LoraSpec::without_adapters(quantize)),
        };
        let mut model = Model::frozen(&ModelSpec { lora, ..own.clone() }, compute)?;
        model.fill("loading weights", &|_| true, &|info| match apart {
            Some(adapted) if info.role == Role::Adapter => {
                Ok(RowSource::whole(adapted.adapter.tensors[&info.name].clone()))
            }
            Some(adapted) => adapted.base_source(info),
            None => self.source(info),
        })?;
        Ok(model)
    }

    /// The format in which an adapter's run kept its base, if the device has no room for the exact one.
    fn format_if_too_large(&self, compute: &Compute) -> Option<Quantization> {
        /// Beside the weights, for a pass.
        const WORKING_BYTES: f64 = GIB;
        let format = self.adapted()?.adapter.spec.quantize?;
        let bytes = Model::frozen_bytes(&self.description.spec, None, compute);
        let available = backend::device_memory(&compute.device).ok()??.available as f64;
        if bytes + WORKING_BYTES.min(bytes) <= available {
            return None;
        }
        warning!(
            "the exact base takes {:.1} GiB, and {} has {:.1} GiB free, so it is kept in {format}, as it was in training",
            bytes / GIB,
            compute.device_name(),
            available / GIB
        );
        Some(format)
    }
}
