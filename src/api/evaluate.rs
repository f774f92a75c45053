//! Scoring a [`Model`] on data files and on synthetic tasks.

use std::path::Path;

use super::evaluation::Scores;
use super::model::parse_word;
use super::{Evaluation, Model};
use crate::data::config::ReadOptions;
use crate::data::tasks::config::{DEFAULT_EXAMPLES, MAX_EXAMPLES, MAX_SEQ_LEN, Sizes, Task, TaskKind, TaskSet};
use crate::data::{Corpus, Lengths, Purpose, Reading, find_files, read_questions};
use crate::error::{Result, bad_input};
use crate::train::evaluate::{DocumentOptions, score_documents, score_questions, score_task};

/// The flags of `train-hybrid eval --data`.
#[derive(Clone, Debug, Default)]
pub struct EvalOptions {
    seq_len: Option<usize>,
    per_token: bool,
    by_position: bool,
    pub(super) read: ReadOptions,
}

impl EvalOptions {
    /// Splits longer text into pieces of this many inputs, and scores only that many of a longer chat.
    ///
    /// By default a chat that fits the model's context is whole. Text is split at the length that the model was first
    /// trained with, or for a transformers model at its context or 4,096. A tuned model has its base's defaults.
    pub fn seq_len(self, seq_len: usize) -> Self {
        Self { seq_len: Some(seq_len), ..self }
    }

    /// Keeps [`Evaluation::token_losses`], or [`Evaluation::choice_losses`]. Default: no.
    pub fn per_token(self, per_token: bool) -> Self {
        Self { per_token, ..self }
    }

    /// Keeps [`Evaluation::position_losses`], which only documents have. Default: no.
    pub fn by_position(self, by_position: bool) -> Self {
        Self { by_position, ..self }
    }

    pub(crate) fn reading(self, read: ReadOptions) -> Self {
        Self { read, ..self }
    }

    /// The field or column that holds a row's text. Default: `input_ids`, or else `text`.
    pub fn text_field(self, name: impl ToString) -> Self {
        Self { read: ReadOptions { text_field: Some(name.to_string()), ..self.read }, ..self }
    }

    /// The field or column that holds a row's prompt. Default: `prompt`.
    pub fn prompt_field(self, name: impl ToString) -> Self {
        Self { read: ReadOptions { prompt_field: Some(name.to_string()), ..self.read }, ..self }
    }

    /// The field or column that holds the answer to it. Default: `completion`.
    pub fn completion_field(self, name: impl ToString) -> Self {
        Self { read: ReadOptions { completion_field: Some(name.to_string()), ..self.read }, ..self }
    }

    /// Fields of rows and turns that are not read, such as a `weight` that has nothing to do with the loss.
    pub fn ignored_fields(self, names: impl IntoIterator<Item = impl ToString>) -> Self {
        let ignored_fields = names.into_iter().map(|name| name.to_string()).collect();
        Self { read: ReadOptions { ignored_fields, ..self.read }, ..self }
    }

    /// The id that ends a document in llm.c and nanoGPT shards. Default: each shard is one document.
    pub fn separator_id(self, id: u32) -> Self {
        Self { read: ReadOptions { separator_id: Some(id), ..self.read }, ..self }
    }

    /// The width of the ids in a token file without a header: 16 or 32. Default: 16.
    pub fn token_bits(self, bits: u32) -> Self {
        Self { read: ReadOptions { token_bits: Some(bits), ..self.read }, ..self }
    }

    /// The subset of a folder or a hub data set. Default: the one that its card names as such.
    pub fn subset(self, name: impl Into<String>) -> Self {
        Self { read: ReadOptions { subset: Some(name.into()), ..self.read }, ..self }
    }

    /// The split of a folder or a hub data set. Default: its validation split, or else its test split.
    pub fn split(self, name: impl Into<String>) -> Self {
        Self { read: ReadOptions { split: Some(name.into()), ..self.read }, ..self }
    }
}

/// The flags of `train-hybrid eval --task`.
#[derive(Clone, Debug, Default)]
pub struct TaskOptions {
    needles: Option<usize>,
    examples: Option<usize>,
    seed: u64,
}

impl TaskOptions {
    /// The needles in each haystack. Other tasks refuse it. Default: 1.
    pub fn needles(self, needles: usize) -> Self {
        Self { needles: Some(needles), ..self }
    }

    /// The examples of each size. Default: 256.
    pub fn examples(self, examples: usize) -> Self {
        Self { examples: Some(examples), ..self }
    }

