//! Rows as prompts for a model to continue. A row's last answer is left out of its prompt, and kept to judge by.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::chat::{ASSISTANT, Chat, Turn, TurnEnd};
use super::cutter::encode_whole;
use super::formats::{DataFile, Format};
use super::layouts::Documents;
use super::piece::{Content, Place, ReadPiece, Row, RowSink};
use super::{Reading, TextStream, Tokenizer};
use crate::data::config::ReadOptions;
use crate::error::{Result, bad_input, failure};

/// Stands in for the answer of a row that has none, since a row needs one to be read as a chat. No text has this.
const NO_ANSWER: &str = "\u{ffff}no answer";
/// A row with one of these has its document there, and not in a prompt.
const WHOLE_FIELDS: [&str; 5] = ["input_ids", "text", "segments", "messages", "conversations"];

pub(crate) struct Prompt {
    pub ids: Vec<u32>,
    pub form: PromptForm,
    /// The row's own answer, as text.
    pub answer: Option<String>,
    /// Its file and its place there, as errors give them. Empty if it comes from no file.
    pub source: String,
}

pub(crate) enum PromptForm {
    Text(String),
    Chat { messages: Value, end: TurnEnd },
    Ids,
}

impl Prompt {
    pub(crate) fn of_ids(ids: Vec<u32>) -> Self {
        Self { ids, form: PromptForm::Ids, answer: None, source: String::new() }
    }

    pub(crate) fn of_text(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        Self::of_bytes(tokenizer, text.as_bytes()).map_err(|cause| bad_input!("{cause}"))
    }

    /// `messages` are (role, content) pairs.
    pub(crate) fn of_chat(tokenizer: &Tokenizer, messages: &[(&str, &str)]) -> Result<Self> {
        let shown = messages.iter().map(|(role, content)| json!({"role": role, "content": content}));
        Ok(Self::of_turn(tokenizer.chat_turn(messages)?, shown.collect()))
    }

    /// As its row had it: text, messages or ids.
    pub(crate) fn to_json(&self) -> Value {
        match &self.form {
            PromptForm::Text(text) => text.as_str().into(),
            PromptForm::Chat { messages, .. } => messages.clone(),
            PromptForm::Ids => json!(self.ids),
        }
    }

    fn of_bytes(tokenizer: &Tokenizer, text: &[u8]) -> Result<Self, String> {
        let ids = tokenizer.with_start(tokenizer.encode(text)?);
        Ok(Self { form: PromptForm::Text(String::from_utf8_lossy(text).into_owned()), ..Self::of_ids(ids) })
    }

    fn of_turn(turn: Turn, messages: Value) -> Self {
        Self { form: PromptForm::Chat { messages, end: turn.end }, ..Self::of_ids(turn.prompt) }
    }

    fn of_content(tokenizer: &Tokenizer, content: Content) -> Result<Self, String> {
        match content {
            Content::Text(text) => Self::of_bytes(tokenizer, &text),
            Content::Ids(ids) => Ok(Self::of_ids(ids)),
            Content::Labelled { ids, is_target } => Self::of_labelled(tokenizer, ids, &is_target),
            Content::Chat(chat) => Self::of_row_chat(tokenizer, *chat),
            Content::Segments(segments) => {
                let mut ids = Vec::new();
                let mut is_target = Vec::new();
                for segment in segments {
                    ids.extend(encode_whole(tokenizer, segment.text)?);
                    is_target.resize(ids.len(), segment.is_target);
                }
                let prompt = Self::of_labelled(tokenizer, ids, &is_target)?;
                Ok(Self { form: PromptForm::Text(text_of(tokenizer, &prompt.ids)?), ..prompt })
            }
        }
    }

    fn of_row_chat(tokenizer: &Tokenizer, chat: Chat) -> Result<Self, String> {
        let (mut chat, rendered_prompt) = tokenizer.as_trained(&chat)?;
        let mut answer = None;
        if let Some(last) = chat.messages.pop_if(|last| last["role"] == ASSISTANT) {
            // An answer that is not trained on may be a wrong one.
            let is_target = chat.targets.pop_if(|target| target.message == chat.messages.len()).is_some();
            answer = last["content"]
                .as_str()
                .filter(|text| is_target && !text.is_empty() && *text != NO_ANSWER)
                .map(String::from);
        }
        if chat.messages.is_empty() {
            return Err("the chat has no message before its answer, and so no prompt".to_owned());
        }
        let turn = tokenizer.turn_after(&chat)?;
        let turn = Turn { prompt: rendered_prompt.unwrap_or(turn.prompt), ..turn };
        Ok(Self { answer, ..Self::of_turn(turn, json!(chat.messages)) })
    }

