//! The keys of `[train]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;

use crate::config::Field;
use crate::config::schema::{path, positive};
use crate::error::Result;
use crate::model::compute_choice::{DeviceChoice, KernelChoice, Precision};
use crate::model::spec::ParameterPattern;

pub(super) const MAX_STEPS: u64 = 1 << 32;
/// A step's rows are held in memory whole, whatever the micro-batch size.
const MAX_STEP_TOKENS: usize = 1 << 28;

#[serde_inline_default]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct TrainConfig {
    /// The run's length in optimizer steps. To train, give this, `epochs` or `tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "u64", range(min = 1, max = MAX_STEPS))]
    steps: Option<u64>,
    /// Its length in passes over the rows, fractions too. The last step takes the rows that are left.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "f64", transform = positive)]
    epochs: Option<f64>,
    /// Its length in inputs, rounded up to whole steps of `batch_size` rows. A row counts as `seq_len` inputs, or with
    /// `pack = false` as the mean row.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "u64", range(min = 1, max = 1u64 << 56))]
    tokens: Option<u64>,
    /// Rows in a step, over all ranks; times `seq_len`, at most 2^28.
    #[serde_inline_default(32)]
    #[schemars(range(min = 1, max = MAX_STEP_TOKENS))]
    pub batch_size: usize,
    /// Rows in a pass. It changes memory and speed, and the result only by rounding or through [a balance
    /// loss](experts.md#the-balance-loss). A resume keeps the size that was picked. Default: one that fits.
    #[schemars(range(min = 1, max = MAX_STEP_TOKENS))]
    pub micro_batch_size: Option<usize>,
    /// `"cpu"`, `"cuda"`, `"cuda:1"` or `"metal"`.
    #[serde(default)]
    pub device: DeviceChoice,
    /// `"f32"`, `"bf16"` or `"fp8"`, which is bf16 with the blocks' wide products in FP8. Auto is bf16 on CUDA and f32
    /// elsewhere. Master weights are always f32.
    #[serde(default)]
    pub precision: Precision,
    /// `"candle"` runs the plain candle form of every op, for checking.
    #[serde(default)]
    pub kernels: KernelChoice,
    /// The memory of each device that [the plan](memory.md) may count on, in GiB. Default: all that is free.
    #[schemars(transform = positive)]
    pub memory_gib: Option<f64>,
    /// Blocks that keep only their input, and run again in the backward pass: `true` for all, `false`, or how many of
    /// the lowest. Default: as many as must.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "Blocks")]
    pub recompute: Option<Blocks>,
    /// Recomputed blocks that keep their input in the host's memory: `true` for all, `false`, or how many. Default: as
    /// many as must.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "Blocks")]
    pub offload_inputs: Option<Blocks>,
    /// MLPs and GDN layers take a pass in pieces of this many tokens; 0 for all at once. Default: the longest that fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "usize", range(max = MAX_STEP_TOKENS))]
    pub piece_tokens: Option<usize>,
    /// Splits the weights, the gradients and the optimizer's state over [the ranks](parallel.md). Default: if it must.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "bool")]
    pub shard: Option<bool>,
    /// Keeps the optimizer's state in the host's memory. Default: if it must.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "bool")]
    pub offload_optimizer: Option<bool>,
    /// Keeps the f32 master weights there too. Default: if it must.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "bool")]
    pub offload_masters: Option<bool>,
    /// [Patterns](#parameter-patterns) of parameters that are not trained.
    #[serde(skip_deserializing)]
    #[schemars(!skip_deserializing, default, with = "Vec<String>")]
    pub freeze: Vec<ParameterPattern>,
    /// Steps between evaluations; 0 for the last step only.
    #[serde_inline_default(200)]
    #[schemars(range(max = MAX_STEPS))]
    pub eval_every: u64,
    /// Steps between checkpoints; 0 for the last step only.
    #[serde_inline_default(200)]
    #[schemars(range(max = MAX_STEPS))]
    pub save_every: u64,
    /// How many of the newest checkpoints to keep. Milestones, the best weights and adapters' bases stay too.
    #[serde_inline_default(3)]
    #[schemars(range(min = 1, max = u32::MAX))]
    pub keep_checkpoints: usize,
    /// Steps whose checkpoints are saved and kept for good.
    #[serde(default)]
    #[schemars(inner(range(min = 1, max = MAX_STEPS)))]
    pub milestones: Vec<u64>,
    /// A checkpoint or run folder to [branch](commands.md#branching) from.
    #[schemars(transform = path)]
    pub branch_from: Option<PathBuf>,
    /// Seconds that [several ranks](parallel.md#signals-and-failures) may go without hearing from each other.
    #[serde_inline_default(600)]
    #[schemars(range(min = 1, max = u32::MAX))]
    pub rank_timeout: u64,
}

/// Some of the blocks that the backward pass goes through.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum Blocks {
    All(bool),
    Lowest(#[schemars(range(max = u32::MAX))] usize),
}

impl Blocks {
    /// `usize::MAX` for all.
    pub(crate) fn count(self) -> usize {
        match self {
            Self::All(true) => usize::MAX,
            Self::All(false) => 0,
            Self::Lowest(count) => count,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) enum RunLength {
    Steps(u64),
    Epochs(f64),
    Tokens(u64),
}

impl TrainConfig {
    /// `None` in a config that is only described or timed.
    pub(crate) fn length(&self) -> Option<RunLength> {
        self.steps.map(RunLength::Steps).or(self.epochs.map(RunLength::Epochs)).or(self.tokens.map(RunLength::Tokens))
    }

    /// Keeps the latest of the lengths, reads the patterns, and checks the keys against each other.
    pub(super) fn resolve(&mut self, table: &Field<'_>, seq_len: usize) -> Result<()> {
        let latest = table.latest_of(&["steps", "epochs", "tokens"])?;
        self.steps.take_if(|_| latest != Some("steps"));
        self.epochs.take_if(|_| latest != Some("epochs"));
        self.tokens.take_if(|_| latest != Some("tokens"));
        self.freeze = table.get("freeze").map_or(Ok(Vec::new()), |list| ParameterPattern::list(&list))?;
        if let Some((offloaded, recomputed)) = self.offload_inputs.zip(self.recompute.map(Blocks::count))
            && (if offloaded == Blocks::All(true) { 1 } else { offloaded.count() }) > recomputed
        {
            let complaint = "asks for more blocks than `train.recompute` does, and only their inputs can be offloaded";
            return Err(table.at("offload_inputs").error(complaint));
        }
        if (self.offload_masters, self.offload_optimizer) == (Some(true), Some(false)) {
            return Err(table.at("offload_masters").error("needs `train.offload_optimizer`, which is false"));
        }
        let batch_size = self.batch_size;
        self.micro_batch_size = self.micro_batch_size.map(|rows| rows.min(batch_size));
        if batch_size * seq_len > MAX_STEP_TOKENS {
            return Err(table.at("batch_size").error(format!(
                "is {batch_size}: with `data.seq_len` = {seq_len}, a step cannot fit the limit of {MAX_STEP_TOKENS} tokens"
            )));
        }
        Ok(())
    }
}
