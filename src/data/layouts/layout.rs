//! Which of a row's fields hold its document.

use serde_json::Value;

use super::cells::{self, Object};
use super::chats::{ChatLayout, EXTRA_FIELDS, PROMPT_FIELD, SYSTEM_FIELDS};
use super::ids::{IDS_FIELD, belongs_to_ids};
use super::leftovers::ANSWER_FIELDS;
use super::lists::messages_in;
use super::segments::{SEGMENTS_FIELD, has_segments};
use super::turns::is_message;
use super::{flags, spelling, verdicts};
use crate::data::OptionNames;
use crate::data::chat::{USER, usual_role};
use crate::data::config::ReadOptions;
use crate::data::words::words_of;

pub(super) const TEXT_FIELD: &str = "text";
const COMPLETION_FIELD: &str = "completion";
const LIST_FIELDS: [&str; 2] = ["messages", "conversations"];
const ALPACA_FIELDS: [&str; 2] = ["instruction", "output"];
/// Where a preference row may have its question, if not in `prompt`.
pub(super) const QUESTION_FIELDS: [&str; 6] =
    ["question", "instruction", "query", "input", "conversations", "messages"];
/// The most field names that a message lists.
pub(super) const FIELDS_SHOWN: usize = 12;

#[derive(Clone, Copy)]
pub(super) enum Layout<'a> {
    Ids,
    Text(&'a str),
    Segments,
    Chat(ChatLayout<'a>),
    /// The fields of a layout are there, and hold nothing.
    Empty,
}

/// The fields that the config names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Named<'a> {
    Nothing,
    Text(&'a str),
    Pair { prompt: &'a str, completion: &'a str },
}

impl<'a> Named<'a> {
    pub(super) fn by(options: &'a ReadOptions) -> Result<Self, String> {
        let OptionNames { text_field, prompt_field, completion_field, .. } = options.names();
        match (options.text_field.as_deref(), options.prompt_field.as_deref(), options.completion_field.as_deref()) {
            (None, None, None) => Ok(Self::Nothing),
            (Some(field), None, None) => Ok(Self::Text(field)),
            (None, prompt, completion) if prompt != completion => Ok(Self::Pair {
                prompt: prompt.unwrap_or(PROMPT_FIELD),
                completion: completion.unwrap_or(COMPLETION_FIELD),
            }),
            (None, ..) => Err(format!("{prompt_field} and {completion_field} name the same field")),
            _ => Err(format!("set {text_field}, or {prompt_field} with {completion_field}, not both")),
        }
    }

    pub(super) fn holds_document(self, name: &str) -> bool {
        match self {
            Self::Text(field) => name == field,
            Self::Pair { prompt, completion } => name == prompt || name == completion,
            Self::Nothing => {
                [IDS_FIELD, TEXT_FIELD, SEGMENTS_FIELD, PROMPT_FIELD, COMPLETION_FIELD].contains(&name)
                    || LIST_FIELDS.contains(&name)
                    || ALPACA_FIELDS.contains(&name)
            }
        }
    }

    /// Whether the field that is trained on is the better side of a preference.
    pub(super) fn holds_chosen(self) -> bool {
        matches!(self, Self::Text(field) | Self::Pair { completion: field, .. } if is_chosen_answer(field))
    }

    /// Whether a column may bear on a row's document.
    pub(super) fn reads(self, name: &str) -> bool {
        let is_beside_document = match self {
            Self::Nothing => belongs_to_ids(name) || is_rejected_answer(name) || ANSWER_FIELDS.contains(&name),
            Self::Text(field) if is_chosen_answer(field) => name == PROMPT_FIELD || QUESTION_FIELDS.contains(&name),
            Self::Text(field) => field != TEXT_FIELD && name == PROMPT_FIELD,
            Self::Pair { .. } => false,
        };
        self.holds_document(name)
            || is_beside_document
            || [EXTRA_FIELDS, SYSTEM_FIELDS].iter().any(|names| spelling::is_among(name, names))
            || flags::may_be_flag(name)
            || verdicts::may_be_verdict(name)
    }

    /// `None` if the row fits no layout. Unless fields are named, it is `input_ids`, or else `text`, or else a chat.
    pub(super) fn layout(self, row: &Object, names: &OptionNames) -> Result<Option<Layout<'a>>, String> {
        let has_key = |name: &str| row.contains_key(name);
        Ok(match self {
            Self::Text(field) if has_key(field) && is_chosen_answer(field) => Some(chosen_layout(row, field, names)?),
            Self::Text(field) if has_key(field) => Some(text_or_messages(row, field)),
            Self::Pair { prompt, completion } if has_key(prompt) && has_key(completion) => {
                let pair = Layout::Chat(ChatLayout::Pair { prompt, completion });
                Some(if cells::has(row, completion) { pair } else { Layout::Empty })
            }
            Self::Text(_) | Self::Pair { .. } => None,
            Self::Nothing if cells::has(row, IDS_FIELD) => Some(Layout::Ids),
            Self::Nothing if cells::has(row, TEXT_FIELD) => Some(text_or_messages(row, TEXT_FIELD)),
            Self::Nothing => {
                let is_empty = [IDS_FIELD, TEXT_FIELD].into_iter().chain(LIST_FIELDS).any(has_key)
                    || [[PROMPT_FIELD, COMPLETION_FIELD], ALPACA_FIELDS]
                        .iter()
                        .any(|pair| pair.map(has_key) == [true; 2])
                    || row.get(SEGMENTS_FIELD).is_some_and(cells::is_blank);
                turn_layout(row, names)?.or(is_empty.then_some(Layout::Empty))
            }
        })
    }

    /// Why a row with these `fields` has no document.
    pub(super) fn no_document(self, fields: &[&String], names: &OptionNames) -> String {
        let OptionNames { text_field, prompt_field, completion_field, .. } = names;
        let shown = &fields[..fields.len().min(FIELDS_SHOWN)];
        match self {
            Self::Text(field) => {
                format!("the row has no `{field}`, the text field; its fields with a value are {shown:?}")
            }
            Self::Pair { prompt, completion } => format!(
                "the row lacks `{prompt}` or `{completion}`, which are {prompt_field} and \
                 {completion_field}; its fields with a value are {shown:?}"
            ),
            Self::Nothing => format!(
                "the row has no `{TEXT_FIELD}`, `{IDS_FIELD}`, `messages`, `conversations`, `prompt` with \
                 `completion`, or `instruction` with `output`; its fields with a value are {shown:?}, and \
                 {text_field} can name one of them, or {prompt_field} and {completion_field} two"
            ),
        }
    }
}

