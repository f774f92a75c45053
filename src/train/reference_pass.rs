//! Before the first step of a DPO run that keeps its reference: the starting model scores every pair that the run meets.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::objective::KeptReference;
use super::recipe::Recipe;
use crate::console::note;
use crate::data::{Batch, Dataset, Feed, FeedSettings};
use crate::error::{Result, bad_input};
use crate::model::{Compute, Model};
use crate::parallel::Group;

pub(super) struct ReferencePass<'a> {
    pub recipe: &'a Recipe,
    pub dataset: &'a Dataset,
    /// The run's own. Its first epoch then has the same batches, so the first loss is ln 2 in f32 and in bf16.
    pub feed: FeedSettings,
    /// The position in the data after the run's last step.
    pub rows: u64,
    pub compute: &'a Compute,
    pub group: &'a Group,
}

impl ReferencePass<'_> {
    /// For a run from step 0, whose `model` is still the reference.
    pub(super) fn of_new_run(&self, model: &Model) -> Result<KeptReference> {
        note!("computing the reference's log-probabilities, once");
        let empty = KeptReference::empty(self.recipe.start_checksum()?);
        self.complete(empty, &mut |kept, batches| self.add(kept, model, batches))
    }

    /// For a run that goes on with the values of its checkpoint. Only if it now meets other pairs is the starting model
    /// built again, and it is gone before the checkpoint's weights are loaded.
    pub(super) fn of_resumed_run(&self, kept: KeptReference) -> Result<KeptReference> {
        let mut start = None;
        self.complete(kept, &mut |kept, batches| {
            // A sharded model needs all ranks.
            if start.is_none() && self.group.all_gather(!batches.is_empty())?.contains(&true) {
                start = Some(self.group.without_timeout(|| self.starting_model(kept.start))?);
            }
            start.as_ref().map_or(Ok(()), |model| self.add(kept, model, batches))
        })
    }

    fn add(&self, kept: &mut KeptReference, start: &Model, batches: &[Batch]) -> Result<()> {
        batches.iter().try_for_each(|batch| self.group.without_timeout(|| kept.add(start, batch)))
    }

    fn starting_model(&self, checksum: u32) -> Result<Model> {
        const NEED: &str =
            "the run now meets pairs that its reference has not scored, which needs the model that it started from";
        note!("computing the reference's log-probabilities of the pairs that are new to the run");
        let mut recipe = Recipe::new(self.recipe.config.clone()).map_err(|cause| bad_input!("{NEED}: {cause}"))?;
        // Left out of the config, it is the checkpoint's, which may not be the base's.
        recipe.spec.residual_mix = self.recipe.spec.residual_mix;
        if recipe.start_checksum()? != checksum {
            return Err(bad_input!(
                "{NEED}, and `model.from` or `lora.from` now has other weights; name the very checkpoint"
            ));
        }
        recipe.model(self.compute, self.group)
    }

    /// In rounds, gives `add` this rank's share of the batches that `kept` does not know, which may be none.
    fn complete(
        &self,
        mut kept: KeptReference,
        add: &mut dyn FnMut(&mut KeptReference, &[Batch]) -> Result<()>,
    ) -> Result<KeptReference> {
        let Self { dataset, feed, group, .. } = *self;
        let steps = self.rows.min(dataset.train.rows_to_see_all()).div_ceil(feed.batch_size as u64);
        let style = ProgressStyle::with_template("reference {wide_bar} {pos}/{len}  {eta} left");
        let bar = if crate::console::is_muted() { ProgressBar::hidden() } else { ProgressBar::new(steps) };
        let bar = bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let mut round = |kept: &mut KeptReference, mut batches: Vec<Batch>| {
            batches.retain(|batch| !kept.knows(batch));
            add(kept, &batches)?;
            // In lockstep, so that no rank waits long enough for the others to time out.
            kept.share(group)
        };

        let training = Feed::start(dataset.train.clone(), feed, 0..self.rows.min(steps * feed.batch_size as u64))?;
        for _ in 0..steps {
            round(&mut kept, training.next_step()?.micro_batches)?;
            bar.inc(1);
        }
        let lengths = self.recipe.data_shape().valid;
        for set in &dataset.valid {
            let mut batches = set.data.batches(lengths, feed.max_inputs()).peekable();
            while batches.peek().is_some() {
                let all = Vec::from_iter(batches.by_ref().take(group.size));
                round(&mut kept, all.into_iter().nth(group.rank).into_iter().collect::<Result<_>>()?)?;
            }
        }
        Ok(kept)
    }
}
