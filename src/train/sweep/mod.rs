//! A sweep: many runs from one file, each in a process and a run folder of its own.
//!
//! `plan` checks every run before the first starts, `index` records how each has ended, `page` shows that as it
//! goes, `child` is one process, and `takeover` waits for those of an earlier sweep.

mod chat_date;
mod child;
mod ending;
mod former_defaults;
mod here;
mod index;
mod inherited;
mod page;
mod plan;
mod starts;
mod takeover;

use std::collections::VecDeque;
use std::path::Path;

use self::child::Child;
pub(crate) use self::here::run_here;
use self::index::Index;
pub(crate) use self::index::{Entry, Status, preview};
pub(crate) use self::plan::Plan;
use self::takeover::{POLL_INTERVAL, announce_stop};
use super::signals::StopRequest;
use crate::console::note;
use crate::error::{Error, Result};
use crate::model::compute_choice::DeviceChoice;

pub(crate) struct SweepOptions<'a> {
    pub folder: &'a Path,
    /// The runs that go on at once.
    pub jobs: usize,
    /// The jobs take these in turn. Empty: each run's own `train.device`.
    pub devices: &'a [DeviceChoice],
}

/// Trains every run that has neither finished nor diverged, and gives how each has ended.
pub(crate) fn run(plan: &Plan, options: &SweepOptions<'_>) -> Result<Vec<Entry>> {
    let mut index = Index::open(plan, options.folder)?;
    let stop = StopRequest::on_signals()?;
    let mut waiting = VecDeque::from(index.unfinished());
    let total = plan.runs.len();
    let mut ended = total - waiting.len();
    let jobs = options.jobs.min(waiting.len());
    note!("sweep  {}: {} of {total} runs to train, {jobs} at a time", options.folder.display(), waiting.len());

    let mut slots: Vec<Option<(usize, Child)>> = (0..jobs).map(|_| None).collect();
    let mut is_stopping = false;
    while slots.iter().any(Option::is_some) || (!waiting.is_empty() && stop.signal().is_none()) {
        if stop.signal().is_some() && !std::mem::replace(&mut is_stopping, true) {
            announce_stop(options.folder);
        }
        for (job, slot) in slots.iter_mut().enumerate() {
            match (slot.as_mut(), stop.signal()) {
                (Some((run, child)), signal) => {
                    if signal.is_some() {
                        child.ask_to_stop();
                    }
                    let Some(ending) = child.ending(&stop)? else { continue };
                    ended += 1;
                    note!("[{ended}/{total}] {}: {ending}", index.entries[*run].folder);
                    index.record(*run, ending.status, ending.error)?;
                    *slot = None;
                }
                (None, None) => {
                    let Some(run) = waiting.pop_front() else { continue };
                    let device = options.devices.get(job % options.devices.len().max(1)).copied();
                    index.record(run, Status::Pending, None)?;
                    let child = Child::start(&plan.runs[run], options.folder, device, jobs)?;
                    note!("started {}", child.log().display());
                    *slot = Some((run, child));
                }
                (None, Some(_)) => {}
            }
        }
        index.show_progress();
        std::thread::sleep(POLL_INTERVAL);
    }
    stop.signal().map_or(Ok(index.entries), |signal| Err(Error::SweepInterrupted { signal }))
}
