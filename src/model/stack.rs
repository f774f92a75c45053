//! One pass up through the blocks and down again, and the three ways in which it trades time for memory.
//!
//! - **Recomputation** (Chen et al., "Training Deep Nets with Sublinear Memory Cost", arXiv:1604.06174). The lowest
//!   blocks keep only their input, and run again just before their backward pass. By then the tapes above are freed.
//! - **Offload.** The lowest of those keep that input on the host.
//! - **Pieces.** A block takes the tokens a stretch at a time, from the first forward and from the last backward. Only a
//!   mixer that must see whole documents gets all at once.

use candle_core::Tensor;
use hybrid_ops::backend::{self, Transfer};

use super::block::{Block, BlockTape, Branches};
use super::layers::{NamedTensors, under};
use super::offload::HostInputs;
use super::parameters::{Direction, Unit};
use super::pass::Pass;
use super::piece::{Piece, rows_of};
use super::projection::Operand;
use crate::error::Result;

pub(super) struct Stack<'a> {
    blocks: &'a [Block],
    pass: &'a Pass<'a>,
    /// Empty if the batch goes through whole.
    pieces: Vec<(Piece, Pass<'a>)>,
}

/// What a training pass keeps for its way down.
#[derive(Clone, Copy)]
pub(super) struct Keeping<'a> {
    /// Nothing is kept below this block.
    pub lowest_trained: usize,
    /// How many blocks, from that one up, keep only their input.
    pub recomputed: usize,
    /// For as many of those as it has room for.
    pub host: Option<&'a HostInputs>,
}

pub(super) struct StackTape<'a> {
    /// With their layers, lowest first.
    kept: Vec<(usize, Kept<'a>)>,
    /// The sublayers', named as in `layers.3.mlp.load`.
    pub metrics: NamedTensors,
}

enum Kept<'a> {
    Tapes(Tapes<'a>),
    Input(Tensor),
    /// In this slot.
    OnHost(&'a HostInputs, usize),
    Returning(Tensor, Transfer),
}

/// Of one block's branches: those that saw the whole batch, and then the others for each piece.
#[derive(Default)]
struct Tapes<'a> {
    whole: Option<BlockTape<'a>>,
    pieces: Vec<BlockTape<'a>>,
}

/// What a block's forward pass leaves beside its output.
#[derive(Clone, Copy, PartialEq)]
enum Leaves {
    Nothing,
    Metrics,
    /// Those, and what crosses the cuts between pieces, from which each can run again.
    Carries,
    /// All that, and the tapes.
    Tapes,
}

/// See [`super::layers::Tape::weigh_auxiliary_loss`].
#[derive(Clone, Copy)]
struct Auxiliary<'a> {
    weight: f64,
    metrics: &'a NamedTensors,
}

impl Kept<'_> {
    /// Starts to bring an input back from the host, if it is there.
    fn fetch(&mut self, pass: &Pass) -> Result<()> {
        if let Self::OnHost(host, slot) = *self {
            let (input, transfer) = host.load(slot, pass)?;
            *self = Self::Returning(input, transfer);
        }
        Ok(())
    }
}

impl<'a> Stack<'a> {
    pub fn new(blocks: &'a [Block], pass: &'a Pass<'a>, piece_tokens: Option<usize>) -> Result<Self> {
        let pieces = match piece_tokens.filter(|&tokens| tokens < pass.documents.tokens()) {
            Some(tokens) => Piece::all_of(&pass.documents, tokens)?,
            None => Vec::new(),
        };
        let pieces = pieces.into_iter().map(|(piece, documents)| (piece.clone(), pass.of_piece(piece, documents)));
        Ok(Self { blocks, pass, pieces: pieces.collect() })
    }

    /// The residual stream after the last block, with nothing kept.
    pub fn output(&self, x: Operand) -> Result<Operand> {
        (0..self.blocks.len()).try_fold(x, |x, layer| Ok(self.block_forward(layer, x, Leaves::Nothing)?.0))
    }

    pub fn forward(&self, mut x: Operand, keeping: Keeping<'a>) -> Result<(Operand, StackTape<'a>)> {
        let mut tape = StackTape { kept: Vec::new(), metrics: NamedTensors::new() };
        for layer in 0..self.blocks.len() {
            let slot = tape.kept.len();
            let leaves = match layer >= keeping.lowest_trained {
                false => Leaves::Metrics,
                true if slot < keeping.recomputed => Leaves::Carries,
                true => Leaves::Tapes,
            };
            let input = (leaves == Leaves::Carries).then(|| x.values.clone());
            let leaving = input.as_ref().zip(keeping.host.filter(|host| slot < host.blocks()));
            let leaving = leaving.map(|(input, host)| host.store(slot, input).map(|copy| (host, copy))).transpose()?;

            let (output, tapes, metrics) = self.block_forward(layer, x, leaves)?;
            x = output;
            tape.metrics.extend(under(format!("layers.{layer}"), metrics));
            let kept = match (leaving, input) {
                (Some((host, copy)), _) => copy.wait().map(|()| Some(Kept::OnHost(host, slot)))?,
                (None, Some(input)) => Some(Kept::Input(input)),
                (None, None) => (leaves == Leaves::Tapes).then_some(Kept::Tapes(tapes)),
            };
            tape.kept.extend(kept.map(|kept| (layer, kept)));
        }
        Ok((x, tape))
    }

