//! `train-hybrid generate`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;

use super::sampling::{BatchArgs, SamplingArgs};
use super::{ModelArgs, ReadArgs};
use crate::api::Model;
use crate::console::{Quiet, stream};
use crate::data::{Prompt, PromptForm, Prompting, Purpose, find_files, require_chats};
use crate::error::{Result, bad_input};
use crate::generation::{Completion, Generator, Observer, Progress, Sampling};

#[derive(Args)]
#[command(allow_negative_numbers = true, group = ArgGroup::new("chats").args(["chat", "data"]).multiple(true))]
pub(super) struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "data")]
    #[arg(conflicts_with_all = ["data", "ReadArgs", "limit"])]
    prompt: Option<String>,
    /// Data files, folders or globs of prompts or chats; prints a JSON line for each completion
    #[arg(long, value_name = "FILE", num_args = 1..)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// The same seed gives the same text [default: 1]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    batch: BatchArgs,
    /// The prompt and the output are token ids, with spaces between; for a model trained on `input_ids`
    #[arg(long, conflicts_with_all = ["data", "stop"])]
    ids: bool,
    /// Takes a text as a user's message, applies the chat template, and prints the answer up to the end of its turn
    #[arg(long, conflicts_with = "ids")]
    chat: bool,
    /// The system message of --chat, or of every chat of --data that has none of its own
    #[arg(long, value_name = "TEXT", requires = "chats", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    read: ReadArgs,
}

impl GenerateArgs {
    fn messages<'a>(&'a self, text: &'a str) -> Vec<(&'a str, &'a str)> {
        let system = self.system.as_deref().map(|text| ("system", text));
        system.into_iter().chain([("user", text)]).collect()
    }

    fn prompts_of_data(&self, model: &Model) -> Result<Vec<Prompt>> {
        let as_chat = |prompt: Prompt| match &prompt.form {
            PromptForm::Text(text) if self.chat => {
                Ok(Prompt { source: prompt.source, ..model.chat_prompt(&self.messages(text))? })
            }
            _ => Ok(prompt),
        };
        let prompting = Prompting { limit: self.batch.limit, system: self.system.as_deref() };
        let prompts = model.read_prompts(&self.data, &self.read.options(), prompting)?;
        let prompts = prompts.into_iter().map(as_chat).collect::<Result<Vec<_>>>()?;
        prompting.system.map_or(Ok(()), |_| require_chats(&prompts)).map(|()| prompts)
    }
}

/// Flags and file names are checked before the weights are read, which may take minutes.
pub(super) fn run(args: &GenerateArgs) -> Result<()> {
    let sampling = args.batch.added_to(args.sampling.sampling(args.seed));
    let Some(text) = &args.prompt else {
        {
            let _quiet = Quiet::new();
            find_files(&args.data, &args.read.options(), Purpose::Evaluation)?;
        }
        let model = args.model.model()?;
        return print_lines(&model, &args.prompts_of_data(&model)?, &sampling);
    };
    let ids = args.ids.then(|| parse_ids(text)).transpose()?;
    let model = args.model.model()?;
    if args.batch.samples.is_some() {
        let prompt = match ids {
            Some(ids) => model.ids_prompt(ids),
            None if args.chat => model.chat_prompt(&args.messages(text)),
            None => model.text_prompt(text),
        };
        return print_lines(&model, &[prompt?], &sampling);
    }
    let mut written = Ok(true);
    let mut write = |text: &str| {
        written = stream(text);
        if matches!(written, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    match ids {
        Some(ids) => model.generate_ids(&ids, &sampling.echo(true), |id| write(&format!("{id} ")))?,
        None if args.chat => model.chat_with(&args.messages(text), &sampling, write)?,
        None => model.generate_with(text, &sampling.echo(true), write)?,
    }
    written.and_then(|_| stream("\n")).map(drop)
}

fn parse_ids(prompt: &str) -> Result<Vec<u32>> {
    let words = prompt.split([' ', ',', '[', ']', '\n']).filter(|word| !word.is_empty());
    words.map(|word| word.parse().map_err(|_| bad_input!("--prompt holds {word:?}, which is not a token id"))).collect()
}

fn print_lines(model: &Model, prompts: &[Prompt], sampling: &Sampling) -> Result<()> {
    let generator = &model.generator(sampling)?;
    let progress = Progress::new(prompts.len() * generator.samples());
    generator.complete_all(prompts, &mut Lines { generator, prompts, progress, printed: 0 }).map(drop)
}

/// Prints a JSON line for each completion.
struct Lines<'a> {
    generator: &'a Generator<'a>,
    prompts: &'a [Prompt],
    progress: Progress,
    printed: usize,
}

impl Observer for Lines<'_> {
    fn progressed(&mut self, tokens: u64) -> ControlFlow<()> {
        self.progress.show(self.printed, tokens);
        ControlFlow::Continue(())
    }

    fn completed(&mut self, completion: Completion) -> Result<ControlFlow<()>> {
        let prompt = &self.prompts[completion.prompt];
        let mut line = json!({
            "row": completion.prompt,
            "sample": completion.sample,
            "completion": self.generator.has_text(prompt).then_some(completion.text),
            "stopped_by": completion.stopped_by,
            "new_tokens": completion.ids.len(),
            "seed": completion.seed,
        });
        if matches!(prompt.form, PromptForm::Ids) {
            line["completion_ids"] = completion.ids.into();
        }
        if !prompt.source.is_empty() {
            line["source"] = prompt.source.as_str().into();
        }
        line["prompt"] = prompt.to_json();
        self.printed += 1;
        let has_reader = self.progress.suspend(|| stream(&format!("{line}\n")))?;
        Ok(if has_reader { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    }
}
