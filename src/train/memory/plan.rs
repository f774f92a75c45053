//! A way to run a step. No choice that the planner makes among them changes the result beyond rounding.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::TrainingState;
use crate::console::{counted, grouped};
use crate::train::config::{Blocks, TrainConfig};

/// Each field has the name and the meaning of its key in `[train]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub micro_batch_size: usize,
    pub recompute: usize,
    pub offload_inputs: usize,
    /// 0 for no pieces.
    pub piece_tokens: usize,
    #[serde(flatten)]
    pub placement: Placement,
}

/// Where the weights, the gradients and the optimizer's state lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub shard: bool,
    pub offload_optimizer: bool,
    pub offload_masters: bool,
}

/// The parts of a plan that are settled. The planner chooses the others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Given {
    pub micro_batch_size: Option<usize>,
    /// Both are `usize::MAX` for all.
    pub recompute: Option<usize>,
    pub offload_inputs: Option<usize>,
    pub piece_tokens: Option<usize>,
    pub shard: Option<bool>,
    pub offload_optimizer: Option<bool>,
    pub offload_masters: Option<bool>,
}

impl Given {
    pub(super) fn by(train: &TrainConfig) -> Self {
        Self {
            micro_batch_size: train.micro_batch_size,
            recompute: train.recompute.map(Blocks::count),
            offload_inputs: train.offload_inputs.map(Blocks::count),
            piece_tokens: train.piece_tokens,
            shard: train.shard,
            offload_optimizer: train.offload_optimizer,
            offload_masters: train.offload_masters,
        }
    }

    /// With all that is open settled as in `plan`.
    pub(super) fn or(self, plan: Plan) -> Self {
        Self {
            micro_batch_size: self.micro_batch_size.or(Some(plan.micro_batch_size)),
            recompute: self.recompute.or(Some(plan.recompute)),
            offload_inputs: self.offload_inputs.or(Some(plan.offload_inputs)),
            piece_tokens: self.piece_tokens.or(Some(plan.piece_tokens)),
            shard: self.shard.or(Some(plan.placement.shard)),
            offload_optimizer: self.offload_optimizer.or(Some(plan.placement.offload_optimizer)),
            offload_masters: self.offload_masters.or(Some(plan.placement.offload_masters)),
        }
    }

    /// The keys that are given, each with all the others.
    pub(super) fn without_each(self) -> impl Iterator<Item = (&'static str, Self)> {
        let others = [
            ("micro_batch_size", Self { micro_batch_size: None, ..self }),
            ("recompute", Self { recompute: None, ..self }),
            ("offload_inputs", Self { offload_inputs: None, ..self }),
            ("piece_tokens", Self { piece_tokens: None, ..self }),
            ("shard", Self { shard: None, ..self }),
            ("offload_optimizer", Self { offload_optimizer: None, ..self }),
            ("offload_masters", Self { offload_masters: None, ..self }),
        ];
        others.into_iter().filter(move |(_, others)| *others != self)
    }
}

impl Plan {
    /// The keys whose `false` or 0 is what a run does if it has room.
    pub(in crate::train) const SWITCHES: [&str; 6] =
        ["recompute", "offload_inputs", "piece_tokens", "shard", "offload_optimizer", "offload_masters"];

    /// That of the run which saved `state`: [`Self::write_into`] put it among its settings.
    pub(in crate::train) fn of_earlier(state: &TrainingState) -> Self {
        let train = &state.other_settings["train"];
        let count = |key: &str| Blocks::deserialize(&train[key]).map_or(0, Blocks::count);
        let is_on = |key: &str| train[key] == Value::Bool(true);
        Self {
            micro_batch_size: state.micro_batch_size,
            recompute: count("recompute"),
            offload_inputs: count("offload_inputs"),
            piece_tokens: count("piece_tokens"),
            placement: Placement {
                shard: is_on("shard"),
                offload_optimizer: is_on("offload_optimizer"),
                offload_masters: is_on("offload_masters"),
            },
        }
    }

    /// Makes `train` say this plan. What it does without stays left out, so that the run's own config still fits itself
    /// to a smaller card.
    pub(crate) fn write_into(self, train: &mut TrainConfig) {
        fn settle<T>(key: &mut Option<T>, value: T, is_on: bool) {
            if is_on || key.is_some() {
                *key = Some(value);
            }
        }
        train.micro_batch_size = Some(self.micro_batch_size);
        for (key, count) in [(&mut train.recompute, self.recompute), (&mut train.offload_inputs, self.offload_inputs)] {
            // A `true` or a `false` that says the same stays as it is written.
            if *key != Some(Blocks::All(count > 0)) {
                settle(key, Blocks::Lowest(count), count > 0);
            }
        }
        settle(&mut train.piece_tokens, self.piece_tokens, self.piece_tokens > 0);
        let Placement { shard, offload_optimizer, offload_masters } = self.placement;
        settle(&mut train.shard, shard, shard);
        settle(&mut train.offload_optimizer, offload_optimizer, offload_optimizer);
        settle(&mut train.offload_masters, offload_masters, offload_masters);
    }

    pub(crate) fn pieces(self) -> Option<usize> {
        Some(self.piece_tokens).filter(|&tokens| tokens > 0)
    }

    pub(in crate::train) fn offloads(self) -> bool {
        self.offload_inputs > 0 || self.placement.offload_optimizer
    }

    /// A phrase for each thing that it does to save memory, beside its micro-batches.
    pub(in crate::train) fn savings(self) -> Vec<String> {
        let Placement { shard, offload_optimizer, offload_masters } = self.placement;
        let mut phrases = Vec::new();
        phrases.extend(self.pieces().map(|tokens| format!("pieces of {} tokens", grouped(tokens))));
        phrases.extend((self.recompute > 0).then(|| format!("{} recomputed", counted(self.recompute, "block"))));
        phrases.extend(shard.then(|| "sharded".to_owned()));
        let on_host = [
            (self.offload_inputs > 0).then(|| format!("the inputs of {}", counted(self.offload_inputs, "block"))),
            offload_masters.then(|| "the master weights".to_owned()),
            offload_optimizer.then(|| "the optimizer's state".to_owned()),
        ];
        let on_host = Vec::from_iter(on_host.into_iter().flatten());
        phrases.extend((!on_host.is_empty()).then(|| format!("offloaded ({})", on_host.join(", "))));
        phrases
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} a pass", counted(self.micro_batch_size, "row"))?;
        self.savings().iter().try_for_each(|phrase| write!(formatter, ", {phrase}"))
    }
}
