//! From files to batches.
//!
//! `files` finds the files and `formats` streams their documents. `tokenise` writes those to a `store`, for `prepare`
//! or for the `cache`. A `corpus` maps stores, `rows` and `packing` cut it into rows, `mixture` and `order` put the rows
//! in order, and `feed` groups them into steps. Each stage sees only the one before it: a new file format touches
//! `formats` alone.
//! `layouts` turns the rows of any format into documents. `chat` stands beside `tokenise`, and gives it a chat's tokens
//! with their targets.

mod auto_tokenizer;
mod batch;
mod bpe;
mod cache;
mod cache_limit;
mod chat;
pub(crate) mod config;
mod corpus;
mod corrections;
mod cutter;
mod dataset;
mod document;
mod feed;
mod files;
mod formats;
mod layouts;
mod lengths;
mod mixture;
mod openings;
mod option_names;
mod order;
mod packing;
mod pairs;
mod piece;
mod prepare;
mod preview;
mod prompts;
mod questions;
mod rows;
mod same_tokens;
mod source;
mod store;
pub(crate) mod tasks;
#[cfg(test)]
mod tests;
mod text_stream;
mod tokenise;
mod tokenizer;
mod usage;
mod words;

pub(crate) use auto_tokenizer::{QWEN2_PATTERN, QWEN3_5_PATTERN, TOKENIZER_FILE, VOCABULARY_FILES};
pub(crate) use batch::{Batch, Counts, NO_TARGET};
pub(crate) use bpe::MIN_BPE_VOCAB_SIZE;
pub(crate) use cache::{require_writable_cache, trim_cache};
pub(crate) use chat::TEMPLATE_FILE;
pub(crate) use corpus::{Corpus, Fingerprint};
pub(crate) use dataset::{DataShape, Dataset, ValidationSet};
pub(crate) use feed::{Feed, FeedSettings, StepData};
pub(crate) use files::{Purpose, find as find_files};
pub(crate) use lengths::{Fit, Lengths};
pub(crate) use mixture::Mixture;
pub(crate) use option_names::OptionNames;
pub(crate) use prepare::{TokenizerSource, prepare};
pub(crate) use preview::ShownRow;
pub(crate) use prompts::{Prompt, PromptForm, Prompting, read_prompts, require_chats};
pub(crate) use questions::{Question, read_questions};
pub(crate) use source::{HeldOutData, Source};
pub(crate) use tasks::TaskExamples;
pub(crate) use text_stream::TextStream;
pub(crate) use tokenise::Reading;
pub(crate) use tokenizer::Tokenizer;
pub(crate) use usage::Usage;
