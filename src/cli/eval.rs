//! `train-hybrid eval`.

use std::path::PathBuf;

use clap::Args;

use super::answers::{self, AnswerArgs, Subject};
use super::sampling::up_to;
use super::{ModelArgs, ReadArgs};
use crate::api::{EvalOptions, TaskOptions};
use crate::console::{Quiet, output};
use crate::data::tasks::config::{MAX_EXAMPLES, MAX_SEQ_LEN, TaskKind};
use crate::data::{Purpose, find_files};
use crate::error::{Result, bad_input};

#[derive(Args)]
pub(super) struct EvalArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// Data files, folders or globs: documents, or multiple-choice rows
    #[arg(long, value_name = "FILE", required_unless_present = "task", num_args = 1..)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    read: ReadArgs,
    /// Splits longer text into pieces of this many inputs, and cuts longer chats [default: the model's own, the same
    /// after a tune; chats are whole]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SEQ_LEN))]
    seq_len: Option<usize>,
    /// Also gives the loss of each target, in a list for each document; or of each choice
    #[arg(long)]
    per_token: bool,
    /// Also gives the mean loss at each position of a document
    #[arg(long)]
    by_position: bool,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
    /// Picks a task's examples [default: 0], or the samples of --generate [default: 1]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    answers: AnswerArgs,
    #[command(flatten)]
    task: TaskArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Synthetic tasks")]
#[group(conflicts_with_all = ["prompt_field", "completion_field", "ignored_fields", "token_bits", "subset", "split"])]
#[group(multiple = true, conflicts_with_all = ["data", "text_field", "separator_id", "seq_len", "per_token", "by_position"])]
struct TaskArgs {
    /// recall, parity or needle, in place of --data
    #[arg(long, value_name = "NAME")]
    task: Option<TaskKind>,
    /// Recall's numbers of pairs, as in 16,32,64
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = up_to(MAX_SEQ_LEN))]
    pairs: Vec<usize>,
    /// The lengths of parity or needle, as in 256,1024
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = up_to(MAX_SEQ_LEN))]
    length: Vec<usize>,
    /// The needles in each haystack [default: 1]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SEQ_LEN))]
    needles: Option<usize>,
    /// The examples of each size [default: 256]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_EXAMPLES))]
    examples: Option<usize>,
}

impl TaskArgs {
    fn sizes(&self, kind: TaskKind) -> Result<&[usize]> {
        match (kind, self.pairs.len(), self.length.len(), self.needles) {
            (TaskKind::Recall, 1.., 0, None) => Ok(&self.pairs),
            (TaskKind::Parity, 0, 1.., None) | (TaskKind::Needle, 0, 1.., _) => Ok(&self.length),
            _ => Err(bad_input!("--task {kind} needs --{}, and takes no other task's flags", kind.size_key())),
        }
    }

    fn options(&self, seed: Option<u64>) -> TaskOptions {
        let options = self.needles.into_iter().fold(TaskOptions::default(), TaskOptions::needles);
        let options = self.examples.into_iter().fold(options, TaskOptions::examples);
        seed.into_iter().fold(options, TaskOptions::seed)
    }
}

impl EvalArgs {
    fn options(&self) -> EvalOptions {
        let options = EvalOptions::default().per_token(self.per_token).by_position(self.by_position);
        let options = self.seq_len.into_iter().fold(options, EvalOptions::seq_len);
        options.reading(self.read.options())
    }
}

/// Flags and file names are checked before the weights are read, which may take minutes.
pub(super) fn run(args: &EvalArgs) -> Result<()> {
    let evaluation = if let Some(kind) = args.task.task {
        let sizes = args.task.sizes(kind)?;
        args.model.model()?.evaluate_task(&kind.to_string(), sizes, &args.task.options(args.seed))?
    } else {
        let files = &{
            let _quiet = Quiet::new();
            find_files(&args.data, &args.read.options(), Purpose::Evaluation)?.files
        };
        let EvalArgs { ref model, ref data, seed, json, .. } = *args;
        if args.answers.generate {
            return answers::run(
                &args.answers,
                Subject { model, patterns: data, files, reading: args.options(), seed, json },
            );
        } else if seed.is_some() {
            return Err(bad_input!("--seed cannot be used with a loss on --data; it is for --task and --generate"));
        }
        args.model.model()?.evaluate(&args.data, &args.options())?
    };
    if args.json { output(evaluation.to_json()) } else { output(evaluation) }
}
