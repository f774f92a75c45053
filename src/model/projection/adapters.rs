//! The LoRA adapters of one projection (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models",
//! arXiv:2106.09685).
//!
//! ```text
//! y = x W' + scale (x A') B'        A: [rank, inputs], B: [outputs, rank]; x A' is called `narrowed`
//! ```
//!
//! The A matrices lie together and run as one product. The rest of their cost is in moving bytes, so it is put inside
//! the base's product, which is bound by arithmetic:
//!
//! - *Joined*: `[x, x A'] [W, scale B]'` is one product. That is free if W is stored with room for B, and otherwise takes a
//!   copy of W, which pays only for many tokens.
//! - Otherwise their term is written first, and the base's product adds to it.
//!
//! Each thin product takes all the spans at once, and a large output gradient is read once for both of its products.

use std::ops::Range;

use candle_core::{Result, Tensor};
use hybrid_ops::backend;
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::dropout::Dropout;
use hybrid_ops::kernels::sum::Sum;
use hybrid_ops::kernels::thin::{self, Sides};

use super::operand::{Epilogue, Operand};
use crate::model::declaration::{Adapted, AdaptedSpan, Init, Scope, WeightId};
use crate::model::pass::{DropoutMasks, Pass, unscaled};

pub(super) struct Adapters {
    declared: Adapted,
    inputs: usize,
}

/// The factors of a product that includes the adapters.
pub(super) struct Joined {
    pub rows: Tensor,
    pub weight: Tensor,
}

/// The gradient of `x A'`.
pub(super) struct NarrowedGradient {
    values: Tensor,
    /// Whether the pass over `dy` that made it has added to the gradients of B too.
    includes_b: bool,
}

fn columns(matrix: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    matrix.narrow(1, range.start, range.len())
}

fn copy(pass: &Pass, factor: f64, tensor: &Tensor, out: &Tensor) -> Result<()> {
    Sum { first: Scaled { factor, tensor }, second: None }.run(pass.kernels(), out)
}

impl Adapters {
    /// For the merged matrices `parts` of `base`, each a (name, outputs). `None` if the model's spec adapts none of them.
    pub fn declare(scope: &mut Scope, base: WeightId, inputs: usize, parts: &[(&str, usize)]) -> Option<Self> {
        let lora = scope.lora()?;
        let names: Vec<_> = parts.iter().map(|(name, _)| scope.full_name(name)).collect();
        let columns_of = |part: &String| {
            let index = names.iter().position(|name| name == part)?;
            let first: usize = parts[..index].iter().map(|(_, outputs)| outputs).sum();
            Some(first..first + parts[index].1)
        };
        let own = lora.adapters.iter().filter_map(|adapter| {
            let places: Vec<_> = adapter.parts.iter().map(columns_of).collect::<Option<_>>()?;
            (!places.is_empty()).then_some((adapter, places))
        });
        let own: Vec<_> = own.collect();
        if own.is_empty() {
            return None;
        }

        let a_parts = own.iter().map(|(adapter, _)| (adapter.names()[0].clone(), adapter.rank)).collect();
        let a = scope.adapter_matrices(a_parts, inputs, Init::Uniform((inputs as f32).sqrt().recip()));
        let mut spans = Vec::<AdaptedSpan>::new();
        let mut ranks = 0..0;
        for (adapter, places) in own {
            let [_, name] = adapter.names();
            let outputs = places.iter().map(Range::len).sum();
            let b = scope.adapter_matrices(vec![(name, outputs)], adapter.rank, Init::Constant(0.0));
            ranks = ranks.end..ranks.end + adapter.rank;
            let mut first_row = 0;
            for columns in places {
                let rows = columns.len();
                match spans.last_mut() {
                    Some(span) if span.b == b && span.columns.end == columns.start => span.columns.end = columns.end,
                    _ => spans.push(AdaptedSpan {
                        columns,
                        b,
                        first_row,
                        ranks: ranks.clone(),
                        scale: lora.scale(adapter),
                    }),
                }
                first_row += rows;
            }
        }
        spans.sort_by_key(|span| span.columns.start);
        let declared = Adapted { base, a, ranks: ranks.end, spans };
        scope.adapt(&declared);
        Some(Self { declared, inputs })
    }

    fn a(&self, pass: &Pass) -> Result<Tensor> {
        pass.value(self.declared.a).narrow(0, 0, self.declared.ranks)
    }

    /// Every A, as one span of the input's columns.
    fn a_span(&self, pass: &Pass) -> Result<[thin::Span; 1]> {
        let matrix = self.a(pass)?.t()?;
        Ok([thin::Span { columns: 0..self.inputs, ranks: 0..self.declared.ranks, matrix, gradient: None, scale: 1.0 }])
    }

