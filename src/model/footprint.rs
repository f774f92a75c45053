//! The most bytes of activations that a pass holds at once. It follows `stack.rs` block by block.

use super::declaration::Role;
use super::head;
use super::layers::Cost;
use super::network::Network;
use super::pass::{SMALL_STREAM, STREAMS_IN_A_CHUNK};

/// Of the states that cross the cuts between pieces.
const WIDE_BYTES: f64 = 4.0;

/// How a pass goes through the blocks.
#[derive(Clone, Copy)]
pub(crate) struct PassShape {
    pub tokens: f64,
    pub piece_tokens: Option<usize>,
    /// How many blocks, from the lowest trained one up, keep only their input.
    pub recomputed: usize,
    /// How many of those keep it on the host.
    pub offloaded: usize,
}

/// All that a network's activations depend on beside the [`PassShape`].
pub(crate) struct Footprint {
    blocks: Vec<BlockCost>,
    width: f64,
    vocab_size: f64,
    head_chunk: f64,
    element_bytes: f64,
    /// The elements of the largest matrix, if a product first expands or rounds it, and if one copies it to join its adapters.
    expanded: f64,
    joined: f64,
}

/// Branches that run one after the other, in elements for each token.
#[derive(Clone, Copy, Default)]
struct Run {
    /// With their input.
    tape: f64,
    /// The most that going back through them holds, their tapes included.
    backward: f64,
    /// The same for a forward pass.
    forward: f64,
}

struct BlockCost {
    all: Run,
    /// The branches that get whole rows, and those that can take pieces.
    whole: Run,
    pieced: Run,
    /// Wide elements for each cut.
    carry: f64,
}

impl Run {
    fn of(branches: &[Cost]) -> Self {
        branches.iter().fold(Self::default(), |so_far, branch| {
            let tape = so_far.tape + branch.on_tape;
            Self {
                tape,
                backward: so_far.backward.max(tape + branch.scratch),
                // Its output and its last projection's input are about half of what its backward pass adds.
                forward: so_far.forward.max(tape + branch.scratch / 2.0),
            }
        })
    }
}

impl PassShape {
    /// Of one piece; `None` if the batch goes through whole.
    fn piece(&self) -> Option<f64> {
        self.piece_tokens.map(|tokens| tokens as f64).filter(|&tokens| tokens < self.tokens)
    }

    pub(crate) fn pieces(&self) -> f64 {
        self.piece().map_or(1.0, |tokens| (self.tokens / tokens).ceil())
    }
}

impl Footprint {
    /// `document_len` is that of a typical document, or of its part in a row.
    pub(crate) fn new(network: &Network, document_len: usize, element_bytes: f64, on_cpu: bool, fp8: bool) -> Self {
        let spec = &network.spec;
        // Of an element in FP8. Such a pass holds the stream's gradient so too, as it is and transposed.
        let rounded = if fp8 { element_bytes.recip() } else { 0.0 };
        let in_precision = |cost: Cost| Cost {
            on_tape: cost.on_tape - if fp8 { cost.on_tape_in_fp8 * (1.0 - rounded) } else { 0.0 },
            scratch: cost.scratch + 2.0 * rounded * spec.width as f64,
            ..cost
        };
        let blocks = network.blocks.iter().map(|block| {
            let costs = block.branches.iter().map(|branch| branch.cost(document_len, spec.width));
            let costs = Vec::from_iter(costs.map(in_precision));
            let (whole, pieced) = costs.split_at(block.whole_branches());
            let carry = pieced.iter().map(|cost| cost.state).sum();
            BlockCost { all: Run::of(&costs), whole: Run::of(whole), pieced: Run::of(pieced), carry }
        });
        let largest = |with_experts: bool| {
            let projections = network.weights().filter(|parts| parts[0].role == Role::Projection);
            let chosen = projections.filter(|parts| with_experts || !parts[0].is_of_experts());
            chosen.map(|parts| parts.iter().map(|part| part.elements() as f64).sum()).fold(0.0, f64::max)
        };
        let lora = spec.lora.as_ref();
        Self {
            blocks: blocks.collect(),
            width: spec.width as f64,
            vocab_size: spec.vocab_size as f64,
            head_chunk: head::chunk_tokens(spec.vocab_size, on_cpu) as f64,
            element_bytes,
            expanded: largest(false) * rounded
                + if lora.is_some_and(|lora| lora.quantize.is_some()) { largest(true) } else { 0.0 },
            joined: if !fp8 && lora.is_some_and(|lora| !lora.adapters.is_empty()) { largest(false) } else { 0.0 },
        }
    }

