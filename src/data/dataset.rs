//! A config's `[data]` table as rows to train on and sets to evaluate on.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::files::{self, Purpose};
use super::lengths::{Fit, Lengths};
use super::rows::{Rows, Truncation};
use super::tasks::TaskRows;
use super::{Corpus, Fingerprint, HeldOutData, Mixture, Reading, Source, TaskExamples, Tokenizer};
use crate::console::{Quiet, counted, grouped, note, warning};
use crate::data::config::{DataConfig, DataSource, HeldOut, Packing, Validation};
use crate::error::{Result, bad_input};

pub(crate) struct Dataset {
    pub train: Arc<Mixture>,
    pub valid: Vec<ValidationSet>,
    /// Whether the rows, those of validation too, are the same with the usual `data.seq_len` spelt out.
    pub has_usual_rows: bool,
    /// Whether some chat of the training data has targets past the end of its row.
    pub cuts_chats: bool,
    /// Whether `data.packing` bears on the rows.
    pub packs_chats: bool,
    /// The inputs of the longest document, or pair, that a pass of validation takes. Tasks are not counted.
    pub longest_valid_row: usize,
    pub(super) training_files: Vec<TrainingFiles>,
}

/// The files that a source's patterns gave.
pub(super) struct TrainingFiles {
    pub source: DataSource,
    pub read: Vec<PathBuf>,
    /// Those left out because `data.valid` has them.
    pub validated: Vec<PathBuf>,
}

/// What a run and its model ask of the data.
#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct DataShape {
    /// Every id must be below it.
    pub vocab_size: usize,
    pub train: Lengths,
    pub valid: Lengths,
    pub packing: Packing,
}

const LENGTH_KEY: &str = "`data.seq_len`";

pub(crate) struct ValidationSet {
    /// `None` for a config's only, unnamed set.
    pub name: Option<String>,
    pub data: HeldOutData,
}

impl Dataset {
    /// Of the training and the validation tokens, without a pass over them. Sweeps store it, so it must stay as it is.
    pub(crate) fn checksum(&self) -> u32 {
        let of_set = |data: &HeldOutData| (data.input_count(), data.corpus().map(|corpus| Fingerprint::of(&[corpus])));
        let valid = Vec::from_iter(self.valid.iter().map(|set| of_set(&set.data)));
        let parts = serde_json::json!([self.train.fingerprint(), self.train.source_fingerprints(), valid]);
        crc32fast::hash(parts.to_string().as_bytes())
    }

    /// Of training and validation, with `None` for each task.
    fn corpora(&self) -> impl Iterator<Item = Option<&Corpus>> {
        let training = self.train.sources().iter().map(|source| source.files().map(Rows::corpus));
        training.chain(self.valid.iter().map(|set| set.data.corpus()))
    }

    /// `None` if there is a task, which may draw any id.
    pub(crate) fn largest_id(&self) -> Option<u32> {
        self.corpora().try_fold(0, |largest, corpus| Some(corpus?.largest_id().max(largest)))
    }

    /// Whether some of its ids came from the tokenizer.
    pub(crate) fn has_text(&self) -> bool {
        self.corpora().flatten().any(Corpus::has_text)
    }

