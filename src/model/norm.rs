//! RMSNorm (Zhang and Sennrich, "Root Mean Square Layer Normalization", arXiv:1910.07467).
//!
//! ```text
//! y = scale * weight * x / sqrt(mean(x^2) + eps)        x: [tokens, heads * length], weight: [length]
//! ```

use candle_core::{Result, Tensor};
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::norm::{Norm, NormGradients};

use super::declaration::{Scope, WeightId};
use super::pass::Pass;
use super::projection::{Forms, Operand};

pub(super) struct RmsNorm {
    weight: WeightId,
    eps: f64,
    /// A fixed factor on the output.
    scale: f64,
}

impl RmsNorm {
    /// Norms each head of `length` columns apart.
    pub fn new(scope: &mut Scope, name: &str, length: usize, eps: f64, scale: f64) -> Self {
        Self { weight: scope.norm_weight(name, length), eps, scale }
    }

    pub fn op<'a>(&self, pass: &'a Pass, x: &'a Tensor, gate: Option<&'a Tensor>) -> Norm<'a> {
        Norm { x, weight: pass.value(self.weight), eps: self.eps, scale: self.scale, gate }
    }

    pub fn forward(&self, pass: &Pass, x: &Tensor) -> Result<Operand> {
        self.forward_with(pass, x, None, None)
    }

    /// `norm(x) * SiLU(gate)`, for a projection that reads it in these `forms`.
    pub fn forward_in(&self, pass: &Pass, x: &Tensor, gate: Option<&Tensor>, forms: Forms) -> Result<Operand> {
        if forms.fp8.is_none() {
            return self.forward_with(pass, x, gate, None);
        }
        let out = Operand::in_forms(pass, x.dim(1)?, forms)?;
        self.op(pass, x, gate).forward_fp8(pass.kernels(), out.target())?;
        Ok(out)
    }

    /// `norm(x) * SiLU(gate) + plus`.
    pub fn forward_with(
        &self,
        pass: &Pass,
        x: &Tensor,
        gate: Option<&Tensor>,
        plus: Option<Scaled>,
    ) -> Result<Operand> {
        let out = Operand::empty(pass, x.dim(1)?)?;
        self.op(pass, x, gate).forward(pass.kernels(), plus, &out.values)?;
        Ok(out)
    }

    pub fn clear_gradient(&self, pass: &Pass) -> Result<()> {
        pass.gradient(self.weight).map_or(Ok(()), hybrid_ops::backend::zero)
    }

    /// The gradient of `x`.
    pub fn backward(&self, pass: &Pass, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let dx = pass.activation_like(x)?;
        self.backward_into(pass, x, dy, &dx).map(|()| dx)
    }

    pub fn backward_into(&self, pass: &Pass, x: &Tensor, dy: &Tensor, dx: &Tensor) -> Result<()> {
        let grads = NormGradients { x: dx, weight: pass.gradient(self.weight), gate: None };
        self.op(pass, x, None).backward(pass.kernels(), dy, None, &grads, None)
    }

    /// The gradient of `x` with `plus` added, and the norm's output again, each in its `forms`. `gate` is (the gate,
    /// where its gradient goes).
    pub fn backward_and_forward(
        &self,
        pass: &Pass,
        x: &Tensor,
        gate: Option<(&Tensor, &Tensor)>,
        dy: &Tensor,
        plus: Option<Scaled>,
        forms: [Forms; 2],
    ) -> Result<(Operand, Operand)> {
        let (gate, d_gate) = gate.unzip();
        let [dx_forms, out_forms] = forms;
        let dx = Operand::in_forms(pass, x.dim(1)?, dx_forms)?;
        let out = match out_forms.fp8 {
            Some(_) => Operand::in_forms(pass, x.dim(1)?, out_forms)?,
            None => pass.activation_like(x)?.into(),
        };
        let grads = NormGradients { x: &dx.values, weight: pass.gradient(self.weight), gate: d_gate };
        let op = self.op(pass, x, gate);
        if forms == [Forms::PLAIN; 2] {
            op.backward(pass.kernels(), dy, plus, &grads, Some(&out.values))?;
        } else {
            op.backward_fp8(pass.kernels(), dy, plus, &grads, dx.target().fp8, out.target())?;
        }
        Ok((dx, out))
    }
}
