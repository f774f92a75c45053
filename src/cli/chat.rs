//! `train-hybrid chat`.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use signal_hook::consts::SIGINT;

use super::ModelArgs;
use super::sampling::SamplingArgs;
use crate::console::{note, stream, write_error};
use crate::error::{Error, Result, bad_input, failure};
use crate::generation::StopReason;

const HELP: &str = "A backslash at a line's end goes on in the next. Ctrl-C drops a message or cuts an answer short, /clear \
                    starts afresh, and /exit or Ctrl-D ends the chat.";

#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = HELP)]
pub(super) struct ChatArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// The same seed and messages give the same answers [default: 1]
    #[arg(long)]
    seed: Option<u64>,
}

pub(super) fn run(args: &ChatArgs) -> Result<()> {
    let model = args.model.model()?;
    let mut generator = model.generator(&args.sampling.sampling(args.seed).for_long_answers())?.remembering();
    let opening = Vec::from_iter(args.system.clone().map(|text| ("system", text)));
    let prompt_of = |messages: &[(&str, String)]| {
        model.chat_prompt(&Vec::from_iter(messages.iter().map(|(role, text)| (*role, text.as_str()))))
    };
    // A faulty template shows before anybody has typed.
    prompt_of(&[&opening[..], &[("user", "Hello".to_owned())]].concat())?;

    let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
    let is_interrupted = Arc::new(AtomicBool::new(false));
    if is_interactive {
        note!("{HELP}");
        // A second Ctrl-C ends the program, since a long prompt is not cut short.
        signal_hook::flag::register_conditional_default(SIGINT, is_interrupted.clone())
            .and_then(|_| signal_hook::flag::register(SIGINT, is_interrupted.clone()))
            .map_err(|cause| failure!("cannot watch for Ctrl-C: {cause}"))?;
    }
    let mut editor = is_interactive.then(DefaultEditor::new).transpose().map_err(terminal_failure)?;
    let mut messages = opening.clone();
    let mut turn = 0;
    while let Some(message) = read_message(editor.as_mut())? {
        match message.trim() {
            "/exit" => break,
            "/clear" => messages.clone_from(&opening),
            "" => {}
            _ => {
                messages.push(("user", message));
                let prompt = match prompt_of(&messages) {
                    // The chat so far is still good.
                    Err(error @ Error::BadInput(_)) if is_interactive => {
                        write_error(error);
                        messages.pop();
                        continue;
                    }
                    prompt => prompt?,
                };
                let mut answer = String::new();
                let mut written = Ok(true);
                let stopped_by = generator.stream(&prompt, turn, &mut |piece| {
                    answer += piece;
                    written = stream(piece);
                    let goes_on = matches!(written, Ok(true)) && !is_interrupted.load(Ordering::Relaxed);
                    if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                })?;
                if !(written? && stream(if is_interactive { "\n\n" } else { "\n" })?) {
                    break;
                }
                if stopped_by == Some(StopReason::MaxTokens) {
                    note!("the answer was cut off; --max-tokens sets the limit");
                }
                is_interrupted.store(false, Ordering::Relaxed);
                messages.push(("assistant", answer));
                turn += 1;
            }
        }
    }
    Ok(())
}

/// From the terminal's `editor`, or else from a pipe. `None` at the end of the input, and empty if it is dropped.
fn read_message(mut editor: Option<&mut DefaultEditor>) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let line = match &mut editor {
            Some(editor) => match edit_line(editor, if message.is_empty() { "> " } else { "  " }) {
                Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
                Err(ReadlineError::Eof) => None,
                line => Some(line.map_err(terminal_failure)?),
            },
            None => read_line()?,
        };
        let Some(line) = line else { return Ok(Some(message).filter(|text| !text.is_empty() && editor.is_none())) };
        match line.strip_suffix('\\') {
            Some(start) => message += &format!("{start}\n"),
            None => return Ok(Some(message + &line)),
        }
    }
}

fn read_line() -> Result<Option<String>> {
    io::stdin().lines().next().transpose().map_err(|cause| bad_input!("cannot read standard input: {cause}"))
}

fn edit_line(editor: &mut DefaultEditor, prompt: &str) -> rustyline::Result<String> {
    let line = editor.readline(prompt)?;
    editor.add_history_entry(line.as_str()).map(|_| line)
}

fn terminal_failure(cause: ReadlineError) -> Error {
    failure!("cannot read from the terminal: {cause}")
}
