//! The keys of `[data]`. No data file is opened here.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::civil::Date;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_inline_default::serde_inline_default;

use super::option_names::{FLAGS, KEYS, OptionNames};
use super::tasks::config::{MAX_SEQ_LEN, Task, TaskSet};
use crate::config::schema::{below_one, data_paths, date, path, path_or_hub_id, positive};
use crate::config::{Field, pairs_as_table};
use crate::error::Result;

/// The rows of a run whose config leaves `seq_len` out, but for its longer chats.
pub(crate) const USUAL_SEQ_LEN: usize = 512;
const SMALL_STEP_TOKENS: usize = 2048;

#[serde_inline_default]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct DataConfig {
    /// A file, a folder, a glob, a data set on the hub, or a list of them. Or a [mixture](data.md#mixtures): up to 1,024
    /// tables with `path` and `weight`. Or a [task](tasks.md). Default: required to train.
    #[schemars(default, with = "TrainingData")]
    pub train: Option<TrainingData>,
    /// Files or a task, as for `train`, or a table of named sets: `{ wiki = "wiki.jsonl", code = "code/*.txt" }`.
    #[serde(skip_deserializing)]
    #[schemars(!skip_deserializing, with = "Option<ValidationKeys>")]
    pub valid: Option<Validation>,
    /// Instead of `valid`: this share of the training tokens, from their end.
    #[schemars(range(min = 0), transform = below_one)]
    pub valid_fraction: Option<f64>,
    #[serde(flatten)]
    pub options: ReadOptions,
    /// `"bytes"`, a `tokenizer.json`, its folder, or a [hub id](transformers.md#the-hub). Default: that of `from`, else
    /// `"bytes"`.
    #[schemars(default, with = "TokenizerChoice", transform = path_or_hub_id)]
    pub tokenizer: Option<TokenizerChoice>,
    /// The text of the token that ends a document. Default: from the tokenizer's files.
    pub end_token: Option<String>,
    #[serde(flatten)]
    pub chat: ChatOptions,
    /// Inputs in a row, or in each side of a pair. Default: 512, or [a whole chat](chats.md#long-chats).
    #[schemars(default, with = "usize", range(min = 1, max = MAX_SEQ_LEN))]
    pub seq_len: Option<usize>,
    /// false puts one document in each row.
    #[serde_inline_default(true)]
    pub pack: bool,
    /// Which [chats share a row](chats.md#packing). Default: `"best_fit"` for shuffled steps of under 2,048 tokens, else `"in_order"`.
    #[schemars(default, with = "Packing")]
    pub packing: Option<Packing>,
    /// A new order of rows in each epoch.
    #[serde_inline_default(true)]
    pub shuffle: bool,
}

/// How chats are packed into rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Packing {
    BestFit,
    InOrder,
}

/// Its paths and globs are absolute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum TrainingData {
    Mixture(#[schemars(length(min = 1, max = 1024))] Vec<DataSource>),
    Files(#[schemars(transform = data_paths)] Vec<PathBuf>),
}

/// Files or a task.
#[serde_inline_default]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct DataSource {
    /// A file, a folder, a glob, a data set on the hub, or a list of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = data_paths)]
    pub path: Vec<PathBuf>,
    #[serde(flatten)]
    pub task: Option<Task>,
    /// Its share of the rows is this over the sum of all weights. Default: required for files, and 1 for a task.
    #[serde_inline_default(1.0)]
    #[schemars(transform = positive)]
    pub weight: f64,
    #[serde(flatten)]
    pub options: ReadOptions,
}

// Where the documents of a file are. A source of a mixture takes those that it leaves out from `[data]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ReadOptions {
    /// The field or column that holds a row's text or messages. Without it, the row's fields [decide](data.md).
    pub text_field: Option<String>,
    /// The id that ends a document in a file of token ids. Without it, each such file is one document.
    #[schemars(range(max = u32::MAX))]
    pub separator_id: Option<u32>,
    /// The field or column that holds a row's prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_field: Option<String>,
    /// The field or column that holds the answer to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_field: Option<String>,
    /// Fields of rows and turns that are not read, such as a `weight` that is [no flag](chats.md#masks-flags-and-weights).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_fields: Vec<String>,
    /// The width of the ids in a `.bin` file without a header or an index: 16 or 32. Default: 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = [16, 32]))]
    pub token_bits: Option<u32>,
    /// The subset to take from a data set that has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subset: Option<String>,
    /// The split of a data set to train on. Default: its training split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
    /// Each row is a preference between two answers. No key sets it: `[dpo]` does.
    #[serde(skip)]
    pub pairs: bool,
    /// They were given as a command's flags, and so messages name those.
    #[serde(skip)]
    pub are_flags: bool,
}

impl ReadOptions {
    pub(crate) fn names(&self) -> &'static OptionNames {
        if self.are_flags { &FLAGS } else { &KEYS }
    }
}

// How chats become text.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ChatOptions {
    /// A Jinja file that renders [chats](chats.md#templates). Default: the tokenizer's, else a plain one.
    #[schemars(transform = path)]
    pub chat_template: Option<PathBuf>,
    /// What a template's `strftime_now` takes for today, as `"2026-01-31"`. Default: the run's first day.
    #[schemars(with = "Option<String>", transform = date)]
    pub chat_date: Option<Date>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Validation {
    Files(Vec<PathBuf>),
    #[serde(serialize_with = "pairs_as_table")]
    Named(Vec<(String, HeldOut)>),
}

