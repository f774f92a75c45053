//! Fields beside a chat that are no part of it, though their row may mean them to be.

use super::cells::{self, Object};
use super::content::spelt_parts;
use super::lists::messages_in;
use super::notes::Remark;
use super::turns::CALL_FIELDS;
use super::{reasoning, spelling};
use crate::data::OptionNames;
use crate::data::chat::{Chat, USER};

/// The last answer, in data sets whose messages are only the prompt.
pub(super) const ANSWER_FIELDS: &[&str] = &["completion", "response", "output"];
/// The fields of LLaMA-Factory and ms-swift, and what stands for each item in a message.
const MEDIA: [(&[&str], &str); 3] =
    [(&["images", "image"], "<image>"), (&["videos", "video"], "<video>"), (&["audios", "audio"], "<audio>")];

/// `rest` is what is left of the row, and `present` has those of a table's unread columns too.
pub(super) fn refuse_parts(chat: &Chat, rest: &Object, present: &[&String], names: &OptionNames) -> Result<(), String> {
    let OptionNames { prompt_field, completion_field, ignored_fields, .. } = names;
    for (fields, placeholder) in MEDIA {
        let name = present.iter().find(|name| spelling::is_among(name, fields));
        if let Some(name) = name.filter(|_| chat.contents().contains(placeholder)) {
            return Err(format!("the row has `{name}` for the `{placeholder}` in its chat, and only text can be read"));
        }
    }
    let is_open = chat.messages.last().is_some_and(|last| last["role"] == USER);
    match ANSWER_FIELDS.iter().find(|name| is_open && cells::has(rest, name)) {
        Some(name) => Err(format!(
            "the row's messages end with a question, and it has `{name}`; if that is the answer, name the two in \
             {prompt_field} and {completion_field}, or else name it in {ignored_fields}"
        )),
        None => Ok(()),
    }
}

pub(super) fn remarks(chat: &Chat, rest: &Object, names: &[&String]) -> impl Iterator<Item = Remark> {
    let is_of_answer = |name: &&String| match rest.get(*name) {
        Some(value) => reasoning::is_in(name, value) || spelling::is_among(name, CALL_FIELDS),
        None => reasoning::is_name(name) || spelling::is_among(name, CALL_FIELDS),
    };
    let mut answers = chat.targets.iter().map(|target| &chat.messages[target.message]["content"]);
    let has_json = answers.any(|answer| spelt_parts(answer).or_else(|| messages_in(answer)).is_some());
    [(names.iter().any(is_of_answer), Remark::BesideAnswer), (has_json, Remark::Verbatim)]
        .into_iter()
        .filter_map(|(is_due, remark)| is_due.then_some(remark))
}
