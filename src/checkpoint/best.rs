//! Which of a run's evaluations is the best, and where its weights lie.
//!
//! The run writes `kept/best-<N>/` at each evaluation that beats those before it. Beside the latest, it keeps for each
//! checkpoint the one that was the best when that was saved. So whichever checkpoint a resume goes back to, the best of
//! the rows that stay in `metrics.jsonl` is still there.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::layout::{BEST_PREFIX, KEPT_FOLDER, checkpoint_path, checkpoint_steps, entries};
use crate::console::warning;
use crate::error::Result;
use crate::report::History;

pub(super) const BEST_SUFFIX: &str = "@best";
/// Holds a [`Record`]. A folder without it is no longer any evaluation's, and waits to be pruned.
pub(super) const EVALUATION_FILE: &str = "evaluation.json";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Evaluation {
    pub step: u64,
    pub loss: f64,
    /// A checksum of the run's data. A resume may change the validation data, and earlier losses then do not compare.
    pub data_crc32: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Record {
    #[serde(flatten)]
    pub evaluation: Evaluation,
    /// The evaluations from this step on were on the same data.
    pub since: u64,
}

impl Record {
    /// The record of `evaluation`, if it beats the best so far. Of equal losses the first wins.
    pub(super) fn if_better(evaluation: Evaluation, best: Option<Self>) -> Option<Self> {
        let since = match best {
            None => 0,
            Some(best) if best.evaluation.data_crc32 != evaluation.data_crc32 => evaluation.step,
            Some(best) if evaluation.loss < best.evaluation.loss => best.since,
            Some(_) => return None,
        };
        Some(Self { evaluation, since })
    }
}

pub(super) struct KeptBest {
    pub folder: PathBuf,
    pub record: Record,
}

/// Oldest first, so the last is the best.
pub(super) fn kept_bests(run: &Path) -> Result<Vec<KeptBest>> {
    let read = |folder: &PathBuf| {
        let record = serde_json::from_slice(&fs::read(folder.join(EVALUATION_FILE)).ok()?).ok()?;
        Some(KeptBest { folder: folder.clone(), record })
    };
    let list = || entries(&run.join(KEPT_FOLDER), BEST_PREFIX);
    loop {
        let folders = list()?;
        let mut all = Vec::from_iter(folders.iter().filter_map(read));
        // A live run may have pruned one since the listing, for a better one that is not in it.
        if all.len() == folders.len() || list()? == folders {
            all.sort_by_key(|best| best.record.evaluation.step);
            return Ok(all);
        }
    }
}

/// The steps whose best weights are being written, or removed.
fn hidden_steps(run: &Path) -> Result<Vec<u64>> {
    let prefix = format!(".{BEST_PREFIX}");
    let step_of = |hidden: &PathBuf| {
        let rest = hidden.file_name()?.to_str()?.strip_prefix(&prefix)?;
        rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
    };
    Ok(entries(&run.join(KEPT_FOLDER), &prefix)?.iter().filter_map(step_of).collect())
}

/// The RUN of `RUN@best`. Something that really has such a name is taken as it is.
pub(super) fn run_named_with_best(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?.strip_suffix(BEST_SUFFIX)?;
    (!path.exists()).then(|| path.with_file_name(name))
}

/// A run's best evaluation.
pub(super) struct Best {
    pub step: u64,
    pub loss: f64,
    /// The folders that have its weights: the step's checkpoint, and the kept copy. A full disk may have left none.
    pub places: Vec<PathBuf>,
    /// `(step, loss)` of all the evaluations that compare with it.
    rivals: Vec<(u64, f64)>,
}

impl Best {
    /// `None` for a run without evaluations.
    pub(super) fn of(run: &Path) -> Result<Option<Self>> {
        // In this order: a run makes a hidden folder for an evaluation's weights, writes its row, and then fills and
        // renames the folder. Until then, or if a kill comes first, the evaluation does not count.
        let mut history = History::default();
        history.catch_up(run)?;
        let unfinished = hidden_steps(run)?;
        let kept = kept_bests(run)?.pop();
        let since = kept.as_ref().map_or(0, |kept| kept.record.since);
        let rows = history.series("valid_loss").iter().map(|&(step, loss)| (step as u64, loss));
        let is_kept = |step| kept.as_ref().is_some_and(|kept| step <= kept.record.evaluation.step);
        let rivals =
            Vec::from_iter(rows.filter(|&(step, _)| step >= since && (is_kept(step) || !unfinished.contains(&step))));

        let of_kept = kept.as_ref().map(|kept| (kept.record.evaluation.step, kept.record.evaluation.loss));
        let lowest = of_kept.iter().chain(&rivals).min_by(|first, second| first.1.total_cmp(&second.1));
        let Some(&(step, loss)) = lowest else { return Ok(None) };
        let checkpoint = Some(checkpoint_path(run, step)).filter(|path| path.exists());
        let copy = kept.filter(|kept| kept.record.evaluation.step == step).map(|kept| kept.folder);
        Ok(Some(Self { step, loss, places: checkpoint.into_iter().chain(copy).collect(), rivals }))
    }
}

/// Warns if `path` is a run folder, and so stands for its newest weights, and those were last seen worse than its best.
pub(crate) fn warn_if_past_best(path: &Path) {
    let Some(newest) = checkpoint_steps(path).ok().and_then(|mut steps| steps.pop()) else { return };
    let Ok(Some(best)) = Best::of(path) else { return };
    let Some(&(step, loss)) = best.rivals.iter().rfind(|&&(step, _)| step <= newest) else { return };
    if loss > best.loss && best.step != newest {
        let run = path.components().as_path().display();
        let advice = if best.places.is_empty() {
            "those were not kept".to_owned()
        } else {
            format!("{run}{BEST_SUFFIX} names those")
        };
        warning!(
            "the newest weights of {run} are worse than its best: the validation loss was {loss:.4} at step {step}, \
             and {:.4} at step {}; {advice}",
            best.loss,
            best.step
        );
    }
}
