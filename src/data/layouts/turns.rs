//! One turn of a chat, in the spelling of OpenAI, ShareGPT or ms-swift, as the message that templates expect.

use std::ops::Range;

use serde_json::Value;

use super::cells::{self, Object};
use super::content::{Said, spelt_parts};
use super::flags::{self, Flag};
use super::{reasoning, spelling, tools, verdicts};
use crate::data::chat::{ASSISTANT, CALLS_FIELD, REASONING_FIELDS, TOOL, checked_role, usual_role};
use crate::data::config::ReadOptions;

/// The roles of a turn whose content is the assistant's tool calls.
const CALL_ROLES: [&str; 2] = ["function_call", "tool_call"];
const CALL_ID_FIELD: &str = "tool_call_id";
/// The fields in which an answer may have its calls.
pub(super) const CALL_FIELDS: &[&str] =
    &[CALLS_FIELD, "function_call", "tool_call", "function_calls", "tool_use", "tool_uses"];

pub(super) struct Turn {
    pub role: String,
    pub content: String,
    pub calls: Vec<Value>,
    /// The rest of the message, for the template.
    pub others: Object,
    pub is_trained: bool,
    /// The bytes of the content that are context, though the turn is trained on.
    pub context: Vec<Range<usize>>,
    /// Whether it had one of [`CALL_ROLES`], and so belongs to an answer just before it.
    pub is_bare_call: bool,
}

/// What the turns of one row are read with.
#[derive(Clone, Copy)]
pub(super) struct TurnReader<'a> {
    pub tools: &'a [Value],
    pub options: &'a ReadOptions,
    /// Whether a table has filled the turns with nulls.
    pub is_filled: bool,
    /// Whether a question's parts are stringified, and so an answer's may be. Otherwise an answer stays as it is.
    pub has_spelt_parts: bool,
}

/// Whether `value` has the two fields of a message, under either pair of names.
pub(super) fn is_message(value: &Value) -> bool {
    let has = |name| value.get(name).is_some();
    let has_calls = |fields: &Object| CALL_FIELDS.iter().any(|name| cells::find(fields, name).is_some());
    (has("role") || has("from")) && (has("content") || has("value") || value.as_object().is_some_and(has_calls))
}

impl TurnReader<'_> {
    /// The error goes on a sentence that starts with the turn's name.
    pub(super) fn read(&self, message: Value) -> Result<Turn, String> {
        let Value::Object(mut fields) = message else {
            return Err("must be an object with `role` and `content`".to_owned());
        };
        let names = self.options.names();
        fields.retain(|name, value| !value.is_null() && !self.options.ignored_fields.contains(name));
        let (role, is_bare_call) = take_role(&mut fields)?;
        let mut content = match (fields.shift_remove("content"), cells::has(&fields, "value")) {
            (Some(content), has_value) if !(has_value && cells::is_blank(&content)) => Some(content),
            _ => fields.shift_remove("value"),
        };

        let calls = self.take_calls(&mut fields, &role, content.take_if(|_| is_bare_call))?;
        let flag = flags::take_flags(&mut fields, names)?.max(flags::take_target(&mut fields));
        let is_answer = flag.unwrap_or(role == ASSISTANT);
        let flag = if is_answer { flag.max(verdicts::of(&fields, true, names)?) } else { flag };

        let may_be_spelt = self.has_spelt_parts || role != ASSISTANT && !is_answer;
        let mut content = content.as_ref().filter(|_| may_be_spelt).and_then(spelt_parts).or(content);
        if role == ASSISTANT {
            reasoning::gather(&mut fields, content.as_mut(), names)?;
            // OpenAI has the text of a refusal here, in place of a content.
            if content.as_ref().is_none_or(cells::is_blank) {
                content = fields.get("refusal").filter(|text| text.is_string()).cloned().or(content);
            }
        }
        let has_reasoning = REASONING_FIELDS.iter().any(|name| cells::has(&fields, name));
        let mut said = match content {
            Some(result) if role == TOOL => Said::of_result(result, self.is_filled, names)?,
            Some(content) => Said::of(content, names)?,
            None if !calls.is_empty() || has_reasoning || role == TOOL => Said::default(),
            None => return Err("has no `content`".to_owned()),
        };
        said.take_details(&mut fields)?;
        flags::refuse_unknown(&fields, names)?;

        let is_usually_trained = flag.unwrap_or(role == ASSISTANT);
        let stretches = said.stretches.into_iter().filter(|(bytes, _)| !bytes.is_empty());
        let (trained, context): (Vec<_>, Vec<_>) = stretches.partition(|(_, own)| own.unwrap_or(is_usually_trained));
        let is_trained = match flag {
            Flag::Off => false,
            _ if context.is_empty() || !calls.is_empty() => is_usually_trained || !trained.is_empty(),
            _ => !trained.is_empty(),
        };
        let context = context.into_iter().map(|(bytes, _)| bytes).collect();
        Ok(Turn { role, content: said.text, calls, others: others(fields), is_trained, context, is_bare_call })
    }

    /// `bare` is a content that is calls. A tool's result may name its call, and a flag may have such a name too.
    fn take_calls(&self, fields: &mut Object, role: &str, bare: Option<Value>) -> Result<Vec<Value>, String> {
        let mut calls = Vec::new();
        let names = if role == ASSISTANT { CALL_FIELDS } else { &CALL_FIELDS[..1] };
        let given = names.iter().filter_map(|name| cells::take(fields, name)).filter(|value| !value.is_boolean());
        for value in given.chain(bare) {
            let more = tools::calls(value, self.tools, self.is_filled)?;
            // Some programs write a call under both its old name and its new one.
            let is_copy = more.iter().map(function_of).eq(calls.iter().map(function_of));
            calls.extend(more.into_iter().filter(|_| !is_copy));
        }
        Ok(calls)
    }
}

