//! The defaults that depend on the run: its learning rate, its warm-up and its stages. docs/commands.md has the sweep behind
//! the rates.
//!
//! A run that goes on from a checkpoint keeps the defaults that it began with, whatever they are for a new run.

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::RunConfig;
use super::recipe::Recipe;
use crate::checkpoint::TrainingState;
use crate::console::note;
use crate::data::config::{Packing, USUAL_SEQ_LEN};
use crate::error::{Result, bad_input};
use crate::model::spec::ParameterPattern;

const FROM_SCRATCH_LR: f64 = 1e-3;
const FULL_TUNE_LR: f64 = 5e-5;
const LORA_LR: f64 = 6e-4;
const NEW_MIXERS_LR: f64 = 2e-3;
/// Beside new mixers, the weights that were there before train at about the rate of a full tune.
const KEPT_FACTOR: f64 = 0.05;

/// A pair's gradient is a small difference of two large sums, so DPO takes rates far below a tune's.
const DPO_LR: f64 = 5e-6;
const DPO_LORA_LR: f64 = 5e-5;
/// The share of a hybridising run's steps in which the new mixers are aligned.
const ALIGN_SHARE: f64 = 0.4;

/// The default rate of every run in the first release.
pub(super) const FORMER_LR: f64 = 1e-3;
/// A checkpoint with one of these rates may have it from a default.
const ALL_DEFAULT_LRS: [f64; 5] = [FORMER_LR, FROM_SCRATCH_LR, FULL_TUNE_LR, LORA_LR, NEW_MIXERS_LR];

/// The warm-up takes one step in this many.
pub(super) const WARMUP_SHARE: u64 = 20;
/// Step s of a warm-up has s / `warmup_steps` of the rate, so one step is no warm-up at all.
pub(super) const LEAST_WARMUP_STEPS: u64 = 2;

fn default_lr(recipe: &Recipe) -> f64 {
    let config = &recipe.config;
    if config.dpo.is_some() {
        if config.lora.is_some() { DPO_LORA_LR } else { DPO_LR }
    } else if config.lora.is_some() {
        LORA_LR
    } else if recipe.has_new_mixers() {
        NEW_MIXERS_LR
    } else if config.model.from.is_some() {
        FULL_TUNE_LR
    } else {
        FROM_SCRATCH_LR
    }
}

/// Fills in `lr` and `min_lr`. A rate that the config gives holds for all weights, the kept ones too.
pub(super) fn fill_rates(recipe: &mut Recipe, earlier: Option<&TrainingState>) -> Result<()> {
    if recipe.config.optimizer.lr.is_none() {
        let kept_lr = earlier_optimizer(earlier, "lr").as_f64().filter(|lr| ALL_DEFAULT_LRS.contains(lr));
        let slows_kept_weights = match kept_lr {
            Some(_) => earlier_optimizer(earlier, "lr_factors").get("kept").is_some(),
            None => recipe.has_new_mixers() && recipe.config.dpo.is_none(),
        };
        recipe.config.optimizer.lr = Some(kept_lr.unwrap_or(default_lr(recipe)));
        if slows_kept_weights {
            slow_kept_weights(&mut recipe.config);
        }
    }
    let optimizer = &mut recipe.config.optimizer;
    optimizer.min_lr = Some(optimizer.min_lr());
    if optimizer.ends_above_its_peak() {
        return Err(bad_input!(
            "`optimizer.min_lr` is {}, which is above this run's default `lr` of {}; lower it, or give `optimizer.lr`",
            optimizer.min_lr(),
            optimizer.lr()
        ));
    }
    Ok(())
}

/// The factor goes first, so that those of the config override it.
fn slow_kept_weights(config: &mut RunConfig) {
    let factors = &mut config.optimizer.lr_factors;
    if let Some(kept) = ParameterPattern::kept(&config.model.replace)
        && factors.iter().all(|(pattern, _)| pattern.text() != kept.text())
    {
        factors.insert(0, (kept, KEPT_FACTOR));
    }
}

/// 5% of the run's `steps`. A run that goes on keeps its warm-up unless it is given another length, and even then is
/// not held to a least warm-up that it did not begin with.
pub(super) fn warmup_steps(config: &RunConfig, steps: u64, earlier: Option<&TrainingState>) -> u64 {
    let share = steps / WARMUP_SHARE;
    let Some((earlier, before)) = earlier.zip(earlier_optimizer(earlier, "warmup_steps").as_u64()) else {
        return share.max(LEAST_WARMUP_STEPS);
    };
    let train = json!(config.train);
    let has_same_length =
        ["steps", "epochs", "tokens"].iter().all(|key| earlier.other_settings["train"][key] == train[key]);
    if has_same_length { before } else { share.max(before.min(LEAST_WARMUP_STEPS)) }
}

/// For a new run of `steps`.
pub(super) fn fill_align_steps(recipe: &mut Recipe, steps: u64) {
    if recipe.config.distill.as_ref().is_none_or(|distill| distill.align_steps.is_some()) {
        return;
    }
    let align_steps = match recipe.obstacle_to_alignment() {
        _ if !recipe.has_new_mixers() => 0,
        None => (steps as f64 * ALIGN_SHARE) as u64,
        Some(obstacle) => {
            note!("the new mixers are not aligned with the old ones first, since {obstacle}");
            0
        }
    };
    recipe.config.distill.iter_mut().for_each(|distill| distill.align_steps = Some(align_steps));
}

/// A run that goes on keeps its stages, however long it now is.
pub(super) fn keep_align_steps(config: &mut RunConfig, earlier: &TrainingState) {
    if let Some(distill) = &mut config.distill {
        distill.align_steps = distill.align_steps.or(earlier.fixed_settings["distill"]["align_steps"].as_u64());
    }
}

/// A run whose rows were all held to the usual length goes on so.
pub(super) fn keep_seq_len(config: &mut RunConfig, earlier: &TrainingState) {
    if earlier.fixed_settings["data"]["seq_len"] == USUAL_SEQ_LEN {
        config.data.seq_len.get_or_insert(USUAL_SEQ_LEN);
    }
}

/// A checkpoint names its packing only if that is best fit.
pub(super) fn packing_of(earlier: &TrainingState) -> Packing {
    Packing::deserialize(&earlier.fixed_settings["data"]["packing"]).unwrap_or(Packing::InOrder)
}

fn earlier_optimizer<'a>(earlier: Option<&'a TrainingState>, key: &str) -> &'a Value {
    earlier.map_or(&Value::Null, |state| &state.other_settings["optimizer"][key])
}
