//! Causal attention (Vaswani et al., "Attention Is All You Need", arXiv:1706.03762).
//!
//! ```text
//! q, k, v = projections of x            q: [tokens, heads, d]; k, v: [tokens, kv heads, d]
//! map(q, k, v) = softmax(q k' / sqrt(d)) v, over the window of each token, after `head_transform`
//! y = map(q, k, v) * sigmoid(gate x)
//! ```
//!
//! The gate is optional (Qiu et al., "Gated Attention for Large Language Models", arXiv:2505.06708). Differential
//! attention (Ye et al., "Differential Transformer", arXiv:2410.05258) runs one map for the first head of each pair and
//! one for the second, and takes their difference:
//!
//! ```text
//! v1:  (1 - lambda_init) RMSNorm(map(q1, k1, v) - lambda map(q2, k2, v))        v has heads of 2 d
//! v2:  map(q1, k, v) - sigmoid(lambda_gate x) map(q2, k, v)
//! ```

use candle_core::{DType, Result, Tensor};
use hybrid_ops::kernels::activation::{Activation, ActivationGradients, Function};
use hybrid_ops::kernels::attention::{Attention, AttentionGradients, AttentionSaved, KvCache, KvCaches};
use hybrid_ops::kernels::differential::{self, DifferentialGradients, Form};
use hybrid_ops::kernels::sum::Sum;

use super::head_transform::HeadTransform;
use super::mixer_core::{CoreState, CoreTape, MixerCore, by_head};
use super::ring::Rings;
use super::sublayer::{Cost, NamedTensors, SlotChange, named};
use crate::model::compute::Compute;
use crate::model::declaration::{Init, Scope, WeightId};
use crate::model::pass::{Pass, unscaled};
use crate::model::projection::{Forms, Operand, PendingBackward, Projection, Saved};
use crate::model::spec::{AttentionSpec, Differential, ModelSpec};

/// In `inspect`, the keys whose weights one call finds: at most the widest value.
const KEYS_AT_ONCE: usize = 512;

pub(super) struct AttentionMixer {
    spec: AttentionSpec,
    eps: f64,
    projection: Projection,
    queries: HeadTransform,
    keys: HeadTransform,
    /// Differential v1's (lambda vectors, norm weight).
    lambda_and_norm: Option<(WeightId, Option<WeightId>)>,
    lambda_init: f64,
}

struct AttentionTape<'a> {
    layer: &'a AttentionMixer,
    projected: Tensor,
    projection: Saved,
    /// After their transforms.
    q: Tensor,
    k: Tensor,
    /// For each map.
    outs: Vec<Tensor>,
    saved: Vec<AttentionSaved>,
}

struct AttentionState<'a> {
    layer: &'a AttentionMixer,
    keys: Rings,
    values: Rings,
    /// For each map, its part of the rings.
    caches: Vec<KvCaches>,
}

/// The width of a head of the output.
pub(in crate::model) fn value_dim(spec: &AttentionSpec) -> usize {
    if spec.differential == Differential::V1 { 2 * spec.head_dim } else { spec.head_dim }
}

/// The fixed part of differential v1's lambda.
pub(in crate::model) fn lambda_init(layer: usize) -> f64 {
    0.8 - 0.6 * (-0.3 * layer as f64).exp()
}

/// The `index`th of `count` equal column slices.
fn column_part(matrix: &Tensor, index: usize, count: usize) -> Result<Tensor> {
    let columns = matrix.dim(1)? / count;
    matrix.narrow(1, index * columns, columns)
}

impl AttentionMixer {
    pub fn new(scope: &mut Scope, spec: &AttentionSpec, model: &ModelSpec, layer: usize) -> Self {
        let is_v2 = spec.differential == Differential::V2;
        let dim = spec.head_dim;
        let query_heads = if is_v2 { 2 * spec.heads } else { spec.heads };
        let parts = [
            ("q", query_heads * dim),
            ("k", spec.kv_heads * dim),
            ("v", spec.kv_heads * dim),
            ("gate", if spec.output_gate { spec.heads * dim } else { 0 }),
            ("lambda_gate", if is_v2 { spec.heads } else { 0 }),
        ];
        Self {
            spec: spec.clone(),
            eps: model.norm_eps,
            projection: Projection::new(scope, model.width, &parts).with_gates(&["lambda_gate"]),
            queries: HeadTransform::for_queries(scope, query_heads, spec, model.norm_eps),
            keys: HeadTransform::for_keys(scope, spec, model.norm_eps),
            lambda_and_norm: (spec.differential == Differential::V1).then(|| {
                let lambda = scope.vector("lambda", &[4, dim], Init::Normal(0.1));
                (lambda, spec.differential_norm_weight.then(|| scope.norm_weight("norm", 2 * dim)))
            }),
            lambda_init: lambda_init(layer),
        }
    }

