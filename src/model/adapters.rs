//! The LoRA adapters of one projection: `x W' + scale (x A') B'`.
//!
//! The A matrices lie together and run as one product. The rest of their cost is in moving bytes, so it is put inside
//! the base's product, which is bound by arithmetic:
//!
//! - *Joined*, for many tokens: `[x, x A'] [W, scale B]'` is one product, at the price of a copy of W.
//! - Otherwise their term is written first, and the base's product adds to it.

use std::ops::Range;

use candle_core::{Result, Tensor};
use hybrid_ops::backend;
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::dropout::Dropout;
use hybrid_ops::kernels::sum::Sum;

use super::declaration::{Init, Scope, Weight};
use super::pass::{Pass, Stashed, unscaled};

/// The most ranks of one projection that can be joined to its input.
pub(super) const ROOM: usize = 128;
/// Products are fast for an inner size that is a multiple of this.
const INNER_MULTIPLE: usize = 8;

#[derive(Clone)]
pub(super) struct Adapters {
    /// `[ranks, inputs]`: every adapter's A.
    a: Weight,
    ranks: usize,
    inputs: usize,
    /// In column order.
    runs: Vec<Run>,
}

/// Neighbouring output columns that one adapter adds to.
#[derive(Clone)]
struct Run {
    columns: Range<usize>,
    b: Weight,
    /// The row of `b` that belongs to the first column.
    first_row: usize,
    /// Its adapter's columns of `x A'`.
    ranks: Range<usize>,
    scale: f64,
}

fn columns(matrix: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    matrix.narrow(1, range.start, range.len())
}

fn copy(pass: &Pass, factor: f64, tensor: &Tensor, out: &Tensor) -> Result<()> {
    Sum { first: Scaled { factor, tensor }, second: None }.run(pass.kernels(), out)
}

impl Run {
    /// Its part of B, or of B's gradient.
    fn rows_of(&self, b: &Tensor) -> Result<Tensor> {
        b.narrow(0, self.first_row, self.columns.len())
    }
}

impl Adapters {
    /// For the merged matrices `parts`, each a (name, outputs). `None` if the model's spec adapts none of them.
    pub fn declare(scope: &mut Scope, inputs: usize, parts: &[(&str, usize)]) -> Option<Self> {
        let lora = scope.lora()?;
        let mut end = 0;
        let places = parts.iter().map(|&(name, outputs)| {
            end += outputs;
            (scope.full_name(name), end - outputs..end)
        });
        let places: Vec<_> = places.collect();
        let place = |part: &String| places.iter().find(|(name, _)| name == part).map(|(_, place)| place.clone());
        let own = lora.adapters.iter().filter_map(|adapter| {
            Some((
                adapter,
                adapter.parts.iter().map(place).collect::<Option<Vec<_>>>().filter(|places| !places.is_empty())?,
            ))
        });
        let own: Vec<_> = own.collect();
        if own.is_empty() {
            return None;
        }

        let a_parts = own.iter().map(|(adapter, _)| (adapter.names()[0].clone(), adapter.rank)).collect();
        let a = scope.adapter_matrices(a_parts, inputs, Init::Uniform((inputs as f32).sqrt().recip()));
        let (mut runs, mut ranks) = (Vec::<Run>::new(), 0..0);
        for (adapter, places) in own {
            let ([_, name], outputs) = (adapter.names(), places.iter().map(Range::len).sum());
            let b = scope.adapter_matrices(vec![(name, outputs)], adapter.rank, Init::Constant(0.0));
            ranks = ranks.end..ranks.end + adapter.rank;
            let mut first_row = 0;
            for columns in places {
                let rows = columns.len();
                match runs.last_mut() {
                    Some(run) if run.b == b && run.columns.end == columns.start => run.columns.end = columns.end,
                    _ => runs.push(Run { columns, b, first_row, ranks: ranks.clone(), scale: lora.scale(adapter) }),
                }
                first_row += rows;
            }
        }
        runs.sort_by_key(|run| run.columns.start);
        Some(Self { a, ranks: ranks.end, inputs, runs })
    }

