//! How layers declare their parameters. Declaring allocates nothing, and nothing is ever guessed from a name.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use hybrid_ops::kernels::Kernels;
use hybrid_ops::kernels::draw::{Distribution, Draw};
use hybrid_ops::kernels::fp8::COLUMN_MULTIPLE;

use super::quantised::bytes_an_element;
pub(super) use crate::model::spec::Init;
use crate::model::spec::{LoraSpec, Quantization};
use crate::random::Random;

#[derive(Clone, Debug)]
pub(crate) struct ParameterInfo {
    /// Such as `layers.3.mixer.q`. Checkpoints store it under this name.
    pub name: String,
    /// A matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    pub layer: Option<usize>,
    /// Matrices and embeddings: products read them in the compute type, and only they take weight decay.
    pub is_matrix: bool,
    pub role: Role,
    /// How many matrices of one shape it holds, one below the other. Only experts have more than one.
    pub stacked: usize,
    /// Of experts: (those that a token uses, all of them).
    active: Option<(usize, usize)>,
    /// For token rows: the rate at which a step raises their logit by about one nat. See [`Self::rate_factor`].
    rate_of_a_nat: Option<f64>,
    pub(super) init: Init,
}

/// What LoRA makes of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A matrix of a block, which may be adapted and quantised.
    Projection,
    /// An adapter's A or B, or token rows.
    Adapter,
    Other,
}

const MATRIX_INIT: Init = Init::Normal(0.02);
/// So that a rate which is meant to change next to nothing still does so.
const MAX_RATE_FACTOR: f64 = 100.0;
/// What a run's steps could raise an untrained token's logit by, if all had the peak rate and pulled the same way. It
/// needs about 20 nats; the schedule takes half, and later steps pull less.
const NATS_IN_A_RUN: f64 = 90.0;
/// A larger step overshoots where the token starts less far behind, as it does in a small vocabulary.
const MOST_NATS_A_STEP: f64 = 5.0;

impl ParameterInfo {
    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &dim| dim.saturating_mul(count))
    }

    /// In the form that kernels read: a projection in `format`, another matrix in `matrix_bytes` an element, a vector in f32.
    pub(crate) fn stored_bytes(&self, format: Option<Quantization>, matrix_bytes: f64) -> f64 {
        let of_element = match format {
            Some(format) if self.role == Role::Projection => bytes_an_element(format),
            _ if self.is_matrix => matrix_bytes,
            _ => size_of::<f32>() as f64,
        };
        of_element * self.elements() as f64
    }

    /// Whether it holds a matrix for each expert, even if there is only one.
    pub(crate) fn is_of_experts(&self) -> bool {
        self.active.is_some()
    }

    /// Those that one token uses.
    pub(crate) fn active_elements(&self) -> usize {
        self.active.map_or(self.elements(), |(active, all)| self.elements() / all * active)
    }

    /// Whether it is a block's matrix that an FP8 pass has to leave in bf16.
    pub(crate) fn misses_fp8(&self) -> bool {
        self.role == Role::Projection && (self.stacked > 1 || !self.shape[1].is_multiple_of(COLUMN_MULTIPLE))
    }

    /// Its own factor on the peak rate `lr` of a run of `steps`, beside any that the config gives it.
    pub(crate) fn rate_factor(&self, lr: f64, steps: Option<u64>) -> f64 {
        let nats_a_step = steps.map_or(1.0, |steps| (NATS_IN_A_RUN / steps as f64).clamp(1.0, MOST_NATS_A_STEP));
        self.rate_of_a_nat.map_or(1.0, |rate| (nats_a_step * rate / lr).clamp(1.0, MAX_RATE_FACTOR))
    }

    /// Some rows of its initial values in f32, on `device` or on the CPU. They depend on the seed and the name alone.
    pub(super) fn initial_rows(&self, seed: u64, rows: Range<usize>, device: &Device) -> Result<Tensor> {
        let random = Random::new(seed, &self.name);
        let row_length: usize = self.shape[1..].iter().product();
        let (first, count) = (rows.start * row_length, rows.len() * row_length);
        let draw = |distribution| Draw { random, distribution, first, count }.run(Kernels::Fused, device);
        let values = match self.init {
            Init::Constant(value) => Tensor::from_vec(vec![value; count], count, &Device::Cpu),
            Init::Normal(deviation) => draw(Distribution::Normal(deviation)),
            Init::Uniform(bound) => draw(Distribution::Uniform(bound)),
            Init::FromUniform(shape) => {
                let value = |index: usize| shape(random.uniform(index as u64)) as f32;
                Tensor::from_iter((first..first + count).map(value), &Device::Cpu)
            }
        };
        values?.reshape([&[rows.len()], &self.shape[1..]].concat())
    }
}

/// A layer's handle on a parameter, or on several matrices that lie one below the other and act as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WeightId(pub usize);

/// The adapters of one projection.
#[derive(Clone, Debug)]
pub(super) struct Adapted {
    pub base: WeightId,
    /// `[ranks, inputs]`: every adapter's A.
    pub a: WeightId,
    pub ranks: usize,
    /// In column order.
    pub spans: Vec<AdaptedSpan>,
}

/// Neighbouring output columns that one adapter adds to.
#[derive(Clone, Debug)]
pub(super) struct AdaptedSpan {
    pub columns: Range<usize>,
    pub b: WeightId,
    /// The row of `b` that belongs to the first column.
    pub first_row: usize,
    /// Its adapter's columns of `x A'`.
    pub ranks: Range<usize>,
    pub scale: f64,
}

