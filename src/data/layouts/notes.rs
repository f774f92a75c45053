//! Counts the rows of a file that are skipped, or that could be read in two ways, and tells the user once.

use std::collections::BTreeMap;
use std::path::Path;

use crate::console::{counted, grouped, note, warning};
use crate::data::OptionNames;
use crate::data::piece::Place;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remark {
    Empty,
    /// Its own flag keeps it out of training.
    Excluded,
    IdsAndMore,
    TextAndChat,
    UnreadInput,
    /// Beside a layout that has no such field of its own, it may only name the model that answered.
    System,
    /// Reasoning or calls that stand in the row, and not in a message.
    BesideAnswer,
    /// An answer that spells messages or parts.
    Verbatim,
    Classes,
}

/// For each remark, the first row that drew it and the count of all.
#[derive(Default)]
pub(super) struct Notes(BTreeMap<Remark, (Place, u64)>);

impl Notes {
    pub(super) fn add(&mut self, remark: Remark, place: Place) {
        self.0.entry(remark).or_insert((place, 0)).1 += 1;
    }

    pub(super) fn report(self, path: &Path, names: &OptionNames) {
        let OptionNames { text_field, prompt_field, ignored_fields, .. } = names;
        for (remark, (first, rows)) in self.0 {
            let skipped =
                |why: &str| first.error(path, format!("skipped {}, from this one on, {why}", counted(rows, "row")));
            let ambiguous = |fields: &str, outcome: &str| match rows {
                1 => first.error(path, format!("this row has {fields}; {outcome}")),
                _ => first.error(path, format!("{} rows, from this one on, have {fields}; {outcome}", grouped(rows))),
            };
            let used = |field| format!("the `{field}` field is used, and {text_field} can name another");
            match remark {
                Remark::Empty => warning!("{}", skipped("as null or empty")),
                Remark::Excluded => warning!(
                    "{}; {ignored_fields} can name one that says nothing about training",
                    skipped("for a label, flag or weight that keeps it out")
                ),
                Remark::BesideAnswer => {
                    let outcome = "that is not trained on unless it is in the answer's own message";
                    note!("{}", ambiguous("a field of reasoning or tool calls beside a chat", outcome));
                }
                Remark::Verbatim => {
                    let fields = "an answer that is a string with the JSON of messages or of their parts";
                    note!("{}", ambiguous(fields, "that JSON is trained on as it stands"));
                }
                Remark::Classes => {
                    let fields = "labels that are not one for each of the `input_ids`";
                    note!("{}", ambiguous(fields, "they are taken for classes, and do not pick the targets"));
                }
                Remark::IdsAndMore => {
                    note!("{}", ambiguous("both `text` and `input_ids`, or ids and a chat", &used("input_ids")));
                }
                Remark::TextAndChat => note!("{}", ambiguous("`text` and a chat", &used("text"))),
                Remark::System => {
                    let outcome =
                        &format!("it opens a chat that has no system message, unless {ignored_fields} names it");
                    note!("{}", ambiguous("a `system` field", outcome));
                }
                Remark::UnreadInput => {
                    note!("{}", ambiguous("an `input`", &format!("it is read only if no {prompt_field} is set")));
                }
            }
        }
    }
}