    fn a(&self, pass: &Pass) -> Result<Tensor> {
        pass.value(self.a).narrow(0, 0, self.ranks)
    }

    /// The adapters of one projection share a mask, which saves a copy of the input for each.
    fn dropped(&self, pass: &Pass, x: &Tensor) -> Result<Tensor> {
        let Some((rate, keys)) = &pass.dropout else { return Ok(x.clone()) };
        let out = pass.activation_like(x)?;
        Dropout { x, keys, salt: self.a.0 as u16, rate: *rate }.run(pass.kernels(), &out)?;
        Ok(out)
    }

    /// `x A'`, from the input after dropout.
    fn narrowed(&self, pass: &Pass, x: &Tensor) -> Result<Tensor> {
        let out = pass.activation(self.ranks)?;
        pass.product(1.0, x, &self.a(pass)?.t()?, None, &out)?;
        Ok(out)
    }

    /// `x A'` in the forward pass, which leaves it for the backward pass.
    fn narrowed_and_stashed(&self, pass: &Pass, x: &Tensor) -> Result<Tensor> {
        let narrowed = self.narrowed(pass, &self.dropped(pass, x)?)?;
        if pass.keeps_for_backward {
            pass.stash(self.a, Stashed::Narrowed, narrowed.clone());
        }
        Ok(narrowed)
    }

    /// `x` with room for the ranks, if it has that, and if its rows outweigh a copy of W.
    fn widened(&self, pass: &Pass, x: &Tensor) -> Result<Option<Tensor>> {
        let (tokens, inner) = x.dims2()?;
        Ok(pass.widened(x, self.ranks.next_multiple_of(INNER_MULTIPLE))?.filter(|_| tokens >= 2 * inner))
    }

    /// Fills the room of a [`Self::widened`] matrix, from column `first` on: `factor * narrow`, then zeros.
    fn fill_room(&self, pass: &Pass, widened: &Tensor, first: usize, factor: f64, narrow: &Tensor) -> Result<()> {
        copy(pass, factor, narrow, &widened.narrow(1, first, self.ranks)?)?;
        backend::zero(&columns(widened, &(first + self.ranks..widened.dim(1)?))?)
    }

    /// `([x, x A'], [W, scale B])`, where that pays.
    pub fn join(&self, pass: &Pass, x: &Tensor, weight: &Tensor) -> Result<Option<(Tensor, Tensor)>> {
        let Some(joined_x) = self.widened(pass, x)? else { return Ok(None) };
        self.fill_room(pass, &joined_x, self.inputs, 1.0, &self.narrowed_and_stashed(pass, x)?)?;
        let inner = joined_x.dim(1)?;
        let joined = backend::empty_rows(weight.dim(0)?, inner, weight.dtype(), weight.device())?;
        copy(pass, 1.0, weight, &columns(&joined, &(0..self.inputs))?)?;
        let every_b = columns(&joined, &(self.inputs..inner))?;
        backend::zero(&every_b)?;
        for run in &self.runs {
            let place = columns(&every_b, &run.ranks)?.narrow(0, run.columns.start, run.columns.len())?;
            copy(pass, run.scale, &run.rows_of(pass.value(run.b))?, &place)?;
        }
        Ok(Some((joined_x, joined)))
    }

    /// `([dy, scale dy B], [W; A])`, whose product is the input's gradient, where that pays. `dy` counts `factor` times.
    pub fn join_gradient(
        &self,
        pass: &Pass,
        factor: f64,
        dy: &Tensor,
        weight: &Tensor,
    ) -> Result<Option<(Tensor, Tensor)>> {
        // Dropout masks the adapters' term alone.
        let Some(joined_dy) = self.widened(pass, dy)?.filter(|_| pass.dropout.is_none()) else { return Ok(None) };
        let (d_narrowed, outputs, inner) = (self.narrowed_gradient(pass, factor, dy)?, dy.dim(1)?, joined_dy.dim(1)?);
        self.fill_room(pass, &joined_dy, outputs, factor.recip(), &d_narrowed)?;
        pass.stash(self.a, Stashed::NarrowedGradient, d_narrowed);
        let joined = backend::empty_rows(inner, self.inputs, weight.dtype(), weight.device())?;
        copy(pass, 1.0, weight, &joined.narrow(0, 0, outputs)?)?;
        copy(pass, 1.0, &self.a(pass)?, &joined.narrow(0, outputs, self.ranks)?)?;
        backend::zero(&joined.narrow(0, outputs + self.ranks, inner - outputs - self.ranks)?)?;
        Ok(Some((joined_dy, joined)))
    }