/// `data.valid` as a file has it. A set of files may be named `task` too: only a task's own word makes a task.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum ValidationKeys {
    One(HeldOut),
    Named(BTreeMap<String, HeldOut>),
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(crate) enum HeldOut {
    Files(#[schemars(transform = data_paths)] Vec<PathBuf>),
    Task(TaskSet),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum TokenizerChoice {
    #[serde(rename = "bytes")]
    Bytes,
    /// A `tokenizer.json`, its folder, or a hub id.
    #[serde(untagged)]
    File(PathBuf),
}

impl DataConfig {
    /// Fills in the defaults that depend on other keys, and checks the keys against each other.
    pub(crate) fn resolve(&mut self, table: &Field<'_>) -> Result<()> {
        if table.latest_of(&["valid", "valid_fraction"])? == Some("valid") {
            self.valid = Validation::read(&table.at("valid"))?;
            self.valid_fraction = None;
        }
        self.valid_fraction.take_if(|fraction| *fraction == 0.0);
        if let Some(TrainingData::Mixture(sources)) = &mut self.train {
            for (source, own_table) in sources.iter_mut().zip(table.at("train").items()) {
                source.resolve(&own_table, &self.options)?;
            }
        }
        Ok(())
    }

    /// Has every source and validation set read as preference pairs. Call it after [`Self::resolve`].
    pub(crate) fn expect_pairs(&mut self, table: &Field<'_>) -> Result<()> {
        const NO_PAIRS: &str =
            "has a task, which has no pairs for [dpo]; name files whose rows have `chosen` and `rejected`";
        if !self.tasks().is_empty() {
            return Err(table.at("train").error(NO_PAIRS));
        }
        if let Some(Validation::Named(sets)) = &self.valid
            && sets.iter().any(|(_, set)| matches!(set, HeldOut::Task(_)))
        {
            return Err(table.at("valid").error(NO_PAIRS));
        }
        self.options.pairs = true;
        if let Some(TrainingData::Mixture(sources)) = &mut self.train {
            sources.iter_mut().for_each(|source| source.options.pairs = true);
        }
        Ok(())
    }

    pub(crate) fn seq_len(&self) -> usize {
        self.seq_len.unwrap_or(USUAL_SEQ_LEN)
    }

    /// Fuller rows save time only where a step takes as long however full it is. Elsewhere they would just leave a short
    /// tune fewer steps to learn in. And whoever turns `shuffle` off asks for the order of the files.
    pub(crate) fn default_packing(&self, batch_size: usize) -> Packing {
        let is_small = batch_size.saturating_mul(self.seq_len()) < SMALL_STEP_TOKENS;
        if is_small && self.shuffle { Packing::BestFit } else { Packing::InOrder }
    }

    /// The inputs of a full row. Each side of a pair may have `seq_len`.
    pub(crate) fn row_len(&self) -> usize {
        self.seq_len() * if self.options.pairs { 2 } else { 1 }
    }

    /// The synthetic tasks among the sources.
    pub(crate) fn tasks(&self) -> Vec<Task> {
        self.sources().into_iter().filter_map(|source| source.task).collect()
    }

    /// Plain files count as one source.
    pub(crate) fn sources(&self) -> Vec<DataSource> {
        match self.train.clone() {
            None => Vec::new(),
            Some(TrainingData::Files(path)) => {
                vec![DataSource { path, task: None, weight: 1.0, options: self.options.clone() }]
            }
            Some(TrainingData::Mixture(sources)) => sources,
        }
    }
}

impl DataSource {
    fn resolve(&mut self, table: &Field<'_>, inherited: &ReadOptions) -> Result<()> {
        if let Some(task) = &mut self.task {
            if !self.path.is_empty() || self.options != ReadOptions::default() {
                return Err(table.error("is a task, which reads no files and takes no key for reading them"));
            }
            return task.resolve(table, false);
        }
        table.require("path")?;
        table.require("weight")?;
        // A source that names its fields in one way takes none that are named in the other.
        let mut inherited = inherited.clone();
        if self.options.text_field.is_some() {
            inherited.prompt_field = None;
            inherited.completion_field = None;
        } else if self.options.prompt_field.is_some() || self.options.completion_field.is_some() {
            inherited.text_field = None;
        }
        // Through JSON, so that a new key is inherited without being named here.
        let mut options = serde_json::json!(inherited);
        let own = serde_json::json!(self.options);
        for (key, value) in own.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            options[key] = value.clone();
        }
        self.options = serde_json::from_value(options).map_err(|cause| table.error(cause))?;
        Ok(())
    }
}

impl Validation {
    fn read(field: &Field<'_>) -> Result<Option<Self>> {
        let resolved = |mut set: HeldOut, table: &Field<'_>| match &mut set {
            HeldOut::Task(own) => own.task.resolve(table, true).map(|()| set),
            HeldOut::Files(_) => Ok(set),
        };
        let sets = match field.read()? {
            None => return Ok(None),
            Some(ValidationKeys::One(HeldOut::Files(paths))) => return Ok(Some(Self::Files(paths))),
            Some(ValidationKeys::One(HeldOut::Task(set))) => {
                vec![(set.task.kind().to_string(), resolved(HeldOut::Task(set), field)?)]
            }
            Some(ValidationKeys::Named(sets)) if sets.is_empty() => return Err(field.error("names no validation set")),
            Some(ValidationKeys::Named(sets)) => {
                let in_order =
                    |(name, table): (&str, Field<'_>)| Ok((name.to_owned(), resolved(sets[name].clone(), &table)?));
                field.entries().into_iter().map(in_order).collect::<Result<_>>()?
            }
        };
        Ok(Some(Self::Named(sets)))
    }
}
