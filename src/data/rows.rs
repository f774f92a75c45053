//! The ways to cut a corpus into rows. Only packed chats and pairs need a list of the rows.

use std::ops::Range;

use super::batch::Batch;
use super::config::Packing;
use super::corpus::Corpus;
use super::lengths::Lengths;
use super::packing::{self, GatheredRows};
use crate::error::Result;

/// Rows to train on, in any order. Each has a target.
pub(crate) struct Rows {
    corpus: Corpus,
    lengths: Lengths,
    layout: Layout,
    count: usize,
    /// Of all rows together.
    inputs: usize,
    /// The inputs of the longest row.
    longest: usize,
    /// The same, but the sides of a pair count apart.
    longest_piece: usize,
    pub(super) truncation: Truncation,
}

enum Layout {
    /// Every row but the last is full.
    Packed,
    /// The inputs of each row.
    Listed(Vec<Range<usize>>),
    /// The pieces of each row.
    Gathered(GatheredRows),
    /// For each document that has no row: the rows before it.
    Unpacked { gaps: Vec<usize> },
}

/// What plain text loses in rows that are not packed.
#[derive(Clone, Copy, Default)]
pub(super) struct Truncation {
    pub documents: usize,
    pub dropped_targets: usize,
    pub all_targets: usize,
}

impl Rows {
    /// Documents end to end. One that meets a row's end goes on in the next row, so no target is lost.
    pub(super) fn packed(corpus: Corpus, seq_len: usize) -> Self {
        let inputs = corpus.input_count();
        Self {
            corpus,
            lengths: Lengths::given(seq_len),
            layout: Layout::Packed,
            count: inputs.div_ceil(seq_len),
            inputs,
            longest: inputs.min(seq_len),
            longest_piece: inputs.min(seq_len),
            truncation: Truncation::default(),
        }
    }

    /// The same, but no chat is split.
    pub(super) fn packed_with_chats(corpus: Corpus, lengths: Lengths, packing: Packing) -> Result<Self> {
        match packing {
            Packing::InOrder => {
                let rows = packing::in_order(&corpus, lengths)?;
                let longest = rows.iter().map(Range::len).max().unwrap_or(0);
                Ok(Self::listed(corpus, lengths, rows, longest))
            }
            Packing::BestFit => {
                let rows = packing::best_fit(&corpus, lengths, packing::WINDOW)?;
                Ok(Self::gathered(corpus, lengths, rows))
            }
        }
    }

    fn gathered(corpus: Corpus, lengths: Lengths, rows: GatheredRows) -> Self {
        let sizes = || (0..rows.len()).map(|row| rows.row(row).map(|piece| piece.len()).sum::<usize>());
        let longest = sizes().max().unwrap_or(0);
        Self {
            corpus,
            lengths,
            count: rows.len(),
            inputs: sizes().sum(),
            longest,
            longest_piece: longest,
            layout: Layout::Gathered(rows),
            truncation: Truncation::default(),
        }
    }

    /// `rows` has the inputs of each.
    pub(super) fn listed(corpus: Corpus, lengths: Lengths, rows: Vec<Range<usize>>, longest_piece: usize) -> Self {
        Self {
            corpus,
            lengths,
            count: rows.len(),
            inputs: rows.iter().map(Range::len).sum(),
            longest: rows.iter().map(Range::len).max().unwrap_or(0),
            longest_piece,
            layout: Layout::Listed(rows),
            truncation: Truncation::default(),
        }
    }

    /// One row for each document; what does not fit is dropped.
    pub(super) fn truncated(corpus: Corpus, lengths: Lengths) -> Result<Self> {
        let mut gaps = Vec::new();
        let mut count = 0;
        let mut inputs = 0;
        let mut longest = 0;
        let mut truncation = Truncation::default();
        for document in corpus.documents() {
            let document = document?;
            let length = document.inputs.len().min(lengths.row_of(&document));
            truncation.all_targets += document.target_count();
            if document.mask.is_none() && length < document.inputs.len() {
                truncation.documents += 1;
                truncation.dropped_targets += document.inputs.len() - length;
            }
            if document.targets_among(0..length) == 0 {
                gaps.push(count);
            } else {
                count += 1;
                inputs += length;
                longest = longest.max(length);
            }
        }
        let layout = Layout::Unpacked { gaps };
        Ok(Self { corpus, lengths, layout, count, inputs, longest, longest_piece: longest, truncation })
    }

