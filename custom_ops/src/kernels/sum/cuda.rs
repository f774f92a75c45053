use candle_core::{Result, Tensor};

use super::{Copies, Sum};
use crate::backend::cuda::packs::PackedKernel;
use crate::backend::cuda::{Pointer, Rows};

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

pub(super) fn copy_all(copies: &Copies, like: &Tensor) -> Result<()> {
    const BLOCKS_EACH: usize = 16;
    let mut matrices = Vec::new();
    let mut widths = Vec::new();
    // As `ScaledCopy` of sum.cu lies in memory.
    let mut words = Vec::new();
    for copy in &copies.all {
        let (rows, columns) = copy.to.dims2()?;
        let both = Rows::of_each([Some(&copy.from), Some(&copy.to)])?;
        words.extend(bytemuck::cast::<_, [u32; 8]>(both.map(|rows| [rows.data.0, rows.stride as u64])));
        words.extend([(copy.factor as f32).to_bits(), rows as u32, columns as u32, 0]);
        matrices.extend(both);
        widths.push(columns);
    }
    let table = copies.tables.get("copies", like.device(), || words)?;
    let kernel = PackedKernel::new("sum", "copies", like, &matrices, &widths)?;
    // SAFETY: `Copies::new` checked the shapes, and it keeps alive the tensors that the table points to.
    unsafe { kernel.launch([copies.all.len(), BLOCKS_EACH], &Pointer::to(&table)?) }
}
