//! From a row to its documents, whatever the format of the file.
//!
//! `layout` says which fields hold the document, and `ids`, `chats` or `segments` takes those from the row. `flags`,
//! `verdicts` and `leftovers` then obey or refuse what is left. `cells` gives each of them a value as it was meant,
//! however it was stored. Under `[dpo]`, `preferences` takes two documents from each row instead.

mod cells;
mod chats;
mod content;
mod flags;
mod ids;
mod labels;
mod layout;
mod leftovers;
mod lists;
mod notes;
mod nulls;
mod pairs;
mod preferences;
mod python;
mod reasoning;
mod segments;
mod spelling;
mod tools;
mod turns;
mod verdicts;

use std::path::Path;

pub(super) use self::cells::{integer as integer_cell, nested as nested_cell};
use self::chats::ChatLayout;
use self::flags::Flag;
pub(super) use self::labels::IGNORED_LABEL;
use self::layout::{Layout, Named, TEXT_FIELD};
use self::notes::{Notes, Remark};
use self::verdicts::Doubts;
use super::chat::Chat;
use super::piece::{Accept, Content, Place, ReadPiece, Row, RowSink, bytes_of_cell};
use crate::console::warning;
use crate::data::OptionNames;
use crate::data::config::ReadOptions;
use crate::error::Result;

/// Turns the rows of one file into documents.
pub(super) struct Documents<'a> {
    path: &'a Path,
    options: &'a ReadOptions,
    accept: Accept<'a>,
    /// A table's columns that are not read.
    unread: Vec<String>,
    notes: Notes,
    doubts: Doubts,
    /// What to say if every row is empty, since the text may then be in another field.
    advice: Option<String>,
    has_content: bool,
}

impl<'a> Documents<'a> {
    pub(super) fn new(path: &'a Path, options: &'a ReadOptions, accept: Accept<'a>) -> Self {
        Self {
            path,
            options,
            accept,
            unread: Vec::new(),
            notes: Notes::default(),
            doubts: Doubts::default(),
            advice: None,
            has_content: false,
        }
    }

    /// Tells the user what there is to know of the file's rows.
    pub(super) fn finish(self) -> Result<()> {
        if let Some((place, cause)) = self.doubts.unsettled() {
            return Err(place.error(self.path, cause));
        }
        self.notes.report(self.path, self.options.names());
        if let Some(advice) = self.advice.filter(|_| !self.has_content) {
            warning!("{advice}");
        }
        Ok(())
    }

    /// The error is the cause, for the caller to place.
    fn documents(&mut self, mut row: Row, place: Place) -> Result<Vec<Content>, String> {
        row.retain(|name, _| !self.options.ignored_fields.contains(name));
        if self.options.pairs {
            return self.sides(row, place);
        }
        let names = self.options.names();
        let named = Named::by(self.options)?;
        if named == Named::Nothing {
            refuse_preference(&row, names)?;
        }
        let layout = match named.layout(&row, names)? {
            None if self.fields_of(&row).is_empty() => Layout::Empty,
            None => return Err(named.no_document(&self.fields_of(&row), names)),
            Some(layout) => layout,
        };
        let is_answer = self.note_other_layouts(&row, named, layout, place)?;
        let documents = match layout {
            Layout::Empty => {
                self.skip_empty(&row, named, place);
                return Ok(Vec::new());
            }
            Layout::Ids => ids::take_documents(&mut row, names)?,
            Layout::Segments => vec![segments::take_segments(&mut row, names)?],
            Layout::Text(field) => {
                let text = bytes_of_cell(row.shift_remove(field).unwrap_or_default());
                vec![Content::Text(text.map_err(|_| format!("`{field}` must be a string"))?)]
            }
            Layout::Chat(layout) => {
                let chat = chats::take_chat(&mut row, layout, self.options)?;
                Vec::from_iter(chat.map(|chat| Content::Chat(chat.into())))
            }
        };
        self.has_content = true;
        let is_answer = is_answer || documents.iter().any(|document| matches!(document, Content::Labelled { .. }));
        if self.is_excluded(&mut row, named, is_answer)? {
            self.notes.add(Remark::Excluded, place);
            return Ok(Vec::new());
        }
        match &documents[..] {
            [] => self.notes.add(Remark::Empty, place),
            [Content::Chat(chat)] => self.check_beside_chat(chat, &row, place)?,
            _ => self.doubts.observe(&row, is_answer.then_some(""), place, names)?,
        }
        if matches!(layout, Layout::Ids) && labels::has_classes(&row) {
            self.notes.add(Remark::Classes, place);
        }
        Ok(documents)
    }

