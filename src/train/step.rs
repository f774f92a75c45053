//! One optimizer step: every micro-batch forward and backward, then the update. Training and `bench step` both run this.
//!
//! On a GPU a step is only queued. Its losses and gradient norms come back in one copy, which the caller waits for
//! after queueing the next step, so the card never idles.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;
use hybrid_ops::backend::{self, Readback};

use super::objective::{MicroBatch, ObjectiveChoice, Stage};
use super::optimizer::{Offload, Optimizer, State};
use crate::data::{Batch, Counts};
use crate::error::Result;
use crate::model::objective::Rewards;
use crate::model::spec::ParameterPattern;
use crate::model::{Compute, Model};
use crate::parallel::Group;
use crate::random::Random;
use crate::train::config::{Blocks, OptimizerConfig, RunConfig};

const SHORT_BATCH: usize = 2048;
pub(super) const SHORT_BATCH_MULTIPLE: usize = 32;

pub(crate) struct Stepper {
    model: Arc<Model>,
    optimizer: Optimizer,
    objective: ObjectiveChoice,
    settings: OptimizerConfig,
    /// What stands still while the new mixers are aligned.
    kept: Option<ParameterPattern>,
    /// Whether the optimizer is set up for that.
    is_aligning: bool,
    recomputed: usize,
    /// Of the dropout masks.
    seed: u64,
}

/// A step that may still be running.
pub(crate) struct PendingStep {
    /// Each trainable parameter's squared gradient norm, then the terms of the loss.
    readback: Readback,
    sublayer_metrics: Vec<(String, Readback)>,
    compute: Compute,
    /// Each trainable parameter's layer.
    layer_of_parameter: Vec<Option<usize>>,
    layer_count: usize,
    /// What the loss is the mean over.
    units: usize,
    rewards: Rewards,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StepOutcome {
    /// The mean over the step's targets or pairs, before the update and without the z-loss; 0 if there are none. Among
    /// several ranks, this rank's part of it.
    pub loss: f64,
    /// Before clipping. If it is not finite, the step changed neither the weights nor the optimizer's state.
    pub grad_norm: f64,
    pub layer_grad_norms: Vec<f64>,
    /// Means over the step, by name. Among several ranks, this rank's part of them.
    pub sublayer_metrics: BTreeMap<String, Vec<f64>>,
    /// Of this rank's pairs, if the step has any.
    pub rewards: Rewards,
}

impl Stepper {
    pub(crate) fn new(model: Model, objective: ObjectiveChoice, config: &RunConfig, group: Rc<Group>) -> Result<Self> {
        let model = Arc::new(model);
        let offload = Offload::of_state(config.train.offload_optimizer == Some(true));
        let optimizer = Optimizer::new(model.clone(), &config.optimizer, offload, group)
            .map_err(|error| model.compute().explain_exhaustion(error))?;
        Ok(Self {
            model,
            optimizer,
            objective,
            settings: config.optimizer.clone(),
            kept: ParameterPattern::kept(&config.model.replace),
            is_aligning: false,
            recomputed: config.train.recompute.map_or(0, Blocks::count),
            seed: config.seed,
        })
    }

    #[cfg(test)]
    pub(crate) fn of_next_tokens(model: Model, config: &RunConfig) -> Self {
        Self::new(model, ObjectiveChoice::next_token(config), config, Group::alone().into()).unwrap()
    }

    pub(crate) fn optimizer_state(&self) -> &State {
        &self.optimizer.state
    }

    pub(crate) fn model(&self) -> &Arc<Model> {
        &self.model
    }

    pub(super) fn objective(&self) -> &ObjectiveChoice {
        &self.objective
    }

    /// `step` counts from 1.
    pub(crate) fn step(&mut self, micro_batches: &[Batch], step: u64, lr: f64) -> Result<PendingStep> {
        self.step_on_share(micro_batches, micro_batches.iter().fold(Counts::default(), Counts::with), step, lr)
    }

