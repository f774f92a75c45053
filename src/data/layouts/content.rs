//! What a turn says, as one text, and which stretches of it are trained on.

use std::ops::Range;

use serde_json::Value;

use super::cells::{self, Object};
use super::flags::{self, Flag};
use super::{reasoning, verdicts};
use crate::data::OptionNames;
use crate::data::chat::json_text;
use crate::data::piece::bytes_of_cell;

const TEXT_TYPES: [&str; 3] = ["text", "input_text", "output_text"];
const NOT_TEXT: &str = "must hold a string or a list of text parts; to train on other JSON, store it as a string";
/// axolotl's ranges of characters, each with its own flag.
const DETAIL_FIELDS: [&str; 2] = ["train_detail", "training_detail"];

#[derive(Default)]
pub(super) struct Said {
    pub text: String,
    /// Its bytes from first to last, in stretches, each with what its own flags say.
    pub stretches: Vec<(Range<usize>, Flag)>,
}

impl Said {
    pub(super) fn plain(text: String) -> Self {
        Self { stretches: vec![(0..text.len(), Flag::Absent)], text }
    }

    /// From a string, a number that a table has typed, or a list of parts, which are joined with nothing between them.
    pub(super) fn of(content: Value, names: &OptionNames) -> Result<Self, String> {
        match content {
            Value::String(text) => Ok(Self::plain(text)),
            Value::Number(number) => Ok(Self::plain(number.to_string())),
            Value::Array(parts) => Self::of_parts(plain_parts(parts)?, names),
            parts if parts.get("text").is_some() || parts.get("type").is_some() => {
                Self::of_parts(plain_parts(cells::records(parts).unwrap_or_default())?, names)
            }
            other => Err(match bytes_of_cell(other) {
                Ok(_) => "is not UTF-8 text, which a chat must be".to_owned(),
                Err(_) => NOT_TEXT.to_owned(),
            }),
        }
    }

    /// A tool may return any JSON, which templates expect as its text. Its nulls are its own, unless the row `is_filled`.
    pub(super) fn of_result(content: Value, is_filled: bool, names: &OptionNames) -> Result<Self, String> {
        match bytes_of_cell(content) {
            Ok(bytes) => Self::of(String::from_utf8(bytes).map_err(|_| "is not UTF-8 text")?.into(), names),
            Err(parts) if are_parts(&parts) => Self::of(parts, names),
            Err(result) if is_filled => Ok(Self::plain(json_text(&cells::without_nulls(result)))),
            Err(result) => Ok(Self::plain(json_text(&result))),
        }
    }

    pub(super) fn of_parts(parts: Vec<Value>, names: &OptionNames) -> Result<Self, String> {
        let mut said = Self::default();
        for part in parts {
            let (text, flag) = read_part(part, names)?;
            said.stretches.push((said.text.len()..said.text.len() + text.len(), flag));
            said.text += &text;
        }
        Ok(said)
    }

    /// Takes a turn's `train_detail`. Its offsets count characters and include both ends; what it skips is context.
    pub(super) fn take_details(&mut self, turn: &mut Object) -> Result<(), String> {
        for name in DETAIL_FIELDS {
            let Some(details) = cells::take(turn, name) else { continue };
            let fault =
                || format!("has a `{name}` that is not a list of `begin_offset`, `end_offset` and `train`, in order");
            let details = cells::records(details).map_err(|_| fault())?;
            if details.is_empty() {
                continue;
            }
            if self.stretches.iter().any(|(_, flag)| *flag != Flag::Absent) {
                return Err(format!("has both `{name}` and flags in its parts; keep one"));
            }
            self.stretches = self.detailed(&details).ok_or_else(fault)?;
        }
        Ok(())
    }

    fn detailed(&self, details: &[Value]) -> Option<Vec<(Range<usize>, Flag)>> {
        let starts: Vec<usize> = self.text.char_indices().map(|(at, _)| at).collect();
        let offset = |value: &Value| usize::try_from(cells::integer(value)?).ok();
        let mut stretches = Vec::new();
        let mut covered = 0;
        for detail in details {
            let start = *starts.get(offset(&detail["begin_offset"])?)?;
            let end = starts.get(offset(&detail["end_offset"])? + 1).copied().unwrap_or(self.text.len());
            (covered <= start && start < end).then_some(())?;
            stretches.push((covered..start, Flag::Off));
            stretches.push((start..end, if cells::boolean(&detail["train"])? { Flag::On } else { Flag::Off }));
            covered = end;
        }
        stretches.push((covered..self.text.len(), Flag::Off));
        Some(stretches)
    }
}

fn is_text_part(part: &Value) -> bool {
    part["text"].is_string() && TEXT_TYPES.iter().any(|&kind| part["type"] == kind)
}

/// Whether this is a list of text parts, and not a tool's own list.
fn are_parts(value: &Value) -> bool {
    value.as_array().is_some_and(|parts| !parts.is_empty() && parts.iter().all(is_text_part))
}

/// The parts that a string spells. A column cannot hold both strings and lists, so exporters stringify the lists.
pub(super) fn spelt_parts(content: &Value) -> Option<Value> {
    let parsed = cells::parsed(content.as_str().filter(|text| text.starts_with("[{") && text.contains("type"))?)?;
    let parts = parsed.as_array()?;
    let is_part = |part: &Value| is_text_part(part) || reasoning::is_part(part);
    (parts.iter().any(is_text_part) && parts.iter().all(is_part)).then_some(parsed)
}

/// An object with `text` and data of its own, such as an entity with its class, is no part.
fn plain_parts(parts: Vec<Value>) -> Result<Vec<Value>, String> {
    let is_own = |(name, value): &(&String, &Value)| {
        let is_flag = flags::may_be_flag(name) || verdicts::may_be_verdict(name) && cells::boolean(value).is_some();
        *name != "text" && !cells::is_blank(value) && !is_flag && !reasoning::is_name(name)
    };
    let untyped = parts.iter().filter_map(Value::as_object).filter(|part| !cells::has(part, "type"));
    match untyped.flatten().find(is_own) {
        Some((name, _)) => Err(format!("has an object with `{name}`, and {NOT_TEXT}")),
        None => Ok(parts),
    }
}

fn read_part(part: Value, names: &OptionNames) -> Result<(String, Flag), String> {
    let has_reasoning = part.as_object().into_iter().flatten().any(|(name, value)| reasoning::is_in(name, value));
    if has_reasoning || reasoning::is_part(&part) {
        return Err("has reasoning that is not a part of its own at the start of an answer".to_owned());
    }
    let mut part = match part {
        Value::String(text) => return Ok((text, Flag::Absent)),
        Value::Object(part) => part,
        _ => Object::new(),
    };
    if let Some(kind) = cells::take(&mut part, "type").filter(|kind| !TEXT_TYPES.iter().any(|known| kind == known)) {
        return Err(format!("has a part of type {kind}, and only text can be read"));
    }
    let Some(Value::String(text)) = part.shift_remove("text") else {
        return Err("has a part without `text`".to_owned());
    };
    // A part has no class, so 0 is a flag here.
    let is_context = cells::find(&part, "label").is_some_and(|(_, label)| cells::boolean(label) == Some(false));
    let verdict = if is_context { Flag::Off } else { verdicts::of(&part, true, names)? };
    let flag = flags::take_flags(&mut part, names)?.max(verdict);
    flags::refuse_unknown(&part, names).map(|()| (text, flag))
}
