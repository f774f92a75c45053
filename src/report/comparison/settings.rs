//! Which keys of their configs runs differ in.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::report::record::COMPUTING_KEYS;
use crate::report::text::{shortened, significant};

const LONGEST_VALUE: usize = 48;

/// A config's values by dotted key, without those that say nothing of the experiment.
pub(super) fn flattened(config: &Value) -> Map<String, Value> {
    fn collect(name: String, value: &Value, all: &mut Map<String, Value>) {
        match value {
            Value::Object(entries) => {
                entries.iter().for_each(|(key, inner)| collect(format!("{name}.{key}"), inner, all))
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                items.iter().enumerate().for_each(|(index, inner)| collect(format!("{name}.{index}"), inner, all));
            }
            _ => drop(all.insert(name, value.clone())),
        }
    }
    let mut all = Map::new();
    let tables = config.as_object().into_iter().flatten();
    for (key, value) in tables.filter(|(key, _)| !["seed", "report"].contains(&key.as_str())) {
        collect(key.clone(), value, &mut all);
    }
    if config["optimizer"].is_object() {
        // A run whose config names no optimizer was trained with AdamW.
        all.entry("optimizer.type").or_insert("adamw".into());
    }
    if config["data"].is_object() {
        // One that names no packing had its rows cut in the order of the files.
        all.entry("data.packing").or_insert("in_order".into());
    }
    // Stored configs may spell out a mix that their model does not use.
    if config["model"]["depth_scale"] != "residual" {
        all.shift_remove("model.residual_mix");
    }
    all
}

/// The keys that differ among `configs`. A model that does not use a layer spec has no say in that spec's keys, since
/// `model.layers` tells that difference already.
pub(super) fn differing_keys(configs: &[&Value]) -> Vec<String> {
    let flat: Vec<_> =
        configs.iter().filter(|config| config.is_object()).map(|&config| (config, flattened(config))).collect();
    let differs = |key: &str| {
        let has_a_say = |config: &Value| {
            let Some(rest) = key.strip_prefix("layer.") else { return true };
            config["layer"].as_object().into_iter().flatten().any(|(name, _)| rest.starts_with(&format!("{name}.")))
        };
        let values: Vec<_> = flat.iter().filter(|(config, _)| has_a_say(config)).map(|(_, all)| all.get(key)).collect();
        values.iter().any(|value| *value != values[0])
    };
    let mut seen = HashSet::new();
    let keys = flat.iter().flat_map(|(_, all)| all.keys());
    keys.filter(|key| seen.insert(*key) && differs(key)).cloned().collect()
}

/// One key's values for a table's cells. They are shortened only if that leaves different ones apart.
pub(super) fn cells<'a>(values: impl Iterator<Item = Option<&'a Value>>) -> Vec<String> {
    let whole = Vec::from_iter(values.map(shown));
    let short = Vec::from_iter(whole.iter().map(|text| shortened(text, LONGEST_VALUE)));
    let kinds = |texts: &[String]| texts.iter().collect::<HashSet<_>>().len();
    if kinds(&short) == kinds(&whole) { short } else { whole }
}

fn shown(value: Option<&Value>) -> String {
    match value {
        None => "-".to_owned(),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(items)) if items.is_empty() => "[]".to_owned(),
        Some(Value::Array(items)) if items.iter().all(Value::is_string) => with_repeats(items),
        // A derived rate has rounding in its last digits.
        Some(number) if number.is_f64() => significant(number.as_f64().unwrap_or_default(), 12),
        Some(other) => other.to_string(),
    }
}

/// What the runs in one group of a sweep must agree in. One may have been resumed by hand with other settings, or be
/// left from an earlier plan. `None` for a run that has not started.
pub(super) fn trained_settings(config: &Value) -> Option<Map<String, Value>> {
    // The date is that of the day on which a run starts.
    let is_free = |key: &str| {
        key == "data.chat_date" || key.strip_prefix("train.").is_some_and(|key| COMPUTING_KEYS.contains(&key))
    };
    (!config.is_null()).then(|| flattened(config).into_iter().filter(|(key, _)| !is_free(key)).collect())
}

/// A stack of layers as `(gdn×3 attn)×2`.
fn with_repeats(items: &[Value]) -> String {
    let repeats = |period: &usize| items.chunks(*period).all(|chunk| chunk == &items[..*period]);
    let period = (2..items.len()).find(repeats).filter(|_| !repeats(&1)).unwrap_or(items.len());
    let run =
        |run: &[Value]| shown(run.first()) + &if run.len() > 1 { format!("×{}", run.len()) } else { String::new() };
    let pattern = items[..period].chunk_by(|a, b| a == b).map(run).collect::<Vec<_>>().join(" ");
    if period < items.len() { format!("({pattern})×{}", items.len() / period) } else { pattern }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_layer_spec_counts_only_among_the_models_that_use_it() {
        let pure = json!({"seed": 1, "model": {"layers": ["g"]}, "layer": {"g": {"heads": 2}}});
        let hybrid =
            json!({"seed": 2, "model": {"layers": ["g", "a"]}, "layer": {"g": {"heads": 2}, "a": {"heads": 4}}});
        let mut windowed = hybrid.clone();
        windowed["layer"]["a"]["window"] = 8.into();
        assert_eq!(differing_keys(&[&pure, &hybrid, &Value::Null]), ["model.layers"]);
        assert_eq!(differing_keys(&[&pure, &hybrid, &windowed]), ["model.layers", "layer.a.window"]);
    }

    #[test]
    fn values_that_differ_never_look_the_same() {
        let path = |start: &str, middle: &str| json!(format!("{start}/{0}/{middle}/{0}", "folder".repeat(5)));
        let shown = |values: [Value; 2]| cells(values.iter().map(Some));
        assert!(shown([path("a", "m"), path("b", "m")]).iter().all(|cell| cell.chars().count() == LONGEST_VALUE));
        assert!(shown([path("a", "m"), path("a", "n")])[1].contains("/n/"));
    }

    #[test]
    fn a_stack_shows_its_pattern() {
        let stack = |letters: &str| shown(Some(&json!(letters.chars().collect::<Vec<_>>())));
        assert_eq!(["g", "gggg", "gggaggga", "gagag"].map(stack), ["g", "g×4", "(g×3 a)×2", "g a g a g"]);
    }
}