    fn output_width(&self) -> usize {
        self.spec.heads * self.spec.head_dim
    }

    fn maps(&self) -> usize {
        if self.spec.differential == Differential::None { 1 } else { 2 }
    }

    /// A map's part of the keys, or of their gradient.
    fn keys_of(&self, map: usize, k: &Tensor) -> Result<Tensor> {
        if self.spec.differential == Differential::V1 { column_part(k, map, 2) } else { Ok(k.clone()) }
    }

    fn with_map<T>(
        &self,
        pass: &Pass,
        map: usize,
        [q, k, v]: [&Tensor; 3],
        call: impl FnOnce(Attention) -> Result<T>,
    ) -> Result<T> {
        call(Attention {
            q: &column_part(q, map, self.maps())?,
            k: &self.keys_of(map, k)?,
            v,
            heads: self.output_width() / value_dim(&self.spec),
            window: self.spec.window,
            soft_cap: self.spec.soft_cap,
            documents: &pass.documents,
        })
    }

    /// A tape on which no map has run yet.
    fn project(&self, pass: &Pass, x: Operand) -> Result<AttentionTape<'_>> {
        let (projected, projection) = self.projection.forward_padded(pass, x)?;
        let q = self.queries.forward(pass, &self.projection.part(&projected, "q")?)?;
        let k = self.keys.forward(pass, &self.projection.part(&projected, "k")?)?;
        Ok(AttentionTape { layer: self, projected, projection, q, k, outs: Vec::new(), saved: Vec::new() })
    }

    /// `[heads, queries, keys]`, which the kernels never store. The map attends to one-hot values, so its output is its
    /// weights.
    fn weights(&self, pass: &Pass, map: usize, q: &Tensor, k: &Tensor, kv_heads: usize) -> Result<Tensor> {
        let tokens = q.dim(0)?;
        let q = q.to_dtype(pass.compute.wide())?;
        let k = k.to_dtype(q.dtype())?;
        let identity = Tensor::eye(tokens, q.dtype(), q.device())?;
        let of_keys = |first: usize| {
            let keys = KEYS_AT_ONCE.min(tokens - first);
            let one_hot = identity.narrow(1, first, keys)?.contiguous()?.repeat((1, kv_heads))?.contiguous()?;
            by_head(&self.with_map(pass, map, [&q, &k, &one_hot], |op| op.against_cache())?, keys)
        };
        Tensor::cat(&(0..tokens).step_by(KEYS_AT_ONCE).map(of_keys).collect::<Result<Vec<_>>>()?, 2)?.transpose(0, 1)
    }
}

impl MixerCore for AttentionMixer {
    fn forward_to_tape<'a>(&'a self, pass: &Pass, x: Operand) -> Result<Box<dyn CoreTape<'a> + 'a>> {
        let mut tape = self.project(pass, x)?;
        let v = tape.part("v")?;
        for map in 0..self.maps() {
            let out = pass.activation(self.output_width())?;
            tape.saved.push(self.with_map(pass, map, [&tape.q, &tape.k, &v], |op| op.forward(pass.kernels(), &out))?);
            tape.outs.push(out);
        }
        Ok(Box::new(tape))
    }

    fn input_forms(&self, pass: &Pass) -> Forms {
        self.projection.input_forms(pass)
    }

    fn decoding_state(&self, compute: &Compute, slots: usize) -> Result<Box<dyn CoreState + '_>> {
        let rings = || Rings::new(compute, slots, self.spec.kv_heads * self.spec.head_dim, self.spec.window);
        let caches = (0..self.maps()).map(|_| KvCaches::new(slots, &compute.device)).collect::<Result<_>>()?;
        Ok(Box::new(AttentionState { layer: self, keys: rings(), values: rings(), caches }))
    }

    fn inspect(&self, pass: &Pass, x: &Tensor) -> Result<NamedTensors> {
        let AttentionTape { projected, q, k, .. } = self.project(pass, x.clone().into())?;
        let v = by_head(&self.projection.part(&projected, "v")?, value_dim(&self.spec))?;
        let kv_heads = v.dim(1)?;
        let mut found =
            named([("q", by_head(&q, self.spec.head_dim)?), ("k", by_head(&k, self.spec.head_dim)?), ("v", v)]);
        for (map, name) in ["attention", "subtracted_attention"].into_iter().enumerate().take(self.maps()) {
            found.push((name.to_owned(), self.weights(pass, map, &q, &k, kv_heads)?));
        }
        if let Some((vectors, _)) = self.lambda_and_norm {
            let term = |row| (pass.value(vectors).get(row)? * pass.value(vectors).get(row + 1)?)?.sum_all()?.exp();
            found.push(("lambda".to_owned(), ((term(0)? - term(2)?)? + self.lambda_init)?));
        } else if let Some(gate) = self.projection.optional_part(&projected, "lambda_gate")? {
            found.push(("lambda".to_owned(), (gate.to_dtype(DType::F32)?.neg()?.exp()? + 1.0)?.recip()?));
        }
        Ok(found)
    }

    fn cost(&self, seq_len: usize) -> Cost {
        let window = self.spec.window.map_or(seq_len, |window| window.min(seq_len)) as f64;
        let mean_keys = window - window * (window - 1.0) / (2.0 * seq_len as f64);
        let values = self.maps() * self.output_width();
        let queries = values / value_dim(&self.spec) * self.spec.head_dim;
        let on_tape = (self.projection.outputs() + queries + self.spec.kv_heads * self.spec.head_dim + values) as f64;
        let cache = window * (2 * self.spec.kv_heads * self.spec.head_dim) as f64;
        let flops = 6.0 * mean_keys * (queries + values) as f64;
        Cost { flops, on_tape, scratch: on_tape, cache, ..Cost::default() }
    }
}

