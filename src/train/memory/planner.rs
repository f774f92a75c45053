//! Finds the fastest plan that fits.
//!
//! It tries each placement, micro-batch size and length of pieces. For each of them it climbs one ladder until the pass
//! fits: first it recomputes more blocks, and then it offloads more of their inputs.

use super::estimate::{Estimate, Estimator};
use super::limits::Limits;
use super::plan::{Given, Placement, Plan};
use super::time::Clock;
use crate::error::Result;
use crate::model::spec::ModelSpec;

/// A plan leaves the device's allocator the first of these margins that any plan can.
pub(super) const SHARES: [f64; 3] = [0.92, 0.96, 1.0];
/// Shorter pieces would save little, and leave a card idle.
const SHORTEST_PIECE: usize = 512;
/// The experts' balance loss is over a micro-batch, so the memory at hand must not choose its size. It gets up to this many
/// tokens, with which their products fill a card.
const BALANCED_TOKENS: usize = 16_384;

pub(super) struct Planner<'a> {
    estimator: &'a Estimator<'a>,
    given: Given,
    placements: Vec<Placement>,
    /// (Recomputed blocks, offloaded inputs), each rung with no more memory on the device than the one before.
    ladder: Vec<(usize, usize)>,
}

impl Estimate {
    pub(crate) fn fits(&self, limits: &Limits) -> bool {
        self.total() <= limits.device && self.host <= limits.host
    }
}

pub(super) fn has_balance_loss(spec: &ModelSpec) -> bool {
    spec.layers.iter().filter_map(|layer| layer.experts()).any(|experts| experts.balance_loss > 0.0)
}

/// Empty if `given` contradicts itself.
fn ladder(blocks: usize, given: Given, can_offload: bool) -> Vec<(usize, usize)> {
    let most_recomputed = given.recompute.map_or(blocks, |count| count.min(blocks));
    let offloaded = match given.offload_inputs {
        Some(usize::MAX) => most_recomputed..=most_recomputed,
        Some(count) => count.min(blocks)..=count.min(blocks),
        None => 0..=if can_offload { most_recomputed } else { 0 },
    };
    let fewest = *offloaded.start();
    let recomputing = (fewest..most_recomputed).filter(|_| given.recompute.is_none()).map(|count| (count, fewest));
    let offloading = offloaded.filter(|&count| count <= most_recomputed).map(|count| (most_recomputed, count));
    recomputing.chain(offloading).collect()
}

impl<'a> Planner<'a> {
    /// Fails if the keys that are given cannot run.
    pub(super) fn new(estimator: &'a Estimator<'a>, given: Given) -> Result<Self> {
        let ladder = ladder(estimator.trained_blocks(), given, estimator.target.has_own_memory());
        Ok(Self { estimator, given, placements: estimator.state.placements(given)?, ladder })
    }

    /// Those that split a rank's rows into equal passes, from the largest.
    fn micro_batch_sizes(&self) -> Vec<usize> {
        let workload = self.estimator.workload;
        let rows = workload.rows();
        let smaller = |&size: &usize| (size > 1).then(|| rows.div_ceil(rows.div_ceil(size - 1)));
        let mut sizes = std::iter::successors(Some(rows), smaller);
        match self.given.micro_batch_size {
            Some(size) => vec![size.clamp(1, rows)],
            None if has_balance_loss(workload.spec) => {
                vec![sizes.find(|size| size * workload.config.data.row_len() <= BALANCED_TOKENS).unwrap_or(1)]
            }
            None => sizes.collect(),
        }
    }

    /// None, and then powers of two from the largest.
    fn piece_lengths(&self, micro_batch_size: usize) -> Vec<usize> {
        if let Some(tokens) = self.given.piece_tokens {
            return vec![tokens];
        }
        let workload = self.estimator.workload;
        let half = workload.tokens(micro_batch_size).max(workload.longest_valid_row).next_power_of_two() / 2;
        let halves = std::iter::successors(Some(half), |tokens| Some(tokens / 2));
        std::iter::once(0).chain(halves.take_while(|&tokens| tokens >= SHORTEST_PIECE)).collect()
    }

    /// Each at the foot of the ladder, the plainest first.
    fn starts(&self) -> Vec<Plan> {
        let mut starts = Vec::new();
        for &placement in &self.placements {
            for micro_batch_size in self.micro_batch_sizes() {
                for piece_tokens in self.piece_lengths(micro_batch_size) {
                    starts.push(Plan { micro_batch_size, recompute: 0, offload_inputs: 0, piece_tokens, placement });
                }
            }
        }
        starts
    }

    fn on_rung(&self, start: Plan, &(recompute, offload_inputs): &(usize, usize)) -> Estimate {
        self.estimator.estimate(Plan { recompute, offload_inputs, ..start })
    }

    /// The lowest rung on which `start` takes at most `room` of the device.
    fn climb(&self, start: Plan, room: f64) -> Option<Estimate> {
        let fits = |rung: &(usize, usize)| self.on_rung(start, rung).total() <= room;
        self.ladder.last().filter(|top| fits(top))?;
        Some(self.on_rung(start, &self.ladder[self.ladder.partition_point(|rung| !fits(rung))]))
    }

    pub(super) fn fastest(&self, limits: &Limits) -> Option<Estimate> {
        let clock = Clock::new(self.estimator);
        let starts = self.starts();
        SHARES.into_iter().find_map(|share| {
            let mut best: Option<(f64, Estimate)> = None;
            for &start in &starts {
                // No rung is faster than the foot.
                let beats_best = |plan| best.is_none_or(|(seconds, _)| clock.step_seconds(plan) < seconds);
                let found = beats_best(start).then(|| self.climb(start, share * limits.device)).flatten();
                if let Some(found) = found.filter(|found| found.fits(limits) && beats_best(found.plan)) {
                    best = Some((clock.step_seconds(found.plan), found));
                }
            }
            best.map(|(_, estimate)| estimate)
        })
    }

    /// The plan that takes the least of the device, among those that fit in `host`; if none does, among all.
    pub(super) fn smallest(&self, host: f64) -> Option<Estimate> {
        let highest = |start: Plan, host: f64| {
            let rungs = self.ladder.partition_point(|rung| self.on_rung(start, rung).host <= host);
            Some(self.on_rung(start, self.ladder[..rungs].last()?))
        };
        let within = |host| {
            let all = self.starts().into_iter().filter_map(|start| highest(start, host));
            all.min_by(|a, b| a.total().total_cmp(&b.total()))
        };
        within(host).or_else(|| within(f64::INFINITY))
    }
}
