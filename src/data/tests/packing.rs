//! Best-fit packing, against a plain form of it.

use std::ops::Range;

use super::*;
use crate::data::packing::{WINDOW, best_fit, in_order};
use crate::random::Random;

/// A document, by its count of inputs.
#[derive(Clone, Copy)]
enum Given {
    Text(usize),
    /// Its only target is its last token.
    Chat(usize),
}
use Given::{Chat, Text};

fn corpus(documents: &[Given]) -> Corpus {
    let line = |&document: &Given| {
        let (Text(inputs) | Chat(inputs)) = document;
        let mask = Vec::from_iter((0..=inputs).map(|at| matches!(document, Text(_)) || at == inputs));
        format!("{}\n", serde_json::json!({"input_ids": vec![1; inputs + 1], "loss_mask": mask}))
    };
    let lines: String = documents.iter().map(line).collect();
    corpus_of("a.jsonl", lines.as_bytes(), &Tokenizer::Bytes, &ReadOptions::default()).unwrap()
}

fn packed(documents: &[Given], lengths: Lengths, window: usize) -> Vec<Vec<Range<usize>>> {
    let rows = best_fit(&corpus(documents), lengths, window).unwrap();
    (0..rows.len()).map(|row| rows.row(row).collect()).collect()
}

/// Each input of each row. It looks at every row for every document.
fn plainly_packed(documents: &[Given], lengths: Lengths, window: usize) -> Vec<Vec<usize>> {
    let mut numbers = 0..;
    let mut all = Vec::new();
    for window in documents.chunks(window) {
        let (mut chats, mut texts) = (Vec::new(), Vec::new());
        for &document in window {
            let (Text(count) | Chat(count)) = document;
            let inputs = Vec::from_iter(numbers.by_ref().take(count));
            match document {
                Text(_) => texts.push((false, inputs)),
                Chat(_) => chats.extend((count <= lengths.chat).then_some((true, inputs))),
            }
        }
        chats.sort_by_key(|(_, inputs)| usize::MAX - inputs.len());
        let (mut rows, mut left_over) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (is_chat, inputs) in chats.into_iter().chain(texts) {
            let with_room = rows.iter_mut().filter(|row| row.len() + inputs.len() <= lengths.text);
            match with_room.min_by_key(|row| lengths.text - row.len()) {
                Some(row) => row.extend(inputs),
                None if is_chat => rows.push(inputs),
                None => left_over.extend(inputs),
            }
        }
        rows.extend(left_over.chunks(lengths.text).map(<[_]>::to_vec));
        rows.iter_mut().for_each(|row| row.sort_unstable());
        all.extend(rows);
    }
    all.sort();
    all
}

#[test]
fn best_fit_gives_the_rows_of_its_plain_form() {
    for case in 0..60 {
        let (random, mut draws) = (Random::new(case, "packing"), 0..);
        let mut below = |bound: usize| random.u64(draws.next().unwrap()) as usize % bound;
        let text = 1 + below(24);
        let lengths = Lengths { text, chat: text + below(2) * below(9) };
        let window = 1 + below(40);
        let document = |number| if number > 0 && below(4) == 0 { Text(below(2 * text)) } else { Chat(2 + below(text)) };
        let documents = Vec::from_iter((0..60).map(document));
        let rows = packed(&documents, lengths, window).into_iter().map(|row| Vec::from_iter(row.into_iter().flatten()));
        assert_eq!(Vec::from_iter(rows), plainly_packed(&documents, lengths, window), "case {case}");
    }
}

#[test]
fn a_text_takes_a_gap_whole_or_lies_end_to_end_with_the_others() {
    let documents = [Chat(3), Text(7), Chat(6), Chat(12), Text(2), Chat(5), Text(6)];
    let rows = packed(&documents, Lengths { text: 10, chat: 20 }, WINDOW);
    let one = |piece| vec![piece];
    assert_eq!(rows, [vec![0..3, 10..16], vec![3..10, 35..38], one(16..28), vec![28..30, 30..35], one(38..41)]);
}

/// Stored runs rely on where a window ends.
#[test]
fn chats_share_a_row_only_within_4096_documents() {
    let row_count = |between: usize| {
        let documents = [vec![Chat(2)], vec![Chat(4); between], vec![Chat(2)]].concat();
        Rows::packed_with_chats(corpus(&documents), Lengths::given(4), Packing::BestFit).unwrap().len() - between
    };
    assert_eq!([4094, 4095].map(row_count), [1, 2]);
}

#[test]
fn best_fit_fills_the_rows_that_the_files_order_leaves_a_fifth_empty() {
    let random = Random::new(1, "lengths");
    let corpus = corpus(&Vec::from_iter((0..1000).map(|number| Chat(12 + random.u64(number) as usize % 30))));
    let lengths = Lengths::given(64);
    let fill = |rows: usize| corpus.input_count() as f64 / (64 * rows) as f64;
    assert!(fill(in_order(&corpus, lengths).unwrap().len()) < 0.82);
    assert!(fill(best_fit(&corpus, lengths, WINDOW).unwrap().len()) > 0.95);
}