fn function_of(call: &Value) -> &Value {
    &call["function"]
}

/// Gives the role, and whether the turn's content is its tool calls.
fn take_role(fields: &mut Object) -> Result<(String, bool), String> {
    let is_share_gpt = !cells::has(fields, "role");
    let role = fields.shift_remove(if is_share_gpt { "from" } else { "role" });
    let role = role.as_ref().and_then(Value::as_str).ok_or("needs a `role` that is a string")?;
    if CALL_ROLES.contains(&role) {
        return Ok((ASSISTANT.to_owned(), true));
    }
    if is_share_gpt && usual_role(role).is_none() {
        return Err(format!("is from {role:?}; known are system, human, gpt, function_call and observation"));
    }
    Ok((checked_role(role)?, false))
}

/// Templates ask whether a field is there, so what an exporter filled in must go.
fn others(fields: Object) -> Object {
    let given = fields.into_iter().filter(|(_, value)| !cells::is_blank(value));
    let cleaned = |(name, value): (String, Value)| {
        if spelling::is(&name, CALL_ID_FIELD) {
            return (CALL_ID_FIELD.to_owned(), tools::id_as_text(value));
        }
        (name, cells::without_nulls(value))
    };
    given.map(cleaned).collect()
}

impl Turn {
    /// Takes the calls of the `next` turn if they go on this answer, and otherwise gives that turn back.
    pub(super) fn absorb(&mut self, next: Self) -> Option<Self> {
        let has_reasoning = |turn: &Self| turn.others.iter().any(|(name, value)| reasoning::is_in(name, value));
        let goes_on = next.is_bare_call && self.role == ASSISTANT && self.is_trained == next.is_trained;
        if !goes_on || has_reasoning(self) && has_reasoning(&next) {
            return Some(next);
        }
        self.calls.extend(next.calls);
        self.others.extend(next.others.into_iter().filter(|(name, value)| reasoning::is_in(name, value)));
        None
    }

    pub(super) fn into_message(self) -> Object {
        let calls = (!self.calls.is_empty()).then(|| (CALLS_FIELD.to_owned(), self.calls.into()));
        let own = [("role".to_owned(), self.role.into()), ("content".to_owned(), self.content.into())];
        own.into_iter().chain(calls).chain(self.others).collect()
    }
}
