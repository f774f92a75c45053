//! Which inputs share a row, where a corpus has chats. A chat is never split, and every row has a target.
//!
//! Stored runs rely on these exact rules, the size of a window too.

use std::collections::BTreeSet;
use std::ops::Range;

use super::corpus::Corpus;
use super::lengths::Lengths;
use crate::error::Result;

/// Only chats among this many consecutive documents share a row. So time is linear in the corpus, and a row's reads
/// lie near each other.
pub(super) const WINDOW: usize = 4096;

/// The pieces of documents in a row, as inputs of the corpus.
type Row = Vec<Range<usize>>;

/// Rows of pieces that need not be neighbours, in 12 bytes a piece and 8 a row.
#[derive(Default)]
pub(super) struct GatheredRows {
    starts: Vec<usize>,
    lengths: Vec<u32>,
    /// For each row: the pieces up to its end.
    ends: Vec<usize>,
}

impl GatheredRows {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn row(&self, row: usize) -> impl Iterator<Item = Range<usize>> {
        let first = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        (first..self.ends[row]).map(|piece| self.starts[piece]..self.starts[piece] + self.lengths[piece] as usize)
    }

    fn push(&mut self, row: &Row) {
        self.starts.extend(row.iter().map(|piece| piece.start));
        // No piece is longer than `MAX_SEQ_LEN`.
        self.lengths.extend(row.iter().map(|piece| piece.len() as u32));
        self.ends.push(self.starts.len());
    }
}

/// Documents end to end, but a chat that does not fit in the rest of a row starts the next, and one that is longer than
/// a row has a row of its own.
pub(super) fn in_order(corpus: &Corpus, lengths: Lengths) -> Result<Vec<Range<usize>>> {
    let mut rows: Vec<Range<usize>> = Vec::new();
    for document in corpus.documents() {
        let document = document?;
        let Range { start, end } = lengths.kept_of(&document);
        let mut next = start;
        while next < end {
            let open = rows.last_mut().filter(|row| row.end == next && row.len() < lengths.text);
            let open = open.filter(|row| document.mask.is_none() || end - row.start <= lengths.text);
            let stop = end.min(open.as_ref().map_or(next, |row| row.start) + lengths.row_of(&document));
            match open {
                _ if document.targets_among(next - start..stop - start) == 0 => {}
                Some(row) => row.end = stop,
                None => rows.push(next..stop),
            }
            next = stop;
        }
    }
    Ok(rows)
}

/// Best-fit decreasing, a `window` of documents at a time.
pub(super) fn best_fit(corpus: &Corpus, lengths: Lengths, window: usize) -> Result<GatheredRows> {
    let mut rows = GatheredRows::default();
    let mut documents = corpus.documents().peekable();
    while documents.peek().is_some() {
        let mut chats = Vec::new();
        let mut texts = Vec::new();
        for document in documents.by_ref().take(window) {
            let document = document?;
            let kept = lengths.kept_of(&document);
            if document.targets_among(0..kept.len()) > 0 {
                if document.mask.is_some() { &mut chats } else { &mut texts }.push(kept);
            }
        }
        rows_of_window(chats, texts, lengths.text).iter().for_each(|row| rows.push(row));
    }
    Ok(rows)
}

fn rows_of_window(mut chats: Vec<Range<usize>>, mut texts: Vec<Range<usize>>, seq_len: usize) -> Vec<Row> {
    let mut open = OpenRows::default();
    chats.sort_by_key(|chat| std::cmp::Reverse(chat.len()));
    for chat in chats {
        if !open.fit(&chat) {
            open.start(chat, seq_len);
        }
    }
    // A text takes a gap only as a whole. Poured into many, it would be scraps without context.
    texts.retain(|text| !open.fit(text));
    let mut rows = open.rows;
    rows.extend(end_to_end(texts, seq_len));
    // Or an unshuffled run would meet its longest chats first.
    rows.iter_mut().for_each(|row| row.sort_by_key(|piece| piece.start));
    rows.sort_by_key(|row| row[0].start);
    rows
}

#[derive(Default)]
struct OpenRows {
    rows: Vec<Row>,
    /// The room that is left in each row, and its number.
    rooms: BTreeSet<(usize, usize)>,
}

impl OpenRows {
    /// Puts `piece` in the fullest row that has room for it, if one has.
    fn fit(&mut self, piece: &Range<usize>) -> bool {
        let Some(&(room, row)) = self.rooms.range((piece.len(), 0)..).next() else { return false };
        self.rooms.remove(&(room, row));
        self.rooms.insert((room - piece.len(), row));
        self.rows[row].push(piece.clone());
        true
    }

    fn start(&mut self, piece: Range<usize>, seq_len: usize) {
        self.rooms.insert((seq_len.saturating_sub(piece.len()), self.rows.len()));
        self.rows.push(vec![piece]);
    }
}

/// A text that meets a row's end goes on in the next row.
fn end_to_end(texts: Vec<Range<usize>>, seq_len: usize) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut row = Row::new();
    let mut room = seq_len;
    for mut rest in texts {
        while !rest.is_empty() {
            let length = rest.len().min(room);
            row.push(rest.start..rest.start + length);
            rest.start += length;
            room -= length;
            if room == 0 {
                rows.push(std::mem::take(&mut row));
                room = seq_len;
            }
        }
    }
    rows.extend((!row.is_empty()).then_some(row));
    rows
}