    /// This rank's share of a step that has these `counts` in all. It may be no batch at all.
    pub(super) fn step_on_share(
        &mut self,
        batches: &[Batch],
        counts: Counts,
        step: u64,
        lr: f64,
    ) -> Result<PendingStep> {
        self.model.draw_dropout_from(Random::new(self.seed, &format!("dropout at step {step}")));
        self.enter(self.objective.stage_of(step), step)?;
        let padded = self.padded(batches);
        self.enqueue(padded.as_deref().unwrap_or(batches), counts, step, lr)
            .map_err(|error| self.model.compute().explain_exhaustion(error))
    }

    /// On CUDA, short batches are padded to one of a few lengths: choosing cuBLASLt's algorithms for each new length takes
    /// a fifth of so small a step. The padding has no targets, and so no part in any gradient. But experts' balance and
    /// FP8's scales would count it, and the other objectives know each piece.
    fn padded(&self, batches: &[Batch]) -> Option<Vec<Batch>> {
        let compute = self.model.compute();
        let has_experts = || self.model.spec().layers.iter().any(|layer| layer.experts().is_some());
        let are_short = batches.iter().all(|batch| batch.inputs.len() < SHORT_BATCH);
        (compute.device.is_cuda() && are_short && !compute.fp8 && self.objective.is_next_token() && !has_experts())
            .then(|| batches.iter().map(|batch| batch.padded(SHORT_BATCH_MULTIPLE)).collect())
    }

    /// Sets the optimizer up for the `stage` of `step`. That depends on no earlier step, so a resume may come anywhere.
    fn enter(&mut self, stage: Stage, step: u64) -> Result<()> {
        if std::mem::replace(&mut self.is_aligning, stage.aligns) != stage.aligns {
            let mut settings = self.settings.clone();
            // `align_lr` is the new mixers' own rate, whatever their factor on `lr` is.
            settings.lr_factors.retain(|(pattern, _)| !stage.aligns || pattern.text() != "new");
            // A gradient of zero would not keep them from decaying.
            settings.lr_factors.extend(self.kept.clone().filter(|_| stage.aligns).map(|kept| (kept, 0.0)));
            self.optimizer.configure(&settings)?;
        }
        if step > 1 && step == stage.steps_before + 1 {
            self.optimizer.clear_state()?;
        }
        Ok(())
    }

    fn enqueue(&self, micro_batches: &[Batch], counts: Counts, step: u64, lr: f64) -> Result<PendingStep> {
        let Self { model, optimizer, objective, .. } = self;
        let trained = model.parameters().list.iter().filter(|parameter| parameter.trained.is_some());
        let layer_of_parameter: Vec<_> = trained.map(|parameter| parameter.info.layer).collect();
        let scored = || micro_batches.iter().filter(|batch| batch.target_count() > 0);
        let tokens: usize = scored().map(|batch| batch.inputs.len()).sum();
        let results =
            backend::empty(&[layer_of_parameter.len() + tokens], model.compute().wide(), &model.compute().device)?;

        let rewards = &Cell::default();
        let mut metrics = BTreeMap::<String, Tensor>::new();
        let mut next = layer_of_parameter.len();
        for batch in scored() {
            let losses = &results.narrow(0, next, batch.inputs.len())?;
            next += batch.inputs.len();
            let is_last = next == results.elem_count();
            let layer_is_done = &|layer| if is_last { optimizer.layer_is_done(layer) } else { Ok(()) };
            let pass = MicroBatch { batch, step, counts, recomputed: self.recomputed, losses, rewards, layer_is_done };
            for (name, part) in objective.backpropagate(model, &pass)? {
                let total = metrics.get(&name).map_or(Ok(part.clone()), |earlier| earlier + part)?;
                metrics.insert(name, total);
            }
        }
        optimizer.update(
            step - objective.stage_of(step).steps_before,
            lr,
            &results.narrow(0, 0, layer_of_parameter.len())?,
        )?;
        let metrics = metrics.into_iter().map(|(name, total)| Ok((name, Readback::start(&total)?)));
        Ok(PendingStep {
            readback: Readback::start(&results)?,
            sublayer_metrics: metrics.collect::<Result<_>>()?,
            compute: model.compute().clone(),
            layer_of_parameter,
            layer_count: model.spec().layers.len(),
            units: objective.units(step, counts),
            rewards: rewards.get(),
        })
    }
}

impl PendingStep {
    pub(crate) fn wait(self) -> Result<StepOutcome> {
        let results = self.readback.wait().map_err(|error| self.compute.explain_exhaustion(error.into()))?;
        let (squared_grad_norms, losses) = results.split_at(self.layer_of_parameter.len());
        let mut layer_squares = vec![0.0; self.layer_count];
        for (layer, square) in self.layer_of_parameter.iter().zip(squared_grad_norms) {
            if let Some(layer) = *layer {
                layer_squares[layer] += square;
            }
        }
        let metrics = self.sublayer_metrics.into_iter().map(|(name, values)| Ok((name, values.wait()?)));
        Ok(StepOutcome {
            loss: losses.iter().sum::<f64>() / self.units.max(1) as f64,
            grad_norm: squared_grad_norms.iter().sum::<f64>().sqrt(),
            layer_grad_norms: layer_squares.into_iter().map(f64::sqrt).collect(),
            sublayer_metrics: metrics.collect::<Result<_>>()?,
            rewards: self.rewards,
        })
    }
}

#[cfg(test)]
mod tests {
    use candle_core::DType;
    use hybrid_ops::kernels::Kernels;

