//! A network with its weights, and the forward and backward passes through the whole of it.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use candle_core::Tensor;
use hybrid_ops::Documents;
use hybrid_ops::backend::{self, BumpAllocator};

use super::compute::{Compute, GIB};
use super::declaration::ParameterInfo;
use super::head::ChunkedHead;
use super::layers::{NamedTensors, pool_metrics};
use super::network::{Network, parameter_list};
use super::objective::{Objective, token_losses};
use super::offload::HostInputs;
use super::parameters::{Direction, Lender, Parameters, Storage, Unit};
use super::pass::{DropoutMasks, Pass, SMALL_STREAM, STREAMS_IN_A_CHUNK, on_host};
use super::projection::Operand;
use super::rope::RopeTables;
use super::stack::{Keeping, Stack};
use crate::data::Batch;
use crate::error::{Result, bad_input};
use crate::model::spec::{ModelSpec, Quantization};
use crate::random::Random;

/// For a model that no run's plan sets up, as in `eval`. Pieces this long cost no speed, and a row that was trained in
/// pieces can then be scored on the same card.
const UNPLANNED_PIECE_TOKENS: usize = 16_384;

pub(crate) struct Model {
    pub(super) network: Network,
    parameters: Parameters,
    compute: Compute,
    rope: RopeTables,
    /// The backward pass goes no lower than this block.
    lowest_trained: usize,
    /// See [`Self::draw_dropout_from`].
    dropout_stream: Mutex<Option<Random>>,
    /// See [`Self::take_pieces_of`].
    piece_tokens: Option<usize>,
    host_inputs: Option<HostInputs>,
}

impl Model {
    /// The weights are zero until [`Self::initialise`] or [`Self::set_weight`].
    pub(crate) fn new(spec: &ModelSpec, compute: &Compute, trainable: &dyn Fn(&str) -> bool) -> Result<Self> {
        Self::stored(spec, compute, trainable, &Storage::default())
    }

    /// What the weights of [`Self::frozen`] take on the device, with the projections in `format`.
    pub(crate) fn frozen_bytes(spec: &ModelSpec, format: Option<Quantization>, compute: &Compute) -> f64 {
        parameter_list(spec).iter().map(|info| info.stored_bytes(format, compute.dtype.size_in_bytes() as f64)).sum()
    }

    /// With nothing to train. It is refused at once if its weights alone cannot fit the device.
    pub(crate) fn frozen(spec: &ModelSpec, compute: &Compute) -> Result<Self> {
        let bytes_with = |format| Self::frozen_bytes(spec, format, compute);
        let format = spec.lora.as_ref().and_then(|lora| lora.quantize);
        let needed = bytes_with(format);
        let free = backend::device_memory(&compute.device)?.map_or(f64::INFINITY, |memory| memory.available as f64);
        if needed <= free {
            return Self::new(spec, compute, &|_| false);
        }
        let smallest = bytes_with(Some(Quantization::Trellis));
        let remedy = format!("; they would take {:.1} with `--quantize tcq4`", smallest / GIB);
        Err(bad_input!(
            "the model's weights take {:.1} GiB, and {:.1} are free ({}){}",
            needed / GIB,
            free / GIB,
            compute.device_name(),
            if smallest <= free { remedy.as_str() } else { "" }
        ))
    }

    /// As [`Self::new`], sharded or offloaded. All ranks of a sharded model must make it, and set its weights, together.
    pub(crate) fn stored(
        spec: &ModelSpec,
        compute: &Compute,
        trainable: &dyn Fn(&str) -> bool,
        storage: &Storage,
    ) -> Result<Self> {
        Self::build(spec, compute, trainable, storage, &|_| None)
    }

    /// A frozen model on the same device. Its parameters named in `shared` are this model's own, with no copy; see
    /// [`Network::stored_alike`]. The others are zero until [`Self::set_weight`].
    pub(crate) fn companion(&self, spec: &ModelSpec, shared: &HashSet<String>) -> Result<Self> {
        let own = &self.parameters;
        let lender = |parts: &[ParameterInfo]| own.lend(&self.network.declarations, shared.get(&parts[0].name)?);
        let model = Self::build(spec, &self.compute, &|_| false, &own.storage_of_companion(), &lender)?;
        Ok(Self { piece_tokens: self.piece_tokens, ..model })
    }

