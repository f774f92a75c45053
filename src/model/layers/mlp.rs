//! The MLP. `gate` and `up` are `[hidden, width]`, and `down` is `[width, hidden]`.
//!
//! ```text
//! swiglu:  y = down(SiLU(gate x) * up x)        Shazeer, "GLU Variants Improve Transformer", arXiv:2002.05202
//! relu2:   y = down(max(up x, 0)^2)             So et al., "Primer", arXiv:2109.08668
//! ```

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::activation::{Activation, ActivationGradients, Function};
use hybrid_ops::kernels::mlp::{Kept, normed_swiglu, swiglu, swiglu_backward};
use hybrid_ops::kernels::norm::Norm;

use super::mlp_fp8::Fp8Mlp;
use super::sublayer::{Cost, DecodingState, NamedTensors, SlotChange, Sublayer, Tape, named};
use crate::model::compute::Compute;
use crate::model::declaration::Scope;
use crate::model::pass::Pass;
use crate::model::projection::{Epilogue, Forms, Operand, PendingBackward, Product, Projection, Saved};

pub(super) struct Mlp {
    function: Function,
    hidden: usize,
    /// With the gate, if there is one.
    up: Projection,
    down: Projection,
}

struct MlpTape<'a> {
    mlp: &'a Mlp,
    kept: Kept,
    /// If the first product wrote it, until the output is computed.
    activated: Option<Operand>,
    up: Saved,
    down: Saved,
}

impl Mlp {
    pub fn gated(scope: &mut Scope, function: Function, width: usize, hidden: usize) -> Self {
        let up = Projection::new(scope, width, &[("gate", hidden), ("up", hidden)]);
        Self { function, hidden, up, down: Projection::new(scope, hidden, &[("down", width)]) }
    }

    pub fn ungated(scope: &mut Scope, function: Function, width: usize, hidden: usize) -> Self {
        let up = Projection::new(scope, width, &[("up", hidden)]);
        Self { function, hidden, up, down: Projection::new(scope, hidden, &[("down", width)]) }
    }

    /// The projection's columns, or its gradient's, as (the function's argument, the factor beside it).
    fn split(&self, merged: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let up = self.up.part(merged, "up")?;
        Ok(match self.up.optional_part(merged, "gate")? {
            Some(gate) => (gate, Some(up)),
            None => (up, None),
        })
    }

    /// Whether its products go to the ops that can have SwiGLU in their epilogue. Those know no padding and no FP8, and a
    /// decoding step has products of its own.
    fn has_epilogues(&self, pass: &Pass) -> bool {
        let is_swiglu = self.function == Function::Silu && self.up.outputs() == 2 * self.hidden;
        is_swiglu && self.hidden.is_multiple_of(8) && pass.fp8.is_none() && pass.steps.is_none()
    }

    fn activate(&self, pass: &Pass, projected: &Tensor) -> Result<Operand> {
        let (x, value) = self.split(projected)?;
        let out = Operand::empty(pass, self.hidden)?;
        Activation { function: self.function, x: &x, value: value.as_ref() }.forward(pass.kernels(), &out.values)?;
        Ok(out)
    }

    /// Writes `d_projected`, and gives the activation again.
    fn activation_backward(
        &self,
        pass: &Pass,
        projected: &Tensor,
        d_activated: &Tensor,
        d_projected: &Tensor,
    ) -> Result<Tensor> {
        let (x, value) = self.split(projected)?;
        let (dx, d_value) = self.split(d_projected)?;
        let activated = pass.activation(self.hidden)?;
        let grads = ActivationGradients { x: &dx, value: d_value.as_ref() };
        let op = Activation { function: self.function, x: &x, value: value.as_ref() };
        op.backward(pass.kernels(), d_activated, &grads, Some(&activated)).map(|()| activated)
    }
}

