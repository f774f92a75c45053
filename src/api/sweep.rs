//! A sweep, from code.

use std::path::Path;

use super::{Comparison, Config, TrainOptions, Trainer};
use crate::error::Result;
use crate::report;
use crate::train::sweep::{self, Plan};

/// Trains every run of `config`'s `[sweep]` table into `folder`, and compares them.
///
/// The folder is that of `train-hybrid sweep`, and either goes on where the other stopped. The runs train one after the
/// other in this process, so they may use a registered mixer. A run that diverges or fails is recorded as such, and the
/// others go on.
///
/// ```
/// # use train_hybrid::*;
/// # let scratch = tempfile::tempdir()?;
/// # let folder = scratch.path();
/// # let config = Config::load("configs/quickstart.toml")?
/// #     .with_toml("model.layers = ['gdn']\ntrain = { steps = 4, batch_size = 1 }")?;
/// let comparison = sweep(&config.with("sweep.grid.optimizer.lr", [1e-3, 1e-2])?, folder)?;
/// println!("{comparison}");
/// std::fs::write(folder.join("loss.svg"), comparison.plot("loss")?.to_svg())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn sweep(config: &Config, folder: impl AsRef<Path>) -> Result<Comparison> {
    let folder = folder.as_ref();
    let plan = Plan::for_folder(config.sweep_runs()?, folder)?;
    sweep::run_here(&plan, folder, &|input, out| {
        let options = TrainOptions::default().out(out).resume(true).quiet(true);
        Trainer::with_options(&Config::load(input)?, &options)?.train().map(drop)
    })?;
    report::Comparison::open(&[folder.to_owned()])?.write_report(folder, false)?;
    Comparison::open([folder])
}
