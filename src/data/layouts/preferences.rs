//! A row's preference: a prompt with a `chosen` and a `rejected` answer, as two documents in that order.
//!
//! Each side is read as a row with `prompt` and `completion` is. Without a prompt, it is what the two share at their start.

use serde_json::Value;

use super::cells::{self, Object};
use super::chats::{ChatLayout, PROMPT_FIELD, alpaca_prompt, take_chat};
use super::layout::{FIELDS_SHOWN, Named, QUESTION_FIELDS, is_rejected_answer};
use super::lists::messages_in;
use super::{ids, spelling};
use crate::data::OptionNames;
use crate::data::chat::{USER, usual_role};
use crate::data::config::ReadOptions;
use crate::data::piece::Content;
use crate::data::words::words_of;

const CHOSEN_FIELD: &str = "chosen";
const REJECTED_FIELD: &str = "rejected";
/// The fields beside a pair are read and judged as they are beside this.
pub(super) const NAMED: Named = Named::Pair { prompt: PROMPT_FIELD, completion: CHOSEN_FIELD };

/// The prompt and both answers of a row, each with the name of its field.
struct Preference {
    prompt: (String, Value),
    answers: [(String, Value); 2],
}

fn has_word(name: &str, word: &str) -> bool {
    words_of(name).iter().any(|own| own == word)
}

/// `name` with the word `rejected` in place of `word`, if it has that word.
fn as_rejected(name: &str, word: &str) -> Option<String> {
    let words = words_of(name);
    let swapped = words.iter().map(|own| if own == word { REJECTED_FIELD } else { own });
    has_word(name, word).then(|| Vec::from_iter(swapped).join("_"))
}

/// Whether a column may hold a prompt or an answer: `chosen`, `rejected_response`, `prompt_ids` and their like.
pub(super) fn holds_part(name: &str, options: &ReadOptions) -> bool {
    let is_like_rejected = |word| as_rejected(name, word).is_some_and(|name| is_rejected_answer(&name));
    options.prompt_field.as_deref() == Some(name)
        || [PROMPT_FIELD, CHOSEN_FIELD, REJECTED_FIELD].into_iter().any(is_like_rejected)
        || QUESTION_FIELDS.contains(&name)
}

/// Takes both sides from `row`. `None` if an answer is empty. `fields` names those that the row has, for a message.
pub(super) fn take_sides(
    row: &mut Object,
    options: &ReadOptions,
    fields: &[String],
) -> Result<Option<[Content; 2]>, String> {
    let names = options.names();
    if options.text_field.is_some() || options.completion_field.is_some() {
        let OptionNames { text_field, completion_field, .. } = names;
        return Err(format!("[dpo] reads `chosen` and `rejected`, so leave out {text_field} and {completion_field}"));
    }
    let Some(mut pair) = Preference::take(row, options, fields)? else { return Ok(None) };
    if pair.answers.iter().all(|(name, value)| is_ids(name, value)) {
        return pair.of_ids(names).map(Some);
    }
    pair.find_prompt(row, names)?;
    let Preference { prompt, answers } = pair;
    let mut rest = Object::new();
    let [chosen, rejected] = answers.map(|(name, answer)| {
        rest = row.clone();
        rest.extend([prompt.clone(), (name.clone(), answer)]);
        take_chat(&mut rest, ChatLayout::Pair { prompt: &prompt.0, completion: &name }, options)
    });
    *row = rest;
    Ok(chosen?.zip(rejected?).map(|chats| <[_; 2]>::from(chats).map(|chat| Content::Chat(chat.into()))))
}

