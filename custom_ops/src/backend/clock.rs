//! Timing work by the device's own clock, which the host may be ahead of or behind.

use std::time::Instant;

use candle_core::{DType, Device, Result};

/// When a device had done all the work that was queued before.
pub struct Moment(Clock);

enum Clock {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Card(cudarc::driver::CudaEvent),
}

impl Moment {
    /// On CUDA this waits for nothing. Any other device finishes its work first.
    pub fn after_queued_work(device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if device.is_cuda() {
            return Ok(Self(Clock::Card(super::cuda::Gpu::of(device)?.mark()?)));
        }
        super::metal::releasing(|| device.synchronize())?;
        Ok(Self(Clock::Host(Instant::now())))
    }

    /// Waits until the device gets there.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        match (&earlier.0, &self.0) {
            (Clock::Host(start), Clock::Host(end)) => Ok(end.duration_since(*start).as_secs_f64()),
            #[cfg(feature = "cuda")]
            (Clock::Card(start), Clock::Card(end)) => {
                Ok(f64::from(start.elapsed_ms(end).map_err(candle_core::Error::wrap)?) / 1e3)
            }
            #[cfg(feature = "cuda")]
            _ => candle_core::bail!("these moments are of different devices"),
        }
    }
}

/// The milliseconds that `work` takes on `device`; on CUDA, with the L2 cache flushed first.
pub fn time(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    if device.is_cuda() {
        // Far larger than any L2 cache, and slow enough to fill that the host queues `work` meanwhile.
        super::zero(&super::empty(&[1 << 30], DType::U8, device)?)?;
    }
    let (start, (), end) = (Moment::after_queued_work(device)?, work()?, Moment::after_queued_work(device)?);
    Ok(1e3 * end.seconds_since(&start)?)
}