    use super::*;
    use crate::data::NO_TARGET;
    use crate::model::parameter_list;
    use crate::model::spec::ModelSpec;
    use crate::model::tests::{EVERY_OPTION, batch, on_cpu, relative_error, shaken};

    fn config(recompute: bool) -> RunConfig {
        let optimizer = "betas = [0.9, 0.95]\neps = 1e-8\nweight_decay = 0.1\nclip = 1.0\nz_loss = 1e-3";
        RunConfig::from_toml(&format!("{EVERY_OPTION}\n[train]\nrecompute = {recompute}\n[optimizer]\n{optimizer}"))
            .unwrap()
    }

    fn stepper_on(compute: &Compute, recompute: bool) -> Stepper {
        let model = shaken(&ModelSpec::from_toml(EVERY_OPTION).unwrap(), compute, &|_| true);
        Stepper::of_next_tokens(model, &config(recompute))
    }

    fn stepper() -> Stepper {
        stepper_on(&on_cpu(DType::F32, Kernels::Fused), false)
    }

    fn joined(batches: &[Batch]) -> Batch {
        Batch {
            inputs: batches.iter().flat_map(|batch| batch.inputs.clone()).collect(),
            targets: batches.iter().flat_map(|batch| batch.targets.clone()).collect(),
            lengths: batches.iter().flat_map(|batch| batch.lengths.clone()).collect(),
        }
    }

    fn without_targets(batch: Batch) -> Batch {
        Batch { targets: vec![NO_TARGET; batch.inputs.len()], ..batch }
    }

    /// After one step, the first moment is a fixed multiple of the gradient.
    #[test]
    fn rows_weigh_by_their_targets_however_they_are_split_or_padded() {
        let rows = [batch("one", &[1]), without_targets(batch("none", &[9])), batch("hundred", &[100])];
        let (mut split, mut whole) = (stepper(), stepper());
        let apart = split.step(&rows, 1, 1e-3).unwrap().wait().unwrap();
        let padded = joined(&rows).padded(SHORT_BATCH_MULTIPLE);
        assert_eq!(padded.lengths, [1, 9, 100, 18]);
        let together = whole.step(&[padded], 1, 1e-3).unwrap().wait().unwrap();
        assert!((apart.loss - together.loss).abs() < 1e-5 && (apart.grad_norm / together.grad_norm - 1.0).abs() < 1e-4);
        let [split, whole] = [&split, &whole].map(Stepper::optimizer_state);
        let tensors = split.shapes().into_iter().zip(split.gather().zip(whole.gather()));
        let first_moments = Vec::from_iter(tensors.filter(|((name, _), _)| name.starts_with("first_moment.")));
        assert!(first_moments.len() > 50);
        for ((name, _), (split, whole)) in first_moments {
            let error = relative_error(&split.unwrap(), &whole.unwrap());
            assert!(error < 1e-4, "{name}: {error}");
        }
    }