    /// A span for each run of rows of A that trains.
    fn trained_a_spans(&self, pass: &Pass) -> Result<Vec<thin::Span>> {
        let span = |&(first, ref gradient): &(usize, Tensor)| {
            let count = gradient.dim(0)?.min(self.declared.ranks - first);
            Ok(thin::Span {
                columns: 0..self.inputs,
                ranks: first..first + count,
                matrix: pass.value(self.declared.a).narrow(0, first, count)?.t()?,
                gradient: Some(gradient.narrow(0, 0, count)?.t()?),
                scale: 1.0,
            })
        };
        pass.parameters.open_gradients(self.declared.a).iter().map(span).collect()
    }

    /// Their scales are multiplied by `factor`. Only `with_gradients` do they have those.
    fn b_spans(&self, pass: &Pass, factor: f64, with_gradients: bool) -> Result<Vec<thin::Span>> {
        let span = |span: &AdaptedSpan| {
            let gradient = with_gradients.then(|| pass.gradient(span.b)).flatten();
            Ok(thin::Span {
                columns: span.columns.clone(),
                ranks: span.ranks.clone(),
                matrix: span.rows_of(pass.value(span.b))?,
                gradient: gradient.map(|gradient| span.rows_of(gradient)).transpose()?,
                scale: factor * span.scale,
            })
        };
        self.declared.spans.iter().map(span).collect()
    }

    /// The adapters of one projection share a mask, which saves a copy of the input for each.
    pub fn dropped(&self, pass: &Pass, x: &Tensor) -> Result<Tensor> {
        let Some(DropoutMasks { rate, keys }) = &pass.dropout else { return Ok(x.clone()) };
        let out = pass.activation_like(x)?;
        Dropout { x, keys, salt: self.declared.a.0 as u16, rate: *rate }.run(pass.kernels(), &out)?;
        Ok(out)
    }

    /// `x A'`, from the input after dropout.
    pub fn narrowed(&self, pass: &Pass, x: &Tensor, copy: Option<&Tensor>) -> Result<Tensor> {
        let out = pass.activation(self.declared.ranks)?;
        pass.thin().narrow(x, &self.a_span(pass)?, &out, copy)?;
        Ok(out)
    }

    /// `[x, unwritten ranks, zeros]` and the ranks in it, if `x` has that room and joining pays.
    fn beside(&self, x: &Operand, is_free: bool) -> Result<Option<[Tensor; 2]>> {
        let (tokens, width) = x.values.dims2()?;
        let joined = x.widened(self.declared.joined_ranks())?.filter(|_| is_free || tokens >= 2 * width);
        let Some(joined) = joined else { return Ok(None) };
        let end = width + self.declared.ranks;
        backend::zero(&columns(&joined, &(end..joined.dim(1)?))?)?;
        let ranks = columns(&joined, &(width..end))?;
        Ok(Some([joined, ranks]))
    }

    /// `x A'`, and `[x, x A']` with `[W, scale B]`, where that pays.
    pub fn join(&self, pass: &Pass, x: &Operand, w: &Tensor) -> Result<Option<(Tensor, Joined)>> {
        let stored = pass.place_adapters_in(self.declared.base)?;
        let Some([rows, ranks]) = self.beside(x, stored.is_some())? else { return Ok(None) };
        let narrowed = self.narrowed(pass, &self.dropped(pass, &x.values)?, Some(&ranks))?;
        let inner = rows.dim(1)?;
        if let Some(stored) = stored {
            return Ok(Some((narrowed, Joined { rows, weight: stored.narrow(0, 0, w.dim(0)?)?.narrow(1, 0, inner)? })));
        }
        let weight = backend::empty_rows(w.dim(0)?, inner, w.dtype(), w.device())?;
        copy(pass, 1.0, w, &columns(&weight, &(0..self.inputs))?)?;
        backend::zero(&columns(&weight, &(self.inputs..inner))?)?;
        for span in &self.declared.spans {
            copy(pass, span.scale, &span.rows_of(pass.value(span.b))?, &span.place_in(&weight, self.inputs)?)?;
        }
        Ok(Some((narrowed, Joined { rows, weight })))
    }

