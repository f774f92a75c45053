//! What a resume or a branch may change. The model, the tokenizer, the data and its order must be those of the checkpoint; the
//! run's length, the optimizer's settings and the way of computing may differ, and are reported.

use std::path::Path;

use serde_json::{Value, json};

use super::defaults::packing_of;
use super::memory::Plan;
use super::recipe::Recipe;
use super::schedule::Extent;
use crate::checkpoint::{SavedModel, TrainingState};
use crate::config::changes;
use crate::console::{note, warning};
use crate::data::config::Packing;
use crate::data::{Dataset, Mixture};
use crate::error::{Error, Result, bad_input};
use crate::report::Status;
use crate::train::config::{DistillConfig, RunConfig};

/// Raise it when a fix makes other rows of the same files and settings.
pub(super) const ROWS_REVISION: u32 = 1;

/// The settings that decide which rows each step sees, which layers the run replaced, which adapters there are, and
/// what the loss means.
pub(super) fn fixed_settings(config: &RunConfig) -> Value {
    let data = &config.data;
    let weights: Vec<f64> = data.sources().iter().map(|source| source.weight).collect();
    let distill = config.distill.as_ref().map(|distill| {
        let DistillConfig { quantize, temperature, cross_entropy, align_steps, .. } = distill;
        json!({"quantize": quantize, "temperature": temperature, "cross_entropy": cross_entropy, "align_steps": align_steps})
    });
    json!({
        "seed": config.seed,
        "model.replace": (!config.model.replace.is_empty()).then(|| config.model.replace.layers()),
        "data": {
            "seq_len": data.seq_len,
            "pack": data.pack,
            "packing": data.packing.filter(|&packing| packing != Packing::InOrder),
            "shuffle": data.shuffle,
            "train": (weights.len() > 1).then(|| json!({"weights": weights})),
            "tasks": Some(data.tasks()).filter(|tasks| !tasks.is_empty()),
        },
        "train": {"batch_size": config.train.batch_size},
        "lora": super::adapters::fixed_settings(config),
        "distill": distill,
        "dpo": config.dpo,
    })
}

/// `config` has the defaults that its run works out filled in, so that a default and its value spelt out are the same.
pub(super) fn other_settings(config: &RunConfig) -> Value {
    let lora = config.lora.as_ref().map(|lora| json!({"dropout": lora.dropout}));
    let distill = config.distill.as_ref().map(|own| json!({"teacher": own.teacher, "align_lr": own.align_lr}));
    let model = json!({"from": config.model.from});
    json!({"model": model, "train": config.train, "optimizer": config.optimizer, "lora": lora, "distill": distill})
}

/// [`other_settings`] as the checkpoint has them. One that names no optimizer was trained with AdamW.
fn earlier_settings(state: &TrainingState) -> Value {
    let mut settings = state.other_settings.clone();
    if let Some(Value::Object(optimizer)) = settings.get_mut("optimizer") {
        optimizer.entry("type").or_insert("adamw".into());
    }
    settings
}

/// Checks all but the data, which takes longer to read.
pub(super) fn check_recipe(recipe: &Recipe, checkpoint: &SavedModel, state: &TrainingState) -> Result<()> {
    let mut found = recipe.changes_since(&recipe.spec, checkpoint);
    let mut settings = fixed_settings(&recipe.config);
    // Only the data tells whether another packing makes other rows.
    settings["data"]["packing"] = state.fixed_settings["data"]["packing"].clone();
    found.extend(changes("", &state.fixed_settings, &settings));
    // Each optimizer keeps other state.
    let optimizer = json!(recipe.config.optimizer.kind);
    found.extend(changes("optimizer.type", &earlier_settings(state)["optimizer"]["type"], &optimizer));
    if found.is_empty() && recipe.frozen() != state.frozen {
        found.push("`train.freeze` picks other parameters".to_owned());
    }
    // A path that differs may be the same model, moved. One whose folder is gone may now read as a hub id.
    if let Some(from) = &recipe.config.model.from
        && !state.other_settings["model"]["from"].as_str().is_some_and(|before| Path::new(before).ends_with(from))
        && Some(SavedModel::open(from)?.weights_crc32()?) != state.start_weights_crc32
    {
        found.push(format!("`model.from` is now {}, which the run did not start from", from.display()));
    }
    if let Some((teacher, before)) = recipe.teacher.as_ref().zip(state.teacher_weights_crc32)
        && teacher.weights_crc32()? != before
    {
        let earlier = state.other_settings["distill"]["teacher"].as_str().unwrap_or_default();
        let now = teacher.location().display();
        found.push(format!("`distill.teacher` is now {now}, whose weights are not those that {earlier} had"));
    }
    if found.is_empty() { Ok(()) } else { Err(refusal(checkpoint, &found)) }
}

