//! The parser of one JSON row. Fields that are not used are skipped, not built.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::fields::{
    FIELDS_SHOWN, Fields, IDS_FIELD, LABELS_FIELD, Row, TEXT_FIELD, chat_field, labels_in_list, labels_in_text,
    token_id,
};
use crate::data::chat::MAX_CHAT_BYTES;

pub(super) const EXPECTED: &str = r#"each row must be one JSON object, such as {"text": "..."}"#;

pub(super) struct Fault {
    /// Lines after the row's first.
    pub lines_in: usize,
    pub cause: String,
}

/// A first pass reads text and ids, and sees what else there is. Only a chat or labels need a second.
pub(super) fn parse(json: &[u8], text_field: Option<&str>) -> Result<Row, Fault> {
    let fault = |cause: String| Fault { lines_in: 0, cause };
    str::from_utf8(json).map_err(|_| fault("this is not UTF-8 text; save the file as UTF-8".to_owned()))?;
    let mut fields = read(json, FieldReader { text_field, builds: Builds::Plain })?;
    if fields.ids.is_some() && fields.labels.is_some() {
        let with_labels = read(json, FieldReader { text_field, builds: Builds::Labels });
        fields.labels = with_labels.ok().and_then(|fields| fields.labels);
    } else if fields.ids.is_none() && fields.text.is_none() && fields.has_chat() {
        if json.len() > MAX_CHAT_BYTES {
            return Err(fault(format!("the chat is over {} MiB, the limit for one", MAX_CHAT_BYTES >> 20)));
        }
        fields = read(json, FieldReader { text_field, builds: Builds::Chat })?;
    }
    fields.row(text_field).map_err(fault)
}

fn read(json: &[u8], reader: FieldReader<'_>) -> Result<Fields, Fault> {
    let read = |json: &[u8]| {
        let mut parser = serde_json::Deserializer::from_slice(json);
        let fields = parser.deserialize_map(reader)?;
        parser.end().map(|()| fields)
    };
    read(json).or_else(|_| read(&with_finite_numbers(json))).map_err(|cause| {
        let message = cause.to_string();
        let what = message.rsplit_once(" at line ").map_or(&*message, |(what, _)| what);
        let advice = if cause.is_data() { String::new() } else { format!(" at column {}; {EXPECTED}", cause.column()) };
        Fault { lines_in: cause.line().saturating_sub(1), cause: format!("{what}{advice}") }
    })
}

/// Follows JSON byte by byte, to tell what lies in a string.
#[derive(Default)]
pub(super) struct Strings {
    is_open: bool,
    is_escaped: bool,
}

impl Strings {
    /// Takes the next byte.
    pub(super) fn contains(&mut self, byte: u8) -> bool {
        self.is_open ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = self.is_open && byte == b'\\' && !self.is_escaped;
        self.is_open
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. In a field that is not used they must do no harm.
fn with_finite_numbers(json: &[u8]) -> Vec<u8> {
    let (mut json, mut strings) = (json.to_vec(), Strings::default());
    for at in 0..json.len() {
        if !strings.contains(json[at]) {
            for (word, stand_in) in [(&b"NaN"[..], &b"0.5"[..]), (b"Infinity", b"1e300   ")] {
                if json[at..].starts_with(word) {
                    json[at..at + word.len()].copy_from_slice(stand_in);
                }
            }
        }
    }
    json
}

#[derive(Clone, Copy)]
struct FieldReader<'a> {
    text_field: Option<&'a str>,
    builds: Builds,
}

/// Labels and the fields of a chat that a pass does not build are left empty.
#[derive(Clone, Copy, PartialEq)]
enum Builds {
    Plain,
    Labels,
    Chat,
}

impl<'de> Visitor<'de> for FieldReader<'_> {
    type Value = Fields;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut row: A) -> Result<Fields, A::Error> {
        let mut fields = Fields::default();
        while let Some(name) = row.next_key::<String>()? {
            let of_chat = chat_field(&name, self.text_field);
            let is_repeated = if let Some(field) = of_chat.filter(|_| self.builds == Builds::Chat) {
                row.next_value::<Option<Value>>()?.and_then(|value| fields.chat.insert(field.into(), value)).is_some()
            } else if name == self.text_field.unwrap_or(TEXT_FIELD) {
                match (row.next_value().map_err(|cause| about(&name, "a string", cause))?, of_chat) {
                    (None, _) => fields.text.take().is_some(),
                    (Some(TextField::Text(text)), _) => fields.text.replace(text.into_bytes()).is_some(),
                    (Some(TextField::Objects), Some(field)) => fields.chat.insert(field.into(), Value::Null).is_some(),
                    (Some(TextField::Objects), None) => {
                        return Err(de::Error::custom(format!("`{name}` must be a string")));
                    }
                }
            } else if name == IDS_FIELD && self.text_field.is_none() {
                let ids: Option<Vec<Id>> = row.next_value().map_err(|cause| about(&name, "a list of ids", cause))?;
                std::mem::replace(&mut fields.ids, ids.map(|ids| ids.into_iter().map(|id| id.0).collect())).is_some()
            } else if name == LABELS_FIELD && self.builds == Builds::Labels {
                fields.labels = row.next_value::<Labels>()?.0;
                continue;
            } else {
                if row.next_value::<Option<IgnoredAny>>()?.is_some() {
                    fields.labels = fields.labels.or((name == LABELS_FIELD).then(Vec::new));
                    match of_chat {
                        Some(field) => drop(fields.chat.insert(field.into(), Value::Null)),
                        None => fields.others.extend((fields.others.len() < FIELDS_SHOWN).then_some(name)),
                    }
                }
                continue;
            };
            if is_repeated {
                return Err(de::Error::custom(format!("the row has `{name}` twice")));
            }
        }
        Ok(fields)
    }
}

/// Names the field in an error about a value's type.
fn about<E: de::Error>(field: &str, expected: &str, cause: E) -> E {
    match cause.to_string() {
        message if message.starts_with("invalid type") => E::custom(format!("`{field}` must be {expected}")),
        _ => cause,
    }
}

enum TextField {
    Text(String),
    /// A list of what may be messages.
    Objects,
}

impl<'de> Deserialize<'de> for TextField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::Objects)
    }
}

impl<'de> Visitor<'de> for TextField {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Self::Objects)
    }
}

/// Any other value than a string or a list is an error, and then counts as a class.
struct Labels(Option<Vec<i64>>);

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl<'de> Visitor<'de> for Labels {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of labels")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(labels_in_text(text)))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let mut outcome = Ok(());
        let next = || items.next_element().map_err(|cause| outcome = Err(cause)).ok()?;
        let labels = labels_in_list(std::iter::from_fn(next));
        outcome.map(|()| Self(labels))
    }
}

struct Id(u32);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        token_id(i64::deserialize(deserializer)?.into()).map(Self).map_err(de::Error::custom)
    }
}
