//! Tokenised documents: stores, or stretches of them, end to end.
//!
//! A document of n tokens has n - 1 inputs: its last token is only ever a target. Numbering the inputs of all
//! documents in one sequence makes every row, however it is cut, one or more plain ranges of those numbers.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::document::{Document, Piece};
use super::piece::Place;
use super::store::{Store, is_store};
use super::{Batch, Reading, cache};
use crate::console::counted;
use crate::console::warning;
use crate::data::config::ReadOptions;
use crate::error::{FileContext, Result, bad_input};

#[derive(Default)]
pub(crate) struct Corpus {
    /// The files and prepared folders that it was read from, with links resolved.
    pub(super) origins: BTreeSet<PathBuf>,
    parts: Vec<Part>,
}

/// A stretch of a store, in the store's numbering. Its first and last documents may reach beyond it.
#[derive(Clone)]
struct Part {
    store: Arc<Store>,
    documents: Range<usize>,
    tokens: Range<usize>,
    inputs: Range<usize>,
}

/// Enough to tell whether data is what a run was trained on. Stored in checkpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    documents: u64,
    tokens: u64,
    crc32: u32,
}

impl Corpus {
    /// Maps the prepared folders among what was `found`, and the data files by way of the cache.
    pub(crate) fn read(found: &[PathBuf], reading: Reading<'_>) -> Result<Self> {
        let mut corpus = Self::default();
        for path in found {
            if !corpus.origins.insert(path.canonicalize().reading(path)?) {
                warning!("{} is named more than once, and counts each time", path.display());
            }
        }
        let of_rows =
            ReadOptions { subset: None, split: None, pairs: false, are_flags: false, ..reading.options.clone() };
        if of_rows != ReadOptions::default() && found.iter().all(|path| is_store(path)) {
            warning!("`text_field` and `separator_id` do not change a prepared folder; give them to `prepare`");
        }
        for paths in found.chunk_by(|left, right| !is_store(left) && !is_store(right)) {
            let store = if is_store(&paths[0]) { Store::open(&paths[0]) } else { cache::store_of(paths, reading) }?;
            require_tokenizer(&store, reading)?;
            require_kind(&store, reading.options)?;
            let others = if paths.len() > 1 { ", in this file or one after it" } else { "" };
            let past = |cause| Place::File.error(&paths[0], format!("{cause}{others}"));
            reading.check_id(store.index.totals.largest_id).map_err(past)?;
            corpus.push(store);
        }
        Ok(corpus)
    }

    pub(super) fn push(&mut self, store: Store) {
        let totals = store.index.totals;
        let documents = 0..totals.documents;
        let tokens = 0..totals.tokens;
        let inputs = 0..totals.inputs;
        self.parts.push(Part { store: Arc::new(store), documents, tokens, inputs });
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.parts.extend(other.parts);
    }

    /// Moves the last `count` tokens into a corpus of their own. A text that the cut crosses becomes two. A chat
    /// stays whole, on the side that has more of it, unless that leaves the other side with nothing.
    pub(super) fn split_off(&mut self, mut count: usize) -> Result<Self> {
        let mut tail = Vec::new();
        while let Some(whole) = self.parts.pop_if(|part| part.tokens.len() <= count) {
            count -= whole.tokens.len();
            tail.push(whole);
        }
        let is_only_part = self.parts.len() == 1;
        if let Some(head) = self.parts.last_mut().filter(|_| count > 0) {
            let cut = head.tokens.end - count;
            let mut rest = head.clone();
            let (document, span) = head.store.find(|span| &span.tokens, cut)?;
            let mut kept = cut - span.tokens.start;
            let length = span.tokens.len();
            if head.store.mask(&span)?.is_some() {
                let is_first = is_only_part && document == head.documents.start;
                let is_last = tail.is_empty() && document + 1 == head.documents.end;
                kept = if !is_last && (is_first || 2 * kept > length) { length } else { 0 };
            }
            (head.tokens.end, rest.tokens.start) = (span.tokens.start + kept, span.tokens.start + kept);
            (head.documents.end, rest.documents.start) =
                (document + usize::from(kept > 0), document + usize::from(kept == length));
            (head.inputs.end, rest.inputs.start) =
                (span.inputs.start + kept.saturating_sub(1), span.inputs.end.min(span.inputs.start + kept));
            tail.push(rest);
        }
        tail.reverse();
        Ok(Self { parts: tail, origins: BTreeSet::new() })
    }

    pub(crate) fn document_count(&self) -> usize {
        self.parts.iter().map(|part| part.documents.len()).sum()
    }

    pub(crate) fn token_count(&self) -> usize {
        self.parts.iter().map(|part| part.tokens.len()).sum()
    }

    pub(crate) fn input_count(&self) -> usize {
        self.parts.iter().map(|part| part.inputs.len()).sum()
    }

    /// In the whole of its stores.
    pub(super) fn documents_without_target(&self) -> usize {
        self.parts.iter().map(|part| part.store.index.totals.documents_without_target).sum()
    }

    /// The size of the text in the whole of its stores, if all documents were given as text.
    pub(crate) fn text_bytes(&self) -> Option<u64> {
        self.parts.iter().try_fold(0u64, |sum, part| sum.checked_add(part.store.index.totals.text_bytes?))
    }

    pub(super) fn has_target(&self) -> Result<bool> {
        let mut counts = self.documents().map(|document| document.map(|document| document.target_count()));
        Ok(counts.find(|count| !matches!(count, Ok(0))).transpose()?.is_some())
    }