    /// [`Self::narrowed_gradient`], and `[dy, scale dy B]` with `[W; A]`, where that pays. Their product times `factor` is
    /// the input's gradient.
    pub fn join_gradient(
        &self,
        pass: &Pass,
        factor: f64,
        narrowed: Option<&Tensor>,
        dy: &Operand,
        w: &Tensor,
        is_fp8: bool,
    ) -> Result<Option<(NarrowedGradient, Joined)>> {
        // Dropout masks the adapters' term alone, and FP8 rounds the base's alone.
        if pass.dropout.is_some() || is_fp8 {
            return Ok(None);
        }
        let outputs = w.dim(0)?;
        // A lies below W's rows of zeros, so `dy` must have columns for those.
        let stored =
            pass.place_adapters_in(self.declared.base)?.filter(|_| outputs == pass.value(self.declared.base).dims()[0]);
        let Some([rows, ranks]) = self.beside(dy, stored.is_some())? else { return Ok(None) };
        let values = if factor == 1.0 { ranks.clone() } else { pass.activation_like(&ranks)? };
        let d_narrowed = self.narrowed_gradient(pass, factor, narrowed, &dy.values, values)?;
        if factor != 1.0 {
            copy(pass, factor.recip(), &d_narrowed.values, &ranks)?;
        }
        let inner = rows.dim(1)?;
        if let Some(stored) = stored {
            return Ok(Some((d_narrowed, Joined { rows, weight: stored.narrow(1, 0, self.inputs)? })));
        }
        let end = outputs + self.declared.ranks;
        let weight = backend::empty_rows(inner, self.inputs, w.dtype(), w.device())?;
        copy(pass, 1.0, w, &weight.narrow(0, 0, outputs)?)?;
        copy(pass, 1.0, &self.a(pass)?, &weight.narrow(0, outputs, self.declared.ranks)?)?;
        backend::zero(&weight.narrow(0, end, inner - end)?)?;
        Ok(Some((d_narrowed, Joined { rows, weight })))
    }

    /// `x A'`, and the adapters' term in `width` columns with the epilogue.
    pub fn forward(&self, pass: &Pass, x: &Tensor, width: usize, epilogue: Epilogue) -> Result<(Tensor, Tensor)> {
        let narrowed = self.narrowed(pass, &self.dropped(pass, x)?, None)?;
        let term = pass.activation(width)?;
        pass.thin().widen(&narrowed, &self.b_spans(pass, epilogue.scale, false)?, epilogue.plus, &term)?;
        Ok((narrowed, term))
    }

    /// Into `values`. `narrowed` is the forward pass's, if that was kept.
    fn narrowed_gradient(
        &self,
        pass: &Pass,
        scale: f64,
        narrowed: Option<&Tensor>,
        dy: &Tensor,
        values: Tensor,
    ) -> Result<NarrowedGradient> {
        let narrowed = narrowed.filter(|_| pass.thin().reads_once(dy));
        let spans = &self.b_spans(pass, scale, narrowed.is_some())?;
        match narrowed {
            Some(narrow) => pass.thin().narrow_and_add_gradients(Sides { wide: dy, narrow, spans }, &values)?,
            None => pass.thin().narrow(dy, spans, &values, None)?,
        }
        Ok(NarrowedGradient { values, includes_b: narrowed.is_some() })
    }

    /// [`Self::narrowed_gradient`], and the adapters' part of the input's gradient with `dx` added.
    pub fn backward(
        &self,
        pass: &Pass,
        scale: f64,
        narrowed: Option<&Tensor>,
        dy: &Tensor,
        dx: Option<&Tensor>,
    ) -> Result<(NarrowedGradient, Tensor)> {
        let d_narrowed = self.narrowed_gradient(pass, scale, narrowed, dy, pass.activation(self.declared.ranks)?)?;
        let out = pass.activation(self.inputs)?;
        // The mask is not for `dx`, so with dropout it is added afterwards.
        let plus = dx.filter(|_| pass.dropout.is_none()).map(unscaled);
        pass.thin().widen(&d_narrowed.values, &self.a_span(pass)?, plus, &out)?;
        let out = self.dropped(pass, &out)?;
        let Some(dx) = dx.filter(|_| pass.dropout.is_some()) else { return Ok((d_narrowed, out)) };
        let sum = pass.activation(self.inputs)?;
        Sum { first: unscaled(&out), second: Some(unscaled(dx)) }.run(pass.kernels(), &sum)?;
        Ok((d_narrowed, sum))
    }

    /// `x` is the input after dropout, and `narrowed` its `x A'`. The gradients are whole once the pass's queue is flushed.
    pub fn add_gradients(
        &self,
        pass: &Pass,
        scale: f64,
        [x, narrowed]: [&Tensor; 2],
        dy: &Tensor,
        d_narrowed: &NarrowedGradient,
    ) -> Result<()> {
        let of_b = if d_narrowed.includes_b { Vec::new() } else { self.b_spans(pass, scale, true)? };
        pass.adapter_gradients.add(pass.thin(), dy, narrowed, of_b)?;
        pass.adapter_gradients.add(pass.thin(), x, &d_narrowed.values, self.trained_a_spans(pass)?)
    }
}