    #[test]
    fn losses_are_the_same_fused_plain_recomputed_and_split() {
        let losses = |kernels, recompute, split: bool| -> Vec<f64> {
            let mut stepper = stepper_on(&on_cpu(DType::F32, kernels), recompute);
            let loss = |step: u64| {
                let rows = ["a", "b"].map(|row| batch(&format!("{row}{step}"), &[5, 70]));
                let micro_batches = if split { rows.to_vec() } else { vec![joined(&rows)] };
                stepper.step(&micro_batches, step, 3e-3).unwrap().wait().unwrap().loss
            };
            (1..=5).map(loss).collect()
        };
        let plain = losses(Kernels::Candle, false, false);
        assert!(plain[4] < plain[0] - 0.1, "{plain:?}");
        for (recompute, split) in [(false, false), (true, false), (false, true)] {
            let fused = losses(Kernels::Fused, recompute, split);
            assert!(fused.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-4), "{fused:?} against {plain:?}");
        }
    }

    #[test]
    #[ignore = "needs the Metal emulator: scripts/check-apple"]
    fn emulated_metal_steps_give_the_losses_of_the_cpu() {
        let losses = |dtype| {
            let mut stepper = stepper_on(&on_cpu(dtype, Kernels::Fused), false);
            [1, 2, 3].map(|step| stepper.step(&[batch("metal", &[5, 40])], step, 3e-3).unwrap().wait().unwrap().loss)
        };
        let expected = losses(DType::F32);
        for (dtype, limit) in [(DType::F32, 1e-4), (DType::BF16, 0.02)] {
            crate::model::tests::metal_emulator::emulated(|| {
                let actual = losses(dtype);
                assert!(
                    actual.iter().zip(expected).all(|(a, e)| (a / e - 1.0).abs() < limit),
                    "{actual:?} {expected:?}"
                );
            });
        }
    }

    #[test]
    fn with_zero_gradients_only_matrices_decay() {
        let (mut stepped, before) = (stepper(), stepper());
        let outcome = stepped.step(&[without_targets(batch("none", &[9]))], 1, 0.5).unwrap().wait().unwrap();
        assert_eq!((outcome.loss, outcome.grad_norm), (0.0, 0.0));
        let matrices = ["embedding", "q", "k", "v", "z", "a", "b", "gate", "lambda_gate", "out", "up", "down"];
        for info in parameter_list(before.model().spec()) {
            let kept = if matrices.contains(&info.name.rsplit('.').next().unwrap()) { 0.95 } else { 1.0 };
            let expected = (before.model().weight(&info.name).unwrap() * kept).unwrap();
            assert!(relative_error(&stepped.model().weight(&info.name).unwrap(), &expected) < 1e-6, "{}", info.name);
        }
    }

    /// A step of 1e-4 is under bf16's resolution at 1, so it must be taken in the master weights.
    fn assert_norm_weights_move_in_bf16(compute: &Compute, spec: &str) {
        let mut model = Model::new(&ModelSpec::from_toml(spec).unwrap(), compute, &|_| true).unwrap();
        model.initialise(1).unwrap();
        let mut stepper = Stepper::of_next_tokens(model, &config(false));
        (1..=100).for_each(|step| drop(stepper.step(&[batch("bf16", &[4])], step, 1e-4).unwrap().wait().unwrap()));
        let weights = stepper.model().weight("norm").unwrap().to_vec1::<f32>().unwrap();
        assert!(weights.iter().any(|weight| (weight - 1.0).abs() > 5e-3), "{weights:?}");
    }

    #[test]
    fn norm_weights_move_in_bf16() {
        let spec = "[model]\nwidth = 16\nlayers = ['a']\n[layer.a]\nmixer = { type = 'gdn', heads = 1, head_dim = 16 }";
        assert_norm_weights_move_in_bf16(&on_cpu(DType::BF16, Kernels::Candle), spec);
    }

    #[test]
    #[ignore = "needs a CUDA card and --features cuda"]
    fn on_cuda_norm_weights_move_in_bf16() {
        let compute = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(DType::BF16, Kernels::Fused) };
        assert_norm_weights_move_in_bf16(&compute, EVERY_OPTION);
    }
}