    /// Whether some document is a chat, or has labels.
    pub(super) fn has_masks(&self) -> bool {
        self.parts.iter().any(|part| part.store.has_masks())
    }

    pub(crate) fn has_chats(&self) -> bool {
        self.parts.iter().any(|part| part.store.index.chat_template.is_some())
    }

    /// Whether its documents are the sides of preference pairs. Either all are, or none.
    pub(super) fn has_pairs(&self) -> bool {
        self.parts.iter().any(|part| part.store.index.pairs)
    }

    /// In the whole of its stores.
    pub(super) fn largest_id(&self) -> u32 {
        self.parts.iter().map(|part| part.store.index.totals.largest_id).max().unwrap_or(0)
    }

    /// Whether some of its ids came from the tokenizer.
    pub(super) fn has_text(&self) -> bool {
        self.parts.iter().any(|part| part.store.index.tokenizer.is_some())
    }

    /// Each part, with the corpus's inputs before it.
    fn placed_parts(&self) -> impl Iterator<Item = (usize, &Part)> {
        self.parts.iter().scan(0, |next, part| Some((std::mem::replace(next, *next + part.inputs.len()), part)))
    }

    pub(super) fn documents(&self) -> impl Iterator<Item = Result<Document<'_>>> {
        self.documents_from(0)
    }

    /// From the one numbered `first` on.
    pub(super) fn documents_from(&self, mut first: usize) -> impl Iterator<Item = Result<Document<'_>>> {
        self.placed_parts().flat_map(move |(offset, part)| {
            let skipped = first.min(part.documents.len());
            first -= skipped;
            let place =
                move |input: usize| offset + input.clamp(part.inputs.start, part.inputs.end) - part.inputs.start;
            (part.documents.start + skipped..part.documents.end).map(move |number| {
                let span = part.store.document(number)?;
                Ok(Document { inputs: place(span.inputs.start)..place(span.inputs.end), mask: part.store.mask(&span)? })
            })
        })
    }

    /// Appends `inputs` and their targets to `batch`, as one piece for each document that they touch.
    pub(super) fn append(&self, inputs: Range<usize>, batch: &mut Batch) -> Result<()> {
        self.for_pieces(inputs, &mut |Piece { tokens, is_target }| match is_target {
            Some(is_target) => batch.push_masked_piece(&tokens, &is_target),
            None => batch.push_piece(&tokens),
        })
    }

    pub(super) fn for_pieces(&self, inputs: Range<usize>, accept: &mut dyn FnMut(Piece)) -> Result<()> {
        for (offset, Part { store, inputs: held, .. }) in self.placed_parts() {
            let local = |input: usize| held.start + input.saturating_sub(offset).min(held.len());
            let mut next = local(inputs.start);
            let end = local(inputs.end);
            while next < end {
                let (_, span) = store.find(|span| &span.inputs, next)?;
                let first = next - span.inputs.start;
                let length = end.min(span.inputs.end) - next;
                let tokens = store.tokens(span.tokens.start + first..span.tokens.start + first + length + 1)?;
                let is_target =
                    store.mask(&span)?.map(|mask| (1..=length).map(|at| mask.is_target(first + at)).collect());
                accept(Piece { tokens, is_target });
                next += length;
            }
        }
        Ok(())
    }
}

fn require_kind(store: &Store, options: &ReadOptions) -> Result<()> {
    let folder = store.folder.display();
    match (store.index.pairs, options.pairs) {
        (true, false) => Err(bad_input!("{folder} holds preference pairs, which only a run with a [dpo] table reads")),
        (false, true) => Err(bad_input!(
            "{folder} holds no preference pairs, which [dpo] needs; make it with `prepare --pairs` of rows with `chosen` \
             and `rejected`, or leave [dpo] out"
        )),
        _ => Ok(()),
    }
}

fn require_tokenizer(store: &Store, reading: Reading<'_>) -> Result<()> {
    let Some(identity) = &store.index.tokenizer else { return Ok(()) };
    let folder = store.folder.display();
    let tokenizer = reading.tokenizer;
    if identity.fits(tokenizer) {
        if store.index.chat_template.is_some_and(|template| template != tokenizer.template_checksum()) {
            return Err(bad_input!(
                "{folder} was prepared with another chat template or other special tokens; prepare it again, or use \
                 the tokenizer and any chat_template.jinja in that folder"
            ));
        }
        return Ok(());
    }
    let own = if identity.file.is_some() { "that folder" } else { "\"bytes\"" };
    Err(bad_input!(
        "{folder} was prepared with another tokenizer or end token than {tokenizer}; set `data.tokenizer` to {own}"
    ))
}

impl Fingerprint {
    /// Costs no pass over the tokens: each store knows its checksum.
    pub(super) fn of(corpora: &[&Corpus]) -> Self {
        let sums = corpora.iter().flat_map(|corpus| &corpus.parts).map(|part| part.store.index.content_crc32);
        let chain = |sum: u32, next: u32| crc32fast::hash([sum, next].map(u32::to_le_bytes).as_flattened());
        Self {
            documents: corpora.iter().map(|corpus| corpus.document_count() as u64).sum(),
            tokens: corpora.iter().map(|corpus| corpus.token_count() as u64).sum(),
            crc32: sums.reduce(chain).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { documents, tokens, crc32 } = *self;
        write!(formatter, "{} in {} (checksum {crc32:08x})", counted(tokens, "token"), counted(documents, "document"))
    }
}
