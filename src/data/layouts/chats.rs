//! A row's chat, from a list of messages, a prompt with its completion, or Alpaca's fields.

use serde_json::{Value, json};

use super::cells::{self, Object};
use super::content::Said;
use super::lists::{messages_in, read_list, read_text, require_few};
use super::turns::{Turn, TurnReader};
use super::{pairs, tools};
use crate::data::OptionNames;
use crate::data::chat::{ASSISTANT, Chat, MAX_CHAT_BYTES, SYSTEM, Target, USER};
use crate::data::config::ReadOptions;

/// The fields that are read beside those of a chat's layout.
pub(super) const EXTRA_FIELDS: &[&str] =
    &["tools", "functions", "documents", "chat_template_kwargs", "history", "input"];
/// The bare `system` is last, since it may only name the model that answered.
pub(super) const SYSTEM_FIELDS: &[&str] = &["system_prompt", "system_message", "system_instruction", "system"];
pub(super) const PROMPT_FIELD: &str = "prompt";

#[derive(Clone, Copy)]
pub(super) enum ChatLayout<'a> {
    Messages(&'a str),
    Pair {
        prompt: &'a str,
        completion: &'a str,
    },
    /// `instruction`, `input` and `output`.
    Alpaca,
}

/// Takes the chat's fields from `row`. `None` if it has no turns, or only empty questions.
pub(super) fn take_chat(row: &mut Object, layout: ChatLayout, options: &ReadOptions) -> Result<Option<Chat>, String> {
    let mut take = |name| row.shift_remove(name).unwrap_or_default();
    // These go first, since a config may name any field, even `system` or `input`.
    let (first, second) = match layout {
        ChatLayout::Messages(field) => (take(field), Value::Null),
        ChatLayout::Pair { prompt, completion } => {
            let mut question = take(prompt);
            let answer = take(completion);
            // Alpaca's fields beside another answer, as in LLaMA-Factory's preference rows.
            if prompt == "instruction"
                && completion != "output"
                && let Some(input) = cells::take(row, "input")
            {
                question = alpaca_prompt(question, input, options.names())?;
            }
            (question, answer)
        }
        ChatLayout::Alpaca => {
            let instruction = take("instruction");
            let output = take("output");
            (alpaca_prompt(instruction, cells::take(row, "input").unwrap_or_default(), options.names())?, output)
        }
    };
    let is_listed = matches!(layout, ChatLayout::Messages(_)) || messages_in(&first).is_some();
    let is_spelt = first.is_string();
    let first = if is_listed { unwrapped(first, row) } else { first };
    let variables = take_variables(row)?;
    let tools = variables.get("tools").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let reader = TurnReader { tools, options, is_filled: false, has_spelt_parts: false };
    let turns = match layout {
        ChatLayout::Messages(field) => with_prompt(&reader, row, read_list(&reader, field, first)?)?,
        ChatLayout::Pair { prompt, completion } => {
            pairs::read_pair(&reader, (prompt, first), (completion, second), is_spelt && is_listed)?
        }
        ChatLayout::Alpaca => pairs::read_pair(&reader, ("instruction", first), ("output", second), false)?,
    };
    let questions = || turns.iter().filter(|turn| turn.role == USER);
    if turns.is_empty() || questions().next().is_some() && questions().all(|turn| turn.content.trim().is_empty()) {
        return Ok(None);
    }
    let history = pairs::read_history(&reader, cells::take(row, "history").unwrap_or_default())?;
    let mut turns = pairs::after_history(history, turns);
    let system = SYSTEM_FIELDS.iter().find_map(|name| Some((name, cells::take(row, name)?)));
    if let Some((name, text)) = system.filter(|_| turns[0].role != SYSTEM) {
        turns.insert(0, read_text(&reader, name, SYSTEM, text)?);
    }
    assemble(turns, variables).map(Some)
}

/// Messages that are only an answer, as in a preference row, follow the row's `prompt`. Beside a whole chat it is a note.
fn with_prompt(reader: &TurnReader, row: &mut Object, turns: Vec<Turn>) -> Result<Vec<Turn>, String> {
    let opens_with_answer = turns.iter().find(|turn| turn.role != SYSTEM).is_some_and(|turn| turn.role == ASSISTANT);
    let is_asked = |prompt: &Value| !turns.iter().any(|turn| turn.role == USER) || messages_in(prompt).is_some();
    match cells::take(row, PROMPT_FIELD).filter(|prompt| opens_with_answer && is_asked(prompt)) {
        Some(prompt) => Ok(pairs::joined(pairs::read_prompt(reader, PROMPT_FIELD, prompt)?, turns)),
        None => Ok(turns),
    }
}

/// A field may hold a whole row, such as `{"messages": [...], "tools": [...]}`, whose other fields then count too.
fn unwrapped(value: Value, row: &mut Object) -> Value {
    match cells::nested(value) {
        Value::Object(mut inner) if cells::has(&inner, "messages") || cells::has(&inner, "conversations") => {
            let messages = cells::take(&mut inner, "messages").or_else(|| cells::take(&mut inner, "conversations"));
            row.extend(inner.into_iter().filter(|(_, value)| !cells::is_blank(value)));
            messages.unwrap_or_default()
        }
        other => other,
    }
}

pub(super) fn alpaca_prompt(instruction: Value, input: Value, names: &OptionNames) -> Result<Value, String> {
    let given =
        [("instruction", instruction), ("input", input)].into_iter().filter(|(_, value)| !cells::is_blank(value));
    let texts = given
        .map(|(name, value)| Said::of(value, names).map(|said| said.text).map_err(|cause| format!("`{name}` {cause}")));
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n").into())
}

fn take_variables(row: &mut Object) -> Result<Object, String> {
    let mut variables = match cells::take(row, "chat_template_kwargs").map(cells::nested).map(cells::without_nulls) {
        Some(Value::Object(variables)) => variables,
        Some(Value::Null) | None => Object::new(),
        Some(_) => return Err("`chat_template_kwargs` must be an object".to_owned()),
    };
    let mut tools = tools::definitions("tools", cells::take(row, "tools").unwrap_or_default())?;
    // OpenAI's older rows list bare functions. Other data sets use this name for anything.
    let functions = cells::take(row, "functions").and_then(|value| tools::definitions("functions", value).ok());
    let functions = functions.into_iter().flatten().filter(|function| function["name"].is_string());
    if tools.is_empty() {
        tools.extend(functions.map(|function| json!({"type": "function", "function": function})));
    }
    let documents = cells::take(row, "documents").and_then(|value| cells::records(value).ok()).unwrap_or_default();
    let documents = documents.into_iter().map(cells::without_nulls).collect();
    for (name, list) in [("tools", tools), ("documents", documents)] {
        if !list.is_empty() {
            variables.insert(name.to_owned(), list.into());
        }
    }
    Ok(variables)
}

fn assemble(turns: Vec<Turn>, variables: Object) -> Result<Chat, String> {
    require_few(turns.len())?;
    let mut chat = Chat { variables, ..Chat::default() };
    for (message, mut turn) in turns.into_iter().enumerate() {
        if turn.is_trained {
            chat.targets.push(Target { message, context: std::mem::take(&mut turn.context) });
        }
        chat.messages.push(turn.into_message());
    }
    if chat.bytes() > MAX_CHAT_BYTES {
        return Err(format!("the chat is over {} MiB, the limit for one", MAX_CHAT_BYTES >> 20));
    }
    Ok(chat)
}
