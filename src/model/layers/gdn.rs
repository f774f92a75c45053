//! Gated DeltaNet (Yang et al., "Gated Delta Networks: Improving Mamba2 with Delta Rule", arXiv:2412.06464).
//!
//! ```text
//! q, k, v, z, a, b = projections of x           q, k: [tokens, heads, dk]; v, z: [tokens, value heads, dv]
//! q, k, v = SiLU(conv(q, k, v)), and q and k are scaled to length 1
//! beta = sigmoid(b)                             g = -exp(a_log) softplus(a + dt_bias)
//! S <- exp(g) S;  S <- S + k (beta (v - S'k))'  S: [dk, dv] for each document and value head
//! y = RMSNorm(S'q / sqrt(dk)) * SiLU(z)
//! ```
//!
//! `negative_eigenvalues` doubles beta (Grazzi et al., "Unlocking State-Tracking in Linear RNNs Through Negative
//! Eigenvalues", arXiv:2411.12537).

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::conv::{Conv, UnitHeads};
use hybrid_ops::kernels::gates::{Decay, Gates, GatesGradients};
use hybrid_ops::kernels::gdn::{Gdn, GdnGradients, GdnSaved};
use hybrid_ops::kernels::sum::Sum;
use hybrid_ops::{Documents, backend};

use super::carried::{CarriedConv, CarriedRecurrence};
use super::mixer_core::{CoreState, CoreTape, MixerCore, by_head};
use super::sublayer::{Cost, NamedTensors, SlotChange, named};
use crate::model::compute::Compute;
use crate::model::declaration::{Init, Scope, WeightId};
use crate::model::norm::RmsNorm;
use crate::model::pass::{Pass, unscaled};
use crate::model::piece::Carry;
use crate::model::projection::{Forms, Operand, PendingBackward, Projection, Saved};
use crate::model::spec::{GdnSpec, ModelSpec};

/// The tokens of a chunk in the fused kernels; only the cost estimate needs it.
const CHUNK: f64 = 64.0;

/// A card keeps the conv's outputs under LoRA too, if those of all layers are no more elements than this. In so small a
/// step, running the conv again is a twentieth of the time.
const SMALL_INPUTS: usize = 80 << 20;

const TAPS_INIT: Init = Init::FromUniform(|u| u - 0.5);
/// The decay rate, exp(a_log), is uniform in [1, 16].
const A_LOG_INIT: Init = Init::FromUniform(|u| (1.0 + 15.0 * u).ln());
/// The time step, softplus(dt_bias), is log-uniform in [0.001, 0.1].
const DT_BIAS_INIT: Init = Init::FromUniform(|u| (0.001 * 100f64.powf(u)).exp_m1().ln());

pub(super) struct GdnMixer {
    /// Tells its state from other layers' at a cut between pieces.
    name: String,
    spec: GdnSpec,
    /// q, k and v come first, as the conv reads them together.
    projection: Projection,
    taps: Option<WeightId>,
    /// (a_log, dt_bias)
    decay: Option<(WeightId, WeightId)>,
    norm: RmsNorm,
    /// Under LoRA, where activations are most of the memory, the conv runs again in the backward pass instead.
    keeps_inputs: bool,
    layers: usize,
}

/// The recurrence's inputs, or their gradients.
struct RecurrenceInputs {
    /// q, k and v side by side, and each alone.
    qkv: Tensor,
    parts: [Tensor; 3],
    g: Tensor,
    beta: Tensor,
}

struct GdnTape<'a> {
    layer: &'a GdnMixer,
    projected: Tensor,
    projection: Saved,
    inputs: Option<RecurrenceInputs>,
    /// What its piece's first document went on from.
    carry: Option<Carry>,
    recurrence: Vec<GdnSaved>,
    /// The recurrence's output.
    readout: Tensor,
}

struct GdnState<'a> {
    layer: &'a GdnMixer,
    /// `[slots, taps * channels]`: the conv's last inputs, oldest first.
    windows: Tensor,
    /// `[slots, value heads, dk, dv]`
    states: Tensor,
}

