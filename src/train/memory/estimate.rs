//! From a plan to the bytes that it takes on a device, on the host and between ranks.

use std::fmt;

use super::plan::Plan;
use super::state::StateSizes;
use super::workload::{DeviceKind, Target, WIDE_BYTES, Workload};
use crate::error::Result;
use crate::model::compute_choice::{KernelChoice, Precision};
use crate::model::spec::{MixerSpec, ModelSpec};
use crate::model::{Footprint, GIB, Model, PassShape};
use crate::train::step::SHORT_BATCH_MULTIPLE;

/// What a run of any size takes: the program itself on a CPU, and cuBLASLt's workspace on a GPU.
const CPU_OVERHEAD: f64 = 15e6;
const GPU_OVERHEAD: f64 = 34e6;
/// What the CUDA driver and its libraries take of the host's memory.
const CUDA_HOST_OVERHEAD: f64 = 0.6 * GIB;
/// The wide `[tokens, width]` that the loss of a new mixer's alignment holds at once.
const ALIGNMENT_COPIES: f64 = 5.0;

/// For the fullest rank, in bytes; floats, since a mistyped size may pass any integer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub plan: Plan,
    /// Weights, a teacher's too, gradients and the optimizer's state.
    pub state: f64,
    /// Or the optimizer's scratch, if that is more: the two are never held together.
    pub activations: f64,
    overhead: f64,
    /// Beside a card's memory; 0 for a device that uses the host's.
    pub host: f64,
    /// To other ranks, in a step.
    pub sent: f64,
    /// The most in a pass.
    pub tokens: usize,
}

impl Estimate {
    /// On the device.
    pub(crate) fn total(&self) -> f64 {
        self.state + self.activations + self.overhead
    }

    /// Sets `model` up for the plan's pieces and offloaded inputs. The stepper reads the rest from the config.
    pub(in crate::train) fn prepare(&self, mut model: Model) -> Result<Model> {
        model.take_pieces_of(self.plan.pieces());
        let padded_tokens = self.tokens.next_multiple_of(SHORT_BATCH_MULTIPLE);
        model.offload_inputs(self.plan.offload_inputs, padded_tokens).map(|()| model)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [total, state, activations] = [self.total(), self.state, self.activations].map(|bytes| bytes / GIB);
        write!(formatter, "{total:.2} GiB ({state:.2} for weights and optimizer, {activations:.2} for activations)")
    }
}

/// The bytes a token that Metal's GDN kernels keep for the backward pass, which needs as many again for one layer. They
/// are f32 in either precision, with a state for every 32 tokens.
fn metal_states(spec: &ModelSpec, recomputed: usize) -> f64 {
    let bytes = |mixer: &MixerSpec| match mixer {
        MixerSpec::Gdn(gdn) => {
            4.0 * gdn.value_heads as f64 * ((gdn.head_dim as f64 / 32.0 + 1.0) * gdn.value_head_dim as f64 + 98.0)
        }
        MixerSpec::Attention(_) | MixerSpec::Custom(_) => 0.0,
    };
    let layers = || spec.layers.iter().map(|layer| layer.mixers.iter().map(bytes).sum::<f64>());
    let largest = layers().fold(0.0, f64::max);
    largest + largest.max(layers().skip(recomputed).sum())
}

/// Roughly the bytes that autograd holds inside a mixer's plain form: a dozen f32 copies of a document's scores, or of
/// the states of some dozens of tokens.
fn plain_scratch(mixer: &MixerSpec, seq_len: f64) -> f64 {
    48.0 * match mixer {
        MixerSpec::Attention(attention) => attention.heads as f64 * seq_len * seq_len,
        MixerSpec::Gdn(gdn) => 64.0 * gdn.value_heads as f64 * (gdn.head_dim * gdn.value_head_dim) as f64,
        MixerSpec::Custom(_) => 0.0,
    }
}

impl Workload<'_> {
    pub(crate) fn estimate(&self, target: Target, plan: Plan) -> Estimate {
        Estimator::new(self, target).estimate(plan)
    }
}

/// A workload on a kind of device, with all worked out that no plan changes.
pub(super) struct Estimator<'a> {
    pub workload: &'a Workload<'a>,
    pub target: Target,
    pub state: StateSizes,
    pub footprint: Footprint,
    teacher: Option<Footprint>,
    lowest_trained: usize,
}