    pub(super) fn longest(&self) -> usize {
        self.longest
    }

    pub(super) fn longest_piece(&self) -> usize {
        self.longest_piece
    }

    /// All rows in order, in batches as [`Corpus::batches`] makes them.
    pub(super) fn batches(&self, max_inputs: usize) -> impl Iterator<Item = Result<Batch>> {
        self.corpus.in_batches((0..self.count).map(|row| self.inputs_of(row)), max_inputs)
    }

    pub(crate) fn corpus(&self) -> &Corpus {
        &self.corpus
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }

    /// The inputs of all rows together.
    pub(super) fn input_count(&self) -> usize {
        self.inputs
    }

    pub(super) fn append(&self, row: usize, batch: &mut Batch) -> Result<()> {
        self.inputs_of(row)?.into_iter().try_for_each(|inputs| self.corpus.append(inputs, batch))
    }

    /// The stretches of the corpus that make up `row`.
    pub(super) fn inputs_of(&self, row: usize) -> Result<Vec<Range<usize>>> {
        let only = match &self.layout {
            Layout::Gathered(rows) => return Ok(rows.row(row).collect()),
            Layout::Packed => row * self.lengths.text..self.inputs.min((row + 1) * self.lengths.text),
            Layout::Listed(rows) => rows[row].clone(),
            Layout::Unpacked { gaps } => {
                let number = row + gaps.partition_point(|&rows_before| rows_before <= row);
                let document = self.corpus.documents_from(number).next().transpose()?;
                let Some(document) = document else { return Ok(Vec::new()) };
                let Range { start, end } = document.inputs;
                start..end.min(start + self.lengths.row_of(&document))
            }
        };
        Ok(vec![only])
    }
}

impl Corpus {
    /// The inputs of each row of an evaluation, in order. A document starts a row, so that its losses do not depend on
    /// those before it.
    pub(super) fn scored_rows(&self, lengths: Lengths) -> impl Iterator<Item = Result<Range<usize>>> {
        let mut documents = self.documents();
        let mut rest = 0..0;
        let mut row_length = 0;
        std::iter::from_fn(move || {
            while rest.is_empty() {
                let document = match documents.next()? {
                    Ok(document) => document,
                    Err(damage) => return Some(Err(damage)),
                };
                rest = lengths.kept_of(&document);
                row_length = lengths.row_of(&document);
            }
            let row = rest.start..rest.start + rest.len().min(row_length);
            rest.start = row.end;
            Some(Ok(row))
        })
    }

    /// Those rows in batches of at most `max_inputs` inputs, or of one row if that is longer.
    pub(crate) fn batches(&self, lengths: Lengths, max_inputs: usize) -> impl Iterator<Item = Result<Batch>> {
        self.in_batches(self.scored_rows(lengths).map(|row| Ok(vec![row?])), max_inputs)
    }

    fn in_batches(
        &self,
        rows: impl Iterator<Item = Result<Vec<Range<usize>>>>,
        max_inputs: usize,
    ) -> impl Iterator<Item = Result<Batch>> {
        let mut rows = rows.peekable();
        let mut next_batch = move || {
            let mut batch = Batch::default();
            let fits = |row: &[Range<usize>], held| {
                held == 0 || held + row.iter().map(Range::len).sum::<usize>() <= max_inputs
            };
            while let Some(row) = rows.next_if(|row| row.as_ref().map_or(true, |row| fits(row, batch.inputs.len()))) {
                row?.into_iter().try_for_each(|inputs| self.append(inputs, &mut batch))?;
            }
            Ok(batch)
        };
        std::iter::from_fn(move || match next_batch() {
            Ok(batch) if batch.inputs.is_empty() => None,
            outcome => Some(outcome),
        })
    }

    /// Each document's range among the targets of those rows.
    pub(crate) fn targets_by_document(&self, lengths: Lengths) -> impl Iterator<Item = Result<Range<usize>>> {
        self.documents().scan(0, move |next, document| {
            let targets = document.map(|document| document.targets_among(0..lengths.kept_of(&document).len()));
            Some(targets.map(|targets| std::mem::replace(next, *next + targets)..*next))
        })
    }
}
