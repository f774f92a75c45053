//! The fields by which a row or a turn says whether its answer is good, as KTO's rows do.
//!
//! Data sets keep classes under the same names. False is a verdict and 2 is a class, but 0 or N may be either, and only
//! the rest of the column can tell.

use std::collections::BTreeMap;

use serde_json::Value;

use super::cells::{self, Object};
use super::flags::{self, Flag};
use super::spelling;
use crate::data::OptionNames;
use crate::data::piece::Place;

/// These can only be verdicts.
const GOOD: &[&str] = &["desirable", "is_desirable", "is_correct", "is_chosen", "is_preferred", "is_good"];
const BAD: &[&str] = &["undesirable", "is_undesirable", "is_incorrect", "is_wrong", "is_bad"];
/// These may hold an answer instead, or its number.
const GOOD_OR_ANSWER: &[&str] = &["correct", "chosen", "preferred"];
const BAD_OR_ANSWER: &[&str] = &["incorrect", "wrong", "bad", "thumbs_down"];
/// These may hold a class instead, and always do beside plain text.
const GOOD_OR_CLASS: &[&str] =
    &["label", "labels", "good", "accepted", "is_accepted", "approved", "is_approved", "thumbs_up", "feedback"];
/// Any other word is a class, such as a subject or a sentiment.
const BAD_WORDS: &[&str] =
    &["no", "bad", "wrong", "incorrect", "rejected", "reject", "undesirable", "dislike", "thumbs_down"];

/// Whether a column must be read for the verdicts that it may hold.
pub(super) fn may_be_verdict(name: &str) -> bool {
    [GOOD, BAD, GOOD_OR_ANSWER, BAD_OR_ANSWER, GOOD_OR_CLASS].iter().any(|names| spelling::is_among(name, names))
}

/// The usual name of a field that is a verdict or not, as its value says.
fn ambiguous(name: &str, is_answer: bool) -> Option<&'static str> {
    let of_answers = if is_answer { GOOD_OR_CLASS } else { &[] };
    GOOD_OR_ANSWER.iter().chain(of_answers).copied().find(|usual| spelling::is(name, usual))
}

/// What `fields` plainly say of their text. What may be a class is for [`Doubts`].
pub(super) fn of(fields: &Object, is_answer: bool, names: &OptionNames) -> Result<Flag, String> {
    let mut said = Flag::Absent;
    for (name, value) in fields.iter().filter(|(_, value)| !cells::is_blank(value)) {
        let is_true = || cells::boolean(value).ok_or_else(|| flags::not_a_flag(name, value, names));
        let is_bad = if spelling::is_among(name, GOOD) {
            !is_true()?
        } else if spelling::is_among(name, BAD) {
            is_true()?
        } else if spelling::is_among(name, BAD_OR_ANSWER) {
            cells::truth(value) == Some(true)
        } else {
            ambiguous(name, is_answer).is_some() && is_false(name, value, names)?
        };
        if is_bad {
            said = Flag::Off;
        }
    }
    Ok(said)
}

/// A list has a verdict for each step of an answer, and does not say where the steps are.
fn is_false(name: &str, value: &Value, names: &OptionNames) -> Result<bool, String> {
    let is_false = |value: &Value| cells::truth(value) == Some(false);
    match cells::nested(value.clone()) {
        Value::Array(items) if items.len() > 1 && items.iter().any(is_false) => {
            Err(flags::not_a_flag(name, value, names))
        }
        Value::Array(items) => Ok(items.iter().any(is_false)),
        _ => Ok(is_false(value)),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Number,
    Letter,
}

#[derive(Default)]
struct Column {
    /// It has a value that no verdict has, such as 2 or C.
    has_class: bool,
    /// Its first value that would be a bad verdict, as the message for it.
    doubt: Option<(Place, String)>,
}

/// What a file's rows have shown of the fields that hold either verdicts or classes.
#[derive(Default)]
pub(super) struct Doubts(BTreeMap<(&'static str, Kind), Column>);

impl Doubts {
    /// `fields` stand beside a text that is trained on. A value that only repeats the `answer` is its class.
    pub(super) fn observe(
        &mut self,
        fields: &Object,
        answer: Option<&str>,
        place: Place,
        names: &OptionNames,
    ) -> Result<(), String> {
        for (name, value) in fields {
            let Some(usual) = ambiguous(name, answer.is_some()) else { continue };
            let spelt = value.as_str().map_or_else(|| cells::excerpt(value), |text| text.trim().to_lowercase());
            let is_repeated =
                || answer.is_some_and(|answer| answer.trim().trim_end_matches('.').eq_ignore_ascii_case(&spelt));
            let (kind, is_bad, is_good) = match (cells::number(value), spelt.as_bytes()) {
                (Some(number), _) if number.is_finite() => (Kind::Number, [0.0, -1.0].contains(&number), number == 1.0),
                (_, [letter @ b'a'..=b'z']) => (Kind::Letter, b"fn".contains(letter), b"tyjwvs".contains(letter)),
                _ if spelling::is_among(&spelt, BAD_WORDS) && !is_repeated() => return Err(doubt(name, value, names)),
                _ => continue,
            };
            let column = self.0.entry((usual, kind)).or_default();
            column.has_class |= !is_bad && !is_good;
            if is_bad && column.doubt.is_none() && !is_repeated() {
                column.doubt = Some((place, doubt(name, value, names)));
            }
        }
        Ok(())
    }

    /// Call it at the end of the file. Gives a row that may be a bad answer after all, and the cause.
    pub(super) fn unsettled(self) -> Option<(Place, String)> {
        self.0.into_values().filter(|column| !column.has_class).find_map(|column| column.doubt)
    }
}

fn doubt(name: &str, value: &Value, names: &OptionNames) -> String {
    format!(
        "`{name}` = {} may be a class, or may mark a bad answer; for a verdict write false and true, or call the field \
         `desirable`, {}",
        cells::excerpt(value),
        flags::ignore_advice(names)
    )
}
