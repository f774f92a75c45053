//! The top level of a config.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;
use serde_json::{Map, Value, json};

use super::objectives::{DistillConfig, DpoConfig};
use super::optimizer::OptimizerConfig;
use super::train::TrainConfig;
use crate::config::{Field, schema, to_toml, tree};
use crate::data::config::{DataConfig, Packing};
use crate::error::Result;
use crate::generation::config::AnswersConfig;
use crate::lora::config::LoraConfig;
use crate::model::spec::{ModelConfig, ModelSpec, ModelTables};
use crate::report::config::ReportConfig;

#[serde_inline_default]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RunConfig {
    /// Decides the initial weights and the order of the rows.
    #[serde_inline_default(1)]
    #[schemars(range(max = i64::MAX))]
    pub seed: u64,
    #[serde(skip)]
    pub model: ModelConfig,
    /// [What to train and evaluate on](#data).
    pub data: DataConfig,
    /// [The run's length, batches, device and checkpoints](#train).
    pub train: TrainConfig,
    /// [The optimizer, and the schedule of its rate](#optimizer).
    pub optimizer: OptimizerConfig,
    /// [Freezes the model and trains low-rank adapters](#lora).
    pub lora: Option<LoraConfig>,
    /// [Learns from another model's predictions](#distill).
    pub distill: Option<DistillConfig>,
    /// [Learns from pairs of a better and a worse answer](#dpo).
    pub dpo: Option<DpoConfig>,
    /// [Judges generated answers at each evaluation](#answers).
    pub answers: Option<AnswersConfig>,
    /// [What the run writes for people to look at](#report).
    pub report: ReportConfig,
}

/// All that a file may hold. `extends` and `sweep` are taken out of the tree before a run reads it.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "train-hybrid config")]
struct Document {
    /// Another config to start from.
    #[schemars(default, with = "String")]
    extends: Option<String>,
    #[serde(flatten)]
    model: ModelTables,
    #[serde(flatten)]
    config: RunConfig,
    /// [The runs that `train-hybrid sweep` makes of this config](#sweep).
    #[schemars(default, with = "SweepKeys")]
    sweep: Option<SweepKeys>,
}

// The values of the grid and the variants are checked in the config of each run that they make.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(super) struct SweepKeys {
    /// Each run is made with each of these seeds. Default: the config's `seed`.
    #[serde(default)]
    #[schemars(length(min = 1), inner(range(max = i64::MAX)))]
    seeds: Vec<u64>,
    /// For any config key, a list of its values, which are tried in all combinations. The values of a key that takes a
    /// list are lists: `model.layers = [["gdn"], ["gdn", "attn"]]`.
    #[serde(default)]
    #[schemars(extend("type" = "object", "patternProperties" = {"": {"type": ["array", "object"]}}))]
    grid: Value,
    /// For each name, keys that change together. Tables merge, as with `extends`; an empty variant is the config itself.
    #[serde(default)]
    #[schemars(extend("type" = "object", "patternProperties" = {}))]
    variants: Value,
}

impl RunConfig {
    /// Reads the file at `path`, what it extends, and `overrides` of the form `key.path=value`.
    pub(crate) fn load(path: &Path, overrides: &[String]) -> Result<Self> {
        Self::read(&tree::load(path, overrides)?)
    }

    pub(crate) fn packing(&self) -> Packing {
        self.data.packing.unwrap_or(self.data.default_packing(self.train.batch_size))
    }

    pub(super) fn read(tree: &tree::Node) -> Result<Self> {
        let root = Field::root(tree);
        if let Some(extends) = root.get("extends") {
            return Err(extends.error("works only inside a config file"));
        }
        if let Some(sweep) = root.get("sweep") {
            return Err(sweep.origin.error("a config with a [sweep] table is for `train-hybrid sweep --config FILE`"));
        }
        let mut config: Self = root.read_by(&schema::cached::<Document>())?;
        config.model = ModelConfig::read(&root)?;
        config.data.resolve(&root.at("data"))?;
        config.resolve_objective(&root)?;
        config.train.resolve(&root.at("train"), config.data.seq_len())?;
        config.optimizer.resolve(&root.at("optimizer"))?;
        config.lora.iter_mut().try_for_each(|lora| lora.resolve(&root.at("lora")))?;

        let replace = &config.model.replace;
        if config.lora.is_some() && !replace.is_empty() {
            let cause = "makes new weights, which [lora] would freeze untrained: train them first, and adapt that run";
            return Err(root.at("model").at("replace").error(cause));
        }
        let rate_patterns = config.optimizer.lr_factors.iter_mut().map(|(pattern, _)| pattern);
        config.train.freeze.iter_mut().chain(rate_patterns).try_for_each(|pattern| pattern.bind(replace))?;
        Ok(config)
    }

    fn resolve_objective(&mut self, root: &Field<'_>) -> Result<()> {
        if self.distill.is_some() && self.dpo.is_some() {
            return Err(root
                .at("dpo")
                .error("and [distill] are two objectives, and a run has one; set the other to \"none\""));
        }
        if (self.distill.is_some() || self.dpo.is_some()) && self.optimizer.z_loss > 0.0 {
            return Err(root.at("optimizer").at("z_loss").error("must be 0 with [distill] or [dpo]"));
        }
        if self.dpo.is_some() {
            self.data.expect_pairs(&root.at("data"))?;
        }
        self.distill.iter_mut().try_for_each(|distill| distill.resolve(&root.at("distill"), &self.model))
    }

    /// This config with `spec` as its model and every default spelt out.
    pub(crate) fn to_toml(&self, spec: &ModelSpec) -> Result<String> {
        to_toml(&Document { extends: None, model: self.model.tables(spec), config: self.clone(), sweep: None })
    }

    #[cfg(test)]
    pub(crate) fn from_toml(text: &str) -> Result<Self> {
        Self::read(&tree::parse_file(text, Path::new("test.toml"), 0)?)
    }
}

/// For editors.
pub(crate) fn editor_schema() -> Value {
    let mut schema = schema::of::<Document>();
    schema["description"] = "One run of train-hybrid, or a sweep of runs.".into();
    // In a variant, a dotted key in quotes stands for a place in the config, and any other is a key of the config.
    let keys = schema["properties"].as_object().into_iter().flat_map(Map::keys).filter(|key| *key != "sweep");
    let keys: Map<_, _> = keys.map(|key| (key.clone(), json!({"$ref": format!("#/properties/{key}")}))).collect();
    schema["properties"]["sweep"]["properties"]["variants"]["additionalProperties"] =
        json!({"type": "object", "properties": keys, "patternProperties": {"\\.": {}}, "additionalProperties": false});
    schema
}
