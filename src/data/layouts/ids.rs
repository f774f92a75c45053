//! Rows that are tokenised already: `input_ids`, with what says which are padding, which are targets, and where packed
//! documents begin.

use serde_json::Value;

use super::cells::{self, Object};
use super::{flags, labels, spelling};
use crate::data::OptionNames;
use crate::data::piece::Content;

pub(super) const IDS_FIELD: &str = "input_ids";
/// 0 marks padding. A packed row numbers its documents here, from 1.
const ATTENTION_FIELD: &str = "attention_mask";
const POSITIONS_FIELD: &str = "position_ids";
const LENGTHS_FIELDS: &[&str] = &["seq_lengths", "seq_lens"];
/// In each, 1 marks a target.
const TARGET_MASKS: &[&str] = &[
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "loss_mask",
    "loss_masks",
    "loss_scale",
    "loss_weights",
    "token_weights",
    "weights",
];
/// A tokenizer's output that has no bearing on the loss.
const HARMLESS_FIELD: &str = "special_tokens_mask";
/// These may say where targets or documents start, by rules that differ from program to program.
const UNCLEAR_FIELDS: &[&str] =
    &["shift_labels", "shifted_labels", "cu_seqlens", "seq_start_id", "decoder_input_ids", "output_ids"];
/// So may these, which add nothing to a row whose labels or masks have said it.
const PROMPT_FIELDS: &[&str] = &[
    "answer_ids",
    "answer_start_idx",
    "completion_ids",
    "completion_start",
    "context_ids",
    "prefix_len",
    "prefix_length",
    "prompt_ids",
    "prompt_input_ids",
    "prompt_len",
    "prompt_length",
    "prompt_lengths",
    "prompt_lens",
    "response_ids",
    "response_start",
    "source_len",
];

/// Whether a field speaks of the tokens in `input_ids`.
pub(super) fn belongs_to_ids(name: &str) -> bool {
    let single = &[ATTENTION_FIELD, POSITIONS_FIELD, HARMLESS_FIELD];
    let names = [single, LENGTHS_FIELDS, TARGET_MASKS, UNCLEAR_FIELDS, PROMPT_FIELDS];
    labels::is_labels_field(name) || names.iter().any(|names| spelling::is_among(name, names))
}

/// Takes the ids and all that belongs to them from `row`. It gives several documents if the row is packed.
pub(super) fn take_documents(row: &mut Object, names: &OptionNames) -> Result<Vec<Content>, String> {
    let ids = list_of_ids(IDS_FIELD, row.shift_remove(IDS_FIELD).unwrap_or_default())?;
    let count = ids.len();
    let attention = take_for_each_token(row, ATTENTION_FIELD, count, "0 for padding, or else 1", |value| {
        cells::boolean(value).map(i64::from).or_else(|| cells::integer(value)).filter(|&number| number >= 0)
    })?;
    let attention = attention.unwrap_or_else(|| vec![1; count]);
    let kept: Vec<usize> = (0..count).filter(|&at| attention[at] > 0).collect();

    let mut is_target = labels::take(row, &ids, &kept, names)?;
    for name in TARGET_MASKS {
        // One number under such a name is the whole row's flag.
        if cells::find(row, name).is_some_and(|(_, value)| cells::boolean(value).is_none())
            && let Some(mask) = take_for_each_token(row, name, count, "0 or 1", cells::boolean)?
        {
            is_target.iter_mut().zip(mask).for_each(|(is_target, allows)| *is_target &= allows);
        }
    }
    let is_masked = kept.iter().any(|&at| !is_target[at]);
    for name in UNCLEAR_FIELDS.iter().chain(if is_masked { &[] } else { PROMPT_FIELDS }) {
        if let Some(value) = cells::take(row, name) {
            return Err(format!("the row {}", flags::not_understood(name, &value, names)));
        }
    }
    cells::take(row, HARMLESS_FIELD);

    let opens_document = take_starts(row, count, &kept)?;
    let documents = kept.chunk_by(|&before, &at| attention[before] == attention[at] && !opens_document[at]);
    let document = |tokens: &[usize]| {
        let ids = tokens.iter().map(|&at| ids[at]).collect();
        let is_target: Vec<bool> = tokens.iter().map(|&at| is_target[at]).collect();
        if is_target[1..].contains(&false) { Content::Labelled { ids, is_target } } else { Content::Ids(ids) }
    };
    Ok(documents.map(document).collect())
}

/// `value` is that of the field `name`.
pub(super) fn list_of_ids(name: &str, value: Value) -> Result<Vec<u32>, String> {
    let not_ids = |value: &Value| format!("`{name}` must be a list of ids{}", shortened_advice(value));
    let items = cells::list(value).map_err(|value| not_ids(&value))?;
    let id = |item: &Value| {
        let id = cells::integer(item).ok_or_else(|| not_ids(item))?;
        u32::try_from(id).map_err(|_| format!("`{name}` holds {id}, which is not a token id of any vocabulary"))
    };
    items.iter().map(id).collect()
}

fn shortened_advice(value: &Value) -> &'static str {
    match value.as_str() {
        Some(text) if text.contains("...") => "; NumPy has put `...` for most of them, so save the table as Parquet",
        _ => "",
    }
}

fn take_for_each_token<T>(
    row: &mut Object,
    name: &str,
    count: usize,
    expected: &str,
    read: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>, String> {
    let Some(value) = cells::take(row, name) else { return Ok(None) };
    let items = cells::list(value).ok().filter(|items| items.len() == count);
    let values = items.and_then(|items| items.iter().map(read).collect());
    values
        .map(Some)
        .ok_or_else(|| format!("`{name}` must be a list with {expected} for each of the {count} `{IDS_FIELD}`"))
}

/// For each token, whether the positions or the lengths of a packed row start a document at it.
fn take_starts(row: &mut Object, count: usize, kept: &[usize]) -> Result<Vec<bool>, String> {
    let mut opens_document = vec![false; count];
    if let Some(positions) = take_for_each_token(row, POSITIONS_FIELD, count, "a position", cells::integer)? {
        for (&before, &at) in kept.iter().zip(kept.iter().skip(1)) {
            opens_document[at] = positions[at] == 0;
            if !opens_document[at] && positions[before].checked_add(1) != Some(positions[at]) {
                return Err(format!(
                    "`{POSITIONS_FIELD}` go from {} to {}; they must count up by one, from 0 in each document",
                    positions[before], positions[at]
                ));
            }
        }
    }
    for name in LENGTHS_FIELDS {
        let Some(value) = cells::take(row, name) else { continue };
        let length = |item: &Value| u32::try_from(cells::integer(item)?).ok().map(|length| length as usize);
        let lengths: Option<Vec<usize>> =
            cells::list(value).unwrap_or_else(|one| vec![one]).iter().map(length).collect();
        let lengths = lengths.filter(|lengths| [kept.len(), count].contains(&lengths.iter().sum()));
        let lengths = lengths.ok_or_else(|| format!("`{name}` must add up to the row's {} tokens", kept.len()))?;
        let counts_padding = lengths.iter().sum::<usize>() == count;
        let mut start = 0;
        for length in lengths.into_iter().filter(|&length| length > 0) {
            opens_document[if counts_padding { start } else { kept[start] }] = true;
            start += length;
        }
    }
    Ok(opens_document)
}
