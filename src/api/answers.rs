//! Scoring a [`Model`] by the answers that it generates.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::{Value, json};

use super::model::parse_word;
use super::{EvalOptions, Model};
use crate::data::config::ReadOptions;
use crate::data::{Prompting, require_chats};
use crate::error::{Result, bad_input};
use crate::generation::config::Match;
use crate::generation::{Exam, Judge, Progress, Sampling, Tally, Verdict};
use crate::report::{Table, show_in_evcxr};

/// The flags of `train-hybrid eval --generate`.
#[derive(Clone, Debug, Default)]
pub struct AnswerOptions {
    kind: Option<String>,
    pattern: Option<String>,
    limit: Option<usize>,
    system: Option<String>,
    sampling: Sampling,
    read: ReadOptions,
}

impl AnswerOptions {
    /// What an answer must share with the row's own: `"exact"` (the default) for all its text but the white space around
    /// it, or `"number"` for its last number.
    pub fn matching(self, kind: impl ToString) -> Self {
        Self { kind: Some(kind.to_string()), ..self }
    }

    /// Compares the last match of this regular expression, or that match's first group.
    pub fn pattern(self, pattern: impl ToString) -> Self {
        Self { pattern: Some(pattern.to_string()), ..self }
    }

    /// Reads only this many rows, from the start. Default: all.
    pub fn limit(self, rows: usize) -> Self {
        Self { limit: Some(rows), ..self }
    }

    /// The system message of every chat that has none of its own.
    pub fn system(self, text: impl ToString) -> Self {
        Self { system: Some(text.to_string()), ..self }
    }

    /// What it leaves open is the same for every model: at most 512 tokens, and the likeliest each time, or a temperature
    /// of 0.8 for several samples.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Reads the files with the fields, the subset and the split that `options` name.
    pub fn reading(self, options: &EvalOptions) -> Self {
        Self { read: options.read.clone(), ..self }
    }

    pub(crate) fn judge(&self) -> Result<Judge> {
        Judge::new(self.kind.as_deref().map(|word| parse_word("match", word)).transpose()?, self.pattern.as_deref())
    }
}

/// What [`Model::judge_answers`] found. It prints as `train-hybrid eval --generate` does.
#[derive(Clone)]
pub struct Answers {
    tally: Tally,
    kind: Match,
    wrong: Vec<String>,
}

impl Model {
    /// Generates an answer to each row of files, folders or globs, and compares it with the row's own.
    ///
    /// ```
    /// # use train_hybrid::*;
    /// # let model = Model::new(&Config::load("configs/quickstart.toml")?)?;
    /// # let folder = tempfile::tempdir()?;
    /// # let file = folder.path().join("sums.jsonl");
    /// std::fs::write(&file, r#"{"prompt": "617 + 617?", "completion": "That makes 1,234."}"#)?;
    /// let options = AnswerOptions::default().matching("number").sampling(Sampling::default().max_tokens(3));
    /// let answers = model.judge_answers([&file], &options)?;
    /// assert_eq!((answers.rows(), answers.accuracy()), (1, 0.0));
    /// assert!(answers.wrong()[0].contains(r#""expected":"1234""#));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn judge_answers(
        &self,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
        options: &AnswerOptions,
    ) -> Result<Answers> {
        let patterns = Vec::from_iter(files.into_iter().map(|file| file.as_ref().to_owned()));
        if patterns.is_empty() || options.limit == Some(0) {
            return Err(bad_input!("there is nothing to evaluate on; give at least one data file, and one row"));
        }
        let judge = options.judge()?;
        let system = options.system.as_deref();
        let prompts = self.read_prompts(&patterns, &options.read, Prompting { limit: options.limit, system })?;
        system.map_or(Ok(()), |_| require_chats(&prompts))?;
        let exam = Exam::new(prompts, judge, options.sampling.clone(), options.read.names())?;
        let generator = exam.generator(self.network(), &self.description)?;
        let mut progress = Progress::new(exam.prompts.len() * generator.samples());
        let mut wrong = Vec::new();
        let tally = exam.run(
            &generator,
            &Vec::from_iter(0..exam.prompts.len()),
            &mut |verdict| wrong.extend((!verdict.is_right()).then(|| line_of(&verdict).to_string())),
            &mut |tally, tokens| {
                progress.show(tally.answers, tokens);
                ControlFlow::Continue(())
            },
        )?;
        Ok(Answers { tally: tally.unwrap_or_default(), kind: exam.kind(), wrong })
    }
}

fn line_of(Verdict { completion, prompt, expected, found }: &Verdict) -> Value {
    json!({
        "source": prompt.source,
        "sample": completion.sample,
        "expected": expected,
        "found": found,
        "stopped_by": completion.stopped_by,
        "prompt": prompt.to_json(),
        "answer": prompt.answer,
        "generated": completion.text,
    })
}

impl Answers {
    /// The rows that were asked.
    pub fn rows(&self) -> usize {
        self.tally.rows
    }

    /// The share of all generated answers that are right.
    pub fn accuracy(&self) -> f64 {
        self.tally.accuracy()
    }

    /// The ends of the accuracy's 95% confidence interval, by Wilson's method.
    pub fn interval(&self) -> [f64; 2] {
        self.tally.interval()
    }

    /// The answers that reached their limit of tokens. They are judged as they stand.
    pub fn cut_off(&self) -> usize {
        self.tally.cut_off
    }

    /// A JSON object for each wrong answer, as `eval --wrong` writes them.
    pub fn wrong(&self) -> &[String] {
        &self.wrong
    }

    /// Every figure, as `eval --generate --json` prints it.
    pub fn to_json(&self) -> String {
        let Tally { rows, answers, right, cut_off } = self.tally;
        let figures = json!({
            "accuracy": self.accuracy(),
            "interval": self.interval(),
            "right": right,
            "answers": answers,
            "rows": rows,
            "cut_off": cut_off,
            "match": self.kind,
        });
        figures.to_string()
    }

    /// Shows the figures as a table in an evcxr notebook.
    pub fn evcxr_display(&self) {
        let figures = self.figures();
        let mut table = Table::new(figures.iter().map(|(name, _)| name));
        table.push(figures.iter().map(|(_, value)| value));
        show_in_evcxr("text/html", &table.to_html());
    }

    fn figures(&self) -> [(&'static str, String); 5] {
        let Tally { answers, right, cut_off, .. } = self.tally;
        let [low, high] = self.interval();
        [
            ("accuracy", format!("{:.4}", self.accuracy())),
            ("interval", format!("{low:.4} to {high:.4} (95%)")),
            ("right", format!("{right} of {answers}")),
            ("cut_off", cut_off.to_string()),
            ("match", self.kind.to_string()),
        ]
    }
}

impl fmt::Display for Answers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.figures().map(|(name, value)| format!("{name:8}  {value}")).join("\n"))
    }
}

impl fmt::Debug for Answers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