impl Sublayer for Mlp {
    fn forward_to_tape<'a>(&'a self, pass: &Pass, x: Operand) -> Result<Box<dyn Tape<'a> + 'a>> {
        if let Some(mlp) = Fp8Mlp::of(pass, self.function, self.hidden, [&self.up, &self.down]) {
            return mlp.forward_to_tape(pass, x);
        }
        let (kept, activated, up) = if self.has_epilogues(pass) {
            let activated = Operand::empty(pass, self.hidden)?;
            let run = |product: Product| swiglu(pass.kernels(), product.in_compute_type()?, &activated.values);
            let (kept, up) = self.up.forward_with(pass, x, run)?;
            (kept, Some(activated), up)
        } else {
            let (projected, up) = self.up.forward_padded(pass, x)?;
            (Kept::Projection(projected), None, up)
        };
        Ok(Box::new(MlpTape { mlp: self, kept, activated, up, down: Saved::default() }))
    }

    fn absorb_norm<'a>(&'a self, pass: &Pass, norm: &Norm) -> Result<Option<Box<dyn Tape<'a> + 'a>>> {
        let Some(matrix) = self.up.plain_matrix(pass).filter(|_| self.has_epilogues(pass)) else { return Ok(None) };
        let Some(kept) = normed_swiglu(pass.kernels(), norm, matrix)? else { return Ok(None) };
        Ok(Some(Box::new(MlpTape { mlp: self, kept, activated: None, up: Saved::default(), down: Saved::default() })))
    }

    fn input_forms(&self, pass: &Pass) -> Forms {
        self.up.input_forms(pass)
    }

    fn decoding_state(&self, _: &Compute, _: usize) -> Result<Box<dyn DecodingState + '_>> {
        Ok(Box::new(self))
    }

    fn inspect(&self, pass: &Pass, x: &Tensor) -> Result<NamedTensors> {
        let (projected, _) = self.up.forward_padded(pass, x.clone().into())?;
        Ok(named([("output", self.activate(pass, &projected)?.values)]))
    }

    fn cost(&self, _: usize) -> Cost {
        let projected = self.up.outputs() as f64;
        let is_rounded = Fp8Mlp::takes(self.hidden, [&self.up, &self.down]);
        let on_tape_in_fp8 = if is_rounded { projected } else { 0.0 };
        Cost { on_tape: projected, on_tape_in_fp8, scratch: projected + 2.0 * self.hidden as f64, ..Cost::default() }
    }
}

/// It carries nothing from token to token.
impl DecodingState for &Mlp {
    fn decode(&mut self, pass: &Pass, x: Operand, epilogue: Epilogue) -> Result<Tensor> {
        self.forward_to_tape(pass, x)?.output(pass, epilogue)
    }

    fn change(&mut self, _: SlotChange) -> Result<()> {
        Ok(())
    }
}

impl<'a> Tape<'a> for MlpTape<'a> {
    fn output(&mut self, pass: &Pass, epilogue: Epilogue) -> Result<Tensor> {
        let activated = match (self.activated.take(), &self.kept) {
            (Some(activated), _) => activated,
            (None, Kept::Projection(projected)) => self.mlp.activate(pass, projected)?,
            (None, Kept::Gate { activated, .. }) => activated.clone().into(),
        };
        let (y, saved) = self.mlp.down.forward(pass, activated, epilogue)?;
        self.down = saved;
        Ok(y)
    }

    fn backward(self: Box<Self>, pass: &Pass, scale: f64, dy: Operand) -> Result<PendingBackward<'a>> {
        let Self { mlp, kept, activated, up, down } = *self;
        drop(activated);
        let gradient = match &kept {
            Kept::Projection(projected) => Operand::empty(pass, projected.dim(1)?)?,
            Kept::Gate { .. } => Operand::empty(pass, 2 * mlp.hidden)?,
        };
        let d_projected = gradient.values.clone();
        let down = mlp.down.backward_with(pass, down, scale, dy, None, |product, _| match &kept {
            Kept::Projection(projected) if !mlp.has_epilogues(pass) => {
                mlp.activation_backward(pass, projected, &product.stored(pass, mlp.hidden, None)?, &d_projected)
            }
            _ => swiglu_backward(pass.kernels(), product.in_compute_type()?, &kept, &d_projected),
        })?;
        let activated = down.d_input;
        (down.add_weight_gradients)(pass, &activated.into())?;
        drop(kept);
        mlp.up.backward(pass, up, 1.0, gradient, None)
    }
}
