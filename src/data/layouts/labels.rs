//! The `labels` beside `input_ids`, under any of their names. They are as transformers takes them: not shifted.
//!
//! Many data sets keep a row's classes under the same names, and those are left alone.

use serde_json::Value;

use super::cells::{self, Object};
use super::spelling;
use crate::data::OptionNames;

/// The label of a token that is no target.
pub(in crate::data) const IGNORED_LABEL: i64 = -100;
const FOR_TOKENS: &[&str] = &["target_ids", "target_tokens", "lm_labels"];
const FOR_TOKENS_OR_CLASSES: &[&str] = &["labels", "label", "label_ids", "labels_ids", "targets", "target"];
/// A list of classes seldom has a number this high, and the ids of a text seldom lack one.
const MANY_CLASSES: i64 = 1000;

pub(super) fn is_labels_field(name: &str) -> bool {
    spelling::is_among(name, FOR_TOKENS) || spelling::is_among(name, FOR_TOKENS_OR_CLASSES)
}

/// Labels that mask tokens mean nothing without those tokens.
pub(super) fn refuse_without_ids(row: &Object) -> Result<(), String> {
    match row.iter().find(|(name, value)| is_labels_field(name) && masks_tokens(&cells::nested((*value).clone()))) {
        Some((name, _)) => Err(format!("the row has `{name}` with {IGNORED_LABEL}, but no `input_ids` for them")),
        None => Ok(()),
    }
}

/// Whether a list of numbers was left in the row as its classes.
pub(super) fn has_classes(row: &Object) -> bool {
    let are_numbers = |items: Vec<Value>| items.len() > 1 && items.iter().all(Value::is_number);
    row.iter().any(|(name, value)| is_labels_field(name) && cells::list(value.clone()).is_ok_and(are_numbers))
}

/// Whether each token is a target. `kept` are the places that are not padding.
pub(super) fn take(row: &mut Object, ids: &[u32], kept: &[usize], names: &OptionNames) -> Result<Vec<bool>, String> {
    let mut is_target = vec![true; ids.len()];
    for name in Vec::from_iter(row.keys().filter(|name| is_labels_field(name)).cloned()) {
        let value = cells::nested(row[&name].clone());
        let masks = masks_tokens(&value);
        let items = cells::list(value).unwrap_or_default();
        if !masks && !are_for_tokens(&name, &items, ids) {
            continue;
        }
        row.shift_remove(&name);
        let labels: Vec<Option<i64>> = items.iter().map(cells::integer).collect();
        let fits = |&at: &usize| labels[at] == Some(IGNORED_LABEL) || labels[at] == Some(ids[at].into());
        if labels.len() != ids.len() || !kept.iter().all(fits) {
            return Err(format!(
                "`{name}` must repeat `input_ids` as a list, not shifted, with {IGNORED_LABEL} for each token that is \
                 no target; call it `loss_mask` if it has 1 or true for each target, or name it in \
                 {} if it holds classes",
                names.ignored_fields
            ));
        }
        is_target.iter_mut().zip(labels).for_each(|(is_target, label)| *is_target &= label != Some(IGNORED_LABEL));
    }
    Ok(is_target)
}

/// That holds for such a list that cannot be parsed too, as when NumPy has shortened it.
fn masks_tokens(labels: &Value) -> bool {
    match labels {
        Value::Array(items) => {
            let masks = |item: &Value| cells::integer(item) == Some(IGNORED_LABEL);
            items.iter().any(|item| masks(item) || masks_tokens(item))
        }
        Value::String(text) => {
            let words = text.split([' ', '\n', ',', ';', '[', ']', '(', ')']);
            let numbers = Vec::from_iter(words.filter_map(|word| word.parse::<f64>().ok()));
            numbers.len() > 1 && numbers.contains(&(IGNORED_LABEL as f64))
        }
        _ => false,
    }
}

/// Whether a list without [`IGNORED_LABEL`] is meant for the tokens, rightly or wrongly.
fn are_for_tokens(name: &str, items: &[Value], ids: &[u32]) -> bool {
    let is_one_each = items.len() == ids.len();
    let Some(numbers) = items.iter().map(cells::integer).collect::<Option<Vec<i64>>>() else {
        let is_flag = |item: &Value| cells::truth(item).is_some();
        let is_about_one_each = is_one_each || items.len() + 1 == ids.len();
        return is_one_each && items.contains(&Value::Null) || is_about_one_each && items.iter().all(is_flag);
    };
    // Trainers of classifiers want 0.0 and 1.0 for each class, and a row may have as many tokens by chance.
    let is_one_hot = items.iter().all(Value::is_f64) && numbers.iter().all(|number| matches!(number, 0 | 1));
    // Shifted labels are the ids from the second on, and an answer's are the last ones.
    let are_ids_from = |start: usize| {
        let part = ids.get(start..start + numbers.len()).unwrap_or_default();
        part.iter().map(|&id| i64::from(id)).eq(numbers.iter().copied())
    };
    let is_slice = numbers.len() > 1 && [1, ids.len().saturating_sub(numbers.len())].into_iter().any(are_ids_from);
    let is_other_text = numbers.iter().any(|&number| number >= MANY_CLASSES) && !numbers.is_sorted();
    !items.is_empty()
        && (spelling::is_among(name, FOR_TOKENS) || is_one_each && !is_one_hot || is_slice || is_other_text)
}
