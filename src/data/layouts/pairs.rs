//! The turns of a row that has a prompt and its completion, and those of its `history`.

use serde_json::Value;

use super::cells;
use super::content::spelt_parts;
use super::lists::{messages_in, read_list, read_text};
use super::turns::{Turn, TurnReader};
use crate::data::chat::{ASSISTANT, SYSTEM, USER};

/// Each side is the name of its field, and its value: a list of messages, or the content of one. A completion that
/// is a string is the answer itself, even if it spells messages, unless the prompt's messages were stringified too
/// (`is_stringified`) or it repeats the prompt.
pub(super) fn read_pair(
    reader: &TurnReader,
    (prompt_field, prompt): (&str, Value),
    (field, completion): (&str, Value),
    is_stringified: bool,
) -> Result<Vec<Turn>, String> {
    let reader = &TurnReader { has_spelt_parts: spelt_parts(&prompt).is_some(), ..*reader };
    let prompt = read_prompt(reader, prompt_field, prompt)?;
    let answer = match messages_in(&completion) {
        Some(messages) if completion.is_string() && !is_stringified => {
            read_list(reader, field, messages).ok().filter(|turns| repeated(&prompt, turns).is_some())
        }
        Some(messages) => {
            let turns = read_list(reader, field, messages)?;
            Some(turns).filter(|turns| !completion.is_object() || turns.iter().any(|turn| turn.role == ASSISTANT))
        }
        None => None,
    };
    let is_asked = prompt.iter().any(|turn| !turn.content.trim().is_empty());
    match answer {
        // The completion is a whole chat.
        Some(turns) if !is_asked && turns.iter().any(|turn| turn.role == USER) => Ok(turns),
        Some(turns) => Ok(joined(prompt, turns)),
        None => Ok(joined(prompt, vec![read_answer(reader, field, completion)?])),
    }
}

pub(super) fn read_prompt(reader: &TurnReader, field: &str, prompt: Value) -> Result<Vec<Turn>, String> {
    let mut turns = match messages_in(&prompt) {
        Some(messages) => read_list(reader, field, messages)?,
        None => vec![read_text(reader, field, USER, prompt)?],
    };
    turns.iter_mut().for_each(|turn| turn.is_trained = false);
    Ok(turns)
}

fn read_answer(reader: &TurnReader, field: &str, answer: Value) -> Result<Turn, String> {
    match &answer {
        Value::Array(items) if items.len() > 1 && items.iter().all(Value::is_string) => {
            Err(format!("`{field}` is a list of answers, as in a ranking; keep only one that is good"))
        }
        Value::Object(_) if cells::is_object(&answer) => Err(format!(
            "`{field}` is an object, and no message of the assistant; to train on its JSON, store that as a string"
        )),
        _ => read_text(reader, field, ASSISTANT, answer),
    }
}

/// The count of `later` turns that only repeat the `earlier` ones, after any system message of their own.
fn repeated(earlier: &[Turn], later: &[Turn]) -> Option<usize> {
    let is_same = |(own, again): (&Turn, &Turn)| own.role == again.role && own.content.trim() == again.content.trim();
    let count = extra_system_turns(earlier, later) + earlier.len();
    (later.len() > count && earlier.iter().zip(&later[count - earlier.len()..]).all(is_same)).then_some(count)
}

fn system_turns(turns: &[Turn]) -> usize {
    turns.iter().take_while(|turn| turn.role == SYSTEM).count()
}

fn extra_system_turns(earlier: &[Turn], later: &[Turn]) -> usize {
    if system_turns(earlier) == 0 { system_turns(later) } else { 0 }
}

/// Many data sets repeat the prompt at the start of each answer's messages. A system message stays first.
pub(super) fn joined(earlier: Vec<Turn>, mut later: Vec<Turn>) -> Vec<Turn> {
    let start = extra_system_turns(&earlier, &later);
    let end = repeated(&earlier, &later).unwrap_or(start);
    later.splice(start..end, earlier);
    later
}

/// Earlier turns: pairs of a question and its answer, or messages. Their answers are targets too.
pub(super) fn read_history(reader: &TurnReader, history: Value) -> Result<Vec<Turn>, String> {
    if let Some(messages) = messages_in(&history) {
        return read_list(reader, "history", messages);
    }
    let ignored_fields = reader.options.names().ignored_fields;
    let fault =
        || format!("`history` must be a list of [question, answer] pairs, or else be named in {ignored_fields}");
    let mut turns = Vec::new();
    for pair in cells::records(history).map_err(|_| fault())? {
        let Value::Array(pair) = pair else { return Err(fault()) };
        let [question, answer] = pair.try_into().map_err(|_| fault())?;
        turns.push(read_text(reader, "history", USER, question)?);
        turns.push(read_text(reader, "history", ASSISTANT, answer)?);
    }
    Ok(turns)
}

/// Turns that hold a `history` already keep their own flags.
pub(super) fn after_history(history: Vec<Turn>, turns: Vec<Turn>) -> Vec<Turn> {
    if repeated(&history, &turns).is_some() { turns } else { joined(history, turns) }
}
