use candle_core::{Result, Tensor};

use super::Sum;
use crate::backend::cuda::Rows;
use crate::backend::cuda::packs::PackedKernel;

#[repr(C)]
struct Arguments {
    /// first, second, out
    matrices: [Rows; 3],
    factors: [f32; 2],
    rows: i32,
    columns: i32,
}

pub(super) fn run(op: &Sum, out: &Tensor) -> Result<()> {
    let (rows, columns) = out.dims2()?;
    let matrices = Rows::of_each([Some(op.first.tensor), op.second.map(|second| second.tensor), Some(out)])?;
    let factors = [op.first.factor as f32, op.second.map_or(0.0, |second| second.factor as f32)];
    let arguments = Arguments { matrices, factors, rows: rows as i32, columns: columns as i32 };
    // SAFETY: `Sum::run` checked the shapes.
    unsafe { PackedKernel::new("sum", "sum", out, &matrices, &[columns])?.launch_over(out, &arguments) }
}
