//! Judges the answers that the model in training generates, with the rows shared among the ranks.

use std::ops::ControlFlow;
use std::path::PathBuf;

use serde::Serialize;

use super::config::RunConfig;
use super::ranks::Ranks;
use crate::checkpoint::ModelDescription;
use crate::data::config::{HeldOut, Validation};
use crate::data::{Prompting, Purpose, Reading, find_files, read_prompts};
use crate::error::{Result, bad_input};
use crate::generation::{Exam, Judge, Sampling, Tally};
use crate::model::Model;

pub(super) struct AnswerValidation {
    exam: Exam,
    description: ModelDescription,
    batch: usize,
}

/// A part of an evaluation's row.
#[derive(Serialize)]
pub(super) struct AnswerRow {
    pub answer_accuracy: f64,
    /// The ends of its 95% confidence interval.
    pub answer_accuracy_low: f64,
    pub answer_accuracy_high: f64,
    /// Those that reached `answers.max_tokens`.
    pub answers_cut_off: usize,
}

impl AnswerValidation {
    /// `None` without an `[answers]` table.
    pub(super) fn load(config: &RunConfig, description: &ModelDescription) -> Result<Option<Self>> {
        let Some(answers) = &config.answers else { return Ok(None) };
        let judge =
            Judge::new(answers.kind, answers.pattern.as_deref()).map_err(|cause| bad_input!("[answers]: {cause}"))?;
        if answers.stop.iter().any(String::is_empty) {
            return Err(bad_input!("`answers.stop` holds an empty text"));
        }
        let options = &config.data.options;
        let patterns = patterns_of(config.data.valid.as_ref(), answers.set.as_deref())?;
        let reading = Reading { tokenizer: &description.tokenizer, options, vocab_size: description.spec.vocab_size };
        let prompts = read_prompts(
            &find_files(patterns, options, Purpose::Validation)?.files,
            reading,
            Prompting { limit: answers.limit, system: None },
        )?;
        let sampling = Sampling::default().max_tokens(answers.max_tokens).batch(answers.batch);
        let sampling = answers.stop.iter().fold(sampling, Sampling::stop);
        let exam = Exam::new(prompts, judge, sampling, config.data.options.names())?;
        Ok(Some(Self { exam, description: description.clone(), batch: answers.batch }))
    }

    /// `None` at a signal.
    pub(super) fn run(&self, model: &Model, ranks: &Ranks) -> Result<Option<AnswerRow>> {
        let group = &ranks.group;
        let generator = self.exam.generator(model, &self.description)?;
        let numbers = Vec::from_iter(0..self.exam.prompts.len());
        // Several ranks learn of each other's signals only between rounds.
        let round = if group.size == 1 { numbers.len() } else { 2 * self.batch * group.size };
        let mut total = Tally::default();
        for round in numbers.chunks(round) {
            let own = Vec::from_iter(round.iter().copied().skip(group.rank).step_by(group.size));
            let watch =
                &mut |_: &Tally, _| ranks.signal().map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()));
            let own = group.without_timeout(|| self.exam.run(&generator, &own, &mut |_| {}, watch));
            let own = ranks.agree_on_read(own)??.unwrap_or_default();
            let [right, cut_off] = ranks.all_reduce([own.right as f64, own.cut_off as f64])?;
            if ranks.signal().is_some() {
                return Ok(None);
            }
            total.right += right as usize;
            total.cut_off += cut_off as usize;
        }
        let total = Tally { rows: numbers.len(), answers: numbers.len(), ..total };
        let [low, high] = total.interval();
        Ok(Some(AnswerRow {
            answer_accuracy: total.accuracy(),
            answer_accuracy_low: low,
            answer_accuracy_high: high,
            answers_cut_off: total.cut_off,
        }))
    }
}

/// The files of `data.valid`, or of its set named `wanted`.
fn patterns_of<'a>(valid: Option<&'a Validation>, wanted: Option<&str>) -> Result<&'a [PathBuf]> {
    let of_files = |(name, set): &'a (String, HeldOut)| match set {
        HeldOut::Files(patterns) => Some((Some(name.as_str()), patterns)),
        HeldOut::Task(_) => None,
    };
    let sets = match valid {
        None => Vec::new(),
        Some(Validation::Files(patterns)) => vec![(None, patterns)],
        Some(Validation::Named(sets)) => sets.iter().filter_map(of_files).collect(),
    };
    match Vec::from_iter(sets.iter().filter(|(name, _)| wanted.is_none() || *name == wanted))[..] {
        [(_, patterns)] => Ok(patterns),
        _ if sets.is_empty() => Err(bad_input!("[answers] judges the rows of `data.valid`, which names no files")),
        _ => {
            let names = Vec::from_iter(sets.iter().filter_map(|(name, _)| *name));
            Err(bad_input!("`answers.set` must be one of the named sets of files in `data.valid`, which are {names:?}"))
        }
    }
}
