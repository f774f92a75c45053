//! A block of the stack: a mixer's residual branch, then an MLP's. For a sublayer f and a stream x of `[tokens, width]`:
//!
//! ```text
//! norm = "pre":   x <- keep * x + add * f(norm(x))
//! norm = "post":  x <- keep * x + add * norm(f(x))
//! ```
//!
//! `keep` and `add` are 1 unless `depth_scale` is "residual". With "norm", the norms of layer l are multiplied by
//! 1 / sqrt(l) instead (Sun et al., "The Curse of Depth in Large Language Models", arXiv:2502.05795).

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::sum::Sum;

use super::compute::Compute;
use super::declaration::Scope;
use super::layers::{self, Cost, DecodingState, MixerSublayer, NamedTensors, SlotChange, Sublayer, Tape, named, under};
use super::norm::RmsNorm;
use super::parameters::{Direction, Unit};
use super::pass::{Pass, unscaled};
use super::projection::{Epilogue, Forms, Operand, PendingBackward};
use crate::model::spec::{DepthScale, ModelSpec, NormPlacement};

pub(super) struct Block {
    pub branches: Vec<Branch>,
}

pub(super) struct Branch {
    name: &'static str,
    unit: Unit,
    norm: RmsNorm,
    placement: NormPlacement,
    pub sublayer: Box<dyn Sublayer>,
    keep: f64,
    /// 1 if the norm comes last: the factor is then part of its scale.
    add: f64,
}

/// Some of a block's branches that follow each other; at least one.
#[derive(Clone, Copy)]
pub(super) struct Branches<'a>(&'a [Branch]);

pub(super) struct BlockTape<'a>(Vec<BranchTape<'a>>);

struct BranchTape<'a> {
    branch: &'a Branch,
    x: Tensor,
    sublayer: Box<dyn Tape<'a> + 'a>,
    /// The input of a norm that comes last.
    unnormed: Option<Tensor>,
}

/// A branch that is continuing some sequences.
pub(super) struct BranchState<'a> {
    branch: &'a Branch,
    sublayer: Box<dyn DecodingState + 'a>,
}

impl Block {
    pub fn new(scope: &mut Scope, model: &ModelSpec, layer: usize) -> Self {
        let mixer =
            Branch::new(scope, model, layer, "mixer", |scope| Box::new(MixerSublayer::new(scope, model, layer)));
        let mlp = model.layers[layer].mlp.as_ref();
        let mlp = mlp.map(|spec| Branch::new(scope, model, layer, "mlp", |scope| layers::mlp(scope, spec, model)));
        Self { branches: std::iter::once(mixer).chain(mlp).collect() }
    }

    pub fn forward(&self, pass: &Pass, x: Operand) -> Result<(Operand, BlockTape<'_>)> {
        Branches(&self.branches).forward(pass, x)
    }

    /// How many of its branches, from the first, must get whole documents.
    pub fn whole_branches(&self) -> usize {
        self.branches.iter().rposition(|branch| !branch.sublayer.takes_pieces()).map_or(0, |last| last + 1)
    }

    /// The first `count` branches and the others, where there are any.
    pub fn split_at(&self, count: usize) -> (Option<Branches<'_>>, Option<Branches<'_>>) {
        let (first, others) = self.branches.split_at(count);
        [first, others].map(|branches| (!branches.is_empty()).then_some(Branches(branches))).into()
    }

    /// The stream before and after the block, and what each sublayer reads and computes.
    pub fn inspect(&self, pass: &Pass, mut x: Tensor) -> Result<NamedTensors> {
        let mut found = named([("input", x.clone())]);
        for branch in &self.branches {
            let input = branch.input(pass, x.clone().into())?.values;
            let inner = branch.sublayer.inspect(pass, &input)?;
            found.extend(under(branch.name, [named([("input", input)]), inner].concat()));
            x = branch.forward_to_tape(pass, x.into())?.output(pass)?.values;
        }
        Ok([found, named([("output", x)])].concat())
    }

    pub fn cost(&self, seq_len: usize, width: usize) -> Cost {
        self.branches.iter().map(|branch| branch.cost(seq_len, width)).sum()
    }
}

