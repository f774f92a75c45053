//! A projection without a bias. Several that read the same input are merged, and run as one product.
//!
//! ```text
//! y = x W'        dx = dy W        dW += dy' x        x: [tokens, inputs], W: [outputs, inputs]
//! ```

use candle_core::{Error, Result, Tensor};
use hybrid_ops::backend;
use hybrid_ops::kernels::fp8::{COLUMN_MULTIPLE, Fp8Gemm, Scale};
use hybrid_ops::kernels::{Kernels, Scaled};

use super::adapters::Adapters;
use super::fp8;
use super::operand::{Epilogue, Forms, Operand};
use super::product::Product;
use crate::model::declaration::{Scope, WeightId};
use crate::model::pass::{Pass, unscaled};
use crate::model::quantised::QuantisedMatrix;

pub(in crate::model) struct Projection {
    weight: WeightId,
    inputs: usize,
    /// (name, outputs), in column order.
    parts: Vec<(&'static str, usize)>,
    adapters: Option<Adapters>,
    /// The first outputs, which an FP8 pass computes in FP8. With none, it runs as in any other pass.
    fp8_outputs: usize,
}

/// What a forward product leaves for the backward pass. The default holds nothing, and serves at some cost in time.
#[derive(Default)]
pub(in crate::model) struct Saved {
    /// The adapters' `x A'`. It has only a few columns, and saves reading the wide `x` again.
    narrowed: Option<Tensor>,
    /// That of W in FP8.
    weight_scale: Option<Scale>,
}

/// Takes a forward pass's input, and adds to the gradients of the weights that read it.
type WeightGradients<'a> = Box<dyn FnOnce(&Pass, &Operand) -> Result<()> + 'a>;

/// A backward pass, half done. The weights' gradients need the projection's input, which is not kept: the next backward
/// kernel (a norm's or an activation's) computes it again as it reads `d_input`, and the caller then passes it to
/// `add_weight_gradients`.
pub(in crate::model) struct PendingBackward<'a, T = Tensor> {
    pub d_input: T,
    pub add_weight_gradients: WeightGradients<'a>,
    /// What that reads of the input. Plain values always serve.
    pub input_forms: Forms,
}

