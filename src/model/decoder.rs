//! Running a model on several sequences at once, token by token, on the state that each sublayer carries.
//!
//! Each sequence lives in a *slot*. Its prompt is read alone, in pieces, by the kernels of training. A *step* then adds
//! one token to each of any number of slots, so that the weights are read once for all of them. The decoder only borrows
//! the model, and so runs on a trainer's live weights and unmerged adapters.
//!
//! On CUDA a step is hundreds of kernels of a few microseconds, so it is replayed as a graph. Its rows are padded to one
//! of a few heights, each with a graph of its own, which reads the slots, positions and tokens from tables.

use std::collections::HashMap;

use candle_core::Tensor;
use hybrid_ops::backend::{self, Replay};
use hybrid_ops::kernels::{Kernels, Steps, TokenIds};

use super::block::BranchState;
use super::compute::GIB;
use super::declaration::{ParameterInfo, Role, WeightId};
use super::halved::HalvedWeights;
use super::language_model::Model;
use super::layers::{Cost, SlotChange};
use super::parameters::{Direction, Unit};
use super::pass::Pass;
use super::projection::Operand;
use super::spec::MixerSpec;
use crate::error::{Result, bad_input};

/// The most tokens in a piece of a prompt, which bounds its activations. A card needs more to be busy.
const PIECE_TOKENS: usize = 1024;
const PIECE_TOKENS_ON_CUDA: usize = 8192;
/// CUDA's attention kernels copy a piece that does not start on a multiple of this.
const PIECE_MULTIPLE: usize = 128;
/// A graph serves sequences up to a power of two, and at least this long. RoPE's table must reach that far.
const SHORTEST_HORIZON: usize = 4096;
/// Exact copies in bf16 are made only after this many steps, which take about as long as the copying.
const STEPS_BEFORE_HALVING: usize = 8;

pub(crate) struct Decoder<'a> {
    model: &'a Model,
    /// Bottom first.
    states: Vec<BranchState<'a>>,
    /// The tokens in each slot.
    lengths: Vec<usize>,
    /// The tokens that each slot's caches have room for.
    capacities: Vec<usize>,
    /// By height. `None` where steps are not replayed.
    replayed: Option<HashMap<usize, ReplayedStep>>,
    halved: Option<HalvedWeights>,
    steps_taken: usize,
    pub(super) piece_tokens: usize,
    /// The multiply-adds of a typical product in a step, as the CPU's threads count them.
    product_work: usize,
}

/// A step of one height, and what its graph reads beside the weights and the states.
struct ReplayedStep {
    replay: Replay,
    steps: Steps,
    tokens: TokenIds,
    /// Kept alive, since the model drops them for longer ones.
    rope_tables: Vec<Tensor>,
}

/// 1, 2, 4, 8 and 16, and then four heights up to each next power of two.
fn padded_height(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    if rows <= 16 { power } else { rows.next_multiple_of((power / 8).max(8)) }
}

impl Model {
    /// Refuses `slots` sequences whose states, with the caches of one prompt of `tokens`, cannot fit the free memory.
    pub(crate) fn require_room_to_decode(&self, slots: usize, tokens: usize) -> Result<()> {
        let compute = self.compute();
        let cost: Cost = self.network.blocks.iter().map(|block| block.cost(tokens.max(1), self.spec().width)).sum();
        let states = slots as f64 * cost.state * compute.wide().size_in_bytes() as f64;
        let needed = states + cost.cache * compute.dtype.size_in_bytes() as f64;
        match backend::device_memory(&compute.device)? {
            Some(memory) if needed > memory.available as f64 => Err(bad_input!(
                "{slots} sequences at once, with a prompt of {tokens} tokens, need at least {:.1} GiB, and {:.1} are free; \
                 lower the batch, or shorten the longest prompt",
                needed / GIB,
                memory.available as f64 / GIB
            )),
            _ => Ok(()),
        }
    }

    /// With `slots` empty slots.
    pub(crate) fn decoder(&self, slots: usize) -> Result<Decoder<'_>> {
        let branches = self.network.blocks.iter().flat_map(|block| &block.branches);
        let states = branches.map(|branch| branch.decoding_state(self.compute(), slots));
        Ok(Decoder {
            model: self,
            states: states.collect::<candle_core::Result<_>>()?,
            lengths: vec![0; slots],
            capacities: vec![0; slots],
            replayed: self.replays_steps().then(HashMap::new),
            halved: None,
            steps_taken: 0,
            piece_tokens: if self.compute().device.is_cuda() { PIECE_TOKENS_ON_CUDA } else { PIECE_TOKENS },
            product_work: if self.compute().is_cpu() { 8 * self.spec().width.pow(2) } else { 0 },
        })
    }
}