    /// Both sides of a preference, or none.
    fn sides(&mut self, mut row: Row, place: Place) -> Result<Vec<Content>, String> {
        let fields = Vec::from_iter(self.fields_of(&row).into_iter().cloned());
        let Some(sides) = preferences::take_sides(&mut row, self.options, &fields)? else {
            self.notes.add(Remark::Empty, place);
            return Ok(Vec::new());
        };
        if self.is_excluded(&mut row, preferences::NAMED, true)? {
            self.notes.add(Remark::Excluded, place);
            return Ok(Vec::new());
        }
        if let [Content::Chat(chat), _] = &sides {
            self.check_leftovers(chat, &row, place)?;
        }
        Ok(sides.into())
    }

    /// `rest` is what is left of the chat's row.
    fn check_beside_chat(&mut self, chat: &Chat, rest: &Row, place: Place) -> Result<(), String> {
        let mut last_answer = "";
        for message in chat.targets.iter().map(|target| &chat.messages[target.message]) {
            last_answer = message["content"].as_str().unwrap_or_default();
            self.doubts.observe(message, Some(last_answer), place, self.options.names())?;
        }
        self.doubts.observe(rest, Some(last_answer), place, self.options.names())?;
        self.check_leftovers(chat, rest, place)
    }

    fn check_leftovers(&mut self, chat: &Chat, rest: &Row, place: Place) -> Result<(), String> {
        let names = self.fields_of(rest);
        leftovers::refuse_parts(chat, rest, &names, self.options.names())?;
        Vec::from_iter(leftovers::remarks(chat, rest, &names))
            .into_iter()
            .for_each(|remark| self.notes.add(remark, place));
        Ok(())
    }

    fn fields_of<'b>(&'b self, row: &'b Row) -> Vec<&'b String> {
        row.keys().filter(|name| cells::has(row, name)).chain(&self.unread).collect()
    }

    fn skip_empty(&mut self, row: &Row, named: Named, place: Place) {
        self.notes.add(Remark::Empty, place);
        let fields = self.fields_of(row);
        if self.advice.is_none() && !fields.is_empty() {
            self.advice = Some(place.error(self.path, named.no_document(&fields, self.options.names())).to_string());
        }
    }

    /// Notes what else the row could be read as. Gives whether it has an answer, of which a `label` is the verdict.
    fn note_other_layouts(&mut self, row: &Row, named: Named, layout: Layout, place: Place) -> Result<bool, String> {
        let names = self.options.names();
        let turns = || if named == Named::Nothing { layout::turn_layout(row, names).transpose() } else { None };
        match layout {
            Layout::Ids => {
                let has_turns = turns().is_some();
                if has_turns || cells::has(row, TEXT_FIELD) {
                    self.notes.add(Remark::IdsAndMore, place);
                }
                Ok(has_turns)
            }
            Layout::Text(field) => {
                let Some(turns) = turns() else { return Ok(leftovers::ANSWER_FIELDS.contains(&field)) };
                if turns.is_ok_and(|turns| keeps_text_out(row, turns, self.options)) {
                    let OptionNames { text_field, ignored_fields, .. } = names;
                    return Err(format!(
                        "the row has `text`, which would be trained on whole, beside turns or segments that are marked \
                         as context; name the field to read in {text_field}, or `text` in {ignored_fields}"
                    ));
                }
                self.notes.add(Remark::TextAndChat, place);
                Ok(true)
            }
            Layout::Chat(ChatLayout::Pair { prompt: "instruction", completion: "output" }) => {
                if cells::find(row, "input").is_some() {
                    self.notes.add(Remark::UnreadInput, place);
                }
                Ok(true)
            }
            Layout::Chat(ChatLayout::Messages("conversations") | ChatLayout::Alpaca) => Ok(true),
            Layout::Chat(_) if cells::find(row, "system").is_some() => {
                self.notes.add(Remark::System, place);
                Ok(true)
            }
            _ => Ok(true),
        }
    }

