//! A chat, as the messages that templates expect, and which of them are trained on.

use std::ops::Range;

use serde_json::{Map, Value};

use super::to_json::json_text;

/// In memory, and as rendered text.
pub(in crate::data) const MAX_CHAT_BYTES: usize = 16 << 20;
/// Bounds the time under a template that has to be rendered again for each answer.
pub(in crate::data) const MAX_MESSAGES: usize = 4096;
pub(in crate::data) const SYSTEM: &str = "system";
pub(in crate::data) const USER: &str = "user";
pub(in crate::data) const ASSISTANT: &str = "assistant";
pub(in crate::data) const TOOL: &str = "tool";
pub(in crate::data) const CALLS_FIELD: &str = "tool_calls";
/// Where an answer may hold its reasoning, if not in its content.
pub(in crate::data) const REASONING_FIELDS: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "thought"];
/// What ends the reasoning in an answer's content.
pub(super) const THINK_END: &str = "</think>";

pub(super) type Message = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::data) struct Chat {
    /// Each has a `role` and a `content` that are strings, and no field that is null.
    pub messages: Vec<Message>,
    /// In the order of their messages.
    pub targets: Vec<Target>,
    /// For the template: `tools`, `documents`, and the row's `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

/// A message that is trained on.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::data) struct Target {
    pub message: usize,
    /// The bytes of its content that are not, in order.
    pub context: Vec<Range<usize>>,
}

impl Chat {
    /// Puts a system message first, unless it has one there.
    pub(in crate::data) fn open_with(&mut self, system: &str) {
        if self.messages.first().is_none_or(|first| first["role"] != SYSTEM) {
            let fields = [("role", SYSTEM), ("content", system)];
            self.messages.insert(0, fields.into_iter().map(|(key, text)| (key.to_owned(), text.into())).collect());
            self.targets.iter_mut().for_each(|target| target.message += 1);
        }
    }

    /// From (role, content) pairs, with no targets.
    pub(super) fn of_texts(messages: &[(&str, &str)]) -> Result<Self, String> {
        if !(1..=MAX_MESSAGES).contains(&messages.len()) {
            return Err(format!("`messages` is empty, or over the limit of {MAX_MESSAGES}"));
        }
        let message = |(number, &(role, content)): (usize, &(&str, &str))| {
            let role = checked_role(role).map_err(|cause| format!("message {number} of `messages` {cause}"))?;
            Ok(Message::from_iter([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]))
        };
        Ok(Self { messages: (1..).zip(messages).map(message).collect::<Result<_, String>>()?, ..Self::default() })
    }

    pub(super) fn role(&self, number: usize) -> &str {
        self.messages[number]["role"].as_str().unwrap_or_default()
    }

    pub(super) fn content(&self, number: usize) -> &str {
        self.messages[number]["content"].as_str().unwrap_or_default()
    }

    pub(super) fn has_calls(&self, number: usize) -> bool {
        self.messages[number].contains_key(CALLS_FIELD)
    }

    pub(super) fn target(&self, number: usize) -> Option<&Target> {
        self.targets.binary_search_by_key(&number, |target| target.message).ok().map(|at| &self.targets[at])
    }

    /// The numbers of the assistant's messages.
    pub(super) fn answers(&self) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(|&number| self.role(number) == ASSISTANT)
    }

    pub(in crate::data) fn trains_every_answer(&self) -> bool {
        self.answers().all(|number| self.target(number).is_some_and(|target| target.context.is_empty()))
    }

    /// Keeps the first `length` bytes of a message's content.
    pub(super) fn shorten(&mut self, number: usize, length: usize) {
        self.messages[number]["content"] = self.content(number)[..length].into();
        if let Ok(at) = self.targets.binary_search_by_key(&number, |target| target.message) {
            self.targets[at].context.retain_mut(|bytes| {
                bytes.end = bytes.end.min(length);
                bytes.start < bytes.end
            });
        }
    }

    /// For the templates that take a call's arguments only as their JSON. `None` if there are no calls.
    pub(super) fn with_arguments_as_text(&self) -> Option<Self> {
        let mut chat = self.clone();
        for arguments in chat.messages.iter_mut().flat_map(|message| of_each_call(message, "arguments")) {
            if !arguments.is_string() {
                *arguments = json_text(arguments).into();
            }
        }
        (chat != *self).then_some(chat)
    }

    /// What was said, a message after another.
    pub(in crate::data) fn contents(&self) -> String {
        Vec::from_iter((0..self.messages.len()).map(|number| self.content(number))).join("\n")
    }

    /// About its size in memory.
    pub(in crate::data) fn bytes(&self) -> usize {
        fn of_object(object: &Message) -> usize {
            object.iter().map(|(key, value)| key.len() + of_value(value)).sum()
        }
        fn of_value(value: &Value) -> usize {
            size_of::<Value>()
                + match value {
                    Value::String(text) => text.len(),
                    Value::Array(items) => items.iter().map(of_value).sum(),
                    Value::Object(object) => of_object(object),
                    _ => 0,
                }
        }
        self.messages.iter().chain([&self.variables]).map(of_object).sum()
    }
}

/// The `name` or the `arguments` of each function that a message calls.
pub(super) fn of_each_call<'a>(message: &'a mut Message, field: &'a str) -> impl Iterator<Item = &'a mut Value> {
    let calls = message.get_mut(CALLS_FIELD).and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(move |call| call.get_mut("function")?.get_mut(field))
}

pub(in crate::data) fn usual_role(name: &str) -> Option<&'static str> {
    match name.to_ascii_lowercase().as_str() {
        "system" => Some(SYSTEM),
        "user" | "human" => Some(USER),
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "bing" | "bard" | "ai" => Some(ASSISTANT),
        "tool" | "observation" | "function" | "function_response" | "tool_response" => Some(TOOL),
        _ => None,
    }
}

/// Other roles than the usual ones reach the template. A misspelt one must not: its answer would never be a target.
pub(in crate::data) fn checked_role(name: &str) -> Result<String, String> {
    if let Some(role) = usual_role(name) {
        return Ok(role.to_owned());
    }
    if name.is_empty() || !name.bytes().all(|letter| letter.is_ascii_alphanumeric() || b"_-".contains(&letter)) {
        return Err(format!("has the `role` {name:?}, which is not one word such as \"user\" or \"assistant\""));
    }
    // `user2` is a second user, and no slip.
    let is_slip_for = |&(role, slips): &(&str, usize)| {
        name.len().abs_diff(role.len()) <= slips
            && name.bytes().all(|letter| letter.is_ascii_alphabetic())
            && strsim::osa_distance(&name.to_ascii_lowercase(), role) <= slips
    };
    match [(ASSISTANT, 2), (SYSTEM, 1), (USER, 1)].into_iter().find(is_slip_for) {
        Some((role, _)) => Err(format!("has the `role` {name:?}; write {role:?}, if that is meant")),
        None => Ok(name.to_owned()),
    }
}
