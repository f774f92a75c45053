//! From a config to a run that is ready to begin. Everything that can be refused is refused here, and nothing is written.

use std::path::Path;
use std::rc::Rc;

use super::config::RunConfig;
use super::folder::{FolderChoice, checkpoint_count};
use super::memory::{DiskNeed, Estimate, Limits, Plan, Target, Workload};
use super::objective::{KeptReference, Teacher};
use super::prepared::{PreparedRun, feed_settings};
use super::recipe::Recipe;
use super::reference_pass::ReferencePass;
use super::schedule::Extent;
use super::step::Stepper;
use super::{defaults, resume};
use crate::backend::free_disk_bytes;
use crate::checkpoint::{Checkpoints, Lookup, SavedModel, TrainingState};
use crate::console::warning;
use crate::data::Dataset;
use crate::error::Result;
use crate::model::Compute;
use crate::parallel::Group;

pub(crate) struct RunOptions<'a> {
    /// Names the run folder when there is no `out`.
    pub config_path: &'a Path,
    pub out: Option<&'a Path>,
    pub resume: bool,
    /// Save and end at this step, without changing the schedule.
    pub stop_after: Option<u64>,
}

pub(crate) fn prepare_run(
    mut config: RunConfig,
    options: &RunOptions<'_>,
    compute: Compute,
    group: Rc<Group>,
) -> Result<PreparedRun> {
    let choose = || FolderChoice::new(options.config_path, options.out, options.resume);
    let folder = group.is_leader().then(choose).transpose()?;
    let (checkpoint, is_resumed) = open_checkpoint(&mut config, folder.as_ref(), &group)?;
    // Where the run that is resumed, or branched from, stands.
    let earlier = checkpoint.as_ref().map(SavedModel::state_to_go_on_from).transpose()?;
    let earlier = earlier.as_ref();

    let mut recipe = make_recipe(config, checkpoint.zip(earlier), &group)?;
    let (dataset, estimate) = load_data(&mut recipe, earlier, folder.as_ref(), &compute, &group)?;
    Limits::enforce(&compute, &recipe.config.train)?;
    let micro_batch_size = estimate.plan.micro_batch_size;
    let done = match recipe.start.as_ref().zip(earlier) {
        Some((checkpoint, earlier)) => resume::position(&dataset, &recipe, checkpoint, earlier)?,
        None => Extent::default(),
    };
    let extent = Extent::of(&recipe.config, &dataset.train, done)?;
    let last_step = options.stop_after.map_or(extent.steps, |step| step.clamp(done.steps, extent.steps));
    require_disk(&recipe, folder.as_ref(), [done.steps, last_step], &group)?;
    let warmup_steps = defaults::warmup_steps(&recipe.config, extent.steps, earlier);
    recipe.config.optimizer.warmup_steps.get_or_insert(warmup_steps);
    recipe.config.optimizer.run_steps = Some(extent.steps);
    defaults::fill_align_steps(&mut recipe, extent.steps);
    if recipe.config.distill.as_ref().is_some_and(|distill| distill.align_steps() >= extent.steps.max(1)) {
        warning!("`distill.align_steps` takes all of the run's {} steps, so it has no second stage", extent.steps);
    }

    let config = &recipe.config;
    let start = recipe.start.as_ref();
    let opened_weights_crc32 = start.map(SavedModel::weights_crc32).transpose()?;
    let state = TrainingState {
        step: done.steps,
        rows: done.rows,
        tokens: earlier.map_or(0, |earlier| earlier.tokens),
        micro_batch_size,
        data: dataset.train.fingerprint(),
        sources: dataset.train.source_fingerprints(),
        rows_revision: resume::ROWS_REVISION,
        start_weights_crc32: earlier.map_or(opened_weights_crc32, |earlier| earlier.start_weights_crc32),
        teacher_weights_crc32: group
            .without_timeout(|| recipe.teacher.as_ref().map(Teacher::weights_crc32).transpose())?,
        is_all_bf16: start.map_or(Ok(false), |start| start.stays_bf16_under(&compute))?,
        frozen: recipe.frozen(),
        fixed_settings: resume::fixed_settings(config),
        other_settings: resume::other_settings(config),
    };
    let feed = feed_settings(config, micro_batch_size, &group);
    let pass =
        ReferencePass { recipe: &recipe, dataset: &dataset, feed, rows: extent.rows, compute: &compute, group: &group };
    let stepper = make_stepper(&pass, &estimate, start.filter(|_| earlier.is_some()), group.clone())?;
    if let Some((checkpoint, earlier)) = start.zip(earlier) {
        stepper.optimizer_state().load(&|name| checkpoint.optimizer_source(name))?;
        resume::report(config, checkpoint, earlier, !is_resumed);
    }
    let prepared = PreparedRun {
        recipe,
        group,
        folder,
        compute,
        dataset,
        stepper,
        estimate,
        state,
        extent,
        last_step,
        is_resumed,
    };
    prepared.require_agreement(opened_weights_crc32).map(|()| prepared)
}

/// Only one model is in memory at a time, but for a teacher.
fn make_stepper(
    pass: &ReferencePass,
    estimate: &Estimate,
    checkpoint: Option<&SavedModel>,
    group: Rc<Group>,
) -> Result<Stepper> {
    let recipe = pass.recipe;
    let of_checkpoint = |checkpoint: &SavedModel| pass.of_resumed_run(KeptReference::read(&checkpoint.folder)?);
    let mut kept = checkpoint.filter(|_| recipe.keeps_reference()).map(of_checkpoint).transpose()?;
    let model = estimate.prepare(recipe.model(pass.compute, &group)?)?;
    if recipe.keeps_reference() && kept.is_none() {
        kept = Some(pass.of_new_run(&model)?);
    }
    recipe.stepper(model, kept, group)
}