impl Decoder<'_> {
    /// Empties a slot, and frees its caches.
    pub(crate) fn clear(&mut self, slot: usize) -> Result<()> {
        self.lengths[slot] = 0;
        self.capacities[slot] = 0;
        self.change(SlotChange::Clear { slot })
    }

    /// Allocates a slot's caches for a sequence of `tokens`. They grow if it gets longer.
    pub(crate) fn reserve(&mut self, slot: usize, tokens: usize) -> Result<()> {
        let capacity = self.capacities[slot];
        if tokens > capacity {
            let tokens = tokens.max(capacity + capacity / 2);
            self.change(SlotChange::Reserve { slot, tokens })?;
            self.capacities[slot] = tokens;
        }
        Ok(())
    }

    /// Makes the sequence in `to` that in `from`.
    pub(crate) fn copy(&mut self, from: usize, to: usize) -> Result<()> {
        self.reserve(to, self.lengths[from])?;
        self.lengths[to] = self.lengths[from];
        self.change(SlotChange::Copy { from, to, tokens: self.lengths[from] })
    }

    fn change(&mut self, change: SlotChange) -> Result<()> {
        Ok(self.states.iter_mut().try_for_each(|state| state.change(change))?)
    }

    /// Appends `tokens` to a slot, and returns the logits of the token after them: `[1, vocabulary]`.
    pub(crate) fn read(&mut self, slot: usize, tokens: &[u32]) -> Result<Tensor> {
        if tokens.is_empty() {
            return Err(bad_input!("there is no token to continue from"));
        }
        self.reserve(slot, self.lengths[slot] + tokens.len())?;
        // Of about equal length, since a short piece is slow for its tokens.
        let length = tokens.len().div_ceil(tokens.len().div_ceil(self.piece_tokens));
        let mut pieces = tokens.chunks(length.next_multiple_of(PIECE_MULTIPLE).min(self.piece_tokens));
        let last = pieces.next_back().unwrap_or_default();
        for piece in pieces {
            self.read_piece(slot, piece)?;
        }
        let x = self.read_piece(slot, last)?.narrow(0, last.len() - 1, 1)?;
        let pass = self.model.step_pass(Steps::new([(slot, self.lengths[slot] - 1)])?)?;
        Ok(self.model.next_logits(&pass, &x)?)
    }

    fn read_piece(&mut self, slot: usize, piece: &[u32]) -> Result<Tensor> {
        let pass = Pass { slot, past: self.lengths[slot], ..self.model.pass(&[piece.len()])? };
        self.lengths[slot] += piece.len();
        Ok(self.model.decode(&mut self.states, &pass, &TokenIds::new(piece.to_vec()))?)
    }

    /// Appends to each (slot, token), and returns the logits of the token after each: `[rows, vocabulary]`. The next step
    /// may overwrite them.
    pub(crate) fn step(&mut self, rows: &[(usize, u32)]) -> Result<Tensor> {
        let steps = Steps::new(rows.iter().map(|&(slot, _)| (slot, self.lengths[slot])))?;
        for &(slot, _) in rows {
            self.reserve(slot, self.lengths[slot] + 1)?;
            self.lengths[slot] += 1;
        }
        self.halve_if_due()?;
        let mut tokens = Vec::from_iter(rows.iter().map(|&(_, token)| token));
        let Self { model, states, .. } = self;
        let mut step = |pass: &Pass, tokens: &TokenIds| model.next_logits(pass, &model.decode(states, pass, tokens)?);
        let Some(by_height) = &mut self.replayed else {
            let pass = Pass { halved: self.halved.as_ref(), ..model.step_pass(steps)? };
            return Ok(backend::cpu::with_threads_awake(self.product_work, || step(&pass, &TokenIds::new(tokens)))?);
        };

        let height = padded_height(rows.len());
        tokens.resize(height, TokenIds::NONE);
        let replayed = match by_height.remove(&height).filter(|known| known.steps.has_room_for(&steps)) {
            Some(known) => known.followed_by(steps, tokens, model.spec().vocab_size)?,
            None => ReplayedStep::new(steps, tokens)?,
        };
        let ReplayedStep { replay, steps, tokens, rope_tables } = by_height.entry(height).or_insert(replayed);
        let pass = model.step_pass(steps.clone())?;
        let was_captured = replay.is_captured();
        let logits = replay.run(&model.compute().device, || step(&pass, tokens))?;
        if !was_captured {
            *rope_tables = pass.rope.all();
        }
        Ok(logits.narrow(0, 0, rows.len())?)
    }

    /// Copies that round serve from the first step on, so that no token depends on when its sequence joined.
    fn halve_if_due(&mut self) -> Result<()> {
        let compute = self.model.compute();
        let due = if compute.round_products { 0 } else { STEPS_BEFORE_HALVING };
        if self.steps_taken == due && compute.is_cpu() && !self.model.parameters().is_sharded() {
            self.halved = Some(HalvedWeights::new(&self.model.step_matrices(), self.model.parameters(), compute)?);
        }
        self.steps_taken += 1;
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn halved_count(&self) -> usize {
        let is_halved = |weight: &WeightId| self.halved.as_ref().is_some_and(|halved| halved.get(*weight).is_some());
        self.model.step_matrices().into_iter().filter(is_halved).count()
    }

    /// How many heights of step are one launch of a graph by now.
    #[cfg(test)]
    pub(super) fn graphs(&self) -> usize {
        self.replayed.iter().flat_map(HashMap::values).filter(|step| step.replay.is_captured()).count()
    }
}