    fn build(
        spec: &ModelSpec,
        compute: &Compute,
        trainable: &dyn Fn(&str) -> bool,
        storage: &Storage,
        lender: Lender,
    ) -> Result<Self> {
        let network = Network::new(spec);
        let parameters = Parameters::new(spec, &network.declarations, compute, trainable, storage, lender);
        Ok(Self {
            parameters: parameters.map_err(|error| compute.explain_exhaustion(error))?,
            compute: compute.clone(),
            rope: RopeTables::default(),
            lowest_trained: network.lowest_trained_block(trainable),
            dropout_stream: Mutex::default(),
            piece_tokens: Some(UNPLANNED_PIECE_TOKENS),
            host_inputs: None,
            network,
        })
    }

    pub(crate) fn spec(&self) -> &ModelSpec {
        &self.network.spec
    }

    pub(crate) fn compute(&self) -> &Compute {
        &self.compute
    }

    pub(crate) fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// A copy on the CPU, in f32.
    pub(crate) fn weight(&self, name: &str) -> Result<Tensor> {
        self.parameters.named(name)?.get()
    }

    pub(crate) fn set_weight(&mut self, name: &str, values: &Tensor) -> Result<()> {
        self.parameters.named(name)?.set(values)
    }

    /// From now on every pass, and that of a later [`Self::companion`], goes through the blocks in pieces of so many
    /// tokens, or else whole.
    pub(crate) fn take_pieces_of(&mut self, tokens: Option<usize>) {
        self.piece_tokens = tokens;
    }

    /// From now on, up to this many recomputed `blocks` keep their input on the host, in passes of at most `tokens`.
    pub(crate) fn offload_inputs(&mut self, blocks: usize, tokens: usize) -> Result<()> {
        let room = || HostInputs::new(&self.compute, blocks, tokens, self.spec().width);
        self.host_inputs = (blocks > 0).then(room).transpose()?;
        Ok(())
    }

    /// Turns LoRA's dropout on in the backward passes to come, with masks from `stream`.
    pub(crate) fn draw_dropout_from(&self, stream: Random) {
        *self.dropout_stream.lock().unwrap_or_else(PoisonError::into_inner) = Some(stream);
    }

