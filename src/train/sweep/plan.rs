//! The runs of a sweep, each with its config resolved and checked, and its data read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::chat_date::ChatDate;
use super::inherited::{Inherited, Origins};
use super::starts::Starts;
use crate::checkpoint::hold;
use crate::config::changes;
use crate::console::warning;
use crate::data::Dataset;
use crate::data::config::Packing;
use crate::durable::replace_file;
use crate::error::{FileContext, Result, bad_input, failure};
use crate::lock::Lock;
use crate::lora::config::AdapterStart;
use crate::model::parameter_list;
use crate::report::COMPUTING_KEYS;
use crate::report::{self, STATUS_FILE};
use crate::train::config::{RunConfig, SweepRun, in_group};
use crate::train::recipe::Recipe;
use crate::train::schedule::Extent;

/// In each run's folder: the config that its process was started with.
pub(super) const INPUT_FILE: &str = "input.toml";
/// The group of a sweep over seeds alone.
const ONLY_GROUP: &str = "base";
const MAX_NAME_BYTES: usize = 160;

pub(crate) struct Plan {
    pub runs: Vec<PlannedRun>,
    pub(super) starts: Starts,
    /// The sweep began when chats were packed in order, and so that is its default.
    pub(super) packs_in_order: bool,
    /// On the checkpoints that the runs start from, which the last of them may read hours from now.
    _holds: BTreeMap<PathBuf, Option<Lock>>,
}

pub(crate) struct PlannedRun {
    pub(super) folder: String,
    pub(super) group: String,
    pub(super) seed: u64,
    /// The whole config, so that an edit of the sweep's file does not reach a sweep that is running.
    pub(super) toml: String,
    pub(super) data_crc32: u32,
    pub parameters: usize,
    pub steps: u64,
    /// Its sweep was begun by the first release, which may have read the same files otherwise.
    pub(super) predates_fixes: bool,
    /// `toml` spells out a warm-up that the first release left to the run.
    pub(super) has_former_warmup: bool,
    /// What `data.packing` means for this run where it is left out.
    default_packing: Packing,
}

impl Plan {
    /// Refuses all that a run would refuse, except what depends on its device. Fills the cache of tokens on the way.
    pub(super) fn new(mut runs: Vec<SweepRun>, folder: &Path, packs_in_order: bool) -> Result<Self> {
        let mut starts = Starts::of_sweep(folder);
        for SweepRun { group, config } in &mut runs {
            let input = folder.join(folder_name(group, config.seed)).join(INPUT_FILE);
            starts.pin(config, &input);
        }
        let mut holds = BTreeMap::new();
        for start in runs.iter().flat_map(|run| starting_points(&run.config)) {
            holds.entry(start.clone()).or_insert_with(|| hold(start));
        }
        let mut planned = Vec::new();
        let mut folders = BTreeSet::new();
        let mut data = None;
        let mut date = ChatDate::of_sweep(folder);
        let mut origins = Origins::default();
        for SweepRun { group, mut config } in runs {
            let inherited = origins.inherited_by(&config, &folder.join(folder_name(&group, config.seed)));
            let default_packing = match &inherited {
                Some(Inherited { spec, packing }) => {
                    config.model.shape = config.model.shape.map(|shape| shape.continuing(spec));
                    *packing
                }
                None if packs_in_order => Packing::InOrder,
                None => config.data.default_packing(config.train.batch_size),
            };
            let run = plan_run(&group, config, default_packing, &mut date, &mut data);
            let run = run.map_err(|error| in_group(&group, error))?;
            // Some file systems take no notice of case.
            if !folders.insert(run.folder.to_lowercase()) {
                return Err(bad_input!("two runs of the sweep would share the folder {}", run.folder));
            }
            planned.push(run);
        }
        Ok(Self { runs: planned, starts, packs_in_order, _holds: holds })
    }
}

/// The saved models and adapters that a run of `config` reads.
fn starting_points(config: &RunConfig) -> impl Iterator<Item = &PathBuf> {
    let adapter = match config.lora.as_ref().map(|lora| &lora.start) {
        Some(AdapterStart::Saved { from }) => Some(from),
        _ => None,
    };
    let teacher = config.distill.as_ref().map(|distill| &distill.teacher);
    config.model.from.iter().chain(&config.train.branch_from).chain(adapter).chain(teacher)
}