impl ReplayedStep {
    /// `tokens` has the idle rows too.
    fn new(steps: Steps, tokens: Vec<u32>) -> Result<Self> {
        let horizon = steps.longest().next_power_of_two().max(SHORTEST_HORIZON);
        Ok(Self {
            replay: Replay::default(),
            steps: steps.padded(tokens.len(), horizon)?,
            tokens: TokenIds::new(tokens),
            rope_tables: Vec::new(),
        })
    }

    fn followed_by(mut self, steps: Steps, tokens: Vec<u32>, vocab_size: usize) -> Result<Self> {
        self.steps.replace(steps)?;
        self.tokens.replace(tokens, vocab_size)?;
        Ok(self)
    }
}

impl Model {
    /// A registered mixer runs on all the text so far, so its shapes change at each step. Sharded weights come from
    /// other ranks.
    fn replays_steps(&self) -> bool {
        let mut mixers = self.spec().layers.iter().flat_map(|layer| &layer.mixers);
        let compute = self.compute();
        compute.device.is_cuda()
            && compute.kernels == Kernels::Fused
            && !self.parameters().is_sharded()
            && !mixers.any(|mixer| matches!(mixer, MixerSpec::Custom(_)))
    }

    /// The weights that a step reads only through `Gemm::step`. Experts have kernels of their own.
    fn step_matrices(&self) -> Vec<WeightId> {
        let has_experts = |layer: usize| self.spec().layers[layer].experts().is_some();
        let is_dense = |first: &ParameterInfo| {
            first.role == Role::Projection && !(first.name.contains(".mlp.") && first.layer.is_some_and(has_experts))
        };
        let dense = self.network.weights().enumerate().filter(|(_, parts)| parts.first().is_some_and(is_dense));
        dense.map(|(index, _)| WeightId(index)).chain(self.network.head.fixed_weight()).collect()
    }

    fn step_pass(&self, steps: Steps) -> Result<Pass<'_>> {
        Ok(Pass { documents: steps.documents(1)?, steps: Some(steps), ..self.pass(&[])? })
    }

    /// The residual stream after the last block.
    fn decode(&self, states: &mut [BranchState], pass: &Pass, tokens: &TokenIds) -> candle_core::Result<Tensor> {
        let x = Operand::from(self.network.embedding.look_up(pass, tokens)?);
        Ok(states.iter_mut().try_fold(x, |x, state| state.decode(pass, x))?.values)
    }

    fn next_logits(&self, pass: &Pass, x: &Tensor) -> candle_core::Result<Tensor> {
        pass.enter(Unit::Head, Direction::Forward)?;
        self.network.head.logits(pass, &self.network.norm.forward(pass, x)?.values)
    }
}