impl GdnMixer {
    pub fn new(scope: &mut Scope, spec: &GdnSpec, model: &ModelSpec) -> Self {
        let heads = spec.value_heads;
        let keys = spec.heads * spec.head_dim;
        let values = heads * spec.value_head_dim;
        let z = if spec.output_gate { values } else { 0 };
        let a = if spec.decay { heads } else { 0 };
        let parts = [("q", keys), ("k", keys), ("v", values), ("z", z), ("a", a), ("b", heads)];
        Self {
            name: scope.prefix().to_owned(),
            spec: spec.clone(),
            projection: Projection::new(scope, model.width, &parts).with_gates(&["a", "b"]),
            taps: (spec.conv_size > 0).then(|| scope.vector("conv", &[2 * keys + values, spec.conv_size], TAPS_INIT)),
            decay: spec.decay.then(|| {
                (scope.vector("a_log", &[heads], A_LOG_INIT), scope.vector("dt_bias", &[heads], DT_BIAS_INIT))
            }),
            norm: RmsNorm::new(scope, "norm", spec.value_head_dim, spec.norm_eps.unwrap_or(model.norm_eps), 1.0),
            keeps_inputs: model.lora.is_none(),
            layers: model.layers.len(),
        }
    }

    fn output_width(&self) -> usize {
        self.spec.value_heads * self.spec.value_head_dim
    }

    fn qkv_width(&self) -> usize {
        2 * self.spec.heads * self.spec.head_dim + self.output_width()
    }

    /// For one document.
    fn state_shape(&self) -> [usize; 4] {
        [1, self.spec.value_heads, self.spec.head_dim, self.spec.value_head_dim]
    }

    /// Unwritten, around `qkv`.
    fn recurrence_inputs(&self, pass: &Pass, qkv: Tensor) -> Result<RecurrenceInputs> {
        let [q, k, v] = ["q", "k", "v"].map(|name| self.projection.part(&qkv, name));
        let gate = || pass.wide(&[pass.documents.tokens(), self.spec.value_heads]);
        Ok(RecurrenceInputs { qkv, parts: [q?, k?, v?], g: gate()?, beta: gate()? })
    }

    /// Without a convolution, one tap of 1 leaves just the SiLU and the L2 norms.
    fn with_conv<T>(
        &self,
        pass: &Pass,
        x: &Tensor,
        documents: &Documents,
        call: impl FnOnce(Conv) -> Result<T>,
    ) -> Result<T> {
        let taps = match self.taps {
            Some(taps) => pass.value(taps).clone(),
            None => Tensor::ones((self.qkv_width(), 1), pass.compute.wide(), x.device())?,
        };
        let unit = Some(UnitHeads { heads: 2 * self.spec.heads, head_dim: self.spec.head_dim });
        call(Conv { x: &x.narrow(1, 0, self.qkv_width())?, taps: &taps, silu: true, unit, documents })
    }

    fn with_gates<T>(&self, pass: &Pass, projected: &Tensor, call: impl FnOnce(Gates) -> Result<T>) -> Result<T> {
        let a = self.projection.optional_part(projected, "a")?;
        let decay = a.as_ref().zip(self.decay);
        call(Gates {
            b: &self.projection.part(projected, "b")?,
            beta_limit: if self.spec.negative_eigenvalues { 2.0 } else { 1.0 },
            decay: decay.map(|(a, (a_log, dt_bias))| Decay {
                a,
                a_log: pass.value(a_log),
                dt_bias: pass.value(dt_bias),
            }),
        })
    }

    fn recurrence<'a>(&self, pass: &'a Pass, inputs: &'a RecurrenceInputs) -> Gdn<'a> {
        let RecurrenceInputs { parts: [q, k, v], g, beta, .. } = inputs;
        Gdn { q, k, v, g, beta, key_heads: self.spec.heads, documents: &pass.documents, initial_state: None }
    }

