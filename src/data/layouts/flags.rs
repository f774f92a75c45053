//! The fields by which a row, a turn or a part of a turn says whether it is trained on.
//!
//! Those that we know are obeyed. One that only looks like them is an error, since ignoring it could train on the very
//! text that it was written to keep out.

use serde_json::Value;

use super::cells::{self, Object};
use super::spelling;
use crate::data::OptionNames;
use crate::data::words::words_of;

/// True makes a target even of a turn that is not the assistant's.
const SWITCHES: &[&str] = &["train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "is_target"];
/// Factors on the loss of what is a target already.
const WEIGHTS: &[&str] = &["weight", "loss_weight", "sample_weight", "loss_scale", "kto_tag"];
/// True keeps a turn out of the loss.
const MASKED: &[&str] = &["masked", "is_context", "context_only"];

/// A name looks like a flag's if it has one of these words, and no others but [`PLAIN_WORDS`].
const FLAG_WORDS: &[&str] = &[
    "mask",
    "masked",
    "weight",
    "loss",
    "losses",
    "train",
    "training",
    "trainable",
    "trained",
    "learn",
    "supervise",
    "supervised",
    "ignore",
    "ignored",
    "skip",
    "exclude",
    "excluded",
    "rejected",
    "padding",
];
const PLAIN_WORDS: &[&str] = &[
    "answer",
    "assistant",
    "calculate",
    "completion",
    "compute",
    "detail",
    "do",
    "eos",
    "example",
    "factor",
    "flag",
    "for",
    "from",
    "has",
    "in",
    "include",
    "index",
    "indices",
    "input",
    "instance",
    "is",
    "label",
    "last",
    "message",
    "no",
    "not",
    "on",
    "only",
    "output",
    "per",
    "prompt",
    "range",
    "reasoning",
    "response",
    "role",
    "row",
    "sample",
    "scale",
    "sequence",
    "should",
    "span",
    "step",
    "target",
    "this",
    "to",
    "token",
    "turn",
    "use",
];
/// Flags that ask for nothing while they are false.
const EXCLUSIONS: &[&str] = &["ignore", "ignored", "skip", "exclude", "excluded", "rejected"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Flag {
    /// Nothing is said, so the role decides.
    Absent,
    On,
    /// It wins over any other flag of the same row or turn.
    Off,
}

impl Flag {
    pub(super) fn unwrap_or(self, usual: bool) -> bool {
        if self == Self::Absent { usual } else { self == Self::On }
    }
}

/// Whether a column must be read for what it may say about training.
pub(super) fn may_be_flag(name: &str) -> bool {
    [SWITCHES, WEIGHTS, MASKED].iter().any(|names| spelling::is_among(name, names)) || resemblance(name).is_some()
}

/// Removes the flags and weights from `fields`, and gives what they say together.
pub(super) fn take_flags(fields: &mut Object, names: &OptionNames) -> Result<Flag, String> {
    let mut said = Flag::Absent;
    for (known, if_false, if_true) in
        [(SWITCHES, Flag::Off, Flag::On), (WEIGHTS, Flag::Off, Flag::Absent), (MASKED, Flag::On, Flag::Off)]
    {
        for name in known {
            while let Some(value) = cells::take(fields, name) {
                let is_true = cells::boolean(&value).ok_or_else(|| not_a_flag(name, &value, names))?;
                said = said.max(if is_true { if_true } else { if_false });
            }
        }
    }
    Ok(said)
}

/// A turn's `target` is a flag if it is true or false, and may otherwise name who is spoken to.
pub(super) fn take_target(turn: &mut Object) -> Flag {
    let Some(is_target) = cells::find(turn, "target").and_then(|(_, value)| cells::truth(value)) else {
        return Flag::Absent;
    };
    cells::take(turn, "target");
    if is_target { Flag::On } else { Flag::Off }
}

/// Call it once the fields that are understood have been taken.
pub(super) fn refuse_unknown(fields: &Object, names: &OptionNames) -> Result<(), String> {
    let is_suspect = |(name, value): &(&String, &Value)| match resemblance(name) {
        _ if cells::is_blank(value) => false,
        Some(Resemblance::Close) => !(spelling::is_among(name, EXCLUSIONS) && cells::boolean(value) == Some(false)),
        Some(Resemblance::Distant) => is_numeric(&cells::nested((*value).clone())),
        None => false,
    };
    match fields.iter().find(is_suspect) {
        Some((name, value)) => Err(not_understood(name, value, names)),
        None => Ok(()),
    }
}

pub(super) fn ignore_advice(names: &OptionNames) -> String {
    format!("or, if it says nothing about training, name it in {}", names.ignored_fields)
}

pub(super) fn not_understood(name: &str, value: &Value, names: &OptionNames) -> String {
    format!(
        "has `{name}` = {}, which looks like a mask, a flag or a weight and is not understood there; write \
         `\"train\": false` on a row or a turn, or `labels` beside `input_ids`, {}",
        cells::excerpt(value),
        ignore_advice(names)
    )
}

pub(super) fn not_a_flag(name: &str, value: &Value, names: &OptionNames) -> String {
    format!(
        "has a `{name}` other than 0 or 1, false or true: {}; text is either trained on or not, so change it, \
         {}",
        cells::excerpt(value),
        ignore_advice(names)
    )
}

enum Resemblance {
    /// Such as `train_on_turn`, whatever it holds.
    Close,
    /// Such as `privacy_mask`, which is a mask only if it holds numbers.
    Distant,
}

fn resemblance(name: &str) -> Option<Resemblance> {
    let words = words_of(name);
    let is_in =
        |list: &[&str], word: &String| list.contains(&word.as_str()) || list.contains(&word.trim_end_matches('s'));
    if !words.iter().any(|word| is_in(FLAG_WORDS, word)) {
        return None;
    }
    if words.iter().all(|word| is_in(FLAG_WORDS, word) || is_in(PLAIN_WORDS, word)) {
        return Some(Resemblance::Close);
    }
    words.iter().any(|word| is_in(&["mask"], word)).then_some(Resemblance::Distant)
}

/// A number, a truth value, or a list that starts with one.
fn is_numeric(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.first().is_some_and(is_numeric),
        _ => cells::number(value).is_some() || cells::boolean(value).is_some(),
    }
}