    /// `scale` times the adapters' term, with zeros in the other of the `width` columns. `plus` needs an adapter that
    /// covers them all.
    pub fn forward(&self, pass: &Pass, scale: f64, x: &Tensor, width: usize, plus: Option<Scaled>) -> Result<Tensor> {
        let (narrowed, out) = (self.narrowed_and_stashed(pass, x)?, pass.activation(width)?);
        let mut written = 0;
        for run in &self.runs {
            backend::zero(&columns(&out, &(written..run.columns.start))?)?;
            let (low, b) = (columns(&narrowed, &run.ranks)?, run.rows_of(pass.value(run.b))?);
            pass.product(scale * run.scale, &low, &b.t()?, plus, &columns(&out, &run.columns)?)?;
            written = run.columns.end;
        }
        backend::zero(&columns(&out, &(written..width))?)?;
        Ok(out)
    }

    /// The gradient of `x A'`.
    fn narrowed_gradient(&self, pass: &Pass, scale: f64, dy: &Tensor) -> Result<Tensor> {
        let out = pass.activation(self.ranks)?;
        for (index, run) in self.runs.iter().enumerate() {
            let (own, b) = (columns(&out, &run.ranks)?, run.rows_of(pass.value(run.b))?);
            let earlier = self.runs[..index].iter().any(|other| other.b == run.b).then(|| unscaled(&own));
            pass.product(scale * run.scale, &columns(dy, &run.columns)?, &b, earlier, &own)?;
        }
        Ok(out)
    }

    /// The adapters' part of the input's gradient, with `dx` added.
    pub fn input_gradient(&self, pass: &Pass, scale: f64, dy: &Tensor, dx: Option<&Tensor>) -> Result<Tensor> {
        let (d_narrowed, out) = (self.narrowed_gradient(pass, scale, dy)?, pass.activation(self.inputs)?);
        let (added_at_once, added_after) = if pass.dropout.is_some() { (None, dx) } else { (dx, None) };
        pass.product(1.0, &d_narrowed, &self.a(pass)?, added_at_once.map(unscaled), &out)?;
        pass.stash(self.a, Stashed::NarrowedGradient, d_narrowed);
        let out = self.dropped(pass, &out)?;
        let Some(dx) = added_after else { return Ok(out) };
        let sum = pass.activation(self.inputs)?;
        Sum { first: unscaled(&out), second: Some(unscaled(dx)) }.run(pass.kernels(), &sum)?;
        Ok(sum)
    }

    /// Adds to the gradients of A and B.
    pub fn add_gradients(&self, pass: &Pass, scale: f64, x: &Tensor, dy: &Tensor) -> Result<()> {
        let x = &self.dropped(pass, x)?;
        let narrowed = pass.unstash(self.a, Stashed::Narrowed, || self.narrowed(pass, x))?;
        let d_narrowed = pass.unstash(self.a, Stashed::NarrowedGradient, || self.narrowed_gradient(pass, scale, dy))?;
        pass.add_matrix_gradient(self.a, 1.0, x, &d_narrowed)?;
        for run in &self.runs {
            let Some(gradient) = pass.gradient(run.b) else { continue };
            let (dy, low, gradient) =
                (columns(dy, &run.columns)?, columns(&narrowed, &run.ranks)?, &run.rows_of(gradient)?);
            pass.product(scale * run.scale, &dy.t()?, &low, Some(unscaled(gradient)), gradient)?;
        }
        Ok(())
    }
}