    /// Of one `[tokens, width]`.
    pub(crate) fn stream_bytes(&self, tokens: f64) -> f64 {
        self.width * tokens * self.element_bytes
    }

    /// The head's input and output, and one chunk of logits.
    fn in_head(&self, tokens: f64) -> f64 {
        2.0 * self.stream_bytes(tokens) + tokens.min(self.head_chunk) * self.vocab_size * self.element_bytes
    }

    /// What one product holds of its matrix.
    fn in_product(&self, pass: &PassShape) -> f64 {
        let is_joined = pass.piece().unwrap_or(pass.tokens) >= 2.0 * self.width;
        (self.expanded + if is_joined { self.joined } else { 0.0 }) * self.element_bytes
    }

    fn block_forward(&self, block: &BlockCost, pass: &PassShape) -> f64 {
        let elements = match pass.piece() {
            Some(piece) if block.pieced.tape > 0.0 => {
                (block.whole.forward * pass.tokens).max(2.0 * self.width * pass.tokens + block.pieced.forward * piece)
            }
            _ => block.all.forward * pass.tokens,
        };
        elements * self.element_bytes + self.in_product(pass)
    }

    /// With what it has kept, but for the carries, and with the gradient of its output.
    fn block_backward(&self, block: &BlockCost, pass: &PassShape, is_recomputed: bool) -> f64 {
        let elements = match pass.piece() {
            Some(piece) if block.pieced.tape > 0.0 => {
                let in_pieces = match is_recomputed {
                    true => (block.whole.tape + self.width) * pass.tokens + block.pieced.backward * piece,
                    false => block.all.tape * pass.tokens + (block.pieced.backward - block.pieced.tape) * piece,
                };
                in_pieces.max(block.whole.backward * pass.tokens)
            }
            _ => block.all.backward * pass.tokens,
        };
        elements * self.element_bytes + self.stream_bytes(pass.tokens) + self.in_product(pass)
    }

    /// Of a pass that keeps nothing for a backward pass.
    pub(crate) fn forward(&self, pass: &PassShape) -> f64 {
        self.blocks.iter().map(|block| self.block_forward(block, pass)).fold(self.in_head(pass.tokens), f64::max)
    }

    /// Of going forward and straight back through any one block, with whole rows.
    pub(crate) fn one_block(&self, tokens: f64) -> f64 {
        let pass = PassShape { tokens, piece_tokens: None, recomputed: 0, offloaded: 0 };
        self.blocks.iter().map(|block| self.block_backward(block, &pass, false)).fold(0.0, f64::max)
    }

    /// [`Self::training`] of the largest pass on CUDA that allocates in chunks, as any short batch may. They hold what its
    /// forward pass would free, and that is up to as much again as its tapes.
    pub(crate) fn training_in_chunks(&self, pass: &PassShape, lowest_trained: usize, beside_head: f64) -> f64 {
        if pass.recomputed > 0 {
            return 0.0;
        }
        let tokens = pass.piece().unwrap_or(pass.tokens).min(SMALL_STREAM as f64 / self.width);
        let tapes: f64 = self.blocks[lowest_trained..].iter().map(|block| block.all.tape).sum();
        let held = tapes * tokens * self.element_bytes + STREAMS_IN_A_CHUNK as f64 * self.stream_bytes(tokens);
        self.training(&PassShape { tokens, ..*pass }, lowest_trained, beside_head) + held
    }

    /// `beside_head` is what the objective holds while the head runs, such as a teacher's pass.
    pub(crate) fn training(&self, pass: &PassShape, lowest_trained: usize, beside_head: f64) -> f64 {
        let stream = self.stream_bytes(pass.tokens);
        let (frozen, trained) = self.blocks.split_at(lowest_trained);
        let mut peak = frozen.iter().map(|block| self.block_forward(block, pass)).fold(0.0, f64::max);
        // What the blocks so far keep for the way down.
        let mut kept = 0.0;
        for (index, block) in trained.iter().enumerate() {
            let is_recomputed = index < pass.recomputed;
            kept += (pass.pieces() - 1.0) * block.carry * WIDE_BYTES;
            let returning = if (1..=pass.offloaded).contains(&index) { stream } else { 0.0 };
            peak = peak.max(kept + returning + self.block_backward(block, pass, is_recomputed));
            kept += match is_recomputed {
                true if index < pass.offloaded => 0.0,
                true => stream,
                false => block.all.tape * pass.tokens * self.element_bytes,
            };
        }
        peak.max(kept + stream + self.in_head(pass.tokens) + beside_head)
    }
}