    /// A pass over documents of these `lengths`, from their starts and without dropout.
    pub(super) fn pass(&self, lengths: &[usize]) -> Result<Pass<'_>> {
        Ok(Pass {
            compute: &self.compute,
            parameters: &self.parameters,
            rope: &self.rope,
            documents: Documents::from_lengths(lengths)?,
            slot: 0,
            past: 0,
            steps: None,
            halved: None,
            has_adapters: self.spec().lora.as_ref().is_some_and(|lora| !lora.adapters.is_empty()),
            has_placed_adapters: false.into(),
            adapter_gradients: Default::default(),
            allocator: Default::default(),
            dropout: None,
            fp8: None,
            piece: None,
        })
    }

    fn training_pass(&self, batch: &Batch) -> Result<Pass<'_>> {
        let rate = self.spec().lora.as_ref().map(|lora| lora.dropout).filter(|&rate| rate > 0.0);
        let stream = *self.dropout_stream.lock().unwrap_or_else(PoisonError::into_inner);
        let dropout = rate.zip(stream).map(|(rate, stream)| DropoutMasks::new(rate, batch, stream));
        Ok(Pass { dropout, fp8: self.compute.fp8.then(Default::default), ..self.pass(&batch.lengths)? })
    }

    /// A pass that is short of memory gets no chunks, as they hold what the forward pass would free.
    fn allocator_for(&self, batch: &Batch, recomputed: usize) -> BumpAllocator {
        let tokens = batch.inputs.len();
        let stream = tokens * self.spec().width;
        let keeps_all = recomputed == 0 && self.piece_tokens.is_none_or(|piece| piece >= tokens);
        let wanted = self.compute.device.is_cuda() && keeps_all && stream <= SMALL_STREAM;
        if wanted { BumpAllocator::with_chunks_of(STREAMS_IN_A_CHUNK * stream) } else { BumpAllocator::default() }
    }

    /// The residual stream after the lowest `depth` blocks, with nothing kept for a backward pass.
    pub(super) fn stream(&self, pass: &Pass, inputs: &[u32], depth: usize) -> Result<Operand> {
        let x = self.network.embedding.embed(pass, inputs)?.into();
        Stack::new(&self.network.blocks[..depth], pass, self.piece_tokens)?.output(x)
    }

    /// The head's input, `[tokens, width]`.
    pub(super) fn hidden(&self, pass: &Pass, inputs: &[u32]) -> Result<Tensor> {
        let x = self.stream(pass, inputs, self.network.blocks.len())?;
        pass.enter(Unit::Head, Direction::Forward)?;
        Ok(self.network.norm.forward(pass, &x.values)?.values)
    }

    /// Runs a batch forward, and lends `read` its logits. An [`Objective`] reads a teacher's or a reference's this way.
    pub(crate) fn with_head<T>(&self, batch: &Batch, read: impl FnOnce(&ChunkedHead) -> Result<T>) -> Result<T> {
        self.read_head(&self.pass(&batch.lengths)?, batch, read)
    }

    /// The same without the adapters of the blocks. Token rows still count, since they lie over the base's.
    pub(crate) fn with_base_head<T>(&self, batch: &Batch, read: impl FnOnce(&ChunkedHead) -> Result<T>) -> Result<T> {
        self.read_head(&Pass { has_adapters: false, ..self.pass(&batch.lengths)? }, batch, read)
    }

    fn read_head<T>(&self, pass: &Pass, batch: &Batch, read: impl FnOnce(&ChunkedHead) -> Result<T>) -> Result<T> {
        read(&ChunkedHead::new(pass, &self.network.head, self.hidden(pass, &batch.inputs)?)?)
    }

    /// Each input's loss in nats; 0 where it has no target.
    pub(crate) fn token_losses(&self, batch: &Batch) -> Result<Vec<f32>> {
        if batch.inputs.is_empty() {
            return Ok(Vec::new());
        }
        let losses = self.with_head(batch, |head| Ok(on_host(&token_losses(head, batch)?)?.to_vec1()?));
        losses.map_err(|error| self.compute.explain_exhaustion(error))
    }

    /// Runs a batch forward and backward, adds to the parameters' gradients, and has the objective fill the wide
    /// vector `losses`. Returns the sublayers' metrics, named as in `layers.3.mlp.load`.
    ///
    /// Of the blocks that it goes back through, the lowest `recomputed` keep only their input in between.
    /// `layer_is_done` gets each layer once the gradients of it and of all above it, but for a tied embedding, have been
    /// queued.
    pub(crate) fn backpropagate(
        &self,
        batch: &Batch,
        objective: &dyn Objective,
        recomputed: usize,
        losses: &Tensor,
        layer_is_done: &dyn Fn(usize) -> Result<()>,
    ) -> Result<NamedTensors> {
        let pass = &Pass { allocator: self.allocator_for(batch, recomputed), ..self.training_pass(batch)? };
        let stack = Stack::new(&self.network.blocks, pass, self.piece_tokens)?;
        let keeping = Keeping { lowest_trained: self.lowest_trained, recomputed, host: self.host_inputs.as_ref() };
        let (x, mut tape) = stack.forward(self.network.embedding.embed(pass, &batch.inputs)?.into(), keeping)?;
        pool_metrics(self.spec(), &mut tape.metrics)?;
        let dx = self.through_head(pass, x, batch, objective, losses)?.into();
        let (dx, metrics) = stack.backward(tape, dx, objective.weight_of(batch), layer_is_done)?;
        self.network.embedding.add_embedding_gradient(pass, &batch.inputs, &dx.values)?;
        Ok(metrics)
    }

    /// From the last block's output to its gradient.
    fn through_head(
        &self,
        pass: &Pass,
        x: Operand,
        batch: &Batch,
        objective: &dyn Objective,
        losses: &Tensor,
    ) -> Result<Tensor> {
        pass.enter(Unit::Head, Direction::Backward)?;
        let Network { norm, head, .. } = &self.network;
        let head = ChunkedHead::new(pass, head, norm.forward(pass, &x.values)?.values)?;
        let d_hidden = objective.backpropagate(head, batch, losses)?;
        Ok(norm.backward(pass, &x.values, &d_hidden)?)
    }
}
