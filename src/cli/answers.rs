//! `train-hybrid eval --generate`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::ModelArgs;
use super::sampling::{BatchArgs, SamplingArgs};
use crate::api::{AnswerOptions, EvalOptions};
use crate::console::{counted, note, output};
use crate::durable::replace_file;
use crate::error::{Result, bad_input};
use crate::generation::config::Match;

#[derive(Args)]
#[command(next_help_heading = "Generated answers")]
#[command(mut_group("SamplingArgs", |group| group.requires("generate")))]
#[command(mut_group("BatchArgs", |group| group.requires("generate")))]
pub(super) struct AnswerArgs {
    /// Generates an answer to each row, and scores it against the row's own
    #[arg(long, conflicts_with_all = ["task", "seq_len", "per_token", "by_position"])]
    pub generate: bool,
    /// What the two must share: exact for all their text, number for their last number, or regex [default: exact]
    #[arg(long = "match", value_name = "KIND", requires = "generate")]
    kind: Option<Match>,
    /// Compares the last match of this regular expression, or that match's first group
    #[arg(long, value_name = "REGEX", requires = "generate", allow_hyphen_values = true)]
    pattern: Option<String>,
    /// The system message of every chat that has none of its own
    #[arg(long, value_name = "TEXT", requires = "generate", allow_hyphen_values = true)]
    system: Option<String>,
    /// Writes a JSON line for each wrong answer to this file
    #[arg(long, value_name = "FILE", requires = "generate")]
    wrong: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    batch: BatchArgs,
}

/// What `eval`'s other flags say.
pub(super) struct Subject<'a> {
    pub model: &'a ModelArgs,
    pub patterns: &'a [PathBuf],
    /// Those that the patterns name.
    pub files: &'a [PathBuf],
    pub reading: EvalOptions,
    pub seed: Option<u64>,
    pub json: bool,
}

pub(super) fn run(args: &AnswerArgs, subject: Subject) -> Result<()> {
    let sampling = args.batch.added_to(args.sampling.sampling(subject.seed));
    let options = AnswerOptions::default().reading(&subject.reading).sampling(sampling);
    let options = args.kind.into_iter().fold(options, AnswerOptions::matching);
    let options = args.pattern.iter().fold(options, AnswerOptions::pattern);
    let options = args.batch.limit.into_iter().fold(options, AnswerOptions::limit);
    let options = args.system.iter().fold(options, AnswerOptions::system);
    options.judge()?;
    args.wrong.iter().try_for_each(|path| require_writable(path, subject.files))?;

    let answers = subject.model.model()?.judge_answers(subject.patterns, &options)?;
    if subject.json { output(answers.to_json()) } else { output(&answers) }?;
    if answers.cut_off() > 0 {
        note!("{} reached --max-tokens, and were judged as they stood", counted(answers.cut_off(), "answer"));
    }
    let lines = || String::from_iter(answers.wrong().iter().flat_map(|line| [line, "\n"]));
    args.wrong.iter().try_for_each(|path| replace_file(path, lines().as_bytes()))
}

/// Before the answers are generated, which may take hours.
fn require_writable(path: &Path, data: &[PathBuf]) -> Result<()> {
    let refusal = |cause: &dyn std::fmt::Display| bad_input!("--wrong cannot write {}: {cause}", path.display());
    if path.canonicalize().is_ok_and(|path| data.iter().any(|file| file.canonicalize().is_ok_and(|file| file == path)))
    {
        return Err(refusal(&"it is the data"));
    }
    if path.symlink_metadata().is_ok_and(|about| !about.is_file()) {
        return Err(refusal(&"it is not a plain file"));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::tempfile_in(folder).map(drop).map_err(|cause| refusal(&cause))
}
