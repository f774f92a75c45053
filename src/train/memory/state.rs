//! The bytes of the weights, their gradients and the optimizer's state, wherever a [`Placement`] puts them.

use std::collections::HashMap;

use super::plan::{Given, Placement};
use super::workload::{DeviceKind, Target, WIDE_BYTES, Workload, quantization};
use crate::error::{Result, bad_input};
use crate::model::compute_choice::Precision;
use crate::model::spec::Quantization;
use crate::model::{Network, ParameterInfo, Role};
use crate::train::optimizer::{STAGES, STRETCH, method_for};

/// Shards are padded, and small parameters are not worth splitting.
const SHARD_PADDING: f64 = 1.01;

/// What does not depend on the placement. In bytes, unless it counts elements.
pub(super) struct StateSizes {
    target: Target,
    ranks: f64,
    /// Those in the flat buffers.
    pub flat_elements: f64,
    /// The other weights on the device, a teacher's too.
    frozen: f64,
    /// What those hold for their adapters, unless they are sharded.
    room_for_adapters: f64,
    /// The f32 copies of frozen matrices that a run without adapters keeps on the host, to save them.
    exact_copies: f64,
    /// The largest tensor that goes through the host in f32: to be saved, or as a base's token table is read.
    passing: f64,
    optimizer: f64,
    /// Of the largest matrix that must be updated whole.
    whole_matrix_elements: f64,
    whole_matrix_state: f64,
    update_scratch: f64,
    /// The weights as products read them: the model's, and a teacher's own.
    pub read: f64,
    teacher_read: f64,
    /// Sharded: the room for the weights that are in use, and for their gradients.
    gathered: f64,
}

/// On the fullest rank.
pub(super) struct StateBytes {
    pub device: f64,
    pub host: f64,
    /// What loading and saving add to that for a moment. A save takes more only where the host has it free.
    pub host_passing: f64,
    /// What an update allocates for a moment. No activations are held then.
    pub update_scratch: f64,
    /// To other ranks.
    pub sent_each_pass: f64,
    pub sent_each_step: f64,
    /// From the host to the card in a step, and as much back.
    pub copied: f64,
}

fn elements(parts: &[ParameterInfo]) -> f64 {
    parts.iter().map(|part| part.elements() as f64).sum()
}

/// Of a weight that is not in the flat buffers, or of the form of any weight that kernels read.
fn stored_bytes(parts: &[ParameterInfo], quantize: Option<Quantization>, target: Target) -> f64 {
    parts.iter().map(|part| part.stored_bytes(quantize, target.activation_bytes)).sum()
}

/// The largest token table and twice the largest block, where each weight takes `bytes`.
fn gathered_bytes(network: &Network, bytes: impl Fn(&[ParameterInfo]) -> f64) -> f64 {
    let mut blocks = HashMap::<usize, f64>::new();
    let mut table = 0f64;
    for parts in network.weights() {
        match parts[0].layer {
            Some(layer) => *blocks.entry(layer).or_default() += bytes(parts),
            None => table = table.max(bytes(parts)),
        }
    }
    table + 2.0 * blocks.into_values().fold(0.0, f64::max)
}

impl StateSizes {
    pub(super) fn new(workload: &Workload, target: Target) -> Self {
        let Workload { spec, config, network, teacher, .. } = workload;
        let read = |parts: &[ParameterInfo]| stored_bytes(parts, quantization(spec), target);
        let flat = || network.weights().filter(|parts| workload.is_flat(parts));
        let frozen = || network.weights().filter(|parts| !workload.is_flat(parts));
        let has_exact_copies = spec.lora.is_none() && target.rounded_bytes() > 0.0;
        let with_gradient = |parts: &[ParameterInfo]| {
            read(parts) + if workload.is_flat(parts) { WIDE_BYTES * elements(parts) } else { 0.0 }
        };
        let passes_the_host =
            |info: &&ParameterInfo| spec.lora.is_none() || config.model.from.is_some() || info.role == Role::Adapter;
        let passing = network.parameters().iter().filter(passes_the_host).map(ParameterInfo::elements).max();
        let joins_in_place = target.kind == DeviceKind::Cuda && config.train.precision != Precision::Fp8;
        let room = network.room_for_adapters(|parts| !workload.is_flat(parts) && quantization(spec).is_none());
        let mut sizes = Self {
            target,
            ranks: workload.ranks as f64,
            flat_elements: flat().map(elements).sum(),
            frozen: frozen().map(read).sum(),
            room_for_adapters: if joins_in_place { target.activation_bytes * room as f64 } else { 0.0 },
            exact_copies: WIDE_BYTES
                * frozen().filter(|parts| has_exact_copies && parts[0].is_matrix).map(elements).sum::<f64>(),
            passing: WIDE_BYTES * passing.unwrap_or(0) as f64,
            optimizer: 0.0,
            whole_matrix_elements: 0.0,
            whole_matrix_state: 0.0,
            update_scratch: 0.0,
            read: network.weights().map(read).sum(),
            teacher_read: 0.0,
            gathered: gathered_bytes(network, with_gradient),
        };
        for parameter in flat().flatten() {
            let method = method_for(&config.optimizer, spec, parameter);
            let bytes = WIDE_BYTES * method.state_names().len() as f64 * parameter.elements() as f64;
            sizes.optimizer += bytes;
            let scratch = method.scratch_bytes(parameter, target.activation_bytes, target.kind == DeviceKind::Cuda);
            sizes.update_scratch = sizes.update_scratch.max(scratch);
            if let Some(rows) = method.rows_together(parameter) {
                let share = rows as f64 / parameter.shape[0] as f64;
                sizes.whole_matrix_elements = sizes.whole_matrix_elements.max(share * parameter.elements() as f64);
                sizes.whole_matrix_state = sizes.whole_matrix_state.max(share * bytes);
            }
        }
        if let Some(teacher) = teacher {
            let read = |parts: &[ParameterInfo]| stored_bytes(parts, teacher.quantize, target);
            let own = teacher.network.weights().filter(|parts| !teacher.shared.contains(&parts[0].name));
            sizes.frozen += own.map(read).sum::<f64>();
            sizes.teacher_read = teacher.network.weights().map(read).sum();
            sizes.gathered += gathered_bytes(&teacher.network, read);
        }
        sizes
    }