    /// The conv's output for the `rows` of `documents`.
    fn convolved(&self, pass: &Pass, rows: &Tensor, documents: &Documents) -> Result<Tensor> {
        let qkv = backend::empty_rows(rows.dim(0)?, self.qkv_width(), rows.dtype(), rows.device())?;
        self.with_conv(pass, rows, documents, |conv| conv.forward(pass.kernels(), &qkv))?;
        Ok(qkv)
    }

    /// The conv's output `qkv`, and the gates.
    fn gated(&self, pass: &Pass, projected: &Tensor, qkv: Tensor) -> Result<RecurrenceInputs> {
        let inputs = self.recurrence_inputs(pass, qkv)?;
        self.with_gates(pass, projected, |gates| gates.forward(pass.kernels(), &inputs.g, &inputs.beta))?;
        Ok(inputs)
    }

    fn with_carried_conv<T>(
        &self,
        pass: &Pass,
        projected: &Tensor,
        carry: Option<&Carry>,
        call: impl FnOnce(CarriedConv) -> Result<T>,
    ) -> Result<T> {
        let window = carry.and_then(|carry| carry.window.as_ref());
        self.with_conv(pass, projected, &pass.documents, |conv| call(CarriedConv { conv, window }))
    }

    fn carried_recurrence<'a>(
        &self,
        pass: &'a Pass,
        inputs: &'a RecurrenceInputs,
        carry: Option<&'a Carry>,
    ) -> CarriedRecurrence<'a> {
        CarriedRecurrence { recurrence: self.recurrence(pass, inputs), state: carry.map(|carry| &carry.state) }
    }

    fn inputs_of(&self, pass: &Pass, projected: &Tensor, carry: Option<&Carry>) -> Result<RecurrenceInputs> {
        let qkv = pass.activation(self.qkv_width())?;
        self.with_carried_conv(pass, projected, carry, |conv| conv.forward(pass, &qkv))?;
        self.gated(pass, projected, qkv)
    }

    fn output(&self, pass: &Pass, projected: &Tensor, readout: &Tensor, forms: Forms) -> Result<Operand> {
        self.norm.forward_in(pass, readout, self.projection.optional_part(projected, "z")?.as_ref(), forms)
    }
}

