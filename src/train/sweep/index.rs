//! `sweep.json`: the runs of a sweep's folder, and how each has ended.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::page::LivePage;
use super::plan::{INPUT_FILE, Plan, PlannedRun};
use super::takeover::{lock_sweep, wait_for_run};
use crate::checkpoint::CHECKPOINTS_FOLDER;
use crate::durable::{Unusable, replace_file};
use crate::error::{FileContext, Result, bad_input};
use crate::report::CONFIG_FILE;
use crate::train::folder::RunFolder;

const INDEX_FILE: &str = "sweep.json";
const FORMAT_VERSION: u64 = 1;
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    /// Not started, running, or stopped by a signal.
    Pending,
    Done,
    /// A loss or a gradient was not finite. A run repeats bit for bit, so it is not tried again.
    Diverged,
    Failed,
}

impl Status {
    fn is_final(self) -> bool {
        matches!(self, Self::Done | Self::Diverged)
    }

    pub(crate) fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub folder: String,
    pub group: String,
    pub seed: u64,
    pub status: Status,
    pub error: Option<String>,
    /// The first release wrote none for chats that hold the day's date.
    data_crc32: Option<u32>,
}

pub(super) struct Index {
    /// One for each run of the plan.
    pub entries: Vec<Entry>,
    /// The runs of earlier plans that this one leaves out, and that are still in the folder.
    others: Vec<Entry>,
    packs_in_order: bool,
    page: LivePage,
    /// Locked, and so dropped last.
    folder: RunFolder,
}

impl Index {
    pub(super) fn open(plan: &Plan, folder: &Path) -> Result<Self> {
        // A folder that is not ours gets no lock file.
        read(folder)?;
        fs::create_dir_all(folder).writing(folder)?;
        let locked = lock_sweep(folder)?;
        let mut others = read(folder)?;
        for unended in others.iter().filter(|entry| entry.status == Status::Pending) {
            wait_for_run(&folder.join(&unended.folder));
        }
        let entries = entries_of(plan, folder, &others)?;
        let is_planned = |other: &Entry| entries.iter().any(|entry| entry.folder == other.folder);
        others.retain(|other| !is_planned(other) && folder.join(&other.folder).join(INPUT_FILE).exists());
        let index =
            Self { entries, others, packs_in_order: plan.packs_in_order, page: LivePage::new(folder), folder: locked };
        index.write()?;
        plan.starts.record(folder).map(|()| index)
    }

    /// One seed of every group first, so that a sweep that is cut short still compares them all.
    pub(super) fn unfinished(&self) -> Vec<usize> {
        let mut runs = Vec::from_iter((0..self.entries.len()).filter(|&run| !self.entries[run].status.is_final()));
        runs.sort_by_key(|&run| self.entries[run].seed);
        runs
    }

    pub(super) fn record(&mut self, run: usize, status: Status, error: Option<String>) -> Result<()> {
        let entry = &mut self.entries[run];
        if entry.status == status && entry.error == error {
            return Ok(());
        }
        entry.status = status;
        entry.error = error;
        self.write()?;
        self.page.refresh(Duration::ZERO);
        Ok(())
    }

    /// To be called often while runs are under way.
    pub(super) fn show_progress(&mut self) {
        self.page.refresh(REFRESH_INTERVAL);
    }

    fn write(&self) -> Result<()> {
        let runs = Vec::from_iter(self.entries.iter().chain(&self.others));
        let index = json!({"format_version": FORMAT_VERSION, "packs_in_order": self.packs_in_order, "runs": runs});
        replace_file(&self.folder.path.join(INDEX_FILE), format!("{index:#}\n").as_bytes())
    }
}

