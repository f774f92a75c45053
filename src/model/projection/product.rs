//! A projection's product before it has run, for a layer that has an op to put in its epilogue.

use candle_core::{Result, Tensor, bail};
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::fp8::Fp8Gemm;
use hybrid_ops::kernels::gemm::Gemm;

use crate::model::pass::Pass;

pub(in crate::model) enum Product<'a> {
    Plain(Gemm<'a>),
    Fp8(Fp8Gemm<'a>),
}

impl<'a> Product<'a> {
    /// `alpha * a b + plus`.
    pub(super) fn plain(pass: &Pass, alpha: f64, [a, b]: [&'a Tensor; 2], plus: Option<Scaled<'a>>) -> Self {
        Self::Plain(Gemm { a, b, alpha, plus, round_operands: pass.compute.round_products })
    }

    /// For a caller that knows which it is, like the next.
    pub fn in_compute_type(&self) -> Result<&Gemm<'a>> {
        let Self::Plain(product) = self else { bail!("this product is in FP8") };
        Ok(product)
    }

    pub fn in_fp8(&self) -> Result<&Fp8Gemm<'a>> {
        let Self::Fp8(product) = self else { bail!("this product is not in FP8") };
        Ok(product)
    }

    /// Runs it with no such op, into a new activation of `columns`. One that adds to `sum` is written over that.
    pub fn stored(&self, pass: &Pass, columns: usize, sum: Option<&Tensor>) -> Result<Tensor> {
        match self {
            Self::Plain(Gemm { a, b, alpha, plus, .. }) => {
                let sum = sum.filter(|sum| plus.is_some_and(|plus| plus.tensor.id() == sum.id()));
                let out = sum.cloned().map_or_else(|| pass.activation(columns), Ok)?;
                pass.product(*alpha, a, b, *plus, &out).map(|()| out)
            }
            Self::Fp8(product) => {
                let out = pass.activation(columns)?;
                product.run(pass.kernels(), &out).map(|()| out)
            }
        }
    }
}