    /// The last run of targets is the answer, if some context comes before it.
    fn of_labelled(tokenizer: &Tokenizer, mut ids: Vec<u32>, is_target: &[bool]) -> Result<Self, String> {
        let end_ids = [tokenizer.end_id(), tokenizer.end_of_turn_id()];
        // An end token is no answer by itself.
        let is_said = |&at: &usize| is_target[at] && !end_ids.contains(&Some(ids[at]));
        let end = (0..ids.len()).rfind(is_said).map_or(0, |last| last + 1);
        let Some(last_of_prompt) = is_target[..end].iter().rposition(|&is_target| !is_target) else {
            return Ok(Self::of_ids(ids));
        };
        let own = ids.split_off(last_of_prompt + 1);
        let own = &own[..end - ids.len()];
        let said = own.split(|&id| end_ids.contains(&Some(id))).next().unwrap_or_default();
        let is_spelt = !tokenizer.is_missing() && said.iter().all(|&id| (id as usize) < tokenizer.vocab_size());
        Ok(Self { answer: is_spelt.then(|| text_of(tokenizer, said)).transpose()?, ..Self::of_ids(ids) })
    }
}

fn text_of(tokenizer: &Tokenizer, ids: &[u32]) -> Result<String, String> {
    let mut stream = TextStream::new(tokenizer);
    let text = ids.iter().map(|&id| stream.push(id)).collect::<Result<String>>();
    text.and_then(|text| Ok(text + &stream.finish()?)).map_err(|cause| cause.to_string())
}

/// A system message would be lost on any other kind of prompt.
pub(crate) fn require_chats(prompts: &[Prompt]) -> Result<()> {
    match prompts.iter().find(|prompt| !matches!(prompt.form, PromptForm::Chat { .. })) {
        Some(other) => Err(bad_input!("{}: the prompt is no chat, so it cannot take a system message", other.source)),
        None => Ok(()),
    }
}

/// How documents become prompts.
#[derive(Clone, Copy)]
pub(crate) struct Prompting<'a> {
    /// Only so many are read.
    pub limit: Option<usize>,
    /// For the chats that have no system message.
    pub system: Option<&'a str>,
}

/// A prompt for each document of these files. All are read and checked before any is used.
pub(crate) fn read_prompts(paths: &[PathBuf], reading: Reading<'_>, prompting: Prompting) -> Result<Vec<Prompt>> {
    let Prompting { limit, system } = prompting;
    let mut prompts = Vec::new();
    for path in paths {
        if path.is_dir() {
            return Err(bad_input!("{} is a prepared folder; give the files that it was made from", path.display()));
        }
        let mut begun = None;
        let mut documents = 0usize;
        let read = read_documents(path, reading.options, &mut |ReadPiece { content, place, ends_document }| {
            let mut content = joined(begun.take(), content);
            if !ends_document {
                begun = Some(content);
                return Ok(());
            }
            documents += 1;
            // The second side of a preference has the same prompt, and the worse answer.
            if reading.options.pairs && documents.is_multiple_of(2) {
                return Ok(());
            }
            if let (Content::Chat(chat), Some(system)) = (&mut content, system) {
                chat.open_with(system);
            }
            let prompt = checked(reading, content).map_err(|cause| place.error(path, cause))?;
            let source = place.error(path, "").to_string().trim_end_matches(": ").to_owned();
            prompts.push(Prompt { source, ..prompt });
            if Some(prompts.len()) == limit { Err(failure!("these rows are enough")) } else { Ok(()) }
        });
        if Some(prompts.len()) == limit {
            break;
        }
        read?;
    }
    if prompts.is_empty() {
        return Err(bad_input!("there is no prompt: the data is empty, or has only skipped rows"));
    }
    Ok(prompts)
}