fn text_or_messages<'a>(row: &Object, field: &'a str) -> Layout<'a> {
    let value = &row[field];
    // A list that is spelt wrongly must be refused, and not be trained on as it stands.
    let opens_as_list =
        |text: &str| [r#"[{"role""#, "[{'role'", r#"[{"from""#].iter().any(|start| text.starts_with(start));
    let is_broken_list = |text: &str| field != TEXT_FIELD && opens_as_list(text) && cells::parsed(text).is_none();
    let is_list = LIST_FIELDS.contains(&field) && value.as_str().is_some_and(|text| text.starts_with('['));
    match value.as_str() {
        _ if cells::is_blank(value) => Layout::Empty,
        _ if is_list || messages_in(value).is_some() => Layout::Chat(ChatLayout::Messages(field)),
        Some(text) if is_broken_list(text) => Layout::Chat(ChatLayout::Messages(field)),
        None if value.is_array() && field != TEXT_FIELD => Layout::Chat(ChatLayout::Messages(field)),
        _ => Layout::Text(field),
    }
}

/// `chosen`, `chosen_response` and their like.
fn is_chosen_answer(name: &str) -> bool {
    words_of(name).iter().any(|word| word == "chosen" || word == "preferred")
}

/// The better side of a preference row holds either the whole text or chat, or only the answer to the row's question.
fn chosen_layout<'a>(row: &Object, field: &'a str, names: &OptionNames) -> Result<Layout<'a>, String> {
    let OptionNames { text_field, prompt_field, completion_field, .. } = names;
    let layout = text_or_messages(row, field);
    let mut questions = [PROMPT_FIELD].into_iter().chain(QUESTION_FIELDS);
    let Some(question) = questions.find(|name| cells::has(row, name)) else { return Ok(layout) };
    let is_question =
        |message: &Value| ["role", "from"].iter().any(|name| message[name].as_str().and_then(usual_role) == Some(USER));
    let is_whole = match (layout, row[field].as_str(), row[question].as_str()) {
        (Layout::Text(_), Some(text), Some(asked)) => holds_question(text, asked.trim()),
        (Layout::Text(_), ..) => false,
        _ if question == PROMPT_FIELD => true,
        _ => cells::records(row[field].clone()).map_or(true, |messages| {
            !messages.iter().all(is_message) || messages.is_empty() || messages.iter().any(is_question)
        }),
    };
    match question {
        _ if is_whole => Ok(layout),
        PROMPT_FIELD => Ok(Layout::Chat(ChatLayout::Pair { prompt: PROMPT_FIELD, completion: field })),
        _ => Err(format!(
            "`{field}` holds only an answer, and the row's `{question}` would be left out; in place of \
             {text_field}, name the two in {prompt_field} and {completion_field}"
        )),
    }
}