    pub(crate) fn load(config: &DataConfig, tokenizer: &Tokenizer, shape: DataShape) -> Result<Self> {
        let vocab_size = shape.vocab_size;
        let sources = config.sources();
        if sources.is_empty() {
            return Err(bad_input!("`data.train` is missing: name the files to train on"));
        }
        let reading = Reading { tokenizer, options: &config.options, vocab_size };
        let mut weighted = Vec::new();
        let mut held_out = Corpus::default();
        let mut training_files = Vec::new();
        let mut has_usual_rows = true;
        let mut cuts_chats = false;
        let mut packs_chats = false;
        let names_no_validation = config.valid.is_none() && config.valid_fraction.is_none();
        let purpose = if names_no_validation { Purpose::TrainingAndValidation } else { Purpose::Training };
        for source in &sources {
            if let Some(task) = &source.task {
                weighted.push((Source::Task(TaskRows::new(task, config, vocab_size)?), source.weight));
                continue;
            }
            let reading = Reading { options: &source.options, ..reading };
            let found = files::find(&source.path, reading.options, purpose)?;
            let files = TrainingFiles::new(source, found.files, config);
            let mut corpus = Corpus::read(&files.read, reading)?;
            training_files.push(files);
            if !found.validation.is_empty() {
                held_out.extend(Corpus::read(&found.validation, reading)?);
            }
            if let (count @ 1.., false) = (corpus.documents_without_target(), corpus.has_pairs()) {
                let chats = if corpus.has_masks() { ", or chats without an answer" } else { "" };
                warning!("{} are empty or one token long{chats}, and so hold no target", of_all(count, &corpus));
            }
            if let Some(fraction) = config.valid_fraction {
                held_out.extend(hold_out(&mut corpus, fraction)?);
            }
            if corpus.has_pairs() {
                has_usual_rows &= Fit::of(&corpus, shape.train)?.is_same_at(config.seq_len(), shape.train);
                weighted.push((Source::Files(Rows::of_pairs(corpus, shape.train, "training")?), source.weight));
                continue;
            }
            // Plain text needs no pass over its documents, of which there may be billions.
            if corpus.has_masks() {
                let fit = Fit::of(&corpus, shape.train)?;
                fit.report("training", shape.train, LENGTH_KEY)?;
                has_usual_rows &= fit.is_same_at(config.seq_len(), shape.train);
                cuts_chats |= fit.dropped_targets > 0;
                packs_chats |= config.pack;
            }
            weighted.push((Source::Files(rows_of(corpus, config.pack, shape)?), source.weight));
        }

        let valid = match (&config.valid, config.valid_fraction) {
            (None, None) if held_out.document_count() == 0 => Vec::new(),
            (Some(Validation::Files(patterns)), _) => vec![ValidationSet::of_files(None, patterns, reading)?],
            (Some(Validation::Named(sets)), _) => named_sets(sets, reading)?,
            (None, Some(_)) if sources.iter().all(|source| source.task.is_some()) => {
                return Err(bad_input!("a task has no end for `data.valid_fraction`; name a task in `data.valid`"));
            }
            (None, Some(fraction)) if !held_out.has_target()? => {
                return Err(bad_input!("`data.valid_fraction` = {fraction} leaves no target for validation"));
            }
            (None, _) => vec![ValidationSet { name: None, data: HeldOutData::Files(held_out) }],
        };
        let valid: Vec<_> = valid.into_iter().map(|set| set.in_pairs(shape.valid)).collect::<Result<_>>()?;
        let mut longest_valid_row = 0;
        for corpus in valid.iter().filter_map(|set| set.data.corpus()) {
            let fit = Fit::of(corpus, shape.valid)?;
            let longest = fit.longest_text.min(shape.valid.text).max(fit.longest_kept_chat);
            longest_valid_row = longest_valid_row.max(if corpus.has_pairs() { 2 * longest } else { longest });
            if !corpus.has_pairs() {
                fit.report("validation", shape.valid, LENGTH_KEY)?;
            }
            has_usual_rows &= fit.is_same_at(config.seq_len(), shape.valid);
            if let Some(path) = weighted
                .iter()
                .find_map(|(rows, _)| rows.files()?.corpus().origins.intersection(&corpus.origins).next())
            {
                warning!("{} is both training and validation data, so the validation loss is too low", path.display());
            }
        }
        super::cache::trim_cache()?;
        let train = Arc::new(Mixture::new(weighted));
        Ok(Self { train, valid, has_usual_rows, cuts_chats, packs_chats, longest_valid_row, training_files })
    }
}

impl TrainingFiles {
    /// A validation file that only a folder or a glob brings into `source` is left out of it, unless nothing else is
    /// there. Whoever names the file itself twice means it.
    fn new(source: &DataSource, found: Vec<PathBuf>, config: &DataConfig) -> Self {
        let validation_files = local_validation_files(config);
        let is_validated = |path: &PathBuf| {
            !source.path.contains(path) && path.canonicalize().is_ok_and(|path| validation_files.contains(&path))
        };
        let (mut validated, mut read): (Vec<_>, Vec<_>) = found.into_iter().partition(is_validated);
        if read.is_empty() {
            std::mem::swap(&mut read, &mut validated);
        }
        if let Some(first) = validated.first() {
            let count = counted(validated.len(), "such file");
            note!("{} is both training and validation data; training leaves out {count}", first.display());
        }
        Self { source: source.clone(), read, validated }
    }
}

