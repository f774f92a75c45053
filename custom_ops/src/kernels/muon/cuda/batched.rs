//! The iterations' products in f32, or on a card that is no Hopper: cuBLAS's batched ones, which compute both halves.

use candle_core::{DType, Device, Result, Tensor};

use crate::backend::assign;
use crate::kernels::muon::newton_schulz::{self, Polynomial, Products};

/// A call takes about so many elements, which fill a card, and at most so many matrices.
const CALL_ELEMENTS: usize = 1 << 22;
const CALL_MATRICES: usize = 64;

struct Cublas {
    identity: Tensor,
}

/// cuBLAS picks its kernel, and so its rounding, by the size of the batch. Every call for one shape therefore has the same
/// size, filled up with zeros, and a matrix gets the same bits whichever others are updated with it.
pub(super) fn orthogonalise(x: Tensor) -> Result<Tensor> {
    let (matrices, short, long) = x.dims3()?;
    let size = (CALL_ELEMENTS / (short * long)).clamp(1, CALL_MATRICES);
    let products = Cublas { identity: identity(short, x.device())? };
    for first in (0..matrices).step_by(size) {
        let count = size.min(matrices - first);
        let own = x.narrow(0, first, count)?;
        let result = newton_schulz::orthogonalise(&products, own.pad_with_zeros(0, 0, size - count)?)?;
        assign(&own, &result.narrow(0, 0, count)?)?;
    }
    Ok(x)
}

impl Products for Cublas {
    fn symmetric(&self, left: &Tensor, right: &Tensor, polynomial: Polynomial) -> Result<Tensor> {
        // In f32, since candle would round the factors to the tensor's type.
        let product = left.matmul(&right.t()?)?.to_dtype(DType::F32)?;
        let mut sum = ((&product + product.t()?)? * (0.5 * polynomial.product))?;
        if polynomial != Polynomial::PLAIN {
            let diagonal = (&self.identity * polynomial.diagonal)?;
            sum = (sum + left.to_dtype(DType::F32)? * polynomial.left_factor)?.broadcast_add(&diagonal)?;
        }
        sum.to_dtype(left.dtype())
    }

    fn apply(&self, square: &Tensor, x: &Tensor) -> Result<Tensor> {
        square.matmul(x)
    }
}

/// Rows of side + 1 elements each start on the diagonal. `Tensor::eye` would copy from the host.
fn identity(side: usize, device: &Device) -> Result<Tensor> {
    let rows = Tensor::ones((side, 1), DType::F32, device)?.pad_with_zeros(1, 0, side)?;
    rows.flatten_all()?.narrow(0, 0, side * side)?.reshape((side, side))
}
