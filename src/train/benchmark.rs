//! The real training step, optimizer included, on random tokens.

use std::time::Instant;

use hybrid_ops::profile::{self, KernelTime};

use super::memory::{Estimate, Limits, Target};
use super::objective::KeptReference;
use super::recipe::Recipe;
use super::step::{PendingStep, Stepper};
use crate::data::Batch;
use crate::error::{Result, failure};
use crate::model::Compute;
use crate::parallel::Group;
use crate::random::Random;

const SHORTEST_PACKED_DOCUMENT: f64 = 16.0;

pub(crate) struct Benchmark<'a> {
    data: RandomData<'a>,
    stepper: Stepper,
    pub estimate: Estimate,
    step: u64,
}

/// Full rows in which every input has a target.
struct RandomData<'a> {
    recipe: &'a Recipe,
    micro_batch_size: usize,
    packed: bool,
}

impl RandomData<'_> {
    fn micro_batches(&self, step: u64) -> Vec<Batch> {
        let Recipe { config, spec, teacher, .. } = self.recipe;
        let vocab_size = teacher.iter().fold(spec.vocab_size, |size, teacher| size.min(teacher.spec.vocab_size)) as u64;
        let seq_len = config.data.seq_len();
        let random = Random::new(config.seed, &format!("benchmark step {step}"));
        let mut draws = 0..;
        let mut draw = || draws.next().unwrap_or_default();
        let mut batches = vec![Batch::default(); config.train.batch_size.div_ceil(self.micro_batch_size)];
        for row in 0..config.train.batch_size {
            let mut left = seq_len;
            while left > 0 {
                let span = seq_len as f64 / SHORTEST_PACKED_DOCUMENT;
                let length = if self.packed {
                    left.min((SHORTEST_PACKED_DOCUMENT * span.powf(random.uniform(draw()))) as usize)
                } else {
                    left
                };
                // A pair has two sides of this length.
                for _ in 0..config.data.row_len() / seq_len {
                    let tokens: Vec<u32> = (0..=length).map(|_| (random.u64(draw()) % vocab_size) as u32).collect();
                    batches[row / self.micro_batch_size].push_piece(&tokens);
                }
                left -= length;
            }
        }
        batches
    }
}

impl<'a> Benchmark<'a> {
    /// It plans as a run does, and writes the plan into `recipe`.
    pub(crate) fn new(recipe: &'a mut Recipe, packed: bool) -> Result<Self> {
        let compute = recipe.compute()?;
        let limits = Limits::measure(&compute, &recipe.config.train, &Group::alone())?;
        let estimate = recipe.workload().plan(Target::of(&compute), &limits, None)?;
        estimate.plan.write_into(&mut recipe.config.train);
        let recipe = &*recipe;
        Limits::enforce(&compute, &recipe.config.train)?;
        let model = estimate.prepare(recipe.model(&compute, &Group::alone())?)?;
        let data = RandomData { recipe, micro_batch_size: estimate.plan.micro_batch_size, packed };
        let mut kept = recipe.keeps_reference().then(|| KeptReference::empty(0));
        if let Some(kept) = &mut kept {
            data.micro_batches(0).iter().try_for_each(|batch| kept.add(&model, batch))?;
        }
        Ok(Self { data, stepper: recipe.stepper(model, kept, Group::alone().into())?, estimate, step: 0 })
    }

    pub(crate) fn compute(&self) -> &Compute {
        self.stepper.model().compute()
    }

    pub(crate) fn flops_per_token(&self) -> f64 {
        self.data.recipe.flops_per_token()
    }

    /// Of one step.
    pub(crate) fn tokens(&self) -> usize {
        let config = &self.data.recipe.config;
        config.train.batch_size * config.data.row_len()
    }

    fn enqueue(&mut self) -> Result<PendingStep> {
        self.step += 1;
        let recipe = self.data.recipe;
        // A kept reference knows one step's pairs. Learning those would soon leave a gradient of zeros, which is fast.
        let (batches_of, lr) =
            if recipe.keeps_reference() { (0, 0.0) } else { (self.step, recipe.config.optimizer.lr()) };
        self.stepper.step(&self.data.micro_batches(batches_of), self.step, lr)
    }

    /// The time from each step's end to the next one's. With `overlap`, a step is queued before the last has ended.
    fn step_seconds(&mut self, steps: usize, overlap: bool) -> Result<Vec<f64>> {
        let mut clock = Instant::now();
        let mut seconds = Vec::new();
        let mut queued = None;
        while seconds.len() < steps {
            let current = queued.take().map_or_else(|| self.enqueue(), Ok)?;
            if overlap && seconds.len() + 1 < steps {
                queued = Some(self.enqueue()?);
            }
            if !current.wait()?.grad_norm.is_finite() {
                return Err(failure!("the gradient norm is not finite, so these steps do not do a real step's work"));
            }
            seconds.push(std::mem::replace(&mut clock, Instant::now()).elapsed().as_secs_f64());
        }
        Ok(seconds)
    }

    /// Of `steps` steps, after some `untimed` ones.
    ///
    /// On CUDA, steps overlap as they do in training, if an untimed one can fill the queue. The host then sees each end
    /// late, as queueing the next step holds it up. So one more step follows, or the last would look short by that delay.
    pub(crate) fn median_seconds(&mut self, untimed: usize, steps: usize) -> Result<f64> {
        let overlap = self.compute().device.is_cuda() && untimed > 0;
        let mut seconds = self.step_seconds(untimed + steps + usize::from(overlap), overlap)?;
        let seconds = &mut seconds[untimed..][..steps];
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[steps / 2])
    }

    /// One step's kernels. It is queued behind another step, so that no kernel's time includes a wait for the host.
    pub(crate) fn profile(&mut self) -> Result<Vec<KernelTime>> {
        let before = self.enqueue()?;
        let (profiled, kernels) = profile::record(|| self.enqueue())?;
        before.wait()?;
        profiled?.wait()?;
        Ok(kernels)
    }
}
