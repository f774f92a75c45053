//! Rows as the model sees them, with their text and their targets.

use serde::Serialize;

use super::document::Piece;
use super::layouts::IGNORED_LABEL;
use super::pairs::SIDES;
use super::{Batch, Corpus, HeldOutData, Lengths, Mixture, NO_TARGET, Source, TextStream, Tokenizer};
use crate::error::Result;

/// Stands for the byte tokenizer's end token, which has no text.
const BYTES_END: &str = "<end>";

#[derive(Serialize)]
pub(crate) struct ShownRow {
    /// One for each document that the row touches.
    pub pieces: Vec<ShownPiece>,
}

#[derive(Serialize)]
pub(crate) struct ShownPiece {
    #[serde(skip)]
    inputs: usize,
    /// In a pair: `chosen` or `rejected`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub side: Option<&'static str>,
    /// The inputs, and the token after the last.
    pub input_ids: Vec<u32>,
    /// One for each id: itself if it is a target, else -100.
    pub labels: Vec<i64>,
    /// The whole text, in stretches that are all targets or all not.
    pub spans: Vec<Span>,
}

#[derive(Serialize)]
pub(crate) struct Span {
    pub text: String,
    pub target: bool,
}

impl ShownRow {
    pub(crate) fn input_count(&self) -> usize {
        self.pieces.iter().map(|piece| piece.inputs).sum()
    }

    pub(crate) fn target_count(&self) -> usize {
        self.pieces.iter().flat_map(|piece| &piece.labels).filter(|&&label| label != IGNORED_LABEL).count()
    }
}

impl Mixture {
    /// The first rows of a run with this `seed`, in its order.
    pub(crate) fn preview(
        &self,
        count: usize,
        seed: u64,
        shuffle: bool,
        tokenizer: &Tokenizer,
    ) -> Result<Vec<ShownRow>> {
        let mut orders = self.orders(shuffle.then_some(seed));
        let row = |position: usize| {
            let (source, position) = self.locate(position as u64);
            match &self.sources()[source] {
                Source::Files(rows) => rows.corpus().shown(rows.inputs_of(orders[source].row_at(position))?, tokenizer),
                Source::Task(task) => {
                    let mut batch = Batch::default();
                    task.append(seed, source, position, &mut batch);
                    Ok(of_examples(&batch))
                }
            }
        };
        (0..if self.is_endless() { count } else { count.min(self.len()) }).map(row).collect()
    }
}

impl HeldOutData {
    /// The first rows of an evaluation.
    pub(crate) fn preview(&self, count: usize, lengths: Lengths, tokenizer: &Tokenizer) -> Result<Vec<ShownRow>> {
        match self {
            Self::Files(corpus) => corpus.preview(count, lengths, tokenizer),
            Self::Pairs(rows) => {
                (0..count.min(rows.len())).map(|row| rows.corpus().shown(rows.inputs_of(row)?, tokenizer)).collect()
            }
            Self::Task(examples) => Ok(examples.batches(1).take(count).map(|batch| of_examples(&batch)).collect()),
        }
    }
}

/// A task's target need not be its next input, so each is shown after the input that it belongs to.
fn of_examples(batch: &Batch) -> ShownRow {
    let mut start = 0;
    let piece = |&inputs: &usize| {
        let own = start..start + inputs;
        start = own.end;
        let ids = &batch.inputs[own.clone()];
        let targets = &batch.targets[own];
        let targets = Vec::from_iter(targets.iter().map(|&id| (id != NO_TARGET).then_some(id)));
        let spans = ids.iter().zip(&targets).flat_map(|(id, target)| {
            let target = target.map(|id| Span { text: format!("<{id}>"), target: true });
            [Span { text: format!("<{id}>"), target: false }].into_iter().chain(target)
        });
        let labels = [&None].into_iter().chain(&targets).map(|target| target.map_or(IGNORED_LABEL, i64::from));
        let input_ids = Vec::from_iter(ids.iter().copied().chain(targets.last().copied().flatten()));
        ShownPiece {
            inputs,
            side: None,
            labels: labels.take(input_ids.len()).collect(),
            input_ids,
            spans: spans.collect(),
        }
    };
    ShownRow { pieces: batch.lengths.iter().map(piece).collect() }
}

impl Corpus {
    pub(super) fn preview(&self, count: usize, lengths: Lengths, tokenizer: &Tokenizer) -> Result<Vec<ShownRow>> {
        self.scored_rows(lengths).take(count).map(|inputs| self.shown(vec![inputs?], tokenizer)).collect()
    }

    fn shown(&self, row: Vec<std::ops::Range<usize>>, tokenizer: &Tokenizer) -> Result<ShownRow> {
        let mut pieces = Vec::new();
        let is_text = self.has_text();
        row.into_iter().try_for_each(|inputs| self.for_pieces(inputs, &mut |piece| pieces.push(piece)))?;
        let pieces = pieces.into_iter().map(|piece| show(piece, is_text.then_some(tokenizer)));
        let mut pieces: Vec<ShownPiece> = pieces.collect::<Result<_>>()?;
        if self.has_pairs() {
            pieces.iter_mut().zip(SIDES).for_each(|(piece, side)| piece.side = Some(side));
        }
        Ok(ShownRow { pieces })
    }
}

/// Without a `tokenizer`, the text is the ids.
fn show(Piece { tokens, is_target }: Piece, tokenizer: Option<&Tokenizer>) -> Result<ShownPiece> {
    let is_target = |at: usize| at > 0 && is_target.as_ref().is_none_or(|mask| mask[at - 1]);
    let mut stream = tokenizer.map(TextStream::new);
    let mut spans = Vec::<Span>::new();
    let mut add = |text: String, target: bool| match spans.last_mut() {
        Some(last) if last.target == target => last.text += &text,
        _ => spans.extend((!text.is_empty()).then_some(Span { text, target })),
    };
    for (at, &id) in tokens.iter().enumerate() {
        let text = match tokenizer.zip(stream.as_mut()) {
            Some((bytes, _)) if bytes.trained().is_none() && Some(id) == bytes.end_id() => BYTES_END.to_owned(),
            Some((tokenizer, stream)) if (id as usize) < tokenizer.vocab_size() => stream.push(id)?,
            _ => format!("<{id}>"),
        };
        add(text, is_target(at));
    }
    add(stream.map(TextStream::finish).transpose()?.unwrap_or_default(), is_target(tokens.len() - 1));
    let labels =
        tokens.iter().enumerate().map(|(at, &id)| if is_target(at) { id.into() } else { IGNORED_LABEL }).collect();
    Ok(ShownPiece { inputs: tokens.len() - 1, side: None, input_ids: tokens, labels, spans })
}