impl<'a> Branches<'a> {
    pub fn forward(self, pass: &Pass, x: Operand) -> Result<(Operand, BlockTape<'a>)> {
        let mut tape = self.forward_to_tape(pass, x)?;
        Ok((tape.output(pass)?, tape))
    }

    /// The tape alone: the backward pass has no use for the output, which saves the last projection.
    pub fn forward_to_tape(self, pass: &Pass, x: Operand) -> Result<BlockTape<'a>> {
        let mut tape = BlockTape(vec![self.0[0].forward_to_tape(pass, x)?]);
        for branch in &self.0[1..] {
            let x = tape.output(pass)?;
            tape.0.push(branch.forward_to_tape(pass, x)?);
        }
        Ok(tape)
    }
}

impl Branch {
    fn new(
        scope: &mut Scope,
        model: &ModelSpec,
        layer: usize,
        name: &'static str,
        build: impl FnOnce(&mut Scope) -> Box<dyn Sublayer>,
    ) -> Self {
        let is_mixed = model.depth_scale == DepthScale::Residual;
        let keep = if is_mixed { (1.0 - model.residual_mix).sqrt() } else { 1.0 };
        let mut add = if is_mixed { model.residual_mix.sqrt() } else { 1.0 };
        let mut scale = if model.depth_scale == DepthScale::Norm { 1.0 / (layer as f64 + 1.0).sqrt() } else { 1.0 };
        let placement = model.layers[layer].norm;
        if placement == NormPlacement::Post {
            scale *= std::mem::replace(&mut add, 1.0);
        }
        let norm = RmsNorm::new(scope, &format!("{name}_norm"), model.width, model.norm_eps, scale);
        Self { name, unit: Unit::Block(layer), norm, placement, sublayer: build(&mut scope.child(name)), keep, add }
    }

    pub fn cost(&self, seq_len: usize, width: usize) -> Cost {
        let mut cost = self.sublayer.cost(seq_len);
        let width = width as f64;
        let unnormed = if self.placement == NormPlacement::Post { width } else { 0.0 };
        cost.on_tape += width + unnormed;
        // The norm's backward pass holds the sublayer's input, its gradient and the stream's, but comes when the
        // sublayer's own scratch is freed.
        cost.scratch = cost.scratch.max(3.0 * width) + unnormed;
        cost
    }

    /// What the sublayer reads, unless it absorbs the norm. It enters the branch's unit.
    pub fn input(&self, pass: &Pass, x: Operand) -> Result<Operand> {
        pass.enter(self.unit, Direction::Forward)?;
        match self.placement {
            NormPlacement::Pre => self.norm.forward_in(pass, &x.values, None, self.sublayer.input_forms(pass)),
            NormPlacement::Post => Ok(x),
        }
    }

    fn residual<'a>(&self, x: &'a Tensor) -> Option<Scaled<'a>> {
        Some(Scaled { factor: self.keep, tensor: x })
    }

    fn forward_to_tape(&self, pass: &Pass, x: Operand) -> Result<BranchTape<'_>> {
        let stream = x.values.clone();
        // An absorbed norm does without `input`, and a sharded model must still gather the weights.
        pass.enter(self.unit, Direction::Forward)?;
        let absorbed = match self.placement {
            NormPlacement::Pre => self.sublayer.absorb_norm(pass, &self.norm.op(pass, &stream, None))?,
            NormPlacement::Post => None,
        };
        let mut sublayer = absorbed.map_or_else(|| self.sublayer.forward_to_tape(pass, self.input(pass, x)?), Ok)?;
        let unnormed = (self.placement == NormPlacement::Post).then(|| sublayer.output(pass, Epilogue::NONE));
        Ok(BranchTape { branch: self, x: stream, sublayer, unnormed: unnormed.transpose()? })
    }

    /// The stream after it, with nothing kept for a backward pass.
    pub fn output(&self, pass: &Pass, x: Operand) -> Result<Operand> {
        self.forward_to_tape(pass, x)?.output(pass)
    }

    /// Runs forward and straight back, to train the sublayer alone. `gradient_of` gets the stream after the branch.
    pub fn fit(&self, pass: &Pass, x: Operand, gradient_of: impl FnOnce(&Tensor) -> Result<Operand>) -> Result<()> {
        pass.enter(self.unit, Direction::Backward)?;
        let mut tape = self.forward_to_tape(pass, x)?;
        let dy = gradient_of(&tape.output(pass)?.values)?;
        tape.backward(pass, dy)?;
        pass.adapter_gradients.flush(pass.thin())?;
        self.norm.clear_gradient(pass)
    }

    pub fn decoding_state(&self, compute: &Compute, slots: usize) -> Result<BranchState<'_>> {
        Ok(BranchState { branch: self, sublayer: self.sublayer.decoding_state(compute, slots)? })
    }
}