    /// Whether the fields that are left beside the document keep it out of training.
    fn is_excluded(&self, rest: &mut Row, named: Named, is_answer: bool) -> Result<bool, String> {
        if named != Named::Nothing {
            // The config has chosen among the row's documents, so what speaks of the others does not count.
            let has_ids = rest.contains_key(ids::IDS_FIELD) || self.unread.iter().any(|name| name == ids::IDS_FIELD);
            let has_chosen = named.holds_chosen() || cells::find(rest, "chosen").is_some();
            rest.retain(|name, value| {
                let is_list = value.is_array() || value.as_str().is_some_and(|text| text.contains('['));
                let is_flag = value.is_boolean() || !has_chosen && cells::boolean(value).is_some();
                !(has_ids && is_list && ids::belongs_to_ids(name) || !is_flag && layout::is_rejected_answer(name))
            });
        }
        labels::refuse_without_ids(rest)?;
        // NeMo's rows name the role that is context, which it is here too.
        rest.retain(|name, value| !(name == "mask" && value == "User"));
        let names = self.options.names();
        let mut said = || {
            let flag = flags::take_flags(rest, names)?.max(verdicts::of(rest, is_answer, names)?);
            flags::refuse_unknown(rest, names).map(|()| flag)
        };
        Ok(said().map_err(|cause| format!("the row {cause}"))? == Flag::Off)
    }
}

impl RowSink for Documents<'_> {
    fn wants(&mut self, column: &str) -> bool {
        if self.options.ignored_fields.iter().any(|name| name == column) {
            return false;
        }
        let is_wanted = match self.options.pairs {
            true => self.knows(column) || preferences::NAMED.reads(column),
            false => Named::by(self.options).is_ok_and(|named| named.reads(column)),
        };
        self.unread.extend((!is_wanted).then(|| column.to_owned()));
        is_wanted
    }

    fn reads(&self, field: &str) -> bool {
        let is_ignored = self.options.ignored_fields.iter().any(|name| name == field);
        !is_ignored && Named::by(self.options).is_ok_and(|named| named.reads(field))
    }

    fn knows(&self, column: &str) -> bool {
        if self.options.pairs {
            return preferences::holds_part(column, self.options);
        }
        Named::by(self.options).is_ok_and(|named| named.holds_document(column))
    }

    fn take(&mut self, row: Row, place: Place) -> Result<()> {
        let documents = self.documents(row, place).map_err(|cause| place.error(self.path, cause))?;
        documents.into_iter().try_for_each(|content| (self.accept)(ReadPiece { content, place, ends_document: true }))
    }
}

/// Whether a field of this name may decide which tokens are trained on.
pub(super) fn picks_targets(name: &str) -> bool {
    flags::may_be_flag(name) || verdicts::may_be_verdict(name) || labels::is_labels_field(name)
}

/// A lone `rejected` that is true or false is a flag, and no answer.
fn refuse_preference(row: &Row, names: &OptionNames) -> Result<(), String> {
    let OptionNames { text_field, completion_field, .. } = names;
    let is_flag = |name: &str| {
        spelling::is(name, "rejected") && cells::find(row, "chosen").is_none() && cells::boolean(&row[name]).is_some()
    };
    let is_answer = |name: &str| cells::has(row, name) && !is_flag(name);
    match row.keys().find(|name| layout::is_rejected_answer(name) && is_answer(name)) {
        Some(name) => Err(format!(
            "the row has `{name}`, so it is a preference between two answers, and neither is trained on as it \
             stands; to learn the preference, add a [dpo] table to the config, or give `prepare` --pairs. To train on the \
             better ones alone, name their field in {completion_field}, or in {text_field} if it holds whole chats"
        )),
        None => Ok(()),
    }
}

/// Whether a row's turns or segments mark some answer, or a part of one, as context.
fn keeps_text_out(row: &Row, layout: Layout, options: &ReadOptions) -> bool {
    match layout {
        Layout::Chat(layout @ ChatLayout::Messages(_)) => {
            let chat = chats::take_chat(&mut row.clone(), layout, options);
            chat.is_ok_and(|chat| chat.is_some_and(|chat| !chat.trains_every_answer()))
        }
        _ => matches!(layout, Layout::Segments),
    }
}
