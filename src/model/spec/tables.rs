//! `[model]` and `[layer.*]` as a whole: a shape of its own, or a saved model and the changes to make to it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;
use serde_json::{Map, Value};

use super::balance_change::BalanceChange;
use super::layer::LayerSpec;
use super::replace::Replacements;
use super::rope_change::{RopeChange, RopeKeys};
use super::stack::{DepthScale, MAX_LAYERS, ModelSpec};
use crate::config::schema::path_or_hub_id;
use crate::config::{Field, to_toml, tree};
use crate::error::{Result, bad_input};

/// Keys of `[model]` that change a saved model, and so need no shape beside them.
const CHANGES: [&str; 6] = ["from", "replace", "vocab_size", "rope_theta", "rope_scaling", "balance_loss"];

/// The tables as a file has them.
#[derive(Serialize, JsonSchema)]
pub(crate) struct ModelTables {
    /// [The model's shape](#model), or the model to start from.
    model: ModelTable,
    /// [Layer specs](#layername) by name, for `model.layers` and `model.replace`.
    #[schemars(default)]
    layer: BTreeMap<String, LayerSpec>,
}

#[serde_inline_default]
#[derive(Serialize, Deserialize, JsonSchema)]
struct ModelTable {
    /// A run folder, checkpoint, export, [transformers folder or hub id](transformers.md) whose weights the run starts
    /// from.
    #[schemars(transform = path_or_hub_id)]
    from: Option<PathBuf>,
    /// With `from`: a table from layer numbers to `[layer.NAME]` tables, whose [mixers](hybridise.md) and
    /// [experts](experts.md#from-a-dense-model) those layers get. The key `all` gives every layer experts.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>", extend("propertyNames" = {"pattern": "^(0|[1-9][0-9]*|all)$"}))]
    replace: Map<String, Value>,
    #[serde(flatten)]
    spec: ModelSpec,
    /// The list of `layers`, this many times; 1,024 layers at most.
    #[serde_inline_default(1)]
    #[serde(skip_serializing)]
    #[schemars(!skip_serializing, range(min = 1, max = MAX_LAYERS))]
    repeat: usize,
    #[serde(flatten, skip_serializing)]
    rope: RopeKeys,
    /// With `from`: the factor of the [balance loss](experts.md#the-balance-loss) in every layer that has experts. Default:
    /// that of `from`.
    #[serde(skip_serializing)]
    #[schemars(!skip_serializing, default, with = "f64", range(min = 0))]
    balance_loss: Option<f64>,
}

/// What the tables ask for. It has `from`, a `shape`, or both.
#[derive(Clone, Debug, Default)]
pub(crate) struct ModelConfig {
    /// The saved model whose weights the run starts from: an absolute path, or a hub id.
    pub from: Option<PathBuf>,
    pub shape: Option<Shape>,
    /// `model.vocab_size`, which may stand beside `from` without a shape.
    pub vocab_size: Option<usize>,
    pub replace: Replacements,
    pub rope_change: Option<RopeChange>,
    pub balance_change: Option<BalanceChange>,
}

/// A model's shape as a config gives it: the size of the vocabulary is 0 if it is left to the tokenizer.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    spec: ModelSpec,
    /// Whether `residual_mix` matters, and was left out.
    has_default_mix: bool,
}

impl Shape {
    pub(crate) fn spec(&self, default_vocab_size: usize) -> ModelSpec {
        let vocab_size = if self.spec.vocab_size == 0 { default_vocab_size } else { self.spec.vocab_size };
        ModelSpec { vocab_size, ..self.spec.clone() }
    }

    /// For a run that starts from the weights of `saved`, which hold only with the mix that they were trained with.
    pub(crate) fn continuing(&self, saved: &ModelSpec) -> Self {
        let mut shape = self.clone();
        if self.has_default_mix && saved.depth_scale == DepthScale::Residual {
            shape.spec.residual_mix = saved.residual_mix;
            shape.has_default_mix = false;
        }
        shape
    }
}

