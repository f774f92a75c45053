//! One matrix product, as its caller describes it.

use candle_core::DType;

use crate::backend::cuda::Pointer;

/// A row-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub data: Pointer,
    pub stride: usize,
    pub transposed: bool,
}

/// `out[m, n] = alpha * a[m, k] b[k, n] + beta * plus[m, n]`, summed in f32. `plus` and `out` are not transposed.
pub(crate) struct Product {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub operand_type: DType,
    pub out_type: DType,
    pub alpha: f32,
    pub beta: f32,
    pub a: Operand,
    pub b: Operand,
    pub plus: Operand,
    pub out: Operand,
    /// If the operands are FP8; `operand_type` is then U8. `b` must be transposed, and `a` not.
    pub fp8: Option<Fp8Operands>,
}

/// Of `a` and of `b`.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Operands {
    /// Otherwise e4m3.
    pub is_e5m2: [bool; 2],
    /// Each is an f32 on the device, by which the operand is multiplied.
    pub inverse_scales: [Pointer; 2],
    /// Leaves the whole sum in the tensor cores' own accumulators, which have fewer bits than f32.
    pub fast_accumulation: bool,
}

/// All that the choice of algorithm depends on: sizes, types, each matrix's (stride, transposition, alignment), the
/// kind of FP8, and whether it adds to its output: a race says nothing about the bits of such a product.
pub(super) type Key = ([usize; 3], [DType; 2], [(usize, bool, u32); 4], Option<([bool; 2], bool)>, bool);

impl Product {
    /// cuBLASLt is column-major, so it computes the transpose: b comes first.
    pub(super) fn matrices(&self) -> [Operand; 4] {
        [self.b, self.a, self.plus, self.out]
    }

    pub(super) fn adds_to_output(&self) -> bool {
        self.beta != 0.0 && self.plus.data == self.out.data
    }

    pub(super) fn key(&self) -> Key {
        let alignment = |data: Pointer| 1 << data.0.trailing_zeros().min(4);
        let matrices = self.matrices().map(|matrix| (matrix.stride, matrix.transposed, alignment(matrix.data)));
        let fp8 = self.fp8.map(|fp8| (fp8.is_e5m2, fp8.fast_accumulation));
        ([self.m, self.n, self.k], [self.operand_type, self.out_type], matrices, fp8, self.adds_to_output())
    }
}
