//! A sweep that began under other defaults goes on under them, or its later runs would not compare with the earlier.

use std::fs;
use std::path::Path;

use toml::{Table, Value};

use super::index::packs_in_order;
use super::plan::{INPUT_FILE, Plan};
use crate::data::config::USUAL_SEQ_LEN;
use crate::error::{Result, failure};
use crate::train::config::SweepRun;
use crate::train::defaults::{FORMER_LR, LEAST_WARMUP_STEPS, WARMUP_SHARE};

/// A key that the first release spelt out in each run's input, and that is now left to the run.
struct FormerDefault {
    table: &'static str,
    key: &'static str,
    /// Its value for a run with these settings.
    value: fn(&Table) -> Option<Value>,
}

const FORMER_DEFAULTS: [FormerDefault; 3] = [
    FormerDefault { table: "data", key: "seq_len", value: |_| Some((USUAL_SEQ_LEN as i64).into()) },
    FormerDefault { table: "optimizer", key: "lr", value: |_| Some(FORMER_LR.into()) },
    FormerDefault {
        table: "optimizer",
        key: "min_lr",
        value: |settings| Some((settings.get("optimizer")?.get("lr")?.as_float()? / 10.0).into()),
    },
];

impl FormerDefault {
    fn given_in<'a>(&self, settings: &'a Table) -> Option<&'a Value> {
        settings.get(self.table)?.get(self.key)
    }
}

impl Plan {
    /// The plan of `runs` for the sweep in `folder`, which may have begun.
    pub(crate) fn for_folder(runs: Vec<SweepRun>, folder: &Path) -> Result<Self> {
        Self::new(runs, folder, packs_in_order(folder))?.with_defaults_of(folder)
    }

    /// Spells out each key that the plan leaves out, and that a run in `folder` was started with at its former default.
    fn with_defaults_of(mut self, folder: &Path) -> Result<Self> {
        let read = |name: &str| fs::read_to_string(folder.join(name).join(INPUT_FILE)).ok()?.parse::<Table>().ok();
        let inputs: Vec<Option<Table>> = self.runs.iter().map(|run| read(&run.folder)).collect();
        let planned = self.runs.iter().map(|run| run.toml.parse::<Table>()).collect::<Result<Vec<_>, _>>();
        let mut planned = planned.map_err(|cause| failure!("cannot read back a config: {cause}"))?;
        let mut is_of_first_release = false;
        for default in &FORMER_DEFAULTS {
            let had_it =
                |input: &Table| default.given_in(input).is_some_and(|had| Some(had) == (default.value)(input).as_ref());
            let leaves_it_out = |settings: &Table| default.given_in(settings).is_none();
            if !planned.iter().zip(&inputs).any(|(now, input)| leaves_it_out(now) && input.as_ref().is_some_and(had_it))
            {
                continue;
            }
            is_of_first_release = true;
            for settings in planned.iter_mut().filter(|settings| leaves_it_out(settings)) {
                if let Some(value) = (default.value)(settings)
                    && let Some(Value::Table(table)) = settings.get_mut(default.table)
                {
                    table.insert(default.key.to_owned(), value);
                }
            }
        }
        for (run, mut settings) in self.runs.iter_mut().zip(planned).filter(|_| is_of_first_release) {
            let warmup_steps = run.steps / WARMUP_SHARE;
            if let Some(Value::Table(optimizer)) = settings.get_mut("optimizer")
                && warmup_steps < LEAST_WARMUP_STEPS
                && !optimizer.contains_key("warmup_steps")
            {
                optimizer.insert("warmup_steps".to_owned(), (warmup_steps as i64).into());
                run.has_former_warmup = true;
            }
            run.toml = settings.to_string();
            run.predates_fixes = true;
        }
        Ok(self)
    }
}