impl ModelConfig {
    /// Reads the two tables of the config `root`, and ignores its others.
    pub(crate) fn read(root: &Field<'_>) -> Result<Self> {
        let table = root.at("model");
        let ModelTable { from, mut spec, repeat, rope, balance_loss, .. } = table.read()?;
        let width = table.get("width").map(|_| spec.width);
        let read_layer = |(name, layer)| LayerSpec::read(name, &layer, width);
        let defined = root.at("layer").entries().into_iter().map(read_layer).collect::<Result<Vec<_>>>()?;

        // A registered mixer in `replace` needs the width before the saved model is opened.
        let is_change = |key: &str| CHANGES.contains(&key) || (key == "width" && table.get("replace").is_some());
        let has_shape = from.is_none() || !table.entries().iter().all(|(key, _)| is_change(key));
        if has_shape {
            table.require("width")?;
            spec.layers = read_stack(&table, &defined, repeat)?;
            spec.layers.iter().try_for_each(|layer| root.at("layer").at(&layer.name).require("mixer").map(drop))?;
        }
        let has_default_mix = spec.depth_scale == DepthScale::Residual && table.get("residual_mix").is_none();
        if has_default_mix {
            spec.residual_mix = spec.mix_for_depth();
        }
        Ok(Self {
            vocab_size: (spec.vocab_size > 0).then_some(spec.vocab_size),
            shape: has_shape.then_some(Shape { spec, has_default_mix }),
            replace: Replacements::read(&table, &defined, from.is_some())?,
            rope_change: rope.resolve(&table, from.is_some())?,
            balance_change: BalanceChange::resolve(balance_loss, &table, from.is_some())?,
            from,
        })
    }

    /// The tables of a run of this config whose model came to `spec`.
    pub(crate) fn tables(&self, spec: &ModelSpec) -> ModelTables {
        let (replace, more_tables) = self.replace.as_written(spec);
        let model = ModelTable {
            from: self.from.clone(),
            replace,
            spec: spec.as_written(),
            repeat: 1,
            rope: RopeKeys::default(),
            balance_loss: None,
        };
        let tables = spec.layers.iter().cloned().chain(more_tables);
        ModelTables { model, layer: tables.map(|layer| (layer.name.clone(), layer)).collect() }
    }
}

fn read_stack(table: &Field<'_>, defined: &[LayerSpec], repeat: usize) -> Result<Vec<LayerSpec>> {
    let names = table.require("layers")?;
    let pattern = names.items().iter().map(|name| LayerSpec::find(name, defined)).collect::<Result<Vec<_>>>()?;
    let depth = pattern.len() * repeat;
    if depth > MAX_LAYERS {
        return Err(names.error(format!("with `repeat` makes {depth} layers; the limit is {MAX_LAYERS}")));
    }
    Ok(pattern.into_iter().cycle().take(depth).cloned().collect())
}

impl ModelSpec {
    /// The `[model]` and `[layer.*]` tables.
    pub(crate) fn to_toml(&self) -> Result<String> {
        to_toml(&ModelConfig::default().tables(self))
    }

    /// The model of the `model` and `layer` tables in `tables`, checked as a user's would be. A null is a key left out.
    pub(crate) fn from_tables(tables: &Value, label: &str) -> Result<Self> {
        let text = toml::to_string(&without_nulls(tables)).map_err(|cause| bad_input!("{label}: {cause}"))?;
        let shape = ModelConfig::read(&Field::root(&tree::parse_file(&text, Path::new(label), 0)?))?.shape;
        shape.map(|shape| shape.spec).filter(|spec| spec.vocab_size > 0).ok_or_else(|| bad_input!("{label}: no size"))
    }

    /// The model of a config's text. `vocab_size` defaults to that of the byte tokenizer.
    #[cfg(test)]
    pub(crate) fn from_toml(text: &str) -> Result<Self> {
        let config = ModelConfig::read(&Field::root(&tree::parse_file(text, Path::new("test.toml"), 0)?))?;
        Ok(config.shape.expect("the test's config gives a shape").spec(257))
    }
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(entries) => entries
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}