/// Whether the sweep in `folder` began when chats were packed in order. Such an index has a version, and no word of it.
/// One that was written by hand has neither, and then the runs' configs tell. What is wrong with an index is said when its
/// runs are read.
pub(super) fn packs_in_order(folder: &Path) -> bool {
    let read = || serde_json::from_slice::<Value>(&fs::read(folder.join(INDEX_FILE)).ok()?).ok();
    let Some(index) = read() else { return false };
    if index["format_version"].is_u64() {
        return index["packs_in_order"] != false;
    }
    let data_of = |run: fs::DirEntry| {
        fs::read_to_string(run.path().join(CONFIG_FILE)).ok()?.parse::<toml::Table>().ok()?.remove("data")
    };
    let started = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().filter_map(data_of));
    // A run that packs chats now says how.
    !started.is_empty()
        && started.iter().all(|data| data.get("packing").is_none_or(|own| own.as_str() == Some("in_order")))
}

/// Where each run stands, with nothing written.
pub(crate) fn preview(plan: &Plan, folder: &Path) -> Result<Vec<Entry>> {
    entries_of(plan, folder, &read(folder)?)
}

/// The plan's runs, each with the status that it has in `folder`, whose index holds `earlier`.
fn entries_of(plan: &Plan, folder: &Path, earlier: &[Entry]) -> Result<Vec<Entry>> {
    let entry = |run: &PlannedRun| {
        let known = earlier.iter().find(|entry| entry.folder == run.folder);
        let is_same = is_same_run(run, &folder.join(&run.folder), known)?;
        let kept = known.filter(|_| is_same);
        Ok(Entry {
            folder: run.folder.clone(),
            group: run.group.clone(),
            seed: run.seed,
            status: kept.map_or(Status::Pending, |kept| kept.status),
            error: kept.and_then(|kept| kept.error.clone()),
            data_crc32: Some(run.data_crc32),
        })
    };
    plan.runs.iter().map(entry).collect()
}

/// Whether the run in `folder` was started with these settings. If it was not, it must have nothing to lose.
fn is_same_run(run: &PlannedRun, folder: &Path, known: Option<&Entry>) -> Result<bool> {
    let input = folder.join(INPUT_FILE);
    if !input.exists() {
        return Ok(false);
    }
    let mut changes = run.changes_since(&input)?;
    let earlier_crc32 = known.and_then(|known| known.data_crc32);
    if changes.is_empty()
        && earlier_crc32.is_some_and(|before| before != run.data_crc32)
        && !run.has_corrected_data(&input)?
    {
        changes.push("its training or validation files have changed".to_owned());
    }
    let status = known.map(|known| known.status);
    let has_checkpoint = fs::read_dir(folder.join(CHECKPOINTS_FOLDER)).is_ok_and(|mut found| found.next().is_some());
    if changes.is_empty() || !(has_checkpoint || status == Some(Status::Done)) {
        return Ok(changes.is_empty());
    }
    Err(bad_input!(
        "{} was trained with other settings:\n  {}\nUndo the change, choose another --out, or delete that run",
        folder.display(),
        changes.join("\n  ")
    ))
}

/// No entries for a folder that is new or empty.
fn read(folder: &Path) -> Result<Vec<Entry>> {
    let path = folder.join(INDEX_FILE);
    let bytes = match fs::read(&path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            let is_hidden = |entry: fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
            if folder.exists() && !fs::read_dir(folder).is_ok_and(|found| found.flatten().all(is_hidden)) {
                return Err(bad_input!("{} exists and holds no sweep; choose another --out", folder.display()));
            }
            return Ok(Vec::new());
        }
        bytes => bytes.reading(&path)?,
    };
    let damaged = |cause: serde_json::Error| {
        bad_input!("{} is damaged ({cause}); write {{\"runs\": []}} to it to check each run again", path.display())
    };
    let index: Value = serde_json::from_slice(&bytes).map_err(damaged)?;
    match index["format_version"].as_u64() {
        Some(version) if version > FORMAT_VERSION => {
            Err(Unusable::Newer { version, known: FORMAT_VERSION }.refusal(folder))
        }
        _ => Vec::deserialize(&index["runs"]).map_err(damaged),
    }
}