    /// From the gradient of the last block's output to that of the lowest trained one's input. Also gives the
    /// sublayers' metrics. Their auxiliary losses count `auxiliary_weight` times.
    pub fn backward(
        &self,
        StackTape { mut kept, metrics }: StackTape<'a>,
        mut dx: Operand,
        auxiliary_weight: f64,
        layer_is_done: &dyn Fn(usize) -> Result<()>,
    ) -> Result<(Operand, NamedTensors)> {
        let auxiliary = Auxiliary { weight: auxiliary_weight, metrics: &metrics };
        while let Some((layer, mut own)) = kept.pop() {
            own.fetch(self.pass)?;
            kept.last_mut().map_or(Ok(()), |(_, below)| below.fetch(self.pass))?;
            dx = self.block_backward(layer, own, dx, auxiliary)?;
            layer_is_done(layer)?;
        }
        Ok((dx, metrics))
    }

    /// (The branches that get the whole batch, the later ones that take it in pieces.)
    fn split(&self, block: &'a Block) -> (Option<Branches<'a>>, Option<Branches<'a>>) {
        block.split_at(if self.pieces.is_empty() { block.branches.len() } else { block.whole_branches() })
    }

    /// Of the batch's tokens.
    fn share(&self, piece: &Piece) -> f64 {
        piece.rows.len() as f64 / self.pass.documents.tokens() as f64
    }

    fn block_forward(
        &self,
        layer: usize,
        mut x: Operand,
        leaves: Leaves,
    ) -> Result<(Operand, Tapes<'a>, NamedTensors)> {
        let (whole, pieced) = self.split(&self.blocks[layer]);
        let metrics_of = |tape: &BlockTape| if leaves == Leaves::Nothing { Vec::new() } else { tape.metrics() };
        let mut tapes = Tapes::default();
        let mut metrics = NamedTensors::new();
        if let Some(branches) = whole {
            let (output, tape) = branches.forward(self.pass, x)?;
            x = output;
            metrics = metrics_of(&tape);
            tapes.whole = (leaves == Leaves::Tapes).then_some(tape);
        }
        let Some(branches) = pieced else { return Ok((x, tapes, metrics)) };

        let output = self.pass.activation_like(&x.values)?;
        let mut means = NamedTensors::new();
        for (piece, pass) in &self.pieces {
            let (own, tape) = branches.forward(pass, rows_of(&x.values, &piece.rows)?.into())?;
            backend::assign(&rows_of(&output, &piece.rows)?, &own.values)?;
            for (index, (name, mean)) in metrics_of(&tape).into_iter().enumerate() {
                let term = (mean * self.share(piece))?;
                match means.get_mut(index) {
                    Some((_, total)) => *total = (&*total + term)?,
                    None => means.push((name, term)),
                }
            }
            match leaves {
                Leaves::Nothing | Leaves::Metrics => piece.forget(),
                Leaves::Carries => {}
                Leaves::Tapes => tapes.pieces.push(tape),
            }
        }
        Ok((output.into(), tapes, [metrics, means].concat()))
    }

    fn block_backward(&self, layer: usize, kept: Kept<'a>, dy: Operand, auxiliary: Auxiliary) -> Result<Operand> {
        self.pass.enter(Unit::Block(layer), Direction::Backward)?;
        let block = &self.blocks[layer];
        let (whole, dy) = match kept {
            Kept::Tapes(Tapes { whole, pieces }) if pieces.is_empty() => (whole, dy),
            Kept::Tapes(Tapes { whole, pieces }) => {
                (whole, self.pieces_backward(pieces.into_iter().rev().map(Ok), dy, auxiliary)?)
            }
            Kept::Input(input) => self.recompute(block, input, dy, auxiliary)?,
            Kept::Returning(input, copy) => {
                copy.wait()?;
                self.recompute(block, input, dy, auxiliary)?
            }
            Kept::OnHost(..) => unreachable!("the caller has fetched it"),
        };
        let Some(mut tape) = whole else { return Ok(dy) };
        tape.weigh_auxiliary_losses(auxiliary.weight, auxiliary.metrics);
        Ok(tape.backward(self.pass, dy)?)
    }

    /// Runs a block again. Each piece goes straight back, so what is left is the tape of the branches that get the
    /// whole batch, and the gradient of their output.
    fn recompute(
        &self,
        block: &'a Block,
        input: Tensor,
        dy: Operand,
        auxiliary: Auxiliary,
    ) -> Result<(Option<BlockTape<'a>>, Operand)> {
        let (whole, pieced) = self.split(block);
        let mut whole = whole.map(|branches| branches.forward_to_tape(self.pass, input.clone().into())).transpose()?;
        let Some(branches) = pieced else { return Ok((whole, dy)) };
        let x = whole.as_mut().map_or(Ok(input), |tape| tape.output(self.pass).map(|output| output.values))?;
        let again = |(piece, pass): &(Piece, Pass)| branches.forward_to_tape(pass, rows_of(&x, &piece.rows)?.into());
        Ok((whole, self.pieces_backward(self.pieces.iter().rev().map(again), dy, auxiliary)?))
    }

    /// `tapes` come from the last piece to the first. Each piece's gradient takes the place of its rows of `dy`.
    fn pieces_backward(
        &self,
        tapes: impl Iterator<Item = candle_core::Result<BlockTape<'a>>>,
        dy: Operand,
        auxiliary: Auxiliary,
    ) -> Result<Operand> {
        // Its other forms would be out of date.
        let gradient = { dy }.values;
        for ((piece, pass), tape) in self.pieces.iter().rev().zip(tapes) {
            let mut tape = tape?;
            tape.weigh_auxiliary_losses(auxiliary.weight * self.share(piece), auxiliary.metrics);
            let rows = rows_of(&gradient, &piece.rows)?;
            backend::assign(&rows, &tape.backward(pass, rows.clone().into())?.values)?;
        }
        Ok(gradient.into())
    }
}