/// The start that two texts share, as far as it can be a turn of its own: never part of a word, nor of a reply.
fn shared_prompt<'a>(chosen: &'a str, rejected: &str) -> &'a str {
    // What opens a reply in the transcripts of HH-RLHF.
    const REPLY: &str = "\n\nAssistant:";
    let shared = &chosen[..chosen.floor_char_boundary(shared_length(chosen.as_bytes(), rejected.as_bytes()))];
    let prompt = match (shared.rfind(REPLY), shared.trim_end_matches(char::is_alphanumeric)) {
        (Some(at), _) => &shared[..at + REPLY.len()],
        // A script without spaces.
        (None, "") => shared,
        (None, whole_words) => whole_words,
    };
    // A space goes with the word after it, as it does in a token.
    prompt.strip_suffix(' ').unwrap_or(prompt)
}

impl Preference {
    fn take(row: &mut Object, options: &ReadOptions, fields: &[String]) -> Result<Option<Self>, String> {
        let counterpart = |word: &str, rejected: &str| {
            row.keys().find(|name| as_rejected(name, word).is_some_and(|own| spelling::is(&own, rejected))).cloned()
        };
        // `rejected_id` only names an answer.
        let candidates = row.keys().filter(|name| is_rejected_answer(name) && !has_word(name, "id"));
        let candidates = candidates.filter_map(|name| Some([counterpart(CHOSEN_FIELD, name)?, name.clone()]));
        // A text goes before the ids that were made of it, and a bare name before a longer one.
        let is_blank = |names: &[String; 2]| !names.iter().any(|name| cells::has(row, name));
        let names = candidates.min_by_key(|names| (is_blank(names), has_word(&names[1], "ids"), names[1].len()));
        let Some(names) = names else {
            let shown = &fields[..fields.len().min(FIELDS_SHOWN)];
            let advice = "write each as {\"prompt\": ..., \"chosen\": ..., \"rejected\": ...}, or leave [dpo] out";
            let cause = format!("[dpo] needs rows with `chosen` and `rejected`, and this one has {shown:?}; {advice}");
            return if fields.is_empty() { Ok(None) } else { Err(cause) };
        };
        let prompt = match &options.prompt_field {
            Some(name) if row.contains_key(name) => name.clone(),
            Some(name) => return Err(format!("the row lacks `{name}`, which is {}", options.names().prompt_field)),
            None => {
                let own = counterpart(PROMPT_FIELD, &names[1]).or_else(|| counterpart(PROMPT_FIELD, REJECTED_FIELD));
                let are_ids = is_ids(&names[0], &row[&names[0]]);
                // Such as `prompt_text` beside `chosen`.
                let is_prompt = |name: &&String| {
                    as_rejected(name, PROMPT_FIELD).is_some_and(|own| is_rejected_answer(&own))
                        && !has_word(name, "id")
                        && is_ids(name, &row[*name]) == are_ids
                };
                own.or_else(|| row.keys().find(is_prompt).cloned()).unwrap_or_else(|| PROMPT_FIELD.to_owned())
            }
        };
        let mut take = |name: String| {
            let value = row.shift_remove(&name).unwrap_or_default();
            (name, value)
        };
        let pair = Self { prompt: take(prompt), answers: names.map(take) };
        Ok(pair.answers.iter().all(|(_, answer)| !cells::is_blank(answer)).then_some(pair))
    }