impl MixerCore for GdnMixer {
    fn forward_to_tape<'a>(&'a self, pass: &Pass, x: Operand) -> Result<Box<dyn CoreTape<'a> + 'a>> {
        let (projected, projection) = self.projection.forward_padded(pass, x)?;
        let carry = pass.piece.as_ref().map_or(Ok(None), |piece| piece.carried_in(&self.name))?;
        let inputs = self.inputs_of(pass, &projected, carry.as_ref())?;
        let readout = pass.activation(self.output_width())?;
        let owing = pass.piece.as_ref().filter(|piece| piece.owes_carry(&self.name));
        let state = owing.map(|_| pass.wide(&self.state_shape())).transpose()?;
        let recurrence =
            self.carried_recurrence(pass, &inputs, carry.as_ref()).forward(pass, &readout, state.as_ref())?;
        if let Some((piece, state)) = owing.zip(state) {
            let window = self.with_carried_conv(pass, &projected, carry.as_ref(), |conv| conv.next_window())?;
            piece.carry_out(&self.name, Carry { window, state });
        }
        let is_small = pass.compute.device.is_cuda()
            && pass.piece.is_none()
            && self.layers * inputs.qkv.elem_count() <= SMALL_INPUTS;
        let inputs = (self.keeps_inputs || is_small).then_some(inputs);
        Ok(Box::new(GdnTape { layer: self, projected, projection, inputs, carry, recurrence, readout }))
    }

    fn input_forms(&self, pass: &Pass) -> Forms {
        self.projection.input_forms(pass)
    }

    fn decoding_state(&self, compute: &Compute, slots: usize) -> Result<Box<dyn CoreState + '_>> {
        let [_, heads, key_dim, value_dim] = self.state_shape();
        let window = self.spec.conv_size.max(1) * self.qkv_width();
        Ok(Box::new(GdnState {
            layer: self,
            windows: backend::zeros(&[slots, window], compute.dtype, &compute.device)?,
            states: backend::zeros(&[slots, heads, key_dim, value_dim], compute.wide(), &compute.device)?,
        }))
    }

    fn inspect(&self, pass: &Pass, x: &Tensor) -> Result<NamedTensors> {
        let inputs = self.inputs_of(pass, &self.projection.forward_padded(pass, x.clone().into())?.0, None)?;
        let readout = pass.activation(self.output_width())?;
        let state = pass.wide(&self.state_shape())?;
        self.recurrence(pass, &inputs).forward(pass.kernels(), &readout, Some(&state))?;
        let RecurrenceInputs { parts: [q, k, v], g, beta, .. } = inputs;
        Ok(named([
            ("q", by_head(&q, self.spec.head_dim)?),
            ("k", by_head(&k, self.spec.head_dim)?),
            ("v", by_head(&v, self.spec.value_head_dim)?),
            ("decay", g.exp()?),
            ("beta", beta),
            ("readout", by_head(&readout, self.spec.value_head_dim)?),
            ("state", state.squeeze(0)?),
        ]))
    }

    fn takes_pieces(&self) -> bool {
        true
    }

    fn cost(&self, seq_len: usize) -> Cost {
        let [_, heads, dk, dv] = self.state_shape().map(|size| size as f64);
        let activations = (self.projection.outputs() + self.qkv_width() + self.output_width()) as f64;
        // Each chunk's entry state, and its triangular inverse. A document's last chunk costs as much as a full one.
        let chunks_a_token = (seq_len as f64 / CHUNK).ceil() / seq_len as f64;
        let saved = heads * (dk * dv + CHUNK * CHUNK) * chunks_a_token;
        let computed_again = if self.keeps_inputs { 0.0 } else { self.qkv_width() as f64 };
        Cost {
            flops: heads * (18.0 * dk * dv + 16.0 * CHUNK * (dk + dv)),
            on_tape: activations + saved - computed_again,
            scratch: activations + saved + computed_again,
            state: heads * dk * dv,
            ..Cost::default()
        }
    }
}

impl CoreState for GdnState<'_> {
    fn decode(&mut self, pass: &Pass, x: Operand) -> Result<Operand> {
        let layer = self.layer;
        let (projected, _) = layer.projection.forward_padded(pass, x)?;
        let readout = pass.activation(layer.output_width())?;
        if let Some(steps) = &pass.steps {
            let qkv = pass.activation(layer.qkv_width())?;
            layer.with_conv(pass, &projected, &pass.documents, |conv| {
                conv.step(pass.kernels(), steps, &self.windows, &qkv)
            })?;
            let inputs = layer.gated(pass, &projected, qkv)?;
            layer.recurrence(pass, &inputs).step(pass.kernels(), steps, &self.states, &readout)?;
        } else {
            let inputs = layer.gated(pass, &projected, self.convolved_piece(pass, &projected)?)?;
            let state = self.states.narrow(0, pass.slot, 1)?;
            let next = pass.wide(state.dims())?;
            let recurrence = Gdn { initial_state: Some(&state), ..layer.recurrence(pass, &inputs) };
            recurrence.forward(pass.kernels(), &readout, Some(&next))?;
            backend::assign(&state, &next)?;
        }
        layer.output(pass, &projected, &readout, Forms::PLAIN)
    }

    fn change(&mut self, change: SlotChange) -> Result<()> {
        [&self.windows, &self.states].into_iter().try_for_each(|all| match change {
            SlotChange::Clear { slot } => backend::zero(&all.narrow(0, slot, 1)?),
            SlotChange::Reserve { .. } => Ok(()),
            SlotChange::Copy { from, to, .. } => backend::assign(&all.narrow(0, to, 1)?, &all.narrow(0, from, 1)?),
        })
    }
}

