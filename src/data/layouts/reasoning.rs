//! An answer's reasoning, however it is named or typed, as text in a field that templates know.
//!
//! There a template prints it, or the chat is refused for leaving it out.

use serde_json::Value;

use super::cells::{self, Object};
use super::flags::{self, Flag};
use super::spelling;
use crate::data::OptionNames;
use crate::data::chat::REASONING_FIELDS;

/// What transformers' templates read most often.
const USUAL_FIELD: &str = REASONING_FIELDS[0];
const OTHER_NAMES: &[&str] = &[
    "chain_of_thought",
    "cot",
    "reasoning_details",
    "reasoning_steps",
    "reasoning_text",
    "reasoning_trace",
    "think",
    "thinking_blocks",
    "thinking_content",
    "thinking_process",
    "thoughts",
];
/// Where a typed part has its text.
const TEXT_KEYS: [&str; 3] = ["text", "content", "summary"];

/// Of a field, or the type of a part.
pub(super) fn is_name(name: &str) -> bool {
    spelling::is_among(name, &REASONING_FIELDS) || spelling::is_among(name, OTHER_NAMES)
}

/// A truth value or a number under such a name is a setting.
pub(super) fn is_in(name: &str, value: &Value) -> bool {
    is_name(name) && !cells::is_blank(value) && !value.is_boolean() && !value.is_number()
}

/// Anthropic and Mistral give such a part a type, and Gemini a flag.
pub(super) fn is_part(part: &Value) -> bool {
    part["type"].as_str().is_some_and(is_name) || part["thought"] == true
}

/// Takes the reasoning that opens an answer's `content`. A field with another name stays, for a template that reads it.
pub(super) fn gather(fields: &mut Object, content: Option<&mut Value>, names: &OptionNames) -> Result<(), String> {
    let mut found = match content {
        Some(Value::Array(parts)) => take_parts(parts, names)?,
        _ => None,
    };
    let mut is_in_usual_field = false;
    let mut without_text = None;
    for (name, value) in fields.iter_mut().filter(|(name, value)| is_in(name, value)) {
        match text_of(value) {
            None => without_text = Some(name.clone()),
            Some(text) if REASONING_FIELDS.contains(&name.as_str()) => {
                if found.as_ref().is_some_and(|found| found.is_part && found.text.trim() != text.trim()) {
                    return Err(format!("has reasoning both in `{name}` and in its content; keep one"));
                }
                *value = text.into();
                is_in_usual_field = true;
            }
            Some(text) => found = found.or(Some(Found { text, is_part: false })),
        }
    }
    match (found, without_text) {
        _ if is_in_usual_field => {}
        (Some(found), _) => drop(fields.insert(USUAL_FIELD.to_owned(), found.text.into())),
        (None, Some(name)) => {
            return Err(format!(
                "has `{name}` with no text that can be read; make it a string, or name it in {}",
                names.ignored_fields
            ));
        }
        (None, None) => {}
    }
    Ok(())
}

struct Found {
    text: String,
    /// Whether it stood in the content.
    is_part: bool,
}

fn take_parts(parts: &mut Vec<Value>, names: &OptionNames) -> Result<Option<Found>, String> {
    let count = parts.iter().take_while(|part| is_part(part)).count();
    let mut taken: Vec<Value> = parts.drain(..count).collect();
    for part in taken.iter_mut().filter_map(Value::as_object_mut) {
        if flags::take_flags(part, names)? == Flag::Off {
            return Err("has reasoning that is flagged by itself; write it as a `<think>` block in a text part".into());
        }
        flags::refuse_unknown(part, names)?;
    }
    Ok(text_of(&taken.into()).map(|text| Found { text, is_part: true }))
}

/// Steps and blocks each get a line.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => {
            let texts: Vec<String> = items.iter().filter_map(text_of).collect();
            (!texts.is_empty()).then(|| texts.join("\n"))
        }
        Value::Object(entries) => {
            let holds_text = |name: &str| TEXT_KEYS.contains(&name) || is_name(name);
            let mut given = entries.iter().filter(|(name, value)| holds_text(name) && !cells::is_blank(value));
            given.find_map(|(_, value)| text_of(value))
        }
        _ => None,
    }
}