fn checked(reading: Reading<'_>, content: Content) -> Result<Prompt, String> {
    let tokenizer = reading.tokenizer;
    let mut prompt = Prompt::of_content(tokenizer, content)?;
    // Such a model's ids are no bytes, and as text many of them would look the same.
    let has_other_ids = tokenizer.json().is_none() && reading.vocab_size != tokenizer.vocab_size();
    prompt.answer.take_if(|_| has_other_ids && matches!(prompt.form, PromptForm::Ids));
    let largest = prompt.ids.iter().max().ok_or("the prompt is empty; the model needs at least one token")?;
    reading.check_id(*largest).map(|()| prompt)
}

/// A long document comes in parts.
fn joined(begun: Option<Content>, next: Content) -> Content {
    match (begun, next) {
        (Some(Content::Text(mut text)), Content::Text(more)) => {
            text.extend(more);
            Content::Text(text)
        }
        (Some(Content::Ids(mut ids)), Content::Ids(more)) => {
            ids.extend(more);
            Content::Ids(ids)
        }
        (_, next) => next,
    }
}

fn read_documents(path: &Path, options: &ReadOptions, accept: &mut dyn FnMut(ReadPiece) -> Result<()>) -> Result<()> {
    let file = DataFile { path, options, progress: &ProgressBar::hidden() };
    if matches!(Format::of(path), None | Some(Format::Source | Format::Text | Format::TokenShard | Format::NumPy)) {
        return file.read(accept);
    }
    let mut rows = PromptRows { documents: Documents::new(path, options, accept), options };
    // A reading that a limit ends early must tell of the rows that it skipped too.
    let read = file.read_rows(&mut rows);
    read.and(rows.documents.finish())
}

/// Reads rows as training does, and also those that have a prompt and no answer.
struct PromptRows<'a> {
    documents: Documents<'a>,
    options: &'a ReadOptions,
}

impl PromptRows<'_> {
    fn has(&self, row: &Row, field: &str) -> bool {
        row.get(field).is_some_and(|value| !value.is_null() && value != "")
            && !self.options.ignored_fields.iter().any(|ignored| ignored == field)
    }

    /// Beside a prompt or a chat, `text` is commonly the two rendered with their answer, which must not be given away.
    fn has_text_beside_its_prompt(&self, row: &Row) -> bool {
        let ReadOptions { text_field, prompt_field, completion_field, .. } = self.options;
        [text_field, prompt_field, completion_field].iter().all(|field| field.is_none())
            && ["messages", "conversations", "prompt", "instruction"].iter().any(|field| self.has(row, field))
    }

    /// The field in which the row's answer would be, if it has a prompt without one.
    fn lacking_answer(&self, row: &Row) -> Option<&str> {
        let ReadOptions { text_field, prompt_field, completion_field, pairs: is_preference, .. } = self.options;
        let has = |name: &str| self.has(row, name);
        let pair = [prompt_field.as_deref().unwrap_or("prompt"), completion_field.as_deref().unwrap_or("completion")];
        let is_named = prompt_field.is_some() || completion_field.is_some();
        if *is_preference || text_field.is_some() || (!is_named && WHOLE_FIELDS.into_iter().any(has)) {
            return None;
        }
        let pairs = [pair, ["instruction", "output"]];
        let pairs = &pairs[..if is_named { 1 } else { 2 }];
        let is_answered = pairs.iter().any(|pair| pair.iter().all(|name| has(name)));
        pairs.iter().find(|[prompt, _]| has(prompt) && !is_answered).map(|&[_, answer]| answer)
    }
}

impl RowSink for PromptRows<'_> {
    fn wants(&mut self, column: &str) -> bool {
        self.documents.wants(column)
    }

    fn knows(&self, column: &str) -> bool {
        self.documents.knows(column)
    }

    fn reads(&self, field: &str) -> bool {
        self.documents.reads(field)
    }

    fn take(&mut self, mut row: Row, place: Place) -> Result<()> {
        if self.has_text_beside_its_prompt(&row) {
            row.shift_remove("text");
        }
        if let Some(field) = self.lacking_answer(&row) {
            row.insert(field.to_owned(), NO_ANSWER.into());
        }
        self.documents.take(row, place)
    }
}
