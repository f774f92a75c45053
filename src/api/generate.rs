//! Text from a [`Model`].

use std::ops::ControlFlow;
use std::path::PathBuf;

use super::Model;
use crate::console::{grouped, warning};
use crate::data::config::ReadOptions;
use crate::data::{Prompt, Prompting, Purpose, Reading, Tokenizer, find_files, read_prompts};
use crate::error::Result;
use crate::generation::{Completion, Generator, Sampling};

impl Model {
    /// The text that follows `prompt`, up to the end of the document or a stop token of the model's generation config.
    pub fn generate(&self, prompt: &str, sampling: &Sampling) -> Result<String> {
        collected(|on_text| self.generate_with(prompt, sampling, on_text))
    }

    /// As [`generate`](Self::generate), handing each piece of text to `on_text` as it comes, until that breaks.
    pub fn generate_with(
        &self,
        prompt: &str,
        sampling: &Sampling,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<()> {
        let prompt = self.text_prompt(prompt)?;
        let mut generator = self.generator(sampling)?;
        let mut tell = |piece: &str| if piece.is_empty() { ControlFlow::Continue(()) } else { on_text(piece) };
        let written = prompt.ids.strip_prefix(self.tokenizer().start_ids()).unwrap_or(&prompt.ids);
        if sampling.echo && tell(&self.decode(written)?).is_break() {
            return Ok(());
        }
        generator.stream(&prompt, 0, &mut tell).map(drop)
    }

    /// The assistant's answer to `messages`, which are (role, content) pairs, by the model's chat template.
    ///
    /// ```
    /// # use train_hybrid::*;
    /// # let model = Model::new(&Config::load("configs/quickstart.toml")?)?;
    /// let messages = [("system", "Be brief."), ("user", "Who lost the key?")];
    /// println!("{}", model.chat(&messages, &Sampling::default().max_tokens(20))?);
    /// # Ok::<(), train_hybrid::Error>(())
    /// ```
    pub fn chat(&self, messages: &[(&str, &str)], sampling: &Sampling) -> Result<String> {
        collected(|on_text| self.chat_with(messages, sampling, on_text))
    }

    /// As [`chat`](Self::chat), handing each piece of the answer to `on_text` as it comes, until that breaks.
    pub fn chat_with(
        &self,
        messages: &[(&str, &str)],
        sampling: &Sampling,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut tell = |piece: &str| if piece.is_empty() { ControlFlow::Continue(()) } else { on_text(piece) };
        self.generator(sampling)?.stream(&self.chat_prompt(messages)?, 0, &mut tell).map(drop)
    }

    /// Hands each token that follows the ids of `prompt` to `on_id`, until that breaks. No id or text ends the document,
    /// so this serves a model that was trained on `input_ids`.
    pub fn generate_ids(
        &self,
        prompt: &[u32],
        sampling: &Sampling,
        mut on_id: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<()> {
        self.check_ids("the prompt", prompt)?;
        let continuation = self.generator(sampling)?.continuation_of_ids();
        if sampling.echo && prompt.iter().any(|&id| on_id(id).is_break()) {
            return Ok(());
        }
        continuation.run(self.network(), prompt, &mut |id| Ok(on_id(id)))
    }

    /// As [`generate`](Self::generate) for many prompts, which run side by side. The completions are in the order of the
    /// prompts, and of each one's [`samples`](Sampling::samples).
    ///
    /// ```
    /// # use train_hybrid::*;
    /// # let model = Model::new(&Config::load("configs/quickstart.toml")?)?;
    /// let sampling = Sampling::default().max_tokens(8).samples(2).stop("\n");
    /// let completions = model.generate_batch(["Once there was", "The key"], &sampling)?;
    /// assert_eq!(completions.len(), 4);
    ///
    /// let last = &completions[3];
    /// assert_eq!(model.generate("The key", &sampling.seed(last.seed))?, last.text);
    /// # Ok::<(), train_hybrid::Error>(())
    /// ```
    pub fn generate_batch(
        &self,
        prompts: impl IntoIterator<Item = impl AsRef<str>>,
        sampling: &Sampling,
    ) -> Result<Vec<Completion>> {
        self.complete(prompts.into_iter().map(|text| self.text_prompt(text.as_ref())), sampling)
    }

    /// As [`generate_batch`](Self::generate_batch), for the answers to many chats.
    pub fn chat_batch<'a>(
        &self,
        chats: impl IntoIterator<Item = impl AsRef<[(&'a str, &'a str)]>>,
        sampling: &Sampling,
    ) -> Result<Vec<Completion>> {
        self.complete(chats.into_iter().map(|messages| self.chat_prompt(messages.as_ref())), sampling)
    }

    fn complete(&self, prompts: impl Iterator<Item = Result<Prompt>>, sampling: &Sampling) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        self.generator(sampling)?.complete_all(&prompts.collect::<Result<Vec<_>>>()?, &mut completions)?;
        Ok(completions)
    }

    pub(crate) fn generator(&self, sampling: &Sampling) -> Result<Generator<'_>> {
        Generator::new(self.network(), &self.description, sampling)
    }

    pub(crate) fn text_prompt(&self, text: &str) -> Result<Prompt> {
        self.checked("the prompt", Prompt::of_text(self.tokenizer(), text)?)
    }

    pub(crate) fn chat_prompt(&self, messages: &[(&str, &str)]) -> Result<Prompt> {
        self.checked("the chat", Prompt::of_chat(self.tokenizer(), messages)?)
    }

    pub(crate) fn ids_prompt(&self, ids: Vec<u32>) -> Result<Prompt> {
        self.checked("the prompt", Prompt::of_ids(ids))
    }

    /// The first `limit` rows of files, folders or globs.
    pub(crate) fn read_prompts(
        &self,
        patterns: &[PathBuf],
        options: &ReadOptions,
        prompting: Prompting,
    ) -> Result<Vec<Prompt>> {
        let reading = Reading { tokenizer: self.tokenizer(), options, vocab_size: self.description.spec.vocab_size };
        let prompts = read_prompts(&find_files(patterns, options, Purpose::Evaluation)?.files, reading, prompting)?;
        let context = self.description.eval_lengths.chat;
        if let Some(long) = prompts.iter().find(|prompt| prompt.ids.len() > context) {
            let tokens = grouped(long.ids.len());
            warning!("{}: the prompt has {tokens} tokens, and the model's context {}", long.source, grouped(context));
        }
        Ok(prompts)
    }

    fn tokenizer(&self) -> &Tokenizer {
        &self.description.tokenizer
    }

    /// `what` names the prompt in an error.
    fn checked(&self, what: &str, prompt: Prompt) -> Result<Prompt> {
        self.check_ids(what, &prompt.ids).map(|()| prompt)
    }
}

/// All the text that `stream` hands on.
fn collected(stream: impl FnOnce(&mut dyn FnMut(&str) -> ControlFlow<()>) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    stream(&mut |piece| {
        text += piece;
        ControlFlow::Continue(())
    })?;
    Ok(text)
}