/// A whole text opens with its question, perhaps after a speaker's name. An answer may quote it further on.
fn holds_question(text: &str, question: &str) -> bool {
    let is_opening = |before: &str| before.is_empty() || before.ends_with([':', '>', ']']) || before.ends_with(USER);
    text.split_once(question).is_some_and(|(before, after)| is_opening(before.trim()) && !after.trim().is_empty())
}

/// The layout of a row's turns or segments, if it has any.
pub(super) fn turn_layout(row: &Object, names: &OptionNames) -> Result<Option<Layout<'static>>, String> {
    let pair = ChatLayout::Pair { prompt: PROMPT_FIELD, completion: COMPLETION_FIELD };
    let has_answer = |[question, answer]: [&str; 2]| row.contains_key(question) && cells::has(row, answer);
    let has_pair = has_answer([PROMPT_FIELD, COMPLETION_FIELD]);
    let mut lists = LIST_FIELDS.into_iter().filter(|field| cells::has(row, field));
    Ok(match (lists.next(), lists.next()) {
        (Some(field), None) if !(has_pair && cells::has(row, PROMPT_FIELD)) => {
            Some(Layout::Chat(ChatLayout::Messages(field)))
        }
        (Some(_), _) => {
            return Err(format!(
                "the row has more than one of `messages`, `conversations`, and `prompt` with `completion`; keep one, \
                 or name a list of messages in {}",
                names.text_field
            ));
        }
        (None, _) if has_pair => Some(Layout::Chat(pair)),
        (None, _) if has_answer(ALPACA_FIELDS) => Some(Layout::Chat(ChatLayout::Alpaca)),
        (None, _) => has_segments(row).then_some(Layout::Segments),
    })
}

/// `rejected`, `rejected_response`, `response_rejected`, `rejected_input_ids` and their like.
pub(super) fn is_rejected_answer(name: &str) -> bool {
    const NOUNS: &[&str] =
        &["answer", "completion", "conversation", "id", "input", "message", "output", "response", "text"];
    let is_noun = |word: &str| NOUNS.contains(&word.trim_end_matches('s'));
    let words = words_of(name);
    words.iter().any(|word| word == "rejected") && words.iter().all(|word| word == "rejected" || is_noun(word))
}
