//! Opening a device for training, and asking about it.

use candle_core::{Device, Result};

use super::memory_use::{MemoryUse, host_memory};

/// Opens a card for training: one stream of its own, and a memory pool that keeps what tensors free.
pub fn open_cuda(ordinal: usize) -> Result<Device> {
    #[cfg(feature = "cuda")]
    return super::cuda::open(ordinal).and_then(|device| keep_at_most(&device, u64::MAX).map(|()| device));
    #[cfg(not(feature = "cuda"))]
    candle_core::bail!("cuda:{ordinal} needs a build with `--features cuda`")
}

/// Fails, and says how to rebuild, if this program was built for another kind of card than number `ordinal`.
///
/// [`open_cuda`] checks this too. It passes where there is no such card, so a caller that would go on without a card
/// can tell the two apart.
pub fn check_cuda_build(_ordinal: usize) -> Result<()> {
    #[cfg(feature = "cuda")]
    super::cuda::check_build(_ordinal)?;
    Ok(())
}

/// Opens the Mac's GPU.
pub fn open_metal() -> Result<Device> {
    #[cfg(feature = "metal")]
    return super::metal::apple::open();
    #[cfg(not(feature = "metal"))]
    candle_core::bail!("metal needs a Mac, and a build with `--features metal`")
}

/// Such as "NVIDIA H100 80GB HBM3" or "CPU, 8 threads".
pub fn device_name(device: &Device) -> Result<String> {
    Ok(match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => super::cuda::Gpu::of(device)?.name()?,
        #[cfg(feature = "metal")]
        Device::Metal(device) => super::metal::apple::name(device),
        Device::Cpu => format!("CPU, {} threads", rayon::current_num_threads()),
        _ => format!("{:?}", device.location()),
    })
}

/// `None` where the system does not tell.
pub fn device_memory(device: &Device) -> Result<Option<MemoryUse>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => super::cuda::pool::memory(device).map(Some),
        #[cfg(feature = "metal")]
        Device::Metal(device) => Ok(Some(super::metal::apple::memory(device))),
        _ => Ok(host_memory()),
    }
}

/// Until a CUDA card is opened again, this process hands back the freed memory that it holds there beyond `bytes` in all.
pub fn keep_at_most(_device: &Device, _bytes: u64) -> Result<()> {
    #[cfg(feature = "cuda")]
    if _device.is_cuda() {
        super::cuda::pool::keep_at_most(_device, _bytes)?;
    }
    Ok(())
}