    pub(super) fn bytes(&self, placement: Placement) -> StateBytes {
        let Placement { shard, offload_optimizer, offload_masters } = placement;
        let share = if shard { SHARD_PADDING / self.ranks } else { 1.0 };
        let wide = WIDE_BYTES * self.flat_elements;
        let masters = share * wide;
        // A rank may get up to one whole matrix more than its even share.
        let optimizer = self.optimizer.min(self.optimizer / self.ranks + self.whole_matrix_state);
        let moved = [(offload_masters, masters), (offload_optimizer, optimizer)];
        let copied: f64 = moved.iter().filter(|(is_moved, _)| *is_moved).map(|(_, bytes)| bytes).sum();
        let own_elements = (self.flat_elements / self.ranks).max(1.0);
        let staged_elements = (STAGES as f64 * self.whole_matrix_elements.max(STRETCH as f64)).min(own_elements);
        let always = share * (wide + self.target.rounded_bytes() * self.flat_elements + self.frozen);
        // A ring sends all but a rank's own part of what it gathers or reduces.
        let of_others = 1.0 - self.ranks.recip();
        StateBytes {
            device: always + masters + optimizer - copied
                + copied * staged_elements / own_elements
                + if shard { self.gathered } else { self.room_for_adapters },
            host: copied + share * self.exact_copies,
            host_passing: self.passing,
            update_scratch: self.update_scratch,
            sent_each_pass: if shard { of_others * (2.0 * self.read + self.teacher_read + wide) } else { 0.0 },
            // The gradients' all-reduce, which is a reduction and a gather, and the broadcast of the master weights.
            sent_each_step: if shard { 0.0 } else { of_others * 3.0 * wide },
            copied,
        }
    }

    /// Why `placement` cannot run, if it cannot.
    fn obstacle(&self, placement: Placement) -> Option<&'static str> {
        match placement {
            Placement { offload_masters: true, offload_optimizer: false, .. } => {
                Some("`train.offload_masters` needs `train.offload_optimizer`")
            }
            Placement { offload_masters: true, .. } if self.target.rounded_bytes() == 0.0 => {
                Some("`train.offload_masters` needs bf16 on a GPU: otherwise the products read the master weights")
            }
            Placement { offload_masters: true, shard: false, .. } if self.ranks > 1.0 => {
                Some("on several ranks, `train.offload_masters` needs `train.shard`")
            }
            _ => None,
        }
    }

    /// Those that can run and that obey `given`, the plainest first; at least one.
    pub(super) fn placements(&self, given: Given) -> Result<Vec<Placement>> {
        let choices = |key: Option<bool>, is_of_use: bool| match key {
            Some(value) => vec![value],
            None if is_of_use => vec![false, true],
            None => vec![false],
        };
        let can_offload = self.target.has_own_memory();
        let mut all = Vec::new();
        // One rank has nobody to share with.
        for shard in choices(given.shard.filter(|_| self.ranks > 1.0), self.ranks > 1.0) {
            for offload_optimizer in
                choices(given.offload_optimizer, can_offload || given.offload_masters == Some(true))
            {
                for offload_masters in choices(given.offload_masters, can_offload) {
                    all.push(Placement { shard, offload_optimizer, offload_masters });
                }
            }
        }
        let obstacle = all.iter().rev().find_map(|&placement| self.obstacle(placement));
        all.retain(|&placement| self.obstacle(placement).is_none());
        match obstacle {
            Some(obstacle) if all.is_empty() => Err(bad_input!("{obstacle}")),
            _ => Ok(all),
        }
    }
}