impl<'a> Estimator<'a> {
    pub(super) fn new(workload: &'a Workload<'a>, target: Target) -> Self {
        let document_len = workload.document_len.clamp(1, workload.config.data.seq_len());
        let on_cpu = target.kind == DeviceKind::Cpu;
        let footprint = |network, fp8| Footprint::new(network, document_len, target.activation_bytes, on_cpu, fp8);
        Self {
            workload,
            target,
            state: StateSizes::new(workload, target),
            footprint: footprint(&workload.network, workload.config.train.precision == Precision::Fp8),
            teacher: workload.teacher.as_ref().map(|teacher| footprint(&teacher.network, false)),
            lowest_trained: workload.network.lowest_trained_block(&|name| workload.is_trained(name)),
        }
    }

    /// Those that the backward pass goes through.
    pub(super) fn trained_blocks(&self) -> usize {
        self.workload.spec.layers.len() - self.lowest_trained
    }

    pub(super) fn pass_shape(&self, plan: Plan) -> PassShape {
        PassShape {
            tokens: self.workload.tokens(plan.micro_batch_size) as f64,
            piece_tokens: plan.pieces(),
            recomputed: plan.recompute,
            offloaded: plan.offload_inputs,
        }
    }

    /// In a step, on the fullest rank.
    pub(super) fn passes(&self, plan: Plan) -> f64 {
        self.workload.rows().div_ceil(plan.micro_batch_size) as f64
    }

    pub(super) fn estimate(&self, plan: Plan) -> Estimate {
        let pass = self.pass_shape(plan);
        let state = self.state.bytes(plan.placement);
        let inputs_on_host = plan.offload_inputs as f64 * self.footprint.stream_bytes(pass.tokens);
        let apart = Estimate {
            plan,
            state: state.device,
            activations: self.activation_bytes(&pass).max(state.update_scratch),
            overhead: if self.target.kind == DeviceKind::Cpu { CPU_OVERHEAD } else { GPU_OVERHEAD },
            host: CUDA_HOST_OVERHEAD + state.host + state.host_passing + inputs_on_host,
            sent: state.sent_each_step + self.passes(plan) * state.sent_each_pass,
            tokens: self.workload.tokens(plan.micro_batch_size),
        };
        if self.target.has_own_memory() {
            return apart;
        }
        Estimate {
            state: apart.state + state.host,
            activations: apart.activations + inputs_on_host,
            host: 0.0,
            ..apart
        }
    }

    fn activation_bytes(&self, pass: &PassShape) -> f64 {
        let Workload { spec, config, longest_row, .. } = self.workload;
        let stream = self.footprint.stream_bytes(pass.tokens);
        let mut beside_head = 0.0;
        if config.distill.is_some() || config.dpo.is_some() {
            // The rows that have a target, and their gradient. A teacher runs while the student's head waits for it.
            beside_head = 2.0 * stream + self.teacher.as_ref().map_or(0.0, |teacher| teacher.forward(pass));
        }
        let mut bytes = self.footprint.training(pass, self.lowest_trained, beside_head);
        if self.target.kind == DeviceKind::Cuda {
            bytes = bytes.max(self.footprint.training_in_chunks(pass, self.lowest_trained, beside_head));
        }
        let validation = PassShape { tokens: self.workload.longest_valid_row as f64, ..*pass };
        let teacher = self.teacher.as_ref().map_or(0.0, |teacher| teacher.forward(&validation));
        bytes = bytes.max(self.footprint.forward(&validation) + teacher);
        if self.may_align() {
            // That stage takes whole rows through one block at a time.
            let of_loss = ALIGNMENT_COPIES * stream * WIDE_BYTES / self.target.activation_bytes;
            bytes = bytes.max(self.footprint.one_block(pass.tokens) + of_loss);
        }
        if config.train.kernels == KernelChoice::Candle {
            let mixers = spec.layers.iter().flat_map(|layer| &layer.mixers);
            let longest = config.data.seq_len().max(*longest_row) as f64;
            bytes += mixers.map(|mixer| plain_scratch(mixer, longest)).fold(0.0, f64::max);
        }
        if self.target.kind == DeviceKind::Metal {
            bytes += metal_states(spec, self.lowest_trained + pass.recomputed) * pass.tokens;
        }
        bytes
    }

    fn may_align(&self) -> bool {
        let config = self.workload.config;
        !config.model.replace.is_empty() && config.distill.as_ref().is_some_and(|own| own.align_steps != Some(0))
    }
}