impl CoreState for AttentionState<'_> {
    fn decode(&mut self, pass: &Pass, x: Operand) -> Result<Operand> {
        let layer = self.layer;
        let mut tape = layer.project(pass, x)?;
        let mut k = tape.k.clone();
        let mut v = tape.part("v")?;
        if pass.steps.is_none() {
            k = self.keys.append(pass.slot, pass.past, &k)?;
            v = self.values.append(pass.slot, pass.past, &v)?;
        }
        for map in 0..layer.maps() {
            let out = pass.activation(layer.output_width())?;
            layer.with_map(pass, map, [&tape.q, &k, &v], |op| match &pass.steps {
                Some(steps) => op.step(pass.kernels(), steps, &self.caches[map], &out),
                None => op.piece(pass.kernels(), &out),
            })?;
            tape.outs.push(out);
        }
        tape.output(pass, Forms::PLAIN)
    }

    fn change(&mut self, change: SlotChange) -> Result<()> {
        self.keys.change(change)?;
        self.values.change(change)?;
        let (SlotChange::Clear { slot } | SlotChange::Reserve { slot, .. } | SlotChange::Copy { to: slot, .. }) =
            change;
        for (map, caches) in self.caches.iter_mut().enumerate() {
            let keys = self.keys.buffer(slot).map(|keys| self.layer.keys_of(map, keys)).transpose()?;
            let values = self.values.buffer(slot).cloned();
            caches.set(slot, keys.zip(values).map(|(keys, values)| KvCache { keys, values }))?;
        }
        Ok(())
    }
}