/// The checkpoint to go on from, as the leader finds it, and whether it is the run's own.
fn open_checkpoint(
    config: &mut RunConfig,
    folder: Option<&FolderChoice>,
    group: &Group,
) -> Result<(Option<SavedModel>, bool)> {
    let from = config.model.from.clone();
    let lookup = Lookup::also_at(from.as_deref());
    let mut checkpoint = match folder {
        Some(FolderChoice::Earlier(earlier)) => Checkpoints::of_run(&earlier.path).newest(lookup)?,
        _ => None,
    };
    let is_own = checkpoint.is_some();
    if group.is_leader() && !is_own {
        checkpoint = config.train.branch_from.as_deref().map(|path| SavedModel::open_with(path, lookup)).transpose()?;
        // A run folder's newest checkpoint changes, so the run's config names this one.
        config.train.branch_from = checkpoint.as_ref().map(|checkpoint| checkpoint.folder.clone());
    }
    match group.broadcast((checkpoint.as_ref().map(|found| found.folder.clone().into_os_string()), is_own))? {
        (Some(path), is_own) if !group.is_leader() => Ok((Some(SavedModel::open_with(path.as_ref(), lookup)?), is_own)),
        (_, is_own) => Ok((checkpoint, is_own)),
    }
}

/// With its rates filled in, and checked against the checkpoint if the run goes on from one.
fn make_recipe(mut config: RunConfig, resumed: Option<(SavedModel, &TrainingState)>, group: &Group) -> Result<Recipe> {
    let earlier = resumed.as_ref().map(|&(_, earlier)| earlier);
    let mut recipe = match resumed {
        Some((checkpoint, earlier)) => {
            defaults::keep_seq_len(&mut config, earlier);
            config.data.packing.get_or_insert(defaults::packing_of(earlier));
            defaults::keep_align_steps(&mut config, earlier);
            group.without_timeout(|| Recipe::resuming(config, checkpoint))?
        }
        // It may download the model.
        None => group.without_timeout(|| Recipe::new(config))?,
    };
    defaults::fill_rates(&mut recipe, earlier)?;
    if let Some((checkpoint, earlier)) = recipe.start.as_ref().zip(earlier) {
        resume::check_recipe(&recipe, checkpoint, earlier)?;
    }
    let batch_size = recipe.config.train.batch_size;
    if batch_size < group.size {
        warning!("`train.batch_size` = {batch_size} leaves some of the {} ranks without rows", group.size);
    }
    Ok(recipe)
}

/// The leader's disk must have room for the checkpoints between two `steps`.
fn require_disk(recipe: &Recipe, folder: Option<&FolderChoice>, steps: [u64; 2], group: &Group) -> Result<()> {
    let found = folder.map(FolderChoice::place).and_then(|place| {
        let made = place.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
        Some((free_disk_bytes(made)?, checkpoint_count(place), place.display().to_string()))
    });
    let Some((free, existing, place)) = group.broadcast(found)? else { return Ok(()) };
    let checkpoint_bytes = recipe.workload().checkpoint_bytes();
    DiskNeed { train: &recipe.config.train, checkpoint_bytes, steps, existing }.require(free, &place)
}

/// Gives the data, and the plan that fits on every rank. What follows from the two goes into `recipe`.
fn load_data(
    recipe: &mut Recipe,
    earlier: Option<&TrainingState>,
    folder: Option<&FolderChoice>,
    compute: &Compute,
    group: &Group,
) -> Result<(Dataset, Estimate)> {
    let target = Target::of(compute);
    let plan = |workload: &Workload| {
        workload.plan(target, &Limits::measure(compute, &workload.config.train, group)?, earlier.map(Plan::of_earlier))
    };
    // A run that cannot fit whatever its data is refused before the data is tokenised.
    plan(&Workload { ranks: group.size, ..recipe.workload() })?;
    if earlier.is_none() {
        require_disk(recipe, folder, [0, 1], group)?;
    }

    let dataset = group.without_timeout(|| recipe.dataset())?;
    group.without_timeout(|| recipe.train_unlearnt_tokens(&dataset.train))?;
    let workload = Workload {
        ranks: group.size,
        document_len: dataset.train.mean_piece().round() as usize,
        longest_row: dataset.train.longest_row(),
        longest_valid_row: dataset.longest_valid_row,
        ..recipe.workload()
    };
    // The ranks' plans differ only where their keys do.
    let plans = group.all_gather(plan(&workload)?.plan)?;
    let agreed = plans.iter().min_by_key(|plan| plan.micro_batch_size).unwrap_or(&plans[0]);
    let estimate = workload.estimate(target, *agreed);
    let config = &mut recipe.config;
    estimate.plan.write_into(&mut config.train);
    // Left out, it stays so where the number would give other rows: the run's own config must repeat the run.
    if dataset.has_usual_rows {
        config.data.seq_len = Some(config.data.seq_len());
    }
    // Where it does nothing it must not tell runs apart, nor hold a resume to anything.
    config.data.packing = dataset.packs_chats.then_some(config.packing());
    Ok((dataset, estimate))
}