    /// Makes `prompt` the whole prompt, and the answers only what follows it. `row` is the rest of the row.
    fn find_prompt(&mut self, row: &mut Object, names: &OptionNames) -> Result<(), String> {
        let lists = self.answers.each_ref().map(|(_, answer)| cells::records(messages_in(answer)?).ok());
        if let [Some(chosen), Some(rejected)] = lists {
            let shared = shared_length(&chosen, &rejected);
            let is_question =
                |turn: &Value| ["role", "from"].iter().any(|key| turn[key].as_str().and_then(usual_role) == Some(USER));
            // Beside whole chats, a prompt that is text is only a note of one of their questions.
            if chosen[..shared].iter().any(is_question) && messages_in(&self.prompt.1).is_none() {
                self.set(chosen[..shared].into(), [chosen, rejected].map(|turns| turns[shared..].into()));
                return Ok(());
            }
        }
        if !cells::is_blank(&self.prompt.1) {
            return Ok(());
        }
        if let Some(name) = QUESTION_FIELDS.into_iter().find(|name| cells::has(row, name)) {
            let mut take = |name: &str| cells::take(row, name).unwrap_or_default();
            let question =
                if name == "instruction" { alpaca_prompt(take(name), take("input"), names)? } else { take(name) };
            self.prompt = (name.to_owned(), question);
            return Ok(());
        }
        let [(_, Value::String(chosen)), (_, Value::String(rejected))] = &self.answers else {
            return Err(self.no_prompt(names));
        };
        let prompt = shared_prompt(chosen, rejected);
        if prompt.is_empty() || messages_in(&self.answers[0].1).is_some() {
            return Err(self.no_prompt(names));
        }
        self.set(prompt.into(), [chosen, rejected].map(|text| text[prompt.len()..].into()));
        Ok(())
    }

    fn set(&mut self, prompt: Value, answers: [Value; 2]) {
        self.prompt.1 = prompt;
        self.answers.iter_mut().zip(answers).for_each(|(own, answer)| own.1 = answer);
    }

    /// The ids are taken as they are, with no end token added.
    fn of_ids(self, names: &OptionNames) -> Result<[Content; 2], String> {
        let no_prompt = self.no_prompt(names);
        let (name, prompt) = self.prompt;
        let [chosen, rejected] = self.answers.map(|(name, answer)| ids::list_of_ids(&name, answer));
        let mut answers = [chosen?, rejected?];
        let prompt = if cells::is_blank(&prompt) {
            let shared = shared_length(&answers[0], &answers[1]);
            answers[1].drain(..shared);
            answers[0].drain(..shared).collect()
        } else {
            ids::list_of_ids(&name, prompt)?
        };
        if prompt.is_empty() {
            return Err(no_prompt);
        }
        Ok(answers.map(|answer| Content::Labelled {
            is_target: (0..prompt.len() + answer.len()).map(|at| at >= prompt.len()).collect(),
            ids: [&prompt[..], &answer].concat(),
        }))
    }

    fn no_prompt(&self, names: &OptionNames) -> String {
        let [(chosen, _), (rejected, _)] = &self.answers;
        format!(
            "the row has no `{}`, and `{chosen}` and `{rejected}` do not start with the same one; write it in the row, \
             or name its field in {}",
            self.prompt.0, names.prompt_field
        )
    }
}

/// How many items the two start with alike. Each keeps one of its own at least.
fn shared_length<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    let most = first.len().min(second.len()).saturating_sub(1);
    first.iter().zip(second).take(most).take_while(|(own, other)| own == other).count()
}

/// A string that spells a list of numbers may be an answer, so it counts only under a name such as `chosen_ids`.
fn is_ids(name: &str, value: &Value) -> bool {
    has_word(name, "ids") || value[0].is_number()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_shared_prompt_ends_before_a_word_or_a_reply() {
        assert_eq!(shared_prompt("2+2 is four", "2+2 is five"), "2+2 is");
        assert_eq!(shared_prompt("Hi\n\nAssistant: I can", "Hi\n\nAssistant: I won't"), "Hi\n\nAssistant:");
        assert_eq!(shared_prompt("二加二是四", "二加二是五"), "二加二是");
    }

    #[test]
    fn a_prompt_is_found_under_another_suffix_than_the_answers() {
        for (name, row) in [
            (
                "prompt_text",
                json!({"prompt_id": "7", "prompt_text": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}),
            ),
            ("prompt_ids", json!({"prompt_ids": [7, 8], "chosen": [1, 9], "rejected": [1, 4]})),
        ] {
            let mut fields = row.as_object().unwrap().clone();
            let pair = Preference::take(&mut fields, &ReadOptions::default(), &[]).unwrap().unwrap();
            assert_eq!(pair.prompt, (name.to_owned(), row[name].clone()));
        }
    }
}
