//! A step's speed is timed by the device, whenever the host gets round to asking.

use std::thread::sleep;
use std::time::Duration;

use candle_core::{Device, Result};
use hybrid_ops::backend::{self, Moment};

fn assert_moments_keep_their_time(device: &Device) -> Result<()> {
    let (pause, now) = (Duration::from_millis(300), || Moment::after_queued_work(device));
    let (start, early) = (now()?, now()?);
    sleep(pause);
    let late = now()?;
    assert!(early.seconds_since(&start)? < pause.as_secs_f64());
    assert!(late.seconds_since(&early)? > pause.as_secs_f64() / 2.0);
    Ok(())
}

#[test]
fn on_the_cpu() -> Result<()> {
    assert_moments_keep_their_time(&Device::Cpu)
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda() -> Result<()> {
    assert_moments_keep_their_time(&backend::open_cuda(0)?)
}