impl BlockTape<'_> {
    /// That of the last branch so far.
    pub fn output(&mut self, pass: &Pass) -> Result<Operand> {
        let last = self.0.len() - 1;
        self.0[last].output(pass)
    }

    pub fn metrics(&self) -> NamedTensors {
        self.0.iter().flat_map(|tape| under(tape.branch.name, tape.sublayer.metrics())).collect()
    }

    /// See [`Tape::weigh_auxiliary_loss`].
    pub fn weigh_auxiliary_losses(&mut self, weight: f64, metrics: &NamedTensors) {
        self.0.iter_mut().for_each(|tape| tape.sublayer.weigh_auxiliary_loss(weight, metrics));
    }

    /// From the gradient of the block's output to that of its input.
    pub fn backward(self, pass: &Pass, dy: Operand) -> Result<Operand> {
        let dx = self.0.into_iter().rev().try_fold(dy, |dy, tape| tape.backward(pass, dy))?;
        pass.adapter_gradients.flush(pass.thin()).map(|()| dx)
    }
}

impl BranchTape<'_> {
    fn output(&mut self, pass: &Pass) -> Result<Operand> {
        let plus = self.branch.residual(&self.x);
        match &self.unnormed {
            Some(unnormed) => self.branch.norm.forward_with(pass, unnormed, None, plus),
            None => self.sublayer.output(pass, Epilogue { scale: self.branch.add, plus }).map(Operand::from),
        }
    }

    fn backward(self, pass: &Pass, dy: Operand) -> Result<Operand> {
        let Self { branch, x, sublayer, unnormed } = self;
        let d_stream = dy.values.clone();
        let d_sublayer = match unnormed {
            Some(unnormed) => branch.norm.backward(pass, &unnormed, &d_stream)?.into(),
            None => dy,
        };
        let PendingBackward { d_input, add_weight_gradients, input_forms } =
            sublayer.backward(pass, branch.add, d_sublayer)?;
        let (dx, input) = match branch.placement {
            NormPlacement::Pre => {
                let forms = [Forms::of_stream_gradient(pass), input_forms];
                branch.norm.backward_and_forward(pass, &x, None, &d_input, branch.residual(&d_stream), forms)?
            }
            NormPlacement::Post => {
                let dx = pass.activation_like(&x)?;
                Sum { first: unscaled(&d_input), second: branch.residual(&d_stream) }.run(pass.kernels(), &dx)?;
                (dx.into(), x.into())
            }
        };
        add_weight_gradients(pass, &input)?;
        Ok(dx)
    }
}

impl BranchState<'_> {
    pub fn change(&mut self, change: SlotChange) -> Result<()> {
        self.sublayer.change(change)
    }

    /// The branch's output for the sequences' next tokens.
    pub fn decode(&mut self, pass: &Pass, x: Operand) -> Result<Operand> {
        let branch = self.branch;
        let stream = x.values.clone();
        let plus = branch.residual(&stream);
        let input = branch.input(pass, x)?;
        if branch.placement == NormPlacement::Post {
            return branch.norm.forward_with(pass, &self.sublayer.decode(pass, input, Epilogue::NONE)?, None, plus);
        }
        self.sublayer.decode(pass, input, Epilogue { scale: branch.add, plus }).map(Operand::from)
    }
}
