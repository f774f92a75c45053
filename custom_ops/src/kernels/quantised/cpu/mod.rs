//! Quantised matrices on the CPU.

mod quantise;
mod stepped;
mod trellis_rows;

use candle_core::{CpuStorage, Result, Storage, Tensor, bail};

pub(super) use self::quantise::{quantise, quantised};
use self::stepped::SteppedRows;
use self::trellis_rows::TrellisRows;
use super::{Expand, Format};
use crate::backend::cpu::{Matrix, for_row_blocks};

pub(super) enum StoredRows<'a> {
    Q8(SteppedRows<'a, 8>),
    Q4(SteppedRows<'a, 4>),
    Trellis(TrellisRows<'a>),
}

pub(super) fn with_stored_rows(op: &Expand, columns: usize, work: impl FnOnce(&StoredRows)) -> Result<()> {
    let (storage, layout) = op.bytes.storage_and_layout();
    let Storage::Cpu(CpuStorage::U8(bytes)) = &*storage else { bail!("expected bytes on the CPU") };
    let bytes = &bytes[layout.start_offset()..][..op.bytes.elem_count()];
    let row_bytes = op.format.row_bytes(columns);
    let scales = &op.column_scales.map_or(Ok(Vec::new()), Tensor::to_vec1::<f32>)?;
    work(&match op.format {
        Format::Q8 => StoredRows::Q8(SteppedRows::new(bytes, row_bytes, columns)),
        Format::Q4 => StoredRows::Q4(SteppedRows::new(bytes, row_bytes, columns)),
        Format::Trellis => StoredRows::Trellis(TrellisRows { bytes, row_bytes, scales }),
    });
    Ok(())
}

pub(super) fn expand(op: &Expand, out: &Tensor) -> Result<()> {
    let out = Matrix::of(out)?;
    let offsets = op.offsets.map_or(Ok(vec![0, 1]), Tensor::to_vec1::<u32>)?;
    let rows_an_expert = op.rows_an_expert();
    let is_used = |row: &usize| offsets[row / rows_an_expert] != offsets[row / rows_an_expert + 1];
    with_stored_rows(op, out.width(), |stored| {
        let expand = |row: usize| match stored {
            StoredRows::Q8(rows) => rows.expand(row, out.row(row)),
            StoredRows::Q4(rows) => rows.expand(row, out.row(row)),
            StoredRows::Trellis(rows) => rows.expand(row, out.row(row)),
        };
        for_row_blocks(out, &|rows, _| rows.filter(is_used).for_each(expand));
    })
}
