//! axolotl's template-free rows: `segments`, each a `text` with a `label` that says whether it is trained on.

use serde_json::Value;

use super::cells::{self, Object};
use super::content::Said;
use crate::data::OptionNames;
use crate::data::piece::{Content, Segment};

pub(super) const SEGMENTS_FIELD: &str = "segments";

/// Transcripts have `segments` too, but with times in place of flags.
pub(super) fn has_segments(row: &Object) -> bool {
    let segments = row.get(SEGMENTS_FIELD).and_then(|value| cells::records(value.clone()).ok()).unwrap_or_default();
    segments.iter().any(|segment| flag_of(segment).is_some())
}

fn flag_of(segment: &Value) -> Option<bool> {
    ["label", "train", "loss"].iter().find_map(|name| cells::boolean(&segment[name]))
}

pub(super) fn take_segments(row: &mut Object, names: &OptionNames) -> Result<Content, String> {
    let given = cells::take(row, SEGMENTS_FIELD).and_then(|value| cells::records(value).ok()).unwrap_or_default();
    if let Some(number) = given.iter().position(|segment| flag_of(segment).is_none()) {
        return Err(format!("item {} of `{SEGMENTS_FIELD}` needs a `label` that is true or false", number + 1));
    }
    let Said { text, stretches } =
        Said::of_parts(given, names).map_err(|cause| format!("`{SEGMENTS_FIELD}` {cause}"))?;
    let segments = stretches
        .into_iter()
        .map(|(bytes, flag)| Segment { text: text[bytes].to_owned(), is_target: flag.unwrap_or(true) });
    Ok(Content::Segments(segments.collect()))
}
