//! `train-hybrid sweep`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::ConfigArgs;
use crate::console::{grouped, output};
use crate::error::{Result, failure};
use crate::model::compute_choice::DeviceChoice;
use crate::report::Comparison;
use crate::train::config::load_sweep;
use crate::train::sweep::{self, Entry, Plan, Status, SweepOptions};

#[derive(Args)]
pub(super) struct SweepArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The sweep's folder; a sweep in it goes on where it stopped [default: runs/<config name>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Trains this many runs at once [default: 1, or one for each of --devices]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Devices that the jobs take in turn, as in cuda:0,cuda:1
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "device")]
    devices: Vec<DeviceChoice>,
    /// Checks and lists the runs, and trains none
    #[arg(long)]
    dry_run: bool,
    /// Changes nothing: a sweep always resumes
    #[arg(long, hide = true)]
    resume: bool,
}

pub(super) fn run(args: &SweepArgs) -> Result<()> {
    let path = &args.config.config;
    let folder = &args.out.clone().unwrap_or_else(|| Path::new("runs").join(path.file_stem().unwrap_or_default()));
    let plan = Plan::for_folder(load_sweep(path, &args.config.assignments())?, folder)?;
    if args.dry_run {
        return output(table(&plan, &sweep::preview(&plan, folder)?));
    }
    let jobs = args.jobs.map_or(args.devices.len().max(1), usize::from);
    let entries = sweep::run(&plan, &SweepOptions { folder, jobs, devices: &args.devices })?;
    // Runs that failed at their start have left nothing to compare.
    if entries.iter().any(|entry| entry.status != Status::Failed) {
        let comparison = Comparison::open(std::slice::from_ref(folder))?;
        comparison.write_report(folder, false)?;
        output(&comparison)?;
    }
    match entries.iter().filter(|entry| entry.status == Status::Failed).count() {
        0 => Ok(()),
        failed => Err(failure!("{failed} of {} runs failed; the same command tries them again", entries.len())),
    }
}

fn table(plan: &Plan, entries: &[Entry]) -> String {
    let width = entries.iter().map(|entry| entry.folder.chars().count()).max().unwrap_or(0);
    let mut lines = vec![format!("{:width$}  {:>13}  {:>9}  status", "run", "parameters", "steps")];
    lines.extend(plan.runs.iter().zip(entries).map(|(run, entry)| {
        let parameters = grouped(run.parameters).to_string();
        let steps = grouped(run.steps).to_string();
        format!("{:width$}  {parameters:>13}  {steps:>9}  {}", entry.folder, entry.status.word())
    }));
    lines.join("\n")
}
