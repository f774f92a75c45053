//! The share of generated answers that are right, with Wilson's 95% interval (Wilson, "Probable Inference, the Law of
//! Succession, and Statistical Inference", 1927).
//!
//! ```text
//! (p + z^2 / 2n +- z sqrt(p (1 - p) / n + z^2 / 4n^2)) / (1 + z^2 / n)        for a share p of n rows, with z = 1.96
//! ```
//!
//! The samples of one row are not independent, so n counts the rows. With several samples the interval errs on the wide side.

use std::ops::ControlFlow;

use super::config::Match;
use super::generator::{Completion, Generator, Observer};
use super::judge::Judge;
use super::reply::StopReason;
use super::settings::Sampling;
use crate::checkpoint::ModelDescription;
use crate::console::{grouped, warning};
use crate::data::{OptionNames, Prompt};
use crate::error::{Result, bad_input};
use crate::model::Model;

/// The 97.5th percentile of the standard normal distribution.
const Z: f64 = 1.959963984540054;

/// Prompts, each with the key that a right answer has.
pub(crate) struct Exam {
    pub prompts: Vec<Prompt>,
    expected: Vec<String>,
    judge: Judge,
    sampling: Sampling,
}

/// One generated answer, judged.
pub(crate) struct Verdict<'a> {
    pub completion: Completion,
    pub prompt: &'a Prompt,
    pub expected: &'a str,
    pub found: Option<String>,
}

impl Verdict<'_> {
    pub(crate) fn is_right(&self) -> bool {
        self.found.as_deref() == Some(self.expected)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub rows: usize,
    pub answers: usize,
    pub right: usize,
    /// The answers that reached their limit of tokens.
    pub cut_off: usize,
}

impl Tally {
    pub(crate) fn add(&mut self, verdict: &Verdict) {
        self.rows += usize::from(verdict.completion.sample == 0);
        self.answers += 1;
        self.right += usize::from(verdict.is_right());
        self.cut_off += usize::from(verdict.completion.stopped_by == StopReason::MaxTokens);
    }

    pub(crate) fn accuracy(&self) -> f64 {
        self.right as f64 / self.answers as f64
    }

    pub(crate) fn interval(&self) -> [f64; 2] {
        let share = self.accuracy();
        let pull = Z * Z / self.rows as f64;
        let spread = (pull * (share * (1.0 - share) + pull / 4.0)).sqrt();
        let [low, high] = [-spread, spread].map(|side| (share + pull / 2.0 + side) / (1.0 + pull));
        [low.clamp(0.0, share), high.clamp(share, 1.0)]
    }
}

impl Exam {
    /// Rows without an answer of their own are left out, with a warning.
    pub(crate) fn new(mut prompts: Vec<Prompt>, judge: Judge, sampling: Sampling, names: &OptionNames) -> Result<Self> {
        if let Some(first) = prompts.iter().find(|prompt| prompt.answer.is_none()).map(|prompt| prompt.source.clone()) {
            let all = prompts.len();
            prompts.retain(|prompt| prompt.answer.is_some());
            if prompts.is_empty() {
                return Err(bad_input!(
                    "{first}: no row has an answer to judge by; that needs a prompt with a completion, or a chat that \
                     ends with the assistant's text. {} can name another field",
                    names.completion_field
                ));
            }
            let skipped = grouped(all - prompts.len());
            warning!(
                "{skipped} of {} rows end with no answer to judge by and are left out, such as {first}",
                grouped(all)
            );
        }
        let key_of = |prompt: &Prompt| {
            let key = judge.expected_key(prompt.answer.as_deref().unwrap_or_default());
            key.map_err(|cause| bad_input!("{}: {cause}", prompt.source))
        };
        let expected = prompts.iter().map(key_of).collect::<Result<_>>()?;
        Ok(Self { prompts, expected, judge, sampling: sampling.for_judging() })
    }

    pub(crate) fn kind(&self) -> Match {
        self.judge.kind()
    }

    pub(crate) fn generator<'a>(&self, model: &'a Model, description: &'a ModelDescription) -> Result<Generator<'a>> {
        Generator::new(model, description, &self.sampling)
    }

    /// Judges the answers to the prompts of these `numbers`, in order. `progressed` is [`Observer::progressed`], and
    /// also gets the tally so far. `None` if it broke.
    pub(crate) fn run(
        &self,
        generator: &Generator,
        numbers: &[usize],
        on_verdict: &mut dyn FnMut(Verdict),
        progressed: &mut dyn FnMut(&Tally, u64) -> ControlFlow<()>,
    ) -> Result<Option<Tally>> {
        let mut judging = Judging { exam: self, tally: Tally::default(), on_verdict, progressed };
        Ok(generator.complete(&self.prompts, numbers, &mut judging)?.then_some(judging.tally))
    }
}

struct Judging<'a> {
    exam: &'a Exam,
    tally: Tally,
    on_verdict: &'a mut dyn FnMut(Verdict),
    progressed: &'a mut dyn FnMut(&Tally, u64) -> ControlFlow<()>,
}

impl Observer for Judging<'_> {
    fn progressed(&mut self, tokens: u64) -> ControlFlow<()> {
        (self.progressed)(&self.tally, tokens)
    }

    fn completed(&mut self, completion: Completion) -> Result<ControlFlow<()>> {
        let prompt = &self.exam.prompts[completion.prompt];
        let found = self.exam.judge.key(&completion.text).map_err(|cause| bad_input!("{}: {cause}", prompt.source))?;
        let verdict = Verdict { expected: &self.exam.expected[completion.prompt], completion, prompt, found };
        self.tally.add(&verdict);
        (self.on_verdict)(verdict);
        Ok(ControlFlow::Continue(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The score method's examples in Newcombe, "Two-sided confidence intervals for the single proportion", 1998.
    #[test]
    fn the_interval_is_wilsons() {
        for (right, rows, expected) in [
            (81, 263, [0.2553, 0.3662]),
            (15, 148, [0.0624, 0.1605]),
            (0, 20, [0.0, 0.1611]),
            (1, 29, [0.0061, 0.1718]),
        ] {
            let interval = Tally { rows, answers: rows, right, cut_off: 0 }.interval();
            assert!(interval.iter().zip(expected).all(|(own, known)| (own - known).abs() < 5e-5), "{interval:?}");
        }
    }
}