/// `data` is that of the run before, with what it depends on.
fn plan_run(
    group: &str,
    mut config: RunConfig,
    default_packing: Packing,
    date: &mut ChatDate,
    data: &mut Option<(Value, Dataset)>,
) -> Result<PlannedRun> {
    let folder = folder_name(group, config.seed);
    if default_packing != config.data.default_packing(config.train.batch_size) {
        config.data.packing.get_or_insert(default_packing);
    }
    let mut recipe = Recipe::new(config)?;
    let chat = &mut recipe.config.data.chat;
    if let (None, Some(otherwise)) = (chat.chat_date, recipe.tokenizer.chat_date()) {
        chat.chat_date = Some(date.of_run(&folder, otherwise));
        recipe.tokenizer = recipe.tokenizer.clone().with_chat(chat, None)?;
    }
    let Recipe { config, spec, .. } = &recipe;
    let teacher = config.distill.as_ref().map(|distill| &distill.teacher);
    let key = json!([config.data, config.model.from, recipe.data_shape(), teacher, config.dpo.is_some()]);
    let (_, dataset) = match data.take() {
        Some(earlier) if earlier.0 == key => data.insert(earlier),
        _ => data.insert((key, recipe.dataset()?)),
    };
    Ok(PlannedRun {
        folder,
        group: if group.is_empty() { ONLY_GROUP } else { group }.to_owned(),
        seed: config.seed,
        toml: config.to_toml(spec)?,
        data_crc32: dataset.checksum(),
        parameters: parameter_list(spec).iter().map(|parameter| parameter.elements()).sum(),
        steps: Extent::of(config, &dataset.train, Extent { steps: 0, rows: 0 })?.steps,
        predates_fixes: false,
        has_former_warmup: false,
        default_packing,
    })
}

/// A name that any file system and shell takes. If that loses a part of the group, its checksum keeps it apart.
fn folder_name(group: &str, seed: u64) -> String {
    let is_safe = |c: char| c.is_alphanumeric() || "._-=,+".contains(c);
    let safe: String = group.trim_start_matches(['.', '-']).chars().map(|c| if is_safe(c) { c } else { '_' }).collect();
    match &safe[..safe.floor_char_boundary(MAX_NAME_BYTES)] {
        "" if group.is_empty() => format!("seed={seed}"),
        name if name == group => format!("{name},seed={seed}"),
        name => format!("{name}_{:08x},seed={seed}", crc32fast::hash(group.as_bytes())),
    }
}

impl PlannedRun {
    /// Makes the run's `folder` ready for an attempt, and gives the config file in it to start the run with.
    pub(super) fn prepare(&self, folder: &Path) -> Result<PathBuf> {
        let input = folder.join(INPUT_FILE);
        std::fs::create_dir_all(folder).writing(folder)?;
        // How an earlier attempt went wrong must not be taken for how this one did.
        if report::Status::read(folder).is_some_and(|earlier| earlier.error.is_some()) {
            std::fs::remove_file(folder.join(STATUS_FILE)).writing(folder)?;
        }
        replace_file(&input, self.toml.as_bytes()).map(|()| input)
    }

    /// How it differs from the run that was started with the config at `input`.
    pub(super) fn changes_since(&self, input: &Path) -> Result<Vec<String>> {
        // Read and written again, so that keys from a later version have their defaults on both sides.
        let config = RunConfig::load(input, &[])?;
        let spec = config.model.shape.as_ref().ok_or_else(|| bad_input!("{} gives no model", input.display()))?.spec(1);
        let mut before = settings_of(&config.to_toml(&spec)?)?;
        let mut now = settings_of(&self.toml)?;
        // An input of the first release leaves the date to its run.
        if before["data"]["chat_date"].is_null() {
            now["data"]["chat_date"].take();
        }
        if self.has_former_warmup && config.optimizer.warmup_steps.is_none() {
            now["optimizer"]["warmup_steps"].take();
        }
        for packing in [&mut before, &mut now].map(|settings| &mut settings["data"]["packing"]) {
            if packing.is_null() {
                *packing = json!(self.default_packing);
            }
        }
        Ok(changes("", &before, &now))
    }

    /// Whether a fix to a reader can be why its data has another checksum than when it was started with `input`.
    pub(super) fn has_corrected_data(&self, input: &Path) -> Result<bool> {
        if !self.predates_fixes {
            return Ok(false);
        }
        let recipe = Recipe::new(RunConfig::load(input, &[])?)?;
        let corrected = recipe.dataset()?.corrected(&recipe.tokenizer);
        Ok(corrected.inspect(|fix| warning!("a fix has changed the rows of {}: {fix}", self.folder)).is_some())
    }
}

fn settings_of(toml: &str) -> Result<Value> {
    let mut settings: Value = toml::from_str(toml).map_err(|cause| failure!("cannot read back a config: {cause}"))?;
    if let Some(train) = settings["train"].as_object_mut() {
        train.retain(|key, _| !COMPUTING_KEYS.contains(&key.as_str()));
    }
    settings["report"].take();
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_group_gets_a_folder_of_its_own_inside_the_sweep() {
        assert_eq!(folder_name("gdn,optimizer.lr=0.01", 2), "gdn,optimizer.lr=0.01,seed=2");
        let long = "é".repeat(200);
        let groups = ["", "..", "../a", "a/b", "a b", "a_b", "-a", "<script>", &long, &format!("{long}x")];
        let names = BTreeSet::from(groups.map(|group| folder_name(group, 1)));
        assert_eq!(names.len(), groups.len());
        assert!(names.iter().all(|name| name.len() < 200 && !name.contains(['/', ' ', '<'])), "{names:?}");
        assert!(names.iter().all(|name| !name.starts_with(['.', '-'])), "{names:?}");
    }
}