impl Projection {
    /// Parts with no outputs are left out.
    pub fn new(scope: &mut Scope, inputs: usize, parts: &[(&'static str, usize)]) -> Self {
        let parts: Vec<_> = parts.iter().copied().filter(|&(_, outputs)| outputs > 0).collect();
        let weight = scope.projections(&parts, inputs);
        let adapters = Adapters::declare(scope, weight, inputs, &parts);
        Self { weight, inputs, adapters, parts, fp8_outputs: 0 }.with_gates(&[])
    }

    /// Names its last parts, which are thin, as gates: the forward pass never computes those in FP8.
    pub fn with_gates(self, names: &[&str]) -> Self {
        let wide: usize = self.parts.iter().take_while(|part| !names.contains(&part.0)).map(|part| part.1).sum();
        let fp8_outputs = if self.inputs.is_multiple_of(COLUMN_MULTIPLE) { wide - wide % COLUMN_MULTIPLE } else { 0 };
        Self { fp8_outputs, ..self }
    }

    pub fn suits_fp8(&self) -> bool {
        self.fp8_outputs > 0
    }

    pub fn is_fp8(&self, pass: &Pass) -> bool {
        pass.fp8.is_some() && self.suits_fp8()
    }

    fn is_trained(&self, pass: &Pass) -> bool {
        pass.gradient(self.weight).is_some()
    }

    /// What its forward pass reads of `x`.
    pub fn input_forms(&self, pass: &Pass) -> Forms {
        let values = self.adapters.is_some() || self.fp8_outputs < self.outputs();
        if self.is_fp8(pass) { Forms { values, fp8: Some(fp8::INPUT) } } else { Forms::PLAIN }
    }

    /// What its backward pass reads of `dy`. A kernel that writes FP8 must fill any padding with zeros.
    pub fn gradient_forms(&self, pass: &Pass) -> Forms {
        let form = fp8::gradient_form(self.is_trained(pass));
        if self.is_fp8(pass) { Forms { values: self.adapters.is_some(), fp8: Some(form) } } else { Forms::PLAIN }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|(_, outputs)| outputs).sum()
    }

    /// The named part's columns of the output or of its gradient; `None` for a part that was left out.
    pub fn optional_part(&self, merged: &Tensor, name: &str) -> Result<Option<Tensor>> {
        let Some(index) = self.parts.iter().position(|part| part.0 == name) else { return Ok(None) };
        merged.narrow(1, self.parts[..index].iter().map(|part| part.1).sum(), self.parts[index].1).map(Some)
    }

    pub fn part(&self, merged: &Tensor, name: &str) -> Result<Tensor> {
        self.optional_part(merged, name)?.ok_or_else(|| Error::msg(format!("no projection `{name}`")))
    }

    /// W in the compute type, and its rows of zeros. A quantised one is expanded for each product.
    fn matrix(&self, pass: &Pass) -> Result<Tensor> {
        match &pass.parameters.views(self.weight).quantised {
            Some(quantised) => quantised.expanded(pass.compute.dtype),
            None => Ok(pass.value(self.weight).clone()),
        }
    }

    /// W and its rows of zeros, if it is stored in the compute type and no adapter is to be added.
    pub fn plain_matrix<'a>(&self, pass: &'a Pass) -> Option<&'a Tensor> {
        let is_plain = self.adapters.is_none() && pass.parameters.views(self.weight).quantised.is_none();
        is_plain.then(|| pass.value(self.weight))
    }

    /// `x W'`, and after it the few columns of zeros that make the product fast.
    pub fn forward_padded(&self, pass: &Pass, x: Operand) -> Result<(Tensor, Saved)> {
        if let Some(weight) = self.read_in_blocks(pass) {
            return self.quantised_step(pass, &x, weight, Epilogue::NONE);
        }
        self.project(pass, x, &self.matrix(pass)?, Epilogue::NONE)
    }

    /// `x W'` with an epilogue, for a projection of one part.
    pub fn forward(&self, pass: &Pass, x: Operand, epilogue: Epilogue) -> Result<(Tensor, Saved)> {
        if let Some(weight) = self.read_in_blocks(pass) {
            return self.quantised_step(pass, &x, weight, epilogue);
        }
        self.project(pass, x, &self.matrix(pass)?.narrow(0, 0, self.outputs())?, epilogue)
    }

    /// A quantised W in a decoding step, whose few rows would not repay its expansion.
    fn read_in_blocks<'a>(&self, pass: &Pass<'a>) -> Option<&'a QuantisedMatrix> {
        let is_fused_step = pass.steps.is_some() && pass.kernels() == Kernels::Fused;
        pass.parameters.views(self.weight).quantised.as_deref().filter(|_| is_fused_step)
    }

    fn quantised_step(
        &self,
        pass: &Pass,
        x: &Operand,
        weight: &QuantisedMatrix,
        epilogue: Epilogue,
    ) -> Result<(Tensor, Saved)> {
        let term = self.adapters_term(pass, x, self.outputs(), epilogue)?.map(|(_, term)| term);
        let y = pass.activation(self.outputs())?;
        weight.step(&x.values, epilogue.scale, term.as_ref().map(unscaled).or(epilogue.plus), &y)?;
        Ok((y, Saved::default()))
    }

    /// Hands `run` the product `x W'`, without padding. In FP8, all its outputs must be.
    pub fn forward_with<T>(
        &self,
        pass: &Pass,
        x: Operand,
        run: impl FnOnce(Product) -> Result<T>,
    ) -> Result<(T, Saved)> {
        let weight = &self.matrix(pass)?.narrow(0, 0, self.outputs())?;
        if !self.is_fp8(pass) {
            return self.project_with(pass, x, weight, Epilogue::NONE, run);
        }
        let (narrowed, term) = self.adapters_term(pass, &x, self.outputs(), Epilogue::NONE)?.unzip();
        let a = &x.fp8(pass, fp8::INPUT)?.rows()?;
        let weight = fp8::rounded_weight(pass, weight, fp8::INPUT, None)?;
        let product = Fp8Gemm { a, b: &weight.rows()?, alpha: 1.0, plus: term.as_ref().map(unscaled) };
        Ok((run(Product::Fp8(product))?, Saved { narrowed, weight_scale: Some(weight.scale()) }))
    }

    fn project(&self, pass: &Pass, x: Operand, weight: &Tensor, epilogue: Epilogue) -> Result<(Tensor, Saved)> {
        let width = weight.dim(0)?;
        if !self.is_fp8(pass) {
            return self.project_with(pass, x, weight, epilogue, |product| product.stored(pass, width, None));
        }
        let (narrowed, term) = self.adapters_term(pass, &x, width, epilogue)?.unzip();
        let epilogue = Epilogue { plus: term.as_ref().map(unscaled).or(epilogue.plus), ..epilogue };
        let (y, scale) = fp8::forward(pass, &x, weight, self.fp8_outputs, epilogue)?;
        Ok((y, Saved { narrowed, weight_scale: Some(scale) }))
    }

    /// In the compute type.
    fn project_with<T>(
        &self,
        pass: &Pass,
        x: Operand,
        weight: &Tensor,
        epilogue: Epilogue,
        run: impl FnOnce(Product) -> Result<T>,
    ) -> Result<(T, Saved)> {
        let width = weight.dim(0)?;
        let product = |x: &Tensor, weight: &Tensor, plus: Option<Scaled>| {
            run(Product::plain(pass, epilogue.scale, [x, &weight.t()?], plus))
        };
        let Some(adapters) = self.adapters.as_ref().filter(|_| pass.has_adapters) else {
            return Ok((product(&x.values, weight, epilogue.plus)?, Saved::default()));
        };
        let (narrowed, y) = match adapters.join(pass, &x, weight)? {
            Some((narrowed, joined)) => (narrowed, product(&joined.rows, &joined.weight, epilogue.plus)?),
            None => {
                let (narrowed, term) = adapters.forward(pass, &x.values, width, epilogue)?;
                (narrowed, product(&x.values, weight, Some(unscaled(&term)))?)
            }
        };
        Ok((y, Saved { narrowed: Some(narrowed), weight_scale: None }))
    }

    /// `x A'`, and all that the adapters add. They stay in the compute type, so in FP8 that is written first.
    fn adapters_term(
        &self,
        pass: &Pass,
        x: &Operand,
        width: usize,
        epilogue: Epilogue,
    ) -> Result<Option<(Tensor, Tensor)>> {
        let adapters = self.adapters.as_ref().filter(|_| pass.has_adapters);
        adapters.map(|adapters| adapters.forward(pass, &x.values, width, epilogue)).transpose()
    }

    /// Goes back through a forward pass whose epilogue had `scale`. The input's gradient is added to `dx`, if there is
    /// one. No kernel need have written the padding of `dy`.
    pub fn backward(
        &self,
        pass: &Pass,
        saved: Saved,
        scale: f64,
        dy: Operand,
        dx: Option<Tensor>,
    ) -> Result<PendingBackward<'_>> {
        let dx = dx.as_ref();
        self.backward_with(pass, saved, scale, dy, dx, |product, _| product.stored(pass, self.inputs, dx))
    }

    /// The same, but `run` is handed the product that makes the input's gradient, and the result's `input_forms`.
    pub fn backward_with<T>(
        &self,
        pass: &Pass,
        saved: Saved,
        scale: f64,
        dy: Operand,
        dx: Option<&Tensor>,
        run: impl FnOnce(Product, Forms) -> Result<T>,
    ) -> Result<PendingBackward<'_, T>> {
        let width = dy.values.dim(1)?;
        backend::zero(&dy.values.narrow(1, self.outputs(), width - self.outputs())?)?;
        let weight = self.matrix(pass)?.narrow(0, 0, width)?;
        let input_forms = match self.is_fp8(pass) && self.is_trained(pass) {
            true => Forms { values: self.adapters.is_some(), fp8: Some(fp8::INPUT_AGAIN) },
            false => Forms::PLAIN,
        };
        let narrowed = saved.narrowed.as_ref();
        let (adapted, joined, term) = match &self.adapters {
            None => (None, None, None),
            Some(adapters) => match adapters.join_gradient(pass, scale, narrowed, &dy, &weight, self.is_fp8(pass))? {
                Some((d_narrowed, joined)) => (Some((adapters, d_narrowed)), Some(joined), None),
                None => {
                    // Into a buffer of its own, since only such a product has its algorithm tuned.
                    let (d_narrowed, term) = adapters.backward(pass, scale, narrowed, &dy.values, dx)?;
                    (Some((adapters, d_narrowed)), None, Some(term))
                }
            },
        };
        let plus = term.as_ref().or(dx).map(unscaled);
        let mut transposed_dy = None;
        let d_input = if self.is_fp8(pass) {
            let rounded = dy.fp8(pass, fp8::gradient_form(self.is_trained(pass)))?;
            transposed_dy = self.is_trained(pass).then(|| rounded.transposed()).transpose()?;
            let weight = fp8::rounded_weight(pass, &weight, fp8::INPUT_AGAIN, saved.weight_scale)?;
            let product = Fp8Gemm { a: &rounded.rows()?, b: &weight.transposed()?, alpha: scale, plus };
            run(Product::Fp8(product), input_forms)?
        } else {
            let factors = joined.as_ref().map_or([&dy.values, &weight], |joined| [&joined.rows, &joined.weight]);
            run(Product::plain(pass, scale, factors, plus), input_forms)?
        };
        let dy = input_forms.values.then_some(dy.values);
        let add_weight_gradients = Box::new(move |pass: &Pass, x: &Operand| {
            if let Some(dy) = &transposed_dy {
                fp8::add_gradient(pass, self.weight, scale, x, dy)?;
            } else if let Some(dy) = &dy {
                pass.add_matrix_gradient(self.weight, scale, &x.values, dy)?;
            }
            let Some(((adapters, d_narrowed), dy)) = adapted.zip(dy) else { return Ok(()) };
            let x = adapters.dropped(pass, &x.values)?;
            let narrowed = saved.narrowed.map_or_else(|| adapters.narrowed(pass, &x, None), Ok)?;
            adapters.add_gradients(pass, scale, [&x, &narrowed], &dy, &d_narrowed)
        });
        Ok(PendingBackward { d_input, add_weight_gradients, input_forms })
    }
}
