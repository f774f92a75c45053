//! The memory that a plan may count on.

use candle_core::Device;
use hybrid_ops::backend;

use crate::error::Result;
use crate::model::{Compute, GIB};
use crate::parallel::Group;
use crate::train::config::TrainConfig;

/// Where the system does not say how much is free, only absurd sizes are refused.
const UNKNOWN: f64 = 1024.0 * GIB;

/// For each rank, in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub device: f64,
    /// Where that figure comes from, for a message.
    pub(super) origin: String,
    /// Beside a card's memory.
    pub host: f64,
}

fn free_bytes(device: &Device) -> Result<f64> {
    Ok(backend::device_memory(device)?.map_or(UNKNOWN, |memory| memory.available as f64))
}

impl Limits {
    /// What is free on the poorest of the ranks, and at most `train.memory_gib`. All must call this together.
    pub(crate) fn measure(compute: &Compute, train: &TrainConfig, group: &Group) -> Result<Self> {
        let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let neighbours = group.all_gather(machine.clone())?.iter().filter(|other| **other == machine).count();
        let host = free_bytes(&Device::Cpu)? / neighbours as f64;
        let free = if compute.is_cpu() { host } else { free_bytes(&compute.device)? };
        let mut device = (free, format!("are free ({})", compute.device_name()));
        if let Some(allowed) = train.memory_gib.map(|gib| gib * GIB).filter(|&allowed| allowed < free) {
            device = (allowed, "are allowed by `train.memory_gib`".to_owned());
        }
        let host = group.all_gather(host)?.into_iter().fold(host, f64::min);
        let poorest = group.all_gather(device.clone())?.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
        let (device, origin) = poorest.unwrap_or(device);
        Ok(Self { device, origin, host })
    }

    /// Has the allocator hand back what it holds beyond `train.memory_gib`, for others on the card.
    pub(crate) fn enforce(compute: &Compute, train: &TrainConfig) -> Result<()> {
        Ok(train.memory_gib.map_or(Ok(()), |gib| backend::keep_at_most(&compute.device, (gib * GIB) as u64))?)
    }

    /// Of a machine that is not this one: devices of so many GiB, or of any size, and a host of any size.
    pub(crate) fn supposed(gib: Option<f64>) -> Self {
        let device = gib.map_or(f64::INFINITY, |gib| gib * GIB);
        Self { device, origin: "are given".to_owned(), host: f64::INFINITY }
    }
}
