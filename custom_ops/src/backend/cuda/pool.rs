//! The driver's memory pool, from which all tensors on a card come.
//!
//! It keeps what they free, and rather than join scattered free blocks it takes more from the card. So it holds more than
//! the tensors' peak, until it is trimmed.

use candle_core::cuda_backend::WrapErr;
use candle_core::{DType, Device, Result, Tensor};
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute, CUmemoryPool};

use super::Gpu;
use crate::backend::MemoryUse;

fn of(gpu: &Gpu) -> Result<CUmemoryPool> {
    let mut pool = std::ptr::null_mut();
    // SAFETY: the out-pointer is to a local.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, gpu.stream.context().cu_device()) }.result().w().map(|()| pool)
}

/// Whenever the host waits for the card, the pool hands back the free memory that it holds beyond `bytes` in all.
pub(in crate::backend) fn keep_at_most(device: &Device, mut bytes: u64) -> Result<()> {
    let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: this attribute is a u64.
    unsafe { sys::cuMemPoolSetAttribute(of(Gpu::of(device)?)?, threshold, (&raw mut bytes).cast()) }.result().w()
}

/// An unwritten tensor. On a full card, blocks that queued kernels have yet to free may make the room for it.
pub(super) fn allocate(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    // SAFETY: every bit pattern is a valid number, and kernels write an element before anything reads it.
    let attempt = || unsafe { Tensor::empty(dims, dtype, device) };
    attempt().or_else(|_| {
        let gpu = Gpu::of(device)?;
        gpu.stream.synchronize().w()?;
        // SAFETY: trimming touches only free memory.
        unsafe { sys::cuMemPoolTrimTo(of(gpu)?, 0) }.result().w()?;
        attempt()
    })
}

pub(in crate::backend) fn memory(device: &Device) -> Result<MemoryUse> {
    let gpu = Gpu::of(device)?;
    let pool = of(gpu)?;
    let read = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: the attributes read here are u64s.
        unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()) }.result().w().map(|()| bytes)
    };
    let idle = read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?
        .saturating_sub(read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
    let free = gpu.stream.context().mem_get_info().w()?.0 as u64;
    Ok(MemoryUse { available: free + idle, peak: read(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)? })
}