/// Where the run goes on in its data, which must be the checkpoint's. A fix to the program may have made other rows of it.
pub(super) fn position(
    dataset: &Dataset,
    recipe: &Recipe,
    checkpoint: &SavedModel,
    state: &TrainingState,
) -> Result<Extent> {
    let predates_fixes = state.rows_revision < ROWS_REVISION;
    let other_tokens = change_of_tokens(&dataset.train, state);
    let other_packing = changes("data.packing", &json!(packing_of(state)), &json!(recipe.config.packing()));
    if dataset.packs_chats && !other_packing.is_empty() {
        return Err(refusal(checkpoint, &Vec::from_iter(other_tokens.into_iter().chain(other_packing))));
    }
    let fix = match other_tokens {
        Some(change) => {
            let corrected = predates_fixes.then(|| dataset.corrected(&recipe.tokenizer)).flatten();
            let corrected = corrected.ok_or_else(|| refusal(checkpoint, &[change]))?;
            format!("{corrected}. Whether its files have changed too cannot be told")
        }
        None if predates_fixes && dataset.cuts_chats && recipe.config.data.pack => {
            "a chat longer than a row no longer goes on in the next, where its answer had no question".to_owned()
        }
        None => return Ok(Extent { steps: state.step, rows: state.rows }),
    };
    warning!(
        "a fix has changed the rows of this run: {fix}. It goes on in the new rows, and may repeat or miss some data"
    );
    let rows = position_in_new_rows(&dataset.train, checkpoint, state);
    Ok(Extent { steps: state.step, rows })
}

/// Where a run whose rows a fix has changed goes on. If its length was in epochs, that is as far through the new rows
/// as it had come through the old, of which only its folder's status tells the number.
fn position_in_new_rows(rows: &Mixture, checkpoint: &SavedModel, state: &TrainingState) -> u64 {
    let Some(epochs) = state.other_settings["train"]["epochs"].as_f64() else { return state.rows };
    let all = (epochs * rows.len() as f64).round().max(1.0);
    let run_folder = checkpoint.folder.join("../..");
    match Status::read(&run_folder).and_then(|status| status.steps) {
        Some(steps) => (all * (state.step as f64 / steps as f64).min(1.0)) as u64,
        None => state.rows.min(all as u64),
    }
}

fn change_of_tokens(rows: &Mixture, state: &TrainingState) -> Option<String> {
    let causes = "it depends on the files, their reading options and `data.valid_fraction`";
    let whole = ("the training data", &state.data, rows.fingerprint());
    let sources = state.sources.iter().zip(rows.source_fingerprints());
    let mut parts = std::iter::once(whole).chain(sources.map(|(before, now)| ("a source of the mixture", before, now)));
    let change = parts.find(|(_, before, now)| *before != now);
    change.map(|(part, before, now)| format!("{part} was {before} and is now {now}; {causes}"))
}

/// A part of the plan that is turned off did what one does that is left out.
fn without_idle_keys(mut settings: Value) -> Value {
    if let Some(Value::Object(train)) = settings.get_mut("train") {
        train.retain(|key, value| !(Plan::SWITCHES.contains(&key.as_str()) && (*value == false || *value == 0)));
    }
    settings
}

pub(super) fn report(config: &RunConfig, checkpoint: &SavedModel, state: &TrainingState, is_branch: bool) {
    note!("{} from {}", if is_branch { "branching" } else { "resuming" }, checkpoint.folder.display());
    for change in changes("", &without_idle_keys(earlier_settings(state)), &without_idle_keys(other_settings(config))) {
        note!("  {change}");
    }
}

fn refusal(checkpoint: &SavedModel, changes: &[String]) -> Error {
    bad_input!(
        "cannot go on from {}, because:\n  {}\n\
         Undo the change, or start a new run; `model.from` starts one from these weights",
        checkpoint.folder.display(),
        changes.join("\n  ")
    )
}