/// With links resolved. What is wrong with them is said when they are read, after the training data.
fn local_validation_files(config: &DataConfig) -> HashSet<PathBuf> {
    let patterns = match &config.valid {
        None => Vec::new(),
        Some(Validation::Files(patterns)) => patterns.clone(),
        Some(Validation::Named(sets)) => {
            let of_files =
                |(_, set): &(String, HeldOut)| if let HeldOut::Files(own) = set { own.clone() } else { Vec::new() };
            sets.iter().flat_map(of_files).collect()
        }
    };
    let _quiet = Quiet::new();
    // A data set on the hub has no absolute path.
    let local = patterns.into_iter().filter(|pattern| pattern.is_absolute());
    let found = local.filter_map(|pattern| files::find(&[pattern], &config.options, Purpose::Validation).ok());
    found.flat_map(|found| found.files).filter_map(|path| path.canonicalize().ok()).collect()
}

impl ValidationSet {
    /// With a row for each pair, if it holds pairs.
    fn in_pairs(self, lengths: Lengths) -> Result<Self> {
        let data = match self.data {
            HeldOutData::Files(corpus) if corpus.has_pairs() => {
                HeldOutData::Pairs(Rows::of_pairs(corpus, lengths, "validation")?)
            }
            other => other,
        };
        Ok(Self { data, ..self })
    }

    fn of_files(name: Option<&String>, patterns: &[PathBuf], reading: Reading<'_>) -> Result<Self> {
        let found = files::find(patterns, reading.options, Purpose::Validation)?;
        Ok(Self { name: name.cloned(), data: HeldOutData::Files(Corpus::read(&found.files, reading)?) })
    }
}

fn named_sets(named: &[(String, HeldOut)], reading: Reading<'_>) -> Result<Vec<ValidationSet>> {
    let mut sets = Vec::new();
    for (name, held_out) in named {
        match held_out {
            HeldOut::Files(patterns) => sets.push(ValidationSet::of_files(Some(name), patterns, reading)?),
            HeldOut::Task(task) => {
                let of_size = |(name, examples)| ValidationSet { name: Some(name), data: HeldOutData::Task(examples) };
                sets.extend(TaskExamples::sets(name, task, reading.vocab_size)?.into_iter().map(of_size));
            }
        }
    }
    Ok(sets)
}

fn hold_out(corpus: &mut Corpus, fraction: f64) -> Result<Corpus> {
    let tokens = corpus.token_count();
    let wanted = (tokens as f64 * fraction).round() as usize;
    let held_out = corpus.split_off(if corpus.has_pairs() { corpus.tokens_of_last_pairs(wanted)? } else { wanted })?;
    if !corpus.has_target()? {
        return Err(bad_input!("`data.valid_fraction` = {fraction} of {tokens} tokens leaves no target for training"));
    }
    Ok(held_out)
}

fn rows_of(corpus: Corpus, pack: bool, shape: DataShape) -> Result<Rows> {
    let lengths = shape.train;
    let seq_len = lengths.text;
    let rows = match pack {
        true if corpus.has_masks() => Rows::packed_with_chats(corpus, lengths, shape.packing)?,
        true => Rows::packed(corpus, seq_len),
        false => Rows::truncated(corpus, lengths)?,
    };
    if rows.len() == 0 {
        return Err(bad_input!("the training data holds no target"));
    }
    let Truncation { documents, dropped_targets, all_targets } = rows.truncation;
    if documents > 0 {
        warning!(
            "{} are longer than `data.seq_len` = {seq_len} and are truncated, which drops {} of {} targets; \
             `data.pack` = true keeps them",
            of_all(documents, rows.corpus()),
            grouped(dropped_targets),
            grouped(all_targets)
        );
    }
    Ok(rows)
}

fn of_all(count: usize, corpus: &Corpus) -> String {
    format!("{} of {} documents", grouped(count), grouped(corpus.document_count()))
}