impl Adapted {
    /// The most ranks that can be joined to the base's product.
    pub const MOST_JOINED: usize = 128;

    /// The ranks and some zeros, since products are fast for an inner size that is a multiple of 8.
    pub fn joined_ranks(&self) -> usize {
        self.ranks.next_multiple_of(8)
    }
}

impl AdaptedSpan {
    /// Its part of B, or of B's gradient.
    pub fn rows_of(&self, b: &Tensor) -> Result<Tensor> {
        b.narrow(0, self.first_row, self.columns.len())
    }

    /// Where that part lies in `[W, scale B]`, whose W has `inputs` columns.
    pub fn place_in(&self, joined: &Tensor, inputs: usize) -> Result<Tensor> {
        joined.narrow(0, self.columns.start, self.columns.len())?.narrow(1, inputs + self.ranks.start, self.ranks.len())
    }
}

/// All that a model's layers have declared.
#[derive(Clone, Debug, Default)]
pub(super) struct Declarations {
    pub parameters: Vec<ParameterInfo>,
    /// For each [`WeightId`], its parameters.
    pub weights: Vec<Range<usize>>,
    /// The adapters that projections are to declare.
    pub lora: Option<Arc<LoraSpec>>,
    /// Those that they have declared.
    pub adapted: Vec<Adapted>,
}

/// Declares parameters under a prefix.
pub(super) struct Scope<'a> {
    declarations: &'a mut Declarations,
    prefix: String,
    layer: Option<usize>,
}

impl<'a> Scope<'a> {
    pub fn root(declarations: &'a mut Declarations) -> Self {
        Self { declarations, prefix: String::new(), layer: None }
    }

    pub fn layer(&mut self, index: usize) -> Scope<'_> {
        Scope { layer: Some(index), ..self.child(&format!("layers.{index}")) }
    }

    pub fn child(&mut self, name: &str) -> Scope<'_> {
        Scope { declarations: self.declarations, prefix: format!("{}{name}.", self.prefix), layer: self.layer }
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn lora(&self) -> Option<Arc<LoraSpec>> {
        self.declarations.lora.clone()
    }

    /// Any parameter that is not a matrix.
    pub fn vector(&mut self, name: &str, shape: &[usize], init: Init) -> WeightId {
        self.declare(vec![(self.full_name(name), shape.to_vec())], false, Role::Other, init)
    }

    pub fn norm_weight(&mut self, name: &str, length: usize) -> WeightId {
        self.vector(name, &[length], Init::Constant(1.0))
    }

    /// One matrix for each (name, outputs).
    pub fn matrices(&mut self, parts: &[(&str, usize)], inputs: usize) -> WeightId {
        self.matrices_as(Role::Other, parts, inputs)
    }

    /// As [`Self::matrices`], for a reader that applies adapters and expands quantised weights.
    pub fn projections(&mut self, parts: &[(&str, usize)], inputs: usize) -> WeightId {
        self.matrices_as(Role::Projection, parts, inputs)
    }

    fn matrices_as(&mut self, role: Role, parts: &[(&str, usize)], inputs: usize) -> WeightId {
        let parts = parts.iter().map(|&(name, outputs)| (self.full_name(name), vec![outputs, inputs])).collect();
        self.declare(parts, true, role, MATRIX_INIT)
    }

    /// One matrix for each (full name, outputs).
    pub fn adapter_matrices(&mut self, parts: Vec<(String, usize)>, inputs: usize, init: Init) -> WeightId {
        let parts = parts.into_iter().map(|(name, outputs)| (name, vec![outputs, inputs])).collect();
        self.declare(parts, true, Role::Adapter, init)
    }

    pub fn adapt(&mut self, adapted: &Adapted) {
        self.declarations.adapted.push(adapted.clone());
    }

    /// Says that the one matrix of `weight` is `each` matrices for each expert, and that a token uses `active` experts.
    pub fn split_among_experts(&mut self, weight: WeightId, experts: usize, active: usize, each: usize) {
        let parameter = &mut self.declarations.parameters[self.declarations.weights[weight.0].start];
        parameter.stacked = experts * each;
        parameter.active = Some((active, experts));
    }

    /// Rows that stand in for those of a frozen table. They take no weight decay, which would pull them to zero and not
    /// to the base.
    pub fn adapter_rows(&mut self, name: &str, rows: usize, width: usize) -> WeightId {
        let first = self.declarations.parameters.len();
        let weight =
            self.declare(vec![(self.full_name(name), vec![rows, width])], false, Role::Adapter, Init::Constant(0.0));
        // Adam moves each entry of a row by about the rate, and a normed input's entries are near 1.
        self.declarations.parameters[first].rate_of_a_nat = Some(1.0 / width as f64);
        weight
    }

    fn declare(&mut self, parts: Vec<(String, Vec<usize>)>, is_matrix: bool, role: Role, init: Init) -> WeightId {
        let Declarations { parameters, weights, .. } = &mut *self.declarations;
        let first = parameters.len();
        parameters.extend(parts.into_iter().map(|(name, shape)| ParameterInfo {
            name,
            shape,
            layer: self.layer,
            is_matrix,
            role,
            stacked: 1,
            active: None,
            rate_of_a_nat: None,
            init,
        }));
        weights.push(first..parameters.len());
        WeightId(weights.len() - 1)
    }
}