impl GdnState<'_> {
    /// The conv runs over the slot's window too, and those outputs are dropped.
    fn convolved_piece(&self, pass: &Pass, projected: &Tensor) -> Result<Tensor> {
        let channels = self.layer.qkv_width();
        let window = self.windows.get(pass.slot)?.reshape(((), channels))?;
        let taps = window.dim(0)?;
        let tokens = projected.dim(0)?;
        let rows = backend::empty_rows(taps + tokens, channels, window.dtype(), window.device())?;
        backend::assign(&rows.narrow(0, 0, taps)?, &window)?;
        Sum { first: unscaled(&projected.narrow(1, 0, channels)?), second: None }
            .run(pass.kernels(), &rows.narrow(0, taps, tokens)?)?;
        backend::assign(&window, &rows.narrow(0, tokens, taps)?)?;
        self.layer.convolved(pass, &rows, &Documents::uniform(1, taps + tokens)?)?.narrow(0, taps, tokens)
    }
}

impl<'a> CoreTape<'a> for GdnTape<'a> {
    fn output(&self, pass: &Pass, forms: Forms) -> Result<Operand> {
        self.layer.output(pass, &self.projected, &self.readout, forms)
    }

    fn backward(
        self: Box<Self>,
        pass: &Pass,
        dy: &Tensor,
        dx: Option<Tensor>,
        forms: Forms,
    ) -> Result<(PendingBackward<'a>, Operand)> {
        let Self { layer, projected, projection, inputs, carry, recurrence, readout } = *self;
        let carry = carry.as_ref();
        let d_next = pass.piece.as_ref().map_or(Ok(None), |piece| piece.take_gradient(&layer.name))?;
        let gradient = Operand::empty(pass, projected.dim(1)?)?;
        let d_projected = gradient.values.clone();
        let z = layer.projection.optional_part(&projected, "z")?;
        let dz = layer.projection.optional_part(&d_projected, "z")?;
        let gate = z.as_ref().zip(dz.as_ref());
        let (d_readout, output) =
            layer.norm.backward_and_forward(pass, &readout, gate, dy, None, [Forms::PLAIN, forms])?;

        let inputs = inputs.map_or_else(|| layer.inputs_of(pass, &projected, carry), Ok)?;
        let d_inputs = layer.recurrence_inputs(pass, pass.activation_like(&inputs.qkv)?)?;
        let RecurrenceInputs { qkv: d_qkv, parts: [q, k, v], g, beta } = &d_inputs;
        let d_state = carry.map(|_| pass.wide(&layer.state_shape())).transpose()?;
        let grads = GdnGradients { q, k, v, g, beta, initial_state: d_state.as_ref() };
        let d_next_state = d_next.as_ref().map(|d_next| &d_next.state);
        let op = layer.carried_recurrence(pass, &inputs, carry);
        op.backward(pass, recurrence, &d_readout.values, d_next_state, &grads)?;

        let da = layer.projection.optional_part(&d_projected, "a")?;
        let grads = GatesGradients {
            b: &layer.projection.part(&d_projected, "b")?,
            a: da.as_ref(),
            a_log: layer.decay.and_then(|(a_log, _)| pass.gradient(a_log)),
            dt_bias: layer.decay.and_then(|(_, dt_bias)| pass.gradient(dt_bias)),
        };
        layer.with_gates(pass, &projected, |gates| gates.backward(pass.kernels(), g, beta, &grads))?;
        let d_conv_input = d_projected.narrow(1, 0, layer.qkv_width())?;
        let d_taps = layer.taps.and_then(|taps| pass.gradient(taps));
        let d_next_window = d_next.as_ref().and_then(|d_next| d_next.window.as_ref());
        let window = layer.with_carried_conv(pass, &projected, carry, |conv| {
            conv.backward(pass, d_qkv, d_next_window, &d_conv_input, d_taps)
        })?;
        if let Some((piece, state)) = pass.piece.as_ref().zip(d_state) {
            piece.hand_back(&layer.name, Carry { window, state });
        }
        Ok((layer.projection.backward(pass, projection, 1.0, gradient, dx)?, output))
    }
}