impl AttentionTape<'_> {
    fn part(&self, name: &str) -> Result<Tensor> {
        self.layer.projection.part(&self.projected, name)
    }

    /// Runs `call` on the op that takes the second map from the first, if there are two.
    fn with_difference(&self, pass: &Pass, call: impl FnOnce(differential::Differential) -> Result<()>) -> Result<()> {
        let [first, second] = self.outs.as_slice() else { return Ok(()) };
        let layer = self.layer;
        let form = match layer.lambda_and_norm {
            Some((lambda, norm)) => Form::V1 {
                lambda: pass.value(lambda),
                lambda_init: layer.lambda_init,
                norm_weight: &match norm {
                    Some(norm) => pass.value(norm).clone(),
                    None => Tensor::ones(value_dim(&layer.spec), pass.compute.wide(), first.device())?,
                },
                eps: layer.eps,
            },
            None => Form::V2 { gate: &self.part("lambda_gate")? },
        };
        call(differential::Differential { first, second, form })
    }

    /// The output before its gate.
    fn ungated(&self, pass: &Pass) -> Result<Tensor> {
        let out = if self.outs.len() == 2 { pass.activation_like(&self.outs[0])? } else { self.outs[0].clone() };
        self.with_difference(pass, |op| op.forward(pass.kernels(), &out))?;
        Ok(out)
    }

    /// Back through the output gate and the difference, to each map's output.
    fn d_outs(&self, pass: &Pass, dy: &Tensor, d_projected: &Tensor) -> Result<Vec<Tensor>> {
        let projection = &self.layer.projection;
        let mut d_ungated = dy.clone();
        if let Some(gate) = projection.optional_part(&self.projected, "gate")? {
            d_ungated = pass.activation_like(dy)?;
            let grads = ActivationGradients { x: &projection.part(d_projected, "gate")?, value: Some(&d_ungated) };
            let op = Activation { function: Function::Sigmoid, x: &gate, value: Some(&self.ungated(pass)?) };
            op.backward(pass.kernels(), dy, &grads, None)?;
        }
        if self.outs.len() == 1 {
            return Ok(vec![d_ungated]);
        }
        let first = pass.activation_like(dy)?;
        let second = pass.activation_like(dy)?;
        let d_gate = projection.optional_part(d_projected, "lambda_gate")?;
        let grads = DifferentialGradients {
            first: &first,
            second: &second,
            lambda: self.layer.lambda_and_norm.and_then(|(lambda, _)| pass.gradient(lambda)),
            norm_weight: self.layer.lambda_and_norm.and_then(|(_, norm)| pass.gradient(norm?)),
            gate: d_gate.as_ref(),
        };
        self.with_difference(pass, |op| op.backward(pass.kernels(), &d_ungated, &grads))?;
        Ok(vec![first, second])
    }

    /// Back from the output to the projection's.
    fn d_projected(&self, pass: &Pass, dy: &Tensor) -> Result<Operand> {
        let layer = self.layer;
        let gradient = Operand::empty(pass, self.projected.dim(1)?)?;
        let d_projected = gradient.values.clone();
        let d_part = |name| layer.projection.part(&d_projected, name);
        let key_readers = if layer.spec.differential == Differential::V2 { 2 } else { 1 };
        let dq = pass.activation_like(&self.q)?;
        let dk = SharedGradient::new(pass, pass.activation_like(&self.k)?, key_readers)?;
        let dv = SharedGradient::new(pass, d_part("v")?, layer.maps())?;
        for (map, d_out) in self.d_outs(pass, dy, &d_projected)?.iter().enumerate() {
            let grads = AttentionGradients {
                q: &column_part(&dq, map, layer.maps())?,
                k: &layer.keys_of(map, dk.of(map))?,
                v: dv.of(map),
            };
            layer.with_map(pass, map, [&self.q, &self.k, &self.part("v")?], |op| {
                op.backward(pass.kernels(), &self.saved[map], &self.outs[map], d_out, &grads)
            })?;
        }
        dv.add_up(pass)?;
        layer.keys.backward(pass, &self.part("k")?, &dk.add_up(pass)?, &d_part("k")?)?;
        layer.queries.backward(pass, &self.part("q")?, &dq, &d_part("q")?)?;
        Ok(gradient)
    }
}

/// The gradient of an input that `readers` maps read: each writes a buffer of its own, and they are added up.
struct SharedGradient {
    total: Tensor,
    parts: Vec<Tensor>,
}

impl SharedGradient {
    fn new(pass: &Pass, total: Tensor, readers: usize) -> Result<Self> {
        let parts =
            (0..readers).filter(|_| readers > 1).map(|_| pass.activation_like(&total)).collect::<Result<_>>()?;
        Ok(Self { total, parts })
    }

    fn of(&self, map: usize) -> &Tensor {
        self.parts.get(map).unwrap_or(&self.total)
    }

    fn add_up(self, pass: &Pass) -> Result<Tensor> {
        if let [first, second] = self.parts.as_slice() {
            Sum { first: unscaled(first), second: Some(unscaled(second)) }.run(pass.kernels(), &self.total)?;
        }
        Ok(self.total)
    }
}

impl<'a> CoreTape<'a> for AttentionTape<'a> {
    fn output(&self, pass: &Pass, _: Forms) -> Result<Operand> {
        let ungated = self.ungated(pass)?;
        let Some(gate) = self.layer.projection.optional_part(&self.projected, "gate")? else {
            return Ok(ungated.into());
        };
        let out = Operand::empty(pass, ungated.dim(1)?)?;
        let op = Activation { function: Function::Sigmoid, x: &gate, value: Some(&ungated) };
        op.forward(pass.kernels(), &out.values).map(|()| out)
    }

    fn backward(
        self: Box<Self>,
        pass: &Pass,
        dy: &Tensor,
        dx: Option<Tensor>,
        _: Forms,
    ) -> Result<(PendingBackward<'a>, Operand)> {
        let d_projected = self.d_projected(pass, dy)?;
        let output = self.output(pass, Forms::PLAIN)?;
        Ok((self.layer.projection.backward(pass, self.projection, 1.0, d_projected, dx)?, output))
    }
}
