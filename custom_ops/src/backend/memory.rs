//! Allocating tensors, and how their views lie in memory.

use candle_core::{DType, Device, Layout, Result, Tensor, bail};

use super::poison::is_poisoned;

pub(crate) fn checked_bytes(dims: &[usize], dtype: DType) -> Result<usize> {
    match dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &dim| bytes.checked_mul(dim)) {
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(bytes),
        _ => bail!("a {dtype:?} tensor of shape {dims:?} is too large: its size in bytes overflows"),
    }
}

/// A tensor with arbitrary contents, for a kernel to fill.
pub fn empty(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    checked_bytes(dims, dtype)?;
    if is_poisoned() && dtype.is_float() {
        return Tensor::full(f32::NAN, dims, &Device::Cpu)?.to_dtype(dtype)?.contiguous()?.to_device(device);
    }
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return super::cuda::graph::empty(dims, dtype, device);
    }
    // SAFETY: every bit pattern is a valid number, and kernels write an element before anything reads it.
    unsafe {
        match (device, dtype) {
            (Device::Cpu, DType::F32) => super::cpu::memory::uninitialized(dims),
            _ => Tensor::empty(dims, dtype, device),
        }
    }
}

/// An [`empty`] matrix whose rows start on cache lines, which products and wide loads need to be fast.
pub fn empty_rows(rows: usize, columns: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    empty(&[rows, row_stride(columns, dtype, device)?], dtype, device)?.narrow(1, 0, columns)
}

pub(super) fn row_stride(columns: usize, dtype: DType, device: &Device) -> Result<usize> {
    checked_bytes(&[columns], dtype)?;
    Ok(match device {
        Device::Cuda(_) => columns.next_multiple_of(128 / dtype.size_in_bytes()),
        Device::Cpu => super::cpu::memory::row_stride(columns),
        Device::Metal(_) => columns,
    })
}

pub fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    checked_bytes(dims, dtype)?;
    match (device, dtype) {
        (Device::Cpu, DType::F32) => super::cpu::memory::zeros(dims),
        _ => super::metal::releasing(|| Tensor::zeros(dims, dtype, device)),
    }
}

/// A view that is contiguous, or a matrix with contiguous rows, as (rows, columns, row stride).
pub(crate) fn as_rows(layout: &Layout) -> Result<(usize, usize, usize)> {
    let count = layout.shape().elem_count();
    match (layout.dims(), layout.stride()) {
        _ if layout.is_contiguous() => Ok((1, count, count)),
        (&[rows, columns], &[stride, step]) if (step == 1 || columns == 1) && stride >= columns => {
            Ok((rows, columns, stride))
        }
        _ => bail!("cannot write into a view with layout {layout:?}"),
    }
}