    /// Picks the examples. Default: 0, as in `data.valid`.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    fn set(&self, kind: TaskKind, sizes: &[usize]) -> Result<TaskSet> {
        let key = kind.size_key();
        if sizes.is_empty() {
            return Err(bad_input!("the {kind} task needs at least one size: its `{key}`"));
        }
        let sizes = Sizes::List(sizes.iter().map(|&size| count(key, size, MAX_SEQ_LEN)).collect::<Result<_>>()?);
        let task = match (kind, self.needles) {
            (TaskKind::Recall, None) => Task::Recall { pairs: sizes },
            (TaskKind::Parity, None) => Task::Parity { length: sizes, every_position: false },
            (TaskKind::Needle, needles) => {
                Task::Needle { length: sizes, needles: count("needles", needles.unwrap_or(1), MAX_SEQ_LEN)? }
            }
            (_, Some(_)) => return Err(bad_input!("the {kind} task has no needles")),
        };
        let examples = count("examples", self.examples.unwrap_or(DEFAULT_EXAMPLES), MAX_EXAMPLES)?;
        Ok(TaskSet { task, examples, seed: self.seed })
    }
}

fn count(name: &str, value: usize, most: usize) -> Result<usize> {
    if (1..=most).contains(&value) {
        Ok(value)
    } else {
        Err(bad_input!("`{name}` must be from 1 to {most}, not {value}"))
    }
}

impl Model {
    /// Scores files, folders or globs of documents, or of multiple-choice rows.
    ///
    /// ```
    /// # use train_hybrid::{Config, EvalOptions, Model};
    /// # let model = Model::new(&Config::load("configs/quickstart.toml")?)?;
    /// # let folder = tempfile::tempdir()?;
    /// # let file = folder.path().join("valid.jsonl");
    /// std::fs::write(&file, r#"{"text": "Once there was"}"#)?;
    /// let evaluation = model.evaluate([&file], &EvalOptions::default().per_token(true))?;
    /// assert_eq!(evaluation.tokens(), 14); // each byte after the first, and the end of the document
    /// assert_eq!(evaluation.token_losses().map(|documents| documents[0].len()), Some(14));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn evaluate(
        &self,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
        options: &EvalOptions,
    ) -> Result<Evaluation> {
        let patterns = Vec::from_iter(files.into_iter().map(|file| file.as_ref().to_owned()));
        if patterns.is_empty() {
            return Err(bad_input!("there is nothing to evaluate on; give at least one data file"));
        }
        let EvalOptions { seq_len, per_token, by_position, ref read } = *options;
        let network = self.network();
        let description = &self.description;
        let given = seq_len.map(|seq_len| count("seq_len", seq_len, MAX_SEQ_LEN)).transpose()?;
        let lengths = given.map_or(description.eval_lengths, Lengths::given);
        let reading =
            Reading { tokenizer: &description.tokenizer, options: read, vocab_size: description.spec.vocab_size };
        let paths = find_files(&patterns, read, Purpose::Evaluation)?.files;
        if let Some(questions) = read_questions(&paths, reading)? {
            if by_position {
                return Err(bad_input!(
                    "the loss by position is for documents, and the data holds multiple-choice rows"
                ));
            }
            return Ok(Evaluation(Scores::Questions(score_questions(network, &questions, lengths, per_token)?)));
        }
        let corpus = Corpus::read(&paths, reading)?;
        crate::data::trim_cache()?;
        let scores = score_documents(network, &corpus, DocumentOptions { lengths, per_token, by_position })?;
        Ok(Evaluation(Scores::Documents(scores)))
    }

    /// Scores `"recall"` with each of `sizes` as its number of pairs, or `"parity"` or `"needle"` with each as its
    /// length. The examples are those that the same task has in `data.valid`.
    ///
    /// ```
    /// # use train_hybrid::{Config, Model, TaskOptions};
    /// # let model = Model::new(&Config::load("configs/quickstart.toml")?)?;
    /// let evaluation = model.evaluate_task("recall", &[4, 16], &TaskOptions::default().examples(8))?;
    /// for (pairs, accuracy) in evaluation.accuracy_by_size().unwrap_or_default() {
    ///     println!("{pairs} pairs: {accuracy:.2}");
    /// }
    /// assert_eq!(evaluation.tokens(), 8 * (4 + 16));
    /// # Ok::<(), train_hybrid::Error>(())
    /// ```
    pub fn evaluate_task(&self, task: &str, sizes: &[usize], options: &TaskOptions) -> Result<Evaluation> {
        let set = options.set(parse_word("task", task)?, sizes)?;
        Ok(Evaluation(Scores::Task(score_task(self.network(), &set)?)))
    }
}
