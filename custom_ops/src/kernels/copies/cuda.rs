use candle_core::{Result, Tensor};

use super::Copies;
use crate::backend::cuda::packs::PackedKernel;
use crate::backend::cuda::{Pointer, Rows};

pub(super) fn run(copies: &Copies, like: &Tensor) -> Result<()> {
    const BLOCKS_EACH: usize = 16;
    let mut matrices = Vec::new();
    let mut widths = Vec::new();
    // As `ScaledCopy` of copies.cu lies in memory.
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
    let kernel = PackedKernel::new("copies", "copies", like, &matrices, &widths)?;
    // SAFETY: `Copies::new` checked the shapes, and it keeps alive the tensors that the table points to.
    unsafe { kernel.launch([copies.all.len(), BLOCKS_EACH], &Pointer::to(&table)?) }
}
